"""Recurrent blocks whose per-step gradients are modelled as a first-order autoregression."""

from abc import abstractmethod

import torch
from torch import Tensor

from kfac_family.core import settings
from kfac_family.core.accumulator import Sums
from kfac_family.curvature.approximations.eigenbasis import SCALES, rotate
from kfac_family.curvature.approximations.factors import Eigen, eigh
from kfac_family.curvature.approximations.kronecker import Kronecker
from kfac_family.curvature.approximations.rule import INPUTS, OUTPUTS, Rule
from kfac_family.damping.splits import Damping, Split, TraceRatio
from kfac_layers import Layout, Rows, Sample
from kfac_layers.blockwise import blockwise, map_blocks, times

SIDES = (INPUTS, OUTPUTS)
LAGS = "lags"
MAX_LENGTH = 1024  # longer sequences are weighted as if they had this length
MAX_CORRELATION = 1 - 1e-6


def lagged(rows: Rows, block_width: int | None) -> Tensor:
    """The sum of x_(t+1) x_t'."""
    pairs = ((chunk[:, :, 1:].flatten(1, 2).mT, chunk[:, :, :-1].flatten(1, 2).mT) for chunk in rows)
    return sum(blockwise(lambda later, x: later @ x.mT, block_width, *pair) for pair in pairs)  # type: ignore[return-value]


class TimeSeries(Rule):
    """With R = (C0 + damping)^-1/2 for each side, the lag-one correlation is Psi = R C1 R."""

    reads = frozenset({"probes"})
    sums_positions = True

    def __init__(self, split: Split | None = None) -> None:
        super().__init__()
        self.split = settings.instance("split", split or TraceRatio(), Split)

    def dense_sides(self) -> list[str]:
        return list(SIDES)

    def fitted(self, layout: Layout, wide_inputs: bool, wide_outputs: bool) -> Rule:
        if wide_inputs or wide_outputs:
            return Kronecker(split=self.split).fitted(layout, wide_inputs, wide_outputs)
        return self.copied(layout)

    def measure_inputs(self, inputs: Rows, sample: Sample | None) -> Sums:
        return self._measure(INPUTS, inputs)

    def measure_outputs(self, inputs: Rows, outputs: Rows) -> Sums:
        return self._measure(OUTPUTS, outputs)

    def _measure(self, side: str, rows: Rows) -> Sums:
        width = self.block_widths.get(side)
        return {side: rows.gram(width), f"lagged {side}": lagged(rows, width)}

    def factorise(self, moments: Sums, damping: Damping) -> Sums:
        shares = self.split.divide(damping, self.sizes(moments))
        roots = {
            side: map_blocks(Eigen(0.5).invert, moments[side], share) for side, share in zip(SIDES, shares, strict=True)
        }
        return self.invert(
            roots, {side: times(times(root, moments[f"lagged {side}"]), root) for side, root in roots.items()}, moments
        )

    @abstractmethod
    def invert(self, roots: Sums, correlations: Sums, moments: Sums) -> Sums: ...


class SymmetricSeries(TimeSeries):
    """Exact for the sequences' own lengths, once each C1 is made symmetric."""

    takes_blocks = True

    def measure_inputs(self, inputs: Rows, sample: Sample | None) -> Sums:
        assert sample is not None
        lengths = sample.lengths().to(sample.like.dtype).unsqueeze(1)
        capped = lengths.clamp(min=1, max=MAX_LENGTH)
        lags = torch.arange(1, MAX_LENGTH, device=lengths.device)
        # Entry k - 1 counts the pairs of steps that lie k apart.
        return super().measure_inputs(inputs, sample) | {LAGS: ((capped - lags).clamp(min=0) * lengths / capped).sum(0)}

    def invert(self, roots: Sums, correlations: Sums, moments: Sums) -> Sums:
        values, bases = {}, {}
        for side, psi in correlations.items():
            values[side], vectors = eigh(map_blocks(lambda blocks: (blocks + blocks.mT) / 2, psi))
            bases[side] = times(roots[side], vectors)
        x = (values[OUTPUTS] * values[INPUTS].mT).clamp(-MAX_CORRELATION, MAX_CORRELATION)
        series = torch.zeros_like(x)
        for share in moments[LAGS][: int(moments[LAGS].count_nonzero())].flip(0):
            series.add_(share).mul_(x)  # Horner's rule, which unlike the closed form is stable near x = 1
        return {**bases, SCALES: 1 + 2 * series}

    def apply(self, matrix: Tensor) -> Tensor:
        return rotate(rotate(matrix, self.inverses) / self.inverses[SCALES], self.inverses, back=True)


class LongSeries(TimeSeries):
    """Exact in the limit of long sequences, with C1 as it is."""

    takes_blocks = True

    def invert(self, roots: Sums, correlations: Sums, moments: Sums) -> Sums:
        values: Sums = {}
        result: Sums = {}
        for side, psi in correlations.items():
            values[side], vectors = eigh(times(psi, psi, transposed=True))
            result |= {side: times(roots[side], vectors), f"lagged {side}": times(times(roots[side], psi), vectors)}
        products = values[OUTPUTS] * values[INPUTS].mT
        return {**result, SCALES: 1 - products.clamp(0, MAX_CORRELATION)}

    def apply(self, matrix: Tensor) -> Tensor:
        now, lag = self.inverses, {side: self.inverses[f"lagged {side}"] for side in SIDES}
        scaled = (rotate(matrix, now) - rotate(matrix, lag)) / now[SCALES]
        return rotate(scaled, now, back=True) - rotate(scaled, lag, back=True)
