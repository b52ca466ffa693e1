"""Objects that settings name as text: import paths, and tables that describe a part."""

import pkgutil
import sys
from collections.abc import Callable
from inspect import signature
from typing import Any

import kfac_family as kf
from kfac_analysis.errors import InputError
from kfac_layers.registry import UnknownNameError, canonical

PART = "part"


def is_import_path(name: str) -> bool:
    return "." in name or ":" in name


def normalised(name: str) -> str:
    """A registered name in its one spelling. Letter case matters in an import path."""
    return name.strip() if is_import_path(name) else canonical(name)


def imported(path: str) -> Callable[..., Any]:
    """The class or function at `module:name` or `module.name`. Modules in the working folder are found too."""
    if "" not in sys.path:
        sys.path.append("")
    try:
        found: Callable[..., Any] = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import {path!r}: {error}.") from error
    if not callable(found):
        raise InputError(f"{path!r} is a {type(found).__name__}, not a class or a function.")
    return found


def part_builder(name: str) -> Callable[..., Any]:
    """A registered part, one of the library's classes, or an import path."""
    if is_import_path(name):
        return imported(name)
    exported = {title: getattr(kf, title) for title in kf.__all__}
    known: dict[str, Callable[..., Any]] = {
        title.lower(): kind
        for title, kind in exported.items()
        if isinstance(kind, type) and issubclass(kind, kf.Part | kf.Estimator | kf.Interval)
    }
    for registry in (kf.ESTIMATORS, kf.DAMPING, kf.STEP_RULES, kf.SOLVERS):
        known |= registry
    spellings = {title.replace("-", ""): builder for title, builder in known.items()}
    if (spelling := canonical(name).replace("-", "")) not in spellings:
        raise UnknownNameError(PART, name, known)
    return spellings[spelling]


def spelt_for(builder: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords in the builder's own letter case, with each table that has the key `part` built."""
    parameters = signature(builder).parameters
    names = {canonical(name): name for name in parameters}
    # The library's keywords and choices are all in lower case. Another package's may not be.
    own = getattr(builder, "func", builder).__module__.startswith("kfac_family.")
    if own and all(spec.kind != spec.VAR_KEYWORD for spec in parameters.values()):
        for name in keywords:
            if canonical(name) not in names:
                raise UnknownNameError("setting", name, parameters.keys() - {"model"})
    spelt = {}
    for name, value in keywords.items():
        known = name if name in parameters else names.get(canonical(name), name.lower() if own else name)
        spelt[known] = canonical(value) if own and isinstance(value, str) else _built(value)
    return spelt


def _built(value: Any) -> Any:
    if isinstance(value, list):
        return [_built(item) for item in value]
    if not isinstance(value, dict):
        return value
    if PART not in value:
        return {name: _built(item) for name, item in value.items()}
    builder = part_builder(value[PART])
    return builder(**spelt_for(builder, {name: item for name, item in value.items() if name != PART}))
