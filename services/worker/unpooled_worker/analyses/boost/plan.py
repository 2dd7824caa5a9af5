"""What is checked and settled before any training: the features, the label and its classes."""

import json
import math
import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unpooled.analyses.boost import MAX_CLASSES, Boost
from unpooled.protocol.errors import DataError, LimitError, PolicyError, UsageError
from unpooled.protocol.figures import Figures, Withheld
from unpooled.protocol.terms import Label
from unpooled_worker.aggregates.summary import MISSING, NEGATIVE
from unpooled_worker.arrays import Integers
from unpooled_worker.findings import Release, Wanted
from unpooled_worker.sources.source import name_key
from unpooled_worker.tables.coding import Coder
from unpooled_worker.tables.grouping import counted_levels
from unpooled_worker.tables.rows import Rows
from unpooled_worker.tables.schema import ALL_ZERO, listed
from unpooled_worker.tables.table import Table

from .gradients import LOGISTIC, LOSSES, POISSON, SOFTMAX, SQUARED

MAX_CATEGORIES = 4096
LARGEST_LABEL = 1e18  # its square is still a float32
_NUMBERED = re.compile(r"c(0|[1-9]\d{0,7})")


@dataclass(frozen=True)
class Reading:
    """Where this party finds the features and the label in one dataset."""

    rows: Rows
    slots: Integers
    coders: dict[int, Coder]  # by feature
    label: int
    classes: Coder | None  # for a label of text


@dataclass(frozen=True)
class Plan:
    features: list[str]
    numbers: list[int] | None  # the features' numbers in the model, where the columns have no names
    width: int  # of the matrix that the model reads
    text: NDArray[np.bool_]
    categories: dict[int, list[Label]]  # by feature
    withheld: dict[str, str]
    classes: list[Label]
    label: Figures  # the released figure that the base score follows from
    base_score: NDArray[np.float32]  # as XGBoost stores it: a probability, a mean, or each class's margin
    sparse: bool
    least: int  # rows in a bin or a leaf
    memory: int  # the lowest limit of any party
    readings: list[Reading]  # for training, then for validation


def make_plan(request: Boost, table: Table, release: Release) -> Plan:
    tables = [table, *table.others.values()]
    for each in tables:
        if each.agreed.split != "rows":
            raise UsageError(
                f"boosting needs data split by rows, and {each.name!r} is split by {each.agreed.split}"
            )
    columns, shard = table.columns, table.shard
    own = [
        shard.table.sparse and shard.table.rows > 0,
        shard.table.open_ended,
        shard.pages.engine.memory_limit,
    ]
    sparse, open_ended, memory = zip(
        *map(json.loads, table.pool.share(json.dumps(own).encode())), strict=True
    )
    (label,), chosen = columns.find([request.label]), columns.find(request.columns)
    if request.columns is None and any(open_ended):
        chosen = chosen[[columns.names[column] != "qid" for column in chosen]]
    if not len(chosen := chosen[chosen != label]):
        raise UsageError(f"there is no column to learn from, beside the label {request.label!r}")
    rows = Rows.of(table, table.require_open(np.append(chosen, label)))
    classes, base_score, released = _label(request, rows, release, None)
    nominal = columns.text | (np.array(columns.types) == "nominal")
    nominal[columns.find(request.nominal)] = True
    levels, withheld = _categories(rows, chosen[nominal[chosen]])
    # XGBoost cannot read a data frame's column that has no categories.
    if not len(chosen := np.array([c for c in chosen.tolist() if levels.get(c, True)], np.int64)):
        for name, reason in withheld.items():
            raise PolicyError(f"no column is left to learn from: the policy withholds {name!r}: {reason}")
        raise DataError("there is no column to learn from: all their values are missing")
    categories = {at: levels[column] for at, column in enumerate(chosen.tolist()) if column in levels}
    features = [columns.names[column] for column in chosen]
    numbers, width = None, len(features)
    if all(map(_NUMBERED.fullmatch, features)):
        numbers = list(range(width))
        if any(open_ended):  # XGBoost takes a LIBSVM index as the feature's number, and refuses a wider file
            numbers = [int(name[1:]) for name in features]
            width = 1 + max(int(name[1:]) for name in filter(_NUMBERED.fullmatch, columns.names))

    text = columns.text[chosen]
    readings = [_reading(request, table, features, text, categories, classes, rows)]
    for validation in tables[1:]:
        readings.append(_reading(request, validation, features, text, categories, classes))
        _label(request, readings[1].rows, release, classes)
    return Plan(
        features,
        numbers,
        width,
        text,
        categories,
        withheld,
        classes,
        released,
        np.array(base_score, np.float32),
        any(sparse),
        table.limits.min_tail and 1 + max(r.rows.most_rows(table.limits.min_tail - 1) for r in readings),
        min(memory),
        readings,
    )


def _categories(rows: Rows, nominal: Integers) -> tuple[dict[int, list[Label]], dict[str, str]]:
    """By column, the levels whose labels may be shown. Any other counts as missing."""
    limits, categories, withheld = rows.table.limits, {}, {}
    most = min(limits.max_levels, MAX_CATEGORIES)
    for column, found in zip(nominal.tolist(), counted_levels(rows, nominal, most), strict=True):
        name, labels = rows.table.columns.names[column], found.factor.labels if found else []
        categories[column] = [label for label in labels if label is not None]
        if not found:
            withheld[name] = f"it has over {most:,} levels, like names or free text"
            if most == MAX_CATEGORIES:
                raise LimitError(
                    f"the column {name!r} cannot be a feature: {withheld[name]}; name the columns to use"
                )
        elif None in labels:
            withheld[name] = f"a level that fewer than {limits.min_people} people have is not listed"
    return categories, withheld


def _label(
    request: Boost, rows: Rows, release: Release, known: list[Label] | None
) -> tuple[list[Label], list[float], Figures]:
    """The classes, the base score and what that follows from. `known` has the classes of the training."""
    loss, table = LOSSES[request.objective], rows.table
    if not rows.count:
        raise DataError(
            f"the dataset {table.name!r} has no rows" + " that meet the conditions" * bool(table.where)
        )
    what = f"the label {request.label!r}" + ("" if known is None else f" of {request.validation!r}")
    column = table.columns.find([request.label])
    party, text, own = table.party, table.columns.text[column[0]], rows.summary(column)
    if own.counts[MISSING, 0]:
        raise DataError(f"{party}: {what} is missing in some rows; leave those rows out")

    if loss in (SQUARED, POISSON):
        if text:
            raise DataError(f"{what} holds text, and {request.objective} needs numbers")
        if own.ends.min() < -LARGEST_LABEL:
            raise DataError(f"{party}: {what} has a value that is infinite or past {LARGEST_LABEL:g} in size")
        if loss == POISSON and own.counts[NEGATIVE, 0]:
            raise DataError(f"{party}: {what} has a negative value, which {request.objective} cannot fit")
        # Leaves and metrics hold the label's spread, so the trees wait for the release of that.
        figures = release.summaries(table, Wanted(column, ["mean", "std"])).figures.reshape(2)
        for cell in figures.cells():
            if isinstance(cell, Withheld):
                raise PolicyError(f"a model would show the mean and variance of {what}, but {cell.reason}")
        if loss == POISSON and known is None and not np.float32(figures.values[0]):
            raise DataError(f"{what} is 0 in every row, which {request.objective} cannot fit")
        return [], [figures.values[0]], figures[0]
    (found,) = counted_levels(rows, column, most := min(table.limits.max_levels, MAX_CLASSES))
    if not found:
        fault = DataError if most == MAX_CLASSES else PolicyError
        raise fault(f"{what} cannot give the classes for {request.objective}: it has over {most:,} levels")
    counts = {
        level: n for level, n in zip(found.factor.labels, found.counts, strict=True) if level is not None
    }
    if len(counts) < len(found.counts):
        raise PolicyError(
            f"a class of {what} would give away a count below {table.limits.min_people}; "
            "pick the rows of the other classes with `where`"
        )
    classes = known or _classes(request, what, list(counts))
    if not counts.keys() <= set(classes):
        raise DataError(f"{what} has a class that the training data lacks; are they spelt alike?")
    if len(counts) < 2 and (known is None or "auc" in request.metrics):
        raise DataError(f"{what} has only one class")
    shares = np.array([counts.get(level, 0) for level in classes]) / rows.count
    released = release.within_limits(0)
    if loss == SOFTMAX:
        logs = [math.log(share + 1e-6) for share in shares]
        return classes, [log - math.fsum(logs) / len(logs) for log in logs], released
    share = shares[1]
    if request.scale_pos_weight != 1:  # XGBoost then starts with one Newton step from even odds
        share *= request.scale_pos_weight / (share * request.scale_pos_weight + shares[0])
        share = 1 / (1 + math.exp(2 - 4 * share))
    return classes, [min(max(share, 1e-6), 1 - 1e-6)], released


def _classes(request: Boost, what: str, levels: list[Label]) -> list[Label]:
    count = 2 if LOSSES[request.objective] == LOGISTIC else request.num_class
    if isinstance(levels[0], str):
        if count and len(levels) > 1 and len(levels) != count:
            raise DataError(f"{what} has {len(levels)} classes, and {request.objective} here needs {count}")
        return levels
    if not all(isinstance(level, int) and 0 <= level < (count or MAX_CLASSES) for level in levels):
        numbers = "0 and 1" if count == 2 else f"whole numbers from 0 to {(count or MAX_CLASSES) - 1}"
        raise DataError(f"{what} must hold text or {numbers} for {request.objective}")
    return list(range(count or int(levels[-1]) + 1))


def _reading(
    request: Boost,
    table: Table,
    features: list[str],
    text: NDArray[np.bool_],
    categories: dict[int, list[Label]],
    classes: list[Label],
    rows: Rows | None = None,
) -> Reading:
    agreed, where = table.agreed, f"the validation dataset {request.validation!r}"
    places = {name_key(name): place for place, name in enumerate(agreed.columns.names)}
    columns = np.array([places.get(name_key(name), -1) for name in features])
    own, there = table.shard.table, columns >= 0
    lacking = [features[at] for at in np.flatnonzero(~there)]
    if lacking and own.rows and not (own.open_ended and all(map(_NUMBERED.fullmatch, lacking))):
        raise DataError(f"{where} lacks the column {listed(map(repr, lacking))}")
    (label,) = agreed.columns.find([request.label])
    rows = rows or Rows.of(table, table.require_open(np.append(columns[there], label)))
    numbers = {column.slot for column in own.columns if column.holds != "nothing" and not column.labelled}
    for at in np.flatnonzero(there & (agreed.columns.text[columns] != text)):
        if not text[at] or agreed.slots[columns[at]] in numbers:  # a column with no value at all fits either
            raise DataError(f"{where} and the training data disagree on whether {features[at]!r} holds text")

    def coder(levels: list[Label], column: int, is_text: bool) -> Coder:
        labels = agreed.labels[column] if column >= 0 else []
        if is_text and labels is None and levels:
            raise LimitError(f"the column {agreed.columns.names[column]!r} of {where} has too many levels")
        codes = {level: code for code, level in enumerate(levels)}
        return Coder.of_labels(len(levels) + 1, codes, (labels or []) if is_text else None, len(levels))

    return Reading(
        rows,
        np.where(there, rows.slots[columns], ALL_ZERO),
        {at: coder(levels, columns[at], text[at]) for at, levels in categories.items()},
        int(rows.slots[label]),
        coder(classes, label, True) if agreed.columns.text[label] else None,
    )
