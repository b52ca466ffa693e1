"""KL-Shampoo."""

from typing import Unpack

from torch import nn

from kfac_family.core.registries import ESTIMATORS, METHODS
from kfac_family.curvature.approximations.kl_eigenbasis import KLEigenbasis
from kfac_family.curvature.approximations.orthogonal import RootMeanSquare
from kfac_family.curvature.estimation.estimator import MAX_WIDTH, Estimator
from kfac_family.curvature.estimation.interval import Interval
from kfac_family.curvature.estimation.moments import GradientMoments
from kfac_family.damping.policies import Policy
from kfac_family.methods.options import Common, checked_keywords
from kfac_family.optimizer import SecondOrder
from kfac_family.steps.rules import Momentum


@ESTIMATORS.register("kl-shampoo")
def kl_estimator(inverses: int | Interval = 10, decay: float = 0.98, max_width: int = MAX_WIDTH) -> Estimator:
    """Gradient moments, each side whitened by the other. Vectors are divided by their root mean square."""
    return Estimator(
        GradientMoments(),
        KLEigenbasis(),
        fallback=RootMeanSquare(),
        inverses=inverses,
        decay=decay,
        start_with_mean=False,
        max_width=max_width,
    )


@METHODS.register("kl-shampoo")
class KLShampoo(SecondOrder):
    """P = L^-1/2 M R^-1/2, where L and R are the Kronecker factors nearest to the gradient's moment in KL divergence.

    From Lin et al., "Understanding and Improving Shampoo and SOAP via Kullback-Leibler Minimization" (2025).
    `damping` is an epsilon, as Adam's is. It needs no grafting, and works in any loop, without `record()`.
    """

    @checked_keywords
    def __init__(
        self,
        model: nn.Module,
        lr: float = 3e-3,
        damping: float | Policy = 1e-8,
        momentum: float = 0.9,
        *,
        inverses: int | Interval = 10,
        decay: float = 0.98,
        max_width: int = MAX_WIDTH,
        **common: Unpack[Common],
    ) -> None:
        estimator = kl_estimator(inverses, decay, max_width)
        super().__init__(model, estimator, lr=lr, damping=damping, steps=[Momentum(momentum)], **common)
