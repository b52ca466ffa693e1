"""The precision of the optimizer's own arithmetic, apart from that of the model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch


def precision_as_now(device: torch.device) -> Callable[[], AbstractContextManager[Any]]:
    """Return a maker of contexts that bring back the present autocast setting."""
    if not torch.is_autocast_enabled(device.type):
        return nullcontext
    dtype = torch.get_autocast_dtype(device.type)
    return lambda: torch.autocast(device.type, dtype)


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    return _leaving_autocast(device) if torch.is_autocast_enabled(device.type) else nullcontext()


@contextmanager
def _leaving_autocast(device: torch.device) -> Iterator[None]:
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.clear_autocast_cache()  # the enclosing block would go on with its casts of the old weights
