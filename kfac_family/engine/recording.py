"""What `record()` gathers for the next step of an ordinary training loop."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor

from kfac_family.core.accumulator import Accumulator
from kfac_family.core.part import Need
from kfac_family.core.precision import precision_as_now
from kfac_family.curvature.estimation.blocks import Blocks
from kfac_family.objective.batch import Batch, Closure, Observer
from kfac_family.objective.evaluation import Evaluation, evaluating
from kfac_family.objective.model import WrappedModel
from kfac_family.objective.weighing import is_empty, rank_shares, speaker
from kfac_layers.reductions.reading import Reduction


class Plan(NamedTuple):
    """What the coming step asks of its batch."""

    needs: Need = Need.NOTHING
    wanted: Collection[str] = ()  # the parameters to record
    observe: Observer = lambda evaluation, accumulator: None


@dataclass
class Pass:
    """One call of `backward()`."""

    loss: Tensor
    reduction: Reduction
    empty: bool  # whether its labels are all ignored
    again: Closure | None  # evaluates its whole `record()` block again
    weight: float = 1.0  # this rank's share


class Recording:
    """The objective is the sum of the losses that `backward()` was called on, as for the gradient.

    Over ranks it is the mean, as DistributedDataParallel has it, but weighted by each rank's examples.
    """

    plan: Plan
    undo: list[Callable[[], None]]  # takes back what its forward passes changed

    def __init__(self, wrapped: WrappedModel, blocks: Blocks | None) -> None:
        self.wrapped, self._blocks = wrapped, blocks
        self._open: ExitStack | None = None
        self._loss_scale: Tensor | None = None
        self._drawn = False
        self.discard()

    @property
    def watching(self) -> bool:
        return self._open is not None

    def discard(self) -> None:
        """Forget the backward passes so far."""
        self.complete = False
        self.accumulator, self._unweighed_sums = Accumulator(), Accumulator()
        self._passes: list[Pass] = []
        self._unweighed: list[Pass] = []  # since the ranks last shared their gradients

    @contextmanager
    def watch(self, plan: Callable[[], Plan], closure: Closure | None) -> Iterator[None]:
        if self._open is not None:
            raise RuntimeError(
                "record() is already active. Its blocks follow each other, and do not nest. "
                "A trainer's callback opens one for each batch, so use the callback or record(), not both."
            )
        first = not self.complete
        if first:
            self.undo = [self.wrapped.buffers.save(), *([self._blocks.save_plan()] if self._blocks else [])]
            self.plan = plan()
        needs, wanted, _ = self.plan
        stack = self._open = ExitStack()
        try:
            # A step inside the block ends `stack`. The rest lasts, since other optimizers' blocks may nest in it.
            with ExitStack() as lasting, stack:
                if Need.CURVATURE in needs:  # replays must meet the same kernels, and so the same dropout
                    lasting.enter_context(self.wrapped.twice_differentiable())
                if wanted or needs or self.wrapped.ranks.several:
                    again = self._repeatable(closure, first) if closure and needs else None
                    stack.enter_context(evaluating(self.wrapped, wanted, partial(self._visit, plan, again)))
                    if needs:
                        stack.enter_context(self.wrapped.buffers.noting_other_modules())
                else:
                    parameters = self.wrapped.parameters.items()
                    held = {name: (ref(each), each._version) for name, p in parameters if (each := p.grad) is not None}
                    stack.callback(self._note_new_gradients, held)
                yield
        except BaseException:
            if first and self._open is stack:  # no earlier block, and no step, is lost by this
                for action in self.undo:
                    action()
                self.discard()
            raise
        finally:
            self._open = None

    def stop(self) -> None:
        """End the watch early, for a step that is taken inside the block."""
        stack, self._open = self._open, None
        if stack is not None:
            stack.close()

    def conclude(self) -> tuple[Tensor | None, Batch | None]:
        """Complete the accumulator. If the step evaluates the loss again, return its value and the means to do so."""
        self._settle(1 / self.wrapped.ranks.size)
        if not self.plan.needs:
            return None, None
        passes = [each for each in self._passes if not each.empty]
        weights = {each.again: each.weight for each in passes if each.again is not None}
        batch = Batch.recorded(self.wrapped, weights, self.plan.needs, self._loss_scale)
        total = sum((each.weight * each.loss for each in passes), batch.like.new_zeros(()))
        return self.wrapped.ranks.add_up([total])[0], batch

    def _note_new_gradients(self, held: dict[str, tuple[ref[Tensor], int]]) -> None:
        for name, parameter in self.wrapped.parameters.items():
            if (gradient := parameter.grad) is not None and (
                name not in held or held[name][0]() is not gradient or held[name][1] != gradient._version
            ):
                self.complete = True
                return

    def _repeatable(self, closure: Closure, first: bool) -> Closure:
        rewind, precision = self.wrapped.save_randomness(), precision_as_now(self.wrapped.like().device)
        restore_buffers = self.undo[0] if first else self.wrapped.buffers.save()

        def again() -> Any:
            rewind()
            restore_buffers()
            with precision():
                return closure()

        return again

    def _visit(self, plan: Callable[[], Plan], again: Closure | None, evaluation: Evaluation) -> None:
        ranks, parameters = self.wrapped.ranks, self.wrapped.parameters.values()
        # Gradients that were cleared without a step, as when a GradScaler skips one, take their statistics along.
        if self.complete and not any(map(_has_gradient, parameters)):
            self.discard()
        if self.plan.needs:
            evaluation.refuse_hidden_layers()
            evaluation.refuse_forward_outside()
        summands = evaluation.summands()
        empty = is_empty(summands)
        own = Pass(evaluation.loss.detach().reshape(()).to(self.wrapped.like()), speaker(summands), empty, again)
        ours = any(evaluation.reaches(each) for each in parameters if each.requires_grad)
        share = None
        if ranks.size > 1 and ranks.synchronising:
            everyone = ranks.exchange([ours, [each.reduction for each in (*self._unweighed, own)]])
            if ours := any(reached for reached, _ in everyone):
                share = rank_shares([[Reduction(*each) for each in passes] for _, passes in everyone])[ranks.index]
                self._scale_gradients(share)
        evaluation.schedule_backward(1.0 if share is None else share * ranks.size)  # DDP divides by the size
        if not ours:  # another optimizer's loss
            return
        if self._drawn and not self.complete:
            self.plan = self.plan._replace(observe=plan().observe)  # with its random numbers at their start
        self._drawn = True
        self._unweighed.append(own)
        self._loss_scale = evaluation.loss_scale
        if not empty and share != 0:
            self.plan.observe(evaluation, self._unweighed_sums)
        if share is not None:
            self._settle(share)
        self.complete = True

    def _scale_gradients(self, share: float) -> None:
        """Give the gradient that this rank has gathered so far its share of the whole."""
        ranks = self.wrapped.ranks
        gradients = [tensor.grad for tensor in self.wrapped.parameters.values() if tensor.grad is not None]
        if gradients and share * ranks.size != 1:
            torch._foreach_mul_(gradients, share * ranks.size)

    def _settle(self, share: float) -> None:
        self._unweighed_sums.settle(share)
        self.accumulator.take(self._unweighed_sums)
        for each in self._unweighed:
            each.weight = share
        self._passes, self._unweighed = self._passes + self._unweighed, []


def _has_gradient(parameter: Tensor) -> bool:
    return parameter.grad is not None and bool(parameter.grad.any())
