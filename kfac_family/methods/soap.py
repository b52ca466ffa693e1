"""SOAP."""

from typing import Unpack

from torch import nn

from kfac_family.core.registries import ESTIMATORS, METHODS
from kfac_family.curvature.approximations.adam_eigenbasis import AdamEigenbasis
from kfac_family.curvature.estimation.estimator import MAX_WIDTH, Estimator
from kfac_family.curvature.estimation.interval import Interval
from kfac_family.curvature.estimation.moments import GradientMoments
from kfac_family.damping.policies import Policy
from kfac_family.methods.options import Common, checked_keywords
from kfac_family.optimizer import SecondOrder
from kfac_family.steps.rules import Momentum


@ESTIMATORS.register("soap")
def soap_estimator(inverses: int | Interval = 10, decay: float = 0.95, max_width: int = MAX_WIDTH) -> Estimator:
    """Gradient moments and Adam in their eigenbasis. Vectors are not rotated."""
    return Estimator(
        GradientMoments(),
        AdamEigenbasis(decay),
        fallback=AdamEigenbasis(decay, rotated=False),
        inverses=inverses,
        decay=decay,
        start_with_mean=False,
        max_width=max_width,
    )


@METHODS.register("soap")
class SOAP(SecondOrder):
    """Adam in the eigenbasis of Shampoo's moments, with `damping` as its epsilon.

    The first step only sets the basis. It works in any loop, without `record()`.
    """

    @checked_keywords
    def __init__(
        self,
        model: nn.Module,
        lr: float = 3e-3,
        damping: float | Policy = 1e-8,
        momentum: float = 0.95,
        *,
        inverses: int | Interval = 10,
        decay: float = 0.95,
        max_width: int = MAX_WIDTH,
        **common: Unpack[Common],
    ) -> None:
        steps = [Momentum(momentum, debias=True, delay=1)]
        super().__init__(
            model, soap_estimator(inverses, decay, max_width), lr=lr, damping=damping, steps=steps, **common
        )
