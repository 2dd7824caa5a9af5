import asyncio
import socket
import threading
from contextlib import AsyncExitStack

import numpy as np
import pytest
from staging import SHARDS, TOTAL, Hold, staged, until

import unpooled
from fleet import cable
from unpooled import DeadlineError, LinkError, MembershipError, PeerError
from unpooled_tracker.roster import Roster
from unpooled_tracker.server import tracker
from unpooled_tracker.settings import TrackerSettings
from unpooled_worker.service.streams import MAX_REQUESTS
from unpooled_worker.service.worker import worker


def another_tracker(**settings):
    return tracker(TrackerSettings.load(server_address="127.0.0.1:0", world_size=3, **settings))


async def names(federation, wait=False):
    return [party.name if party.connected else None for party in (await federation.status(wait)).parties]


async def until_present(federation, expected):
    while await names(federation) != expected:
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("tls", [False, True])
async def test_a_cut_link_names_a_party_stops_the_work_and_heals(tls):
    async with staged(tls=tls) as running:
        hold = Hold(running.workers[1])
        asking = await hold.ask(running.federation)
        running.cable.reset()
        with pytest.raises(PeerError, match=r"p\d \(rank \d\)"):
            await asking
        await hold.stopped.wait()
        assert await running.data.sum() == TOTAL


async def test_a_worker_that_returns_before_its_old_link_is_known_dead_gets_its_place():
    async with (
        staged(ping_timeout=2) as running,
        another_tracker(ping_timeout=5) as address,
        unpooled.connect(server_address=address) as f,
    ):
        running.cable.target = str(address)
        running.cable.reset()
        hold = Hold(running.workers[1])
        asking = await hold.ask(f)
        running.cable.silence()
        with pytest.raises(PeerError, match=r"p\d \(rank \d\)"):
            await asking
        await hold.stopped.wait()
        while True:  # the other two links are found dead in their own time
            try:
                assert await (await f.dataset("data")).sum() == TOTAL
                break
            except PeerError:
                continue


async def test_a_silent_analysts_job_ends():
    async with staged() as running, another_tracker(ping_timeout=0.5) as address, cable(str(address)) as line:
        running.cable.target = str(address)
        running.cable.reset()
        async with unpooled.connect(server_address=line.address, ping_timeout=600) as federation:
            hold = Hold(running.workers[0])
            asking = await hold.ask(federation)
            line.silence()
            await hold.stopped.wait()
            assert not asking.done()
            asking.cancel()


async def test_a_request_is_asked_again_when_the_analysts_link_breaks():
    async with staged() as running, cable(running.address) as line:
        async with unpooled.connect(server_address=line.address) as federation:
            hold = Hold(running.workers[0])
            asking = await hold.ask(federation)
            line.reset()
            await hold.stopped.wait()
            hold.go.set()
            assert await asking == TOTAL
        await until(lambda: len(running.audit(0)) == 3)
        assert sorted(entry["event"] for entry in running.audit(0)) == ["failed", "released", "started"]


async def test_cancelling_stops_the_work_and_frees_the_streams():
    async with staged() as running:
        for _ in range(MAX_REQUESTS + 1):
            hold = Hold(running.workers[2])
            (await hold.ask(running.federation)).cancel()
            await hold.stopped.wait()
        await until(lambda: all(len(running.audit(rank)) > MAX_REQUESTS for rank in range(3)))
        assert "released" not in {entry["event"] for rank in range(3) for entry in running.audit(rank)}
        assert running.audit(2)[1]["reason"] == "the analyst cancelled the request"
        assert await running.data.sum() == TOTAL


async def test_a_long_request_blocks_no_short_one_of_any_analyst():
    async with staged() as running, AsyncExitStack() as stack:
        hold = Hold(running.workers[0])
        asking = await hold.ask(running.federation)
        others = [
            await stack.enter_async_context(unpooled.connect(server_address=running.address)) for _ in "ab"
        ]
        datasets = [running.data, *[await other.dataset("data") for other in others]]
        assert (
            await asyncio.gather(*(data.sum() for data in datasets * MAX_REQUESTS))
            == [TOTAL] * 3 * MAX_REQUESTS
        )
        assert not asking.done()
        hold.go.set()
        assert await asking == TOTAL


async def test_requests_of_many_rounds_interleave():
    async with staged() as running:
        asked = [running.data.describe(nominal="c1") for _ in range(MAX_REQUESTS)]
        first, *others = (answer.to_dict() for answer in await asyncio.gather(*asked))
        assert first["rows"] == 9 and all(other == first for other in others)


async def test_work_that_cannot_be_stopped_does_not_keep_a_worker_from_returning():
    async with staged() as running:
        reached, go = threading.Event(), threading.Event()
        running.workers[0].sources["slow"].current = lambda _: reached.set() or go.wait(120)
        asking = asyncio.create_task((await running.federation.dataset("slow")).sum())
        try:
            await until(reached.is_set)
            running.cable.reset()
            with pytest.raises(PeerError):
                await asking
            assert await running.data.sum() == TOTAL
        finally:
            go.set()


async def test_a_stopping_worker_finishes_its_request_and_takes_no_other(monkeypatch):
    monkeypatch.setattr("unpooled_worker.service.worker.DRAIN_SECONDS", 120)
    async with staged() as running:
        hold = Hold(running.workers[1])
        asking = await hold.ask(running.federation)
        stopping = asyncio.create_task(running.stop(1))
        await until_present(running.federation, ["p0", None, "p2"])
        later = asyncio.create_task(running.data.sum())
        hold.go.set()
        assert await asking == TOTAL
        await stopping
        assert not later.done()
        await running.start(1)
        assert await later == TOTAL


async def test_a_stopping_worker_gives_up_on_a_long_request(monkeypatch):
    monkeypatch.setattr("unpooled_worker.service.worker.DRAIN_SECONDS", 0.05)
    async with staged() as running:
        asking = await Hold(running.workers[1]).ask(running.federation)
        await running.stop(1)
        with pytest.raises(PeerError, match=r"p1 \(rank 1\)"):
            await asking


async def test_a_stopping_tracker_finishes_its_request_and_leaves_new_ones_to_the_next(monkeypatch):
    monkeypatch.setattr("unpooled_tracker.server.DRAIN_SECONDS", 120)
    async with staged() as running, AsyncExitStack() as first:
        running.cable.target = str(await first.enter_async_context(another_tracker()))
        running.cable.reset()
        async with unpooled.connect(server_address=running.cable.address) as federation:
            hold, data = Hold(running.workers[1]), await federation.dataset("data")
            asking = await hold.ask(federation)
            running.cable.target = running.address
            stopping = asyncio.create_task(first.aclose())
            later = asyncio.create_task(data.sum())
            await federation.status()
            hold.go.set()
            await stopping
            assert [await asking, await later] == [TOTAL, TOTAL]
        assert [entry["event"] for entry in running.audit(1)] == ["started", "released", "released"]


async def test_an_absent_party_is_named_and_nothing_is_answered_without_it():
    async with staged() as running:
        await running.stop(2)
        running.federation._settings = running.federation._settings.model_copy(update={"timeout": 0.1})
        with pytest.raises(DeadlineError, match=r"missing: p2 \(rank 2\)"):
            await running.data.sum()


async def test_requests_that_wait_for_a_dead_tracker_share_one_attempt():
    async with (
        staged() as running,
        cable(running.address) as line,
        unpooled.connect(server_address=line.address, retry=1) as federation,
    ):
        data = await federation.dataset("data")
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            line.target = f"127.0.0.1:{deaf.getsockname()[1]}"
            line.reset()
            errors = await asyncio.gather(*(data.sum() for _ in range(20)), return_exceptions=True)
        assert {type(error) for error in errors} == {LinkError}
        assert len(set(map(id, errors))) == 1
        line.target = running.address
        assert await data.sum() == TOTAL


@pytest.mark.parametrize("memory", ["kept", "lost"])
async def test_assigned_ranks_survive_a_restart_of_everything_in_another_order(memory):
    async with staged(split="columns") as running:
        await running.stop_all()
        running.settings = [settings.model_copy(update={"rank": None}) for settings in running.settings]
        for rank in range(3):
            await running.start(rank)
        sums = list(np.hstack(SHARDS).sum(axis=0))
        assert list(await running.data.sum(axis=0)) == sums
        await running.stop_all()
        if memory == "lost":
            (running.folder / "p2.jsonl.rank").unlink()
        async with another_tracker() as address, unpooled.connect(server_address=address) as federation:
            running.cable.target = str(address)
            await running.start(2)
            await until_present(federation, [None, None, "p2"] if memory == "kept" else ["p2", None, None])
            await running.start(1)
            await running.start(0)
            assert await names(federation, wait=True) == ["p0", "p1", "p2"]
            assert list(await (await federation.dataset("data")).sum(axis=0)) == sums


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "'p0' is already connected"),
        ({"party": "other"}, "rank 0 is already taken"),
        ({"party": "other", "rank": None}, "all 3 ranks are taken"),
    ],
)
async def test_a_newcomer_does_not_displace_a_live_party(changes, message):
    async with staged() as running:
        settings = running.settings[0].model_copy(update={"audit_path": running.folder / "log"} | changes)
        async with worker(settings) as (_, task):
            with pytest.raises(MembershipError, match=message):
                await task
        assert await running.data.sum() == TOTAL


def test_what_a_party_can_claim():
    roster = Roster(3)
    assert roster.connect(None, None) == ("party0", 0)
    assert roster.claim(None, None, 0) == 0  # lent
    assert roster.claim("a", None, 7) is None  # from a larger federation
    assert roster.connect("a", roster.claim("a", None, 2)) == ("a", 2)
    assert roster.claim("b", None, 2) is None
    assert roster.connect("b", None) == ("b", 1)
    assert roster.claim(None, None, 0) is None  # all have met, so nothing is lent
    for rank in range(3):
        roster.leave(rank)
    assert [roster.claim(*party) for party in [("b", None, 2), (None, None, 0), (None, None, 1)]] == [
        1,
        0,
        None,
    ]
