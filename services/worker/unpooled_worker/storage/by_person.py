"""Brings each person's rows together, in the source's order, so that views and counts go page by page."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import numpy as np

from unpooled_worker.disk import storing
from unpooled_worker.sources import Block, Contents
from unpooled_worker.sources.blocks import rows_of, stacked
from unpooled_worker.sources.model import Known

from .arrow_pages import block_of, page_of
from .building import Emit, Fill
from .page_files import fetch, write
from .scratch import scratch

_PAGES_AT_ONCE = 2


def sorted_block(block: Block) -> Block:
    assert block.persons is not None
    in_order = (block.persons[1:] >= block.persons[:-1]).all()
    return block if in_order else rows_of(block, np.argsort(block.persons, kind="stable"))


def in_whole_people(fill: Fill) -> Fill:
    """For blocks that come in the order of their people: no person is left in two of them."""

    def whole(emit: Emit, known: Known) -> Contents:
        held: list[Block] = []
        last = 0

        def add(block: Block) -> None:
            nonlocal last
            if block.persons is None:
                return emit(block)
            before, last = last, int(block.persons[-1])
            if held:  # the last person of the block before may go on in this one
                stop = int(block.persons.searchsorted(before, "right"))
                held.extend([rows_of(block, slice(0, stop))] if stop else [])
                if stop == block.rows:
                    return None
                flush()
                block = rows_of(block, slice(stop, block.rows))
            return held.append(block)

        def flush() -> None:
            emit(stacked(held) if len(held) > 1 else held[0])
            held.clear()

        contents = fill(add, known)
        if held:
            flush()
        return contents

    return whole


def by_person(fill: Fill, folder: Path, check: Callable[[], None]) -> Fill:
    """Sorts each block, and merges them range by range. People's numbers are spread evenly."""

    def merged(emit: Emit, known: Known) -> Contents:
        paths: list[Path] = []
        size = 1

        def spill(block: Block) -> None:
            nonlocal size
            paths.append(runs / str(len(paths)))
            size = max(size, block.rows)
            with storing():
                write(paths[-1], page_of(sorted_block(block), 0))

        with ExitStack() as stack:
            with storing():
                runs = stack.enter_context(scratch(folder))
            contents = fill(spill, known)
            blocks = [block_of(fetch(path, keep=False)) for path in paths]
            ranges = math.ceil(len(blocks) / _PAGES_AT_ONCE)
            edges = np.array([(at << 64) // ranges - (1 << 63) for at in range(ranges)], np.int64)
            cuts = [[*block.persons.searchsorted(edges), block.rows] for block in blocks]  # type: ignore[union-attr]
            for starts, stops in pairwise(zip(*cuts, strict=True)):
                check()
                whole = sorted_block(
                    stacked([*map(rows_of, blocks, map(slice, starts, stops, strict=False), strict=False)])
                )
                pages = math.ceil(whole.rows / size)
                for at in range(pages):
                    emit(rows_of(whole, slice(at * whole.rows // pages, (at + 1) * whole.rows // pages)))
        return contents

    return in_whole_people(merged)
