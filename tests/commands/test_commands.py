"""The command line and `unpooled.local`, with real processes."""

import csv
import io
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

import unpooled
from harness import TRACKER, serving, started
from unpooled.client.launching import party_names

UNPOOLED = [sys.executable, "-m", "unpooled"]


def run(*arguments, status=0, **variables):
    done = subprocess.run(
        [*UNPOOLED, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | variables,
        timeout=170,
    )
    assert done.returncode == status, done.stderr
    return done


@pytest.fixture
def heart(shared):
    return sorted((shared / "data/heart").glob("*.data"))


@pytest.fixture
def files(tmp_path):
    texts = {"north": "a,=b,ward\n1,2,@x\n3,4,y\n", "south": "ward;A;=b\n\n@x;5,5;NA\n"}
    for name, text in texts.items():
        (tmp_path / f"{name}.csv").write_text(text)
    return [tmp_path / f"{name}.csv" for name in texts]


def check_heart(described, paths):
    pooled = np.vstack([np.genfromtxt(path, delimiter=",") for path in paths])
    assert described["rows"] == 920 and len(described["columns"]) == 14
    for figures, column in zip(described["columns"].values(), pooled.T, strict=True):
        x = column[~np.isnan(column)]
        expected = {"count": len(x), "missing": 920 - len(x), "mean": x.mean(), "variance": x.var(ddof=1)}
        expected |= dict(zip(["q1", "median", "q3"], np.quantile(x, [0.25, 0.5, 0.75]), strict=True))
        expected |= {"min": x.min(), "max": x.max()}
        assert {key: figures[key] for key in expected} == pytest.approx(expected, rel=1e-13)


def test_describe_four_hospitals_files(heart):
    # Variables that are meant for some other federation do not get in the way.
    done = run(
        "describe", *heart, "--format", "json", "--stats", FEDERATED_RANK="7", FEDERATED_CLIENT_KEY_PATH="x"
    )
    check_heart(json.loads(done.stdout), heart)
    assert json.loads(done.stdout)["parties"] == ["cleveland", "hungarian", "switzerland", "va"]
    assert "rounds" in done.stderr and "at switzerland" in done.stderr


def test_five_services_started_from_variables_alone(heart):
    with ExitStack() as stack:
        address = stack.enter_context(serving(TRACKER, world_size=4)).settings["server_address"]
        ask = {"FEDERATED_SERVER_ADDRESS": address}
        for rank, path in enumerate(heart):
            if rank == 3:
                late = run("describe", "--dataset", "heart", "--timeout", 0.3, status=1, **ask)
                assert "missing" in late.stderr and "rank 3" in late.stderr
            settings = {
                "server_address": address,
                "rank": rank,
                "data": f"heart={path}",
                "log_level": "error",
            }
            stack.enter_context(started([*UNPOOLED, "worker"], settings))
        described = json.loads(run("describe", "--dataset", "heart", "--format", "json", **ask).stdout)
        assert (described["policy"], described["rows"], described["rounded"]) == ("strict", 920, ["rows"])
        assert described["columns"]["c1"]["mean"] == pytest.approx(53.51, abs=0.1)
        assert described["columns"]["c1"]["min"] is None and described["columns"]["c1"]["withheld"]["min"]
        table = run("describe", "--dataset", "heart", "--nominal", "c2,c3", **ask).stdout
        assert max(map(len, table.splitlines())) <= 80 and "withheld" in table and "~53." in table


def test_formats(files):
    rows = list(csv.DictReader(io.StringIO(run("describe", *files, "--format", "csv").stdout)))
    assert [row["column"] for row in rows] == ["a", "'=b", "ward"]
    assert float(rows[0]["mean"]) == 9.5 / 3 and rows[2]["levels"] == "'@x: 2; y: 1"
    assert json.loads(run("aggregate", "sum", *files, "--format", "json").stdout)["sum"] == 15.5
    per_row = run("aggregate", "mean", "--per", "row", *files, "--format", "csv").stdout
    assert per_row == "row,mean\n1,1.5\n2,3.5\n3,5.5\n"
    assert "| a | 4.25 |" in run("quantile", *files, "-q", "0.75", "--format", "markdown").stdout
    univar = json.loads(run("univar", *files, "--types", "1,2,2", "--format", "json").stdout)["columns"]
    assert (univar["a"]["median"], univar["=b"]["largest_category"]) == (3, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["describe"], "either the files"),
        (["describe", "absent.csv"], "absent.csv: no such file"),
        (["describe", "--dataset", "x"], "FEDERATED_SERVER_ADDRESS: is not set"),
        (["describe", "--dataset", "x", "--policy", "open"], "--policy goes with files"),
        (
            ["worker", "--server-address", "localhost:1", "--data", "a.csv"],
            "FEDERATED_DATA: expected NAME=PATH",
        ),
        (["tracker", "--server-address", "localhost:0", "--world-size", "0"], "FEDERATED_WORLD_SIZE"),
    ],
)
def test_a_mistake_is_one_line(arguments, message):
    done = run(*arguments, status=1)
    assert message in done.stderr and len(done.stderr.splitlines()) == 1 and not done.stdout


def test_the_demo():
    shown = run("demo").stdout
    assert "synthetic" in shown and "~1,000 rows from north, east, south, west" in shown
    assert "withheld" in shown and "burns" not in shown
    assert max(map(len, shown.splitlines())) <= 80


async def test_local_runs_a_process_per_party_and_leaves_none(files):
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(ZeroDivisionError):
        async with unpooled.local({"one": files, "two": files[::-1]}, tls=True) as federation:
            assert (await (await federation.dataset("two")).sum(1)).tolist() == [5.5, 3, 7]
            ours = set(psutil.Process().children(recursive=True)) - before
            assert len(ours) >= 3
            _ = 1 / 0
    assert not any(process.is_running() for process in ours)


async def test_no_other_process_can_ask_a_local_federation(files):
    before = set(psutil.Process().children(recursive=True))
    async with unpooled.local({"data": files}) as federation:
        ours = set(psutil.Process().children(recursive=True)) - before
        (port,) = {c.laddr.port for p in ours for c in p.net_connections() if c.status == "LISTEN"}
        for token in (None, "a" * 64):
            reach = {"server_address": f"127.0.0.1:{port}", "token": token}
            async with unpooled.connect(**reach) as stranger:
                with pytest.raises(unpooled.AccessError, match="private"):
                    await unpooled.Dataset(stranger, "data").sum(1)
            with pytest.raises(unpooled.AccessError, match="private"):
                async with unpooled.communicator(**reach):
                    pass
        assert await (await federation.dataset("data")).sum() == 15.5
        secret = federation._settings.token
        assert not any(secret in str([p.cmdline(), p.environ()]) for p in ours)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_local_is_cleaned_up_however_the_caller_ends(files, tmp_path, how):
    program = f"""
import asyncio, unpooled
async def main():
    async with unpooled.local({{"data": {[*map(str, files)]}}}) as federation:
        print(await (await federation.dataset("data")).sum(), flush=True)
        await asyncio.Event().wait()
asyncio.run(main())
"""
    (tmp_path / "temporary").mkdir()
    environment = os.environ | {"TMPDIR": str(tmp_path / "temporary")}
    with subprocess.Popen([sys.executable, "-c", program], stdout=-1, stderr=-1, env=environment) as caller:
        assert caller.stdout.readline() == b"15.5\n"
        children = psutil.Process(caller.pid).children(recursive=True)
        caller.send_signal(how)
        caller.communicate(timeout=30)  # standard error stays open while any child lives
    assert len(children) == 4 and not list((tmp_path / "temporary").iterdir())


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["x/a.csv", "x/b.csv"], ["a", "b"]),
        (["north/data.csv", "south/data.csv"], ["north", "south"]),
        (["a.csv", "a.csv"], ["party0", "party1"]),
        (["St Mary's.csv", "ward.2.csv"], ["St_Mary_s", "ward.2"]),
        (["only.csv"], ["only"]),
    ],
)
def test_parties_are_named_after_their_files(paths, names):
    assert party_names(paths) == names


async def test_a_local_worker_that_dies_is_named_at_once(files):
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(unpooled.PeerError, match="south"):
        async with unpooled.local({"data": files}) as federation:
            data = await federation.dataset("data")
            max(
                set(psutil.Process().children(recursive=True)) - before,
                key=lambda p: (p.create_time(), p.pid),
            ).kill()
            await data.sum()
