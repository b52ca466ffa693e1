"""How far a move changes each block, as a share of its weights."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from kfac_family.core import vectors
from kfac_family.core.vectors import Vector
from kfac_family.steps.step import Step
from kfac_layers import Layout

OUTPUT_ROOM = 3.0  # the loss's curvature describes an output layer over a longer way than it does the others
USUAL_ROW = 1 / 3  # the squared norm of one output's weights under torch's default initialisation


class Grouping(NamedTuple):
    """One entry for each parameter of a vector."""

    together: Tensor  # a matrix that is 1 where two parameters share a block
    members: Tensor  # how many parameters its block has
    usual: Tensor  # its block's squared norm at the usual initialisation
    room: Tensor  # OUTPUT_ROOM for a layer that feeds no other, and otherwise 1


def grouping(step: Step, vector: Vector) -> Grouping:
    assert step.preconditioner is not None
    blocks = step.preconditioner.blocks
    layouts = tuple(blocks.of_name[name].layout for name in vector)
    return _grouping(layouts, blocks.output_layers, step.like.device, step.like.dtype)


def whole_change(step: Step, move: Vector, blocks: Grouping) -> Tensor:
    """For each parameter, the multiple of the move that is as long as its block's weights, or their usual start."""
    weights = [vectors.cast(step.origin[name], step.like.dtype) for name in move]
    sizes, moves = vectors.squared_norms([*weights, *move.values()]).view(2, -1) @ blocks.together
    return torch.maximum(sizes, blocks.usual).div_(moves).sqrt_()


@lru_cache(maxsize=8)
def _grouping(
    layouts: tuple[Layout, ...], outputs: frozenset[Layout], device: torch.device, dtype: torch.dtype
) -> Grouping:
    numbers = {layout: number for number, layout in enumerate(layouts)}
    blocks = torch.tensor([numbers[layout] for layout in layouts], device=device)
    together = (blocks[:, None] == blocks).to(dtype)
    usual = [layout.groups * layout.outputs * USUAL_ROW for layout in layouts]
    room = [OUTPUT_ROOM if layout in outputs else 1.0 for layout in layouts]
    return Grouping(together, together.sum(1), *torch.tensor([usual, room], device=device, dtype=dtype))
