import errno
import gc
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import filelock
import numpy as np
import pytest
import scipy.io
import scipy.sparse

import unpooled
from cluster import cluster
from unpooled_worker.pages import COLUMNS, ROWS, SORTED, SORTED_WITH_ROWS
from unpooled_worker.sources import Source
from unpooled_worker.storage.cache import CachedSource
from unpooled_worker.storage.engine import Engine

KINDS = (COLUMNS, ROWS, SORTED, SORTED_WITH_ROWS)


def unwatched(text, fraction):
    pass


def table(seed=0):
    chance = np.random.default_rng(seed)
    return chance.normal(size=(230, 5)).round(1) * (chance.random((230, 5)) < 0.6)


def saved(folder, values, sparse=False):
    path = folder / ("table.mtx" if sparse else "table.csv")
    if sparse:
        scipy.io.mmwrite(path, scipy.sparse.coo_array(values), symmetry="general")
    else:
        np.savetxt(path, values, delimiter=",")
    return path


@contextmanager
def cached(path, cache="cache", threads=2):
    with (
        closing(Engine(threads)) as engine,
        closing(CachedSource(Source.at(path), path.parent / cache, 100, engine)) as source,
    ):
        yield source


def pages(shard, kind):
    return list(shard.pages.map(kind, lambda page: page, watch=unwatched))


def matrix(shard):
    slots = [column.slot for column in shard.table.columns]
    return np.vstack([np.transpose([page.column(slot) for slot in slots]) for page in pages(shard, COLUMNS)])


def page_files(folder):
    return sorted(folder.glob("pages/*/*/*"))


@pytest.mark.parametrize("sparse", [False, True])
def test_each_kind_reads_back_as_the_source(tmp_path, sparse):
    values = table()
    if not sparse:
        values[::7, 1] = np.nan
    with cached(saved(tmp_path, values, sparse)) as source:
        shard = source.current(unwatched)
        slots = np.array([column.slot for column in shard.table.columns])
        np.testing.assert_array_equal(matrix(shard), values)
        assert shard.pages.count > 5
        for by_column, by_row, in_order, with_rows in zip(
            *(pages(shard, kind) for kind in KINDS), strict=True
        ):
            part = values[by_row.first_row :][: by_row.rows]
            assert by_column.sparse == by_row.sparse == sparse
            if sparse:
                rows = scipy.sparse.csr_array(
                    (by_row.values, by_row.arrays["indices"], by_row.starts)
                ).toarray()
                rows = np.pad(rows, [(0, 0), (0, 9)])
            np.testing.assert_array_equal((rows if sparse else by_row.arrays["values"])[:, slots], part)
            for column, begin, end in zip(part.T, *in_order.bounds(slots), strict=True):
                expected = np.sort(column[np.abs(column) > 0])
                np.testing.assert_array_equal(in_order.values[begin:end], expected)
                np.testing.assert_array_equal(column[with_rows.arrays["indices"][begin:end]], expected)


def test_a_held_page_is_read_only_and_outlives_its_file(tmp_path):
    with cached(saved(tmp_path, table())) as source:
        page = pages(source.current(unwatched), COLUMNS)[0]
        with pytest.raises(ValueError, match="read-only"):
            page.values[0] = 1
        saved(tmp_path, table(1))
        source.current(unwatched)
        gc.collect()
        assert len(list(tmp_path.glob("cache/pages/*/*/"))) == 1
        np.testing.assert_array_equal(page.arrays["values"].T, table()[: page.rows])


def test_concurrent_and_abandoned_scans(tmp_path):
    with cached(saved(tmp_path, table())) as source, ThreadPoolExecutor(6) as threads:
        shard = source.current(unwatched)
        abandoned = shard.pages.map(SORTED, lambda page: page.first_row, watch=unwatched)
        assert next(abandoned) == 0

        def scan(kind):
            return np.sort(np.concatenate([page.values[page.values != 0] for page in pages(shard, kind)]))

        for found in threads.map(scan, KINDS * 3):
            np.testing.assert_array_equal(found, np.sort(table()[table() != 0]))
        assert next(abandoned) > 0


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_derived_kind_is_built_once_and_then_needs_no_other(tmp_path, kind):
    with cached(saved(tmp_path, table())) as source:
        shard = source.current(unwatched)
        built = [page.values.tolist() for page in pages(shard, kind)]
        for path in shard.pages.folder.glob("columns.*"):
            path.unlink()
        assert [page.values.tolist() for page in pages(shard, kind)] == built
        assert shard.pages.fetches == {kind.name: 2 * shard.pages.count}
        assert not list(shard.pages.folder.glob("columns.*"))  # a fetch would have brought them back


def test_files_are_private_and_the_same_for_any_thread_count(tmp_path):
    path, contents = saved(tmp_path, table()), []
    for threads in (1, 5):
        with cached(path, f"cache{threads}", threads) as source:
            for kind in KINDS:
                pages(source.current(unwatched), kind)
        cache = tmp_path / f"cache{threads}"
        contents.append({file.relative_to(cache): file.read_bytes() for file in page_files(cache)})
        assert not any(stat.S_IMODE(file.stat().st_mode) & 0o077 for file in [cache, *cache.rglob("*")])
    assert contents[0] == contents[1] != {}


def test_a_restart_reuses_the_cache(tmp_path):
    path, seen = saved(tmp_path, table()), []
    for _ in range(2):
        with cached(path) as source:
            np.testing.assert_array_equal(matrix(source.current(unwatched)), table())
        seen.append([(file, file.stat().st_mtime_ns) for file in page_files(tmp_path / "cache")])
    assert seen[0] == seen[1]


def test_a_change_that_keeps_size_and_time_is_seen_and_a_request_keeps_its_version(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("a\n1\n2\n")
    with cached(path) as source:
        earlier, times = source.current(unwatched), path.stat()
        path.write_text("a\n1\n3\n")
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
        later = source.current(unwatched)
        assert (matrix(earlier).ravel().tolist(), matrix(later).ravel().tolist()) == ([1, 2], [1, 3])
        assert earlier.version != later.version
        path.write_text("a\n1\n2\n")
        assert source.current(unwatched).version == earlier.version


def flip(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        byte = file.read(1)
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte[0] ^ 1]))


def swap(path):
    path.write_bytes(path.with_suffix(".000001").read_bytes() if path.suffix else b"")


@pytest.mark.parametrize("damage", [flip, swap, os.unlink, lambda path: os.truncate(path, 70)])
@pytest.mark.parametrize("restart", [False, True])
async def test_damage_leads_to_a_rebuild(damage, restart):
    values = table()
    async with cluster([values], page_values=100) as running:
        for name in ("", "columns.000002", "sorted.000002", "manifest"):
            if name:
                damage(next(running.folder.glob(f"cache/pages/*/*/{name}")))
            if name and restart:
                await running.stop(0)
                await running.start(0)
            np.testing.assert_allclose(await running.data.sum(1), values.sum(1), atol=1e-14)
            np.testing.assert_array_equal(await running.data.quantile(0.9), np.quantile(values, 0.9, axis=0))


def test_a_build_killed_halfway_is_done_again(tmp_path):
    path = saved(tmp_path, table())
    program = f"""
import os, pathlib, sys
from unpooled_worker.storage.engine import Engine
from unpooled_worker.storage.cache import CachedSource
from unpooled_worker.sources import Source
def die(event, facts):
    if event == "os.rename" and str(facts[1]).endswith("columns.000004"):
        os.kill(os.getpid(), 9)
sys.addaudithook(die)
path = pathlib.Path({str(path)!r})
CachedSource(Source.at(path), path.parent / "cache", 100, Engine(1)).start().result()
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=100).returncode == -signal.SIGKILL
    assert page_files(tmp_path / "cache")
    with cached(path) as source:
        np.testing.assert_array_equal(matrix(source.current(unwatched)), table())
    assert not list(tmp_path.rglob("*.draft"))


@contextmanager
def files_limited_to(size):
    """The kernel then refuses writes as it does on a full disk."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_no_room_is_a_clear_error_until_there_is_room(tmp_path):
    with cached(saved(tmp_path, table())) as source:
        reason = f"FEDERATED_CACHE_DIR.*{os.strerror(errno.EFBIG)}"
        with pytest.raises(unpooled.StorageError, match=reason), files_limited_to(500):
            source.current(unwatched)
        assert not page_files(tmp_path / "cache")
        with pytest.raises(unpooled.StorageError, match=reason):
            shard = source.current(unwatched)
            with files_limited_to(500):
                pages(shard, ROWS)
        assert sum(page.rows for page in pages(shard, ROWS)) == 230


def test_the_pages_of_a_deleted_or_long_unused_source_go(tmp_path):
    def serve(name):
        (tmp_path / name).write_text("a\n1\n")
        with cached(tmp_path / name) as source:
            return source.current(unwatched).pages.folder.parent

    deleted, unused, kept = map(serve, ("deleted.csv", "unused.csv", "kept.csv"))
    (tmp_path / "deleted.csv").unlink()
    os.utime(unused / "origin", (0, 0))
    assert {serve("new.csv"), kept} == set(deleted.parent.iterdir())


async def test_a_fixed_file_is_served_without_a_restart():
    async with cluster(["a\n1\n2\nx\n"]) as running:
        with pytest.raises(unpooled.DataError, match="line 4"):
            await running.data.sum()
        (running.folder / "data-p0.csv").write_text("a\n1\n2\n3\n")
        assert await running.data.sum() == 6
        (running.folder / "data-p0.csv").write_text("b,a\n1,1e-40\n")
        assert (await running.data.sum(0)).to_dict()["columns"]["a"]["sum"] == 1e-40
        (running.folder / "data-p0.csv").unlink()
        with pytest.raises(unpooled.DataError, match=r"p0: data-p0\.csv: no such file"):
            await running.data.sum()


async def test_a_changed_toml_file_counts_as_changed_data(tmp_path):
    (tmp_path / "a.csv").write_text("id,a\n1,-9\n2,4\n")
    (tmp_path / "a.toml").write_text('path = "a.csv"')
    async with cluster([tmp_path / "a.toml"]) as running:
        assert await running.data.sum() == -2
        (tmp_path / "a.toml").write_text('path = "a.csv"\nmissing = [-9]\nleave_out = ["id"]')
        assert await running.data.sum() == 4


async def test_a_summary_in_use_does_not_follow_its_file():
    async with cluster([table()]) as running:
        before = await running.data.sum()
        manifest = next(running.folder.glob("cache/pages/*/*/manifest"))
        with manifest.open("r+b") as file:
            file.write(b"\1" * manifest.stat().st_size)
        assert await running.data.sum() == before


def test_a_load_that_stands_still_ends_the_request(tmp_path, monkeypatch):
    path = saved(tmp_path, table())
    with cached(path) as source:
        home = source.current(unwatched).pages.folder.parent
    with cached(path) as source:
        with filelock.FileLock(home / "lock"), monkeypatch.context() as patch:
            patch.setattr("unpooled_worker.storage.cache.BUSY_SECONDS", 0.1)
            with pytest.raises(unpooled.StorageError, match=r"table\.csv has not advanced"):
                source.current(unwatched)
        np.testing.assert_array_equal(matrix(source.current(unwatched)), table())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not say who writes a file")
def test_a_file_whose_writer_has_paused_is_no_short_table(tmp_path, monkeypatch):
    monkeypatch.setattr("unpooled_worker.storage.cache._QUIET_SECONDS", 0)
    with (path := tmp_path / "table.csv").open("w") as writer, cached(path) as source:
        print("a\n1\n2", file=writer, flush=True)
        with pytest.raises(unpooled.StorageError, match="still open for writing"):
            source.current(unwatched)
        writer.close()
        with path.open():  # a reader is no hindrance
            assert source.current(unwatched).table.rows == 2
