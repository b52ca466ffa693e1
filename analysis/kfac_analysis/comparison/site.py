"""The place where curvature is compared: one model, at its present weights, on one batch."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import kfac_family as kf
from kfac_analysis.errors import InputError
from kfac_family.core import vectors
from kfac_family.core.accumulator import Accumulator
from kfac_family.core.vectors import Vector
from kfac_family.objective.batch import Batch, Closure, Closures, as_chunks
from kfac_family.objective.evaluation import Evaluation
from kfac_family.objective.model import WrappedModel
from kfac_layers import Layout
from kfac_layers.terms.block_hessian import NoHessian

HESSIAN, GGN, FISHER, EMPIRICAL = "hessian", "ggn", "fisher", "empirical"
REFERENCES = (HESSIAN, GGN, FISHER, EMPIRICAL)


@dataclass(frozen=True)
class Site:
    model: nn.Module
    chunks: list[Closure]
    parameters: Vector  # those that the loss depends on
    loss: float
    gradient: Tensor  # flat, in float64
    flaw: str  # why the loss has no Gauss-Newton matrix, if it has none
    dtype: torch.dtype  # that the model's curvature is computed in
    undoing: Callable[[], AbstractContextManager[None]]  # a block that leaves no trace in the model

    @property
    def size(self) -> int:
        return len(self.gradient)

    def operators(self) -> dict[str, kf.CurvatureOperator]:
        """The exact matrices. The exact Fisher is taken to be the Gauss-Newton matrix."""
        makers = (
            {HESSIAN: kf.hessian, GGN: kf.ggn, EMPIRICAL: kf.empirical_fisher}
            if not self.flaw
            else {HESSIAN: kf.hessian}
        )
        return {name: make(self.model, self.chunks) for name, make in makers.items()}

    def places(self, layout: Layout) -> Tensor:
        """Where a block's entries lie in a flat vector, (groups, outputs, inputs); -1 for those that are left out."""
        numbers = torch.arange(1, self.size + 1, device=self.gradient.device)
        return layout.gather(vectors.unflatten(numbers, self.parameters)) - 1


@contextmanager
def visiting(model: nn.Module, closure: Closures, only: Collection[int] | None = None) -> Iterator[Site]:
    """Yield the site, and then leave the model and the random streams exactly as they were, whatever happened.

    `only` holds the ids of the parameters that count; the others are frozen meanwhile.
    """
    wrapped = WrappedModel(model)
    wrapped.include(model.parameters())
    if not wrapped.trainable():
        raise InputError("The model has no parameter that requires a gradient.")
    parameters = tuple(wrapped.parameters.values())
    weights = [parameter.detach().clone() for parameter in parameters]
    restore_buffers, rewind = wrapped.buffers.save(), wrapped.save_randomness()

    @contextmanager
    def undoing() -> Iterator[None]:
        # The values do come back, so graphs that were built on them, the caller's too, must stay valid.
        with torch.autograd.grad_mode._unsafe_preserve_version_counter((*parameters, *model.buffers())):
            try:
                yield
            finally:
                for parameter, weight in zip(parameters, weights, strict=True):
                    parameter.data.copy_(weight)
                restore_buffers()
                rewind()
                wrapped.take_gradients()
                torch.clear_autocast_cache()

    with ExitStack() as stack:
        stack.callback(wrapped.put_gradients, wrapped.take_gradients())
        stack.enter_context(undoing())
        chunks = list(as_chunks(closure))
        with undoing():
            loss, flaw = _differentiate(wrapped, chunks)
            gradients = wrapped.take_gradients()
        for name, parameter in wrapped.trainable().items():
            if name not in gradients or (only is not None and id(parameter) not in only):
                stack.callback(parameter.requires_grad_, True)
                parameter.requires_grad_(False)
        if not (reached := wrapped.trainable()):
            raise InputError("The closure's loss depends on none of the parameters. Does it call this model?")
        gradient = vectors.flatten({name: gradients[name].to_dense().double() for name in reached})
        if not gradient.isfinite().all():
            raise InputError("The gradient holds inf or nan, so there is no curvature to compare. Check the data.")
        yield Site(model, chunks, reached, loss, gradient, flaw, wrapped.like().dtype, undoing)


def flaw_of(evaluation: Evaluation) -> str:
    """Why the loss has no Gauss-Newton matrix, if it has none."""
    try:
        evaluation.terms.hessians(exact=True)
    except NoHessian as flaw:
        return str(flaw)
    return ""


def _differentiate(wrapped: WrappedModel, chunks: list[Closure]) -> tuple[float, str]:
    flaws = []

    def note_terms(evaluation: Evaluation, accumulator: Accumulator) -> None:
        flaws.append(flaw_of(evaluation))

    loss = Batch(wrapped, chunks, kf.Need.REPLAY).differentiate((), note_terms)
    if loss is None:
        raise InputError("The closure must return the loss.")
    return float(loss), next(filter(None, flaws), "")
