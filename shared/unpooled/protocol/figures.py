"""Released figures. Each is exact, rounded or withheld, and this is the one way to say which."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic_core import core_schema

_ROUNDED, _FIRST_REASON = 1, 2  # marks; 0 is exact


@dataclass(frozen=True)
class Withheld:
    reason: str


@dataclass(frozen=True)
class Rounded:
    value: Any


Cell = str | int | float | Rounded | Withheld | None  # None does not apply, or is undefined


class Figures:
    """An array of numbers with their marks. A withheld number is NaN from the moment that it is marked."""

    def __init__(
        self, values: ArrayLike, marks: NDArray[np.uint16] | None = None, reasons: Sequence[str] = ()
    ) -> None:
        self.values: NDArray[np.float64] = np.asarray(values, float)
        self._marks = np.zeros(self.values.shape, np.uint16) if marks is None else marks
        self._reasons = reasons

    @property
    def rounded(self) -> NDArray[np.bool_]:
        return np.asarray(self._marks == _ROUNDED)

    @property
    def withheld(self) -> NDArray[np.bool_]:
        return self._marks >= _FIRST_REASON

    @property
    def exact(self) -> NDArray[np.bool_]:
        return np.asarray(self._marks == 0)

    def __getitem__(self, index: Any) -> Figures:
        return Figures(self.values[index], np.asarray(self._marks[index]), self._reasons)

    def reshape(self, *shape: int) -> Figures:
        return Figures(self.values.reshape(shape), self._marks.reshape(shape), self._reasons)

    def withhold(self, flags: ArrayLike, reason: str) -> Figures:
        """A figure keeps the first reason that it is given."""
        if not np.any(flags):
            return self
        marks = np.where(np.asarray(flags) & ~self.withheld, _FIRST_REASON + len(self._reasons), self._marks)
        return Figures(np.where(flags, np.nan, self.values), marks, [*self._reasons, reason])

    def round(self, flags: ArrayLike, to: ArrayLike) -> Figures:
        flags = np.asarray(flags) & ~self.withheld
        return Figures(
            np.where(flags, to, self.values), np.where(flags, _ROUNDED, self._marks), self._reasons
        )

    def where(self, flags: ArrayLike, otherwise: Figures) -> Figures:
        reasons, (own, other) = _common([self, otherwise])
        return Figures(np.where(flags, self.values, otherwise.values), np.where(flags, own, other), reasons)

    def following(self, values: ArrayLike, *others: Figures) -> Figures:
        """Values that were computed from these figures and the others, and so carry their marks."""
        reasons, (marks, *more) = _common([self, *others])
        for other in more:
            marks = np.where(marks >= _FIRST_REASON, marks, np.maximum(marks, other))
        values = np.where(marks >= _FIRST_REASON, np.nan, values)
        return Figures(values, np.broadcast_to(marks, values.shape), reasons)

    @staticmethod
    def joined(parts: Sequence[Figures], axis: int = 0) -> Figures:
        if len(parts) == 1:
            return parts[0]
        reasons, marks = _common(parts)
        values = np.concatenate([part.values for part in parts], axis)
        return Figures(values, np.concatenate(marks, axis), reasons)

    @classmethod
    def of_cells(cls, cells: Sequence[Cell]) -> Figures:
        reasons = [*dict.fromkeys(cell.reason for cell in cells if isinstance(cell, Withheld))]
        marks = [
            _FIRST_REASON + reasons.index(cell.reason)
            if isinstance(cell, Withheld)
            else isinstance(cell, Rounded)
            for cell in cells
        ]
        return cls([*map(value_of, cells)], np.array(marks, np.uint16), reasons)

    def cells(self, kind: Callable[[float], Any] = float) -> list[Any]:
        """Flat, as `Cell`s."""
        values = self.values.ravel().tolist()
        cells: list[Any] = [None if value != value else kind(value) for value in values]
        marks = self._marks.ravel()
        for at, mark in zip((marked := marks.nonzero()[0]).tolist(), marks[marked].tolist(), strict=True):
            if mark >= _FIRST_REASON:
                cells[at] = Withheld(self._reasons[mark - _FIRST_REASON])
            elif cells[at] is not None:
                cells[at] = Rounded(cells[at])
        return cells

    # In a reply's JSON stand the shape and the marks. The values follow it, so that they need no parsing.
    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        written = core_schema.plain_serializer_function_ser_schema(cls._write, info_arg=True)
        return core_schema.with_info_plain_validator_function(cls._read, serialization=written)

    def _write(self, info: Any) -> dict[str, Any]:
        arrays = info.context
        arrays.append((arrays[-1][0] + arrays[-1][1].size if arrays else 0, self.values))
        form: dict[str, Any] = {"at": arrays[-1][0], "shape": self.values.shape}
        if self._marks.any():
            # Only the reasons in use: another could tell what a rule found of a figure that is not here.
            used = np.unique(self._marks[self.withheld])
            marks = np.where(self.withheld, used.searchsorted(self._marks) + _FIRST_REASON, self._marks)
            reasons = [self._reasons[mark - _FIRST_REASON] for mark in used.tolist()]
            form |= {"marks": marks.ravel().tolist(), "reasons": reasons}
        return form

    @classmethod
    def _read(cls, form: Any, info: Any) -> Figures:
        if isinstance(form, Figures):
            return form
        if info.context is None:
            raise TypeError("a reply holds only figures that the release step has made")
        values = info.context[form["at"] :][: math.prod(form["shape"])].reshape(form["shape"])
        if "marks" not in form:
            return cls(values)
        return cls(values, np.array(form["marks"], np.uint16).reshape(values.shape), form["reasons"])


def _common(parts: Sequence[Figures]) -> tuple[list[str], list[NDArray[np.uint16]]]:
    """One list of reasons, and each part's marks by that list."""
    reasons: dict[str, int] = {}
    marks = []
    for part in parts:
        own = [reasons.setdefault(reason, _FIRST_REASON + len(reasons)) for reason in part._reasons]
        marks.append(np.array([0, _ROUNDED, *own], np.uint16)[part._marks] if own else part._marks)
    return list(reasons), marks


def value_of(cell: Cell) -> Any:
    return cell.value if isinstance(cell, Rounded) else None if isinstance(cell, Withheld) else cell


def following(value: Any, *cells: Cell) -> Cell:
    """A value that was computed from these cells, with their mark."""
    if withheld := next((cell for cell in cells if isinstance(cell, Withheld)), None):
        return withheld
    if value is None or value != value:
        return None
    return Rounded(value) if any(isinstance(cell, Rounded) for cell in cells) else value


def marks_of(cells: Iterable[tuple[str, Cell]]) -> dict[str, Any]:
    """`withheld` has the reasons by name, and `rounded` the names."""
    withheld: dict[str, str] = {}
    rounded: dict[str, None] = {}
    for name, cell in cells:
        if type(cell) is Withheld:
            withheld.setdefault(name, cell.reason)
        elif type(cell) is Rounded:
            rounded[name] = None
    return {"withheld": withheld, "rounded": list(rounded)}


def marked(cells: Mapping[str, Cell]) -> dict[str, Any]:
    """Plain values by name, with their marks beside them."""
    marks = marks_of(cells.items())
    if not marks["withheld"] and not marks["rounded"]:
        return {**cells, **marks}
    return {name: value_of(cell) for name, cell in cells.items()} | marks


def cell_of(figures: Mapping[str, Any], name: str) -> Cell:
    """The reverse of `marked`, for one name."""
    value: Cell = figures.get(name)
    if value is None:
        return Withheld(figures["withheld"][name]) if name in figures["withheld"] else None
    return Rounded(value) if name in figures["rounded"] else value
