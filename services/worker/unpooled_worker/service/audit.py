"""A party's audit log: JSON lines, each bound by a hash to all before it."""

import hashlib
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
lazy import fcntl

import platformdirs

from unpooled.protocol.errors import StorageError

FORMAT = 2
_LOCK_SECONDS = 30
_START = "0" * 64
_HASH_KEY = b', "hash": "'
_TAIL_BYTES = len(_HASH_KEY) + 64 + len(b'"}\n')


def default_folder() -> Path:
    return platformdirs.user_state_path("unpooled") / "audit"


def default_path(party: str) -> Path:
    return default_folder() / f"{party}.jsonl"


def _hash(previous: str, body: bytes) -> str:
    return hashlib.sha256(previous.encode() + body).hexdigest()


def _hash_in(line: bytes) -> str | None:
    tail = line[-_TAIL_BYTES:]
    whole = tail.startswith(_HASH_KEY) and tail.endswith(b'"}\n') and len(tail) == _TAIL_BYTES
    return tail[len(_HASH_KEY) : -3].decode(errors="replace") if whole else None


class AuditLog:
    """The file is opened for each line, so a log that was moved away starts anew."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self._turn = threading.Lock()
        self._last: str | None = None
        self._size = 0

    def start(self, **facts: Any) -> None:
        try:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.write("started", **facts)
        except (OSError, StorageError) as error:
            raise StorageError(f"FEDERATED_AUDIT_PATH: {self.path}: {error}") from None

    def write(self, event: str, *, sync: bool = True, **facts: Any) -> None:
        """With `sync`, it and all before it are on the disk when this returns."""
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        entry = {"format": FORMAT, "time": now, "event": event, **facts}
        try:
            with self._turn, open(self.path, "a+b", buffering=0, opener=_private) as file:
                _lock(file.fileno())
                size = file.seek(0, os.SEEK_END)
                file.seek(max(size - _TAIL_BYTES, 0))
                previous = _hash_in(file.read()) if size else _START
                if previous is None:
                    raise StorageError("the audit log ends in a damaged line; keep it, and move it aside")
                if self._last not in (None, previous) and size <= self._size:  # moved, or cut short
                    entry["follows"] = self._last
                body = json.dumps(entry)[:-1].encode()
                digest = _hash(previous, body)
                line = body + _HASH_KEY + digest.encode() + b'"}\n'
                try:
                    while line:
                        line = line[file.write(line) :]
                    if sync:
                        getattr(os, "fdatasync", os.fsync)(file.fileno())
                except OSError:
                    file.truncate(size)
                    raise
                self._last, self._size = digest, file.tell()
        except OSError as error:
            raise StorageError(f"the audit log cannot be written: {error.strerror}") from None


def _lock(descriptor: int) -> None:
    """Against another worker with the same log, until the file is closed."""
    if sys.platform != "win32":
        deadline = time.monotonic() + _LOCK_SECONDS
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.001)
        raise StorageError("the audit log cannot be written: another process keeps it locked")


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def read(path: Path) -> Iterator[dict[str, Any]]:
    """The entries, up to the first that breaks the chain."""
    previous = _START
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                previous = _hash(previous, line[:-_TAIL_BYTES])
                if _hash_in(line) != previous:
                    raise StorageError(
                        f"{path}, line {number}: it was edited, or a line before it was removed"
                    )
                entry = json.loads(line)
                if entry["format"] > FORMAT:
                    raise StorageError(f"{path}, line {number}: a later release wrote it; upgrade to read it")
                yield entry
    except OSError as error:
        raise StorageError(f"{path}: {error.strerror}") from None
