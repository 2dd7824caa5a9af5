"""What a worker does about studies beside computing: it takes proposals, and checks and ends approvals."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from unpooled.protocol.errors import AccessError, ApprovalError, BusyError, UsageError, explain
from unpooled.protocol.requests import Question
from unpooled.protocol.studies import Lookup, Proposal, Standing, text_digest
from unpooled_worker.disclosure.state import PartyState
from unpooled_worker.storage.page_files import forget_deleted
from unpooled_worker.studies.frozen import inherited
from unpooled_worker.studies.store import KeptStudy, StudyStore

from .agreements import Agreements
from .audit import AuditLog

# Raises if a proposal could never run here, and gives each dataset's columns that look like a repeated id.
Check = Callable[[KeptStudy], dict[str, list[str]]]


class Desk:
    def __init__(self, state: PartyState, audit: AuditLog) -> None:
        self.store, self._party, self._audit = StudyStore(state), state.folder.name, audit
        self._writing, self._running = threading.Lock(), threading.Lock()
        self._agreements: tuple[str, Agreements] | None = None

    def answer(
        self,
        question: Question,
        analyst: str | None,
        party: str,
        check: Check,
        entry: dict[str, Any],
    ) -> Standing:
        try:
            about = (Proposal if question.kind == "propose" else Lookup).model_validate(question.parameters)
        except ValidationError as error:
            raise UsageError(f"the request is malformed: {explain(error)}") from None
        if question.parties != (party,):
            raise AccessError("the request is for another party")
        with self._writing:
            if isinstance(about, Proposal):
                return self._receive(about, analyst, party, check, entry).standing()
            for study in self.store.every() if about.id is None else filter(None, [self.store.get(about.id)]):
                if study.proposal.analyst == analyst and about.text_digest in (
                    None,
                    text_digest(study.proposal.text),
                ):
                    if question.kind == "close" and about.id and not study.ended:
                        self._audit.write("closed", **entry, study=study.id)
                        study.decide("closed")
                        forget_deleted()
                    return study.standing()
        return Standing()

    def _receive(
        self,
        proposal: Proposal,
        analyst: str | None,
        party: str,
        check: Check,
        entry: dict[str, Any],
    ) -> KeptStudy:
        if proposal.analyst != analyst or party not in proposal.parties:
            raise AccessError("the proposal is another analyst's, or for other parties")
        if study := self.store.get(proposal.id):
            if study.proposal != proposal:
                raise AccessError("another study has this id; change a character of the file")
            return study
        study = self.store.draft(proposal)
        if sorted({*(study.plan.heading.parties or proposal.parties)}) != [*proposal.parties]:
            raise UsageError("the proposal is for other parties than its file names")
        repeated_ids = check(study)
        inherited(self.store, study)
        self._audit.write(
            "proposed", **entry, study=study.id, digest=proposal.digest, title=study.received.title
        )
        self.store.add(study, repeated_ids)
        return study

    def approved(self, digest: str, analyst: str | None) -> KeptStudy:
        study = self.store.get(digest[:12])
        if not study or (study.proposal.digest, study.proposal.analyst) != (digest, analyst):
            raise ApprovalError("it has no such study of this analyst")
        if (state := study.standing().state) != "approved":
            raise ApprovalError(f"it has not approved study {study.id} ({state})")
        return study

    @contextmanager
    def turn(self, study: KeptStudy) -> Iterator[Agreements]:
        """One analysis at a time, so that each is compared with all before it. Waiting could deadlock."""
        if not self._running.acquire(blocking=False):
            raise BusyError("it is at work on another analysis of a study")
        try:
            if not self._agreements or self._agreements[0] != study.id:
                self._agreements = study.id, Agreements()
            yield self._agreements[1]
        finally:
            self._running.release()

    def sweep(self) -> None:
        """Ends the studies that have expired, and lets go of the data of all that have ended."""
        with self._writing:
            for study in self.store.every():
                if not study.ended and study.standing().state == "expired":
                    self._audit.write("expired", party=self._party, study=study.id)
                    study.decide("expired")
                if study.ended:
                    study.delete_data()
        forget_deleted()
