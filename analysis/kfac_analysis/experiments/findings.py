"""What the runs of one method on one problem found, taken together over seeds."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from kfac_analysis.experiments.folder import ExperimentFolder, Trial, best_of
from kfac_analysis.experiments.plan import Pairing
from kfac_analysis.reporting.estimate import Array, Estimate
from kfac_analysis.training.description import Description, read_description
from kfac_analysis.training.folder import SETTINGS
from kfac_analysis.training.result import Result, Row


@dataclass(frozen=True)
class Finding:
    pairing: Pairing
    trials: list[Trial]
    best: Trial | None  # of the trials so far
    point: dict[str, Any] | None  # at which the seeds ran
    runs: list[Result]
    memory: dict[str, Any] | None

    @classmethod
    def of(cls, pairing: Pairing, folder: ExperimentFolder) -> "Finding":
        trials, runs = folder.ended_trials(pairing), folder.runs(pairing)
        return cls(
            pairing,
            trials,
            best_of(trials, folder.plan.select),
            folder.best_point(pairing),
            [result for result in map(folder.result, runs) if result],
            next(filter(None, map(folder.memory, runs)), None),
        )

    def of_runs(self) -> Description | None:
        return described(self.runs[0]) if self.runs else None

    def of_trials(self) -> Description | None:
        return described(self.trials[0][1]) if self.trials else None

    @property
    def finished(self) -> list[Result]:
        return [run for run in self.runs if not run.divergence]

    def won(self, point: dict[str, Any]) -> bool:
        """So far. If the winning trial is damaged, none of the others has."""
        return point == (self.point or (self.best and self.best[0]))

    def final(self, column: str) -> Estimate | None:
        return spread([run.metrics[-1][column] for run in self.finished])

    def tried(self, setting: str) -> list[tuple[float, Result]]:
        """The trials that gave this setting a positive number, in its order."""
        numbers = [(point[setting], run) for point, run in self.trials if isinstance(point.get(setting), int | float)]
        return sorted((trial for trial in numbers if trial[0] > 0), key=lambda trial: trial[0])

    def band(self, along: str, column: str) -> tuple[Array, Array]:
        """Positions that every finished run has passed, and the least, median and greatest value at each."""
        end = min(run.metrics[-1][along] for run in self.finished)
        positions = np.unique(np.minimum([x for run in self.finished for x in run.column(along)], end))
        curves = [np.interp(positions, run.column(along), run.column(column)) for run in self.finished]
        return positions, np.quantile(curves, [0, 0.5, 1], axis=0)

    def at_target(self, target: float, column: str) -> list[float]:
        """For each run, the column's value on reaching the target; infinite if it never did, or diverged."""
        return [math.inf if run.divergence else _on_reaching(run.metrics, target, column) for run in self.runs]


def described(run: Result) -> Description:
    return read_description(run.folder / SETTINGS)


def spread(values: list[float]) -> Estimate | None:
    """The median, the least and the greatest."""
    return Estimate(float(np.median(values)), float(min(values)), float(max(values))) if values else None


def _on_reaching(rows: list[Row], target: float, column: str) -> float:
    if rows[0]["train_loss"] <= target:
        return rows[0][column]
    for before, after in pairwise(rows):
        if after["train_loss"] <= target:
            share = (before["train_loss"] - target) / (before["train_loss"] - after["train_loss"])
            return before[column] + share * (after[column] - before[column])
    return math.inf
