"""Starts the launcher's process. A command does that first of all, so that both load their code at once."""

import atexit
import os
import subprocess
import sys

_waiting: list[subprocess.Popen[bytes]] = []


def spawn() -> subprocess.Popen[bytes]:
    environment = {
        name: value for name, value in os.environ.items() if not name.upper().startswith("FEDERATED_")
    }
    # In a session of its own, so that Ctrl-C reaches only the caller. It stops when its input closes,
    # which happens however the caller ends.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "unpooled.client.launcher"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={"OPENBLAS_NUM_THREADS": "1"} | environment,
        start_new_session=True,
    )


def start() -> None:
    _waiting.append(spawn())
    atexit.register(_end_unused)


def take() -> subprocess.Popen[bytes] | None:
    return _waiting.pop() if _waiting else None


def _end_unused() -> None:
    if launcher := take():
        with launcher:
            launcher.kill()
