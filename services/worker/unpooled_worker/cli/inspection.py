"""`unpooled inspect`: how a party's file is understood, before it joins."""

import json
import os
from pathlib import Path
from typing import Any, Literal

lazy from rich import box
lazy from rich.console import Console
lazy from rich.progress import Progress
lazy from rich.table import Table

from unpooled.protocol.errors import DataError
from unpooled.protocol.types import DATED, duration_text
from unpooled.render.terminal import printable
lazy from unpooled_worker.service.settings import WorkerSettings
lazy from unpooled_worker.sources import Source
lazy from unpooled_worker.tables.survey import survey

_MAX_SHOWN_COLUMNS = 500


def inspect(
    file: Path,
    /,
    *,
    split: Literal["rows", "columns", "blocks"] = "rows",
    person: str | None = None,
    format: Literal["table", "json"] = "table",
) -> None:
    """Show how a file is understood: its layout, and each column's type, count and range.

    It reads the whole file, so it finds a fault in any line. Nothing is kept or sent.

    Parameters
    ----------
    file
        A data file, a folder, a glob, or a TOML file that describes one.
    split
        How the dataset is split among the parties. A row of empty cells is skipped only in a split by rows.
    person
        The column with each person's id.
    format
        A table for people, or JSON with every column.
    """
    source = Source.at(file, split, person)
    errors = Console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task("Reading", total=1)
        report = survey(source, os.cpu_count() or 1, lambda share: bar.update(task, completed=share))
    if format == "json":
        print(json.dumps(report, indent=2))
    else:
        _show(Console(markup=False, highlight=False, emoji=False), report)
    _raise_fault(report)


def _raise_fault(report: dict[str, Any]) -> None:
    if faulty := [column for column in report["columns"].values() if "fault" in column]:
        raise DataError(faulty[0]["fault"], faulty[0]["private"])


def check_data(given: dict[str, Any]) -> str:
    """For `unpooled doctor`: read every dataset that a worker with these settings would serve."""
    settings, sizes = WorkerSettings.load(**given), []
    for name, path in settings.data.items():
        report = survey(Source.at(path, settings.split, settings.person), settings.threads, lambda _: None)
        _raise_fault(report)
        rows, columns = _counted(report["rows"], "row"), _counted(len(report["columns"]), "column")
        sizes.append(f"{name} has {rows} and {columns}")
    return "; ".join(sizes)


def _show(console: Console, report: dict[str, Any]) -> None:
    columns = report["columns"]
    people = f" of {report['people']:,} people" if "people" in report else ""
    size = f"{_counted(report['rows'], 'row')}{people}, {_counted(len(columns), 'column')}"
    console.print(printable(f"{report['source']}: {size}"), style="bold")
    notes = Table.grid(padding=(0, 2))
    notes.add_column(style="dim")
    notes.add_column(overflow="fold")
    for topic, finding in ({"split": report["split"]} | report["notes"]).items():
        notes.add_row(topic, printable(finding))
    console.print(notes)
    if not columns:
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("column", overflow="fold", max_width=24)
    table.add_column("type", no_wrap=True)
    table.add_column("count", justify="right", no_wrap=True)
    table.add_column("missing", justify="right", no_wrap=True)
    table.add_column("values", overflow="fold")
    for name, column in list(columns.items())[:_MAX_SHOWN_COLUMNS]:
        counts = f"{column['count']:,}", f"{column['missing']:,}"
        kind = "person" if name.casefold() == report.get("person", "").casefold() else column["type"] or ""
        values = "; ".join(filter(None, [_values(column), column.get("label")]))
        table.add_row(printable(name), kind, *(("", "") if "fault" in column else counts), printable(values))
    console.print()
    console.print(table)
    if len(columns) > _MAX_SHOWN_COLUMNS:
        console.print(f"and {_counted(len(columns) - _MAX_SHOWN_COLUMNS, 'more column')}; see --format json")
    for name in report.get("repeated_ids", ())[:3]:
        console.print(
            printable(
                f"{name} looks like an id that several rows share. If it says who each person is, state "
                f"person = {json.dumps(name, ensure_ascii=False)} in a TOML file; "
                "if each row is one person, person = false."
            )
        )


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _values(column: dict[str, Any]) -> str:
    if "fault" in column:
        return f"{column['fault']} ({column['private']})".removesuffix(" ()")
    if not column["count"]:
        return "none"
    if column["value_type"] in DATED:
        return f"{column['min']} to {column['max']}"
    if column["value_type"] == "duration":
        return f"{duration_text(float(column['min']))} to {duration_text(float(column['max']))}"
    if column["holds"] == "numbers":
        return f"{float(column['min']):.7g} to {float(column['max']):.7g}"
    if column["categories"] is None:
        return "too many labels to list"
    labels = ", ".join(column["first_labels"])
    is_whole = len(labels) <= 22 and len(column["first_labels"]) == column["categories"]
    return f"{_counted(column['categories'], 'label')}: {labels if is_whole else labels[:19] + '...'}"
