"""The connected workers, and the streams on which each takes one request at a time."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from unpooled.protocol.errors import (
    AccessError,
    DeadlineError,
    LimitError,
    MembershipError,
    PeerError,
    UnpooledError,
)
from unpooled.protocol.messages import AskStatus, Hello, PartyStatus, Progress, Status, Welcome
from unpooled.runtime import VERSION, log
from unpooled.settings import ABSENT_SECONDS, BUSY_SECONDS
from unpooled.transport.http2 import Connection, Pipe
from unpooled.transport.link import Link
from unpooled_tracker.access import Access
from unpooled_tracker.metrics import Metrics
from unpooled_tracker.roster import Roster
from unpooled_tracker.settings import TrackerSettings

MAX_WAITING = 256
CANCELLED = "the analyst cancelled the request"
Report = Callable[[Progress], Awaitable[None]]


@dataclass(eq=False)
class RequestStream:
    party: Party
    link: Link
    retired: asyncio.Future[UnpooledError]

    def retire(self, error: UnpooledError) -> None:
        """End the stream's call, which stops the work at its worker."""
        if not self.retired.done():
            self.retired.set_result(error)


@dataclass(eq=False)
class Party:
    name: str
    rank: int
    hello: Hello
    connection: Connection
    idle: list[RequestStream] = field(default_factory=list)
    working: int = 0


class Parties:
    def __init__(self, settings: TrackerSettings, access: Access, metrics: Metrics) -> None:
        self._settings, self._access, self._metrics = settings, access, metrics
        self._roster = Roster(settings.world_size, settings.uses_tls)
        self._certificates: dict[int, bytes] = {}  # of those that have left
        self.on_join: Callable[[str], None] = lambda _: None
        self._by_rank: dict[int, Party] = {}
        self._changed = asyncio.Event()
        self._waiting = 0
        metrics.waiting.set_function(lambda: self._waiting)

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def serve_connect(self, pipe: Pipe) -> None:
        member = self._access.require(pipe.connection, "serve data", "party")
        pipe.connection.watched = True
        link = Link(pipe)
        hello = await link.opening(Hello)
        self._access.check_terms(hello.protocol, hello.world_size)
        if member and hello.party not in (None, member.name):
            raise AccessError(f"{member} may not take the name {hello.party!r}")
        name, wanted = member.name if member else hello.party, self._access.rank(member, hello.rank)
        await self._make_room(name, self._roster.claim(name, wanted, hello.last_rank))
        name, rank = self._roster.connect(name, self._roster.claim(name, wanted, hello.last_rank))
        party = self._by_rank[rank] = Party(name, rank, hello, pipe.connection)
        self._certificates.pop(rank, None)
        self._metrics.parties.inc()
        self._notify()
        log("party joined", party=name, rank=rank)
        draining = False
        try:
            patience = max(self._settings.timeout or 0, BUSY_SECONDS)
            await link.send(
                Welcome(rank=rank, world_size=self._roster.world_size, patience=patience, party=name)
            )
            self.on_join(name)
            draining = await link.receive_or_end() is not None
        finally:
            del self._by_rank[rank]
            self._roster.leave(rank)
            self._certificates[rank] = pipe.connection.certificate or b""
            self._metrics.parties.dec()
            self._notify()
            reason = "it is stopping" if draining else str(pipe.error())
            log("party left", party=name, rank=rank, reason=reason)
        while party.working:  # the worker takes the end of this call as leave to go
            await self._changed.wait()

    async def _make_room(self, name: str | None, claim: int | None) -> None:
        """A worker may return before its old link is known to be dead, or find its rank lent out."""
        rivals = [party for party in self._by_rank.values() if party.name == name or party.rank == claim]
        if not rivals and claim is None and not self._roster.missing():
            rivals = list(self._by_rank.values())
        for party in rivals:
            if party.name != name and party.rank in self._roster.lent:
                party.connection.abort("its rank is another party's; it gets a free one")
            if not await party.connection.alive():
                while self._by_rank.get(party.rank) is party:
                    await self._changed.wait()

    async def serve_stream(self, pipe: Pipe) -> None:
        party = next((p for p in self._by_rank.values() if p.connection is pipe.connection), None)
        if party is None:
            raise MembershipError("only a connected worker may open a stream")
        stream = RequestStream(party, Link(pipe), asyncio.get_running_loop().create_future())
        party.idle.append(stream)
        self._notify()
        try:
            error = await stream.retired
            raise type(error)(*error.args)
        finally:
            with suppress(ValueError):
                party.idle.remove(stream)

    def is_connected(self, name: str) -> bool:
        return self._roster.rank_of(name) in self._by_rank

    def members(self) -> list[int]:
        self._roster.revoked = {
            rank for rank, der in self._certificates.items() if self._access.is_revoked(der)
        }
        return self._roster.members()

    def _wanted(self, names: Sequence[str] | None) -> tuple[list[int], list[str]]:
        """Their ranks, and the names that no party has had."""
        if names is None:
            return self.members(), []
        ranks = {name: self._roster.rank_of(name) for name in names}
        known = sorted(rank for rank in ranks.values() if rank is not None)
        if revoked := sorted({*known} - {*self.members()}):
            raise AccessError(f"the certificate of {self._roster.describe(revoked)} is revoked")
        return known, [name for name, rank in ranks.items() if rank is None]

    @asynccontextmanager
    async def streams(
        self, names: Sequence[str] | None, timeout: float | None, report: Report
    ) -> AsyncIterator[list[RequestStream]]:
        """One at each party. A failure ends them all, so that no round of it is left over."""
        streams = [party.idle.pop() for party in await self._gather(names, timeout, report, streams=True)]
        for stream in streams:
            stream.party.working += 1
        try:
            yield streams
        except BaseException as error:
            for stream in streams:
                stream.retire(error if isinstance(error, UnpooledError) else PeerError(CANCELLED))
            raise
        else:
            for stream in streams:
                if not stream.link.pipe.broken.done():
                    stream.party.idle.append(stream)
        finally:
            for stream in streams:
                stream.party.working -= 1
            self._notify()

    async def _gather(
        self, names: Sequence[str] | None, timeout: float | None, report: Report, streams: bool
    ) -> list[Party]:
        """Wait until each of them, or every member, is there and, with `streams`, has one free."""
        if self._waiting >= MAX_WAITING:
            raise LimitError(f"{MAX_WAITING} requests are already waiting at the tracker")
        loop, timeout = asyncio.get_running_loop(), timeout or self._settings.timeout
        start, told = loop.time(), ""
        self._waiting += 1
        try:
            while True:
                ranks, unknown = self._wanted(names)
                absent = [rank for rank in ranks if rank not in self._by_rank]
                parties = [self._by_rank[rank] for rank in ranks if rank in self._by_rank]
                busy = [party.rank for party in parties if streams and not party.idle]
                if not (missing := absent or unknown or not ranks) and not busy:
                    return parties
                late = self._roster.describe((absent if missing else busy)[:20])
                late = ", ".join(filter(None, [late, *unknown[:20]])) or "every party"
                limit = timeout or (ABSENT_SECONDS if missing else BUSY_SECONDS)
                if loop.time() - start >= limit:
                    state = "missing" if missing else "too busy"
                    raise DeadlineError(f"timed out after {limit:g} s; {state}: {late}")
                if late != told:
                    told = late
                    await report(Progress(text=f"waiting for {late}"[:500]))
                    continue
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(start + limit):
                        await self._changed.wait()
        finally:
            self._waiting -= 1

    async def serve_status(self, pipe: Pipe) -> None:
        self._access.require(pipe.connection, "see the parties", "analyst", "party")
        link = Link(pipe)
        asked = await link.opening(AskStatus)
        if asked.wait:
            await self._gather(asked.parties, asked.timeout, link.send, streams=False)
        parties = [self._status(rank) for rank in self.members()]
        await link.send(Status(version=VERSION, world_size=self._roster.world_size, parties=parties))

    def _status(self, rank: int) -> PartyStatus:
        if (party := self._by_rank.get(rank)) is None:
            return PartyStatus(rank=rank, name=self._roster.names.get(rank), connected=False)
        seconds = party.connection.round_trip
        return PartyStatus(
            rank=rank,
            name=party.name,
            connected=True,
            version=party.hello.version,
            datasets=party.hello.datasets,
            round_trip_ms=seconds and round(1000 * seconds, 2),
        )
