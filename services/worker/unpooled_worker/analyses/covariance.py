"""Covariances and correlations, each from the rows that have both of its values, rounded once."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from unpooled.exact.fixed import Fixed, ratio, root_of_ratio
from unpooled.protocol.errors import PolicyError
from unpooled.protocol.replies import Pairs, Reply
from unpooled.protocol.requests import Covariance
from unpooled.protocol.terms import Term
from unpooled_worker.aggregates.products import ALL_DIGITS, BITS, Cutter, Exact, Sums, chunks, pooled, tops_of
from unpooled_worker.aggregates.profile import Profile
from unpooled_worker.aggregates.sorted_scan import Integers
from unpooled_worker.aggregates.values import ColumnValues
from unpooled_worker.disclosure.columns import Flags, Reasons, Screened, because, first
from unpooled_worker.disclosure.counts import few_incomplete, means_withheld, own_constant
from unpooled_worker.storage.kinds import COLUMNS
from unpooled_worker.storage.page import Page
from unpooled_worker.tables.factors import require_rows
from unpooled_worker.tables.grouping import (
    LACKED,
    OWN_FIGURES,
    Grouping,
    held_alone,
    leaves_party_out,
    objected,
)
from unpooled_worker.tables.table import Analysis, Job

from .histogram import numeric_columns

MAX_COLUMNS = 200
_DEPTH = 2 * ALL_DIGITS


def _empty(width: int) -> list[Sums]:
    """Over the rows that have columns i and j: their number, and the sums of i, of i², and of i times j."""
    return [Sums(depth, width, width) for depth in (0, ALL_DIGITS, _DEPTH, _DEPTH)]


def _page_sums(page: Page, slots: list[int], tops: Integers) -> list[Fixed]:
    counts, sums, squares, products = every = _empty(len(slots))
    cut = Cutter(tops, ALL_DIGITS)
    for chunk in chunks(page, slots, len(slots)):
        present = np.isfinite(chunk)
        digits = cut(np.where(present, chunk, 0))
        products.add_squares(digits)
        weights = present.astype(float)
        both = weights[:1].T if present.all() else weights.T  # one column then stands for all
        counts.add(0, weights @ both)
        for one, digit in enumerate(digits):
            sums.add(one + 1, digit @ both)
            for two in range(one, len(digits)):
                squares.add(one + two + 2, (digit * digits[two]) @ both * (1 + (two > one)))
    return [part.fixed() for part in every]


def _page_overlaps(page: Page, slots: list[int]) -> Integers:
    """For each pair, the rows in which neither is 0 or missing. Only those add to its sum of products."""
    counts = np.zeros((len(slots), len(slots)))
    for chunk in chunks(page, slots, len(slots)):
        used = (np.abs(chunk) > 0).astype(float)
        counts += used @ used.T
    return counts.astype(np.int64)


@dataclass(frozen=True)
class _Cleared:
    columns: Integers
    tops: Integers
    sums: list[Exact]
    undefined: Integers  # the columns with an infinite value
    reasons: Reasons


def _of_parties(job: Job, profile: Profile) -> Flags:
    """The columns that differ only between parties, where one of those objects."""
    constant = own_constant(profile)
    marked = objected(job, constant)
    return marked & ~job.pool.any(~constant & (profile.own_ends[0][0] < np.inf)) if marked.any() else marked


def _screen(request: Covariance, job: Job) -> _Cleared:
    require_rows(job, f"a {request.title} matrix")
    rules, columns = job.rules, numeric_columns(job, request.columns, MAX_COLUMNS)
    screened = Screened(ColumnValues.of(job.data, columns), job.pool, rules, 2)
    profile, alone = screened.profile, screened.moment_reasons("variance")
    usable = ~alone.astype(bool)
    slots, tops = np.where(usable, profile.bags.slots, -1).tolist(), tops_of(profile.moments)
    own = np.zeros((len(slots), len(slots)), np.int64)

    def pages() -> Iterator[list[Fixed]]:
        for page in job.data.map(COLUMNS, _page_sums, slots, tops) if slots else ():
            own[:] += np.array(page[0].integers(), np.int64).reshape(own.shape)
            yield page

    sums = pooled(job.pool, pages(), _empty(len(slots)))
    rows = sums[0].astype(np.int64)
    dropped = rows.diagonal()[:, None] - rows
    lacked = leaves_party_out(job, own, own.diagonal()[:, None], dropped) & (rows > 0)
    one_party, lacked = objected(job, np.append(held_alone(own, rows), lacked)).reshape(2, *rows.shape)
    reasons = first(
        because((rows > 0) & (rows < rules.min_count), f"fewer than {rules.min_count} rows have both values"),
        because((dropped > 0) & (dropped < rules.min_incomplete), few_incomplete(rules.min_incomplete)),
        because(_of_parties(job, profile)[:, None] | one_party, OWN_FIGURES),
        because(lacked, LACKED),
    )
    if rules.dominance < 1 and slots:
        overlaps = job.pool.sum(sum(job.data.map(COLUMNS, _page_overlaps, slots), np.zeros_like(own)))
        reasons = first(reasons, because((overlaps > 0) & (overlaps <= 2), "one or two rows dominate it"))
    if rules.min_count > 1:  # with a column of few levels, a covariance is a figure by group
        for at in np.flatnonzero(usable & screened.could_group).tolist():
            term = Term(column=job.data.agreed.columns.names[columns[at]])
            try:
                grouping = Grouping.of(job, (), [term], [slots[at]])
                reasons[at, usable] = first(reasons[at, usable], means_withheld(grouping, columns[usable]))
            except PolicyError as error:
                reasons[at] = first(reasons[at], np.array(str(error), object))
    np.fill_diagonal(reasons, "")
    reasons = first(np.broadcast_to(alone[:, None], rows.shape), alone, reasons, reasons.T)
    return _Cleared(columns, tops, sums, np.flatnonzero(profile.moments.infinite.any(axis=0)), reasons)


def _compute(request: Covariance, job: Job, cleared: _Cleared) -> Reply[Pairs]:
    n, sums, squares, products = cleared.sums
    joint, spread = n * products - sums * sums.T, n * squares - sums * sums
    if request.correlation:
        sizes = np.frompyfunc(root_of_ratio, 2, 1)(joint * joint, spread * spread.T).astype(float)
        values = np.where(joint < 0, -sizes, sizes)
    else:
        exponents = (cleared.tops[:, None] + cleared.tops - BITS * _DEPTH).astype(object)
        values = np.frompyfunc(ratio, 3, 1)(joint, n * (n - 1), exponents).astype(float)
    values[cleared.undefined] = values[:, cleared.undefined] = np.nan
    reasons, places = np.unique(np.append("", cleared.reasons), return_inverse=True)
    places = places[1:].reshape(n.shape)
    figures = np.where(places > 0, np.nan, np.array([values, n], float))
    names = [job.data.agreed.columns.names[column] for column in cleared.columns.tolist()]
    return Reply(Pairs(columns=names, reasons=reasons.tolist()), np.array([*figures, places]), joint=True)


COVARIANCE = Analysis(_screen, _compute)
