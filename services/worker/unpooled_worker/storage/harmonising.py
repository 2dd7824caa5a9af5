"""Runs a party's own query over its files. They are read as any source is, and then streamed to DuckDB."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from unpooled.protocol.errors import DataError
from unpooled.protocol.syntax import as_sql, every
from unpooled_worker.sources import Column, Contents, Source, read
from unpooled_worker.sources.blocks import Decoder, arrow_type
from unpooled_worker.sources.dense import DenseTable
from unpooled_worker.sources.job import Job
from unpooled_worker.sources.model import Known
from unpooled_worker.sources.party_query import party_query
from unpooled_worker.sources.source import name_key

from .arrow_pages import batches_of
from .building import Emit, write_pages
from .engine import Engine
from .page_files import write
from .scratch import scratch
from .shard import MANIFEST, Shard, storing

_BATCH_VALUES = 2**18
_BYTES_A_PAGE_VALUE = 128  # half of the worker's memory
_LEAST_MEMORY = 128 << 20


class _Pages:
    """DuckDB may scan it more than once."""

    def __init__(self, shard: Shard, progress: Callable[[], None]) -> None:
        columns, self._shard, self._progress = shard.table.columns, shard, progress
        self._decoders = [Decoder(column, arrow_type(column.holds, column.digits)) for column in columns]
        self._schema = pa.schema([(c.name, d.type) for c, d in zip(columns, self._decoders, strict=True)])

    def _batches(self) -> Iterator[pa.RecordBatch]:
        for page in self._shard.pages.each(lambda *_: self._progress()):
            for batch in batches_of(page, self._decoders):
                yield pa.RecordBatch.from_arrays(batch.columns, schema=self._schema)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.RecordBatchReader.from_batches(self._schema, self._batches()).__arrow_c_stream__()

    def __arrow_c_schema__(self) -> object:
        return self._schema.__arrow_c_schema__()


def harmonised(
    source: Source,
    folder: Path,
    page_values: int,
    threads: int,
    progress: Callable[[float], None],
    emit: Emit,
    known: Known,
) -> Contents:
    query, notes, inputs = party_query(source), dict[str, str](), list[Column]()
    with ExitStack() as stack, storing():
        # On one thread, so that sums and ties come out the same each time.
        config: dict[str, Any] = {
            "threads": 1,
            "autoinstall_known_extensions": False,
            "python_enable_replacements": False,
        }
        config["memory_limit"] = f"{max(page_values * _BYTES_A_PAGE_VALUE, _LEAST_MEMORY)}B"
        config["temp_directory"] = str(stack.enter_context(scratch(folder)))
        connection = stack.enter_context(closing(duckdb.connect(config=config)))
        connection.execute("set TimeZone = 'UTC'")
        connection.execute("set file_search_path = ?", [str(source.folder)])
        for name, files in query.tables.items():
            own = stack.enter_context(scratch(folder))
            fill = partial(read, files, block_values=page_values, threads=threads, progress=progress)
            write(own / MANIFEST, write_pages(own, threads, fill))
            shard = Shard.open(files, own, Engine(1))
            connection.register(name, _Pages(shard, lambda: progress(1)))
            inputs, notes = inputs + shard.table.columns, shard.table.notes | notes
        nodes = [*every(query.tree)]
        named = {name_key(node["column_names"][-1]) for node in nodes if "column_names" in node}
        for column in inputs:
            if column.fault and column.holds == "nothing" and name_key(column.name) in named:
                raise DataError(column.fault, column.private)

        def quietly(action: Callable[[], pa.RecordBatch]) -> pa.RecordBatch:
            try:
                return action()
            except (duckdb.Error, pa.ArrowException, OSError) as error:
                cause = "its query failed; `unpooled inspect` shows the party why"
                raise DataError(
                    f"{source.path.name}: {cause}", str(error).partition("\nLINE ")[0][:500]
                ) from None

        result = quietly(lambda: connection.sql(f"select * from ({as_sql(query.tree)})"))
        stream = quietly(lambda: result.to_arrow_reader(max(_BATCH_VALUES // len(result.columns), 128)))
        names, there = stream.schema.names, {name_key(column.name) for column in inputs}
        outputs = set(map(name_key, names))
        for name in (*source.types, *source.leave_out):
            if name_key(name) not in there | outputs:
                raise DataError(f"{source.path.name}: neither its files nor its query have a column {name!r}")
        # "text" says how a file's cells are read, and the query may have made numbers of them since.
        types = {
            n: t
            for n, t in source.types.items()
            if name_key(n) in outputs and (name_key(n) not in there or t != "text")
        }
        left_out = tuple(name for name in source.leave_out if name_key(name) in outputs)
        stated = Source(path=source.path, person=source.person, types=types, leave_out=left_out)
        table = DenseTable(stated, emit, known)
        kept = table.begin(
            Job(stated, source.path, page_values, threads, progress, notes, "row"), names, len(names)
        )
        while (batch := quietly(lambda: next(stream, None))) is not None:
            table.add(batch.select(kept), np.arange(batch.num_rows) + table.rows + 1)
            progress(1)
    contents = table.finish(
        notes | {"query": f"over {', '.join(t.path.name for t in query.tables.values())}"}
    )
    # A column with a fault keeps it, unless the query gives that name to something else.
    made = {
        name_key(node.get("alias") or node.get("key", ""))
        for node in nodes
        if isinstance(node.get("key", ""), str)
    }
    faulty = {name_key(column.name): column for column in inputs if column.fault}
    columns = [
        replace(column, fault=was.fault, private=was.private)
        if (was := faulty.get(key := name_key(column.name))) and key not in made
        else column
        for column in contents.columns
    ]
    return replace(contents, columns=columns)
