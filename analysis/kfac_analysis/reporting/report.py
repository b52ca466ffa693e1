"""The result of an analysis: tables, figures, and the settings that they were made with."""

import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from torch import Tensor

from kfac_analysis.atomic import replacing, write_text
from kfac_analysis.reporting.style import paper_style
from kfac_analysis.reporting.table import Table, markdown_text
from kfac_analysis.stored import write_json
from kfac_layers import UnknownNameError


@dataclass(repr=False)
class Report:
    """`report["name"]` is a table, and `report.figure("name")` a Matplotlib figure."""

    heading: str
    settings: dict[str, Any]
    tables: dict[str, Table]
    drawings: Mapping[str, Callable[[], Figure]]
    unprinted: Collection[str] = ()  # tables that are too long for a terminal
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Table:
        if name not in self.tables:
            raise UnknownNameError("table", name, self.tables)
        return self.tables[name]

    def figure(self, name: str) -> Figure:
        if name not in self.drawings:
            raise UnknownNameError("figure", name, self.drawings)
        with paper_style():
            return self.drawings[name]()

    def _printed(self) -> list[Table]:
        return [table for name, table in self.tables.items() if table.rows and name not in self.unprinted]

    def _contents(self) -> str:
        return f"Tables: {', '.join(self.tables)}. Figures: {', '.join(self.drawings) or 'none'}."

    def __repr__(self) -> str:
        heading, contents = (
            textwrap.fill(text, 110, break_on_hyphens=False, break_long_words=False)
            for text in (self.heading, self._contents())
        )
        return "\n\n".join([heading, *map(str, self._printed()), contents])

    def _repr_html_(self) -> str:
        tables = "".join(table._repr_html_() for table in self._printed())
        return f"<p>{escape(self.heading)}</p>{tables}<p>{escape(self._contents())}</p>"

    def to_markdown(self, formats: Sequence[str] = ()) -> str:
        """The printed tables, and links to the figures if PNG is among the formats that they are saved in."""
        blocks = [markdown_text(self.heading)]
        for table in self._printed():
            blocks += [f"## {markdown_text(table.title)}", table.to_markdown(), markdown_text(table.note)]
        blocks += [f"![{name}]({name}.png)" for name in self.drawings if "png" in formats]
        return "\n\n".join(filter(None, blocks)) + "\n"

    def save(self, folder: str | Path, formats: Sequence[str] = ("png", "pdf")) -> Path:
        """Write each table as CSV, each figure in each format, `report.txt`, `report.md` and `report.json`.

        Files of those names are replaced, and others are left alone.
        """
        folder = Path(folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / "report.txt", f"{self}\n")
        write_text(folder / "report.md", self.to_markdown(formats))
        write_json(folder / "report.json", self.settings)
        for name, table in self.tables.items():
            table.save(folder / f"{name}.csv")
        for name in self.drawings if formats else ():
            figure = self.figure(name)
            for suffix in formats:
                with paper_style(), replacing(folder / f"{name}.{suffix}") as partial:
                    figure.savefig(partial, format=suffix)
        return folder
