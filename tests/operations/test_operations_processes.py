"""The services as processes, under signals."""

import asyncio
import json
import os
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from staging import until

import faults
import unpooled
from fleet import UNPOOLED, fleet
from unpooled_worker.cli.pulse import pulse
from unpooled_worker.service import heartbeat


async def test_the_short_fault_run():
    tallies = await faults.run(len(faults.FAULTS), seed=1, tls=False, every=1)
    assert [len(tally.healing) for tally in tallies.values()] == [1] * len(faults.FAULTS)


async def check(path, *flags):
    environment = os.environ | {"FEDERATED_PULSE_PATH": str(path)}
    done = await asyncio.to_thread(
        subprocess.run, [*UNPOOLED, "pulse", *flags], env=environment, capture_output=True, text=True
    )
    return done.returncode, (done.stdout + done.stderr).strip()


async def test_a_worker_waits_for_its_tracker_with_a_pulse_and_no_port_and_logs_no_data():
    with fleet(1) as services:
        path = services.settings["p0"]["pulse_path"] = services.folder / "pulse"
        services.start("p0")
        await until(path.exists)
        assert await check(path) == (0, "dialling the tracker")
        assert await check(path, "--enlisted") == (1, "error: the worker is alive, but dialling the tracker")
        services.start("tracker")
        async with unpooled.connect(**services.settings["analyst"]) as federation:
            total = await (await federation.dataset("data")).sum()
        await until(lambda: path.read_text().startswith("enlisted"))
        assert await check(path, "--enlisted") == (0, "enlisted as p0, rank 0")
        sockets = psutil.Process(services.processes["p0"].pid).net_connections("all")
        assert "ESTABLISHED" in (states := {socket.status for socket in sockets}) and "LISTEN" not in states

        for name in ("p0", "tracker"):
            services.processes[name].terminate()
            assert services.processes[name].wait(120) == 0
        logs = [services.log(name).read_text() for name in ("tracker", "p0")]
        lines = [json.loads(line) for log in logs for line in log.splitlines()]
        tracker, worker = (line for line in lines if line["event"] == "request")
        audited = json.loads((services.folder / "p0.audit").read_text().splitlines()[-1])
        assert tracker["id"] == worker["id"] == audited["id"]
        assert (tracker["analyst"], tracker["outcome"], worker["outcome"]) == (
            "analyst",
            "answered",
            "released",
        )
        assert str(total)[:9] in str(audited) and str(total)[:9] not in "".join(logs)
        assert [line["reason"] for line in lines if line["event"] == "party left"] == ["it is stopping"]


def test_a_stale_or_absent_pulse_fails(tmp_path):
    with pytest.raises(unpooled.SettingsError, match="FEDERATED_PULSE_PATH: no worker"):
        pulse(tmp_path / "pulse")
    with pytest.raises(unpooled.SettingsError, match="FEDERATED_PULSE_PATH: cannot write"):
        heartbeat.beat(tmp_path / "absent" / "pulse", "enlisted")
    heartbeat.beat(tmp_path / "pulse", "enlisted")
    os.utime(tmp_path / "pulse", (0, time.time() - heartbeat.STALE_SECONDS - 1))
    with pytest.raises(unpooled.DeadlineError, match="no pulse"):
        pulse(tmp_path / "pulse")


def test_a_pulse_path_that_is_unset_or_a_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(unpooled.SettingsError, match="FEDERATED_PULSE_PATH: set it"):
        pulse()
    with pytest.raises(unpooled.SettingsError, match="FEDERATED_PULSE_PATH: cannot write"):
        heartbeat.beat(Path(), "enlisted")
    assert not list(tmp_path.iterdir())
