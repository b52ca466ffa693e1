"""The Hessian of any loss with respect to the model's outputs, found in blocks by automatic differentiation."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from kfac_layers.graph import Edge, Seeds, add_to, edge_of, partials
from kfac_layers.outputs import Outputs
from kfac_layers.terms.hessians import Blockwise, Elementwise, OutputHessian

NO_SECOND_DERIVATIVE = re.compile("derivative for .* is not implemented|differentiate twice")
# Ways to see the outputs as rows: by element, last axis, channel, example, first axis, and as a whole.
ROW_AXES = (slice(0), slice(-1, None), slice(1, 2), slice(1, None), slice(1), slice(None))

type Product = Callable[[Tensor], Tensor]


class NoHessian(ValueError, NotImplementedError):
    """A term whose Hessian cannot be had, with the reason."""


class Budget(NamedTuple):
    """Blocks of width w over n outputs take w passes over the loss, n w numbers, and n w^2 steps to decompose."""

    width: int
    numbers: int
    steps: float

    def allows(self, outputs: Outputs) -> bool:
        size, width = outputs.shape.numel(), outputs.shape[-1]
        return width <= self.width and size * width <= self.numbers and size * width**2 <= self.steps


ON_REQUEST = Budget(1024, 2**27, torch.inf)
IN_TRAINING = Budget(256, 2**27, 2**28)


class TooLarge(NoHessian):
    def __init__(self, budget: Budget) -> None:
        super().__init__(f"it couples more than {budget.width} outputs at a time, or its blocks are too many")


def block_hessian(seeds: Seeds, cuts: Iterable[Sequence[Edge]], budget: Budget, like: Tensor) -> OutputHessian:
    """Try ever wider blocks, until they reproduce the Hessian's product with a random vector.

    Each of the `cuts` holds all that the loss reads of the model.
    """
    gradient = cache(partial(partials, seeds, create_graph=True))
    generator = torch.Generator(like.device).manual_seed(0)
    ways = dict.fromkeys(Outputs.joining(cut, axes) for cut in cuts for axes in ROW_AXES)
    candidates = (outputs for outputs in ways if outputs.aligned and outputs.shape.numel() and budget.allows(outputs))
    for outputs in sorted(candidates, key=lambda outputs: outputs.shape[-1]):
        product = partial(hessian_times, outputs, gradient(outputs.edges))
        trial = torch.randn(outputs.shape, generator=generator, device=like.device, dtype=like.dtype)
        blocks = _blocks(product, trial, torch.finfo(outputs.dtype).eps ** 0.5)
        if blocks is None:
            continue
        if not blocks.isfinite().all():
            raise NoHessian("its second derivative is not finite")
        if outputs.shape[-1] == 1:
            ((edge, curvature),) = outputs.spread(blocks[..., 0].clamp(min=0))
            return Elementwise(Outputs.by_example(edge), like.new_ones(()), curvature)
        # On the CPU, because cuSOLVER's workspace for many small matrices can exceed the device's memory.
        values, vectors = (part.to(blocks.device) for part in torch.linalg.eigh(blocks.cpu()))
        return Blockwise(outputs, vectors * values.clamp(min=0).sqrt().unsqueeze(-2))
    raise TooLarge(budget)


def hessian_times(outputs: Outputs, gradient: Mapping[Edge, Tensor], vector: Tensor) -> Tensor:
    """`gradient` has the partial derivatives by the outputs, with their graph."""
    parts = dict(outputs.spread(vector))
    seeds = add_to({}, ((edge_of(g), parts[edge]) for edge, g in gradient.items() if g.requires_grad))
    try:
        return outputs.gradient(seeds, vector)
    except RuntimeError as error:
        if NO_SECOND_DERIVATIVE.search(str(error)):
            raise NoHessian("torch has no second derivative for it") from error
        raise


def _blocks(product: Product, trial: Tensor, tolerance: float) -> Tensor | None:
    """The Hessian's block for each row, (..., width, width), unless it couples different rows."""
    rows = torch.arange(trial.shape[:-1].numel(), device=trial.device).view(*trial.shape[:-1], 1)

    def leaks(chosen: Tensor) -> bool:
        response = product(trial * chosen)
        return bool((response * ~chosen).norm() > tolerance * response.norm())

    if trial.shape[-1] > 1 and leaks(rows % 2 == 0):  # before a pass is spent on each column
        return None
    units = torch.eye(trial.shape[-1], device=trial.device, dtype=trial.dtype)
    blocks = torch.stack([product(unit.expand_as(trial)) for unit in units], dim=-1)
    expected = product(trial)
    mismatch = ((blocks * trial.unsqueeze(-2)).sum(-1) - expected).norm() > tolerance * expected.norm()
    # Where rounding swamps the Hessian, nothing matches. But uncoupled rows still give each other exact zeros.
    # Any two rows differ in some binary digit.
    halves = (rows >> digit & 1 == 0 for digit in range(rows.numel().bit_length()))
    return None if mismatch and any(map(leaks, halves)) else blocks
