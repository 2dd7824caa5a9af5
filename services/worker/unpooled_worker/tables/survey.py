"""What a party sees of its own source. It holds cells' values, so it is for the party's own eyes."""

import math
import re
import tempfile
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from unpooled.protocol.errors import DataError
from unpooled.protocol.types import DATED, date_text
from unpooled_worker.aggregates.summary import MISSING, NEGATIVE, POSITIVE, Summary
from unpooled_worker.disk import storing
from unpooled_worker.sources import Column, Source, watched
from unpooled_worker.sources.writers import is_being_written, wait_out_pause
from unpooled_worker.storage.engine import Engine
from unpooled_worker.storage.loading import build
from unpooled_worker.storage.page_files import forget, stamp, write
from unpooled_worker.storage.shard import MANIFEST, Shard

_PAGE_VALUES = 2**20
_FIRST_LABELS = 10
_ID = re.compile(
    r"(?i:(^|[\W_])(id|mrn|ssn)$|^id[\W_]|^(u?subj(ect)?|pat(ient)?|person|participant|customer|client|member|p)"
    r"[\W_]?(id|no|nr|num(ber)?|key)?$)|[a-z]I[dD]$"
)


def repeated_ids(shard: Shard) -> list[str]:
    """The columns that look like an id which several rows share, judged by the first page."""
    if shard.source.person is not None or shard.table.sparse or shard.source.split != "rows":
        return []
    if not (page := next(shard.pages.each(lambda *_: None), None)):
        return []
    found = []
    for column in shard.table.columns[:1000]:
        if column.holds in ("text", "long") or "integer" in column.fits:
            values = (values := page.column(column.slot))[values == values]
            distinct = len(np.unique(values))
            # Without a telling name: many values, with the rows of each together.
            together = 20 <= distinct == np.count_nonzero(np.diff(values)) + 1 < 0.9 * len(values)
            if 1 < distinct < len(values) and (together or _ID.search(column.name)):
                found.append(column.name)
    return found


def _report(column: Column, summary: Summary, at: int, rows: int) -> dict[str, Any]:
    missing, negative, positive = summary.counts[[MISSING, NEGATIVE, POSITIVE], at].tolist()
    usual = "nominal" if column.labelled else "date" if column.holds in DATED else "scale"
    found: dict[str, Any] = {
        "holds": "text" if column.labelled else "nothing" if column.holds == "nothing" else "numbers",
        "value_type": column.holds,
        "type": column.declared or (None if column.holds == "nothing" else usual),
        "count": rows - missing,
        "missing": missing,
    } | ({"label": column.title} if column.title else {})
    if column.fault:
        return found | {"count": 0, "fault": column.fault, "private": column.private}
    if labels := column.labels:
        return found | {
            "categories": None if column.many else len(labels),
            "first_labels": [*islice(labels, _FIRST_LABELS)],
        }
    if missing == rows:
        return found
    zero = 0.0 if missing + negative + positive < rows else math.inf
    ends = {"min": min(float(summary.ends[0, at]), zero), "max": 0.0 - min(float(summary.ends[2, at]), zero)}
    # JSON has no infinities.
    shown = date_text if column.holds in DATED else lambda end: end if math.isfinite(end) else str(end)
    return found | {key: shown(end) for key, end in ends.items()}


def _stamps(source: Source) -> dict[Path, object]:
    return {} if source.url else {path: path.exists() and stamp(path) for path in watched(source)}


def loaded(source: Source, folder: Path, threads: int, progress: Callable[[float], None]) -> Shard:
    """Into a folder of its own, and not the cache."""
    with storing():
        write(folder / MANIFEST, build(source, folder, _PAGE_VALUES, threads, progress))
        return Shard.open(source, folder, Engine(1))


def survey(source: Source, threads: int, progress: Callable[[float], None]) -> dict[str, Any]:
    """What `unpooled inspect` prints."""
    before = _stamps(source)
    with storing(), tempfile.TemporaryDirectory(prefix="unpooled-") as name:
        shard = loaded(source, folder := Path(name), threads, progress)
        ids = repeated_ids(shard)
    forget(folder)
    wait_out_pause([*before])
    if before != _stamps(source) or any(map(is_being_written, before)):
        raise DataError(f"{source.path.name} changed while it was being read, or is still open for writing")
    table, notes = shard.table, dict(shard.table.notes)
    if source.leave_out:
        notes["left out"] = ", ".join(source.leave_out)
    for what, span, size in (
        ("rows", source.rows, table.rows),
        ("columns", source.columns, len(table.columns)),
    ):
        if span and span[1] - span[0] != size and not (table.open_ended and what == "columns"):
            raise DataError(
                f"{source.path.name}: {what} = {list(span)} is stated, but it has {size:,} {what}"
            )
    summary = shard.pages.summary.take(np.array([column.slot for column in table.columns], np.int64), 0)
    return {
        "source": source.path.name,
        "split": source.split,
        "rows": table.rows,
        **({"person": shard.person, "people": shard.people} if shard.person else {"repeated_ids": ids}),
        "sparse": table.sparse,
        "notes": notes,
        "columns": {c.name: _report(c, summary, at, table.rows) for at, c in enumerate(table.columns)},
    }
