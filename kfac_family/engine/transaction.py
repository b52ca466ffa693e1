"""Makes a step happen whole or not at all."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from kfac_family.core import vectors
from kfac_family.core.part import snapshot
from kfac_family.core.vectors import NumericalFailure
from kfac_family.curvature.estimation.measurement import Statistics
from kfac_family.engine.recipe import Recipe
from kfac_family.steps.step import Step

MAX_FAILURES = 10


class _Skipped(Exception):
    """Ends a step that must leave no trace. Its argument says what was not finite, if anything was."""


class Transaction:
    """A context for one step. If the step does not reach `commit`, everything that it changed is put back."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.failures = 0  # in a row
        self.rejections = 0  # in all
        self.undo: list[Callable[[], None]] = []
        self.sizes: dict[str, Tensor] = {}  # that await a check
        self.figures: dict[str, Any] = {}  # about the last step

    def __enter__(self) -> Self:
        self.undo, self.figures = [snapshot(self.recipe)], {}
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        undo, self.undo = self.undo, []
        for action in undo if error is not None else ():
            action()
        if isinstance(error, _Skipped):
            self._note_skip(*error.args)
        return isinstance(error, _Skipped)

    def watch(self, step: Step, statistics: Statistics) -> None:
        """Note the sizes of the batch's results, for the next `check`. The host does not wait for them yet."""
        if not step.parameters:
            raise _Skipped
        self.sizes = {"gradient": vectors.magnitude(list(step.loss_gradient.values()))}
        if isinstance(step.loss, Tensor):
            self.sizes["loss"] = step.loss.reshape(()).to(step.like)
        if measured := [tensor for sums in statistics.values() for tensor in sums.values()]:
            self.sizes["statistics"] = vectors.magnitude(measured)

    def check(self, step: Step, inverses: Tensor | None = None) -> bool:
        """Skip the step unless what was watched and the update are finite. Return whether `inverses` is."""
        sizes, self.sizes = self.sizes, {}
        if inverses is not None:
            sizes["inverses"] = inverses
        if step.update:
            sizes["update"] = vectors.magnitude(list(step.update.values()))
        values = dict(zip(sizes, torch.stack(list(sizes.values())).tolist(), strict=True)) if sizes else {}
        # A batch whose labels are all ignored has no gradient, and a loss of 0 or of 0 / 0.
        if values.get("gradient") == 0 and not abs(values.get("loss", 0.0)) > 0:
            raise _Skipped
        for culprit, value in values.items():
            if not math.isfinite(value):
                if culprit == "inverses":
                    return False
                raise _Skipped(culprit)
        return True

    def skip(self, culprit: str) -> NoReturn:
        raise _Skipped(culprit)

    def commit(self, step: Step) -> None:
        if step.update is None:
            self._note_rejection(step)
        self.recipe.steps += 1
        self.figures = {"damping": step.damping, "rejected": step.update is None} | step.diagnostics
        self.failures = 0
        weight = next(iter(step.parameters.values()))
        version = weight._version
        try:
            step.commit(step.update, self.recipe.residuals)
        finally:
            # Ctrl-C during the addition arrives just after it. The step has then been taken.
            if weight._version != version:
                self.undo = []

    def diagnostics(self) -> dict[str, float]:
        return {
            name: float(sum(events.sum() for events in value) if isinstance(value, list) else value)
            for name, value in ({"step_scale": 1.0, "skipped": False, "rejected": False} | self.figures).items()
        }

    def _note_rejection(self, step: Step) -> None:
        self.rejections += 1
        # The check costs two replays, so it runs ever more rarely: a converged run rejects most of its steps.
        if self.rejections.bit_count() == 1 and (fault := step.replay_fault()):
            warnings.warn(f"A step was rejected, and {fault}", RuntimeWarning, stacklevel=6)

    def _note_skip(self, culprit: str | None = None) -> None:
        self.figures = {"skipped": True}
        if culprit is None:
            return
        self.failures += 1
        if self.failures >= MAX_FAILURES:
            raise NumericalFailure(
                f"{self.failures} steps in a row were skipped, the last because its {culprit} held inf or nan. "
                "The weights are those of the last good step. Check the data, or lower lr."
            ) from None
        # Python shows each text once, so the index makes later failures visible too.
        message = f"A step was skipped, because its {culprit} held inf or nan (after {self.recipe.steps} good steps)."
        warnings.warn(message, RuntimeWarning, stacklevel=5)
