"""A page as one checksummed file, written once and then mapped."""

import json
import math
import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow
import xxhash

from unpooled_worker.pages import COLUMNS, Kind, Page

_ALIGNMENT = 64
_DIGEST_BYTES = 16
_MAX_MAPPED = 16384  # Linux allows a process about four times as many mappings


class Damaged(Exception):
    """A page is missing, or is not what was written."""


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


def fetch(path: Path, keep: bool = True) -> Page:
    return stamped(path, keep)[1]


def stamped(path: Path, keep: bool = True) -> tuple[tuple[int, ...], Page]:
    try:
        now = stamp(path)
        if (known := _mapped.get(path)) and known[0] == now:
            return known
        page = _map(path)
    except FileNotFoundError:
        raise Damaged(path.name) from None
    if len(_mapped) >= _MAX_MAPPED:
        for oldest in list(_mapped)[: _MAX_MAPPED // 8]:
            _mapped.pop(oldest, None)
    if keep:
        _mapped[path] = now, page
    return now, page


def forget(folder: Path) -> None:
    """Let go of a folder's deleted pages, so that the disk gets their space back."""
    for path in list(_mapped):
        if path.parent == folder and not path.exists():
            _mapped.pop(path, None)


def forget_deleted() -> None:
    for path in list(_mapped):
        if not path.exists():
            _mapped.pop(path, None)


def path_of(kind: Kind, folder: Path, number: int) -> Path:
    return folder / f"{kind.name}.{number:06}"


def load(kind: Kind, folder: Path, number: int, keep: bool = True) -> Page:
    """A derived page is made on first need. Without `keep`, it is mapped only for as long as it is held."""
    path = path_of(kind, folder, number)
    try:
        page = fetch(path, keep)
    except Damaged:
        if kind.derive is None:
            raise
        if not number:  # a Dask worker is told in no other way that older pages are gone
            forget(folder)
        columns = load(COLUMNS, folder, number, keep)
        write(path, Page(columns.first_row, columns.rows, kind.derive(columns)))
        page = fetch(path, keep)
    if not kind.with_columns:
        return page
    return Page(page.first_row, page.rows, {**load(COLUMNS, folder, number, keep).arrays, **page.arrays})
