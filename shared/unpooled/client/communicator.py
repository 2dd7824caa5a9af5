"""Collective calls for any program."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from unpooled.bridge import LoopThread
from unpooled.protocol.errors import UnpooledError, UsageError
from unpooled.protocol.messages import MAX_PAYLOAD_BYTES, Join, Welcome
from unpooled.settings import CommunicatorSettings
from unpooled.transport.collectives import Array, BlockingGroup, Group, Payload, check_reduction
from unpooled.transport.dial import Line, dial
from unpooled.transport.link import Link
lazy from unpooled.exact.pool import MaskedPool
lazy from unpooled.security.identity import Credentials


def _as_array(data: ArrayLike) -> Array:
    try:
        array = np.asarray(data)
    except (TypeError, ValueError) as error:
        raise UsageError(f"not an array: {error}") from None
    if array.dtype.kind not in "biufcmMSU" or not array.dtype.itemsize:
        raise UsageError(
            f"expected bytes or an array of plain values, not {array.dtype} ({type(data).__name__})"
        )
    if array.nbytes > MAX_PAYLOAD_BYTES:
        raise UsageError(f"{array.nbytes} bytes are past the limit of {MAX_PAYLOAD_BYTES} for one call")
    return np.asarray(array, array.dtype.newbyteorder("<"), order="C")


def _as_payload(data: Any) -> Payload:
    if isinstance(data, str):
        raise UsageError("expected bytes or an array, not str; encode it first")
    return bytes(data) if isinstance(data, bytes | bytearray | memoryview) else _as_array(data)


class Communicator:
    """One rank of a run. Every rank makes the same calls in the same order.

    A call that fails or is cancelled ends the run: the other ranks get a PeerError, and later calls
    here raise. Only a call that every rank refuses for its arguments leaves the run usable.

    The connection lives in a thread of its own, so a rank that computes for hours on the caller's
    loop still answers pings.
    """

    rank: int
    world_size: int

    def __init__(self, settings: CommunicatorSettings) -> None:
        self._settings = settings
        self._bridge = LoopThread("unpooled")
        self._loop = self._bridge.loop
        self._turn = asyncio.Lock()
        self._ended: UnpooledError | None = None
        self._line: Line | None = None
        self._link: Link | None = None
        self._task: asyncio.Task[None] | None = None  # the loop's own reference is weak
        self._pool: MaskedPool | None = None

    async def allreduce(
        self,
        array: ArrayLike,
        op: Literal["sum", "min", "max", "and", "or", "xor"] = "sum",
        *,
        masked: bool = False,
    ) -> Array:
        """Combine equal-shaped arrays element by element, in rank order.

        With `masked`, the tracker sees neither the parts nor their sum, and floats are summed exactly.
        """

        def prepare() -> Awaitable[Array]:
            values = _as_array(array)
            check_reduction(values.dtype, op)
            if not masked:
                return self._group.allreduce(values, op)
            if op != "sum" or values.dtype.char in "gG":
                raise UsageError("masked=True needs op='sum' and at most double precision")
            return asyncio.to_thread(self._masked_sum, values)

        return await self._take_turn(prepare)

    @overload
    async def allgather(self, data: bytes | bytearray | memoryview) -> list[bytes]: ...
    @overload
    async def allgather(self, data: Array) -> list[Array]: ...
    async def allgather(self, data: Any) -> list[Any]:
        """Every rank's bytes or array, in rank order. Sizes may differ."""
        return await self._take_turn(lambda: self._group.allgather(_as_payload(data)))

    async def broadcast(self, data: bytes | ArrayLike | None = None, root: int = 0) -> Any:
        """The root's bytes or array. What the other ranks pass is ignored."""

        def prepare() -> Awaitable[Payload]:
            if not isinstance(root, int | np.integer) or not 0 <= root < self.world_size:
                raise UsageError(f"root {root!r} is outside a world size of {self.world_size}")
            return self._group.broadcast(_as_payload(data) if root == self.rank else b"", int(root))

        return await self._take_turn(prepare)

    async def barrier(self) -> None:
        """Return once every rank has called this."""
        await self._take_turn(self._group.barrier)

    def _masked_sum(self, values: Array) -> Array:
        if self._pool is None:
            credentials = Credentials.of(self._settings)
            self._pool = MaskedPool(self._blocking, self._settings.task_id, credentials)
        return self._pool.sum_array(values)

    async def _take_turn[T](self, prepare: Callable[[], Awaitable[T]]) -> T:
        async with self._turn:
            if self._ended:
                raise type(self._ended)(*self._ended.args)
            try:
                return await self._in_thread(partial(self._perform, prepare))
            except asyncio.CancelledError:
                self._ended = UsageError("a call was cancelled, which ended this communicator")
                if self._link and not self._loop.is_closed():
                    self._loop.call_soon_threadsafe(self._link.pipe.close)
                raise

    async def _perform[T](self, prepare: Callable[[], Awaitable[T]]) -> T:
        try:
            work = prepare()
        except UsageError as error:
            with suppress(UnpooledError):
                await self._group.refuse(str(error))
            raise
        try:
            return await work
        except Exception as error:
            known = error if isinstance(error, UnpooledError) else UsageError(f"a call failed: {error!r}")
            self._ended = self._ended or known
            if self._link:
                self._link.pipe.close()
            raise

    def _in_thread[T](self, work: Callable[[], Awaitable[T]]) -> asyncio.Future[T]:
        """Like run_coroutine_threadsafe, at half the cost, which is much of a small call's."""
        caller = asyncio.get_running_loop()
        answer: asyncio.Future[T] = caller.create_future()

        def settle(setter: Callable[[Any], None], value: object) -> None:
            if not answer.done():
                setter(value)

        async def run() -> None:
            try:
                caller.call_soon_threadsafe(settle, answer.set_result, await work())
            except Exception as error:
                caller.call_soon_threadsafe(settle, answer.set_exception, error)

        def start() -> None:
            self._task = self._loop.create_task(run())

        self._loop.call_soon_threadsafe(start)
        return answer

    async def _join(self) -> None:
        settings = self._settings
        self._line = await dial(settings)
        self._link = await self._line.call("Collect")
        await self._link.send(
            Join(**settings.model_dump(include={"task_id", "rank", "world_size", "timeout"}))
        )
        welcome = await self._link.opening(Welcome)
        self.rank, self.world_size = welcome.rank, welcome.world_size
        self._link.near = welcome.near
        self._group = Group(self._link, self.rank, self.world_size, welcome.patience)
        self._blocking = BlockingGroup(self._group)

    async def _leave(self, idle: bool) -> None:
        if self._link and idle:
            # Once the tracker has let go, the same rank can join the next run at once.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._link.pipe.finish(), 2)
        if self._line:
            self._line.close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        if not self._link:
            for task in others:
                task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    def _stop(self, idle: bool) -> None:
        self._bridge.close(after=self._leave(idle))


@asynccontextmanager
async def communicator(**settings: Any) -> AsyncIterator[Communicator]:
    """Join a run as one rank. Keywords such as `rank=` win over the FEDERATED_* variables."""
    joined = Communicator(CommunicatorSettings.load(**settings))
    try:
        await joined._in_thread(joined._join)
        yield joined
    finally:
        joined._ended = UsageError("this communicator is closed")
        await asyncio.shield(asyncio.to_thread(joined._stop, not joined._turn.locked()))
