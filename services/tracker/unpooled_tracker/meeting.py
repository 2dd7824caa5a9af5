"""Carries out a Run's decisions: ranks wait here for each step, and hear of its failure."""

import asyncio
from functools import cached_property

from unpooled.protocol.errors import UnpooledError, UsageError
from unpooled.protocol.messages import Call, Calls
from unpooled.transport.link import Link, chunks_in, encode
from unpooled_tracker.reduction import reduce
from unpooled_tracker.rounds import Run, Step

_CHECK_SECONDS = 0.1
_MAX_BYTES_ON_LOOP = 8 << 20
_NOTHING = memoryview(b"")


class Outcome:
    """What a step sends back: the reduced chunk, or the senders' chunks."""

    def __init__(self, step: Step) -> None:
        call = step.calls[0]
        self.reduced = reduce(call, step.chunks) if call.method == "allreduce" else None
        senders = [] if call.method == "allreduce" else range(len(step.calls))
        self._calls = step.calls
        if call.method == "broadcast" and call.root is not None:
            senders, self._calls = [call.root], [step.calls[call.root]]
        self.chunks = {rank: step.chunks[rank] for rank in senders}

    @cached_property
    def head(self) -> bytes:
        return encode(Calls(calls=self._calls))

    @cached_property
    def largest(self) -> int:
        return max(call.size for call in self._calls)


class Meeting:
    def __init__(self, run: Run, near: bool = False) -> None:
        self.run, self.near = run, near
        self.successor: Meeting | None = None  # the run that an XGBoost rank left this one for
        self._loop = asyncio.get_running_loop()
        self._waiters: list[asyncio.Future[Outcome]] = []
        self._timer: asyncio.TimerHandle | None = None

    def leave(self, rank: int, how: str) -> None:
        self.run.leave(rank, how)
        self._spread_failure()

    def fail(self, error: UnpooledError) -> None:
        self.run.fail(error)
        self._spread_failure()

    def doom(self, error: UnpooledError) -> None:
        self.run.doom(error, self._loop.time())
        self._spread_failure()

    def offer(self, rank: int, call: Call | None, chunk: memoryview) -> asyncio.Future[Outcome]:
        waiter: asyncio.Future[Outcome] = self._loop.create_future()
        self._waiters.append(waiter)
        step = self.run.offer(rank, call, chunk, self._loop.time())
        if step is None:
            self._spread_failure()
            self._timer = self._timer or self._loop.call_later(_CHECK_SECONDS, self._check)
            return waiter
        waiters, self._waiters = self._waiters, []
        if len(chunk) * self.run.world_size <= _MAX_BYTES_ON_LOOP:
            _settle(waiters, Outcome(step))
        else:
            work = self._loop.run_in_executor(None, Outcome, step)
            work.add_done_callback(lambda done: _settle(waiters, done.exception() or done.result()))
        return waiter

    def _check(self) -> None:
        self.run.check(self._loop.time())
        self._spread_failure()
        self._timer = self._loop.call_later(_CHECK_SECONDS, self._check) if self._waiters else None

    def _spread_failure(self) -> None:
        if failure := self.run.failure:
            waiters, self._waiters = self._waiters, []
            _settle(waiters, type(failure)(*failure.args))  # a copy, or each raise would grow its traceback

    async def serve_round(self, link: Link, rank: int, call: Call, chunk: memoryview) -> None:
        """One rank's round. Its next chunk stays unread until it has taken this step's result."""
        most = link.chunk_bytes(call)
        step, steps = 0, chunks_in(call.size, most)
        while step < steps:
            due = max(0, min(most, call.size - step * most))
            if step:
                chunk = (await link.receive())[1] if due else _NOTHING
            if len(chunk) != due:
                raise UsageError(f"rank {rank} sent a chunk of {len(chunk)} bytes where {due} were due")
            outcome = await self.offer(rank, None if step else call, chunk)
            if outcome.reduced is not None:
                await link.send(b"", outcome.reduced if call.root in (None, rank) else _NOTHING)
            elif call.method == "barrier":
                await link.send()
            elif call.method != "refusal":
                steps = chunks_in(outcome.largest, most)
                others = [c for r, c in outcome.chunks.items() if c and r != rank]
                await link.send(b"" if step else outcome.head, *others)
            step += 1


def _settle(waiters: list[asyncio.Future[Outcome]], result: Outcome | BaseException) -> None:
    for waiter in waiters:
        if waiter.done():
            continue
        if isinstance(result, Outcome):
            waiter.set_result(result)
        else:
            waiter.set_exception(result)
