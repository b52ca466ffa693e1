"""The figures of trackers and studies."""

from collections.abc import Mapping, Sequence
from math import ceil

import numpy as np
from matplotlib.figure import Figure

from kfac_analysis.reporting.estimate import Array, Estimate
from kfac_analysis.reporting.style import draw, legend_below, logarithmic, looks, panels, power_of_ten
from kfac_analysis.reporting.table import Row, Table

WHOLE, ALONE = "Whole methods", "Preconditioners with line search"
_AXES = {"condition": "Condition number", "batch_size": "Batch size", "mismatch": "Kronecker mismatch"}
_MEASURES = {
    "loss": ("Loss", True),
    "frobenius_scaled": ("Frobenius error, rescaled", False),
    "condition": ("Condition number of P R", True),
    "best_decrease": ("Share of the possible decrease", False),
}
_BOUNDS = {"kfac_bound": ("Bound for kfac, exact", "--"), "descent_bound": ("Bound for sgd", ":")}
SLOWEST_RATE = 1e-3


def _values(table: Table, column: str) -> Array:
    return np.array([cell.value if isinstance(cell, Estimate) else cell for cell in table.column(column)], dtype=float)


def history(steps: Table, measures: Table) -> Figure:
    shown = [(steps, ["damping"], "Damping", True)] if len({row.get("damping") for row in steps.rows}) > 1 else []
    if "inverse_largest" in measures.columns:
        shown.append((measures, ["inverse_smallest", "inverse_largest"], "Preconditioner's eigenvalues", True))
    shown += [(measures, [column], *how) for column, how in _MEASURES.items() if column in measures.columns]
    columns = 2 if len(shown) == 4 else max(1, min(3, len(shown)))
    rows = max(1, ceil(len(shown) / columns))
    figure, axes = panels(rows, columns, 0.4 + 1.8 * rows)
    for panel, (table, names, title, log) in zip(axes, shown, strict=False):
        for name in names:
            panel.plot(
                table.column("step"), _values(table, name), color="#0072B2", marker="." if table is measures else ""
            )
        indirect = "matrix_of" in table.columns and names[0] in ("frobenius_scaled", "condition")
        panel.set_title(title + "\n(preconditioner alone)" * indirect)
        if log and panel.dataLim.ymin >= 0 < panel.dataLim.ymax:
            logarithmic(panel, "y")
        else:
            panel.set_ylim(*((None, None) if log else (0, 1.03)))
            panel.grid(axis="y")
    for panel in axes[len(shown) :]:
        panel.set_visible(False)
    figure.supxlabel("Step", size="medium")
    return figure


def pairs(table: Table) -> Figure:
    """A pair with s'y < 0 has negative ratios, so the axes cover both signs."""
    figure, axes = panels(1, 2, 3.0, sharex=True)
    for panel, ratio, title in zip(axes, ("yHy/sy", "ss/sy"), ("yᵀHy / sᵀy", "sᵀs / sᵀy"), strict=True):
        draw(
            panel,
            table.column("step"),
            table.column(f"measured_{ratio}"),
            "As measured",
            color="#BBBBBB",
            marker=".",
            linestyle="",
        )
        for layer, style in looks(table.column("layer")).items():
            part = table.where(layer=layer)
            draw(
                panel,
                part.column("step"),
                part.column(f"repaired_{ratio}"),
                f"{layer}, repaired",
                linestyle="",
                markersize=2,
                **style,
            )
        panel.set(title=title, xlabel="Step")
        logarithmic(panel, "y", linear_below=None if panel.dataLim.ymin > 0 else 0.1)
    legend_below(figure, axes)
    return figure


def curves(table: Table, by: str = "problem") -> Figure:
    """The median over the seeds, in a band from the best to the worst. A run that has ended keeps its last value."""
    titles = list(dict.fromkeys(table.column(by)))
    columns = min(len(titles), 3)
    rows = ceil(len(titles) / columns)
    figure, axes = panels(rows, columns, 0.9 + 2.2 * rows, sharex=True, sharey=True)
    styles = looks(table.column("method"))
    for panel, title in zip(axes, titles, strict=False):
        for method, style in styles.items():
            part = table.where(**{by: title, "method": method})
            if not (runs := [part.where(seed=seed).column("gap") for seed in dict.fromkeys(part.column("seed"))]):
                continue
            length = max(map(len, runs))
            gaps = np.array([np.pad(run, (0, length - len(run)), "edge") for run in runs])
            median = np.median(gaps, axis=0)[: round(np.median(list(map(len, runs))))]
            draw(panel, range(len(median)), median, method, markevery=0.25, **style)
            panel.fill_between(range(length), gaps.min(0), gaps.max(0), color=style["color"], alpha=0.15, linewidth=0)
        panel.set(title=title, xlabel="Step")
        logarithmic(panel, "y")
    for panel in axes[len(titles) :]:
        panel.set_visible(False)
    axes[0].set_ylabel("f \N{MINUS SIGN} f*, over its first value")
    legend_below(figure, axes)
    return figure


def rates(table: Table, theory: Table, sweeps: Mapping[str, Sequence[Row]]) -> Figure:
    figure, axes = panels(2, len(sweeps), 5.6, sharex="col", sharey=True)
    styles, places = looks(table.column("method")), iter(axes)
    for setting in (WHOLE, ALONE):
        for (axis, cells), panel in zip(sweeps.items(), places, strict=False):
            ticks = np.arange(len(cells))
            for index, (method, style) in enumerate(styles.items()):
                if not (part := table.where(setting=setting, method=method)).rows:
                    continue
                value, low, high = np.array([part.row(**cell).get("rate", (np.nan,) * 3) for cell in cells]).T
                x = ticks + 0.25 * (index / len(styles) - 0.5)
                draw(panel, x, value, method, linewidth=0.9, **style)
                panel.vlines(x, low, high, color=style["color"], linewidth=0.7)
            for column, (name, dashes) in _BOUNDS.items() if setting == ALONE and axis != "batch_size" else ():
                draw(
                    panel,
                    ticks,
                    [theory.row(**cell)[column] for cell in cells],
                    name,
                    color="black",
                    linestyle=dashes,
                    linewidth=0.9,
                )
            panel.set_xticks(ticks, [power_of_ten(cell[axis]) for cell in cells])
            panel.set_xlabel(_AXES[axis] if setting == ALONE else "")
            logarithmic(panel, "y", linear_below=SLOWEST_RATE)
    axes[0].set_ylim(min(0, *(each.dataLim.ymin for each in axes)), 1.5 * max(each.dataLim.ymax for each in axes))
    for panel, setting in zip(axes[:: len(sweeps)], (WHOLE, ALONE), strict=True):
        panel.set_ylabel(f"{setting}\ndecades of f \N{MINUS SIGN} f* a step")
    legend_below(figure, axes)
    return figure
