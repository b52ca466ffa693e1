"""What Python does with a number where torch cannot see it, read from the calling function's bytecode.

Whatever is not recognised here only counts as unknown.
"""

import dis
from functools import lru_cache
from numbers import Number
from types import CodeType
from typing import NamedTuple

_LITERALS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")


class Place(NamedTuple):
    """Around one instruction."""

    subscript: int | None = None  # the 0 in `x.shape[0]`
    in_divisor: bool = False  # as the call is in `1 / (2 * len(x))`
    by_literal: bool = False  # as the product is in `0.5 * loss`
    stored_in: str | None = None  # the n in `n = len(x)`
    divided_by: str | None = None  # the n in `loss / n`


def place(code: CodeType, offset: int) -> Place:
    return _places(code).get(offset, Place())


@lru_cache(maxsize=1024)
def _places(code: CodeType) -> dict[int, Place]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    starting: dict[tuple[int | None, int | None], list[dis.Instruction]] = {}
    for step in steps:
        starting.setdefault(_start(step), []).append(step)
    places: dict[int, Place] = {}
    for index, step in enumerate(steps[:-1]):
        after = steps[index + 1 : index + 9]
        subscript = None
        if len(after) > 1 and _is_literal(after[0], int) and _operator(after[1]) == "[]":
            subscript, after = after[0].argval, after[2:]
        right = None if step.is_jump_target else steps[index - 1]  # after `a if c else b`, it could be either
        by_literal = _operator(step) == "*" and (_is_literal(right) or _is_literal(_left(step, starting[_start(step)])))
        stored_in = _names(after[0], "STORE_")[0] if after else None
        divided_by = _names(right, "LOAD_")[-1] if right and _operator(step) in ("/", "/=") else None
        found = Place(subscript, _divides(after), by_literal, stored_in, divided_by)
        places |= dict.fromkeys(range(step.offset, steps[index + 1].offset), found)
    return places


def _is_literal(step: dis.Instruction | None, kind: type = Number) -> bool:
    return step is not None and step.opname in _LITERALS and isinstance(step.argval, kind)


def _left(step: dis.Instruction, same_start: list[dis.Instruction]) -> dis.Instruction | None:
    """An operator's left operand, if that is one instruction. Only its parts start with the operator and end sooner."""
    parts = {other.positions: other for other in same_start if _end(other) < _end(step)}
    return parts.popitem()[1] if len(parts) == 1 else None


def _divides(after: list[dis.Instruction]) -> bool:
    """Whether these instructions divide by the value before them, or by a multiple of it."""
    pending = 0  # literals on top of the value
    for step in after:
        if _is_literal(step):
            pending += 1
        elif _operator(step) == "*":
            pending = max(0, pending - 1)
        else:
            return _operator(step) == "/" and not pending
    return False


def _names(step: dis.Instruction, verb: str) -> tuple[str | None, ...]:
    """The local variables that it loads or stores. One instruction may have two."""
    if verb + "FAST" not in step.opname and step.opname != verb + "DEREF":
        return (None,)
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _operator(step: dis.Instruction) -> str:
    return "[]" if step.opname == "BINARY_SUBSCR" else step.argrepr if step.opname == "BINARY_OP" else ""


def _start(step: dis.Instruction) -> tuple[int | None, int | None]:
    return (step.positions.lineno, step.positions.col_offset) if step.positions else (None, None)


def _end(step: dis.Instruction) -> tuple[int, int]:
    return (step.positions.end_lineno or 0, step.positions.end_col_offset or 0) if step.positions else (0, 0)
