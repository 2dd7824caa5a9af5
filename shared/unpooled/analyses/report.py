"""A study as one HTML page that loads nothing and runs nothing."""

import math
import os
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from unpooled.analyses.histogram import Histograms, Matrix
from unpooled.analyses.table1 import Table1
from unpooled.protocol.errors import UsageError
from unpooled.protocol.replies import Bars
from unpooled.render.grid import Cell, Grid, Withheld, number
from unpooled.render.terminal import printable

MAX_COLUMNS = 200
MAX_IN_MAP = 30
_WIDTH, _HEIGHT, _MARGIN = 300, 110, 18
_ALLOWED = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2530 }
body { max-width: 64em; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 1.8em; border-bottom: 1px solid #ccd3da }
section { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin-bottom: .6em }
caption { text-align: left; color: #56616d; padding-bottom: .4em }
th, td { padding: .15em .7em; white-space: nowrap }
thead th { border-bottom: 1px solid #1c2530 }
tbody tr:has(td:first-child:not(:empty)) { border-top: 1px solid #e4e8ec }
p { margin: .3em 0 }
small, text { color: #56616d; fill: #56616d }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(270px, 1fr)); gap: 1em 1.5em }
figure { margin: 0; break-inside: avoid; overflow-wrap: anywhere }
figcaption { font-weight: 600 }
text { font-size: 10px; text-anchor: middle }
rect { fill: #3572a5; stroke: white }
rect.open { fill: #9dbbd4 }
rect.withheld { fill: #f1f1f1; stroke: #8b949e; stroke-dasharray: 3 2 }
.map td { padding: 0; min-width: 2.9em; height: 2.3em; text-align: center; border: 1px solid white }
.map { font-size: 12px }
.map th { text-align: right; border: 0 }
.map thead th { writing-mode: sideways-lr; text-align: left }
.map .withheld { background: repeating-linear-gradient(45deg, #f6f6f6 0 4px, #e3e3e3 4px 8px) }
* { print-color-adjust: exact }
"""


def _text(text: str) -> str:
    return escape(printable(text))


def _note(text: str) -> str:
    return f"<p><small>{_text(text)}</small></p>"


@dataclass(frozen=True, repr=False)
class Report:
    title: str
    table1: Table1
    histograms: Histograms | None  # None without a column of type scale
    correlation: Matrix | None

    def __repr__(self) -> str:
        return f"Report({self.title!r})"

    def _repr_html_(self) -> str:
        """In a frame, so that its style stays out of the notebook's."""
        return f'<iframe sandbox srcdoc="{escape(self.html())}" style="width:100%;height:40em"></iframe>'

    def to_dict(self) -> dict[str, Any]:
        return {
            name: part if isinstance(part, str | None) else part.to_dict()
            for name, part in vars(self).items()
        }

    def to_pandas(self) -> Any:
        return self.table1.to_pandas()

    def save(self, path: str | os.PathLike[str]) -> None:
        try:
            Path(path).write_text(self.html(), "utf-8")
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None

    def html(self) -> str:
        parties = "".join(f"<li>{_text(party)}</li>" for party in self.table1.parties)
        sections = {
            "Parties": f"<ul>{parties}</ul><p>{self.table1.rows:,} rows in all. No row left its party.</p>",
            "Missing data": self._missing(),
            "Table 1": self.table1.grids()[0].html(),
        }
        if self.histograms:
            plots = "".join(_plot(*item) for item in self.histograms.columns.items())
            key = "A bar's area is its count. A pale bar has no outer edge, and a dashed one is withheld."
            sections["Histograms"] = f'<div class="plots">{plots}</div>{_note(key)}'
        if self.correlation:
            more = self.histograms and len(self.histograms.columns) > MAX_IN_MAP
            cut = _note(f"Only the first {MAX_IN_MAP} numeric columns are shown.") if more else ""
            sections["Correlations"] = _map(self.correlation) + cut
        body = "".join(
            f"<h2>{name}</h2>\n<section>{content}</section>\n" for name, content in sections.items()
        )
        return (
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f'<meta http-equiv="Content-Security-Policy" content="{_ALLOWED}">'
            f"<title>{_text(self.title)}</title><style>{_STYLE}</style></head>\n"
            f"<body><h1>{_text(self.title)}</h1>\n{body}</body></html>\n"
        )

    def _missing(self) -> str:
        rows: list[list[Cell]] = []
        for name, variable in self.table1.variables.items():
            column = variable["overall"]
            if reason := column["withheld"].get("missing"):
                rows.append([name, *[Withheld(reason)] * 3])
            elif missing := column["missing"]:
                rows.append([name, column["count"], missing, 100 * missing / self.table1.rows])
        table = Grid(["column", "present", "missing", "% missing"], rows, digits=3).html() if rows else ""
        return table + _note(f"Columns with no missing value: {len(self.table1.variables) - len(rows)}.")


def _plot(name: str, bars: Bars) -> str:
    reason = _note(f"Withheld: {bars.withheld}") if bars.withheld else ""
    inner = [edge for edge in bars.edges if math.isfinite(edge)]
    if not bars.counts or not inner:
        return f"<figure><figcaption>{_text(name)}</figcaption>{reason or _note('Nothing to draw.')}</figure>"
    span = inner[-1] / 2 - inner[0] / 2 or 1  # halved, so that it cannot overflow
    tail = 1 / max(len(inner) - 1, 1)
    places = [
        min(max((edge / 2 - inner[0] / 2) / span, -tail), (len(inner) > 1) + tail) for edge in bars.edges
    ]
    xs = [
        _MARGIN + (place - places[0]) / (places[-1] - places[0]) * (_WIDTH - 2 * _MARGIN) for place in places
    ]
    heights = [(count or 0) / (xs[at + 1] - xs[at]) for at, count in enumerate(bars.counts)]
    shapes, labelled = [], -math.inf
    for at, count in enumerate(bars.counts):
        low, high = bars.edges[at : at + 2]
        height = _HEIGHT * (1 if count is None else heights[at] / (max(heights) or 1))
        kind = "withheld" if count is None else "open" if math.isinf(low) or math.isinf(high) else "bar"
        shapes.append(
            f'<rect class="{kind}" x="{xs[at]:.1f}" y="{_HEIGHT + 1 - height:.1f}" '
            f'width="{xs[at + 1] - xs[at]:.1f}" height="{height:.1f}">'
            f"<title>{low:g} to {high:g}: {'withheld' if count is None else count}</title></rect>"
        )
    for edge, x in zip(bars.edges, xs, strict=True):
        if math.isfinite(edge) and x - labelled > 6 * len(label := number(edge, 6)) + 10:
            shapes.append(f'<text x="{x:.1f}" y="{_HEIGHT + 14}">{label}</text>')
            labelled = x
    drawing = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT + 18}" role="img">{"".join(shapes)}</svg>'
    return f"<figure><figcaption>{_text(name)}</figcaption>{drawing}{reason}</figure>"


def _map(matrix: Matrix) -> str:
    marks: dict[str, int] = {}

    def cell(value: Cell) -> str:
        if isinstance(value, Withheld):
            return f'<td class="withheld">[{marks.setdefault(value.reason, len(marks) + 1)}]</td>'
        if not isinstance(value, float) or math.isnan(value):
            return "<td>-</td>"
        colour = f"rgba({'53,114,165' if value > 0 else '200,80,40'},{abs(value) * 0.8:.2f})"
        return f'<td style="background:{colour}">{value:z.2f}</td>'

    heads = "".join(f"<th>{_text(name)}</th>" for name in ["", *matrix.columns])
    rows = "".join(
        f"<tr><th>{_text(str(name))}</th>{''.join(map(cell, values))}</tr>"
        for name, *values in matrix.as_grid().rows
    )
    notes = [f"[{mark}] withheld: {reason}" for reason, mark in marks.items()]
    notes.append("Pearson's correlation, over the rows that have both values.")
    return f'<table class="map"><thead><tr>{heads}</tr></thead><tbody>{rows}</tbody></table>' + "".join(
        map(_note, notes)
    )
