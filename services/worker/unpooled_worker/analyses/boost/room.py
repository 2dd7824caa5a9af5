"""How many histograms fit the memory. A run that cannot fit is refused as soon as that shows."""

import numpy as np
from numpy.typing import NDArray

from unpooled.analyses.boost import Boost
from unpooled.protocol.errors import LimitError
from unpooled_worker.arrays import Integers, owners
from unpooled_worker.pages import Page

from .plan import Plan

_SPARE_HISTOGRAMS = 12  # for each node in hand: those of the pages in flight, and the words on the wire
_SURE_SHARE = 0.75  # tied values and the least size of a bin leave fewer cuts than a sample suggests
_SAMPLE_SHARE = 32  # the sample has one value for so many bytes of the memory


def lanes(plan: Plan) -> int:
    return 3 if plan.least > 1 else 2


def _bytes_a_cell(request: Boost, plan: Plan) -> int:
    """Half the memory is for histograms. Each level above the nodes in hand holds two for each of them."""
    return 2 * 8 * lanes(plan) * (2 * request.max_depth + _SPARE_HISTOGRAMS)


def _most_bins(request: Boost, plan: Plan) -> int:
    return min(request.max_bin, plan.readings[0][0].count // (plan.least or 1))


def _too_many(request: Boost, plan: Plan, cells: int, extent: str) -> LimitError:
    return LimitError(
        f"histograms of {extent}{cells:,} bins need a FEDERATED_MEMORY_LIMIT of "
        f"{cells * _bytes_a_cell(request, plan) // 10**6 + 1}MB at every party; "
        "raise it, or lower max_bin, max_depth or the number of columns"
    )


def nodes_at_once(request: Boost, plan: Plan, cells: int) -> int:
    if not (nodes := plan.memory // (cells * _bytes_a_cell(request, plan))):
        raise _too_many(request, plan, cells, "")
    return nodes


def require_room(request: Boost, plan: Plan, cuts: int) -> None:
    """For at least so many cuts."""
    if (cuts + 2 * (width := len(plan.features))) * _bytes_a_cell(request, plan) > plan.memory:
        raise _too_many(request, plan, width * (_most_bins(request, plan) + 2), "up to ")


def _spread_rows(page: Page, slots: Integers, count: int) -> NDArray[np.float32]:
    kept = np.diff(np.arange(page.rows + 1) * min(count, page.rows) // page.rows) > 0
    arrays = page.subset(slots, kept)
    with np.errstate(over="ignore"):
        values = arrays["values"].astype(np.float32)
    if not page.sparse:
        return values
    dense = np.zeros((len(slots), np.count_nonzero(kept)), np.float32)
    dense[owners(arrays["starts"]), arrays["indices"]] = values
    return dense


def foreseen_cuts(request: Boost, plan: Plan) -> int:
    """Before the long search, from a sample of the rows and columns. It errs low.

    Cuts are quantiles, so a party's values get them in proportion to its rows. Weights could undo that.
    """
    (rows, reading), most = plan.readings[0], _most_bins(request, plan)
    fits = len(plan.features) * (most + 2) * _bytes_a_cell(request, plan) <= plan.memory
    if fits or not most or request.weights:
        return 0
    slots = reading.features.slots
    slots = slots[:: -(-len(slots) * most * _SAMPLE_SHARE // plan.memory)]
    parts = [np.zeros((len(slots), 0), np.float32)]
    for part in rows.map(_spread_rows, slots, most):
        if sum(each.shape[1] for each in parts) + part.shape[1] > most:
            break
        parts.append(part)
    sample = np.sort(np.hstack(parts))
    own = ((sample[:, 1:] > sample[:, :-1]).sum(axis=1) - 1).clip(0).sum()
    return int(rows.table.pool.sum(np.array([own * rows.own // rows.count]))[0] * _SURE_SHARE)
