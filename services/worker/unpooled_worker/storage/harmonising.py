"""Runs a party's own query over its files. They are read as any source is, and then streamed to DuckDB."""

import re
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
from unpooled.protocol.syntax import as_sql, every, quoted
from unpooled_worker.disk import storing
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
from .shard import MANIFEST, Shard

_BATCH_VALUES = 2**18
_BYTES_A_PAGE_VALUE = 128  # half of the worker's memory
_LEAST_MEMORY = 128 << 20
_FAULTY = "__faulty{}_"


class _Pages:
    """DuckDB may scan it more than once.

    A column that a fault has left without values gets a name that shows in a query's plan.
    """

    def __init__(self, shard: Shard, first: int, progress: Callable[[], None]) -> None:
        self._shard, self._progress = shard, progress
        # A query that only counts rows is planned as reading the first column.
        names, self._decoders = ["__row"], [Decoder(Column("", 0, "nothing"), pa.bool_())]
        for at, column in enumerate(shard.table.columns, first):
            lost = _is_lost(column)
            names.append(_FAULTY.format(at) if lost else f"c{at}")
            self._decoders.append(
                Decoder(column, arrow_type("text" if lost else column.holds, column.digits))
            )
        self._schema = pa.schema([(name, d.type) for name, d in zip(names, self._decoders, strict=True)])
        pairs = zip(names[1:], shard.table.columns, strict=True)
        self.selection = ", ".join(f"{name} as {quoted(column.name)}" for name, column in pairs)

    def _batches(self) -> Iterator[pa.RecordBatch]:
        for page in self._shard.pages.each(lambda *_: self._progress()):
            for batch in batches_of(page, self._decoders):
                yield pa.RecordBatch.from_arrays(batch.columns, schema=self._schema)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.RecordBatchReader.from_batches(self._schema, self._batches()).__arrow_c_stream__()

    def __arrow_c_schema__(self) -> object:
        return self._schema.__arrow_c_schema__()


def _is_lost(column: Column) -> bool:
    return bool(column.fault) and column.holds == "nothing"


def _faults(
    connection: duckdb.DuckDBPyConnection, sql: str, width: int, inputs: list[Column]
) -> dict[int, DataError]:
    """By place, those of the result's columns that depend on a lost one. If its rows do, that is raised.

    DuckDB's plan reads only the columns that matter, however the query refers to them.
    """
    result = f"({sql}) result({', '.join(f'c{at}' for at in range(width))})"

    def fault(selection: str) -> DataError | None:
        plan = connection.execute(f"explain (format json) select {selection} from {result}").fetchall()
        found = re.search(_FAULTY.format(r"(\d+)"), str(plan))
        return DataError((lost := inputs[int(found[1])]).fault, lost.private) if found else None

    def among(places: range) -> dict[int, DataError]:
        if not (error := fault(", ".join(f"c{at}" for at in places))):
            return {}
        half = len(places) // 2
        return among(places[:half]) | among(places[half:]) if half else {places[0]: error}

    if error := fault("count(*)"):
        raise error
    return among(range(width))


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
            fill = partial(
                read, files, block_values=page_values, threads=threads, progress=progress, scratch=folder
            )
            write(own / MANIFEST, write_pages(own, threads, fill))
            shard = Shard.open(files, own, Engine(1))
            connection.register(f"{name}_pages", pages := _Pages(shard, len(inputs), lambda: progress(1)))
            connection.execute(f"create temp view {name} as select {pages.selection} from {name}_pages")
            inputs, notes = inputs + shard.table.columns, shard.table.notes | notes
        nodes = [*every(query.tree)]
        named = {name_key(node["column_names"][-1]) for node in nodes if "column_names" in node}
        lost = [column for column in inputs if _is_lost(column)]

        def quietly[T](action: Callable[[], T]) -> T:
            try:
                return action()
            except (duckdb.Error, pa.ArrowException, OSError) as error:
                for column in lost if isinstance(error, duckdb.BinderException) else ():
                    if name_key(column.name) in named:  # it lacks the type that the query expects
                        raise DataError(column.fault, column.private) from None
                cause = "its query failed; `unpooled inspect` shows the party why"
                raise DataError(
                    f"{source.path.name}: {cause}", str(error).partition("\nLINE ")[0][:500]
                ) from None

        sql = as_sql(query.tree)
        result = quietly(lambda: connection.sql(f"select * from ({sql})"))
        faults = quietly(lambda: _faults(connection, sql, len(result.columns), inputs)) if lost else {}
        stream = quietly(lambda: result.to_arrow_reader(max(_BATCH_VALUES // len(result.columns), 128)))
        names, there = stream.schema.names, {name_key(column.name) for column in inputs}
        outputs = set(map(name_key, names))
        for name in (*source.types, *source.leave_out):
            if name_key(name) not in there | outputs:
                raise DataError(f"{source.path.name}: neither its files nor its query have a column {name!r}")
        for name in source.column_missing:
            if name_key(name) not in there:
                cause = f"column_missing names the column {name!r}, which the query's files do not have"
                raise DataError(f"{source.path.name}: {cause}")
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
            Job(stated, source.path, page_values, threads, progress, notes, "row", folder), names, len(names)
        )
        for at in faults.keys() & kept:
            if source.person and name_key(names[at]) == name_key(source.person):
                raise faults[at]
            table.refuse(names[at], faults[at])
        while (batch := quietly(lambda: next(stream, None))) is not None:
            table.add(batch.select(kept), np.arange(batch.num_rows) + table.rows + 1)
            progress(1)
    contents = table.finish(
        notes | {"query": f"over {', '.join(t.path.name for t in query.tables.values())}"}
    )
    # Text with a fault keeps it, unless the query gives that name to something else.
    made = {
        name_key(node.get("alias") or node.get("key", ""))
        for node in nodes
        if isinstance(node.get("key", ""), str)
    }
    faulty = {name_key(column.name): column for column in inputs if column.fault and not _is_lost(column)}
    columns = [
        replace(column, fault=was.fault, private=was.private)
        if (was := faulty.get(key := name_key(column.name))) and key not in made
        else column
        for column in contents.columns
    ]
    return replace(contents, columns=columns)
