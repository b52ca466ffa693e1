"""Policies for the value of lambda."""

from collections.abc import Callable, Mapping, Sequence
from math import isfinite, nan
from typing import Any, ClassVar, Protocol

from torch import Tensor

from kfac_family.core import settings, vectors
from kfac_family.core.part import Need, Part, saved
from kfac_family.core.registries import DAMPING
from kfac_family.core.vectors import Vector

# What the built-in policies consult. The first is a share of the remaining loss.
PREDICTED_DECREASE, DECAY_EXPONENT = "predicted decrease", "decay exponent"
REACH = "reach"  # the direction's length, over that which a step could use
SHORTENED = "shortened"  # whether the direction was longer than the curvature can vouch for
EXACTLY_DAMPED = "exactly damped"  # whether the solver added lambda to the exact curvature

LEAST_INPUT_SHARE = 1e-12


class Proposal(Protocol):
    """What the built-in policies read of the `Step` that they are given."""

    index: int
    loss: Any
    preconditioner: Any
    gradient: Vector
    damping: Tensor
    direction: Vector
    update: Vector | None
    diagnostics: dict[str, Any]

    def objective(self) -> float: ...
    def change(self, update: Vector) -> float: ...
    def descent(self, direction: Vector) -> Vector: ...
    def scaled_by(self, scale: float) -> None: ...
    def curvature_between(self, spanning: Sequence[Vector]) -> Tensor: ...
    def reports_for(self, part: Part) -> dict[str, Any]: ...


class Policy(Part):
    """Holds `value`, and may change it after each step.

    With `relative`, lambda is `value` times the typical eigenvalue of the estimated curvature, and so follows
    the scale of the loss.
    """

    input_share: Tensor | float = 1.0  # of lambda, for the input side of a Kronecker product

    def __init__(self, value: float, relative: bool = False) -> None:
        self.value, self.relative = settings.positive("damping", value), relative

    def unit(self, typical: Tensor, saturation: Tensor | float) -> Tensor:
        """What a `relative` value is a multiple of. See `Preconditioner.saturation`."""
        return typical

    def adapt(self, step: Any) -> None:
        """Called with the `Step` once its update is chosen. Setting `step.update = None` rejects it."""

    def prepare(self) -> None:
        """Called before blocks are factorised, which is when a new `input_share` takes effect."""


@DAMPING.register("constant")
class Constant(Policy):
    """A fixed value."""


@DAMPING.register("balanced")
class Balanced(Policy):
    """`value` typical eigenvalues, but more where the loss has saturated, and less where lambda holds the step back.

    A softmax that is sure of itself has no curvature. Lambda does not follow it down, or nothing would bound the step
    for an example that it gets wrong.

    A few large eigenvalues, as from one input in other units, can make lambda hide all the other directions. So the
    input sides get a share of it, which falls while the direction is shorter than a step could be, as `Polyak`
    reports. The output sides keep theirs, or rounding would drive a softmax's logits along their common offset.
    """

    consults: ClassVar[Mapping[str, bool]] = {REACH: False}

    input_share: Tensor | float = saved("input share", 1.0)
    reach: Tensor | None = saved("reach")  # the largest since the last factorisation, so that rare batches count

    def __init__(self, value: float = 0.02) -> None:
        super().__init__(value, relative=True)

    def unit(self, typical: Tensor, saturation: Tensor | float) -> Tensor:
        return typical * saturation

    def adapt(self, step: Proposal) -> None:
        if (reach := step.reports_for(self).get(REACH)) is not None:
            self.reach = reach if self.reach is None else reach.maximum(self.reach)

    def prepare(self) -> None:
        if self.reach is not None:
            self.input_share = self.reach.nan_to_num(1.0).mul_(self.input_share).clamp_(LEAST_INPUT_SHARE, 1)
            self.reach = None


@DAMPING.register("relaxing")
class Relaxing(Policy):
    """`value` typical eigenvalues, with less of it on the input sides while the predicted decrease is small.

    A few large eigenvalues, as from one input in other units, can make that lambda hide all the other directions.
    The predicted decrease should be that of a Newton step to a perfect fit, and more while the loss falls fast, which
    shows that there is little noise to damp. `TrustRegion` reports both; without it, lambda is never relaxed.
    The output sides keep theirs, or rounding would drive a softmax's logits along their common offset.
    """

    NEWTON_DECREASE = 2.0  # on a quadratic, the slope predicts twice the fall
    FAST_EXPONENT, FAST_DECREASE, EXPONENT_KNOWN_FROM = 1.25, 40.0, 16
    FASTEST = 10.0

    consults: ClassVar[Mapping[str, bool]] = {PREDICTED_DECREASE: False, DECAY_EXPONENT: False}

    input_share: Tensor | float = saved("input share", 1.0)
    predicted_decrease: Tensor | None = saved("predicted decrease")
    decay_exponent: Tensor | None = saved("decay exponent")

    def __init__(self, value: float = 0.04) -> None:
        super().__init__(value, relative=True)

    def adapt(self, step: Proposal) -> None:
        reports = step.reports_for(self)
        self.predicted_decrease = reports.get(PREDICTED_DECREASE)
        if step.index >= self.EXPONENT_KNOWN_FROM:
            self.decay_exponent = reports.get(DECAY_EXPONENT, self.decay_exponent)

    def prepare(self) -> None:
        if self.predicted_decrease is not None:
            speed = 0.0 if self.decay_exponent is None else (self.decay_exponent / self.FAST_EXPONENT).clamp_(max=1)
            wanted = self.NEWTON_DECREASE + self.FAST_DECREASE * speed**4
            factor = (self.predicted_decrease / wanted).square_().clamp_(1 / self.FASTEST, self.FASTEST)
            self.input_share = factor.mul_(self.input_share).clamp_(LEAST_INPUT_SHARE, 1)


@DAMPING.register("scheduled")
class Scheduled(Policy):
    """`schedule(index)` at the step with that index, counted from 0."""

    def __init__(self, schedule: Callable[[int], float], relative: bool = False) -> None:
        if not callable(schedule):
            raise TypeError(f"schedule must be a function of the step's index, not {schedule!r}.")
        super().__init__(schedule(0), relative)
        self.schedule = schedule

    def adapt(self, step: Proposal) -> None:
        self.value = settings.positive(
            f"the damping scheduled for step {step.index + 1}", self.schedule(step.index + 1)
        )


@DAMPING.register("levenberg-marquardt")
class LevenbergMarquardt(Policy):
    """Adapts lambda to rho, the change of the objective over the change that its Gauss-Newton model predicts.

    Lambda is multiplied by `drop` if rho > `upper`, and by `boost` if rho < `lower`. It also rises if `ChangeLimit`
    shortened the step. With `reject`, a step that raises the objective is undone. Rho is measured on every `every`-th
    step, and on each step after one outside those bounds.

    With `accelerate`, the factor is squared at each repeat, up to its eighth power. Under CG, a drop instead goes
    straight to where lambda has a small part in the step, and no further. A step too short to change the objective
    does not raise lambda.

    A step can fit its own batch and harm all others. With `validate`, the next batch measures its gain again, if that
    is another one, at the cost of one evaluation. Lambda then stays high enough that, in the mean, the unconfirmed part
    of the predicted decrease is at most the remaining loss. A step that had less lambda is shortened in proportion,
    and from then on `relative` is False.
    """

    LIMITS = (1e-15, 1e15)
    # Truncated CG earns a good rho at any lambda, which would fall without end and spoil the preconditioner.
    LEAST_SHARE = 0.3
    LARGEST_DROP = 1e-3
    SAME_BATCH = 1e-3  # as a share of the last step's gain
    RECENT = 8.0  # the means look back over one step in this many of the run, so that rare batches count
    RELEASE = 7  # the bound must fade steeply, or it would slow the fall of lambda on large batches

    consults: ClassVar[Mapping[str, bool]] = {SHORTENED: False, EXACTLY_DAMPED: False}

    streak: int = saved("streak", 0)  # how many boosts in a row, or minus how many drops
    last: Vector = saved("last update", {})  # which awaits the next batch's verdict
    last_change: float = saved("last change", 0.0)  # that it brought on its own batch
    last_objective: float = saved("last objective", 0.0)
    # Of a step's gain, the next batch's difference from it, g'd, lambda g'd, and the remaining loss.
    means: tuple[float, ...] = saved("means", (0.0,) * 5)
    was_relative: bool = saved("was relative", False)

    def __init__(
        self,
        value: float = 1.0,
        relative: bool = False,
        *,
        drop: float = 2 / 3,
        boost: float = 3 / 2,
        lower: float = 0.25,
        upper: float = 0.75,
        every: int = 1,
        accelerate: bool = True,
        reject: bool = True,
        validate: bool = False,
    ) -> None:
        super().__init__(value, relative)
        self.drop = settings.number("drop", drop, 0, 1, ends="()")
        self.boost = settings.number("boost", boost, 1, ends="()")
        self.upper = settings.positive("upper", upper)
        self.lower = settings.number("lower", lower, 0, self.upper, ends="[]")
        self.every = settings.count("every", every)
        self.accelerate, self.reject, self.validate = accelerate, reject, validate
        if validate and self.every > 1:
            raise ValueError("validate=True judges every step, so it needs every=1.")

    @property
    def needs(self) -> Need:  # type: ignore[override]
        return Need.REPLAY | Need.CURVATURE | (Need.STATISTICS if self.was_relative else Need.NOTHING)

    def needs_at(self, index: int) -> Need:
        return self.needs if self.streak or index % self.every == 0 else Need.NOTHING

    def adapt(self, step: Proposal) -> None:
        if not self.needs_at(step.index):
            return
        shortfall = self._least_damping(step) / float(step.damping) if self.validate else 0.0
        if shortfall > 1:
            if self.relative:  # it would fall with the curvature of an easy batch, and give that the say of a hard one
                self.value, self.relative, self.was_relative = float(step.damping), False, True
            if step.update is not None:
                step.update = vectors.scaled(step.update, 1 / shortfall)
                step.scaled_by(1 / shortfall)
        rho, share, reports = nan, None, step.reports_for(self)
        self.last, self.last_change = {}, 0.0
        if (update := step.update) is not None:
            curvature = step.curvature_between([update])[0, 0]
            predicted, actual = float(vectors.dot(step.gradient, update) + curvature / 2), step.change(update)
            if predicted == 0:
                return
            if predicted < 0:  # a step that its own model expects to go uphill is a failure
                rho = actual / predicted
            if self.accelerate and reports.get(EXACTLY_DAMPED):
                share = float(step.damping * vectors.dot(update, update) / curvature)
                if shortfall:  # the lower bound already ends the fall
                    share = max(share, self.LEAST_SHARE)
            if self.reject and not actual <= 0:
                step.update = None
            if self.validate and actual < 0:
                self.last, self.last_change, self.last_objective = update, actual, step.objective() + actual
        step.diagnostics["rho"] = rho
        move = -1 if rho > self.upper else 0 if rho >= self.lower else 1
        if self.accelerate and move > 0 and step.change(update or step.descent(step.direction)) == 0:
            move = 0  # or lambda would climb to where no later step can be measured either
        if reports.get(SHORTENED):  # the shortened step has a good rho, which says nothing for lambda
            move, self.streak = 1, 0
        self.streak = self.streak + move if self.streak * move > 0 else move
        if (factor := max(self._factor(share) if move else 1.0, shortfall)) != 1:
            self.value = min(max(self.value * factor, self.LIMITS[0]), self.LIMITS[1])

    def _least_damping(self, step: Proposal) -> float:
        """Take this batch into the means. Where lambda rules the step, g'd is inversely proportional to it."""
        gain, difference = -self.last_change, 0.0
        if self.last and abs(step.objective() - self.last_objective) > self.SAME_BATCH * gain:
            difference = abs(gain - step.change(vectors.scaled(vectors.recalled(self.last, step.gradient), -1.0)))
        remaining = step.preconditioner and step.preconditioner.remaining_loss
        loss = abs(float(step.loss if remaining is None else remaining))
        decrease = float(vectors.dot(step.gradient, step.direction))
        latest = gain, difference, decrease, float(step.damping) * decrease, loss
        if all(map(isfinite, latest)):
            weight = self.RECENT / (step.index + self.RECENT)
            self.means = tuple(mean + weight * (new - mean) for mean, new in zip(self.means, latest, strict=True))
        gain, difference, decrease, damped_decrease, loss = self.means
        if min(gain, decrease, loss) <= 0:
            return 0.0
        overfit = min(difference / gain, 1.0) * decrease / loss
        return damped_decrease / decrease * overfit * min(overfit, 1.0) ** self.RELEASE

    def _factor(self, share: float | None) -> float:
        """`share` is lambda |d|^2 / d'Gd, where that tells lambda's part in the step d."""
        if self.streak < 0 and share is not None:
            return 1.0 if share < self.LEAST_SHARE else min(self.drop, max(self.LEAST_SHARE / share, self.LARGEST_DROP))
        power = min(2 ** (abs(self.streak) - 1), 8) if self.accelerate else 1
        return float((self.boost if self.streak > 0 else self.drop) ** power)


def as_policy(damping: float | Policy) -> Policy:
    return damping if isinstance(damping, Policy) else Constant(damping)
