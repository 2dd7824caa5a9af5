"""The reading of one file: its settings, its limits, and how it reports."""

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unpooled.protocol.errors import DataError, UnpooledError

from .source import Source

MAX_BLOCK_ROWS = 2**21
MAX_DENSE_COLUMNS = 100_000
MAX_SPARSE_COLUMNS = 2**21
MAX_LINE_LENGTH = 2**24


@dataclass
class Job:
    source: Source
    path: Path
    block_values: int
    threads: int
    progress: Callable[[float], None]
    notes: dict[str, str]
    unit: str = "line"  # what the file's own tools call a record's position
    scratch: Path | None = None  # for passing copies of the data; the system's own folder may be in memory

    def error(self, cause: str, line: int = 0, column: str = "", private: str = "") -> DataError:
        """`cause` and `column` leave the party. What is quoted from the file goes in `private`."""
        place = [self.path.name, column and f"column {column!r}", line and f"{self.unit} {line}"]
        return DataError(f"{', '.join(str(part) for part in place if part)}: {cause}", private[:200])

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around calls to a library, whose errors come in every class and may quote the file."""
        try:
            yield
        except UnpooledError, MemoryError, SystemError:  # the last two are no fault of the file
            raise
        except Exception as error:
            system = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else None
            cause = system or "the file is damaged, cut short, or not in the format that it seems to be"
            failure = self.error(cause, private=f"{type(error).__name__}: {error}")
            failure.passing = system is not None
            raise failure from None

    def library(self, module: str, extra: str) -> Any:
        """One that few parties need, and that is installed with an extra."""
        try:
            return importlib.import_module(module)
        except ImportError:
            failure = self.error(f"reading it needs the extra `{extra}`: install unpooled[{extra}]")
            failure.passing = True
            raise failure from None

    def note(self, topic: str, finding: str) -> None:
        """Record how the file was understood. A folder's files may each add their own finding."""
        findings = self.notes[topic].split(" | ") if topic in self.notes else []
        if finding not in findings and len(findings) < 8:
            self.notes[topic] = " | ".join([*findings, finding])

    def count(self, topic: str, more: int) -> None:
        if more:
            self.notes[topic] = str(int(self.notes.get(topic, 0)) + more)


def state(setting: str) -> str:
    """How an error words its fix."""
    return f"state {setting} in the source's TOML file"
