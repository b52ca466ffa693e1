"""Blocks that are diagonal in the Kronecker product of the two sides' eigenvectors."""

from collections.abc import Hashable

import torch
from torch import Tensor

from kfac_family.core.accumulator import Sums
from kfac_family.core.part import saved
from kfac_family.curvature.approximations.factors import diagonal, eigenpairs
from kfac_family.curvature.approximations.rule import INPUTS, OUTPUTS, Rule
from kfac_family.damping.splits import Damping, Split
from kfac_layers import Layout, Rows, Sample
from kfac_layers.blockwise import right_times, times, to_dense

SCALES, DAMPING = "scales", "damping"
NULL = {INPUTS: "null inputs", OUTPUTS: "null outputs"}  # columns that are 1 where an eigenvalue is only rounding
NULL_ROUNDINGS = 10
PER_EXAMPLE_ELEMENTS = 2**22


def rotate(matrix: Tensor, bases: Sums, back: bool = False) -> Tensor:
    """U_G' M U_A, or U_G M U_A' to go back. A side without a basis is left as it is."""
    if OUTPUTS in bases:
        matrix = times(bases[OUTPUTS], matrix, transposed=not back)
    if INPUTS in bases:
        matrix = right_times(matrix, bases[INPUTS], transposed=back)
    return matrix


class Eigenbasis(Rule, groupwise=True):
    """Exact damping: P = U_G [(U_G' M U_A) / (e_G e_A' + lambda)] U_A'."""

    takes_blocks = True

    dense: list[str] = saved("dense sides", [INPUTS, OUTPUTS])

    def dense_sides(self) -> list[str]:
        return self.dense

    def fitted(self, layout: Layout, wide_inputs: bool, wide_outputs: bool) -> Rule:
        rule = self.copied(layout)
        rule.dense = [side for side in self.dense if not (wide_inputs if side == INPUTS else wide_outputs)]
        return rule

    def measure_inputs(self, inputs: Rows, sample: Sample | None) -> Sums:
        return {INPUTS: inputs.gram(self.block_widths.get(INPUTS)) if INPUTS in self.dense else inputs.squares()}

    def measure_outputs(self, inputs: Rows, outputs: Rows) -> Sums:
        return {OUTPUTS: outputs.gram(self.block_widths.get(OUTPUTS)) if OUTPUTS in self.dense else outputs.squares()}

    def factorise(self, moments: Sums, damping: Damping) -> Sums:
        values, bases = {side: moments[side] for side in (INPUTS, OUTPUTS)}, {}
        for side in self.dense:
            values[side], bases[side] = eigenpairs(moments[side])
        return bases | self._diagonal(values, bases, moments, damping)

    def _diagonal(self, values: Sums, bases: Sums, moments: Sums, damping: Damping) -> Sums:
        """The scales in these bases, and the damping to add to them."""
        return {SCALES: _products(values), DAMPING: damping.total.expand(len(values[INPUTS]), 1, 1)}

    def apply(self, matrix: Tensor) -> Tensor:
        scaled = rotate(matrix, self.inverses) / (self.inverses[SCALES] + self.inverses[DAMPING])
        return rotate(scaled, self.inverses, back=True)

    def eigenbases(self) -> Sums:
        return {side: to_dense(self.inverses[side]) for side in self.dense if side in self.inverses}

    def describe(self) -> str:
        forms = dict.fromkeys(self.dense, "dense") | dict.fromkeys(self.block_widths, "blocks")
        sides = (forms.get(side, "diagonal") for side in (INPUTS, OUTPUTS))
        return f"{type(self).__name__}({', '.join(sides)})"


class CorrectedEigenbasis(Eigenbasis, groupwise=True):
    """EKFAC: e_G e_A' gives way to S = sum_n (U_G' D_n U_A)^2, where D_n is one example's probe gradient.

    S starts as e_G e_A', and is measured in the basis in use. A new basis starts from its own e_G e_A', times the
    correction that the old one had found. With a `split`, S is damped by what factored damping adds to e_G e_A'.
    Rounding alone chooses the basis of a side's null space, so those directions share the mean of their scales.
    """

    reads = frozenset({"probes"})
    sums_positions = takes_blocks = True

    measured: bool = saved("scales measured", False)

    def __init__(self, split: Split | None = None) -> None:
        super().__init__()
        self.split = split

    def stage(self) -> Hashable:
        return self.measured

    def measure_outputs(self, inputs: Rows, outputs: Rows) -> Sums:
        sums = super().measure_outputs(inputs, outputs)
        if bases := self.inverses:
            sums[SCALES] = sum((squared_gradients(a, g, bases) for a, g in zip(inputs, outputs, strict=True)), start=0)  # type: ignore[assignment]
        return sums

    def absorb(self, statistics: Sums, weight: float) -> None:
        super().absorb({name: value for name, value in statistics.items() if name != SCALES}, weight)
        if SCALES in statistics:
            scales = _pooled_scales(statistics[SCALES], self.inverses)
            scales = self.inverses[SCALES].lerp(scales, weight) if self.measured else scales
            self.inverses, self.measured = self.inverses | {SCALES: scales}, True

    def _diagonal(self, values: Sums, bases: Sums, moments: Sums, damping: Damping) -> Sums:
        result = super()._diagonal(values, bases, moments, damping)
        if self.split is not None:  # (e_G + d_G)(e_A + d_A)' - e_G e_A'
            on_inputs, on_outputs = self.split.divide(damping, self.sizes(moments))
            if damping.relaxed and INPUTS in bases:  # measured scales know nothing of the ridge
                on_inputs = on_inputs + damping.ridge * right_times(
                    diagonal(moments[INPUTS]).mT, bases[INPUTS].square()
                )
            result[DAMPING] = (values[OUTPUTS] + on_outputs) * on_inputs + values[INPUTS].mT * on_outputs
        for side in bases:
            rounding = NULL_ROUNDINGS * torch.finfo(values[side].dtype).eps * values[side].amax(1, keepdim=True)
            result[NULL[side]] = (values[side] <= rounding).to(rounding)
        if self.measured:
            result[SCALES] = self._carried_over(values, bases | result)
        return result

    def _carried_over(self, values: Sums, new: Sums) -> Tensor:
        """The new e_G e_A' times the ratio of S to it, both damped and seen through the old basis.

        S itself would not do. The old basis smears a new, sharply curved direction over many flat ones.
        """
        old, added = {name: tensor.to(new[SCALES]) for name, tensor in self.inverses.items()}, new[DAMPING]
        overlaps = {side: times(old[side], new[side], transposed=True).square() for side in self.dense}
        smeared = dict(values)
        for side, overlap in overlaps.items():
            in_old = _pooled(times(overlap, values[side]), old[NULL[side]])
            smeared[side] = _pooled(times(overlap, in_old, transposed=True), new[NULL[side]])
        correction = (_pooled_scales(rotate(old[SCALES], overlaps), new) + added) / (_products(smeared) + added)
        return ((new[SCALES] + added) * correction - added).clamp_(min=0)


def _products(values: Sums) -> Tensor:
    return values[OUTPUTS] * values[INPUTS].mT


def _pooled(rows: Tensor, chosen: Tensor) -> Tensor:
    """Replace the chosen rows by their mean."""
    return rows.lerp(chosen.mT @ rows / chosen.sum(1, keepdim=True).clamp(min=1), chosen)


def _pooled_scales(scales: Tensor, inverses: Sums) -> Tensor:
    if INPUTS in inverses:
        scales = _pooled(scales.mT, inverses[NULL[INPUTS]]).mT.contiguous()
    return _pooled(scales, inverses[NULL[OUTPUTS]]) if OUTPUTS in inverses else scales


def rotate_rows(rows: Tensor, basis: Tensor | None) -> Tensor:
    """One product for all the examples. Broadcasting the basis would make one for each."""
    return rows if basis is None else right_times(rows.flatten(1, 2), basis).view(rows.shape)


def squared_gradients(a: Tensor, g: Tensor, bases: Sums) -> Tensor:
    a, g = rotate_rows(a, bases.get(INPUTS)), rotate_rows(g, bases.get(OUTPUTS))
    if a.shape[2] == 1:
        return g[:, :, 0].square().mT @ a[:, :, 0].square()
    total = a.new_zeros(len(a), g.shape[-1], a.shape[-1])
    examples = max(1, PER_EXAMPLE_ELEMENTS // total.numel())
    for some_a, some_g in zip(a.split(examples, 1), g.split(examples, 1), strict=True):
        total += (some_g.mT @ some_a).square_().sum(1)
    return total
