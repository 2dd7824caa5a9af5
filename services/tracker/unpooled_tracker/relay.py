"""Passes an analyst's request to every worker, and their answer back."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any

from unpooled.protocol.errors import DeadlineError, LinkError, PeerError, UnpooledError, by_name
from unpooled.protocol.messages import CHUNK_BYTES, Answer, Ask, Call, Failure, Order, Part, Progress
from unpooled.runtime import log
from unpooled.settings import ABSENT_SECONDS, BUSY_SECONDS
from unpooled.transport.http2 import Pipe
from unpooled.transport.link import Link, checked
from unpooled_tracker.access import Access
from unpooled_tracker.collect import NEAR_SECONDS, how_it_ended
from unpooled_tracker.mailbox import Mailbox
from unpooled_tracker.meeting import Meeting
from unpooled_tracker.metrics import Metrics
from unpooled_tracker.parties import Parties, RequestStream
from unpooled_tracker.rounds import Run
from unpooled_tracker.settings import TrackerSettings


class Relay:
    def __init__(self, settings: TrackerSettings, access: Access, metrics: Metrics, parties: Parties) -> None:
        self._settings, self._access, self._metrics, self._parties = settings, access, metrics, parties
        self._running = 0
        self._mailbox, self._deliveries = Mailbox(), set[asyncio.Task[None]]()
        parties.on_join = self._deliver_soon
        self.draining = False
        metrics.running.set_function(lambda: self._running)

    @property
    def busy(self) -> bool:
        return self._running > 0

    async def serve(self, pipe: Pipe) -> None:
        """An analyst may ask again on the same call, which spares both ends its headers."""
        analyst, member = Link(pipe), self._member(pipe)
        ask = await analyst.opening(Ask)
        while True:
            await self._answer(ask, analyst, member)
            try:
                ask, member = checked((await analyst.receive(ABSENT_SECONDS))[0], Ask), self._member(pipe)
            except DeadlineError, LinkError:
                return

    def _member(self, pipe: Pipe) -> str | None:
        member = self._access.require(pipe.connection, "ask for an analysis", "analyst")
        return member.name if member else None

    def _deliver_soon(self, party: str) -> None:
        if self._mailbox.waiting_for(party):
            self._deliveries.add(task := asyncio.create_task(self._deliver(party)))
            task.add_done_callback(self._deliveries.discard)

    async def _deliver(self, party: str) -> None:
        for request in self._mailbox.waiting_for(party):
            order = Order(id=secrets.token_hex(8), request=request)
            try:
                async with self._parties.streams([party], None, _unheard) as streams:
                    await _Relayed(order, _unheard, streams, None, self._metrics).compute()
            except PeerError, DeadlineError, LinkError:
                return  # it has left again
            except UnpooledError:
                pass  # the party's log says why it refused
            self._mailbox.delivered(request)

    async def _answer(self, ask: Ask, analyst: Link, name: str | None) -> None:
        self._access.check_terms(ask.protocol)
        order = Order(id=secrets.token_hex(8), request=ask.request)
        if ask.subject is not None and ask.parties and not self._parties.is_connected(ask.parties[0]):
            if ask.subject:
                self._mailbox.post(ask.parties[0], name, ask.subject, ask.request)
            return await analyst.send(Answer(id=order.id, parties=[], sizes=[], rounds=0, bytes_by_party=[]))
        start, outcome, reason = time.monotonic(), "cancelled", None
        analyst.pipe.connection.jobs += 1
        try:
            async with self._parties.streams(ask.parties, ask.timeout, analyst.send) as streams:
                if self.draining:  # the analyst asks again once the connection has closed
                    await asyncio.shield(analyst.pipe.broken)
                order = order.model_copy(update={"whole": len(streams) == len(self._parties.members())})
                timeout = ask.timeout or self._settings.timeout
                await self._run(_Relayed(order, analyst.send, streams, timeout, self._metrics))
            outcome = "answered"
        except UnpooledError as error:
            outcome = type(error).__name__
            reason = str(error) if isinstance(error, PeerError | DeadlineError) else None
            raise
        finally:
            analyst.pipe.connection.jobs -= 1
            seconds = time.monotonic() - start
            self._metrics.requests.labels(outcome).observe(seconds)
            log(
                "request",
                id=order.id,
                analyst=name,
                outcome=outcome,
                reason=reason,
                seconds=round(seconds, 4),
            )

    async def _run(self, request: _Relayed) -> None:
        self._running += 1
        try:
            await request.run()
        finally:
            self._running -= 1


async def _unheard(*_: object) -> None:
    """In place of an analyst who has long gone."""


class _Relayed:
    def __init__(
        self,
        order: Order,
        tell: Callable[..., Awaitable[None]],
        streams: list[RequestStream],
        timeout: float | None,
        metrics: Metrics,
    ) -> None:
        self._order, self._tell, self._streams, self._metrics = order, tell, streams, metrics
        self._patience = timeout or BUSY_SECONDS
        self._names = [stream.party.name for stream in streams]
        self._meeting = Meeting(Run(len(streams), self._names))
        self._telling = asyncio.Lock()
        self._heard = time.monotonic()
        for rank in range(len(streams)):
            self._meeting.run.join(rank, timeout)

    async def run(self) -> None:
        before = [stream.link.pipe.bytes_moved for stream in self._streams]
        parts = await self.compute()
        # Nothing goes out until every party has passed its gate.
        answer = Answer(
            id=self._order.id,
            parties=self._names,
            sizes=[part.size for part, _ in parts],
            rounds=self._meeting.run.rounds,
            bytes_by_party=[
                stream.link.pipe.bytes_moved - start + part.size - len(chunk)
                for stream, start, (part, chunk) in zip(self._streams, before, parts, strict=True)
            ],
        )
        try:
            async with asyncio.timeout(self._patience):
                if sum(answer.sizes) <= CHUNK_BYTES:
                    return await self._tell(answer, *(chunk for _, chunk in parts))
                await self._tell(answer)
                for stream, (part, chunk) in zip(self._streams, parts, strict=True):
                    await self._forward(stream, part, chunk)
        except TimeoutError:
            raise DeadlineError(f"the answer was not delivered within {self._patience:g} s") from None

    async def _forward(self, stream: RequestStream, part: Part, chunk: memoryview) -> None:
        left = part.size
        while left > 0:
            await self._tell(b"", chunk)
            if left := left - len(chunk):
                try:
                    chunk = (await stream.link.receive())[1]
                except LinkError:
                    raise self._lost(stream) from None

    async def compute(self) -> list[tuple[Part, memoryview]]:
        near = all(stream.link.pipe.connection.distance < NEAR_SECONDS for stream in self._streams)
        for stream in self._streams:
            stream.link.near = near
        terms = {"near": near, "world_size": len(self._streams)}
        tasks = [
            asyncio.create_task(self._attend(stream, self._order.model_copy(update=terms | {"rank": rank})))
            for rank, stream in enumerate(self._streams)
        ]
        finished = asyncio.gather(*tasks)
        watched: list[asyncio.Future[Any]] = [finished, *(s.link.pipe.broken for s in self._streams)]
        try:
            while not finished.done():
                silence = time.monotonic() - self._heard
                if silence >= self._patience:
                    ranks = {rank for rank, task in enumerate(tasks) if not task.done()}
                    late = self._meeting.run.name(ranks - self._meeting.run.chunks.keys() or ranks)
                    raise DeadlineError(f"{late} stalled: timed out after {self._patience:g} s")
                await asyncio.wait(watched, timeout=self._patience - silence, return_when="FIRST_COMPLETED")
                for stream in self._streams:
                    if stream.link.pipe.broken.done():
                        raise self._lost(stream)
            return finished.result()
        finally:
            self._meeting.fail(PeerError("the request ended"))
            for task in tasks:
                task.cancel()
            finished.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def _attend(self, stream: RequestStream, order: Order) -> tuple[Part, memoryview]:
        rank = order.rank
        await stream.link.send(order)
        while True:
            head, chunk = await stream.link.receive()
            self._heard = time.monotonic()
            if isinstance(head, Call):
                await self._meeting.serve_round(stream.link, rank, head, chunk)
                self._metrics.count_call("worker", head)
            elif isinstance(head, Progress):
                async with self._telling:
                    await self._tell(head)
            elif isinstance(head, Failure):
                raise by_name(head.error, head.message)
            else:
                self._meeting.leave(rank, "finished while the others went on")
                return checked(head, Part), chunk

    def _lost(self, stream: RequestStream) -> PeerError:
        return PeerError(
            f"{self._meeting.run.name([self._streams.index(stream)])} {how_it_ended(stream.link.pipe)}"
        )
