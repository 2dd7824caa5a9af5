"""A run's own folder beside the pages: what it keeps for each row, and which gradient index it needs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
from numpy.typing import NDArray

from unpooled_worker.storage.page import Page, forget
from unpooled_worker.storage.scratch import scratch, sweep
from unpooled_worker.storage.shard import storing
from unpooled_worker.tables.table import Data, Job

INDEX = "gradient-index"


class RowState(NamedTuple):
    """One page's rows, by class. Each step on them can be run twice, as Dask may."""

    gradients: NDArray[np.int64]  # (classes, rows, 2): with the hessian
    margins: NDArray[np.float32]  # (2, classes, rows): after an even and after an odd number of rounds
    nodes: NDArray[np.int32]  # (classes, rows)
    labels: NDArray[np.float32]


def _forms(classes: int, rows: int) -> list[tuple[str, tuple[int, ...]]]:
    return [("i8", (classes, rows, 2)), ("f4", (2, classes, rows)), ("i4", (classes, rows)), ("f4", (rows,))]


def _size(classes: int, rows: int) -> int:
    return sum(np.dtype(code).itemsize * math.prod(shape) for code, shape in _forms(classes, rows))


@dataclass(frozen=True)
class Scratch:
    folder: Path
    classes: int
    remote: bool
    held: dict[int, RowState] | None  # in memory by first row, where they fit; otherwise in files

    def create(self, page: Page) -> None:
        raw = np.zeros(_size(self.classes, page.rows), np.uint8)
        if self.held is None:  # written out, since a full disk under a mapping would kill the process
            (self.folder / str(page.first_row)).write_bytes(raw.data)
        else:
            self.held[page.first_row] = self._laid_out(raw, page.rows)

    @contextmanager
    def rows(self, page: Page) -> Iterator[RowState]:
        if self.held is not None:
            yield self.held[page.first_row]
            return
        raw = np.memmap(self.folder / str(page.first_row), np.uint8, "r+")
        yield self._laid_out(raw, page.rows)
        if self.remote:  # the next step may run on another machine
            raw.flush()

    def _laid_out(self, raw: NDArray[Any], rows: int) -> RowState:
        arrays: list[Any] = []
        for code, shape in _forms(self.classes, rows):
            arrays.append(np.ndarray(shape, code, raw, sum(array.nbytes for array in arrays)))
        return RowState(*arrays)

    def keep_only(self, index: str) -> None:
        """Remove every gradient index but this one and those of other runs under way."""
        home, wanted = self.folder.parent, set()
        with storing(), filelock.FileLock(home / "indexes.lock", mode=0o600):
            (self.folder / "index").write_text(index)
            sweep(home)
            for run in home.glob("scratch-*/"):
                with suppress(FileNotFoundError):
                    wanted.add((run / "index").read_text())
            for path in home.glob(f"{INDEX}-*"):
                if path.stem not in wanted:
                    path.unlink(missing_ok=True)
        forget(home)


def scratch_for(job: Job, data: Data, classes: int, memory: int) -> Scratch:
    pages = data.shard.pages
    fits = not pages.engine.remote and _size(classes, data.shard.table.rows) <= memory
    with storing():
        folder = job.cleanup.enter_context(scratch(pages.folder))
    return Scratch(folder, classes, pages.engine.remote, {} if fits else None)
