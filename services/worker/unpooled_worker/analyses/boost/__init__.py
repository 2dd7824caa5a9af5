"""Boosted trees on data split by rows."""

import numpy as np

from unpooled.analyses.boost import Boost
from unpooled.analyses.trees import Ensemble
from unpooled_worker.findings import Release
from unpooled_worker.tables.table import Table

from .cross_validation import cross_validated
from .plan import make_plan
from .room import foreseen_cuts, require_room
from .training import Training


def compute(request: Boost, table: Table, release: Release) -> Ensemble:
    plan = make_plan(request, table, release)
    request, earlier = plan.request, plan.earlier
    require_room(request, plan, foreseen_cuts(request, plan))
    training, trials, best = (
        cross_validated(table, plan) if request.folds else (Training(request, table, plan).run(), [], 0)
    )
    kept = [*([(earlier.nodes, earlier.sets)] if earlier else ()), *training.trees[: training.scores.kept]]
    history, (rows, people) = (trials[best] if trials else training).scores.history, release.rows(table)
    return Ensemble(
        rows=rows,
        people=people,
        objective=str(request.objective),
        features=plan.features,
        numbers=plan.numbers,
        width=plan.width,
        categories=plan.categories,
        withheld=plan.withheld,
        classes=plan.classes,
        base_score=plan.base_score,
        nodes=release.within_limits(np.concatenate([nodes for nodes, _ in kept])),
        sets=[chosen for _, sets in kept for chosen in sets],
        history=release.within_limits(np.reshape(history, (len(history), len(request.metrics)))),
        resumed=training.resumed,
        trials=release.within_limits([trial.summary for trial in trials]) if trials else None,
        chosen=best,
    )
