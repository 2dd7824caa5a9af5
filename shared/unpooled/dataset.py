"""The questions that an analyst asks of one dataset."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, overload

import numpy as np
from numpy.typing import ArrayLike

from unpooled.errors import UsageError
from unpooled.replies import UNIVAR_ROWS, Figures, Layout, Rows
from unpooled.requests import Aggregate, Describe, PerRow, Quantile, Request, Schema, Statistic, Univar
from unpooled.results import Description, Values, joined

if TYPE_CHECKING:
    from unpooled.federation import Federation

Names = str | Sequence[str]


def as_names(names: Names | None) -> Any:
    return (names,) if isinstance(names, str) else names


def _numbers(given: ArrayLike, name: str) -> list[float]:
    try:
        return [*np.asarray(given, float).reshape(-1).tolist()]
    except (TypeError, ValueError):
        raise UsageError(f"{name}: expected numbers") from None


class _Aggregator(Protocol):
    @overload
    async def __call__(self, axis: None = None, *, columns: Names | None = None) -> float: ...
    @overload
    async def __call__(self, axis: Literal[0, 1], *, columns: Names | None = None) -> Values: ...


def _aggregator(statistic: Statistic, meaning: str) -> _Aggregator:
    async def method(self: "Dataset", axis: int | None = None, *, columns: Names | None = None) -> Any:
        return await self.aggregate(statistic, axis, columns=columns)

    method.__name__, method.__qualname__ = statistic, f"Dataset.{statistic}"
    method.__doc__ = f"{meaning}: over everything, per column (axis=0) or per row (axis=1)."
    return method  # type: ignore[return-value]


class Dataset:
    """A table whose shards stay with the parties. Missing values are skipped.

    Every method takes `columns`, to ask about only those, in that order.
    """

    def __init__(self, federation: "Federation", name: str) -> None:
        self.federation, self.name = federation, name

    def __repr__(self) -> str:
        return f"Dataset({self.name!r})"

    def _request(self, kind: type[Request], columns: Names | None, **more: Any) -> Request:
        return kind.checked(dataset=self.name, columns=as_names(columns), **more)

    async def schema(self) -> Layout:
        """The split, the number of rows, and each column's name and type."""
        return (await self.federation.ask(self._request(Schema, None), Layout)).replies[0].head

    sum = _aggregator("sum", "The sum, rounded once")
    sumsq = _aggregator("sumsq", "The sum of squares")
    count = _aggregator("count", "How many values are not missing")
    min = _aggregator("min", "The least value")
    max = _aggregator("max", "The greatest value")
    mean = _aggregator("mean", "The mean")
    var = _aggregator("var", "The variance, with divisor n - 1")
    std = _aggregator("std", "The standard deviation, with divisor n - 1")

    async def aggregate(
        self, statistic: Statistic, axis: int | None = None, *, columns: Names | None = None
    ) -> Any:
        """Any of the eight by name. Over everything and per row, columns of text are left out."""
        if axis not in (None, 0, 1):
            raise UsageError(f"axis must be None, 0 or 1, not {axis!r}")
        if axis == 1:
            rows = await self.federation.ask(self._request(PerRow, columns, statistic=statistic), Rows)
            parts = [reply.values for reply in rows.replies]
            values = Values.of(np.concatenate(parts) if len(parts) > 1 else parts[0], statistics=[statistic])
        else:
            request = self._request(Aggregate, columns, statistic=statistic, whole=axis is None)
            head, matrix = joined(await self.federation.ask(request, Figures), 1)
            values = Values.of(matrix[0], head, [statistic])
        if statistic == "count" and not values.withheld:
            values = values.as_counts()
        if axis is not None:
            return values
        if statistic in ("min", "max"):
            return float(
                (np.fmin if statistic == "min" else np.fmax).reduce(np.asarray(values), initial=np.nan)
            )
        return values.item()

    async def quantile(self, q: ArrayLike, *, columns: Names | None = None) -> Values:
        """Exact quantiles by numpy's default definition: a row for each, or flat for a single number."""
        shares = _numbers(q, "q")
        answer = await self.federation.ask(self._request(Quantile, columns, q=shares), Figures)
        head, matrix = joined(answer, len(shares))
        return Values.of(matrix if np.ndim(q) else matrix[0], head, [*map(repr, shares)])

    async def univar(self, types: ArrayLike, *, columns: Names | None = None) -> Values:
        """SystemDS's 17 rows. `types` has a code for each column: 1 scale, 2 nominal or 3 ordinal."""
        codes = _numbers(types, "types")
        for place, code in enumerate(codes, 1):
            if code not in (1, 2, 3):
                raise UsageError(
                    f"the type code of column {place} is {code:g}, not 1 (scale), 2 (nominal) or 3 (ordinal)"
                )
        answer = await self.federation.ask(self._request(Univar, columns, types=[*map(int, codes)]), Figures)
        head, matrix = joined(answer, len(UNIVAR_ROWS))
        return Values.of(matrix, head, UNIVAR_ROWS)

    async def describe(self, *, nominal: Names = (), columns: Names | None = None) -> Description:
        """Every column's summary. Text is nominal, and so are the numeric columns named in `nominal`."""
        request = self._request(Describe, columns, nominal=as_names(nominal))
        return Description(await self.federation.ask(request, Figures))
