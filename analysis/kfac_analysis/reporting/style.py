"""The look of the figures: sized for a page's width, in colours that colour-blind readers can tell apart."""

import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

PAGE_WIDTH = 7.0
GREY = "#555555"
_LISTED = "listed"
_LEGEND_LETTERS, _HANDLE_LETTERS = 118, 9  # the widths of the page, and of a line and its gaps
_COLOURS = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#332288",
    "#882255",
    "#999933",
    "#222222",
)
_MARKERS = "osD^vPX<>*"
_SUPERSCRIPT = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def paper_style() -> AbstractContextManager[None]:
    return rc_context(
        {
            "text.parse_math": False,  # names are text, whatever they contain
            "text.usetex": False,
            "font.size": 8,
            "axes.titlesize": 8,
            "xtick.labelsize": 7,
            "ytick.labelsize": 7,
            "legend.fontsize": 7.5,
            "legend.frameon": False,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "grid.alpha": 0.25,
            "lines.linewidth": 1.2,
            "lines.markersize": 3.5,
            "pdf.fonttype": 42,
        }
    )


def panels(rows: int, columns: int, height: float, **sharing: Any) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(PAGE_WIDTH, height), dpi=170, layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)


def looks(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """A colour and a marker for each name, in order of first appearance."""
    styles = zip(dict.fromkeys(names), cycle(_COLOURS), cycle(_MARKERS), strict=False)
    return {name: {"color": colour, "marker": marker} for name, colour, marker in styles}


def power_of_ten(value: float, position: int | None = None) -> str:
    """Matplotlib's own labels for logarithmic axes need the mathematical text that `paper_style` turns off."""
    if value == 0 or 0.01 <= abs(value) < 1000:
        return f"{value:g}".replace("-", "\N{MINUS SIGN}")
    mantissa, exponent = f"{abs(value):.3e}".split("e")
    factor = "" if float(mantissa) == 1 else f"{float(mantissa):g}·"
    return "\N{MINUS SIGN}" * int(value < 0) + f"{factor}10{str(int(exponent)).translate(_SUPERSCRIPT)}"


def logarithmic(panel: Axes, side: str, linear_below: float | None = None) -> None:
    """Make the "x" or "y" axis logarithmic; with `linear_below`, on both sides of zero. Call it after plotting."""
    set_scale, axis = (panel.set_xscale, panel.xaxis) if side == "x" else (panel.set_yscale, panel.yaxis)
    if linear_below is None:
        set_scale("log", nonpositive="mask")
    else:
        set_scale("symlog", linthresh=linear_below, linscale=0.6)
    panel.autoscale_view()

    def minor_label(value: float, position: int | None) -> str:
        low, high = axis.get_view_interval()
        digits = "25" if high < 30 * low else "3" if high < 100 * low else ""
        wanted = high < 3 * low or f"{value:.0e}"[0] in digits
        return power_of_ten(value) if wanted else ""

    axis.set_major_formatter(FuncFormatter(power_of_ten))
    axis.set_minor_formatter(FuncFormatter(minor_label))
    panel.grid(axis="x" if side == "x" else "y")


def legend_below(figure: Figure, source: Sequence[Axes], first: Iterable[str] = ()) -> None:
    """List the lines that `draw` made, beginning with the names in `first`, in as many columns as fit the page."""
    # Gathered by hand, because Matplotlib leaves out a label that starts with an underscore.
    lines = {str(line.get_label()): line for panel in source for line in panel.lines if line.get_gid() == _LISTED}
    names = [name for name in dict.fromkeys([*first, *lines]) if name in lines]
    fitting = (count for count in range(5, 1, -1) if _legend_width(names, count) <= _LEGEND_LETTERS)
    rows = math.ceil(len(names) / next(fitting, 1)) or 1
    columns = math.ceil(len(names) / rows) or 1  # no more than those rows need, so that they are equally full
    figure.legend([lines[name] for name in names], names, loc="outside lower center", ncols=columns)


def _legend_width(names: list[str], columns: int) -> int:
    parts = np.array_split([len(name) for name in names], columns)
    return sum(int(part.max()) + _HANDLE_LETTERS for part in parts if part.size)


def draw(panel: Axes, x: Any, y: Any, name: str, **style: Any) -> None:
    """A line that `legend_below` lists."""
    panel.plot(x, y, label=name, gid=_LISTED, **style)
