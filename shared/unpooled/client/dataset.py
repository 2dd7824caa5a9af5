"""The questions that an analyst asks of one dataset."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Concatenate, Literal, Protocol, cast, overload

from unpooled.analyses.aggregate import Aggregate, PerRow, Statistic
from unpooled.analyses.balance import Balance
from unpooled.analyses.boost import Boost
from unpooled.analyses.covariance import Correlation, Covariance
from unpooled.analyses.cox import Cox
from unpooled.analyses.crosstab import Crosstab
from unpooled.analyses.describe import Describe
from unpooled.analyses.effect import Effect
from unpooled.analyses.evaluate import Evaluate
from unpooled.analyses.explain import Explain
from unpooled.analyses.flow import Flow
from unpooled.analyses.glm import Glm
from unpooled.analyses.groups import Groups
from unpooled.analyses.histogram import Histogram
from unpooled.analyses.meta import Meta
from unpooled.analyses.mixed import Mixed
from unpooled.analyses.quantile import Quantile
from unpooled.analyses.regression import Regression
from unpooled.analyses.report import MAX_COLUMNS, MAX_IN_MAP, Report
from unpooled.analyses.schema import Schema
from unpooled.analyses.scorecard import Scorecard, ScorecardModel
from unpooled.analyses.stability import Stability
from unpooled.analyses.subgroups import Subgroups
from unpooled.analyses.survival import Survival
from unpooled.analyses.table1 import Baseline
from unpooled.analyses.trained import Trained
from unpooled.analyses.univar import Univar
from unpooled.analyses.values import Count, Number, Scalar, Values
from unpooled.protocol.errors import LimitError, UsageError
from unpooled.protocol.requests import MODEL_PARAMETERS, TABLE_PARAMETERS, Request
from unpooled.protocol.terms import Variables, Where
from unpooled.protocol.views import View
lazy from unpooled.scoring.files import load_model
lazy from unpooled.scoring.scorers import Scorer


@dataclasses.dataclass
class AskedWith:
    """What a request's parameters only name."""

    others: dict[str, tuple[str, View | None]] = dataclasses.field(default_factory=dict)
    model: Scorer | None = None


class Asker(Protocol):
    async def ask[T](
        self, dataset: Dataset, request: Request[Any, T], beside: AskedWith | None = None
    ) -> T: ...


def _scorer(model: Any) -> Scorer:
    if not isinstance(model, str | os.PathLike | Trained | Scorer):
        raise UsageError("expected a model from glm, mixed, boost or scorecard, or the path of its file")
    return load_model(model) if isinstance(model, str | os.PathLike) else model.scorer


def _method[**P, T](
    kind: Callable[P, Request[Any, T]],
) -> Callable[Concatenate[Dataset, P], Coroutine[Any, Any, T]]:
    """With the request's fields as its parameters. It gives the command line a command of its name."""
    request = cast(type[Request[Any, T]], kind)

    async def method(self: Dataset, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        given, asked = request.by_name(*arguments, **keywords), AskedWith()
        for name in given.keys() & TABLE_PARAMETERS:
            # Another dataset with no view of its own gets this one's filters and derived columns.
            if getattr(other := given[name], "view", None) or getattr(other, "name", None) == self.name:
                given[name] = f"the {name}"
                asked.others[given[name]] = other.name, other.view
        for name in (name for name in MODEL_PARAMETERS if given.get(name) is not None):
            asked.model = _scorer(given[name])
            given[name] = asked.model.id
        return await self.federation.ask(self, request.of(**given), asked)

    Parameter = inspect.Parameter
    parameters = [Parameter("self", Parameter.POSITIONAL_ONLY)]
    for field in sorted(dataclasses.fields(request), key=lambda field: bool(field.kw_only)):
        default = Parameter.empty if field.default is dataclasses.MISSING else field.default
        place = Parameter.KEYWORD_ONLY if field.kw_only else Parameter.POSITIONAL_OR_KEYWORD
        parameters.append(Parameter(field.name, place, default=default))
    method.__name__, method.__doc__ = request.kind, request.__doc__
    vars(method).update(request=request, __signature__=inspect.Signature(parameters))
    return method


class _Aggregator(Protocol):
    @overload
    async def __call__(self, axis: None = None, *, by: None = None, **options: Any) -> Number | Count: ...
    @overload
    async def __call__(self, axis: Literal[0, 1], *, by: None = None, **options: Any) -> Values: ...
    @overload
    async def __call__(self, axis: None = None, *, by: Variables, **options: Any) -> Groups[Scalar]: ...
    @overload
    async def __call__(self, axis: Literal[0], *, by: Variables, **options: Any) -> Groups[Values]: ...


def _aggregator(statistic: Statistic, meaning: str) -> _Aggregator:
    async def method(self: Dataset, axis: int | None = None, **options: Any) -> object:
        return await self.aggregate(statistic, axis, **options)

    method.__name__, method.__qualname__ = statistic, f"Dataset.{statistic}"
    method.__doc__ = f"{meaning}: over everything, per column (axis=0) or per row (axis=1). See `aggregate`."
    return cast(_Aggregator, method)


class Dataset:
    """A table whose shards stay with the parties. Missing values are skipped.

    With `columns`, a method is about only those, in that order, and with `where` about the rows that meet
    the conditions. With `by`, a statistic comes as `Groups` of what it would be without.
    """

    def __init__(
        self, federation: Asker, name: str, view: View | None = None, parties: tuple[str, ...] | None = None
    ) -> None:
        self.federation, self.name, self.view, self.parties = federation, name, view, parties

    def __repr__(self) -> str:
        view = self.view or View()
        steps = (
            f".split({s.split.share}, seed={s.split.seed})[{s.split.held_out:d}]"
            if s.split
            else f".derive({s.column}={s.sql!r})"
            if s.column
            else f".filter({s.sql!r})"
            for s in view.steps
        )
        return (f"sql({view.sql!r})" if view.sql else f"Dataset({self.name!r})") + "".join(steps)

    def filter(self, condition: str, label: str | None = None) -> Dataset:
        """The rows that meet a condition in SQL. `label` names it in `flow`. Nothing is asked yet."""
        return Dataset(
            self.federation, self.name, (self.view or View()).then(condition, label=label), self.parties
        )

    def derive(self, /, **columns: str) -> Dataset:
        """With these columns added or replaced. Each is an expression in SQL, and may use those before it."""
        view = self.view or View()
        for name, value in columns.items():
            view = view.then(value, column=name)
        return Dataset(self.federation, self.name, view if columns else self.view, self.parties)

    def split(self, test: float = 0.2, seed: int = 0) -> tuple[Dataset, Dataset]:
        """The rows to train on, and those of a share of the people who are held out. Nothing is asked yet."""
        train, held_out = (
            Dataset(self.federation, self.name, (self.view or View()).split(side, test, seed), self.parties)
            for side in (False, True)
        )
        return train, held_out

    def predict(self, model: Regression | ScorecardModel, name: str = "predicted") -> Dataset:
        """With a column of what a fitted regression predicts: a mean, a risk or a rate."""
        return self.weigh(model, name, "mean")

    def weigh(
        self, model: Regression | ScorecardModel, name: str = "weight", method: str = "inverse"
    ) -> Dataset:
        """With a column of `inverse` probability or `overlap` weights, from a model of the treatment."""
        if not isinstance(model, Regression | ScorecardModel):
            raise UsageError("expected the result of glm, mixed or scorecard; trees go to `evaluate`")
        view = (self.view or View()).then(model.expression(method), column=name, rounded=not model.exact)
        return Dataset(self.federation, self.name, view, self.parties)

    schema = _method(Schema)
    flow = _method(Flow)
    describe = _method(Describe)
    quantile = _method(Quantile)
    univar = _method(Univar)
    table1 = _method(Baseline)
    balance = _method(Balance)
    crosstab = _method(Crosstab)
    histogram = _method(Histogram)
    cov = _method(Covariance)
    corr = _method(Correlation)
    glm = _method(Glm)
    mixed = _method(Mixed)
    cox = _method(Cox)
    survival = _method(Survival)
    effect = _method(Effect)
    subgroups = _method(Subgroups)
    meta = _method(Meta)
    boost = _method(Boost)
    scorecard = _method(Scorecard)
    evaluate = _method(Evaluate)
    stability = _method(Stability)
    explain = _method(Explain)

    sum = _aggregator("sum", "The sum, rounded once")
    sumsq = _aggregator("sumsq", "The sum of squares")
    count = _aggregator("count", "How many values are not missing")
    min = _aggregator("min", "The least value")
    max = _aggregator("max", "The greatest value")
    mean = _aggregator("mean", "The mean")
    var = _aggregator("var", "The variance, with divisor n - 1")
    std = _aggregator("std", "The standard deviation, with divisor n - 1")

    async def aggregate(
        self, statistic: Statistic, axis: int | None = None, **options: Any
    ) -> Values | Scalar | Groups[Values] | Groups[Scalar]:
        """Any of the eight by name, with `columns`, `where`, `by` and `waive`.

        Over everything and per row, columns of text are left out.
        """
        if axis not in (None, 0, 1):
            raise UsageError(f"axis must be None, 0 or 1, not {axis!r}")
        if axis != 1:
            return await self.federation.ask(self, Aggregate.of(statistic, axis, **options))
        if options.pop("by", None):
            raise UsageError("`by` does not go with a figure per row")
        return await self.federation.ask(self, PerRow.of(statistic, **options))

    async def report(
        self,
        by: Variables | None = None,
        *,
        columns: Sequence[str] | None = None,
        nominal: Sequence[str] = (),
        where: Where | None = None,
        waive: Sequence[str] = (),
        title: str = "Study report",
        **options: Any,
    ) -> Report:
        """The parties, missing data, Table 1, histograms and correlations, for `.save("study.html")`.

        Further keywords are those of `table1`.
        """
        asked = Baseline.of(by, columns=columns, nominal=nominal, where=where, waive=waive, **options)
        if (count := len(asked.columns or (await self.schema()).columns)) > MAX_COLUMNS + bool(by):
            raise LimitError(
                f"{count:,} columns are past a report's limit of {MAX_COLUMNS}; name the columns to use"
            )
        table = await self.federation.ask(self, asked)
        if not (scale := [name for name, found in table.variables.items() if found["type"] == "scale"]):
            return Report(title, table, None, None)
        histograms = await self.histogram(columns=scale, where=where, waive=waive)
        if table.provenance and table.provenance.overview_made:
            return Report(title, table, histograms, None)
        return Report(
            title, table, histograms, await self.corr(columns=scale[:MAX_IN_MAP], where=where, waive=waive)
        )
