"""EKFAC's scales in bases that stay fixed while the data go by."""

from functools import reduce

from opt_einsum import contract
from torch import Tensor

from kfac_family.core.accumulator import Sums
from kfac_family.curvature.approximations.eigenbasis import PER_EXAMPLE_ELEMENTS, SCALES, Eigenbasis, squared_gradients
from kfac_family.curvature.approximations.rule import INPUTS, OUTPUTS
from kfac_layers import Rows, Sample


class ExactScales(Eigenbasis):
    """Measures only S = sum_n (U_G' D_n U_A)^2, where D_n = sum_t g_nt a_nt'."""

    sums_positions = True

    def __init__(self, bases: Sums) -> None:
        self.inverses = bases

    def measure_inputs(self, inputs: Rows, sample: Sample | None) -> Sums:
        return {}

    def measure_outputs(self, inputs: Rows, outputs: Rows) -> Sums:
        return {SCALES: reduce(Tensor.add_, map(self._squares, inputs, outputs))}

    def _squares(self, a: Tensor, g: Tensor) -> Tensor:
        bases = self.inverses
        if a.shape[2] == 1 or len(bases) < 2:
            return squared_gradients(a, g, bases)
        # With many positions it is cheaper to rotate each D_n than its rows, and with few it is dearer.
        examples = max(1, PER_EXAMPLE_ELEMENTS // (len(a) * a.shape[-1] * g.shape[-1]))
        rotated = (
            contract("gop,gnto,gnti,gij->gnpj", bases[OUTPUTS], some_g, some_a, bases[INPUTS])
            for some_a, some_g in zip(a.split(examples, 1), g.split(examples, 1), strict=True)
        )
        return reduce(Tensor.add_, (each.square_().sum(1) for each in rotated))
