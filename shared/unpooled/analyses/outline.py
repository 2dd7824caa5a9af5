"""All that dummy data is made from: a dataset's types and, where there is one, its overview."""

from unpooled.analyses.summaries import Summaries
from unpooled.protocol.replies import Answered, Reply
from unpooled.protocol.requests import Request
from unpooled.protocol.types import ValueType


class OutlineReply(Reply):
    split: str
    holds: dict[str, ValueType]
    person: str | None
    closed: list[str]
    faults: dict[str, str]
    overview: Summaries | None  # None if these parties have none to give


class Outline(Request[OutlineReply, list[OutlineReply]]):
    kind, reply = "outline", OutlineReply

    @property
    def permission(self) -> str:
        return "schema"

    @property
    def in_overview(self) -> bool:
        return True

    def result(self, answer: Answered[OutlineReply]) -> list[OutlineReply]:
        return answer.replies
