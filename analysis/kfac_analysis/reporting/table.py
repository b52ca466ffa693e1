"""A table that prints in a terminal, shows in a notebook and saves as CSV."""

import csv
import io
import math
import re
import textwrap
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from kfac_analysis.atomic import write_text
from kfac_analysis.reporting.estimate import Estimate

type Row = dict[str, Any]

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True, repr=False)
class Table:
    """Rows of text, numbers and `Estimate`s. A cell that a row lacks has no meaning there."""

    title: str
    rows: list[Row]
    note: str = ""
    digits: int = 3

    @property
    def columns(self) -> list[str]:
        """Every row's columns, each after the one that precedes it in the first row that has it."""
        columns: list[str] = []
        for names in dict.fromkeys(map(tuple, self.rows)):
            for position, name in enumerate(names):
                if name not in columns:
                    columns.insert(columns.index(names[position - 1]) + 1 if position else 0, name)
        return columns

    def column(self, name: str) -> list[Any]:
        return [row.get(name, math.nan) for row in self.rows]

    def where(self, **cells: object) -> "Table":
        """The rows that have these cells."""
        rows = [row for row in self.rows if all(row.get(name) == value for name, value in cells.items())]
        return Table(self.title, rows, self.note, self.digits)

    def row(self, **cells: object) -> Row:
        """The one row that has these cells."""
        if len(rows := self.where(**cells).rows) != 1:
            raise KeyError(f"{len(rows)} rows of {self.title!r} have {cells}, not one.")
        return rows[0]

    def _cells(self) -> list[list[str]]:
        columns = self.columns
        return [columns, *([_text(row.get(name), self.digits) for name in columns] for row in self.rows)]

    def _is_text(self) -> list[bool]:
        return [any(isinstance(cell, str) for cell in self.column(name)) for name in self.columns]

    def __repr__(self) -> str:
        cells, is_text = self._cells(), self._is_text()
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * width for width in widths])

        def pad(cell: str, width: int, left: bool) -> str:
            gap = " " * (width - cell_len(cell))
            return cell + gap if left else gap + cell

        lines = ["  ".join(map(pad, line, widths, is_text)).rstrip() for line in cells]
        return "\n".join([self.title, *lines, *textwrap.wrap(self.note, 110)])

    def to_markdown(self) -> str:
        cells = [[markdown_text(cell) for cell in line] for line in self._cells()]
        cells.insert(1, ["---" if left else "---:" for left in self._is_text()])
        return "\n".join(f"| {' | '.join(line)} |" for line in cells)

    def _repr_html_(self) -> str:
        lines = (
            "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in line)
            for tag, line in zip(["th", *["td"] * len(self.rows)], self._cells(), strict=True)
        )
        body = "".join(f"<tr>{line}</tr>" for line in lines)
        # The classes keep MathJax away from dollar signs in names.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{escape(self.title)}</b>'
            f"<table>{body}</table><p>{escape(self.note)}</p></div>"
        )

    def save(self, path: str | Path) -> None:
        """Write CSV in full precision. An estimate takes three columns: NAME, NAME_low and NAME_high."""
        flat = Table(self.title, [_flattened(row) for row in self.rows])
        text = io.StringIO()
        writer = csv.DictWriter(text, flat.columns)
        writer.writeheader()
        writer.writerows(flat.rows)
        write_text(Path(path), text.getvalue())


def markdown_text(text: str) -> str:
    """Escape what Markdown would take for formatting, a link or a tag."""
    return re.sub(r"[\\|*<$`~&]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _text(cell: object, digits: int) -> str:
    if isinstance(cell, Estimate):
        return "{} [{}, {}]".format(*(_text(number, digits) for number in cell))
    if isinstance(cell, float):
        whole = 10 ** (digits - 1) <= abs(cell) < 1e5
        return "-" if math.isnan(cell) else f"{cell:.0f}" if whole else f"{cell:.{digits}g}"
    return "-" if cell is None else " ".join(str(cell).split())


def _flattened(row: Row) -> Row:
    flat: Row = {}
    for name, cell in row.items():
        if isinstance(cell, Estimate):
            flat |= {name: cell.value, f"{name}_low": cell.low, f"{name}_high": cell.high}
        else:  # a spreadsheet would run a name that looks like a formula
            flat[name] = f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
    return flat
