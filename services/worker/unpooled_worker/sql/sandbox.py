"""Gives orders to child processes, which last from one order to the next."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, Queue
from typing import Any

from unpooled.protocol.errors import DataError, LimitError, by_name

_IDLE_SECONDS = 20
_POLL_SECONDS = 0.2
_EARLY_SECONDS = 2
_INHERITED = ("PATH", "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH", "SYSTEMROOT")  # so no password


class TooLarge(Exception):
    """The order needs more than its memory."""


class _Child:
    def __init__(self, memory: int) -> None:
        self.memory, self.idle_since = memory, 0.0
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-X", "lazy_imports=all", "-m", f"{__package__}.child", str(memory)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # it could quote a cell
            env={name: os.environ[name] for name in _INHERITED if name in os.environ},
        )

    def ask(self, order: dict[str, Any], seconds: float, check: Callable[[], None]) -> dict[str, Any]:
        lines: Queue[bytes] = Queue(1)
        deadline, (orders, answers) = time.monotonic() + seconds, (self._process.stdin, self._process.stdout)

        def exchange() -> None:
            assert orders and answers
            line = b""
            with suppress(OSError, ValueError):
                orders.write(json.dumps(order).encode() + b"\n")
                orders.flush()
                line = answers.readline()
            lines.put(line)

        threading.Thread(target=exchange, daemon=True).start()
        while time.monotonic() < deadline:
            with suppress(Empty):
                # With no answer it has died, as it does at the limit of its memory.
                answer: dict[str, Any] = json.loads(lines.get(timeout=_POLL_SECONDS) or '{"too_large": true}')
                return answer
            check()
        raise LimitError(f"a part of the view took longer than the limit of {seconds:g} s")

    def end(self) -> None:
        with suppress(OSError), self._process:
            self._process.kill()


# A Dask worker has no object of ours to keep them in.
_idle: list[_Child] = []
_lock = threading.Lock()


def _end_idle() -> None:
    with _lock:
        old = [child for child in _idle if time.monotonic() - child.idle_since >= _IDLE_SECONDS]
        _idle[:] = [child for child in _idle if child not in old]
    for child in old:
        child.end()


def ask(order: dict[str, Any], memory: int, seconds: float, check: Callable[[], None]) -> dict[str, Any]:
    with _lock:
        child = next((child for child in _idle if child.memory == memory), None)
        _idle[:] = [other for other in _idle if other is not child]
    used, child = child is not None, child or _Child(memory)
    try:
        start, answer = time.monotonic(), child.ask(order, seconds, check)
        # What earlier orders left counts towards the limit, and an early death may have another cause.
        if "too_large" in answer and (used or time.monotonic() - start < _EARLY_SECONDS):
            child.end()
            answer = (child := _Child(memory)).ask(order, seconds, check)
        if "too_large" in answer:
            raise TooLarge
    except BaseException:
        child.end()
        raise
    with _lock:
        child.idle_since = time.monotonic()
        _idle.append(child)
    (timer := threading.Timer(_IDLE_SECONDS, _end_idle)).daemon = True
    timer.start()
    if "errno" in answer:
        raise OSError(answer["errno"], os.strerror(answer["errno"]))
    if "error" in answer:
        kind, message, private = answer["error"]
        raise DataError(message, private) if private else by_name(kind, message)
    return answer
