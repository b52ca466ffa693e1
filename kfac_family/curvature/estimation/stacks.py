"""Blocks of one shape, worked on as the groups of a single block, so that launches do not grow with depth."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor

from kfac_family.core import trees
from kfac_family.core.vectors import Vector
from kfac_family.curvature.approximations.rule import Rule
from kfac_family.curvature.estimation.block import Block

# Beyond this a stack saves nothing: it has left the CPU's cache, or each of its matrices fills an accelerator.
CPU_ELEMENTS, ACCELERATOR_ELEMENTS = 2**18, 2**25


class Stack:
    """A stack of one block is that block, and copies nothing."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks, self.first = blocks, blocks[0]
        self.single = len(blocks) == 1
        self._read: dict[str, Any] = {}

    def rule(self) -> Rule:
        """A rule whose state holds the tensors of all the blocks. Only what it reads is joined."""
        if self.single:
            return self.first.rule
        read = self._read = dict(vars(self.first.rule))

        def fetch(name: str) -> Any:
            value = read[name] = self.joined([getattr(block.rule, name) for block in self.blocks])
            return dict(value) if type(value) is dict else value

        return self.first.rule.with_state(fetch)

    def block(self) -> Block:
        """The first block, with that rule."""
        if self.single:
            return self.first
        block = self.first.with_state(partial(getattr, self.first))
        block.rule = self.rule()
        return block

    def hand_back(self, rule: Rule) -> None:
        """Give each block its share of what has changed in the latest `rule()`."""
        if self.single:
            return
        read = self._read
        for name, value in vars(rule).items():
            if (name in read and (value is read[name] or _has_same_items(value, read[name]))) or callable(value):
                continue
            if name not in rule.state_names and name not in rule.transient:
                raise ValueError(f"{type(rule).__name__} is groupwise, so it must declare {name} with kf.saved.")
            for block, share in zip(self.blocks, self.shares(value), strict=True):
                setattr(block.rule, name, share)

    def joined(self, each: Sequence[Any]) -> Any:
        """One block's value for them all: a tensor, or those in a dictionary or a tuple, along the groups."""
        first = each[0]
        if self.single:
            return first
        if type(first) is dict:
            return {name: self.joined([sums[name] for sums in each]) for name in first}
        if isinstance(first, Tensor):
            return _joined(each, self.first.layout.groups)
        if isinstance(first, tuple) or (isinstance(first, list) and trees.tensors(first)):
            return (list if isinstance(first, list) else tuple)(map(self.joined, zip(*each, strict=True)))
        if each.count(first) < len(each):
            raise ValueError(
                f"Stacked blocks of {self.first.rule.describe()} differ in {each}. Return that from `stage`."
            )
        return first

    def shares(self, whole: Any) -> Sequence[Any]:
        """For each block, views of a tensor or of those in a dictionary or a tuple."""
        if self.single or not isinstance(whole, (dict, tuple, list, Tensor)):
            return [whole] * len(self.blocks)
        if isinstance(whole, Tensor):
            return whole.chunk(len(self.blocks)) if whole.ndim and len(whole) > 1 else [whole] * len(self.blocks)
        if not whole:
            return [type(whole)() for _ in self.blocks]
        if isinstance(whole, dict):
            return [dict(zip(whole, row, strict=True)) for row in zip(*map(self.shares, whole.values()), strict=True)]
        return [getattr(whole, "_make", type(whole))(row) for row in zip(*map(self.shares, whole), strict=True)]

    def traces(self) -> Tensor:
        """The trace of each block's curvature."""
        if self.single:
            return self.first.rule.trace().reshape(1)
        return self.rule().traces().reshape(len(self.blocks), -1).sum(1)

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
        parts = matrix.split_with_sizes(layout.widths, dim=2)
        for piece, columns, targets in zip(layout.pieces, parts, windows, strict=True):
            torch._foreach_copy_(list(targets), columns.contiguous().view(-1, *piece.size).unbind())
        return None


def stacks(
    blocks: Iterable[Block], on_cpu: bool, apart: Callable[[Block], Hashable] | None = None, products: bool = False
) -> list[Stack]:
    """Every block in one stack, for any work or for `products` alone. None mixes values of `apart`."""
    alike: dict[Hashable, list[Block]] = {}
    for block in blocks:
        if block.stacks_updates:
            form: Hashable = block.factorised
        else:
            form = _shapes(block) if products and block.stacks_products else block
        alike.setdefault((block.likeness, form, block.rule.stage(), apart and apart(block)), []).append(block)
    result = []
    for group in alike.values():
        if len(group) == 1:
            result.append(Stack(group))
            continue
        layout = group[0].layout
        elements = layout.groups * max(layout.inputs, layout.outputs) ** 2
        height = max(1, (CPU_ELEMENTS if on_cpu else ACCELERATOR_ELEMENTS) // elements)
        result += [Stack(group[start : start + height]) for start in range(0, len(group), height)]
    return result


def withdraw(block: Block) -> None:
    """Copy the block's shares out of their stacks, which it would otherwise keep alive for as long as it is idle."""
    for name in block.rule.state_names:
        setattr(block.rule, name, trees.mapped(_own, getattr(block.rule, name)))


def _shapes(block: Block) -> Hashable:
    """Those of the inverses that a method made for this block alone, or the block if they do not keep to its groups."""
    state = [getattr(block.rule, name) for name in block.rule.state_names if name != "moments"]
    shapes = tuple(tensor.shape for tensor in trees.tensors(state))
    return shapes if all(len(shape) > 2 and shape[0] == block.layout.groups for shape in shapes) else block


def _has_same_items(value: Any, earlier: Any) -> bool:
    alike = type(value) is type(earlier) is dict and value.keys() == earlier.keys()
    return alike and all(map(is_, value.values(), map(earlier.get, value)))


def _own(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None or tensor._base.numel() == tensor.numel() else tensor.clone()


def _joined(tensors: Sequence[Tensor], groups: int) -> Tensor:
    first = tensors[0]
    if not first.ndim:  # a count, which holds for each of its block's groups
        return torch.stack(tuple(tensors))[:, None].expand(-1, groups).reshape(-1, 1, 1)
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
    return torch.cat(tuple(tensors))
