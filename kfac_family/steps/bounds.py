"""Step rules that bound the length of an update."""

from functools import lru_cache

import torch
from torch import Tensor

from kfac_family import settings, vectors
from kfac_family.part import Need
from kfac_family.registries import STEP_RULES
from kfac_family.step import Step
from kfac_family.steps.rules import Momentum, StepRule
from kfac_family.vectors import Vector
from kfac_layers import Layout

TRUST_FRACTION = 5e-3
LARGEST_WIDENING = 1e3
# The squared norm of one output's weights under torch's default initialisation.
USUAL_ROW = 1 / 3


def _shrinking(bound: Tensor | float, squared_length: Tensor) -> Tensor:
    return torch.where(squared_length > bound, (bound / squared_length).sqrt(), 1.0)


@STEP_RULES.register("norm-constraint")
class NormConstraint(StepRule):
    """Scale the update by `min(1, sqrt(bound / sum(lr^2 <P, M>)))`, which bounds its length in the curvature's norm."""

    def __init__(self, bound: float = 1e-3) -> None:
        self.bound = settings.positive("norm_constraint", bound)

    def shape_update(self, step: Step, update: Vector) -> Vector:
        lengths = [-float(group["lr"]) * vectors.dot(part, step.signal) for group, part in step.by_group(update)]
        scale = _shrinking(self.bound, torch.stack(lengths).sum())
        step.scaled_by(scale)
        return vectors.scaled(update, scale)


@STEP_RULES.register("trust-region")
class TrustRegion(StepRule):
    """Shortens the direction P by bounds, none of which depends on the scale of the loss.

    The learning rate acts afterwards, so that a schedule always takes effect.

    Args:
        fraction: `<P, M>` is at most this fraction of how far the loss could still fall.
        patience: After this many steps the fraction falls as 1 / steps, since noise takes over. None keeps it.
        max_change: Each block of P is at most this fraction of the block's weights, or of their usual initial
            size. Curvature says nothing of larger moves, and is close to zero in a deep network that is new.
        growth: How fast the fraction widens while each new gradient keeps more than half of the last direction's
            slope, as it does where there is little noise. It never falls below `fraction` for this reason.
        max_gain: The fall that P's slope promises is at most this share of how far the loss could fall. More is a
            sign that the factors miss curvature, as those from a batch much smaller than the width do.
    """

    needs = Need.STATISTICS

    def __init__(
        self,
        fraction: float = TRUST_FRACTION,
        patience: int | None = 100,
        max_change: float | None = 0.2,
        growth: float = 0.2,
        max_gain: float | None = 0.35,
    ) -> None:
        self.fraction = settings.positive("trust_region", fraction)
        self.patience = None if patience is None else settings.count("patience", patience)
        self.max_change = None if max_change is None else settings.positive("max_change", max_change)
        self.growth = settings.number("growth", growth)
        self.max_gain = None if max_gain is None else settings.positive("max_gain", max_gain)
        self.direction: Vector = {}
        self.length: Tensor | None = None
        self.widening: Tensor | float = 1.0

    def shape_update(self, step: Step, update: Vector) -> Vector:
        if step.headroom is None:
            return update
        fraction = self.fraction / max(1, step.index / self.patience if self.patience else 1)
        length = vectors.dot(step.direction, step.signal)
        # The squared length that the other bounds leave; widening past it would only be stored up for a bad moment.
        most = (
            length
            if self.max_gain is None
            else length.clamp(max=(self.max_gain * step.headroom / length).square() * length)
        )
        bound = fraction * step.headroom
        scale = _shrinking(torch.minimum(bound * self._widening(step, length, most / bound), most), length)
        step.scaled_by(scale)
        if self.max_change is None:
            return vectors.scaled(update, scale)
        together, usual = _grouping(tuple(step.layouts[name] for name in update), step.like.device, step.like.dtype)
        weights = [step.origin[name].to(step.like.dtype) for name in update]
        room = torch.maximum(together @ vectors.squared_norms(weights), usual) * self.max_change**2
        limits = _shrinking(room, together @ vectors.squared_norms([step.direction[name] for name in update]))
        step.count("parameters_limited", limits < scale)
        return vectors.scaled_each(update, torch.minimum(limits, scale))

    def _widening(self, step: Step, length: Tensor, useful: Tensor) -> Tensor | float:
        if self.growth and self.length is not None:
            kept = vectors.dot(step.gradient, vectors.recalled(self.direction, step.gradient)) / self.length
            change = kept.nan_to_num().clamp(-1, 1).sub(0.5).mul(self.growth).exp()
            self.widening = torch.fmin(change * self.widening, useful).clamp(1, LARGEST_WIDENING)
        if self.growth:
            self.direction, self.length = step.direction, length
        return self.widening


@lru_cache(maxsize=8)
def _grouping(layouts: tuple[Layout, ...], device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """For parameters with these layouts: which pairs share a block, and each block's usual squared norm."""
    numbers = {layout: number for number, layout in enumerate(layouts)}
    blocks = torch.tensor([numbers[layout] for layout in layouts], device=device)
    usual = [layout.groups * layout.outputs * USUAL_ROW for layout in layouts]
    return (blocks[:, None] == blocks).to(dtype), torch.tensor(usual, device=device, dtype=dtype)


def default_steps(momentum: float, trust_region: float | TrustRegion | None) -> list[StepRule]:
    """Momentum, then a trust region given as its fraction or whole."""
    if trust_region is None:
        return [Momentum(momentum)]
    return [Momentum(momentum), trust_region if isinstance(trust_region, TrustRegion) else TrustRegion(trust_region)]
