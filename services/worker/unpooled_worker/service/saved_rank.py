"""The rank that a tracker assigned, kept across restarts: it decides the order of rows or columns."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from unpooled.protocol.messages import MAX_RANKS
from unpooled.runtime import log
from unpooled.settings import Address


class SavedRank:
    def __init__(self, audit_path: Path, tracker: Address) -> None:
        self._path, self._prefix = Path(f"{audit_path}.rank"), f"{tracker} "
        self.rank: int | None = None
        with suppress(OSError):
            found = re.fullmatch(rf"{re.escape(self._prefix)}(\d{{1,4}})\n", self._path.read_text("latin-1"))
            if found and int(found[1]) < MAX_RANKS:
                self.rank = int(found[1])

    def keep(self, rank: int) -> None:
        """Called with each request, since a rank is final only once all the parties have met."""
        if rank == self.rank:
            return
        if self.rank is not None:
            log("rank changed", logging.WARNING, before=self.rank, rank=rank)
        self.rank = rank
        try:
            self._path.write_text(f"{self._prefix}{rank}\n")
        except OSError as error:
            log("cannot keep the rank", logging.WARNING, error=error.strerror)
