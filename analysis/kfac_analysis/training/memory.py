"""How much memory training takes, counted tensor by tensor."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import kfac_family as kf
from kfac_analysis.problems import Problem
from kfac_analysis.training.methods import Method
from kfac_analysis.training.settings import Settings
from kfac_analysis.training.trainer import DivergenceError, Trainer, own_random_numbers

# The first step builds the state, and the second holds it beside its own work.
STEPS = 2


class _Allocations(TorchDispatchMode):
    """Follows the storage of every new tensor. Torch's profiler would do too, but it writes to the terminal."""

    def __init__(self) -> None:
        super().__init__()
        self.held = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        for address, storage in _storages(result).items():
            if address not in given:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)


def _storages(tree: object) -> dict[int, torch.UntypedStorage]:
    dense = (leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf) and leaf.layout == torch.strided)
    return {id(storage): storage for storage in (tensor.untyped_storage() for tensor in dense)}


def peak_bytes(action: Callable[[], object]) -> int:
    """The most that the tensors which `action` makes hold at one time. A kernel's own workspace is not seen."""
    with _Allocations() as allocations:
        action()
    return int(allocations.peak)


def training_memory(problem: Problem, settings: Settings) -> dict[str, int]:
    """The bytes of the weights, of the optimizer's state, and of the peak with both and without the data."""
    if not Method(settings).curvature_share:  # A warm start's length has no bearing on its memory.
        settings = replace(settings, examples=STEPS * (settings.batch_size or problem.batch_size))
    with own_random_numbers(settings):
        trainer = Trainer(problem, settings)

        def steps() -> None:
            with suppress(DivergenceError, kf.NumericalFailure):
                for _ in range(STEPS):
                    trainer.step()

        peak = peak_bytes(steps)
    weights = _bytes_of(trainer.model.state_dict())
    return {"weights": weights, "state": _bytes_of(trainer.optimizer.state_dict()), "peak": weights + peak}


def _bytes_of(state: object) -> int:
    return sum(storage.nbytes() for storage in _storages(state).values())
