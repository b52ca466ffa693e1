"""Checks of the settings that parts are built with."""

from collections.abc import Collection
from math import inf, isfinite
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from kfac_layers import UnknownNameError


def number(name: str, value: Any, low: float = 0.0, high: float = inf, *, ends: str = "[)") -> float:
    """Return a finite number from the interval whose brackets are `ends`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    result = float(value)
    above = result >= low if ends[0] == "[" else result > low
    below = result <= high if ends[1] == "]" else result < high
    if not (above and below and isfinite(result)):
        raise ValueError(f"{name} must lie in {ends[0]}{low:g}, {high:g}{ends[1]}, not {value!r}.")
    return result


def positive(name: str, value: Any) -> float:
    return number(name, value, ends="()")


def fraction(name: str, value: Any) -> float:
    return number(name, value, 0, 1)


def count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise UnknownNameError(name, value, options)
    return value


def instance[Kind](name: str, value: Kind, kind: type) -> Kind:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be an instance of {kind.__name__}, not {value!r}.")
    return value


def sketch(value: Any) -> str:
    """A short description of a wrong value, for a message."""
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name!r}: {sketch(inner)}" for name, inner in value.items()) + "}"
    return "None" if value is None else f"a {type(value).__name__}"
