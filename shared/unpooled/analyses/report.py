"""A first look at a study, as one HTML page."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unpooled.analyses.covariance import Matrix
from unpooled.analyses.histogram import Histograms
from unpooled.analyses.table1 import Table1
from unpooled.protocol.errors import UsageError
from unpooled.protocol.figures import Cell, cell_of, following
from unpooled.render import plots
from unpooled.render.grid import ROUNDED_SIGN, Grid, rows_from
from unpooled.render.page import escaped, framed, note, page

MAX_COLUMNS = 200
MAX_IN_MAP = 30


@dataclass(frozen=True, repr=False)
class Report:
    title: str
    table1: Table1
    histograms: Histograms | None  # None without a column of type scale
    correlation: Matrix | None  # None also if the report is from the overview

    def __repr__(self) -> str:
        return f"Report({self.title!r})"

    def _repr_html_(self) -> str:
        return framed(self.html())

    def to_dict(self) -> dict[str, Any]:
        return {
            name: part if isinstance(part, str | None) else part.to_dict()
            for name, part in vars(self).items()
        } | {"policy": self.table1.policy}

    def to_pandas(self) -> Any:
        return self.table1.to_pandas()

    def save(self, path: str | os.PathLike[str]) -> None:
        try:
            Path(path).write_text(self.html(), "utf-8")
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None

    def html(self) -> str:
        table = self.table1
        sizes = {key: cell_of(table.to_dict(), key) for key in ("rows", "people")}
        parties = "".join(f"<li>{escaped(party)}</li>" for party in table.parties)
        about = f"{rows_from(sizes, ['these'])}. No row left its party. Policy: {table.provenance}."
        sections = {
            "Parties": f"<ul>{parties}</ul><p>{escaped(about)}</p>",
            "Missing data": self._missing(sizes["rows"]),
            "Table 1": table.grids()[0].html(),
        }
        if self.histograms:
            drawn = "".join(
                plots.histogram(name, bars.edges, self.histograms.bins[name].counts.cells(int), bars.withheld)
                for name, bars in self.histograms.columns.items()
            )
            key = "A bar's area is its count. A pale bar has no outer edge, and a dashed one is withheld."
            if rounded := [name for name, bars in self.histograms.columns.items() if bars.rounded]:
                key += f" The counts of {', '.join(rounded)} are rounded."
            sections["Histograms"] = f'<div class="plots">{drawn}</div>{note(key)}'
            sections["Correlations"] = note("The overview has no correlations.")
        if self.correlation:
            key = "Pearson's correlation, over the rows that have both values."
            key += f" {ROUNDED_SIGN} marks a rounded figure." * bool(self.correlation.rounded)
            if self.histograms and len(self.histograms.columns) > MAX_IN_MAP:
                key += f" Only the first {MAX_IN_MAP} numeric columns are shown."
            sections["Correlations"] = plots.heat_map(self.correlation.as_grid()) + note(key)
        return page(self.title, sections.items())

    def _missing(self, total: Cell) -> str:
        rows: list[list[Cell]] = []
        for name, variable in self.table1.variables.items():
            if (gaps := variable["overall"]["missing"]) != 0:
                count, missing = (cell_of(variable["overall"], key) for key in ("count", "missing"))
                share = following(gaps and self.table1.rows and 100 * gaps / self.table1.rows, missing, total)
                rows.append([name, count, missing, share])
        table = Grid(["column", "present", "missing", "% missing"], rows, digits=3).html() if rows else ""
        return table + note(f"Columns with no missing value: {len(self.table1.variables) - len(rows)}.")
