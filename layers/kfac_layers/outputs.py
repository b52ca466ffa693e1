"""The model's outputs: where they are in the graph, and how a loss sees them as rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from kfac_layers.graph import Edge, Node, Seeds, dtype_of, notes_on, partials, shape_of

RETURNED = "kfac_layers.returned"

type Axes = tuple[int, ...]  # counted from the end


def precise(tensor: Tensor) -> Tensor:
    """The values without their graph, in float32 or better."""
    return tensor.detach() if tensor.dtype is torch.float64 else tensor.detach().float()


def note_returned(module: nn.Module, inputs: Any, result: Any) -> None:
    """A forward hook. The note lives in the graph, so that it keeps nothing alive."""
    if (module._parameters or module._modules) and _has_parameters(module):
        with torch._C.DisableTorchFunction():
            for tensor in (result,) if isinstance(result, Tensor) else tree_leaves(result):
                if isinstance(tensor, Tensor) and (node := tensor.grad_fn) is not None and tensor.ndim:
                    notes_on(node)[RETURNED] = True


def _has_parameters(module: nn.Module) -> bool:
    for parameter in module._parameters.values():  # `parameters()` is several times slower
        if parameter is not None:
            return True
    return any(child is not None and _has_parameters(child) for child in module._modules.values())


def is_returned(node: Node) -> bool:
    """Whether a module with parameters returned this node's result, other than as a scalar loss."""
    return RETURNED in notes_on(node)


@dataclass(frozen=True)
class Outputs:
    """Some tensors of the graph as rows, (..., width). A row joins the entries along each tensor's `axes`."""

    edges: tuple[Edge, ...]
    axes: tuple[Axes, ...]

    @classmethod
    def along(cls, edge: Edge, *axes: int) -> "Outputs":
        ndim = len(shape_of(edge))
        return cls((edge,), (tuple(axis % ndim - ndim for axis in axes if ndim),))

    @classmethod
    def by_example(cls, edge: Edge) -> "Outputs":
        """Along the last axis. A vector has one output for each example."""
        return cls.along(edge, -1) if len(shape_of(edge)) > 1 else cls.along(edge)

    @classmethod
    def joining(cls, edges: Collection[Edge], axes: slice) -> "Outputs":
        """Along the same slice of each tensor's axes."""
        return cls(tuple(edges), tuple(tuple(range(-len(shape_of(edge)), 0)[axes]) for edge in edges))

    @cached_property
    def _splits(self) -> list[tuple[list[int], list[int]]]:
        """For each tensor, the lengths of the axes across the rows and of those along them."""
        return [
            ([shape[axis] for axis in range(-len(shape), 0) if axis not in axes], [shape[axis] for axis in axes])
            for shape, axes in zip(map(shape_of, self.edges), self.axes, strict=True)
        ]

    @property
    def aligned(self) -> bool:
        """Whether the tensors have equally many rows."""
        return len({prod(across) for across, _ in self._splits}) == 1

    @cached_property
    def shape(self) -> torch.Size:
        return torch.Size([*(self._splits[0][0] or [1]), sum(prod(along) for _, along in self._splits)])

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self.edges[0])

    def arrange(self, *tensors: Tensor) -> Tensor:
        """From the tensors' own shapes to the rows."""
        parts = [
            _reshaped(_moved(tensor, axes, _last(len(axes))), (*self.shape[:-1], prod(along)))
            for tensor, axes, (_, along) in zip(tensors, self.axes, self._splits, strict=True)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def spread(self, rows: Tensor) -> Sequence[tuple[Edge, Tensor]]:
        """The inverse of `arrange`. The rows may have further leading axes."""
        stacked = rows.shape[: rows.ndim - len(self.shape)]
        parts = rows.split([prod(along) for _, along in self._splits], -1) if len(self.edges) > 1 else [rows]
        return [
            (edge, _moved(_reshaped(part, (*stacked, *across, *along)), _last(len(axes)), axes))
            for edge, part, axes, (across, along) in zip(self.edges, parts, self.axes, self._splits, strict=True)
        ]

    def gradient(self, seeds: Seeds, like: Tensor) -> Tensor:
        """The partial derivative by these outputs, as rows, on the device and in the precision of `like`."""
        found = partials(seeds, self.edges)
        return self.arrange(*(found[e].to(like) if e in found else like.new_zeros(shape_of(e)) for e in self.edges))


def _moved(tensor: Tensor, source: Axes, destination: Axes) -> Tensor:
    return tensor if source == destination else tensor.movedim(source, destination)


def _reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor if tensor.shape == shape else tensor.reshape(shape)


def _last(count: int) -> Axes:
    return tuple(range(-count, 0))
