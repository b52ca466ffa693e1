"""Quasi-random search over a method's settings."""

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from scipy.stats import qmc

from kfac_analysis.experiments.document import Node
from kfac_analysis.experiments.options import checked_value, keyword_entries, with_weight_decay_lifted
from kfac_analysis.training import baselines
from kfac_analysis.training.methods import builder_of
from kfac_analysis.training.settings import Settings
from kfac_layers import signature

# For each setting, [low, high] on a logarithmic scale or {"choices": [...]}. "options.NAME" is one of the options.
type Space = dict[str, Any]

SEARCHABLE = ("lr", "damping", "momentum", "weight_decay", "warmup", "schedule")
DEFAULT_REACH = {"lr": (1 / 30, 30.0), "damping": (1 / 30, 3.0)}
_OPTION = "options."


def read_space(node: Node, method: str) -> Space:
    entries = node.entries([*SEARCHABLE, "options"])
    entries = with_weight_decay_lifted(entries)
    options = keyword_entries(entries.pop("options").items(), builder_of(method)) if "options" in entries else {}
    entries |= {_OPTION + name: entry for name, entry in options.items()}
    return {name: _read_dimension(name, entry) for name, entry in entries.items()}


def _read_dimension(name: str, node: Node) -> Any:
    if isinstance(node.value, Mapping):
        choices = checked_value(node.entries(["choices"]).get("choices", node))
        if not (isinstance(choices, list) and choices):
            raise node.error("Expected { choices = [...] } with at least one choice.")
        values = [choice.lower() if name == "schedule" and isinstance(choice, str) else choice for choice in choices]
        dimension: Any = {"choices": values}
    else:
        values = dimension = node.value
        numbers = isinstance(values, list) and [type(end) in (int, float) for end in values] == [True, True]
        if not (numbers and 0 < values[0] < values[1] < math.inf):
            raise node.error(f"Expected [low, high] with 0 < low < high, or {{ choices = [...] }}, not {values!r}.")
    with node.blamed():
        for value in values:
            with_values(Settings(), {name: value})
    return dimension


def default_space(settings: Settings) -> Space:
    """The learning rate, and a damping that is a plain number, over `DEFAULT_REACH` times their values."""
    builder, space = builder_of(settings.method), {}
    accepted = signature(builder).parameters
    for name, reach in DEFAULT_REACH.items():
        if name == "damping" and builder.__module__ == baselines.__name__:  # their epsilon hardly matters
            continue
        centre = getattr(settings, name) or (accepted[name].default if name in accepted else None)
        if isinstance(centre, Real) and float(centre) > 0:
            space[name] = [float(centre) * factor for factor in reach]
    return space


def points(space: Space, count: int) -> list[dict[str, Any]]:
    """The start of one fixed Halton sequence, so that asking for more trials keeps the earlier ones."""
    if not (space and count):
        return []
    sequence = qmc.Halton(len(space), seed=0).random(max(count, 4)).tolist()
    # In its own order, the first three would all miss the top of the first range.
    shares = [*(sequence[index] for index in (2, 3, 1, 0)), *sequence[4:]][:count]
    return [{name: _at(name, space[name], share) for name, share in zip(space, row, strict=True)} for row in shares]


def _at(name: str, dimension: Any, share: float) -> Any:
    if isinstance(dimension, Mapping):
        return dimension["choices"][int(share * len(dimension["choices"]))]
    low, high = dimension
    if name == "momentum":  # what matters is its distance from 1
        return round(1 - (1 - low) * ((1 - high) / (1 - low)) ** share, 4)
    value = low * (high / low) ** share
    whole = type(low) is type(high) is int and name not in ("lr", "damping", "weight_decay")
    return round(value) if whole else float(f"{value:.3g}")


def with_values(settings: Settings, point: Mapping[str, Any]) -> Settings:
    options = {name.removeprefix(_OPTION): value for name, value in point.items() if name.startswith(_OPTION)}
    fields = {name: value for name, value in point.items() if not name.startswith(_OPTION)}
    return replace(settings, **fields, options=settings.options | options)
