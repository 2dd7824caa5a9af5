"""Runs of SDK ranks, kept apart by task id."""

import math

from unpooled.protocol.errors import LimitError, LinkError, UnpooledError
from unpooled.protocol.messages import Call, Join, Welcome
from unpooled.settings import BUSY_SECONDS
from unpooled.transport.http2 import Pipe
from unpooled.transport.link import Link, checked
from unpooled_tracker.access import Access
from unpooled_tracker.meeting import Meeting
from unpooled_tracker.metrics import Metrics
from unpooled_tracker.rounds import Run
from unpooled_tracker.settings import TrackerSettings

MAX_RUNS = 256
NEAR_SECONDS = 0.02


def how_it_ended(pipe: Pipe) -> str:
    lost = pipe.connection.lost
    return f"was lost: {lost.result()}" if lost.done() else "cancelled its call"


class Collect:
    def __init__(self, settings: TrackerSettings, access: Access, metrics: Metrics) -> None:
        self._settings, self._access, self._metrics = settings, access, metrics
        self._open: dict[str, Meeting] = {}

    @property
    def busy(self) -> bool:
        return any(meeting.run.chunks for meeting in self._open.values())

    async def serve(self, pipe: Pipe) -> None:
        member = self._access.require(pipe.connection, "join a round", "party", None)
        pipe.connection.watched = True
        link = Link(pipe)
        join = await link.opening(Join)
        self._access.check_terms(join.protocol, join.world_size)
        meeting = self._open.get(join.task_id)
        if meeting is None or meeting.run.failure:
            if len(self._open) >= MAX_RUNS:
                raise LimitError(f"the tracker already serves its limit of {MAX_RUNS} runs")
            # All ranks must cut their chunks alike, so the first one's distance stands for all.
            near = (pipe.connection.round_trip or math.inf) < NEAR_SECONDS
            meeting = Meeting(Run(self._settings.world_size), near)
        timeout = join.timeout or self._settings.timeout
        rank = meeting.run.join(self._access.rank(member, join.rank), timeout)
        self._open[join.task_id] = meeting
        how = None
        try:
            link.near, patience = meeting.near, timeout or BUSY_SECONDS
            await link.send(
                Welcome(rank=rank, world_size=meeting.run.world_size, patience=patience, near=link.near)
            )
            while frame := await link.receive_or_end():
                call = checked(frame[0], Call)
                await meeting.serve_round(link, rank, call, frame[1])
                self._metrics.count_call("sdk", call)
            how = "left the run"
        except UnpooledError as error:
            how = None if isinstance(error, LinkError) else f"failed: {error}"
            raise
        finally:
            # A run that has lost a rank takes no newcomer, so nothing of it enters the next run.
            meeting.leave(rank, how or how_it_ended(pipe))
            if self._open.get(join.task_id) is meeting:
                del self._open[join.task_id]
