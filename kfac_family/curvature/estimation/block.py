"""One block of the curvature: some parameters as a matrix, and the rule that approximates it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from kfac_family.core import trees
from kfac_family.core.accumulator import ROWS, Accumulator, Sums
from kfac_family.core.part import Part, saved
from kfac_family.curvature.approximations.rule import EXAMPLES, INPUTS, OUTPUTS, Rule, with_diagonal
from kfac_layers import Layout, Rows, Sample
from kfac_layers.blockwise import subdivided

APPLYING = frozenset({"apply", "solve"})  # the methods that a product goes through

type Widths = dict[str, int]  # of the diagonal blocks of each side


def sizes_of(layout: Layout) -> Widths:
    return {INPUTS: layout.inputs, OUTPUTS: layout.outputs}


class Block(Part, saved_as="block"):
    """`layout` shows the parameters as a matrix (groups, outputs, inputs), and `rule` holds its factors."""

    transient = ("layout", "stacks_products", "stacks_updates", "likeness")
    _edits_containers = False

    estimator_index: int = saved("estimator")
    reason: str = saved("fallback reason")  # why it has no factors from a layer
    widths: Widths = saved("block widths")
    awaits_rows: bool = saved("awaits rows", False)  # those of its first batch may make its `widths` narrower
    updates: int = saved("updates", 0)
    factorised: bool = saved("factorised", False)
    statistics_due: bool = saved("statistics due", True)  # they are taken when the block is next used
    inverse_due: bool = saved("inverse due", False)  # likewise
    inverse_stale: bool = saved("inverse stale", False)  # its averages are newer than its factorisation
    warm_started: bool = saved("warm started", False)  # so the next statistics are left out of its averages
    damped_at: float = saved("damped at", 0.0)  # the policy's value at the last factorisation
    events: dict[str, int] = saved("events", {})

    def __init__(self, layout: Layout, rule: Rule, widths: Widths, estimator_index: int, reason: str = "") -> None:
        self.layout, self.rule, self.estimator_index, self.reason = layout, rule, estimator_index, reason
        mixing = frozenset().union(*(part.mixing_methods for part in rule.parts()))
        self.stacks_products, self.stacks_updates = mixing.isdisjoint(APPLYING), not mixing
        self.split_into(widths)

    def split_into(self, widths: Widths) -> None:
        self.widths = widths
        if split := {side: widths[side] for side, size in sizes_of(self.layout).items() if 0 < widths[side] < size}:
            self.rule.block_widths = split
        self.likeness = self._likeness()

    def within_blocks(self, sums: Sums) -> Sums:
        """Statistics without the entries that lie outside the diagonal blocks, as those of the first batch may."""
        sums = dict(sums)
        for side, width in self.rule.block_widths.items():
            for name, tensor in sums.items():
                if name.endswith(side) and tensor.ndim == 3 and width < tensor.shape[2] <= tensor.shape[1]:
                    sums[name] = subdivided(tensor, width)
        return sums

    def entries(self, widths: Widths) -> list[int]:
        """How many numbers a matrix on each dense side holds, with blocks of these widths."""
        return [self.layout.groups * sizes_of(self.layout)[side] * widths[side] for side in self.rule.dense_sides()]

    def _likeness(self) -> str:
        """Equal for blocks whose rules were fitted alike: all their attributes but their layout and declared state."""
        attributes = (
            (type(part), {name: each for name, each in vars(part).items() if name not in ("layout", *part.state_names)})
            for part in self.rule.parts()
        )
        own = [(kind, sorted(each.items())) for kind, each in attributes]
        return repr((self.estimator_index, self.layout.shape, own, self.layout if trees.tensors(own) else None))

    def covers_any(self, names: Mapping[str, Any]) -> bool:
        return self.layout.names[0] in names or not names.keys().isdisjoint(self.layout.names)

    def add_inputs(self, accumulator: Accumulator, sample: Sample, inputs: Rows) -> None:
        """For a source: have the rule measure the rows `a`, which are `sample.inputs()`."""
        sums = with_diagonal(self.rule, self.rule.measure_inputs(inputs, sample), INPUTS, inputs)
        self.add_means(accumulator, sample, sums)

    def add_outputs(self, accumulator: Accumulator, sample: Sample, inputs: Rows, outputs: Rows) -> None:
        """For a source: have the rule measure the rows `g` of one probe, which are `sample.outputs(gradients)`."""
        sums = with_diagonal(self.rule, self.rule.measure_outputs(inputs, outputs), OUTPUTS, outputs)
        accumulator.add(self.layout, sums, 1, 1 / sample.coverage)

    def add_means(self, accumulator: Accumulator, sample: Sample, sums: Mapping[str, Tensor]) -> None:
        """Add sums over the sample's rows, with the counts that turn them into means. Call it once for a sample."""
        counts: Sums = {ROWS: sample.count()}
        if self.layout.kind == "conv" and not sample.pooled:
            counts[EXAMPLES] = sample.lengths().sign().sum().to(sample.like.dtype)
        accumulator.add(self.layout, counts, 0, 1 / sample.coverage)
        accumulator.add(self.layout, sums, None, 1 / sample.coverage)

    def parts(self, idle: bool = False) -> list[Part]:
        # What lies inside a groupwise rule is shared by its whole stack, so no step changes it.
        return [self, self.rule] if self.stacks_updates and not idle else super().parts(idle)
