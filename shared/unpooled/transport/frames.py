"""Cuts a connection's bytes into HTTP/2 frames. A large one is received straight into its own memory."""

import struct
from collections import deque
from collections.abc import Callable

import numpy as np

Bytes = bytes | memoryview

FRAME_BYTES = (1 << 20) + 4096  # the longest chunk and its head
HEADER = struct.Struct(">IBI")  # length and type, flags, stream
DATA, WINDOW_UPDATE = 0, 8  # types
END_STREAM, PADDED = 1, 8  # flags
_SCRATCH_BYTES = 80 << 10
_SMALL = 1 << 15


class FramingError(Exception):
    pass


def allocate(size: int, spare: int = 0) -> memoryview:
    """A payload comes last in its message, so an aligned end aligns its numbers."""
    return np.empty(-size % 16 + size + spare, np.uint8).data[-size % 16 :]


def _kept(frame: memoryview) -> memoryview:
    if len(frame) < 4096:
        return memoryview(bytes(frame))
    copy = allocate(len(frame))
    copy[:] = frame
    return copy


def data_frame(stream: int, parts: deque[Bytes], size: int) -> list[Bytes]:
    """Take `size` bytes off `parts`. Runs of small parts are joined, as each part costs a TLS record."""
    frame: list[Bytes] = []
    run: list[Bytes] = [HEADER.pack(size << 8 | DATA, 0, stream)]
    while size:
        part = parts.popleft()
        if len(part) > size:
            parts.appendleft(memoryview(part)[size:])
            part = memoryview(part)[:size]
        size -= len(part)
        if len(part) < _SMALL:
            run.append(part)
        else:
            frame += [b"".join(run), part] if run else [part]
            run = []
    return [*frame, b"".join(run)] if run else frame


class Splitter:
    """Fill `space()` from the start, then call `filled`. `deliver` may keep the frames that it gets."""

    def __init__(self, preface: bytes, deliver: Callable[[memoryview], None]) -> None:
        self._preface, self._deliver = preface, deliver
        self._buffer = self._scratch = allocate(_SCRATCH_BYTES)
        self._used = 0

    def space(self) -> memoryview:
        return self._buffer[self._used :]

    def filled(self, count: int) -> None:
        self._used += count
        rest = self._buffer[: self._used]
        if self._buffer is not self._scratch:
            size = len(self._buffer) - HEADER.size
            if self._used < size:
                return
            self._deliver(rest[:size])
            rest = rest[size:]
        elif self._preface:
            seen, rest = rest[: len(self._preface)], rest[len(self._preface) :]
            if not self._preface.startswith(seen):
                raise FramingError
            self._preface = self._preface[len(seen) :]
        self._buffer = self._scratch
        while len(rest) >= HEADER.size:
            size = HEADER.size + (HEADER.unpack_from(rest)[0] >> 8)
            if size > HEADER.size + FRAME_BYTES:
                raise FramingError
            if size > len(rest):
                self._buffer = allocate(size, spare=HEADER.size)  # the next header sizes the next buffer
                break
            self._deliver(_kept(rest[:size]))
            rest = rest[size:]
        self._used = len(rest)
        self._buffer[: self._used] = rest
