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
