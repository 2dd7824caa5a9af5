"""Running a process: its event loop and, for a service, its allocator, signals and logs."""

import asyncio
import ctypes
import json
import logging
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

lazy import uvloop
lazy from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server

from unpooled.protocol.errors import SettingsError
from unpooled.settings import Address

VERSION = "0.2.0"
DRAIN_SECONDS = 5

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()

    return uvloop.new_event_loop()


def run[T](main: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=new_loop) as runner:
        return runner.run(main)


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **getattr(record, "facts", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def log_as_json() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)


def log(event: str, level: int = logging.INFO, **facts: object) -> None:
    logging.getLogger("unpooled").log(level, event, extra={"facts": facts})


@contextmanager
def exporting(registry: CollectorRegistry, address: Address | None) -> Iterator[None]:
    """Serve Prometheus metrics while the block runs, if there is an address for them."""
    if address is None:
        yield
        return

    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(address.port, address.host, registry)
    except OSError as error:
        raise SettingsError(f"FEDERATED_METRICS_ADDRESS: cannot listen on {address} ({error})") from None
    with server:
        try:
            yield
        finally:
            server.shutdown()


def run_service(
    serve: Callable[[asyncio.Event], Coroutine[Any, Any, None]], log_level: str, memory: int = 1 << 30
) -> None:
    """Run until SIGTERM or SIGINT sets the event. For a process of our own, never a library's host."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        # By default every chunk's memory goes back to the kernel, and is faulted in again.
        spare = min(max(memory // 8, 1 << 20), 64 << 20)
        mallopt(_M_MMAP_THRESHOLD, spare // 2)
        mallopt(_M_TRIM_THRESHOLD, spare)
        mallopt(_M_ARENA_MAX, 1)  # or each thread would keep that much
    log_as_json()
    logging.getLogger("unpooled").setLevel(log_level.upper())

    async def main() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            with suppress(NotImplementedError):  # Windows
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await serve(stop)

    run(main())
