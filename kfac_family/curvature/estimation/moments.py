"""Sources that take no probe: the moments of the gradient, and those of the layers' inputs."""

from collections.abc import Callable, Sequence

from torch import Tensor

from kfac_family.core.accumulator import Accumulator, Sums
from kfac_family.core.part import Need
from kfac_family.curvature.approximations.rule import Rule
from kfac_family.curvature.estimation.block import Block
from kfac_family.curvature.estimation.plan import WHOLE
from kfac_family.curvature.estimation.source import Source, Targets, drop_padding
from kfac_family.curvature.exact.probes import Uniform
from kfac_family.objective.evaluation import Evaluation


class GradientMoments(Source, groupwise=True):
    """D'D and D D' of each parameter's gradient D, taken as its first axis against the rest. Nothing is recorded."""

    provides = "gradients"
    records = False

    def complete(self, block: Block, sums: Sums, of_loss: Sums, gradient: Callable[[], Tensor]) -> Sums:
        return block.rule.measure_gradient(gradient())


class InputMoments(Source):
    """The rows `a` of each layer, and nothing of the loss. The real backward pass shows which rows are padding."""

    provides = "inputs"
    measures_curvature = False
    goes_last = True

    def serve(self, rules: Sequence[Rule], needs: Need) -> None:
        for rule in (rule for rule in rules if rule.needs_scale):
            raise ValueError(
                f"{type(rule).__name__} needs the size of the loss's curvature, which {type(self).__name__} does not "
                "measure. Use InputSide, with fallback=Entrywise(power=0)."
            )

    def measure(self, evaluation: Evaluation, targets: Targets, accumulator: Accumulator, uniform: Uniform) -> None:
        padded = evaluation.terms.padded  # before the backward pass frees the graph
        for block, sample in targets.layers:
            drop_padding(block, sample, padded, lambda: evaluation.loss_gradients)
            block.add_inputs(accumulator, sample, sample.inputs())

    def complete(self, block: Block, sums: Sums, of_loss: Sums, gradient: Callable[[], Tensor]) -> Sums:
        return block.rule.measure_gradient(gradient()) if block.layout.kind == WHOLE else sums
