"""XGBoost's Federated service, on the same rounds as the SDK.

The protocol has no join, goodbye or run id. A call numbered 0 joins the run that is forming; from
then on the connection holds that rank's seat, and closing it is the goodbye.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from unpooled.protocol.errors import (
    LimitError,
    MembershipError,
    MismatchError,
    PeerError,
    UnpooledError,
    UsageError,
)
from unpooled.protocol.messages import Call, Method, Operation
from unpooled.settings import ABSENT_SECONDS, BUSY_SECONDS
from unpooled.transport import fields
from unpooled.transport.http2 import Connection, Pipe
from unpooled.transport.http2 import Method as Handler
from unpooled_tracker.access import Access
from unpooled_tracker.collect import how_it_ended
from unpooled_tracker.meeting import Meeting
from unpooled_tracker.metrics import Metrics
from unpooled_tracker.rounds import Run, free_rank
from unpooled_tracker.settings import TrackerSettings

MESSAGE_LIMIT = 2**31 - 1
LEAST_PING_TIMEOUT = 8.0  # between its calls, a stock client reads its socket only every 5 s
_RETURN_SECONDS = 0.4  # gRPC may replace a connection between two calls
_SEQUENCE, _RANK, _BUFFER, _TYPE_OR_ROOT, _OPERATION = 1, 2, 3, 4, 5
_METHODS: dict[str, Method] = {
    "Allgather": "allgather_equal",
    "AllgatherV": "allgather",
    "Allreduce": "allreduce",
    "Broadcast": "broadcast",
}
_DTYPES = [
    np.dtype(code).str for code in ("f2", "f4", "f8", "g", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")
]
_OPERATIONS: list[Operation] = ["max", "min", "sum", "and", "or", "xor"]


def _int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31


def _call(method: Method, numbers: dict[int, int], size: int) -> Call:
    sequence, fourth, fifth = (numbers.get(field, 0) for field in (_SEQUENCE, _TYPE_OR_ROOT, _OPERATION))
    if method != "allreduce":
        root = _int32(fourth) if method == "broadcast" else None
        return Call(sequence=sequence, method=method, size=size, root=root)
    if fourth >= len(_DTYPES) or fifth >= len(_OPERATIONS):
        raise UsageError(f"data type {fourth} or operation {fifth} is unknown")
    return Call(sequence=sequence, method=method, size=size, dtype=_DTYPES[fourth], op=_OPERATIONS[fifth])


class Federated:
    def __init__(self, settings: TrackerSettings, access: Access, metrics: Metrics) -> None:
        self._settings, self._access, self._metrics = settings, access, metrics
        self._forming: Meeting | None = None
        self._seats: dict[Connection, dict[int, Meeting]] = {}
        self._vacated: dict[int, Meeting] = {}  # the last seat of each rank whose connection closed
        self._held = 0
        self._calls = 0

    @property
    def busy(self) -> bool:
        return self._calls > 0

    def methods(self) -> dict[str, Handler]:
        prefix = "/xgboost.collective.federated.Federated/"
        return {prefix + name: partial(self._serve, method) for name, method in _METHODS.items()}

    async def _serve(self, method: Method, pipe: Pipe) -> None:
        member = self._access.require(pipe.connection, "join a round", "party", None)
        pipe.connection.watched = True
        pipe.connection.ping_timeout = max(self._settings.ping_timeout, LEAST_PING_TIMEOUT)
        with self._holding() as sizes:
            numbers, buffer, refusal = await self._read(pipe, sizes)
            rank = _int32(numbers.get(_RANK, 0))
            self._access.rank(member, free_rank(rank, self._settings.world_size, ()))
            meeting = self._saved_rank(pipe.connection, rank, numbers.get(_SEQUENCE, 0))
            try:
                if refusal:
                    raise refusal
                call = _call(method, numbers, len(buffer))
            except UnpooledError as error:
                meeting.doom(type(error)(f"rank {rank} made a bad call: {error}"))
                call = Call(sequence=0, method="refusal")
            try:
                outcome = await meeting.offer(rank, call, buffer)
                del buffer
                parts = list(outcome.chunks.values()) if outcome.reduced is None else [outcome.reduced]
                size = sum(map(len, parts))
                if size > MESSAGE_LIMIT - 6:
                    raise LimitError(f"a reply of {size} bytes is past the protocol's limit of 2 GiB")
                async with asyncio.timeout(self._settings.timeout or BUSY_SECONDS):
                    await pipe.send(fields.prefix(1, size), *parts, last=True)
            except BaseException:
                meeting.leave(rank, how_it_ended(pipe))
                raise
            self._metrics.count_call("xgboost", call)

    @contextmanager
    def _holding(self) -> Iterator[list[int]]:
        sizes: list[int] = []
        self._calls += 1
        try:
            yield sizes
        finally:
            self._calls -= 1
            self._held -= sum(sizes)

    async def _read(
        self, pipe: Pipe, held: list[int]
    ) -> tuple[dict[int, int], memoryview, LimitError | None]:
        patience = self._settings.timeout or ABSENT_SECONDS
        size = await pipe.next_size(patience)
        if size is None:
            raise UsageError("the call has no message")
        if size <= MESSAGE_LIMIT and self._held + size <= self._settings.buffer_limit:
            self._held += size
            held.append(size)
            numbers, buffers = fields.parse(await pipe.read(size, patience))
            return numbers, buffers.get(_BUFFER, memoryview(b"")), None
        # The first bytes say whose run this fails.
        numbers, _ = fields.parse(await pipe.read(min(size, 24), patience), cut_short=True)
        limit = "the protocol's limit of 2 GiB" if size > MESSAGE_LIMIT else "FEDERATED_BUFFER_LIMIT"
        return numbers, memoryview(b""), LimitError(f"a message of {size} bytes is past {limit}")

    def _saved_rank(self, connection: Connection, rank: int, sequence: int) -> Meeting:
        if connection not in self._seats:
            self._seats[connection] = {}
            connection.lost.add_done_callback(lambda _: self._vacate(connection))
        seats = self._seats[connection]
        if sequence == 0:
            meeting = self._join(rank)
            if (earlier := seats.get(rank)) and earlier is not meeting:
                self._restart(earlier, meeting, rank)
            seats[rank] = meeting
        elif rank not in seats:
            vacated = self._vacated.get(rank)
            if vacated is None or vacated.run.rounds != sequence:
                raise MismatchError(f"rank {rank} sent sequence number {sequence} but is in no run here")
            seats[rank] = self._vacated.pop(rank)
            seats[rank].run.gone.pop(rank, None)
        meeting = seats[rank]
        self._fail_restarts(meeting, sequence)
        return meeting

    def _join(self, rank: int) -> Meeting:
        meeting = self._forming
        if meeting is None or meeting.run.rounds or meeting.run.failure:
            meeting = self._forming = Meeting(Run(self._settings.world_size))
        if rank in meeting.run.members:
            meeting.doom(MembershipError(f"rank {rank} is repeated: two calls have its sequence number 0"))
        else:
            meeting.run.join(rank, self._settings.timeout)
        return meeting

    def _restart(self, earlier: Meeting, meeting: Meeting, rank: int) -> None:
        """A rank counts from 0 again: a new run, unless the others turn out to go on with the old one."""
        if not earlier.run.failure:
            earlier.successor = meeting
            waiting = bool(earlier.run.chunks)
            earlier.leave(rank, "repeated sequence number 0, which starts a new run")
            self._fail_restarts(earlier, waiting)

    def _fail_restarts(self, meeting: Meeting, goes_on: int) -> None:
        if goes_on and meeting.successor and not meeting.successor.run.rounds:
            rank, how = next(iter(meeting.run.gone.items()))
            meeting.successor.fail(PeerError(f"rank {rank} {how}, while the other ranks went on"))

    def _vacate(self, connection: Connection) -> None:
        for rank, meeting in self._seats.pop(connection).items():
            self._vacated[rank] = meeting
            how = f"left or was lost: {connection.lost.result()}"
            asyncio.get_running_loop().call_later(_RETURN_SECONDS, self._give_up, rank, meeting, how)

    def _give_up(self, rank: int, meeting: Meeting, how: str) -> None:
        if not any(seats.get(rank) is meeting for seats in self._seats.values()):
            meeting.leave(rank, how)
