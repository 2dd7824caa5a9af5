"""A party's answer to a study. It is a file that the worker reads, so it needs no restart and no port."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal

from unpooled.protocol.errors import UsageError
from unpooled_worker.disclosure.state import PartyState
from unpooled_worker.studies.store import KeptStudy, StudyStore

from .audit import AuditLog

USUAL_DAYS, MAX_DAYS = 180, 3660
_MAX_REASON = 1000


def decide(
    log: Path,
    party: str,
    study: KeptStudy,
    state: Literal["approved", "declined", "revoked"],
    reason: str = "",
    days: float = USUAL_DAYS,
) -> None:
    now, proposal = study.standing().state, study.proposal
    if now not in (("waiting", "declined") if state == "declined" else ("waiting", "declined", "approved")):
        fix = "revoke it instead" if now == "approved" else "its analyst can propose a changed one"
        raise UsageError(f"study {study.id} is {now}; {fix}")
    if not 0 < days <= MAX_DAYS or len(reason) > _MAX_REASON:
        raise UsageError(
            f"an approval lasts up to {MAX_DAYS} days, and a reason has up to {_MAX_REASON} characters"
        )
    until = datetime.now(UTC) + timedelta(days) if state == "approved" else None
    facts: dict[str, Any] = {
        "study": study.id,
        "digest": proposal.digest,
        "analyst": proposal.analyst,
        "parties": proposal.parties,
    }
    AuditLog(log).write(state, party=party, **facts, reason=reason, until=until and until.isoformat())
    study.decide(state, reason, until)


def approve_locally(log: Path, party: str, id: str) -> None:
    if (study := StudyStore(PartyState(log, party)).get(id)) and study.standing().state == "waiting":
        decide(log, party, study, "approved")
