"""An experiment's folder: its plan, and a run folder for each trial, named after its settings."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock

from kfac_analysis.atomic import PARTIAL_SUFFIX
from kfac_analysis.checks import refuse_a_file
from kfac_analysis.errors import DamageError, InputError
from kfac_analysis.experiments.plan import Pairing, Plan
from kfac_analysis.experiments.trials import MEMORY, TRIALS, damage_in, read_memory, read_trial
from kfac_analysis.stored import read_json, write_json
from kfac_analysis.training.folder import LOCK, folder_name
from kfac_analysis.training.result import Result
from kfac_analysis.training.settings import Settings

PLAN = "experiment.json"
_TUNING_LOCK = ".tuning-{}.lock"

type Trial = tuple[dict[str, Any], Result]  # the searched values, and how they fared


@dataclass(frozen=True)
class Outcome:
    """Where an experiment stands: of its `total` trials and runs, `remaining` have not ended."""

    folder: Path
    total: int
    remaining: int
    diverged: int
    raised: int  # of those that count as diverged, how many ended in an exception
    damage: tuple[str, ...] = ()  # a message for each file that cannot be used

    def __str__(self) -> str:
        errors = f", {self.raised} of them by an error" if self.raised else ""
        counts = f"{self.total - self.remaining} of {self.total} runs have ended; {self.diverged} diverged{errors}."
        advice = ["Run the experiment again to replace what is damaged."] if self.damage else []
        return " ".join([counts, *self.damage, *advice])


class ExperimentFolder:
    """Trials of earlier versions of the plan stay, and are used again wherever their settings recur."""

    def __init__(self, path: Path, plan: Plan) -> None:
        self.path, self.plan = path, plan

    @classmethod
    def open(cls, path: str | Path) -> "ExperimentFolder":
        path = Path(path).expanduser()
        if not (path / PLAN).exists():
            raise InputError(f"{path} holds no experiment: it has no {PLAN}.")
        advice = "Run the experiment again to have it rewritten."
        stored = read_json(path / PLAN, advice)
        try:
            return cls(path, Plan.from_json(stored))
        except (KeyError, TypeError, InputError) as error:
            raise InputError(f"{path / PLAN} is damaged ({error!r}). {advice}") from error

    def refuse_if_foreign(self) -> None:
        refuse_a_file(self.path)
        strangers = {entry.name for entry in self.path.glob("*")} - {LOCK, PLAN + PARTIAL_SUFFIX}
        if strangers and PLAN not in strangers:
            raise InputError(f"{self.path} is neither empty nor an experiment's folder. Choose another with --out.")

    def create(self) -> None:
        self.refuse_if_foreign()
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / LOCK):
            write_json(self.path / PLAN, self.plan.to_json())

    @contextmanager
    def tuning(self) -> Iterator[None]:
        """Let other processes in this folder know that this one has trials to finish."""
        lock = self.path / _TUNING_LOCK.format(uuid4().hex)
        try:
            with FileLock(lock):
                yield
        finally:
            _remove_lock(lock)

    def others_are_tuning(self) -> bool:
        return any(self.path.glob(_TUNING_LOCK.format("*")))

    def wait_for_tuning(self) -> None:
        """Return when no live process is running trials here. The system frees a killed one's lock."""
        for lock in self.path.glob(_TUNING_LOCK.format("*")):
            with FileLock(lock):
                pass
            _remove_lock(lock)

    def path_of(self, settings: Settings) -> Path:
        return self.path / TRIALS / folder_name(settings)

    def result(self, settings: Settings) -> Result | None:
        """None if the run has not ended, or is damaged."""
        with suppress(DamageError):
            return read_trial(self.path_of(settings))
        return None

    def ended_trials(self, pairing: Pairing) -> list[Trial]:
        tried = zip(pairing.points, map(self.result, pairing.trials()), strict=True)
        return [(point, result) for point, result in tried if result]

    def best_point(self, pairing: Pairing) -> dict[str, Any] | None:
        """The values that won the search; None until it has ended, or if every trial diverged."""
        if not pairing.points:
            return {}
        trials = self.ended_trials(pairing)
        best = best_of(trials, self.plan.select)
        if len(trials) == len(pairing.points):
            return best[0] if best else None
        ended = [point for point, _ in trials]
        lost = [each for each in zip(pairing.points, pairing.trials(), strict=True) if each[0] not in ended]
        if not all(damage_in(self.path_of(trial)) for _, trial in lost):
            return None
        # The seeds show which trial won. If a search was made longer and has two winners, the later one beat the other.
        possible = [point for point in pairing.points if point not in ended or (best and point == best[0])]
        return next((point for point in reversed(possible) if any(map(self.result, pairing.runs(point)))), None)

    def runs(self, pairing: Pairing) -> list[Settings]:
        """The runs over seeds, once it is known what they are."""
        return [] if (point := self.best_point(pairing)) is None else pairing.runs(point)

    def outcome(self) -> Outcome:
        total, ended, paths = 0, [], list[Path]()
        for pairing in self.plan.pairings:
            trials, runs = [self.result(trial) for trial in pairing.trials()], self.runs(pairing)
            hopeless = all(trials) and not runs
            total += len(trials) + (0 if hopeless else len(pairing.seeds))
            ended += [result for result in (*trials, *map(self.result, runs)) if result]
            paths += map(self.path_of, pairing.trials() + runs)
        damage = tuple(str(error) for path in dict.fromkeys(paths) for error in damage_in(path))
        diverged, raised = sum(bool(run.divergence) for run in ended), sum(run.raised for run in ended)
        return Outcome(self.path, total, total - len(ended), diverged, raised, damage)

    def memory(self, settings: Settings) -> dict[str, Any] | None:
        with suppress(DamageError):
            return read_memory(self.path_of(settings))
        return None

    def save_memory(self, settings: Settings, memory: dict[str, int]) -> None:
        with FileLock(self.path / LOCK):
            write_json(self.path_of(settings) / MEMORY, memory)


def _remove_lock(path: Path) -> None:
    with suppress(OSError):  # Another process has removed it, or on Windows has it open and will.
        path.unlink()


def best_of(trials: list[Trial], loss: str) -> Trial | None:
    """The first trial that ended with the least of this loss."""
    sound = [(point, run) for point, run in trials if not run.divergence and math.isfinite(run.metrics[-1][loss])]
    return min(sound, key=lambda trial: trial[1].metrics[-1][loss], default=None)
