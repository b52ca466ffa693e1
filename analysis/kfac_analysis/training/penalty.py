"""The objective's L2 term, beside whatever weight decay the method has of its own."""

import torch
from torch import nn
from torch.optim import Optimizer

import kfac_family as kf


class Penalty:
    """Makes an optimizer minimise the loss plus `l2 / 2` times the squares of the weights.

    The term joins the optimizer's `weight_decay` where that is `known` to be an L2 term, so that it is fused or counts
    as curvature. Other libraries mean other things by the word, so for them it is added to the gradient.
    """

    def __init__(self, l2: float, model: nn.Module, optimizer: Optimizer, known: bool) -> None:
        self._l2, self._model = l2, model
        groups = optimizer.param_groups
        self.has_own_decay = any(group.get("weight_decay") for group in groups)
        self.coupled = known and not any(group.get("decoupled_weight_decay") for group in groups)
        self._in_gradient = bool(l2) and not (self.coupled or isinstance(optimizer, kf.SecondOrder))
        self._decoupled: dict[int, float] = {}  # by the group's index, since loading a state replaces the groups
        for index, group in enumerate(groups if l2 and not self._in_gradient else ()):
            if group.get("decoupled_weight_decay"):  # A group has room for one kind, and only L2 has curvature.
                self._decoupled[index] = group["weight_decay"]
                group.update(weight_decay=0.0, decoupled_weight_decay=False)
            group["weight_decay"] += l2

    @torch.no_grad()
    def value(self) -> float:
        return self._l2 / 2 * sum(p.square().sum().item() for p in self._model.parameters() if p.requires_grad)

    @torch.no_grad()
    def add_to_gradient(self, with_value: bool) -> float:
        """If the optimizer will not. Return what the loss then lacks, if that is asked for."""
        if not self._in_gradient:
            return 0.0
        used = {p: p.grad for p in self._model.parameters() if p.grad is not None}
        torch._foreach_add_(list(used.values()), list(used), alpha=self._l2)
        return self.value() if with_value else 0.0

    @torch.no_grad()
    def after_step(self, optimizer: kf.SecondOrder) -> None:
        """Apply the decoupled decay that made room for the L2 term, as `SecondOrder` would have."""
        if not self._decoupled or any(optimizer.diagnostics[name] for name in ("skipped", "rejected")):
            return
        rates = optimizer.rates_at(optimizer.recipe.steps - 1)
        for index, decay in self._decoupled.items():
            group = optimizer.param_groups[index]
            for parameter in (p for p in group["params"] if p.requires_grad):
                parameter.mul_(1 - rates[index] * decay)
