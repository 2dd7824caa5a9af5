"""Asking the tracker who is there."""

import asyncio
from collections.abc import Callable

from unpooled.protocol.errors import DeadlineError
from unpooled.protocol.messages import AskStatus, Progress, Status
from unpooled.settings import ABSENT_SECONDS, BUSY_SECONDS
from unpooled.transport.dial import Line
from unpooled.transport.link import checked

_GRACE_SECONDS = 5  # the tracker's own timeout names who is missing, so it goes first


async def ask_status(
    line: Line,
    *,
    wait: bool = False,
    parties: tuple[str, ...] | None = None,
    timeout: float | None = None,
    progress: Callable[[Progress], object] = lambda _: None,
) -> Status:
    """The parties as they are or, with `wait`, once all are connected."""
    limit = (timeout or BUSY_SECONDS) + _GRACE_SECONDS if wait else timeout or ABSENT_SECONDS
    link = await line.call("Status")
    try:
        async with asyncio.timeout(limit):
            await link.send(AskStatus(wait=wait, parties=parties, timeout=timeout))
            while isinstance(head := (await link.receive())[0], Progress):
                progress(head)
            return checked(head, Status)
    except TimeoutError:
        raise DeadlineError(f"the tracker did not list the parties within {limit:g} s") from None
    finally:
        link.pipe.close()
