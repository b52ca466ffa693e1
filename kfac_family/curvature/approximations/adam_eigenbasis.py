"""The block of SOAP."""

from collections.abc import Hashable

import torch
from torch import Tensor

from kfac_family.core import settings
from kfac_family.core.accumulator import Sums
from kfac_family.core.part import saved
from kfac_family.curvature.approximations.eigenbasis import DAMPING, SCALES, Eigenbasis, rotate
from kfac_family.curvature.approximations.factors import diagonal, eigenpairs
from kfac_family.curvature.approximations.rule import INPUTS, OUTPUTS
from kfac_family.damping.splits import Damping
from kfac_layers.blockwise import block_starts, map_blocks, to_dense

GRADIENT_MATRIX = "gradient matrix"


class AdamEigenbasis(Eigenbasis, groupwise=True):
    """SOAP: Adam's second moment, kept in the eigenbasis of the earlier gradients.

    The first gradient only sets the basis. Later bases come from one step of QR iteration.
    """

    reads = frozenset({"gradients"})
    takes_blocks = True

    bases: Sums = saved("bases", {})
    variance: Sums = saved("variance", {})
    updates: int = saved("updates", 0)

    def __init__(self, decay: float = 0.95, rotated: bool = True) -> None:
        super().__init__()
        self.dense = self.dense if rotated else []
        self.decay = settings.fraction("decay", decay)

    @property
    def rotated(self) -> bool:
        return bool(self.dense)

    def stage(self) -> Hashable:
        return self.updates, len(self.inverses)

    def measure_gradient(self, matrix: Tensor) -> Sums:
        if not self.dense:  # Adam itself has no use for the sides
            return {GRADIENT_MATRIX: matrix}
        return super().measure_gradient(matrix) | {GRADIENT_MATRIX: matrix}

    def absorb(self, statistics: Sums, weight: float) -> None:
        if self.inverses:
            self._adopt_bases()
            squared = rotate(statistics[GRADIENT_MATRIX], self.bases).square()
            old = self.variance[SCALES] if self.variance else torch.zeros_like(squared)
            self.variance, self.updates = {SCALES: torch.lerp(old, squared, 1 - self.decay)}, self.updates + 1
        else:  # the averages start from zero
            statistics = {side: statistics[side] * (1 - self.decay) for side in self.dense}
        super().absorb({side: statistics[side] for side in self.dense}, weight)

    def _adopt_bases(self) -> None:
        for side, axis in ((OUTPUTS, 1), (INPUTS, 2)):
            if side in self.inverses:
                self.bases = self.bases | {side: self.inverses[side]}
            if self.variance and f"{side} order" in self.inverses:
                order = self.inverses[f"{side} order"].long().movedim(2, axis)
                self.variance = {SCALES: self.variance[SCALES].gather(axis, order.expand_as(self.variance[SCALES]))}
        self.inverses = {DAMPING: self.inverses[DAMPING]}

    def trace(self) -> Tensor:
        return diagonal(next(iter(self.moments.values()))).sum()  # L and R have the same; a wide side has no moment

    def factorise(self, moments: Sums, damping: Damping) -> Sums:
        result = {DAMPING: damping.value.view(1, 1, 1)}
        for side in self.dense:
            if side not in self.bases:
                result[side] = map_blocks(lambda moment: eigenpairs(moment)[1].flip(2), moments[side])
                continue
            basis, order = map_blocks(_iterated, moments[side], self.bases[side].to(moments[side].dtype))
            result |= {side: basis, f"{side} order": (block_starts(basis) + order).mT.to(basis.dtype)}
        return result

    def eigenbases(self) -> Sums:
        return {side: to_dense(basis) for side, basis in self.bases.items()}

    def apply(self, matrix: Tensor) -> Tensor:
        if not self.variance:
            return torch.zeros_like(matrix)
        root = (self.variance[SCALES].sqrt() + self.inverses[DAMPING]) / (1 - self.decay**self.updates) ** 0.5
        return rotate(rotate(matrix, self.bases) / root, self.bases, back=True)


def _iterated(moment: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """The next basis, by falling eigenvalue, and a column of the places that its vectors had."""
    basis = basis[..., : basis.shape[1]]
    product = moment @ basis
    order = (basis * product).sum(1, keepdim=True).argsort(descending=True)
    return torch.linalg.qr(product.gather(2, order.expand_as(product))).Q, order.mT
