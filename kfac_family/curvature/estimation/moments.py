"""The source of Shampoo and SOAP."""

from collections.abc import Callable

from torch import Tensor

from kfac_family.core.accumulator import Sums
from kfac_family.curvature.estimation.block import Block
from kfac_family.curvature.estimation.source import Source


class GradientMoments(Source, groupwise=True):
    """D'D and D D' of each parameter's gradient D, taken as its first axis against the rest. Nothing is recorded."""

    provides = "gradients"
    records = False

    def complete(self, block: Block, sums: Sums, of_loss: Sums, gradient: Callable[[], Tensor]) -> Sums:
        return block.rule.measure_gradient(gradient())
