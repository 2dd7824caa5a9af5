"""Parquet, Arrow and npy: files that state their columns' types."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .arrays import batch_of, strings, to_arrow
from .dense import DenseTable
from .job import Job, state
from .naming import Statements

_BATCH_VALUES = 2**18
_LEAST_BATCH_ROWS = 128
_TICKS_A_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_NEITHER = f"neither numbers nor text; {state('it under leave_out')}"
# numpy parses a header with `ast`, which early releases of Python 3.11 and 3.12 cannot run in two threads.
_PARSING = threading.Lock()

_Batches = Iterator[tuple[pa.RecordBatch, float]]  # each with the share of the file read so far


def read_parquet(job: Job, table: DenseTable) -> None:
    import pyarrow.parquet

    with job.reading():
        file = pyarrow.parquet.ParquetFile(
            job.path, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True
        )
        names = file.schema_arrow.names

    def batches(kept: list[int]) -> _Batches:
        wanted, done = [names[at] for at in kept], 0
        for batch in file.iter_batches(_batch_rows(len(kept)), columns=wanted, use_threads=job.threads > 1):
            done += batch.num_rows
            yield batch.select(wanted), done / max(1, file.metadata.num_rows)

    with file:
        _feed(job, table, names, len(names), batches)


def read_arrow(job: Job, table: DenseTable) -> None:
    with job.reading():
        # Mapped, since the writer chose the size of a batch.
        file = pa.memory_map(str(job.path))
        is_file = file.read_at(min(6, file.size()), 0) == b"ARROW1"
        file.seek(0)
        reader = pa.ipc.open_file(file) if is_file else pa.ipc.open_stream(file)

    def batches(kept: list[int]) -> _Batches:
        step = _batch_rows(len(kept))
        stored = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        for at, batch in enumerate(stored):
            batch.validate(full=True)
            share = at / reader.num_record_batches if is_file else file.tell() / file.size()
            for start in range(0, batch.num_rows, step):
                yield batch.slice(start, step).select(kept), share

    with file:
        _feed(job, table, reader.schema.names, len(reader.schema), batches)


def read_npy(job: Job, table: DenseTable) -> None:
    with job.reading():
        try:
            with _PARSING:
                array = np.load(job.path, mmap_mode="r", allow_pickle=False)
        except ValueError as error:
            cause = "the array is damaged, or holds Python objects; save it with a numeric dtype"
            raise job.error(cause, private=str(error)) from None
        fields = list(array.dtype.names or ())
    if array.ndim not in ((1,) if fields else (1, 2)):
        raise job.error(f"the array has {array.ndim} dimensions; a table has rows and columns")
    if not fields and array.ndim == 1:
        array = array[:, None]

    def batches(kept: list[int]) -> _Batches:
        step = _batch_rows(len(kept))
        for start in range(0, len(array), step):
            rows = np.asarray(array[start : start + step])
            columns = [_from_numpy(job, at, rows[fields[at]] if fields else rows[:, at]) for at in kept]
            yield batch_of(columns, len(rows)), start / len(array)

    _feed(job, table, fields or None, len(fields) or array.shape[1], batches)


def _from_numpy(job: Job, at: int, values: NDArray[Any]) -> pa.Array:
    if values.ndim > 1 or values.dtype.kind not in "fiubUSM":
        raise job.error(f"column {at + 1} holds {_NEITHER}")
    if values.dtype.kind in "USM":
        return strings(["" if text == "NaT" else text for text in values.astype(str).tolist()])
    native = np.float64 if values.dtype.kind == "f" else values.dtype.newbyteorder("=")
    return to_arrow(values.astype(native))


def _batch_rows(width: int) -> int:
    return max(_LEAST_BATCH_ROWS, _BATCH_VALUES // max(1, width))


def _feed(
    job: Job, table: DenseTable, header: list[str] | None, width: int, read: Callable[[list[int]], _Batches]
) -> None:
    # pandas stores a row index that has no name as a column, which is none of the table's.
    own = [at for at in range(width) if not (header and header[at].startswith("__index_level_"))]
    if not own:
        return
    kept = table.begin(job, header and [header[at] for at in own], len(own))
    names, stated = table.names, Statements(job.source)
    as_text = list(map(stated.is_text, names))
    batches = read([own[at] for at in kept])
    done, last = 0, job.source.last_line
    while done != last:
        with job.reading():
            batch, share = next(batches, (None, 1.0))
            if batch is None:
                return
            batch = batch if last is None else batch.slice(0, min(last - done, batch.num_rows))
            columns = [_plain(job, *column) for column in zip(names, batch.columns, as_text, strict=True)]
        table.add(batch_of(columns, batch.num_rows), np.arange(batch.num_rows) + done + 1)
        done += batch.num_rows
        job.progress(share)


def _plain(job: Job, name: str, column: pa.Array, as_text: bool) -> pa.Array:
    """As doubles or as text."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind = column.type
    if kind == pa.float64() and not as_text:
        return column
    if (pa.types.is_integer(kind) or pa.types.is_floating(kind)) and not as_text:
        return column.cast(pa.float64(), safe=False)
    if pa.types.is_duration(kind):  # in seconds, since each file has its own unit
        ticks = column.cast(pa.int64()).cast(pa.float64(), safe=False)
        column = pc.divide(ticks, to_arrow(np.array([_TICKS_A_SECOND[kind.unit]]))[0])
        return _plain(job, name, column, as_text)
    if pa.types.is_timestamp(kind) and kind.tz:
        column = column.cast(pa.timestamp(kind.unit, "UTC"))
    try:
        # Decimals too go through text, since Arrow's direct cast misses the nearest double.
        column = column.cast(pa.string())
        column.validate(full=True)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        raise job.error(f"it holds {_NEITHER}", column=name, private=f"its type is {kind}") from None
    # Each unit pads a time of day with its own number of zeros.
    return (
        pc.replace_substring_regex(column, r"\.0+$|(\.\d*[1-9])0+$", r"\1")
        if pa.types.is_time(kind)
        else column
    )
