"""Plots that explain their own marks, so that each can stand alone as SVG."""

import math
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence

from unpooled.protocol.figures import Cell, Rounded, Withheld, value_of
from unpooled.render.grid import ROUNDED_SIGN, elided, text_of
from unpooled.render.page import DRAWING_STYLE
from unpooled.render.plots import _line, _svg, _text, bars

_LINE = 13  # of text
_LETTER = 5.2  # about the mean width of one
_BALANCED = 0.1  # the customary bound on a standardised difference
_DOTS = {"before": 'fill="white" stroke="#56616d"', "after": 'fill="#3572a5"'}


def _size(svg: str) -> list[float]:
    return [*map(float, svg.split('"')[1].split()[2:])]


def _stacked(width: float, parts: Iterable[str]) -> str:
    """Drawings and plain texts, one below the other. A text starts with a space, and so is never markup."""
    shapes, top = [], 0.0
    for part in parts:
        if part.startswith("<svg "):
            wide, high = _size(part)
            shapes.append(part.replace(">", f' y="{top}" width="{wide}" height="{high}">', 1))
            top += high
            continue
        for line in textwrap.wrap(part.strip(), int((width - 8) / _LETTER)):
            top += _LINE
            shapes.append(_text(4, top - 3, line, "left"))
    return _svg(width, top + 4, shapes)


def sheet(drawings: Mapping[str, str], footer: str) -> str:
    """As a file, or in a notebook, where its style must not reach other plots."""
    width = max((_size(svg)[0] for svg in drawings.values()), default=300)
    whole = _stacked(
        width, [*(part for title, svg in drawings.items() for part in (f" {title}", svg)), f" {footer}"]
    )
    style = re.sub(r"(?m)^(?=\w)", ".unpooled ", DRAWING_STYLE)
    own = f'xmlns="http://www.w3.org/2000/svg" class="unpooled" width="{1.4 * width:.0f}"'
    return whole.replace(
        ">", f' {own} style="background:white;font-family:sans-serif"><style>{style}</style>', 1
    )


def _reasons(cells: Iterable[Cell]) -> list[str]:
    return [*dict.fromkeys(cell.reason for cell in cells if isinstance(cell, Withheld))]


def histogram(
    edges: Sequence[float], cells: Sequence[Cell], unlisted: str, label: Callable[[float], str] | None
) -> str:
    """`unlisted` says why there are no bins."""
    notes = [f" Withheld: {unlisted}"] if unlisted else []
    notes += [f" A dashed bar is withheld: {reason}" for reason in _reasons(cells)]
    notes += [" A pale bar has no outer edge."] * any(map(math.isinf, edges))
    notes += [" The counts are rounded."] * any(isinstance(cell, Rounded) for cell in cells)
    drawn = bars(edges, cells, label)
    return _stacked(300, [drawn, *notes] if drawn else notes or [" Nothing to draw."])


def balance(rows: Sequence[Sequence[Cell]]) -> str:
    """Each row has a name, and its standardised differences before and after weighting."""
    cells = [cell for row in rows for cell in row[1:]]
    sizes = [size for size in map(value_of, cells) if size is not None and math.isfinite(size)]
    most, bottom, reasons = max([2 * _BALANCED, *sizes]), 18 * len(rows) + 22, _reasons(cells)

    def x(size: float) -> float:
        return 175 + 210 * size / most

    def dot(across: float, down: float, when: str) -> str:
        return f'<circle cx="{across:.1f}" cy="{down}" r="3.5" {_DOTS[when]}/>'

    shapes = [_line(x(0), 18, x(0), bottom), _line(x(0), bottom, x(most), bottom)]
    shapes.append(f'<g stroke-dasharray="3 3">{_line(x(_BALANCED), 18, x(_BALANCED), bottom)}</g>')
    ticks = [0, most, *[_BALANCED] * (most < 12 * _BALANCED)]
    shapes += [_text(x(tick), bottom + 12, f"{tick:.2g}") for tick in ticks]
    for when, across in zip(_DOTS, (425, 480), strict=True):
        shapes += [dot(across - 22, 8, when), _text(across, 12, when)]
    for at, (name, *pair) in enumerate(rows):
        y = 18 * at + 29
        shapes.append(_text(165, y + 3, elided(str(name), 30), "right"))
        for when, across, cell in zip(_DOTS, (425, 480), pair, strict=True):
            shown = (
                f"[{reasons.index(cell.reason) + 1}]" if isinstance(cell, Withheld) else text_of(cell, ".3f")
            )
            shapes.append(_text(across, y + 3, shown))
            shapes += [dot(x(value_of(cell)), y, when)] if value_of(cell) in sizes else []
    notes = [f" [{at}] withheld: {reason}" for at, reason in enumerate(reasons, 1)]
    notes += [f" {ROUNDED_SIGN} marks a rounded figure."] * any(isinstance(cell, Rounded) for cell in cells)
    return _stacked(505, [_svg(505, bottom + 18, shapes), f" The dashed line is at {_BALANCED}.", *notes])
