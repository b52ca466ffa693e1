"""Least-squares problems whose spectrum, optimum and distance from a Kronecker product are chosen."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from kfac_analysis.checks import count
from kfac_analysis.errors import InputError
from kfac_analysis.problems import Examples, Problem
from kfac_analysis.problems.autoencoders import half_squared_error
from kfac_analysis.reporting.estimate import Array


class WeightedLinear(nn.Module):
    """S_k W a, where an example's last entry names its half k of the data and the others are a."""

    weighting: Tensor

    def __init__(self, inputs: int, weighting: Tensor) -> None:
        super().__init__()
        self.layer = nn.Linear(inputs, weighting.shape[-1], bias=False, dtype=weighting.dtype)
        self.register_buffer("weighting", weighting.clone())

    def forward(self, examples: Tensor) -> Tensor:
        outputs: Tensor = self.layer(examples[:, :-1])
        return (self.weighting[examples[:, -1].long()] @ outputs[..., None])[..., 0]


def quadratic(
    condition: float = 100.0,
    mismatch: float = 0.0,
    batch_size: int | None = None,
    *,
    inputs: int = 8,
    outputs: int = 6,
    examples: int = 256,
) -> Problem:
    """One linear layer with an exact fit, so that the optimum is 0 for every mini-batch.

    K-FAC's exact factors give a matrix K = A x G with largest eigenvalue 1 and this `condition` number, shared
    equally between the sides. The eigenvalues of K^-1 H range from 1 - mismatch to 1 + mismatch. The Hessian H
    is a Kronecker product if and only if `mismatch` is 0.
    """
    if not (1 <= condition < np.inf and 0 <= mismatch < 1):
        raise InputError(f"condition must lie in [1, inf) and mismatch in [0, 1), not {condition!r} and {mismatch!r}.")
    inputs, outputs = count("inputs", inputs, 2), count("outputs", outputs, 2)
    half = count("examples", examples, 2 * inputs) // 2
    random = np.random.default_rng(0)

    def orthonormal(rows: int, columns: int) -> Array:
        return np.linalg.qr(random.standard_normal((rows, columns))).Q.astype(np.float64)

    def roots(width: int) -> list[Array]:
        """R for each half, with R'R = M^1/2 (I +- t D) M^1/2 for t^2 = mismatch and D with eigenvalues in [-1, 1]."""
        root = np.geomspace(1, condition**-0.25, width)[:, None] * orthonormal(width, width)
        turned, d = orthonormal(width, width) @ root, np.linspace(-1, 1, width)[:, None]
        return [np.sqrt(1 + sign * mismatch**0.5 * d) * turned for sign in (1, -1)]

    weighting, best = np.stack(roots(outputs)), random.standard_normal((outputs, inputs))
    rows = [half**0.5 * orthonormal(half, inputs) @ root for root in roots(inputs)]
    features = np.concatenate([np.column_stack([a, np.full(half, k)]) for k, a in enumerate(rows)])
    targets = np.concatenate([a @ best.T @ s.T for a, s in zip(rows, weighting, strict=True)])
    data = Examples(torch.from_numpy(features), torch.from_numpy(targets))
    model = partial(WeightedLinear, inputs, torch.from_numpy(weighting))
    return Problem(model, half_squared_error, data, data, 2 * half if batch_size is None else batch_size)
