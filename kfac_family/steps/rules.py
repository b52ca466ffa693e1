"""From a direction to an update."""

from collections import defaultdict
from typing import Any, ClassVar

import torch

from kfac_family.core import settings, vectors
from kfac_family.core.part import Need, Part, saved
from kfac_family.core.precision import off_mps
from kfac_family.core.registries import STEP_RULES
from kfac_family.core.vectors import Vector
from kfac_family.steps.step import Step

LENGTH, MOMENTUM = "the length of the step", "the momentum"
RECENT = 8.0  # a running average looks back over one step in this many of the run


class StepRule(Part):
    """Shapes the gradient before the solver, or the update after it."""

    sets: ClassVar[tuple[str, ...]] = ()  # what it decides, such as "the length of the step" or "the momentum"
    sets_alone: ClassVar[bool] = False  # whether it cannot work with another rule that decides any of that

    @classmethod
    def only_controls(cls) -> bool:
        """Whether it only sets length or momentum, by the word of the class that wrote its methods."""
        declarer = next(base for base in cls.__mro__ if "sets" in vars(base))
        unchanged = all(
            getattr(cls, name) is getattr(declarer, name, None) for name in ("shape_signal", "shape_update")
        )
        return unchanged and bool(cls.sets) and {LENGTH, MOMENTUM}.issuperset(cls.sets)

    def group_defaults(self) -> dict[str, Any]:
        """Settings that it reads from each parameter group."""
        return {}

    def shape_signal(self, step: Step) -> Vector | None:
        """Replace `step.signal` before the solver, or return what replaces it."""
        return None

    def shape_update(self, step: Step, update: Vector) -> Vector | None:
        """Return the update to go on with, or None to give up the step."""
        return update

    def rejected(self) -> None:
        """Called when a rule or the damping policy has given up the step."""


@STEP_RULES.register("momentum")
class Momentum(StepRule):
    """M <- beta M + (1 - beta) D takes the place of the gradient D. Beta is each group's `momentum`.

    `debias` divides M by the weight that it has gathered. The first `delay` gradients are left out.
    """

    sets = (MOMENTUM,)

    average: Vector = saved("average", {})
    missing: dict[str, float] = saved("missing", {})  # the weight that the initial zero still has

    def __init__(self, momentum: float = 0.9, *, debias: bool = False, delay: int = 0) -> None:
        self.momentum, self.debias = settings.fraction("momentum", momentum), debias
        self.delay = settings.count("delay", delay, 0)

    def group_defaults(self) -> dict[str, Any]:
        return {"momentum": self.momentum}

    def shape_signal(self, step: Step) -> None:
        if step.index < self.delay:
            return
        signal = dict(step.signal)
        for group, part in step.by_group(step.signal):
            if beta := group["momentum"]:
                weights = [1 - beta] * len(part)
                if self.debias:
                    self.missing |= {name: beta * self.missing.get(name, 1.0) for name in part}
                    weights = [(1 - beta) / (1 - self.missing[name]) for name in part]
                old = vectors.recalled(self.average, part)
                averages = dict(
                    zip(part, torch._foreach_lerp(list(old.values()), list(part.values()), weights), strict=True)
                )
                self.average |= averages
                signal |= averages
        step.signal = signal


@STEP_RULES.register("nesterov")
class Nesterov(Momentum):
    """Looks ahead: beta M + (1 - beta) D takes the place of D. Blocks whose rule is Adam's get M itself."""

    sets = (MOMENTUM,)

    def shape_signal(self, step: Step) -> None:
        gradient, blocks = step.signal, step.preconditioner.blocks.of_name if step.preconditioner else {}
        super().shape_signal(step)
        for group, part in step.by_group(step.signal):
            names = [name for name in part if name not in blocks or blocks[name].rule.looks_ahead]
            if names and (beta := group["momentum"]):
                weights = [(1 - beta) / (1 - beta * self.missing.get(name, 0.0)) for name in names]
                ahead = torch._foreach_lerp([part[name] for name in names], [gradient[name] for name in names], weights)
                step.signal = step.signal | dict(zip(names, ahead, strict=True))


@STEP_RULES.register("averaging")
class Averaging(StepRule):
    """Keeps the weights at `share` of the way from the plain iterate z to its running average x.

    The updates move z, and step t moves x by `min(1, recent / t)` of the way to z. This takes out noise as a falling
    learning rate would, without knowing the last step (Defazio et al., 2024). A change of `lr` rescales z - x.
    """

    sets = (MOMENTUM,)

    ahead: Vector = saved("ahead", {})  # z - x, before x followed
    kept: dict[str, tuple[float, float]] = saved("kept", {})  # the share of it that was left, and the rate then

    def __init__(self, share: float = 0.75, recent: float = RECENT) -> None:
        self.share, self.recent = settings.fraction("averaging", share), settings.positive("recent", recent)

    def shape_update(self, step: Step, update: Vector) -> Vector:
        if not self.share:
            return update
        follows, result = min(1.0, self.recent / (step.index + 1)), dict(update)
        for group, part in step.by_group(update):
            rate, alike = float(group["lr"]), defaultdict[float, Vector](dict)
            for name, tensor in part.items():
                kept, earlier_rate = self.kept.get(name, (0.0, 0.0))
                alike[kept * (rate / earlier_rate) if earlier_rate else 0.0][name] = tensor
            for kept, own in alike.items():
                self.ahead |= vectors.added(own, self.ahead, kept) if kept else own
            self.kept |= dict.fromkeys(part, (1 - follows, rate))
            moves = list(vectors.scaled(part, 1 - self.share).values())
            torch._foreach_add_(moves, [self.ahead[name] for name in part], alpha=self.share * follows)
            result |= zip(part, moves, strict=True)
        return result

    def rejected(self) -> None:
        self.ahead, self.kept = {}, {}  # the pull towards z may be what went uphill, and no lambda would shorten it


@STEP_RULES.register("masking")
class Masking(StepRule):
    """An entry with no gradient stays still if it is zero, as a pruned weight is, or if it has no momentum either.

    The factors mix entries, and would otherwise move those whose gradient the user has masked. The second case holds
    for a bias only if it has a gradient hook: before a norm its gradient is rounding, which is zero by chance.
    """

    sets = (LENGTH,)

    def shape_update(self, step: Step, update: Vector) -> Vector:
        gradients, signals = ([each[name] for name in update] for each in (step.gradient, step.signal))
        weights = [vectors.cast(step.origin[name], step.like.dtype) for name in update]
        # Without momentum, a masked entry cannot be told from one that only this batch missed.
        earlier = [
            own if own is not new and _may_be_frozen(step.parameters[name]) else each
            for name, each, own, new in zip(update, weights, signals, gradients, strict=True)
        ]
        # This is zero where both terms are. The small factor keeps them from cancelling, and the sign from underflow.
        masks = torch._foreach_addcmul(
            gradients, weights, torch._foreach_sign(earlier), torch.finfo(step.like.dtype).eps
        )
        torch._foreach_sign_(masks)
        torch._foreach_abs_(masks)
        torch._foreach_mul_(masks, list(update.values()))
        return dict(zip(update, masks, strict=True))


def _may_be_frozen(parameter: torch.Tensor) -> bool:
    return parameter.ndim > 1 or bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


@STEP_RULES.register("grafting")
class Grafting(StepRule):
    """Give each parameter's update the length of the one that `onto`, "adam" or "sgd", would make."""

    sets = (LENGTH,)

    variance: Vector = saved("variance", {})
    updates: dict[str, int] = saved("updates", {})

    def __init__(self, onto: str = "adam", decay: float = 0.999, epsilon: float = 1e-8) -> None:
        self.onto = settings.choice("grafting", onto, ("adam", "sgd"))
        self.decay, self.epsilon = settings.fraction("decay", decay), settings.positive("epsilon", epsilon)

    def shape_update(self, step: Step, update: Vector) -> Vector:
        model = [step.signal[name] for name in update]
        if self.onto == "adam":
            gradients = [step.gradient[name] for name in update]
            self.updates |= {name: self.updates.get(name, 0) + 1 for name in update}
            weights = [(1 - self.decay) / (1 - self.decay ** self.updates[name]) for name in update]
            old = list(vectors.recalled(self.variance, update).values())
            variances = torch._foreach_lerp(old, torch._foreach_mul(gradients, gradients), weights)
            self.variance |= dict(zip(update, variances, strict=True))
            model = list(torch._foreach_div(model, torch._foreach_add(torch._foreach_sqrt(variances), self.epsilon)))
        wanted, own = (torch.stack(torch._foreach_norm(part)) for part in (model, [step.direction[n] for n in update]))
        ratios = torch.where(own > 0, wanted / own, 0.0)
        return vectors.scaled_each(update, ratios)


@STEP_RULES.register("backtracking")
class Backtracking(StepRule):
    """Shrink the update until the objective falls by `sufficient` times the predicted decrease, or give it up."""

    needs = Need.REPLAY

    def __init__(self, sufficient: float = 1e-4, shrink: float = 0.5, max_trials: int = 30) -> None:
        self.sufficient = settings.number("sufficient", sufficient, 0, 1, ends="()")
        self.shrink = settings.number("shrink", shrink, 0, 1, ends="()")
        self.max_trials = settings.count("max_trials", max_trials)

    def shape_update(self, step: Step, update: Vector) -> Vector | None:
        slope = float(vectors.dot(step.gradient, update))
        for trial in range(self.max_trials if slope < 0 else 0):
            scale = self.shrink**trial
            candidate = vectors.scaled(update, scale) if trial else update
            if step.change(candidate) <= self.sufficient * scale * slope:
                step.scaled_by(scale)
                return candidate
        return None


@STEP_RULES.register("quadratic-model")
class QuadraticModel(StepRule):
    """The combination of the direction and the last update that minimises the damped Gauss-Newton model.

    It chooses both the learning rate and the momentum, so `lr` should be 1. It needs gradients with little noise.
    """

    needs = Need.CURVATURE
    sets, sets_alone = (LENGTH, MOMENTUM), True

    previous: Vector = saved("previous", {})

    def __init__(self, momentum: bool = True) -> None:
        self.momentum = momentum

    def shape_update(self, step: Step, update: Vector) -> Vector:
        spanning = [step.direction, vectors.recalled(self.previous, update)] if self.previous else [step.direction]
        flat = torch.stack([vectors.flatten(vector) for vector in spanning])
        form = off_mps(step.curvature_between(spanning) + step.damping * flat @ flat.T).double()
        # In units in which both vectors have length 1, so that the cut-off finds only true dependence.
        units = torch.where(form.diagonal() > 0, form.diagonal().rsqrt(), 0.0)
        inverse = torch.linalg.pinv((units * form * units[:, None]).nan_to_num(), rtol=1e-6, hermitian=True)
        slopes = off_mps(flat @ vectors.flatten(step.gradient))
        weights = (-units * (inverse @ (units * slopes))).to(flat.dtype).to(flat.device)
        step.scaled_by(-weights[0])
        step.diagnostics["momentum"] = weights[1] if self.previous else 0.0
        update = step.times_rate(vectors.unflatten(weights @ flat, update))
        if self.momentum:
            self.previous = self.previous | update
        return update
