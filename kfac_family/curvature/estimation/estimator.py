"""A source and a block rule, with the intervals at which they work."""

from collections.abc import Mapping, Sequence
from itertools import chain
from math import gcd
from typing import Any, Self

from torch import Tensor

from kfac_family.core import settings
from kfac_family.core.part import Part
from kfac_family.curvature.approximations.factors import takes_blocks
from kfac_family.curvature.approximations.kronecker import Entrywise, Kronecker
from kfac_family.curvature.approximations.rule import INPUTS, OUTPUTS, Rule
from kfac_family.curvature.estimation.block import Block, Widths, sizes_of
from kfac_family.curvature.estimation.interval import Interval
from kfac_family.curvature.estimation.plan import WHOLE
from kfac_family.curvature.estimation.source import Source
from kfac_family.curvature.estimation.widths import (
    ENTRIES_PER_WEIGHT,
    FEWEST_ROWS,
    NO_MATRIX,
    SMALL_SIDE,
    within_entries,
    within_rows,
)
from kfac_layers import Layout, Sample, UnknownNameError, Use

MAX_WIDTH = 5120
FEWEST_EXAMPLES, ROWS_PER_COLUMN = 8, 8


class Estimator(Part):
    """Says how curvature is estimated for the parameters that it is given.

    Args:
        source: What is observed.
        rule: How a block turns that into an inverse.
        by_kind: Other rules for some kinds of layer: "linear", "conv", "recurrent", "embedding", "norm".
        fallback: The rule for parameters that no adapter shaped. By default a matrix gets Kronecker factors from
            gradients of the whole of it, and a vector a diagonal.
        fallback_for: Under a source of gradients, the names of matrices that take the fallback as vectors do, each
            with the reason that `summary()` is to give.
        statistics: When to observe.
        inverses: When to factorise.
        decay: Of the running averages, for each observation.
        start_with_mean: Weigh the first observation like any other, and not as if it stood for an endless past.
        subsample: Read as little as one example in this many, in batches that have rows to spare.
        sharing: "expand" takes each position as a row; "reduce" pools an example's positions first.
        max_width: A side is split into diagonal blocks if those of all its groups would outgrow one matrix this wide.
        dense: Keep every other side whole. If false, a side is also split where it would be large beside the block's
            weights, or is wider than the first batch has rows.
    """

    transient = ("fallback_for",)  # each block saves what it got

    def __init__(
        self,
        source: Source,
        rule: Rule,
        *,
        by_kind: Mapping[str, Rule] | None = None,
        fallback: Rule | None = None,
        fallback_for: Mapping[str, str] | None = None,
        statistics: int | Interval = 1,
        inverses: int | Interval = 1,
        decay: float = 0.9,
        start_with_mean: bool = True,
        subsample: int = 1,
        sharing: str = "expand",
        max_width: int = MAX_WIDTH,
        dense: bool = True,
    ) -> None:
        self.source = settings.instance("source", source, Source)
        self.rule, self.by_kind, self.fallback = rule, dict(by_kind or {}), fallback
        self.fallback_for = dict(fallback_for or {})
        for each in self.rules():
            if source.provides not in settings.instance("rule", each, Rule).reads:
                raise ValueError(
                    f"{type(each).__name__} works from {' or '.join(sorted(each.reads))}, "
                    f"but {type(source).__name__} provides {source.provides}."
                )
        if source.records and (rowless := [each for each in (rule, *self.by_kind.values()) if not each.reads_rows]):
            raise ValueError(
                f"{type(rowless[0]).__name__} reads no rows, so it is only a fallback here. Give it "
                "`measure_inputs` and `measure_outputs`, or use source=GradientMoments()."
            )
        self.statistics, self.inverses = Interval.of("statistics", statistics), Interval.of("inverses", inverses)
        self.decay, self.start_with_mean = settings.fraction("decay", decay), start_with_mean
        self.subsample = settings.count("subsample", subsample)
        self.sharing = settings.choice("sharing", sharing, ("expand", "reduce"))
        if sharing == "reduce" and source.provides != "probes":
            raise ValueError(f'sharing="reduce" pools Fisher probes, which {type(source).__name__} does not take.')
        self.max_width = settings.count("max_width", max_width)
        self.dense = settings.instance("dense", dense, bool)

    def replace(self, **changes: Any) -> Self:
        """A new estimator with these settings changed. A setting that it lacks goes to each rule that has it."""
        own = {name: changes.pop(name) for name in self.keywords() if name in changes}
        if not changes:
            return super().replace(**own)
        rule, by_kind = own.get("rule", self.rule), own.get("by_kind", self.by_kind) or {}
        known = {name for each in (rule, *by_kind.values()) for name in each.keywords()}
        for name in changes.keys() - known:
            raise TypeError(str(UnknownNameError("part or setting", name, known.union(self.keywords()))))

        def changed(each: Rule) -> Rule:
            theirs = {name: changes[name] for name in each.keywords() if name in changes}
            return each.replace(**theirs) if theirs else each

        rules = {"rule": changed(rule), "by_kind": {kind: changed(each) for kind, each in by_kind.items()}}
        return super().replace(**own | rules)

    def rules(self) -> list[Rule]:
        return [self.rule, self.fallback or Entrywise(), *self.by_kind.values()]

    def block(self, layout: Layout, index: int, reason: str = "", widths: Widths | None = None) -> Block:
        """A new block, which keeps the `widths` that it is given."""
        is_vector = 1 in (layout.inputs, layout.outputs)
        rule = self.by_kind.get(layout.kind, self.rule)
        if not self.source.records and not is_vector:
            reason = self.fallback_for.get(layout.names[0], "")
        if layout.kind == WHOLE if self.source.records else is_vector or reason:
            # A diagonal would miss how a matrix's entries move together, and can be too small by its width.
            rule = self.fallback or (Entrywise() if is_vector else Kronecker())
        is_open = widths is None and not self.dense
        widths = widths or {side: self._widest(rule, layout, side) for side in (INPUTS, OUTPUTS)}
        fitted = rule.fitted(layout, widths[INPUTS] == NO_MATRIX, widths[OUTPUTS] == NO_MATRIX)
        block = Block(layout, fitted, widths, index, reason)
        block.stacks_updates &= not self.source.relates_blocks
        block.awaits_rows = is_open and self._for_rows(block, 0) != widths
        return block

    def widths(self, block: Block, rows: int) -> Widths:
        """Those that the block keeps, if its first batch has so many rows."""
        return self._for_rows(block, rows) if block.awaits_rows else block.widths

    def splits(self, rule: Rule, side: str) -> bool:
        """Whether this side of the rule may be split into diagonal blocks."""
        return takes_blocks(rule) and side in rule.dense_sides()

    def _widest(self, rule: Rule, layout: Layout, side: str) -> int:
        # One-hot rows have a diagonal second moment, so nothing is lost there.
        if side == INPUTS and layout.one_hot and self.sharing == "expand":
            return NO_MATRIX
        size, entries = sizes_of(layout)[side], self.max_width**2
        if not self.splits(rule, side):
            return size if layout.groups * size**2 <= entries else NO_MATRIX
        if not self.dense:
            entries = min(entries, max(SMALL_SIDE, ENTRIES_PER_WEIGHT * layout.groups * layout.outputs * layout.inputs))
        return within_entries(size, _biases(layout, side), entries // layout.groups)

    def _for_rows(self, block: Block, rows: int) -> Widths:
        return block.widths | {
            side: within_rows(size, _biases(block.layout, side), block.widths[side], rows)
            for side, size in sizes_of(block.layout).items()
            if self.splits(block.rule, side)
        }

    def weight(self, block: Block) -> float:
        """The share of the next observation in a block's averages."""
        if block.warm_started:
            return 0.0
        return (1 - self.decay) / (1 - self.decay ** (block.updates + 1) if self.start_with_mean else 1.0)

    def sample(self, block: Block, uses: Sequence[Use], like: Tensor, turn: int) -> Sample:
        """The rows to read. A subsample starts from another example at each `turn`."""
        layout, pooled = block.layout, self.sharing == "reduce"
        examples = min(use.examples for use in uses)
        rows = examples if pooled else sum(use.examples * use.positions for use in uses)
        stride = 1
        # A rare token that went unread would seem to have no curvature, and counting costs next to nothing.
        if self.subsample > 1 and not layout.one_hot:
            plenty = rows // max(4 * FEWEST_ROWS, ROWS_PER_COLUMN * max(layout.inputs, layout.outputs))
            stride = max(1, min(max(self.subsample, plenty), rows // FEWEST_ROWS, examples // FEWEST_EXAMPLES))
        return Sample(layout, uses, like, pooled=pooled, first=turn, stride=_coprime(stride, examples))


def _biases(layout: Layout, side: str) -> int:
    return layout.widths.count(1) if side == INPUTS else 0


def _coprime(stride: int, examples: int) -> int:
    """The next stride that shares no factor with the examples, or the one before if that would halve the rows read.

    Flattened sequences have one example for each token. A stride that shared a factor with their length would read
    the same positions of every sequence.
    """
    return next(each for each in chain(range(stride, 2 * stride), range(stride, 0, -1)) if gcd(each, examples) == 1)
