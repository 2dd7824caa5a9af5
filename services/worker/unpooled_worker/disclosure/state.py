"""What a party keeps between restarts: its secret, overviews, consents and answers."""

import json
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from unpooled.protocol.errors import StorageError

_CONSENT_SECONDS = 7 * 86400
_SERVED = "datasets.json"


@contextmanager
def keeping() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"the folder beside FEDERATED_AUDIT_PATH cannot be used: {error.strerror}"
        ) from None


def write_whole(path: Path, content: bytes | list[memoryview], replace: bool = True) -> None:
    """A reader sees all of it or none, and only its owner can read it."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".draft", delete=False) as draft:
        try:
            draft.writelines(content if isinstance(content, list) else [content])
            draft.flush()
            os.fsync(draft.fileno())
            with suppress(FileExistsError):
                (os.replace if replace else os.link)(draft.name, path)
        finally:
            Path(draft.name).unlink(missing_ok=True)


def secret_at(path: Path) -> bytes:
    """Made on first need."""
    with keeping():
        if not path.exists():
            write_whole(path, os.urandom(32), replace=False)
        return path.read_bytes()


class PartyState:
    def __init__(self, audit_path: Path, party: str) -> None:
        self.folder = Path(f"{audit_path.expanduser().absolute()}.state") / party

    @cached_property
    def secret(self) -> bytes:
        return secret_at(self.folder / "secret")

    def serve(self, datasets: Mapping[str, Mapping[str, Any]]) -> None:
        """Notes each one's path, split and person, for the commands that the party runs beside its worker."""
        with suppress(OSError):  # `open` needs no such folder
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            (self.folder / _SERVED).write_text(json.dumps(datasets))

    @staticmethod
    def served(audit_path: Path) -> dict[str, dict[str, Any]]:
        """By each party that has used this log."""
        with keeping():
            paths = sorted(PartyState(audit_path, "").folder.glob(f"*/{_SERVED}"))
            return {path.parent.name: json.loads(path.read_text()) for path in paths}

    def released_path(self, digest: str) -> Path:
        return self.folder / "released" / digest

    def overview_path(self, dataset: str) -> Path:
        return self.folder / f"{dataset}.overview"

    def _consent_path(self, dataset: str) -> Path:
        return self.folder / f"{dataset}.renew"

    def consent(self, dataset: str, parties: Sequence[str] = ()) -> None:
        """To one renewal of the overview, by these parties or else by all the members."""
        with keeping():
            write_whole(self._consent_path(dataset), "\n".join(sorted({*parties})).encode())

    def consent_to(self, dataset: str) -> list[str] | None:
        with suppress(OSError):
            if time.time() - (path := self._consent_path(dataset)).stat().st_mtime < _CONSENT_SECONDS:
                return path.read_text("utf-8").splitlines()
        return None

    def spend_consent(self, dataset: str) -> None:
        with keeping():
            self._consent_path(dataset).unlink(missing_ok=True)
