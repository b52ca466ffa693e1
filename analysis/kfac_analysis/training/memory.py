"""How much memory training takes, counted tensor by tensor."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from inspect import isclass, ismodule
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import kfac_family as kf
from kfac_analysis.problems import Problem
from kfac_analysis.training.methods import Method
from kfac_analysis.training.rehearsal import OPENING_STEPS, on_opening_batches
from kfac_analysis.training.settings import Settings
from kfac_analysis.training.trainer import (
    DivergenceError,
    Trainer,
    own_random_numbers,
)


class _Allocations(TorchDispatchMode):
    """Follows the storage of every new tensor. Torch's profiler would do too, but it writes to the terminal."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.held = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        self.follow(storage for address, storage in _storages(result).items() if address not in given)
        return result

    def follow(self, storages: Iterable[torch.UntypedStorage]) -> None:
        for storage in storages:
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)


def _storages(tree: object) -> dict[int, torch.UntypedStorage]:
    dense = (leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf) and leaf.layout == torch.strided)
    return {id(storage): storage for storage in (tensor.untyped_storage() for tensor in dense)}


def _uncompiled() -> AbstractContextManager[object]:
    """A compiled function that meets a dispatch mode is never compiled again, which would spoil every later run."""
    return cast(AbstractContextManager[object], torch.compiler.set_stance("force_eager"))


def peak_bytes(action: Callable[[], object]) -> int:
    """The most that the tensors which `action` makes hold at one time. A kernel's own workspace is not seen."""
    with _uncompiled(), _Allocations() as allocations:
        action()
    return int(allocations.peak)


def training_memory(problem: Problem, settings: Settings) -> dict[str, int]:
    """The bytes of the weights, of the optimizer's state, and of the peak with both and without the data."""
    if not Method(settings).curvature_share:  # A warm start's length has no bearing on its memory.
        settings = on_opening_batches(problem, settings)
    allocations = _Allocations()
    with own_random_numbers(settings):
        trainer = Trainer(problem, settings)
        allocations.follow(_storages(_state_of(trainer.optimizer)).values())
        with _uncompiled(), allocations, suppress(DivergenceError, kf.NumericalFailure):
            for _ in range(OPENING_STEPS):
                trainer.step()
    weights = _bytes_of(trainer.model.state_dict())
    return {"weights": weights, "state": _bytes_of(_state_of(trainer.optimizer)), "peak": weights + allocations.peak}


def _state_of(optimizer: Optimizer) -> object:
    """Another package's optimizer may hold tensors in any attribute, inside objects of its own."""
    if isinstance(optimizer, kf.SecondOrder):
        return optimizer.state_dict()
    seen: dict[int, object] = {}
    waiting: list[object] = [optimizer]
    while waiting:
        item = waiting.pop()
        if id(item) in seen or isinstance(item, nn.Module | nn.Parameter) or isclass(item) or ismodule(item):
            continue
        seen[id(item)] = item
        if isinstance(item, dict | list | tuple):
            waiting += item.values() if isinstance(item, dict) else item
        else:
            waiting += getattr(item, "__dict__", {}).values()
    return [item for item in seen.values() if isinstance(item, Tensor)]


def _bytes_of(state: object) -> int:
    return sum(storage.nbytes() for storage in _storages(state).values())
