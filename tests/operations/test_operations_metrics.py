import asyncio
import re
import socket
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from staging import Hold, staged, until

import unpooled
from harness import free_port
from unpooled.settings import Address
from unpooled_tracker.server import tracker
from unpooled_tracker.settings import TrackerSettings


def scrape(address):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{address}/metrics"
    ) as page:
        families = text_string_to_metric_families(page.read().decode())
    return {" ".join([s.name, *s.labels.values()]): s.value for family in families for s in family.samples}


async def test_metrics_follow_the_requests_and_the_parties():
    central, own = Address("127.0.0.1", free_port()), Address("127.0.0.1", free_port())
    settings = TrackerSettings.load(server_address="127.0.0.1:0", world_size=3, metrics_address=central)
    async with (
        staged() as running,
        tracker(settings) as address,
        unpooled.connect(server_address=address) as f,
    ):
        await running.stop(0)
        running.cable.target = str(address)
        running.cable.reset()
        await running.start(0, metrics_address=own)
        hold = Hold(running.workers[0])
        asking = await hold.ask(f)
        assert scrape(central)["unpooled_requests_running"] == scrape(own)["unpooled_requests_running"] == 1
        assert (scrape(central)["unpooled_parties_connected"], scrape(own)["unpooled_connected"]) == (3, 1)
        hold.go.set()
        await asking
        data = await f.dataset("data")
        with pytest.raises(unpooled.UnpooledError) as refusal:
            await data.sum(columns="absent")
        await running.stop(1)
        waiting = asyncio.create_task(data.sum())
        await until(lambda: scrape(central)["unpooled_requests_waiting"] == 1)
        waiting.cancel()
        await until(lambda: "unpooled_request_seconds_count cancelled" in scrape(central))

        seen = scrape(central)
        counts = {k.split()[1]: v for k, v in seen.items() if k.startswith("unpooled_request_seconds_count")}
        assert counts == {"answered": 1, refusal.typename: 1, "cancelled": 1}
        assert (seen["unpooled_parties_connected"], seen["unpooled_requests_running"]) == (2, 0)
        assert seen["unpooled_call_bytes_total worker"] > seen["unpooled_calls_total worker"] > 0
        assert scrape(own)["unpooled_request_seconds_count released"] == 1

        names = {re.sub(r"(_created|_count|_sum|_bucket|_total)?( .*)?$", "", k) for k in seen | scrape(own)}
        page = (Path(__file__).parents[2] / "docs/operations.md").read_text("utf-8")
        documented = set(re.findall(r"^\| `(unpooled_\w+?)(?:_total)?`", page, re.M))
        assert {name for name in names if name.startswith("unpooled")} == documented

        running.cable.target = "127.0.0.1:0"
        running.cable.reset()
        await until(lambda: scrape(own)["unpooled_connected"] == 0)


async def test_a_taken_metrics_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = Address(*taken.getsockname())
        settings = TrackerSettings.load(server_address="127.0.0.1:0", world_size=1, metrics_address=address)
        with pytest.raises(unpooled.SettingsError, match="FEDERATED_METRICS_ADDRESS"):
            async with tracker(settings):
                pass
