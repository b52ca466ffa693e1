"""The K-BFGS block: a Kronecker product whose output side learns from secant pairs."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf

import torch
from torch import Tensor

from kfac_family.core import settings
from kfac_family.core.accumulator import ROWS, Sums
from kfac_family.core.part import saved
from kfac_family.curvature.approximations.bfgs import BFGS, HessianAction, PairFactor, bfgs_update
from kfac_family.curvature.approximations.factors import MomentFactor, diagonal, inverted, measured
from kfac_family.curvature.approximations.kronecker import TwoSided
from kfac_family.curvature.approximations.rule import INPUTS, OUTPUTS, Move, Rule, diagonal_of
from kfac_family.damping.pairs import PowellLM, Repair, SecantPair
from kfac_family.damping.splits import Damping, Split
from kfac_layers import Layout, Rows, Sample
from kfac_layers.blockwise import blockwise, map_blocks, times

MEAN_INPUT, GRADIENT, ACTION = "mean input", "gradient", "action"
VANISHING = "vanishing"  # the squared length under which the sum of g has lost half its digits
UNIT = "unit"
SKIP_THRESHOLD = 1e-4


class SecantKronecker(TwoSided, groupwise=True):
    """The pair is s = the change of mean(z), y = the change of sum(g), each averaged with `decay`.

    The output factor works in the units that the split gives: its initial identity is 1 / unit.
    No eigenvalue exceeds the trace, so a pair that claims a curvature of more than `largest` units for each output
    is skipped. Without that, a run of pairs with s'y < 0 freezes a narrow layer.

    An s or a y that is only rounding is taken as zero, since BFGS ignores a pair's length and would learn the noise.
    With `largest` such a pair is skipped too: before a batch norm, the mean has no curvature but the examples do.

    Each diagonal block of a split side repairs, skips and learns its own part of a pair.
    """

    transient = (*Rule.transient, "last_pairs")
    reads = frozenset({"pairs"})
    learns = takes_blocks = True
    outputs: PairFactor

    before: Sums = saved("batch means", {})  # of the latest batch alone
    learnt: Sums = saved("learnt", {})  # the averaged pair, and the output factor's state
    last_pairs: tuple[SecantPair, SecantPair] | None = None  # as measured and as repaired, for analysis

    def __init__(
        self,
        inputs: MomentFactor | None = None,
        outputs: PairFactor | None = None,
        split: Split | None = None,
        repair: Repair | None = None,
        decay: float = 0.9,
        largest: float | None = None,
    ) -> None:
        super().__init__(inputs or HessianAction(), settings.instance("outputs", outputs or BFGS(), PairFactor), split)
        self.repair = settings.instance("repair", repair or PowellLM(), Repair)
        self.decay = settings.fraction("decay", decay)
        self.largest = None if largest is None else settings.positive("largest", largest)

    @property
    def needs_scale(self) -> bool:
        return self.split.uses_sizes

    def check_damping(self, value: float) -> None:
        if not self.split.uses_sizes and value >= (limit := self.repair.damping_limit):
            raise ValueError(
                f"damping must lie in (0, {limit:g}) for {type(self.repair).__name__}, not {value:g}: "
                "from there on it discards or explodes the secant pair. PowellLM has no such limit."
            )

    def fitted(self, layout: Layout, wide_inputs: bool, wide_outputs: bool) -> Rule:
        rule = super().fitted(layout, wide_inputs, wide_outputs)
        if self.inputs.follows_pairs and not wide_inputs:
            # The updates follow small moves of lambda by themselves, and only a stored A can be inverted again.
            rule.damping_tolerance = 4.0 if self.inputs.stored else inf
        rule.cheap = self.inputs.follows_pairs and wide_inputs  # a diagonal has no BFGS update
        return rule

    @property
    def _acts_on_batch(self) -> bool:
        return not self.inputs.stored

    def measure_inputs(self, inputs: Rows, sample: Sample | None) -> Sums:
        width = self.block_widths.get(INPUTS)
        moment = inputs.squares() if self._acts_on_batch and self.inverses else measured(self.inputs, inputs, width)
        return {INPUTS: moment, MEAN_INPUT: inputs.total()}

    def measure_again(self, sample: Sample) -> Sums:
        width = self.block_widths.get(INPUTS)
        action = {ACTION: sample.inputs().gram_times(self._direction(), width)} if self._acts_on_batch else {}
        return {MEAN_INPUT: sample.input_total(), **action}

    def absorb(self, statistics: Sums, weight: float) -> None:
        self.before = {name: statistics[name] for name in (MEAN_INPUT, GRADIENT, VANISHING)}
        super().absorb({name: value for name, value in statistics.items() if name not in self.before}, weight)

    def factorise(self, moments: Sums, damping: Damping) -> Sums:
        sizes = self.sizes(moments)
        on_inputs, on_outputs = self.split.divide(damping, sizes)
        kept, width = self._acts_on_batch and self.inverses, self.block_widths.get(INPUTS)
        return {
            INPUTS: self.inverses[INPUTS] if kept else inverted(self.inputs, moments[INPUTS], on_inputs, width),
            UNIT: torch.ones_like(sizes.inputs) * self.split.output_unit(on_outputs, sizes),
        }

    def install(self, inverses: Sums) -> None:
        super().install(inverses)
        if not self.learnt:
            zero = inverses[UNIT].new_zeros(self.layout.groups, self.layout.outputs, 1)
            identity = blockwise(self.outputs.initial, self.block_widths.get(OUTPUTS), zero)
            self.learnt = {"s": zero, "y": zero, OUTPUTS: identity}
        if self._acts_on_batch:
            self.moments = self.moments | {INPUTS: diagonal(self.moments[INPUTS]).clone()}

    def apply(self, matrix: Tensor) -> Tensor:
        half = self.inputs.solve(self.inverses[INPUTS], matrix.mT).mT
        return self.outputs.solve(self.learnt[OUTPUTS], half).div_(self.inverses[UNIT])

    def learn(self, after: Sums, move: Move, damping: Damping) -> dict[str, Tensor]:
        on_inputs, on_outputs = self.split.divide(damping, self.sizes(self.moments))
        # z = W a, so the outputs need not be kept, and nothing large cancels.
        mean = after[MEAN_INPUT]
        s = move.change_times(mean) + move.weights_times(mean - self.before[MEAN_INPUT])
        y = after[GRADIENT] - self.before[GRADIENT]
        no_s, no_y = self._inputs_cancel(mean), self._gradients_cancel(after, y)
        pair = SecantPair(s.masked_fill(no_s, 0.0), y.masked_fill(no_y, 0.0))
        events = self._learn_outputs(pair, no_s | no_y, on_outputs)
        if self.inputs.follows_pairs:
            u = self._direction()
            v = (times(self.moments[INPUTS], u) if self.inputs.stored else after[ACTION]) + on_inputs * u
            inverse, accept = map_blocks(_updated_inputs, self.inverses[INPUTS], u, v, self.before[MEAN_INPUT], ~no_s)
            self.inverses = self.inverses | {INPUTS: inverse}
            events["input_pairs_skipped"] = ~accept
        return events

    def secant_state(self) -> tuple[Sequence[SecantPair], Callable[[Tensor], Tensor]]:
        if not self.learnt:
            return super().secant_state()
        return self.last_pairs or (), partial(self.outputs.solve, self.learnt[OUTPUTS])

    def _side_inverse(self, side: str) -> Tensor:
        if side == INPUTS:
            return super()._side_inverse(side)
        return self.outputs.solve(self.learnt[OUTPUTS], self._identity(side)) / self.inverses[UNIT]

    def _inputs_cancel(self, mean: Tensor) -> Tensor:
        """Whether the mean of every input has lost half its digits, before the step and after it."""
        squared = mean.square().addcmul_(self.before[MEAN_INPUT], self.before[MEAN_INPUT])
        return (squared <= torch.finfo(mean.dtype).eps * diagonal_of(self.moments, INPUTS)).all(1, keepdim=True)

    def _gradients_cancel(self, after: Sums, y: Tensor) -> Tensor:
        """Whether both sums of g vanish, or differ by no more than eps sqrt(rows) |g|, which bounds eps sum|g|.

        Half the digits are allowed for the first, because the rows of a normalised layer are differences themselves.
        """
        level = after[VANISHING] + self.before[VANISHING]
        both = torch.cat([after[GRADIENT], self.before[GRADIENT]], dim=1)
        return (both.mT @ both <= level) | (y.mT @ y <= torch.finfo(y.dtype).eps * after[ROWS] * level)

    def _learn_outputs(self, new: SecantPair, vanished: Tensor, damping: Tensor) -> dict[str, Tensor]:
        finite = (new.s + new.y).isfinite().all(1, keepdim=True)
        s, y = (
            torch.where(finite, torch.lerp(self.learnt[name], value, 1 - self.decay), self.learnt[name])
            for name, value in new._asdict().items()
        )
        unit, usable = self.inverses[UNIT], finite if self.largest is None else finite & ~vanished
        averaged = SecantPair(s, y / unit)
        arguments = self.learnt[OUTPUTS], *averaged, self.before[GRADIENT] / unit, damping / unit, usable
        is_split = OUTPUTS in self.block_widths
        inverse, pair, events = map_blocks(self._updated, *arguments) if is_split else self._updated(*arguments)
        self.learnt, self.last_pairs = {"s": s, "y": y, OUTPUTS: inverse}, (averaged, pair)
        return events

    def _updated(
        self, inverse: Tensor, s: Tensor, y: Tensor, gradient: Tensor, damping: Tensor, usable: Tensor
    ) -> tuple[Tensor, SecantPair, dict[str, Tensor]]:
        """The output factor's state after a pair, the pair as repaired, and the events."""
        pair, fired = self.repair.repair(SecantPair(s, y), self.outputs.solve(inverse, y), damping)
        accept = usable & _informative(pair, gradient)
        if self.largest is not None:
            accept &= pair.y.mT @ pair.y <= self.largest * self.layout.outputs * (pair.s.mT @ pair.y)
        events = {**fired, "pairs": torch.ones_like(accept), "pairs_skipped": ~accept}
        return self.outputs.update(inverse, pair, accept), pair, events

    def _direction(self) -> Tensor:
        return times(self.inverses[INPUTS], self.before[MEAN_INPUT])


def _updated_inputs(inverse: Tensor, u: Tensor, v: Tensor, mean: Tensor, usable: Tensor) -> tuple[Tensor, Tensor]:
    pair = SecantPair(u, v)
    accept = _informative(pair, mean) & usable
    return bfgs_update(inverse, pair, accept), accept


def _informative(pair: SecantPair, mean: Tensor) -> Tensor:
    """The authors' skip rule. It is false for a pair that is not finite."""
    return pair.s.mT @ pair.y > SKIP_THRESHOLD * (pair.s.mT @ pair.s) * (mean.mT @ mean).sqrt()
