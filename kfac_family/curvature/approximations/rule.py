"""How one block turns statistics into an approximate inverse."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import deepcopy
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor

from kfac_family.core import settings
from kfac_family.core.accumulator import ROWS, Sums
from kfac_family.core.part import Part, saved
from kfac_family.curvature.approximations.factors import diagonal
from kfac_family.damping.pairs import SecantPair
from kfac_family.damping.splits import Damping, Sizes
from kfac_layers import Layout, Rows, Sample
from kfac_layers.blockwise import to_dense

INPUTS, OUTPUTS, EXAMPLES = "inputs", "outputs", "example count"
DIAGONALS = {INPUTS: "diagonal of A", OUTPUTS: "diagonal of G"}

type Inverses = Any  # tensors, in dicts or tuples


class Move(NamedTuple):
    """A block's weights W before a change dW, each as its product with columns (groups, inputs, 1)."""

    weights_times: Callable[[Tensor], Tensor]
    change_times: Callable[[Tensor], Tensor]


class Rule(Part, ABC, groupwise=True):
    """The rule given to an estimator is a pattern: each block gets a copy from `fitted`.

    A rule names its statistics as it likes, and may have none. Unless it keeps A and G themselves, under "inputs" and
    "outputs", their diagonals are added to its `moments`, for relative damping and for `sizes`.
    """

    transient: ClassVar[tuple[str, ...]] = ("layout", "block_widths")
    reads = frozenset({"probes", "gradients"})  # the kinds of source that it can work from
    sums_positions = False  # whether it combines an example's positions before squaring
    cheap = False  # whether it is factorised whenever it has new statistics
    learns = False  # whether it has `measure_again` and `learn`, for a source that replays the batch
    looks_ahead = True  # whether `Nesterov` does so for its blocks
    damping_tolerance = 1.1  # lambda may move by this factor before the block is factorised out of turn
    takes_blocks = False  # whether its `dense_sides` may be split into diagonal blocks. Each subclass must say so anew
    layout: Layout
    block_widths: Mapping[str, int] = {}  # of the sides that are split, whose moments are (groups, width, block width)

    moments: Sums = saved("moments", {})  # running averages of what was measured
    inverses: Sums = saved("inverses", {})  # what `factorise` returned, which need not be a dict

    @property
    def reads_rows(self) -> bool:
        """A rule that has only its own `measure_gradient` suits no layer whose rows are recorded."""
        kind = type(self)
        own_sides = (kind.measure_inputs, kind.measure_outputs) != (Rule.measure_inputs, Rule.measure_outputs)
        return own_sides or kind.measure_gradient is Rule.measure_gradient

    @property
    def needs_scale(self) -> bool:
        """Whether it depends on the overall size of the curvature, which secant pairs do not tell."""
        return True

    def check_damping(self, value: float) -> None:
        """Raise if it cannot work with this fixed lambda."""

    def stage(self) -> Hashable:
        """Blocks are stacked only with those at the same stage."""
        return None

    def dense_sides(self) -> list[str]:
        """The sides on which it is known to keep square matrices, for the estimate of its memory."""
        return []

    def fitted(self, layout: Layout, wide_inputs: bool, wide_outputs: bool) -> "Rule":
        """A copy for one block. A wide side must not get a dense matrix."""
        return self.copied(layout)

    def copied(self, layout: Layout) -> Self:
        rule = deepcopy(self)
        rule.layout = layout
        return rule

    def measure_inputs(self, inputs: Rows, sample: Sample | None) -> Sums:
        """Sums over the rows `a`, which will be divided by their number."""
        return {}

    def measure_outputs(self, inputs: Rows, outputs: Rows) -> Sums:
        """Sums over the rows `g` of one probe, which will be added up over the probes."""
        return {}

    def measure_gradient(self, matrix: Tensor) -> Sums:
        """Statistics of a whole gradient (groups, outputs, inputs). By default `a` are its rows, `g` its columns."""
        inputs, outputs = sides_of(self, matrix)
        return inputs | outputs

    def measure_again(self, sample: Sample) -> Sums:
        """Sums over the rows `a` of a replay."""
        return {}

    def absorb(self, statistics: Sums, weight: float) -> None:
        """Move the running averages towards new statistics, whose memory they take over."""
        old = self.moments
        self.moments = old | {
            name: new.lerp_(old[name], 1 - weight) if name in old else new for name, new in statistics.items()
        }

    def sizes(self, moments: Sums) -> Sizes:
        """What a `Split` needs."""
        inputs, outputs = (diagonal_of(moments, side).mean(1, keepdim=True) for side in (INPUTS, OUTPUTS))
        positions = moments[ROWS] / moments[EXAMPLES] if EXAMPLES in moments else 1.0
        inputs_per_row = self.layout.inputs / moments[ROWS].clamp(min=1) if ROWS in moments else None
        return Sizes(inputs, outputs, positions, inputs_per_row)

    def trace(self) -> Tensor:
        """The trace of the block's undamped curvature."""
        return self.traces().sum()

    def traces(self) -> Tensor:
        """Terms that add up to it, with a first axis of groups."""
        sizes = self.sizes(self.moments)
        return sizes.inputs * sizes.outputs * (self.layout.inputs * self.layout.outputs)

    def factorise(self, moments: Sums, damping: Damping) -> Inverses:
        """What `apply` needs, if anything. This changes nothing, so that it can be retried or left to another rank."""
        return {}

    def install(self, inverses: Inverses) -> None:
        self.inverses = inverses

    @abstractmethod
    def apply(self, matrix: Tensor) -> Tensor:
        """The approximate inverse times a gradient, both (groups, outputs, inputs)."""

    def learn(self, after: Sums, move: Move, damping: Damping) -> dict[str, Tensor]:
        """Learn from what a replay saw after the weights moved. Return events to count."""
        return {}

    def describe(self) -> str:
        return type(self).__name__

    # What a rule can show of itself. No step calls these.

    def second_moment(self, side: str) -> Tensor | None:
        """The running A for "inputs" or G for "outputs", or its diagonal as a column. None if it keeps a sketch."""
        if DIAGONALS[side] in self.moments or (moment := self.moments.get(side)) is None:
            return None
        return to_dense(moment) if side in self.block_widths and moment.shape[-1] > 1 else moment

    def side_inverses(self) -> Sums:
        """If `apply` is H_g M H_a: these matrices, under "outputs" and "inputs"."""
        return {}

    def side_dampings(self, damping: Damping) -> Sums:
        """For the same sides, the multiple of the identity that each gets before it is inverted."""
        return {}

    def eigenbases(self) -> Sums:
        """By side, the orthonormal columns in whose basis `apply` only scales entries. A side left out is unrotated."""
        return {}

    def secant_state(self) -> tuple[Sequence[SecantPair], Callable[[Tensor], Tensor]]:
        """The latest pair, as measured and as repaired, and products with the H that the next pair will update."""
        return (), Tensor.clone


def diagonal_of(moments: Sums, side: str) -> Tensor:
    """The diagonal of A or of G, as (groups, width, 1)."""
    if DIAGONALS[side] in moments:
        return moments[DIAGONALS[side]]
    if side not in moments:
        raise LookupError(
            f"The size of a block's {side} is needed, for relative damping or for a split, but its rule has kept only "
            f"{sorted(moments)}. Measure with `block.add_{side}` in the source, or give the rule its own `traces`."
        )
    return diagonal(moments[side])


def with_diagonal(rule: Rule, sums: Sums, side: str, rows: Rows) -> Sums:
    """What a rule measured on one side, with the diagonal of the rows' second moment where that is missed."""
    if not isinstance(sums, dict) or not all(isinstance(each, Tensor) for each in sums.values()):
        raise TypeError(
            f"{rule.describe()} measured {settings.sketch(sums)} on its {side}. A rule's statistics are a dict from "
            "names to tensors, and a factor's are one tensor."
        )
    known = rows.gave_second_moment(sums[side]) if side in sums else not rule.needs_scale
    return sums if known else sums | {DIAGONALS[side]: rows.squares()}


def sides_of(rule: Rule, matrix: Tensor) -> tuple[Sums, Sums]:
    """What a rule measures on the rows of a gradient, and on its columns."""
    inputs, outputs = Rows.of(matrix), Rows.of(matrix.mT)
    return (
        with_diagonal(rule, rule.measure_inputs(inputs, None), INPUTS, inputs),
        with_diagonal(rule, rule.measure_outputs(inputs, outputs), OUTPUTS, outputs),
    )
