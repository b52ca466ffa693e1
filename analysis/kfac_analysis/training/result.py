"""What a run leaves behind."""

from dataclasses import dataclass
from pathlib import Path

from kfac_analysis.training.settings import Settings

type Row = dict[str, float]

LOSSES = ("train_loss", "held_out_loss")

RAISED = "a step raised"


@dataclass(frozen=True)
class Result:
    """A run that has ended. `metrics` has a row for each evaluation, as in its `metrics.csv`."""

    settings: Settings
    folder: Path
    metrics: list[Row]
    divergence: str | None  # why the run counts as diverged, if it does

    @property
    def label(self) -> str:
        return self.settings.method + (" (diverged)" if self.divergence else "")

    @property
    def raised(self) -> bool:
        """Whether an exception ended it, whose cause may pass or be mended."""
        return f"steps, {RAISED} " in (self.divergence or "")

    def column(self, name: str) -> list[float]:
        return [row[name] for row in self.metrics]
