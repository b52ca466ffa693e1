"""The default step length."""

import torch
from torch import Tensor

from kfac_family.core import settings, vectors
from kfac_family.core.part import Need, saved
from kfac_family.core.registries import STEP_RULES
from kfac_family.core.vectors import Vector
from kfac_family.damping.policies import DECAY_EXPONENT, PREDICTED_DECREASE, REACH
from kfac_family.steps.changes import Grouping, grouping, whole_change
from kfac_family.steps.rules import LENGTH, RECENT, StepRule
from kfac_family.steps.step import Step


@STEP_RULES.register("polyak")
class Polyak(StepRule):
    """A length for each layer, at which the step predicts a set share of the remaining loss h, as Polyak's does.

    Noise raises the loss in proportion to the predicted decrease, so that is `gain` times p h, where h has fallen as
    steps^-p. All layers move equally far in the curvature's norm, so that none holds back the others.
    The learning rate acts afterwards, so a schedule always takes effect.

    Args:
        gain: The predicted decrease, in units of p h. A momentum of beta multiplies it by 1 - beta, as it does noise.
        longest: The most that a length may be, where 1 is a Newton step. Each layer's would fit the batch by itself.
            It is divided by the loss's saturation, or the weights would grow without end once the data is fitted.
        max_change: A block moves by at most this fraction of its weights, or of their usual initial size; an output
            layer three times as far. Curvature says nothing of larger moves, and a new network has little of it.
    """

    needs, sets = Need.STATISTICS, (LENGTH,)
    reports = (PREDICTED_DECREASE, DECAY_EXPONENT, REACH)

    measured_at: int = saved("measured at", 0)
    loss: Tensor | None = saved("loss")  # h, the recent mean
    log_loss: Tensor | None = saved("log loss")  # the mean of log h over the whole run
    exponent: Tensor | None = saved("decay exponent")
    decreases: Vector = saved("predicted decreases", {})  # for each parameter, the recent mean at a length of 1

    def __init__(self, gain: float = 2.0, longest: float = 0.1, max_change: float | None = 0.1) -> None:
        self.gain, self.longest = settings.positive("gain", gain), settings.positive("longest", longest)
        self.max_change = None if max_change is None else settings.positive("max_change", max_change)

    def shape_update(self, step: Step, update: Vector) -> Vector:
        assert step.preconditioner is not None
        measured = step.preconditioner.remaining_loss if self.loss is None else step.remaining_loss
        if measured is not None:
            self._observe(step.index + 1, measured)
        if self.loss is None or self.exponent is None:
            return update
        direction = {name: step.direction[name] for name in update}
        blocks = grouping(step, direction)
        decreases = self._mean_decreases(step, direction, blocks)
        step.report(self, PREDICTED_DECREASE, (total := decreases.sum()) / self.loss)
        step.report(self, DECAY_EXPONENT, self.exponent)

        allowed, saturation = self.gain * self.exponent * self.loss, step.preconditioner.saturation
        whole = whole_change(step, direction, blocks).mul_(blocks.room)
        lengths = self._share_out(allowed, decreases, blocks).clamp_(max=self.longest / saturation)
        if self.max_change is not None:
            step.count("parameters_limited", (limits := whole * self.max_change) < lengths)
            lengths = torch.minimum(lengths, limits)
        step.report(self, REACH, self._reach(total * saturation / allowed, whole.min(), self.exponent))
        step.scaled_by(lengths.min())
        return vectors.scaled_each(update, lengths)

    def _observe(self, steps: int, measured: Tensor) -> None:
        earlier, self.measured_at = self.measured_at / steps, steps
        measured = measured.clamp(min=torch.finfo(measured.dtype).tiny)
        self.loss = measured if self.loss is None else measured.lerp(self.loss, earlier**RECENT)
        log = self.loss.log()
        self.log_loss = log if self.log_loss is None else log.lerp(self.log_loss, earlier)
        self.exponent = self._exponent(self.log_loss - log, steps)

    def _exponent(self, fall: Tensor, steps: int) -> Tensor:
        """A steep rise means a new task. A mild one may be the steps' own noise, which longer steps would feed."""
        return torch.maximum(fall, (-1 - fall).clamp_(0, 1)).add_(steps**-0.5)  # a plateau must be crossed too

    def _mean_decreases(self, step: Step, direction: Vector, blocks: Grouping) -> Tensor:
        """A block's is spread evenly over its parameters, since one of them alone may predict a rise."""
        momenta = {name: group.get("momentum", 0.0) for group, names in step.groups for name in names}
        shares = vectors.constants(tuple(1 - momenta[name] for name in direction), step.like)
        new = (vectors.dots(direction, step.signal).div_(shares) @ blocks.together).div_(blocks.members)
        new.clamp_(min=torch.finfo(new.dtype).tiny)
        known = self.decreases
        if not known.keys() >= direction.keys():
            known = dict(zip(direction, new, strict=True)) | known
        old, weight = torch.stack([known[name] for name in direction]), min(1.0, RECENT / (step.index + 1))
        used, kept = self._means(old, new, weight)
        self.decreases = known | dict(zip(direction, kept.unbind(), strict=True))
        return used

    def _means(self, old: Tensor, new: Tensor, weight: float) -> tuple[Tensor, Tensor]:
        """The mean for this step, with which a hard batch counts for more than an easy one, and that for later ones.

        The second at most doubles, or one outlier would hold back the rest of the run.
        """
        kept = new if weight == 1 else old.lerp(new, (old.sum() / new.sum()).clamp_(max=weight))
        return old.lerp(new, weight), kept

    def _share_out(self, allowed: Tensor, decreases: Tensor, blocks: Grouping) -> Tensor:
        norms = (decreases @ blocks.together).sqrt_()
        return allowed / (norms / blocks.members).sum() / norms

    def _reach(self, over_allowed: Tensor, whole: Tensor, exponent: Tensor) -> Tensor:
        """Less damping also lengthens a step in directions without curvature, which only a falling loss justifies."""
        return torch.maximum(over_allowed, (whole * exponent.square()).reciprocal_()).mul_(self.longest)
