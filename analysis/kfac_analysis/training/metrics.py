"""A run's evaluations, as its files hold them."""

import csv
import io
import math
from pathlib import Path

from kfac_analysis.errors import DamageError
from kfac_analysis.training.result import LOSSES, Row

_CLOCKS = ("step", "epoch", "seconds", "cpu_seconds")
# JSON has no NaN or infinity, so those travel as the strings that `float` reads.
_NOT_FINITE = ("nan", "inf", "-inf")


def as_csv(metrics: list[Row]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in metrics for name in row)))
    writer.writeheader()
    writer.writerows(metrics)
    return text.getvalue()


def as_json(metrics: list[Row]) -> list[dict[str, float | str]]:
    return [{name: x if math.isfinite(x) else str(x) for name, x in row.items()} for row in metrics]


def read_metrics(stored: object, path: Path, advice: str) -> list[Row]:
    """The rows, once each is known to have the numbers that a report reads."""
    if not (isinstance(stored, list) and stored and all(isinstance(row, dict) for row in stored)):
        raise DamageError(path, "has no metrics", advice)
    rows = [{name: float(x) if x in _NOT_FINITE else x for name, x in row.items()} for row in stored]
    for number, row in enumerate(rows, 1):
        for name in (*_CLOCKS, *LOSSES, *row):
            if type(row.get(name)) not in (int, float) or (name in _CLOCKS and not 0 <= row[name] < math.inf):
                raise DamageError(path, f"has no valid {name} in row {number} of its metrics", advice)
    return rows
