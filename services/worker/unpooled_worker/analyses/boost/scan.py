"""Work on one gradient index page: moving its rows down the trees, and adding them into histograms."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from unpooled.compiled import inline, kernel
from unpooled_worker.arrays import Integers
from unpooled_worker.pages import Page

from .scratch import Scratch


class Routes(NamedTuple):
    """A row goes from a node to `left + sides[offset + its bin of the feature]`. A leaf leads to itself."""

    links: NDArray[np.uint32]  # (nodes, 3): feature, offset, left
    sides: NDArray[np.uint8]
    starts: Integers  # each feature's first cell
    zeros: Integers  # each feature's bin for 0


def _pair_adder(context: Any, array: Any, at: Any, first: Any, second: Any) -> Any:
    """array[at] += first and array[at + 1] += second as one vector, which numba would not make of them."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(ir.IntType(64), 2)
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        place = builder.bitcast(builder.gep(data, [arguments[1]]), vector.as_pointer())
        pair = ir.Constant(vector, None)
        for lane in range(2):
            pair = builder.insert_element(pair, arguments[2 + lane], ir.IntType(32)(lane))
        builder.store(builder.add(builder.load(place, typ=vector, align=8), pair), place, align=8)

    return types.void(array, types.int64, types.int64, types.int64), generate


_add_pair: Any = intrinsic(_pair_adder)


def _by_size(function: Any, others: str) -> dict[int, Any]:
    """Kernels whose first argument is a dense page's bins, of one byte each or of two."""
    return {size: kernel(f"u{size}[::] {others}")(function) for size in (1, 2)}


def _route_dense(bins: Any, links: Any, sides: Any, nodes: Any) -> None:
    for row in range(len(nodes)):
        node = np.uint32(nodes[row])
        nodes[row] = links[node, 2] + sides[links[node, 1] + bins[links[node, 0], row]]


@kernel("u4[:] i8[:] u4[::] u1[:] i8[:] i8[:] !i4[:]")
def _route_sparse(cells: Any, rows: Any, links: Any, sides: Any, starts: Any, zeros: Any, nodes: Any) -> None:
    for row in range(len(nodes)):
        node = nodes[row]
        feature, at, end = links[node, 0], rows[row], rows[row + 1]
        while at < end:
            middle = (at + end) // 2
            at, end = (middle + 1, end) if cells[middle] < starts[feature] else (at, middle)
        stored = at < rows[row + 1] and cells[at] < starts[feature + 1]
        own = cells[at] - starts[feature] if stored else zeros[feature]
        nodes[row] = links[node, 2] + sides[links[node, 1] + own]


def _route(page: Page, routes: Routes, nodes: NDArray[np.int32]) -> None:
    if page.sparse:
        _route_sparse(page.arrays["indices"], page.arrays["starts"], *routes, nodes)
    else:
        bins = page.arrays["bins"]
        _ROUTE_DENSE[bins.itemsize](bins, routes.links, routes.sides, nodes)


@kernel("i4[:] i4[:] !u4[:] !i8[:]")
def _group(nodes: Any, places: Any, members: Any, ends: Any) -> None:
    """The rows of each node that has a place, together: one histogram at a time stays in the cache."""
    chosen, count = np.empty(len(nodes) + 1, np.uint32), np.uint64(0)
    for row in range(len(nodes)):
        chosen[count] = row
        count += np.uint64(places[np.uint32(nodes[row])] >= 0)
    if len(ends) == 1:
        for at in range(count):
            members[at] = chosen[at]
        ends[0] = count
        return
    for row in chosen[:count]:
        ends[np.uint32(places[np.uint32(nodes[row])])] += 1
    ends[:] = np.cumsum(ends) - ends
    for row in chosen[:count]:
        place = np.uint32(places[np.uint32(nodes[row])])
        members[np.uint64(ends[place])] = row
        ends[place] += 1


@inline
def _add_row(cells: Any, lanes: int, cell: int, first: int, second: int) -> None:
    """`cells` is flat."""
    _add_pair(cells, lanes * np.int64(cell), first, second)
    if lanes == 3:
        cells[np.uint64(3 * cell + 2)] += second > 0


@inline
def _add_four(into: Any, lanes: int, bins: Any, members: Any, pairs: Any) -> None:
    for at in range(len(members)):
        row, first, second = members[at], pairs[at, 0], pairs[at, 1]
        _add_row(into[0], lanes, bins[0][row], first, second)
        _add_row(into[1], lanes, bins[1][row], first, second)
        _add_row(into[2], lanes, bins[2][row], first, second)
        _add_row(into[3], lanes, bins[3][row], first, second)


@inline
def _add_totals(histogram: Any, gradients: Any, members: Any) -> None:
    first = second = count = 0
    for row in members:
        first, second = first + gradients[row, 0], second + gradients[row, 1]
        count += gradients[row, 1] > 0
    for lane, total in enumerate((first, second, count)):
        if lane < histogram.shape[1]:
            histogram[-1, lane] += total


def _add_dense(bins: Any, starts: Any, gradients: Any, members: Any, ends: Any, histograms: Any) -> None:
    """Four features at a time: their cells fit the first cache, and share the loading of each row."""
    lanes, last = histograms.shape[2], len(bins) - 1
    pairs, spare = np.empty((ends[-1], 2), np.int64), np.zeros((starts[-1] - starts[last]) * lanes, np.int64)
    for at in range(len(pairs)):
        pairs[at, 0], pairs[at, 1] = gradients[members[at], 0], gradients[members[at], 1]
    for at in range(0, len(bins), 4):
        four = bins[at], bins[min(at + 1, last)], bins[min(at + 2, last)], bins[min(at + 3, last)]
        for place in range(len(ends)):
            own, cells = slice(ends[place - 1] if place else 0, ends[place]), histograms[place].reshape(-1)
            if not at:
                _add_totals(histograms[place], gradients, members[own])
            into = (
                cells[starts[at] * lanes :],
                cells[starts[at + 1] * lanes :] if at + 1 <= last else spare,
                cells[starts[at + 2] * lanes :] if at + 2 <= last else spare,
                cells[starts[at + 3] * lanes :] if at + 3 <= last else spare,
            )
            if lanes == 2:  # as a constant, which makes the loop a quarter faster
                _add_four(into, 2, four, members[own], pairs[own])
            else:
                _add_four(into, 3, four, members[own], pairs[own])


_ROUTE_DENSE = _by_size(_route_dense, "u4[::] u1[:] !i4[:]")
_ADD_DENSE = _by_size(_add_dense, "i8[:] i8[::] u4[:] i8[:] !i8[:::]")


@kernel("u4[:] i8[:] i8[:] i8[:] i8[::] u4[:] i8[:] !i8[:::]")
def _add_sparse(
    cells: Any, rows: Any, starts: Any, zeros: Any, gradients: Any, members: Any, ends: Any, histograms: Any
) -> None:
    for place in range(len(ends)):
        histogram, own = histograms[place], members[ends[place - 1] if place else 0 : ends[place]]
        lanes, flat = histogram.shape[1], histogram.reshape(-1)
        _add_totals(histogram, gradients, own)
        for row in own:
            for at in range(rows[row], rows[row + 1]):
                _add_row(flat, lanes, cells[at], gradients[row, 0], gradients[row, 1])
        for feature in range(len(zeros) if len(own) else 0):  # what is not stored is 0
            for lane in range(lanes):
                rest = histogram[-1, lane]
                for cell in range(starts[feature], starts[feature + 1]):
                    rest -= histogram[cell, lane]
                histogram[starts[feature] + zeros[feature], lane] += rest


def accumulate(
    page: Page, scratch: Scratch, routes: Routes, wanted: Integers, trees: Integers, into: Integers | int
) -> Integers:
    """Moves the rows a step, and adds up the wanted nodes' histograms: gradient, hessian and perhaps count.

    `into` holds other pages' histograms, or is the number of lanes for new ones.
    """
    shape = len(wanted), routes.starts[-1] + 1
    histograms = np.zeros((*shape, into), np.int64) if isinstance(into, int) else into
    places, members = np.full(len(routes.links), -1, np.int32), np.empty(page.rows, np.uint32)
    places[wanted] = np.arange(len(wanted))
    with scratch.rows(page) as rows:
        for tree in set(trees.tolist()):
            ends = np.zeros(len(wanted), np.int64)
            if routes.links[tree, 2] != tree:
                _route(page, routes, rows.nodes[tree])
            _group(rows.nodes[tree], places, members, ends)
            rest = rows.gradients[tree], members, ends, histograms
            if page.sparse:
                _add_sparse(page.arrays["indices"], page.arrays["starts"], routes.starts, routes.zeros, *rest)
            else:
                bins = page.arrays["bins"]
                _ADD_DENSE[bins.itemsize](bins, routes.starts, *rest)
    return histograms


def add_leaves(
    page: Page, scratch: Scratch, routes: Routes, leaves: NDArray[np.float32], rounds: int, depth: int | None
) -> None:
    """Adds a round's trees to the margins in float32, as XGBoost does.

    With a `depth`, the rows start at the roots. Without, they are at most a step from their leaves.
    """
    with scratch.rows(page) as rows:
        for tree, nodes in enumerate(rows.nodes):
            if depth is not None:
                nodes[:] = tree
            for _ in range(1 if depth is None else depth):
                _route(page, routes, nodes)
            np.add(rows.margins[rounds % 2, tree], leaves.take(nodes), out=rows.margins[1 - rounds % 2, tree])
