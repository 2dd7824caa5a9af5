"""Survival curves as a paper prints them: with bands, and the numbers at risk below."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unpooled.protocol.figures import Cell, Figures, Withheld
from unpooled.render.charts import _reasons, _stacked
from unpooled.render.grid import ROUNDED_SIGN, elided, text_of
from unpooled.render.plots import _line, _svg, _text

_LEFT, _RIGHT, _TOP, _BOTTOM = 130, 480, 10, 210
_MAX_POINTS = 700  # two for each unit of the width
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # Okabe and Ito's
_DASHES = ("none", "6 2", "2 2", "8 2 2 2")


class CurveLine(NamedTuple):
    times: NDArray[np.float64]
    figures: Figures
    at_risk: Sequence[Cell]  # at the ticks, if there are any


def drawn(
    lines: Mapping[str, CurveLine], rows: Sequence[int], marks: NDArray[np.float64], straight: bool
) -> str:
    """Of each line's figures, `rows` are the curve and any ends of its band."""
    end = max((line.times[-1] for line in lines.values()), default=0) or 1

    def x(time: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * time / end

    def y(share: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * share

    def corners(line: CurveLine, row: int) -> list[str]:
        used = np.unique(np.linspace(0, len(line.times) - 1, _MAX_POINTS).round().astype(int))
        times, values = (
            np.append(0, line.times[used]),
            np.append(len(rows) > 1, line.figures.values[row, used]),
        )
        if straight:
            times, values = times[1:], values[1:]
        else:
            times, values = times.repeat(2)[1:], values.repeat(2)[:-1]
        return [f"{x(t):.1f},{y(v):.1f}" for t, v in zip(times, values, strict=True) if v == v]

    shapes = [_line(_LEFT, _TOP, _LEFT, _BOTTOM), _line(_LEFT, _BOTTOM, _RIGHT, _BOTTOM)]
    shapes += [_text(_LEFT - 5, y(n / 4) + 3, f"{25 * n}%", "right") for n in range(5)]
    shapes += [_text(x(time), _BOTTOM + 13, f"{time:,g}") for time in marks]
    shapes += [_line(x(time), _BOTTOM, x(time), _BOTTOM + 3) for time in marks]
    shapes.append(_text(4, _BOTTOM + 13, "Time", "left"))
    if any(line.at_risk for line in lines.values()):
        shapes.append(_text(4, _BOTTOM + 32, "Number at risk", "left"))
    reasons = _reasons(cell for line in lines.values() for cell in line.at_risk)
    for at, ((name, line), colour, dashes) in enumerate(zip(lines.items(), cycle(_COLOURS), cycle(_DASHES))):
        curve, *band = (corners(line, row) for row in rows)
        pen, down = (
            f'fill="none" stroke="{colour}" stroke-width="1.5" stroke-dasharray="{dashes}"',
            _BOTTOM + 46 + 14 * at,
        )
        if band:
            shapes.append(
                f'<polygon points="{" ".join(band[0] + band[1][::-1])}" fill="{colour}" opacity="0.13"/>'
            )
        shapes += [f'<polyline points="{" ".join(curve)}" {pen}/>', f'<path d="M4 {down - 3}h20" {pen}/>']
        shapes.append(_text(28, down, elided(name, 15), "left"))
        for time, cell in zip(marks, line.at_risk, strict=False):
            shown = (
                f"[{reasons.index(cell.reason) + 1}]" if isinstance(cell, Withheld) else text_of(cell, ",")
            )
            shapes.append(_text(x(time), down, shown))
    notes = [f" [{at}] withheld: {reason}" for at, reason in enumerate(reasons, 1)]
    if straight:
        notes.append(
            " The curves are rounded: straight between points that have enough events each. "
            f"{ROUNDED_SIGN} marks "
            "a rounded figure."
        )
    return _stacked(505, [_svg(505, _BOTTOM + 42 + 14 * len(lines), shapes), *notes])
