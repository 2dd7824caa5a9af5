"""What every analysis command shares: whom it asks, how it shows progress, and how it prints."""

import json
import os
import re
import shutil
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

lazy from rich.console import Console
lazy from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
lazy from rich.progress import Progress as Bar

from unpooled.cli.flags import flag, settings_flags, with_flags
from unpooled.client.launching import LOCAL_SETTINGS
from unpooled.client.local import local
from unpooled.protocol.errors import UsageError
from unpooled.protocol.spellings import names
from unpooled.protocol.views import View
from unpooled.render.grid import Grid, plain
from unpooled.render.result import Result
from unpooled.render.terminal import printable
from unpooled.runtime import run
from unpooled.settings import ClientSettings
lazy from unpooled.client.dataset import Dataset
lazy from unpooled.client.federation import Cost
lazy from unpooled.protocol.messages import Progress
lazy from unpooled.protocol.requests import OnProgress

Format = Literal["table", "json", "csv", "markdown", "latex"]
SIDES = ("train", "test")
_FILES = "With files, which start a federation on this machine"
_VIEW = "A view, which each party makes in this order"
_FOR_FILES = {
    "split": (
        Literal["rows", "columns", "blocks"],
        "How the table is split among the files; by rows unless set.",
    ),
    "person": (str, "The column with each person's id."),
    "table": (
        list[str],
        "NAME=FILE,FILE,...: another dataset, with a file for each party. Repeat it for more.",
    ),
    "policy": (str, "open unless set, strict, or a TOML file."),
    "tls": (bool, "Use throwaway certificates, as a federation between machines would."),
    "cache_dir": (str, "The folder for pages."),
    "memory_limit": (str, "Each worker's memory for pages, such as 512MB."),
    "threads": (str, "Each worker's threads."),
    "dask_scheduler": (str, "A Dask scheduler for the workers."),
}

analysis_flags = with_flags(
    flag(
        "dataset",
        str,
        "Ask the running federation about this dataset, instead of naming files.",
        "Parameters",
    ),
    flag("parties", str, "Ask only these parties, with commas between them.", "Parameters"),
    flag(
        "stats", bool, "Show each operation's count, time, rounds and bytes on standard error.", "Parameters"
    ),
    flag("sql", str, "Ask about the result of this SELECT. The files are the table `data`.", _VIEW),
    flag("derive", list[str], "NAME=EXPRESSION, in SQL: a column to add. Repeat it for more.", _VIEW),
    flag("filter", list[str], "Only the rows that meet this condition, in SQL. Repeat it for more.", _VIEW),
    flag(
        "part",
        Literal["train", "test"],
        "Only this side of a split by person. --validation, --gain and --baseline may then name the other.",
        _VIEW,
    ),
    flag("test_share", float, "The share of the people who are held out. Default: 0.2.", _VIEW),
    flag("split_seed", int, "For that split. Default: 0.", _VIEW),
    *(flag(name, kind, help, _FILES) for name, (kind, help) in _FOR_FILES.items()),
    *settings_flags(ClientSettings),
)


def writable(out: Path, files: Sequence[Path]) -> None:
    if out.is_dir() or not os.access(out if out.exists() else out.parent, os.W_OK):
        raise UsageError(f"--out: cannot write {out}")
    if out.exists() and any(path.exists() and out.samefile(path) for path in files):
        raise UsageError(f"--out: {out} is one of the data files")


def on_side(data: Dataset, side: str) -> Dataset:
    """Of the split with which its view ends."""
    last = data.view and data.view.steps[-1].split
    assert data.view and last
    whole = data.view.model_copy(update={"steps": data.view.steps[:-1]})
    return Dataset(
        data.federation, data.name, whole.split(side == "test", last.share, last.seed), data.parties
    )


def _view(sql: str | None, derived: list[str], filters: list[str]) -> View | None:
    view = View() if sql is None else View.of_query(sql)
    for text in derived:
        if not (found := re.fullmatch(r"\s*([^=<>!]+?)\s*=(.+)", text, re.S)):
            raise UsageError(f"--derive {text}: expected NAME=EXPRESSION")
        view = view.then(found[2], column=found[1])
    for condition in filters:
        view = view.then(condition)
    return view if view.sql or view.steps else None


def served_tables(tables: list[str], files: Sequence[Path] = ()) -> dict[str, Any]:
    served: dict[str, Any] = {"data": files} if files else {}
    for text in tables:
        if not (found := re.fullmatch("([^=]+)=(.+)", text)) or found[1] in served:
            raise UsageError(f"--table {text}: expected a new NAME=FILE,FILE,...")
        served[found[1]] = names(found[2])
    return served


def ask[T](
    files: Sequence[Path],
    options: Mapping[str, Any],
    question: Callable[[Dataset], Awaitable[T]],
    more_files: Mapping[str, Sequence[Path]] | None = None,
) -> T:
    """Of the running federation's `--dataset`, or of the files. `more_files` are served beside those."""
    given = {name: value for name, value in options.items() if value is not None}
    name, stats = given.pop("dataset", None), given.pop("stats", False)
    view = _view(given.pop("sql", None), given.pop("derive", []), given.pop("filter", []))
    if "part" in given:
        view = (view or View()).split(
            given.pop("part") == "test", given.pop("test_share", 0.2), given.pop("split_seed", 0)
        )
    if given.keys() & {"test_share", "split_seed"}:
        raise UsageError("--test-share and --split-seed go with --part")
    served = served_tables(given.pop("table", []), files)
    parties = tuple(names(given.pop("parties"))) if "parties" in given else None
    if view and view.sql and not name and not files:
        name = None if served else view.tables[0]
    if bool(served) == bool(name) or not (files or name or (view and view.sql)):
        raise UsageError("name either the files, one for each party, or the running federation's --dataset")
    if (
        misplaced := given.keys() - {*_FOR_FILES, *LOCAL_SETTINGS}
        if served
        else given.keys() & _FOR_FILES.keys()
    ):
        where = (
            "goes with --dataset" if served else "goes with files; in a running federation each party sets it"
        )
        raise UsageError(f"--{min(misplaced).replace('_', '-')} {where}")

    async def main(progress: OnProgress | None) -> T:
        if served:
            opened = local({**served, **(more_files or {})}, progress=progress, **given)
        else:
            from unpooled.client.federation import connect

            opened = connect(progress=progress, **given)
        async with opened as federation:
            data = (
                federation.sql(view.sql, parties)
                if view and view.sql
                else await federation.dataset(name or "data", parties)
            )
            result = await question(Dataset(federation, data.name, view, data.parties))
            if stats:
                print(costs(federation.stats).text(), end="\n\n", file=sys.stderr)
            return result

    with progress_bar() as progress:
        return run(main(progress))


@contextmanager
def progress_bar() -> Iterator[OnProgress | None]:
    """On a terminal, and only once there is progress to show."""
    if not sys.stderr.isatty():
        yield None
        return

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    bar = Bar(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task("", total=None)

    def show(progress: Progress) -> None:
        bar.start()
        bar.tasks[0].total = None if progress.fraction is None else 1.001  # a finished task's clock stops
        bar.update(task, description=printable(progress.text), completed=progress.fraction or 0)

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()


def costs(stats: dict[str, Cost]) -> Grid:
    rows: list[list[Any]] = []
    for title, cost in stats.items():
        rows.append([title, cost.count, cost.seconds, cost.rounds, cost.bytes])
        rows += [[f"  at {party}", "", "", "", size] for party, size in cost.bytes_by_party.items()]
    return Grid(["federated operation", "count", "seconds", "rounds", "bytes"], rows, digits=3)


def show(result: Result, format: Format) -> None:
    if format == "json":
        print(json.dumps(plain(result.to_dict()), indent=2 if sys.stdout.isatty() else None))
    elif format == "csv":
        sys.stdout.buffer.write(result.as_grid().csv().encode() + b"\n")
    elif format == "latex":
        sys.stdout.buffer.write(result.to_latex().encode())
    else:
        width = shutil.get_terminal_size().columns
        print(
            *(grid.markdown() if format == "markdown" else grid.text(width) for grid in result.grids()),
            sep="\n\n",
        )
