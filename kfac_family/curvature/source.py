"""What an estimator observes."""

from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

from torch import Tensor

from kfac_family.curvature.block import Block
from kfac_family.curvature.probes import Uniform
from kfac_family.curvature.rule import EXAMPLES, Rule
from kfac_family.evaluation import Evaluation
from kfac_family.part import Need, Part
from kfac_family.tally import ROWS, Sums, Tally
from kfac_layers import Sample
from kfac_layers.rows import Gradients

LOSS = "loss"  # the owner, in a tally, of sums that belong to no block


class Targets(NamedTuple):
    """The blocks to measure in one evaluation."""

    layers: list[tuple[Block, Sample]]
    wholes: list[tuple[Block, Tensor]]  # parameters that no adapter shaped


class Source(Part):
    """What an estimator observes of each batch."""

    provides: ClassVar[str]  # matched against what a rule `reads`
    records: ClassVar[bool] = True  # whether it needs the layers' rows

    @property
    def completes_stacks(self) -> bool:
        """Whether `complete` can take the gradients of several blocks as the groups of one."""
        return False

    def serve(self, rules: Sequence[Rule], needs: Need) -> None:
        """Learn who will read the statistics, so as to skip those that nobody does."""

    def measure(self, evaluation: Evaluation, targets: Targets, tally: Tally, uniform: Uniform) -> None:
        """Add one chunk's sums to the tally, while its graph is whole."""

    def measure_again(self, evaluation: Evaluation, targets: Targets, tally: Tally) -> None:
        """The same after the step, for a source that needs a replay."""

    def complete(self, block: Block, tallied: Sums, of_loss: Sums, gradient: Callable[[], Tensor]) -> Sums:
        """A block's statistics, from what was tallied for it and for `LOSS`, and from the whole batch's gradient."""
        return tallied


def drop_padding(block: Block, sample: Sample, padded: Tensor | None, reach: Callable[[], Gradients]) -> None:
    """Leave out the rows that the gradients of `reach` miss, if the loss is `padded` or the layer reads sequences.

    A model of sequences may hide its padding by indexing or masked pooling, which the loss does not show.
    """
    if block.layout.kind in ("recurrent", "embedding"):
        sample.drop_unreached(reach())
    elif padded is not None:
        sample.drop_unreached(reach(), padded)


def tally_inputs(tally: Tally, block: Block, sample: Sample, sums: Sums) -> None:
    """Add sums over the rows `a`, with the counts that turn them into means."""
    counts = {ROWS: sample.count()}
    if block.layout.kind == "conv" and not sample.pooled:
        counts[EXAMPLES] = sample.lengths().sign().sum().to(sample.like.dtype)
    tally.add(block.layout, counts, 0, 1 / sample.coverage)
    tally.add(block.layout, sums, None, 1 / sample.coverage)
