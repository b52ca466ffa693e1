"""One evaluation of a loss. It owns the graph, and every extra pass over it."""

from collections.abc import Callable, Collection, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from kfac_family.core.precision import full_precision, model_precision
from kfac_family.objective.loss_terms import LossTerms
from kfac_family.objective.model import WrappedModel
from kfac_layers import Recorder, Use
from kfac_layers.graph import Graph, add_to, edge_of, operation, pull
from kfac_layers.outputs import precise
from kfac_layers.recorder import Backward, backward_of
from kfac_layers.reductions.reading import Reduction, summands_of
from kfac_layers.terms.coverage import Coverage
from kfac_layers.terms.curvature import Vectors

FORWARD_OUTSIDE = """\
The forward pass through {} ran before the optimizer began to watch, so it can be neither measured nor repeated. \
Call the model inside the closure, or inside `with opt.record():`. Detach what is carried over from an earlier pass."""


class Evaluation:
    """The scalar `loss`, with the uses and the terms that were recorded on the way to it."""

    def __init__(self, wrapped: WrappedModel, loss: Tensor, recorder: Recorder, backward: Backward) -> None:
        self.loss, self.loss_scale = loss, recorder.loss_scale
        self.recomputes, self._looped_over = recorder.recomputes, recorder.counts.looped_over
        self.graph = Graph(edge_of(loss)[0])
        # Other forward passes, such as a target's or another micro-batch's, are no part of this loss.
        self.uses = [use for use in recorder.uses if use.edge.node in self.graph]
        self.terms = LossTerms(loss, self.graph, wrapped.parameters.values(), recorder.terms, recorder.marks)
        # The recorder itself is not kept: it leads back here, and a cycle would hold on to the activations.
        self._first_node, self._recorded_nodes = recorder.first_node, recorder.recorded_nodes
        self._has_derivative = recorder.transformed or any(each.grad_fn in self.graph for each in recorder.derivatives)
        self._wrapped, self._bystanders, self._backward = wrapped, recorder.bystanders, backward
        self._pending: Callable[[], None] | None = None
        self._seed = 1.0
        self._aside = ExitStack()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """A context for extra passes. They reach no hook or retained gradient, and move no running statistics."""
        self._step_aside()
        with self._aside:
            yield
        if (rows := self.terms.describe()) is not None:
            self._wrapped.terms = rows

    def _step_aside(self) -> None:
        self._aside.callback(self._bystanders.send_away(self._wrapped.parameters.values()))
        if self.recomputes:
            self._aside.callback(self._wrapped.buffers.save())

    @contextmanager
    def _as_plain_torch(self) -> Iterator[None]:
        """Inside `aside`, a context for a backward pass of the loss itself."""
        self._aside.close()
        with model_precision():
            yield
        self._step_aside()

    def schedule_backward(self, seed: float = 1.0, keep_graph: bool = False) -> None:
        """Have the real backward pass, of `seed * loss`, run by `finish` or when a part first reads from it."""
        self._seed = seed
        self._pending = partial(self._backward, seed, keep_graph)

    def finish(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            with self._as_plain_torch():
                pending()

    @cached_property
    def loss_gradients(self) -> dict[Use, Tensor]:
        """The gradient of the loss at each use's output, taken from the real backward pass if there is one."""
        scale = self.loss_scale  # it keeps half-precision gradients from underflowing, and must come out again
        if self._pending is None:
            with self._as_plain_torch():  # a secant pair subtracts the real pass from this one
                found = self.gradients_at(self.uses, scale)
            return found if scale is None else {use: precise(gradient) / scale for use, gradient in found.items()}
        found = {}
        factor = self._seed if scale is None else self._seed * scale

        def keep(use: Use, gradients: Sequence[Tensor | None]) -> None:
            if (gradient := gradients[use.edge.output_nr]) is not None:
                found[use] = gradient if scale is None and self._seed == 1 else precise(gradient) / factor

        handles = [use.edge.node.register_prehook(partial(keep, use)) for use in self.uses]
        try:
            self.finish()
        finally:
            for handle in handles:
                handle.remove()
        return found

    def gradients_at(self, uses: Sequence[Use], scale: Tensor | None = None) -> dict[Use, Tensor]:
        """The gradient of the loss, or of a multiple of it, at the uses' outputs."""
        seed = torch.ones_like(self.loss) if scale is None else scale.expand_as(self.loss)
        return _by_use(uses, pull({edge_of(self.loss): seed}, [use.edge[:2] for use in uses]))

    def pull_back(
        self, vectors: Vectors, uses: Sequence[Use], parameters: Sequence[Tensor] = ()
    ) -> tuple[dict[Use, Tensor], Sequence[Tensor | None]]:
        """Backpropagate from the model's outputs to the uses'. Only the `parameters` named get a weight gradient."""
        seeds = add_to({}, (seed for outputs, vector in vectors for seed in outputs.spread(vector)))
        found = pull(seeds, [*(use.edge[:2] for use in uses), *map(edge_of, parameters)])
        return _by_use(uses, found), found[len(uses) :]

    def summands(self) -> list[Reduction]:
        """How each term of the loss was reduced over the examples."""
        return summands_of(self.loss, self._looped_over)

    def reaches(self, parameter: Tensor) -> bool:
        return id(parameter) in self.graph.leaves

    def forward_order(self) -> list[str]:
        """The parameters that the loss depends on, in the order of their first use."""
        leaves, users = self.graph.leaves, self.graph.users
        reached = {name: leaves[id(each)] for name, each in self._wrapped.parameters.items() if id(each) in leaves}
        return sorted(reached, key=lambda name: min((user._sequence_nr() for user in users[reached[name]]), default=0))

    def used_unseen(self, names: Collection[str]) -> set[str]:
        """Those of these parameters whose gradient the uses' rows do not add up to, penalties aside."""
        return self._coverage.used_unseen(names, (use.edge.node for use in self.uses))

    @cached_property
    def _coverage(self) -> Coverage:
        terms = self.terms
        return Coverage(self.graph, self._wrapped.parameters, self._recorded_nodes, lambda: terms.boundary)

    def inner_uses(self) -> list[Use]:
        """The uses whose outputs go into another use, or into a later step of their own."""
        feeding = self.graph.below(use.edge.node for use in self.uses)
        return [use for use in self.uses if use.edge.node in feeding or use.layout.kind == "recurrent"]

    def refuse_hidden_layers(self) -> None:
        if "CheckpointFunction.apply" in map(operation, self.graph):
            raise ValueError(
                "Reentrant activation checkpointing hides its layers from the optimizer. "
                "Pass use_reentrant=False to torch.utils.checkpoint."
            )

    def refuse_forward_outside(self) -> None:
        is_older = any(node._sequence_nr() < self._first_node for node in self.graph)  # seldom, and quick to see
        if is_older and (name := self._coverage.used_before(self._first_node)):
            raise ValueError(FORWARD_OUTSIDE.format(name))

    def refuse_derivatives(self) -> None:
        if self._has_derivative:
            raise ValueError(
                "The loss contains a derivative of the model (by autograd.grad or torch.func). The weights then "
                "act through the backward pass too, which Kronecker factors of the layers do not describe. "
                "Use NewtonCG(model, preconditioner=None), SOAP or Shampoo."
            )


def _by_use(uses: Sequence[Use], gradients: Sequence[Tensor | None]) -> dict[Use, Tensor]:
    return {use: gradient for use, gradient in zip(uses, gradients, strict=False) if gradient is not None}


@contextmanager
def evaluating(
    wrapped: WrappedModel, wanted: Collection[str], visit: Callable[[Evaluation], None]
) -> Iterator[Callable[[Tensor], object]]:
    """Record the block, and hand `visit` an evaluation in place of each `backward()`.

    Yields a function that does the same for a loss on which the block does not call `backward()`.
    """

    def on_backward(recorder: Recorder, loss: Tensor, backward: Backward) -> Container[Any]:
        with torch.no_grad(), full_precision(loss.device):
            evaluation = Evaluation(wrapped, loss, recorder, backward)
            if wanted:
                evaluation.refuse_hidden_layers()
                evaluation.refuse_forward_outside()
            with evaluation.aside():
                visit(evaluation)
                evaluation.finish()
        return evaluation.graph if wanted else ()

    recorder = Recorder(wrapped.parameters, wanted, on_backward)
    with wrapped.ranks.searching(wrapped.parameters.values()), recorder:
        yield lambda loss: on_backward(recorder, loss, backward_of([loss], [None]))
