"""Covariances and correlations, each from the rows that have both of its values, rounded once."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from unpooled.analyses.covariance import Covariance, Pairs
from unpooled.exact.fixed import Fixed, ratio, root_of_ratio
from unpooled_worker.aggregates.products import (
    ALL_DIGITS,
    BITS,
    Cutter,
    Sums,
    chunks,
    eighth_power,
    eighth_root,
    pooled,
    pooled_floats,
    tops_of,
)
from unpooled_worker.aggregates.sides import SIDE_SUMS, Sides, side_sums
from unpooled_worker.arrays import Flags, Floats, Integers
from unpooled_worker.findings import Basis, Counts, Estimates, Release, least_count
from unpooled_worker.pages import Page
from unpooled_worker.tables.people import People
from unpooled_worker.tables.ranks import ONE_STEP, rank_correlations
from unpooled_worker.tables.row_keys import short_keys
from unpooled_worker.tables.rows import Rows
from unpooled_worker.tables.schema import ABSENT
from unpooled_worker.tables.table import Table

MAX_COLUMNS = 200
MAX_RANKED = 50
_DEPTH = 2 * ALL_DIGITS
_BYTES_A_PAIR = 4000  # its exact sums, for each page in flight


def _empty(width: int) -> list[Sums]:
    """Over the rows that have columns i and j: their number, and the sums of i, of i², and of i times j."""
    return [Sums(depth, width, width) for depth in (0, ALL_DIGITS, _DEPTH, _DEPTH)]


def _page_sums(page: Page, slots: list[int], tops: Integers) -> list[Fixed]:
    counts, sums, squares, products = every = _empty(len(slots))
    cut = Cutter(tops, ALL_DIGITS)
    for chunk in chunks(page, slots, len(slots)):
        present = np.isfinite(chunk)
        digits = cut(np.where(present, chunk, 0))
        products.add_squares(digits)
        weights = present.astype(float)
        both = weights[:1].T if present.all() else weights.T  # one column then stands for all
        counts.add(0, weights @ both)
        for one, digit in enumerate(digits):
            sums.add(one + 1, digit @ both)
            for two in range(one, len(digits)):
                squares.add(one + two + 2, (digit * digits[two]) @ both * (1 + (two > one)))
    return [part.fixed() for part in every]


def _chunks(page: Page, slots: list[int]) -> Iterator[Floats]:
    return chunks(page, slots, max(len(slots), 1))


def _page_keys(page: Page, slots: list[int]) -> Floats:
    sums, keys = np.zeros((len(slots), len(slots))), short_keys(page)
    for chunk in _chunks(page, slots):
        present, rows = np.isfinite(chunk).astype(float), chunk.shape[1]
        sums, keys = sums + (present * keys[:rows]) @ present.T, keys[rows:]
    return sums


def _page_pairs(page: Page, slots: list[int]) -> Iterator[Flags]:
    """The rows that have both columns of each pair, and then those that lack one."""
    present = np.array([np.isfinite(page.column(slot)) for slot in slots])
    return (present & own ^ lacking for lacking in (False, True) for own in present)


def _page_cells(page: Page, slots: list[int], two: Flags, means: Floats, spreads: Floats) -> Floats:
    """The rows in which i and j both stand out, those in which i does and j has a value, and i's sides."""
    counts, sides = np.zeros((2, len(slots), len(slots))), np.zeros((SIDE_SUMS, 2 * two.sum(), len(slots)))
    for chunk in _chunks(page, slots):
        present = np.isfinite(chunk).astype(float)
        out = np.where(two[:, None], chunk > means[:, None], np.abs(chunk) > 0).astype(float)
        counts += [out @ out.T, out @ present.T]
        if two.any():
            sides += side_sums(np.vstack([out[two], present[two] - out[two]]), chunk, means, spreads)
    return np.append(counts, sides)


@np.errstate(all="ignore")
def _page_influence(page: Page, slots: list[int], means: Floats, spreads: Floats) -> Floats:
    """The sums of the second and eighth powers of the standardised products."""
    sums = np.zeros((2, len(slots), len(slots)))
    for chunk in _chunks(page, slots):
        scores = np.nan_to_num((chunk - means[:, None]) / spreads[:, None], posinf=0, neginf=0)
        sums += [powers @ powers.T for powers in (np.square(scores), eighth_power(scores))]
    return sums


def compute(request: Covariance, table: Table, release: Release) -> Pairs:
    table.require_rows(f"a {request.title} matrix")
    ranked = request.method == "spearman"
    columns = table.scale_columns(request.columns, MAX_RANKED if ranked else MAX_COLUMNS)
    table.require_answer_memory(_BYTES_A_PAIR * len(columns) ** 2, "the matrix", "take fewer columns")
    rows, width = Rows.of(table, columns), len(columns)
    profile, none = rows.profile(rows.values(columns), 2), np.zeros((2, width, width))
    moments, tops = profile.moments, tops_of(profile.moments)
    slots = np.where(table.columns.text[columns], ABSENT, rows.slots[columns]).tolist()
    n, sums, squares, products = pooled(
        table.pool, rows.map(_page_sums, slots, tops) if slots else (), _empty(width)
    )
    joint, spread, both = n * products - sums * sums.T, n * squares - sums * sums, n.astype(np.int64)
    (stepped, one_step), reach = none != 0, none[0].copy()
    if ranked:
        values, kept = none[0] + np.nan, (both.diagonal() > 0) & ~moments.infinite.any(axis=0)
        if kept.any():
            pair = np.ix_(kept, kept)
            of_kept = rank_correlations(rows, columns[kept], both[pair])
            values[pair], stepped[pair], one_step[pair], reach[pair] = of_kept
    elif request.correlation:
        sizes = np.frompyfunc(root_of_ratio, 2, 1)(joint * joint, spread * spread.T).astype(float)
        values = np.where(joint < 0, -sizes, sizes)
    else:
        exponents = (tops[:, None] + tops - BITS * _DEPTH).astype(object)
        values = np.frompyfunc(ratio, 3, 1)(joint, n * (n - 1), exponents).astype(float)
    infinite = moments.infinite.any(axis=0)
    values[infinite] = values[:, infinite] = np.nan

    def keys() -> Integers:
        return sum(rows.map(_page_keys, slots, kind=rows.keyed), none[0]).astype(np.int64).ravel()

    def basis() -> Basis:
        """A column of two values splits the pair's rows, and only rows without a 0 add to a product."""
        two = (profile.levels.sizes == 2) & ~profile.levels.too_many
        pages = rows.map(_page_cells, slots, two, moments.mean, moments.std)
        own = sum(pages, np.zeros(none.size + SIDE_SUMS * 2 * two.sum() * width))
        counts, sums = np.split(pooled_floats(table.pool, own), [none.size])
        out, first = counts.reshape(none.shape).astype(np.int64)
        sides, shares = Sides(sums.reshape(SIDE_SUMS, 2, two.sum(), width)), none.copy()
        split = least_count(first, both - first) * two[:, None]
        split[two] = least_count(split[two], *sides.differing(profile.few_levels) * ~two)
        shares[:, two] = sides.shares().max(axis=1) * ~two
        corners = least_count(first - out, first.T - out, both - first - first.T + out) * np.outer(two, two)
        least = rows.fewest_people(least_count(out, split, split.T, corners).ravel())
        return Basis(least, least, np.maximum(shares, shares.swapaxes(1, 2)).reshape(2, -1))

    @np.errstate(all="ignore")
    def influence() -> tuple[Floats, Floats]:
        if ranked:
            return 1 / np.sqrt(both).ravel(), (reach / both).ravel() * rows.most_rows()
        own = sum(rows.map(_page_influence, slots, moments.mean, moments.std), none)
        second, eighth = pooled_floats(table.pool, (own + own.swapaxes(1, 2)) / 2)
        scale = (1 if request.correlation else np.outer(moments.std, moments.std)) / both
        return (np.sqrt(second) * scale).ravel(), (eighth_root(eighth) * scale).ravel() * rows.most_rows()

    alone = both.diagonal()[:, None] - both
    nearby = least_count(alone, alone.T, rows.count - both - alone - alone.T).ravel()
    people = np.array([both.ravel(), rows.count - both.ravel()])
    if table.agreed.repeats and table.limits.keyed and width:
        people = People(rows).having((2 * width, width), _page_pairs, slots).reshape(2, -1)
        nearby = rows.fewest_people(nearby)
    counts = release.counts(rows, Counts(both.ravel(), rows.count, keys, people, nearby))[0]
    pairs = np.indices((width, width)).reshape(2, -1)
    found = Estimates(values.ravel(), people[0], rows, counts, profile, columns, pairs, basis, influence)
    figures = release.estimates(replace(found, ranked=ranked))
    figures = figures.round(stepped.ravel(), figures.values).withhold(one_step.ravel(), ONE_STEP)
    return Pairs(
        columns=[table.columns.names[column] for column in columns.tolist()],
        figures=figures.reshape(width, width),
        rows=counts.where(~figures.withheld, figures).reshape(width, width),
    )
