"""Column pages as blocks, and as Arrow batches with real types."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from unpooled_worker.pages import Page
from unpooled_worker.sources import Block
from unpooled_worker.sources.arrays import batch_of
from unpooled_worker.sources.blocks import Decoder


def page_of(block: Block, first_row: int) -> Page:
    arrays = {name: getattr(block, name) for name in ("values", "starts", "indices", "persons")}
    if block.exact is not None:
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), block.exact.schema) as stream:
            stream.write_table(block.exact.combine_chunks())
        arrays["exact"] = np.frombuffer(sink.getvalue(), np.uint8)
    return Page(
        first_row, block.rows, {name: np.ascontiguousarray(a) for name, a in arrays.items() if a is not None}
    )


def _exact(page: Page) -> Any:
    return (
        pa.ipc.open_stream(pa.py_buffer(page.arrays["exact"])).read_all() if "exact" in page.arrays else None
    )


def block_of(page: Page) -> Block:
    """Of a dense page."""
    return Block(page.rows, page.arrays["values"], exact=_exact(page), persons=page.arrays.get("persons"))


def batches_of(
    page: Page, decoders: Sequence[Decoder], rows: slice = slice(None)
) -> Iterable[pa.RecordBatch]:
    """A sparse page may be far larger as a table, so it comes in pieces."""
    exact, (first, last, _) = _exact(page), rows.indices(page.rows)
    step = max(2**21 // max(len(decoders), 1), 1) if page.sparse else page.rows
    for start in range(first, last, step):
        piece = slice(start, min(start + step, last))
        kept = exact if exact is None else exact[piece]
        columns = [decode(page.column(decode.slot)[piece], kept) for decode in decoders]
        yield batch_of(columns, piece.stop - start)
