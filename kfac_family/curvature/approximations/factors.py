"""One side's approximate inverse, from a second moment of its rows.

Every tensor has a first axis of groups. A factor keeps no state: it is handed what it returned.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from kfac_family.core import settings
from kfac_family.core.part import Part
from kfac_layers import Rows
from kfac_layers.blockwise import diagonal_places, map_blocks, times


class Factor(Part, ABC, groupwise=True):
    """One side of a Kronecker product."""

    is_diagonal = False  # whether `solve` only scales rows, so that nobody need make it dense
    takes_blocks = False  # whether a side's diagonal blocks may be its groups. Each subclass must say so anew

    def solve(self, inverse: Tensor, matrix: Tensor) -> Tensor:
        """The symmetric approximate inverse times a matrix (groups, width, k)."""
        if not isinstance(inverse, Tensor):
            raise TypeError(f"{type(self).__name__} returned {settings.sketch(inverse)}, so it needs its own `solve`.")
        return times(inverse, matrix)

    @abstractmethod
    def narrowed(self) -> "Factor":
        """The factor for a side that is too wide for a dense matrix, and is not split into blocks."""


class MomentFactor(Factor, groupwise=True):
    """A side that inverts a damped second moment. Every tensor has a first axis of groups."""

    power = 1.0
    follows_pairs = False  # whether a `SecantKronecker` updates its inverse by BFGS, between inversions
    stored = True  # whether its moment is kept once it has been inverted

    def measure(self, rows: Rows) -> Tensor:
        """A sum over the rows. Its average over chunks, ranks and steps is the `moment` that gets inverted."""
        return rows.gram()

    @abstractmethod
    def invert(self, moment: Tensor, damping: Tensor) -> Tensor:
        """What `solve` needs: a tensor, or a tuple of them. A result that is not finite is a failure, and retried."""

    def narrowed(self) -> "MomentFactor":
        return Diagonal(self.power)


class Cholesky(MomentFactor, groupwise=True):
    """(moment + damping I)^-1."""

    takes_blocks = True

    def invert(self, moment: Tensor, damping: Tensor) -> Tensor:
        damped = moment.clone()
        diagonal(damped).add_(damping)
        if damped.shape[-1] == 1:
            return damped.reciprocal_()
        root, failed = torch.linalg.cholesky_ex(damped)
        failed = (failed != 0).view(-1, 1, 1)
        diagonal(root).masked_fill_(failed, torch.nan)
        if root.is_cpu:
            return torch.cholesky_inverse(root).mT  # it comes in column-major order, and is symmetric
        # On an accelerator that function makes the host wait, once for each factor.
        identity = torch.eye(root.shape[-1], dtype=root.dtype, device=root.device)
        half: Tensor = torch.linalg.solve_triangular(root, identity, upper=False)
        return half.mT @ half


class Eigen(MomentFactor, groupwise=True):
    """(moment + damping I)^-power."""

    takes_blocks = True

    def __init__(self, power: float = 1.0) -> None:
        self.power = settings.positive("power", power)

    def invert(self, moment: Tensor, damping: Tensor) -> Tensor:
        values, basis = eigenpairs(moment)
        # Eigenvalues under the rounding error of the largest are noise, which a tiny damping would magnify.
        values = values.clamp(min=values.amax(1, keepdim=True) * torch.finfo(values.dtype).eps)
        return basis * (values + damping).pow(-self.power).mT @ basis.mT


class Diagonal(MomentFactor, groupwise=True):
    """(diag(moment) + damping I)^-power."""

    is_diagonal = True

    def __init__(self, power: float = 1.0) -> None:
        self.power = settings.positive("power", power)

    def measure(self, rows: Rows) -> Tensor:
        return rows.squares()

    def invert(self, moment: Tensor, damping: Tensor) -> Tensor:
        return (moment + damping).pow(-self.power)

    def solve(self, inverse: Tensor, matrix: Tensor) -> Tensor:
        return inverse * matrix


def takes_blocks(part: Part) -> bool:
    """Whether a factor's or a rule's own class says so. A subclass may count on square moments."""
    return bool(vars(type(part)).get("takes_blocks"))


def measured(factor: MomentFactor, rows: Rows, block_width: int | None) -> Tensor:
    return factor.measure(rows) if block_width is None else rows.gram(block_width)


def inverted(factor: MomentFactor, moment: Tensor, damping: Tensor, block_width: int | None) -> Tensor:
    return factor.invert(moment, damping) if block_width is None else map_blocks(factor.invert, moment, damping)


def diagonal(moment: Tensor) -> Tensor:
    """The diagonal as a column: a view, unless the moment is split. A column is its own diagonal."""
    if 1 < moment.shape[-1] < moment.shape[-2]:
        return moment.gather(2, diagonal_places(moment))
    return moment if moment.shape[-1] == 1 else moment.diagonal(dim1=1, dim2=2).unsqueeze(-1)


def eigenpairs(moment: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues as a column, rounding errors below zero removed, and the eigenvectors."""
    values, basis = eigh(moment)
    return values.clamp(min=0), basis


def eigh(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues as a column and the eigenvectors, of each diagonal block."""

    def of_blocks(blocks: Tensor) -> tuple[Tensor, Tensor]:
        values, basis = torch.linalg.eigh(blocks)
        return values.unsqueeze(-1), basis

    return map_blocks(of_blocks, symmetric)
