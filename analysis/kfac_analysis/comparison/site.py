"""The place where curvature is compared: one model, at its present weights, on one batch."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import kfac_family as kf
from kfac_analysis.errors import InputError
from kfac_layers import NoHessian

HESSIAN, GGN, FISHER, EMPIRICAL = "hessian", "ggn", "fisher", "empirical"
REFERENCES = (HESSIAN, GGN, FISHER, EMPIRICAL)

type Closure = Callable[[], Any]
type Closures = Closure | Iterable[Closure]
type Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Site:
    model: nn.Module
    chunks: list[Closure]
    parameters: Tensors  # those that the loss depends on
    loss: float
    gradient: Tensor  # flat, in float64
    flaw: str  # why the loss has no Gauss-Newton matrix, if it has none
    dtype: torch.dtype  # that the model's curvature is computed in

    @property
    def size(self) -> int:
        return len(self.gradient)

    def operators(self) -> dict[str, kf.CurvatureOperator]:
        """The exact matrices. The exact Fisher is taken to be the Gauss-Newton matrix."""
        makers = {HESSIAN: kf.hessian} | ({} if self.flaw else {GGN: kf.ggn, EMPIRICAL: kf.empirical_fisher})
        return {name: make(self.model, self.chunks) for name, make in makers.items()}

    def places(self, layout: kf.Layout) -> Tensor:
        """Where a block's entries lie in a flat vector, (groups, outputs, inputs); -1 for those that are left out."""
        numbers = torch.arange(1, self.size + 1, device=self.gradient.device)
        return layout.gather(kf.unflatten(numbers, self.parameters)) - 1


@contextmanager
def visiting(model: nn.Module, closure: Closures, only: Collection[int] | None = None) -> Iterator[Site]:
    """Yield the site, and then leave the model and the random streams exactly as they were, whatever happened.

    `only` holds the ids of the parameters that count; the others are frozen meanwhile.
    """
    with kf.undoing(model) as parameters, ExitStack() as stack:
        if not any(parameter.requires_grad for parameter in parameters.values()):
            raise InputError("The model has no parameter that requires a gradient.")
        chunks = list(kf.as_chunks(closure))
        loss, gradients = kf.loss_and_gradient(model, chunks)
        reached = {name: p for name, p in parameters.items() if name in gradients and (only is None or id(p) in only)}
        if not reached:
            raise InputError("The closure's loss depends on none of the parameters. Does it call this model?")
        gradient = kf.flatten({name: gradients[name].to_dense().double() for name in reached})
        if not gradient.isfinite().all():
            raise InputError("The gradient holds inf or nan, so there is no curvature to compare. Check the data.")
        for name in parameters.keys() - reached.keys():
            stack.callback(parameters[name].requires_grad_, parameters[name].requires_grad)
            parameters[name].requires_grad_(False)
        dtype = torch.float64 if any(p.dtype == torch.float64 for p in parameters.values()) else torch.float32
        yield Site(model, chunks, reached, float(loss), gradient, _flaw(model, chunks), dtype)


def _flaw(model: nn.Module, chunks: list[Closure]) -> str:
    try:
        kf.ggn(model, chunks)
    except NoHessian as flaw:
        return str(flaw)
    return ""
