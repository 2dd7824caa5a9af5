"""`unpooled pulse`: whether the worker on this machine keeps its heartbeat file fresh."""

import time
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from unpooled.protocol.errors import DeadlineError, LinkError, SettingsError
from unpooled_worker.service.heartbeat import CONNECTED, STALE_SECONDS


def pulse(
    file: Annotated[Path | None, Parameter(env_var="FEDERATED_PULSE_PATH")] = None,
    /,
    *,
    enlisted: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """Say whether the worker on this machine is alive and enlisted. Exit with 0 if it is alive.

    Parameters
    ----------
    file
        The worker's pulse file.
    enlisted
        Also fail while it is not enlisted. Not for a check that restarts it: that fixes no tracker.
    """
    if file is None:
        raise SettingsError("FEDERATED_PULSE_PATH: set it to the same file here and at the worker")
    try:
        age, state = time.time() - file.stat().st_mtime, file.read_text("utf-8", "replace")
    except OSError as error:
        raise SettingsError(f"FEDERATED_PULSE_PATH: no worker writes {file}: {error.strerror}") from None
    if age > STALE_SECONDS:
        raise DeadlineError(f"the worker has had no pulse for {age:.0f} s")
    if enlisted and not state.startswith(CONNECTED):
        raise LinkError(f"the worker is alive, but {state}")
    print(state)
