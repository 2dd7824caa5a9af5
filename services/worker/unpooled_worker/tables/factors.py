"""A term's column as a few cells that mean the same at every party."""

import math
from dataclasses import dataclass, replace

import numpy as np

from unpooled.protocol.errors import LimitError, PolicyError, UsageError
from unpooled.protocol.terms import MAX_GROUPS, PARTY, Label, Term
from unpooled_worker.aggregates.levels import Levels, count_levels
from unpooled_worker.aggregates.profile import Profile
from unpooled_worker.aggregates.values import ColumnValues
from unpooled_worker.sources.source import name_key

from .partition import Coder
from .schema import ABSENT
from .table import Job

TRUTH: dict[Label, Label] = {"false": 0, "true": 1}


@dataclass(frozen=True)
class Factor:
    name: str
    term: Term
    coder: Coder
    values: list[Label | None]  # one that stands for each code but the last; None for "any other"


def require_rows(job: Job, what: str) -> None:
    if (split := job.data.agreed.split) != "rows":
        raise UsageError(f"{what} needs data that is split by rows, and this is split by {split}")


def column_of(job: Job, name: str) -> int:
    found = job.data.agreed.columns.find([name])
    job.data.require_open(found)
    return int(found[0])


def too_few(job: Job, names: str) -> PolicyError:
    return PolicyError(
        f"{names}: a level or a combination of levels, counting missing as one, has fewer than "
        f"{job.rules.min_count} rows (min_count); use other columns, or bins that the parties declare"
    )


def level_coder(levels: Levels, at: int) -> Coder:
    """Codes a bag's values in the order of its pooled levels."""
    start, stop = levels.starts[at : at + 2].tolist()
    own = slice(*levels.own[0].searchsorted([at, at + 1]))
    keys, codes = levels.own[1, own].view(np.float64), levels.own_levels[own] - start
    return Coder.listing(int(levels.bags.slots[at]), stop - start + 1, keys, codes)


def factor(job: Job, term: Term) -> Factor:
    """Under a minimum count the cells do not depend on the term's values, so that those probe for nothing."""
    agreed, rules = job.data.agreed, job.rules
    is_party = term.column == PARTY
    column = -1 if is_party else column_of(job, term.column)
    name = PARTY if is_party else agreed.columns.names[column]
    text = is_party or agreed.columns.text[column]
    if text and (term.range or term.edges):
        raise UsageError(f"the column {name!r} holds text, so it has no ranges or bins")
    if term.levels:
        held = [_as_held(value, text, name) for value in term.levels]
        if text and not is_party and any(map(_is_capitalised_truth, held)):
            # A file's truth values are read in lower case, unless its column is stated as text.
            as_written = any(map(_is_capitalised_truth, agreed.labels[column] or ()))
            if not job.pool.any(np.array([as_written]))[0]:
                held = [str(value).lower() if _is_capitalised_truth(value) else value for value in held]
        term = term.model_copy(update={"levels": tuple(held)})
    slot, guarded = int(agreed.slots[column]), rules.min_count > 1
    declared = (rules.bins or {}).get(name_key(name)) if guarded and not text else None

    values: list[Label | None]
    if is_party:
        own = Coder.listing(ABSENT, len(agreed.parties) + 1, [], [], job.pool.group.rank)
        coder, values = own, [*agreed.parties]
    elif declared or (not guarded and (term.range or term.edges)):
        if declared and (term.levels or not set(term.cuts) <= set(declared)):
            edges = ", ".join(f"{edge:g}" for edge in declared)
            raise PolicyError(
                f"the policy lets {name!r} be cut only at {edges}, as in low <= x < high (bins)"
            )
        term = term.model_copy(update={"edges": declared}) if term.is_plain else term
        cuts = declared or term.cuts
        coder, values = Coder(slot, len(cuts) + 2, np.array(cuts, float)), [-math.inf, *cuts]
    elif term.levels and not guarded and rules.max_levels > MAX_GROUPS:
        values = [*dict.fromkeys(term.levels), None]
        coder = _matching(job, column, name, values[:-1])
    else:
        coder, values = _levels(job, column, name)
    return Factor(name, term, coder, values)


def _is_capitalised_truth(label: Label) -> bool:
    return label not in TRUTH and str(label).lower() in TRUTH


def _as_held(value: Label, text: bool, name: str) -> Label:
    try:
        return str(value) if text else float(TRUTH.get(str(value).lower(), value)) + 0.0
    except (ValueError, OverflowError):
        raise UsageError(f"the column {name!r} holds numbers, and its condition does not") from None


def _matching(job: Job, column: int, name: str, wanted: list[Label | None]) -> Coder:
    """For a condition on a column that may have any number of levels."""
    agreed = job.data.agreed
    codes = {value: code for code, value in enumerate(wanted)}
    if agreed.columns.text[column]:
        labels = agreed.labels[column]
        if job.pool.any(np.array([labels is None]))[0]:
            raise LimitError(f"the column {name!r} has too many labels for a condition")
        codes = {key: codes[label] for key, label in enumerate(labels or ()) if label in codes}
    return Coder.listing(int(agreed.slots[column]), len(wanted) + 2, [*codes], [*codes.values()], len(wanted))


def _levels(job: Job, column: int, name: str) -> tuple[Coder, list[Label | None]]:
    bags, limit = ColumnValues.of(job.data, np.array([column])), min(job.rules.max_levels, MAX_GROUPS)
    levels = count_levels(bags, job.pool, Profile(bags, job.pool, 0).own_zeros, np.array([limit]))
    if levels.too_many[0] and limit == MAX_GROUPS:
        raise LimitError(f"the column {name!r} has more levels than the limit of {limit:,}; cut it into bins")
    if levels.too_many[0]:
        raise PolicyError(
            f"the column {name!r} has over {limit} levels (max_levels), so it is not categorical; "
            "the parties can declare bins for it (bins)"
        )
    if (levels.counts < job.rules.min_count).any():
        raise too_few(job, repr(name))
    labels = levels.reveal(np.ones(len(levels.counts), np.bool_))
    order: list[int] = sorted(labels, key=labels.__getitem__)
    coder = level_coder(levels, 0)
    codes = np.append(np.argsort(order), 0).astype(np.int64)[coder.codes]
    return replace(coder, codes=codes), [labels[level] for level in order]
