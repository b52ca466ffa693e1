"""What the terminal shows while a run trains."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from kfac_analysis.training.result import Row


def describe(row: Row) -> str:
    return (
        f"epoch {round(row['epoch'], 2):g}, {row['seconds']:.1f} s: "
        f"training loss {row['train_loss']:.5g}, held out {row['held_out_loss']:.5g}"
    )


@contextmanager
def progress_bar(title: str, visible: bool, passing: bool = False) -> Iterator[Callable[[float, Row], None]]:
    """Yield a function that takes the share of the run that is done, and its latest evaluation.

    A `passing` bar leaves nothing behind, on a terminal or in a log.
    """
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, quiet=not visible)
    # A log file cannot redraw a bar, so it gets a line for each evaluation.
    drawn = visible and (console.is_terminal or console.is_jupyter)
    text = TextColumn("{task.description}", markup=False)
    columns = text, BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, refresh_per_second=4, disable=not drawn, transient=passing) as bar:
        task = bar.add_task(title, total=1)

        def show(share: float, row: Row) -> None:
            line = f"{title}  {describe(row)}"
            if not (drawn or passing) and line != bar.tasks[0].description:
                console.print(line, soft_wrap=True)
            bar.update(task, completed=share, description=line)

        yield show
