"""One model's boosting rounds, and their metrics."""

from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpooled.analyses.boost import Boost
from unpooled_worker.arrays import Arrays, Floats, Integers
from unpooled_worker.tables.draws import draws, page_people
from unpooled_worker.tables.table import Table

from .bins import FeatureBins, cell_counts
from .cuts import CUT_WEIGHT_BITS, CutFinder, CutWeights
from .forest import Forest
from .gradients import LOSSES, SQUARED, Scale, differentiate
from .growth import Growth
from .metrics import measure
from .plan import Plan
from .room import require_room
from .run_name import run_name
from .sample import Sample
from .scratch import Scratch

# Bits that the median gradient keeps: fewer only where both the rows and the bytes on the wire are many.
_FINE, _COARSE, _FEW_ROWS, _FEW_CELLS = 24, 8, 1 << 16, 2048
Binning = tuple[NDArray[np.float32], Integers]  # the cuts, and each feature's bins


class Scores:
    """The metrics after each round."""

    def __init__(self, request: Boost) -> None:
        self._request, self.history = request, list[list[float]]()
        self._best = 0  # a round, from 0

    def loss(self, metrics: list[float]) -> float:
        return -metrics[-1] if self._request.metrics[-1].startswith("auc") else metrics[-1]

    def add(self, metrics: list[float]) -> None:
        if metrics:
            self.history.append(metrics)
            if self.loss(metrics) < self.loss(self.history[self._best]):
                self._best = len(self.history) - 1

    @property
    def stalled(self) -> bool:
        patience = self._request.early_stopping_rounds
        return patience is not None and len(self.history) > self._best + patience

    @property
    def kept(self) -> int:
        """The rounds of the model."""
        return self._best + 1 if self._request.early_stopping_rounds else self._request.trees


class Training:
    def __init__(self, request: Boost, table: Table, plan: Plan, fold: int | None = None) -> None:
        self._request, self._table, self._plan, self._pool = request, table, plan, table.pool
        self._approx, self._status = request.tree_method == "approx", "finding cut points"
        self._loss, self.scores, self.resumed = LOSSES[str(request.objective)], Scores(request), 0
        self.trees: list[tuple[Floats, list[list[int]]]] = []  # by round
        self._scale: Scale | None = None  # for the next round
        self._counts: Integers | None = None
        self._bins: FeatureBins | None = None
        self._samples = []
        for rows, reading in plan.readings:
            rows, drawn = rows.watched_by(lambda *_: self._tell()), None
            if fold is not None or request.subsample < 1:
                drawn = draws(rows.map(page_people, kind=rows.keyed), bool(rows.table.shard.person))
            scratch = Scratch.of(rows, len(plan.base_score.values), plan.memory // 8, request, fold)
            self._samples.append(Sample(plan, rows, reading, scratch, drawn))
        self._train = self._samples[0]

    def _tell(self) -> None:
        self._table.watch(self._status, len(self.trees) / self._request.trees)

    def run(self, bins: Binning | None = None) -> Training:
        request = self._request

        def agreed() -> tuple[Any, list[Arrays]]:
            found = self._table.checkpoints(*run_name(request, self._table))
            return found, found.agreed()

        (checkpoints, stored), _ = self._pool.together(agreed, partial(self.prepare, bins))
        while (rounds := len(self.trees)) < request.trees and not self.scores.stalled:
            if rounds < len(stored):
                self._replay(stored[rounds])
            else:
                checkpoints.save(rounds, self._round())
        checkpoints.discard()
        self.resumed = len(stored)
        return self

    def prepare(self, bins: Binning | None = None) -> Binning | None:
        """Finds the bins that hold for all rounds, unless another fit to the same rows has."""
        if self._approx:
            return None
        if not bins and self._request.weights:
            bits = CUT_WEIGHT_BITS + self._train.rows.count.bit_length()
            bins = self._cut(CutWeights(self._train.scratch, bits, self._train.weights_top))
        self._rebin(*(bins := bins or self._cut(None)))
        return bins

    def _cut(self, weighing: CutWeights | None) -> Binning:
        plan, slots = self._plan, self._train.features.slots
        sizes = np.array([len(plan.categories.get(name, ())) + 1 for name in plan.features])
        finder = CutFinder(
            self._train.rows,
            self._pool,
            self._request.max_bin,
            plan.least,
            plan.sparse,
            plan.memory,
            partial(require_room, self._request, plan),
        )
        cuts, counts = finder.cut(slots[sizes == 1], weighing)
        sizes[sizes == 1] = counts + 2
        return cuts, sizes

    def _rebin(self, cuts: NDArray[np.float32], sizes: Integers) -> None:
        categorical = np.array([name in self._plan.categories for name in self._plan.features])
        self._bins, self._counts = FeatureBins(categorical, sizes, cuts, self._plan.zero_is_missing), None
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
        terms = differentiate, train.scratch, len(self.trees), scale
        parts = train.map(*terms) if self._bins else train.rows.map(*terms)
        return sum(parts, np.zeros((2, 256), np.int64))

    def _needed(self, exponents: Integers) -> Scale:
        rows, cells = self._train.rows.count, self._bins.starts[-1] if self._bins else 0
        bits = _FINE if rows <= _FEW_ROWS or cells <= _FEW_CELLS or self._approx else _COARSE
        precision = np.array([bits, 0 if self._loss == SQUARED and not self._request.weights else bits])
        return Scale.of(exponents, precision, rows * self._train.scratch.classes)

    def _grow(self) -> Forest:
        """The last round's scale is tried first, which saves a pooled sum unless the gradients outgrew it."""
        scale, rounds, rows = self._scale, len(self.trees), self._train.rows.count
        if scale is None or self._approx:
            sizes = partial(self._pool.sum, self._differentiate(Scale(*np.zeros((2, 2), np.int64))))
            scale = self._needed(self._pool.together(sizes, lambda: self._approx or self._cell_counts())[0])
        while True:
            exponents = self._differentiate(scale)
            if self._approx:
                bits = int(scale.bits[1]) + (rows * self._train.scratch.classes).bit_length()
                self._rebin(*self._cut(CutWeights(self._train.scratch, bits)))
            growth = Growth(
                self._request, self._plan, self._pool, self._train, self._cell_counts(), scale, rounds
            )
            # That sum shows that every party has logged the metrics so far, so they may now be told.
            self._scale = self._needed(growth.start(exponents))
            told = self.scores.history and not self._table.limits.keyed  # the tracker can read progress
            latest = zip(self._request.metrics, self.scores.history[-1] if told else [], strict=False)
            self._status = ", ".join(
                [f"tree {rounds + 1}", *(f"{name} {value:.5g}" for name, value in latest)]
            )
            if scale.serves(self._scale):
                return growth.finish()
            scale = self._scale

    def advance(self) -> Forest:
        self._add(forest := self._grow(), grown=True)
        return forest

    def measured(self) -> list[float]:
        terms = self._samples[-1], self._pool, self._loss, len(self.trees), self._plan.least
        return self._pool.together(*(partial(measure, name, *terms) for name in self._request.metrics))

    def _round(self) -> Arrays:
        """Returns what `_replay` needs to do the same with no pooled sum."""
        forest, metrics = self.advance(), self.measured()
        assert self._scale and self._bins
        if metrics:
            named = dict(zip(self._request.metrics, metrics, strict=True))
            self._table.record("progress", tree=len(self.trees), metrics=named)
        self.scores.add(metrics)
        cuts: Arrays = {"cuts": self._bins.cuts, "sizes": self._bins.sizes} if self._approx else {}
        return vars(forest) | vars(self._scale) | cuts | {"metrics": np.array(metrics)}

    def _replay(self, stored: Arrays) -> None:
        self._status = "going on from a checkpoint"
        if self._approx:
            self._rebin(stored["cuts"], stored["sizes"])
        self._add(Forest(*(stored[field.name] for field in fields(Forest))), grown=False)
        self._scale = Scale(stored["units"], stored["tops"])
        self.scores.add(stored["metrics"].tolist())

    def _add(self, forest: Forest, grown: bool) -> None:
        rate = self._request.learning_rate
        for sample in self._samples:
            sample.add(forest, rate, len(self.trees), grown and sample is self._train)
        self.trees.append(forest.released(self._train.index, rate))
