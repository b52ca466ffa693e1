"""The Lanczos process, on any device."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import eigh_tridiagonal
from torch import Tensor

from kfac_analysis.reporting.estimate import Array

type LinearMap = Callable[[Tensor], Tensor]

MAX_STEPS, FEWEST_STEPS, TOLERANCE = 200, 10, 1e-4


class Ritz(NamedTuple):
    """A symmetric matrix as a Krylov space sees it."""

    values: Array  # ascending
    coordinates: Array  # of the vectors, as columns, in the basis
    residuals: Array  # an eigenvalue lies within this distance of each value
    basis: Tensor

    @property
    def weights(self) -> Array:
        """Of the Gauss quadrature for the spectrum as the start vector weighs it."""
        weights: Array = self.coordinates[0] ** 2
        return weights

    def extreme_vectors(self) -> Tensor:
        return self.basis.T @ torch.as_tensor(self.coordinates[:, [0, -1]]).to(self.basis)


def lanczos(multiply: LinearMap, start: Tensor, steps: int, keep_basis: bool = True) -> Iterator[Ritz]:
    """Yield the state after each product.

    Without `keep_basis` memory stays flat and there are no vectors. Values then repeat, but share their weight.
    """
    basis = start.new_empty(min(steps, len(start)) if keep_basis else 2, len(start))
    vector = start / (start @ start).sqrt()  # on a CPU, norm() loses digits on millions of float32 entries
    diagonal: list[float] = []
    beside: list[float] = []
    for step in range(len(basis) if keep_basis else steps):
        basis[step % len(basis)], known = vector, basis[: step + 1]
        product = multiply(vector)
        diagonal.append(float(product @ vector))
        for _ in range(2):
            product = torch.addmv(product, known.T, known @ product, alpha=-1)
        values, coordinates = (np.asarray(part, np.float64) for part in eigh_tridiagonal(diagonal, beside))
        beside.append(float(product @ product) ** 0.5)
        yield Ritz(values, coordinates, beside[-1] * np.abs(coordinates[-1]), known)
        if beside[-1] <= 10 * torch.finfo(start.dtype).eps * np.abs(values).max():
            return
        vector = product / beside[-1]


def noise(like: Tensor, size: int, *seeds: int) -> Tensor:
    """Gaussian numbers that are the same on every device, and use no global stream."""
    return torch.from_numpy(np.random.default_rng([1, *seeds]).standard_normal(size)).to(like)


def agree(vector: Tensor, other: Tensor, tolerance: float) -> bool:
    return bool((vector - other).norm() <= tolerance * other.norm())


def is_linear(function: LinearMap, u: Tensor, v: Tensor, tolerance: float) -> bool:
    """By trial, at sizes far apart: a map that clips is linear for small vectors."""
    expected = function(u) - 2 * function(v)
    return all(agree(function(size * (u - 2 * v)) / size, expected, tolerance) for size in (1.0, 2.0**-20, 2.0**20))


def spectral_norm(multiply: LinearMap, start: Tensor) -> tuple[float, Tensor]:
    """The largest magnitude of an eigenvalue, and the eigenvectors at both ends of the spectrum."""
    for ritz in lanczos(multiply, start, MAX_STEPS):
        sizes = np.abs(ritz.values[[0, -1]])
        reach = (sizes + ritz.residuals[[0, -1]]).max()
        if len(ritz.values) >= FEWEST_STEPS and reach <= sizes.max() * (1 + TOLERANCE):
            break
    return float(sizes.max()), ritz.extreme_vectors()
