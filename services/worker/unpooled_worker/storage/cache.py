"""Keeps a source's shard current: built once, reused after a restart, and rebuilt when the source changes.

CACHE_DIR/pages/<the source and its settings>/<the state of its files>/<kind>.<number>
"""

import hashlib
import os
import shutil
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import filelock

from unpooled.protocol.errors import DataError, StorageError
from unpooled.settings import BUSY_SECONDS
from unpooled_worker.pages import Watch
from unpooled_worker.sources import Source, watched

from .engine import Engine, outcome
from .page_files import Damaged, forget, stamp, write
from .scratch import sweep
from .shard import MANIFEST, Shard, build, storing

# Change it with anything that alters what a source's pages hold. Boosting checkpoints lie among them.
FORMAT = 1, "0.1.0"
_ATTEMPTS = 3
_UNUSED_SECONDS = 14 * 86400
_ORIGIN = "origin"  # holds the path of a source file; its time is that of the last use


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    forget(folder)


class CachedSource:
    def __init__(self, source: Source, cache_dir: Path, page_values: int, engine: Engine) -> None:
        self.source = source
        self._page_values, self._engine = page_values, engine
        self._home = cache_dir.expanduser().absolute() / "pages" / _digest(source.model_dump_json())
        self._loader = ThreadPoolExecutor(1, "loader")
        self._lock = threading.Lock()
        self._latest: tuple[str, Future[Shard]] | None = None
        self._in_use: weakref.WeakValueDictionary[Path, Shard] = weakref.WeakValueDictionary()
        self._share: float | None = None
        self._touched = self._advanced = 0.0
        self._closed = False

    def abandon(self) -> None:
        """Stop any load. A shard that is in use stays whole."""
        self._closed = True

    def close(self) -> None:
        self.abandon()
        self._loader.shutdown(cancel_futures=True)

    def start(self) -> Future[Shard]:
        """Load the source as it is now, unless that is done or under way. No request's end stops this."""
        state = self._state()[0]
        with self._lock:
            if self._latest is None or self._latest[0] != state or _worth_retrying(self._latest[1]):
                self._latest = state, self._loader.submit(self._load)
            return self._latest[1]

    def current(self, watch: Watch) -> Shard:
        """Whoever holds the shard sees this one version of the data."""
        loading = self.start()
        if time.time() - self._touched > 3600:
            self._touched = time.time()
            with suppress(OSError):
                os.utime(self._home / _ORIGIN)
        try:
            return outcome(loading, self._following(watch, f"reading {self.source.path.name}"))
        except DataError as error:  # a copy, since the original is raised for every request
            raise DataError(str(error), error.private) from error.with_traceback(None)

    def _following(self, watch: Watch, text: str) -> Callable[[], None]:
        """Progress keeps a request alive, so a load that waits on a lock or a dead drive must end it here."""
        start = time.monotonic()

        def check() -> None:
            if time.monotonic() - max(start, self._advanced) > BUSY_SECONDS:
                raise StorageError(f"{text} has not advanced for {BUSY_SECONDS:g} s")
            watch(text, self._share)

        return check

    def _state(self) -> tuple[str, float]:
        """A name for the files as they are, and how long a further write could leave their times alone."""
        try:
            stamps = {str(path): stamp(path) for path in watched(self.source)}
        except OSError as error:
            raise DataError(f"{self.source.path.name}: {error.strerror}") from None
        changed = max(times[2] for times in stamps.values())
        tick = 0.02 if changed % 10**9 else 2.0
        unsettled = min(tick, changed / 1e9 + tick - time.time())
        return _digest(*FORMAT, self._page_values, stamps), unsettled

    def _load(self) -> Shard:
        for _ in range(_ATTEMPTS):
            state, unsettled = self._state()
            folder = self._home / state
            with storing(), self._exclusive():
                self._retire_all_but(folder)
                sweep(folder)
                try:
                    shard = Shard.open(self.source, folder, self._engine)
                except Damaged:
                    _remove(folder)
                    time.sleep(max(unsettled, 0))
                    if not self._build(folder):
                        continue
                    shard = Shard.open(self.source, folder, self._engine)
            shard.pages.repair = partial(self._repair, folder)
            self._in_use[folder] = shard
            _prune(self._home.parent)
            return shard
        raise self._changing()

    def _build(self, folder: Path) -> bool:
        """False if the source changed meanwhile. The manifest comes last, so half a build is never used."""
        if self._state()[0] != folder.name:
            return False
        folder.mkdir(0o700, exist_ok=True)
        arguments = self.source, folder, self._page_values, self._engine.threads
        self._share, sound = None, False
        try:
            if self._engine.remote:
                (manifest,) = self._engine.map(build, [arguments], self._check, watched(self.source))
            else:
                manifest = build(*arguments, self._check)
            if sound := self._state()[0] == folder.name:
                write(folder / MANIFEST, manifest)
        except DataError:
            if self._state()[0] == folder.name:
                raise
        finally:
            if not sound:
                _remove(folder)
        return sound

    def _repair(self, folder: Path, watch: Watch) -> None:
        def again() -> None:
            with storing(), self._exclusive():
                (folder / MANIFEST).unlink(missing_ok=True)
                if not self._build(folder):
                    raise self._changing()

        outcome(self._loader.submit(again), self._following(watch, "rebuilding damaged pages"))

    def _changing(self) -> StorageError:
        return StorageError(f"{self.source.path.name} changed while it was being read; ask again")

    def _check(self, share: float | None = None) -> None:
        self._share, self._advanced = share, time.monotonic()
        self._check_open()

    def _check_open(self) -> None:
        if self._closed:
            raise StorageError("the worker is stopping, or the source was described anew; ask again")

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Against other workers that share the folder."""
        for folder in (self._home.parent.parent, self._home.parent, self._home):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        lock = _lock_of(self._home)
        while not lock.is_locked:
            self._check_open()
            with suppress(filelock.Timeout):
                lock.acquire(timeout=0.2)
        try:
            (self._home / _ORIGIN).touch(0o600)
            (self._home / _ORIGIN).write_bytes(os.fsencode(watched(self.source)[0]))
            yield
        finally:
            lock.release()

    def _retire_all_but(self, current: Path) -> None:
        for folder in self._home.iterdir():
            if folder.is_dir() and folder != current:
                if shard := self._in_use.get(folder):
                    weakref.finalize(shard.pages, _remove, folder)
                else:
                    _remove(folder)


def _lock_of(home: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(home / "lock", mode=0o600)


def _worth_retrying(loading: Future[Shard]) -> bool:
    """A fault in the file stays until the file changes; a full disk or a lost drive may be fixed."""
    error = loading.exception() if loading.done() else None
    return error is not None and (not isinstance(error, DataError) or error.passing)


def _prune(root: Path) -> None:
    """Remove the pages of sources that are gone, or that nobody has served for a long time."""
    for origin in root.glob(f"*/{_ORIGIN}"):
        with suppress(OSError):  # in use, or removed by another worker
            unused = time.time() - origin.stat().st_mtime > _UNUSED_SECONDS
            if unused or not os.path.exists(origin.read_bytes() or origin):
                with _lock_of(origin.parent).acquire(blocking=False):
                    shutil.rmtree(origin.parent)
