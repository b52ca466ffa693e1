"""The closures of one step, evaluated one at a time and combined as if the batch were whole."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from types import CellType, FunctionType, GeneratorType
from typing import Any

import torch
from torch import Tensor

from kfac_family.core.accumulator import Accumulator
from kfac_family.core.part import Need
from kfac_family.core.precision import precision_as_now
from kfac_family.core.vectors import Vector
from kfac_family.objective.buffers import keeping_versions, lending_buffers
from kfac_family.objective.evaluation import Evaluation, evaluating
from kfac_family.objective.model import WrappedModel
from kfac_family.objective.weighing import Chunk, Extent, is_empty, weight_of
from kfac_layers.reductions.reading import Reduction

type Closure = Callable[[], Any]
type Closures = Closure | Iterable[Closure]
type Observer = Callable[[Evaluation, Accumulator], None]


def as_chunks(closures: Closures) -> Iterator[Closure]:
    """One closure or several, one at a time. Those of a generator keep their own data, so they may be listed."""
    empty = True
    for closure in closures if isinstance(closures, Iterable) and not isinstance(closures, Tensor) else [closures]:
        if not callable(closure):
            raise TypeError(
                f"A closure is a function that returns the loss, such as `lambda: loss_fn(model(x), y)`, "
                f"not {type(closure).__name__}. To give batches to kfac or ekfac, add loss=."
            )
        empty = False
        yield _bound_now(closure, closures) if isinstance(closures, GeneratorType) else closure
    if empty:
        raise ValueError("The sequence of closures is empty, or can be read only once and has been.")


def _bound_now(closure: Closure, generator: "GeneratorType[Closure, Any, Any]") -> Closure:
    """The lambdas of `(lambda: loss(x) for x in data)` share one `x`, so once listed they would all see the last."""
    if not isinstance(closure, FunctionType) or not closure.__closure__:
        return closure
    while isinstance(generator.gi_yieldfrom, GeneratorType):
        generator = generator.gi_yieldfrom
    cells = []
    for name, cell in zip(closure.__code__.co_freevars, closure.__closure__, strict=True):
        with suppress(ValueError):  # the cell is still empty
            cell = CellType(cell.cell_contents) if name in generator.gi_code.co_cellvars else cell
        cells.append(cell)
    bound = FunctionType(closure.__code__, closure.__globals__, closure.__name__, closure.__defaults__, tuple(cells))
    bound.__kwdefaults__ = closure.__kwdefaults__
    return bound


class Batch:
    """`differentiate` or `survey` evaluates the batch first; `replay` evaluates it again."""

    def __init__(
        self,
        wrapped: WrappedModel,
        closures: Closures,
        needs: Need = Need.NOTHING,
        buffers: Callable[[], None] | None = None,
    ) -> None:
        """`buffers` is what `wrapped.buffers.save()` would return, if the caller has that already."""
        self.wrapped, self.needs = wrapped, needs
        self.closures: Iterable[Closure] = as_chunks(closures)
        self.like = wrapped.like()
        self.accumulator = Accumulator()
        self.kept: list[Evaluation] = []  # the graph of a batch of one chunk, if curvature is needed
        self.weights: list[float] = []
        self.extent = Extent()
        self._loss_scale: Tensor | None = None
        self._precision = precision_as_now(self.like.device)
        # What brings back the start of the first evaluation.
        self._rewinds = (wrapped.save_randomness(), buffers or wrapped.buffers.save()) if needs else ()

    @classmethod
    def recorded(
        cls, wrapped: WrappedModel, weights: Mapping[Closure, float], needs: Need, loss_scale: Tensor | None
    ) -> "Batch":
        """A batch that the user's own loop has evaluated, ready to be replayed."""
        batch = cls(wrapped, ())
        batch.needs = needs  # each closure goes back to the start of its own block
        batch.closures, batch.weights, batch._loss_scale = list(weights), list(weights.values()), loss_scale
        wrapped.ranks.prepare_for_replays()
        if Need.CURVATURE in needs and len(weights) == 1:
            with batch._without_trace():
                batch._evaluate(next(iter(weights)), (), batch._keep, required=True)
        return batch

    def differentiate(self, wanted: Collection[str], observe: Observer, sized: bool = False) -> Any:
        """Leave the whole batch's gradient in `.grad`, and return its loss.

        With `sized`, the reductions are read even if one chunk is all there is.
        """
        *earlier, last = self.closures = list(self.closures)
        wrapped = self.wrapped
        wrapped.take_gradients()
        alone = not earlier and not sized
        if alone and not wanted and not self.needs and not wrapped.ranks.several:
            with self._precision(), torch.enable_grad():
                loss = last()
            if _is_loss(loss) and all(tensor.grad is None for tensor in wrapped.parameters.values()):
                loss.backward()
            return _require_loss(loss, any(tensor.grad is not None for tensor in wrapped.parameters.values()))

        own: list[Chunk] = []
        total: Vector = {}

        def visit(evaluation: Evaluation) -> None:
            if len(own) == len(losses):  # a closure may call backward() more than once
                whole = alone and wrapped.ranks.size == 1
                own.append([Reduction()] if whole else evaluation.summands())
                if len(own) > len(earlier):
                    self._weigh(own)
                    self._hand_over(total)
            seed = self.weights[-1] * wrapped.ranks.size if self.weights else 1.0  # DDP divides by the size
            evaluation.schedule_backward(seed, keep_graph=self._keep(evaluation))
            self._observe(evaluation, own[-1], observe)

        losses: list[Any] = []
        for closure in earlier:
            with wrapped.ranks.unsynchronised():
                losses.append(self._evaluate(closure, wanted, visit, required=True))
            divisor = weight_of(own[-1])
            for name, gradient in wrapped.take_gradients().items() if divisor else ():
                gradient = gradient.to_dense().to(self.like.dtype) * divisor
                total[name] = total[name].add_(gradient) if name in total else gradient
            wrapped.take_gradients()
        losses.append(self._evaluate(last, wanted, visit, required=bool(earlier)))
        if not own:
            return None
        if self.needs:
            wrapped.ranks.prepare_for_replays()
        self.accumulator.settle(self.extent.factor)
        return self._combine(losses)

    def survey(self, wanted: Collection[str], observe: Observer, average: bool = False) -> Any:
        """Evaluate without any effect on gradients, buffers or random streams, and return the loss."""
        own: list[Chunk] = []
        losses: list[Any] = []
        if self.needs:
            self.closures = list(self.closures)

        def visit(evaluation: Evaluation) -> None:
            if len(own) == len(losses):
                own.append(evaluation.summands())
            self._keep(evaluation)
            self._observe(evaluation, own[-1], observe)

        with self._without_trace(), lending_buffers(self.wrapped.model) if self._may_keep else nullcontext():
            for closure in self.closures:
                losses.append(self._evaluate(closure, wanted, visit, required=True))
        self._weigh(own, average)
        self.accumulator.settle(self.extent.factor)
        return self._combine(losses)

    def replay(self, wanted: Collection[str] = (), observe: Observer | None = None) -> tuple[Tensor, Accumulator]:
        """Evaluate at the present weights with the same random numbers. Return the loss and what was observed."""
        accumulator = Accumulator()

        def visit(evaluation: Evaluation) -> None:
            if self._loss_scale is not None:
                evaluation.loss_scale = self._loss_scale
            if observe is not None and accumulator.weight:
                observe(evaluation, accumulator)

        losses = []
        with keeping_versions(self.wrapped.model) if self.kept else nullcontext(), self._without_trace():
            for closure, accumulator.weight in zip(self.closures, self.weights, strict=True):
                losses.append(self._evaluate(closure, wanted, visit, required=True))
        # Products ignore the loss, and a rank that kept its graph is not here to add it up.
        for_products = observe is not None and not wanted
        return self.like if for_products else self._combine(losses), accumulator

    def initialise(self) -> None:
        """Have lazy modules draw their weights now. In the first evaluation, that would shift its random numbers."""
        self.closures = list(self.closures)
        with self._keeping_state():
            for closure in self.closures:
                if self.wrapped.has_lazy_modules():
                    self._evaluate(closure, (), lambda evaluation: None, required=False)

    def stand_for(self, whole: "Batch") -> None:
        """Scale a subsample's loss to the size of the whole batch's, which differs where the loss is a sum."""
        if whole.extent.summed or self.extent.summed:
            ratio = whole._total_weight() / (self._total_weight() or 1.0)
            self.weights = [weight * ratio for weight in self.weights]
            self.accumulator.settle(ratio)

    def _total_weight(self) -> float:
        return self.extent.factor * self.extent.terms

    def _observe(self, evaluation: Evaluation, chunk: Chunk, observe: Observer) -> None:
        self.accumulator.weight = weight_of(chunk)
        if not is_empty(chunk):
            observe(evaluation, self.accumulator)

    @property
    def _may_keep(self) -> bool:
        return Need.CURVATURE in self.needs and isinstance(self.closures, list) and len(self.closures) == 1

    def _keep(self, evaluation: Evaluation) -> bool:
        # Keeping a checkpointed graph would defeat its purpose, and each product computes it again anyway.
        keep = self._may_keep and not evaluation.recomputes
        if keep:
            self.kept.append(evaluation)
        return keep

    def _weigh(self, own: list[Chunk], average: bool = False) -> None:
        extent = self.extent = Extent.of(own, self.wrapped.ranks, average)
        self.weights = [1.0] if extent.chunks == 1 else [weight_of(chunk) * extent.factor for chunk in own]

    def _hand_over(self, total: Vector) -> None:
        """Put the earlier chunks' gradient in `.grad`, so that the last backward pass completes and shares it."""
        factor, parameters = self.extent.factor * self.wrapped.ranks.size, self.wrapped.parameters
        self.wrapped.put_gradients(
            {name: torch.empty_like(parameters[name]).copy_(total.pop(name).mul_(factor)) for name in list(total)}
        )

    def _combine(self, losses: list[Any]) -> Any:
        if self.extent.chunks == 1:
            return losses[0].detach() if isinstance(losses[0], Tensor) else losses[0]
        total = self.like.new_zeros(())
        for loss, weight in zip(losses, self.weights, strict=True):
            if weight:
                total += weight * (loss.detach().reshape(()) if isinstance(loss, Tensor) else loss)
        return self.wrapped.ranks.add_up([total])[0]

    def _evaluate(
        self, closure: Closure, wanted: Collection[str], visit: Callable[[Evaluation], object], required: bool
    ) -> Any:
        visited = False

        def note_visit(evaluation: Evaluation) -> None:
            nonlocal visited
            visited = True
            if Need.CURVATURE in self.needs:
                evaluation.refuse_hidden_layers()
            if Need.REPLAY in self.needs:
                evaluation.refuse_forward_outside()
            visit(evaluation)

        kernels = self.wrapped.twice_differentiable() if Need.CURVATURE in self.needs else nullcontext()
        outside = self.wrapped.buffers.noting_other_modules if self.needs else nullcontext
        with kernels:
            watch = evaluating(self.wrapped, wanted, note_visit)
            with self._precision(), torch.enable_grad(), watch as backward, outside():
                loss = closure()
            if not visited and _is_loss(loss):
                backward(loss)
        if loss is None and (required or (visited and self.needs)):
            raise ValueError("The closure must return the loss.")
        return _require_loss(loss, visited)

    @contextmanager
    def _without_trace(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self.wrapped.save_randomness())
            stack.enter_context(self._keeping_state())
            for rewind in self._rewinds:
                rewind()
            torch.clear_autocast_cache()  # it holds casts of the earlier weights
            yield

    def _keeping_state(self) -> ExitStack:
        """A context after which buffers and gradients are as before, and in which the ranks share neither."""
        wrapped = self.wrapped
        with ExitStack() as stack:
            stack.callback(wrapped.buffers.save())
            # A closure may clear or clip gradients, which must not reach the real ones.
            stack.callback(wrapped.put_gradients, wrapped.take_gradients())
            stack.enter_context(wrapped.ranks.unsynchronised(buffers=True))
            return stack.pop_all()


def _is_loss(loss: Any) -> bool:
    if isinstance(loss, Tensor) and loss.requires_grad and loss.numel() != 1:
        raise ValueError(f"The closure must return one number, not a tensor of shape {tuple(loss.shape)}.")
    return isinstance(loss, Tensor) and loss.requires_grad


def _require_loss(loss: Any, differentiated: bool) -> Any:
    if loss is not None and not differentiated and not _is_loss(loss):
        raise ValueError(
            f"The closure returned a {type(loss).__name__} with no graph, and did not call backward(). "
            "Return the loss tensor itself, such as `output.loss`, without .item(),"
            " .detach() or torch.no_grad()."
        )
    return loss.detach() if isinstance(loss, Tensor) else loss
