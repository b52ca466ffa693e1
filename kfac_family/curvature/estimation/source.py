"""What an estimator observes."""

from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

from torch import Tensor

from kfac_family.core.accumulator import Accumulator, Sums
from kfac_family.core.part import Need, Part
from kfac_family.curvature.approximations.rule import Rule
from kfac_family.curvature.estimation.block import Block
from kfac_family.curvature.exact.probes import Uniform
from kfac_family.objective.evaluation import Evaluation
from kfac_layers import Sample
from kfac_layers.rows import Gradients

LOSS = "loss"  # the owner, in an accumulator, of sums that belong to no block


class Targets(NamedTuple):
    """The blocks to measure in one evaluation."""

    layers: list[tuple[Block, Sample]]  # in the order of the forward pass
    wholes: list[tuple[Block, Tensor]]  # parameters that no adapter shaped


class Source(Part, groupwise=True):
    """What an estimator observes of each batch.

    One that records adds sums in `measure`, usually through `block.add_inputs` and `block.add_outputs`.
    One that does not makes its statistics from the gradient, in `complete`.
    """

    provides: ClassVar[str]  # matched against what a rule `reads`
    records: ClassVar[bool] = True  # whether it needs the layers' rows
    relates_blocks: ClassVar[bool] = False  # whether a block's statistics involve others, so that it is not stacked
    goes_last: ClassVar[bool] = False  # whether it reads `evaluation.loss_gradients`, which frees the graph

    @property
    def measures_curvature(self) -> bool:
        """Whether its statistics tell the size of the loss's curvature, so that lambda is in the same units."""
        return self.records

    def serve(self, rules: Sequence[Rule], needs: Need) -> None:
        """Learn who will read the statistics, so as to skip those that nobody does."""

    def measure(self, evaluation: Evaluation, targets: Targets, accumulator: Accumulator, uniform: Uniform) -> None:
        """Add one chunk's sums to the accumulator, while its graph is whole."""

    def measure_again(self, evaluation: Evaluation, targets: Targets, accumulator: Accumulator) -> None:
        """The same after the step, for a source that needs a replay."""

    def complete(self, block: Block, sums: Sums, of_loss: Sums, gradient: Callable[[], Tensor]) -> Sums:
        """A block's statistics, from what was added up for it and for `LOSS`, and from the whole batch's gradient."""
        return sums

    def without_sampling(self) -> "Source | None":
        """A source of the statistics that this one estimates from random probes, if there is one."""
        return None


def drop_padding(block: Block, sample: Sample, padded: Tensor | None, reach: Callable[[], Gradients]) -> None:
    """Leave out the rows that the gradients of `reach` miss, if the loss is `padded` or the layer reads sequences.

    A model of sequences may hide its padding by indexing or masked pooling, which the loss does not show.
    """
    if block.layout.kind in ("recurrent", "embedding"):
        sample.drop_unreached(reach())
    elif padded is not None:
        sample.drop_unreached(reach(), padded)
