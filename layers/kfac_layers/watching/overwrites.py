"""Copies a tensor that is still to be read, just before the model writes over it.

Autograd forbids such a write only where it has saved the tensor itself, and not a cast or contiguous copy.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn


class Overwrites:
    def __init__(self) -> None:
        self._waiting = weakref.WeakKeyDictionary[Any, list[tuple[weakref.ref[Any], Callable[[Any], None]]]]()

    def watch[Owner](self, values: Iterable[Any], owners: Sequence[Owner], rescue: Callable[[Owner], None]) -> None:
        """Call `rescue` for each owner that still lives, before the first write to any tensor among the values."""
        for storage in _storages(values):
            self._waiting.setdefault(storage, []).extend((weakref.ref(owner), rescue) for owner in owners)

    def before(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        name = getattr(function, "__name__", "")
        if (name[-1:] == "_" and name[:2] != "__") or name == "__setitem__" or kwargs.get("inplace"):
            self._rescue(args[:1])
        elif "out" in kwargs:
            self._rescue([kwargs["out"]])

    def _rescue(self, targets: Iterable[Any]) -> None:
        for storage in _storages(targets) if self._waiting else ():
            for reference, rescue in self._waiting.pop(storage, ()):
                if (owner := reference()) is not None:
                    with torch.no_grad():
                        rescue(owner)


def _storages(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple | list):
            yield from _storages(value)
        elif isinstance(value, Tensor) and type(value) is not nn.Parameter and torch._C._has_storage(value):
            yield value.untyped_storage()
