"""A worker's health check without a port: its event loop keeps a small file fresh."""

from contextlib import suppress
from pathlib import Path

from unpooled.protocol.errors import SettingsError

BEAT_SECONDS = 2
STALE_SECONDS = 20
CONNECTED = "enlisted"


def beat(path: Path, state: str) -> None:
    draft = Path(f"{path}.draft")
    try:
        draft.write_text(state, "utf-8")
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise SettingsError(f"FEDERATED_PULSE_PATH: cannot write {path}: {error.strerror}") from None
