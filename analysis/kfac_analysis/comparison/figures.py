"""The figures of a comparison."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from math import ceil

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter
from torch import Tensor

from kfac_analysis.comparison.layers import Layer
from kfac_analysis.comparison.measures import damped
from kfac_analysis.comparison.stages import AS_IT_IS, BEST_KRONECKER, EXACT_FACTORS, EXACT_STATISTICS, HESSIAN_FACTORS
from kfac_analysis.reporting.style import GREY, PAGE_WIDTH, draw, legend_below, logarithmic, looks, panels, power_of_ten
from kfac_analysis.reporting.table import Row, Table

EXACT, APPROXIMATE, PRECONDITIONED, TARGET = "exact", "approximate", "preconditioned", "reference R"
PIXELS, DECADES = 256, 3
_TITLES = {"hessian": "Hessian", "ggn": "Gauss-Newton", "empirical": "Empirical Fisher"}
_EXACT_LINES = ({"color": "black"}, {"color": GREY, "linestyle": "--"}, {"color": "#999999", "linestyle": ":"})
MATRIX_OF: Row = {"matrix_of": "preconditioner"}
MATRIX_OF_NOTE = (
    " Where matrix_of says so, all but angle and the decreases are of the preconditioner, without the solver."
)


def legend_name(name: str, row: Row) -> str:
    return f"{name}'s {row['matrix_of']}" if "matrix_of" in row else name


def relabelled(table: Table) -> Table:
    """A figure has no column to say whose matrix it shows, so the names must."""
    keys = ("method", "matrix")
    return Table("", [row | {key: legend_name(row[key], row) for key in keys if key in row} for row in table.rows])


def _title(name: str) -> str:
    return _TITLES.get(name, name[:1].upper() + name[1:])


def heat_maps(
    exact: Mapping[str, Tensor], methods: Mapping[str, Tensor], target: Tensor, damping: float, layers: Sequence[Layer]
) -> Figure:
    """Magnitudes on one logarithmic scale, layer by layer. A matrix in other units than R's is rescaled."""
    order = torch.cat([layer.index for layer in layers])

    def picture(matrix: Tensor) -> np.ndarray:
        squares = matrix[order[:, None], order].square_()[None]
        return torch.nn.functional.adaptive_avg_pool2d(squares, min(len(order), PIXELS))[0].sqrt_().cpu().numpy()

    pictures = [(_title(name), picture(damped(matrix, damping))) for name, matrix in exact.items()]
    for name, matrix in methods.items():
        scale = float((target.diagonal() / matrix.diagonal()).abs().median())  # a few wild entries must not decide
        rescale = scale > 0 and not 0.1 < scale < 10
        pictures.append((f"{name}, rescaled" if rescale else name, picture(scale * matrix if rescale else matrix)))
    top = float(np.quantile(picture(target), 0.999))
    columns = min(len(pictures), 3 if len(pictures) in (5, 6, 9) else 4)
    rows = ceil(len(pictures) / columns)
    figure, axes = panels(rows, columns, 0.6 + rows * (PAGE_WIDTH - 1.05) / columns)
    colours, norm = colormaps["magma_r"].with_extremes(under="white"), LogNorm(top / 10**DECADES, top)
    edges = [0, *accumulate(len(layer.index) for layer in layers)]
    named = [index for index, layer in enumerate(layers) if len(layer.index) >= edges[-1] / 25]
    middles, names = [(edges[at] + edges[at + 1]) / 2 for at in named], [layers[at].name for at in named]
    for index, (panel, (title, values)) in enumerate(zip(axes, pictures, strict=False)):
        image = panel.imshow(values + top / 1e9, colours, norm, extent=(0, edges[-1], edges[-1], 0))
        for edge in edges[1:-1]:
            panel.axhline(edge, color="#0072B2", linewidth=0.4)
            panel.axvline(edge, color="#0072B2", linewidth=0.4)
        panel.set_title(title)
        panel.spines[:].set(visible=True, linewidth=0.5)
        panel.tick_params(length=0)
        panel.set_yticks(*((middles, names) if index % columns == 0 else ([], [])))
        panel.set_xticks(*((middles, names) if index + columns >= len(pictures) else ([], [])), rotation=90)
    for panel in axes[len(pictures) :]:
        panel.set_visible(False)
    bar = figure.colorbar(
        image, ax=axes, shrink=0.6, aspect=30, extend="both", pad=0.02, format=FuncFormatter(power_of_ten)
    )
    bar.ax.minorticks_off()
    bar.set_label("Magnitude of the damped matrix's entries")
    return figure


def spectra(table: Table) -> Figure:
    figure, axes = panels(1, 3, 2.7)
    styles = looks(table.where(kind=PRECONDITIONED).column("matrix"))
    titles = {EXACT: "Exact, undamped", APPROXIMATE: "Approximate, damped", PRECONDITIONED: "Preconditioned, P R"}
    for panel, (kind, title) in zip(axes, titles.items(), strict=True):
        part = table.where(kind=kind)
        for index, name in enumerate(dict.fromkeys(part.column("matrix"))):
            values = np.array(part.where(matrix=name).column("eigenvalue"))
            ranks = np.arange(1, len(values) + 1)
            if kind == EXACT:
                draw(panel, ranks, values, _title(name), **_EXACT_LINES[index])
                if values[-1] < -1e-5 * values[0]:
                    draw(panel, ranks, -values[::-1], f"{_title(name)}, negative", color="black", linewidth=0.5)
            else:
                style = styles.get(name, {"color": "#BBBBBB", "linewidth": 3, "zorder": 1})
                draw(panel, ranks, values, name, **style | {"marker": ""})
        panel.set(title=title, xlabel="Rank")
        logarithmic(panel, "y")
        if kind != PRECONDITIONED:
            logarithmic(panel, "x")
    top = max(table.where(kind=EXACT).column("eigenvalue"))
    if top > 0:
        axes[0].set_ylim(top / 1e6, top * 2)
    axes[0].set_ylabel("Eigenvalue")
    axes[2].axhline(1, color=GREY, linewidth=0.5)
    legend_below(figure, axes)
    return figure


def errors_by_layer(layers: Table, by_stage: Table) -> Figure:
    figure, axes = panels(1, 3, 3.0)
    names = list(dict.fromkeys(by_stage.column("layer")))
    places = np.arange(len(names))
    styles = looks(layers.column("method"))
    titles = {
        "frobenius_scaled": "Frobenius error, rescaled",
        "condition": "Condition number of P R",
        "best_decrease": "Share of the possible decrease",
    }
    for stage, line in zip((BEST_KRONECKER, EXACT_FACTORS), _EXACT_LINES, strict=False):
        draw(axes[0], places, by_stage.where(stage=stage).column("frobenius"), _title(stage), marker="_", **line)
    for panel, (column, title) in zip(axes, titles.items(), strict=True):
        for method, style in styles.items():
            draw(panel, places, layers.where(method=method).column(column), method, linewidth=0.7, **style)
        panel.set_xticks(places, names, rotation=35, ha="right", rotation_mode="anchor")
        panel.set(title=title, xlim=(-0.4, len(names) - 0.6))
        if column == "condition":
            logarithmic(panel, "y")
        else:
            panel.set_ylim(0, 1.03 * max(1, panel.dataLim.y1))
            panel.grid(axis="y")
    legend_below(figure, axes)
    return figure


def stages(table: Table) -> Figure:
    figure, axes = panels(1, 2, 3.1)
    own = (HESSIAN_FACTORS, EXACT_STATISTICS, AS_IT_IS)
    common = Table("", [row for row in table.rows if row["stage"] not in own])
    methods = Table("", [row for row in table.rows if row["stage"] in own])
    order = [*common.column("stage"), *(stage for stage in own if stage in methods.column("stage"))]
    titles = {"frobenius": "Frobenius error against R", "best_decrease": "Share of the possible decrease"}
    for panel, (column, title) in zip(axes, titles.items(), strict=True):
        draw(panel, range(len(common.rows)), common.column(column), "Every method", color="black", marker="o", zorder=3)
        for method, style in looks(methods.column("method")).items():
            path = Table("", [common.rows[-1], *methods.where(method=method).rows])
            draw(panel, list(map(order.index, path.column("stage"))), path.column(column), method, **style)
        panel.set_xticks(range(len(order)), list(map(_title, order)), rotation=35, ha="right", rotation_mode="anchor")
        panel.set_title(title)
        panel.grid(axis="y")
    _show_errors(axes[0])
    axes[1].set_ylim(0, 1.03)
    legend_below(figure, axes)
    return figure


def _show_errors(panel: Axes) -> None:
    """Linear up to 1, so that a method in other units does not flatten the rest."""
    if panel.dataLim.ymax > 3:
        panel.set_yscale("symlog", linthresh=1, linscale=3)
        panel.yaxis.set_major_formatter(FuncFormatter(power_of_ten))
        panel.set_ylim(top=2 * panel.dataLim.ymax)
    panel.set_ylim(bottom=0)


def density(table: Table, size: int) -> Figure:
    figure, axes = panels(1, 2, 2.7)
    for (name, style), dashes in zip(looks(table.column("matrix")).items(), ("-", "--"), strict=False):
        part = table.where(matrix=name)
        points = np.array(part.column("eigenvalue"))
        # A band that loses points to a logarithmic axis is drawn wrongly.
        counted = (points > points[-1] / 500) & (np.array(part.column("share_above"))[:, 0] > 0)
        everywhere = np.ones_like(counted)
        for panel, column, factor, kept in zip(
            axes, ("density", "share_above"), (1, size), (everywhere, counted), strict=True
        ):
            value, low, high = factor * np.array(part.column(column))[kept].T
            draw(panel, points[kept], value, _title(name), color=style["color"], linestyle=dashes)
            panel.fill_between(points[kept], low + 1e-30, high, color=style["color"], alpha=0.2, linewidth=0)
    peak = max(cell.value for cell in table.column("density"))
    for panel, title, top in zip(
        axes, ("Smoothed spectral density", "Number of eigenvalues above"), (peak, size), strict=True
    ):
        panel.set(title=title, xlabel="Eigenvalue")
        logarithmic(panel, "y")
        panel.set_ylim(top / size / 20, top * 2)
    logarithmic(axes[1], "x")
    legend_below(figure, axes)
    return figure


def estimated_errors(table: Table) -> Figure:
    rows = [row for row in table.rows if "frobenius" in row]
    figure, axes = panels(1, 2, 0.9 + 0.25 * len(rows), sharey=True)
    titles = {"frobenius": "Frobenius error against R", "frobenius_scaled": "After the best rescaling"}
    for panel, (column, title) in zip(axes, titles.items(), strict=True):
        for place, (row, style) in enumerate(zip(rows, looks(row["method"] for row in rows).values(), strict=True)):
            value, low, high = row[column]
            panel.errorbar(value, place, xerr=[[value - low], [high - value]], capsize=2, **style)
        panel.set_title(title)
        panel.grid(axis="x")
        if panel.dataLim.xmax > 10:
            logarithmic(panel, "x")
        else:
            panel.set_xlim(left=0)
    axes[0].set_yticks(range(len(rows)), [row["method"] for row in rows])
    axes[0].set_ylim(len(rows) - 0.4, -0.6)
    return figure
