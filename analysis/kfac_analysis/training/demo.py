"""A short race on data that needs no download."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from kfac_analysis.problems import PROBLEMS
from kfac_analysis.training.plots import plot_losses
from kfac_analysis.training.rehearsal import rehearse
from kfac_analysis.training.result import Result
from kfac_analysis.training.run import run
from kfac_analysis.training.settings import DEFAULT_PROBLEM, DEMO_SECONDS, Settings

# Adam's rate is the best of a sweep on this problem and budget. The others run at their defaults.
_RATES = {"kbfgs": None, "kfac": None, "adam": 5e-3}


def demo(seconds: float = DEMO_SECONDS, out: str | Path = "runs") -> list[Result]:
    """Train K-BFGS, K-FAC and Adam for `seconds` each; print a table and save a plot.

    Each call races afresh, in a new folder under `out`.
    """
    entrants = [
        Settings(DEFAULT_PROBLEM, method, seconds=seconds, lr=lr, evaluate_every=40) for method, lr in _RATES.items()
    ]
    folder = _new_folder(Path(out).expanduser())
    console = Console(markup=False, highlight=False)
    console.print(f"Training {DEFAULT_PROBLEM} for {seconds:g} seconds with each method.")
    problem = PROBLEMS[DEFAULT_PROBLEM](None)
    for settings in entrants:
        rehearse(problem, settings)
    results = [run(problem, settings, folder / settings.method) for settings in entrants]
    plot = folder / "race.png"
    plot_losses(results, ["seconds", "epoch"], plot)
    console.print(_standings(results))
    console.print(f"Plot: {plot}", soft_wrap=True, emoji=False)
    return results


def _new_folder(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    numbers = count(1)
    while True:
        folder = parent / f"demo-{next(numbers)}"
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder


def _standings(results: Sequence[Result]) -> Table:
    formats = {
        "Steps": ("step", "d"),
        "Seconds": ("seconds", ".1f"),
        "Training loss": ("train_loss", ".2f"),
        "Held-out loss": ("held_out_loss", ".2f"),
    }
    table = Table("Method", box=box.SIMPLE_HEAD)
    for heading in formats:
        table.add_column(heading, justify="right")
    for result in results:
        cells = (format(result.metrics[-1][name], spec) for name, spec in formats.values())
        table.add_row(result.label, *cells)
    return table
