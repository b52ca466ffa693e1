"""The blocks of Muon: an orthogonalised matrix, and Adam for the rest."""

import torch
from torch import Tensor

from kfac_family.core import settings
from kfac_family.core.accumulator import Sums
from kfac_family.curvature.approximations.eigenbasis import DAMPING
from kfac_family.curvature.approximations.kronecker import SQUARES
from kfac_family.curvature.approximations.rule import Rule
from kfac_family.damping.splits import Damping

QUINTIC = 3.4445, -4.7750, 2.0315
ADAM_RMS = 0.2  # about the root mean square of Adam's direction, so that one learning rate serves both
LEAST_NORM = 1e-12


def newton_schulz(matrix: Tensor, iterations: int = 5) -> Tensor:
    """Roughly U V' for each U S V' of (groups, rows, columns). All but the smallest of S end between 0.7 and 1.2."""
    if matrix.shape[1] > matrix.shape[2]:
        return newton_schulz(matrix.mT, iterations).mT
    a, b, c = QUINTIC
    x: Tensor = matrix / torch.linalg.matrix_norm(matrix, keepdim=True).clamp_(min=LEAST_NORM)
    if x.is_cuda and x.dtype is torch.float32:
        x = x.half()  # no entry exceeds a few units, and tensor cores are many times faster
    for _ in range(iterations):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrix.dtype)


class Orthogonalised(Rule, groupwise=True):
    """P = 0.2 sqrt(max(m, n)) U V' for an m x n matrix M = U S V', by Newton-Schulz. It is not linear in M."""

    reads = frozenset({"gradients"})
    reads_rows = False

    def __init__(self, iterations: int = 5) -> None:
        super().__init__()
        self.iterations = settings.count("iterations", iterations)

    def measure_gradient(self, matrix: Tensor) -> Sums:
        return {}

    def apply(self, matrix: Tensor) -> Tensor:
        return newton_schulz(matrix, self.iterations).mul_(ADAM_RMS * max(matrix.shape[1:]) ** 0.5).contiguous()


class RootMeanSquare(Rule, groupwise=True):
    """Adam: P = M / (sqrt(V) + lambda), where V is the running average of the squared gradient."""

    reads = frozenset({"gradients"})
    reads_rows = looks_ahead = False
    damping_tolerance = 1.0

    def measure_gradient(self, matrix: Tensor) -> Sums:
        return {SQUARES: matrix.square()}

    def factorise(self, moments: Sums, damping: Damping) -> Sums:
        return {DAMPING: damping.value.view(1, 1, 1)}

    def apply(self, matrix: Tensor) -> Tensor:
        return matrix / self.moments[SQUARES].sqrt().add_(self.inverses[DAMPING])

    def describe(self) -> str:
        return "Adam"
