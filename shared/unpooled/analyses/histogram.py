"""What histograms, and covariance and correlation matrices, come back as."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from unpooled.protocol.replies import Bars, Binned, Pairs, Reply
from unpooled.render.grid import Cell, Grid, Shown, Withheld, frame, pandas

_LONGEST_BAR = 30


class Histograms(Shown):
    """`histograms["age"]` has `edges`, `counts`, and in `withheld` the reason for any count that is None."""

    def __init__(self, head: Binned) -> None:
        self.columns = head.columns

    def __getitem__(self, column: str) -> Bars:
        return self.columns[column]

    def to_dict(self) -> dict[str, Any]:
        return {"columns": {name: bars.model_dump() for name, bars in self.columns.items()}}

    def to_pandas(self) -> Any:
        """A row for each bin."""
        return frame(self.as_grid())

    def _rows(self) -> Iterator[tuple[list[Cell], float]]:
        for name, bars in self.columns.items():
            withheld = Withheld(bars.withheld) if bars.withheld else None
            if not bars.counts:
                yield [name, None, None, withheld], 0
            most = max(filter(None, bars.counts), default=1)
            for edges, count in zip(pairwise(bars.edges), bars.counts, strict=True):
                yield [name, *edges, withheld if count is None else count], (count or 0) / most

    def as_grid(self) -> Grid:
        return Grid(["column", "from", "to", "rows"], [row for row, _ in self._rows()])

    def grids(self) -> list[Grid]:
        rows = [[*row, "#" * round(share * _LONGEST_BAR)] for row, share in self._rows()]
        return [Grid([*self.as_grid().heads, ""], rows, digits=8)]


class Matrix(Shown):
    """`values` and `rows` are square arrays, NaN where `withheld` has the pair. `matrix["a", "b"]` is one."""

    def __init__(self, reply: Reply[Pairs], statistic: str) -> None:
        self.statistic, self.columns = statistic, reply.head.columns
        self.values, self.rows, places = reply.values.reshape(3, len(self.columns), len(self.columns))
        self.withheld: dict[str, dict[str, str]] = {}
        for one, two in np.argwhere(places).tolist():
            reason = reply.head.reasons[int(places[one, two])]
            self.withheld.setdefault(self.columns[one], {})[self.columns[two]] = reason

    def __getitem__(self, pair: tuple[str, str]) -> float:
        return float(self.values[self.columns.index(pair[0]), self.columns.index(pair[1])])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.values, dtype, copy=copy)

    def to_dict(self) -> dict[str, Any]:
        values = [[None if value != value else value for value in row] for row in self.values.tolist()]
        rows = [[None if count != count else int(count) for count in row] for row in self.rows.tolist()]
        return {"columns": self.columns, self.statistic: values, "rows": rows, "withheld": self.withheld}

    def to_pandas(self) -> Any:
        return pandas().DataFrame(self.values, index=self.columns, columns=self.columns)

    def grids(self) -> list[Grid]:
        rows: list[list[Cell]] = []
        for name, values in zip(self.columns, self.values.tolist(), strict=True):
            reasons = self.withheld.get(name, {})
            pairs = zip(self.columns, values, strict=True)
            rows.append([name, *(Withheld(reasons[other]) if other in reasons else v for other, v in pairs)])
        return [
            Grid([self.statistic, *self.columns], rows, digits=3 if self.statistic == "correlation" else 5)
        ]
