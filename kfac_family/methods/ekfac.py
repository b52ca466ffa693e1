"""EKFAC."""

from typing import Unpack

from torch import nn

from kfac_family.core import settings
from kfac_family.core.registries import ESTIMATORS, METHODS
from kfac_family.curvature.approximations.eigenbasis import CorrectedEigenbasis
from kfac_family.curvature.estimation.estimator import MAX_WIDTH, Estimator
from kfac_family.curvature.estimation.fisher import Fisher
from kfac_family.curvature.estimation.interval import Interval
from kfac_family.damping.policies import Policy
from kfac_family.damping.splits import TraceRatio
from kfac_family.methods.control import AVERAGING, DAMPING, DECAY, LENGTH, MOMENTUM, STATISTICS, default_steps
from kfac_family.methods.options import Common, checked_keywords
from kfac_family.optimizer import SecondOrder
from kfac_family.steps.rules import StepRule

BASES = Interval(64, ramp=2)


@ESTIMATORS.register("ekfac")
def ekfac_estimator(
    fisher: str = "sampled",
    split: str = "by-rows",
    sharing: str = "expand",
    statistics: int | Interval = STATISTICS,
    inverses: int | Interval = BASES,
    decay: float = DECAY,
    subsample: int = 4,
    max_width: int = MAX_WIDTH,
    dense: bool = False,
) -> Estimator:
    """Fisher probes and the corrected eigenbasis."""
    settings.choice("split", split, ("by-rows", "trace-ratio", "exact"))
    return Estimator(
        Fisher(fisher),
        CorrectedEigenbasis(None if split == "exact" else TraceRatio(continuous=True, by_rows=split == "by-rows")),
        statistics=statistics,
        inverses=inverses,
        decay=decay,
        subsample=subsample,
        sharing=sharing,
        max_width=max_width,
        dense=dense,
    )


@METHODS.register("ekfac")
class EKFAC(SecondOrder):
    """K-FAC's eigenvectors with measured eigenvalues. The arguments are those of `KFAC`.

    `split="exact"` adds only lambda to the eigenvalues, as published. The default adds what K-FAC's factored damping
    would, which protects the directions in which a stale basis sees no curvature.
    """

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
        fisher: str = "sampled",
        split: str = "by-rows",
        sharing: str = "expand",
        statistics: int | Interval = STATISTICS,
        inverses: int | Interval = BASES,
        decay: float = DECAY,
        subsample: int = 4,
        max_width: int = MAX_WIDTH,
        dense: bool = False,
        **common: Unpack[Common],
    ) -> None:
        estimator = ekfac_estimator(fisher, split, sharing, statistics, inverses, decay, subsample, max_width, dense)
        steps = default_steps(momentum, trust_region, averaging)
        super().__init__(model, estimator, lr=lr, damping=damping, steps=steps, **common)
