"""Multiple imputation by chained equations. The models are pooled, and the draws stay at the parties.

A number is drawn from a Bayesian linear regression. A level is drawn from a logistic regression for each
level against those after it. All the chains share their rounds.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from unpooled.protocol.errors import DataError, LimitError
from unpooled_worker.aggregates.products import Cutter, Sums, pooled, top_of
from unpooled_worker.arrays import Floats, Integers
from unpooled_worker.hashing import hashed
from unpooled_worker.pages import Page
from unpooled_worker.tables.row_keys import Words

from .algebra import units
from .cells import two_values
from .design import Design
from .kernels import add_linear, exps
from .matrix import DesignMatrix

SWEEPS = 5
_DIGITS, _BLOCK, _MAX_FEATURES = 3, 4096, 200
_FIRST_STEPS, _LATER_STEPS = 8, 2  # of Newton's method
_RIDGE, _PRIOR = 1e-8, 0.1  # the second keeps a level that is predicted perfectly from having no estimate


def _page_values(page: Page, matrix: DesignMatrix, personal: bool) -> tuple[Floats, Words]:
    values = np.hstack([own[1:] for _, own in matrix.values(page)])
    return values, hashed(page.arrays["keys"], page.persons * personal)


def _identities(keys: Words, party: int | None) -> Words:
    """Rows that are alike need draws of their own.

    Unless they are one person's, other parties may have more.
    """
    order = np.argsort(keys, kind="stable")
    first, end = (keys[order].searchsorted(keys[order], side) for side in ("left", "right"))
    found = np.empty_like(keys)
    found[order] = hashed(keys[order], np.arange(len(keys)) - first, (end - first > 1) * (party or 0))
    return found


def _uniform(*keys: object) -> Floats:
    return np.asarray(((hashed(*keys) >> 11) + 0.5) / 2**53)


@dataclass
class _Variable:
    place: int
    features: slice
    values: Floats  # what each level stands for; for a number, its mean and spread
    levelled: bool
    missing: Integers  # this party's rows
    drawn: Floats  # by chain: the level or the standardised number in each of those
    known: Floats  # the same in every row

    def as_features(self, found: Floats) -> Floats:
        return np.asarray(
            found == np.arange(1, len(self.values))[:, None] if self.levelled else found[None], float
        )


class _Chains:
    def __init__(self, design: Design, count: int, seed: int) -> None:
        rows, profile, self._design, self._count, self._seed = (
            design.rows,
            design.profile,
            design,
            count,
            seed,
        )
        places = [at for at in range(len(design.matrix.slots)) if at != design.matrix.weights]
        width = 1 + sum(len(design.codings[at].present) - 1 if at in design.codings else 1 for at in places)
        if width > _MAX_FEATURES:
            raise LimitError(f"the imputation would have {width} terms, past the limit of {_MAX_FEATURES}")
        rows.table.require_memory(8 * rows.own * (3 * width + count), "imputing", "take fewer terms")
        personal = bool(rows.table.shard.person)
        pages = [*rows.map(_page_values, design.matrix, personal, kind=rows.keyed)]
        values = np.hstack([np.zeros((len(design.matrix.slots), 0)), *(own for own, _ in pages)])
        keys = np.concatenate([np.zeros(0, np.uint64), *(own for _, own in pages)])
        self._rows = _identities(keys, None if personal else rows.table.pool.group.rank + 1)
        self._features, self.incomplete, first = np.ones((width, rows.own)), list[_Variable](), 1
        two, (lows, gaps) = (profile.levels.sizes == 2) & ~profile.levels.too_many, two_values(profile)
        for at in places:
            if coding := design.codings.get(at):
                stands, gone = np.array(coding.present, float), int(coding.rows[-1])
                known = np.where(values[at] == len(coding.rows) - 1, np.nan, stands.searchsorted(values[at]))
            else:
                run = design.runs[at]
                stands, gone = (
                    np.array([profile.moments.mean[run], np.nan_to_num(profile.moments.std[run]) or 1]),
                    profile.missing[run],
                )
                known = (values[at] - stands[0]) / stands[1]
                if two[run]:
                    stands, known = np.round([lows[run], lows[run] + gaps[run]], 12), np.heaviside(known, 0)
            levelled, missing = bool(coding or two[run]), np.flatnonzero(np.isnan(known))
            own = slice(first, first := first + (len(stands) - 1 if levelled else 1))
            variable = _Variable(at, own, stands, levelled, missing, np.zeros((count, len(missing))), known)
            self._features[own] = variable.as_features(np.nan_to_num(known))
            if gone and rows.count - gone < max(width + 2, rows.table.limits.min_people):
                raise DataError(
                    f"too few rows have a value of {design.title(at)!r} to impute the others from"
                )
            self.incomplete += [variable] * bool(gone)
        self._top = max(top_of(rows.count) + 3, 12)
        self._estimates: dict[int, Floats] = {}

    def _of_chain(self, chain: int, variable: _Variable) -> Floats:
        """The other variables' features."""
        for each in self.incomplete:
            self._features[each.features, each.missing] = each.as_features(each.drawn[chain])
        return np.delete(self._features, variable.features, axis=0)

    def _pooled(self, matrices: Iterator[Floats], count: int, size: int) -> Floats:
        """Each one's cross products. They are exact, so it is of no account where a row is."""
        tops, own = np.full(size, self._top), []
        cut, bound = Cutter(tops, _DIGITS), 2.0 ** (self._top - 1)
        for matrix in matrices:
            self._design.rows.watch("imputing", None)
            sums = Sums(2 * _DIGITS, size, size)
            for start in range(0, matrix.shape[1], _BLOCK):
                sums.add_squares(
                    cut(np.ascontiguousarray(matrix[:, start : start + _BLOCK].clip(-bound, bound)))
                )
            own.append(sums.fixed())
        found = pooled(
            self._design.rows.table.pool, [own], [Sums(2 * _DIGITS, size, size) for _ in range(count)]
        )
        return np.asarray(np.array(found, float) * float(units(tops[:1], _DIGITS)[0]) ** 2)

    def _drawn_estimates(self, estimates: Floats, information: Floats, *keys: int) -> Floats:
        noise = special.ndtri(_uniform(self._seed, *keys, np.arange(len(estimates))))
        return np.asarray(estimates + np.linalg.solve(np.linalg.cholesky(information).T, noise))

    def impute_numbers(self, variable: _Variable, sweep: int) -> None:
        seen, size = ~np.isnan(variable.known), len(self._features)
        matrices = (
            np.vstack([self._of_chain(chain, variable), variable.known])[:, seen]
            for chain in range(self._count)
        )
        for chain, gram in enumerate(self._pooled(matrices, self._count, size)):
            keys, rows = (variable.place, sweep, chain), gram[0, 0]
            information = gram[:-1, :-1] + _RIDGE * rows * np.eye(size - 1)
            # What is constant where the value is known, such as a mark that it is missing, tells nothing.
            constant = gram.diagonal()[1:-1] - gram[0, 1:-1] ** 2 / rows < 1e-9 * rows
            information += np.diag(np.append(0, constant * 1e12 * rows))
            estimates = np.linalg.solve(information, gram[-1, :-1])
            squares = max(gram[-1, -1] - estimates @ gram[-1, :-1], _RIDGE)
            variance = squares / (
                2 * special.gammaincinv((rows - size + 1) / 2, _uniform(self._seed, *keys)[0])
            )
            beta = self._drawn_estimates(estimates, information / variance, *keys)
            noise = special.ndtri(_uniform(self._seed, *keys, self._rows[variable.missing]))
            variable.drawn[chain] = (
                _linear(self._of_chain(chain, variable)[:, variable.missing], beta)
                + np.sqrt(variance) * noise
            )

    def impute_levels(self, variable: _Variable, sweep: int) -> None:
        stages = len(variable.values) - 1
        size = len(self._features) - stages
        estimates = self._estimates.setdefault(variable.place, np.zeros((self._count, stages, size)))

        def matrices() -> Iterator[Floats]:
            for chain in range(self._count):
                every = self._of_chain(chain, variable)
                for stage, beta in enumerate(estimates[chain]):
                    x = every[:, left := variable.known >= stage]
                    root = np.sqrt((chance := _chance(x, beta)) * (1 - chance))
                    yield np.vstack([x * root, ((variable.known[left] == stage) - chance) / root])

        for _ in range(_LATER_STEPS if sweep else _FIRST_STEPS):
            grams = self._pooled(matrices(), self._count * stages, size + 1).reshape(
                self._count, stages, size + 1, -1
            )
            information = grams[..., :-1, :-1] + _PRIOR * np.eye(size)
            steps = np.linalg.solve(information, (grams[..., -1, :-1] - _PRIOR * estimates)[..., None])[
                ..., 0
            ]
            estimates += steps / np.maximum(np.abs(steps).max(axis=-1, keepdims=True) / 2, 1)
        for chain in range(self._count):
            x, drawn = (
                self._of_chain(chain, variable)[:, variable.missing],
                np.full(len(variable.missing), stages),
            )
            for stage in reversed(range(stages)):
                keys = variable.place, sweep, chain, stage
                beta = self._drawn_estimates(estimates[chain, stage], information[chain, stage], *keys)
                drawn[_uniform(self._seed, *keys, self._rows[variable.missing]) < _chance(x, beta)] = stage
            variable.drawn[chain] = drawn


def _linear(features: Floats, beta: Floats) -> Floats:
    eta = np.zeros(features.shape[1])
    add_linear(np.ascontiguousarray(features), np.zeros(len(beta)), np.ascontiguousarray(beta), eta)
    return eta


def _chance(features: Floats, beta: Floats) -> Floats:
    return np.asarray(1 / (1 + exps(-_linear(features, beta).clip(-14, 14))))


def imputed(design: Design, count: int, seed: int) -> list[Design]:
    """With nothing missing, there is only the design itself."""
    chains = _Chains(design, count, seed)
    for sweep in range(SWEEPS if len(chains.incomplete) > 1 else 1):
        for variable in chains.incomplete:
            (chains.impute_levels if variable.levelled else chains.impute_numbers)(variable, sweep)

    def completed(chain: int) -> Design:
        values = {
            v.place: (
                v.missing,
                v.values[v.drawn[chain].astype(int)]
                if v.levelled
                else v.values[0] + v.values[1] * v.drawn[chain],
            )
            for v in chains.incomplete
        }
        return replace(design, matrix=replace(design.matrix, imputed=values))

    return [*map(completed, range(count))] if chains.incomplete else [design]
