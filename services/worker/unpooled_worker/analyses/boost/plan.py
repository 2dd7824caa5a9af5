"""What is checked and settled before any training: the features, the label and the constraints."""

import json
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from unpooled.analyses.boost import Boost
from unpooled.protocol.errors import DataError, PolicyError, UsageError
from unpooled.protocol.figures import Figures
from unpooled.protocol.terms import Label
from unpooled.scoring.scorers import TreeScorer
from unpooled_worker.arrays import Flags, Integers
from unpooled_worker.findings import Release
from unpooled_worker.models.features import NUMBERED, Features, feature_columns, found_categories
from unpooled_worker.sources.source import name_key
from unpooled_worker.tables.coding import Coder
from unpooled_worker.tables.rows import Rows
from unpooled_worker.tables.table import Table

from .labels import Target, found_labels, released_mean, require_numbers, usual_objective


@dataclass(frozen=True)
class Reading:
    """Where this party finds what the trees need in one dataset's pages."""

    features: Features
    classes: Coder | None
    label: int  # a slot, as the next two are
    weights: int | None
    base_margin: int | None


@dataclass(frozen=True)
class Plan:
    request: Boost  # with its objective
    earlier: TreeScorer | None
    features: list[str]
    numbers: list[int] | None  # the features' numbers in the model, where the columns have no names
    width: int  # of the matrix that the model reads
    categories: dict[str, list[Label]]
    withheld: dict[str, str]
    classes: list[Label]
    base_score: Figures
    directions: Integers  # by feature
    meetings: Flags  # by interaction constraint and feature
    zero_is_missing: Flags
    sparse: bool
    least: int  # rows in a bin or a leaf
    memory: int  # the lowest limit of any party
    readings: list[tuple[Rows, Reading]]  # for training, then for validation


def _own_columns(request: Boost, table: Table) -> Integers:
    """The label's, and those of the weights and the base margin."""
    names = filter(None, [request.term.column, request.weights, request.base_margin])
    return np.concatenate([table.columns.find([name]) for name in names])


def _rows(request: Boost, table: Table, columns: Integers) -> Rows:
    if table.agreed.split != "rows":
        raise UsageError(
            f"boosting needs data split by rows, and {table.name!r} is split by {table.agreed.split}"
        )
    keyed = table.limits.keyed or bool(request.folds) or request.subsample < 1
    columns = table.require_open(np.append(columns[columns >= 0], _own_columns(request, table)))
    rows = Rows.of(replace(table, limits=replace(table.limits, keyed=keyed)), columns)
    if not rows.count:
        raise DataError(
            f"the dataset {table.name!r} has no rows" + " that meet the conditions" * bool(table.where)
        )
    for name, what in ((request.weights, "the weight"), (request.base_margin, "the base margin")):
        if name:
            require_numbers(rows, name, f"{what} {name!r}", name != request.weights)
    return replace(rows, table=table)


def _reading(request: Boost, rows: Rows, features: Features, labels: Target) -> tuple[Rows, Reading]:
    def slot(name: str | None) -> int | None:
        return int(rows.slots[rows.table.columns.find([name])[0]]) if name else None

    label = int(rows.slots[_own_columns(request, rows.table)[0]])
    return rows, Reading(features, labels.coder, label, slot(request.weights), slot(request.base_margin))


def _earlier(request: Boost, table: Table) -> TreeScorer | None:
    if (model := table.model) is None:
        return None
    if not isinstance(model, TreeScorer):
        raise UsageError("start: expected boosted trees")
    same = [*map(name_key, request.columns or model.features)] == [*map(name_key, model.features)]
    if not same or (request.objective or model.objective, request.base_margin) != (
        model.objective,
        model.base_margin,
    ):
        raise UsageError("start: the objective, the columns and the base margin must be those of that model")
    if (
        (was := model.outcome)
        and was.column == request.term.column
        and request.term.is_event
        and was != request.term
    ):
        raise UsageError(f"start: that model is of {was.title(was.column)}, and the label is another event")
    return model


def _places(names: list[str], features: list[str], withheld: dict[str, str], parameter: str) -> Flags:
    keys = [*map(name_key, names)]
    for name in (name for name in names if name_key(name) not in map(name_key, [*features, *withheld])):
        raise UsageError(f"{parameter}: {name!r} is not one of the features")
    return np.array([name_key(feature) in keys for feature in features])


def make_plan(request: Boost, table: Table, release: Release) -> Plan:
    columns, shard, earlier = table.columns, table.shard, _earlier(request, table)
    own = [
        shard.table.sparse and shard.table.rows > 0,
        shard.table.open_ended,
        shard.pages.engine.memory_limit,
    ]
    sparse, open_ended, memory = zip(
        *map(json.loads, table.pool.share(json.dumps(own).encode())), strict=True
    )
    chosen = (
        feature_columns(table, earlier.features, earlier.categories)
        if earlier
        else columns.find(request.columns)
    )
    if not earlier:
        if request.columns is None and any(open_ended):
            chosen = chosen[[columns.names[column] != "qid" for column in chosen]]
        beside = _own_columns(request, table)[: 1 if request.columns else None]
        if not len(chosen := chosen[~np.isin(chosen, beside)]):
            raise UsageError(f"there is no column to learn from, beside the label {request.term.column!r}")
    rows = _rows(request, table, chosen)
    request = request.with_objective(
        request.objective or (earlier.objective if earlier else usual_objective(request, rows))
    )
    labels, (features, categories, withheld), _ = table.pool.together(
        partial(found_labels, request, rows, release, (earlier.classes or None) if earlier else None),
        lambda: (
            (earlier.features, earlier.categories, {})
            if earlier
            else found_categories(rows, chosen, request.nominal)
        ),
        lambda: request.weights and released_mean(rows, release, request.weights, "the weights"),
    )
    if not features:
        for name, reason in withheld.items():
            raise PolicyError(f"no column is left to learn from: the policy withholds {name!r}: {reason}")
        raise DataError("there is no column to learn from: all their values are missing")
    numbers, width = None, len(features)
    if earlier:
        numbers, width = earlier.numbers, earlier.width
    elif all(map(NUMBERED.fullmatch, features)):
        numbers = list(range(width))
        if any(open_ended):  # XGBoost takes a LIBSVM index as the feature's number, and refuses a wider file
            numbers = [int(name[1:]) for name in features]
            width = 1 + max(int(name[1:]) for name in filter(NUMBERED.fullmatch, columns.names))

    chosen = feature_columns(table, features, categories)
    readings = [_reading(request, rows, Features.of(rows, chosen, features, categories), labels)]
    if request.validation:
        its = feature_columns(other := table.others[request.validation], features, categories)
        held = _rows(request, other, its)
        found = found_labels(request, held, release, labels.classes)
        readings.append(_reading(request, held, Features.of(held, its, features, categories), found))
    directions, base_score = np.zeros(len(features), np.int64), labels.base_score
    for name, direction in (request.monotone_constraints or {}).items():
        directions[flags := _places([name], features, withheld, "monotone_constraints")] = direction
        if direction and any(features[at] in categories for at in np.flatnonzero(flags)):
            raise UsageError(f"monotone_constraints: {name!r} has categories, which have no order")
    meetings = [
        _places([*names], features, withheld, "interaction_constraints")
        for names in request.interaction_constraints
    ]
    if earlier or request.base_margin:
        neutral = {"binary:logistic": 0.5, "count:poisson": 1}.get(str(request.objective), 0)
        base_score = release.within_limits(
            np.full(len(base_score.values), earlier.base_score if earlier else neutral)
        )
    return Plan(
        request,
        earlier,
        features,
        numbers,
        width,
        categories,
        withheld,
        labels.classes,
        base_score.following(base_score.values.astype(np.float32)),
        directions,
        np.array(meetings, np.bool_).reshape(-1, len(features)),
        ~columns.text[chosen] & any(sparse),
        any(sparse),
        table.limits.min_tail and max(its.enough(table.limits.min_tail) for its, _ in readings),
        min(memory),
        readings,
    )
