"""What an analysis keeps of each row while it runs, in a folder of its own beside the pages."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import filelock
import numpy as np
from numpy.typing import NDArray

from unpooled_worker.disk import storing
from unpooled_worker.pages import Kind, Page

from .page_files import forget
from .scratch import sweep

Forms = Sequence[tuple[str, tuple[int, ...]]]  # each array's type and shape, with -1 for the rows


def _row_bytes(forms: Forms) -> int:
    return sum(np.dtype(code).itemsize * abs(math.prod(shape)) for code, shape in forms)


@dataclass(frozen=True)
class RowStore:
    folder: Path
    forms: Forms
    remote: bool
    held: dict[int, list[NDArray[Any]]] | None  # in memory by first row, where they fit; otherwise in files

    @classmethod
    def of(cls, folder: Path, forms: Forms, rows: int, memory: int, remote: bool) -> Self:
        return cls(folder, forms, remote, None if remote or rows * _row_bytes(forms) > memory else {})

    def create(self, page: Page) -> None:
        raw = np.zeros(page.rows * _row_bytes(self.forms), np.uint8)
        if self.held is None:  # written out, since a full disk under a mapping would kill the process
            (self.folder / str(page.first_row)).write_bytes(raw.data)
        else:
            self.held[page.first_row] = self._laid_out(raw, page.rows)

    @contextmanager
    def arrays(self, page: Page) -> Iterator[list[NDArray[Any]]]:
        if self.held is not None:
            yield self.held[page.first_row]
            return
        raw = np.memmap(self.folder / str(page.first_row), np.uint8, "r+")
        yield self._laid_out(raw, page.rows)
        if self.remote:  # the next step may run on another machine
            raw.flush()

    def _laid_out(self, raw: NDArray[Any], rows: int) -> list[NDArray[Any]]:
        arrays: list[NDArray[Any]] = []
        for code, shape in self.forms:
            sizes = [rows if size < 0 else size for size in shape]
            arrays.append(np.ndarray(sizes, code, raw, sum(array.nbytes for array in arrays)))
        return arrays

    def keep_only(self, kind: Kind, family: str) -> None:
        """Remove the pages whose kinds begin with `family`, but this one's and those of runs under way."""
        home, wanted = self.folder.parent, set()
        with storing(), filelock.FileLock(home / "indexes.lock", mode=0o600):
            (self.folder / "index").write_text(kind.name)
            sweep(home)
            for run in home.glob("scratch-*/"):
                with suppress(FileNotFoundError):
                    wanted.add((run / "index").read_text())
            for path in home.glob(f"{family}-*"):
                if path.stem not in wanted:
                    path.unlink(missing_ok=True)
        forget(home)
