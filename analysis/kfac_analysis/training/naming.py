"""Objects that settings name as text: import paths, and tables that describe a part."""

import importlib
import pkgutil
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, Unpack, get_args, get_origin

import kfac_family as kf
from kfac_analysis.errors import InputError
from kfac_analysis.training.baselines import PASSED_TO
from kfac_layers import UnknownNameError, canonical, signature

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
    importlib.invalidate_caches()  # The module may have been written a moment ago.
    try:
        found: Callable[..., Any] = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import {path!r}: {error}.{_nearest_in_module(path)}") from error
    if not callable(found):
        raise InputError(f"{path!r} is a {type(found).__name__}, not a class or a function.{_nearest_in_module(path)}")
    return found


def _nearest_in_module(path: str) -> str:
    name = re.split("[.:]", path)[-1]
    lead = path.removesuffix(name)
    with suppress(ImportError, AttributeError, ValueError, TypeError, IndexError):
        members = vars(pkgutil.resolve_name(lead[:-1]))
        known = {title.lower(): title for title, member in members.items() if callable(member)}
        return f" Did you mean {lead + known[get_close_matches(name.lower(), known)[0]]!r}?"
    return ""


def part_builder(name: str) -> Callable[..., Any]:
    """A registered part, one of the library's classes, or an import path."""
    if is_import_path(name):
        return imported(name)
    exported = {title: getattr(kf, title) for title in kf.__all__}
    known: dict[str, Callable[..., Any]] = {
        title.lower(): kind for title, kind in exported.items() if isinstance(kind, type) and issubclass(kind, kf.Part)
    }
    for registry in (kf.ESTIMATORS, kf.DAMPING, kf.STEP_RULES, kf.SOLVERS):
        known |= registry
    spellings = {title.replace("-", ""): builder for title, builder in known.items()}
    if (spelling := canonical(name).replace("-", "")) not in spellings:
        raise UnknownNameError(PART, name, known)
    return spellings[spelling]


def keywords_of(builder: Callable[..., Any]) -> tuple[list[str], bool]:
    """The keywords that the builder is known to take, and whether it may take others."""
    names, takes_others = [], False
    for name, spec in signature(builder).parameters.items():
        if spec.kind != spec.VAR_KEYWORD:
            names.append(name)
        elif get_origin(spec.annotation) is Unpack:
            names += get_args(spec.annotation)[0].__annotations__
        elif builder in PASSED_TO:
            names += keywords_of(PASSED_TO[builder])[0]
        else:
            takes_others = True
    return [name for name in dict.fromkeys(names) if name != "model"], takes_others


def spelling_for(builder: Callable[..., Any], name: str) -> str:
    """A keyword in the builder's own letter case."""
    names, takes_others = keywords_of(builder)
    spellings = {canonical(known): known for known in names}
    if not takes_others and canonical(name) not in spellings:
        raise UnknownNameError("setting", name, names)
    return name if name in names else spellings.get(canonical(name), name)


def is_built_in(definition: Callable[..., Any]) -> bool:
    """Whether a class or a function is this library's own."""
    return definition.__module__.startswith("kfac_family.")


def spelt_for(builder: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords in the builder's own letter case, with each table that has the key `part` built."""
    # The library's choices are all in lower case. Another package's may not be.
    own = is_built_in(getattr(builder, "func", builder))
    spelt = {}
    for name, value in keywords.items():
        if isinstance(value, str) and canonical(value) == "none" and own:  # TOML has no None
            value = None
        spelt[spelling_for(builder, name)] = canonical(value) if own and isinstance(value, str) else _built(value)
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
