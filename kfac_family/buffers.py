"""Running statistics and other buffers: putting them back, for a replay or after a failed step."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

_NUMBERS = (bool, int, float)


def save_buffers(model: nn.Module) -> Callable[[], None]:
    """Return a function that puts the buffers back as they are now."""
    saved = [
        (module, vars(module).copy(), [(name, each, _copy(each)) for name, each in module._buffers.items()])
        for module in model.modules()
        if module._buffers
    ]

    def restore() -> None:
        for module, attributes, buffers in saved:
            for name, buffer, copy in buffers:
                module._buffers[name] = buffer
                if buffer is not None and copy is not None:
                    _write(buffer, copy)
            if "_initialize_hook" not in attributes:
                _restore_numbers(module, attributes)
            elif "_initialize_hook" not in vars(module) and hasattr(module, "reset_running_stats"):
                module.reset_running_stats()  # type: ignore[operator]  # a lazy norm had none to copy

    return restore


@contextmanager
def lending_buffers(model: nn.Module) -> Iterator[None]:
    """Run on copies, so that a graph that outlives the block keeps the values that it was built on."""
    held = [
        (module._buffers, name, buffer)
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and not is_lazy(buffer) and not buffer.requires_grad
    ]
    copies = {id(buffer): buffer.clone() for _, _, buffer in held}
    try:
        for buffers, name, buffer in held:
            buffers[name] = copies[id(buffer)]
        yield
    finally:
        for buffers, name, buffer in held:
            buffers[name] = buffer


def keeping_versions(model: nn.Module) -> AbstractContextManager[None]:
    """For a block after which the buffers are put back, so that a graph from before it stays valid."""
    buffers = tuple(each for each in model.buffers() if not is_lazy(each) and not each.is_inference())
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(buffers)


def _copy(buffer: Tensor | None) -> Tensor | None:
    return None if buffer is None or is_lazy(buffer) else buffer.detach().clone()


def _write(buffer: Tensor, copy: Tensor) -> None:
    if buffer.is_inference():  # nothing outside inference mode can have written to it
        return
    if buffer.layout != torch.strided:
        with torch.no_grad(), torch.autograd.grad_mode._unsafe_preserve_version_counter(buffer):
            buffer.copy_(copy)
    elif buffer.shape != copy.shape:
        buffer.data = copy.clone()
    elif 0 in (strides := buffer.stride()):  # an expanded axis holds one value, and may be written only once
        once = tuple(slice(None if stride else 1) for stride in strides)
        buffer.data[once].copy_(copy[once])
    else:
        # Through .data, because a retained graph would take a new version for a changed value.
        buffer.data.copy_(copy)


def _restore_numbers(module: nn.Module, attributes: dict[str, Any]) -> None:
    """A flag or a length often says what a buffer holds, as in a cache of positions, so they go back together."""
    now = vars(module)
    for name, value in attributes.items():
        if (
            now.get(name) is not value
            and name != "training"
            and type(now.get(name) if value is None else value) in _NUMBERS
        ):
            now[name] = value
