"""Plots as SVG and HTML, for the style of `page`."""

import math
from collections.abc import Sequence

from unpooled.protocol.figures import Cell, Withheld, value_of
from unpooled.render.grid import Grid, number, text_of
from unpooled.render.page import escaped, note

_WIDTH, _HEIGHT, _MARGIN = 300, 110, 18


def histogram(name: str, edges: Sequence[float], cells: Sequence[Cell], withheld: str | None) -> str:
    reason = note(f"Withheld: {withheld}") if withheld else ""
    counts = [*map(value_of, cells)]
    inner = [edge for edge in edges if math.isfinite(edge)]
    if not counts or not inner:
        return (
            f"<figure><figcaption>{escaped(name)}</figcaption>{reason or note('Nothing to draw.')}</figure>"
        )
    span = inner[-1] / 2 - inner[0] / 2 or 1  # halved, so that it cannot overflow
    tail = 1 / max(len(inner) - 1, 1)
    places = [min(max((edge / 2 - inner[0] / 2) / span, -tail), (len(inner) > 1) + tail) for edge in edges]
    xs = [
        _MARGIN + (place - places[0]) / (places[-1] - places[0]) * (_WIDTH - 2 * _MARGIN) for place in places
    ]
    heights = [(count or 0) / (xs[at + 1] - xs[at]) for at, count in enumerate(counts)]
    shapes, labelled = [], -math.inf
    for at, count in enumerate(counts):
        low, high = edges[at : at + 2]
        height = _HEIGHT * (1 if count is None else heights[at] / (max(heights) or 1))
        kind = "withheld" if count is None else "open" if math.isinf(low) or math.isinf(high) else "bar"
        shapes.append(
            f'<rect class="{kind}" x="{xs[at]:.1f}" y="{_HEIGHT + 1 - height:.1f}" '
            f'width="{xs[at + 1] - xs[at]:.1f}" height="{height:.1f}">'
            f"<title>{low:g} to {high:g}: {text_of(cells[at])}</title></rect>"
        )
    for edge, x in zip(edges, xs, strict=True):
        if math.isfinite(edge) and x - labelled > 6 * len(label := number(edge, 6)) + 10:
            shapes.append(f'<text x="{x:.1f}" y="{_HEIGHT + 14}">{label}</text>')
            labelled = x
    drawing = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT + 18}" role="img">{"".join(shapes)}</svg>'
    return f"<figure><figcaption>{escaped(name)}</figcaption>{drawing}{reason}</figure>"


def heat_map(matrix: Grid) -> str:
    marks: dict[str, int] = {}

    def cell(value: Cell) -> str:
        if isinstance(value, Withheld):
            return f'<td class="withheld">[{marks.setdefault(value.reason, len(marks) + 1)}]</td>'
        if (size := value_of(value)) is None:
            return "<td>-</td>"
        colour = f"rgba({'53,114,165' if size > 0 else '200,80,40'},{abs(size) * 0.8:.2f})"
        return f'<td style="background:{colour}">{text_of(value, "z.2f")}</td>'

    heads = "".join(f"<th>{escaped(name)}</th>" for name in ["", *matrix.heads[1:]])
    rows = "".join(
        f"<tr><th>{escaped(str(name))}</th>{''.join(map(cell, values))}</tr>" for name, *values in matrix.rows
    )
    notes = [f"[{mark}] withheld: {reason}" for reason, mark in marks.items()]
    return f'<table class="map"><thead><tr>{heads}</tr></thead><tbody>{rows}</tbody></table>' + "".join(
        map(note, notes)
    )
