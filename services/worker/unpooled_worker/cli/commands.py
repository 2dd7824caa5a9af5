import json
import os
from collections import deque
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from unpooled.cli.flags import with_settings
from unpooled.protocol.errors import SettingsError
from unpooled.render.terminal import print_table, printable
from unpooled_worker.service.settings import WorkerSettings
lazy from unpooled_worker.disclosure.state import PartyState
lazy from unpooled_worker.service.audit import AuditLog, default_folder, default_path, read
lazy from unpooled_worker.service.worker import serve


@with_settings(WorkerSettings)
def worker(*, data: Annotated[list[str] | None, Parameter(negative=())] = None, **settings: Any) -> None:
    """Run a party's worker beside its files. It dials the tracker, and opens no port.

    Parameters
    ----------
    data
        NAME=PATH: serve a file, a folder, a glob or a TOML file as that dataset. Repeat it for more.
    """
    loaded = WorkerSettings.load(data=data, **settings)
    if not os.environ.get("NUMBA_CACHE_DIR") and not os.access(Path(__file__).parents[1], os.W_OK):
        # numba would turn to the home folder, which a service may not have.
        os.environ["NUMBA_CACHE_DIR"] = str(loaded.cache_dir.expanduser() / "kernels")

    serve(loaded)


def audit(
    file: Annotated[Path | None, Parameter(env_var="FEDERATED_AUDIT_PATH")] = None,
    /,
    *,
    party: Annotated[str | None, Parameter(env_var="FEDERATED_PARTY")] = None,
    last: int = 20,
    format: Literal["table", "json"] = "table",
) -> None:
    """Verify a party's audit log, and show who asked what.

    Parameters
    ----------
    file
        The log; unless given, the party's in the user's state folder.
    party
        Whose log, if that folder holds several.
    last
        How many entries the table shows. Every line is verified.
    format
        A table, or every entry in full as a line of JSON.
    """
    file = file or _default_log(party)
    if format == "json":
        for entry in read(file):
            print(json.dumps(entry))
        return
    latest: deque[dict[str, Any]] = deque(maxlen=max(last, 1))
    count, final = 0, {"hash": "none"}
    for count, final in enumerate(read(file), 1):
        # An outcome stands for its request's line.
        for earlier in [e for e in latest if e["event"] == "asked" and e.get("id") == final.get("id")]:
            latest.remove(earlier)
        latest.append(final)
        if "follows" in final:
            print(f"Line {count} follows a line that is not in this file, with the hash\n{final['follows']}")
    print_table(["time (UTC)", "analyst", "request", "outcome"], [*map(_row, latest)])
    print(
        printable(f"{file}: the chain holds over {count:,} entries. The last hash is"),
        final["hash"],
        sep="\n",
    )


def renew(
    dataset: str,
    /,
    *,
    party: Annotated[str | None, Parameter(env_var="FEDERATED_PARTY")] = None,
    audit_path: Annotated[Path | None, Parameter(env_var="FEDERATED_AUDIT_PATH")] = None,
) -> None:
    """Agree that a dataset's overview is made anew. That happens at the next request, once every party has.

    Parameters
    ----------
    dataset
        Its name in FEDERATED_DATA.
    party
        This party's name, if several have run on this machine.
    audit_path
        The worker's audit log, beside which it keeps its overviews.
    """
    log = AuditLog(audit_path or _default_log(party))
    served = PartyState.served(log.path)
    if len(chosen := served.keys() & {party} if party else {*served}) != 1:
        raise SettingsError(f"--party: {log.path} is the log of {', '.join(served) or 'no party'}")
    if dataset not in served[party := chosen.pop()]:
        raise SettingsError(f"{party} serves no dataset {dataset!r}, only {', '.join(served[party])}")
    log.write("consent", party=party, dataset=dataset)
    PartyState(log.path, party).consent(dataset)
    print(f"{party} agrees to one new overview of {dataset}, within 7 days.")


def _default_log(party: str | None) -> Path:
    logs = [default_path(party)] if party else sorted(default_folder().glob("*.jsonl"))
    if len(logs) != 1:
        raise SettingsError(
            f"{default_folder()} holds {len(logs)} logs: say which with --party, or give its path"
        )
    return logs[0]


def _marks(head: Any) -> list[int]:
    """Of all the figures in a reply's head: 1 is rounded, and more is withheld."""
    if not isinstance(head, dict):
        return []
    if {"shape", "at"} <= head.keys() and isinstance(head["at"], int):
        return list(head.get("marks", ()))
    return [mark for part in head.values() for mark in _marks(part)]


def _row(entry: dict[str, Any]) -> list[object]:
    request = entry.get("request", {})
    asked = [request.get("kind"), request.get("statistic"), request.get("dataset") or entry.get("dataset")]
    head = entry.get("released", {}).get("head", {})
    marks = _marks(head) if entry["format"] > 1 else [2] * sum(map(len, head.get("withheld", {}).values()))
    counts = {"rounded": marks.count(1), "withheld": sum(mark > 1 for mark in marks)}
    detail = entry.get("reason") or ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    outcome = ": ".join(filter(None, [entry["event"], detail]))
    return [
        entry["time"][:19].replace("T", " "),
        entry.get("analyst"),
        " ".join(filter(None, asked)),
        outcome,
    ]
