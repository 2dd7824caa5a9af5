"""Runs the commands of docs/deploy.md as they stand. It is collected only when named: see that page."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from unpooled.study.results import verify

ROOT = Path(__file__).resolve().parents[2]
WORKERS = [f"{party}-worker-1" for party in ("north", "south", "west")]
TRACKER = "unpooled-tracker-tracker-1"
# Runs in the walk-through's shell, after it.
RESTARTS = f"""
docker restart {TRACKER}
docker stop {WORKERS[0]}
docker inspect -f '{{{{.State.ExitCode}}}}' {WORKERS[0]} > exit
docker start {WORKERS[0]}
analyst describe --dataset patients --format json > again.json
analyst study run study.toml --out again
"""


def docker(*arguments, check=True):
    return subprocess.run(["docker", *arguments], stdout=subprocess.PIPE, text=True, check=check).stdout


@pytest.fixture
def project(tmp_path):
    """A copy, so that the walk-through's folder lands beside it."""
    names = docker("ps", "--all", "--format", "{{.Names}}").split()
    assert not [n for n in names if n in (TRACKER, *WORKERS) or n.startswith("unpooled-trial")], (
        "names in use"
    )
    copy = tmp_path / "project"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".git", ".venv", "__pycache__", ".*_cache"))
    if wheels := os.environ.get("WHEELS"):
        shutil.copytree(wheels, copy / "wheels")
    yield copy
    for name in ("unpooled-trial", "unpooled-tracker", "north", "south", "west"):
        print(docker("compose", "-p", name, "logs", check=False))
        docker("compose", "-p", name, "down", "--volumes", check=False)


@pytest.mark.timeout(1800)
def test_the_walk_through(project):
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/deploy.md").read_text("utf-8"), re.M | re.S)
    script = "\n".join([*blocks, RESTARTS])
    subprocess.run(["bash", "-euc", script], cwd=project, stdin=subprocess.DEVNULL, check=True)

    here = project.parent / "federation"
    table = np.vstack([np.loadtxt(path, delimiter=",", skiprows=1) for path in here.glob("data/*/*.csv")])
    trial, pooled, again = (
        json.loads((here / f"{n}.json").read_text()) for n in ("trial", "pooled", "again")
    )
    assert pooled == again and trial["rows"] == pooled["rows"]
    assert (pooled["rows"], pooled["parties"]) == (600, ["north", "south", "west"])
    weight = pooled["columns"]["weight"]
    assert [weight["mean"], weight["std"], weight["median"]] == pytest.approx(
        [table[:, 1].mean(), table[:, 1].std(ddof=1), np.median(table[:, 1])], abs=table[:, 1].std() / 20
    )
    assert (here / "exit").read_text() == "0\n"
    assert docker("exec", WORKERS[0], "find", "/opt/unpooled", "-name", "*.nbc"), "the image has no kernels"

    slope = np.polyfit(*table.T, 1)[0]
    for folder in (here / "work" / name for name in ("trial-results", "results", "again")):
        results, trust = verify(folder, None)
        assert trust and sorted(results.parties) == pooled["parties"]
        assert results["main"].to_dict()["coefficients"]["age"]["estimate"] == pytest.approx(slope)
        assert "Weight and age" in (folder / "report.html").read_text("utf-8")

    for name in (TRACKER, *WORKERS):
        (container,) = json.loads(docker("inspect", name))
        assert container["HostConfig"]["ReadonlyRootfs"]
        assert bool(container["HostConfig"]["PortBindings"]) == (name == TRACKER)
        assert docker("exec", name, "id", "-u") == "65532\n"
        said = docker("exec", name, "sh", "-c", container["Config"]["Healthcheck"]["Test"][1])
        assert said.startswith("enlisted as") == (name != TRACKER)
