"""A trial's folder among many, where damage must cost no other."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count, product
from pathlib import Path
from typing import Any

from filelock import FileLock

from kfac_analysis.errors import DamageError
from kfac_analysis.stored import read_json
from kfac_analysis.training.description import read_description
from kfac_analysis.training.folder import LOCK, METRICS, SETTINGS, folder_name, holds_nothing, read_result
from kfac_analysis.training.metrics import as_csv
from kfac_analysis.training.result import Result

TRIALS, SET_ASIDE, MEMORY = "trials", "set-aside", "memory.json"
MEMORIES = ("weights", "state", "peak")


def read_trial(trial: Path) -> Result | None:
    """Its result if it has ended. A `DamageError` if its settings or its result cannot be used."""
    if trial.is_file():
        raise DamageError(trial, "is not a folder")
    if holds_nothing(trial):
        return None
    settings = read_description(trial / SETTINGS).settings
    # The name is from before the problem's defaults were filled in.
    planned = product((settings.batch_size, None), (settings.l2, None))
    if trial.name not in (folder_name(replace(settings, batch_size=size, l2=l2)) for size, l2 in planned):
        raise DamageError(trial / SETTINGS, "has other settings than those that its folder is named after")
    return read_result(trial, settings)


def read_memory(trial: Path) -> dict[str, Any] | None:
    if not (path := trial / MEMORY).exists():
        return None
    memory = read_json(path)
    for name in MEMORIES:
        if type(memory.get(name)) is not int or not 0 <= memory[name] <= sys.maxsize:
            raise DamageError(path, f"has no valid {name}")
    return memory


def damage_in(trial: Path) -> list[DamageError]:
    try:
        result = read_trial(trial)
    except DamageError as error:
        return [error]
    found = []
    try:
        read_memory(trial)
    except DamageError as error:
        found.append(error)
    if result and not result.raised:  # One that raised may be running again.
        table = trial / METRICS
        if not table.is_file() or table.read_bytes().splitlines() != as_csv(result.metrics).encode().splitlines():
            found.append(DamageError(table, "does not hold the metrics of result.json, which is used instead"))
    return found


@contextmanager
def holding(trial: Path) -> Iterator[None]:
    """Keep other processes from training in the folder, or from clearing it too."""
    if trial.is_file():
        trial.rename(_new_place(trial) / trial.name)
    trial.mkdir(parents=True, exist_ok=True)
    with FileLock(trial / LOCK):
        yield


def set_aside(trial: Path, why: object, only: str | None = None) -> None:
    """Make room in a folder that this process is `holding`, without deleting anything."""
    if entries := [entry for entry in trial.glob(only or "*") if entry.name != LOCK]:
        place = _new_place(trial)
        for entry in entries:
            entry.rename(place / entry.name)
        print(f"{why} {'The file' if only else 'The trial'} is set aside in {place}.", file=sys.stderr, flush=True)


def _new_place(trial: Path) -> Path:
    places = (trial.parent.with_name(SET_ASIDE) / f"{trial.name}-{number}" for number in count(1))
    place = next(place for place in places if not place.exists())
    place.mkdir(parents=True)
    return place
