"""Block-diagonal matrices, held as tall tensors (groups, size, width).

Row i holds its entries within its own block. All blocks are `width` wide but the last, whose rows end in zeros if it
is shorter. So a width of `size` is a dense matrix, and a width of 1 a diagonal.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree


def blockwise[Result](function: Callable[..., Result], width: int | None, *tensors: Tensor) -> Result:
    """Call a function with the blocks as its groups, and join the tensors that it returns. None is one whole block.

    Tensors (groups, size, k) are cut along their rows, and those that hold one number for each group are repeated.
    """
    if width is None or width == tensors[0].shape[1]:
        return function(*tensors)
    groups, size, _ = tensors[0].shape

    def cut(tensor: Tensor, rows: slice, length: int) -> Tensor:
        if tensor.ndim == 3 and tensor.shape[1] == size:
            return _blocks(tensor, rows, length).flatten(0, 1)
        return tensor.expand(groups, 1, 1).repeat_interleave((rows.stop - rows.start) // length, 0)

    def join(full: Tensor, last: Tensor | None = None) -> Tensor:
        full = full.reshape(groups, -1, full.shape[2])
        return full if last is None else torch.cat([full, F.pad(last, (0, full.shape[2] - last.shape[2]))], dim=1)

    results = (function(*(cut(tensor, *span) for tensor in tensors)) for span in _spans(size, width))
    return cast(Result, pytree.tree_map(join, *results))


def map_blocks[Result](function: Callable[..., Result], tall: Tensor, *others: Any) -> Result:
    """`blockwise`, for a function whose first argument is a batch of square blocks."""
    return blockwise(lambda own, *rest: function(own[..., : own.shape[1]], *rest), tall.shape[2], tall, *others)


def times(tall: Tensor, matrix: Tensor, transposed: bool = False) -> Tensor:
    """B M, or B' M, for a matrix (groups, size, k). If M is a tall tensor of the same blocks, so is the result."""
    size, width = matrix.shape[-2], tall.shape[-1]
    if width == size:
        return (tall.mT if transposed else tall) @ matrix
    result = torch.empty_like(matrix)
    for rows, length in _spans(size, width):
        own = _blocks(tall, rows, length)[..., :length]
        torch.matmul(own.mT if transposed else own, _blocks(matrix, rows, length), out=_blocks(result, rows, length))
    return result


def right_times(matrix: Tensor, tall: Tensor, transposed: bool = False) -> Tensor:
    """M B, or M B', for a matrix (groups, k, size)."""
    if tall.shape[-1] == matrix.shape[-1]:
        return matrix @ (tall.mT if transposed else tall)
    return times(tall, matrix.mT, not transposed).mT


def diagonal_places(tall: Tensor) -> Tensor:
    """The column of each row's diagonal entry, as (groups, size, 1)."""
    return (_row_indices(tall) % tall.shape[2]).expand(len(tall), -1, -1)


def block_starts(tall: Tensor) -> Tensor:
    """The first row of each row's block, as (size, 1)."""
    return _row_indices(tall) // tall.shape[2] * tall.shape[2]


def subdivided(tall: Tensor, width: int) -> Tensor:
    """Narrower blocks, whose width divides the present one unless the matrix is dense."""
    groups, size, present = tall.shape
    columns = block_starts(tall[..., :width]) + torch.arange(width, device=tall.device)
    return tall.gather(2, (columns % present).expand(groups, -1, -1)).masked_fill_(columns >= size, 0.0)


def to_dense(tall: Tensor) -> Tensor:
    """The whole matrix, (groups, size, size)."""
    groups, size, width = tall.shape
    return tall if width == size else times(tall, tall.new_ones(groups, size).diag_embed())


def _row_indices(tall: Tensor) -> Tensor:
    return tall.new_ones(tall.shape[1], 1, dtype=torch.long).cumsum(0) - 1


def _spans(size: int, width: int) -> list[tuple[slice, int]]:
    """The rows of the full blocks and those of a short last one, each with their blocks' width."""
    full = size - size % width
    return [(slice(0, full), width)] + [(slice(full, size), size - full)] * (full < size)


def _blocks(tensor: Tensor, rows: slice, length: int) -> Tensor:
    return torch.unflatten(tensor[:, rows], 1, (-1, length))
