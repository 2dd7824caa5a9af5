"""Results that are numbers: numpy arrays and scalars that know their marks."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from unpooled.protocol.figures import Cell, Figures, Rounded, cell_of, marked, marks_of, value_of
from unpooled.protocol.replies import Provenance
from unpooled.protocol.types import DATED, statistic_as
from unpooled.render.grid import Grid
from unpooled.render.result import Result, pandas


class Values(np.ndarray[Any, np.dtype[Any]], Result):
    """A numpy array that knows its columns. A withheld value is NaN, and `withheld` says why.

    What is computed or sliced from it has no such labels.
    """

    columns: Sequence[str] = ()  # none for a figure per row
    statistics: Sequence[str] = ()
    timed: Mapping[str, str] = MappingProxyType(
        {}
    )  # a date is days since 1970 here, and text in every other form
    withheld: dict[str, dict[str, str]]  # by column, then statistic
    rounded: dict[str, list[str]]  # by column

    @classmethod
    def of(
        cls,
        figures: Figures,
        statistics: Sequence[str],
        columns: Sequence[str],
        provenance: Provenance,
        timed: Mapping[str, str],
    ) -> Self:
        """`figures` has a row for each statistic, or is flat."""
        counts = list(statistics) == ["count"] and not figures.withheld.any()
        values = (figures.values.astype(np.int64) if counts else figures.values).view(cls)
        values.statistics, values.columns, values.provenance = statistics, columns, provenance
        values.timed = dict(timed)
        table = figures.reshape(len(statistics), -1)
        for at in np.flatnonzero(~table.exact.all(axis=0)).tolist() if columns else ():
            for kind, found in marks_of(zip(statistics, table[:, at].cells(), strict=True)).items():
                if found:
                    getattr(values, kind)[columns[at]] = found
        return values

    def __array_finalize__(self, _: object) -> None:
        self.withheld, self.rounded = {}, {}

    def copy(self, order: Any = "C") -> Any:
        return _restored(np.array(self, order=order), self.__dict__)

    def sort(self, *arguments: Any, **options: Any) -> None:
        self.columns, self.withheld, self.rounded = (), {}, {}
        super().sort(*arguments, **options)

    def partition(self, *arguments: Any, **options: Any) -> None:
        self.columns, self.withheld, self.rounded = (), {}, {}
        super().partition(*arguments, **options)

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, _: object) -> Any:
        return self.copy()

    def __reduce_ex__(self, _: object) -> Any:
        return _restored, (np.asarray(self), self.__dict__)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else np.asarray(array)

    def _marks_line(self) -> str:
        marks = [
            f"{what} in {len(found)} of the columns: see .{name}"
            for what, name in (("rounded", "rounded"), ("NaN where withheld", "withheld"))
            if (found := getattr(self, name))
        ]
        return f"\n(policy {self.provenance}; {'; '.join(marks)})" if marks else ""

    def __repr__(self) -> str:
        return repr(np.asarray(self)) + self._marks_line()

    def __str__(self) -> str:
        return str(np.asarray(self)) + self._marks_line()

    def _repr_html_(self) -> str | None:
        return self.as_grid().html() if self.columns else None

    def _figures(self) -> dict[str, Any]:
        if not self.columns:
            return {"".join(self.statistics) or "values": [None if v != v else v for v in self.tolist()]}
        rows = np.atleast_2d(np.asarray(self)).T.tolist()
        columns = {
            name: {
                key: None if v != v else statistic_as(self.timed.get(name, ""), key, v)
                for key, v in zip(self.statistics, row, strict=True)
            }
            | {"withheld": self.withheld.get(name, {}), "rounded": self.rounded.get(name, [])}
            for name, row in zip(self.columns, rows, strict=True)
        }
        return {"columns": columns}

    def _frame(self) -> Any:
        """A Series or, for a matrix, a DataFrame with a row for each statistic."""
        values, columns, names = np.asarray(self), self.columns or None, self.statistics or None
        if columns and names and {*self.timed.values()} & {*DATED}:
            found = self._figures()["columns"]
            values = np.array(
                [[found[column][name] for column in columns] for name in names], object
            ).reshape(self.shape)
        if self.ndim == 1:
            return pandas().Series(values, index=columns, name=names and names[0])
        return pandas().DataFrame(values, index=names, columns=columns).infer_objects()

    def _grids(self) -> list[Grid]:
        if not self.columns:
            rows = [*enumerate(self.ravel().tolist(), 1)]
            return [Grid(["row", "".join(self.statistics)], rows, digits=10)]
        figures = self._figures()["columns"]
        lines = [[name, *(cell_of(found, key) for key in self.statistics)] for name, found in figures.items()]
        return [Grid(["column", *self.statistics], lines, digits=10 if self.ndim == 1 else 6)]


def _restored(array: NDArray[Any], labels: dict[str, Any]) -> Values:
    values = array.view(Values)
    values.__dict__.update(labels)
    return values


class Scalar(Result):
    """A float or an int that knows its mark. What is computed from it is a plain number."""

    statistic: str
    withheld: dict[str, str]
    rounded: list[str]
    _cell: Cell

    @staticmethod
    def of(cell: Cell, statistic: str, provenance: Provenance) -> Number | Count:
        value = value_of(cell)
        scalar = Count(value) if isinstance(value, int) else Number(math.nan if value is None else value)
        scalar.statistic, scalar.provenance, scalar._cell = statistic, provenance, cell
        vars(scalar).update(marks_of([(statistic, cell)]))
        return scalar

    @property
    def _plain(self) -> float:
        value: float | None = value_of(self._cell)
        return math.nan if value is None else value

    def _grids(self) -> list[Grid]:
        return [Grid([self.statistic], [[self._cell]], digits=15, keys=0)]

    def _figures(self) -> dict[str, Any]:
        return marked({self.statistic: self._cell})

    def _frame(self) -> Any:
        return pandas().Series({self.statistic: self._plain})

    def __repr__(self) -> str:
        return "~" * isinstance(self._cell, Rounded) + repr(self._plain)

    def _repr_html_(self) -> None:
        return None


class Number(Scalar, float):
    pass


class Count(Scalar, int):
    pass
