"""A mode under which a model computes what it would without one.

Parts of torch act differently under a mode, or run the model again outside it, and have no public switch for that.
So a few of torch's functions are replaced for as long as such a mode is active.
"""

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch.nn.modules import module as modules
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils import checkpoint

from kfac_layers.matmul_setting import multiplying_with, reduced_setting
from kfac_layers.outputs import note_returned
from kfac_layers.watching.bystanders import Bystanders

type Call = Callable[..., Any]


class UnobtrusiveMode(TorchFunctionMode, ABC):
    def __init__(self) -> None:
        super().__init__()
        self.recomputes = False  # whether backward passes repeat some of the calls, as checkpointing has them do
        self.bystanders = Bystanders()

    @abstractmethod
    def twin(self) -> "UnobtrusiveMode":
        """A new mode that answers each call with the same operations."""

    def __enter__(self) -> Self:
        _REPLACEMENTS.acquire()
        _push_mode(self)
        return self

    def __exit__(self, *exception: object) -> None:
        # One optimizer may take its step, and so end its mode, inside the block of another.
        stack = _get_current_function_mode_stack()
        later = [_pop_mode() for _ in stack[stack.index(self) :]][:-1]
        for mode in reversed(later):
            _push_mode(mode)
        _REPLACEMENTS.release()


class _Replacements:
    """They are for the whole process, so the first mode to begin makes them and the last to end takes them back."""

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, ExitStack()

    def acquire(self) -> None:
        with self._lock:
            if not self._users:
                self._undo = self._made()
            self._users += 1

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()

    def _made(self) -> ExitStack:
        with ExitStack() as stack:
            # Compiled code is opaque to a mode, and has no double backward.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(modules.register_module_forward_hook(note_returned))
            for owner, name, replacement in (
                (modules, "_has_any_global_hook", lambda original: False),  # torch.compile would warn of that hook
                (modules, "BackwardHook", _noted_hook),
                (torch.overrides, "has_torch_function", _is_overridden),
                (F, "handle_torch_function", _hand_over),
                (checkpoint, *_CHECKPOINT),
            ):
                stack.callback(setattr, owner, name, original := getattr(owner, name))
                setattr(owner, name, partial(replacement, original))
            return stack.pop_all()


_REPLACEMENTS = _Replacements()


def _active() -> list[UnobtrusiveMode]:
    return [mode for mode in _get_current_function_mode_stack() if isinstance(mode, UnobtrusiveMode)]


def _is_overridden(original: Call, tensors: Any) -> Any:
    """A frozen transformer asks this before it takes its fused path, whose results differ at the padding."""
    if not sys._getframe(1).f_globals.get("__name__", "").startswith("torch.nn.modules."):
        return original(tensors)
    with ExitStack() as stack:
        if len(active := _active()) == len(_get_current_function_mode_stack()):
            for _ in active:
                stack.callback(_push_mode, _pop_mode())
        return original(tensors)


def _hand_over(original: Call, function: Call, /, *args: Any, **options: Any) -> Any:
    if function is F.l1_loss:  # torch leaves out its weight when it hands it to a mode
        options["weight"] = sys._getframe(1).f_locals["weight"]
    return original(function, *args, **options)


def _noted_hook(original: Call, *arguments: Any) -> Any:
    hook = original(*arguments)
    for mode in _active():
        mode.bystanders.hooks += [hook.user_hooks, hook.user_pre_hooks]
    return hook


def _checkpoint(original: Call, function: Call, /, *rest: Any, context_fn: Call, **options: Any) -> Any:
    function, context_fn = _recomputed_alike(function, context_fn)
    return original(function, *rest, context_fn=context_fn, **options)


def _positional_checkpoint(
    original: Call, function: Call, preserve: bool, contexts: Call, /, *rest: Any, **options: Any
) -> Any:
    function, contexts = _recomputed_alike(function, contexts)
    return original(function, preserve, contexts, *rest, **options)


_CHECKPOINT: tuple[str, Call] = ("_checkpoint_without_reentrant_generator_impl", _checkpoint)
if not hasattr(checkpoint, _CHECKPOINT[0]):  # as in the torch 2.11 of GPU images
    _CHECKPOINT = ("_checkpoint_without_reentrant_generator", _positional_checkpoint)


def _recomputed_alike(function: Call, contexts: Call) -> tuple[Call, Call]:
    """The recomputation must save the same tensors in the same order, or the gradient is wrong without a word."""
    if not (active := _active()):
        return function, contexts
    twins, setting = [mode.twin() for mode in active], reduced_setting()
    for mode in active:
        mode.recomputes = True

    def again(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            stack.enter_context(multiplying_with(setting))
            for twin in twins:
                stack.enter_context(twin.twin())  # new for each pass, as it holds what it has seen
            return function(*args, **kwargs)

    def unselective() -> tuple[Any, Any]:
        # What selective checkpointing keeps serves one backward pass only.
        first, second = contexts()
        selective = isinstance(first, checkpoint._CachingTorchDispatchMode)
        return (nullcontext(), nullcontext()) if selective else (first, second)

    return again, contexts if contexts is checkpoint.noop_context_fn else unselective
