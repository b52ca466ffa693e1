"""The block of FOOF."""

from torch import Tensor

from kfac_family.core import settings
from kfac_family.core.accumulator import Sums
from kfac_family.curvature.approximations.factors import Cholesky, MomentFactor, inverted, measured, takes_blocks
from kfac_family.curvature.approximations.rule import INPUTS, Rule
from kfac_family.damping.splits import Damping
from kfac_layers import Layout, Rows, Sample


class InputSide(Rule, groupwise=True):
    """P = M (A + lambda I)^-1: gradient descent on the layer's outputs, which the weights follow by least squares."""

    reads = frozenset({"inputs"})
    needs_scale = False
    takes_blocks = True

    def __init__(self, inputs: MomentFactor | None = None) -> None:
        super().__init__()
        self.inputs = settings.instance("The input factor", inputs or Cholesky(), MomentFactor)
        if self.inputs.follows_pairs:
            raise TypeError("Factors that learn from secant pairs go in SecantKronecker, not in InputSide.")

    def dense_sides(self) -> list[str]:
        return [INPUTS] if takes_blocks(self.inputs) else []

    def fitted(self, layout: Layout, wide_inputs: bool, wide_outputs: bool) -> Rule:
        rule = self.copied(layout)
        rule.inputs = rule.inputs.narrowed() if wide_inputs else rule.inputs
        return rule

    def measure_inputs(self, inputs: Rows, sample: Sample | None) -> Sums:
        return {INPUTS: measured(self.inputs, inputs, self.block_widths.get(INPUTS))}

    def factorise(self, moments: Sums, damping: Damping) -> Sums:
        return {INPUTS: inverted(self.inputs, moments[INPUTS], damping.value, self.block_widths.get(INPUTS))}

    def apply(self, matrix: Tensor) -> Tensor:
        return self.inputs.solve(self.inverses[INPUTS], matrix.mT).mT

    def describe(self) -> str:
        return f"InputSide({type(self.inputs).__name__})"
