"""One evaluation of a loss. It owns the graph, and every extra pass over it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from kfac_family.precision import full_precision, model_precision
from kfac_family.subject import Subject
from kfac_layers import Recorder, Use
from kfac_layers.recorder import Backward, backward_of
from kfac_layers.terms import OutputHessian, Term, precise

UNRECOGNISED_LOSS = """\
This method needs the curvature of the loss, and found no loss that it knows. It recognises cross_entropy, \
nll_loss, mse_loss and binary_cross_entropy (with logits or without), as functions or as modules. For any other, \
mark the model's outputs in one line:

    loss = kfac_family.mark_loss(loss, outputs)"""


class Evaluation:
    """The scalar `loss`, with the uses and the terms that were recorded on the way to it."""

    def __init__(self, loss: Tensor, recorder: Recorder, backward: Backward) -> None:
        self.loss, self.loss_scale = loss, recorder.loss_scale
        # Other forward passes, such as a target's or another micro-batch's, are no part of this loss.
        self.uses = [use for use in recorder.uses if self.reaches(use)]
        self._terms, self._derivatives = list(recorder.terms), list(recorder.derivatives)
        self.recomputes, self._transformed = recorder.recomputes, recorder.transformed
        self._backward = backward
        self._pending: Callable[[], None] | None = None
        self._seed = 1.0

    def schedule_backward(self, seed: float = 1.0, keep_graph: bool = False) -> None:
        """Have the real backward pass, of `seed * loss`, run by `finish` or when a part first reads from it."""
        self._seed = seed
        self._pending = partial(self._backward, seed, keep_graph)

    def finish(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            with model_precision():
                pending()

    @cached_property
    def loss_gradients(self) -> dict[Use, Tensor]:
        """The gradient of the loss at each use's output, taken from the real backward pass if there is one."""
        scale = self.loss_scale  # it keeps half-precision gradients from underflowing, and must come out again
        if self._pending is None:
            with model_precision():  # a secant pair subtracts the real pass from this one
                found = self.pull_back([self.loss], [self._scaled_seed()], self.uses)[0]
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

    def _scaled_seed(self) -> Tensor:
        return torch.ones_like(self.loss) if self.loss_scale is None else self.loss_scale.expand_as(self.loss)

    def pull_back(
        self,
        outputs: Sequence[Tensor | GradientEdge],
        vectors: Sequence[Tensor],
        uses: Sequence[Use],
        parameters: Sequence[Tensor] = (),
    ) -> tuple[dict[Use, Tensor], Sequence[Tensor | None]]:
        """Backpropagate vectors to the uses' outputs. Only the `parameters` named get a weight gradient."""
        targets = [*(use.edge for use in uses), *map(get_gradient_edge, parameters)]
        found = _grad(outputs, targets, vectors) if targets else ()
        reached = {use: gradient for use, gradient in zip(uses, found, strict=False) if gradient is not None}
        return reached, found[len(uses) :]

    @cached_property
    def weighted_terms(self) -> list[tuple[Term, Tensor]]:
        """The recognised terms that the loss depends on, each with the loss's derivative by it."""
        weights = _grad([self.loss], [term.edge for term in self._terms], None) if self._terms else ()
        return [
            (term, precise(weight)) for term, weight in zip(self._terms, weights, strict=True) if weight is not None
        ]

    @cached_property
    def hessians(self) -> list[OutputHessian]:
        """The Hessian of each term with respect to its outputs. A term's sign is dropped."""
        if not self.weighted_terms:
            raise ValueError(UNRECOGNISED_LOSS)
        return [term.hessian(weight.abs() / term.divisor()) for term, weight in self.weighted_terms]

    def gradient_at(self, hessian: OutputHessian, edge: GradientEdge, seed: Tensor) -> Tensor:
        """Backpropagate from a term's result to its own outputs."""
        (gradient,) = torch.autograd.grad([edge], [hessian.origin], [seed], retain_graph=True)
        return hessian.arrange(precise(gradient))

    @cached_property
    def padded(self) -> Tensor | None:
        """Whether the loss masks out some outputs; None if it is known, without stalling a device, that it does not."""
        if any(term.can_mask for term, _ in self.weighted_terms):
            flag = torch.stack([hessian.has_ignored() for hessian in self.hessians]).any()
        elif not self.weighted_terms and self.uses:
            last = self.uses[-1]
            gradient = self.pull_back([self.loss], [torch.ones_like(self.loss)], [last])[0][last]
            flag = (last.arrange_output(gradient).abs().amax(dim=(0, -1)) == 0).any()
        else:
            return None
        return None if flag.is_cpu and not flag else flag

    @cached_property
    def nodes(self) -> set[Any]:
        return graph_of([self.loss])

    def reaches(self, target: Use | Tensor) -> bool:
        """Whether the loss depends on a use or on a parameter."""
        return (target.edge if isinstance(target, Use) else get_gradient_edge(target)).node in self.nodes

    def inner_uses(self) -> list[Use]:
        """The uses whose outputs go into another use, or into a later step of their own."""
        feeding = _upstream([child for use in self.uses for child, _ in use.edge.node.next_functions])
        return [use for use in self.uses if use.edge.node in feeding or use.layout.kind == "recurrent"]

    def refuse_hidden_layers(self) -> None:
        if any(type(node).__name__ == "CheckpointFunctionBackward" for node in self.nodes):
            raise ValueError(
                "Reentrant activation checkpointing hides its layers from the optimizer. "
                "Pass use_reentrant=False to torch.utils.checkpoint."
            )

    def refuse_derivatives_in(self, outputs: Sequence[Tensor]) -> None:
        derivatives = {tensor.grad_fn for tensor in self._derivatives}
        if self._transformed or (derivatives and not graph_of(outputs).isdisjoint(derivatives)):
            raise ValueError(
                "The loss contains a derivative of the model (by autograd.grad or torch.func). The weights then "
                "act through the backward pass too, which Kronecker factors of the layers do not describe. "
                "Use NewtonCG(model, preconditioner=None), SOAP or Shampoo."
            )


def _grad(
    outputs: Sequence[Tensor | GradientEdge], inputs: Sequence[Any], vectors: Sequence[Tensor] | None
) -> Sequence[Tensor | None]:
    return torch.autograd.grad(outputs, inputs, vectors, retain_graph=True, allow_unused=True)  # type: ignore[arg-type]


def graph_of(outputs: Sequence[Tensor]) -> set[Any]:
    """Every autograd node that the outputs depend on."""
    return _upstream([output.grad_fn for output in outputs])


def _upstream(pending: list[Any]) -> set[Any]:
    nodes: set[Any] = set()
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [child for child, _ in node.next_functions]
    return nodes


@contextmanager
def evaluating(
    subject: Subject, wanted: Collection[str], visit: Callable[[Evaluation], None]
) -> Iterator[Callable[[Tensor], object]]:
    """Record the block, and hand `visit` an evaluation in place of each `backward()`.

    Yields a function that does the same for a loss on which the block does not call `backward()`.
    """

    def on_backward(recorder: Recorder, loss: Tensor, backward: Backward) -> Collection[Any]:
        with torch.no_grad(), full_precision(loss.device):
            evaluation = Evaluation(loss, recorder, backward)
            if wanted:
                evaluation.refuse_hidden_layers()
            visit(evaluation)
            evaluation.finish()
        return evaluation.nodes if wanted else ()

    recorder = Recorder(subject.parameters, wanted, on_backward)
    # Compiled code is opaque to the recorder, and has no double backward.
    with torch.compiler.set_stance("force_eager"), subject.ranks.searching(subject.parameters.values()), recorder:
        yield lambda loss: on_backward(recorder, loss, backward_of([loss], [None]))
