"""From the user's closures, or from a recorded loop, to the step that the parts work on."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from kfac_family.core.accumulator import Accumulator
from kfac_family.core.part import Need
from kfac_family.curvature.estimation.measurement import Statistics, remaining_loss
from kfac_family.engine import wrappers
from kfac_family.engine.recipe import Recipe
from kfac_family.engine.recording import Plan, Recording
from kfac_family.objective.batch import Batch, Closure, Closures, as_chunks
from kfac_family.objective.groups import scheduled
from kfac_family.objective.model import WrappedModel
from kfac_family.steps.step import Step

type Undo = list[Callable[[], None]]

IN_A_TRAINER = "In a Lightning or Hugging Face Trainer, add the callback from kfac_family.integrations."
NOTHING_GIVEN = """\
{} was given neither a loss nor a gradient. Return the loss from the closure, or call backward() before step(), and \
zero_grad() only after it. If a batch has nothing to train, do not call step() for it."""


class ClosureRunner:
    def __init__(self, method: str, wrapped: WrappedModel, recipe: Recipe) -> None:
        self.method, self.wrapped, self.recipe = method, wrapped, recipe
        self.names: list[list[str]] = []  # of each group's parameters
        self.recording: Recording | None = None
        self.cleared = False  # set by zero_grad()
        self._replays_checked = False
        self._needing_a_closure = recipe.needing_a_closure()
        self._records = recipe.preconditioner is not None and recipe.preconditioner.records

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"recording": None}

    def evaluate(
        self, closure: Closures | None, subsample: Closures | None, groups: list[dict[str, Any]], undo: Undo
    ) -> tuple[Step, Statistics]:
        """Leave the gradient in `.grad`, and add to `undo` what takes back the step's effects on the model."""
        if subsample is not None and Need.CURVATURE not in self.recipe.needs:
            raise ValueError("curvature= gives the data for Gauss-Newton products, which this method does not take.")
        if subsample is not None and closure is None:
            raise ValueError("curvature= needs a closure as well.")
        wrapped = self.wrapped
        wrapped.check_parameters()
        # Lightning documents a training_step that returns None as the way to skip a batch.
        may_be_empty = False
        if (module := wrappers.lightning_module(closure)) is not None:
            closure, may_be_empty = self._from_lightning(closure, module), module.automatic_optimization
        elif closure is not None and wrappers.ACCELERATE in sys.modules:
            wrappers.refuse_dropped_closures()
        recording = self.take_recording()
        if closure is None:
            loss, batch, statistics = self._use(recording, undo)
            curvature = batch
        else:
            if wrapped.unready and self.recipe.needs_now(measuring=True):
                Batch(wrapped, closure := list(as_chunks(closure))).initialise()
            undo.append(buffers := wrapped.buffers.save())
            loss, batch, curvature, statistics = self._evaluate(closure, subsample, buffers)
        with torch.no_grad():
            index, preconditioner = self.recipe.steps, self.recipe.preconditioner
            named = [(scheduled(group, index), names) for group, names in zip(groups, self.names, strict=True)]
            step = Step(index, wrapped, named, loss, batch, curvature, preconditioner, remaining_loss(statistics))
        undo.append(step.undo)
        if not step.parameters and not may_be_empty:
            if closure is None or loss is None:
                raise ValueError(NOTHING_GIVEN.format(self.method))
            # Later on, it is a branch of the model that this batch did not take. A loss of 0 is an empty batch.
            if not step.index and abs(loss) > 0:
                raise ValueError(
                    f"None of {self.method}'s parameters got a gradient from the closure's loss. Was the optimizer "
                    "made for another model or a copy, or are its parameters frozen or detached?"
                )
        return step, statistics

    def record(self, closure: Closure | None) -> AbstractContextManager[None]:
        if closure is None:
            self._refuse_without_closure()
        elif not callable(closure):
            raise TypeError(f"record() takes a function that computes the loss, not {type(closure).__name__}.")
        if self.wrapped.unready:
            self.wrapped.check_parameters()
            if self.wrapped.unready and closure is not None and self._needing_a_closure:
                Batch(self.wrapped, closure).initialise()
        if self.recording is None:
            preconditioner = self.recipe.preconditioner
            self.recording = Recording(self.wrapped, None if preconditioner is None else preconditioner.blocks)
        return self.recording.watch(self._plan, closure)

    def take_recording(self) -> Recording | None:
        recording, self.recording = self.recording, None
        if recording is not None:
            recording.stop()
        return recording

    def _plan(self) -> Plan:
        preconditioner = self.recipe.preconditioner
        if preconditioner is None or not (wanted := preconditioner.measurement.wanted()):
            return Plan(self.recipe.needs_now(measuring=False))
        observe = preconditioner.measurement.observer(wanted, preconditioner.seed, self.recipe.steps)
        return Plan(self.recipe.needs_now(measuring=True), wanted, observe)

    def _from_lightning(self, closure: Any, module: Any) -> Closure | None:
        """The step's closure, or None if the gradients of the module's own loop are to be used."""
        if module.automatic_optimization:
            if self.recording is not None and self.recording.watching:  # by the callback, like the earlier batches
                closure()
                return None
            if module.trainer.accumulate_grad_batches > 1:
                raise ValueError(
                    "With accumulate_grad_batches, Lightning shows the optimizer only the last batch of each step. "
                    "Pass callbacks=[kfac_family.integrations.lightning.SecondOrderCallback()] to the Trainer."
                )
            return closure  # type: ignore[no-any-return]
        if wrappers.stands_for_no_closure(closure):
            closure()
            return None
        held, first, self.cleared = self.wrapped.has_gradient(), True, False

        def manual() -> Any:
            nonlocal first
            loss = closure()
            if first:
                first = False
                if not self.wrapped.has_gradient():
                    if isinstance(loss, Tensor) and loss.requires_grad and self.wrapped.ranks.size > 1:
                        module.manual_backward(loss)  # no other backward pass would reach the other ranks
                elif held and not self.cleared:
                    raise ValueError(
                        "step(closure) would drop the gradients of earlier calls of manual_backward(). To accumulate "
                        "them, put each pass inside `with opt.record(closure):`, and call opt.step() with no closure. "
                        "Otherwise call opt.zero_grad() first."
                    )
            return loss

        return manual

    def _evaluate(
        self, closure: Closures, subsample: Closures | None, buffers: Callable[[], None]
    ) -> tuple[Any, Batch, Batch, Statistics]:
        plan = self._plan()
        if subsample is None:
            batch = Batch(self.wrapped, closure, plan.needs, buffers)
            return batch.differentiate(plan.wanted, plan.observe), batch, batch, self._collect(plan, batch.accumulator)
        batch = Batch(self.wrapped, closure, plan.needs & ~Need.CURVATURE, buffers)
        curvature = Batch(self.wrapped, subsample, Need.CURVATURE, buffers)
        # A secant pair needs the same batch on both sides of the step.
        paired = self.recipe.preconditioner is not None and bool(self.recipe.preconditioner.needs)
        on_batch, on_subsample = (plan, Plan()) if paired else (Plan(), plan)
        loss = batch.differentiate(on_batch.wanted, on_batch.observe, sized=True)
        curvature.survey(on_subsample.wanted, on_subsample.observe)
        curvature.stand_for(batch)
        return loss, batch, curvature, self._collect(plan, (batch if paired else curvature).accumulator)

    def _use(self, recording: Recording | None, undo: Undo) -> tuple[Any, Batch | None, Statistics]:
        if recording is None:
            self._refuse_without_closure()
        if recording is None or not recording.complete:
            if (self._records or self._needing_a_closure) and (recording is None or self.wrapped.has_gradient()):
                raise ValueError(
                    f"{self.method} saw no backward pass. Either call opt.step(lambda: loss_fn(model(x), y)), "
                    f"or put the forward pass and backward() inside `with opt.record():`. {IN_A_TRAINER}"
                )
            return None, None, {}
        undo += recording.undo
        if self._records:
            self._refuse_unfrozen()
        loss, batch = recording.conclude()
        if loss is not None and batch is not None and not self._replays_checked:
            self._check_replays(loss, batch)
        return loss, batch, self._collect(recording.plan, recording.accumulator)

    def _refuse_unfrozen(self) -> None:
        assert self.recipe.preconditioner is not None
        watched, parameters = self.recipe.preconditioner.blocks.trainable, self.wrapped.parameters
        for name in parameters.keys() - watched if len(watched) < len(parameters) else ():
            if parameters[name].requires_grad and parameters[name].grad is not None:
                raise ValueError(
                    f"{name} was frozen when record() began, so its layer was not watched. Unfreeze it before the "
                    "block. With Lightning's callback, leave it unfrozen between batches, as toggle_optimizer does."
                )

    def _check_replays(self, loss: Tensor, batch: Batch) -> None:
        """Once, see that the closures of record() give the loss that backward() was called on."""
        recorded, again = float(loss), float(batch.replay()[0])
        # Autocast may blur the value, and a closure that keeps state has a warning of its own.
        if abs(again - recorded) > max(abs(again), abs(recorded)) / 4 + 1e-3 and again == float(batch.replay()[0]):
            raise ValueError(
                f"The closures given to record() add up to {again:.6g}, but backward() was called on {recorded:.6g}. "
                "Each must return its block's loss with every factor, such as that for accumulation, except a "
                "GradScaler's. On the optimizer that Accelerate's prepare() returns, record() itself divides as "
                "accelerator.backward() does."
            )
        self._replays_checked = True

    def _collect(self, plan: Plan, accumulator: Accumulator) -> Statistics:
        preconditioner = self.recipe.preconditioner
        return preconditioner.measurement.collect(accumulator) if preconditioner is not None and plan.wanted else {}

    def _refuse_without_closure(self) -> None:
        if self._needing_a_closure:
            raise ValueError(
                f"{self.method} needs a closure, because its part {self._needing_a_closure[0]} evaluates the loss "
                "again. With closure = lambda: loss_fn(model(x), y), call opt.step(closure), or put the forward pass "
                f"and backward() inside `with opt.record(closure):`. {IN_A_TRAINER} "
                "Under Lightning's manual optimization the callback cannot supply the closure, so write one of these."
            )
