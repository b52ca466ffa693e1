"""Step rules that bound the length of an update."""

import torch
from torch import Tensor

from kfac_family.core import settings, vectors
from kfac_family.core.part import Need, saved
from kfac_family.core.registries import STEP_RULES
from kfac_family.core.vectors import Vector
from kfac_family.curvature.estimation.plan import WHOLE
from kfac_family.damping.policies import DECAY_EXPONENT, PREDICTED_DECREASE, REACH, SHORTENED, Relaxing
from kfac_family.steps.changes import grouping, whole_change
from kfac_family.steps.decay_fit import DecayFit
from kfac_family.steps.rules import LENGTH, RECENT, StepRule
from kfac_family.steps.step import Step

MAX_CHANGE = 0.2
LEAST_EXPONENT = 1.0  # over the root of the steps: a plateau still has to be crossed
OUTLIER = 8.0  # a direction may be this many times the usual squared length before it is shortened further
LENGTH_DECAY, LENGTH_RANGE = 0.95, (1e-4, 1e12)
PEAK_DECAY, OVER_PEAK = 0.75, 4.0
FIRST_RADIUS, LEAST_RADIUS = 0.5, 0.1  # shares of max_change; a new network's layers all push the same way
DEEPEST_CUT, SLOWEST_RECOVERY = 1 / 3, 2e-3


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
    reports = (PREDICTED_DECREASE, DECAY_EXPONENT, REACH)

    decay_fit: DecayFit = saved("decay fit")
    allowed_decrease: Tensor | float = saved("allowed decrease")
    usual_decrease: tuple[Tensor, Tensor] | None = saved("usual decrease")  # with OVER_PEAK times its recent peaks
    radius: Tensor | None = saved("radius")  # the share of max_change that inner layers have now

    def __init__(
        self,
        fraction: float = 0.04,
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
        step.report(self, REACH, length / Relaxing.NEWTON_DECREASE)
        scale = torch.minimum(length.div(self.fraction).rsqrt_(), self.allowed_decrease / length).clamp_(max=1)
        step.scaled_by(scale)
        if self.max_change is None:
            return vectors.scaled(update, scale)
        direction, blocks = {name: step.direction[name] for name in update}, grouping(step, update)
        reach = torch.where(blocks.room > 1, blocks.room, self.radius) * self.max_change
        limits = whole_change(step, direction, blocks).mul_(reach)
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
        layouts = (blocks.of_name[name].layout for name in update)
        reach = (
            torch.inf if each.kind == WHOLE or each in blocks.output_layers else self.max_change for each in layouts
        )
        limits = whole_change(step, update, grouping(step, update)).mul_(vectors.constants(tuple(reach), step.like))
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
