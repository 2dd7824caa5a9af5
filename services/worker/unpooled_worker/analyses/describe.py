"""The analyses that give some statistics for each column: quantile, describe and univar."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import starmap
from typing import Self

import numpy as np

from unpooled.protocol.errors import UsageError
from unpooled.protocol.replies import FIGURES, UNIVAR_ROWS, Categories, Figures, Layout, Reply, Withheld
from unpooled.protocol.requests import Describe, Grouped, Quantile, Schema, Univar
from unpooled_worker.aggregates.moments import POWER_OF, standard_errors
from unpooled_worker.aggregates.sorted_scan import Integers
from unpooled_worker.aggregates.values import ColumnValues
from unpooled_worker.disclosure.columns import TEXT, Figure, Flags, Screened, first
from unpooled_worker.disclosure.counts import screen_groups
from unpooled_worker.tables.grouping import Grouping
from unpooled_worker.tables.table import Analysis, Job

BATCH_COLUMNS = 8192


@dataclass(frozen=True)
class Sheet:
    """The asked columns that this party answers for: in a split by columns its own, and otherwise all."""

    job: Job
    columns: Integers
    places: Integers  # among the asked
    screened: Screened
    grouping: Grouping | None = None  # with it, the columns and places repeat for each group

    @classmethod
    def each(cls, request: Grouped, job: Job, highest: int, nominal: Flags | None = None) -> Iterator[Self]:
        """A wide table comes as several sheets, made one at a time, since a column takes some kilobytes."""
        agreed = job.data.agreed
        asked = agreed.columns.find(request.columns)
        if request.where or request.by:
            grouping = Grouping.of(job, request.where, request.by)
            screened, groups = screen_groups(grouping, asked, highest, nominal), len(grouping.keys)
            yield cls(job, np.tile(asked, groups), np.tile(np.arange(len(asked)), groups), screened, grouping)
            return
        own = np.flatnonzero(agreed.columns.holders[job.pool.group.rank, asked] | (agreed.split != "columns"))
        for start in range(0, max(len(own), 1), BATCH_COLUMNS):
            places = own[start : start + BATCH_COLUMNS]
            bags, by_level = (
                ColumnValues.of(job.data, asked[places]),
                None if nominal is None else nominal[places],
            )
            yield cls(
                job, asked[places], places, Screened(bags, job.column_pool, job.rules, highest, by_level)
            )

    @property
    def groups(self) -> int:
        return len(self.grouping.keys) if self.grouping else 1

    def heading(self, heads: list[Figures]) -> Figures:
        """One head for those of all the groups."""
        if not self.grouping:
            return heads[0]
        sizes = self.grouping.per_group(self.grouping.sizes).tolist()
        heads = [head.model_copy(update={"rows": size}) for head, size in zip(heads, sizes, strict=True)]
        if not self.grouping.titles:
            return heads[0]
        groups = [*zip(self.grouping.keys, heads, strict=True)]
        return Figures(rows=sum(sizes), columns=[], places=[], by=self.grouping.titles, groups=groups)

    def reply(
        self,
        figures: list[tuple[str, Figure]],
        categories: dict[int, tuple[Categories, dict[str, str]]] | None = None,
    ) -> Reply[Figures]:
        size = len(self.columns) // self.groups
        parts = [range(group * size, (group + 1) * size) for group in range(self.groups)]
        head = self.heading([self._head(part, figures, categories or {}) for part in parts])
        values = np.array([figure.values for _, figure in figures]).reshape(len(figures), self.groups, size)
        return Reply(head, values.swapaxes(0, 1), joint=self.job.data.agreed.split != "columns")

    def _head(
        self,
        part: range,
        figures: list[tuple[str, Figure]],
        categories: dict[int, tuple[Categories, dict[str, str]]],
    ) -> Figures:
        agreed, own = self.job.data.agreed, slice(part.start, part.stop)
        names = [agreed.columns.names[column] for column in self.columns[own].tolist()]
        categories = {at - part.start: categories[at] for at in part if at in categories}
        withheld: Withheld = {names[at]: reasons for at, (_, reasons) in categories.items() if reasons}
        for statistic, figure in figures:
            for at in np.flatnonzero(figure.withheld[own]).tolist():
                withheld.setdefault(names[at], {})[statistic] = figure.reasons[part.start + at]
        return Figures(
            rows=agreed.rows,
            columns=names,
            places=self.places[own].tolist(),
            withheld=withheld,
            nominal={names[at]: found for at, (found, _) in categories.items()},
            ordinal=[names[at] for at in categories if agreed.columns.types[self.columns[at]] == "ordinal"],
        )


def side_by_side(replies: Iterable[Reply[Figures]]) -> Reply[Figures]:
    """One reply from those of a request's sheets."""
    first_reply, *others = replies = list(replies)
    if not others:
        return first_reply
    values = np.concatenate([reply.values for reply in replies], axis=-1)
    return Reply(Figures.side_by_side([reply.head for reply in replies]), values, first_reply.joint)


def _only(figure: Figure, applies: Flags, otherwise: float) -> Figure:
    return Figure(np.where(applies, figure.values, otherwise), np.where(applies, figure.reasons, ""))


def scale_figures(screened: Screened, scale: Flags, with_maximum: Flags) -> dict[str, Figure]:
    """Order statistics are searched only where they apply."""
    order = screened.order([0, 0.25, 0.5, 0.75, 1], np.array([*[scale] * 4, with_maximum]), middle_mean=scale)
    assert order.middle_mean
    figures = dict(zip(("min", "q1", "median", "q3", "max"), order.quantiles, strict=True))
    figures |= {name: screened.moment(name) for name in FIGURES if name in POWER_OF}
    count, missing = screened.counts()
    errors = [Figure(values, count.reasons) for values in standard_errors(screened.profile.count)]
    low, high = figures["min"], figures["max"]
    with np.errstate(all="ignore"):
        spread = Figure(high.values - low.values, first(low.reasons, high.reasons))
    more = {"count": count, "missing": missing, "skewness_se": errors[0], "kurtosis_se": errors[1]}
    return figures | more | {"range": spread, "iq_mean": order.middle_mean}


def _screen_describe(request: Describe, job: Job) -> Iterator[tuple[Sheet, Flags]]:
    columns = job.data.agreed.columns
    nominal = columns.categorical.copy()
    nominal[columns.find(request.nominal)] = True
    sheets = Sheet.each(request, job, 4, nominal[columns.find(request.columns)])
    return ((sheet, ~nominal[sheet.columns]) for sheet in sheets)


def _describe(sheet: Sheet, scale: Flags) -> Reply[Figures]:
    figures = scale_figures(sheet.screened, scale, scale)
    rows = [
        (name, figures[name] if name in FIGURES[:2] else _only(figures[name], scale, np.nan))
        for name in FIGURES
    ]
    return sheet.reply(rows, sheet.screened.categories())


def _screen_univar(request: Univar, job: Job) -> Iterator[tuple[Sheet, Flags]]:
    columns = job.data.agreed.columns
    asked, scale = columns.find(request.columns), np.array(request.types) == 1
    if len(scale) != len(asked):
        raise UsageError(f"there are {len(scale)} type codes for {len(asked)} columns")
    for column in asked[scale & columns.text[asked]]:
        raise UsageError(f"the column {columns.names[column]!r} holds text, so its type code must be 2 or 3")
    return ((sheet, scale[sheet.places]) for sheet in Sheet.each(request, job, 4, ~scale))


def _univar(sheet: Sheet, scale: Flags) -> Reply[Figures]:
    figures = scale_figures(sheet.screened, scale, np.ones_like(scale))
    figures["largest_category"] = figures["max"]
    categories = sheet.screened.categories()
    for name in ("mode", "modes"):
        values, reasons = np.full(len(scale), np.nan), np.full(len(scale), "", object)
        for at, (found, lacking) in categories.items():
            value = getattr(found, name)
            reasons[at] = TEXT if isinstance(value, str) else lacking.get(name, "")
            values[at] = np.nan if reasons[at] or value is None else value
        figures[name] = Figure(values, reasons)
    return sheet.reply(
        [(name, _only(figures[name], scale == (row < 14), 0)) for row, name in enumerate(UNIVAR_ROWS)]
    )


def _quantile(request: Quantile, _: Job, sheets: Iterator[Sheet]) -> Reply[Figures]:
    return side_by_side(
        sheet.reply([*zip(map(repr, request.q), sheet.screened.order(request.q).quantiles, strict=True)])
        for sheet in sheets
    )


def _schema(_: Schema, job: Job, asked: Integers) -> Reply[Layout]:
    agreed = job.data.agreed
    columns = {agreed.columns.names[column]: agreed.columns.types[column] for column in asked}
    return Reply(Layout(split=agreed.split, rows=agreed.rows, columns=columns), joint=True)


# Names, types and the number of rows need no rule beyond those of the agreement.
SCHEMA = Analysis[Schema, Integers](
    lambda request, job: job.data.agreed.columns.find(request.columns), _schema
)
QUANTILE = Analysis[Quantile, Iterator[Sheet]](lambda request, job: Sheet.each(request, job, 0), _quantile)
DESCRIBE = Analysis(_screen_describe, lambda _, __, cleared: side_by_side(starmap(_describe, cleared)))
UNIVAR = Analysis(_screen_univar, lambda _, __, cleared: side_by_side(starmap(_univar, cleared)))
