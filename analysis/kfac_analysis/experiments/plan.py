"""What an experiment runs: for each problem and method, the tuning trials and then one run for each seed."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from kfac_analysis.experiments.search import with_values
from kfac_analysis.stored import VERSION_KEY
from kfac_analysis.training.settings import Settings


@dataclass(frozen=True)
class Pairing:
    """One method on one problem, each under the label that the report shows."""

    problem: str
    method: str
    settings: Settings
    seeds: list[int]
    target: float | str | None = None  # a training loss, or the method whose final one it is
    tuning: Settings | None = None  # what the trials start from
    points: list[dict[str, Any]] = field(default_factory=list)
    published: list[list[float]] = field(default_factory=list)  # others' [epoch, training loss], to draw beside ours

    def trials(self) -> list[Settings]:
        return [with_values(self.tuning or self.settings, point) for point in self.points]

    def runs(self, point: dict[str, Any]) -> list[Settings]:
        return [replace(with_values(self.settings, point), seed=seed) for seed in self.seeds]


@dataclass(frozen=True)
class Plan:
    pairings: list[Pairing]
    select: str = "train_loss"  # the best trial has the least of this at its end
    threads: int | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Plan":
        pairings = []
        for entry in stored["pairings"]:
            given = (name for name in ("settings", "tuning") if entry[name])
            pairings.append(
                Pairing(**entry | {name: Settings.from_json(entry[name], stored[VERSION_KEY]) for name in given})
            )
        return cls(pairings, stored["select"], stored["threads"])
