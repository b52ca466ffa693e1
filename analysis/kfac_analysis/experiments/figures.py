"""An experiment's figures."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kfac_analysis.experiments.findings import Finding, by_problem
from kfac_analysis.reporting.estimate import Estimate
from kfac_analysis.reporting.style import GREY, draw, legend_below, logarithmic, looks, panels
from kfac_analysis.reporting.table import Table

_LABELS = {
    "step": "steps",
    "epoch": "epochs",
    "seconds": "seconds",
    "cpu_seconds": "CPU seconds",
    "train_loss": "training loss",
    "held_out_loss": "held-out loss",
    "peak_mb": "peak memory, MB",
    "lr": "learning rate",
    "damping": "damping",
}
# The first fall of the loss would squeeze the rest of the curves into a corner.
_CROPPED_START = 0.08


def _grid(count: int, row_height: float) -> tuple[Figure, list[Axes]]:
    columns = min(count, 2)
    figure, axes = panels(rows := math.ceil(count / columns), columns, row_height * rows + 0.5)
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


def losses(findings: list[Finding], along: str) -> Figure:
    """A row for each problem: the median over seeds, in a band from the least to the greatest."""
    problems = by_problem([finding for finding in findings if finding.runs])
    style = looks(finding.pairing.method for finding in findings)
    figure, axes = _grid(2 * len(problems), 2.1)
    cells = ((*problem, column) for problem in problems.items() for column in ("train_loss", "held_out_loss"))
    for panel, (problem, rivals, column) in zip(axes, cells, strict=True):
        shown = [value for f in rivals for value in _draw_runs(panel, f, along, column, style[f.pairing.method])]
        if (along, column) == ("epoch", "train_loss"):
            for finding in rivals:
                _draw_published(panel, finding, style[finding.pairing.method]["color"])
        panel.set(title=problem, xlabel=_LABELS[along], ylabel=_LABELS[column])
        _frame(panel, shown)
    legend_below(figure, axes)
    return figure


def _draw_runs(panel: Axes, finding: Finding, along: str, column: str, style: dict[str, Any]) -> list[float]:
    """Draw one method, and return the values that must be in view."""
    for run in (run for run in finding.runs if run.divergence):
        panel.plot(run.column(along), run.column(column), color=style["color"], linestyle=":", linewidth=0.8)
        draw(panel, [], [], "a run that diverged", color=GREY, linestyle=":")
    if not finding.finished:
        return []
    x, (least, median, greatest) = finding.band(along, column)
    draw(panel, x, median, finding.pairing.method, **style, markevery=[-1])
    panel.fill_between(x, least, greatest, color=style["color"], alpha=0.2, linewidth=0)
    return [float(np.interp(_CROPPED_START * x[-1], x, median)), median[-1], least.min()]


def _draw_published(panel: Axes, finding: Finding, colour: str) -> None:
    end = max(run.metrics[-1]["epoch"] for run in finding.runs)
    if points := [point for point in finding.pairing.published if point[0] <= 1.25 * end]:
        epochs, values = zip(*points, strict=True)
        name = f"{finding.pairing.method}, as published"
        draw(panel, epochs, values, name, color=colour, linestyle="", marker="o", markersize=6, fillstyle="none")


def _frame(panel: Axes, values: list[float]) -> None:
    finite = list(filter(math.isfinite, values))
    low, high = min(finite, default=0.0), max(finite, default=0.0)
    if 0 < low < high:
        logarithmic(panel, "y")
        margin = (high / low) ** 0.06
        panel.set_ylim(low / margin, high * margin)
    elif low < high:
        panel.set_ylim(low - 0.06 * (high - low), high + 0.06 * (high - low))


def bars(table: Table, column: str) -> Figure:
    """One of a table's columns: a panel for each problem, and a bar for each method."""
    problems, style = dict.fromkeys(table.column("problem")), looks(table.column("method"))
    figure, axes = _grid(len(problems), 0.6 + 0.2 * len(style))
    for panel, problem in zip(axes, problems, strict=True):
        rows = table.where(problem=problem).rows
        for place, row in enumerate(rows):
            value, low, high = row[column] if isinstance(row[column], Estimate) else [row[column]] * 3
            if math.isfinite(value):
                panel.barh(place, value, color=style[row["method"]]["color"], height=0.7)
                panel.plot([low, high if math.isfinite(high) else value], [place] * 2, color="black", linewidth=0.8)
            else:
                panel.text(0, place, " not reached", va="center", color=GREY)
        panel.set_yticks(range(len(rows)), [row["method"] for row in rows])
        title = f"{problem}, to loss {rows[0]['target']:.4g}" if "target" in rows[0] else problem
        panel.set(title=title, xlabel=_LABELS[column], ylim=(len(rows) - 0.5, -0.5), xlim=(0, None))
    return figure


def sensitivity(findings: list[Finding], setting: str, column: str) -> Figure:
    """Each trial's last loss against one of its settings. The others vary too."""
    problems = by_problem([f for f in findings if any(isinstance(p.get(setting), float) for p, _ in f.trials)])
    style = looks(finding.pairing.method for finding in findings)
    figure, axes = _grid(len(problems), 2.3)
    for panel, (problem, rivals) in zip(axes, problems.items(), strict=True):
        shown: list[float] = []
        for finding in rivals:
            look = style[finding.pairing.method]
            tried = [(point[setting], run) for point, run in finding.trials if isinstance(point.get(setting), float)]
            ended = sorted((value, run.metrics[-1][column]) for value, run in tried if not run.divergence)
            line = "-" if len(finding.trials[0][0]) == 1 else ""
            draw(panel, [x for x, _ in ended], [y for _, y in ended], finding.pairing.method, **look, linestyle=line)
            shown += [y for _, y in ended]
            if lost := [value for value, run in tried if run.divergence]:
                top = {"transform": panel.get_xaxis_transform(), "clip_on": False}
                panel.plot(lost, [1.0] * len(lost), "x", color=look["color"], **top)
                draw(panel, [], [], "diverged", color=GREY, marker="x", linestyle="")
        panel.set(title=problem, xlabel=_LABELS[setting], ylabel=_LABELS[column])
        logarithmic(panel, "x")
        _frame(panel, shown)
    legend_below(figure, axes)
    return figure
