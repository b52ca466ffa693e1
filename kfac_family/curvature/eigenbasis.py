"""Blocks that are diagonal in the Kronecker product of the two sides' eigenvectors."""

from typing import ClassVar

import torch
from torch import Tensor

from kfac_family.curvature.factors import eigenpairs
from kfac_family.curvature.rule import INPUTS, OUTPUTS, Rule
from kfac_family.damping.splits import Damping, Split
from kfac_family.tally import Sums
from kfac_layers import Layout, Rows, Sample

SCALES, DAMPING = "scales", "damping"
INPUT_VALUES, OUTPUT_VALUES = "input eigenvalues", "output eigenvalues"
ON_INPUTS, ON_OUTPUTS = "input damping", "output damping"
PER_EXAMPLE_ELEMENTS = 2**22


def rotate(matrix: Tensor, bases: Sums, back: bool = False) -> Tensor:
    """U_G' M U_A, or U_G M U_A' to go back. A side without a basis is left as it is."""
    if OUTPUTS in bases:
        matrix = (bases[OUTPUTS] if back else bases[OUTPUTS].mT) @ matrix
    if INPUTS in bases:
        matrix = matrix @ (bases[INPUTS].mT if back else bases[INPUTS])
    return matrix


class Eigenbasis(Rule):
    """Exact damping: P = U_G [(U_G' M U_A) / (e_G e_A' + lambda)] U_A'."""

    applied_from: ClassVar[tuple[str, ...]] = ("inverses",)

    def __init__(self) -> None:
        super().__init__()
        self.dense = [INPUTS, OUTPUTS]

    def fitted(self, layout: Layout, wide_inputs: bool, wide_outputs: bool) -> Rule:
        rule = self.copied(layout)
        rule.dense = [side for side in self.dense if not (wide_inputs if side == INPUTS else wide_outputs)]
        return rule

    def measure_inputs(self, inputs: Rows, sample: Sample | None) -> Sums:
        return {INPUTS: inputs.gram() if INPUTS in self.dense else inputs.squares()}

    def measure_outputs(self, inputs: Rows, outputs: Rows) -> Sums:
        return {OUTPUTS: outputs.gram() if OUTPUTS in self.dense else outputs.squares()}

    def factorise(self, moments: Sums, damping: Damping) -> Sums:
        values, bases = {side: moments[side] for side in (INPUTS, OUTPUTS)}, {}
        for side in self.dense:
            values[side], bases[side] = eigenpairs(moments[side])
        return {**bases, SCALES: values[OUTPUTS] * values[INPUTS].mT, **self._damped(values, moments, damping)}

    def _damped(self, values: Sums, moments: Sums, damping: Damping) -> Sums:
        return {DAMPING: damping.total.expand(len(values[INPUTS]), 1, 1)}

    def apply(self, matrix: Tensor) -> Tensor:
        scaled = rotate(matrix, self.inverses) / (self.inverses[SCALES] + self.inverses[DAMPING])
        return rotate(scaled, self.inverses, back=True)

    def describe(self) -> str:
        sides = ("dense" if side in self.dense else "diagonal" for side in (INPUTS, OUTPUTS))
        return f"{type(self).__name__}({', '.join(sides)})"


class CorrectedEigenbasis(Eigenbasis):
    """EKFAC: e_G e_A' gives way to S = sum_n (U_G' D_n U_A)^2, where D_n is one example's probe gradient.

    A new basis waits for the next statistics, so that S is always measured in the basis in use. Until the first
    such measurement the scales are e_G e_A'. With a `split`, S is damped by what factored damping adds to e_G e_A'.
    """

    reads = frozenset({"probes"})
    sums_positions = True

    def __init__(self, split: Split | None = None) -> None:
        super().__init__()
        self.split = split
        self.waiting: Sums = {}
        self.measured = False

    def measure_outputs(self, inputs: Rows, outputs: Rows) -> Sums:
        sums = super().measure_outputs(inputs, outputs)
        if bases := self.waiting or self.inverses:
            sums[SCALES] = sum((_squared_gradients(a, g, bases) for a, g in zip(inputs, outputs, strict=True)), start=0)  # type: ignore[assignment]
        return sums

    def absorb(self, statistics: Sums, weight: float) -> None:
        super().absorb({name: value for name, value in statistics.items() if name != SCALES}, weight)
        if SCALES not in statistics:
            return
        scales, bases = statistics[SCALES], self.waiting or self.inverses
        if self.measured:
            # The diagonal, in the new basis, of the matrix that the old scales stood for.
            overlaps = {side: (self.inverses[side].mT @ bases[side]).square() for side in self.dense if self.waiting}
            scales = torch.lerp(rotate(self.inverses[SCALES], overlaps), scales, weight)
        self.inverses, self.waiting, self.measured = bases | {SCALES: scales}, {}, True

    def _damped(self, values: Sums, moments: Sums, damping: Damping) -> Sums:
        if self.split is None:
            return super()._damped(values, moments, damping)
        on_inputs, on_outputs = self.split.divide(damping, self.sizes(moments))
        shares = {ON_INPUTS: on_inputs, ON_OUTPUTS: on_outputs}
        spectra = {INPUT_VALUES: values[INPUTS], OUTPUT_VALUES: values[OUTPUTS]}
        return shares | spectra | {DAMPING: _factored_damping(spectra, shares)}

    def install(self, inverses: Sums) -> None:
        if not self.measured:
            self.inverses = inverses
            return
        # The basis waits, but lambda must not: a policy judges it by the very next step.
        added = inverses[DAMPING] if self.split is None else _factored_damping(self.inverses, inverses)
        self.inverses, self.waiting = self.inverses | {DAMPING: added}, inverses


def _factored_damping(spectra: Sums, shares: Sums) -> Tensor:
    """(e_G + d_G)(e_A + d_A)' - e_G e_A'."""
    on_inputs, on_outputs = shares[ON_INPUTS], shares[ON_OUTPUTS]
    return (spectra[OUTPUT_VALUES] + on_outputs) * on_inputs + spectra[INPUT_VALUES].mT * on_outputs


def _squared_gradients(a: Tensor, g: Tensor, bases: Sums) -> Tensor:
    a, g = (rows @ bases[side][:, None] if side in bases else rows for rows, side in ((a, INPUTS), (g, OUTPUTS)))
    if a.shape[2] == 1:
        return g[:, :, 0].square().mT @ a[:, :, 0].square()
    total = a.new_zeros(len(a), g.shape[-1], a.shape[-1])
    examples = max(1, PER_EXAMPLE_ELEMENTS // total.numel())
    for some_a, some_g in zip(a.split(examples, 1), g.split(examples, 1), strict=True):
        total += (some_g.mT @ some_a).square_().sum(1)
    return total
