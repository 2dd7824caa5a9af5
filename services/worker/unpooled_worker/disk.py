"""The worker's own disk: what its failures are called, and arrays that move there when memory is short."""

import mmap
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from unpooled.protocol.errors import StorageError

_MEMORY_BYTES = 2**20
_BLANK = bytes(2**16)
_LEAST_FILE_BYTES = 2**22
_ALIGNMENT = 8


@contextmanager
def storing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or "an I/O error"
        raise StorageError(f"the page cache in FEDERATED_CACHE_DIR cannot be used: {reason}") from None


class Spill:
    """Hands out arrays: the first megabyte in memory, and the rest in mapped files.

    The files have no name, so nothing else can change them, and each goes with its last array.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._memory = folder, _MEMORY_BYTES
        self._spare = np.zeros(0, np.uint8)

    def zeros(self, count: int, dtype: DTypeLike) -> NDArray[Any]:
        size = count * np.dtype(dtype).itemsize
        if size <= self._memory:
            self._memory -= size
            return np.zeros(count, dtype)
        if size > len(self._spare):
            self._spare = self._mapped(max(size, _LEAST_FILE_BYTES))
        taken, self._spare = self._spare[:size], self._spare[size + -size % _ALIGNMENT :]
        return taken.view(dtype)

    def _mapped(self, size: int) -> NDArray[np.uint8]:
        with storing(), tempfile.TemporaryFile(dir=self._folder) as file:
            # Written out, since a full disk under a mapping would kill the process.
            file.writelines(_BLANK for _ in range(0, size, len(_BLANK)))
            file.flush()
            return np.frombuffer(mmap.mmap(file.fileno(), 0, trackfd=False), np.uint8)
