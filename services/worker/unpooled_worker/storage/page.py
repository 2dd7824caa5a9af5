"""A page: named arrays and a few facts in one checksummed file, written once and then mapped."""

import json
import math
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import xxhash
from numpy.typing import NDArray

from unpooled.lazy import lazy

_ALIGNMENT = 64
_DIGEST_BYTES = 16
_MAX_MAPPED = 16384  # Linux allows a process about four times as many mappings


class Damaged(Exception):
    """A page is missing, or is not what was written."""


@dataclass(frozen=True)
class Page:
    """A run of rows. Its arrays are read-only, and stay valid for as long as they are held."""

    first_row: int
    rows: int
    arrays: Mapping[str, NDArray[Any]]
    facts: Any = None

    @property
    def sparse(self) -> bool:
        return "indices" in self.arrays

    @lazy
    def values(self) -> NDArray[np.float64]:
        return self.arrays["values"].reshape(-1)

    @lazy
    def starts(self) -> NDArray[np.int64]:
        """Where each slot (in a row page, each row) begins in `values`, and where the last one ends."""
        if "starts" in self.arrays:
            return self.arrays["starts"]
        runs, length = self.arrays["values"].shape
        return np.asarray(np.arange(runs + 1) * length)

    def bounds(self, slots: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Where each slot begins and ends. One that is negative, or past the last, is empty."""
        return self.starts.take(slots, mode="clip"), self.starts.take(slots + 1, mode="clip")

    def column(self, slot: int) -> NDArray[np.float64]:
        """A column page's slot, with a value for every row."""
        begin, end = self.starts.take([slot, slot + 1], mode="clip")
        if not self.sparse and end > begin:
            return self.values[begin:end]
        values = np.zeros(self.rows)
        if self.sparse:
            values[self.arrays["indices"][begin:end]] = self.values[begin:end]
        return values


def write(path: Path, page: Page) -> bytes:
    """Returns the checksum. A reader sees the whole file or none, and only its owner can read it."""
    arrays = {name: np.ascontiguousarray(array) for name, array in page.arrays.items()}
    forms = {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
    header = json.dumps([page.first_row, page.rows, forms, page.facts]).encode()
    parts = [memoryview(len(header).to_bytes(8) + header)]
    parts += [array.reshape(-1).view(np.uint8).data for array in arrays.values()]
    checksum = xxhash.xxh3_128()
    descriptor, draft = tempfile.mkstemp(".draft", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            for part in parts:
                for piece in (part, memoryview(bytes(-len(part) % _ALIGNMENT))):
                    checksum.update(piece)
                    file.write(piece)
            file.write(_seal(path, checksum.digest()))
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise
    return checksum.digest()


def _seal(path: Path, checksum: bytes) -> bytes:
    """With the place in it, so that a sound page in the wrong place counts as damaged."""
    return xxhash.xxh3_128_digest(f"{path.parent.name}/{path.name}".encode() + checksum)


def _map(path: Path) -> Page:
    with pyarrow.memory_map(str(path)) as file:  # unlike mmap's, this mapping keeps no file open
        raw = np.frombuffer(file.read_buffer(), np.uint8)
    checksum = xxhash.xxh3_128()
    checksum.update(raw[:-_DIGEST_BYTES].data)  # unlike the one-step call, this lets other threads run
    if _seal(path, checksum.digest()) != raw[-_DIGEST_BYTES:].tobytes():
        raise Damaged(path.name)
    raw.flags.writeable = False
    at = 8 + int.from_bytes(raw[:8].tobytes())
    first_row, rows, forms, facts = json.loads(raw[8:at].tobytes())
    arrays = {}
    for name, (dtype, shape) in forms.items():
        at += -at % _ALIGNMENT
        arrays[name] = np.frombuffer(raw, dtype, math.prod(shape), at).reshape(shape)
        at += arrays[name].nbytes
    return Page(first_row, rows, arrays, facts)


# Mapping anew would cost a checksum and the page faults at every scan. It has no lock, since a
# finalizer may call `forget` at any point in any thread.
_mapped: dict[Path, tuple[tuple[int, ...], Page]] = {}


def stamp(path: Path) -> tuple[int, ...]:
    """Changes whenever the file does."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def fetch(path: Path) -> Page:
    try:
        now = stamp(path)
        if (known := _mapped.get(path)) and known[0] == now:
            return known[1]
        page = _map(path)
    except FileNotFoundError:
        raise Damaged(path.name) from None
    if len(_mapped) >= _MAX_MAPPED:
        for oldest in list(_mapped)[: _MAX_MAPPED // 8]:
            _mapped.pop(oldest, None)
    _mapped[path] = now, page
    return page


def forget(folder: Path) -> None:
    """Let go of a folder's deleted pages, so that the disk gets their space back."""
    for path in list(_mapped):
        if path.parent == folder and not path.exists():
            _mapped.pop(path, None)
