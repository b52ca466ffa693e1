"""K-BFGS and K-BFGS(L)."""

from functools import partial
from typing import ClassVar, Self, Unpack

from torch import nn

from kfac_family.core.registries import ESTIMATORS, METHODS
from kfac_family.curvature.approximations.bfgs import BFGS, LBFGS, HessianAction, PairFactor
from kfac_family.curvature.approximations.factors import Cholesky
from kfac_family.curvature.approximations.kronecker import Entrywise
from kfac_family.curvature.approximations.secant_rule import SecantKronecker
from kfac_family.curvature.estimation.estimator import MAX_WIDTH, Estimator
from kfac_family.curvature.estimation.interval import Interval
from kfac_family.curvature.estimation.secant import Secant
from kfac_family.damping.pairs import DoubleDamping, PowellLM, Repair
from kfac_family.damping.policies import Policy
from kfac_family.damping.splits import SquareRoot, TraceRatio
from kfac_family.methods.control import AVERAGING, DAMPING, DECAY, INVERSES, LENGTH, MOMENTUM, STATISTICS, default_steps
from kfac_family.methods.options import Common, checked_keywords, composed
from kfac_family.optimizer import SecondOrder
from kfac_family.steps.rules import Momentum, StepRule

LARGEST_CURVATURE = 4.0


def _output_factor(memory: int | None) -> PairFactor:
    return BFGS() if memory is None else LBFGS(memory)


@ESTIMATORS.register("kbfgs")
def kbfgs_estimator(
    memory: int | None = None,
    repair: Repair | None = None,
    statistics: int | Interval = STATISTICS,
    inverses: int | Interval = INVERSES,
    decay: float = DECAY,
    subsample: int = 4,
    max_width: int = MAX_WIDTH,
    dense: bool = False,
) -> Estimator:
    """Secant pairs and Kronecker(Cholesky, BFGS), in units of the curvature's estimated size."""
    return Estimator(
        Secant(),
        SecantKronecker(
            Cholesky(),
            _output_factor(memory),
            TraceRatio(continuous=True, by_rows=True),
            repair,
            largest=LARGEST_CURVATURE,
        ),
        statistics=statistics,
        inverses=inverses,
        decay=decay,
        subsample=subsample,
        max_width=max_width,
        dense=dense,
    )


@ESTIMATORS.register("kbfgs-paper")
def published_estimator(
    memory: int | None = None,
    repair: Repair | None = None,
    statistics: int | Interval = 1,
    decay: float = 0.9,
    max_width: int = MAX_WIDTH,
) -> Estimator:
    """Secant pairs and Kronecker(Hessian-action BFGS, BFGS). Convolutions follow the 2021 paper, and store no A."""
    outputs = _output_factor(memory)
    return Estimator(
        Secant(),
        SecantKronecker(HessianAction(), outputs, SquareRoot(), repair or DoubleDamping(), decay),
        by_kind={
            "conv": SecantKronecker(HessianAction(stored=False), outputs, SquareRoot(), repair or PowellLM(), decay),
            # The papers give these plain gradient steps. The bound keeps them near that.
            "norm": SecantKronecker(HessianAction(), outputs, SquareRoot(), PowellLM(), decay, LARGEST_CURVATURE),
        },
        fallback=Entrywise(power=0),
        statistics=statistics,
        inverses=Interval(None),
        decay=decay,
        start_with_mean=False,
        max_width=max_width,
    )


@METHODS.register("kbfgs")
class KBFGS(SecondOrder):
    """Kronecker-factored BFGS: W <- W - lr H_g M H_a, where H_g learns from secant pairs.

    It needs a closure. The arguments are those of `KFAC`, and:

    Args:
        memory: Keep this many pairs (L-BFGS) instead of a dense H_g. `KBFGSL` keeps 100 unless told otherwise.
        repair: How a pair is damped; `PowellLM()` by default.
    """

    default_memory: ClassVar[int | None] = None

    @checked_keywords
    def __init__(
        self,
        model: nn.Module,
        lr: float = 1.0,
        damping: float | Policy = DAMPING,
        momentum: float = MOMENTUM,
        *,
        trust_region: float | StepRule | None = LENGTH,
        averaging: float = AVERAGING,
        memory: int | None = None,
        repair: Repair | None = None,
        statistics: int | Interval = STATISTICS,
        inverses: int | Interval = INVERSES,
        decay: float = DECAY,
        subsample: int = 4,
        max_width: int = MAX_WIDTH,
        dense: bool = False,
        **common: Unpack[Common],
    ) -> None:
        memory = self.default_memory if memory is None else memory
        estimator = kbfgs_estimator(memory, repair, statistics, inverses, decay, subsample, max_width, dense)
        steps = default_steps(momentum, trust_region, averaging)
        super().__init__(model, estimator, lr=lr, damping=damping, steps=steps, **common)

    @classmethod
    @checked_keywords
    def paper(
        cls,
        model: nn.Module,
        lr: float = 0.3,
        damping: float | Policy = 0.3,
        momentum: float = 0.9,
        *,
        memory: int | None = None,
        repair: Repair | None = None,
        statistics: int | Interval = 1,
        decay: float = 0.9,
        max_width: int = MAX_WIDTH,
        **common: Unpack[Common],
    ) -> Self:
        """The algorithm of Goldfarb, Ren and Bahamou (2020), with their settings for the MNIST autoencoder."""
        memory = cls.default_memory if memory is None else memory
        estimator = published_estimator(memory, repair, statistics, decay, max_width)
        return composed(cls, model, estimator, lr=lr, damping=damping, steps=[Momentum(momentum)], **common)


@METHODS.register("kbfgsl")
class KBFGSL(KBFGS):
    """`KBFGS` with an L-BFGS output side."""

    default_memory = 100


ESTIMATORS.register("kbfgsl")(partial(kbfgs_estimator, memory=KBFGSL.default_memory))
METHODS.register("kbfgs-paper")(KBFGS.paper)
METHODS.register("kbfgsl-paper")(KBFGSL.paper)
