"""Step rules that bound the length of an update."""

from functools import lru_cache

import torch
from torch import Tensor

from kfac_family import settings, vectors
from kfac_family.curvature.plan import WHOLE
from kfac_family.part import Need
from kfac_family.registries import STEP_RULES
from kfac_family.step import Step
from kfac_family.steps.progress import Progress
from kfac_family.steps.rules import RECENT, Averaging, Momentum, StepRule
from kfac_family.vectors import Vector
from kfac_layers import Layout

TRUST_FRACTION, MAX_CHANGE = 0.04, 0.2
LEAST_PACE = 1.0  # over the root of the steps: a plateau still has to be crossed
OUTLIER = 8.0  # a direction may be this many times the usual squared length before it is shortened further
LENGTH_DECAY, LENGTH_RANGE = 0.95, (1e-4, 1e12)
PEAK_DECAY, OVER_PEAK = 0.75, 4.0
FIRST_TRUST, LEAST_TRUST = 0.5, 0.1  # shares of max_change; a new network's layers all push the same way
DEEPEST_CUT, SLOWEST_RECOVERY = 1 / 3, 2e-3
OUTPUT_ROOM = 3.0  # the loss's curvature describes an output layer over a longer way than it does the others
# The squared norm of one output's weights under torch's default initialisation.
USUAL_ROW = 1 / 3


@STEP_RULES.register("norm-constraint")
class NormConstraint(StepRule):
    """Scale the update by `min(1, sqrt(bound / sum(lr^2 <P, M>)))`, which bounds its length in the curvature's norm."""

    def __init__(self, bound: float = 1e-3) -> None:
        self.bound = settings.positive("norm_constraint", bound)

    def shape_update(self, step: Step, update: Vector) -> Vector:
        lengths = [-float(group["lr"]) * vectors.dot(part, step.signal) for group, part in step.by_group(update)]
        scale = (self.bound / torch.stack(lengths).sum().clamp(min=self.bound)).sqrt()
        step.scaled_by(scale)
        return vectors.scaled(update, scale)


@STEP_RULES.register("trust-region")
class TrustRegion(StepRule):
    """Shortens the direction P by bounds, none of which depends on the scale of the loss.

    The first three are shares of the headroom, how far the loss could still fall. They hold for the usual length of P
    and not for each one, so that a hard batch counts for more than an easy one. A momentum of beta multiplies them by
    (1 - beta) / (1 + beta), as it does the noise. The learning rate acts afterwards, so a schedule always takes effect.

    Args:
        fraction: The most that P's squared length in the curvature's norm may be.
        max_gain: The most that P's slope may promise. The promise is mostly noise once the batch is small.
        pace: The slope may promise this many times the loss's recent change over a run that grows by a factor of e.
            So the steps shorten when noise takes over. None does not follow the loss.
        max_change: Each block of P is at most this fraction of the block's weights, or of their usual initial size;
            an output layer three times that. Curvature says nothing of larger moves, and a new network has little.
            Inner layers get less at first, and again after a step that has made the gradient explode.
    """

    needs = Need.STATISTICS

    def __init__(
        self,
        fraction: float = TRUST_FRACTION,
        *,
        max_gain: float = 2.5,
        pace: float | None = 2.0,
        max_change: float | None = MAX_CHANGE,
    ) -> None:
        self.fraction = settings.positive("trust_region", fraction)
        self.max_gain = settings.positive("max_gain", max_gain)
        self.pace = None if pace is None else settings.positive("pace", pace)
        self.max_change = None if max_change is None else settings.positive("max_change", max_change)
        self.progress = Progress()
        self.gain: Tensor | float = self.max_gain  # what the slope may promise now
        self.lengths: tuple[Tensor, Tensor] | None = None  # the usual squared length, and OVER_PEAK recent peaks
        self.trust: Tensor | None = None  # the share of max_change that inner layers have now

    def shape_update(self, step: Step, update: Vector) -> Vector:
        if step.headroom is None:
            return update
        if self.pace is not None and step.measured_headroom is not None:
            self.progress.observe(step.index + 1, step.measured_headroom)
            pace = step.pace = self.progress.pace().clamp(min=LEAST_PACE / (step.index + 1) ** 0.5)
            self.gain = (self.pace * pace).clamp(max=self.max_gain)
        length = (_noise_length(step) / step.headroom).nan_to_num_().clamp_(*LENGTH_RANGE)
        self.trust = self._trust_after(length, step.index)
        length = step.promise = self._smoothed(length, step.index)
        scale = torch.minimum(length.div(self.fraction).rsqrt_(), self.gain / length).clamp_(max=1)
        step.scaled_by(scale)
        if self.max_change is None:
            return vectors.scaled(update, scale)
        direction = {name: step.direction[name] for name in update}
        limits = _change_limits(step, direction, self.max_change, step.output_layers, OUTPUT_ROOM, self.trust)
        step.count("parameters_limited", limits < scale)
        return vectors.scaled_each(update, torch.minimum(limits, scale))

    def _trust_after(self, length: Tensor, index: int) -> Tensor:
        if self.lengths is None or self.trust is None:
            return torch.full_like(length, FIRST_TRUST)
        # In the first steps the length leaps because the curvature is still forming.
        cut = (self.lengths[1] / length).mul_(OUTLIER / OVER_PEAK).clamp_(DEEPEST_CUT if index >= RECENT else 1, 1)
        recovery = max(1 / (index + RECENT), SLOWEST_RECOVERY)
        return (cut * self.trust).lerp_(cut, recovery).clamp_(min=LEAST_TRUST)

    def _smoothed(self, length: Tensor, index: int) -> Tensor:
        weight, ceiling = max(1 - LENGTH_DECAY, RECENT / (index + 1)), OVER_PEAK * length
        if self.lengths is None or weight >= 1:
            self.lengths = length, ceiling
            return length
        usual = self.lengths[0]
        ceiling.clamp_(min=PEAK_DECAY * self.lengths[1])
        # A mean forgets slowly, and would hold the steps back long after a spike or a change of task.
        usual = usual.lerp(torch.minimum(length, OUTLIER * usual), weight).clamp_(max=ceiling)
        self.lengths = usual, ceiling
        return torch.maximum(usual, length / OUTLIER)


@STEP_RULES.register("change-limit")
class ChangeLimit(StepRule):
    """Shortens the whole update until no inner layer moves by more than `max_change` of its weights' norm.

    Weights smaller than their usual initial size count as that large. Output layers, and parameters that belong to
    no layer, may move by any amount.
    """

    needs = Need.STATISTICS

    def __init__(self, max_change: float = MAX_CHANGE) -> None:
        self.max_change = settings.positive("max_change", max_change)

    def shape_update(self, step: Step, update: Vector) -> Vector:
        free = step.output_layers.union(layout for layout in step.layouts.values() if layout.kind == WHOLE)
        limits = _change_limits(step, update, self.max_change, free, torch.inf, step.like.new_ones(()))
        step.count("parameters_limited", limits < 1)
        step.scaled_by(scale := limits.min().clamp_(max=1))
        step.too_long = bool(scale < 1)
        return vectors.scaled(update, scale) if step.too_long else update


def _noise_length(step: Step) -> Tensor:
    """P's squared length, as it would be without momentum if all of it were noise."""
    lengths = []
    for group, part in step.by_group(step.direction):
        length, momentum = vectors.dot(part, step.signal), group.get("momentum", 0.0)
        lengths.append(length * ((1 + momentum) / (1 - momentum)) if momentum else length)
    return sum(lengths[1:], lengths[0])


def _change_limits(
    step: Step, move: Vector, max_change: float, freer: frozenset[Layout], room: float, trust: Tensor
) -> Tensor:
    """For each parameter, the multiple of the move that changes its block by `max_change` times `trust` or `room`."""
    layouts = tuple(step.layouts[name] for name in move)
    together, usual, inner, outer = _grouping(layouts, max_change, freer, room, step.like.device, step.like.dtype)
    weights = [vectors.cast(step.origin[name], step.like.dtype) for name in move]
    sizes, moves = vectors.squared_norms([*weights, *move.values()]).view(2, -1) @ together
    return torch.maximum(sizes, usual).div_(moves).sqrt_().mul_(outer.addcmul(inner, trust))


@lru_cache(maxsize=8)
def _grouping(
    layouts: tuple[Layout, ...],
    max_change: float,
    freer: frozenset[Layout],
    room: float,
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    """For parameters with these layouts: which pairs share a block, its usual squared norm, its reach if it is not
    `freer`, and its reach if it is."""
    numbers = {layout: number for number, layout in enumerate(layouts)}
    blocks = torch.tensor([numbers[layout] for layout in layouts], device=device)
    usual = [layout.groups * layout.outputs * USUAL_ROW for layout in layouts]
    inner = [0.0 if layout in freer else max_change for layout in layouts]
    outer = [max_change * room if layout in freer else 0.0 for layout in layouts]
    return (blocks[:, None] == blocks).to(dtype), *torch.tensor([usual, inner, outer], device=device, dtype=dtype)


def default_steps(momentum: float, trust_region: float | TrustRegion | None, averaging: float) -> list[StepRule]:
    """Momentum, a trust region given as its fraction or whole, and averaging."""
    steps: list[StepRule] = [Momentum(momentum)]
    if trust_region is not None:
        steps.append(trust_region if isinstance(trust_region, TrustRegion) else TrustRegion(trust_region))
    return [*steps, Averaging(averaging)]
