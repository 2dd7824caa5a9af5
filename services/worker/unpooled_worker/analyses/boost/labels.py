"""The label of boosted trees: the objective that suits it, its classes, and the score to start from."""

import math
from typing import NamedTuple

import numpy as np

from unpooled.analyses.boost import MAX_CLASSES, Boost
from unpooled.protocol.errors import DataError, PolicyError, UsageError
from unpooled.protocol.figures import Figures, Withheld
from unpooled.protocol.terms import Label, written
from unpooled_worker.aggregates.binned import binned_sums
from unpooled_worker.aggregates.summary import MISSING, NEGATIVE
from unpooled_worker.arrays import Floats, Integers
from unpooled_worker.findings import Release, Wanted
from unpooled_worker.models.design import counted_factors
from unpooled_worker.models.features import label_coder
from unpooled_worker.tables.coding import Coder, stated_factors
from unpooled_worker.tables.grouping import counted_levels
from unpooled_worker.tables.rows import Rows

from .gradients import LOGISTIC, LOSSES, POISSON, SOFTMAX, SQUARED

LARGEST_LABEL = 1e18  # its square is still a float32


class Target(NamedTuple):
    classes: list[Label]
    coder: Coder | None  # to the classes
    base_score: Figures  # as XGBoost stores it: a probability, a mean, or each class's margin


def usual_objective(request: Boost, rows: Rows) -> str:
    if request.term.is_event:
        return "binary:logistic"
    (found,) = counted_levels(rows, rows.table.columns.find([request.term.column]), 2)
    if not found and rows.table.columns.text[rows.table.columns.find([request.term.column])[0]]:
        raise DataError(
            f"the label {request.term.column!r} holds text; for its classes, state the objective "
            "multi:softprob"
        )
    if not found or len(found.counts) < 2:
        return "reg:squarederror"
    if {*found.factor.labels} - {0, 1, "false", "true", None}:
        name, level = found.factor.title, written(found.factor.labels[0] or 0)
        raise UsageError(
            f"the label {name!r} has two values: say which is the event, as in Event({name!r}, {level!r}) or "
            f"--label {name}={level}, or state the objective"
        )
    return "binary:logistic"


def require_numbers(rows: Rows, name: str, what: str, negative: bool = True) -> None:
    table, column = rows.table, rows.table.columns.find([name])
    if table.columns.text[column[0]]:
        raise DataError(f"{what} holds text, where numbers are needed")
    if (own := rows.summary(column)).counts[MISSING, 0]:
        raise DataError(f"{table.party}: {what} is missing in some rows; leave those rows out")
    if own.ends.min() < -LARGEST_LABEL:
        raise DataError(
            f"{table.party}: {what} has a value that is infinite or past {LARGEST_LABEL:g} in size"
        )
    if not negative and own.counts[NEGATIVE, 0]:
        raise DataError(f"{table.party}: {what} has a negative value")


def released_mean(rows: Rows, release: Release, name: str, what: str) -> Figures:
    """Leaves and metrics hold the column's spread, so the trees wait for the release of that."""
    figures = release.summaries(rows.table, Wanted(rows.table.columns.find([name]), ["mean", "std"])).figures
    for cell in figures.cells():
        if isinstance(cell, Withheld):
            raise PolicyError(f"a model would show the mean and variance of {what}, but {cell.reason}")
    return figures.reshape(2)[:1]


def _weighted(request: Boost, rows: Rows, coder: Coder | None, size: int) -> Floats:
    """By class, the weights; or the weighted mean."""
    columns = (
        rows.table.columns.find([request.term.column]).item(),
        rows.table.columns.find([str(request.weights)]).item(),
    )
    labels, weights = rows.read([(columns[0], coder), (columns[1], None)])
    places = labels.astype(np.int64) if coder else None
    totals, sums = binned_sums(rows.table.pool, np.array([weights, weights * labels]), places, size)
    if not totals.any():
        raise DataError("no row has a weight above 0")
    return np.asarray(totals if coder else sums / totals)


def found_labels(request: Boost, rows: Rows, release: Release, known: list[Label] | None) -> Target:
    """`known` has the classes of the training."""
    loss, table, name = LOSSES[str(request.objective)], rows.table, request.term.column
    what = f"the label {name!r}" + ("" if known is None else f" of {table.name!r}")
    if loss in (SQUARED, POISSON):
        require_numbers(rows, name, what, loss == SQUARED)
        mean = released_mean(rows, release, name, what)
        if request.weights and mean.exact.all():
            mean = mean.following(_weighted(request, rows, None, 1))
        if loss == POISSON and known is None and not np.float32(mean.values[0]):
            raise DataError(f"{what} is 0 in every row, which {request.objective} cannot fit")
        return Target([], None, mean)
    column = table.columns.find([name])
    if rows.summary(column).counts[MISSING, 0]:
        raise DataError(f"{table.party}: {what} is missing in some rows; leave those rows out")
    counts = _class_counts(request, rows, column, what)
    classes = known or (["no", "yes"] if request.term.is_event else _classes(request, what, list(counts)))
    if not counts.keys() <= set(classes):
        raise DataError(f"{what} has a class that the training data lacks; are they spelt alike?")
    if len(counts) < 2 and (known is None or {"auc", "aucpr"} & {*request.metrics}):
        raise DataError(f"{what} has only one class")
    is_event = request.term.is_event
    coder = (
        stated_factors(table, [request.term])[0].coder if is_event else label_coder(table, column[0], classes)
    )
    sizes = np.array([counts.get(level, 0) for level in classes], float)
    sizes = _weighted(request, rows, coder, len(classes)) if request.weights else sizes
    return Target(classes, coder, release.within_limits(_class_scores(request, sizes / math.fsum(sizes))))


def _class_counts(request: Boost, rows: Rows, column: Integers, what: str) -> dict[Label, int]:
    limits, most = rows.table.limits, min(rows.table.limits.max_levels, MAX_CLASSES)
    if request.term.is_event:
        ((factor, counts, people),) = counted_factors(rows, [request.term])
        labels = [
            label if n >= limits.min_people else None for label, n in zip(factor.labels, people, strict=False)
        ]
    elif found := counted_levels(rows, column, most)[0]:
        labels, counts = found.factor.labels, found.counts
    else:
        fault = DataError if most == MAX_CLASSES else PolicyError
        raise fault(f"{what} cannot give the classes for {request.objective}: it has over {most:,} levels")
    present = {label: n for label, n in zip(labels, counts.tolist(), strict=False) if n}
    if None in present:
        raise PolicyError(
            f"a class of {what} would give away a count below {limits.min_people}; "
            "pick the rows of the other classes with `where`"
        )
    return present  # type: ignore[return-value]


def _class_scores(request: Boost, shares: Floats) -> list[float]:
    if LOSSES[str(request.objective)] == SOFTMAX:
        logs = [math.log(share + 1e-6) for share in shares]
        return [log - math.fsum(logs) / len(logs) for log in logs]
    share = shares[1]
    if request.scale_pos_weight != 1:  # XGBoost then starts with one Newton step from even odds
        share *= request.scale_pos_weight / (share * request.scale_pos_weight + shares[0])
        share = 1 / (1 + math.exp(2 - 4 * share))
    return [min(max(share, 1e-6), 1 - 1e-6)]


def _classes(request: Boost, what: str, levels: list[Label]) -> list[Label]:
    count = 2 if LOSSES[str(request.objective)] == LOGISTIC else request.num_class
    if isinstance(levels[0], str):
        if count and len(levels) > 1 and len(levels) != count:
            raise DataError(f"{what} has {len(levels)} classes, and {request.objective} here needs {count}")
        return levels
    if not all(isinstance(level, int) and 0 <= level < (count or MAX_CLASSES) for level in levels):
        numbers = "0 and 1" if count == 2 else f"whole numbers from 0 to {(count or MAX_CLASSES) - 1}"
        raise DataError(f"{what} must hold text or {numbers} for {request.objective}")
    return list(range(count or int(levels[-1]) + 1))
