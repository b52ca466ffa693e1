"""FOOF."""

from typing import Unpack

from torch import nn

from kfac_family.core.registries import ESTIMATORS, METHODS
from kfac_family.curvature.approximations.input_side import InputSide
from kfac_family.curvature.approximations.kronecker import Entrywise
from kfac_family.curvature.estimation.estimator import MAX_WIDTH, Estimator
from kfac_family.curvature.estimation.interval import Interval
from kfac_family.curvature.estimation.moments import InputMoments
from kfac_family.damping.policies import Policy
from kfac_family.methods.control import DECAY, INVERSES, STATISTICS
from kfac_family.methods.options import Common, checked_keywords
from kfac_family.optimizer import SecondOrder
from kfac_family.steps.bounds import NormConstraint
from kfac_family.steps.rules import Momentum


@ESTIMATORS.register("foof")
def foof_estimator(
    statistics: int | Interval = STATISTICS,
    inverses: int | Interval = INVERSES,
    decay: float = DECAY,
    subsample: int = 4,
    max_width: int = MAX_WIDTH,
) -> Estimator:
    """The second moment of each layer's inputs. A parameter without rows takes gradient descent, as if that were I."""
    return Estimator(
        InputMoments(),
        InputSide(),
        fallback=Entrywise(power=0),
        statistics=statistics,
        inverses=inverses,
        decay=decay,
        subsample=subsample,
        max_width=max_width,
    )


@METHODS.register("foof")
class FOOF(SecondOrder):
    """P = M (A + damping)^-1, where A is the second moment of a layer's inputs.

    From Benzing, "Gradient Descent on Neurons and its Link to Approximate Second-Order Optimization" (2022). It takes
    no probe, and so works with any loss. Like gradient descent, it depends on the scale of the loss.
    The other arguments are those of `KFAC`.

    Args:
        norm_constraint: A bound on the mean squared change of the layers' outputs in one step, or None for none.
    """

    @checked_keywords
    def __init__(
        self,
        model: nn.Module,
        lr: float = 0.3,
        damping: float | Policy = 0.1,
        momentum: float = 0.9,
        *,
        norm_constraint: float | None = 0.01,
        statistics: int | Interval = STATISTICS,
        inverses: int | Interval = INVERSES,
        decay: float = DECAY,
        subsample: int = 4,
        max_width: int = MAX_WIDTH,
        **common: Unpack[Common],
    ) -> None:
        estimator = foof_estimator(statistics, inverses, decay, subsample, max_width)
        steps = [Momentum(momentum), *([] if norm_constraint is None else [NormConstraint(norm_constraint)])]
        super().__init__(model, estimator, lr=lr, damping=damping, steps=steps, **common)
