"""Collectives over blocking sockets: whole messages, no framing library, no checks. Run, it is the hub."""

import os
import socket
import ssl
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from unpooled.transport.collectives import Array

METHODS = ["allreduce", "allgather", "broadcast", "barrier"]
_HEAD = struct.Struct("<BQ")
_SMALL = 1 << 14


def _setting(name: str) -> str:
    return os.environ.get(f"FEDERATED_{name}", "")


def _secured(line: socket.socket, own: str, other: str) -> socket.socket:
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not _setting("SERVER_CERT_PATH"):
        return line
    serving = own == "SERVER"
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if serving else ssl.PROTOCOL_TLS_CLIENT)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(_setting(f"{own}_CERT_PATH"), _setting(f"{own}_KEY_PATH"))
    context.load_verify_locations(_setting(f"{other}_CERT_PATH"))
    return context.wrap_socket(line, serving, server_hostname=None if serving else "localhost")


@cache
def _buffer(size: int, slot: int) -> Array:
    return np.empty(size // 8)


def _fill(line: socket.socket, buffer: Any) -> None:
    rest = memoryview(buffer).cast("B")
    while rest:
        if not (size := line.recv_into(rest)):
            raise ConnectionError
        rest = rest[size:]


class Rank:
    def __init__(self) -> None:
        self.rank, self._world_size = int(_setting("RANK")), int(_setting("WORLD_SIZE"))
        port = int(_setting("SERVER_ADDRESS").split(":")[1])
        self._line = _secured(socket.create_connection(("127.0.0.1", port)), "CLIENT", "SERVER")
        self._line.sendall(bytes([self.rank]))

    def call(self, method: str, data: Array) -> list[Array]:
        """The root of a broadcast is rank 0."""
        head = _HEAD.pack(METHODS.index(method), data.nbytes)
        body = data.data if _sends(method, self.rank) else memoryview(b"")
        if body.nbytes < _SMALL:
            self._line.sendall(head + body)
        else:
            self._line.sendall(head)
            self._line.sendall(body)
        count = len(_replies(method, self.rank, [data] * self._world_size))
        parts = [_buffer(data.nbytes, slot) for slot in range(count)]
        for part in parts or [_buffer(8, 0)]:
            _fill(self._line, part)
        return parts


def _sends(method: str, rank: int) -> bool:
    return method != "barrier" and (method != "broadcast" or rank == 0)


def _replies(method: str, rank: int, parts: list[Array]) -> list[Array]:
    if method == "allreduce":
        return parts[:1]
    return [part for other, part in enumerate(parts) if other != rank and _sends(method, other)]


def _hub() -> None:
    lines: dict[int, socket.socket] = {}
    with socket.create_server(("127.0.0.1", int(_setting("SERVER_ADDRESS").split(":")[1]))) as server:
        while len(lines) < int(_setting("WORLD_SIZE")):
            with suppress(OSError):  # a probe of whether the hub is up
                line = _secured(server.accept()[0], "SERVER", "CLIENT")
                _fill(line, number := bytearray(1))
                lines[number[0]] = line
    ranks, threads, head = range(len(lines)), ThreadPoolExecutor(len(lines)), bytearray(_HEAD.size)

    def take(rank: int) -> Array:
        if _sends(method, rank):
            _fill(lines[rank], _buffer(size, rank))
        return _buffer(size, rank)

    def give(rank: int) -> None:
        for part in _replies(method, rank, parts) or [_buffer(8, 0)]:
            lines[rank].sendall(part.data)

    while True:
        for line in lines.values():
            _fill(line, head)
        code, size = _HEAD.unpack(head)
        method, each = METHODS[code], threads.map if size > 1 << 20 else map
        parts = list(each(take, ranks))
        if method == "allreduce":
            for part in parts[1:]:
                parts[0] += part
        list(each(give, ranks))


if __name__ == "__main__":
    with suppress(OSError):
        _hub()
