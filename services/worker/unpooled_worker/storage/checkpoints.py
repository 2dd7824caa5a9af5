"""A run's finished rounds, kept beside the pages until it ends, so that a lost party costs one round.

Each party keeps its own and reads no other's: a tree that came from outside could single out a row.
"""

import hashlib
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np

from unpooled.exact.pool import MaskedPool
from unpooled_worker.arrays import Arrays
from unpooled_worker.disk import storing
from unpooled_worker.pages import Page

from .page_files import Damaged, fetch, forget, write

FORMAT = 1, "0.1.0"  # and the release that began it
PREFIX = "boost-checkpoint"
_KEPT_SECONDS = 7 * 86400
_MAX_KEPT = 16


def _digest(*facts: object) -> bytes:
    return hashlib.sha256(repr(facts).encode()).digest()


class Checkpoints:
    """For a run with these settings, on these versions of every party's data."""

    def __init__(
        self, pool: MaskedPool, home: Path, party: str, versions: list[str], settings: Sequence[str]
    ) -> None:
        self._pool = pool
        own = np.frombuffer(_digest(*FORMAT, party, versions), np.uint64)
        key = _digest(party, pool.sum_wrapping(own).tobytes(), *settings)
        self._folder = home / f"{PREFIX}-{key.hex()[:24]}"
        with suppress(FileNotFoundError):  # another run is tidying too
            others = [
                (path.stat().st_mtime, path) for path in home.glob(f"{PREFIX}-*") if path != self._folder
            ]
            for newer, (changed, path) in enumerate(sorted(others, reverse=True), 1):
                if newer >= _MAX_KEPT or time.time() - changed > _KEPT_SECONDS:
                    shutil.rmtree(path, ignore_errors=True)

    def _own(self) -> Iterator[Arrays]:
        with suppress(Damaged):
            for number in count():
                stored = fetch(self._folder / f"{number:06}").arrays
                yield {name: array.copy() for name, array in stored.items()}

    def agreed(self) -> list[Arrays]:
        """The rounds that every party has."""
        with storing():
            own = list(self._own())
        return own[: min(map(int, self._pool.share(b"%8d" % len(own))))]

    def save(self, number: int, arrays: Arrays) -> None:
        with storing(), suppress(FileNotFoundError):  # the same request, asked twice at once, has just ended
            self._folder.mkdir(0o700, exist_ok=True)
            write(self._folder / f"{number:06}", Page(0, 0, arrays))

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        forget(self._folder)
