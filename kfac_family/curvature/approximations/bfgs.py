"""One side's approximate inverse, from secant pairs."""

from abc import abstractmethod

import torch
from torch import Tensor

from kfac_family.core import settings
from kfac_family.curvature.approximations.factors import Cholesky, Factor
from kfac_family.damping.pairs import SecantPair


class PairFactor(Factor, groupwise=True):
    """A side that learns from secant pairs. Its state and the pairs have a first axis of groups."""

    def initial(self, column: Tensor) -> Tensor:
        """The state that stands for the identity, for pairs shaped like `column`."""
        return torch.diag_embed(torch.ones_like(column[..., 0]))

    @abstractmethod
    def update(self, inverse: Tensor, pair: SecantPair, accept: Tensor) -> Tensor:
        """The state after a pair. It must stay as it is where `accept`, (groups, 1, 1), is false."""

    def narrowed(self) -> "PairFactor":
        return LBFGS()


def bfgs_update(inverse: Tensor, pair: SecantPair, accept: Tensor) -> Tensor:
    """(I - rho s y') H (I - rho y s') + rho s s' with rho = 1 / s'y, as the rank-2 update H + s w' + w s'."""
    length = pair.s.abs().amax(1, keepdim=True)
    s, y = pair.s / length, pair.y / length  # the update is the same, and small pairs do not underflow
    h_y, rho = inverse @ y, 1 / (s.mT @ y)
    w = rho * ((rho * (y.mT @ h_y) + 1) / 2 * s - h_y)
    accept = accept & (4 * w).isfinite().all(1, keepdim=True)
    both = torch.where(accept, torch.cat([s, w], dim=2), 0.0)
    return torch.baddbmm(inverse, both, both.flip(2).mT)


class BFGS(PairFactor, groupwise=True):
    """A dense inverse."""

    takes_blocks = True

    def update(self, inverse: Tensor, pair: SecantPair, accept: Tensor) -> Tensor:
        return bfgs_update(inverse, pair, accept)


class LBFGS(PairFactor, groupwise=True):
    """BFGS from the identity over the latest `memory` pairs, in compact form.

    With the pairs as columns of S and Y, R = triu(S'Y), D = diag(R) and Q = S R^-T,

        H = (I - Q Y') (I - Y Q') + Q D Q'.

    The state stacks S', Y' and Q' as (groups, 3, memory, width). Places not yet filled hold zeros.
    """

    def __init__(self, memory: int = 100) -> None:
        self.memory = settings.count("memory", memory)

    def narrowed(self) -> PairFactor:
        return self

    def initial(self, column: Tensor) -> Tensor:
        groups, width, _ = column.shape
        kept = self.memory if width > 1 else 1  # in one dimension the last pair decides
        return column.new_zeros(groups, 3, kept, width)

    def update(self, inverse: Tensor, pair: SecantPair, accept: Tensor) -> Tensor:
        newest = torch.stack(pair, dim=1).mT * (pair.s.mT @ pair.y).rsqrt()[:, None]  # s'y = 1, so D = I
        accept = accept & newest.isfinite().all(1).all(2, keepdim=True)
        pairs = torch.where(accept[:, None], torch.cat([inverse[:, :2, 1:], newest], dim=2), inverse[:, :2])
        s, y = pairs.unbind(1)
        q = torch.linalg.solve_triangular(s @ y.mT, s, upper=True, unitriangular=True)
        return torch.cat([pairs, q[:, None]], dim=1)

    def solve(self, inverse: Tensor, matrix: Tensor) -> Tensor:
        _, y, q = inverse.unbind(1)
        first = q @ matrix
        projected = torch.baddbmm(matrix, y.mT, first, alpha=-1)
        return projected.baddbmm_(q.mT, torch.baddbmm(first, y, projected, alpha=-1))


class HessianAction(Cholesky, groupwise=True):
    """An input side that is inverted once, and then follows A by BFGS on u = H mean(a), v = (A + damping I) u.

    With `stored=False` no A is kept, and v comes from the rows of the mini-batch.
    """

    follows_pairs = takes_blocks = True

    def __init__(self, stored: bool = True) -> None:
        self.stored = stored
