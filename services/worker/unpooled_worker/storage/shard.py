"""One version of a party's data, as a folder of pages."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

from unpooled.protocol.errors import StorageError
from unpooled_worker.aggregates.summary import Summary
from unpooled_worker.arrays import Arrays
from unpooled_worker.disk import storing
from unpooled_worker.labels import Labels
from unpooled_worker.pages import COLUMNS, Kind, Page, Watch
from unpooled_worker.sources import Column, Contents, Source

from .engine import Engine
from .page_files import Damaged, load, path_of, stamp, stamped, write

MANIFEST = "manifest"
MANIFEST_VERSION = 2  # a study keeps column pages and their manifest, so earlier versions must still open
_LABEL_PARTS = "offsets", "text"
_content = itemgetter(0, 1, 3)  # of a stamp, without the time that changes when a study links the file


def store_columns(page: Page, folder: Path, number: int) -> tuple[bytes, Summary]:
    return write(path_of(COLUMNS, folder, number), page), Summary.of(page)


def label_arrays(columns: list[Column]) -> Arrays:
    """For the manifest."""
    return {
        f"{part} {at}": getattr(column.labels, part)
        for at, column in enumerate(columns)
        if column.labels is not None
        for part in _LABEL_PARTS
    }


def _stored_column(manifest: Page, at: int, facts: dict[str, Any]) -> Column:
    facts = facts | {key: tuple(facts[key]) for key in ("digits", "fits") if key in facts}
    if "labels" in facts:  # version 1 has them as a list
        facts["labels"] = Labels.of(facts["labels"])
    elif f"text {at}" in manifest.arrays:
        facts["labels"] = Labels(*(manifest.arrays[f"{part} {at}"] for part in _LABEL_PARTS))
    return Column(**facts)


def _on_page[T](
    kind: Kind, folder: Path, number: int, keep: bool, function: Callable[..., T], *arguments: Any
) -> T:
    return function(load(kind, folder, number, keep), *arguments)


@dataclass(eq=False)
class Pages:
    """A folder of column pages, and what is derived from them."""

    folder: Path
    count: int
    summary: Summary
    engine: Engine
    repair: Callable[[Watch], None] | None = None  # writes the column pages again
    passing: bool = False  # what is derived from them goes when the request ends
    fetches: Counter[str] = field(default_factory=Counter)
    _scanned: set[str] = field(default_factory=set)

    def map[T](
        self, kind: Kind, function: Callable[..., T], *arguments: Any, watch: Watch, light: bool = False
    ) -> Iterator[T]:
        """`function(page, *arguments)` for each page, in row order.

        A `light` function touches little of a page, and costs less than handing it to a thread.
        """
        done, repaired = 0, False
        # Another machine does not hear when passing pages go, and its mappings would hold their disk space.
        keep = not (self.passing and self.engine.remote)
        text = "scanning" if kind.name in self._scanned else "preparing pages"

        def check() -> None:
            watch(text, done / self.count)

        while done < self.count:
            calls: Iterator[tuple[Any, ...]] = (
                (kind, self.folder, n, keep, function, *arguments) for n in range(done, self.count)
            )
            if not self.engine.remote and (self.count == 1 or (light and kind.name in self._scanned)):
                results: Iterator[T] = (_on_page(*call) for call in calls)
            else:
                results = self.engine.map(_on_page, calls, check)
            try:
                with storing():
                    for result in results:
                        done += 1
                        self.fetches[kind.name] += 1
                        check()
                        yield result
            except Damaged:
                if repaired or self.repair is None:
                    raise StorageError("the page cache in FEDERATED_CACHE_DIR keeps losing pages") from None
                self.repair(watch)
                repaired = True
        self._scanned.add(kind.name)

    def each(self, watch: Watch) -> Iterator[Page]:
        """The column pages, on this machine."""
        here = replace(self, engine=Engine(1)) if self.engine.remote else self
        return here.map(COLUMNS, lambda page: page, watch=watch)


@dataclass(frozen=True, eq=False)
class Shard:
    source: Source
    table: Contents
    version: str  # a digest of the content
    pages: Pages
    people: int
    # A page holds whole people, in the order of their numbers. These are each page's first and last.
    bounds: list[tuple[int, int]]
    stamp: tuple[int, ...]  # of its manifest
    facts: Any = None  # of how it was derived, if it was

    @property
    def person(self) -> str | None:
        return self.source.person or None

    @classmethod
    def open(cls, source: Source, folder: Path, engine: Engine) -> Self:
        """Its labels lie in the manifest, so it may be used only while it `is_current`."""
        seen, manifest = stamped(folder / MANIFEST)
        if manifest.facts.get("format", 1) > MANIFEST_VERSION:
            raise StorageError(f"the pages of {source.path.name} are of a later release; upgrade this worker")
        table = manifest.facts["table"]
        columns = [_stored_column(manifest, at, facts) for at, facts in enumerate(table["columns"])]
        return cls(
            source,
            Contents(**table | {"columns": columns}),
            manifest.facts["version"],
            Pages(folder, manifest.facts["pages"], Summary.stored_in(manifest), engine),
            manifest.facts["people"],
            [*map(tuple, manifest.facts["bounds"])],
            seen,
            manifest.facts.get("derived"),
        )

    def is_current(self) -> bool:
        with suppress(OSError):
            return bool(_content(stamp(self.pages.folder / MANIFEST)) == _content(self.stamp))
        return False
