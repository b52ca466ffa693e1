"""Brings checkpoints of earlier formats to the present one. The names here are those of stored files."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from kfac_family.core.part import KIND, Part
from kfac_family.damping.policies import Balanced, Relaxing, as_policy
from kfac_family.engine.recipe import Recipe
from kfac_family.steps.bounds import TrustRegion
from kfac_family.steps.polyak import Polyak
from kfac_family.steps.rules import Masking, Momentum, Nesterov
from kfac_layers import Layout

# By the class that version 1 saved, or any that it derives from: each attribute's name now, or None if it has gone.
RENAMED_IN_2: dict[str, dict[str, str | None]] = {
    "preconditioner": {"headroom": "remaining loss", "sizes_steps": None},
    "blocks": {"inner": "inner parameters"},
    "block": {
        "owner": "estimator",
        "reason": "fallback reason",
        "awaited": "statistics due",
        "owed": "inverse due",
        "fresh": "inverse stale",
        "warm": "warm started",
        "damped_at": "damped at",
    },
    "Secant": {"sized": None},
    "SecantKronecker": {"before": "batch means"},
    "Eigenbasis": {"dense": "dense sides"},
    "CorrectedEigenbasis": {"measured": "scales measured"},
    "Relaxing": {"promise": "predicted decrease", "pace": "decay exponent", "input_share": "input share"},
    "LevenbergMarquardt": {"last": "last update", "last_change": "last change", "last_objective": "last objective"},
    "TrustRegion": {
        "progress": "decay fit",
        "gain": "allowed decrease",
        "lengths": "usual decrease",
        "trust": "radius",
    },
    "decay fit": {"squared_weights": "squared weights"},
}
# The library's inner parts, each with an attribute that tells it from a user's part of the same name.
INNER_IN_1 = {
    ("Recipe", "preconditioner"): "recipe",
    ("Preconditioner", "sizes_steps"): "preconditioner",
    ("Blocks", "patterns"): "blocks",
    ("Block", "awaited"): "block",
    ("Progress", "squared_weights"): "decay fit",
}
DEFAULT_IN_1: dict[type[Part], type[Part]] = {Balanced: Relaxing, Nesterov: Momentum, Polyak: TrustRegion}
COUNTS_IN_2 = {"rows": "row count", "examples": "example count"}


def from_version_1(recipe: dict[str, Any]) -> dict[str, Any]:
    """Version 1 held each part as its class's name and its attributes."""
    ancestors = {kind.__name__: [base.__name__ for base in kind.__mro__] for kind in _kinds_of(Part)}

    def converted(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(converted, value))
        if not isinstance(value, Mapping):
            return value
        inner = {name: converted(each) for name, each in value.items()}
        if KIND not in inner:
            return inner
        kind = inner.pop(KIND)
        kind = next((new for (old, mark), new in INNER_IN_1.items() if old == kind and mark in inner), kind)
        lineage = ancestors.get(kind, [kind])
        renamed = {old: new for base in lineage for old, new in RENAMED_IN_2.get(base, {}).items()}
        state = {new: each for name, each in inner.items() if (new := renamed.get(name, name))}
        if "LevenbergMarquardt" in lineage:
            state |= {"means": (0.0,) * 5, "was relative": False}
        if "TraceRatio" in lineage:
            state["by_rows"] = False
        if kind == "recipe":
            state |= {"rounding residuals": {}, "began in format": 1}
            state["damping unit"] = state["preconditioner"] and state["preconditioner"]["state"].pop("unit")
        elif kind == "preconditioner":
            state |= {"damping": None, "saturation": 1.0, "output curvatures": None}
        elif kind == "blocks":
            _keep_structure(state)
            patterns = {"patterns": state.pop("patterns")}
            return {KIND: "blocks", "settings": patterns, "state": state | {"forward order": {}}}
        elif kind == "block":
            rule = state["rule"]["state"]
            state["factorised"] = bool(rule["inverses"])
            if "rows" in rule["moments"] and not rule["moments"]["rows"].ndim:  # or else a rule's own statistic
                rule["moments"] = {COUNTS_IN_2.get(name, name): each for name, each in rule["moments"].items()}
        return {KIND: kind, "settings": {}, "state": state}

    return converted(recipe)  # type: ignore[no-any-return]


def restore_earlier_parts(recipe: Recipe, stored: Mapping[str, Any]) -> None:
    """A run that began in format 1 goes on with the parts that were then the defaults, whose state it holds."""
    values = stored["settings"] | stored["state"]
    if recipe.began_in_format == 1:  # an earlier load may have swapped parts that this checkpoint needs
        recipe.damping = deepcopy(as_policy(recipe.choices.damping))
        recipe.rules = [deepcopy(rule) for rule in recipe.choices.steps]
    if values["began in format"] != 1:
        return
    kinds = {each[KIND] for each in (values["damping"], *values["rules"])}

    def earlier(part: Any) -> Any:
        kind = DEFAULT_IN_1.get(type(part))
        return kind() if kind is not None and kind.__name__ in kinds else part

    recipe.damping = earlier(recipe.damping)
    recipe.rules = [earlier(rule) for rule in recipe.rules if type(rule) is not Masking]


def _keep_structure(blocks: dict[str, Any]) -> None:
    """Version 1 split no side: each was whole, or had no matrix, which is a width of 0."""
    for estimator in blocks["estimators"]:
        estimator["state"]["dense"] = True
    for each in blocks["blocks"]:
        layout, block = Layout.from_dict(each["layout"]), each["block"]["state"]
        estimator = blocks["estimators"][block["estimator"]]["state"]
        sizes = {"inputs": layout.inputs, "outputs": layout.outputs}
        widths = {side: size * (layout.groups * size**2 <= estimator["max_width"] ** 2) for side, size in sizes.items()}
        if layout.one_hot and estimator["sharing"] == "expand":
            widths["inputs"] = 0
        block |= {"block widths": widths, "awaits rows": False}


def _kinds_of(base: type[Part]) -> list[type[Part]]:
    return [kind for child in base.__subclasses__() for kind in (child, *_kinds_of(child))]
