"""What earlier releases stored still opens. The files in `version_1` were written by the release itself."""

import hashlib
import json
import shutil
from pathlib import Path

from cluster import cluster
from unpooled_worker.cli.audit import audit

FIRST = Path(__file__).parent / "version_1"


def first_folder(cache, path, page_values):
    """Where the release kept a file's pages. It depends on the file's place, so it cannot be stored."""

    def digest(*facts):
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]

    source = (FIRST / "source.json").read_text().strip().replace('"/data.csv"', json.dumps(str(path)))
    status = path.stat()
    stamps = {str(path): (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)}
    return cache / "pages" / digest(source) / digest(1, "0.1.0", page_values, stamps)


async def test_a_boosting_run_goes_on_from_its_checkpoints():
    asked = {"trees": 5, "max_depth": 2}
    async with cluster([FIRST / "p0.csv", FIRST / "p1.csv"]) as running:
        fresh = await running.data.boost("y", **asked)
        folders = []
        for rank, settings in enumerate(running.settings):
            await running.stop(rank)
            folders.append(first_folder(settings.cache_dir, FIRST / f"p{rank}.csv", settings.page_values))
            shutil.rmtree(folders[-1].parent)
            shutil.copytree(FIRST / "checkpoints", folders[-1])
            await running.start(rank)
        resumed = await running.data.boost("y", **asked)
        assert not any(folder.exists() for folder in folders)
    assert resumed.resumed == 3
    assert resumed.to_json() == fresh.to_json()


async def test_a_worker_goes_on_with_its_audit_log(capsys):
    async with cluster([FIRST / "p0.csv", FIRST / "p1.csv"]) as running:
        await running.stop(0)
        shutil.copy(FIRST / "audit.jsonl", log := running.settings[0].audit_path)
        await running.start(0)
        await running.data.sum()
        audit(log)
    shown = capsys.readouterr().out
    assert "released: 3 withheld" in shown and "aggregate sum data" in shown
    assert "the chain holds over 8 entries" in shown


async def test_an_overview_is_served_as_it_was_stored():
    shards = ["x\n" + "".join(f"{3 * row + rank}\n" for row in range(40)) for rank in range(3)]
    async with cluster(shards, policy="strict") as running:
        await running.stop(0)
        shutil.copytree(FIRST / "state", f"{running.settings[0].audit_path}.state/p0", dirs_exist_ok=True)
        await running.start(0)
        found = (await running.data.describe()).to_dict()
    assert found["overview_made"] == "2027-01-04T19:04:23+00:00" and found["rows"] == 120
    assert abs(found["columns"]["x"]["mean"] - 59.5) < 1
