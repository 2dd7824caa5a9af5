import asyncio
from contextlib import asynccontextmanager, suppress

import numpy as np
import pandas as pd
import pytest

import unpooled
from cluster import TRUSTING, cluster
from unpooled.exact.pool import MaskedPool
from unpooled.security.masks import Masks


def parts():
    chance = np.random.default_rng(8)
    table = pd.DataFrame({"weight": chance.normal(70, 9, 333), "smoker": chance.integers(0, 2, 333)})
    table["ward"] = chance.choice(["cardiology", "neurology", "obstetrics"], 333, p=[0.6, 0.3, 0.1])
    table["name"] = [f"patient-{n}" for n in range(333)]
    table.loc[[5, 200], "ward"] = "isolation-room"
    return [table[:77], table[77:190], table[190:]]


class Wiretap:
    """A relay in front of the tracker that keeps every byte, both ways."""

    def __init__(self):
        self.streams = []

    @asynccontextmanager
    async def __call__(self, address):
        async def copy(reader, writer):
            self.streams.append(seen := bytearray())
            with suppress(OSError):
                while data := await reader.read(1 << 16):
                    seen += data
                    writer.write(data)
            writer.close()

        async def relay(reader, writer):
            far_reader, far_writer = await asyncio.open_connection(*address.split(":"))
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

        server = await asyncio.start_server(relay, "127.0.0.1")
        self.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield self.address
        server.close()


def windows(data, size, step=1):
    return {bytes(data[at : at + size]) for at in range(0, len(data) - size + 1, step)}


async def tapped_describe(monkeypatch):
    """The result, the tracker's bytes, every part and total before masking, and what was sent instead."""
    tap, plain, sent = Wiretap(), [], []
    add, hide = MaskedPool.sum, Masks.hide

    def noted(log, array):
        log.append(array.tobytes())
        return array

    with monkeypatch.context() as patch:
        patch.setattr(MaskedPool, "sum", lambda pool, part: noted(plain, add(pool, noted(plain, part))))
        patch.setattr(Masks, "hide", lambda *given: noted(sent, hide(*given)))
        async with (
            cluster(parts(), policy=TRUSTING, via=tap) as _,
            unpooled.connect(server_address=tap.address) as federation,
        ):
            described = await (await federation.dataset("data")).describe()
    return described, b"".join(tap.streams), plain, sent


def leaks(described, seen, plain):
    """What the tracker saw of the parties' numbers and labels, the released ones too."""
    released = {described["weight"][key] for key in ("mean", "std", "skewness")}
    weights = [part["weight"] for part in parts()]
    numbers = {*pd.concat(weights), *(w.sum() for w in weights), *(w.mean() for w in weights)} | released
    secrets = {
        "values": {np.float64(v).tobytes() for v in numbers}
        | {repr(float(v))[:12].encode() for v in numbers},
        "labels": {b"isolation", b"obstetrics", b"cardiology", b"patient-"},
        "sums": {w for array in plain for w in windows(array, 32, 8) if len(set(w)) > 4},
    }
    seen_windows = windows(seen, 32)
    return {
        kind
        for kind, items in secrets.items()
        if (items & seen_windows if kind == "sums" else any(item in seen for item in items))
    }


async def test_the_tracker_sees_neither_the_sums_nor_the_answer(monkeypatch):
    described, seen, plain, sent = await tapped_describe(monkeypatch)
    assert described["ward"]["levels"].keys() == {"cardiology", "neurology", "obstetrics"}
    assert sum(part[:16] in seen for part in sent) > 0.9 * len(sent)  # a frame's header may cut a few
    assert leaks(described, seen, plain) == set()
    # Counts are mostly zeros, and masked ones must not show even that.
    assert bytes(24) in b"".join(plain) and bytes(8) not in b"".join(sent)

    again, _, _, sent_again = await tapped_describe(monkeypatch)
    assert again["weight"]["mean"] == described["weight"]["mean"]
    assert not windows(b"".join(sent), 8, 8) & windows(b"".join(sent_again), 8, 8)

    monkeypatch.setattr("unpooled.security.masks._apply", lambda *_, **__: None)
    unmasked, seen, plain, _ = await tapped_describe(monkeypatch)
    assert unmasked["weight"]["mean"] == described["weight"]["mean"]
    assert "sums" in leaks(unmasked, seen, plain)  # so the search above can find a leak


def test_the_tracker_and_all_but_two_parties_learn_only_those_twos_sum():
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

    from unpooled.security.masks import _apply

    keys = [X25519PrivateKey.generate() for _ in range(3)]
    masks = [
        Masks(r, key, [k.public_key().public_bytes_raw() for k in keys], b"request")
        for r, key in enumerate(keys)
    ]
    values = [np.full(50, rank + 1, np.uint64) for rank in range(3)]
    sent = [mask.hide(part, bytes(32)) for mask, part in zip(masks, values, strict=True)]
    assert not (sum(sent)[:50] == 6).any()
    for rank in (1, 2):  # rank 0 takes off every mask that it knows
        _apply(masks[0]._pairs[rank][0], 0, sent[rank], subtract=False)
        assert not (sent[rank][:50] == rank + 1).any()
    assert ((sent[1] + sent[2])[:50] == 5).all()


@pytest.mark.parametrize("rows", [255, 256, 65535, 65536])
async def test_counts_do_not_overflow_their_width(rows):
    async with cluster(np.array_split(np.full(rows, 2.5), 2)) as running:
        assert (await running.data.describe())["c1"]["median"] == 2.5


@pytest.mark.parametrize("policy", [TRUSTING, "open"])
async def test_under_strict_the_size_of_a_search_does_not_show_that_a_value_is_alone(policy):
    distinct = np.random.default_rng(0).normal(100, 1, 603)
    tables = {"alone": distinct, "pairs": np.repeat(distinct, 2)[:603]}
    async with cluster(
        {name: np.split(table, 3) for name, table in tables.items()}, policy=policy
    ) as running:
        sizes = []
        for name, table in tables.items():
            data = await running.federation.dataset(name)
            await data.schema()
            # Rounding also seeks the neighbours, and the size of a round shows how close they lie.
            assert await data.quantile(0.5, waive="rounding") == np.median(table)
            sizes.append(running.federation.stats.pop("quantile").bytes)
    assert (abs(sizes[0] - sizes[1]) < 256) == (policy != "open")
