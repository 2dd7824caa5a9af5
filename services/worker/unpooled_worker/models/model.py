"""A request's model on the pooled rows, and the way of its figures through the release step."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from unpooled.analyses.models import INTERCEPT, Fitted, ModelRequest
from unpooled.protocol.errors import DataError, PolicyError
from unpooled.protocol.figures import Figures, Withheld
from unpooled.protocol.formulas import Formula, Spline
from unpooled_worker.arrays import Flags, Floats, Integers
from unpooled_worker.findings import Basis, Counts, Estimates, Release, Wanted, least_count
from unpooled_worker.pages import Page
from unpooled_worker.tables.people import People
from unpooled_worker.tables.row_keys import key_sum
from unpooled_worker.tables.rows import Rows
from unpooled_worker.tables.table import Table

from .clusters import Clusters, cluster_column
from .design import Design
from .families import FAMILIES
from .support import Support
from .variables import model_variables

_BOUNDARY = 0.05  # of a spline, where the extremes are withheld


class Figure(NamedTuple):
    kind: str
    name: str
    value: float
    error: float  # its standard error or, if it is not shown, about what that is
    rests_on: Flags | None = None  # these coefficients; or else all the rows
    people: int | None = None  # if they are known better
    df: int | None = None  # of a test
    move: float | None = None  # by one person, if the terms' moves do not tell


# For the terms and then for the scalars: how far one person moves each. It may take a round.
Moves = Callable[[], tuple[Floats, Floats]]


def _incomplete(page: Page, slots: Integers) -> list[Flags]:
    return [np.any([np.isnan(page.column(slot)) for slot in slots], axis=0)]


class PooledModel:
    def __init__(
        self, request: ModelRequest[Any, Any], formula: Formula, table: Table, release: Release
    ) -> None:
        table.require_rows("a regression")
        self.request, self.formula, self.table, self._release = request, formula, table, release
        self.family = FAMILIES[request.used_family](request.used_link)
        self.variables = variables = model_variables(request, formula, table)
        self._group = formula.random.group.term.column if formula.random else request.cluster
        imputed = {v.column for v in variables.predictors} if request.imputations else set()
        needed = {v.column for v in variables.every[len(variables.predictors) :]} | {
            *cluster_column(table, self._group)
        }
        columns = np.array(sorted({*(v.column for v in variables.predictors), *needed} - {-1}), np.int64)
        complete = ~np.isin(columns, [*imputed - needed])
        self._picked = tuple(columns.tolist()), tuple(complete.tolist())
        keyed = replace(table, limits=replace(table.limits, keyed=table.limits.keyed or bool(imputed)))
        self.rows = rows = Rows.of(keyed, columns, complete)
        if not (n := rows.count):
            raise DataError("no row has a value in every column of the model")

        def keys() -> Integers:
            return np.array([sum(rows.map(key_sum, kind=rows.keyed))])

        every, people = Rows.of(table, np.zeros(0, np.int64)), None
        if table.agreed.repeats and table.limits.keyed:
            every = Rows.of(table, columns)
            people = np.array(
                [[rows.people], People(every).having((1,), _incomplete, every.slots[columns[complete]])]
            )
        self.counts = release.counts(rows, Counts(np.array([n]), every.count, keys, people))[:, 0]
        self._people = release.people(rows, self.counts[:1])
        # Of a few people, even which levels there are would describe them.
        self.too_few = rows.people < table.limits.min_people

    def _knots(self, column: int, spline: Spline) -> Figures:
        """As R places them: by all the rows that have the column, whatever else they lack."""
        end = _BOUNDARY * (self.table.limits.min_tail > 1)
        shares = [end, *(at / spline.df for at in range(1, spline.df)), 1 - end]
        stated = np.full(len(shares), np.nan)
        stated[1:-1], stated[[0, -1]] = spline.knots or np.nan, spline.boundary or np.nan
        found = self._release.within_limits(stated)
        if (open_ := np.isnan(stated)).any():
            wanted = Wanted(np.array([column]), [repr(float(share)) for share in shares], open_[:, None])
            found = found.where(~open_, self._release.summaries(self.table, wanted).figures.reshape(-1))
        fix = "state knots = c(...) and Boundary.knots = c(...), or take fewer"
        for cell in (cell for cell in found.cells() if isinstance(cell, Withheld)):
            raise PolicyError(f"a knot of {spline.name} is withheld: {cell.reason}; {fix}")
        if not (np.diff(found.values) > 0).all():
            cause = (
                "lie outside its boundaries" if spline.knots else "do not ascend, as with many equal values"
            )
            raise DataError(f"the knots of {spline.name} {cause}; {fix}")
        return found

    @cached_property
    def knots(self) -> dict[int, Figures]:
        splines = ((at, v.column, v.predictor.spline) for at, v in enumerate(self.variables.predictors))
        return {at: self._knots(column, spline) for at, column, spline in splines if spline}

    @cached_property
    def design(self) -> Design:
        knots = {at: found.values for at, found in self.knots.items()}
        return Design.of(
            self.formula, self.variables, self.rows, knots, bool(self.request.imputations), self._picked
        )

    @cached_property
    def clusters(self) -> Clusters | None:
        return Clusters.of(self.rows, self._group, self._picked) if self._group else None

    def nothing(
        self, terms: Sequence[tuple[str, str]] = (), scalars: Sequence[tuple[str, str]] = ()
    ) -> Fitted:
        """The reply for too few people."""
        terms = terms or [
            ("coefficient", name)
            for name in (
                *[INTERCEPT] * (not self.formula.times),
                *(v.name for at, v in enumerate(self.variables.predictors) if at not in self.formula.strata),
            )
        ]
        estimates, values = (
            self.counts[0].following(np.zeros(shape)) for shape in ((3, len(terms)), len(scalars))
        )
        return Fitted(
            outcome=self.variables.outcome.name,
            terms=[*terms],
            rows=self.counts,
            people=self._people,
            estimates=estimates,
            scalars=[*scalars],
            values=values,
        )

    def released(
        self,
        support: Support,
        terms: list[Figure],
        scalars: list[Figure],
        moves: Moves,
        together: int = 0,
        **more: Any,
    ) -> Fitted:
        """`together` is a count that the figures together would give back, beside those that
        `support` knows.
        """
        design, limits = self.design, self.table.limits
        every = [*terms, *terms, *scalars]
        uses = np.array(
            [np.zeros(design.width, np.bool_) if f.rests_on is None else f.rests_on for f in every]
        )
        whole = least_count(support.overall, uses * support.people, axis=1)
        people = np.array(
            [
                count if figure.people is None else figure.people
                for figure, count in zip(every, whole, strict=True)
            ]
        )
        if (clusters := self.clusters) and clusters.count < limits.min_people:
            together = int(least_count(together, clusters.smallest))

        def basis() -> Basis:
            own, shares = support.basis
            between = np.full(len(every), least_count(support.between, together))
            return Basis(least_count(uses * own, axis=1), between, (uses * shares[:, None]).max(axis=-1))

        def influence() -> tuple[Floats, Floats]:
            errors, (own, others) = np.array([term.error for term in terms]), moves()
            sizes = [errors, errors / 4, [scalar.error for scalar in scalars]]
            return np.concatenate(sizes), np.concatenate([own, own * own / (2 * errors), others])

        # A figure holds the spread of its own numeric variables, and of the offset and the outcome,
        # unless that is a time to an event, of which only the order counts.
        predictors, times = len(self.variables.predictors), self.variables.time_places
        apart = design.matrix.weights, *times, predictors if times else None
        holds = [
            (uses & design.having(at)).any(axis=1) | (at >= predictors and at not in apart)
            for at in design.runs
        ]
        columns = np.where(np.reshape(holds, (-1, len(every))), np.arange(len(holds))[:, None], -1)
        reported = uses.any(axis=0)
        found = Estimates(
            values=np.array(
                [*(t.value for t in terms), *(t.error for t in terms), *(s.value for s in scalars)]
            ),
            people=people,
            rows=self.rows,
            counted=self.counts[0],
            profile=design.profile,
            profiled=np.array([self.variables.every[at].column for at in design.runs], np.int64),
            columns=columns,
            basis=basis,
            influence=influence,
            joint=True,
            terms=len(terms),
            parameters=int((reported & (support.people >= limits.min_people)).sum()),
            factors=[
                (design.matrix.slots[at], coder)
                for at, coder in design.matrix.coders.items()
                if at >= predictors or (design.having(at) & reported).any()
            ],
        )
        told = {design.title(at) for at in design.codings if (design.having(at) & reported).any()}
        figures, count = self._release.estimates(found), len(terms)
        return Fitted(
            outcome=design.names[-1],
            terms=[(term.kind, term.name) for term in terms],
            reference={name: level for name, level in design.reference.items() if name in told},
            knots={design.title(at): knots for at, knots in self.knots.items()},
            rows=self.counts,
            people=self._people,
            estimates=figures[np.r_[: 2 * count, len(every) : len(every) + count]].reshape(3, -1),
            scalars=[(scalar.kind, scalar.name) for scalar in scalars],
            values=figures[2 * count : len(every)],
            test_df={f"{s.kind} {s.name}": s.df for s in scalars if s.df is not None},
            **more,
        )
