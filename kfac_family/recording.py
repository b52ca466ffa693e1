"""What `record()` gathers for the next step of an ordinary training loop."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kfac_family.batch import Batch, Closure, Observer
from kfac_family.curvature.blocks import Blocks
from kfac_family.evaluation import Evaluation, evaluating
from kfac_family.part import Need
from kfac_family.precision import precision_as_now
from kfac_family.subject import Subject
from kfac_family.tally import Tally
from kfac_layers.reduction import Reduction, reduction_of


class Plan(NamedTuple):
    """What the coming step asks of its batch."""

    needs: Need = Need.NOTHING
    wanted: Collection[str] = ()  # the parameters to record
    observe: Observer = lambda evaluation, tally: None


@dataclass
class Pass:
    """One call of `backward()`."""

    loss: Tensor
    reduction: Reduction
    again: Closure | None  # evaluates its whole `record()` block again
    weight: float = 1.0  # this rank's share


class Recording:
    """The objective is the sum of the losses that `backward()` was called on, as for the gradient.

    Over ranks it is the mean, as DistributedDataParallel has it, but weighted by each rank's examples.
    """

    plan: Plan
    undo: list[Callable[[], None]]  # takes back what its forward passes changed

    def __init__(self, subject: Subject, blocks: Blocks | None) -> None:
        self.subject, self._blocks = subject, blocks
        self._open: ExitStack | None = None
        self._loss_scale: Tensor | None = None
        self._drawn = False
        self.discard()

    def discard(self) -> None:
        """Forget the backward passes so far."""
        self.complete = False
        self.tally, self._unweighed_tally = Tally(), Tally()
        self._passes: list[Pass] = []
        self._unweighed: list[Pass] = []  # since the ranks last shared their gradients

    @contextmanager
    def watch(self, plan: Callable[[], Plan], closure: Closure | None) -> Iterator[None]:
        if self._open is not None:
            raise RuntimeError("record() is already active. Its blocks follow each other, and do not nest.")
        first = not self.complete
        if first:
            self.undo = [self.subject.save_buffers(), *([self._blocks.save_plan()] if self._blocks else [])]
            self.plan = plan()
        needs, wanted, _ = self.plan
        stack = self._open = ExitStack()
        try:
            with stack:
                if Need.CURVATURE in needs:  # replays must meet the same kernels, and so the same dropout
                    stack.enter_context(self.subject.twice_differentiable())
                if wanted or needs or self.subject.ranks.several:
                    visit = partial(self._visit, plan, self._repeatable(closure) if closure and needs else None)
                    stack.enter_context(evaluating(self.subject, wanted, visit))
                else:
                    stack.callback(setattr, self, "complete", True)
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
        """Complete the tally. If the step evaluates the loss again, return its value and the means to do so."""
        self._settle(1 / self.subject.ranks.size)
        if not self.plan.needs:
            return None, None
        passes = [each for each in self._passes if each.reduction.terms]
        weights = {each.again: each.weight for each in passes if each.again is not None}
        batch = Batch.recorded(self.subject, weights, self.plan.needs, self._loss_scale)
        total = sum((each.weight * each.loss for each in passes), batch.like.new_zeros(()))
        return self.subject.ranks.add_up([total])[0], batch

    def _repeatable(self, closure: Closure) -> Closure:
        rewind, precision = self.subject.save_randomness(), precision_as_now(self.subject.like().device)

        def again() -> Any:
            rewind()
            with precision():
                return closure()

        return again

    def _visit(self, plan: Callable[[], Plan], again: Closure | None, evaluation: Evaluation) -> None:
        ranks, parameters = self.subject.ranks, self.subject.parameters.values()
        # Gradients that were cleared without a step, as when a GradScaler skips one, take their statistics along.
        if self.complete and not any(map(_has_gradient, parameters)):
            self.discard()
        if self._drawn and not self.complete:
            self.plan = self.plan._replace(observe=plan().observe)  # with its random numbers at their start
        self._drawn = True
        loss = evaluation.loss.detach().reshape(()).to(self.subject.like())
        self._unweighed.append(Pass(loss, reduction_of(evaluation.loss), again))
        self._loss_scale = evaluation.loss_scale
        share = self._weigh_ranks() if ranks.size > 1 and ranks.synchronising else None
        evaluation.schedule_backward(1.0 if share is None else share * ranks.size)  # DDP divides by the size
        if self._unweighed[-1].reduction.terms and share != 0:  # a batch whose labels are all ignored says nothing
            self.plan.observe(evaluation, self._unweighed_tally)
        if share is not None:
            self._settle(share)
        self.complete = True

    def _weigh_ranks(self) -> float:
        """Return this rank's share of the examples, and scale the gradient that it has gathered so far by it."""
        own = sum(each.reduction.divisor for each in self._unweighed) / len(self._unweighed)
        ranks = self.subject.ranks
        share = own / (sum(divisor for (divisor,) in ranks.table([own])) or 1.0)
        gradients = [tensor.grad for tensor in self.subject.parameters.values() if tensor.grad is not None]
        if gradients and share * ranks.size != 1:
            torch._foreach_mul_(gradients, share * ranks.size)
        return share

    def _settle(self, share: float) -> None:
        self._unweighed_tally.settle(share)
        self.tally.take(self._unweighed_tally)
        for each in self._unweighed:
            each.weight = share
        self._passes, self._unweighed = self._passes + self._unweighed, []


def _has_gradient(parameter: Tensor) -> bool:
    return parameter.grad is not None and bool(parameter.grad.any())
