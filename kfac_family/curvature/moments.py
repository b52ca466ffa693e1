"""The source of Shampoo and SOAP."""

from collections.abc import Callable

from torch import Tensor

from kfac_family.curvature.adam_eigenbasis import GRADIENT_MATRIX, AdamEigenbasis
from kfac_family.curvature.block import Block
from kfac_family.curvature.source import Source
from kfac_family.curvature.whole import second_moments
from kfac_family.part import is_built_in
from kfac_family.tally import Sums


class GradientMoments(Source):
    """D'D and D D' of each parameter's gradient D, taken as its first axis against the rest. Nothing is recorded."""

    provides = "gradients"
    records = False

    @property
    def completes_stacks(self) -> bool:
        return is_built_in(type(self))  # a subclass may treat each block in its own way

    def complete(self, block: Block, tallied: Sums, of_loss: Sums, gradient: Callable[[], Tensor]) -> Sums:
        matrix = gradient()
        sums = second_moments(block.rule, matrix)
        return sums | {GRADIENT_MATRIX: matrix} if isinstance(block.rule, AdamEigenbasis) else sums
