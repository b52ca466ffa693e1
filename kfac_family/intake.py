"""From the user's closures, or from a recorded loop, to the step that the parts work on."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from kfac_family.batch import Batch, Closure, Closures
from kfac_family.curvature.preconditioner import Statistics
from kfac_family.guard import NumericalFailure
from kfac_family.part import Need, snapshot
from kfac_family.precision import full_precision
from kfac_family.recipe import Recipe
from kfac_family.recording import Plan, Recording
from kfac_family.step import Step
from kfac_family.subject import Subject
from kfac_family.tally import Tally

Undo = list[Callable[[], None]]

IN_A_TRAINER = "In a Lightning or Hugging Face Trainer, add the callback from kfac_family.integrations."


class Intake:
    def __init__(self, method: str, subject: Subject, recipe: Recipe) -> None:
        self.method, self.subject, self.recipe = method, subject, recipe
        self.names: list[list[str]] = []  # of each group's parameters
        self.recording: Recording | None = None
        self._needing_a_closure = recipe.needing_a_closure()
        self._records = recipe.preconditioner is not None and recipe.preconditioner.records

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"recording": None}

    def begin(
        self, closure: Closures | None, subsample: Closures | None, groups: list[dict[str, Any]], undo: Undo
    ) -> tuple[Step, Statistics]:
        """Leave the gradient in `.grad`, and add to `undo` what takes back the step's effects on the model."""
        if subsample is not None and Need.CURVATURE not in self.recipe.needs:
            raise ValueError("curvature= gives the data for Gauss-Newton products, which this method does not take.")
        if subsample is not None and closure is None:
            raise ValueError("curvature= needs a closure as well.")
        recording = self.take_recording()
        if closure is None:
            loss, batch, statistics = self._use(recording, undo)
            curvature = batch
        else:
            _refuse_lost_gradients(closure)
            undo.append(self.subject.save_buffers())
            loss, batch, curvature, statistics = self._evaluate(closure, subsample)
        with torch.no_grad():
            step = Step(
                self.recipe.steps, self.subject, [*zip(groups, self.names, strict=True)], loss, batch, curvature
            )
        undo.append(step.undo)
        # Later on, it is a branch of the model that this batch did not take. A loss of 0 stands for an empty batch.
        if not step.parameters and not step.index and closure is not None and loss is not None and abs(loss) > 0:
            raise ValueError(
                f"None of {self.method}'s parameters got a gradient from the closure's loss. Was the optimizer made "
                "for another model or a copy, or are its parameters frozen, detached or replaced?"
            )
        return step, statistics

    def record(self, closure: Closure | None) -> AbstractContextManager[None]:
        if closure is None:
            self._refuse_without_closure()
        elif not callable(closure):
            raise TypeError(f"record() takes a function that computes the loss, not {type(closure).__name__}.")
        if self.recording is None:
            preconditioner = self.recipe.preconditioner
            self.recording = Recording(self.subject, None if preconditioner is None else preconditioner.blocks)
        return self.recording.watch(self._plan, closure)

    def take_recording(self) -> Recording | None:
        recording, self.recording = self.recording, None
        if recording is not None:
            recording.stop()
        return recording

    def warm_start(self, closures: Closures) -> None:
        preconditioner = self.recipe.preconditioner
        if preconditioner is None or not self._records:
            return
        self.take_recording()
        restore = snapshot(self.recipe)
        try:
            preconditioner.blocks.forget()
            batch, plan = Batch(self.subject, closures), self._plan()
            batch.survey(plan.wanted, plan.observe, average=True)
            statistics = preconditioner.collect(batch.tally, self.subject)
            if not all(tensor.isfinite().all() for sums in statistics.values() for tensor in sums.values()):
                raise NumericalFailure("The warm start met inf or nan, and was discarded. Check the data.")
            with full_precision(batch.like.device):
                preconditioner.warm_start(statistics)
        except BaseException:
            restore()
            raise
        self.subject.ranks.apart = self.subject.ranks.unwrapped

    def _plan(self) -> Plan:
        preconditioner = self.recipe.preconditioner
        if preconditioner is None or not (wanted := preconditioner.wanted()):
            return Plan(self.recipe.needs_now(measuring=False))
        observe = preconditioner.observer(self.subject, wanted, self.recipe.steps)
        return Plan(self.recipe.needs_now(measuring=True), wanted, observe)

    def _evaluate(self, closure: Closures, subsample: Closures | None) -> tuple[Any, Batch, Batch, Statistics]:
        plan = self._plan()
        if subsample is None:
            batch = Batch(self.subject, closure, plan.needs)
            return batch.differentiate(plan.wanted, plan.observe), batch, batch, self._collect(plan, batch.tally)
        batch = Batch(self.subject, closure, plan.needs & ~Need.CURVATURE)
        curvature = Batch(self.subject, subsample, Need.CURVATURE)
        # A secant pair needs the same batch on both sides of the step.
        paired = self.recipe.preconditioner is not None and bool(self.recipe.preconditioner.needs)
        on_batch, on_subsample = (plan, Plan()) if paired else (Plan(), plan)
        loss = batch.differentiate(on_batch.wanted, on_batch.observe, sized=True)
        curvature.survey(on_subsample.wanted, on_subsample.observe)
        curvature.stand_for(batch)
        return loss, batch, curvature, self._collect(plan, (batch if paired else curvature).tally)

    def _use(self, recording: Recording | None, undo: Undo) -> tuple[Any, Batch | None, Statistics]:
        if recording is None:
            self._refuse_without_closure()
        if recording is None or not recording.complete:
            has_gradient = any(tensor.grad is not None for tensor in self.subject.parameters.values())
            if (self._records or self._needing_a_closure) and (recording is None or has_gradient):
                raise ValueError(
                    f"{self.method} saw no backward pass. Either call opt.step(lambda: loss_fn(model(x), y)), "
                    f"or put the forward pass and backward() inside `with opt.record():`. {IN_A_TRAINER}"
                )
            return None, None, {}
        undo += recording.undo
        loss, batch = recording.conclude()
        return loss, batch, self._collect(recording.plan, recording.tally)

    def _collect(self, plan: Plan, tally: Tally) -> Statistics:
        preconditioner = self.recipe.preconditioner
        return preconditioner.collect(tally, self.subject) if preconditioner is not None and plan.wanted else {}

    def _refuse_without_closure(self) -> None:
        if self._needing_a_closure:
            raise ValueError(
                f"{self.method} needs a closure, because its part {self._needing_a_closure[0]} evaluates the loss "
                "again. With closure = lambda: loss_fn(model(x), y), call opt.step(closure), or put the forward pass "
                f"and backward() inside `with opt.record(closure):`. {IN_A_TRAINER}"
            )


def _refuse_lost_gradients(closure: Closures) -> None:
    """Lightning hands over only the last of the batches that it accumulates, as a partial of its module."""
    trainer = getattr(closure.args[0], "_trainer", None) if isinstance(closure, partial) and closure.args else None
    if getattr(trainer, "accumulate_grad_batches", 1) > 1:
        raise ValueError(
            "With accumulate_grad_batches, Lightning shows the optimizer only the last batch of each step. "
            "Pass callbacks=[kfac_family.integrations.lightning.SecondOrderCallback()] to the Trainer."
        )
