"""All that touches the internals of grpclib and h2.

They keep the connection, its streams, headers and windows. This module adds what they lack: large
frames, payloads that bypass their copies, sizes checked before bytes are held, pings that a stalled
loop does not trip, and the release of a stream that is reset before its handler starts.
"""

import asyncio
import struct
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import grpclib.client
import grpclib.server
import numpy as np
from grpclib.config import Configuration
from grpclib.const import Cardinality, Handler, Status
from grpclib.encoding.proto import ProtoCodec
from grpclib.exceptions import GRPCError
from grpclib.metadata import decode_grpc_message
from grpclib.protocol import AbstractHandler, H2Protocol, Stream
from h2.config import H2Configuration
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes

from unpooled import errors
from unpooled.errors import LimitError, LinkError, UnpooledError, UsageError

Bytes = bytes | memoryview

FRAME_BYTES = 1 << 20
STREAM_WINDOW = 4 << 20
CONNECTION_WINDOW = 160 << 20  # h2 refills it by halves; stalled streams must not starve the others
_PREFACE_BYTES = 24
_DATA, _END_STREAM, _PADDED = 0, 1, 8
_SMALL = 1 << 15
_CONFIG = Configuration(
    _keepalive_time=None,
    http2_connection_window_size=CONNECTION_WINDOW,
    http2_stream_window_size=STREAM_WINDOW,
)
_STATUS = {
    errors.AccessError: Status.PERMISSION_DENIED,
    errors.PolicyError: Status.PERMISSION_DENIED,
    errors.DeadlineError: Status.DEADLINE_EXCEEDED,
    errors.LimitError: Status.RESOURCE_EXHAUSTED,
    errors.MismatchError: Status.INVALID_ARGUMENT,
    errors.UsageError: Status.INVALID_ARGUMENT,
    errors.MembershipError: Status.FAILED_PRECONDITION,
}


def _frame_header(length: int, flags: int, stream_id: int) -> bytes:
    return struct.pack(">IBI", length << 8 | _DATA, flags, stream_id)


class Connection(H2Protocol):
    """One HTTP/2 connection, at either end."""

    def __init__(self, handler: AbstractHandler, client: bool, ping_timeout: float) -> None:
        config = H2Configuration(
            client_side=client,
            header_encoding="ascii",
            validate_inbound_headers=False,
            validate_outbound_headers=False,
            normalize_inbound_headers=False,
            normalize_outbound_headers=False,
        )
        super().__init__(handler, _CONFIG, config)
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._answered: asyncio.Future[None] | None = None
        self.watched = client  # an analyst's busy loop may miss pings, so the tracker opts in
        self.round_trip: float | None = None
        self._tick_seconds = ping_timeout / 8
        self._silent_ticks = 0
        self._pinged: float | None = None
        self._header = b""
        self._remaining = 0 if client else _PREFACE_BYTES
        self._target: Pipe | None = None  # takes the current frame's payload; None leaves it to h2
        self._ends_stream = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(high=FRAME_BYTES)
        tls = transport.get_extra_info("ssl_object")
        self.certificate: bytes | None = tls.getpeercert(binary_form=True) if tls else None
        self.h2 = self.connection._connection
        self.h2.update_settings({SettingCodes.MAX_FRAME_SIZE: FRAME_BYTES})
        self.h2.max_inbound_frame_size = FRAME_BYTES  # a large frame may share a read with the ack
        self.connection.ping_ack_process = self._ping_answered  # type: ignore[method-assign]
        self._timer = asyncio.get_running_loop().call_later(self._tick_seconds, self._tick)
        self._ping()

    def connection_lost(self, exc: BaseException | None) -> None:
        self.abort(f"the connection closed{f' ({exc})' if exc else ''}")

    def abort(self, reason: str = "the connection was closed at this end") -> None:
        if not self.lost.done():
            self.lost.set_result(reason)
            self._timer.cancel()
            self.transport.abort()
            self.processor.close(reason)
            self.connection.resume_writing()

    def _tick(self) -> None:
        # Ticks, not seconds: after a stall of our own, the other end's bytes are yet to be read.
        self._timer = asyncio.get_running_loop().call_later(self._tick_seconds, self._tick)
        if self.watched:
            self._silent_ticks += 1
            if self._silent_ticks > 8:
                self.abort(f"the link was cut off: no answer to pings for {8 * self._tick_seconds:g} s")
            else:
                self._ping()

    async def alive(self) -> bool:
        """Whether the other end answers a ping. Only a watched connection gives up by itself."""
        answered = self._answered = self._answered or asyncio.get_running_loop().create_future()
        self._ping()
        await asyncio.wait([answered, self.lost], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        return answered.done()

    def _ping(self) -> None:
        if not self.transport.is_closing():
            self._pinged = self._pinged or time.monotonic()
            self.h2.ping(bytes(8))
            self.connection.flush()

    def _ping_answered(self) -> None:
        if self._answered:
            self._answered.set_result(None)
            self._answered = None
        if self._pinged:
            self.round_trip, self._pinged = time.monotonic() - self._pinged, None

    def data_received(self, data: bytes) -> None:
        self._silent_ticks = 0
        view = memoryview(data)
        try:
            while view and not self.transport.is_closing():
                if self._remaining:
                    piece, view = view[: self._remaining], view[self._remaining :]
                    self._remaining -= len(piece)
                    self._take_payload(piece)
                else:
                    wanted = 9 - len(self._header)
                    self._header, view = self._header + view[:wanted], view[wanted:]
                    if len(self._header) == 9:
                        self._begin_frame()
        except ProtocolError:
            self.abort("the other end does not speak HTTP/2; is TLS set up at one end only?")

    def _begin_frame(self) -> None:
        header, self._header = self._header, b""
        length_and_type, flags, stream_id = struct.unpack(">IBI", header)
        self._remaining = length = length_and_type >> 8
        if length > FRAME_BYTES:
            raise ProtocolError
        stream, state = self.processor.streams.get(stream_id), self.h2.streams.get(stream_id)
        if (
            length_and_type & 255 == _DATA
            and length
            and not flags & _PADDED
            and stream
            and state
            and state.open
        ):
            self.h2._inbound_flow_control_window_manager.window_consumed(length)
            state._inbound_window_manager.window_consumed(length)
            self._target, self._ends_stream = cast(Pipe, stream.buffer), bool(flags & _END_STREAM)
        else:
            self._target = None
            super().data_received(header)

    def _take_payload(self, piece: memoryview) -> None:
        if self._target is None:
            super().data_received(bytes(piece))
            return
        self._target.add(piece, len(piece))
        if self._ends_stream and not self._remaining:
            super().data_received(_frame_header(0, _END_STREAM, self._target.id))

    async def open(self, path: str, authority: str) -> "Pipe":
        """Start a call to the other end."""
        stream = self.connection.create_stream() if not self.transport.is_closing() else None
        headers = [
            (":method", "POST"),
            (":scheme", "https" if self.certificate else "http"),
            (":path", path),
            (":authority", authority),
            ("te", "trailers"),
            ("content-type", "application/grpc"),
        ]
        if stream:
            with suppress(ProtocolError, RuntimeError):  # the connection closed while this call waited
                return Pipe(self, stream, await stream.send_request(headers, _processor=self.processor))
        raise LinkError("lost the tracker: the connection closed")


def client_connection(ping_timeout: float) -> Connection:
    return Connection(grpclib.client.Handler(), True, ping_timeout)


class Pipe:
    """The messages of one call, in both directions. To grpclib it is the stream's buffer."""

    def __init__(self, connection: Connection, stream: Stream, release: Callable[[], None]) -> None:
        self.connection = connection
        self.id = cast(int, stream.id)
        self.bytes_moved = 0
        self.broken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._stream = stream
        self._release: Callable[[], None] | None = release
        self._pieces: deque[memoryview] = deque()
        self._owed = 0  # bytes read but not yet returned to the sender's window
        self._ended = False
        self._arrival = asyncio.Event()
        self._call: grpclib.server.Stream[Any, Any] | None = None
        stream.buffer = cast(Any, self)
        stream.wrapper = cast(Any, self)

    def add(self, data: Bytes, ack_size: int) -> None:
        self._owed += ack_size - len(data)
        if not self._release:
            self._acknowledge(len(data))
        elif data:
            self._pieces.append(memoryview(data))
            self._arrival.set()

    def eof(self) -> None:
        self._ended = True
        self._arrival.set()

    def unacked_size(self) -> int:
        size, self._owed = self._owed + sum(map(len, self._pieces)), 0
        self._pieces.clear()
        return size

    def cancel(self, error: Exception | None = None) -> None:
        if not self.broken.done():
            self.broken.set_result(None)
        self.eof()
        self._stream.window_updated.set()

    def close(self) -> None:
        """Drop the call at once, and give its share of the window back."""
        self.cancel()
        release, self._release = self._release, None
        if release:
            if self._call is None and self._stream.closable:
                self._stream.reset_nowait()
            release()

    async def finish(self) -> None:
        """Tell the tracker that no more messages follow, and wait until it has ended the call."""
        if self._stream.closable:
            self.connection.h2.end_stream(self.id)
            self.connection.connection.flush()
        while await self._ready():
            self._acknowledge(len(self._pieces.popleft()))

    def error(self) -> UnpooledError:
        """Why no more messages come."""
        status = dict(self._stream.trailers or self._stream.headers or ())
        if "grpc-message" in status:
            name, _, message = decode_grpc_message(status["grpc-message"]).partition(": ")
            return errors.by_name(name, message or f"the tracker failed: {name}")
        lost = self.connection.lost
        reason = lost.result() if lost.done() else "the call was dropped"
        return LinkError(f"lost the tracker: {reason}" if self.connection.h2.config.client_side else reason)

    def _acknowledge(self, size: int) -> None:
        self._owed += size
        if self._owed >= _SMALL and not self.connection.transport.is_closing():
            owed, self._owed = self._owed, 0
            self.connection.connection.ack(self.id, owed)

    async def _ready(self) -> bool:
        while not self._pieces and not self._ended:
            self._arrival.clear()
            await self._arrival.wait()
        return bool(self._pieces)

    def _take(self, most: int) -> memoryview:
        piece = self._pieces.popleft()
        if len(piece) > most:
            self._pieces.appendleft(piece[most:])
            piece = piece[:most]
        self._acknowledge(len(piece))
        return piece

    async def read(self, size: int) -> memoryview:
        self.bytes_moved += size
        if self._pieces and len(self._pieces[0]) >= size:
            return self._take(size)
        # A payload comes last, so an aligned end aligns its numbers.
        whole, filled = np.empty(size + -size % 16, np.uint8).data[-size % 16 :], 0
        while filled < size:
            if not self._pieces and not await self._ready():
                raise self.error()
            piece = self._take(size - filled)
            whole[filled : filled + len(piece)] = piece
            filled += len(piece)
        return whole

    async def next_size(self) -> int | None:
        """The size of the next message, whose bytes are not held yet; None after the last one."""
        if not self._pieces and not await self._ready():
            if self.broken.done():
                raise self.error()
            return None
        compressed, size = struct.unpack(">?I", await self.read(5))
        if compressed:
            raise UsageError("compressed messages are not supported")
        return int(size)

    async def receive(self, limit: int) -> memoryview | None:
        size = await self.next_size()
        if size is not None and size > limit:
            raise LimitError(f"a message of {size} bytes is past the limit of {limit}")
        return None if size is None else await self.read(size)

    async def send(self, *parts: Bytes) -> None:
        """Send the parts as one message. They must not change until the other end has answered."""
        if self._call is not None and not self._call._send_message_done and not self.broken.done():
            self._call._send_message_done = True
            await self._call.send_initial_metadata()
        left = sum(map(len, parts)) + 5
        self.bytes_moved += left
        waiting = deque([struct.pack(">?I", False, left - 5), *parts])
        while left:
            size = min(left, await self._room())
            left -= size
            frame: list[Bytes] = [_frame_header(size, 0, self.id)]
            self.connection.h2.outbound_flow_control_window -= size
            self.connection.h2.streams[self.id].outbound_flow_control_window -= size
            while size:
                part = waiting.popleft()
                if len(part) > size:
                    waiting.appendleft(memoryview(part)[size:])
                    part = memoryview(part)[:size]
                frame.append(part)
                size -= len(part)
            self.connection.transport.writelines(_coalesced(frame))

    async def _room(self) -> int:
        h2, ready = self.connection.h2, self.connection.connection.write_ready
        while not self.broken.done() and self._stream.closable:
            if not ready.is_set():
                await ready.wait()
            elif (window := h2.local_flow_control_window(self.id)) > 0:
                return min(window, h2.max_outbound_frame_size, FRAME_BYTES)
            else:
                self._stream.window_updated.clear()
                await self._stream.window_updated.wait()
        raise self.error()


def _coalesced(parts: Sequence[Bytes]) -> list[Bytes]:
    """Join runs of small parts, as each part costs a TLS record."""
    joined: list[Bytes] = []
    run: list[Bytes] = []
    for part in parts:
        if len(part) < _SMALL:
            run.append(part)
        else:
            joined += [b"".join(run), part] if run else [part]
            run = []
    return [*joined, b"".join(run)] if run else joined


class _Calls(grpclib.server.Handler):
    connection: Connection

    def accept(self, stream: Stream, headers: Any, release_stream: Callable[[], Any]) -> None:
        pipe = Pipe(self.connection, stream, release_stream)
        super().accept(stream, headers, pipe.close)
        self._tasks[stream].add_done_callback(lambda _: pipe.close())

    def cancel(self, stream: Stream) -> None:
        if stream in self._tasks:
            super().cancel(stream)


Method = Callable[[Pipe], Awaitable[None]]


class Server(grpclib.server.Server):
    """Serves methods that take a Pipe, and turns their errors into statuses."""

    def __init__(self, methods: Mapping[str, Method], ping_timeout: float) -> None:
        super().__init__([], codec=ProtoCodec(), config=_CONFIG)
        self.connections: set[Connection] = set()
        self._ping_timeout = ping_timeout
        for path, method in methods.items():
            self._mapping[path] = Handler(_as_handler(method), Cardinality.STREAM_STREAM, bytes, bytes)

    @property
    def port(self) -> int:
        return int(cast(asyncio.Server, self._server).sockets[0].getsockname()[1])

    def stop_listening(self) -> None:
        cast(asyncio.Server, self._server).close()

    def close(self) -> None:
        super().close()
        for connection in list(self.connections):
            connection.abort("the tracker stopped")

    def _protocol_factory(self) -> H2Protocol:
        return _Accepted(self)


class _Accepted(Connection):
    def __init__(self, server: Server) -> None:
        calls = _Calls(server._mapping, server._codec, None, server.__dispatch__)
        super().__init__(calls, False, server._ping_timeout)
        calls.connection = self
        self._server, self._calls = server, calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        # Registered only now, since a failed TLS handshake never reports the connection as lost.
        super().connection_made(transport)
        server = self._server
        server.__gc_step__()
        server._handlers.add(self._calls)
        server.connections.add(self)
        self.lost.add_done_callback(lambda _: server.connections.discard(self))


def _as_handler(method: Method) -> Callable[[Any], Awaitable[None]]:
    async def handle(call: grpclib.server.Stream[Any, Any]) -> None:
        pipe = cast(Pipe, call._stream.buffer)
        pipe._call = call
        try:
            await method(pipe)
        except UnpooledError as error:
            message = f"{type(error).__name__}: {error}"[:2000]
            raise GRPCError(_STATUS.get(type(error), Status.ABORTED), message) from None

    return handle
