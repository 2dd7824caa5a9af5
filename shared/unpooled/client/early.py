"""Starts the launcher's process. A command does that first of all, so that both load their code at once."""

import atexit
import os
import subprocess
import sys

LIBRARY_SETTINGS = {
    "OPENBLAS_NUM_THREADS": "1",  # its spinning threads would take the cores from our own
    "PYDANTIC_DISABLE_PLUGINS": "__all__",  # one could record a party's figures
    "MIMALLOC_PURGE_DELAY": "10",  # in ms; Arrow would keep all that it freed in the last second
}
_waiting: list[subprocess.Popen[bytes]] = []


def spawn(*expected: str) -> subprocess.Popen[bytes]:
    """It loads the code of the `expected` analyses once, for all the workers."""
    environment = {
        name: value for name, value in os.environ.items() if not name.upper().startswith("FEDERATED_")
    }
    # In a session of its own, so that Ctrl-C reaches only the caller. It stops when its input closes,
    # which happens however the caller ends.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "unpooled.client.launcher", *expected],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=LIBRARY_SETTINGS | environment,
        start_new_session=True,
    )


def start(expected: str) -> None:
    _waiting.append(spawn(expected))
    atexit.register(_end_unused)


def take() -> subprocess.Popen[bytes] | None:
    return _waiting.pop() if _waiting else None


def _end_unused() -> None:
    if launcher := take():
        with launcher:
            launcher.kill()
