"""The process behind `unpooled.local`. It reads a plan, starts the services, and outlives none of them.

Where it can, it imports the services once and forks, which starts many workers as fast as one.
"""

import gc
import json
import multiprocessing
import os
import secrets
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from unpooled.protocol.errors import UnpooledError, name_of
lazy from unpooled.protocol.messages import heads
lazy from unpooled.security.certificates import trial
lazy from unpooled.settings import ABSENT_SECONDS

_CONTEXT: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")


@cache
def _service(name: str) -> Any:
    return entry_points(group="unpooled.services")[name].load()


def _failure(error: UnpooledError) -> dict[str, Any]:
    return {"error": [name_of(error), str(error)]}


def _run(serve: Callable[..., None], arguments: tuple[Any, ...], reports: Connection) -> None:
    def follow_launcher() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    gc.enable()
    threading.Thread(target=follow_launcher, daemon=True).start()
    try:
        serve(*arguments)
    except UnpooledError as error:
        reports.send(_failure(error))


def _track(settings: dict[str, Any], reports: Connection) -> None:
    _service("tracker")(settings, lambda address: reports.send({"server_address": str(address)}))


def _launch(plan: dict[str, Any], folder: Path, children: list[BaseProcess]) -> dict[str, Any]:
    """Returns the analyst's settings."""
    heard, reports = _CONTEXT.Pipe(duplex=False)

    def start(name: str, serve: Callable[..., None], *arguments: Any) -> None:
        child = _CONTEXT.Process(name=name, target=_run, args=(serve, arguments, reports))
        gc.freeze()  # or each child would copy the pages that it collects in
        child.start()
        children.append(child)

    workers, members = plan["workers"], {}
    if plan["tls"]:
        members = trial(folder / "certificates", [worker["party"] for worker in workers])
    private = {"token": secrets.token_hex(32)}  # any user of this machine can reach the port
    common = {"server_address": "127.0.0.1:0", "world_size": len(workers), "log_level": "error"} | private
    heads()  # once, for the tracker too
    start("the tracker", _track, common | members.get("tracker", {}), reports)
    prepare = _service("worker")
    if heard not in wait([heard, children[0].sentinel], ABSENT_SECONDS):
        return {}
    listening: dict[str, Any] = heard.recv()
    if "error" in listening:
        return listening
    common |= listening | {"proxy": "none"}
    own = [{"audit_path": folder / f"{w['rank']}.jsonl", **members.get(w["party"], {})} for w in workers]
    prepared = {
        w["party"]: prepare(common | w | more, sys.argv[1:]) for w, more in zip(workers, own, strict=True)
    }
    for party, serve in prepared.items():
        start(f"the worker of {party}", serve)
    return listening | private | members.get("analyst", {})


def _end_with_first(children: list[BaseProcess]) -> None:
    """No service is restarted, so a later request must fail instead of waiting for it."""
    ended = wait([child.sentinel for child in children])
    name = next(child.name for child in children if child.sentinel in ended)
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), f"{name}\n".encode())
    time.sleep(0.2)  # for the tracker to tell a request under way
    for child in children:
        child.kill()


def main() -> None:
    gc.disable()  # imports leave no garbage
    for name in ("tracker", "worker"):  # the plan may be a while in coming
        _service(name)
    if not (line := sys.stdin.readline()):
        return
    plan, children = json.loads(line), list[BaseProcess]()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        try:
            started = _launch(plan, Path(plan["folder"]), children)
        except UnpooledError as error:
            started = _failure(error)
        print(json.dumps(started), flush=True)
        if "server_address" in started:
            threading.Thread(target=_end_with_first, args=[children], daemon=True).start()
        sys.stdin.read()
    except KeyboardInterrupt, BrokenPipeError:
        pass
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        # Nothing needs a drain: the only analyst is gone, and a page is written whole or not at all.
        for child in children:
            child.kill()
        for child in children:
            child.join()
        shutil.rmtree(plan["folder"], ignore_errors=True)  # a caller that was killed cannot
    os._exit(0)  # tearing down numba's modules would keep the caller waiting


if __name__ == "__main__":
    main()
