"""Blocks of the form A ⊗ G, and the diagonal blocks that other parameters fall back on."""

import torch
from torch import Tensor

from kfac_family.core import settings
from kfac_family.core.accumulator import Sums
from kfac_family.curvature.approximations.factors import (
    Cholesky,
    Factor,
    MomentFactor,
    inverted,
    measured,
    takes_blocks,
)
from kfac_family.curvature.approximations.rule import INPUTS, OUTPUTS, Rule
from kfac_family.damping.splits import Damping, Split, TraceRatio
from kfac_layers import Layout, Rows, Sample

SQUARES = "squares"


class TwoSided(Rule, groupwise=True):
    """P = H_g M H_a."""

    def __init__(self, inputs: MomentFactor, outputs: Factor, split: Split | None) -> None:
        super().__init__()
        self.inputs = settings.instance("The input factor", inputs, MomentFactor)
        self.outputs = settings.instance("The output factor", outputs, Factor)
        self.split = settings.instance("split", split or TraceRatio(), Split)

    def dense_sides(self) -> list[str]:
        return [side for side, factor in ((INPUTS, self.inputs), (OUTPUTS, self.outputs)) if takes_blocks(factor)]

    def fitted(self, layout: Layout, wide_inputs: bool, wide_outputs: bool) -> Rule:
        rule = self.copied(layout)
        rule.inputs = rule.inputs.narrowed() if wide_inputs else rule.inputs
        rule.outputs = rule.outputs.narrowed() if wide_outputs else rule.outputs
        return rule

    def measure_inputs(self, inputs: Rows, sample: Sample | None) -> Sums:
        return {INPUTS: measured(self.inputs, inputs, self.block_widths.get(INPUTS))}

    def apply(self, matrix: Tensor) -> Tensor:
        return self.outputs.solve(self.inverses[OUTPUTS], self.inputs.solve(self.inverses[INPUTS], matrix.mT).mT)

    def describe(self) -> str:
        return f"Kronecker({type(self.inputs).__name__}, {type(self.outputs).__name__})"

    def side_inverses(self) -> Sums:
        return {side: self._side_inverse(side) for side in self._sides()}

    def side_dampings(self, damping: Damping) -> Sums:
        return dict(zip(self._sides(), self.split.divide(damping, self.sizes(self.moments)), strict=False))

    def eigenbases(self) -> Sums:
        dense = (side for side in self._sides() if not (self.inputs if side == INPUTS else self.outputs).is_diagonal)
        return {side: torch.linalg.eigh(self._side_inverse(side)).eigenvectors for side in dense}

    def _sides(self) -> tuple[str, ...]:
        """Neither, if a subclass keeps other things than its factors' inverses."""
        kept = self.inverses if isinstance(self.inverses, dict) and INPUTS in self.moments else {}
        return (INPUTS, OUTPUTS) if INPUTS in kept and (self.learns or OUTPUTS in kept) else ()

    def _side_inverse(self, side: str) -> Tensor:
        return (self.inputs if side == INPUTS else self.outputs).solve(self.inverses[side], self._identity(side))

    def _identity(self, side: str) -> Tensor:
        width = self.layout.inputs if side == INPUTS else self.layout.outputs
        return torch.diag_embed(self.moments[INPUTS].new_ones(self.layout.groups, width))


class Kronecker(TwoSided, groupwise=True):
    """Each side is the inverse of a damped second moment."""

    takes_blocks = True
    outputs: MomentFactor

    def __init__(
        self, inputs: MomentFactor | None = None, outputs: MomentFactor | None = None, split: Split | None = None
    ) -> None:
        super().__init__(inputs or Cholesky(), outputs or Cholesky(), split)
        if not isinstance(self.outputs, MomentFactor) or self.inputs.follows_pairs or self.outputs.follows_pairs:
            raise TypeError("Factors that learn from secant pairs go in SecantKronecker, not in Kronecker.")

    def measure_outputs(self, inputs: Rows, outputs: Rows) -> Sums:
        return {OUTPUTS: measured(self.outputs, outputs, self.block_widths.get(OUTPUTS))}

    def factorise(self, moments: Sums, damping: Damping) -> Sums:
        on_inputs, on_outputs = self.split.divide(damping, self.sizes(moments))
        return {
            INPUTS: inverted(self.inputs, moments[INPUTS], on_inputs, self.block_widths.get(INPUTS)),
            OUTPUTS: inverted(self.outputs, moments[OUTPUTS], on_outputs, self.block_widths.get(OUTPUTS)),
        }


class Entrywise(Rule, groupwise=True):
    """P = M / (curvature + lambda)^power, from an estimate of the curvature's diagonal. Power 0 is plain descent."""

    reads = frozenset({"probes", "pairs", "gradients", "inputs"})
    cheap = True

    def __init__(self, power: float = 1.0) -> None:
        super().__init__()
        self.power = settings.number("power", power)

    @property
    def needs_scale(self) -> bool:
        return self.power != 0

    def measure_gradient(self, matrix: Tensor) -> Sums:
        return {SQUARES: matrix.square()}

    def traces(self) -> Tensor:
        return self.moments[SQUARES]

    def factorise(self, moments: Sums, damping: Damping) -> Sums:
        return {SQUARES: (moments[SQUARES] + damping.total).pow_(-self.power)}

    def apply(self, matrix: Tensor) -> Tensor:
        return self.inverses[SQUARES] * matrix

    def describe(self) -> str:
        return "diagonal" if self.power else "gradient descent"
