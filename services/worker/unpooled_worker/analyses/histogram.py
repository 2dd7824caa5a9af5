"""Counts of each column's values between edges."""

import math
from itertools import pairwise

import numpy as np

from unpooled.protocol.errors import LimitError, PolicyError
from unpooled.protocol.replies import Bars, Binned, Categories, Reply
from unpooled.protocol.requests import Histogram
from unpooled_worker.aggregates.sorted_scan import Floats, Integers
from unpooled_worker.aggregates.values import ColumnValues
from unpooled_worker.disclosure.columns import Screened
from unpooled_worker.sources.source import name_key
from unpooled_worker.storage.page import Page
from unpooled_worker.tables.factors import require_rows
from unpooled_worker.tables.table import Analysis, Job

MAX_COLUMNS = 2000
_BINS = 12  # about so many, where the edges are round numbers
_LEVELS_A_BIN = 3
_SHARES = (0.05, 0.1, 0.25)  # the first that is released on both sides bounds the edges


def round_edges(low: float, high: float, whole: bool) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten, from one at or below `low` to one above `high`.

    With `whole`, they are whole numbers.
    """
    wide = max(high / _BINS - low / _BINS, abs(low) * 1e-14, 1e-300 if high > low else 1)
    wide = max(wide, 1) if whole else wide
    power = int(f"{wide:e}".partition("e")[2])
    unit = next(unit for unit in (1, 2, 5, 10) if float(f"{unit}e{power}") >= wide * 0.999)
    step = float(f"{unit}e{power}")
    around = range(math.floor(low / step) - 1, math.floor(high / step) + 3)
    edges = [float(f"{unit * multiple}e{power}") for multiple in around]
    return edges[sum(edge <= low for edge in edges) - 1 : sum(edge <= high for edge in edges) + 1]


def _below(page: Page, slots: Integers, edges: list[Floats]) -> Integers:
    runs = zip(*page.bounds(slots), edges, strict=True)
    return np.concatenate([page.values[begin:end].searchsorted(its) for begin, end, its in runs])


def _count_below(screened: Screened, edges: list[Floats]) -> list[Integers]:
    profile = screened.profile
    zeros = np.concatenate([(its > 0) * own for its, own in zip(edges, profile.own_zeros, strict=True)])
    pooled = profile.pool.sum(sum(profile.bags.scan(_below, profile.bags.slots, edges), zeros))
    return np.split(pooled, np.cumsum([*map(len, edges)])[:-1])


def _plain(request: Histogram, screened: Screened) -> list[Bars]:
    """As numpy's: the last bin holds its upper edge too, and values outside the edges are not counted."""
    low, high = screened.extreme(False), screened.extreme(True)
    plans = []
    for least, most, reason in zip(low.values.tolist(), high.values.tolist(), low.reasons, strict=True):
        if reason or request.edges:
            plans.append(Bars(withheld=reason) if reason else Bars(edges=list(request.edges or ())))
        elif not math.isfinite(most - least):
            plans.append(Bars(withheld=None if least != least else "its range is infinite; state the edges"))
        elif request.bins:
            room = 0.5 * (least == most)
            plans.append(Bars(edges=np.linspace(least - room, most + room, request.bins + 1).tolist()))
        else:
            plans.append(
                Bars(edges=round_edges(least, most, least % 1 == most % 1 == 0 and most - least > 1))
            )
    closed = [np.append(plan.edges[:-1], np.nextafter(plan.edges[-1:], np.inf)) for plan in plans]
    pairs = zip(plans, _count_below(screened, closed), strict=True)
    return [plan.model_copy(update={"counts": np.diff(below).tolist()}) for plan, below in pairs]


def _guarded(screened: Screened, names: list[str]) -> list[Bars]:
    """The edges are declared, or follow from released figures. The first and last bins have no outer edge."""
    rules, categories = screened.rules, screened.categories()
    by_level, sizes = screened.told_by_level, screened.level_sizes
    # With nearly a bin for each level, the moments would be equations enough to find the rare levels' counts.
    coarse = np.where(sizes > 0, _LEVELS_A_BIN * screened.profile.count // np.maximum(sizes, 1), 0)
    least = np.maximum(coarse, max(rules.min_count, rules.tail_rows))
    quantiles = screened.order([*_SHARES, *(1 - share for share in _SHARES)]).quantiles
    ends = np.array([figure.values for figure in quantiles]).reshape(2, len(_SHARES), -1).T
    edges, reasons = [], []
    for at, name in enumerate(names):
        found, lacking = categories[at]
        spans = [span for span in ends[at].tolist() if math.isfinite(span[1] - span[0])]
        reason = quantiles[len(_SHARES) - 1].reasons[at] or quantiles[-1].reasons[at] or None
        whole = False
        if by_level[at] and not screened.profile.bags.text[at]:
            shown = [float(label) for label, _ in found.levels or () if math.isfinite(float(label))]
            spans, reason = [[shown[0], shown[-1]]] if shown else [], lacking.get("levels")
            whole = all(value.is_integer() for value in shown)
        its = (
            ((rules.bins or {}).get(name_key(name)) or round_edges(spans[0][0], spans[0][1], whole))
            if spans
            else []
        )
        edges.append(np.array(its, float))
        reasons.append(reason)

    result = []
    for at, below in enumerate(_count_below(screened, edges)):
        bounds, totals = [-math.inf, *edges[at].tolist(), math.inf], [0, *below.tolist()]
        totals.append(int(screened.profile.count[at]))
        if not len(below):
            result.append(Bars(withheld=reasons[at]))
        elif by_level[at]:
            result.append(_of_levels(bounds, totals, categories[at][0], reasons[at]))
        else:
            result.append(_merged(bounds, totals, least[at]))
    return result


def _of_levels(edges: list[float], totals: list[int], found: Categories, reason: str | None) -> Bars:
    """Only bins made of released levels: any other, less those, would give a hidden count or its place."""
    counts: list[int | None] = []
    for (low, high), count in zip(pairwise(edges), np.diff(totals).tolist(), strict=True):
        shown = sum(n or 0 for label, n in found.levels or () if low <= float(label) < high)
        counts.append(count if not reason or count == shown > 0 else None)
    start, stop = int(counts[0] == 0), len(counts) - (counts[-1] == 0)
    return Bars(edges=edges[start : stop + 1], counts=counts[start:stop], withheld=reason)


def _merged(edges: list[float], totals: list[int], least: int) -> Bars:
    kept = [0]
    for at in range(1, len(edges) - 1):
        if min(totals[at] - totals[kept[-1]], totals[-1] - totals[at]) >= least:
            kept.append(at)
    kept.append(len(edges) - 1)
    return Bars(edges=[edges[at] for at in kept], counts=np.diff([totals[at] for at in kept]).tolist())


def numeric_columns(job: Job, names: tuple[str, ...] | None, most: int) -> Integers:
    """Those named, or all that are of type scale."""
    columns = job.data.agreed.columns
    asked = columns.find(names)
    if names is None:
        asked = asked[[kind == "scale" for kind in columns.types]]
    if len(asked) > most:
        raise LimitError(f"{len(asked):,} columns are past the limit of {most:,}; name the columns to use")
    return asked


def _screen(request: Histogram, job: Job) -> dict[str, Bars]:
    require_rows(job, "a histogram")
    columns = numeric_columns(job, request.columns, MAX_COLUMNS)
    names = [job.data.agreed.columns.names[column] for column in columns.tolist()]
    guarded = max(job.rules.min_count, job.rules.tail_rows) > 1
    if guarded and (request.bins or request.edges):
        raise PolicyError(
            "the policy sets a histogram's edges, since two that nearly agree would single out a row "
            "(min_count); leave out the bins"
        )
    if not names:
        return {}
    screened = Screened(
        ColumnValues.of(job.data, columns), job.pool, job.rules, 0, np.full(len(names), guarded)
    )
    return dict(zip(names, _guarded(screened, names) if guarded else _plain(request, screened), strict=True))


HISTOGRAM = Analysis[Histogram, dict[str, Bars]](
    _screen, lambda _, __, columns: Reply(Binned(columns=columns), joint=True)
)
