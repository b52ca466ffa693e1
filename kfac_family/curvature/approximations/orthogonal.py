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
BFLOAT16_FROM = 128  # a CPU gains nothing on a narrower matrix


def newton_schulz(matrix: Tensor, iterations: int = 5, half_precision: bool = False) -> Tensor:
    """Roughly U V' for each U S V' of (groups, rows, columns). All but the smallest of S end between 0.7 and 1.2."""
    if matrix.shape[1] > matrix.shape[2]:
        return newton_schulz(matrix.mT, iterations, half_precision).mT
    a, b, c = QUINTIC
    x: Tensor = matrix / torch.linalg.matrix_norm(matrix, keepdim=True).clamp_(min=LEAST_NORM)
    if half_precision and x.dtype is torch.float32:
        x = x.to(_fastest_dtype(x))
    for _ in range(iterations):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrix.dtype)


def _fastest_dtype(x: Tensor) -> torch.dtype:
    if x.is_cuda:
        return torch.float16  # finer than bfloat16, and no entry exceeds a few units
    # Where bfloat16 is emulated, it is very slow.
    native = hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get("avx512_bf16")
    return torch.bfloat16 if x.is_cpu and native and x.shape[1] >= BFLOAT16_FROM else x.dtype


class Orthogonalised(Rule, groupwise=True):
    """P = 0.2 sqrt(max(m, n)) U V' for an m x n matrix M = U S V', by Newton-Schulz. It is not linear in M.

    With `half_precision`, float32 is iterated in 16 bits where the device is faster at that.
    """

    reads = frozenset({"gradients"})

    def __init__(self, iterations: int = 5, half_precision: bool = True) -> None:
        super().__init__()
        self.iterations = settings.count("iterations", iterations)
        self.half_precision = settings.instance("half_precision", half_precision, bool)

    def measure_gradient(self, matrix: Tensor) -> Sums:
        return {}

    def apply(self, matrix: Tensor) -> Tensor:
        orthogonal = newton_schulz(matrix, self.iterations, self.half_precision)
        return orthogonal.mul_(ADAM_RMS * max(matrix.shape[1:]) ** 0.5).contiguous()


class RootMeanSquare(Rule, groupwise=True):
    """Adam: P = M / (sqrt(V) + lambda), where V is the running average of the squared gradient."""

    reads = frozenset({"gradients"})
    looks_ahead = False
    damping_tolerance = 1.0

    def measure_gradient(self, matrix: Tensor) -> Sums:
        return {SQUARES: matrix.square()}

    def factorise(self, moments: Sums, damping: Damping) -> Sums:
        return {DAMPING: damping.value.view(1, 1, 1)}

    def apply(self, matrix: Tensor) -> Tensor:
        return matrix / self.moments[SQUARES].sqrt().add_(self.inverses[DAMPING])

    def describe(self) -> str:
        return "Adam"
