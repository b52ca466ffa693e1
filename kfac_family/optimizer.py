"""The optimizer that every method is a recipe for."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from kfac_family.core import settings
from kfac_family.core.part import CheckpointError, snapshot
from kfac_family.core.precision import full_precision
from kfac_family.core.vectors import Vector
from kfac_family.curvature.estimation.block import Block
from kfac_family.curvature.estimation.measurement import Statistics
from kfac_family.curvature.estimation.preconditioner import Preconditioner
from kfac_family.damping.policies import Policy
from kfac_family.engine import checkpoint, wrappers
from kfac_family.engine.recipe import Choices, Estimators, Recipe
from kfac_family.engine.runner import ClosureRunner
from kfac_family.engine.summary import Summary, summarise
from kfac_family.engine.transaction import Transaction
from kfac_family.objective.batch import Closure, Closures
from kfac_family.objective.groups import check_group, l2_by_name, scheduled
from kfac_family.objective.model import WrappedModel
from kfac_family.steps.rules import StepRule
from kfac_family.steps.solvers import Solver
from kfac_family.steps.step import Step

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
        total_steps: The length of the run, if it is known. The rate then warms up and decays, under any scheduler.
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
        total_steps: int | None = None,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        params: Parameters | None = None,
        strict: bool = False,
        seed: int = 0,
    ) -> None:
        self.wrapped = WrappedModel(model)
        strict, seed = settings.instance("strict", strict, bool), settings.count("seed", seed, 0)
        choices = Choices(estimator, damping, solver, list(settings.instance("steps", steps, Iterable)))
        self.recipe = Recipe(self.wrapped, choices, strict, seed)
        self._runner = ClosureRunner(type(self).__name__, self.wrapped, self.recipe)
        self._transaction, self._strict, self._seed = Transaction(self.recipe), strict, seed
        defaults: dict[str, Any] = {"lr": lr, "total_steps": total_steps}
        defaults |= {"weight_decay": weight_decay, "decoupled_weight_decay": decoupled_weight_decay}
        for rule in self.recipe.rules:
            defaults |= rule.group_defaults()
        check_group(defaults, defaults)
        self._groups_as_given: list[dict[str, Any]] = []  # before any scheduler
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
        with self._transaction as transaction:  # an exception, an inf or a nan leaves everything as it was
            step, statistics = self._runner.evaluate(closure, curvature, self.param_groups, transaction.undo)
            with _ordinary_tensors(), torch.no_grad(), full_precision(step.like.device):
                self._advance(step, statistics, transaction)
        return step.loss

    def _advance(self, step: Step, statistics: Statistics, transaction: Transaction) -> None:
        recipe, preconditioner = self.recipe, self.preconditioner
        transaction.watch(step, statistics)
        # The host waits once, at the end, unless the parts would first evaluate a bad batch again and again.
        if careful := bool(recipe.needs_now(measuring=False)):
            transaction.check(step)

        # Average the factors, see which inverses are due, and choose lambda.
        learners, due = [], []
        if preconditioner is not None:
            learners = preconditioner.absorb(statistics, step.loss_gradient, step.gradient)
            due = preconditioner.due(step.parameters, step.index, recipe.damping.value)
            if learners:
                step.watch_replays(*preconditioner.measurement.replay_observer(learners))
        step.damping = self._choose_damping(due, step.loss_gradient, step.like)

        # Invert, solve and control the length. If an inverse turns out to have failed, do that again with care.
        start_over = snapshot(recipe) if due else None
        if not transaction.check(step, self._propose(step, due, careful)) and start_over:
            start_over()
            step.start_over()
            self._propose(step, due, careful=True)
            transaction.check(step)
        if not all(block.factorised for block in due):  # that layer would stand still
            transaction.skip("factors")

        # Quasi-Newton factors learn from the batch at the new weights.
        if preconditioner is not None:
            if learners and step.update is not None:
                replay = step.observed_after(step.update)
                for name, events in preconditioner.learn(learners, replay, step.origin, step.update):
                    step.count(name, events)
            preconditioner.schedule(step.index + 1)
        transaction.commit(step)

    def _choose_damping(self, due: list[Block], loss_gradient: Vector, like: Tensor) -> Tensor:
        recipe, policy, preconditioner = self.recipe, self.recipe.damping, self.preconditioner
        if preconditioner is not None and policy.relative and due:
            typical = preconditioner.typical_eigenvalue(loss_gradient)
            recipe.damping_unit = policy.unit(typical, preconditioner.saturation)
        if not all(block.rule.cheap for block in due):  # or it would change again before it took effect
            policy.prepare()
        unit = recipe.damping_unit if policy.relative else None
        value = like.new_full((), policy.value) if unit is None else unit * policy.value
        if preconditioner is not None:
            groups = zip(self.param_groups, self._runner.names, strict=True)
            preconditioner.damp(value, policy.input_share, l2_by_name(groups))
        return value

    def _propose(self, step: Step, due: list[Block], careful: bool) -> Tensor | None:
        """Set the update. Return a number that is finite if the factorisations that went unchecked are."""
        recipe, preconditioner = self.recipe, self.preconditioner
        inverses = preconditioner.factorise(due, recipe.damping.value, careful) if preconditioner and due else None
        for rule in recipe.rules:
            if (signal := rule.shape_signal(step)) is not None:
                step.signal = step.checked(signal, rule)
        step.direction = step.checked(recipe.solver.solve(step), recipe.solver)
        step.update = step.descent(step.direction)
        for rule in recipe.rules:
            if step.update is not None and (update := rule.shape_update(step, step.update)) is not step.update:
                step.update = None if update is None else step.checked(update, rule)
        recipe.damping.adapt(step)
        for rule in recipe.rules if step.update is None else ():
            rule.rejected()
        return inverses

    def replace(self, **changes: Any) -> "SecondOrder":
        """A new optimizer that differs from this one, as it was built, in these parts or settings and nothing else.

            kf.KFAC(model).replace(outputs=kf.Diagonal())

        Args:
            **changes: `estimator`, `damping`, `solver` or `steps`; any argument of `Estimator`, such as `source` or
                `rule`; or any of its rule's, such as `inputs`, `outputs` or `split`. `steps` may also map the class
                of a step rule to the rule that takes its place, or to None.
        """
        common = {name: self.defaults[name] for name in ("lr", "total_steps", "weight_decay", "decoupled_weight_decay")}
        choices = self.recipe.choices.replace(**changes)._asdict()
        groups = [group | {"params": list(group["params"])} for group in self._groups_as_given]
        model = self.wrapped.given
        return SecondOrder(model, **choices, **common, params=groups, strict=self._strict, seed=self._seed)

    def record(self, closure: Closure | None = None) -> AbstractContextManager[None]:
        """Watch the forward pass and `backward()` of an ordinary loop, for the next `step()`.

        Several such blocks before one step add up, as their gradients do. A method that evaluates the loss again
        needs `closure`: a function that computes this block's loss, without a GradScaler's factor.
        """
        return self._runner.record(closure)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._runner.cleared = True
        if self._runner.recording is not None:
            self._runner.recording.discard()

    def warm_start(self, closures: Closures) -> None:
        """Set the factors to their mean over some batches, one closure each. Weights and gradients are untouched.

        Without it the first batch sets them. It does nothing for methods that record no layers.
        """
        if (preconditioner := self.preconditioner) is not None and preconditioner.records:
            self._runner.take_recording()
            preconditioner.update(closures, index=self.recipe.steps, warm_start=True)
            if self.recipe.damping.relative:
                typical = preconditioner.typical_eigenvalue({})
                self.recipe.damping_unit = self.recipe.damping.unit(typical, preconditioner.saturation)
            self._choose_damping([], {}, self.wrapped.like())  # for `preconditioner.apply`, until the next step

    @property
    def diagnostics(self) -> dict[str, float]:
        """Figures about the last step. They are brought to the host only here."""
        return self._transaction.diagnostics()

    def rates_at(self, index: int) -> list[float]:
        """Each group's present `lr`, times what its `total_steps` makes of the step with this index."""
        return [float(scheduled(group, index)["lr"]) for group in self.param_groups]

    def summary(self) -> Summary:
        """For each parameter: its approximation, the factors' sizes and memory, and the reason for any fallback."""
        return summarise(self.wrapped, self.preconditioner)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given = deepcopy({name: value for name, value in param_group.items() if name != "params"})
        super().add_param_group(param_group)
        included = self.wrapped.parameters
        try:
            check_group(self.param_groups[-1], self.defaults)
            names = self.wrapped.include(self.param_groups[-1]["params"])
            if self.preconditioner is not None:
                self.preconditioner.blocks.include(self.wrapped.parameters)
        except (TypeError, ValueError):
            self.param_groups.pop()
            self.wrapped.parameters = included
            raise
        self._runner.names.append(names)
        self._groups_as_given.append(given | {"params": self.param_groups[-1]["params"]})
        for parameter in self.param_groups[-1]["params"]:
            self.state[parameter] = {}  # or torch.distributed.checkpoint would take a step to fill it

    def state_dict(self) -> dict[str, Any]:
        """Everything that the next step depends on, as tensors and plain values."""
        wrappers.show_through_accelerate(SecondOrder)  # `prepare` calls this, and Accelerate may be imported late
        with self.register_state_dict_post_hook(lambda _, state: checkpoint.add_to(state, self._runner), prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from `state_dict()`, on any device. If it does not fit, raise and change nothing."""
        if not isinstance(state_dict, Mapping):
            raise CheckpointError(checkpoint.NO_STATE)
        restore, before = snapshot(self.recipe, idle=True), (self.state, self.param_groups)
        try:
            # As a hook, so that it comes after the user's hooks that edit the checkpoint.
            with self.register_load_state_dict_pre_hook(lambda _, state: checkpoint.load_from(state, self._runner)):
                super().load_state_dict(dict(state_dict))
        except BaseException as error:
            restore()
            self.state, self.param_groups = before
            if isinstance(error, KeyError):
                raise CheckpointError(f"The checkpoint is incomplete: it lacks {error}.") from error
            raise
        for group, earlier in zip(self.param_groups, before[1], strict=True):
            if group.get("total_steps") is None:  # a run that began without an end may be given one
                group["total_steps"] = earlier["total_steps"]
        self._runner.take_recording()
        self._transaction.failures = 0

    def __getstate__(self) -> dict[str, Any]:
        own = ("wrapped", "recipe", "_runner", "_transaction", "_strict", "_seed", "_groups_as_given")
        return super().__getstate__() | {name: getattr(self, name) for name in own}


def _ordinary_tensors() -> AbstractContextManager[Any]:
    """State that was made in inference mode could not be checked for changes, nor changed outside it."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
