"""What Python does with a number where torch cannot see it, read from the calling function's bytecode.

Whatever is not recognised here only counts as unknown.
"""

import dis
from collections import Counter
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_LITERALS = ("LOAD_CONST", "LOAD_SMALL_INT")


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
    starts = Counter(map(_start, steps))
    literal_starts = {_start(step) for step in steps if step.opname in _LITERALS}
    places: dict[int, Place] = {}
    for index, step in enumerate(steps[:-1]):
        first = index + 1 + (step.opname == "PRECALL")  # Python 3.11 may make the call from there
        after = steps[first : first + 8]
        subscript = None
        if len(after) > 1 and after[0].opname in _LITERALS and _operator(after[1]) == "[]":
            subscript, after = after[0].argval if isinstance(after[0].argval, int) else None, after[2:]
        on_the_left = _start(step) in literal_starts and starts[_start(step)] == 2
        by_literal = _operator(step) == "*" and (on_the_left or steps[index - 1].opname in _LITERALS)
        stored_in = _names(after[0], "STORE_")[0] if after else None
        divided_by = _names(steps[index - 1], "LOAD_")[-1] if _operator(step) in ("/", "/=") else None
        found = Place(subscript, _divides(after), by_literal, stored_in, divided_by)
        places |= dict.fromkeys(range(step.offset, steps[index + 1].offset), found)
    return places


def _divides(after: list[dis.Instruction]) -> bool:
    """Whether these instructions divide by the value before them, or by a multiple of it."""
    pending = 0  # literals on top of the value
    for step in after:
        if step.opname in _LITERALS:
            pending += 1
        elif _operator(step) == "*":
            pending = max(0, pending - 1)
        else:
            return _operator(step) == "/" and not pending
    return False


def _names(step: dis.Instruction, verb: str) -> tuple[str | None, ...]:
    """The local variables that it loads or stores. From Python 3.13, one instruction may have two."""
    if verb + "FAST" not in step.opname and step.opname != verb + "DEREF":
        return (None,)
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _operator(step: dis.Instruction) -> str:
    return "[]" if step.opname == "BINARY_SUBSCR" else step.argrepr if step.opname == "BINARY_OP" else ""


def _start(step: dis.Instruction) -> tuple[int | None, int | None]:
    return (step.positions.lineno, step.positions.col_offset) if step.positions else (None, None)
