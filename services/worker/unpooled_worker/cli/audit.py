"""`unpooled audit`: verifies a party's log, and shows what was asked and released."""

import json
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter
lazy import numpy as np

from unpooled.protocol.errors import UnpooledError, UsageError
from unpooled.render.terminal import print_table, printable
lazy from unpooled.protocol.requests import Question
lazy from unpooled.security.envelopes import digest
lazy from unpooled_worker.disclosure.state import PartyState
lazy from unpooled_worker.service.audit import read
lazy from unpooled_worker.service.kinds import analysis

from .whose import Party, default_log

_UNDER_WAY = ("asked", "progress")


def audit(
    file: Annotated[Path | None, Parameter(env_var="FEDERATED_AUDIT_PATH")] = None,
    /,
    *,
    party: Party = None,
    study: str | None = None,
    analyst: str | None = None,
    since: date | None = None,
    until: date | None = None,
    show: bool = False,
    out: Path | None = None,
    last: int | None = None,
    format: Literal["table", "json"] = "table",
) -> None:
    """Verify a party's audit log, and show who asked what.

    Parameters
    ----------
    file
        The log; unless given, the party's in the user's state folder.
    study
        Only the entries of the study with this id.
    analyst
        Only this analyst's.
    since
        Only from this day on, in UTC.
    until
        Only up to and including this day.
    show
        Print each answer among them as its analyst saw it.
    out
        With --show, a folder for the models among them.
    last
        How many entries the table shows: 20, or all that are picked. Every line is verified.
    format
        A table, or every entry in full as a line of JSON.
    """
    file, count, final = file or default_log(party), 0, {"hash": "none"}

    def chosen() -> Iterator[dict[str, Any]]:
        nonlocal count, final
        for count, final in enumerate(read(file), 1):
            if "follows" in final and format == "table":
                print(
                    f"Line {count} follows a line that is not in this file, with the hash\n{final['follows']}"
                )
            in_time = (since or date.min) <= date.fromisoformat(final["time"][:10]) <= (until or date.max)
            if in_time and study in (None, final.get("study")) and analyst in (None, final.get("analyst")):
                yield final

    if format == "json":
        for entry in chosen():
            print(json.dumps(entry))
        return
    most = max(last, 1) if last is not None else None if any([study, analyst, since, until]) else 20
    latest: deque[dict[str, Any]] = deque(maxlen=most)
    for entry in filter(_is_listed, chosen()):
        # An outcome stands for its request's earlier lines.
        for earlier in [e for e in latest if e["event"] in _UNDER_WAY and e.get("id") == entry.get("id")]:
            latest.remove(earlier)
        latest += [entry] * (not show or entry["event"] == "gain" or _is_answer(entry))
    print_table(["time (UTC)", "analyst", "request", "outcome"], [*map(_row, latest)])
    for entry in filter(_is_answer, latest) if show else ():
        print(
            "",
            printable(" ".join(map(str, filter(None, _row(entry)[:3])))),
            _shown(file, entry, out),
            sep="\n",
        )
    print(
        printable(f"{file}: the chain holds over {count:,} entries. The last hash is"),
        final["hash"],
        sep="\n",
    )


def _is_answer(entry: dict[str, Any]) -> bool:
    return "released" in entry and "again" not in entry


def _is_listed(entry: dict[str, Any]) -> bool:
    """A look at a study's status has no outcome, and would pass for a request that never ended."""
    with suppress(KeyError, ValueError):
        return Question.model_validate_json(entry["signed"]["text"]).kind != "status"
    return True


def _packed(log: Path, entry: dict[str, Any]) -> bytes:
    record = entry["released"]
    if (path := PartyState(log, entry["party"]).released_path(record["sha256"])).exists():
        if digest(packed := path.read_bytes()).hex() != record["sha256"]:
            raise UsageError(f"{path} is not the answer that the log records")
        return packed
    if "head" not in record or entry["format"] < 2:
        raise UsageError("only the log has it; see --format json")
    head = json.dumps(record["head"]).encode()
    return len(head).to_bytes(8) + head + np.array(record["values"], "<f8").tobytes()


def _shown(log: Path, entry: dict[str, Any], out: Path | None) -> str:
    stated = {key: value for key, value in entry["request"].items() if key not in ("kind", "dataset", "view")}
    try:
        packed = _packed(log, entry)
        request = analysis(entry["request"]["kind"]).request.of(**stated)
        result = request.read(entry["parties"], [packed])
        if out and request.scorer(request.reply.unpack(memoryview(packed))):
            out.mkdir(exist_ok=True)
            result.save(out / f"{entry['released']['sha256'][:12]}.json")
    except (UnpooledError, OSError) as error:
        return printable(f"It cannot be shown: {error}")
    return (
        repr(result)
        if not isinstance(result, list)
        else "The columns' types and the overview, for a rehearsal."
    )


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
    if "study" in entry:
        asked = [f"study {entry['study']}", entry.get("analysis")]
    head = entry.get("released", {}).get("head", {})
    marks = _marks(head) if entry["format"] > 1 else [2] * sum(map(len, head.get("withheld", {}).values()))
    counts = {"rounded": marks.count(1), "withheld": sum(mark > 1 for mark in marks)}
    detail = entry.get("reason") or ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    if "own" in entry:
        detail = ", ".join(
            f"{name} {value:.4g} pooled and {entry['own'][name]:.4g} alone"
            for name, value in entry["pooled"].items()
            if name in ("auc", "log_loss", "rmse") and None not in (value, entry["own"][name])
        )
    outcome = ": ".join(filter(None, [entry["event"] + " again" * ("again" in entry), detail]))
    return [
        entry["time"][:19].replace("T", " "),
        entry.get("analyst"),
        " ".join(filter(None, asked)),
        outcome,
    ]
