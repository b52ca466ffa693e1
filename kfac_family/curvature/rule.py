"""How one block turns statistics into an approximate inverse."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from copy import deepcopy
from typing import ClassVar, Self

from torch import Tensor

from kfac_family.curvature.factors import mean_eigenvalue
from kfac_family.damping.splits import Damping, Sizes
from kfac_family.part import Part
from kfac_family.tally import ROWS, Sums
from kfac_layers import Layout, Rows, Sample

INPUTS, OUTPUTS, EXAMPLES = "inputs", "outputs", "examples"


class Rule(Part, ABC):
    """The rule given to an estimator is a pattern: each block gets a copy from `fitted`."""

    transient: ClassVar[tuple[str, ...]] = ("layout",)
    reads = frozenset({"probes", "gradients"})  # the kinds of source that it can work from
    sums_positions = False  # whether it combines an example's positions before squaring
    cheap = False  # whether it is factorised whenever it has new statistics
    damping_tolerance = 1.1  # lambda may move by this factor before the block is factorised out of turn
    applied_from: ClassVar[tuple[str, ...]] = ()  # the attributes that `apply` reads, if blocks may be stacked
    absorbed_into: ClassVar[tuple[str, ...]] = ("moments",)  # those that `absorb` reads and replaces
    layout: Layout

    def __init__(self) -> None:
        self.moments: Sums = {}  # running averages of what was measured
        self.inverses: Sums = {}  # what `factorise` returned

    def stage(self) -> Hashable:
        """Blocks are stacked only with those at the same stage."""
        return bool(self.inverses)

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

    def absorb(self, statistics: Sums, weight: float) -> None:
        """Move the running averages towards new statistics, whose memory they take over."""
        old = self.moments
        self.moments = old | {
            name: new.lerp_(old[name], 1 - weight) if name in old else new for name, new in statistics.items()
        }

    def sizes(self, moments: Sums) -> Sizes:
        positions = moments[ROWS] / moments[EXAMPLES] if EXAMPLES in moments else 1.0
        return Sizes(mean_eigenvalue(moments[INPUTS]), mean_eigenvalue(moments[OUTPUTS]), positions)

    def trace(self) -> Tensor:
        """The trace of the block's undamped curvature."""
        return self.traces().sum()

    def traces(self) -> Tensor:
        """Terms that add up to it, with a first axis of groups."""
        sizes = self.sizes(self.moments)
        return sizes.inputs * sizes.outputs * (self.layout.inputs * self.layout.outputs)

    @abstractmethod
    def factorise(self, moments: Sums, damping: Damping) -> Sums:
        """What `apply` needs. This changes nothing, so that it can be retried or left to another rank."""

    def install(self, inverses: Sums) -> None:
        self.inverses = inverses

    @abstractmethod
    def apply(self, matrix: Tensor) -> Tensor:
        """The approximate inverse times a gradient, both (groups, outputs, inputs)."""

    def describe(self) -> str:
        return type(self).__name__
