from functools import partial
from typing import Any, cast

import numpy as np

from unpooled.analyses.evaluate import Evaluate, Evaluated, Measured
from unpooled.protocol.errors import DataError, UsageError
from unpooled.protocol.formulas import Predictor
from unpooled.protocol.terms import Term
from unpooled.scoring.scorers import TreeScorer
from unpooled_worker.aggregates.binned import binned_sums
from unpooled_worker.aggregates.distinct import distinct_values
from unpooled_worker.aggregates.merging import Merging
from unpooled_worker.aggregates.steps import steps_in_memory
from unpooled_worker.arrays import Floats, Integers
from unpooled_worker.findings import Release
from unpooled_worker.models.discrimination import discrimination
from unpooled_worker.models.features import label_coder
from unpooled_worker.models.kernels import logs
from unpooled_worker.models.scored import Scored, groups_of
from unpooled_worker.models.tabulated import RawFigures, Tabulated, means_by
from unpooled_worker.models.variables import event_of
from unpooled_worker.tables.coding import Coder, Factor, stated_factors
from unpooled_worker.tables.table import Table

_STEPS, _TINY = 1000, np.finfo(float).eps
_BYTES_A_ROW, _BYTES_A_SCORE = 190, 90  # this party's rows, and all parties' distinct scores
_UNEVEN = 0.4  # in standard errors: a person moves a mean so far if about ten make up its spread


class _Evaluation:
    """A part is a group, and last all the rows."""

    def __init__(self, request: Evaluate, table: Table, release: Release) -> None:
        self._request, self._table, self._release, model = request, table, release, table.model
        by, term = (
            cast(Term | None, request.by),
            cast(Term | None, request.outcome) or (model and model.outcome),
        )
        if not term:
            raise UsageError("outcome: the model's file does not name it")
        classes = model.classes if isinstance(model, TreeScorer) and model.groups > 1 else []
        self._kind = "classes" if classes else "binary" if not model or model.binary else "numeric"
        sql = model.outcome_sql if model and not request.outcome else None
        self._column = column = -1 if sql else table.column_of(term)
        self._name, coder = term.title(term.column), None
        if classes:
            coder = label_coder(table, column, classes)
        elif self._kind == "binary" and not sql and (term := event_of(table, Predictor(term)).term).is_event:
            coder = stated_factors(table, [term])[0].coder
        elif not sql and (table.columns.text[column] or not term.is_plain):
            raise UsageError(f"outcome: {term.column!r} must be a column of numbers")
        score = table.column_of(Term(column=request.score)) if request.score else -1
        if request.score and table.columns.text[score]:
            raise UsageError(f"score: {request.score!r} holds text")
        scored = Scored(table, [column, score, table.column_of(by) if by else -1])
        self._require_memory(scored.every.own, 0)
        predicted = scored.predicted(model) if model else scored.every.read([(score, None)])
        (y,) = scored.computed(sql) if sql else scored.every.read([(column, coder)])
        known = y < coder.size - 1 if coder else y == y
        self._rows, kept = scored.kept(known & (predicted == predicted).all(axis=0))
        self._y, self._predicted = y[kept], predicted[:, kept] + 0.0
        self._tabulated, self._probable = Tabulated(self._rows, release), self._checked(len(classes))
        self._factors, self._groups, self._codes = groups_of(self._rows, by)
        self._size = self._factors[0].coder.size if by else 1
        if self._kind == "binary" and not sql:
            self._factors.append(Factor(column, "", coder or Coder.cutting([0.5]), []))
        self._least, self._persons = self._rows.enough(table.limits.min_people), self._rows.persons()
        self._score = score

    def _require_memory(self, rows: int, scores: int) -> None:
        needed = _BYTES_A_ROW * rows + _BYTES_A_SCORE * scores
        self._table.require_answer_memory(needed, "the evaluation", "take fewer rows, round the scores")

    def _checked(self, classes: int) -> bool:
        """Whether the predictions are probabilities."""
        y, predicted = self._y, self._predicted
        wrong = (
            y >= classes if classes else ~np.isin(y, (0, 1)) if self._kind == "binary" else np.abs(y) > 1e30
        )
        flags = wrong.any(), (np.abs(predicted) > 1e30).any(), ((predicted < 0) | (predicted > 1)).any()
        wrong, huge, outside = self._table.pool.any(np.array(flags))
        if wrong:
            needs = {
                "binary": "0 or 1; name the event",
                "numeric": "finite",
                "classes": "one of the model's classes",
            }
            raise DataError(f"the outcome {self._name!r} has a value that is not {needs[self._kind]}")
        if huge or not self._rows.count:
            raise DataError(
                "a prediction is not finite" if huge else "no row has both an outcome and a prediction"
            )
        return not outside

    def _by_part(self, sums: Floats) -> Floats:
        """From the sums by code, along the first axis."""
        return np.array([*sums[[*self._groups.values()]], np.cumsum(sums, axis=0)[-1]])

    def _counted(self, cells: Integers, size: int) -> Integers:
        """By part, outcome and cell."""
        sides = self._y.astype(np.int64) * (self._kind == "binary")
        own = np.bincount((self._codes * 2 + sides) * size + cells, minlength=self._size * 2 * size)
        return self._by_part(self._table.pool.sum(own).reshape(-1, 2, size)).astype(np.int64)

    def _losses(self) -> Floats:
        """By part, as `means_by` has them, by metric."""
        y, predicted = self._y, self._predicted
        if self._kind == "classes":
            own = predicted[y.astype(np.int64), np.arange(len(y))]
            losses = [-logs(own.clip(_TINY, 1 - _TINY)), (predicted.argmax(axis=0) == y) * 1.0]
        elif self._kind == "binary":
            own = np.where(y, predicted[0], 1 - predicted[0])
            losses = [np.square(predicted[0] - y), -logs(own.clip(_TINY, 1 - _TINY))]
        else:
            centre = binned_sums(self._table.pool, y[None]).item() / self._rows.count
            losses = [
                np.square(predicted[0] - y),
                np.abs(predicted[0] - y),
                np.square(y - centre),
                y - centre,
            ]
        means = partial(means_by, self._rows, np.array(losses), size=self._size, persons=self._persons)
        del losses
        whole, by_code = self._table.pool.together(
            partial(means, 0 * self._codes), partial(means, self._codes) if self._groups else list
        )
        return np.array([*(by_code[..., code] for code in self._groups.values()), whole[..., 0]])

    def _people(self) -> Integers:
        """By part and outcome."""
        sides, found = self._y.astype(np.int64) * (self._kind == "binary"), []
        for codes in (self._codes, 0 * self._codes):
            cells = np.unique((self._persons * self._size + codes) * 2 + sides) % (2 * self._size)
            found.append(np.bincount(cells, minlength=2 * self._size).reshape(-1, 2))
        by_code, whole = self._table.pool.sum(np.array(found))
        return np.array([*by_code[[*self._groups.values()]], whole[0]])

    def _exact_order(self) -> list[Integers]:
        """For each part, by outcome and distinct score."""
        runs, count = self._codes * 2 + self._y.astype(np.int64), self._rows.count
        order = np.lexsort((scores := self._predicted[0], runs))
        runs, words = runs[order], scores[order].view(np.int64)
        firsts = np.flatnonzero(np.diff(runs, prepend=-1) | np.diff(words, prepend=0))
        runs, words, counts = runs[firsts], words[firsts], np.diff(firsts, append=len(order))
        del order, firsts
        self._require_memory(len(scores), total := int(self._table.pool.sum(np.array([len(runs)]))[0]))
        runs, scores, counts = distinct_values(self._table.pool, runs, words, counts, total, count)
        found = []
        for own in (*(runs // 2 == code for code in self._groups.values()), runs >= 0):
            distinct, places = np.unique(scores[own], return_inverse=True)
            cells = runs[own] % 2 * len(distinct) + places
            found.append(np.bincount(cells, counts[own], 2 * len(distinct)).astype(np.int64).reshape(2, -1))
        return found

    def _confusion(self) -> Integers:
        """By part, outcome, whether it is predicted, and threshold."""
        thresholds = self._request.cuts
        counts = self._counted(thresholds.searchsorted(self._predicted[0], "right"), len(thresholds) + 1)
        below = np.cumsum(counts, axis=-1)
        return np.stack([below[..., :-1], below[..., -1:] - below[..., :-1]], axis=2)

    def _bands(self) -> tuple[Integers, list[tuple[Floats, Integers, Floats]]]:
        """The counts by step; and for each part its edges, counts, and means by figure and band."""
        pool, scores = self._table.pool, self._predicted[0]
        (steps,) = steps_in_memory(pool, [scores], self._least, _STEPS)
        counts = self._counted(cells := steps.of(scores), len(steps.lows))
        merging, values = (
            Merging(self._request.bands, self._least, True),
            np.array([scores, self._y]),
        )

        def of_part(own: Integers, chosen: Any) -> tuple[Floats, Integers, Floats]:
            starts = merging.starts(own, own.sum(axis=0))
            bands = starts.searchsorted(cells[chosen], "right") - 1
            means = means_by(self._rows, values[:, chosen], bands, len(starts), self._persons[chosen])
            return steps.lows[starts[1:]], np.add.reduceat(own, starts, axis=1), means

        chosen = [*(self._codes == code for code in self._groups.values()), slice(None)]
        return counts, pool.together(*map(partial, [of_part] * len(chosen), counts, chosen, strict=True))

    def reply(self) -> Evaluated:
        binary, least, by = self._kind == "binary", self._least, bool(self._request.by)
        exactly = binary and self._table.limits.step_people <= 1
        losses, (steps, bands), confusion, people, order = self._table.pool.together(
            self._losses, self._bands, self._confusion, self._people, self._exact_order if exactly else list
        )
        sides, fewest = steps.sum(axis=-1), self._table.limits.min_people
        enough = people[:, : 1 + binary].min(axis=1) >= (fewest if fewest > 1 else 0)
        # Exact figures of the whole and of the groups that are shown would give back those of the rest.
        rest = sides[-1] - sides[:-1][enough[:-1]].sum(axis=0)
        hidden, findings = by and bool(((rest > 0) & (rest < least)).any() or not enough.all()), []
        for part, (_, counts, (means, spreads, pulls)) in enumerate(bands):
            own, found, cells = bool(enough[part]), discrimination(*(order or steps)[part]), confusion[part]
            error, move = found.auc_std_error, 1 / max(people[part].min(), 1)
            mean, errors, moves = losses[part]
            uneven = hidden or bool(self._request.score) or (moves > _UNEVEN * errors).any()
            findings += [
                RawFigures(
                    [sides[part].sum(), sides[part, 1]], [people[part].max() >= fewest, own], rounded=by
                ),
                RawFigures(
                    found, own, [error, error / 4, error, error], [move / 2, error * move, move, move], hidden
                ),
                RawFigures(mean, own, errors, moves, uneven, True),
                RawFigures([counts.sum(axis=0), counts[1]], own, rounded=by),
                RawFigures(means, own, spreads, pulls, moment=True),
                RawFigures(cells, own & ((cells == 0) | (cells >= least)).all(axis=1, keepdims=True)),
            ]
        column = self._score if self._request.score else self._column if self._kind == "numeric" else -1
        figures, parts = (
            self._tabulated.released(findings, self._factors, column if column >= 0 else None),
            {},
        )
        for at, name in enumerate([*self._groups, ""]):
            sizes, ranked, means, counts, band_means, cells = figures[6 * at : 6 * at + 6]
            shown = 0 if self._kind == "classes" or not enough[at] else None
            parts[name] = Measured(
                sizes=sizes,
                ranked=ranked.round(not exactly, ranked.values)[: 4 * binary],
                means=means[: len(means.values) * (self._probable or not binary)],
                edges=self._release.within_limits(bands[at][0][:shown]),
                counts=counts[: 1 + binary, :shown],
                band_means=band_means[: 2 - binary, :shown],
                confusion=cells[..., : len(self._request.cuts) * binary],
            )
        return Evaluated(
            kind=self._kind,
            outcome=self._name,
            rows=self._tabulated.counts,
            people=self._tabulated.people,
            parts=parts,
        )


def compute(request: Evaluate, table: Table, release: Release) -> Evaluated:
    return _Evaluation(request, table, release).reply()
