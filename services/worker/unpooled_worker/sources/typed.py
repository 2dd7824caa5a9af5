"""Parquet, Arrow and npy: files that state their columns' types.

None is mapped into memory, since a mapped file that is cut short while it is read kills the process.
"""

import io
import mmap
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
lazy import pyarrow.parquet

from .arrays import batch_of, from_times, strings, to_arrow
from .dense import DenseTable
from .extensions import PARQUET_INTERVAL, named, unwrapped
from .job import Job, state
from .parquet import parquet_batches

_BATCH_VALUES = 2**18
_LEAST_BATCH_ROWS = 128
_MAX_READ_BYTES = 2**24
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
# pandas and Dask store a row index that has no name as a column, which is none of the table's.
_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")

Batches = Iterator[tuple[pa.RecordBatch, float]]  # each with the share of the file read so far


def read_parquet(job: Job, table: DenseTable) -> None:
    with job.reading():
        file = pyarrow.parquet.ParquetFile(
            job.path,
            buffer_size=2**16,
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",  # nanoseconds wrap round in 2262
        )
        names, total = file.schema_arrow.names, file.metadata.num_rows
        intervals = {column.path for column in file.schema if column.converted_type == "INTERVAL"}

    def batches(kept: list[int]) -> Batches:
        done = 0
        for batch in parquet_batches(file, kept, batch_rows(len(kept)), job):
            done += batch.num_rows
            if intervals.intersection(batch.schema.names):
                fields = [named(f, PARQUET_INTERVAL) if f.name in intervals else f for f in batch.schema]
                batch = pa.RecordBatch.from_arrays(batch.columns, schema=pa.schema(fields))
            yield batch, done / max(1, total)
        if done < total:
            raise EOFError(f"{done} of {total} rows")

    with file:
        feed(job, table, names, len(names), batches)


class _SpillingFile(io.FileIO):
    """Arrow reads a batch whole, and its writer chose the size. A large one is mapped from a private copy."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.path)
        self._scratch = job.scratch

    def read(self, size: int | None = -1, /) -> Any:
        if size is None or size <= _MAX_READ_BYTES:
            return super().read(size)
        with tempfile.TemporaryFile(dir=self._scratch) as copy:
            while part := super().read(min(2**20, size - copy.tell())):
                copy.write(part)
            copy.flush()
            return mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)


def read_arrow(job: Job, table: DenseTable) -> None:
    def batches(kept: list[int]) -> Batches:
        step = batch_rows(len(kept))
        stored = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        for at, batch in enumerate(stored):
            batch = batch.select(kept)
            batch.validate(full=True)
            share = at / reader.num_record_batches if is_file else file.tell() / size
            for start in range(0, batch.num_rows, step):
                yield batch.slice(start, min(step, batch.num_rows - start)), share
        # Arrow takes a stream that is cut between two batches for a whole one.
        if not is_file and os.pread(file.fileno(), 8, size - 8) != _END_OF_STREAM:
            raise EOFError("the stream has no end marker")

    with job.reading():
        file = _SpillingFile(job)
    with file:
        with job.reading():
            size, is_file = os.fstat(file.fileno()).st_size, os.pread(file.fileno(), 6, 0) == b"ARROW1"
            reader = pa.ipc.open_file(file) if is_file else pa.ipc.open_stream(file)
        feed(job, table, reader.schema.names, len(reader.schema), batches)


def read_npy(job: Job, table: DenseTable) -> None:
    with job.reading():
        try:
            # Only this call reads every version of the header. No value is touched.
            array = np.load(job.path, mmap_mode="r", allow_pickle=False)
        except ValueError as error:
            cause = "the array is damaged, or holds Python objects; save it with a numeric dtype"
            raise job.error(cause, private=str(error)) from None
        dtype, shape, offset, by_rows = array.dtype, array.shape, array.offset, array.flags.c_contiguous
        del array
    fields = list(dtype.names or ())
    if len(shape) not in ((1,) if fields else (1, 2)):
        raise job.error(f"the array has {len(shape)} dimensions; a table has rows and columns")
    height, width = (*shape, 1)[:2]

    def values(first: int, count: int) -> NDArray[Any]:
        data = os.pread(file.fileno(), count * dtype.itemsize, offset + first * dtype.itemsize)
        return np.frombuffer(data, dtype, count)

    def batches(kept: list[int]) -> Batches:
        step = batch_rows(width * max(1, dtype.itemsize // 8))
        for start in range(0, height, step):
            count = min(step, height - start)
            if by_rows:
                rows = values(start * width, count * width).reshape(count, width)
                columns = [rows[fields[at]][:, 0] if fields else rows[:, at] for at in kept]
            else:
                columns = [values(at * height + start, count) for at in kept]
            yield batch_of(list(map(_from_numpy, columns)), count), start / height

    with job.reading():
        file = job.path.open("rb")
    with file:
        feed(job, table, fields or None, len(fields) or width, batches)


def _from_numpy(values: NDArray[Any]) -> pa.Array:
    """What has no type in Arrow becomes an empty struct, which the table refuses as it does any other."""
    kind = values.dtype.kind if values.ndim == 1 else "V"
    values = values.astype(np.float64 if kind == "f" else values.dtype.newbyteorder("="), copy=False)
    if kind in "fiub":
        return to_arrow(values)
    if kind == "M" or (kind == "m" and np.datetime_data(values.dtype)[0] not in ("Y", "M", "generic")):
        return from_times(values, ~np.isnat(values))
    if kind in "US":
        return strings(values.tolist(), pa.binary() if kind == "S" else pa.string())
    return pa.Array.from_buffers(pa.struct([]), len(values), [None], children=[])


def batch_rows(width: int) -> int:
    return max(_LEAST_BATCH_ROWS, _BATCH_VALUES // max(1, width))


def feed(
    job: Job, table: DenseTable, header: list[str] | None, width: int, read: Callable[[list[int]], Batches]
) -> None:
    """Hands the table what `read` gives for the positions of the columns that are kept."""
    own = [at for at in range(width) if not (header and _INDEX.fullmatch(header[at]))]
    if not own:
        raise job.error("it has no columns")
    kept = table.begin(job, header and [header[at] for at in own], len(own))
    batches = read([own[at] for at in kept])
    done, last = 0, job.source.last_line
    while done != last:
        with job.reading():
            batch, share = next(batches, (None, 1.0))
            if batch is None:
                return
            batch = batch if last is None else batch.slice(0, min(last - done, batch.num_rows))
            columns = list(map(unwrapped, batch.schema, batch.columns, strict=False))
        for at in (at for at, column in enumerate(columns) if column is None):
            name, cause = table.names[at], f"its type is not one that is read; {state('it under leave_out')}"
            table.refuse(name, job.error(cause, column=name, private=str(batch.field(at))))
            columns[at] = pa.nulls(batch.num_rows)
        table.add(batch_of(columns, batch.num_rows), np.arange(batch.num_rows) + done + 1)
        done += batch.num_rows
        job.progress(share)
