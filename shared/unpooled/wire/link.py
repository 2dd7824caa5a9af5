"""Frames, each an optional typed head and a chunk of payload, over one call."""

import asyncio
from typing import TypeVar

from pydantic import ValidationError

from unpooled.errors import DeadlineError, UsageError, explain
from unpooled.settings import ABSENT_SECONDS
from unpooled.wire import fields
from unpooled.wire.http2 import Bytes, Pipe
from unpooled.wire.messages import CHUNK_BYTES, Head, heads

FRAME_LIMIT = 4 << 20
_HEAD, _BODY = 1, 2
_EMPTY = memoryview(b"")

H = TypeVar("H", bound=Head)


def path(method: str) -> str:
    return f"/unpooled.Tracker/{method}"


def encode(head: Head) -> bytes:
    text = head.model_dump_json().encode()
    return fields.prefix(_HEAD, len(text)) + text


def chunks_in(size: int) -> int:
    """An empty payload takes one chunk too."""
    return max(1, -(-size // CHUNK_BYTES))


class Link:
    def __init__(self, pipe: Pipe) -> None:
        self.pipe = pipe
        self.limit = FRAME_LIMIT

    async def send(self, head: Head | bytes = b"", *body: Bytes) -> None:
        """`head` may be encoded already, for sending to many."""
        start = head if isinstance(head, bytes) else encode(head)
        await self.pipe.send(start + fields.prefix(_BODY, sum(map(len, body))), *body)

    async def send_payload(self, head: Head, payload: memoryview) -> None:
        await self.send(head, payload[:CHUNK_BYTES])
        for start in range(CHUNK_BYTES, len(payload), CHUNK_BYTES):
            await self.send(b"", payload[start : start + CHUNK_BYTES])

    async def receive_or_end(self) -> tuple[Head | None, memoryview] | None:
        message = await self.pipe.receive(self.limit)
        if message is None:
            return None
        _, found = fields.parse(message)
        try:
            head = heads().validate_json(bytes(found[_HEAD])) if _HEAD in found else None
        except ValidationError as error:
            raise UsageError(f"a frame is malformed, or of another version: {explain(error)}") from None
        return head, found.get(_BODY, _EMPTY)

    async def receive(self) -> tuple[Head | None, memoryview]:
        frame = await self.receive_or_end()
        if frame is None:
            raise self.pipe.error()
        return frame

    async def expect(self, kind: type[H]) -> H:
        return checked((await self.receive())[0], kind)

    async def opening(self, kind: type[H]) -> H:
        """The first frame of a call, which the other end sends without delay."""
        try:
            async with asyncio.timeout(ABSENT_SECONDS):
                return await self.expect(kind)
        except TimeoutError:
            raise DeadlineError(f"no {kind.__name__} frame came within {ABSENT_SECONDS:g} s") from None


def checked(head: Head | None, kind: type[H]) -> H:
    if not isinstance(head, kind):
        raise UsageError(f"expected a {kind.__name__} frame, not {type(head).__name__}")
    return head
