"""All that touches the internals of grpclib and h2.

They keep the connection, its streams, headers and windows. This module adds what they lack: large
frames, payloads that bypass their copies, sizes checked before bytes are held, pings that a stalled
loop does not trip, and the release of a stream that is reset before its handler starts.
"""

import asyncio
import hmac
import socket
import struct
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, cast

import grpclib.client
import grpclib.server
from grpclib.config import Configuration
from grpclib.const import Cardinality, Handler, Status
from grpclib.encoding.proto import ProtoCodec
from grpclib.exceptions import GRPCError
from grpclib.metadata import decode_grpc_message
from grpclib.protocol import AbstractHandler, H2Protocol, Stream
from h2.config import H2Configuration
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes

from unpooled.protocol import errors
from unpooled.protocol.errors import DeadlineError, LimitError, LinkError, UnpooledError, UsageError
from unpooled.transport import frames
from unpooled.transport.frames import DATA, END_STREAM, FRAME_BYTES, HEADER, PADDED, WINDOW_UPDATE
from unpooled.transport.frames import Bytes as Bytes

STREAM_WINDOW = 4 << 20
CLIENT_STREAM_WINDOW = 16 << 20  # a client's refills queue behind a whole window of its own upload
CONNECTION_WINDOW = 160 << 20  # h2 refills it by halves; stalled streams must not starve the others
_RETURNED_AT_ONCE = 1 << 19
_ANALYST_PATIENCE = 3
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_MESSAGE = struct.Struct(">?I")  # compressed, size
_config = partial(Configuration, _keepalive_time=None, http2_connection_window_size=CONNECTION_WINDOW)
_STATUS = {
    errors.AccessError: Status.PERMISSION_DENIED,
    errors.PolicyError: Status.PERMISSION_DENIED,
    errors.DeadlineError: Status.DEADLINE_EXCEEDED,
    errors.LimitError: Status.RESOURCE_EXHAUSTED,
    errors.MismatchError: Status.INVALID_ARGUMENT,
    errors.UsageError: Status.INVALID_ARGUMENT,
    errors.MembershipError: Status.FAILED_PRECONDITION,
}


class Connection(asyncio.BufferedProtocol):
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
        window = CLIENT_STREAM_WINDOW if client else STREAM_WINDOW
        self._inner = H2Protocol(handler, _config(http2_stream_window_size=window), config)
        self._splitter = frames.Splitter(b"" if client else _PREFACE, self._take_frame)
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._answered: asyncio.Future[None] | None = None
        self.watched = client  # an analyst's busy loop may miss pings, so the tracker opts in
        self.jobs = 0  # while it has some, an analyst too is watched, with more patience
        self.round_trip: float | None = None
        self.distance = float("inf")  # the least round trip, since a busy peer answers late
        self.ping_timeout = ping_timeout
        self._tick_seconds = ping_timeout / 8
        self._silent_ticks = 0
        self._pinged: float | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._inner.connection_made(transport)
        self.connection, self.processor = self._inner.connection, self._inner.processor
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

    def pause_writing(self) -> None:
        self.connection.pause_writing()

    def resume_writing(self) -> None:
        self.connection.resume_writing()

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
        if not (self.watched or self.jobs):
            self._silent_ticks = 0
        else:
            self._silent_ticks += 1
            seconds = (self._silent_ticks - 1) * self._tick_seconds
            if seconds >= self.ping_timeout * (1 if self.watched else _ANALYST_PATIENCE):
                self.abort(f"the link was cut off: no answer to pings for {seconds:g} s")
            else:
                self._ping()

    async def alive(self) -> bool:
        """Whether the other end answers a ping. Only a watched connection gives up by itself."""
        answered = self._answered = self._answered or asyncio.get_running_loop().create_future()
        self._ping()
        await asyncio.wait([answered, self.lost], return_when=asyncio.FIRST_COMPLETED)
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
            self.distance = min(self.distance, self.round_trip)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._splitter.space()

    def buffer_updated(self, nbytes: int) -> None:
        self._silent_ticks = 0
        try:
            self._splitter.filled(nbytes)
        except frames.FramingError, ProtocolError:
            self.abort("the other end does not speak HTTP/2; is TLS set up at one end only?")

    def _take_frame(self, frame: memoryview) -> None:
        if self.transport.is_closing():
            return
        length_and_type, flags, stream_id = HEADER.unpack_from(frame)
        stream, state = self.processor.streams.get(stream_id), self.h2.streams.get(stream_id)
        kind, body = length_and_type & 255, frame[HEADER.size :]
        if kind == DATA and not flags & PADDED and stream and state and state.open:
            self.h2._inbound_flow_control_window_manager.window_consumed(len(body))
            state._inbound_window_manager.window_consumed(len(body))
            cast(Pipe, stream.buffer).add(body, len(body))
            if flags & END_STREAM:
                self._inner.data_received(HEADER.pack(DATA, END_STREAM, stream_id))
        elif kind == WINDOW_UPDATE and len(body) == 4 and stream and state:
            state.outbound_flow_control_window += int.from_bytes(body) & 0x7FFFFFFF
            stream.window_updated.set()
        else:
            self._inner.data_received(bytes(frame))

    async def open(self, path: str, authority: str, token: str | None = None) -> Pipe:
        """Start a call to the other end."""
        stream = self.connection.create_stream() if not self.transport.is_closing() else None
        headers = [
            (":method", "POST"),
            (":scheme", "https" if self.certificate else "http"),
            (":path", path),
            (":authority", authority),
            ("te", "trailers"),
            ("content-type", "application/grpc"),
            *([("authorization", f"Bearer {token}")] if token else []),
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
        self._arrival: asyncio.Future[bool] | None = None
        self._call: grpclib.server.Stream[Any, Any] | None = None
        stream.buffer = cast(Any, self)
        stream.wrapper = cast(Any, self)

    def add(self, data: Bytes, ack_size: int) -> None:
        self._owed += ack_size - len(data)
        if not self._release:
            self._acknowledge(len(data))
        elif data:
            self._pieces.append(memoryview(data))
            self._wake()

    def eof(self) -> None:
        self._ended = True
        self._wake()

    def _wake(self, in_time: bool = True) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(in_time)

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
        while await self._ready(None):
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
        if self._owed >= _RETURNED_AT_ONCE and not self.connection.transport.is_closing():
            owed, self._owed = self._owed, 0
            self.connection.connection.ack(self.id, owed)

    async def _ready(self, patience: float | None) -> bool:
        if not self._pieces and not self._ended:
            self._arrival = (loop := self.broken.get_loop()).create_future()
            timer = loop.call_later(patience, self._wake, False) if patience else None
            try:
                if not await self._arrival:
                    raise DeadlineError(f"the other end of the call sent nothing for {patience:g} s")
            finally:
                if timer:
                    timer.cancel()
        return bool(self._pieces)

    def _take(self, most: int) -> memoryview:
        piece = self._pieces.popleft()
        if len(piece) > most:
            self._pieces.appendleft(piece[most:])
            piece = piece[:most]
        self._acknowledge(len(piece))
        return piece

    async def read(self, size: int, patience: float | None = None) -> memoryview:
        """`patience` bounds each pause, not the whole."""
        self.bytes_moved += size
        if self._pieces and len(self._pieces[0]) >= size:
            return self._take(size)
        whole, filled = frames.allocate(size), 0
        while filled < size:
            if not await self._ready(patience):
                raise self.error()
            piece = self._take(size - filled)
            whole[filled : filled + len(piece)] = piece
            filled += len(piece)
        return whole

    async def next_size(self, patience: float | None = None) -> int | None:
        """The size of the next message, whose bytes are not held yet; None after the last one."""
        if not await self._ready(patience):
            if self.broken.done():
                raise self.error()
            return None
        compressed, size = _MESSAGE.unpack(await self.read(_MESSAGE.size, patience))
        if compressed:
            raise UsageError("compressed messages are not supported")
        return int(size)

    async def receive(self, limit: int, patience: float | None = None) -> memoryview | None:
        if self._pieces or await self._ready(patience):
            size = len(piece := self._pieces[0]) - _MESSAGE.size
            if 0 <= size <= limit and _MESSAGE.unpack_from(piece) == (False, size):  # a message a frame
                self.bytes_moved += len(piece)
                return self._take(len(piece))[_MESSAGE.size :]
        stated = await self.next_size(patience)
        if stated is not None and stated > limit:
            raise LimitError(f"a message of {stated} bytes is past the limit of {limit}")
        return None if stated is None else await self.read(stated, patience)

    async def send(self, *parts: Bytes, last: bool = False) -> None:
        """Send the parts as one message. They must not change until the other end has answered.

        With `last`, a server's status goes in the same write: each write wakes the client once more.
        """
        left = sum(map(len, parts)) + _MESSAGE.size
        self.bytes_moved += left
        whole = left <= FRAME_BYTES and not last  # if cut in two, it would cost its reader a copy
        waiting = deque([_MESSAGE.pack(False, left - _MESSAGE.size), *parts])
        h2, ready = self.connection.h2, self.connection.connection.write_ready
        while left:
            state = h2.streams.get(self.id)
            if self.broken.done() or not state or not state.open or self.connection.transport.is_closing():
                raise self.error()
            window = min(h2.outbound_flow_control_window, state.outbound_flow_control_window)
            if not ready.is_set():
                await ready.wait()
            elif window <= 0 or (
                whole and window < left and h2.remote_settings.initial_window_size >= STREAM_WINDOW
            ):
                self._stream.window_updated.clear()
                await self._stream.window_updated.wait()
            else:
                size = min(left, window, h2.max_outbound_frame_size, FRAME_BYTES)
                left -= size
                h2.outbound_flow_control_window -= size
                state.outbound_flow_control_window -= size
                self._write(frames.data_frame(self.id, waiting, size), last and not left)

    def _write(self, frame: list[Bytes], last: bool) -> None:
        h2, call = self.connection.h2, self._call
        if call and not call._send_initial_metadata_done:
            call._send_initial_metadata_done = True
            h2.send_headers(self.id, [(":status", "200"), ("content-type", "application/grpc")])
            frame[0] = h2.data_to_send() + frame[0]
        if call and last:
            call._send_trailing_metadata_done = True
            h2.send_headers(self.id, [("grpc-status", "0")], end_stream=True)
            frame.append(h2.data_to_send())
        self.connection.transport.writelines(frame)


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

    def __init__(self, methods: Mapping[str, Method], ping_timeout: float, token: str | None = None) -> None:
        super().__init__([], codec=ProtoCodec())
        self.connections: set[Connection] = set()
        self._ping_timeout = ping_timeout
        for path, method in methods.items():
            self._mapping[path] = Handler(_as_handler(method, token), Cardinality.STREAM_STREAM, bytes, bytes)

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
        return cast(H2Protocol, _Accepted(self))


class _Accepted(Connection):
    def __init__(self, server: Server) -> None:
        calls = _Calls(server._mapping, server._codec, None, server.__dispatch__)
        super().__init__(calls, False, server._ping_timeout)
        calls.connection = self
        self._server, self._calls = server, calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        # Registered only now, since a failed TLS handshake never reports the connection as lost.
        super().connection_made(transport)
        # An analyst is not pinged, so only this frees the connection of one whose machine has gone.
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._inner.data_received(_PREFACE)  # the splitter checks the real one
        cast(Any, self.h2._closed_streams)._size_limit = 1024  # each XGBoost call is a stream
        server = self._server
        server.__gc_step__()
        server._handlers.add(self._calls)
        server.connections.add(self)
        self.lost.add_done_callback(lambda _: server.connections.discard(self))


def _as_handler(method: Method, token: str | None) -> Callable[[Any], Awaitable[None]]:
    async def handle(call: grpclib.server.Stream[Any, Any]) -> None:
        pipe = cast(Pipe, call._stream.buffer)
        pipe._call = call
        try:
            given = str(call.metadata.get("authorization", "")) if call.metadata else ""
            if token and not hmac.compare_digest(given.encode(), f"Bearer {token}".encode()):
                raise errors.AccessError("this tracker is private, and FEDERATED_TOKEN is not its token")
            await method(pipe)
        except UnpooledError as error:
            status = next((_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS), Status.ABORTED)
            raise GRPCError(status, f"{errors.name_of(error)}: {error}"[:2000]) from None

    return handle
