"""Torch's process-wide setting for float32 matrix products, read and put back exactly.

It is held twice: by `set_float32_matmul_precision` and `allow_tf32`, and by each backend's `fp32_precision`.
Torch's getters raise where the two disagree, and do not tell a backend's own value from one that it inherits.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

_get, _set = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter


class Setting(NamedTuple):
    overall: str
    cuda: str  # "none" inherits
    mkldnn: str


FULL = Setting("highest", "ieee", "ieee")
UNROUNDED = ("none", "ieee")


def reduced_setting() -> Setting | None:
    """The present setting, or None if it rounds nothing."""
    return None if _get("cuda", "matmul") in UNROUNDED and _get("mkldnn", "matmul") in UNROUNDED else _read()


def multiplying_with(setting: Setting | None) -> AbstractContextManager[Any]:
    """A context with a result of `reduced_setting` in force."""
    return nullcontext() if setting == reduced_setting() else _switched(setting or FULL)


@contextmanager
def _switched(setting: Setting) -> Iterator[None]:
    before = _read()
    try:
        _write(setting)
        yield
    finally:
        _write(before)


def _read() -> Setting:
    # Each value shows as it was set once those above it are cleared, and the overall one once all are.
    held: dict[tuple[str, str], str] = {}
    try:
        for key in ("generic", "all"), ("cuda", "all"), ("mkldnn", "all"), ("cuda", "matmul"), ("mkldnn", "matmul"):
            held[key] = _get(*key)
            _set(*key, "none")
        return Setting(torch.get_float32_matmul_precision(), held["cuda", "matmul"], held["mkldnn", "matmul"])
    finally:
        for key, value in held.items():
            _set(*key, value)


def _write(setting: Setting) -> None:
    torch.set_float32_matmul_precision(setting.overall)  # first, because it sets the backends too
    _set("cuda", "matmul", setting.cuda)
    _set("mkldnn", "matmul", setting.mkldnn)
