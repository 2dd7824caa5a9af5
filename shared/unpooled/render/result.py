"""What every result can do: print, show in a notebook, and turn into JSON, CSV or pandas."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from unpooled.protocol.errors import UsageError
from unpooled.protocol.figures import Rounded, Withheld, value_of
from unpooled.protocol.replies import Provenance
from unpooled.render.grid import Grid
lazy from unpooled.render import charts, manuscript


class Result:
    """A subclass gives its `_grids` and `_figures`. Each public form adds the policy and the marks."""

    provenance: Provenance | None = None  # the federation sets it

    def _grids(self) -> list[Grid]:
        """For people."""
        raise NotImplementedError

    def _flat_grid(self) -> Grid:
        """Every figure, in one grid."""
        return self._grids()[0]

    def _figures(self) -> dict[str, Any]:
        raise NotImplementedError

    def _frame(self) -> Any:
        return frame(self._flat_grid())

    def drawings(self) -> dict[str, str]:
        """Its plots as SVG, by title."""
        return {}

    @property
    def policy(self) -> str | None:
        return self.provenance.policy if self.provenance else None

    def grids(self) -> list[Grid]:
        *others, last = self._grids()
        return [*others, replace(last, policy=str(self.provenance or ""))]

    def as_grid(self) -> Grid:
        return replace(self._flat_grid(), policy=str(self.provenance or ""))

    def to_dict(self) -> dict[str, Any]:
        return self._figures() | (self.provenance.to_dict() if self.provenance else {})

    def to_pandas(self) -> Any:
        """A withheld figure is NaN. `attrs` has the policy, and lists the rounded and withheld figures."""
        table = self._frame()
        table.attrs = self.provenance.to_dict() if self.provenance else {}
        if self.policy in (None, "open"):
            return table
        grid = self._flat_grid()
        cells = [
            (", ".join(str(key) for key in [*row[: grid.keys], head] if key not in ("", None)), cell)
            for row in grid.rows
            for head, cell in zip(grid.heads, row, strict=True)
            if isinstance(cell, Rounded | Withheld)
        ]
        table.attrs["rounded"] = [place for place, cell in cells if isinstance(cell, Rounded)]
        table.attrs["withheld"] = {place: cell.reason for place, cell in cells if isinstance(cell, Withheld)}
        # pandas does not print attrs, and no marked figure may pass for exact.
        if marks := [f"{len(table.attrs[key])} {key}" for key in ("rounded", "withheld") if table.attrs[key]]:
            axis = table.axes[-1]
            axis.name = f"{axis.name or ''} ({self.policy}: {', '.join(marks)})".strip()
        return table

    def to_latex(self) -> str:
        return manuscript.latex(self.grids())

    def to_docx(self) -> bytes:
        return manuscript.word(self.grids())

    def to_svg(self) -> str:
        return charts.sheet(self.drawings(), f"Policy: {self.provenance}." if self.provenance else "")

    def _files(self) -> dict[str, Callable[[], str | bytes]]:
        files: dict[str, Callable[[], str | bytes]] = {".docx": self.to_docx, ".tex": self.to_latex}
        files[".csv"] = lambda: self.as_grid().csv() + "\n"
        if type(self).drawings is not Result.drawings:
            files[".svg"] = self.to_svg
        return files

    def save(self, path: str | os.PathLike[str]) -> None:
        """As Word, LaTeX or CSV, or a plot as SVG, by the end of the file's name."""
        if not (made := self._files().get(Path(path).suffix.lower())):
            raise UsageError(f"cannot write {path}: its name must end in {', '.join(self._files())}")
        try:
            Path(path).write_bytes(content.encode() if isinstance(content := made(), str) else content)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None

    def __repr__(self) -> str:
        return "\n\n".join(grid.text() for grid in self.grids())

    def _repr_html_(self) -> str | None:
        return "".join(grid.html() for grid in self.grids())


class Drawn(Result):
    """A result that a notebook shows as its plots."""

    def drawings(self) -> dict[str, str]:
        """SVG, by title."""
        raise NotImplementedError

    def _repr_svg_(self) -> str:
        return self.to_svg()

    def _repr_html_(self) -> str:
        return f"{self.to_svg()}<details><summary>As a table</summary>{super()._repr_html_()}</details>"


def pandas() -> Any:
    try:
        import pandas
    except ImportError:
        raise UsageError("to_pandas() needs pandas: install unpooled[pandas]") from None
    return pandas


def frame(grid: Grid) -> Any:
    """A DataFrame that is indexed by the grid's keys."""
    rows = [[math.nan if value is None else value for value in map(value_of, row)] for row in grid.rows]
    keys = [row[0] if grid.keys == 1 else tuple(row[: grid.keys]) for row in rows]
    table = pandas().DataFrame([row[grid.keys :] for row in rows], columns=grid.heads[grid.keys :])
    return table.set_axis(pandas().Index(keys).set_names([*grid.heads[: grid.keys]])) if rows else table
