"""What the statistics of a dataset's columns come back as."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from unpooled.protocol.replies import FIGURES, Answered, Figures
from unpooled.render.grid import Cell, Grid, Precise, Shown, Withheld, elided, number, pandas

_IN_TABLE = ("count", "missing", "mean", "std", "min", "q1", "median", "q3", "max")
_OF_LEVELS = ("categories", "mode", "modes", "levels")
_MAX_LEVELS_SHOWN = 12


def joined(answer: Answered[Figures], statistics: int) -> tuple[Figures, NDArray[np.float64]]:
    """The parties' columns side by side, in the order that was asked for."""
    whole = Figures.side_by_side([reply.head for reply in answer.replies])
    order = np.argsort(whole.places)
    whole = whole.model_copy(update={"columns": [whole.columns[at] for at in order.tolist()]})
    return whole, np.hstack([reply.values.reshape(statistics, -1) for reply in answer.replies])[:, order]


class Values(np.ndarray[Any, np.dtype[Any]]):
    """A numpy array that knows its columns. A withheld value is NaN, and `withheld` says why.

    What is computed or sliced from it has no such labels.
    """

    columns: Sequence[str] = ()  # none for a figure per row
    statistics: Sequence[str] = ()
    withheld: dict[str, dict[str, str]]  # by column, then statistic

    @classmethod
    def of(cls, array: NDArray[Any], head: Figures | None = None, statistics: Sequence[str] = ()) -> Self:
        values = array.view(cls)
        values.statistics = statistics
        if head:
            values.columns, values.withheld = head.columns, head.withheld
        return values

    def __array_finalize__(self, _: object) -> None:
        self.withheld = {}

    def copy(self, order: Any = "C") -> Any:
        return _restored(np.array(self, order=order), self.__dict__)

    def sort(self, *arguments: Any, **options: Any) -> None:
        self.columns, self.withheld = (), {}
        super().sort(*arguments, **options)

    def partition(self, *arguments: Any, **options: Any) -> None:
        self.columns, self.withheld = (), {}
        super().partition(*arguments, **options)

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, _: object) -> Any:
        return self.copy()

    def __reduce_ex__(self, _: object) -> Any:
        return _restored, (np.asarray(self), self.__dict__)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else np.asarray(array)

    def __repr__(self) -> str:
        reasons = f"\n(NaN where withheld, in {len(self.withheld)} of the columns: see .withheld)"
        return repr(np.asarray(self)) + (reasons if self.withheld else "")

    def _repr_html_(self) -> str | None:
        return self.as_grid().html() if self.columns else None

    def as_counts(self) -> "Values":
        return _restored(np.asarray(self, np.int64), self.__dict__)

    def _by_column(self) -> list[list[float]]:
        return [*np.atleast_2d(np.asarray(self)).T.tolist()]

    def to_dict(self) -> dict[str, Any]:
        if not self.columns:
            return {"".join(self.statistics) or "values": [None if v != v else v for v in self.tolist()]}
        columns = {
            name: {
                key: None if value != value else value
                for key, value in zip(self.statistics, row, strict=True)
            }
            | {"withheld": self.withheld.get(name, {})}
            for name, row in zip(self.columns, self._by_column(), strict=True)
        }
        return {"columns": columns}

    def to_pandas(self) -> Any:
        """A Series or, for a matrix, a DataFrame with a row for each statistic."""
        values, columns, names = np.asarray(self), self.columns or None, self.statistics or None
        if self.ndim == 1:
            return pandas().Series(values, index=columns, name=names and names[0])
        return pandas().DataFrame(values, index=names, columns=columns)

    def grids(self) -> list[Grid]:
        return [self.as_grid()]

    def as_grid(self) -> Grid:
        if not self.columns:
            return Grid(["row", "".join(self.statistics)], [*enumerate(self.ravel().tolist(), 1)], digits=10)
        figures = self.to_dict()["columns"]
        rows = [[name, *_cells(found, self.statistics)] for name, found in figures.items()]
        return Grid(["column", *self.statistics], rows, digits=10 if self.ndim == 1 else 6)


def _restored(array: NDArray[Any], labels: dict[str, Any]) -> Values:
    values = array.view(Values)
    values.__dict__.update(labels)
    return values


def _cells(figures: dict[str, Any], keys: Sequence[str]) -> list[Cell]:
    withheld = figures["withheld"]
    return [
        Withheld(withheld[key]) if figures.get(key) is None and key in withheld else figures.get(key)
        for key in keys
    ]


class Description(Shown):
    """Every column's summary. `description["age"]["mean"]` is a figure, or None if withheld or undefined."""

    def __init__(self, answer: Answered[Figures]) -> None:
        head, matrix = joined(answer, len(FIGURES))
        self.rows, self.parties = head.rows, answer.parties
        self.columns: dict[str, dict[str, Any]] = {}
        ordinal = set(head.ordinal)
        for name, values in zip(head.columns, matrix.T.tolist(), strict=True):
            figures = {
                key: None if value != value else value for key, value in zip(FIGURES, values, strict=True)
            }
            counts = {key: None if figures[key] is None else int(figures[key] or 0) for key in FIGURES[:2]}
            column = {"type": "scale", **figures, **counts}
            if found := head.nominal.get(name):
                levels = (
                    None if found.levels is None else {str(label): count for label, count in found.levels}
                )
                column = {
                    "type": "ordinal" if name in ordinal else "nominal",
                    **counts,
                    **dict(found),
                    "levels": levels,
                }
            self.columns[name] = column | {"withheld": head.withheld.get(name, {})}

    def __getitem__(self, column: str) -> dict[str, Any]:
        return self.columns[column]

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def to_dict(self) -> dict[str, Any]:
        return {"rows": self.rows, "parties": self.parties, "columns": self.columns}

    def to_pandas(self) -> Any:
        """A row for each column."""
        return pandas().DataFrame.from_dict(self.columns, orient="index")

    def grids(self) -> list[Grid]:
        scale = [[name, *_scale_cells(c)] for name, c in self.columns.items() if c["type"] == "scale"]
        nominal = [
            row for name, c in self.columns.items() if c["type"] != "scale" for row in _level_rows(name, c)
        ]
        title = f"{self.rows:,} rows from {', '.join(self.parties)}"
        grids = [Grid(["column", *_IN_TABLE], scale, title)] if scale or not nominal else []
        heads = ["column", "count", "missing", "categories", "level", "rows", "%"]
        notes = [
            f"{name} has labels that differ only in letter case; they are counted apart"
            for name, column in self.columns.items()
            if len(levels := column.get("levels") or ()) > len({label.casefold() for label in levels})
        ]
        return [*grids, Grid(heads, nominal, "" if grids else title, notes=notes)] if nominal else grids

    def as_grid(self) -> Grid:
        keys = ("type", *FIGURES, *_OF_LEVELS)
        rows = []
        for name, column in self.columns.items():
            levels = [f"{label}: {count}" for label, count in (column.get("levels") or {}).items()]
            if levels and "levels" in column["withheld"]:
                levels.append(f"withheld: {column['withheld']['levels']}")
            rows.append([name, *_cells(column | {"levels": "; ".join(levels) or None}, keys)])
        return Grid(["column", *keys], rows)


def _scale_cells(column: dict[str, Any]) -> list[Cell]:
    """With digits enough to show the spread of values that lie far from 0, such as years."""
    size, spread = abs(column["mean"] or 0), column["std"] or math.inf
    digits = min(math.ceil(math.log10(size / spread)) + 2, 15) if 100 * spread < size < math.inf else 0
    cells = _cells(column, _IN_TABLE)
    return [
        Precise(cell, digits) if digits and isinstance(cell, float) and key != "std" else cell
        for key, cell in zip(_IN_TABLE, cells, strict=True)
    ]


def _level_rows(name: str, column: dict[str, Any]) -> list[list[Cell]]:
    levels = list((column["levels"] or {}).items())
    if len(levels) > _MAX_LEVELS_SHOWN:
        levels.sort(key=lambda level: -level[1])
        rest = levels[_MAX_LEVELS_SHOWN - 1 :]
        levels[_MAX_LEVELS_SHOWN - 1 :] = [(f"({len(rest):,} more)", sum(count for _, count in rest))]
    cells: list[list[Cell]] = [
        [elided(label, 20), n, float(number(100 * n / column["count"], 3))] for label, n in levels
    ]
    if reason := column["withheld"].get("levels"):
        cells.append(["(others)" if cells else "(all)", Withheld(reason), Withheld(reason)])
    first, *rest_of = cells or [[None] * 3]
    lead = [name, *_cells(column, ("count", "missing", "categories"))]
    return [[*lead, *first], *([*[""] * len(lead), *row] for row in rest_of)]
