"""Signed requests that wait for a party which is away, such as a study's proposal. No I/O."""

from unpooled.protocol.errors import LimitError
from unpooled.protocol.messages import Signed

MAX_FOR_ANALYST = 256
MAX_BYTES = 64 << 20


class Mailbox:
    def __init__(self) -> None:
        self._waiting: dict[tuple[str, str | None, str], Signed] = {}  # by party, analyst and subject

    def post(self, party: str, analyst: str | None, subject: str, request: Signed) -> None:
        """A later request on the same subject takes the earlier one's place."""
        others = {key: kept for key, kept in self._waiting.items() if key != (party, analyst, subject)}
        if sum(key[1] == analyst for key in others) >= MAX_FOR_ANALYST:
            raise LimitError(f"{MAX_FOR_ANALYST} of your messages already wait for parties that are away")
        if sum(len(kept.text) for kept in [*others.values(), request]) > MAX_BYTES:
            raise LimitError("the tracker has no more room for messages to parties that are away")
        self._waiting = others | {(party, analyst, subject): request}

    def waiting_for(self, party: str) -> list[Signed]:
        return [request for key, request in self._waiting.items() if key[0] == party]

    def delivered(self, request: Signed) -> None:
        self._waiting = {key: kept for key, kept in self._waiting.items() if kept is not request}
