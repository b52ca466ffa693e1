"""The precision of the optimizer's own arithmetic, apart from that of the model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, cast

import torch

from kfac_family.core import trees
from kfac_layers.matmul_setting import Setting, multiplying_with, reduced_setting


class _Scope:
    """One `full_precision` block. It remembers the matmul setting of the model's latest forward pass."""

    def __init__(self, setting: Setting | None) -> None:
        self.setting = setting

    def __enter__(self) -> None:
        self._token = _SCOPE.set(self)

    def __exit__(self, *exception: object) -> None:
        _SCOPE.reset(self._token)


_SCOPE: ContextVar[_Scope | None] = ContextVar("scope", default=None)


def precision_as_now(device: torch.device) -> Callable[[], AbstractContextManager[Any]]:
    """Return a maker of contexts for forward passes, which bring back the present autocast and matmul settings."""
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    setting = _model_setting()

    def as_then() -> AbstractContextManager[Any]:
        if (scope := _SCOPE.get()) is not None:
            scope.setting = setting  # the passes over this graph may come after the context has ended
        products = multiplying_with(setting)
        return products if dtype is None else _nested(products, torch.autocast(device.type, dtype))

    return as_then


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Suspend autocast, and the rounding of float32 matrix products to TF32 or bfloat16."""
    scope = _Scope(_model_setting())
    context = scope if scope.setting is None else _nested(scope, multiplying_with(None))
    return _nested(context, _leaving_autocast(device)) if torch.is_autocast_enabled(device.type) else context


def model_precision() -> AbstractContextManager[Any]:
    """Inside `full_precision`, go back to the model's matmul setting, for a backward pass of the loss itself."""
    return multiplying_with(_model_setting())


def off_mps[Value](value: Value) -> Value:
    """Move tensors to the CPU from Apple's MPS, which lacks float64, `eigh` and `svd`."""
    return cast(Value, trees.mapped(lambda tensor: tensor.cpu() if tensor.is_mps else tensor, value))


def _model_setting() -> Setting | None:
    scope = _SCOPE.get()
    return reduced_setting() or (None if scope is None else scope.setting)


@contextmanager
def _nested(*contexts: AbstractContextManager[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


@contextmanager
def _leaving_autocast(device: torch.device) -> Iterator[None]:
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.clear_autocast_cache()  # the enclosing block would go on with its casts of the old weights
