"""The models that this party has helped to train.

It scores no other, since a crafted one could single out a row.
"""

import re
from contextlib import suppress
from pathlib import Path

from unpooled.protocol.errors import PolicyError, StorageError
from unpooled_worker.disclosure.state import write_whole
lazy from unpooled.scoring.scorers import Scorer, scorer_of

MAX_MODELS = 10_000


class ModelStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def keep(self, model: Scorer) -> None:
        with suppress(OSError):  # `open` needs no such folder
            if not (path := self._folder / model.id).exists():
                write_whole(path, model.model_dump_json().encode())
                if len(kept := [*self._folder.iterdir()]) > MAX_MODELS:
                    min(kept, key=lambda path: path.stat().st_mtime).unlink()

    def get(self, id: str) -> Scorer:
        if not re.fullmatch("[0-9a-f]{64}", id) or not (path := self._folder / id).exists():
            raise PolicyError(
                "it scores only models that it has helped to train, and this is not one as it was made"
            )
        try:
            path.touch()
            return scorer_of(path.read_bytes())
        except OSError, ValueError:
            raise StorageError("its copy of the model is damaged, or of a later release") from None
