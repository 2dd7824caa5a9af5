"""What any analyst gets under `strict`."""

import asyncio
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from marks import cells, dealt, moment_steps

from cluster import TRUSTING, cluster, policy_setting
from unpooled import PolicyError, SettingsError, StorageError
from unpooled.protocol.figures import Rounded, Withheld
from unpooled_worker.cli import commands
from unpooled_worker.disclosure.overview import Overview


def people(rows=1000, seed=0):
    rng = np.random.default_rng(seed)
    ward = rng.choice(["heart", "lung", "bone"], rows, p=[0.6, 0.37, 0.03])
    table = {"age": rng.normal(50, 12, rows), "ward": ward, "score": rng.integers(0, 4, rows)}
    return pd.DataFrame(table).assign(gaps=lambda t: t.age.where(rng.random(rows) < 0.8))


def rewrite(running, rank, shard):
    shard.to_csv(running.settings[rank].data["data"], index=False)


async def restart(running, **changes):
    await running.stop_all()
    for rank in range(len(running.settings)):
        await running.start(rank, **changes)


@pytest.mark.parametrize("split", ["rows", "columns"])
async def test_every_figure_is_rounded_and_near_the_pooled_one(split):
    table = people(1003)
    shards = dealt(table) if split == "rows" else [table[["age", "ward"]], table[["score", "gaps"]]]
    async with cluster(shards, split=split, policy="strict") as running:
        data = running.data
        described, schema, quantiles = (
            await data.describe(nominal="score"),
            await data.schema(),
            await data.quantile(np.arange(21) * 0.05),
        )
        results = [
            described,
            quantiles,
            await data.univar([1, 2, 3, 1]),
            await data.sum(0),
            await data.table1(),
        ]
        results += [await data.histogram()] if split == "rows" else []
        assert await data.mean(columns="age") == described["age"]["mean"] == (await data.mean(0))[0]
        assert np.isnan(await data.quantile(0.33)).all() and np.isnan(await data.max(0)).all()
        assert [entry["event"] for entry in running.audit(0)].count("overview") == 1
    assert schema.rows == described.rows == described["age"]["count"] in (1000, 1005)
    assert schema.rounded == described.rounded == ["rows"]
    for result in results:
        assert result.to_dict()["policy"] == "strict" and result.to_dict()["overview_made"] > "2026"
        figures = [cell for key, cell in cells(result).items() if key[-1] not in ("type", "from", "to")]
        assert all(isinstance(cell, Rounded | Withheld) or cell == 0 for cell in figures)
    for name in ("age", "gaps"):
        values, found = table[name].dropna(), described[name]
        assert abs(found["count"] - len(values)) <= 3 and (found["min"], found["max"]) == (None, None)
        for key, step in zip(("mean", "std"), moment_steps(values, False), strict=True):
            assert 0 < abs(found[key] - getattr(values, key)()) < step
    for name in ("ward", "score"):
        true = table[name].astype(str).value_counts()
        assert all(n % 5 == 0 and abs(n - true[level]) <= 3 for level, n in described[name]["levels"].items())
    np.testing.assert_allclose(quantiles[1:-1, 0], table.age.quantile(np.arange(1, 20) / 20), atol=0.4)


async def test_it_gives_back_no_rare_count_and_no_outlier():
    rng, rows = np.random.default_rng(0), 2000
    flags = {f"flag{n}": rng.permutation(np.arange(rows) < n % 10 + 1) * 1 for n in range(200)}
    bulk, outliers = rng.normal(50, 10, rows - 1), np.linspace(150, 700, 111)
    table = pd.DataFrame(flags | {f"x{n}": np.append(bulk, value) for n, value in enumerate(outliers)})
    async with cluster(dealt(table), policy="strict") as running:
        counted, measured = await running.data.describe(nominal=[*flags]), await running.data.describe()
        bars, sums = await running.data.histogram(), await running.data.sum(0)
    fits = {}
    for n, name in enumerate(flags):
        assert measured[name]["mean"] is None and name in sums.withheld
        fits.setdefault(str([counted[name], measured[name], bars[name]]), set()).add(n % 10 + 1)
    assert min(map(len, fits.values())) > 1
    # Even a reader who knows everyone else's value is left with a wide range.
    guesses = {}
    for n, value in enumerate(outliers):
        guesses.setdefault(measured[f"x{n}"]["std"], []).append(value)
    assert len(guesses) < 16 and None in guesses
    errors = [
        abs(50 + np.sqrt(abs(std**2 * (rows - 1) - bulk.var() * len(bulk))) - value) / value
        for std, values in guesses.items()
        for value in values
        if std
    ]
    assert np.median(errors) > 0.08


async def test_it_lasts_through_restarts_and_small_changes_and_is_renewed_by_large_ones():
    table = people(1200)
    async with cluster(dealt(table[:1000]), policy="strict") as running:
        first = (await running.data.describe()).to_dict()
        changed = table[:1000:3].assign(age=lambda t: t.age + 30 * (np.arange(len(t)) < 50))
        rewrite(running, 0, pd.concat([table[1000:1030], changed.iloc[::-1]]))
        rewrite(running, 1, table[1:1000:3][29:])
        shutil.rmtree(running.folder / "cache")
        await restart(running)
        assert (await running.data.describe()).to_dict() == first
        assert (await running.data.schema()).rows == 1000
        rewrite(running, 2, pd.concat([table[2:1000:3], table[-1:]]))
        renewed = await running.data.describe()
        assert renewed["age"]["mean"] > first["columns"]["age"]["mean"] + 0.5
        assert [entry["reason"] for entry in running.audit(2) if entry["event"] == "overview"] == [
            "first",
            "data",
        ]


async def test_it_is_renewed_once_every_party_agrees():
    table = people(1050)
    async with cluster(dealt(table[:1000]), policy="strict") as running:
        await running.data.schema()
        rewrite(running, 0, pd.concat([table[:1000:3], table[1000:]]))
        for settings in running.settings:
            assert (await running.data.schema()).rows == 1000
            command = [sys.executable, "-m", "unpooled", "renew", "data", "--audit-path", settings.audit_path]
            await asyncio.to_thread(subprocess.run, command, check=True, capture_output=True)
        assert (await running.data.schema()).rows == 1050
        rewrite(running, 0, table[:1000:3])
        assert (await running.data.schema()).rows == 1050
        assert "consent" in [entry["event"] for entry in running.audit(1)]


def renew(running, rank, dataset="data"):
    commands.renew(dataset, audit_path=running.settings[rank].audit_path, party=running.settings[rank].party)


async def test_other_parties_need_a_recent_consent_whatever_their_rows():
    async with cluster(dealt(people(90)), policy="strict") as running:
        await running.data.schema()
        await running.stop(2)
        await running.start(2, party="newcomer")
        for rank, shard in enumerate(dealt(people(60, seed=1))):
            rewrite(running, rank, shard)
            running.settings[rank].audit_path.unlink()  # as when a log is moved away
            renew(running, rank)
        with pytest.raises(SettingsError, match="p0 serves no dataset 'dtaa', only data"):
            renew(running, 0, "dtaa")
        os.utime(running.folder / "p0.jsonl.state/p0/data.renew", (0, time.time() - 8 * 86400))
        with pytest.raises(PolicyError, match=r"other parties.*unpooled renew data"):
            await running.data.schema()
        renew(running, 0)
        assert (await running.data.schema()).rows == 60
        for rank, shard in enumerate(dealt(people(45, seed=2))):  # too few to count as a change, but all new
            rewrite(running, rank, shard)
        assert (await running.data.schema()).rows == 45


async def test_only_a_rule_that_it_uses_or_an_opened_column_renews_it():
    table, closed = people(1050), {"version": 2, "closed_columns": ["age"]}
    async with cluster(dealt(table[:1000]), policy=closed) as running:
        assert (await running.data.describe())["age"]["mean"] is None
        rewrite(running, 0, pd.concat([table[:1000:3], table[1000:]]))
        policy_setting(running.folder, "p1", closed | {"rows_per_parameter": 12})
        assert (await running.data.schema()).rows == 1000
        for party in ("p0", "p1", "p2"):
            policy_setting(running.folder, party, {"version": 2})
        assert (await running.data.describe())["age"]["mean"] == pytest.approx(table.age.mean(), abs=0.3)


async def test_parties_whose_copies_differ_all_take_the_latest():
    table = people(1050)
    async with cluster(dealt(table[:1000]), policy="strict") as running:
        await running.data.schema()
        stored = running.folder / "p0.jsonl.state/p0/data.overview"
        first = Overview.read(stored.read_bytes())
        rewrite(running, 0, pd.concat([table[:1000:3], table[1000:]]))
        for rank in range(3):
            renew(running, rank)
        await running.data.schema()
        stored.write_bytes(replace(first, origin=first.origin.model_copy(update={"made": 1})).saved())
        await restart(running)
        assert (await running.data.schema()).rows == 1050


async def test_a_party_that_lost_its_copy_takes_the_others_and_a_damaged_one_is_named():
    table = people(1020)
    async with cluster(dealt(table[:1000]), policy="strict") as running:
        together = await asyncio.gather(*(running.data.describe() for _ in range(4)))
        first = (await running.data.describe()).to_dict()
        assert all(found.columns == first["columns"] for found in together)
        rewrite(running, 1, pd.concat([table[1:1000:3], table[1000:]]))
        shutil.rmtree(running.folder / "p0.jsonl.state")
        await restart(running)
        assert (await running.data.describe()).to_dict() == first
        (stored,) = running.folder.glob("p1.jsonl.state/*/data.overview")
        assert stored.stat().st_mode & 0o077 == 0
        stored.write_bytes(stored.read_bytes()[:-99])
        await restart(running)
        with pytest.raises(StorageError, match="p1: its stored overview is damaged"):
            await running.data.describe()


async def test_a_changed_policy_applies_at_once():
    async with cluster(dealt(people()), policy={"version": 2}) as running:
        assert "bone" in (await running.data.describe())["ward"]["levels"]
        policy_setting(running.folder, "p1", {"version": 2, "closed_columns": ["age"], "min_count": 50})
        described = await running.data.describe()
        assert (
            "bone" not in described["ward"]["levels"] and "p1 closes" in described["age"]["withheld"]["mean"]
        )
        assert not (await running.data.histogram())["age"].counts
        for party in ("p0", "p1", "p2"):
            assert (await running.data.describe()).provenance.overview_made
            policy_setting(running.folder, party, TRUSTING)
        assert (await running.data.mean(columns="age")) == pytest.approx(people().age.mean(), rel=1e-14)
        assert [entry["policy"]["min_count"] for entry in running.audit(1) if entry["event"] == "policy"] == [
            50,
            11,
        ]


async def test_with_too_few_parties_there_is_none_but_trust_needs_no_number():
    shards = dealt(people(), 2)
    for policy in ("strict", [TRUSTING, "strict"], {"base": "open", "min_parties": 3}):
        async with cluster(shards, policy=policy) as running:
            with pytest.raises(PolicyError, match=r"needs 3 parties.*trust"):
                await running.data.count(0)
    async with cluster(shards, policy=[TRUSTING, "open"]) as running:
        assert (await running.data.describe()).rows == 1000
