"""Settings, dialling and membership."""

import asyncio
import itertools
import socket

import pytest
from collective_helpers import certificates, cuttable, each, failures, joined, served

import harness
import unpooled
from unpooled import AccessError, LimitError, LinkError, MembershipError, SettingsError
from unpooled.transport.dial import backoff
from unpooled_tracker import collect


async def join(settings, **more):
    async with unpooled.communicator(**settings | more) as comm:
        return comm.rank


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"world_size": 0}, "WORLD_SIZE"),
        ({"world_size": 3, "rank": 3}, "RANK"),
        ({"rank": -1}, "RANK"),
        ({"server_address": None}, "SERVER_ADDRESS"),
        ({"server_address": "localhost"}, "SERVER_ADDRESS"),
        ({"server_address": "localhost:99999"}, "SERVER_ADDRESS"),
        ({"server_cert_path": __file__}, "CLIENT_KEY_PATH"),
        (dict.fromkeys(["server_cert_path", "client_cert_path", "client_key_path"], __file__), "SERVER_CERT"),
        ({"timeout": 0}, "TIMEOUT"),
    ],
)
async def test_a_bad_setting_is_named_before_any_connection(settings, name):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with pytest.raises(SettingsError, match=f"FEDERATED_{name}"):
            await join({"server_address": f"127.0.0.1:{listener.getsockname()[1]}"}, **settings)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


async def test_variables_are_read_and_keywords_win(monkeypatch):
    async with served() as settings:
        monkeypatch.setenv("FEDERATED_SERVER_ADDRESS", settings["server_address"])
        monkeypatch.setenv("FEDERATED_RANK", "2")
        assert [await join({}), await join({}, rank=0)] == [2, 0]


async def test_ranks_are_assigned_or_refused():
    async with served() as settings, joined(settings, [1]) as first:
        await failures([join(settings, rank=1)], MembershipError, "rank 1 is already taken")
        await failures([join(settings, rank=3)], MembershipError, "world size of 3")
        await failures([join(settings, world_size=4)], MembershipError, "world size is 3, not 4")
        async with joined(settings, [None, None]) as rest:
            assert [(comm.rank, comm.world_size) for comm in rest] == [(0, 3), (2, 3)]
            await failures([join(settings)], MembershipError, "all 3 ranks are taken")
            assert await each(first + rest, lambda comm: comm.allreduce(1)) == [3] * 3


async def test_the_number_of_runs_is_bounded(monkeypatch):
    monkeypatch.setattr(collect, "MAX_RUNS", 1)
    async with served() as settings:
        async with joined(settings, [0]):
            await failures([join(settings, task_id="other")], LimitError, "limit of 1 runs")
        await join(settings, task_id="other")


async def test_a_rank_waits_for_a_tracker_that_starts_later():
    tried = asyncio.Event()

    def hang_up(_, writer):
        writer.close()
        tried.set()

    async with await asyncio.start_server(hang_up, "127.0.0.1", 0) as early:
        port = early.sockets[0].getsockname()[1]
        rank = asyncio.create_task(join({"server_address": f"127.0.0.1:{port}"}))
        await tried.wait()
    async with served(port=port):
        assert await rank == 0


async def test_dialling_gives_up():
    settings = {"server_address": f"127.0.0.1:{harness.free_port()}"}
    await failures([join(settings, retry=3)], LinkError, settings["server_address"], "3 attempts")
    await failures([join(settings, timeout=0.2)], LinkError, "cannot reach")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(join(settings), 0.05)
    async with served() as settings, cuttable(settings) as (relayed, cut):
        cut.set()
        await failures([join(relayed, timeout=1)], LinkError, "no answer")


def test_pauses_grow_to_a_bound():
    pauses = list(itertools.islice(backoff(), 30))
    assert pauses[:8] == sorted(pauses[:8])
    assert pauses[0] < 0.1 and 1 < pauses[-1] <= 3


async def test_tls_refuses_strangers_at_both_ends():
    other = certificates("stranger")
    async with served(tls=True) as settings, served() as plain:
        own = {name: other[name] for name in ("client_cert_path", "client_key_path")}
        await failures([join(settings, **own, retry=2)], AccessError, "FEDERATED_CLIENT_CERT_PATH")
        await failures([join(settings, server_cert_path=other["server_cert_path"])], AccessError, "TLS")
        await failures([join({"server_address": settings["server_address"]}, retry=2)], LinkError, "TLS")
        await failures([join(settings, **plain)], AccessError, "TLS")
        assert await join(settings) == 0


async def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SettingsError, match="cannot listen"):
        async with served(port=taken.getsockname()[1]):
            pass
