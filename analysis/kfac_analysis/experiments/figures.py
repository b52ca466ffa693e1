"""An experiment's figures."""

import math
from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import ScaledTranslation, blended_transform_factory

from kfac_analysis.experiments.contests import Contest, title_of
from kfac_analysis.experiments.findings import Finding
from kfac_analysis.reporting.estimate import Estimate
from kfac_analysis.reporting.style import GREY, draw, legend_below, logarithmic, looks, panels
from kfac_analysis.reporting.table import Row, Table
from kfac_analysis.training.result import LOSSES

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
# So would a linear axis, where one method gets this many times as far as another.
_UNEVEN = 8
# The strip of diverged runs: its distance from the panel and the height of a row, in inches.
_STRIP_GAP, _STRIP_ROW = 0.06, 0.09


def _grid(count: int, row_height: float) -> tuple[Figure, list[Axes]]:
    columns = min(count, 2)
    figure, axes = panels(rows := math.ceil(count / columns), columns, row_height * rows + 0.5)
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


def _looks(findings: list[Finding]) -> dict[str, dict[str, Any]]:
    """Of all the methods, so that each keeps its colour from figure to figure."""
    return looks(finding.pairing.method for finding in findings)


def _mark_divergences(panel: Axes, rows: list[tuple[str, list[float]]]) -> None:
    """Crosses in a strip above the finished panel, where no height means a loss. A row has a colour and positions."""
    if not (rows := [row for row in rows if row[1]]):
        return
    height, (left, right) = _STRIP_ROW * len(rows), panel.get_xlim()
    inches_above = panel.figure.dpi_scale_trans + ScaledTranslation(0, 1, panel.transAxes)  # type: ignore[arg-type]
    by_width, by_data = (blended_transform_factory(x, inches_above) for x in (panel.transAxes, panel.transData))
    panel.add_artist(Rectangle((0, _STRIP_GAP), 1, height, transform=by_width, color="#EEEEEE", clip_on=False))
    panel.text(-0.02, _STRIP_GAP + height / 2, "diverged", transform=by_width, ha="right", va="center", size=7)
    for rank, (colour, positions) in enumerate(reversed(rows)):
        x = np.clip(positions, left, right)  # A logarithmic axis has no place for the start.
        y = [_STRIP_GAP + _STRIP_ROW * (rank + 0.5)] * len(x)
        panel.plot(x, y, "x", color=colour, transform=by_data, clip_on=False, scalex=False, scaley=False)
    panel.set_title(panel.get_title(), y=1, pad=72 * (2 * _STRIP_GAP + height))


def losses(findings: list[Finding], contests: list[Contest], along: str) -> Figure:
    """A row for each contest: the median over seeds, in a band from the least to the greatest."""
    style = _looks(findings)
    figure, axes = _grid(2 * len(contests), 2.1)
    for panel, (contest, column) in zip(axes, product(contests, LOSSES), strict=True):
        shown: list[float] = []
        lost = []
        for finding in contest.rivals:
            look = style[finding.pairing.method]
            shown += _draw_runs(panel, finding, along, column, look)
            lost.append((look["color"], [run.metrics[-1][along] for run in finding.runs if run.divergence]))
            if (along, column) == ("epoch", "train_loss"):
                shown += _draw_published(panel, finding, look["color"])
        panel.set(title=contest.title, xlabel=_LABELS[along], ylabel=_LABELS[column])
        ends = [run.metrics[-1][along] for finding in contest.rivals for run in finding.finished]
        if ends and max(ends) > _UNEVEN * min(ends) > 0:
            logarithmic(panel, "x")
            panel.set_xlim(_CROPPED_START / 4 * min(ends), 1.2 * max(ends))
        _frame(panel, shown)
        _mark_divergences(panel, lost)
    legend_below(figure, axes, first=style)
    return figure


def _draw_runs(panel: Axes, finding: Finding, along: str, column: str, style: dict[str, Any]) -> list[float]:
    """Draw one method, and return the values that must be in view."""
    for run in (run for run in finding.runs if run.divergence):
        panel.plot(run.column(along), run.column(column), color=style["color"], linestyle=":", linewidth=0.8)
        draw(panel, [], [], "before it diverged", color=GREY, linestyle=":", linewidth=0.8)
    if not finding.finished:
        draw(panel, [], [], finding.pairing.method, **style)
        return []
    x, (least, median, greatest) = finding.band(along, column)
    draw(panel, x, median, finding.pairing.method, **style, markevery=[-1])
    panel.fill_between(x, least, greatest, color=style["color"], alpha=0.2, linewidth=0)
    return [float(np.interp(_CROPPED_START * x[-1], x, median)), greatest[-1], least.min()]


def _draw_published(panel: Axes, finding: Finding, colour: str) -> list[float]:
    """Draw the points up to a little beyond our own runs, and return their losses."""
    end = max(run.metrics[-1]["epoch"] for run in finding.runs)
    points = [point for point in finding.pairing.published if point[0] <= 1.25 * end]
    if points:
        ring: dict[str, Any] = {"linestyle": "", "marker": "o", "markersize": 5, "fillstyle": "none"}
        panel.plot([epoch for epoch, _ in points], [loss for _, loss in points], color=colour, **ring)
        draw(panel, [], [], "as published", color=GREY, **ring)
    return [loss for _, loss in points]


def _frame(panel: Axes, values: list[float]) -> None:
    """Fit the vertical axis to these values; the margins are shares of their range."""
    finite = list(filter(math.isfinite, values))
    low, high = min(finite, default=0.0), max(finite, default=0.0)
    if 0 < low < high:
        logarithmic(panel, "y")
        panel.set_ylim(low / (high / low) ** 0.06, high * (high / low) ** 0.06)
        if high < 10 * low:  # Powers of ten alone would leave the axis almost bare.
            evenly, roundly = MaxNLocator(7, steps=[1, 2, 5, 10]), LogLocator(subs=(1, 1.5, 2, 3, 4, 6, 8))
            panel.yaxis.set_major_locator(evenly if high < 2.5 * low else roundly)
            panel.yaxis.set_minor_locator(NullLocator())
    elif low < high:
        panel.set_ylim(low - 0.06 * (high - low), high + 0.06 * (high - low))


def bars(findings: list[Finding], table: Table, column: str) -> Figure:
    """One of a table's columns: a panel for each problem and objective, and a bar for each method."""
    groups = dict.fromkeys((row["problem"], row.get("objective")) for row in table.rows)
    style = _looks(findings)
    methods = [method for method in style if method in table.column("method")]
    figure, axes = _grid(len(groups), 0.55 + 0.18 * len(methods))
    for number, (panel, (problem, objective)) in enumerate(zip(axes, groups, strict=True)):
        rows = table.where(problem=problem, objective=objective).rows
        for row in rows:
            _draw_bar(panel, methods.index(row["method"]), row, column, style[row["method"]]["color"])
        panel.set_yticks(range(len(methods)), methods)
        panel.tick_params(labelleft=number % 2 == 0)
        panel.locator_params(axis="x", nbins=5)
        panel.margins(x=0.3 if "target" in rows[0] else 0.12)  # for the numbers
        label = _LABELS[column] + (f" to loss {rows[0]['target']:.4g}" if "target" in rows[0] else "")
        panel.set(title=title_of(problem, objective), xlabel=label, ylim=(len(methods) - 0.5, -0.5), xlim=(0, None))
    return figure


def _draw_bar(panel: Axes, place: int, row: Row, column: str, colour: str) -> None:
    value, low, high = row[column] if isinstance(row[column], Estimate) else [row[column]] * 3
    if not math.isfinite(value):
        text = f" reached by {row['reached']}" if math.isfinite(low) else " not reached"
        panel.text(0, place, text, va="center", size=7, color=GREY)
        return
    end, remark = (high, "") if math.isfinite(high) else (value, f" ({row['reached']})")
    panel.barh(place, value, color=colour, height=0.7)
    panel.plot([low, end], [place] * 2, color="black", linewidth=0.8)
    panel.text(end, place, f" {float(f'{value:.3g}'):g}{remark}", va="center", size=7)


def sensitivity(findings: list[Finding], contests: list[Contest], setting: str, column: str) -> Figure:
    """Each trial's last loss against one of its settings. Points are joined where no other setting varies."""
    contests = [contest for contest in contests if any(finding.tried(setting) for finding in contest.rivals)]
    style = _looks(findings)
    figure, axes = _grid(len(contests), 2.3)
    for panel, contest in zip(axes, contests, strict=True):
        shown: list[float] = []
        lost = []
        for finding in (finding for finding in contest.rivals if finding.tried(setting)):
            look, tried = style[finding.pairing.method], finding.tried(setting)
            x = [value for value, run in tried if not run.divergence]
            y = [run.metrics[-1][column] for _, run in tried if not run.divergence]
            draw(panel, x, y, finding.pairing.method, **look, linestyle="-" if len(finding.trials[0][0]) == 1 else "")
            lost.append((look["color"], [value for value, run in tried if run.divergence]))
            panel.update_datalim([(value, 1) for value, _ in tried], updatey=False)
            for value, run in tried:
                if finding.best and run is finding.best[1] and finding.won(finding.best[0]):
                    ring = {"color": GREY, "marker": "o", "markersize": 8, "fillstyle": "none", "markeredgewidth": 0.6}
                    draw(panel, [value], [run.metrics[-1][column]], "best trial", linestyle="", **ring)
            shown += y
        panel.set(title=contest.title, xlabel=_LABELS[setting], ylabel=_LABELS[column])
        logarithmic(panel, "x")
        _frame(panel, shown)
        _mark_divergences(panel, lost)
    legend_below(figure, axes, first=style)
    return figure
