"""The commands with which a party reads a study and answers it."""

import shutil
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from unpooled.protocol.errors import UsageError
from unpooled.render.terminal import print_table, printable
lazy from unpooled.runtime import run
lazy from unpooled_worker.disclosure.state import PartyState
lazy from unpooled_worker.service.decisions import decide
lazy from unpooled_worker.studies.preview import previewed
lazy from unpooled_worker.studies.review import reviewed
lazy from unpooled_worker.studies.store import KeptStudy, StudyStore

from .whose import AuditPath, Party, log_and_party

Id = Annotated[str, Parameter(help="The study's id.")]
Reason = Annotated[str, Parameter(help="Why. The analyst reads it.")]


def _find(id: str, audit_path: Path | None, party: str | None) -> tuple[Path, str, KeptStudy]:
    log, party = log_and_party(audit_path, party)
    if not (study := StudyStore(PartyState(log, party)).get(id)):
        raise UsageError(f"{party} has no study {id}; `unpooled review` lists those that it has")
    return log, party, study


def review(
    id: str | None = None,
    /,
    *,
    out: Path | None = None,
    preview: bool = False,
    party: Party = None,
    audit_path: AuditPath = None,
) -> None:
    """Read a study that was proposed to this party or, with no id, list them.

    Parameters
    ----------
    id
        The study's id.
    out
        Write it as one HTML page, for a committee.
    preview
        Try it on this party's rows alone. Nothing of that leaves the party.
    """
    if id is None:
        log, party = log_and_party(audit_path, party)
        studies = StudyStore(PartyState(log, party)).every()
        rows = [
            [s.id, s.standing().state, f"{s.received.time:%Y-%m-%d}", s.proposal.analyst, s.received.title]
            for s in studies
        ]
        rows.sort(key=lambda row: row[1] != "waiting")
        return (
            print_table(["id", "state", "received", "analyst", "title"], rows)
            if rows
            else print("No study has been proposed.")
        )
    log, party, study = _find(id, audit_path, party)
    state, served = PartyState(log, party), PartyState.served(log)[party]
    document = reviewed(study, state, party)
    if preview:
        document.sections.append(("Preview on this party's rows", run(previewed(study.plan, state, served))))
    if not out:
        return print(document.text(shutil.get_terminal_size().columns))
    try:
        out.write_text(document.html(), "utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {out}: {error.strerror}") from None
    print(printable(f"wrote {out}"))


def approve(
    id: Id, /, *, days: float = 180, yes: bool = False, party: Party = None, audit_path: AuditPath = None
) -> None:
    """Approve a study: its exact text, for its analyst and its parties.

    Parameters
    ----------
    days
        For how long. Then the study expires, and its frozen data is deleted.
    yes
        Do not show the review and ask first.
    """
    log, party, study = _find(id, audit_path, party)
    if not yes:
        if not sys.stdin.isatty():
            raise UsageError("there is no terminal to ask on; read the review, and add --yes")
        review(id, party=party, audit_path=log)
        if input(f"\nApprove study {id} for {days:g} days? Type yes: ").strip().lower() != "yes":
            raise UsageError("it was not approved")
    decide(log, party, study, "approved", days=days)
    print(f"{party} approves study {id} until {study.standing().until}.")


def decline(id: Id, reason: Reason, *, party: Party = None, audit_path: AuditPath = None) -> None:
    """Decline a study. It can still be approved later."""
    log, party, study = _find(id, audit_path, party)
    decide(log, party, study, "declined", reason)
    print(f"{party} declines study {id}.")


def revoke(id: Id, reason: Reason = "", *, party: Party = None, audit_path: AuditPath = None) -> None:
    """End a study for good, and delete its frozen data. What it has released stays released."""
    log, party, study = _find(id, audit_path, party)
    decide(log, party, study, "revoked", reason)
    print(f"{party} has revoked study {id}, and deleted its frozen data.")
