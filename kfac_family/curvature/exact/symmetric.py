"""What all curvature matrices offer, given their products with rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kfac_family.core import vectors
from kfac_family.core.vectors import Vector

MAX_DENSE_BYTES = 2**32
BLOCK_ELEMENTS = 2**23


class SymmetricOperator(ABC):
    """A symmetric matrix over some parameters, flattened in their order. It computes in the type of `like`."""

    def __init__(self, parameters: Vector, like: Tensor) -> None:
        self.parameters, self._like = parameters, like
        size = sum(tensor.numel() for tensor in parameters.values())
        self.shape = (size, size)
        self.dtype, self.device = like.dtype, like.device

    def __matmul__(self, other: Tensor) -> Tensor:
        """The product with a vector (size,) or a block of columns (size, k)."""
        other = torch.as_tensor(other, device=self.device)
        if other.ndim not in (1, 2) or len(other) != self.shape[1]:
            raise ValueError(
                f"Expected shape ({self.shape[1]},) or ({self.shape[1]}, k), one row for each trainable weight, "
                f"not {tuple(other.shape)}."
            )
        rows = torch.atleast_2d(other.detach().to(self.device, self.dtype).t())
        result = self._times_rows(lambda start, stop: rows[start:stop], len(rows))
        return result[0] if other.ndim == 1 else result.T

    def times(self, vector: Vector) -> Vector:
        return vectors.unflatten(
            self @ vectors.flatten({name: vector[name] for name in self.parameters}), self.parameters
        )

    def to_dense(self, max_bytes: int = MAX_DENSE_BYTES) -> Tensor:
        size = self.shape[0]
        if (needed := size**2 * self.dtype.itemsize) > max_bytes:
            raise MemoryError(
                f"A dense {size} x {size} matrix needs {needed / 2**30:.1f} GiB, over the limit of "
                f"{max_bytes / 2**30:.1f} GiB. Use products or to_scipy(), or raise max_bytes."
            )

        def identity(start: int, stop: int) -> Tensor:
            rows = self._like.new_zeros(stop - start, size)
            rows.diagonal(start).fill_(1)
            return rows

        return self._times_rows(identity, size)

    def to_scipy(self) -> Any:
        """The same matrix as a `scipy.sparse.linalg.LinearOperator`."""
        from scipy.sparse.linalg import LinearOperator  # slow to import, and rarely needed

        def multiply(array: Any) -> Any:
            return (self @ torch.from_numpy(np.array(array, order="C"))).cpu().numpy()

        dtype = np.float64 if self.dtype == torch.float64 else np.float32
        return LinearOperator(self.shape, multiply, multiply, multiply, dtype, multiply)

    @abstractmethod
    def _times_rows(self, rows: Callable[[int, int], Tensor], count: int) -> Tensor:
        """The products with `count` rows, which `rows(start, stop)` gives a few at a time."""
