"""Which party a command beside a worker is about."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from unpooled.protocol.errors import SettingsError
lazy from unpooled_worker.disclosure.state import PartyState
lazy from unpooled_worker.service.audit import default_folder, default_path

Party = Annotated[
    str | None,
    Parameter(env_var="FEDERATED_PARTY", help="This party's name, if several have run on this machine."),
]
AuditPath = Annotated[
    Path | None,
    Parameter(
        env_var="FEDERATED_AUDIT_PATH", help="The worker's audit log, beside which it keeps its state."
    ),
]


def default_log(party: str | None) -> Path:
    logs = [default_path(party)] if party else sorted(default_folder().glob("*.jsonl"))
    if len(logs) != 1:
        raise SettingsError(
            f"{default_folder()} holds {len(logs)} logs: say which with --party, or give its path"
        )
    return logs[0]


def log_and_party(audit_path: Path | None, party: str | None) -> tuple[Path, str]:
    log = (audit_path or default_log(party)).expanduser().absolute()
    served = PartyState.served(log)
    if len(chosen := served.keys() & {party} if party else {*served}) != 1:
        raise SettingsError(f"--party: {log} is the log of {', '.join(served) or 'no party'}")
    return log, chosen.pop()
