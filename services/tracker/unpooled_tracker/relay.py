"""Passes an analyst's request to every worker, and their answer back."""

import asyncio
import secrets
import time

from unpooled.errors import DeadlineError, LinkError, PeerError, UnpooledError, by_name
from unpooled.runtime import log
from unpooled.settings import ABSENT_SECONDS, BUSY_SECONDS
from unpooled.wire.http2 import Pipe
from unpooled.wire.link import Link, checked, encode
from unpooled.wire.messages import CHUNK_BYTES, Answer, Ask, Call, Failure, Order, Part, Progress
from unpooled_tracker.access import Access
from unpooled_tracker.collect import NEAR_SECONDS, how_it_ended
from unpooled_tracker.meeting import Meeting
from unpooled_tracker.metrics import Metrics
from unpooled_tracker.parties import Lane, Parties
from unpooled_tracker.rounds import Run
from unpooled_tracker.settings import TrackerSettings


class Relay:
    def __init__(self, settings: TrackerSettings, access: Access, metrics: Metrics, parties: Parties) -> None:
        self._settings, self._access, self._metrics, self._parties = settings, access, metrics, parties
        self._running = 0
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
            except (DeadlineError, LinkError):
                return

    def _member(self, pipe: Pipe) -> str | None:
        member = self._access.require(pipe.connection, "ask for an analysis", "analyst")
        return member.name if member else None

    async def _answer(self, ask: Ask, analyst: Link, name: str | None) -> None:
        self._access.check_terms(ask.protocol)
        order = Order(id=secrets.token_hex(8), request=ask.request)
        start, outcome, reason = time.monotonic(), "cancelled", None
        try:
            async with self._parties.lanes(ask.timeout, analyst.send) as lanes:
                if self.draining:  # the analyst asks again once the connection has closed
                    await asyncio.shield(analyst.pipe.broken)
                await self._run(
                    _Job(order, analyst, lanes, ask.timeout or self._settings.timeout, self._metrics)
                )
            outcome = "answered"
        except UnpooledError as error:
            outcome = type(error).__name__
            reason = str(error) if isinstance(error, PeerError | DeadlineError) else None
            raise
        finally:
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

    async def _run(self, job: "_Job") -> None:
        self._running += 1
        try:
            await job.run()
        finally:
            self._running -= 1


class _Job:
    def __init__(
        self, order: Order, analyst: Link, lanes: list[Lane], timeout: float | None, metrics: Metrics
    ) -> None:
        self._order, self._analyst, self._lanes, self._metrics = order, analyst, lanes, metrics
        self._patience = timeout or BUSY_SECONDS
        self._names = [lane.party.name for lane in lanes]
        self._meeting = Meeting(Run(len(lanes), self._names))
        self._telling = asyncio.Lock()
        self._heard = time.monotonic()
        for rank in range(len(lanes)):
            self._meeting.run.join(rank, timeout)

    async def run(self) -> None:
        before = [lane.link.pipe.bytes_moved for lane in self._lanes]
        parts = await self._compute()
        # Nothing goes out until every party has passed its gate.
        answer = Answer(
            id=self._order.id,
            parties=self._names,
            sizes=[part.size for part, _ in parts],
            rounds=self._meeting.run.rounds,
            bytes_by_party=[
                lane.link.pipe.bytes_moved - start + part.size - len(chunk)
                for lane, start, (part, chunk) in zip(self._lanes, before, parts, strict=True)
            ],
        )
        try:
            async with asyncio.timeout(self._patience):
                if sum(answer.sizes) <= CHUNK_BYTES:
                    return await self._analyst.send(answer, *(chunk for _, chunk in parts))
                await self._analyst.send(answer)
                for lane, (part, chunk) in zip(self._lanes, parts, strict=True):
                    await self._forward(lane, part, chunk)
        except TimeoutError:
            raise DeadlineError(f"the answer was not delivered within {self._patience:g} s") from None

    async def _forward(self, lane: Lane, part: Part, chunk: memoryview) -> None:
        left = part.size
        while left > 0:
            await self._analyst.send(b"", chunk)
            if left := left - len(chunk):
                try:
                    chunk = (await lane.link.receive())[1]
                except LinkError:
                    raise self._lost(lane) from None

    async def _compute(self) -> list[tuple[Part, memoryview]]:
        near = all(lane.link.pipe.connection.distance < NEAR_SECONDS for lane in self._lanes)
        for lane in self._lanes:
            lane.link.near = near
        order = encode(self._order.model_copy(update={"near": near}))
        tasks = [asyncio.create_task(self._attend(lane, order)) for lane in self._lanes]
        finished = asyncio.gather(*tasks)
        watched: list[asyncio.Future[object]] = [finished, *(lane.link.pipe.broken for lane in self._lanes)]  # type: ignore[list-item]
        try:
            while not finished.done():
                silence = time.monotonic() - self._heard
                if silence >= self._patience:
                    ranks = {rank for rank, task in enumerate(tasks) if not task.done()}
                    late = self._meeting.run.name(ranks - self._meeting.run.chunks.keys() or ranks)
                    raise DeadlineError(f"{late} stalled: timed out after {self._patience:g} s")
                await asyncio.wait(watched, timeout=self._patience - silence, return_when="FIRST_COMPLETED")
                for lane in self._lanes:
                    if lane.link.pipe.broken.done():
                        raise self._lost(lane)
            return finished.result()
        finally:
            self._meeting.fail(PeerError("the request ended"))
            for task in tasks:
                task.cancel()
            finished.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def _attend(self, lane: Lane, order: bytes) -> tuple[Part, memoryview]:
        rank = lane.party.rank
        await lane.link.send(order)
        while True:
            head, chunk = await lane.link.receive()
            self._heard = time.monotonic()
            if isinstance(head, Call):
                await self._meeting.serve_round(lane.link, rank, head, chunk)
                self._metrics.count_call("worker", head)
            elif isinstance(head, Progress):
                async with self._telling:
                    await self._analyst.send(head)
            elif isinstance(head, Failure):
                raise by_name(head.error, head.message)
            else:
                self._meeting.leave(rank, "finished while the others went on")
                return checked(head, Part), chunk

    def _lost(self, lane: Lane) -> PeerError:
        return PeerError(f"{self._meeting.run.name([lane.party.rank])} {how_it_ended(lane.link.pipe)}")
