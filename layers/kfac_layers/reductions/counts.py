"""Notes on a loss's graph where the numbers that scale it came from.

The graph alone cannot tell `sum / len(x)` from `sum / 10`.
"""

import sys
from collections.abc import Callable, Container, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kfac_layers.graph import notes_on
from kfac_layers.reductions.expressions import place

ORIGIN = "kfac_layers.origin"  # the keys in a node's metadata
TORCH_MEAN = "kfac_layers.torch_mean"
TIME_FIRST = "kfac_layers.time_first"


def _named(names: str) -> frozenset[Any]:
    return frozenset(
        getattr(owner, name) for owner in (Tensor, torch) for name in names.split() if hasattr(owner, name)
    )


_SIZES = frozenset({Tensor.__len__, Tensor.size, Tensor.numel, torch.numel, Tensor.shape.__get__})  # type: ignore[attr-defined]
_VALUES = frozenset({Tensor.item, Tensor.__int__, Tensor.__float__})
_TOTALS = _named("sum count_nonzero")
_REDUCTIONS = _named("sum mean")
_SCALINGS = _named("div div_ divide true_divide mul mul_ multiply")
_KEEPING_A_TOTAL = _SCALINGS | _named("add clamp clamp_ clamp_min clip max maximum to type_as detach float double long")
_WATCHED = _SIZES | _VALUES | _TOTALS | _KEEPING_A_TOTAL
_DISPATCHERS = ("kfac_layers", "torch.overrides", "torch._tensor")
EPSILON = 1e-3  # the most that may be added to a total to keep it from zero


class Origin(NamedTuple):
    """What is known of the number by which a node multiplies or divides."""

    lengths: tuple[float, ...] = ()  # first axes, numbers of elements and totals that its own expression read
    widths: tuple[float, ...] = ()  # other axes that its expression read
    earlier: frozenset[float] = frozenset()  # all that the same function had read
    total: bool = False  # whether it is a tensor that the closure added up, such as `mask.sum()`
    literal: bool = False  # whether it is a factor that is written out


class _Read(NamedTuple):
    code: CodeType
    line: int
    offset: int
    value: float
    is_length: bool


class Counts:
    """Follows the torch calls of one evaluation."""

    def __init__(self, time_first: Container[tuple[int, ...]]) -> None:
        self._time_first = time_first
        self.looped_over: set[int] = set()  # the lengths of tensors that were taken apart along their first axis
        self._latest: list[_Read] = []  # since the last call that computed something
        self._divisors: list[_Read] = []  # as in `1 / len(x) * ...`, where other calls precede the product
        self._earlier: dict[CodeType, set[float]] = {}
        self._stored: dict[tuple[CodeType, str | None], _Read] = {}
        self._rows: dict[int, set[int]] = {}  # those that were picked, by the tensor's length
        self._totals: dict[int, Tensor] = {}

    def note(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Any:
        """Take in a finished call, and return its result."""
        if func in _REDUCTIONS and args and result.grad_fn and args[0].shape[:2] in self._time_first:
            notes_on(result.grad_fn)[TIME_FIRST] = True
        if func is Tensor.unbind or func is Tensor.__getitem__:
            self._note_rows(func, *args, *kwargs.values())
        if func in _WATCHED and args and not torch.compiler.is_compiling():
            if func in _SIZES or func in _VALUES:
                self._note_read(func, args, kwargs, result)
                return result
            if isinstance(result, Tensor) and result.grad_fn is None:
                if not result.ndim and self._gives_a_total(func, args):
                    self._totals[id(result)] = result
                    return result
            elif func in _SCALINGS and isinstance(result, Tensor) and (self._latest or self._totals or not result.ndim):
                notes_on(result.grad_fn)[ORIGIN] = self._origin(args)
            if func in _SCALINGS and self._divisors:
                self._divisors = [read for read in self._divisors if read not in self._latest]
        elif kwargs and kwargs.get("reduction") in ("mean", "batchmean") and getattr(result, "grad_fn", None):
            result.grad_fn.metadata[TORCH_MEAN] = True
        self._latest = []
        return result

    def _note_rows(self, func: Callable[..., Any], tensor: Tensor, index: Any = 0) -> None:
        if type(index) is not int or not isinstance(tensor, Tensor) or tensor.is_nested:
            return
        if func is Tensor.__getitem__:
            (picked := self._rows.setdefault(len(tensor), set())).add(index % len(tensor))
            if 1 < len(picked) == len(tensor):
                self.looped_over.add(len(tensor))
        elif index == 0:
            self.looped_over.add(len(tensor))

    def _gives_a_total(self, func: Callable[..., Any], args: Sequence[Any]) -> bool:
        if func in _TOTALS:
            return bool(args[0].ndim)
        if func is Tensor.add or func is torch.add:
            return id(args[0]) in self._totals and isinstance(args[-1], float) and abs(args[-1]) <= EPSILON
        return id(args[0]) in self._totals

    def _note_read(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        tensor = args[0]
        if isinstance(tensor, nn.Parameter) or (func in _VALUES and id(tensor) not in self._totals):
            return
        frame = _caller()
        here = place(frame.f_code, frame.f_lasti)
        if isinstance(result, torch.Size):
            axis, axes = here.subscript, range(len(result))
            known = axis is not None and -len(result) <= axis < len(result)
            found = [(result[each], known and not each) for each in axes if not known or each == axes[axis or 0]]
        else:
            axis = (args[1] if len(args) > 1 else kwargs.get("dim")) if func is Tensor.size else 0
            found = [(result, axis == 0 or axis == -tensor.ndim)]
        where = (frame.f_code, frame.f_lineno, frame.f_lasti)
        reads = [_Read(*where, *each) for each in found if isinstance(each[0], int | float)]
        self._latest += reads
        if here.stored_in is not None and len(reads) == 1:
            self._stored[frame.f_code, here.stored_in] = reads[0]
        if here.in_divisor:
            self._divisors = [*(read for read in self._divisors if read[:3] != where), *reads]
        self._earlier.setdefault(frame.f_code, set()).update(read.value for read in reads)

    def _origin(self, args: Sequence[Any]) -> Origin:
        frame = _caller()
        if (here := place(frame.f_code, frame.f_lasti)).by_literal:
            return Origin(literal=True)
        # An operator's line is the first of its expression, so a read on an earlier line is no part of it.
        own = [
            read
            for read in dict.fromkeys(self._latest + self._divisors)
            if read.code is frame.f_code and read.line >= frame.f_lineno and read.offset < frame.f_lasti
        ]
        if (stored := self._stored.get((frame.f_code, here.divided_by))) is not None:
            own = [stored]
        return Origin(
            tuple(read.value for read in own if read.is_length),
            tuple(read.value for read in own if not read.is_length),
            frozenset(self._earlier.get(frame.f_code, ())),
            any(id(operand) in self._totals for operand in args),
        )


def _caller() -> FrameType:
    """The frame that made the torch call."""
    frame = sys._getframe(3)
    while frame.f_back and (
        frame.f_globals.get("__name__", "").startswith(_DISPATCHERS) or frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    return frame
