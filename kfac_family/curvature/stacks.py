"""Blocks of one shape, worked on as the groups of a single block, so that launches do not grow with depth."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor

from kfac_family.curvature.block import Block
from kfac_family.curvature.rule import Rule
from kfac_family.tally import Sums
from kfac_family.vectors import Vector

# Beyond this a stack saves nothing: it has left the CPU's cache, or each of its matrices fills an accelerator.
CPU_ELEMENTS, ACCELERATOR_ELEMENTS = 2**18, 2**25


class Stack:
    """A stack of one block is that block, and copies nothing."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks, self.first = blocks, blocks[0]
        self.single = len(blocks) == 1

    def rule(self, *names: str) -> Rule:
        """A rule whose attributes of these names hold the tensors of all the blocks."""
        if self.single:
            return self.first.rule
        rule = copy(self.first.rule)
        for name in names:
            if isinstance(getattr(rule, name), dict):  # a count is part of the stage, and so the same for all
                setattr(rule, name, self.joined([getattr(block.rule, name) for block in self.blocks]))
        return rule

    def hand_back(self, rule: Rule, *names: str) -> None:
        """Give each block its share of these attributes of `rule`."""
        for name in () if self.single else names:
            for block, share in zip(self.blocks, self.shares(getattr(rule, name)), strict=True):
                setattr(block.rule, name, share)

    def joined(self, each: Sequence[Sums]) -> Sums:
        if self.single:
            return each[0]
        return {name: _joined([sums[name] for sums in each], self.first.layout.groups) for name in each[0]}

    def shares(self, whole: Any) -> Sequence[Any]:
        """For each block, views of a tensor or of those in a dictionary or a tuple."""
        if self.single or isinstance(whole, int):
            return [whole] * len(self.blocks)
        if isinstance(whole, Tensor):
            return whole.chunk(len(self.blocks)) if len(whole) > 1 else [whole] * len(self.blocks)
        if isinstance(whole, dict):
            columns = {name: self.shares(part) for name, part in whole.items()}
            return [{name: column[index] for name, column in columns.items()} for index in range(len(self.blocks))]
        return [getattr(whole, "_make", tuple)(row) for row in zip(*map(self.shares, whole), strict=True)]

    def traces(self) -> Tensor:
        """The trace of each block's curvature."""
        if self.single:
            return self.first.rule.trace().reshape(1)
        return self.rule("moments").traces().reshape(len(self.blocks), -1).sum(1)

    def gather(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """The blocks' matrices, one after another."""
        if self.single:
            return self.first.layout.gather(tensors)
        layout, windows = self.first.layout, zip(*(block.layout.windows(tensors) for block in self.blocks), strict=True)
        rows = len(self.blocks) * layout.groups, layout.outputs
        return torch.cat([torch.cat(piece).reshape(*rows, -1) for piece in windows], dim=2)

    def times(self, tensors: Mapping[str, Tensor], column: Tensor) -> Tensor:
        return self.first.layout.times(tensors, column) if self.single else self.gather(tensors).to(column) @ column

    def scatter(self, matrix: Tensor, tensors: Vector) -> None:
        if self.single:
            return self.first.layout.scatter(matrix, tensors)
        layout, windows = self.first.layout, zip(*(block.layout.windows(tensors) for block in self.blocks), strict=True)
        for piece, columns, targets in zip(layout.pieces, matrix.split(layout.widths, dim=2), windows, strict=True):
            torch._foreach_copy_(list(targets), columns.contiguous().view(-1, *piece.size).unbind())
        return None


def stacks(blocks: Iterable[Block], on_cpu: bool, apart: Callable[[Block], Hashable] | None = None) -> list[Stack]:
    """Every block in one stack. Blocks for which `apart` differs are kept apart."""
    alike: dict[Hashable, list[Block]] = {}
    for block in blocks:
        shape = block.owner, block.layout.shape, block.rule.stage(), apart and apart(block)
        alike.setdefault(shape if block.stackable else block, []).append(block)
    result = []
    for group in alike.values():
        layout = group[0].layout
        elements = layout.groups * max(layout.inputs, layout.outputs) ** 2
        height = max(1, (CPU_ELEMENTS if on_cpu else ACCELERATOR_ELEMENTS) // elements)
        result += [Stack(group[start : start + height]) for start in range(0, len(group), height)]
    return result


def withdraw(block: Block) -> None:
    """Copy the block's shares out of their stacks, which it would otherwise keep alive for as long as it is idle."""
    for name in {*block.rule.applied_from, *block.rule.absorbed_into}:
        if isinstance(tensors := getattr(block.rule, name), dict):
            setattr(block.rule, name, {key: _own(tensor) for key, tensor in tensors.items()})


def _own(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None or tensor._base.numel() == tensor.numel() else tensor.clone()


def _joined(tensors: list[Tensor], groups: int) -> Tensor:
    first = tensors[0]
    if not first.ndim:  # a count, which holds for each of its block's groups
        return torch.stack(tensors)[:, None].expand(-1, groups).reshape(-1, 1, 1)
    # The shares of an earlier stack still lie side by side.
    base, start, size = first._base, first.data_ptr(), first.nbytes
    if base is not None and all(
        tensor._base is base and tensor.data_ptr() == start + index * size and tensor.is_contiguous()
        for index, tensor in enumerate(tensors)
    ):
        shape = (len(tensors) * first.shape[0], *first.shape[1:])
        if base.shape == shape and base.is_contiguous():
            return base
        return first.as_strided((len(tensors) * first.numel(),), (1,)).view(shape)
    return torch.cat(tensors)
