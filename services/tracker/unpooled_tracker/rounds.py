"""The state of one run: who is in it, and what its open round still needs. No I/O and no clock.

A round goes in steps. Each step takes one chunk, perhaps empty, from every rank, so the tracker
holds one chunk a rank however large the payload is.
"""

from collections import defaultdict
from collections.abc import Container, Iterable
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from unpooled.protocol.errors import (
    DeadlineError,
    MembershipError,
    MismatchError,
    PeerError,
    UnpooledError,
    UsageError,
)
from unpooled.protocol.messages import Call
from unpooled.settings import ABSENT_SECONDS, BUSY_SECONDS
from unpooled.transport.collectives import check_reduction

# How long an error waits for ranks that are yet to join, which would otherwise start a run of their own.
_STRAGGLER_SECONDS = 0.7
_COMPARED = {
    "method": "method",
    "op": "operation",
    "root": "root",
    "dtype": "dtype",
    "size": "size in bytes",
    "shape": "shape",
}
_terms = attrgetter(*_COMPARED)


class Step(NamedTuple):
    """Every rank's chunk, in rank order."""

    calls: list[Call]
    chunks: list[memoryview]


def free_rank(wanted: int | None, world_size: int, taken: Container[int]) -> int:
    if wanted is None:
        wanted = next((rank for rank in range(world_size) if rank not in taken), None)
    if wanted is None:
        raise MembershipError(f"all {world_size} ranks are taken")
    if not 0 <= wanted < world_size:
        raise MembershipError(f"rank {wanted} is outside the tracker's world size of {world_size}")
    if wanted in taken:
        raise MembershipError(f"rank {wanted} is already taken")
    return wanted


class Run:
    def __init__(self, world_size: int, names: list[str] | None = None) -> None:
        self.world_size = world_size
        self.rounds = 0
        self.failure: UnpooledError | None = None
        self.members: dict[int, float | None] = {}  # each one's timeout
        self.gone: dict[int, str] = {}
        self.chunks: dict[int, memoryview] = {}
        self._names = names
        self._calls: dict[int, Call] = {}
        self._round: list[Call] = []
        self._deadlines: dict[int, tuple[float, float | None]] = {}
        self._doom: tuple[float, UnpooledError] | None = None

    def name(self, ranks: Iterable[int]) -> str:
        ranks = sorted(ranks)
        shown = ", ".join(f"{self._names[r]} (rank {r})" if self._names else f"rank {r}" for r in ranks[:20])
        return shown + (f" and {len(ranks) - 20} more" if len(ranks) > 20 else "")

    def join(self, rank: int | None, timeout: float | None) -> int:
        rank = free_rank(rank, self.world_size, self.members)
        self.members[rank] = timeout
        return rank

    def leave(self, rank: int, how: str) -> None:
        """The others may still be reading their last result, so only a further step fails."""
        if (call := self._calls.get(rank)) and call.reason:
            how = f"made a bad call and left: {call.reason}"
        self.gone.setdefault(rank, how)
        if self.chunks:
            self._fail_for_leaver()

    def fail(self, error: UnpooledError) -> None:
        self.failure = self.failure or error
        self.chunks, self._calls = {}, {}

    def doom(self, error: UnpooledError, now: float) -> None:
        """Fail as soon as every rank is there to hear why."""
        self._doom = self._doom or (now + _STRAGGLER_SECONDS, error)
        if len(self.members) == self.world_size:
            self.fail(self._doom[1])

    def offer(self, rank: int, call: Call | None, chunk: memoryview, now: float) -> Step | None:
        """Take a rank's next chunk, with its call if that opens a round. Look at `failure` afterwards."""
        if self.gone:
            self._fail_for_leaver()
        if self.failure:
            return None
        if call and (error := self._objection(rank, call)):
            self.doom(error, now)
        elif self._doom:
            self.doom(self._doom[1], now)
        if self.failure:
            return None
        self.chunks[rank] = chunk
        self._deadlines[rank] = now, self.members[rank]
        if len(self.chunks) < self.world_size:
            return None
        if call:
            self._round, self._calls = [self._calls[r] for r in range(self.world_size)], {}
            self.rounds += 1
        chunks, self.chunks = self.chunks, {}
        return Step(self._round, [chunks[r] for r in range(self.world_size)])

    def check(self, now: float) -> None:
        """Fail if a rank has waited for as long as it will."""
        if self._doom and now >= self._doom[0]:
            self.fail(self._doom[1])
        everyone = set(range(self.world_size))
        absent = everyone - self.members.keys()
        for rank in self.chunks:
            since, timeout = self._deadlines[rank]
            limit = timeout or (ABSENT_SECONDS if absent else BUSY_SECONDS)
            if now - since >= limit:
                late, what = (
                    (absent, "never joined") if absent else (everyone - self.chunks.keys(), "stalled")
                )
                self.fail(DeadlineError(f"{self.name(late)} {what}: timed out after {limit:g} s"))
                return

    def _fail_for_leaver(self) -> None:
        rank, how = next(iter(self.gone.items()))
        self.fail(self._doom[1] if self._doom else PeerError(f"{self.name([rank])} {how}"))

    def _objection(self, rank: int, call: Call) -> UnpooledError | None:
        if rank in self._calls or call.sequence != self.rounds:
            fault = "repeated" if rank in self._calls or call.sequence < self.rounds else "skipped ahead to"
            return MismatchError(f"{self.name([rank])} {fault} sequence number {call.sequence}")
        first = next(iter(self._calls.values()), call)
        self._calls[rank] = call
        if first is not call and _terms(first) == _terms(call):
            return None
        if (first.method == "refusal") != (call.method == "refusal"):
            culprit = next(r for r, c in self._calls.items() if c.method == "refusal")
            return MismatchError(f"{self.name([culprit])} made a bad call: {self._calls[culprit].reason}")
        try:
            _check_alone(call, self.world_size)
        except UsageError as error:
            return UsageError(f"{self.name([rank])} made a bad call: {error}")
        for field, title in _COMPARED.items():
            if field == "dtype" and call.method not in ("allreduce", "allgather_equal"):
                break
            if getattr(call, field) != getattr(first, field):
                sides = defaultdict(list)
                for other, made in self._calls.items():
                    value = getattr(made, field)
                    sides[np.dtype(value).name if field == "dtype" and value else value].append(other)
                told = "; ".join(f"{self.name(ranks)}: {value}" for value, ranks in sides.items())
                return MismatchError(f"the ranks disagree on the {title} in round {self.rounds} ({told})")
        return None


def _check_alone(call: Call, world_size: int) -> None:
    if call.method == "broadcast" and (call.root is None or not 0 <= call.root < world_size):
        raise UsageError(f"root {call.root} is outside a world size of {world_size}")
    if call.method == "allreduce":
        try:
            dtype = np.dtype(call.dtype or "")
        except TypeError:
            raise UsageError(f"{call.dtype} is not a dtype") from None
        if (call.op, call.dtype) != ("compensated", "<c16"):
            check_reduction(dtype, call.op)
        if call.size % dtype.itemsize:
            raise UsageError(f"a size of {call.size} bytes is not a whole number of {dtype}")
