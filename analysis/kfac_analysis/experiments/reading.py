"""From an experiment file to a plan, with every mistake reported at its place."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields, replace
from typing import Any

from kfac_analysis.experiments.document import Node
from kfac_analysis.experiments.options import checked_value, keyword_entries, with_weight_decay_lifted
from kfac_analysis.experiments.plan import Pairing, Plan
from kfac_analysis.experiments.search import default_space, points, read_space
from kfac_analysis.problems import PROBLEMS
from kfac_analysis.training.methods import builder_of
from kfac_analysis.training.naming import imported, is_import_path, normalised
from kfac_analysis.training.result import LOSSES
from kfac_analysis.training.settings import BUDGETS, DTYPES, OBJECTIVE, SCHEDULES, Settings
from kfac_layers import canonical

MAX_REPEATS = 1000  # of trials, and of seeds
MAX_RUNS = 10_000  # in all
DEFAULT_SEEDS = 3

_SETTINGS = [field.name for field in fields(Settings) if field.name not in ("problem", "method", "seed")]
_SHARED = [*_SETTINGS, "seeds", "search"]
_CHOICES = {"schedule": SCHEDULES, "dtype": DTYPES}
# A closer table that gives one of a group replaces the whole group.
_GROUPS = (BUDGETS, ("evaluate_every", "evaluate_from", "evaluations"))

type Entries = dict[str, Node]


@dataclass(frozen=True)
class Places:
    """Where a pairing's settings were given."""

    method: Node
    entries: Entries

    def of(self, message: str) -> Node:
        """The entry that a refusal names first, or else the method's table."""
        named = (word for word in re.findall(r"\w+", message) if word in self.entries.keys() - {"problem", "method"})
        return self.entries.get(next(named, ""), self.method)


def read_plan(document: Node, device: str | None = None) -> tuple[Plan, list[Places]]:
    """The plan, and the places of each of its pairings. `device` replaces the file's."""
    top = _for_every_method(document.entries([*_SHARED, "problems", "methods", "tuning", "threads"]))
    methods = _labelled(document, top, "method", [], builder_of)
    problems = _labelled(document, top, "problem", ["target", "methods"], _problem_builder)
    tuning = _for_every_method(top["tuning"].entries([*_SETTINGS, "trials", "select"])) if "tuning" in top else {}
    if "tuning" in top and "trials" not in tuning:
        raise top["tuning"].error("Say how many trials each method gets, as in trials = 8.")
    chosen = {"device": Node(device, source="--device")} if device else {}

    too_many = document.error(f"An experiment has at most {MAX_RUNS:,} trials and runs. Split this one.")
    if len(problems) * len(methods) > MAX_RUNS:
        raise too_many

    pairings, places, total = [], [], 0
    for problem, (_, given) in problems.items():
        of_problem, rivals = _for_every_method(given), []
        closest = of_problem["methods"].entries(methods, "method") if "methods" in of_problem else {}
        target = _read_target(of_problem["target"], methods) if "target" in of_problem else None
        for method, (place, of_method) in methods.items():
            of_both = closest[method].entries([*_SHARED, "published"]) if method in closest else {}
            layers = [top, of_problem, *map(with_weight_decay_lifted, (of_method, of_both)), chosen]
            rivals.append(pairing := _pairing(problem, method, place, layers, tuning))
            places.append(_places(place, layers, pairing.settings))
            if (total := total + len(pairing.points) + len(pairing.seeds)) > MAX_RUNS:
                raise too_many
        pairings += _with_target(rivals, target, top | of_problem)
    if not total:
        raise document.error("There is nothing to run: no seeds, and no tuning trials.")
    threads = top["threads"].as_count(1, 1024) if "threads" in top else None
    select = tuning["select"].as_choice("loss", LOSSES) if "select" in tuning else LOSSES[0]
    return Plan(pairings, select, threads), places


def _for_every_method(entries: Entries) -> Entries:
    """Outside a method's tables `weight_decay` is the problem's, as in `Problem`: the objective's L2 coefficient."""
    if {"weight_decay", "l2"} <= entries.keys():
        raise entries["l2"].error("l2 is given twice: outside a method's table, weight_decay sets it too.")
    return with_weight_decay_lifted({"l2" if name == "weight_decay" else name: node for name, node in entries.items()})


def _with_target(rivals: list[Pairing], target: float | str | None, shared: Entries) -> list[Pairing]:
    """A number is a value of the problem's objective, and so not for a method whose table changes that."""
    usual = [shared[name].value if name in shared else None for name in OBJECTIVE]
    kept = [isinstance(target, str) or [getattr(each.settings, name) for name in OBJECTIVE] == usual for each in rivals]
    return [
        replace(each, target=target) if same or not any(kept) else each for each, same in zip(rivals, kept, strict=True)
    ]


def _places(method: Node, layers: list[Entries], settings: Settings) -> Places:
    entries: Entries = {}
    for layer in layers:
        entries |= layer | (_options(layer["options"], settings) if "options" in layer else {})
    return Places(method, entries)


def _problem_builder(name: str) -> object:
    return imported(name) if is_import_path(name) else PROBLEMS[name]


def _labelled(
    document: Node, top: Entries, kind: str, extra: list[str], find: Callable[[str], object]
) -> dict[str, tuple[Node, Entries]]:
    """The table of each label. A label is also the name, unless the table gives that."""
    section = top.get(f"{kind}s")
    if section is None or not section.value:
        raise document.error(f'Name at least one {kind}, as in {kind}s = ["..."] or [{kind}s.NAME].')
    if isinstance(section.value, str):
        raise section.error(f'Expected a list, as in {kind}s = ["{section.value}"].')
    if isinstance(section.value, list):
        names = [section.child(str(name), name).as_text() for name in section.value]
        tables = [(name, section.child(name, {})) for name in names]
    else:
        tables = list(section.items().items())
    labelled: dict[str, tuple[Node, Entries]] = {}
    seen = set()
    for label, table in tables:
        if canonical(label) in seen:
            raise table.error(f"The {kind} {label!r} is listed twice.")
        seen.add(canonical(label))
        entries = table.entries([*_SHARED, kind, *extra])
        name = entries.setdefault(kind, replace(table, value=label))
        with name.blamed():
            find(normalised(name.as_text()))
        labelled[label] = table, entries
    return labelled


def _pairing(problem: str, method: str, place: Node, layers: list[Entries], tuning: Entries) -> Pairing:
    entries = {name: node for layer in layers for name, node in layer.items()}
    settings = Settings(normalised(entries["problem"].value), normalised(entries["method"].value))
    for layer in layers:
        settings = _overridden(settings, layer)
    if not any(getattr(settings, name) for name in BUDGETS):
        raise place.error(f"It has no budget on {problem}. Give one of {', '.join(BUDGETS)}.")
    seeds = _read_seeds(entries["seeds"]) if "seeds" in entries else list(range(DEFAULT_SEEDS))
    pairing = Pairing(problem, method, settings, seeds, published=_read_curve(entries.get("published")))

    space = read_space(entries["search"], settings.method) if "search" in entries else default_space(settings)
    if "trials" not in tuning:
        if space and "search" in entries:
            raise entries["search"].error("A search needs trials: add [tuning] with trials = 8, say.")
        return pairing
    if not space and "search" not in entries:
        raise place.error("It has no learning rate to search around. Give it a search, or search = {} for none.")
    # A seed of their own, so that the luck of the best trial is not reported as its merit.
    start = replace(_overridden(_overridden(settings, tuning), layers[-1]), seed=max(seeds, default=-1) + 1)
    return replace(pairing, tuning=start, points=points(space, tuning["trials"].as_count(0, MAX_REPEATS)))


def _overridden(settings: Settings, layer: Entries) -> Settings:
    for group in _GROUPS:
        if layer.keys() & group:
            settings = replace(settings, **dict.fromkeys(group, None))  # type: ignore[arg-type]
    for name in _SETTINGS:
        if node := layer.get(name):
            value = _read_setting(name, node, settings)
            with node.blamed():
                settings = replace(settings, **{name: value})
    return settings


def _read_setting(name: str, node: Node, settings: Settings) -> Any:
    if name == "options":
        return settings.options | {key: checked_value(entry) for key, entry in _options(node, settings).items()}
    if name in _CHOICES:
        return node.as_choice(name, _CHOICES[name])
    return node.as_text().strip().lower() if name == "device" else checked_value(node)


def _options(node: Node, settings: Settings) -> Entries:
    return keyword_entries(node.items(), builder_of(settings.method))


def _read_seeds(node: Node) -> list[int]:
    if not isinstance(node.value, list):
        return list(range(node.as_count(0, MAX_REPEATS)))
    seeds = [replace(node, value=seed).as_count(0, 2**31) for seed in node.value]
    if not len(set(seeds)) == len(seeds) <= MAX_REPEATS:
        raise node.error(f"Expected at most {MAX_REPEATS:,} different seeds, not {node.value!r}.")
    return seeds


def _read_target(node: Node, methods: Collection[str]) -> float | str:
    if not isinstance(node.value, str):
        return _read_number(node)
    return next(iter(replace(node, value={node.value: None}).entries(methods, "method")))


def _read_number(node: Node) -> float:
    if not (type(node.value) in (int, float) and math.isfinite(node.value)):
        raise node.error(f"Expected a finite number, not {node.value!r}.")
    return float(node.value)


def _read_curve(node: Node | None) -> list[list[float]]:
    if node is None:
        return []
    if not (isinstance(node.value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in node.value)):
        raise node.error(f"Expected pairs of an epoch and a loss, as in [[1, 169.0], [2, 109.6]], not {node.value!r}.")
    return [[_read_number(replace(node, value=number)) for number in pair] for pair in node.value]
