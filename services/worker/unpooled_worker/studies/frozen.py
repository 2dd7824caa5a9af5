"""A study's own copy of the data, which stays as it is whatever becomes of the sources."""

import os
import shutil
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from pydantic import Field

from unpooled.protocol.errors import DataError
from unpooled.protocol.messages import Model
from unpooled_worker.disclosure.state import keeping
from unpooled_worker.pages import COLUMNS
from unpooled_worker.sources import Source
from unpooled_worker.storage.engine import Engine
from unpooled_worker.storage.page_files import Damaged, path_of
from unpooled_worker.storage.shard import MANIFEST, Shard

from .store import KeptStudy, Stored, StudyStore, read, write

_SOURCE_KEYS = {
    "path",
    "split",
    "rows",
    "columns",
    "person",
    "letter_case",
}  # all that counts once it is read


class FrozenDataset(Model):
    source: Source
    version: str
    time: datetime
    folder: str  # within the study's data

    def __str__(self) -> str:
        return f"{self.version[:16]}, frozen {self.time:%Y-%m-%d %H:%M} UTC"


class Frozen(Stored):
    datasets: dict[str, FrozenDataset] = Field(default_factory=dict)


def frozen(study: KeptStudy) -> dict[str, FrozenDataset]:
    return (read(Frozen, study.folder / "frozen.json") or Frozen()).datasets


def inherited(store: StudyStore, study: KeptStudy) -> dict[str, tuple[KeptStudy, FrozenDataset]]:
    """What the studies that it amends have frozen of its datasets."""
    found: dict[str, tuple[KeptStudy, FrozenDataset]] = {}
    wanted, seen, earlier = {name.lower() for name in study.plan.datasets}, {study.id}, study
    while (amended := store.get(earlier.received.amends)) and amended.id not in seen:
        seen.add((earlier := amended).id)
        for name, dataset in frozen(earlier).items():
            # A later one may have ended, while this one still has the same version.
            spare = name in found and found[name][0].ended and found[name][1].version == dataset.version
            if name.lower() in wanted and (name not in found or spare):
                found[name] = earlier, dataset
    for earlier, _ in found.values():
        if earlier.ended or earlier.standing().state == "expired":
            raise DataError(
                f"it amends study {earlier.id}, which has ended, so its data is gone. "
                "To use today's data, put amends = false in the study file"
            )
    return found


def _link(shard: Shard, folder: Path) -> None:
    """A page is never written again in place, so a second name for it is as good as a copy."""
    shutil.rmtree(folder, ignore_errors=True)
    for parent in (folder.parent.parent, folder.parent, folder):
        parent.mkdir(0o700, exist_ok=True)
    pages = shard.pages
    for path in (*(path_of(COLUMNS, pages.folder, n) for n in range(pages.count)), pages.folder / MANIFEST):
        try:
            os.link(path, folder / path.name)
        except OSError:
            shutil.copy(path, folder / path.name)


def _opened(study: KeptStudy, dataset: FrozenDataset, engine: Engine) -> Shard:
    try:
        return Shard.open(dataset.source, study.folder / "data" / dataset.folder, engine)
    except Damaged:
        raise DataError(f"the frozen data of study {study.id} is gone, or damaged") from None


def freeze(
    store: StudyStore, study: KeptStudy, names: list[str], current: Callable[[str], Shard], engine: Engine
) -> dict[str, Shard]:
    """Each dataset is frozen when it is first named here."""
    kept = dict(frozen(study))
    for name in (name for name in names if name not in kept):
        earlier = inherited(store, study).get(name)
        shard = _opened(*earlier, engine) if earlier else current(name)
        folder = f"{len(kept)}/{shard.pages.folder.name}"  # a page's checksum has its folder's name in it
        with keeping():
            _link(shard, study.folder / "data" / folder)
        source, time = Source(**shard.source.model_dump(include=_SOURCE_KEYS)), datetime.now(UTC)
        kept[name] = FrozenDataset(
            source=source, version=shard.version, time=earlier[1].time if earlier else time, folder=folder
        )
        write(Frozen(datasets=kept), study.folder / "frozen.json")
    return {name: _opened(study, kept[name], engine) for name in names}
