"""A Parquet file's rows in little memory, however wide the file and however long its texts."""

import mmap
import tempfile
from collections.abc import Iterator
from itertools import groupby, islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import pyarrow.parquet

from .job import Job

_BATCH_BYTES = 2**22
_LEAST_ROWS = 128
_UNSEEN_BYTES = 4096  # for a text in a large column, most of which its dictionary does not show
_SMALL_BYTES = 1024  # a row group's column of this size has no long value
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
    if rows > _LEAST_ROWS:
        rows = max(min(rows, _fitting_rows(file, {names[at] for at in kept}, room, job)), _LEAST_ROWS)
    if len(bands) == 1:
        yield from read(kept, rows)
        return
    for group in range(file.num_row_groups):
        yield from _side_by_side([read(band, rows, [group]) for band in bands], job)


def _fitting_rows(file: pyarrow.parquet.ParquetFile, names: set[str], room: int, job: Job) -> int:
    """So many rows fill a batch on average, and fit half the room even where the longest texts gather."""
    leaves = [at for at, leaf in enumerate(file.schema) if {leaf.path, leaf.path.partition(".")[0]} & names]
    texts = [leaf.path for leaf in map(file.schema.column, leaves) if leaf.physical_type == "BYTE_ARRAY"]
    usual, longest = 1, dict.fromkeys(texts, 0)
    coded = pyarrow.parquet.ParquetFile(
        job.path, metadata=file.metadata, read_dictionary=texts, buffer_size=2**16, pre_buffer=False
    )
    with coded:
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            chunks = [*map(group.column, leaves)]
            total = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks)
            usual = max(usual, total // max(group.num_rows, 1))
            for chunk in chunks:
                name, size = chunk.path_in_schema, chunk.total_uncompressed_size
                if name in longest and size > max(longest[name], _SMALL_BYTES):
                    (first,) = islice(coded.iter_batches(1, [number], [name], use_threads=False), 1)
                    unseen = _UNSEEN_BYTES * (size > room)
                    longest[name] = max(longest[name], unseen, _longest_in_dictionary(first.column(0)))
    return min(_BATCH_BYTES // usual, room // 2 // max(sum(longest.values()), 1))


def _longest_in_dictionary(cells: pa.Array) -> int:
    """A text that repeats is stored once, so the stored sizes do not show it. Any row brings them all."""
    if not pa.types.is_dictionary(cells.type):
        return 0
    return int(pc.max(pc.binary_length(cells.dictionary)).as_py() or 0)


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
