"""A federation of real processes on loopback, each of which can be signalled and started again."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from subprocess import Popen
from typing import Any

import numpy as np

from harness import TRACKER, free_port, started
from unpooled import Dataset
from unpooled.security.certificates import trial

UNPOOLED = TRACKER[:-1]
QUESTIONS: dict[str, Callable[[Dataset], Awaitable[Any]]] = {
    "sum": lambda data: data.sum(axis=0),
    "variance": lambda data: data.var(),
    "row means": lambda data: data.mean(axis=1),  # these also show the parties' order
    "quantiles": lambda data: data.quantile([0.1, 0.5, 0.9]),
    "describe": lambda data: data.describe(),
}


async def bits(question: str, data: Dataset) -> bytes:
    answer = await QUESTIONS[question](data)
    return repr(answer.to_dict()).encode() if question == "describe" else np.asarray(answer).tobytes()


class Fleet:
    def __init__(self, folder: Path, parties: int, rows: int, tls: bool, common: dict[str, Any]) -> None:
        self.folder, self.address = folder, f"127.0.0.1:{free_port()}"
        self.parties = [f"p{rank}" for rank in range(parties)]
        members = trial(folder / "certificates", self.parties) if tls else {}
        self.settings: dict[str, dict[str, Any]] = {
            name: {"server_address": self.address} | common | members.get(name, {})
            for name in ("tracker", "analyst", *self.parties)
        }
        self.settings["tracker"]["world_size"] = parties
        self.table = np.random.default_rng(0).lognormal(size=(parties * rows, 8))
        for party, shard in zip(self.parties, np.split(self.table, parties), strict=True):
            np.save(folder / f"{party}.npy", shard)
            self.settings[party] |= {
                "party": party,
                "data": f"data={folder / party}.npy",
                "policy": "open",
                "cache_dir": folder / "cache",
                "audit_path": folder / f"{party}.audit",
            }
        self.processes: dict[str, Popen[str]] = {}
        self._stacks: dict[str, ExitStack] = {}

    def start(self, *names: str) -> None:
        for name in names:
            self.kill(name)
            stack = self._stacks[name] = ExitStack()
            log = stack.enter_context(self.log(name).open("a"))
            command = TRACKER if name == "tracker" else [*UNPOOLED, "worker"]
            self.processes[name] = stack.enter_context(started(command, self.settings[name], stderr=log))

    def kill(self, *names: str) -> None:
        for name in names:
            self._stacks.pop(name, ExitStack()).close()

    def log(self, name: str) -> Path:
        return self.folder / f"{name}.log"


@contextmanager
def fleet(parties: int, rows: int = 1000, tls: bool = True, **common: Any) -> Iterator[Fleet]:
    """Nothing is started yet. Without TLS, the tracker assigns the ranks."""
    with tempfile.TemporaryDirectory() as folder:
        made = Fleet(Path(folder), parties, rows, tls, common)
        try:
            yield made
        finally:
            made.kill(*made.processes)


class Cable:
    """A relay whose connections can be reset, or go silent as when a firewall forgets them."""

    address: str

    def __init__(self, target: str) -> None:
        self.target = target
        self._ends: set[asyncio.StreamWriter] = set()
        self._silent: set[asyncio.StreamWriter] = set()

    def reset(self) -> None:
        for end in self._ends:
            end.transport.abort()

    def silence(self) -> None:
        self._silent |= self._ends

    async def connect(self, near_in: asyncio.StreamReader, near_out: asyncio.StreamWriter) -> None:
        try:
            far_in, far_out = await asyncio.open_connection(*self.target.split(":"))
        except OSError:
            near_out.close()
            return
        self._ends |= (ends := {near_out, far_out})
        with suppress(asyncio.CancelledError):
            await asyncio.gather(self._pump(near_in, far_out), self._pump(far_in, near_out))
        for end in ends:
            end.transport.abort()
        self._ends -= ends
        self._silent -= ends

    async def _pump(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while (packet := await source.read(1 << 16)) and not sink.is_closing():
                if sink not in self._silent:
                    sink.write(packet)
                    await sink.drain()
        if sink not in self._silent:
            sink.close()


@asynccontextmanager
async def cable(target: str) -> AsyncIterator[Cable]:
    relay = Cable(target)
    server = await asyncio.start_server(relay.connect, "127.0.0.1", 0)
    relay.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    try:
        yield relay
    finally:
        server.close()
        relay.reset()
