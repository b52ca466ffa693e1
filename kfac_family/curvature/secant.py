"""The source of K-BFGS."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from kfac_family.curvature.block import Block
from kfac_family.curvature.fisher import Fisher
from kfac_family.curvature.kronecker import Entrywise
from kfac_family.curvature.plan import WHOLE
from kfac_family.curvature.probes import Uniform
from kfac_family.curvature.rule import OUTPUTS, Rule
from kfac_family.curvature.secant_rule import GRADIENT, VANISHING, SecantKronecker
from kfac_family.curvature.source import LOSS, Source, Targets, drop_padding, tally_inputs
from kfac_family.curvature.whole import as_curvature, second_moments
from kfac_family.damping.splits import SquareRoot
from kfac_family.evaluation import Evaluation
from kfac_family.part import Need
from kfac_family.tally import Sums, Tally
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

    def __init__(self) -> None:
        self.sized = True

    def serve(self, rules: Sequence[Rule], needs: Need) -> None:
        def is_unsized(rule: Rule) -> bool:
            unsized_split = isinstance(rule, SecantKronecker) and isinstance(rule.split, SquareRoot)
            return unsized_split or (isinstance(rule, Entrywise) and rule.power == 0)

        self.sized = Need.STATISTICS in needs or not all(map(is_unsized, rules))

    def measure(self, evaluation: Evaluation, targets: Targets, tally: Tally, uniform: Uniform) -> None:
        evaluation.refuse_derivatives()
        if self.sized:
            trace, slope = evaluation.terms.trace_and_slope()
            tally.add(LOSS, {TRACE: trace}, 1)
            tally.add(LOSS, {SLOPE: slope}, 2)
            if targets.wholes:  # they have no rows, and a summed gradient overstates
                Fisher().measure(evaluation, Targets([], targets.wholes), tally, uniform)
        for block, sample, outputs in _reached(evaluation, targets):
            tally_inputs(tally, block, sample, block.rule.measure_inputs(sample.inputs(), sample))
            squares = _tally_gradient(tally, block, sample, outputs)
            if self.sized:
                tally.add(block.layout, {OUTPUTS: squares}, 2, 1 / sample.coverage)

    def measure_again(self, evaluation: Evaluation, targets: Targets, tally: Tally) -> None:
        for block, sample, outputs in _reached(evaluation, targets):
            assert isinstance(block.rule, SecantKronecker)
            tally_inputs(tally, block, sample, block.rule.measure_again(sample))
            _tally_gradient(tally, block, sample, outputs)

    def complete(self, block: Block, tallied: Sums, of_loss: Sums, gradient: Callable[[], Tensor]) -> Sums:
        per_slope = torch.where(of_loss[SLOPE] > 0, of_loss[TRACE] / of_loss[SLOPE], 0.0) if SLOPE in of_loss else 0.0
        if block.layout.kind == WHOLE:
            return as_curvature(tallied or second_moments(block.rule, gradient() * per_slope**0.5))
        return tallied and tallied | {OUTPUTS: tallied.get(OUTPUTS, tallied[GRADIENT]) * per_slope}


def _tally_gradient(tally: Tally, block: Block, sample: Sample, outputs: Rows) -> Tensor:
    """Add the sum of the rows `g`, and the squared size at which it has lost half its digits. Return their squares."""
    squares = outputs.squares()
    # Under autocast the backward pass was coarser than the rows are.
    eps = max(torch.finfo(dtype_of(use.edge[:2])).eps for use in sample.uses)
    tally.add(block.layout, {GRADIENT: outputs.total()}, 1, 1 / sample.coverage)
    tally.add(block.layout, {VANISHING: squares.sum(1, keepdim=True)}, 2, eps / sample.coverage)
    return squares


def _reached(evaluation: Evaluation, targets: Targets) -> Iterator[tuple[Block, Sample, Rows]]:
    padded = evaluation.terms.padded  # before the backward pass frees the graph
    for block, sample in targets.layers:
        gradients = evaluation.loss_gradients
        if any(use in gradients for use in sample.uses):
            drop_padding(block, sample, padded, gradients.copy)
            yield block, sample, sample.outputs(gradients)
