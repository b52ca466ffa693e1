"""First-order baselines from `torch.optim`, registered beside the library's methods."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from kfac_family import METHODS

# The baselines take the library's keywords. They draw no random numbers, so `seed` goes unused.


@METHODS.register("sgd")
def sgd(
    model: nn.Module, *, lr: float = 3e-3, momentum: float = 0.9, seed: int = 0, **options: Any
) -> torch.optim.Optimizer:
    """torch.optim.SGD with momentum"""
    return torch.optim.SGD(model.parameters(), lr, momentum, **{"fused": True, **options})


@METHODS.register("adam")
def adam(
    model: nn.Module,
    *,
    lr: float = 1e-3,
    damping: float = 1e-8,
    momentum: float = 0.9,
    seed: int = 0,
    **options: Any,
) -> torch.optim.Optimizer:
    """torch.optim.Adam; damping is its epsilon"""
    defaults: dict[str, Any] = {"betas": (momentum, 0.999), "fused": True}
    return torch.optim.Adam(model.parameters(), lr, eps=damping, **defaults | options)


@METHODS.register("rmsprop")
def rmsprop(
    model: nn.Module, *, lr: float = 3e-4, damping: float = 1e-8, seed: int = 0, **options: Any
) -> torch.optim.Optimizer:
    """torch.optim.RMSprop; damping is its epsilon"""
    return torch.optim.RMSprop(model.parameters(), lr, eps=damping, **options)


# Where each one's `**options` go.
PASSED_TO: dict[Callable[..., Any], Callable[..., Any]] = {
    sgd: torch.optim.SGD,
    adam: torch.optim.Adam,
    rmsprop: torch.optim.RMSprop,
}
