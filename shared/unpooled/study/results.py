"""A study's results, and their folder. Every file in it follows from the answers that the parties signed."""

import json
import os
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ValidationError

from unpooled.analyses.table1 import Table1
from unpooled.analyses.trained import Trained
from unpooled.protocol.errors import AccessError, UnknownIssuer, UsageError, explain
from unpooled.protocol.messages import Model
from unpooled.protocol.requests import Question
from unpooled.protocol.studies import Proposal
from unpooled.render.grid import plain
from unpooled.render.result import Result
from unpooled.runtime import VERSION
from unpooled.security.envelopes import SignedAnswer, Statement, check_answer
from unpooled.security.identity import Trust

from . import report
from .file import Study
from .plan import FLOW, StudyPlan

RECORD = "signed.json"


class Record(Model):
    """Format 1 of a results folder."""

    format: Literal[1] = 1
    release: str = VERSION
    made_up: bool = False
    proposal: Proposal
    authority: str | None = None  # its certificate
    answers: dict[str, SignedAnswer]
    failures: dict[str, str]


class StudyResults(Mapping[str, Any]):
    """Each analysis's result by its name. `failures` says why one has none, and `flows` goes by table."""

    def __init__(self, record: Record) -> None:
        self.record, self.plan = record, StudyPlan.of(Study.parse(record.proposal.text))
        self.id, self.parties, self.failures = record.proposal.id, record.proposal.parties, record.failures
        self.title, self.made_up = self.plan.heading.title, record.made_up
        self._results: dict[str, Result] = {
            name: self.plan.labelled(analysis).read(answer.parties, answer.replies, self.made_up)
            for name, analysis in self.plan.analyses.items()
            if (answer := record.answers.get(name))
        }
        self.analyses = {name: found for name, found in self._results.items() if not name.startswith(FLOW)}
        self.flows = {
            name.removeprefix(FLOW): found for name, found in self._results.items() if name.startswith(FLOW)
        }

    def __getitem__(self, name: str) -> Any:
        return self.analyses[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.analyses)

    def __len__(self) -> int:
        return len(self.analyses)

    @cached_property
    def data(self) -> dict[str, dict[str, str]]:
        """By party, the version of each dataset and when it was frozen."""
        signed = (each for answer in self.record.answers.values() for each in answer.statements)
        statements = (Statement.model_validate_json(each.text) for each in signed)
        return {statement.parties[statement.rank]: statement.data for statement in statements}

    def to_dict(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "title": self.title,
            "made_up": self.made_up,
            "parties": [*self.parties],
            "data": self.data,
            "analyses": {name: result.to_dict() for name, result in self.analyses.items()},
            "flows": {name: result.to_dict() for name, result in self.flows.items()},
            "failures": self.failures,
        }

    def _sections(self) -> report.Findings:
        return report.Findings(
            self.plan, self.record.proposal, self._results, self.failures, self.data, self.made_up
        )

    def html(self) -> str:
        return report.html(self._sections(), self.record.release)

    def __repr__(self) -> str:
        return report.text(self._sections())

    def _repr_html_(self) -> str:
        return report.framed(self.html())

    def files(self) -> dict[str, bytes]:
        texts: dict[str, str | bytes] = {
            "study.toml": self.record.proposal.text,
            "results.json": json.dumps(plain(self.to_dict()), indent=1) + "\n",
            "report.html": self.html(),
            RECORD: self.record.model_dump_json(indent=1),
        }
        for name, result in self._results.items():
            stem = name.replace(FLOW, "flow/")
            texts[f"tables/{stem}.csv"] = result.as_grid().csv() + "\n"
            if isinstance(result, Table1):
                texts |= {f"tables/{stem}.tex": result.to_latex(), f"tables/{stem}.docx": result.to_docx()}
            for at, svg in enumerate(report.figures(result, self.made_up).values(), 1):
                texts[f"figures/{stem}.{at}.svg"] = svg
            if isinstance(result, Trained) and result.predicts and not self.made_up:
                texts[f"models/{stem}.json"] = result.to_json()
                texts |= {f"models/{stem}.sql": result.to_sql()} if hasattr(result, "to_sql") else {}
        return {name: text.encode() if isinstance(text, str) else text for name, text in texts.items()}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Into a folder that is new or empty, or that holds earlier results, whose files it replaces."""
        check_writable(folder := Path(folder))
        try:
            for stale in self.load(folder).files() if (folder / RECORD).exists() else ():
                (folder / stale).unlink(missing_ok=True)
            for name, content in self.files().items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
        except OSError as error:
            raise UsageError(f"cannot write {folder}: {error.strerror}") from None

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Without checking it; `verify` does that."""
        return cls(_record_in(Path(folder)))


def check_writable(folder: Path) -> None:
    if folder.is_file() or (folder.exists() and any(folder.iterdir()) and not (folder / RECORD).exists()):
        raise UsageError(f"{folder} holds other files than a study's results; name a new folder")


def _record_in(folder: Path) -> Record:
    try:
        return Record.model_validate_json((folder / RECORD).read_bytes())
    except OSError as error:
        raise UsageError(f"{folder} is not a study's results: {RECORD}: {error.strerror}") from None
    except ValidationError as error:
        raise AccessError(f"{RECORD} was altered, or is of a later release: {explain(error)[:200]}") from None


def verify(folder: Path, authority: bytes | None) -> tuple[StudyResults, Trust | None]:
    """Against this authority's certificate, or else the one in the folder. None if nobody could sign."""
    record = _record_in(folder)
    proposal, authority = record.proposal, authority or (record.authority or "").encode()
    if record.made_up:
        raise AccessError("these are the made-up results of a rehearsal, which no party has signed")
    try:
        trust = Trust(authority, None) if authority else None
    except ValueError:
        raise AccessError("the authority's certificate is not a PEM file") from None
    if not trust and proposal.analyst:
        raise AccessError("the folder has lost its authority's certificate")
    for name, answer in record.answers.items():
        try:
            question = Question.model_validate_json(answer.question)
            check_answer(answer, trust, datetime.fromtimestamp(question.time).astimezone())
        except UnknownIssuer as error:
            raise UnknownIssuer(f"the results cannot be checked: {error}") from None
        except (AccessError, ValueError) as error:
            raise AccessError(f"the answer of {name!r} is not what the parties signed: {error}") from None
        if (question.study, question.analysis, sorted(answer.parties)) != (
            proposal.digest,
            name,
            [*proposal.parties],
        ):
            raise AccessError(f"the answer of {name!r} is for another study, analysis or set of parties")
    results = StudyResults(record)
    if not record.answers or {*record.answers, *record.failures} != results.plan.analyses.keys():
        raise AccessError("the folder does not account for each of the study's analyses, or has no answer")
    files = results.files()
    found = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    faults = [f"{name} is missing" for name in files if name not in found]
    faults += [f"{name} was added" for name in sorted(found - files.keys()) if "/." not in f"/{name}"]
    faults += [
        f"{name} was changed"
        for name in files
        if name in found and (folder / name).read_bytes() != files[name]
    ]
    if faults:
        other = f" Release {record.release} wrote it, so check it with that one." * (
            record.release != VERSION
        )
        raise AccessError(f"the folder is not what the parties signed: {'; '.join(faults[:20])}.{other}")
    return results, trust
