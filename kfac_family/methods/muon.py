"""Muon."""

import sys
from collections.abc import Mapping
from fnmatch import filter as matching
from typing import Unpack

from torch import nn

from kfac_family.core import settings
from kfac_family.core.registries import ESTIMATORS, METHODS
from kfac_family.curvature.approximations.orthogonal import Orthogonalised, RootMeanSquare
from kfac_family.curvature.estimation.estimator import Estimator
from kfac_family.curvature.estimation.interval import Interval
from kfac_family.curvature.estimation.moments import GradientMoments
from kfac_family.damping.policies import Policy
from kfac_family.methods.options import Common, checked_keywords
from kfac_family.methods.roles import outer_parameters
from kfac_family.optimizer import SecondOrder
from kfac_family.steps.rules import Nesterov


@ESTIMATORS.register("muon")
def muon_estimator(iterations: int = 5, decay: float = 0.999, adam: Mapping[str, str] | None = None) -> Estimator:
    """Orthogonalised matrices. Vectors take Adam, and so do the parameters that `adam` names, each with a reason."""
    return Estimator(
        GradientMoments(),
        Orthogonalised(iterations),
        fallback=RootMeanSquare(),
        fallback_for=adam,
        inverses=Interval(None),
        decay=decay,
        max_width=sys.maxsize,
    )


@METHODS.register("muon")
class Muon(SecondOrder):
    """Nesterov's momentum, orthogonalised: P = 0.2 sqrt(max(m, n)) U V' for an m x n matrix M = U S V'.

    From Jordan et al., "Muon: An optimizer for hidden layers in neural networks" (2024), with the scale that
    `torch.optim.Muon` calls "match_rms_adamw". A convolution is its first axis against the rest. Embeddings, the head
    and vectors take Adam, and `summary()` shows which. It works in any loop, without `record()`.

    Args:
        lr: For all parameters, on the scale of Adam's.
        damping: Adam's epsilon.
        momentum: Also Adam's first beta.
        assign: Overrides the choice, from patterns of parameter names to "muon" or "adam". The first match counts.
        iterations: Of Newton-Schulz.
        decay: Adam's second beta.
    """

    @checked_keywords
    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-3,
        damping: float | Policy = 1e-8,
        momentum: float = 0.95,
        *,
        assign: Mapping[str, str] | None = None,
        iterations: int = 5,
        decay: float = 0.999,
        **common: Unpack[Common],
    ) -> None:
        estimator = muon_estimator(iterations, decay, _for_adam(model, {} if assign is None else assign))
        super().__init__(model, estimator, lr=lr, damping=damping, steps=[Nesterov(momentum, debias=True)], **common)


def _for_adam(model: nn.Module, assign: Mapping[str, str]) -> dict[str, str]:
    roles = outer_parameters(model)
    for pattern, choice in reversed(list(settings.instance("assign", assign, Mapping).items())):
        reason = f"assigned by {pattern!r}" if settings.choice("assign", choice, ("muon", "adam")) == "adam" else ""
        if not (names := matching(roles, pattern)):
            raise ValueError(f"assign's pattern {pattern!r} matches no parameter. One is {next(iter(roles), '')!r}.")
        roles |= dict.fromkeys(names, reason)
    return {name: reason for name, reason in roles.items() if reason}
