"""A real Dask cluster of two processes."""

import asyncio
import os
import signal
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, WorkerPlugin
from staging import until

import unpooled
from cluster import cluster
from fleet import QUESTIONS, bits
from harness import free_port
from unpooled import DataError, SettingsError, StorageError
from unpooled_worker.service.settings import WorkerSettings
from unpooled_worker.service.worker import Worker
from unpooled_worker.storage.dask_engine import DaskEngine

LOOPBACK = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
    "threads_per_worker": 1,
}
_random = np.random.default_rng(0)
SHARDS = [
    pd.DataFrame(
        {"c1": _random.lognormal(size=n), "c2": _random.normal(size=n), "c3": _random.choice([*"ab"], n)}
    )
    for n in (300, 200)
]


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("dask"))
    with (
        LocalCluster(n_workers=2, local_directory=folder, **LOOPBACK) as local,
        Client(local, set_as_default=False) as client,
    ):
        yield client


async def answers(data):
    models = [await data.describe(by="c3"), await data.glm("c2", ["c1", "c3"])]
    models.append(await data.filter("c2 > 0").derive(both="c1 * c2").describe())
    return [*[await bits(question, data) for question in QUESTIONS], *(repr(m.to_dict()) for m in models)]


def tripwire(mark, task):
    class Tripwire(WorkerPlugin):
        """Kills its process as that starts its nth task, once in the whole cluster."""

        started = 0

        def transition(self, key, start, finish, **_):
            self.started += finish == "executing"
            if self.started == task and not mark.exists():
                mark.touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)

    return Tripwire()


@pytest.mark.parametrize("killed_at", [None, 1, 8], ids=["undisturbed", "killed loading", "killed scanning"])
async def test_dask_gives_the_bits_that_threads_give(dask, tmp_path, killed_at):
    async with cluster(SHARDS, page_values=300) as running:
        expected = await answers(running.data)
    dask.wait_for_workers(2, timeout=120)
    before = dask.run(os.getpid)
    counts = dask.run(lambda dask_worker: dask_worker.state.executed_count)
    if killed_at:
        dask.register_plugin(tripwire(tmp_path / "killed", killed_at), name="tripwire")
    async with cluster(SHARDS, page_values=300, dask_scheduler=dask.scheduler.address) as running:
        assert await answers(running.data) == expected
        assert [entry["event"] for entry in running.audit(0)[1:]] == ["released"] * len(expected)
    dask.wait_for_workers(2, timeout=120)
    if killed_at:
        dask.unregister_worker_plugin("tripwire")
        assert set(before.values()) - set(dask.run(os.getpid).values())
    else:
        after = dask.run(lambda dask_worker: dask_worker.state.executed_count)
        assert all(after[name] > counts[name] for name in counts)


async def test_a_fault_in_a_file_keeps_its_class_and_its_value_stays_at_the_party(dask):
    shards, errors = ["a,b\n1,2\n", "a,b\n" + "1,2\n" * 500 + "3,4,secret\n"], []
    for scheduler in (None, dask.scheduler.address):
        async with cluster(shards, dask_scheduler=scheduler) as running:
            with pytest.raises(DataError, match="p1") as caught:
                await running.data.sum()
            errors.append((str(caught.value), running.workers[1].sources["data"].start().exception().private))
    assert errors[0] == errors[1]
    assert "secret" not in errors[1][0]


def run_on(address, folder, function, *arguments, reads=(), timeout=60):
    with closing(DaskEngine(1, address, folder, timeout)) as engine:
        return list(engine.map(function, [arguments], lambda: None, reads))


def test_a_task_raises_what_it_would_in_a_thread(dask, tmp_path):
    assert run_on(dask.scheduler.address, tmp_path, len, (abs, -1)) == [2]
    with pytest.raises(FileNotFoundError):
        run_on(dask.scheduler.address, tmp_path, os.stat, tmp_path / "absent")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="needs a path that each process sees differently")
def test_folders_that_are_not_shared_are_named(dask, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unshared = Path("/proc/self/cwd")
    with pytest.raises(StorageError, match="does not see FEDERATED_CACHE_DIR"):
        run_on(dask.scheduler.address, unshared, int)
    (tmp_path / "shard.csv").write_text("a\n1\n")
    with pytest.raises(StorageError, match="does not see the files of FEDERATED_DATA"):
        run_on(dask.scheduler.address, tmp_path, int, reads=[unshared / "shard.csv"])


def test_another_release_is_refused(dask, tmp_path, monkeypatch):
    monkeypatch.setattr("unpooled_worker.storage.dask_engine.VERSION", "9.9")
    with pytest.raises(StorageError, match=r"need unpooled 9\.9"):
        run_on(dask.scheduler.address, tmp_path, int)


async def test_a_scheduler_that_is_absent_empty_or_lost_is_named_and_the_worker_recovers():
    port = free_port()

    async def ask(data):
        await asyncio.sleep(0.2)  # one failure is told to all who ask within a moment of it
        try:
            return str(list(await data.sum(1)))
        except StorageError as error:
            assert str(error).startswith("p0: FEDERATED_DASK_SCHEDULER: ") and str(port) not in str(error)
            return str(error)

    async def until_told(data, text):
        while text not in await ask(data):
            pass

    options = {"n_workers": 0, "scheduler_port": port, "processes": False, "protocol": "tcp"} | LOOPBACK
    async with cluster([np.ones((1, 1))], dask_scheduler=f"tcp://127.0.0.1:{port}", timeout=1) as running:
        for _ in range(2):
            await until_told(running.data, "did not answer within 1 s")
            async with LocalCluster(asynchronous=True, **options) as local:
                await until_told(running.data, "no workers for 1 s")
                local.scale(1)
                await until_told(running.data, "(1.0)")


@pytest.mark.parametrize(
    ("scheme", "greeting", "message"),
    [
        ("tcp", b"", "did not answer within 0.5 s"),
        ("tcp", b"HTTP/1.1 400 Bad Request\r\n\r\n", "check the port"),
        ("tls", b"", "distributed.comm.tls"),
    ],
    ids=["frozen", "another service", "no certificates"],
)
async def test_a_port_that_is_no_scheduler_is_named_and_leaks_no_thread(
    tmp_path, monkeypatch, scheme, greeting, message
):
    monkeypatch.setattr("unpooled_worker.storage.dask_engine._RECOUNT_SECONDS", 0)
    callers = []

    def greet(_, writer):
        callers.append(writer)
        writer.write(greeting)

    def loops():
        return {thread for thread in threading.enumerate() if thread.name in ("IO loop", "dask client")}

    before = loops()
    async with await asyncio.start_server(greet, "127.0.0.1") as server:
        address = f"{scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        with closing(DaskEngine(1, address, tmp_path, 0.5)) as engine:
            for _ in range(3):
                with pytest.raises(StorageError, match=message):
                    await asyncio.to_thread(engine.width)
            assert len(loops() - before) == 1
        for writer in callers:
            writer.close()
    await until(lambda: loops() <= before)


async def test_work_that_is_not_wanted_is_dropped_at_the_scheduler(dask, tmp_path):
    def check():
        if any(dask.processing().values()):
            raise unpooled.PeerError("cancelled")

    with closing(DaskEngine(1, dask.scheduler.address, tmp_path, None)) as engine:
        with pytest.raises(unpooled.PeerError):
            list(engine.map(time.sleep, [(1,)] * 1000, check))
        await until(lambda: not dask.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))


def test_a_missing_extra_or_a_bad_address_is_named(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", np.ones((1, 1)))
    given = {"server_address": "127.0.0.1:1", "data": f"a={tmp_path / 'a.npy'}"}
    with pytest.raises(SettingsError, match="FEDERATED_DASK_SCHEDULER"):
        WorkerSettings.load(**given, dask_scheduler="somewhere")
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(SettingsError, match="FEDERATED_DASK_SCHEDULER: Dask is not installed"):
        Worker(WorkerSettings.load(**given, dask_scheduler="127.0.0.1:1"))
