"""What an analyst and one party tell each other about a study."""

import hashlib
from typing import Annotated, Literal

from pydantic import Field

from unpooled.protocol.messages import Model, Names
from unpooled.protocol.replies import Reply

MAX_TEXT, MAX_BATCH = 100_000, 32
DESK_KINDS = ("propose", "status", "close")  # requests that one party answers alone
POSTED_KINDS = ("propose", "close")  # they may wait at the tracker, and do no harm if they come twice
PREPARE = "prepare"  # computes and keeps several of a study's answers, and gives none
State = Literal["waiting", "approved", "declined", "revoked", "closed", "expired"]
StudyId = Annotated[str, Field(pattern=r"^[0-9a-f]{12}$")]


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class Proposal(Model):
    """All that an approval is for."""

    text: str = Field(max_length=MAX_TEXT)  # the study file
    analyst: str | None  # None without TLS
    parties: Names  # in alphabetical order

    @property
    def digest(self) -> str:
        return text_digest(self.model_dump_json())

    @property
    def id(self) -> str:
        return self.digest[:12]


class Batch(Model):
    """Analyses in the study's order. None uses another's model."""

    analyses: tuple[Annotated[str, Field(max_length=100)], ...] = Field(min_length=1, max_length=MAX_BATCH)


class Lookup(Model):
    """The analyst's study with this id, or else the latest with this text."""

    id: StudyId | None = None
    text_digest: str | None = Field(None, max_length=64)


class Standing(Reply):
    """Where a study stands at one party."""

    proposal: Proposal | None = None
    state: State | Literal["not received"] = "not received"
    reason: str = ""
    until: str = ""  # when an approval ends
