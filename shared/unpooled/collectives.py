"""One rank's side of the rounds, on the loop that owns its link."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from unpooled.errors import DeadlineError, UsageError
from unpooled.wire.link import FRAME_LIMIT, Link, checked, chunks_in
from unpooled.wire.messages import CHUNK_BYTES, Call, Calls, Method, Operation

Array = NDArray[Any]
Payload = bytes | Array
T = TypeVar("T")

_NOTHING = memoryview(b"")


def check_reduction(dtype: np.dtype[Any], op: str | None) -> None:
    kinds = {"sum": "iufc", "min": "biuf", "max": "biuf", "and": "biu", "or": "biu", "xor": "biu"}
    if op == "compensated" and dtype == np.complex128:
        return
    if op not in kinds:
        raise UsageError(f"op must be one of {', '.join(kinds)}, not {op!r}")
    if dtype.kind not in kinds[op]:
        bitwise = "bitwise " if op in ("and", "or", "xor") else ""
        raise UsageError(f"the {bitwise}operation {op!r} does not apply to {dtype}")


def _raw(payload: Payload) -> memoryview:
    return memoryview(payload) if isinstance(payload, bytes) else payload.reshape(-1).view(np.uint8).data


def _restored(call: Call, raw: NDArray[np.uint8]) -> Payload:
    return raw.tobytes() if call.dtype is None else raw.view(call.dtype).reshape(call.shape or ())


class Group:
    """Takes one call at a time, with C-contiguous arrays. After any error it is of no further use."""

    def __init__(self, link: Link, rank: int, world_size: int, patience: float) -> None:
        self.rank, self.world_size = rank, world_size
        self._link = link
        self._patience = patience + 10  # the tracker's own timeout names the culprit, so it goes first
        self._sequence = 0
        link.limit = FRAME_LIMIT + world_size * CHUNK_BYTES

    def _call(self, method: Method, payload: Payload = b"", **more: Any) -> Call:
        self._sequence += 1
        if not isinstance(payload, bytes):
            more |= {"dtype": payload.dtype.str, "shape": payload.shape}
        return Call(sequence=self._sequence - 1, method=method, size=len(_raw(payload)), **more)

    async def _exchange(
        self, call: Call, payload: Payload, receive: Callable[[], Coroutine[Any, Any, T]]
    ) -> T:
        if call.size <= 4 * CHUNK_BYTES:  # fits the window, so sending cannot wait on our own reading
            await self._link.send_payload(call, _raw(payload))
            return await receive()
        upload = asyncio.create_task(self._link.send_payload(call, _raw(payload)))
        try:
            return await receive()
        finally:
            upload.cancel()
            await asyncio.gather(upload, return_exceptions=True)

    async def _next(self) -> tuple[Any, memoryview]:
        try:
            async with asyncio.timeout(self._patience):
                return await self._link.receive()
        except TimeoutError:
            raise DeadlineError(f"the tracker left a round open for {self._patience:g} s") from None

    async def allreduce(self, array: Array, op: Operation = "sum", root: int | None = None) -> Array:
        """With a root, the other ranks get an empty array."""
        call = self._call("allreduce", array, op=op, root=root)
        result = np.empty_like(array) if root in (None, self.rank) else np.empty(0, array.dtype)

        async def receive() -> Array:
            raw = _raw(result)
            for step in range(chunks_in(call.size)):
                raw[step * CHUNK_BYTES : (step + 1) * CHUNK_BYTES] = (await self._next())[1]
            return result

        return await self._exchange(call, array, receive)

    async def _gather(self, call: Call, payload: Payload) -> list[Payload]:
        """What each rank sent. The tracker does not send a rank its own bytes back."""

        async def receive() -> list[Payload]:
            head, body = await self._next()
            calls = checked(head, Calls).calls
            others = {r: np.empty(c.size, np.uint8) for r, c in enumerate(calls) if r != self.rank}
            for step in range(chunks_in(max(c.size for c in calls))):
                if step:
                    body = (await self._next())[1]
                for raw in others.values():
                    place = raw.data[step * CHUNK_BYTES : (step + 1) * CHUNK_BYTES]
                    place[:], body = body[: len(place)], body[len(place) :]
            own = payload if isinstance(payload, bytes) else payload.copy()
            return [_restored(c, others[r]) if r in others else own for r, c in enumerate(calls)]

        return await self._exchange(call, payload, receive)

    async def allgather(self, payload: Payload) -> list[Payload]:
        return await self._gather(self._call("allgather", payload), payload)

    async def broadcast(self, payload: Payload, root: int) -> Payload:
        return (await self._gather(self._call("broadcast", payload, root=root), payload))[root]

    async def barrier(self) -> None:
        await self._exchange(self._call("barrier"), b"", self._next)

    async def refuse(self, reason: str) -> None:
        """Use up a turn, so that ranks that did make this call fail instead of pairing with the next."""
        await self._link.send(self._call("refusal", reason=reason[:500]), _NOTHING)


class BlockingGroup:
    """A group for straight-line code in a thread, which keeps that code's work off the loop."""

    def __init__(self, group: Group) -> None:
        self.rank, self.world_size = group.rank, group.world_size
        self._group, self._loop = group, asyncio.get_running_loop()

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def allreduce(self, array: Array, op: Operation = "sum", root: int | None = None) -> Array:
        return self.wait(self._group.allreduce(array, op, root))

    def allgather(self, data: bytes) -> list[bytes]:
        return [bytes(part) for part in self.wait(self._group.allgather(data))]
