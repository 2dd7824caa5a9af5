"""Parquet, Arrow and npy: files that state their columns' types."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .arrays import strings, to_arrow
from .dense import DenseTable
from .job import Job, state
from .naming import Statements, column_names

_BATCH_VALUES = 2**18
_LEAST_BATCH_ROWS = 128


def read_parquet(job: Job, table: DenseTable) -> None:
    import pyarrow.parquet

    with job.reading():
        file = pyarrow.parquet.ParquetFile(
            job.path, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True
        )

    def batches(kept: list[int]) -> Iterator[pa.RecordBatch]:
        names = [file.schema_arrow.names[at] for at in kept]
        for batch in file.iter_batches(_batch_rows(len(kept)), columns=names, use_threads=job.threads > 1):
            yield batch.select(names)

    with file:
        _feed(job, table, file.schema_arrow, file.metadata.num_rows, batches)


def read_arrow(job: Job, table: DenseTable) -> None:
    with job.reading():
        # Mapped, since the writer chose the size of a batch.
        file = pa.memory_map(str(job.path))
        is_file = file.read_at(min(6, file.size()), 0) == b"ARROW1"
        reader = pa.ipc.open_file(file) if is_file else pa.ipc.open_stream(file)

    def batches(kept: list[int]) -> Iterator[pa.RecordBatch]:
        step = _batch_rows(len(kept))
        for at, batch in enumerate(
            map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        ):
            batch.validate(full=True)
            yield from (batch.select(kept).slice(start, step) for start in range(0, batch.num_rows, step))
            job.progress((at + 1) / reader.num_record_batches if is_file else file.tell() / file.size())

    with file:
        _feed(job, table, reader.schema, None, batches)


def read_npy(job: Job, table: DenseTable) -> None:
    with job.reading():
        try:
            array = np.load(job.path, mmap_mode="r", allow_pickle=False)
        except ValueError as error:
            cause = "the array is cut short or holds Python objects; save it with a numeric dtype"
            raise job.error(cause, private=str(error)) from None
    fields = array.dtype.names
    if array.ndim not in ((1,) if fields else (1, 2)):
        raise job.error(f"the array has {array.ndim} dimensions; a table has rows and columns")
    if fields is None and array.ndim == 1:
        array = array[:, None]
    width = len(fields) if fields else array.shape[1]
    kept = table.begin(job, list(fields) if fields else None, width)
    names = column_names(job, list(fields) if fields else None, width)

    def batches() -> Iterator[pa.RecordBatch]:
        step = _batch_rows(len(kept))
        for start in range(0, len(array), step):
            rows = np.asarray(array[start : start + step])
            columns = [
                _from_numpy(job, names[at], rows[fields[at]] if fields else rows[:, at]) for at in kept
            ]
            yield (
                pa.RecordBatch.from_arrays(columns, [names[at] for at in kept]) if kept else _bare(len(rows))
            )

    _add(job, table, [names[at] for at in kept], len(array), batches())


def _bare(rows: int) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(rows)], [""]).select([])


def _from_numpy(job: Job, name: str, values: NDArray[Any]) -> pa.Array:
    if values.ndim > 1 or values.dtype.kind not in "fiubUSM":
        raise job.error(
            f"its values are neither numbers nor text; {state('it under leave_out')}", column=name
        )
    if values.dtype.kind in "USM":
        return strings(["" if text == "NaT" else text for text in values.astype(str).tolist()])
    return to_arrow(values if values.dtype.kind == "b" else values.astype(values.dtype.newbyteorder("=")))


def _batch_rows(width: int) -> int:
    return max(_LEAST_BATCH_ROWS, _BATCH_VALUES // max(1, width))


def _feed(job: Job, table: DenseTable, schema: pa.Schema, rows: int | None, batches: Any) -> None:
    # pandas stores a row index that has no name as a column, which is none of the table's.
    own = [at for at, name in enumerate(schema.names) if not name.startswith("__index_level_")]
    header = [schema.names[at] for at in own]
    if header:
        kept = table.begin(job, header, len(header))
        names = column_names(job, header, len(header))
        _add(job, table, [names[at] for at in kept], rows, batches([own[at] for at in kept]))


def _add(
    job: Job, table: DenseTable, names: list[str], rows: int | None, batches: Iterator[pa.RecordBatch]
) -> None:
    stated = Statements(job.source)
    as_text = list(map(stated.is_text, names))
    done = 0
    while True:
        with job.reading():
            if (batch := next(batches, None)) is None:
                return
            columns = [_plain(job, *column) for column in zip(names, batch.columns, as_text, strict=True)]
        table.add(pa.RecordBatch.from_arrays(columns, names), np.arange(batch.num_rows) + done + 1)
        done += batch.num_rows
        if rows:
            job.progress(done / rows)


def _plain(job: Job, name: str, column: pa.Array, as_text: bool) -> pa.Array:
    """As doubles or as text."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind = column.type
    if kind == pa.float64() and not as_text:
        return column
    if (pa.types.is_integer(kind) or pa.types.is_floating(kind)) and not as_text:
        return column.cast(pa.float64(), safe=False)
    if pa.types.is_timestamp(kind) and kind.tz:
        column = column.cast(pa.timestamp(kind.unit, "UTC"))
    try:
        # Decimals too go through text, since Arrow's direct cast misses the nearest double.
        return column.cast(pa.string())
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        cause = f"its values are neither numbers nor text; {state('it under leave_out')}"
        raise job.error(cause, column=name, private=f"its type is {kind}") from None
