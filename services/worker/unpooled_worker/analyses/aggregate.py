"""One statistic for each column, or over all the columns that hold numbers."""

from collections.abc import Iterator

import numpy as np

from unpooled.protocol.errors import PolicyError
from unpooled.protocol.replies import Figures, Reply
from unpooled.protocol.requests import Aggregate
from unpooled_worker.aggregates.moments import POWER_OF, Moments
from unpooled_worker.disclosure.columns import Figure, Screened
from unpooled_worker.storage.powers import POWERS, power_span
from unpooled_worker.tables.table import Analysis, Job

from .describe import Sheet, side_by_side


def _moment(request: Aggregate) -> str:
    return "variance" if request.statistic == "var" else request.statistic


def figure_of(request: Aggregate, screened: Screened) -> Figure:
    if request.statistic == "count":
        return screened.counts()[0]
    if request.statistic in ("min", "max"):
        return screened.extreme(largest=request.statistic == "max")
    return screened.moment(_moment(request))


def _screen(request: Aggregate, job: Job) -> Iterator[tuple[Sheet, Figure]]:
    columns = job.data.agreed.columns
    if request.whole:
        columns.numeric(request.columns)
    for sheet in Sheet.each(request, job, POWER_OF.get(_moment(request), 0)):
        figure = figure_of(request, sheet.screened)
        if request.whole:  # or the whole, less the other columns, would give a withheld one back
            for at in np.flatnonzero(figure.withheld & ~columns.text[sheet.columns]):
                name, alone = columns.names[sheet.columns[at]], len(request.columns or columns.names) == 1
                rest = "" if alone else "; so is that over the columns together, unless you leave it out"
                raise PolicyError(
                    f"the {request.statistic} of {name!r} is withheld: {figure.reasons[at]}{rest}"
                )
        yield sheet, figure


def _compute(request: Aggregate, job: Job, cleared: Iterator[tuple[Sheet, Figure]]) -> Reply[Figures]:
    if not request.whole or request.statistic in ("min", "max"):  # the SDK takes the extreme of the columns'
        return side_by_side(sheet.reply([(request.statistic, figure)]) for sheet, figure in cleared)
    agreed, parts = job.data.agreed, []
    for sheet, _ in cleared:
        own, numeric = sheet.screened.profile.moments, ~agreed.columns.text[sheet.columns]
        parts.append(Moments(own.count * numeric, own.infinite, own.sums).whole(sheet.groups))
    whole = sum(parts[1:], parts[0])
    if agreed.split == "columns":
        spans = [power_span(agreed.span, power) for power in POWERS[: len(whole.sums)]]
        counts, sums = job.pool.sum_exact(np.array([whole.count, *whole.infinite]), whole.sums, spans)
        whole = Moments(counts[0], counts[1:], sums)
    head = Figures(rows=agreed.rows, columns=[""], places=[0])
    values = getattr(whole, _moment(request)).astype(float)
    return Reply(sheet.heading([head] * sheet.groups), values, joint=True)


AGGREGATE = Analysis(_screen, _compute)
