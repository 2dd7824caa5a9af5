"""Frames, each an optional typed head and a chunk of payload, over one call."""

import asyncio

from pydantic import ValidationError

from unpooled.protocol.errors import DeadlineError, UsageError, explain
from unpooled.protocol.messages import CHUNK_BYTES, Call, Head, heads
from unpooled.settings import ABSENT_SECONDS
from unpooled.transport import fields
from unpooled.transport.http2 import Bytes, Pipe

FRAME_LIMIT = 4 << 20
_HEAD, _BODY = 1, 2
_EMPTY = memoryview(b"")


def path(method: str) -> str:
    return f"/unpooled.Tracker/{method}"


def encode(head: Head) -> bytes:
    text = head.__pydantic_serializer__.to_json(head)
    return fields.prefix(_HEAD, len(text)) + text


def _decode(message: memoryview) -> tuple[Head | None, memoryview]:
    _, found = fields.parse(message)
    try:
        head = heads().validator.validate_json(bytes(found[_HEAD])) if _HEAD in found else None
    except ValidationError as error:
        raise UsageError(f"a frame is malformed, or of another version: {explain(error)}") from None
    return head, found.get(_BODY, _EMPTY)


def chunks_in(size: int, chunk: int = CHUNK_BYTES) -> int:
    """An empty payload takes one chunk too."""
    return max(1, -(-size // chunk))


class Link:
    def __init__(self, pipe: Pipe) -> None:
        self.pipe = pipe
        self.limit = FRAME_LIMIT
        self.near = False

    def chunk_bytes(self, head: Head) -> int:
        """Far away, a round lags by the time that one chunk takes. Nearby, each step's overhead counts."""
        if not isinstance(head, Call):
            return CHUNK_BYTES * (4 if self.near else 1)
        if not self.near:
            return CHUNK_BYTES // (8 if head.method == "allreduce" and head.size <= 4 * CHUNK_BYTES else 1)
        return CHUNK_BYTES * (4 if head.method == "allreduce" and head.size > 8 * CHUNK_BYTES else 2)

    async def send(self, head: Head | bytes = b"", *body: Bytes) -> None:
        """`head` may be encoded already, for sending to many."""
        start = head if isinstance(head, bytes) else encode(head)
        await self.pipe.send(start + fields.prefix(_BODY, sum(map(len, body))), *body)

    async def send_payload(self, head: Head, payload: memoryview) -> None:
        chunk = self.chunk_bytes(head)
        await self.send(head, payload[:chunk])
        for start in range(chunk, len(payload), chunk):
            await self.send(b"", payload[start : start + chunk])

    async def receive_or_end(self) -> tuple[Head | None, memoryview] | None:
        message = await self.pipe.receive(self.limit)
        return None if message is None else _decode(message)

    async def receive(self, patience: float | None = None) -> tuple[Head | None, memoryview]:
        message = await self.pipe.receive(self.limit, patience)
        if message is None:
            raise self.pipe.error()
        return _decode(message)

    async def expect[H: Head](self, kind: type[H]) -> H:
        return checked((await self.receive())[0], kind)

    async def opening[H: Head](self, kind: type[H]) -> H:
        """The first frame of a call, which the other end sends without delay."""
        try:
            async with asyncio.timeout(ABSENT_SECONDS):
                return await self.expect(kind)
        except TimeoutError:
            raise DeadlineError(f"no {kind.__name__} frame came within {ABSENT_SECONDS:g} s") from None


def checked[H: Head](head: Head | None, kind: type[H]) -> H:
    if not isinstance(head, kind):
        raise UsageError(f"expected a {kind.__name__} frame, not {type(head).__name__}")
    return head
