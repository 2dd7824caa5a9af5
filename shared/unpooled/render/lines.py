"""Plots of a few lines, and of bars by name."""

from collections.abc import Mapping, Sequence
from itertools import cycle

from unpooled.protocol.figures import Cell, Rounded, value_of
from unpooled.render.charts import _reasons, _stacked
from unpooled.render.curves import _COLOURS, _DASHES
from unpooled.render.grid import elided, text_of
from unpooled.render.plots import _line, _svg, _text

_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 320, 18, 218


def _notes(cells: Sequence[Cell]) -> list[str]:
    notes = [f" Some figures are withheld: {reason}" for reason in _reasons(cells)]
    return notes + [" The figures are rounded."] * any(isinstance(cell, Rounded) for cell in cells)


def drawn(
    series: Mapping[str, Sequence[tuple[Cell, Cell]]], across: str, up: str, diagonal: bool = False
) -> str:
    """With a `diagonal`, both axes have one scale."""
    known = {
        name: [point for x, y in own if None not in (point := (value_of(x), value_of(y)))]
        for name, own in series.items()
    }
    xs, ys = ([point[axis] for own in known.values() for point in own] or [0] for axis in (0, 1))
    xs, ys = (xs + ys,) * 2 if diagonal else (xs, ys)

    def place(x: float, y: float) -> tuple[float, float]:
        x, y = ((value - min(own)) / (max(own) - min(own) or 1) for value, own in ((x, xs), (y, ys)))
        return _LEFT + (_RIGHT - _LEFT) * x, _BOTTOM - (_BOTTOM - _TOP) * y

    shapes = [_line(_LEFT, _TOP, _LEFT, _BOTTOM), _line(_LEFT, _BOTTOM, _RIGHT, _BOTTOM)]
    shapes += [f'<g stroke-dasharray="2 3">{_line(_LEFT, _BOTTOM, _RIGHT, _TOP)}</g>'] * diagonal
    for quarter in range(5):
        x, y = (min(own) + (max(own) - min(own)) * quarter / 4 for own in (xs, ys))
        shapes += [
            _text(place(x, y)[0], _BOTTOM + 13, f"{x:,.4g}"),
            _text(_LEFT - 5, place(x, y)[1] + 3, f"{y:,.3g}", "right"),
        ]
    shapes += [_text((_LEFT + _RIGHT) / 2, _BOTTOM + 28, elided(across, 50)), _text(4, 9, up, "left")]
    for at, ((name, own), colour, dashes) in enumerate(zip(known.items(), cycle(_COLOURS), cycle(_DASHES))):
        pen = f'fill="none" stroke="{colour}" stroke-width="1.5" stroke-dasharray="{dashes}"'
        points = [place(*point) for point in own]
        shapes.append(f'<polyline points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in points)}" {pen}/>')
        shapes += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2" fill="{colour}"/>' for x, y in points]
        if len(known) > 1:
            shapes += [
                f'<path d="M335 {_TOP + 13 * at}h20" {pen}/>',
                _text(360, _TOP + 13 * at + 3, elided(name, 24), "left"),
            ]
    cells = [cell for own in series.values() for point in own for cell in point]
    return _stacked(505, [_svg(505, max(_BOTTOM + 34, _TOP + 13 * len(known)), shapes), *_notes(cells)])


def bars(sizes: Mapping[str, Cell]) -> str:
    most, shapes = max((abs(value_of(cell) or 0) for cell in sizes.values()), default=0) or 1, list[str]()
    for at, (name, cell) in enumerate(sizes.items()):
        width = 270 * abs(value_of(cell) or 0) / most
        shapes.append(f'<rect x="165" y="{15 * at + 2}" width="{width:.1f}" height="12"/>')
        shapes += [
            _text(160, 15 * at + 11, elided(name, 30), "right"),
            _text(170 + width, 15 * at + 11, text_of(cell, ".3g"), "left"),
        ]
    return _stacked(505, [_svg(505, 15 * len(sizes) + 4, shapes), *_notes([*sizes.values()])])
