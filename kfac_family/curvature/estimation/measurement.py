"""From evaluations of the loss to each block's statistics."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import cache

from torch import Tensor

from kfac_family.core.accumulator import Accumulator, Sums
from kfac_family.core.part import Need
from kfac_family.curvature.estimation.block import Block
from kfac_family.curvature.estimation.blocks import Blocks
from kfac_family.curvature.estimation.plan import WHOLE
from kfac_family.curvature.estimation.source import LOSS, Targets
from kfac_family.curvature.exact.probes import uniform_source
from kfac_family.objective.batch import Observer
from kfac_family.objective.evaluation import Evaluation
from kfac_family.objective.model import WrappedModel
from kfac_layers import Layout, Sample

REMAINING_LOSS, OUTPUT_TRACE, UNSATURATED = "remaining loss", "output trace", "unsaturated trace"
BATCH_ROWS = "batch rows"  # the owner, in an accumulator, of each layer's number of rows

type Statistics = dict[Hashable, Sums]  # by each block's layout, and under LOSS


def remaining_loss(statistics: Statistics) -> Tensor | None:
    """About how far the batch's loss could still fall, if that was measured."""
    return statistics.get(LOSS, {}).get(REMAINING_LOSS)


def curvature_left(statistics: Statistics) -> Tensor:
    """The share of the loss's curvature at the outputs that its softmaxes and sigmoids still have."""
    return (statistics[LOSS][OUTPUT_TRACE] / statistics[LOSS][UNSATURATED]).nan_to_num_(1.0)


class Measurement:
    """With `sizes_loss`, it also finds the remaining loss, its output curvature, and which layers feed others."""

    def __init__(self, model: WrappedModel, blocks: Blocks, sizes_loss: bool) -> None:
        self.model, self.blocks, self.sizes_loss = model, blocks, sizes_loss

    def wanted(self) -> set[str]:
        """The parameters to record in the coming batch."""
        blocks = self.blocks
        blocks.follow_freezing()
        names = {name for block in blocks if block.statistics_due for name in block.layout.names}
        names |= blocks.trainable - blocks.of_name.keys()
        return {name for name in names & blocks.trainable if blocks.records(name)}

    def observer(self, wanted: Collection[str], *seeds: int) -> Observer:
        """Return the function that measures each chunk of one batch."""
        blocks, model, like = self.blocks, self.model, self.model.like()
        uniform = cache(lambda: uniform_source(like, *seeds, model.ranks.index))

        def observe(evaluation: Evaluation, accumulator: Accumulator) -> None:
            known = blocks.by_layout
            blocks.see(use.layout for use in evaluation.uses)
            blocks.see_partly(evaluation.used_unseen(blocks.with_rows.intersection(wanted)))
            if self.sizes_loss:
                blocks.see_inner(name for use in evaluation.inner_uses() for name in use.layout.names)
            if any(name not in blocks.positions and evaluation.reaches(model.parameters[name]) for name in wanted):
                blocks.see_order((name, at) for at, name in enumerate(evaluation.forward_order()))
            if unplaced := [name for name in wanted if name not in blocks.of_name]:
                blocks.cover(name for name in unplaced if evaluation.reaches(model.parameters[name]))
            targets = self._targets(evaluation, [block for block in blocks if block.statistics_due], like)
            rows = {block.layout: sample.rows for each in targets.values() for block, sample in each.layers}
            blocks.refuse_oversized(_rows_of((block for block in blocks if block.layout not in known), rows), like)
            if any(block.awaits_rows for each in targets.values() for block, _ in (*each.layers, *each.wholes)):
                accumulator.add(BATCH_ROWS, {repr(each): like.new_full((), count) for each, count in rows.items()}, 0)
            if targets and self.sizes_loss:
                terms = evaluation.terms
                traces = {OUTPUT_TRACE: terms.trace, UNSATURATED: terms.unsaturated_trace()}
                accumulator.add(LOSS, {REMAINING_LOSS: terms.remaining_loss(), **traces}, 1)
            # Sources that read the real backward pass go last, because it frees the graph.
            sources = {index: blocks.estimators[index].source for index in targets}
            for index in sorted(sources, key=lambda at: (sources[at].goes_last, Need.REPLAY in sources[at].needs)):
                sources[index].measure(evaluation, targets[index], accumulator, uniform())

        return observe

    def replay_observer(self, learners: Sequence[Block]) -> tuple[set[str], Observer]:
        """The parameters to record in a replay of the same batch, and the function that measures it."""

        def observe(evaluation: Evaluation, accumulator: Accumulator) -> None:
            factorised = [block for block in learners if block.factorised]
            for index, targets in self._targets(evaluation, factorised, self.model.like(), again=True).items():
                self.blocks.estimators[index].source.measure_again(evaluation, targets, accumulator)

        return {name for block in learners for name in block.layout.names}, observe

    def collect(self, accumulator: Accumulator, batches: float = 1.0) -> Statistics:
        """The accumulator's results over all ranks, which also learn of each other's layers.

        Only now are the rows of the whole batch known. So a new block was measured as wide as memory allows.
        """
        blocks, ranks = self.blocks, self.model.ranks
        for known in ranks.gather(blocks.seen.union(blocks.inner, blocks.positions.items())) if ranks.size > 1 else ():
            blocks.see(each for each in known if isinstance(each, Layout))
            blocks.see_inner(each for each in known if isinstance(each, str))
            blocks.see_order(each for each in known if isinstance(each, tuple))
        statistics = accumulator.statistics(ranks, self.model.like())
        blocks.cover(owner.names[0] for owner in statistics if isinstance(owner, Layout) and owner.kind == WHOLE)
        counts, measured = statistics.pop(BATCH_ROWS, {}), [block for block in blocks if block.layout in statistics]
        new = {}
        if any(block.awaits_rows for block in measured):
            counted = (block.layout for block in measured if repr(block.layout) in counts)
            rows = {layout: round(float(counts[repr(layout)]) / batches) for layout in counted}
            new = _rows_of((block for block in measured if not block.updates), rows)
            blocks.settle(new)
        for block in measured:
            statistics[block.layout] = block.within_blocks(statistics[block.layout])
        blocks.refuse_oversized(new, self.model.like())  # later chunks and other ranks may have made them wider
        return statistics

    def _targets(
        self, evaluation: Evaluation, blocks: list[Block], like: Tensor, again: bool = False
    ) -> dict[int, Targets]:
        uses = self.blocks.group(evaluation.uses)
        targets: dict[int, Targets] = {}
        for block in blocks:
            estimator, name = self.blocks.estimator(block), block.layout.names[0]
            if block in uses:
                # A replay reads the examples that the first pass read.
                sample = estimator.sample(block, uses[block], like, turn=block.updates - again)
                targets.setdefault(block.estimator_index, Targets([], [])).layers.append((block, sample))
            elif block.layout.kind == WHOLE and estimator.source.records and name in self.blocks.trainable:
                whole = block, self.model.parameters[name]
                targets.setdefault(block.estimator_index, Targets([], [])).wholes.append(whole)
        places = {block: at for at, block in enumerate(self.blocks.in_forward_order())} if targets else {}
        for each in targets.values():
            each.layers.sort(key=lambda layer: places[layer[0]])
        Sample.share_inputs(sample for each in targets.values() for _, sample in each.layers)
        return targets


def _rows_of(blocks: Iterable[Block], rows: Mapping[Layout, int]) -> dict[Block, int]:
    """A parameter that has no rows of its own counts as having the fewest of any layer."""
    fewest = min(rows.values(), default=0)
    return {block: rows.get(block.layout, fewest) for block in blocks}
