"""The precision of the optimizer's own arithmetic, apart from that of the model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils import checkpoint

from kfac_family.matmul_setting import Setting, multiplying_with, reduced_setting

Value = TypeVar("Value")


@dataclass
class _Model:
    setting: Setting | None  # under which its latest forward pass ran


_MODEL: ContextVar[_Model | None] = ContextVar("model", default=None)  # set only inside `full_precision`


def precision_as_now(device: torch.device) -> Callable[[], AbstractContextManager[Any]]:
    """Return a maker of contexts for forward passes, which bring back the present autocast and matmul settings."""
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    setting = _model_setting()

    @contextmanager
    def as_then() -> Iterator[None]:
        if (model := _MODEL.get()) is not None:
            model.setting = setting  # the passes over this graph may come after the context has ended
        with multiplying_with(setting), nullcontext() if dtype is None else torch.autocast(device.type, dtype):
            yield

    return as_then


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Suspend autocast, and the rounding of float32 matrix products to TF32 or bfloat16."""
    model = _Model(_model_setting())
    token = _MODEL.set(model)
    try:
        with (
            _leaving_autocast(device) if torch.is_autocast_enabled(device.type) else nullcontext(),
            multiplying_with(None),
            nullcontext() if model.setting is None else _recomputing_as(model),
        ):
            yield
    finally:
        _MODEL.reset(token)


def model_precision() -> AbstractContextManager[Any]:
    """Inside `full_precision`, go back to the model's matmul setting, for a backward pass of the loss itself."""
    return multiplying_with(_model_setting())


def off_mps(value: Value) -> Value:
    """Move a tensor, or those in a dictionary, to the CPU from Apple's MPS, which lacks float64, `eigh` and `svd`."""
    if isinstance(value, dict):
        return cast(Value, {name: off_mps(inner) for name, inner in value.items()})
    return cast(Value, value.cpu()) if isinstance(value, Tensor) and value.is_mps else value


def _model_setting() -> Setting | None:
    model = _MODEL.get()
    return reduced_setting() or (None if model is None else model.setting)


@contextmanager
def _leaving_autocast(device: torch.device) -> Iterator[None]:
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.clear_autocast_cache()  # the enclosing block would go on with its casts of the old weights


@contextmanager
def _recomputing_as(model: _Model) -> Iterator[None]:
    """Activation checkpointing brings back autocast by itself, but not this setting, and has no public hook for it."""
    enclosing = checkpoint._recomputation_hook

    @contextmanager
    def recomputation(*arguments: Any) -> Iterator[None]:
        with enclosing(*arguments), multiplying_with(model.setting):
            yield

    vars(checkpoint).update(_recomputation_hook=recomputation)
    try:
        yield
    finally:
        vars(checkpoint).update(_recomputation_hook=enclosing)
