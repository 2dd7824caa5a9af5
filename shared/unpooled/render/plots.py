"""Plots as SVG and HTML, for the style of `page`."""

import math
from collections.abc import Callable, Iterable, Sequence

from unpooled.protocol.figures import Cell, Withheld, value_of
from unpooled.render.grid import Grid, elided, number, text_of
from unpooled.render.page import DRAWING_STYLE, escaped, note

_WIDTH, _HEIGHT, _MARGIN = 300, 110, 18


def histogram(name: str, edges: Sequence[float], cells: Sequence[Cell], withheld: str | None) -> str:
    drawing, reason = bars(edges, cells), note(f"Withheld: {withheld}") if withheld else ""
    return figure(name, drawing + reason or note("Nothing to draw."))


def figure(caption: str, html: str) -> str:
    return f"<figure><figcaption>{escaped(caption)}</figcaption>{html}</figure>"


def _svg(width: float, height: float, shapes: Iterable[str]) -> str:
    return f'<svg viewBox="0 0 {width} {height}" role="img">{"".join(shapes)}</svg>'


def _text(x: float, y: float, text: str, side: str = "") -> str:
    return f'<text class="{side}" x="{x:.1f}" y="{y:.1f}">{escaped(text)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"/>'


def standalone(svg: str, title: str, footer: str) -> str:
    """As a file."""
    width, height = map(float, svg.split('"')[1].split()[2:])
    inner = svg.replace("<svg ", f'<svg y="18" height="{height}" ', 1)
    shapes = (
        f"<style>{DRAWING_STYLE}</style>",
        _text(4, 12, title, "left"),
        inner,
        _text(4, height + 32, footer, "left"),
    )
    return _svg(width, height + 38, shapes).replace(
        "<svg ", '<svg xmlns="http://www.w3.org/2000/svg" font-family="sans-serif" ', 1
    )


def flow(steps: Grid) -> str:
    """A box for each row of a cohort's flow, with those that it excludes beside the way there."""
    shapes = []
    for at, (step, people, excluded, _) in enumerate(steps.rows):
        top = 60 * at + 1
        if at:
            shapes += [_line(160, top - 24, 160, top), _line(160, top - 12, 330, top - 12)]
            shapes.append(_text(335, top - 9, f"excluded: {text_of(excluded, ',')}", "left"))
        shapes.append(f'<rect class="box" x="1" y="{top}" width="318" height="36"/>')
        shapes += [
            _text(160, top + 15, elided(str(step), 56)),
            _text(160, top + 28, f"people: {text_of(people, ',')}"),
        ]
    return _svg(480, 60 * len(steps.rows) - 22, shapes)


def forest(intervals: Grid, ratios: bool) -> str:
    """Each row has a term, its estimate and the ends of its interval. Ratios lie on a scale of logarithms."""

    def scaled(cell: Cell) -> float:
        value = value_of(cell)
        return math.nan if value is None or (ratios and value <= 0) else math.log(value) if ratios else value

    points = [[*map(scaled, row[1:])] for row in intervals.rows]
    ends = [0, *(value for row in points for value in row if math.isfinite(value))]
    low, span, bottom = min(ends), max(ends) - min(ends) or 1, 18 * len(points) + 4

    def x(value: float) -> float:
        return 170 + 160 * (value - low) / span

    shapes = [
        _line(x(0), 0, x(0), bottom),
        _line(165, bottom, 335, bottom),
        _text(x(0), bottom + 12, str(int(ratios))),
    ]
    for at, ((term, *cells), (middle, left, right)) in enumerate(zip(intervals.rows, points, strict=True)):
        y, (estimate, *limits) = 18 * at + 11, (text_of(cell, ".3g") for cell in cells)
        shapes += [_text(160, y + 3, elided(str(term), 30), "right")]
        shapes += [_text(345, y + 3, f"{estimate} ({' to '.join(dict.fromkeys(limits))})", "left")]
        if math.isfinite(right - left):
            shapes.append(_line(x(left), y, x(right), y))
        if math.isfinite(middle):
            shapes.append(f'<rect x="{x(middle) - 4:.1f}" y="{y - 4}" width="8" height="8"/>')
    return _svg(500, bottom + 16, shapes)


def bars(edges: Sequence[float], cells: Sequence[Cell], written: Callable[[float], str] | None = None) -> str:
    counts = [*map(value_of, cells)]
    inner = [edge for edge in edges if math.isfinite(edge)]
    if not counts or not inner:
        return ""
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
        if (
            math.isfinite(edge)
            and x - labelled > 6 * len(label := written(edge) if written else number(edge, 6)) + 10
        ):
            shapes.append(f'<text x="{x:.1f}" y="{_HEIGHT + 14}">{label}</text>')
            labelled = x
    return _svg(_WIDTH, _HEIGHT + 18, shapes)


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
