"""What an adapter reports about one application of a layer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.autograd.graph import GradientEdge

from kfac_layers.layout import Layout, Piece

type Reader = Callable[[slice], Tensor]
"""Given a slice of the examples, returns their values as (groups, examples, *positions, *features).

A strided view is best: it is copied once, straight into the rows. One-hot inputs are read as their
indices, (examples, positions).
"""


@dataclass(frozen=True)
class Columns:
    """A weight, and the inputs that it multiplies."""

    weight: Tensor | None
    arrange: Callable[[Tensor], Tensor]  # view operations only, giving (groups, outputs, *columns)
    read: Reader | None = None  # None for a bias, whose input is 1


def bias_columns(bias: Tensor | None, groups: int = 1) -> Columns:
    return Columns(bias, lambda bias: bias.view(groups, -1, 1))


@dataclass(frozen=True, eq=False)
class Use:
    """One application `z = W a` of some parameters, at `examples * positions` rows."""

    layout: Layout
    readers: dict[Piece, Reader | None]
    edge: GradientEdge  # where the gradient with respect to z arrives
    arrange_output: Callable[[Tensor], Tensor]  # z's shape to (groups, examples, *positions, outputs)
    examples: int
    positions: int
    live: Tensor | None  # (examples, positions); False where a row is padding

    def copy_inputs(self) -> None:
        """Read from a copy from now on."""
        for piece, read in self.readers.items():
            if read is not None:
                self.readers[piece] = partial(_examples_of, read(slice(None)).clone(), self.layout.one_hot)


def _examples_of(values: Tensor, one_hot: bool, examples: slice) -> Tensor:
    return values[examples] if one_hot else values[:, examples]
