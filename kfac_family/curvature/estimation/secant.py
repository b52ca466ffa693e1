"""The source of K-BFGS."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from kfac_family.core.accumulator import Accumulator, Sums
from kfac_family.core.part import Need
from kfac_family.curvature.approximations.rule import OUTPUTS, Rule
from kfac_family.curvature.approximations.secant_rule import GRADIENT, VANISHING
from kfac_family.curvature.estimation.block import Block
from kfac_family.curvature.estimation.fisher import Fisher
from kfac_family.curvature.estimation.plan import WHOLE
from kfac_family.curvature.estimation.source import LOSS, Source, Targets, drop_padding
from kfac_family.curvature.exact.probes import Uniform
from kfac_family.objective.evaluation import Evaluation
from kfac_layers import Rows, Sample
from kfac_layers.graph import dtype_of

TRACE, SLOPE = "trace", "slope"


class Secant(Source):
    """The change of each layer's mean output and gradient over a step, from a replay of the same batch.

    Pairs do not tell the overall size of the curvature. Where a part needs it, it is estimated as the squared
    gradient times tr(H) / |g|^2 at the model's outputs.
    """

    provides = "pairs"
    needs = Need.REPLAY
    transient = ("sized",)
    sized = True

    def serve(self, rules: Sequence[Rule], needs: Need) -> None:
        self.sized = Need.STATISTICS in needs or any(rule.needs_scale for rule in rules)

    def measure(self, evaluation: Evaluation, targets: Targets, accumulator: Accumulator, uniform: Uniform) -> None:
        evaluation.refuse_derivatives()
        if self.sized:
            accumulator.add(LOSS, {TRACE: evaluation.terms.trace}, 1)
            accumulator.add(LOSS, {SLOPE: evaluation.terms.slope()}, 2)
            if targets.wholes:  # they have no rows, and a summed gradient overstates
                Fisher().measure(evaluation, Targets([], targets.wholes), accumulator, uniform)
        for block, sample, outputs in _reached(evaluation, targets):
            block.add_inputs(accumulator, sample, sample.inputs())
            squares = _add_gradient(accumulator, block, sample, outputs)
            if self.sized:
                accumulator.add(block.layout, {OUTPUTS: squares}, 2, 1 / sample.coverage)

    def measure_again(self, evaluation: Evaluation, targets: Targets, accumulator: Accumulator) -> None:
        for block, sample, outputs in _reached(evaluation, targets):
            block.add_means(accumulator, sample, block.rule.measure_again(sample))
            _add_gradient(accumulator, block, sample, outputs)

    def complete(self, block: Block, sums: Sums, of_loss: Sums, gradient: Callable[[], Tensor]) -> Sums:
        if block.layout.kind == WHOLE:
            return Fisher().complete(block, sums, of_loss, gradient)
        per_slope = torch.where(of_loss[SLOPE] > 0, of_loss[TRACE] / of_loss[SLOPE], 0.0) if SLOPE in of_loss else 0.0
        return sums and sums | {OUTPUTS: sums.get(OUTPUTS, sums[GRADIENT]) * per_slope}


def _add_gradient(accumulator: Accumulator, block: Block, sample: Sample, outputs: Rows) -> Tensor:
    """Add the sum of the rows `g`, and the squared size at which it has lost half its digits. Return their squares."""
    squares = outputs.squares()
    # Under autocast the backward pass was coarser than the rows are.
    eps = max(torch.finfo(dtype_of(use.edge[:2])).eps for use in sample.uses)
    accumulator.add(block.layout, {GRADIENT: outputs.total()}, 1, 1 / sample.coverage)
    accumulator.add(block.layout, {VANISHING: squares.sum(1, keepdim=True)}, 2, eps / sample.coverage)
    return squares


def _reached(evaluation: Evaluation, targets: Targets) -> Iterator[tuple[Block, Sample, Rows]]:
    padded = evaluation.terms.padded  # before the backward pass frees the graph
    for block, sample in targets.layers:
        gradients = evaluation.loss_gradients
        if any(use in gradients for use in sample.uses):
            drop_padding(block, sample, padded, gradients.copy)
            yield block, sample, sample.outputs(gradients)
