"""The block of KL-Shampoo."""

import torch
from torch import Tensor

from kfac_family.core.accumulator import Sums
from kfac_family.curvature.approximations.adam_eigenbasis import GRADIENT_MATRIX
from kfac_family.curvature.approximations.eigenbasis import DAMPING, Eigenbasis, rotate
from kfac_family.curvature.approximations.rule import INPUTS, OUTPUTS
from kfac_family.damping.splits import Damping
from kfac_layers.blockwise import blockwise, map_blocks, right_times, times

VALUES = {OUTPUTS: "output eigenvalues", INPUTS: "input eigenvalues"}
LEAST, LEAST_SHARE = 1e-12, 1e-5  # of an eigenvalue, and as a share of its side's mean
LEAP = 1e3


class KLEigenbasis(Eigenbasis, groupwise=True):
    """KL-Shampoo: each side is fitted to the gradient D whitened by the other.

    L averages D R^-1 D' / n, and R averages D' L^-1 D / m. Their eigenvalues l and r move with every gradient, and
    their bases by one step of QR iteration at each factorisation. P = Q_L [(Q_L' M Q_R) / (sqrt(l r') + lambda)] Q_R'.
    """

    reads = frozenset({"gradients"})
    takes_blocks = True

    def measure_gradient(self, matrix: Tensor) -> Sums:
        return {GRADIENT_MATRIX: matrix}

    def absorb(self, statistics: Sums, weight: float) -> None:
        gradient, bases = statistics[GRADIENT_MATRIX], self.inverses
        old = self.moments or self._start(gradient)
        # The sides would each take up the whole of a leap in size, and their product would then be far too large.
        leap = _mean(gradient.square()).sqrt() / _mean(old[VALUES[OUTPUTS]]).sqrt() / _mean(old[VALUES[INPUTS]]).sqrt()
        growth = torch.where(leap > LEAP**0.5, leap, 1.0)
        self.moments, new = {name: moment * growth for name, moment in old.items()}, {}
        for side, other, rows in ((OUTPUTS, INPUTS, gradient), (INPUTS, OUTPUTS, gradient.mT)):
            scales = (self.moments[VALUES[other]].mT * rows.shape[2]).rsqrt()
            whitened = (right_times(rows, bases[other]) if other in bases else rows) * scales
            rotated = times(bases[side], whitened, transposed=True) if side in bases else whitened
            new[VALUES[side]] = rotated.square().sum(2, keepdim=True)
            if side in self.dense:
                new[side] = blockwise(lambda x: x @ x.mT, self.block_widths.get(side), whitened)
        super().absorb(new, weight)
        for values in (self.moments[name] for name in VALUES.values()):
            # Or a direction that the gradients have missed would magnify rounding, and later swamp the other side.
            values.clamp_(min=(LEAST_SHARE * _mean(values)).clamp_(min=LEAST))

    def _start(self, gradient: Tensor) -> Sums:
        """Multiples of the identity, so small that the first gradient is a leap and sets their size."""
        widths = {OUTPUTS: gradient.shape[1], INPUTS: gradient.shape[2]}
        values = {VALUES[side]: gradient.new_full((len(gradient), width, 1), LEAST) for side, width in widths.items()}
        return values | {
            side: blockwise(lambda x: x.squeeze(2).diag_embed(), self.block_widths.get(side), values[VALUES[side]])
            for side in self.dense
        }

    def factorise(self, moments: Sums, damping: Damping) -> Sums:
        result = {DAMPING: damping.value.view(1, 1, 1)}
        for side in self.dense:
            moment = moments[side]
            product = times(moment, self.inverses[side].to(moment)) if self.inverses else moment
            result[side] = map_blocks(lambda blocks: torch.linalg.qr(blocks).Q, product)
        return result

    def apply(self, matrix: Tensor) -> Tensor:
        outputs, inputs = (self.moments[name].sqrt() for name in VALUES.values())
        roots = torch.addcmul(self.inverses[DAMPING], outputs, inputs.mT)
        return rotate(rotate(matrix, self.inverses) / roots, self.inverses, back=True)


def _mean(tensor: Tensor) -> Tensor:
    return tensor.mean((1, 2), keepdim=True)
