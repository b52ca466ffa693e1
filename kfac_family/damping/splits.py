"""How lambda is divided between the two sides of a Kronecker product."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from kfac_family.core.part import Part

NEGLIGIBLE = 1e-6  # a block's mean eigenvalue, as a share of lambda
RIDGE, RIDGE_BELOW = 1e-4, 1e-3


class Damping(NamedTuple):
    """What a block is damped by."""

    value: Tensor  # lambda
    l2: float  # the coefficient of the objective's L2 term, which is curvature too
    input_share: Tensor | float = 1.0  # the input side's damping is worked out from this share of lambda

    @property
    def total(self) -> Tensor:
        return self.value + self.l2

    @property
    def ridge(self) -> Tensor:
        """The share of its own diagonal that the input side gets too, where its damping nears the rounding errors."""
        return (1 - self.value.new_ones(()) * self.input_share / RIDGE_BELOW).clamp_(min=0) * RIDGE

    @property
    def relaxed(self) -> bool:
        """Whether the input side may have less than the whole of lambda. The host does not wait to know more."""
        return isinstance(self.input_share, Tensor) or self.input_share < 1


class Sizes(NamedTuple):
    """The mean eigenvalue of each side, (groups, 1, 1), a convolution's positions, and inputs per row."""

    inputs: Tensor
    outputs: Tensor
    positions: Tensor | float
    inputs_per_row: Tensor | None = None  # of a batch; None for a block that has no rows


class Split(Part, ABC, groupwise=True):
    """Divides lambda between the two sides of a block."""

    uses_sizes = True  # whether it reads the sides' mean eigenvalues

    @abstractmethod
    def divide(self, damping: Damping, sizes: Sizes) -> tuple[Tensor, Tensor]:
        """The damping of the input side and of the output side."""

    def output_unit(self, output_damping: Tensor, sizes: Sizes) -> Tensor | float:
        """The multiple of the identity that a quasi-Newton output side starts from."""
        return sizes.positions


class SquareRoot(Split, groupwise=True):
    """sqrt(lambda) on each side, as in the K-BFGS paper, which leaves weight decay out of the factors.

    A convolution with T positions gets sqrt(lambda / T) and sqrt(lambda T), because G sums over them.
    """

    uses_sizes = False

    def divide(self, damping: Damping, sizes: Sizes) -> tuple[Tensor, Tensor]:
        on_inputs = damping.value * damping.input_share / sizes.positions
        return on_inputs.sqrt(), (damping.value * sizes.positions).sqrt()


class TraceRatio(Split, groupwise=True):
    """pi sqrt(lambda) and sqrt(lambda) / pi, where pi^2 is the ratio of the sides' mean eigenvalues.

    As published, pi is 1 where a side has no curvature. With `continuous`, such a block gets nearly lambda I, the
    limit of a small one: pi = 1 would freeze a layer with large inputs under a saturated softmax.

    With `by_rows`, an input side that is k times as wide as a batch has rows gets k times the damping. The batch lies
    in directions with k times the mean eigenvalue, and the factor may have seen nothing of them, as with a rare word.
    """

    def __init__(self, continuous: bool = False, by_rows: bool = False) -> None:
        self.continuous, self.by_rows = continuous, by_rows

    def divide(self, damping: Damping, sizes: Sizes) -> tuple[Tensor, Tensor]:
        if self.continuous:
            sizes = sizes._replace(outputs=sizes.outputs.clamp(min=NEGLIGIBLE * damping.total / sizes.inputs))
        pi = torch.where((sizes.inputs > 0) & (sizes.outputs > 0), sizes.inputs.sqrt() / sizes.outputs.sqrt(), 1.0)
        on_inputs = (damping.value * damping.input_share + damping.l2).sqrt() * pi
        if self.by_rows and sizes.inputs_per_row is not None:
            on_inputs = on_inputs * sizes.inputs_per_row.clamp(min=1)
        return on_inputs, damping.total.sqrt() / pi

    def output_unit(self, output_damping: Tensor, sizes: Sizes) -> Tensor | float:
        return sizes.outputs + output_damping


class Undivided(Split, groupwise=True):
    """All of lambda on each side: Shampoo's epsilon."""

    def divide(self, damping: Damping, sizes: Sizes) -> tuple[Tensor, Tensor]:
        return damping.value, damping.value
