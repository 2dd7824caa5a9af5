"""A real tracker and workers on loopback, in the test's own event loop."""

import asyncio
import json
import os
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import unpooled
from unpooled.security.certificates import trial
from unpooled_tracker.server import tracker
from unpooled_tracker.settings import TrackerSettings
from unpooled_worker.disclosure.state import PartyState, write_whole
from unpooled_worker.service.settings import WorkerSettings
from unpooled_worker.service.worker import worker

TRUSTING = {"version": 2, "trusted": ["*"]}  # strict in all else


def saved(folder, name, shard):
    """A path as it is; text or a DataFrame as CSV; an array as npy, whose columns are c1, c2, ..."""
    if isinstance(shard, Path):
        return shard
    path = folder / (f"{name}.npy" if isinstance(shard, np.ndarray) else f"{name}.csv")
    if isinstance(shard, np.ndarray):
        np.save(path, shard)
    else:
        path.write_text(shard if isinstance(shard, str) else shard.to_csv(index=False))
    os.utime(path, (0, 0))  # or the worker waits to see whether more is appended
    return path


def policy_setting(folder, name, policy):
    """A name as it is; a dict of rules as a TOML file."""
    if isinstance(policy, str):
        return policy
    path = folder / f"{name}-policy.toml"
    path.write_text("".join(f"{rule} = {json.dumps(value)}\n" for rule, value in policy.items()))
    return str(path)


def paged(values):
    class Paged(WorkerSettings):
        @property
        def page_values(self):
            return values

    return Paged


@dataclass
class Cluster:
    folder: Path
    address: str
    members: dict  # each one's TLS settings
    tracker: AsyncExitStack
    settings: list = field(default_factory=list)  # each worker's
    workers: dict = field(default_factory=dict)
    stacks: dict = field(default_factory=dict)
    federation: object = None
    data: object = None

    async def start(self, rank, **changes):
        settings = self.settings[rank] = self.settings[rank].model_copy(update=changes)
        self.stacks[rank] = AsyncExitStack()
        self.workers[rank], _ = await self.stacks[rank].enter_async_context(worker(settings))

    async def restart_tracker(self, world_size):
        await self.tracker.aclose()
        settings = TrackerSettings.load(server_address=self.address, world_size=world_size)
        await self.tracker.enter_async_context(tracker(settings))

    async def stop(self, rank):
        await self.stacks.pop(rank).aclose()

    async def stop_all(self):
        await asyncio.gather(*map(self.stop, list(self.stacks)))

    def audit(self, rank):
        """Without the line that each request gets on arrival."""
        entries = map(json.loads, self.settings[rank].audit_path.read_text().splitlines())
        return [entry for entry in entries if entry["event"] != "asked"]


@asynccontextmanager
async def cluster(shards, *, split="rows", policy="open", tls=False, page_values=None, via=None, **settings):
    """Parties p0, p1, ... serve `shards` as "data", or a dict of such lists by dataset.

    `split` and `policy` may be lists, by party. `via` turns the tracker's address into the workers'.
    """
    datasets = shards if isinstance(shards, dict) else {"data": shards}
    parties = [f"p{rank}" for rank in range(len(next(iter(datasets.values()))))]
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        members = trial(folder / "certificates", parties) if tls else {}
        listening = TrackerSettings.load(
            server_address="127.0.0.1:0", world_size=len(parties), **members.get("tracker", {})
        )
        tracking = await stack.enter_async_context(AsyncExitStack())
        address = str(await tracking.enter_async_context(tracker(listening)))
        dialled = await stack.enter_async_context(via(address)) if via else address
        running = Cluster(folder, address, members, tracking)
        stack.push_async_callback(running.stop_all)
        for rank, party in enumerate(parties):
            data = {
                name: str(saved(folder, f"{name}-{party}", parts[rank]))
                for name, parts in datasets.items()
                if parts[rank] is not None
            }
            own = {
                "server_address": dialled,
                "party": party,
                "rank": rank,
                "data": data,
                "split": split[rank] if isinstance(split, list) else split,
                "policy": policy_setting(folder, party, policy[rank] if isinstance(policy, list) else policy),
                "cache_dir": folder / "cache",
                "audit_path": folder / f"{party}.jsonl",
                "threads": 2,
            }
            # A known secret, so that a figure is rounded the same way in each run.
            write_whole(PartyState(own["audit_path"], party).folder / "secret", party.encode().ljust(32))
            kind = paged(page_values) if page_values else WorkerSettings
            running.settings.append(kind.load(**own | members.get(party, {}) | settings))
            await running.start(rank)
        analyst = unpooled.connect(server_address=address, timeout=60, **members.get("analyst", {}))
        running.federation = await stack.enter_async_context(analyst)
        running.data = await running.federation.dataset(next(iter(datasets)))
        yield running
