"""The cells that `where` and `by` cut the pooled rows into, and the groups that those cells make up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from unpooled.protocol.errors import LimitError, PolicyError, UsageError
from unpooled.protocol.terms import MAX_GROUPS, PARTY, Label, Term
from unpooled_worker.aggregates.sorted_scan import Integers
from unpooled_worker.aggregates.values import ColumnValues
from unpooled_worker.disclosure.columns import Flags

from .factors import Factor, factor, require_rows, too_few
from .partition import Partition
from .schema import listed
from .table import Job

MAX_CELLS = 100_000
MAX_BAGS = 50_000
OWN_FIGURES = "it would show one party's own figures, which needs that party's permission (per_party)"
LACKED = f"one party has no values, so with the figures of all rows {OWN_FIGURES}"


def held_alone(own: Integers, pooled: Integers) -> Flags:
    return np.asarray((own == pooled) & (own > 0))


def leaves_party_out(job: Job, own_kept: Integers | int, own_left: Integers | int, left: Integers) -> Flags:
    """Whether the rows left out are this party's, and few others'. The rest then gives its own figures."""
    return np.asarray((own_kept == 0) & (own_left > 0) & (left - own_left < max(job.rules.min_count, 1)))


def _marks_party(own: Integers, pooled: Integers) -> bool:
    """Given a column's counts with missing last: whether it is constant here, or has a level only here."""
    constant = own.any() and (own[:-1] > 0).sum() < min(2, int((pooled[:-1] > 0).sum()))
    return bool(constant or held_alone(own, pooled)[:-1].any())


def objected(job: Job, marked: Sequence[bool] | Flags) -> Flags:
    """For each flag, whether a party raises it that has not allowed its own figures to be shown."""
    if job.rules.per_party or len(job.data.agreed.parties) == 1:
        return np.zeros(len(marked), np.bool_)
    return job.pool.any(np.array(marked, np.bool_) & (not job.data.agreed.per_party))


@dataclass(frozen=True)
class Grouping:
    job: Job
    cells: Partition  # only those with rows
    own: Integers  # this party's rows in each cell
    sizes: Integers  # the pooled rows
    group_of: Integers  # for each cell, or -1
    crossed: bool  # the cells come from more than one column
    titles: list[str]
    keys: list[tuple[Label, ...]]

    @classmethod
    def of(cls, job: Job, where: Sequence[Term], by: Sequence[Term], required: Sequence[int] = ()) -> Self:
        """Refuses cells that the rules do not allow. A row that lacks a value of `by` is in no group."""
        require_rows(job, "picking or grouping rows")
        factors = [factor(job, term) for term in (*where, *by)]
        shape, names = [f.coder.size for f in factors], [*dict.fromkeys(repr(f.name) for f in factors)]
        if (count := math.prod(shape)) > MAX_CELLS:
            raise LimitError(f"{listed(names)} have more combinations than the limit of {MAX_CELLS:,}")
        every = Partition([f.coder for f in factors], required, np.arange(count), count)
        own = every.count(job)[:, 0]
        sizes = job.pool.sum(own)
        if ((sizes > 0) & (sizes < job.rules.min_count)).any():
            raise too_few(job, listed(names))

        occupied = np.flatnonzero(sizes)
        own, sizes, codes = own[occupied], sizes[occupied], np.unravel_index(occupied, shape)
        labels, ranks = zip(*map(_ranks, factors, codes), strict=True)
        for found, its_codes in zip(factors, codes, strict=True):
            _check_labels(found, its_codes)
        kept = np.ones(len(occupied), np.bool_)
        for at, (its_labels, rank) in enumerate(zip(labels, ranks, strict=True)):
            kept &= np.array([*(at >= len(where) or label == "yes" for label in its_labels), False])[rank]
        rows = np.array([kept, *ranks[len(where) :]]).T[kept]
        distinct, groups = np.unique(rows, axis=0, return_inverse=True)
        if len(distinct) > MAX_GROUPS:
            raise LimitError(f"{listed(names)} make more groups than the limit of {MAX_GROUPS:,}")
        group_of, cell_of = np.full(len(kept), -1), np.full(count, -1)
        group_of[kept], cell_of[occupied] = groups, np.arange(len(kept))
        keys = [
            tuple(its[at] for its, at in zip(labels[len(where) :], row[1:], strict=True)) for row in distinct
        ]
        titles = [found.term.title(found.name) for found in factors[len(where) :]]
        if by and not keys:
            raise UsageError(f"no row meets the conditions and has a value in {listed(names)}")

        marked = [
            found.name == PARTY
            or any(
                _marks_party(*(np.bincount(key, part, size) for part in (own, sizes)))
                for key, size in ((code, found.coder.size), (rank, len(its_labels) + 1))
            )
            for found, code, rank, its_labels in zip(factors, codes, ranks, labels, strict=True)
        ]
        # A cell that is not asked for follows from the others and their margin.
        stated = np.all([code < size - 1 for code, size in zip(codes, shape, strict=True)], axis=0)
        marked.append(bool(held_alone(own, sizes)[stated].any()))
        for at in np.flatnonzero(objected(job, marked)).tolist():
            if at == len(factors) and len(names) > 1:
                raise PolicyError(f"{listed(names)}: a combination is at one party alone: {OWN_FIGURES}")
            culprit = repr(factors[at].name) if at < len(factors) else listed(names)
            if culprit == repr(PARTY):
                raise PolicyError(f"{PARTY}: {OWN_FIGURES}")
            raise PolicyError(
                f"{culprit} is constant within a party, or has a level at one alone: {OWN_FIGURES}"
            )
        return cls(
            job, every.merged(cell_of, len(kept)), own, sizes, group_of, len(names) > 1, titles, keys or [()]
        )

    def per_group(self, counts: Integers) -> Integers:
        """From counts with a row for each cell."""
        totals = np.zeros((len(self.keys) + 1, *counts.shape[1:]), np.int64)
        np.add.at(totals, self.group_of, counts)
        return totals[:-1]

    def share(self, block: Flags) -> tuple[Flags, Flags]:
        """For each group, whether it holds some of these cells, and whether all of them."""
        held = self.per_group(block.astype(np.int64))
        return held > 0, held == block.sum()

    def widened(self, block: Flags, counts: Integers) -> Flags:
        """With the smallest other cell. Crossed cells all go, or their margins would show a part."""
        others, wider = np.flatnonzero(~block & (counts > 0)), block.copy()
        wider[others if self.crossed else others[np.argsort(counts[others], kind="stable")[:1]]] = True
        return wider

    def rare_block(self, table: Integers, undivided: bool = False) -> tuple[Flags, Flags]:
        """For counts by cell and level: the cells to keep together, and the groups to withhold."""

        def rare(counts: Integers) -> Flags:
            return np.asarray(((counts > 0) & (counts < self.job.rules.min_count)).any(axis=-1))

        block, counts = rare(table), table.sum(axis=1)
        if block.any() and (self.crossed or undivided):
            block = counts > 0
        while (unsafe := rare(table[block].sum(axis=0))) and block.sum() < np.count_nonzero(counts):
            block = self.widened(block, counts)
        some, whole = self.share(block)
        return block, some & (unsafe | ~whole)

    def bags(self, columns: Integers, part_of: Integers, parts: int) -> ColumnValues:
        """The columns' values in each of some unions of cells."""
        if parts > 1 and parts * len(columns) > MAX_BAGS:
            raise LimitError(
                f"{parts:,} groups times {len(columns):,} columns is past the limit of {MAX_BAGS:,}"
            )
        rows = np.bincount(part_of + 1, self.own, parts + 1)[1:].astype(np.int64)
        return self.cells.merged(part_of, parts).bags(self.job, columns, rows)


def _ranks(found: Factor, codes: Integers) -> tuple[list[Label], Integers]:
    """The term's groups in order, and each cell's place among them. Missing comes after the last."""
    groups = [found.term.group(value) for value in found.values]
    order = {group: place for place, group in enumerate(sorted(set(groups)))}
    return [label for _, label in order], np.array([*(order[group] for group in groups), len(order)])[codes]


def _check_labels(found: Factor, codes: Integers) -> None:
    """A misspelt label would otherwise pick no rows, unnoticed."""
    present = {[*found.values, None][code] for code in np.unique(codes).tolist()}
    for place, label in enumerate(found.term.levels or (), 1):
        if isinstance(label, str) and label not in present:
            raise UsageError(
                f"label {place} of the condition on {found.name!r} is in no row; check its spelling"
            )
