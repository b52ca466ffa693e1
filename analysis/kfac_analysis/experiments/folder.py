"""An experiment's folder: its plan, and a run folder for each trial, named after its settings."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from kfac_analysis.atomic import PARTIAL_SUFFIX
from kfac_analysis.errors import InputError
from kfac_analysis.experiments.plan import Pairing, Plan
from kfac_analysis.stored import read_json, write_json
from kfac_analysis.training.folder import LOCK, RESULT, RunFolder, folder_name
from kfac_analysis.training.result import Result
from kfac_analysis.training.settings import Settings

PLAN, TRIALS, MEMORY = "experiment.json", "trials", "memory.json"


@dataclass(frozen=True)
class Outcome:
    """Where an experiment stands: of its `total` trials and runs, `remaining` have not ended."""

    folder: Path
    total: int
    remaining: int
    diverged: int


class ExperimentFolder:
    """Trials of earlier versions of the plan stay, and are used again wherever their settings recur."""

    def __init__(self, path: Path, plan: Plan) -> None:
        self.path, self.plan = path, plan

    @classmethod
    def open(cls, path: str | Path) -> "ExperimentFolder":
        path = Path(path).expanduser()
        if not (path / PLAN).exists():
            raise InputError(f"{path} holds no experiment: it has no {PLAN}.")
        return cls(path, Plan.from_json(read_json(path / PLAN, "Run the experiment again to have it rewritten.")))

    def create(self) -> None:
        strangers = {entry.name for entry in self.path.glob("*")} - {LOCK, PLAN + PARTIAL_SUFFIX}
        if self.path.is_file() or (strangers and PLAN not in strangers):
            raise InputError(f"{self.path} is neither empty nor an experiment's folder. Choose another with --out.")
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / LOCK):
            write_json(self.path / PLAN, self.plan.to_json())

    def path_of(self, settings: Settings) -> Path:
        return self.path / TRIALS / folder_name(settings)

    def result(self, settings: Settings) -> Result | None:
        return RunFolder(self.path_of(settings), settings).load_result()

    def best_point(self, pairing: Pairing) -> dict[str, Any] | None:
        """The values that won the search; None until it has ended, or if every trial diverged."""
        results = [self.result(trial) for trial in pairing.trials()]
        if not all(results):
            return None
        losses = [math.inf if r.divergence else r.metrics[-1][self.plan.select] for r in results if r]
        finite = [(loss, index) for index, loss in enumerate(losses) if math.isfinite(loss)]
        return pairing.points[min(finite)[1]] if finite else None if losses else {}

    def runs(self, pairing: Pairing) -> list[Settings]:
        """The runs over seeds, once it is known what they are."""
        return [] if (point := self.best_point(pairing)) is None else pairing.runs(point)

    def outcome(self) -> Outcome:
        total, ended = 0, []
        for pairing in self.plan.pairings:
            trials, runs = [self.result(trial) for trial in pairing.trials()], self.runs(pairing)
            hopeless = all(trials) and not runs
            total += len(trials) + (0 if hopeless else len(pairing.seeds))
            ended += [result for result in (*trials, *map(self.result, runs)) if result]
        return Outcome(self.path, total, total - len(ended), sum(bool(result.divergence) for result in ended))

    def memory(self, settings: Settings) -> dict[str, Any] | None:
        path = self.path_of(settings) / MEMORY
        return read_json(path, "Delete it to have it measured again.") if path.exists() else None

    def save_memory(self, settings: Settings, memory: dict[str, int]) -> None:
        with FileLock(self.path / LOCK):
            write_json(self.path_of(settings) / MEMORY, memory)


def merge_experiments(out: str | Path, *shards: str | Path) -> Path:
    """Copy the finished trials of one experiment's shards into `out`, which may be one of them.

    The shards are left as they are, and so is any trial that `out` has finished.
    """
    out = Path(out).expanduser()
    folders = [ExperimentFolder.open(path) for path in (*shards, *([out] if (out / PLAN).exists() else []))]
    if not shards:
        raise InputError("Name at least one folder to merge.")
    for folder in folders:
        if folder.plan != folders[0].plan:
            raise InputError(f"{folder.path} and {folders[0].path} hold different experiments.")
    ExperimentFolder(out, folders[0].plan).create()
    for folder in folders:
        for result in folder.path.glob(f"{TRIALS}/*/{RESULT}"):
            if not (copy := out / result.relative_to(folder.path)).exists():
                # The result comes last and whole, since it says that the trial has ended.
                shutil.copytree(result.parent, copy.parent, ignore=shutil.ignore_patterns(RESULT), dirs_exist_ok=True)
                write_json(copy, read_json(result, "Delete it to have the trial run again."))
    return out
