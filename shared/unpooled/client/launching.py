"""Starts a tracker and a worker process per party, over the caller's own files."""

import asyncio
import importlib
import json
import math
import os
import re
import subprocess
import tempfile
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
lazy from importlib.metadata import entry_points

lazy import pyarrow

from unpooled.client import early
from unpooled.protocol.errors import DeadlineError, PeerError, SettingsError, UsageError, by_name
lazy from unpooled.settings import ClientSettings

Datasets = Mapping[str, Any]  # for each name, a path or a data frame per party
# The other FEDERATED_* variables are about some other federation.
LOCAL_SETTINGS = ("policy", "timeout", "cache_dir", "memory_limit", "threads", "dask_scheduler")
_MAX_PARTIES = 256
_START_SECONDS = 300  # the first start after installing compiles the kernels
_STOP_SECONDS = 10


def party_names(paths: Sequence[str]) -> list[str]:
    """What sets each path apart: `cleveland` for `heart/processed.cleveland.data`."""
    pieces = [re.split(r"[./\\]", os.path.abspath(path)) for path in paths]
    if len(paths) == 1:
        pieces = [[os.path.basename(os.path.abspath(paths[0])).partition(".")[0]]]
    for end in (0, -1):
        while min(map(len, pieces)) > 1 and len({parts[end] for parts in pieces}) == 1:
            for parts in pieces:
                parts.pop(end)
    names = [re.sub(r"[^\w.+-]+", "_", ".".join(parts))[-40:].lstrip(".+-") for parts in pieces]
    usable = all(names) and len({*map(str.lower, names), "tracker", "analyst", "authority"}) == len(names) + 3
    return names if usable else [f"party{rank}" for rank in range(len(paths))]


def _has_named_index(frame: Any) -> bool:
    names = getattr(getattr(frame, "index", None), "names", ())
    return any(names) and not {*names} & {*frame.columns}


def _saved(shard: Any, path: Path) -> str:
    """A path as it is, and a data frame as an Arrow file at `path`."""
    if isinstance(shard, str | bytes | os.PathLike):
        return os.fsdecode(shard)

    try:
        # pyarrow keeps a pandas index as a column only if it is not a range.
        table = pyarrow.table(shard.reset_index() if _has_named_index(shard) else shard)
    except (TypeError, ValueError, pyarrow.ArrowException) as error:
        raise UsageError(
            f"{path.stem}: expected a path, or a data frame with one type a column ({error})"
        ) from None
    path.parent.mkdir(exist_ok=True)
    with pyarrow.ipc.new_file(path, table.schema) as file:
        file.write_table(table)
    return str(path)


def _plan(datasets: Datasets, parties: Sequence[str] | None, folder: Path) -> list[dict[str, Any]]:
    if not isinstance(datasets, Mapping):
        raise UsageError(
            'expected each dataset\'s name with a path or a data frame per party, as in {"heart": paths}'
        )
    shards = {}
    for number, (name, given) in enumerate(datasets.items()):
        if isinstance(given, Mapping):
            raise UsageError(
                f"{name}: expected a list with a path or a data frame per party; `parties` names them"
            )
        several = isinstance(given, Iterable) and not isinstance(given, str) and not hasattr(given, "shape")
        shards[name] = [
            _saved(shard, folder / str(number) / f"party{rank}.arrow")
            for rank, shard in enumerate(given if several else [given])
        ]
    sizes = {len(paths) for paths in [*shards.values(), *([parties] if parties else [])]}
    if len(sizes) != 1 or not shards or not 1 <= min(sizes) <= _MAX_PARTIES:
        raise UsageError(
            f"every dataset needs one path or data frame for each party, and there may be 1 to {_MAX_PARTIES}"
        )
    if parties and len(set(parties)) < len(parties):
        raise UsageError("two parties have the same name")
    return [
        {"party": str(party), "rank": rank, "data": {name: paths[rank] for name, paths in shards.items()}}
        for rank, party in enumerate(parties or party_names(next(iter(shards.values()))))
    ]


@dataclass(frozen=True)
class Launched:
    settings: ClientSettings  # the analyst's
    launcher: subprocess.Popen[bytes]
    logs: dict[str, Path]  # each party's audit log
    models: Path

    def approve(self, study: str) -> None:
        """In each party's name, since they are the caller's own files."""
        for party, log in self.logs.items():
            entry_points(group="unpooled.services")["approve"].load()(log, party, study)

    def keep(self, model: Any) -> None:
        """Parties with no rules, over the caller's own files, score any model. Others do not look here."""
        self.models.mkdir(exist_ok=True)
        (self.models / model.id).write_text(model.model_dump_json(), "utf-8")

    async def why_lost(self) -> PeerError:
        assert self.launcher.stdout
        self.launcher.terminate()
        stopped = (await asyncio.to_thread(self.launcher.stdout.readline)).decode().strip() or "a process"
        return PeerError(f"{stopped} stopped; was it killed for lack of memory?")


@asynccontextmanager
async def launched(
    datasets: Datasets,
    split: str = "rows",
    parties: Sequence[str] | None = None,
    person: str | None = None,
    tls: bool = False,
    **settings: Any,
) -> AsyncIterator[Launched]:
    if unknown := settings.keys() - set(LOCAL_SETTINGS):
        raise SettingsError(
            f"{min(unknown)} is not a setting of a local federation: {', '.join(LOCAL_SETTINGS)}"
        )
    if split not in ("rows", "columns", "blocks"):
        raise UsageError(f"split must be rows, columns or blocks, not {split!r}")
    inherited = {name: os.environ.get(f"FEDERATED_{name.upper()}") or None for name in LOCAL_SETTINGS}
    given = [*inherited.items(), *settings.items()]
    common = {"policy": "open", "split": split, "person": person or None} | {
        name: str(value) for name, value in given if value is not None
    }
    common = {name: value for name, value in common.items() if value != ""}  # which undoes a variable
    with tempfile.TemporaryDirectory(prefix="unpooled-", ignore_cleanup_errors=True) as folder:
        workers = await asyncio.to_thread(_plan, datasets, parties, Path(folder))
        if any(Path(folder).iterdir()):  # the pages of a frame are of no use once its file is gone
            common.setdefault("cache_dir", f"{folder}/cache")
        common |= {"models_dir": f"{folder}/models"} if str(common["policy"]).lower() == "open" else {}
        common.setdefault("threads", str(math.ceil((os.process_cpu_count() or 1) / len(workers))))
        plan = {"workers": [common | worker for worker in workers], "tls": tls, "folder": folder}
        async with _running(plan, common.get("timeout")) as started:
            yield started


@asynccontextmanager
async def _running(plan: dict[str, Any], timeout: str | None) -> AsyncIterator[Launched]:
    launcher = early.take() or early.spawn()
    try:
        starting = asyncio.get_running_loop().run_in_executor(None, _start, launcher, plan)
        importlib.import_module("unpooled.client.federation")  # while the launcher starts
        try:
            started = await asyncio.wait_for(starting, _START_SECONDS)
        except TimeoutError:
            raise DeadlineError(f"the local federation did not start within {_START_SECONDS} s") from None
        defaults: dict[str, Any] = {
            name: field.default for name, field in ClientSettings.model_fields.items()
        }
        own: dict[str, Any] = {"timeout": timeout, "retry": 1, "proxy": "none"}
        logs = {w["party"]: Path(plan["folder"], f"{w['rank']}.jsonl") for w in plan["workers"]}
        yield Launched(
            ClientSettings(**defaults | own | started), launcher, logs, Path(plan["folder"], "models")
        )
    finally:
        launcher.terminate()
        await asyncio.shield(asyncio.to_thread(_stop, launcher))


def _start(launcher: subprocess.Popen[bytes], plan: dict[str, Any]) -> dict[str, Any]:
    assert launcher.stdin and launcher.stdout
    with suppress(OSError):
        launcher.stdin.write(json.dumps(plan).encode() + b"\n")
        launcher.stdin.flush()
    started: dict[str, Any] = json.loads(launcher.stdout.readline() or "{}")
    if "error" in started:
        raise by_name(*started["error"])
    if not started:
        raise PeerError("the local federation stopped while it was starting")
    return started


def _stop(launcher: subprocess.Popen[bytes]) -> None:
    with launcher:
        try:
            launcher.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            launcher.kill()
