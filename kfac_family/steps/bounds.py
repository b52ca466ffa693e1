"""Step rules that bound the length of an update."""

from functools import lru_cache

import torch
from torch import Tensor

from kfac_family.core import settings, vectors
from kfac_family.core.part import Need, saved
from kfac_family.core.registries import STEP_RULES
from kfac_family.core.vectors import Vector
from kfac_family.curvature.estimation.blocks import Blocks
from kfac_family.curvature.estimation.plan import WHOLE
from kfac_family.damping.policies import DECAY_EXPONENT, PREDICTED_DECREASE, SHORTENED
from kfac_family.steps.decay_fit import DecayFit
from kfac_family.steps.rules import LENGTH, RECENT, Averaging, Momentum, StepRule
from kfac_family.steps.step import Step
from kfac_layers import Layout

TRUST_FRACTION, MAX_CHANGE = 0.04, 0.2
LEAST_EXPONENT = 1.0  # over the root of the steps: a plateau still has to be crossed
OUTLIER = 8.0  # a direction may be this many times the usual squared length before it is shortened further
LENGTH_DECAY, LENGTH_RANGE = 0.95, (1e-4, 1e12)
PEAK_DECAY, OVER_PEAK = 0.75, 4.0
FIRST_RADIUS, LEAST_RADIUS = 0.5, 0.1  # shares of max_change; a new network's layers all push the same way
DEEPEST_CUT, SLOWEST_RECOVERY = 1 / 3, 2e-3
OUTPUT_ROOM = 3.0  # the loss's curvature describes an output layer over a longer way than it does the others
# The squared norm of one output's weights under torch's default initialisation.
USUAL_ROW = 1 / 3


@STEP_RULES.register("norm-constraint")
class NormConstraint(StepRule):
    """Scale the update by `min(1, sqrt(bound / sum(lr^2 <P, M>)))`, which bounds its length in the curvature's norm."""

    sets = (LENGTH,)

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

    The first three are shares of the remaining loss, how far it could still fall. They hold for the usual length of P
    and not for each one, so that a hard batch counts for more than an easy one. A momentum of beta multiplies them by
    (1 - beta) / (1 + beta), as it does the noise. The learning rate acts afterwards, so a schedule always takes effect.

    Args:
        fraction: The most that P's squared length in the curvature's norm may be.
        max_gain: The most that the predicted decrease g'P may be. It is mostly noise once the batch is small.
        pace: The predicted decrease is at most this many times the exponent p of loss ~ steps^-p.
            So the steps shorten when noise takes over. None does not follow the loss.
        max_change: Each block of P is at most this fraction of the block's weights, or of their usual initial size;
            an output layer three times that. Curvature says nothing of larger moves, and a new network has little.
            Inner layers get less at first, and again after a step that has made the gradient explode.
    """

    needs, sets = Need.STATISTICS, (LENGTH,)
    reports = (PREDICTED_DECREASE, DECAY_EXPONENT)

    decay_fit: DecayFit = saved("decay fit")
    allowed_decrease: Tensor | float = saved("allowed decrease")
    usual_decrease: tuple[Tensor, Tensor] | None = saved("usual decrease")  # with OVER_PEAK times its recent peaks
    radius: Tensor | None = saved("radius")  # the share of max_change that inner layers have now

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
        self.decay_fit, self.allowed_decrease = DecayFit(), self.max_gain

    def shape_update(self, step: Step, update: Vector) -> Vector:
        preconditioner = step.preconditioner
        assert preconditioner is not None
        if preconditioner.remaining_loss is None:
            return update
        if self.pace is not None and step.remaining_loss is not None:
            self.decay_fit.observe(step.index + 1, step.remaining_loss)
            exponent = self.decay_fit.exponent().clamp(min=LEAST_EXPONENT / (step.index + 1) ** 0.5)
            self.allowed_decrease = (self.pace * exponent).clamp(max=self.max_gain)
            step.report(self, DECAY_EXPONENT, exponent)
        length = (_noise_length(step) / preconditioner.remaining_loss).nan_to_num_().clamp_(*LENGTH_RANGE)
        self.radius = self._radius_after(length, step.index)
        length = self._smoothed(length, step.index)
        step.report(self, PREDICTED_DECREASE, length)
        scale = torch.minimum(length.div(self.fraction).rsqrt_(), self.allowed_decrease / length).clamp_(max=1)
        step.scaled_by(scale)
        if self.max_change is None:
            return vectors.scaled(update, scale)
        direction, blocks = {name: step.direction[name] for name in update}, preconditioner.blocks
        limits = _change_limits(
            step, blocks, direction, self.max_change, blocks.output_layers, OUTPUT_ROOM, self.radius
        )
        step.count("parameters_limited", limits < scale)
        return vectors.scaled_each(update, torch.minimum(limits, scale))

    def _radius_after(self, length: Tensor, index: int) -> Tensor:
        if self.usual_decrease is None or self.radius is None:
            return torch.full_like(length, FIRST_RADIUS)
        # In the first steps the length leaps because the curvature is still forming.
        cut = (
            (self.usual_decrease[1] / length).mul_(OUTLIER / OVER_PEAK).clamp_(DEEPEST_CUT if index >= RECENT else 1, 1)
        )
        recovery = max(1 / (index + RECENT), SLOWEST_RECOVERY)
        return (cut * self.radius).lerp_(cut, recovery).clamp_(min=LEAST_RADIUS)

    def _smoothed(self, length: Tensor, index: int) -> Tensor:
        weight, ceiling = max(1 - LENGTH_DECAY, RECENT / (index + 1)), OVER_PEAK * length
        if self.usual_decrease is None or weight >= 1:
            self.usual_decrease = length, ceiling
            return length
        usual = self.usual_decrease[0]
        ceiling.clamp_(min=PEAK_DECAY * self.usual_decrease[1])
        # A mean forgets slowly, and would hold the steps back long after a spike or a change of task.
        usual = usual.lerp(torch.minimum(length, OUTLIER * usual), weight).clamp_(max=ceiling)
        self.usual_decrease = usual, ceiling
        return torch.maximum(usual, length / OUTLIER)


@STEP_RULES.register("change-limit")
class ChangeLimit(StepRule):
    """Shortens the whole update until no inner layer moves by more than `max_change` of its weights' norm.

    Weights smaller than their usual initial size count as that large. Output layers, and parameters that belong to
    no layer, may move by any amount.
    """

    needs = Need.STATISTICS
    reports = (SHORTENED,)

    def __init__(self, max_change: float = MAX_CHANGE) -> None:
        self.max_change = settings.positive("max_change", max_change)

    def shape_update(self, step: Step, update: Vector) -> Vector:
        assert step.preconditioner is not None
        blocks = step.preconditioner.blocks
        free = blocks.output_layers.union(layout for layout in blocks.by_layout if layout.kind == WHOLE)
        limits = _change_limits(step, blocks, update, self.max_change, free, torch.inf, step.like.new_ones(()))
        step.count("parameters_limited", limits < 1)
        step.scaled_by(scale := limits.min().clamp_(max=1))
        step.report(self, SHORTENED, shortened := bool(scale < 1))
        return vectors.scaled(update, scale) if shortened else update


def _noise_length(step: Step) -> Tensor:
    """P's squared length, as it would be without momentum if all of it were noise."""
    lengths = []
    for group, part in step.by_group(step.direction):
        length, momentum = vectors.dot(part, step.signal), group.get("momentum", 0.0)
        lengths.append(length * ((1 + momentum) / (1 - momentum)) if momentum else length)
    return sum(lengths[1:], lengths[0])


def _change_limits(
    step: Step, blocks: Blocks, move: Vector, max_change: float, freer: frozenset[Layout], room: float, radius: Tensor
) -> Tensor:
    """For each parameter, the multiple of the move that changes its block by `max_change` times `radius` or `room`."""
    layouts = tuple(blocks.of_name[name].layout for name in move)
    together, usual, inner, outer = _grouping(layouts, max_change, freer, room, step.like.device, step.like.dtype)
    weights = [vectors.cast(step.origin[name], step.like.dtype) for name in move]
    sizes, moves = vectors.squared_norms([*weights, *move.values()]).view(2, -1) @ together
    return torch.maximum(sizes, usual).div_(moves).sqrt_().mul_(outer.addcmul(inner, radius))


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
