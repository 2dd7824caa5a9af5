"""Cross-validation and the search over parameters. The fits share their bins and their rounds."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import batched
from statistics import fmean, pstdev
from typing import NamedTuple

from unpooled.analyses.boost import Boost
from unpooled_worker.tables.table import Table

from .plan import Plan
from .training import Binning, Scores, Training

_FITS_AT_ONCE = 20


class Trial(NamedTuple):
    scores: Scores  # the folds' means
    spreads: list[list[float]]

    @property
    def summary(self) -> list[float]:
        at = self.scores.kept - 1
        return [
            at + 1,
            *(x for pair in zip(self.scores.history[at], self.spreads[at], strict=True) for x in pair),
        ]


def _trial(request: Boost, table: Table, plan: Plan, bins: Binning | None) -> Trial:
    fits, trial = (
        [Training(request, table, plan, fold) for fold in range(request.folds or 0)],
        Trial(Scores(request), []),
    )
    for fit in fits:
        fit.prepare(bins)
    table.pool.together(*(fit.advance for fit in fits))
    while (rounds := len(trial.spreads)) < request.trees and not trial.scores.stalled:
        # A round is measured while the next one grows.
        growing = [fit.advance for fit in fits if rounds + 1 < request.trees]
        found = table.pool.together(*(fit.measured for fit in fits), *growing)
        by_metric = [*zip(*found[: len(fits)], strict=True)]
        trial.scores.add([*map(fmean, by_metric)])
        trial.spreads.append([*map(pstdev, by_metric)])
    return trial


def cross_validated(table: Table, plan: Plan) -> tuple[Training, list[Trial], int]:
    """The fit to all the rows with the best parameters, each set's trial, and which is the best."""
    request, folds = plan.request, plan.request.folds or 0
    candidates = [request.changed(search=None, **changes) for changes in request.candidates]
    at_once = min(max(_FITS_AT_ONCE // folds, 1), len(candidates))
    shared = replace(plan, memory=plan.memory // (at_once * folds + 1))

    def final(candidate: Boost, trees: int, plan: Plan) -> Training:
        plain = candidate.changed(trees=trees, folds=None, eval_metric=(), early_stopping_rounds=None)
        return Training(plain, table, plan)

    whole = final(candidates[0], candidates[0].trees, shared)
    bins, trials = whole.prepare(), list[Trial]()
    if len(candidates) == 1 and not request.early_stopping_rounds:  # there is nothing to choose
        trials = table.pool.together(
            partial(_trial, candidates[0], table, shared, bins), partial(whole.run, bins)
        )
        return whole, trials[:1], 0
    for batch in batched(candidates, at_once, strict=False):
        with ExitStack() as cleanup:
            own = replace(
                shared,
                readings=[
                    (replace(rows, table=replace(table, cleanup=cleanup)), its) for rows, its in plan.readings
                ],
            )
            trials += table.pool.together(*(partial(_trial, each, table, own, bins) for each in batch))
    losses = [scores.loss(scores.history[scores.kept - 1]) for scores, _ in trials]
    best = losses.index(min(losses))
    return final(candidates[best], trials[best].scores.kept, plan).run(bins), trials, best
