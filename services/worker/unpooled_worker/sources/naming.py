"""Column names, and what the source states about each."""

import unicodedata
from collections.abc import Collection
from typing import Literal

from unpooled.protocol.errors import DataError

from .job import Job, state
from .notation import PADDING
from .source import Source, name_key


class Statements:
    """The source's per-column settings, looked up by name in any letter case."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._types = {name_key(name): kind for name, kind in source.types.items()}
        self._missing = {name_key(name): markers for name, markers in source.column_missing.items()}
        self._left_out = set(map(name_key, source.leave_out))

    def keeps(self, name: str) -> bool:
        return name_key(name) not in self._left_out

    def is_text(self, name: str) -> bool:
        return self._types.get(name_key(name)) == "text"

    def declared(self, name: str) -> Literal["scale", "nominal", "ordinal"] | None:
        kind = self._types.get(name_key(name))
        return "nominal" if kind == "text" else kind

    def missing(self, name: str) -> tuple[str, ...]:
        return self._missing.get(name_key(name), ())

    def check(self, job: Job, names: Collection[str]) -> None:
        """Refuse a misspelt name: a column meant to be left out would otherwise be served."""
        if (source := self._source).folder and not source.url:  # a query's result may have those columns
            return
        stated = {
            "types": source.types,
            "leave_out": source.leave_out,
            "column_missing": source.column_missing,
            "person": [source.person] if source.person else [],
        }
        known = set(map(name_key, names)) if any(stated.values()) else set()
        for setting, mentioned in stated.items():
            for name in mentioned:
                if name_key(name) not in known:
                    raise job.error(f"{setting} names the column {name!r}, which the file does not have")


def column_names(job: Job, header: list[str] | None, width: int) -> list[str]:
    """The stated names, else the header's, else c1, c2, ..."""
    if (stated := job.source.names) is not None and len(stated) != width:
        raise job.error(f"names lists {len(stated)} columns, but the file has {width}")
    return [
        unicodedata.normalize("NFC", name).strip(PADDING) or f"c{position}"
        for position, name in enumerate(stated or header or [""] * width, 1)
    ]


def repeated(job: Job, names: list[str]) -> dict[str, DataError]:
    """By the key of each name that two columns have."""
    seen: dict[str, int] = {}
    faults: dict[str, DataError] = {}
    for position, name in enumerate(names, 1):
        if (first := seen.setdefault(key := name_key(name), position)) != position:
            cause = f"columns {first} and {position} have the same name, letter case aside"
            cause += f"; rename one, or {state('names')}"
            faults.setdefault(key, job.error(cause, private=f"the name is {name!r}"))
    return faults


def distinct(job: Job, names: list[str]) -> list[str]:
    for fault in repeated(job, names).values() if job.source.names else ():
        raise fault
    return names
