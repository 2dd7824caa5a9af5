"""An analyst's side of a study: rehearse it, propose it, see who has answered, run it and close it."""

import asyncio
import random
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, Protocol

from unpooled.analyses.outline import Outline
from unpooled.client.launching import Launched, launched
from unpooled.protocol import errors
from unpooled.protocol.errors import DataError, DeadlineError, PolicyError, UnpooledError, UsageError
from unpooled.protocol.messages import Model, Progress, Status
from unpooled.protocol.requests import OnProgress, Request
from unpooled.protocol.studies import POSTED_KINDS, PREPARE, Lookup, Proposal, Standing, text_digest
from unpooled.render.grid import Grid
from unpooled.render.result import Result
from unpooled.security.envelopes import SignedAnswer
from unpooled.settings import BUSY_SECONDS
lazy from unpooled.study.dummy import Dummy
lazy from unpooled.study.file import Study
lazy from unpooled.study.plan import FLOW, StudyPlan, raise_faults
lazy from unpooled.study.rehearsal import explained, sound_part, unmet
lazy from unpooled.study.results import Record, StudyResults

# After one of these the study cannot go on for now. Any other error is one analysis's own.
_STOPPING = (errors.PeerError, errors.LinkError, DeadlineError, errors.StorageError, errors.AccessError)
_STOPPING += (errors.ApprovalError, errors.SettingsError, errors.MismatchError)  # type: ignore[assignment]


class Sender(Protocol):
    """What a `Federation` does for its studies."""

    progress: OnProgress
    approve: Callable[[str], None] | None
    asked: Any

    @property
    def analyst(self) -> str | None: ...
    @property
    def authority(self) -> str | None: ...
    @property
    def studies(self) -> Studies: ...
    async def status(self, wait: bool = False) -> Status: ...
    async def send(
        self, title: str, subject: str | None = None, progress: OnProgress | None = None, /, **question: Any
    ) -> SignedAnswer: ...
    def beside(self, local: Launched) -> AbstractAsyncContextManager[Sender]: ...


class StudyStatus(Result):
    """`parties` has each party's `state`, with its `reason` or the end of its approval."""

    def __init__(self, proposal: Proposal, standings: dict[str, Standing | None]) -> None:
        self.proposal, self.id = proposal, proposal.id
        self.parties = {
            party: found.model_dump(include={"state", "reason", "until"}) if found else {"state": "away"}
            for party, found in standings.items()
        }
        self.waiting = [party for party, found in self.parties.items() if found["state"] != "approved"]

    def _figures(self) -> dict[str, Any]:
        return {"id": self.id, "parties": self.parties, "waiting": self.waiting}

    def _grids(self) -> list[Grid]:
        rows = [
            [party, *(found.get(key, "") for key in ("state", "until", "reason"))]
            for party, found in self.parties.items()
        ]
        ended = {found["state"] for found in self.parties.values()} & {"closed", "revoked", "expired"}
        note = (
            f"Not approved by {', '.join(self.waiting)}." if self.waiting else "Every party has approved it."
        )
        notes = [f"It is {min(ended)}, for good." if ended else note]
        return [Grid(["party", "state", "until", "reason"], rows, f"Study {self.id}", notes=notes)]


class Studies:
    """`federation.studies`. A study is a `Study` or a file's path; `status` and `close` also take its id."""

    def __init__(self, federation: Sender) -> None:
        self._federation = federation

    def from_asked(self, title: str, purpose: str, parties: list[str] | None = None) -> Study:
        """A study of what this connection has asked so far, whether or not it was answered."""
        return Study(title, purpose, parties).add_asked(self._federation.asked)

    async def propose(self, study: Study | str | Path) -> StudyStatus:
        """A party that is away gets it when it returns."""
        proposal = await self._proposal(study := _study(study))
        if amended := study.document().get("amends"):
            await self._find(amended)
        return StudyStatus(proposal, await self._tell(proposal.parties, "propose", proposal, proposal.id))

    async def status(self, study: Study | str | Path) -> StudyStatus:
        proposal = await self._find(study)
        return StudyStatus(proposal, await self._tell(proposal.parties, "status", Lookup(id=proposal.id)))

    async def close(self, study: Study | str | Path) -> StudyStatus:
        """Each party deletes its frozen copy of the data, and answers no more."""
        proposal = await self._find(study)
        return StudyStatus(
            proposal, await self._tell(proposal.parties, "close", Lookup(id=proposal.id), proposal.id)
        )

    async def run(self, study: Study | str | Path) -> StudyResults:
        """Fails at once unless every party has approved. Asking again gives the stored answers."""
        if approve := self._federation.approve:  # the parties are the caller's own files
            await self._federation.status(wait=True)
            await asyncio.to_thread(approve, (await self.propose(study)).id)
        status = await self.status(study)
        if status.waiting:
            states = [
                f"{party} ({': '.join(filter(None, map(status.parties[party].get, ('state', 'reason'))))})"
                for party in status.waiting
            ]
            raise errors.ApprovalError(f"study {status.id} is not approved by {', '.join(states)}")
        proposal, answers, failures = status.proposal, dict[str, SignedAnswer](), dict[str, str]()
        plan = await asyncio.to_thread(StudyPlan.of, Study.parse(proposal.text))

        async def fetch(name: str) -> None:
            request = plan.analyses[name].request
            self._federation.progress(Progress(text=name, fraction=len(answers) / len(plan.analyses)))
            try:
                answer = await self._answer(proposal, name, request)
                await asyncio.to_thread(request.read, answer.parties, answer.replies)
                answers[name] = answer
            except _STOPPING:
                raise
            except UnpooledError as error:
                failures[name] = str(error)

        for batch in plan.batches():
            prepared = len(batch) > 1 and await self._prepared(proposal, batch)
            for names in [batch] if prepared else ([name] for name in batch):
                for error in filter(None, await asyncio.gather(*map(fetch, names), return_exceptions=True)):
                    raise error
        answers = {name: answers[name] for name in plan.analyses if name in answers}
        if len(failures) > 1 and not answers and len(causes := {*failures.values()}) == 1:
            raise DataError(causes.pop())
        record = Record(
            proposal=proposal, authority=self._federation.authority, answers=answers, failures=failures
        )
        return await asyncio.to_thread(StudyResults, record)

    async def rehearse(self, study: Study | str | Path) -> StudyResults:
        """Run it on dummy data under the strict rules. One error lists every fault that it has."""
        plan = StudyPlan.leniently(study := _study(study))
        parties, dummies, faults = await self._parties(plan), dict[str, Dummy](), plan.faults
        members = (await self._federation.status()).parties
        for name in plan.datasets:
            # The overview is that of all the members, unless some cannot take part.
            whole = all(name in member.datasets for member in members) and {*parties} <= {
                m.name for m in members
            }
            try:
                answer = await self._federation.send(
                    "outline", kind=Outline.kind, dataset=name, parties=None if whole else parties
                )
            except (DataError, PolicyError, UsageError) as error:
                faults[f"dataset {name}"] = str(error)
                continue
            replies = Outline().read(answer.parties, answer.replies)
            dummies[name] = Dummy(replies, plan, name)
        faults |= unmet(plan, dummies)
        results = None
        if sound := sound_part(study, plan, parties, dummies):
            results = await self._on_dummies(sound, parties, dummies)
            for name, failure in results.failures.items():
                faults |= (
                    {}
                    if name.startswith(FLOW) and faults
                    else {f"analyses.{name}": explained(failure, dummies)}
                )
        raise_faults(faults)
        assert results is not None
        return StudyResults(results.record.model_copy(update={"made_up": True}))

    async def _on_dummies(
        self, study: Study, parties: tuple[str, ...], dummies: dict[str, Dummy]
    ) -> StudyResults:
        with tempfile.TemporaryDirectory(prefix="unpooled-") as folder:
            datasets = {
                name: await asyncio.to_thread(dummy.save, Path(folder, str(number)), len(parties))
                for number, (name, dummy) in enumerate(dummies.items())
            }
            settings: dict[str, Any] = {
                "policy": "strict",
                "cache_dir": f"{folder}/cache",
                "dask_scheduler": "",
            }
            async with (
                launched(datasets, parties=parties, **settings) as local,
                self._federation.beside(local) as other,
            ):
                return await other.studies.run(study)

    async def _prepared(self, proposal: Proposal, batch: list[str]) -> bool:
        """If not, asking for them one by one tells which has failed."""
        question = {"kind": PREPARE, "parties": proposal.parties, "study": proposal.digest}
        try:
            await self._federation.send("study", **question, parameters={"analyses": batch})
        except DeadlineError, errors.ApprovalError:
            raise
        except UnpooledError:
            return False
        return True

    async def _answer(self, proposal: Proposal, name: str, request: Request[Any, Any]) -> SignedAnswer:
        question = {
            "kind": request.kind,
            "parties": proposal.parties,
            "study": proposal.digest,
            "analysis": name,
        }
        deadline, losses = time.monotonic() + BUSY_SECONDS, 0
        while True:
            try:
                answer = await self._federation.send(request.title, **question)
                return answer.model_copy(update={"replies": [*map(bytes, answer.replies)]})
            except errors.PeerError:
                if (losses := losses + 1) >= request.attempts:
                    raise
            except errors.BusyError as error:
                if time.monotonic() > deadline:
                    raise DeadlineError(str(error)) from None
                await asyncio.sleep(random.uniform(0.05, 0.5))

    async def _parties(self, plan: StudyPlan) -> tuple[str, ...]:
        names = [party.name for party in (await self._federation.status()).parties]
        if stated := plan.heading.parties:
            if None not in names and (unknown := sorted({*stated} - {*names})):
                raise UsageError(
                    f"parties: {unknown[0]!r} is no member; there are {', '.join(map(str, names))}"
                )
            return tuple(sorted({*stated}))
        if None in names:  # the tracker has yet to meet one
            names = [party.name for party in (await self._federation.status(wait=True)).parties]
        return tuple(sorted(map(str, names)))

    async def _proposal(self, study: Study) -> Proposal:
        parties = await self._parties(await asyncio.to_thread(StudyPlan.of, study))
        return Proposal(text=study.text, analyst=self._federation.analyst, parties=parties)

    async def _find(self, study: Study | str | Path) -> Proposal:
        """A study that names no parties has those of its proposal, whoever has joined since."""
        is_id = isinstance(study, str) and len(study) == 12 and not study.strip("0123456789abcdef")
        own = None if is_id else _study(study)
        if own and (named := StudyPlan.of(own).heading.parties):
            return Proposal(text=own.text, analyst=self._federation.analyst, parties=tuple(sorted(named)))
        lookup = Lookup(text_digest=text_digest(own.text)) if own else Lookup(id=str(study))
        for party in (await self._federation.status()).parties:
            if party.name and party.connected:
                (found,) = (await self._tell((party.name,), "status", lookup)).values()
                if (
                    found
                    and found.proposal
                    and (found.proposal.text == own.text if own else found.proposal.id == study)
                ):
                    return found.proposal
        if not own:
            raise UsageError(f"no connected party has a study {study} of yours")
        return await self._proposal(own)

    async def _tell(
        self, parties: tuple[str, ...], kind: str, about: Model, subject: str | None = None
    ) -> dict[str, Standing | None]:
        """Each party's answer, or None if it is away."""
        assert bool(subject) == (kind in POSTED_KINDS)

        async def one(party: str) -> Standing | None:
            question = {"kind": kind, "parties": [party], "parameters": about.model_dump()}
            answer = await self._federation.send(f"study {kind}", subject or "", **question)
            return Standing.unpack(memoryview(answer.replies[0])) if answer.replies else None

        found = await asyncio.gather(*map(one, parties), return_exceptions=True)
        for error in found:
            if isinstance(error, BaseException):
                raise error
        return dict(zip(parties, found, strict=True))  # type: ignore[arg-type]


def _study(given: Study | str | Path) -> Study:
    return given if isinstance(given, Study) else Study.load(given)
