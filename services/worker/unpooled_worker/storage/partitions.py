"""Runs a view's query on the datasets' rows, for one range of people at a time."""

import math
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from pathlib import Path

import numpy as np
import pyarrow as pa

from unpooled.protocol.errors import LimitError
from unpooled_worker.pages import COLUMNS, Watch
from unpooled_worker.sources import persons
from unpooled_worker.sources.arrays import to_arrow, to_numpy
from unpooled_worker.sources.blocks import Decoder
from unpooled_worker.sql import sandbox

from .arrow_pages import batches_of
from .page_files import load
from .shard import Shard

PERSON = "__person"
MAX_SECONDS = 300  # for one partition
MAX_GROWTH = 100  # of the result over the datasets, in bytes
_SHARE = 8  # a partition's rows take this part of its query's memory
_SIDE_BY_SIDE = 4
People = tuple[int, int]  # the numbers from the first up to, and without, the second


@dataclass(frozen=True)
class Input:
    """Some columns of a dataset, in a form that Dask can send."""

    folder: Path
    bounds: list[tuple[int, int]]
    decoders: dict[str, Decoder]
    numbered: str | None = None  # the column that holds each row's number in place of its values

    def write(self, path: Path, people: People = (0, 0)) -> None:
        """As an Arrow stream, with each row's person last."""
        schema = pa.schema([*((name, d.type) for name, d in self.decoders.items()), (PERSON, pa.int64())])
        with pa.OSFile(str(path), "w") as file, pa.ipc.new_stream(file, schema) as stream:
            for number, (first, last) in enumerate(self.bounds):
                if max(first, people[0]) <= min(last, people[1] - 1):
                    page = load(COLUMNS, self.folder, number, keep=False)
                    start = int(page.persons.searchsorted(people[0]))
                    stop = int(page.persons.searchsorted(people[1] - 1, "right"))
                    for batch in batches_of(page, [*self.decoders.values()], slice(start, stop)):
                        rows, start = np.arange(start, start + batch.num_rows), start + batch.num_rows
                        columns = dict(zip(self.decoders, batch.columns, strict=True))
                        columns |= {self.numbered: to_arrow(rows + page.first_row)} if self.numbered else {}
                        columns[PERSON] = to_arrow(page.persons[rows])
                        stream.write_batch(pa.RecordBatch.from_arrays([*columns.values()], schema=schema))


def _size(shard: Shard, columns: Input) -> int:
    return (
        8 * shard.table.rows * (1 + sum(decoder.type != pa.null() for decoder in columns.decoders.values()))
    )


def _run(
    sql: str, inputs: dict[str, Input], people: People, folder: Path, memory: int, check: Callable[[], None]
) -> Path | None:
    """The file with the result, or None if there are too many rows for the memory."""
    out = folder / secrets.token_hex(8)
    paths = {name: out.with_suffix(f".{at}") for at, name in enumerate(inputs)}
    try:
        for name, path in paths.items():
            inputs[name].write(path, people)
        tables = {name: str(path) for name, path in paths.items()}
        sandbox.ask(
            {"sql": sql, "tables": tables, "out": str(out), "most_bytes": memory // 2},
            memory,
            MAX_SECONDS,
            check,
        )
        return out
    except sandbox.TooLarge:
        out.unlink(missing_ok=True)
        return None
    finally:
        for path in paths.values():
            path.unlink(missing_ok=True)


def memory_of(shard: Shard) -> int:
    """For one query. DuckDB needs some tens of megabytes whatever it does."""
    engine = shard.pages.engine
    return max(engine.memory_limit // (2 * engine.threads), 64 << 20)


def results(
    sql: str, shards: dict[str, Shard], inputs: dict[str, Input], folder: Path, watch: Watch
) -> Iterator[pa.Table]:
    """In the order of the people's numbers. The partitions run side by side, each on one thread."""
    for shard in shards.values():  # this mends a damaged page, which a partition cannot do
        list(shard.pages.map(COLUMNS, attrgetter("rows"), watch=watch, light=True))
    first = next(iter(shards.values()))
    engine, memory = first.pages.engine, memory_of(first)
    size = sum(_size(shard, inputs[name]) for name, shard in shards.items())
    ends = [end for shard in shards.values() for bounds in shard.bounds for end in bounds] or [0]
    count, done, made, wanted = math.ceil(size * _SHARE / memory) or 1, 0, 0, True

    def check() -> None:
        watch("building the view", done / count)

    def stop_if_unwanted() -> None:
        if not wanted:
            raise LimitError("the view is no longer wanted")

    def run(low: int, high: int, parts: int) -> Iterator[Path]:
        edges = sorted({low + (high - low) * at // parts for at in range(parts + 1)})
        own = (lambda: None) if engine.remote else stop_if_unwanted
        calls = ((sql, inputs, people, folder, memory, own) for people in pairwise(edges))
        # A second child process costs more than it saves on a few partitions.
        in_turn = parts < _SIDE_BY_SIDE and not engine.remote
        paths = (_run(*call[:-1], check) for call in calls) if in_turn else engine.map(_run, calls, check)
        for (low, high), path in zip(pairwise(edges), paths, strict=True):
            if path:
                yield path
            elif high - low > 1 and (max(ends) - min(ends)) // (high - low) < count * 4 * MAX_GROWTH:
                yield from run(low, high, 4)
            else:
                raise LimitError(
                    "the view needs more memory than FEDERATED_MEMORY_LIMIT allows; is a join too wide?"
                )

    try:
        for path in run(min(ends), max(ends) + 1, count):
            if (made := made + path.stat().st_size) > MAX_GROWTH * size + memory:
                raise LimitError(f"the view is over {MAX_GROWTH} times as large as its datasets")
            with pa.memory_map(str(path)) as file:
                yield pa.ipc.open_stream(file).read_all()
            path.unlink()
            done = min(done + 1, count)
    finally:
        wanted = False


def is_key(columns: list[tuple[Shard, Decoder]], nulls: bool, watch: Watch) -> bool:
    """Whether each value of these columns belongs to one person."""
    rows = sum(shard.table.rows for shard, _ in columns)
    passes = math.ceil(64 * rows / columns[0][0].pages.engine.memory_limit)
    for wanted in range(passes):
        found = [np.zeros((2, 0), np.int64)]
        for shard, decoder in columns:
            for page in shard.pages.each(watch):
                for batch in batches_of(page, [decoder]) if not page.sparse else ():
                    pairs = np.array([persons.of_values(values := batch.column(0)), page.persons])
                    found.append(
                        pairs[:, (pairs[0] % passes == wanted) & (to_numpy(values.is_valid()) | nulls)]
                    )
        keys, people = np.concatenate(found, axis=1)
        order = np.argsort(keys)
        if ((np.diff(keys[order]) == 0) & (np.diff(people[order]) != 0)).any():
            return False
    return True
