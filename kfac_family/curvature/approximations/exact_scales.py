"""EKFAC's scales in bases that stay fixed while the data go by."""

from collections.abc import Callable
from functools import lru_cache, reduce

import torch
from opt_einsum import contract_expression
from torch import Tensor

from kfac_family.core.accumulator import Sums
from kfac_family.curvature.approximations.eigenbasis import (
    PER_EXAMPLE_ELEMENTS,
    SCALES,
    Eigenbasis,
    rotate_rows,
    squared_gradients,
)
from kfac_family.curvature.approximations.rule import INPUTS, OUTPUTS
from kfac_layers import Rows, Sample

KEPT_ELEMENTS = 2**23


class ExactScales(Eigenbasis):
    """Measures only S = sum_n (U_G' D_n U_A)^2, where D_n = sum_t g_nt a_nt'.

    With `many_probes`, a chunk's rows `a` are rotated once for them all, unless they are too large to keep.
    """

    sums_positions, needs_scale = True, False

    def __init__(self, bases: Sums, many_probes: bool) -> None:
        self.bases, self.many_probes = bases, many_probes
        self._rotated: list[Tensor] = []

    def measure_inputs(self, inputs: Rows, sample: Sample | None) -> Sums:
        self._rotated = []
        fits = sample is not None and sample.rows * sample.layout.groups * sample.layout.inputs <= KEPT_ELEMENTS
        if self.many_probes and fits and INPUTS in self.bases:
            self._rotated = [rotate_rows(a, self.bases[INPUTS]) for a in inputs]
        return {}

    def measure_outputs(self, inputs: Rows, outputs: Rows) -> Sums:
        bases = {side: basis for side, basis in self.bases.items() if side == OUTPUTS or not self._rotated}
        pairs = zip(self._rotated or inputs, outputs, strict=True)
        return {SCALES: reduce(Tensor.add_, (_squares(a, g, bases) for a, g in pairs))}


def _squares(a: Tensor, g: Tensor, bases: Sums) -> Tensor:
    if a.shape[2] < g.shape[3] or len(bases) < 2:  # few positions, so the rows are cheaper to rotate than each D_n
        return squared_gradients(a, g, bases)
    total = a.new_zeros(len(a), g.shape[-1], a.shape[-1])
    examples = max(1, PER_EXAMPLE_ELEMENTS // total.numel())
    for some_a, some_g in zip(a.split(examples, 1), g.split(examples, 1), strict=True):
        operands = bases[OUTPUTS], some_g, some_a, bases[INPUTS]
        total += _rotated_gradients(*(each.shape for each in operands))(*operands).square_().sum(1)
    return total


@lru_cache(maxsize=1024)
def _rotated_gradients(*shapes: torch.Size) -> Callable[..., Tensor]:
    """U_G' D_n U_A, in the cheapest order."""
    expression: Callable[..., Tensor] = contract_expression("gop,gnto,gnti,gij->gnpj", *shapes)
    return expression
