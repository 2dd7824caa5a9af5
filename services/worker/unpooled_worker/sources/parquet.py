"""A Parquet file's rows in little memory, however wide the file and however long its texts."""

import mmap
import tempfile
from collections.abc import Iterator
from itertools import chain, groupby, islice, pairwise

import numpy as np
import pyarrow as pa
lazy import pyarrow.parquet

from .job import Job

_BATCH_BYTES = 2**22
_SAMPLE_ROWS = 128
_SMALL_BYTES = 256  # a row group's column of this size has no long value
_ROOM_A_VALUE = 64  # for the decoders: a quarter of the worker's memory
_MAX_DECODER_BYTES = 2**22  # a dictionary and a page, each as stored and as decoded

Batches = Iterator[pa.RecordBatch]


def parquet_batches(file: pyarrow.parquet.ParquetFile, kept: list[int], rows: int, job: Job) -> Batches:
    """Of the columns at `kept`, with up to so many rows each."""
    schema = file.schema_arrow
    names, threads = schema.names, job.threads > 1
    unique = len(set(names)) == len(names)  # a name picks a column only if no other has it

    def read(places: list[int], rows: int, groups: list[int] | None = None) -> Batches:
        wanted = [names[at] for at in places] if unique else None
        for batch in file.iter_batches(rows, groups, wanted, use_threads=threads):
            yield batch.select(places if wanted is None else wanted)

    room = max(job.block_values * _ROOM_A_VALUE, 2 * _MAX_DECODER_BYTES)
    bands = _bands(file, kept, room) if unique else [kept]
    texts = {at for at in kept if not pa.types.is_primitive(schema.field(at).type)}
    stored, row_bytes = _stored_sizes(file, {names[at] for at in texts}), 1
    for band in bands:
        if own := [at for at in band if at in texts]:
            for batch in islice(read(own, _SAMPLE_ROWS), 1):
                for at, cells in zip(own, batch, strict=True):
                    mean, group = stored.get(names[at], (0, None))
                    later = () if group is None else read([at], _SAMPLE_ROWS, [group])
                    samples = map(_value_bytes, chain([cells], (its.column(0) for its in later)))
                    row_bytes += max(mean, next(filter(None, samples), 0))
    rows = min(rows, max(_BATCH_BYTES // row_bytes, _SAMPLE_ROWS))
    if len(bands) == 1:
        yield from read(kept, rows)
        return
    for group in range(file.num_row_groups):
        yield from _side_by_side([read(band, rows, [group]) for band in bands], job)


def _value_bytes(sample: pa.Array) -> int:
    values = sample.dictionary if pa.types.is_dictionary(sample.type) else sample
    return int(values.nbytes // count) if (count := len(values) - values.null_count) else 0


def _stored_sizes(file: pyarrow.parquet.ParquetFile, names: set[str]) -> dict[str, tuple[int, int]]:
    """Each column's most bytes a row in any row group, and that group.

    The first rows may be unlike the rest.
    """
    places = [at for at, column in enumerate(file.schema) if column.path in names]
    sizes: dict[str, tuple[int, int]] = {}
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        for chunk in map(group.column, places):
            if (size := chunk.total_uncompressed_size) > _SMALL_BYTES:
                found = size // max(group.num_rows, 1), number
                sizes[chunk.path_in_schema] = max(sizes.get(chunk.path_in_schema, found), found)
    return sizes


def _bands(file: pyarrow.parquet.ParquetFile, kept: list[int], room: int) -> list[list[int]]:
    """Runs of columns whose decoders fit the room together."""
    names, sizes = file.schema_arrow.names, dict[str, int]()
    if not file.num_row_groups:
        return [kept]
    largest = max(map(file.metadata.row_group, range(file.num_row_groups)), key=lambda its: its.num_rows)
    for chunk in map(largest.column, range(largest.num_columns)):
        sizes[chunk.path_in_schema] = min(2 * chunk.total_uncompressed_size, _MAX_DECODER_BYTES)
    places = iter(np.cumsum([sizes.get(names[at], 0) for at in kept]) // room)
    return [list(band) for _, band in groupby(kept, lambda _: next(places))] or [kept]


def _side_by_side(bands: list[Batches], job: Job) -> Batches:
    """Each band is decoded alone, into a private file that is then mapped."""
    with tempfile.TemporaryFile(dir=job.scratch) as copy:
        ends = [0]
        for batches in bands:
            if (first := next(batches, None)) is None:
                return
            with pa.ipc.new_stream(copy, first.schema) as stream:
                stream.write(first)
                for batch in batches:
                    stream.write(batch)
            ends.append(copy.tell())
        copy.flush()
        mapped = pa.py_buffer(mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ))
    streams = (pa.ipc.open_stream(mapped[begin:end]) for begin, end in pairwise(ends))
    for parts in zip(*streams, strict=True):
        fields = [field for part in parts for field in part.schema]
        yield pa.RecordBatch.from_arrays(
            [its for part in parts for its in part.columns], schema=pa.schema(fields)
        )
