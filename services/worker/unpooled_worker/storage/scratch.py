"""Folders for pages that serve one request. A lock tells those in use from those that a kill left."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from .page_files import forget


@contextmanager
def _owning(lock: Path) -> Iterator[Path]:
    folder = lock.with_suffix("")
    try:
        with filelock.FileLock(lock, mode=0o600).acquire(blocking=False):
            try:
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)
                forget(folder)
    finally:
        if not folder.exists():
            lock.unlink(missing_ok=True)


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    with _owning(parent / f"scratch-{secrets.token_hex(8)}.lock") as folder:
        folder.mkdir(0o700)
        yield folder


def sweep(parent: Path) -> None:
    for folder in parent.glob("scratch-*/"):
        with suppress(OSError), _owning(folder.with_suffix(".lock")):  # an error means that it is in use
            pass
