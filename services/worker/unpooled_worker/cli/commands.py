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
    from unpooled_worker.service.worker import serve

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
    from unpooled_worker.service.audit import default_folder, default_path, read

    if file is None:
        logs = [default_path(party)] if party else sorted(default_folder().glob("*.jsonl"))
        if len(logs) != 1:
            raise SettingsError(f"{default_folder()} holds {len(logs)} logs: name a file, or --party")
        file = logs[0]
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


def _row(entry: dict[str, Any]) -> list[object]:
    request = entry.get("request", {})
    asked = [request.get("kind"), request.get("statistic"), request.get("dataset")]
    withheld = sum(map(len, entry.get("released", {}).get("head", {}).get("withheld", {}).values()))
    detail = entry.get("reason") or (f"{withheld} withheld" if withheld else None)
    outcome = ": ".join(filter(None, [entry["event"], detail]))
    return [
        entry["time"][:19].replace("T", " "),
        entry.get("analyst"),
        " ".join(filter(None, asked)),
        outcome,
    ]
