"""The optimizer that every method is a recipe for."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from kfac_family import checkpoint, settings, wrappers
from kfac_family.batch import Closure, Closures
from kfac_family.curvature.block import Block
from kfac_family.curvature.preconditioner import Preconditioner, Statistics
from kfac_family.damping.policies import Policy
from kfac_family.groups import check_group
from kfac_family.guard import Guard
from kfac_family.intake import Intake
from kfac_family.part import snapshot
from kfac_family.precision import full_precision
from kfac_family.recipe import Estimators, Recipe
from kfac_family.step import Step
from kfac_family.steps.rules import StepRule
from kfac_family.steps.solvers import Solver
from kfac_family.subject import Subject
from kfac_family.summary import Summary, summarise

Parameters = Iterable[Tensor] | Iterable[dict[str, Any]]


class SecondOrder(torch.optim.Optimizer):
    """Any estimator, with any damping policy, solver and step rules.

    Args:
        model: The model, unmodified. It may be wrapped in DistributedDataParallel or compiled.
        estimator: An `Estimator`; a mapping from patterns of parameter names, such as `"head.*"`, to several;
            or None for a solver that needs none.
        lr: The learning rate.
        damping: Lambda, as a number or a policy.
        solver: From the gradient to a direction; the estimator's own inverse by default.
        steps: Step rules, applied in order.
        weight_decay: The coefficient of an L2 term, `weight_decay / 2 * |w|^2`, in the objective.
        decoupled_weight_decay: Multiply the weights by `1 - lr * weight_decay` instead.
        params: Parameters or parameter groups, if not all of the model's.
        strict: Raise where a parameter can get no factors from its layer, instead of using a fallback.
        seed: Of the optimizer's own random numbers. The global streams are never used.
    """

    def __init__(
        self,
        model: nn.Module,
        estimator: Estimators,
        *,
        lr: float,
        damping: float | Policy,
        solver: Solver | None = None,
        steps: Sequence[StepRule] = (),
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        params: Parameters | None = None,
        strict: bool = False,
        seed: int = 0,
    ) -> None:
        self.subject = Subject(model)
        strict, seed = settings.instance("strict", strict, bool), settings.count("seed", seed, 0)
        self.recipe = Recipe(estimator, damping, solver, steps, strict, seed)
        self._intake, self._guard = Intake(type(self).__name__, self.subject, self.recipe), Guard(self.recipe)
        defaults = {"lr": lr, "weight_decay": weight_decay, "decoupled_weight_decay": decoupled_weight_decay}
        for rule in self.recipe.rules:
            defaults |= rule.group_defaults()
        check_group(defaults, defaults)
        super().__init__(model.parameters() if params is None else params, defaults)
        if self.preconditioner is not None:
            self.preconditioner.blocks.refuse_idle_patterns()
        wrappers.show_through_accelerate(SecondOrder)

    @property
    def preconditioner(self) -> Preconditioner | None:
        """The blocks, and `apply`, the approximate inverse that the steps use."""
        return self.recipe.preconditioner

    def step(self, closure: Closures | None = None, *, curvature: Closures | None = None) -> Any:
        """Take one step, and return the loss before it.

        Args:
            closure: A function that returns the loss, or a sequence of them for the chunks of one batch.
                Without one, the step uses what `record()` saw.
            curvature: Closures over a subsample, on which Gauss-Newton products and Fisher statistics are taken.
        """
        with self._guard as guard:  # an exception, an inf or a nan leaves everything as it was
            step, statistics = self._intake.begin(closure, curvature, self.param_groups, guard.undo)
            with torch.no_grad(), full_precision(step.like.device):
                self._advance(step, statistics, guard)
        return step.loss

    def _advance(self, step: Step, statistics: Statistics, guard: Guard) -> None:
        recipe, preconditioner = self.recipe, self.preconditioner
        guard.watch(step, [tensor for sums in statistics.values() for tensor in sums.values()])
        # The host waits once, at the end, unless the parts would first evaluate a bad batch again and again.
        if careful := bool(recipe.needs_now(measuring=False)):
            guard.vet(step)
        if preconditioner is None:
            step.damping = step.like.new_full((), recipe.damping.value)
        due = [] if preconditioner is None else preconditioner.update(step, statistics, recipe.damping)

        start_over = snapshot(recipe) if due else None
        if not guard.vet(step, self._propose(step, due, careful)) and start_over:
            start_over()
            self._propose(step, due, careful=True)
            guard.vet(step)

        if preconditioner is not None:
            preconditioner.learn(step)
        guard.commit(step)

    def _propose(self, step: Step, due: list[Block], careful: bool) -> Tensor | None:
        """Set the update. Return a number that is finite if the factorisations that went unchecked are."""
        recipe, preconditioner = self.recipe, self.preconditioner
        inverses = preconditioner.factorise(due, step, careful) if preconditioner and due else None
        step.signal, step.diagnostics = step.gradient, {}
        for rule in recipe.rules:
            rule.shape_signal(step)
        step.direction = recipe.solver.solve(step)
        step.update = step.descent(step.direction)
        for rule in recipe.rules:
            step.update = step.update and rule.shape_update(step, step.update)
        recipe.damping.adapt(step)
        for rule in recipe.rules if step.update is None else ():
            rule.rejected()
        return inverses

    def record(self, closure: Closure | None = None) -> AbstractContextManager[None]:
        """Watch the forward pass and `backward()` of an ordinary loop, for the next `step()`.

        Several such blocks before one step add up, as their gradients do. A method that evaluates the loss again
        needs `closure`: a function that computes this block's loss, without a GradScaler's factor.
        """
        return self._intake.record(closure)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._intake.cleared = True
        if self._intake.recording is not None:
            self._intake.recording.discard()

    def warm_start(self, closures: Closures) -> None:
        """Set the factors to their mean over some batches, one closure each. Weights and gradients are untouched.

        Without it the first batch sets them. It does nothing for methods that record no layers.
        """
        self._intake.warm_start(closures)

    @property
    def diagnostics(self) -> dict[str, float]:
        """Figures about the last step. They are brought to the host only here."""
        return self._guard.diagnostics()

    def summary(self) -> Summary:
        """For each parameter: its approximation, the factors' sizes and memory, and the reason for any fallback."""
        return summarise(self.subject, self.preconditioner)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        included = self.subject.parameters
        try:
            check_group(self.param_groups[-1], self.defaults)
            names = self.subject.include(self.param_groups[-1]["params"])
            if self.preconditioner is not None:
                self.preconditioner.blocks.include(self.subject.parameters)
        except (TypeError, ValueError):
            self.param_groups.pop()
            self.subject.parameters = included
            raise
        self._intake.names.append(names)

    def state_dict(self) -> dict[str, Any]:
        """Everything that the next step depends on, as tensors and plain values."""
        wrappers.show_through_accelerate(SecondOrder)  # `prepare` calls this, and Accelerate may be imported late
        return super().state_dict() | checkpoint.save(self._intake)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from `state_dict()`, on any device. If it does not fit, raise and change nothing."""
        with checkpoint.loading(state_dict, self._intake) as groups:
            super().load_state_dict(groups)
        self._intake.take_recording()
        self._guard.failures = 0

    def __getstate__(self) -> dict[str, Any]:
        own = ("subject", "recipe", "_intake", "_guard")
        return super().__getstate__() | {name: getattr(self, name) for name in own}
