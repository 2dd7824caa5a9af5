"""What follows from a released survival curve: its values at other times, its median and its area."""

import math
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field
lazy from scipy import special

from unpooled.protocol.figures import Cell, Figures, Rounded, Withheld, following
from unpooled.protocol.messages import Model
from unpooled.protocol.requests import Spelling, as_numbers, held_as

PAST_THE_END = "the released curve does not reach so far, as it steps only after enough events"
MAX_COUNTED = 12  # times; counts on a finer grid would show when single people leave
_NOT_COUNTED = f"those at risk are counted only if `at` has at most {MAX_COUNTED} times"
Times = Annotated[
    ArrayLike,
    held_as(
        Annotated[tuple[Annotated[float, Field(ge=0, allow_inf_nan=False)], ...], Field(max_length=1000)],
        as_numbers,
    ),
    Spelling("numbers"),
    Field(description="The times to list; every point of a curve unless set."),
]


def crossing(times: NDArray[np.float64], curve: NDArray[np.float64], straight: bool) -> float:
    """Where a curve comes down to a half; NaN if it is not seen to."""
    if not len(below := np.flatnonzero(curve <= 0.5 + 1e-12)) or (straight and not below[0]):
        return math.nan
    if straight:
        return float(np.interp(0.5, curve[[below[0], below[0] - 1]], times[[below[0], below[0] - 1]]))
    past = [*np.flatnonzero(curve < 0.5 - 1e-12)[:1], len(curve) - 1][0]  # R's rule for a flat at a half
    return float(times[[below[0], past]].mean())


def ticks(end: float) -> NDArray[np.float64]:
    """Round times, up to the end."""
    unit = 10.0 ** math.floor(math.log10(end / 7 or 1))
    step = next(unit * size for size in (1, 2, 5, 10, 20) if unit * size * 7 >= end)
    return np.arange(end // step + 1) * step


def thinned(times: NDArray[np.float64], most: int) -> NDArray[np.float64]:
    """With the first and the last."""
    return np.take(times, np.linspace(0, len(times) - 1, min(most, len(times))).round().astype(int))


class Curve(Model):
    times: Figures
    figures: Figures  # in rows: those at risk, the survival, its standard error, and each cause's incidence
    # Some listed times, and those at risk then. A line between two points could be far off.
    counted: tuple[Figures, Figures] | None = None


class ReleasedCurve:
    @np.errstate(all="ignore")
    def __init__(self, curve: Curve, stepped: bool, confidence: float) -> None:
        self.times, self._stepped, found = curve.times.values, stepped, curve.figures
        self._counted = curve.counted
        at_risk, survival, error, *causes = found.values
        # Rounding must not make a curve turn back.
        survival = np.minimum.accumulate(survival).clip(0, 1)
        reach = np.exp(special.ndtri((1 + confidence) / 2) * error / (survival * -np.log(survival)))
        self.names = [
            "at_risk",
            "survival",
            "ci_low",
            "ci_high",
            *(f"cause_{n + 1}" for n in range(len(causes))),
        ]
        values = [
            at_risk,
            survival,
            survival**reach,
            survival ** (1 / reach),
            *np.fmax.accumulate(causes or [[]], axis=1)[: len(causes)],
        ]
        self.figures = found[[0, 1, 2, 2, *range(3, 3 + len(causes))]].following(values)

    def at(self, times: NDArray[np.float64]) -> Figures:
        known, values = self.times, self.figures.values
        if self._stepped:
            before = self.figures[:, (known.searchsorted(times, "right") - 1).clip(0)]
            after = self.figures[:, known.searchsorted(times).clip(max=len(known) - 1)]
            between = np.array([np.interp(times, known, row) for row in values])
            between[0] = np.rint(between[0])
            if len(known) > 1:  # nothing tells when the first step's events were
                between[2:4, (times > known[0]) & (times < known[1])] = [[values[2, 1]], [values[3, 0]]]
            found = after.following(between, before)
            found = found.withhold((times > known[-1]) | (times < known[0]), PAST_THE_END)
            if not self._counted:
                return found
            same, at_risk = times[:, None] == self._counted[0].values, np.arange(len(values))[:, None] == 0
            counted = self._counted[1][same.argmax(axis=1)].withhold(~same.any(axis=1), _NOT_COUNTED)
            return counted.where(at_risk & ~found.withheld, found)
        passed = known.searchsorted(times, "right")
        steps = np.column_stack([[0, 1, 1, 1, *[0] * (len(values) - 4)], values])[:, passed]
        steps[:, (times > known[-1]) & (values[1, -1] > 0)] = np.nan
        steps[0] = np.append(values[0], 0)[known.searchsorted(times)]
        return self.figures[:, (passed - 1).clip(0)].following(steps)

    def points(self, times: NDArray[np.float64] | None) -> list[dict[str, Cell]]:
        times, found = (self.times, self.figures) if times is None else (times, self.at(times))
        columns = [
            times.tolist(),
            *(found[row].cells(float if row else int) for row in range(len(self.names))),
        ]
        return [dict(zip(["time", *self.names], row, strict=True)) for row in zip(*columns, strict=True)]

    def median(self, row: int = 1) -> Cell:
        """Where the curve, or an end of its interval, comes down to a half."""
        time, last = (
            crossing(self.times, self.figures.values[row], self._stepped),
            self.figures[row, -1:].cells(),
        )
        if not self._stepped:
            return following(time, *last)
        if math.isnan(time):
            return following(None, *last, Withheld(PAST_THE_END))
        return Rounded(time)

    def mean(self, end: float) -> Cell:
        """The area under the curve, which goes on level after its last time, as in R."""
        inside, curve = self.times < end, self.figures.values[1]
        times = np.array([0, *self.times[inside], end])
        if not self._stepped:
            return following(
                float(np.append(1, curve[inside]) @ np.diff(times)), *self.figures[1, -1:].cells()
            )
        ends = self.at(np.array([0, np.nextafter(end, 0)]))[1]
        return following(float(np.trapezoid([1, *curve[inside], ends.values[1]], times)), *ends.cells())
