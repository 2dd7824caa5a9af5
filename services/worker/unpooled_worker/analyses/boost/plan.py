"""What is checked and settled before any training: the policy, the features, the label and its classes."""

import json
import math
import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unpooled.protocol.errors import DataError, LimitError, PolicyError, UsageError
from unpooled.protocol.replies import Label
from unpooled.protocol.requests import MAX_CLASSES, Boost
from unpooled_worker.aggregates.sorted_scan import Integers
from unpooled_worker.aggregates.values import ColumnValues
from unpooled_worker.disclosure.columns import Screened
from unpooled_worker.sources.source import name_key
from unpooled_worker.storage.summary import MISSING, NEGATIVE
from unpooled_worker.tables.schema import ALL_ZERO, listed
from unpooled_worker.tables.table import Data, Job

from .bins import Coding
from .gradients import LOGISTIC, LOSSES, POISSON, SOFTMAX, SQUARED

MAX_CATEGORIES = 4096
LARGEST_LABEL = 1e18  # its square is still a float32
_NUMBERED = re.compile(r"c(0|[1-9]\d{0,7})")


@dataclass(frozen=True)
class Reading:
    """Where this party finds the features and the label in one dataset."""

    data: Data
    slots: Integers
    codings: dict[int, Coding]  # by feature
    label: int
    classes: Coding | None  # for a label of text


@dataclass(frozen=True)
class Plan:
    features: list[str]
    numbers: list[int] | None  # the features' numbers in the model, where the columns have no names
    width: int  # of the matrix that the model reads
    text: NDArray[np.bool_]
    categories: dict[int, list[Label]]  # by feature
    withheld: dict[str, str]
    classes: list[Label]
    base_score: NDArray[np.float32]  # as XGBoost stores it: a probability, a mean, or each class's margin
    sparse: bool
    least: int  # rows in a bin or a leaf
    memory: int  # the lowest limit of any party
    readings: list[Reading]  # for training, then for validation


def screen(request: Boost, job: Job) -> Plan:
    if not job.rules.boosting:
        raise PolicyError(
            f"the policy does not allow boosting at {listed(job.data.agreed.against_boosting)}, since a "
            "large ensemble can memorise a small table; a party allows it with `boosting = true` in a TOML "
            "file named by FEDERATED_POLICY, and all must"
        )
    for name, data in job.datasets.items():
        if data.agreed.split != "rows":
            raise UsageError(
                f"boosting needs data split by rows, and {name!r} is split by {data.agreed.split}"
            )
        if not data.agreed.rows:
            raise DataError(f"the dataset {name!r} has no rows")
    data, columns, table = job.data, job.data.agreed.columns, job.data.shard.table
    own = [table.sparse and table.rows > 0, table.open_ended, data.shard.pages.engine.memory_limit]
    sparse, open_ended, memory = zip(*map(json.loads, job.pool.share(json.dumps(own).encode())), strict=True)

    (label,), chosen = columns.find([request.label]), columns.find(request.columns)
    if request.columns is None and any(open_ended):
        chosen = chosen[[columns.names[column] != "qid" for column in chosen]]
    if not len(chosen := chosen[chosen != label]):
        raise UsageError(f"there is no column to learn from, beside the label {request.label!r}")
    data.require_open(np.append(chosen, label))
    classes, base_score = _screen_label(request, job, data, None)
    nominal = columns.text | (np.array(columns.types) == "nominal")
    nominal[columns.find(request.nominal)] = True
    levels, withheld = _categories(job, chosen[nominal[chosen]])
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

    samples = [data]
    if request.validation:
        samples.append(job.datasets[request.validation])
        _screen_label(request, job, samples[1], classes)
    text = columns.text[chosen]
    return Plan(
        features,
        numbers,
        width,
        text,
        categories,
        withheld,
        classes,
        np.array(base_score, np.float32),
        any(sparse),
        max(job.rules.min_count, job.rules.tail_rows),
        min(memory),
        [_reading(request, sample, features, text, categories, classes) for sample in samples],
    )


def _screened(job: Job, data: Data, columns: Integers, highest: int, most_levels: int) -> Screened:
    rules = job.rules.model_copy(update={"max_levels": min(job.rules.max_levels, most_levels)})
    return Screened(
        ColumnValues.of(data, columns), job.pool, rules, highest, np.full(len(columns), most_levels > 0)
    )


def _is_policy(job: Job, most_levels: int) -> bool:
    """Whether it is the policy that withholds levels, and not their number."""
    return job.rules.min_count > 1 or job.rules.max_levels < most_levels


def _categories(job: Job, nominal: Integers) -> tuple[dict[int, list[Label]], dict[str, str]]:
    """By column, the levels that a description would show. Any other counts as missing."""
    categories: dict[int, list[Label]] = {}
    withheld = {}
    found = _screened(job, job.data, nominal, 0, MAX_CATEGORIES).categories() if len(nominal) else {}
    for at, (figures, lacking) in found.items():
        name = job.data.agreed.columns.names[nominal[at]]
        categories[int(nominal[at])] = [level for level, _ in figures.levels or []]
        if reason := lacking.get("levels"):
            if not _is_policy(job, MAX_CATEGORIES):
                raise LimitError(
                    f"the column {name!r} cannot be a feature: {reason}; name the columns to use"
                )
            withheld[name] = reason
    return categories, withheld


def _screen_label(
    request: Boost, job: Job, data: Data, known: list[Label] | None
) -> tuple[list[Label], list[float]]:
    """The classes and the base score. For validation, `known` has the training data's classes."""
    loss, agreed = LOSSES[request.objective], data.agreed
    what = f"the label {request.label!r}" + ("" if known is None else f" of {request.validation!r}")
    column = agreed.columns.find([request.label])
    data.require_open(column)
    party, text = agreed.parties[job.pool.group.rank], agreed.columns.text[column[0]]
    own = data.shard.pages.summary.take(agreed.slots[column], 0)
    if own.counts[MISSING, 0]:
        raise DataError(f"{party}: {what} is missing in some rows; leave those rows out")

    if loss in (SQUARED, POISSON):
        if text:
            raise DataError(f"{what} holds text, and {request.objective} needs numbers")
        if own.ends.min() < -LARGEST_LABEL:
            raise DataError(f"{party}: {what} has a value that is infinite or past {LARGEST_LABEL:g} in size")
        if loss == POISSON and own.counts[NEGATIVE, 0]:
            raise DataError(f"{party}: {what} has a negative value, which {request.objective} cannot fit")
        # A model gives the label's mean away, and a metric its variance.
        screened = _screened(job, data, column, 1 if known is None else 2, 0)
        figure = screened.moment("mean" if known is None else "variance")
        if figure.withheld[0]:
            told = "a model would show the mean" if known is None else "a metric would show the variance"
            raise PolicyError(f"{told} of {what}, which the policy withholds: {figure.reasons[0]}")
        if loss == POISSON and known is None and not np.float32(figure.values[0]):
            raise DataError(f"{what} is 0 in every row, which {request.objective} cannot fit")
        return [], [figure.values[0]]

    figures, lacking = _screened(job, data, column, 0, MAX_CLASSES).categories()[0]
    if reason := lacking.get("levels"):
        fault = PolicyError if _is_policy(job, MAX_CLASSES) else DataError
        raise fault(f"{what} cannot give the classes for {request.objective}: {reason}")
    counts = {level: count or 0 for level, count in figures.levels or []}
    classes = known or _classes(request, what, list(counts))
    if not counts.keys() <= set(classes):
        raise DataError(f"{what} has a class that the training data lacks; are they spelt alike?")
    if len(counts) < 2 and (known is None or "auc" in request.metrics):
        raise DataError(f"{what} has only one class")
    shares = np.array([counts.get(level, 0) for level in classes]) / agreed.rows
    if loss == SOFTMAX:
        logs = [math.log(share + 1e-6) for share in shares]
        return classes, [log - math.fsum(logs) / len(logs) for log in logs]
    share = shares[1]
    if request.scale_pos_weight != 1:  # XGBoost then starts with one Newton step from even odds
        share *= request.scale_pos_weight / (share * request.scale_pos_weight + shares[0])
        share = 1 / (1 + math.exp(2 - 4 * share))
    return classes, [min(max(share, 1e-6), 1 - 1e-6)]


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
    data: Data,
    features: list[str],
    text: NDArray[np.bool_],
    categories: dict[int, list[Label]],
    classes: list[Label],
) -> Reading:
    agreed, where = data.agreed, f"the validation dataset {request.validation!r}"
    places = {name_key(name): place for place, name in enumerate(agreed.columns.names)}
    columns = np.array([places.get(name_key(name), -1) for name in features])
    table, there = data.shard.table, columns >= 0
    lacking = [features[at] for at in np.flatnonzero(~there)]
    if lacking and table.rows and not (table.open_ended and all(map(_NUMBERED.fullmatch, lacking))):
        raise DataError(f"{where} lacks the column {listed(map(repr, lacking))}")
    data.require_open(columns[there])
    slots = np.where(there, agreed.slots[columns], ALL_ZERO)
    numbers = {column.slot for column in table.columns if column.holds == "numbers"}
    for at in np.flatnonzero(there & (agreed.columns.text[columns] != text)):
        if not text[at] or slots[at] in numbers:  # a column with no value at all fits either
            raise DataError(f"{where} and the training data disagree on whether {features[at]!r} holds text")

    def coding(levels: list[Label], column: int, is_text: bool) -> Coding:
        labels = agreed.labels[column] if column >= 0 else []
        if is_text and labels is None and levels:
            raise LimitError(f"the column {agreed.columns.names[column]!r} of {where} has too many levels")
        return Coding.of(levels, (labels or []) if is_text else None)

    (label,) = agreed.columns.find([request.label])
    return Reading(
        data,
        slots,
        {at: coding(levels, columns[at], text[at]) for at, levels in categories.items()},
        int(agreed.slots[label]),
        coding(classes, label, True) if agreed.columns.text[label] else None,
    )
