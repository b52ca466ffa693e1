"""Running statistics and other buffers: putting them back, for a replay or after a failed step."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy

_NUMBERS = (bool, int, float)


class Buffers:
    """Those of a model, and of the other modules that its closures were seen to call, such as a discriminator."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._others = WeakKeyDictionary[nn.Module, _Saved]()  # as they were when first called

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffers, (self._model,)

    def save(self) -> Callable[[], None]:
        """Return a function that puts the buffers back as they are now."""
        holders = chain(_holders(self._model), self._others) if self._others else _holders(self._model)
        saved = {module: _Saved.of(module) for module in holders}

        def restore() -> None:
            for module, state in ({**self._others, **saved} if self._others else saved).items():
                state.put_back(module)

        return restore

    def noting_other_modules(self) -> AbstractContextManager[Any]:
        own = set(_holders(self._model))

        def note(module: nn.Module, inputs: Any) -> None:
            if module._buffers and module not in own and module not in self._others:
                self._others[module] = _Saved.of(module)

        return register_module_forward_pre_hook(note)


class _Saved(NamedTuple):
    buffers: list[tuple[str, Tensor | None, Tensor | None]]  # the name, the buffer and its values
    numbers: dict[str, Any]  # a flag or a length often says what a buffer holds, as in a cache of positions
    lazy: bool

    @classmethod
    def of(cls, module: nn.Module) -> "_Saved":
        buffers = [(name, each, _copy(each)) for name, each in module._buffers.items()]
        numbers = {name: value for name, value in vars(module).items() if value is None or type(value) in _NUMBERS}
        return cls(buffers, numbers, "_initialize_hook" in vars(module))

    def put_back(self, module: nn.Module) -> None:
        for name, buffer, copy in self.buffers:
            module._buffers[name] = buffer
            if buffer is not None and copy is not None:
                _write(buffer, copy)
        now = vars(module)
        if not self.lazy:
            for name, value in self.numbers.items():
                if name != "training" and type(now.get(name) if value is None else value) in _NUMBERS:
                    now[name] = value
        elif "_initialize_hook" not in now and hasattr(module, "reset_running_stats"):
            module.reset_running_stats()  # type: ignore[operator]  # a lazy norm had none to copy


def _holders(model: nn.Module) -> list[nn.Module]:
    """The modules that have buffers. It runs in every step, and `modules()` is several times slower."""
    found, seen = [model], {None, model}
    for module in found:
        for child in module._modules.values():
            if child not in seen:
                seen.add(child)
                found.append(child)  # type: ignore[arg-type]
    return [module for module in found if module._buffers]


@contextmanager
def lending_buffers(model: nn.Module) -> Iterator[None]:
    """Run on copies, so that a graph that outlives the block keeps the values that it was built on."""
    held = [
        (module._buffers, name, buffer)
        for module in _holders(model)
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
