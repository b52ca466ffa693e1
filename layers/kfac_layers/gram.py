"""The product of rows with themselves, with less than the full work where that pays."""

from itertools import pairwise

import torch
from torch import Tensor

GRAM_BAND = 128
GLANCE, SPARSE = 64, 0.65


def gram(rows: Tensor) -> Tensor:
    """`rows.mT @ rows`. On a CPU, wide ones skip the products that symmetry or zero columns settle."""
    groups, _, width = rows.shape
    if width < 2 * GRAM_BAND or not rows.is_cpu:
        return rows.mT @ rows
    # Units that no example turns on are common behind a ReLU. A few rows show whether it pays to look for them.
    if width < 3 * GRAM_BAND or rows[:, :GLANCE].any(1).any(0).sum() > SPARSE * width:
        return _banded_gram(rows)
    (used,) = ((rows.amax((0, 1)) != 0) | (rows.amin((0, 1)) != 0)).nonzero(as_tuple=True)
    inner = _banded_gram(rows.flatten(0, 1).index_select(1, used).view(groups, rows.shape[1], len(used)))
    columns = inner.new_zeros(groups, width, len(used)).index_copy_(1, used, inner)
    return inner.new_zeros(groups, width, width).index_copy_(1, used, columns.mT)


def _banded_gram(rows: Tensor) -> Tensor:
    width = rows.shape[-1]
    result = rows.new_empty(len(rows), width, width)
    edges = [0, *range(GRAM_BAND, width - GRAM_BAND // 2, GRAM_BAND), width]
    # Two halves of the rows as one batch: a band is too thin for two threads to share well.
    halves = rows.unflatten(1, (2 - rows.shape[1] % 2, -1))
    for start, stop in pairwise(edges):
        torch.sum(halves[..., start:].mT @ halves[..., start:stop], 1, out=result[:, start:, start:stop])
        result[:, start:stop, stop:] = result[:, stop:, start:stop].mT
    return result


def slides(patches: Tensor, columns: int) -> bool:
    """Whether `sliding_gram` suits this view (groups, examples, *positions, *kernel, channels), and pays."""
    axis = (patches.ndim + 1) // 2
    if patches.ndim < 5 or patches.shape[axis:].numel() != columns:
        return False
    width, rows = patches.shape[axis + 1 :].numel(), patches.shape[1] * patches.shape[3:axis].numel()
    overlapping = patches.stride(2) == patches.stride(axis) and 1 < patches.shape[axis] < patches.shape[2]
    return overlapping and rows >= width


def sliding_gram(patches: Tensor, dtype: torch.dtype, bias: bool) -> Tensor:
    """The Gram matrix of a convolution's patches, each followed by a 1 if there is a `bias`.

    Line k of the patch at height y is line 0 of that at y + k. So of the K^2 products between lines, only K are new.
    """
    axis = (patches.ndim + 1) // 2
    height, depth, first = patches.shape[2], patches.shape[axis], patches.select(axis, 0)
    lines = first.as_strided((*first.shape[:2], height + depth - 1, *first.shape[3:]), first.stride()).transpose(1, 2)
    lines = lines.reshape(*lines.shape[:2], -1, first.shape[axis:].numel()).to(dtype)
    groups, _, rows, width = lines.shape
    result = lines.new_full((groups, depth * width + bias, depth * width + bias), rows * height)
    blocks = result[:, : depth * width, : depth * width].unflatten(2, (depth, width)).unflatten(1, (depth, width))
    for gap in range(depth):
        products = lines[:, : lines.shape[1] - gap].mT @ lines[:, gap:]
        for k in range(depth - gap):
            blocks[:, k, :, k + gap] = block = products[:, k : k + height].sum(1)
            blocks[:, k + gap, :, k] = block.mT
    if bias:
        result[:, -1, :-1] = result[:, :-1, -1] = lines.sum(2).unfold(1, height, 1).sum(3).flatten(1)
    return result
