"""Boosted trees on data split by rows: the rounds, their metrics, and the reply."""

import math
from dataclasses import fields, replace

import numpy as np
from numpy.typing import NDArray

from unpooled.analyses.boost import Boost
from unpooled.analyses.xgboost_json import Ensemble
from unpooled_worker.arrays import Arrays, Floats, Integers
from unpooled_worker.findings import Release
from unpooled_worker.tables.table import Table

from .bins import FeatureBins, cell_counts
from .cuts import CutFinder, Hessians
from .forest import Forest
from .gradients import LOGISTIC, LOSSES, POISSON, SQUARED, Scale, differentiate
from .growth import Growth, nodes_at_once
from .metrics import measure
from .plan import Plan
from .run_name import run_name
from .sample import Sample
from .scratch import Scratch

# Bits that the median gradient keeps: fewer only where both the rows and the bytes on the wire are many.
_FINE, _COARSE, _FEW_ROWS, _FEW_CELLS = 24, 8, 1 << 16, 2048


def base_margins(request: Boost, scores: NDArray[np.float32]) -> NDArray[np.float32]:
    """With XGBoost's roundings."""
    loss = LOSSES[request.objective]
    if loss == LOGISTIC:
        return np.array([-math.log(1 / scores[0] - 1)], np.float32)
    return np.array([math.log(scores[0])], np.float32) if loss == POISSON else scores


class Training:
    def __init__(self, request: Boost, table: Table, plan: Plan) -> None:
        self._request, self._table, self._plan, self._pool = request, table, plan, table.pool
        self._approx, self._status = request.tree_method == "approx", "finding cut points"
        self._trees: list[tuple[Floats, list[list[int]]]] = []  # by round
        self._history: list[list[float]] = []
        self._best = 0  # a round, from 0
        self._scale: Scale | None = None  # for the next round
        self._counts: Integers | None = None
        self._bins: FeatureBins | None = None
        base, memory = base_margins(request, plan.base_score), plan.readings[0].rows.pages.engine.memory_limit
        self._samples = []
        for reading in plan.readings:
            rows = reading.rows.watched_by(lambda *_: self._tell())
            self._samples.append(
                Sample(replace(reading, rows=rows), Scratch.of(rows, len(base), memory // 8), base)
            )
        self._train = self._samples[0]

    def _tell(self) -> None:
        self._table.watch(self._status, len(self._trees) / self._request.trees)

    def run(self, release: Release) -> Ensemble:
        request, plan = self._request, self._plan
        nodes_at_once(request, plan, 2 * len(plan.features))  # refuses before a long search for cuts
        checkpoints = self._table.checkpoints(*run_name(request, self._table))
        stored = checkpoints.agreed()
        if not self._approx:
            self._rebin(*self._cut(None))
        while (rounds := len(self._trees)) < request.trees and not self._stalled():
            if rounds < len(stored):
                self._replay(stored[rounds])
            else:
                checkpoints.save(rounds, self._round())
        checkpoints.discard()
        kept = self._trees[: self._best + 1] if request.early_stopping_rounds else self._trees
        rows, people = release.rows(self._table)
        return Ensemble(
            rows=rows,
            people=people,
            features=plan.features,
            numbers=plan.numbers,
            width=plan.width,
            categories={plan.features[at]: levels for at, levels in plan.categories.items()},
            withheld=plan.withheld,
            classes=plan.classes,
            base_score=plan.label.following(plan.base_score),
            nodes=release.within_limits(np.concatenate([nodes for nodes, _ in kept])),
            sets=[chosen for _, sets in kept for chosen in sets],
            history=release.within_limits(
                np.reshape(self._history, (len(self._history), len(request.metrics)))
            ),
            resumed=len(stored),
        )

    def _stalled(self) -> bool:
        patience = self._request.early_stopping_rounds
        return patience is not None and len(self._history) > self._best + patience

    def _cut(self, hessians: Hessians | None) -> tuple[NDArray[np.float32], Integers]:
        plan, slots = self._plan, self._train.reading.slots
        numeric, sizes = np.ones(len(slots), np.bool_), np.empty(len(slots), np.int64)
        numeric[[*plan.categories]] = False
        finder = CutFinder(
            self._train.rows, self._pool, self._request.max_bin, plan.least, plan.sparse, plan.memory
        )
        cuts, counts = finder.cut(slots[numeric], hessians)
        sizes[numeric] = counts + 2
        sizes[[*plan.categories]] = [len(levels) + 1 for levels in plan.categories.values()]
        return cuts, sizes

    def _rebin(self, cuts: NDArray[np.float32], sizes: Integers) -> None:
        categorical = np.isin(np.arange(len(sizes)), [*self._plan.categories])
        self._bins = FeatureBins(categorical, sizes, cuts, ~self._plan.text & self._plan.sparse)
        self._counts = None
        for sample in self._samples:
            sample.rebin(self._bins)

    def _cell_counts(self) -> Integers:
        if self._counts is None:
            rows = self._train.rows.count
            own = sum(self._train.map(cell_counts), np.zeros(self._train.index.bins.starts[-1], np.int64))
            self._counts = np.append(
                self._pool.sum(own.astype(np.min_scalar_type(rows))).astype(np.int64), rows
            )
        return self._counts

    def _differentiate(self, scale: Scale) -> Integers:
        train = self._train
        terms = differentiate, train.scratch, self._request, len(self._trees), scale
        parts = train.map(*terms) if self._bins else train.rows.map(*terms)
        return sum(parts, np.zeros((2, 256), np.int64))

    def _needed(self, exponents: Integers) -> Scale:
        rows, cells = self._train.rows.count, self._bins.starts[-1] if self._bins else 0
        bits = _FINE if rows <= _FEW_ROWS or cells <= _FEW_CELLS or self._approx else _COARSE
        precision = np.array([bits, 0 if LOSSES[self._request.objective] == SQUARED else bits])
        return Scale.of(exponents, precision, rows * self._train.scratch.classes)

    def _grow(self) -> Forest:
        """The last round's scale is tried first, which saves a pooled sum unless the gradients outgrew it."""
        scale, rounds, rows = self._scale, len(self._trees), self._train.rows.count
        if scale is None or self._approx:
            scale = self._needed(self._pool.sum(self._differentiate(Scale(*np.zeros((2, 2), np.int64)))))
        while True:
            exponents = self._differentiate(scale)
            if self._approx:
                bits = int(scale.bits[1]) + (rows * self._train.scratch.classes).bit_length()
                self._rebin(*self._cut(Hessians(self._train.scratch, bits)))
            growth = Growth(
                self._request, self._plan, self._pool, self._train, self._cell_counts(), scale, rounds
            )
            # That sum shows that every party has logged the metrics so far, so they may now be told.
            self._scale = self._needed(growth.start(exponents))
            told = self._history and not self._table.limits.keyed  # the tracker can read progress
            latest = zip(self._request.metrics, self._history[-1] if told else [], strict=False)
            self._status = ", ".join(
                [f"tree {rounds + 1}", *(f"{name} {value:.5g}" for name, value in latest)]
            )
            if scale.serves(self._scale):
                return growth.finish()
            scale = self._scale

    def _round(self) -> Arrays:
        """Returns what `_replay` needs to do the same with no pooled sum."""
        forest = self._grow()
        self._add(forest, grown=True)
        assert self._scale and self._bins
        terms = self._pool, LOSSES[self._request.objective], len(self._trees), self._plan.least
        metrics = {name: measure(name, self._samples[-1], *terms) for name in self._request.metrics}
        if metrics:
            self._table.record("progress", tree=len(self._trees), metrics=metrics)
        self._score([*metrics.values()])
        cuts: Arrays = {"cuts": self._bins.cuts, "sizes": self._bins.sizes} if self._approx else {}
        return vars(forest) | vars(self._scale) | cuts | {"metrics": np.array([*metrics.values()])}

    def _replay(self, stored: Arrays) -> None:
        self._status = "going on from a checkpoint"
        if self._approx:
            self._rebin(stored["cuts"], stored["sizes"])
        self._add(Forest(*(stored[field.name] for field in fields(Forest))), grown=False)
        self._scale = Scale(stored["units"], stored["tops"])
        self._score(stored["metrics"].tolist())

    def _add(self, forest: Forest, grown: bool) -> None:
        rate = self._request.learning_rate
        for sample in self._samples:
            sample.add(forest, rate, len(self._trees), grown and sample is self._train)
        self._trees.append(forest.released(self._train.index, rate))

    def _score(self, metrics: list[float]) -> None:
        if metrics:
            self._history.append(metrics)
            sign = -1 if self._request.metrics[-1] == "auc" else 1
            if sign * metrics[-1] < sign * self._history[self._best][-1]:
                self._best = len(self._history) - 1
