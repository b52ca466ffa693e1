"""Vectors at the model's outputs whose outer products add up to a Fisher matrix there."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from kfac_layers.terms.hessians import Categorical, OutputHessian

Uniform = Callable[[Sequence[int]], Tensor]
type Footprint = Callable[[OutputHessian, Tensor], list[Tensor]]


def uniform_source(like: Tensor, *seeds: int) -> Uniform:
    """A stream of uniform numbers that depends on the seeds alone, so that no generator has to be saved."""
    generator = torch.Generator(like.device).manual_seed(int(np.random.SeedSequence(seeds).generate_state(1)[0]))
    return lambda shape: torch.rand(tuple(shape), generator=generator, device=like.device, dtype=like.dtype)


def signs(uniform: Tensor) -> Tensor:
    return (uniform < 0.5).to(uniform.dtype).mul_(2).sub_(1)


def exact_probes(
    hessian: OutputHessian, examples: set[int], footprint: Footprint, uniform: Uniform, fewest: bool = False
) -> Iterator[Tensor]:
    """The columns of the Hessian's square root, for as many rows at a time as do not disturb each other.

    The rows carry random signs. These cancel where rows are independent, and make the result unbiased where
    they are not, as under BatchNorm. With `fewest`, a softmax takes one column less, since its Hessian has a null
    vector.
    """
    colours = _colour_rows(hessian, examples, footprint, uniform((0,)))
    flips = signs(uniform(hessian.outputs.shape[:-1]))
    roots = hessian.p.sqrt() if fewest and isinstance(hessian, Categorical) and hessian.columns > 1 else None
    for colour in range(int(colours.max()) + 1):
        for column in range(hessian.columns - (roots is not None)):
            selected = flips.new_zeros(hessian.outputs.shape)
            selected[..., column] = flips * (colours == colour)
            if roots is not None:  # a Householder reflection makes sqrt(p), which S sends to zero, the last column
                selected[..., -1] = -selected[..., column] * roots[..., column] / (1 + roots[..., -1])
            yield hessian.root_times(selected)


def _colour_rows(hessian: OutputHessian, examples: set[int], footprint: Footprint, like: Tensor) -> Tensor:
    """Number the rows so that those of one number reach no layer's row together: all alike, or by position."""
    leading = hessian.outputs.shape[:-1]
    rows = leading.numel()
    index = torch.arange(rows, device=like.device).view(leading)
    candidates = [torch.zeros_like(index)]
    for count in sorted((count for count in examples if count < rows and rows % count == 0), reverse=True):
        candidates += [index % (rows // count), index // count]  # batch first, time first
    if len(candidates) == 1:
        return candidates[0]
    uniform = uniform_source(like, 0)
    noise = uniform(hessian.outputs.shape) - 0.5
    tolerance = torch.finfo(hessian.outputs.dtype).eps ** 0.5

    def interfere(chosen: Tensor) -> bool:
        # Independent rows reach disjoint rows of every layer, however they are split in two.
        order = chosen.flatten().cumsum(0).view(leading)
        for half in (order % 2 == 0, order * 2 <= chosen.sum() + 1, uniform(leading) < 0.5):
            sides = (hessian.root_times(noise * (chosen & side).unsqueeze(-1)) for side in (half, ~half))
            for one, other in zip(*(footprint(hessian, side) for side in sides), strict=True):
                if (one * other).sum() > tolerance * one.norm() * other.norm():
                    return True
        return False

    for colours in candidates:
        if not any(interfere(colours == colour) for colour in {0, int(colours.max())}):
            return colours
    return candidates[0]
