"""One rank's side of the rounds, on the loop that owns its link."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from copy import copy
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unpooled.protocol.errors import MismatchError, UsageError
from unpooled.protocol.messages import CHUNK_BYTES, Call, Calls, Head, Method, Operation
from unpooled.transport.link import FRAME_LIMIT, Link, checked, chunks_in

Array = NDArray[Any]
Payload = bytes | Array

_KINDS = {"sum": "iufc", "min": "biuf", "max": "biuf", "and": "biu", "or": "biu", "xor": "biu"}
_FITS_WINDOW = 1 << 20  # sending this much cannot wait on our own reading


def check_reduction(dtype: np.dtype[Any], op: str | None) -> None:
    if not isinstance(op, str) or op not in _KINDS:
        raise UsageError(f"op must be one of {', '.join(_KINDS)}, not {op!r}")
    if dtype.kind not in _KINDS[op]:
        bitwise = "bitwise " if op in ("and", "or", "xor") else ""
        raise UsageError(f"the {bitwise}operation {op!r} does not apply to {dtype}")


def _raw(payload: Payload) -> memoryview:
    return memoryview(payload) if isinstance(payload, bytes) else payload.reshape(-1).view(np.uint8).data


def _restored(call: Call, raw: NDArray[np.uint8]) -> Payload:
    try:
        return raw.tobytes() if call.dtype is None else raw.view(call.dtype).reshape(call.shape or ())
    except TypeError, ValueError:
        raise MismatchError(f"a rank sent {call.size} bytes as {call.dtype} of shape {call.shape}") from None


class Group:
    """Takes one call at a time, with C-contiguous arrays. After any error it is of no further use."""

    def __init__(self, link: Link, rank: int, world_size: int, patience: float) -> None:
        self.rank, self.world_size = rank, world_size
        self._link = link
        self._patience = patience + 10  # the tracker's own timeout names the culprit, so it goes first
        self._sequence = 0
        link.limit = FRAME_LIMIT + world_size * 2 * CHUNK_BYTES

    def _call(self, method: Method, payload: Payload = b"", **more: Any) -> Call:
        self._sequence += 1
        if isinstance(payload, bytes):
            more["size"] = len(payload)
        else:
            more |= {"size": payload.nbytes, "dtype": payload.dtype.str, "shape": payload.shape}
        return Call(sequence=self._sequence - 1, method=method, **more)

    async def _exchange[T](self, call: Call, payload: Payload, receive: Callable[[], Awaitable[T]]) -> T:
        if call.size <= _FITS_WINDOW:
            await self._link.send_payload(call, _raw(payload))
            return await receive()
        upload = asyncio.create_task(self._link.send_payload(call, _raw(payload)))
        try:
            return await receive()
        finally:
            upload.cancel()
            await asyncio.gather(upload, return_exceptions=True)

    def _next(self) -> Awaitable[tuple[Head | None, memoryview]]:
        return self._link.receive(self._patience)

    async def allreduce(self, array: Array, op: Operation = "sum", root: int | None = None) -> Array:
        """With a root, the other ranks get an empty array."""
        call = self._call("allreduce", array, op=op, root=root)

        async def receive() -> Array:
            result = np.empty(array.shape if root in (None, self.rank) else 0, array.dtype)
            raw, chunk = _raw(result), self._link.chunk_bytes(call)
            for step in range(chunks_in(call.size, chunk)):
                raw[step * chunk : (step + 1) * chunk] = (await self._next())[1]
            return result

        return await self._exchange(call, array, receive)

    async def _gather(self, call: Call, payload: Payload, senders: Sequence[int]) -> list[Payload]:
        """What each sender sent. The tracker does not send a rank its own bytes back."""

        async def receive() -> list[Payload]:
            head, body = await self._next()
            calls = dict(zip(senders, checked(head, Calls).calls, strict=True))
            others = {r: np.empty(c.size, np.uint8) for r, c in calls.items() if r != self.rank}
            chunk = self._link.chunk_bytes(call)
            for step in range(chunks_in(max(c.size for c in calls.values()), chunk)):
                if step:
                    body = (await self._next())[1]
                for raw in others.values():
                    place = raw.data[step * chunk : (step + 1) * chunk]
                    place[:], body = body[: len(place)], body[len(place) :]
            return [_restored(c, others[r]) if r in others else copy(payload) for r, c in calls.items()]

        return await self._exchange(call, payload, receive)

    async def allgather(self, payload: Payload) -> list[Payload]:
        return await self._gather(self._call("allgather", payload), payload, range(self.world_size))

    async def broadcast(self, payload: Payload, root: int) -> Payload:
        return (await self._gather(self._call("broadcast", payload, root=root), payload, [root]))[0]

    async def barrier(self) -> None:
        await self._exchange(self._call("barrier"), b"", self._next)

    async def refuse(self, reason: str) -> None:
        """Use up a turn, so that ranks that did make this call fail instead of pairing with the next."""
        await self._link.send(self._call("refusal", reason=reason[:500]))


class BlockingGroup:
    """A group for straight-line code in a thread, which keeps that code's work off the loop."""

    def __init__(self, group: Group) -> None:
        self.rank, self.world_size = group.rank, group.world_size
        self._group, self._loop = group, asyncio.get_running_loop()

    def wait[T](self, work: Coroutine[Any, Any, T]) -> T:
        """As `run_coroutine_threadsafe`, without the cost of its second future."""
        done: SimpleQueue[asyncio.Task[T]] = SimpleQueue()
        self._loop.call_soon_threadsafe(lambda: self._loop.create_task(work).add_done_callback(done.put))
        return done.get().result()

    def allreduce(self, array: Array, op: Operation = "sum", root: int | None = None) -> Array:
        return self.wait(self._group.allreduce(array, op, root))

    def allgather(self, data: bytes) -> list[bytes]:
        return [bytes(part) for part in self.wait(self._group.allgather(data))]
