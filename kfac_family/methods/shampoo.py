"""Shampoo."""

from typing import Unpack

from torch import nn

from kfac_family.core.registries import ESTIMATORS, METHODS
from kfac_family.curvature.approximations.factors import Eigen
from kfac_family.curvature.approximations.kronecker import Entrywise, Kronecker
from kfac_family.curvature.estimation.estimator import MAX_WIDTH, Estimator
from kfac_family.curvature.estimation.interval import Interval
from kfac_family.curvature.estimation.moments import GradientMoments
from kfac_family.damping.policies import Policy
from kfac_family.damping.splits import Undivided
from kfac_family.methods.options import Common, checked_keywords
from kfac_family.optimizer import SecondOrder
from kfac_family.steps.rules import Grafting, Momentum

ROOTS = Interval(64, first=8, ramp=4)


@ESTIMATORS.register("shampoo")
def shampoo_estimator(inverses: int | Interval = ROOTS, decay: float = 0.999, max_width: int = MAX_WIDTH) -> Estimator:
    """Gradient moments and Kronecker(power -1/4). Vectors get a diagonal with power -1/2."""
    rule = Kronecker(Eigen(0.25), Eigen(0.25), Undivided())
    fallback = Entrywise(power=0.5)
    return Estimator(GradientMoments(), rule, fallback=fallback, inverses=inverses, decay=decay, max_width=max_width)


@METHODS.register("shampoo")
class Shampoo(SecondOrder):
    """P = (L + damping)^-1/4 M (R + damping)^-1/4 for the averages L of D D' and R of D'D.

    D is a parameter's gradient as its first axis against the rest. A vector is divided by its root mean square.
    `grafting`, "adam", "sgd" or None, sets each parameter's step length. It works in any loop, without `record()`.
    """

    @checked_keywords
    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-3,
        damping: float | Policy = 1e-12,
        momentum: float = 0.9,
        *,
        grafting: str | None = "adam",
        inverses: int | Interval = ROOTS,
        decay: float = 0.999,
        max_width: int = MAX_WIDTH,
        **common: Unpack[Common],
    ) -> None:
        steps = [Momentum(momentum, debias=True), *([] if grafting is None else [Grafting(grafting)])]
        super().__init__(
            model, shampoo_estimator(inverses, decay, max_width), lr=lr, damping=damping, steps=steps, **common
        )
