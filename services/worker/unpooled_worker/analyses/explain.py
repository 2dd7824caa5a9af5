from collections.abc import Iterator

import numpy as np

from unpooled.analyses.curves import thinned
from unpooled.analyses.explain import Explain, Explained
from unpooled.protocol.errors import DataError, UsageError
from unpooled.scoring.scorers import TreeScorer, tree_starts
from unpooled.scoring.shap import absolute_shap
from unpooled_worker.aggregates.binned import binned_limbs, from_limbs
from unpooled_worker.arrays import Floats, Integers
from unpooled_worker.findings import Release
from unpooled_worker.models.features import Features
from unpooled_worker.models.scored import tree_inputs, tree_means
from unpooled_worker.models.tabulated import RawFigures, Tabulated
from unpooled_worker.pages import Page
from unpooled_worker.sources.source import name_key
from unpooled_worker.tables.rows import Rows
from unpooled_worker.tables.table import Table

_POINTS, _MAX_CATEGORIES = 20, 100
_POWERS = np.array([1, 4])  # the sum of the second bounds the largest value


def _grid(model: TreeScorer, feature: int) -> Floats:
    """The model's own thresholds and a value below them, so that the grid tells nothing of these rows."""
    if labels := model.categories.get(model.features[feature]):
        return np.arange(min(len(labels), _MAX_CATEGORIES), dtype=float)
    used = model.nodes[(model.nodes[:, 0] == feature) & (np.abs(model.nodes[:, 1]) < 1e38), 1]
    if not len(cuts := np.array([float(str(cut)) for cut in thinned(np.unique(used), _POINTS - 1)])):
        return np.zeros(1)
    return np.append(cuts[0] - (np.ptp(cuts) / len(cuts) or max(abs(cuts[0]), 1)), cuts)


def _page_sums(
    page: Page, features: Features, model: TreeScorer, grids: dict[int, Floats], tops: Integers
) -> Integers:
    """By limb, figure and power: first of each feature's SHAP values, and then of each grid's predictions."""
    values, places = features.values(page), np.zeros(page.rows, np.int64)

    def figures() -> Iterator[Floats]:
        yield from absolute_shap(model, values[: len(model.features)])
        for feature, grid in grids.items():
            changed = values.copy()
            for changed[feature] in grid:
                yield np.nan_to_num(tree_means(model, changed)[0])

    limbs = (
        binned_limbs(places, own.clip(-(2.0**top), 2.0**top) ** _POWERS[:, None], top * _POWERS, 1)
        for own, top in zip(figures(), tops.tolist(), strict=True)
    )
    return np.stack([*limbs], axis=1)[..., 0]


def compute(request: Explain, table: Table, release: Release) -> Explained:
    table.require_rows("explaining a model")
    if not isinstance(model := table.model, TreeScorer) or (request.dependence and model.groups > 1):
        raise UsageError(
            "explain is for boosted trees, and partial dependence for those that predict one number"
        )
    keys = [*map(name_key, model.features)]
    for name in (name for name in request.dependence if name_key(name) not in keys):
        raise UsageError(f"dependence: {name!r} is not one of the model's features")
    grids = {at: _grid(model, at) for at in (keys.index(name_key(name)) for name in request.dependence)}
    names, columns = tree_inputs(table, model)
    tabulated = Tabulated(rows := Rows.of(table, columns[columns >= 0]), release)
    if not rows.count:
        raise DataError(f"the dataset {table.name!r} has no rows")
    leaves = np.abs(model.nodes[:, 1] * (model.nodes[:, 0] < 0)).astype(float)
    reach = np.frexp(
        2 * np.maximum.reduceat(leaves, tree_starts(model.nodes)[:-1]).sum() + abs(model.base_score) + 1
    )[1]
    unbounded = model.objective == "count:poisson" or (model.base_margin and not model.binary)
    tops = np.repeat([reach, reach + 24 * bool(unbounded)], [len(keys), sum(map(len, grids.values()))]).clip(
        max=200
    )
    pages = rows.map(_page_sums, Features.of(rows, columns, names, model.categories), model, grids, tops)
    limbs = table.pool.sum(sum(pages, np.zeros((3, len(tops), 2), np.int64)))
    sums = from_limbs(limbs.reshape(3, -1), np.outer(tops, _POWERS).ravel()).reshape(-1, 2).T
    moves = np.sqrt(np.sqrt(sums[1]) * rows.most_rows()) / rows.count
    # The mean of a tree's function can count the few who are in one of its leaves.
    (means,) = tabulated.released([RawFigures(sums[0] / rows.count, not tabulated.too_few, 0, moves)])
    return Explained(
        rows=tabulated.counts,
        people=tabulated.people,
        features=model.features,
        means=means,
        grids={model.features[at]: release.within_limits(grid) for at, grid in grids.items()},
        categories={
            name: labels for at in grids if (labels := model.categories.get(name := model.features[at]))
        },
    )
