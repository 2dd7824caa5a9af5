"""Keeps a source's shard current: built once, reused after a restart, and rebuilt when the source changes.

CACHE_DIR/pages/<the source and its settings>/<the state of its files>/<kind>.<number>

A query may answer differently each time, so a database's state also holds the name of a snapshot. That
lies in a file, so that workers which share the folder move on together.
"""

import gc
import hashlib
import os
import secrets
import shutil
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import filelock

from unpooled.protocol.errors import DataError, StorageError
from unpooled.settings import BUSY_SECONDS
from unpooled_worker.disk import storing
from unpooled_worker.pages import Watch
from unpooled_worker.sources import Source, watched
from unpooled_worker.sources.databases import is_server
from unpooled_worker.sources.writers import is_being_written, wait_out_pause

from .checkpoints import PREFIX
from .engine import Engine, outcome
from .page_files import Damaged, fetch, forget, forget_deleted, stamp, write
from .scratch import sweep
from .shard import MANIFEST, Shard
lazy from .loading import build

# Change it with anything that alters what a source's pages hold. Boosting checkpoints lie among them.
FORMAT = 4, "0.2.0"
_EARLIER_FORMATS = [(1, "0.1.0")]  # whose checkpoints are taken over
# The keys that a source had in 0.1.0. A later one is part of its folder's name only when it is set.
_FIRST_KEYS = {
    *("version", "path", "split", "rows", "columns", "names", "types", "leave_out", "missing"),
    *("column_missing", "default_missing", "format", "encoding", "header", "separator", "decimal"),
    *("date_order", "sheet", "skip_lines", "last_line", "index_base"),
}
_ATTEMPTS = 3
_QUIET_SECONDS = 1.5  # for which a file that was seen to change must then stay as it is
_COLLECT_SECONDS = 5
_REFRESH_MINUTES = 60
_SNAPSHOT = "snapshot"  # holds a random name; its time is that of the reading
_UNUSED_SECONDS = 14 * 86400
_ORIGIN = "origin"  # holds the path of a source file; its time is that of the last use


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


def _home_name(source: Source) -> str:
    stated = {key for key, field in Source.model_fields.items() if getattr(source, key) != field.default}
    return _digest(source.model_dump_json(include=_FIRST_KEYS | stated))


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    forget(folder)


class CachedSource:
    def __init__(self, source: Source, cache_dir: Path, page_values: int, engine: Engine) -> None:
        self.source = source
        self._page_values, self._engine = page_values, engine
        self._home = cache_dir.expanduser().absolute() / "pages" / _home_name(source)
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

    def is_built(self) -> bool:
        """Whether the cache has pages of the source as it is now."""
        with suppress(DataError):
            return (self._home / self._state() / MANIFEST).exists()
        return False

    def start(self) -> Future[Shard]:
        """Load the source as it is now, unless that is done or under way. No request's end stops this."""
        if self.source.url:
            with self._lock:
                if self._snapshot_is_due():
                    self._new_snapshot()
        state = self._state()
        with self._lock:
            if self._latest is None or self._latest[0] != state or self._is_lost(self._latest[1]):
                self._latest = state, self._loader.submit(self._load)
            return self._latest[1]

    def _is_lost(self, loading: Future[Shard]) -> bool:
        """It failed for a passing cause, or the cache was deleted or damaged.

        For a database, that is a new state.
        """
        return _worth_retrying(loading) or (not self.source.url and _has_lost_its_manifest(loading))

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

    def _snapshot_is_due(self) -> bool:
        try:
            age = time.time() - (self._home / _SNAPSHOT).stat().st_mtime
        except OSError:
            return True
        if self._latest and self._latest[0] == self._state() and _has_lost_its_manifest(self._latest[1]):
            return True
        if not is_server(self.source):
            return False
        if self._latest is None:
            return True
        minutes = _REFRESH_MINUTES if self.source.refresh_minutes is None else self.source.refresh_minutes
        return self._latest[1].done() and (abs(age) >= 60 * minutes or _worth_retrying(self._latest[1]))

    def _new_snapshot(self) -> None:
        with storing():
            self._make_home()
            (self._home / _SNAPSHOT).touch(0o600)
            (self._home / _SNAPSHOT).write_text(secrets.token_hex(16))

    def _stamps(self) -> dict[str, tuple[int, ...]]:
        stamps: dict[str, tuple[int, ...]] = {}
        try:
            for path in [] if is_server(self.source) else watched(self.source):
                if self.source.url and stamps:
                    # A log comes and goes, and SQLite run by root sets its owner at each reading.
                    with suppress(FileNotFoundError):
                        stamps[str(path)] = stamp(path)[:2]
                else:
                    stamps[str(path)] = stamp(path)
        except OSError as error:
            raise DataError(f"{self.source.path.name}: {error.strerror}") from None
        return stamps

    def _state(self, form: tuple[int, str] = FORMAT) -> str:
        """A name for the source as it is."""
        snapshot = []
        if self.source.url:
            with suppress(OSError):
                snapshot.append((self._home / _SNAPSHOT).read_bytes())
        return _digest(*form, self._page_values, self._stamps(), *snapshot)

    def _unsettled(self) -> float:
        """For how long a further write could leave the files' times alone."""
        changed = max((max(times[1:3]) for times in self._stamps().values()), default=0)
        tick = 0.02 if changed % 10**9 else 2.0
        return max(0, min(tick, changed / 1e9 + tick - time.time()))

    def _load(self) -> Shard:
        forget_deleted()  # or a cache that was deleted to make room would still fill the disk
        for attempt in range(_ATTEMPTS):
            folder = self._home / self._state()
            with storing(), self._exclusive():
                earlier = self._with_checkpoints(folder)
                self._retire_all_but(folder, *earlier)
                sweep(folder)
                try:
                    shard = Shard.open(self.source, folder, self._engine)
                except Damaged:
                    _remove(folder)
                    time.sleep(max(self._unsettled(), _QUIET_SECONDS * bool(attempt and not self.source.url)))
                    if not self._build(folder):
                        continue
                    shard = Shard.open(self.source, folder, self._engine)
                for other in earlier:
                    _copy_checkpoints(other, shard)
                self._retire_all_but(folder)
            shard.pages.repair = partial(self._repair, folder)
            self._in_use[folder] = shard
            _prune(self._home.parent)
            return shard
        raise self._changing()

    def _with_checkpoints(self, current: Path) -> set[Path]:
        """Folders that may hold the same rows, and an unfinished boosting run on them."""
        folders = {path.parent for path in self._home.glob(f"*/{PREFIX}-*")} - {current}
        if folders and not self.source.url:
            return folders & {self._home / self._state(form) for form in _EARLIER_FORMATS}
        return folders

    def _is_still(self, folder: Path) -> bool:
        """A database's reading is of one moment, whatever is written meanwhile."""
        return bool(self.source.url) or self._state() == folder.name

    def _build(self, folder: Path) -> bool:
        """False if the source changed meanwhile. The manifest comes last, so half a build is never used."""
        if not self._is_still(folder):
            return False
        if not self.source.url and any(map(is_being_written, watched(self.source))):
            return False
        folder.mkdir(0o700, exist_ok=True)
        arguments = self.source, folder, self._page_values, self._engine.threads
        self._share, sound = None, False
        try:
            if self._engine.remote and not self.source.url:  # the password and the locks are this machine's
                (manifest,) = self._engine.map(build, [arguments], self._check, watched(self.source))
            else:
                manifest = build(*arguments, self._check)
            wait_out_pause([] if self.source.url else watched(self.source))
            if sound := self._is_still(folder):
                write(folder / MANIFEST, manifest)
        except DataError:
            if self._is_still(folder):
                raise
        finally:
            if not sound:
                _remove(folder)
        return sound

    def _repair(self, folder: Path, watch: Watch) -> None:
        if self.source.url:  # other rows must not take the place of those that the request began with
            if self._state() == folder.name:
                self._new_snapshot()
            raise StorageError(f"the pages of {self.source.path.name} were lost and are made anew; ask again")

        def again() -> None:
            with storing(), self._exclusive():
                (folder / MANIFEST).unlink(missing_ok=True)
                if not self._build(folder):
                    raise self._changing()

        outcome(self._loader.submit(again), self._following(watch, "rebuilding damaged pages"))

    def _changing(self) -> StorageError:
        cause = "changed while it was being read, or is still open for writing"
        return StorageError(f"{self.source.path.name} {cause}; ask again")

    def _check(self, share: float | None = None) -> None:
        self._share, self._advanced = share, time.monotonic()
        self._check_open()

    def _check_open(self) -> None:
        if self._closed:
            raise StorageError("the worker is stopping, or the source was described anew; ask again")

    def _make_home(self) -> None:
        for folder in (self._home.parent.parent, self._home.parent, self._home):
            folder.mkdir(0o700, parents=True, exist_ok=True)

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Against other workers that share the folder."""
        self._make_home()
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

    def _retire_all_but(self, *kept: Path) -> None:
        for folder in self._home.iterdir():
            if folder.is_dir() and folder not in kept:
                if folder in self._in_use:
                    gc.collect()
                if shard := self._in_use.get(folder):
                    removal = weakref.finalize(shard.pages, _remove, folder)
                    threading.Thread(target=self._hasten, args=[removal], daemon=True).start()
                else:
                    _remove(folder)

    def _hasten(self, removal: weakref.finalize[..., Any]) -> None:
        """A finished request may hold its version in a cycle, which an idle worker would never collect."""
        while removal.alive and not self._closed:
            time.sleep(_COLLECT_SECONDS)
            gc.collect()


def _copy_checkpoints(earlier: Path, shard: Shard) -> None:
    """A checkpoint's name holds the version of its rows, so one of other rows is never used."""
    with suppress(Damaged):
        if shard.source.url and fetch(earlier / MANIFEST, keep=False).facts["version"] != shard.version:
            return
    for run in earlier.glob(f"{PREFIX}-*"):
        with suppress(FileNotFoundError, shutil.Error):  # the run has just ended
            shutil.copytree(run, shard.pages.folder / run.name, dirs_exist_ok=True)


def _lock_of(home: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(home / "lock", mode=0o600)


def _has_lost_its_manifest(loading: Future[Shard]) -> bool:
    return loading.done() and not loading.exception() and not loading.result().is_current()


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
