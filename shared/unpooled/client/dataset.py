"""The questions that an analyst asks of one dataset."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, Protocol, overload

import numpy as np
from numpy.typing import ArrayLike

from unpooled.analyses.describe import Description, Values, joined
from unpooled.analyses.glm import Regression
from unpooled.analyses.groups import Groups
from unpooled.analyses.histogram import Histograms, Matrix
from unpooled.analyses.report import MAX_COLUMNS, MAX_IN_MAP, Report
from unpooled.analyses.table1 import CrossTable, Table1
from unpooled.protocol.errors import LimitError, PolicyError, UsageError
from unpooled.protocol.replies import UNIVAR_ROWS, Answered, Binned, Figures, Fitted, Layout, Pairs, Rows
from unpooled.protocol.requests import (
    Aggregate,
    Covariance,
    Describe,
    Family,
    Glm,
    Histogram,
    PerRow,
    Quantile,
    Request,
    Schema,
    Statistic,
    Univar,
)
from unpooled.protocol.terms import PARTY, Label, Variable, Variables, Where, as_label, conditions, terms

if TYPE_CHECKING:
    from unpooled.analyses.boost import BoostedTrees
    from unpooled.client.federation import Federation, OnProgress

Names = str | Sequence[str]


def as_names(names: Names | None) -> Any:
    """Anything that is no list of names is passed on, for the request to refuse."""
    given = (names,) if isinstance(names, str) else tuple(names) if isinstance(names, Iterable) else names
    if isinstance(given, tuple) and any(isinstance(name, int) for name in given):
        raise UsageError(
            'columns go by name, not by number; those of a file with no header are "c1", "c2", ...'
        )
    return given


def _numbers(given: ArrayLike, name: str) -> list[float]:
    try:
        return [*np.asarray(given, float).reshape(-1).tolist()]
    except (TypeError, ValueError):
        raise UsageError(f"{name}: expected numbers") from None


class _Aggregator(Protocol):
    @overload
    async def __call__(
        self, axis: None = None, *, columns: Names | None = None, where: Where | None = None
    ) -> float: ...
    @overload
    async def __call__(
        self, axis: Literal[0, 1], *, columns: Names | None = None, where: Where | None = None
    ) -> Values: ...
    @overload
    async def __call__(
        self,
        axis: Literal[0] | None = None,
        *,
        columns: Names | None = None,
        where: Where | None = None,
        by: Variables,
    ) -> Groups[Any]: ...


def _aggregator(statistic: Statistic, meaning: str) -> _Aggregator:
    async def method(
        self: "Dataset",
        axis: int | None = None,
        *,
        columns: Names | None = None,
        where: Where | None = None,
        by: Variables | None = None,
    ) -> Any:
        return await self.aggregate(statistic, axis, columns=columns, where=where, by=by)

    method.__name__, method.__qualname__ = statistic, f"Dataset.{statistic}"
    method.__doc__ = f"{meaning}: over everything, per column (axis=0) or per row (axis=1)."
    return method  # type: ignore[return-value]


class Dataset:
    """A table whose shards stay with the parties. Missing values are skipped.

    Every method takes `columns`, to ask about only those, in that order. With `where`, a statistic is about
    the rows that meet the conditions; with `by`, it returns `Groups` of what it would return without.
    """

    def __init__(self, federation: "Federation", name: str) -> None:
        self.federation, self.name = federation, name

    def __repr__(self) -> str:
        return f"Dataset({self.name!r})"

    def _request(self, kind: type[Request], columns: Names | None, **more: Any) -> Request:
        return kind.checked(dataset=self.name, columns=as_names(columns), **more)

    async def _figures(
        self,
        kind: type[Request],
        result: Callable[[Answered[Figures]], Any],
        columns: Names | None,
        where: Where | None,
        by: Variables | None,
        **more: Any,
    ) -> Any:
        request = self._request(kind, columns, where=conditions(where), by=terms(by), **more)
        answer = await self.federation.ask(request, Figures)
        return Groups(answer, result, request.title) if answer.replies[0].head.by else result(answer)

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
        self,
        statistic: Statistic,
        axis: int | None = None,
        *,
        columns: Names | None = None,
        where: Where | None = None,
        by: Variables | None = None,
    ) -> Any:
        """Any of the eight by name. Over everything and per row, columns of text are left out."""
        if axis not in (None, 0, 1):
            raise UsageError(f"axis must be None, 0 or 1, not {axis!r}")
        if axis == 1:
            if where or by:
                raise UsageError("`where` and `by` do not go with a figure per row")
            rows = await self.federation.ask(self._request(PerRow, columns, statistic=statistic), Rows)
            values = Values.of(rows.run_together(), statistics=[statistic])
            return values.as_counts() if statistic == "count" else values

        def result(answer: Answered[Figures]) -> Any:
            head, matrix = joined(answer, 1)
            values = Values.of(matrix[0], head, [statistic])
            if statistic == "count" and not values.withheld:
                values = values.as_counts()
            if axis is not None:
                return values
            if statistic in ("min", "max"):
                extreme = np.fmin if statistic == "min" else np.fmax
                return float(extreme.reduce(np.asarray(values), initial=np.nan))
            return values.item()

        return await self._figures(
            Aggregate, result, columns, where, by, statistic=statistic, whole=axis is None
        )

    async def quantile(
        self,
        q: ArrayLike,
        *,
        columns: Names | None = None,
        where: Where | None = None,
        by: Variables | None = None,
    ) -> Any:
        """Exact quantiles by numpy's default definition: a row for each, or flat for a single number."""
        shares = _numbers(q, "q")
        if not shares or not all(0 <= share <= 1 for share in shares):
            raise UsageError("q: quantiles are from 0 to 1, such as 0.95")

        def result(answer: Answered[Figures]) -> Values:
            head, matrix = joined(answer, len(shares))
            return Values.of(matrix if np.ndim(q) else matrix[0], head, [*map(repr, shares)])

        return await self._figures(Quantile, result, columns, where, by, q=shares)

    async def univar(
        self,
        types: ArrayLike,
        *,
        columns: Names | None = None,
        where: Where | None = None,
        by: Variables | None = None,
    ) -> Any:
        """SystemDS's 17 rows. `types` has a code for each column: 1 scale, 2 nominal or 3 ordinal."""
        codes = _numbers(types, "types")
        for place, code in enumerate(codes, 1):
            if code not in (1, 2, 3):
                raise UsageError(
                    f"the type code of column {place} is {code:g}, not 1 (scale), 2 (nominal) or 3 (ordinal)"
                )

        def result(answer: Answered[Figures]) -> Values:
            head, matrix = joined(answer, len(UNIVAR_ROWS))
            return Values.of(matrix, head, UNIVAR_ROWS)

        return await self._figures(Univar, result, columns, where, by, types=[*map(int, codes)])

    async def describe(
        self,
        *,
        nominal: Names = (),
        columns: Names | None = None,
        where: Where | None = None,
        by: Variables | None = None,
    ) -> Any:
        """Every column's summary. Text is nominal, and so are the numeric columns named in `nominal`."""
        return await self._figures(Describe, Description, columns, where, by, nominal=as_names(nominal))

    async def table1(
        self,
        by: Variables | None = None,
        *,
        columns: Names | None = None,
        nominal: Names = (),
        where: Where | None = None,
    ) -> Table1:
        """A baseline table of all columns but those of `by`, with standardised differences and tests."""
        asked: dict[str, Any] = {
            "columns": as_names(columns) or await self._others(by),
            "nominal": nominal,
            "where": where,
        }
        groups = await self.describe(by=by, **asked) if by else None
        return Table1(await self.describe(**asked), groups)

    async def _others(self, by: Variables | None) -> list[str]:
        grouping = {str(term["column"]).strip().casefold() for term in terms(by)}
        return [name for name in (await self.schema()).columns if name.casefold() not in grouping]

    async def crosstab(self, row: Variable, column: Variable, *, where: Where | None = None) -> CrossTable:
        """The rows with each pair of levels, and a chi-square test. Those that lack either are left out."""

        async def table(groups: Variable, counted: Variable) -> CrossTable:
            if not groups or not isinstance(counted, str) or counted == PARTY:
                raise UsageError("a cross table needs `row` and `column`, and one of them a plain column")
            return CrossTable(await self.describe(columns=counted, nominal=counted, where=where, by=groups))

        if not isinstance(column, str) or column == PARTY:
            return (await table(column, row)).transposed()
        # The rules for groups are stricter than those for a counted column, so try both ways round.
        found: CrossTable | PolicyError
        try:
            if not (found := await table(row, column)).withheld:
                return found
        except PolicyError as refusal:
            found = refusal
        with suppress(PolicyError, UsageError, LimitError):
            return (await table(column, row)).transposed()
        if isinstance(found, PolicyError):
            raise found
        return found

    async def histogram(self, *, columns: Names | None = None, bins: ArrayLike | None = None) -> Histograms:
        """Of each column of type scale. `bins` is their number or their edges; round edges unless given."""
        form = {} if bins is None else {"edges": _numbers(bins, "bins")} if np.ndim(bins) else {"bins": bins}
        answer = await self.federation.ask(self._request(Histogram, columns, **form), Binned)
        return Histograms(answer.replies[0].head)

    async def cov(self, *, columns: Names | None = None) -> Matrix:
        """The covariance of each pair of columns of type scale, over the rows that have both."""
        return await self._pairs(self._request(Covariance, columns))

    async def corr(self, *, columns: Names | None = None) -> Matrix:
        """Pearson's correlation of each pair of columns of type scale, over the rows that have both."""
        return await self._pairs(self._request(Covariance, columns, correlation=True))

    async def _pairs(self, request: Request) -> Matrix:
        return Matrix((await self.federation.ask(request, Pairs)).replies[0], request.title)

    async def glm(
        self,
        outcome: Variable,
        predictors: Variables = (),
        *,
        family: Family = "gaussian",
        nominal: Names = (),
        reference: Mapping[str, Label] | None = None,
        confidence: float = 0.95,
        max_iterations: int = 100,
    ) -> Regression:
        """A regression with an intercept, on the rows that have all of its columns.

        A predictor is categorical if it is text, `nominal`, or has a `reference` level.
        """
        if not isinstance(confidence, float) or not 0 < confidence < 1:
            raise UsageError("confidence: expected a number between 0 and 1, such as 0.95")
        model = {"outcome": terms([outcome])[0], "predictors": terms(predictors), "family": family}
        bases = (
            {k: as_label(v) for k, v in reference.items()}
            if isinstance(reference, Mapping)
            else reference or {}
        )
        coding = {"nominal": as_names(nominal), "reference": bases}
        request = self._request(Glm, None, max_iterations=max_iterations, **model, **coding)
        return Regression(await self.federation.ask(request, Fitted), family, confidence)

    async def report(
        self,
        by: Variables | None = None,
        *,
        columns: Names | None = None,
        nominal: Names = (),
        title: str = "Study report",
    ) -> Report:
        """The parties, missing data, Table 1, histograms and correlations, for `.save("study.html")`."""
        names = as_names(columns) or await self._others(by)
        if len(names) > MAX_COLUMNS:
            raise LimitError(
                f"{len(names):,} columns are past a report's limit of {MAX_COLUMNS}; name the columns to use"
            )
        table = await self.table1(by, columns=names, nominal=nominal)
        if not (scale := [name for name, found in table.variables.items() if found["type"] == "scale"]):
            return Report(title, table, None, None)
        return Report(
            title, table, await self.histogram(columns=scale), await self.corr(columns=scale[:MAX_IN_MAP])
        )

    async def boost(
        self,
        label: str,
        *,
        columns: Names | None = None,
        nominal: Names = (),
        validation: "str | Dataset | None" = None,
        eval_metric: Names = (),
        progress: "OnProgress | None" = None,
        **parameters: Any,
    ) -> "BoostedTrees":
        """Boosted trees that predict `label`, with XGBoost's parameters, such as `objective`, and `trees`."""
        from unpooled.analyses.boost import train

        listed = {"columns": columns, "nominal": nominal, "eval_metric": eval_metric}
        held_out = validation.name if isinstance(validation, Dataset) else validation
        given = {"dataset": self.name, "label": label, "validation": held_out}
        return await train(
            self.federation, parameters | given | {k: as_names(v) for k, v in listed.items()}, progress
        )
