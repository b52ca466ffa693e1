"""Parameters seen as matrices of shape (groups, outputs, inputs), and back."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Piece:
    """Some columns of a matrix: a strided window on one parameter, taken in its contiguous order."""

    name: str
    size: tuple[int, ...]  # (groups, outputs, *columns)
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of_view(cls, name: str, view: Tensor, origin: int = 0) -> "Piece":
        # The stride of an axis of length 1 is arbitrary, and must not tell equal pieces apart.
        stride = tuple(step if length > 1 else 0 for length, step in zip(view.shape, view.stride(), strict=True))
        return cls(name, tuple(view.shape), stride, int(view.storage_offset()) - origin)

    @cached_property
    def width(self) -> int:
        return prod(self.size[2:])

    def window(self, contiguous: Tensor) -> Tensor:
        return contiguous.as_strided(self.size, self.stride, contiguous.storage_offset() + self.offset)


@dataclass(frozen=True)
class Layout:
    """The pieces, side by side, that form the matrix `W` of one block in `z = W a`."""

    kind: str
    pieces: tuple[Piece, ...]
    one_hot: bool = False

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Layout":
        """The inverse of `dataclasses.asdict`."""
        pieces = (
            Piece(piece["name"], tuple(piece["size"]), tuple(piece["stride"]), piece["offset"])
            for piece in stored["pieces"]
        )
        return cls(stored["kind"], tuple(pieces), stored["one_hot"])

    def __hash__(self) -> int:
        return hash(self.names)  # layouts are looked up several times in each step

    @cached_property
    def groups(self) -> int:
        return self.pieces[0].size[0]

    @cached_property
    def outputs(self) -> int:
        return self.pieces[0].size[1]

    @cached_property
    def inputs(self) -> int:
        return sum(self.widths)

    @cached_property
    def widths(self) -> list[int]:
        return [piece.width for piece in self.pieces]

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(piece.name for piece in self.pieces))

    @cached_property
    def shape(self) -> tuple[object, ...]:
        """Equal for layouts that differ only in which parameters they cover."""
        return self.kind, self.one_hot, *(piece.size for piece in self.pieces)

    def windows(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        """Each piece of the parameter-shaped tensors, as a view if they are contiguous. Absent ones count as zero."""
        return [
            piece.window(tensors[piece.name].contiguous())
            if piece.name in tensors
            else next(tensors[name] for name in self.names if name in tensors).new_zeros(piece.size)
            for piece in self.pieces
        ]

    def gather(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """Return a new matrix from parameter-shaped tensors."""
        parts = (
            part if part.ndim == 3 else part.reshape(self.groups, self.outputs, -1) for part in self.windows(tensors)
        )
        return torch.cat(list(parts), dim=2)

    def times(self, tensors: Mapping[str, Tensor], column: Tensor) -> Tensor:
        """`gather(tensors) @ column`, without the copy."""
        total = column.new_zeros(self.groups, self.outputs, 1)
        for piece, part in zip(self.pieces, column.split_with_sizes(self.widths, dim=1), strict=True):
            if piece.name in tensors:
                matrix = piece.window(tensors[piece.name].contiguous()).reshape(self.groups, self.outputs, -1)
                total.baddbmm_(matrix.to(column.dtype), part)
        return total

    def scatter(self, matrix: Tensor, tensors: Mapping[str, Tensor]) -> None:
        """Write the matrix into those of the contiguous, parameter-shaped tensors that are present."""
        for piece, columns in zip(self.pieces, matrix.split_with_sizes(self.widths, dim=2), strict=True):
            if piece.name in tensors:
                piece.window(tensors[piece.name]).copy_(columns if len(piece.size) == 3 else columns.view(piece.size))
