"""The studies that were proposed to a party, and what it decided. Its worker and its commands share them.

STATE/studies/<id>/proposal.json, decision.json, end.json, frozen.json, data/ and answers/
"""

import logging
import shutil
from datetime import UTC, datetime, timedelta
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from unpooled.protocol.errors import LimitError, StorageError, UsageError
from unpooled.protocol.messages import Model
from unpooled.protocol.studies import Proposal, Standing, State, text_digest
from unpooled.runtime import log
from unpooled.study.file import Study
from unpooled.study.plan import StudyPlan
from unpooled_worker.disclosure.state import PartyState, keeping, write_whole

MAX_WAITING, MAX_RECENT = 20, 200  # for each analyst
WAITING_DAYS = 90


class Stored(Model):
    format: Literal[1] = 1


class Received(Stored):
    proposal: Proposal
    time: datetime
    title: str
    amends: str | None
    repeated_ids: dict[str, list[str]] = Field(default_factory=dict)  # by dataset that states no person


class Decision(Stored):
    state: State
    digest: str  # of the proposal that it is about
    reason: str = ""
    until: datetime | None = None


class StoredAnswer(Stored):
    run: str  # the same at each party that has this answer
    parties: list[str]
    digest: str
    released: bool = True  # or only prepared, beside others


def read[M: Stored](kind: type[M], path: Path) -> M | None:
    with keeping():
        try:
            return kind.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:
            raise StorageError(f"a study's {path.name} is damaged, or of a later release") from None


def write(content: Stored, path: Path, replace: bool = True) -> None:
    with keeping():
        write_whole(path, content.model_dump_json(indent=1).encode(), replace)


@lru_cache(16)
def plan_of(text: str) -> StudyPlan:
    return StudyPlan.of(Study.parse(text))


class KeptStudy:
    def __init__(self, folder: Path, received: Received) -> None:
        self.folder, self.received, self.proposal = folder, received, received.proposal
        self.id = folder.name

    @cached_property
    def plan(self) -> StudyPlan:
        return plan_of(self.proposal.text)

    @property
    def ended(self) -> bool:
        """For good."""
        return (self.folder / "end.json").exists()

    def standing(self) -> Standing:
        found = read(Decision, self.folder / "end.json") or read(Decision, self.folder / "decision.json")
        if not found or found.digest != self.proposal.digest:
            until = self.received.time + timedelta(WAITING_DAYS)
            found = Decision(state="waiting", digest=self.proposal.digest, until=until)
        state = "expired" if found.until and found.until <= datetime.now(UTC) else found.state
        until_text = f"{found.until:%Y-%m-%d}" if found.until and state != "waiting" else ""
        return Standing(proposal=self.proposal, state=state, reason=found.reason, until=until_text)

    def decide(self, state: State, reason: str = "", until: datetime | None = None) -> None:
        decision = Decision(state=state, digest=self.proposal.digest, reason=reason, until=until)
        final = state not in ("approved", "declined")
        write(decision, self.folder / ("end.json" if final else "decision.json"), replace=not final)
        if final:
            self.delete_data()

    def delete_data(self) -> None:
        shutil.rmtree(self.folder / "data", ignore_errors=True)

    def answer_path(self, analysis: str) -> Path:
        return self.folder / "answers" / f"{text_digest(analysis)[:24]}.json"


class StudyStore:
    def __init__(self, state: PartyState) -> None:
        self.folder = state.folder / "studies"

    def get(self, id: str | None) -> KeptStudy | None:
        received = read(Received, self.folder / id / "proposal.json") if id and id.isalnum() else None
        return KeptStudy(self.folder / str(id), received) if received else None

    def every(self) -> list[KeptStudy]:
        """The latest first."""
        with keeping():
            ids = [path.parent.name for path in self.folder.glob("*/proposal.json")]
        found = []
        for id in ids:
            try:
                found += [study] if (study := self.get(id)) and study.standing() else []
            except StorageError as error:  # it must not keep the others from ending
                log("cannot read a study", logging.ERROR, study=id, error=error)
        return sorted(found, key=lambda study: study.received.time, reverse=True)

    def draft(self, proposal: Proposal) -> KeptStudy:
        """As `add` would keep it."""
        heading = plan_of(proposal.text).heading
        own = [study for study in self.every() if study.proposal.analyst == proposal.analyst]
        amends = heading.amends or None
        if heading.amends is None:
            amends = next((study.id for study in own if study.received.title == heading.title), None)
        elif amends and amends not in (study.id for study in own) and self.get(amends):
            raise UsageError(f"amends: {amends} is another analyst's study")
        if sum(study.standing().state == "waiting" for study in own) >= MAX_WAITING:
            raise LimitError(f"{MAX_WAITING} of your studies already wait for its answer; close some")
        if (
            sum(datetime.now(UTC) - study.received.time < timedelta(WAITING_DAYS) for study in own)
            >= MAX_RECENT
        ):
            raise LimitError(f"it has had {MAX_RECENT} studies from you within {WAITING_DAYS} days")
        received = Received(proposal=proposal, time=datetime.now(UTC), title=heading.title, amends=amends)
        return KeptStudy(self.folder / proposal.id, received)

    def add(self, study: KeptStudy, repeated_ids: dict[str, list[str]]) -> None:
        write(
            study.received.model_copy(update={"repeated_ids": repeated_ids}),
            study.folder / "proposal.json",
            replace=False,
        )
