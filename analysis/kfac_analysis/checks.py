"""Checks of input, with the error that the command line reports in one line."""

from math import inf
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from kfac_analysis.errors import InputError


def count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < inf:
        raise InputError(f"{name} must lie in (0, inf), not {value!r}.")


def refuse_a_file(out: Path | None) -> None:
    """Before the work, not after it."""
    for path in (out, *out.parents) if out else ():
        if path.expanduser().is_file():
            raise InputError(f"--out needs a folder, but {path} is a file.")
