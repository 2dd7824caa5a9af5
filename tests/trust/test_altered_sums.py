"""A sum that is altered between the tracker and the parties is refused, whichever bits change."""

import numpy as np
import pytest

from cluster import TRUSTING, cluster
from unpooled import AccessError
from unpooled.security.fingerprints import FINGERPRINT_WORDS, adds_up, fingerprint
from unpooled.transport.collectives import BlockingGroup


@pytest.mark.parametrize("world_size", [1, 3, 1024])
@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "i8"])
def test_fingerprints_accept_the_sum_and_no_neighbour_of_it(dtype, world_size):
    chance, limits = np.random.default_rng(world_size), np.iinfo(dtype)
    for size in (0, 1, 2, 37):
        key = chance.bytes(32)
        share = limits.min // world_size, limits.max // world_size
        parts = chance.integers(*share, (world_size, size), dtype, endpoint=True)
        prints = sum(fingerprint(key, part, rank, world_size) for rank, part in enumerate(parts))
        total = parts.sum(axis=0, dtype=dtype)
        assert adds_up(key, total, prints, world_size)
        for bit in range(8 * total.nbytes):
            altered = total.copy()
            altered.view(np.uint8)[bit // 8] ^= 1 << bit % 8
            assert not adds_up(key, altered, prints, world_size)


def test_the_check_has_the_stated_slack_and_whoever_has_its_key_can_pass_it():
    key, parts = bytes(range(32)), np.arange(12).reshape(3, 4)
    prints = sum(fingerprint(key, part, rank, 3) for rank, part in enumerate(parts))
    total, slack = parts.sum(axis=0), 3 << 25
    for word in np.eye(2, dtype=np.uint64):
        assert not adds_up(key, total, prints + word * np.uint64(slack + 64), 3)
        assert not adds_up(key, total, prints - word * np.uint64(2 * slack), 3)
    assert not adds_up(key, total + 11, prints, 3)
    assert adds_up(key, total + 11, fingerprint(key, total + 11, 0, 1), 3)


@pytest.mark.parametrize("shift", [11, 1 << 63])
async def test_no_round_of_a_request_can_be_altered(monkeypatch, shift):
    table = np.random.default_rng(0).normal(size=(90, 3))
    table[5:, 0] = np.nan  # 11 more in its count would release its mean
    table[:, 1] = table[:, 1] > 0
    honest, turns, target = BlockingGroup.allreduce, {}, None

    def altered(group, *arguments):
        total = honest(group, *arguments)
        if len(total) > FINGERPRINT_WORDS:  # a table may be empty
            turns[group] = turns.get(group, -1) + 1
            if turns[group] == target:
                total[:1] += np.uint64(shift)
        return total

    async with cluster(np.split(table, 3), policy=TRUSTING) as running:
        clean = (await running.data.describe()).to_dict()
        assert clean["columns"]["c1"]["mean"] is None
        monkeypatch.setattr(BlockingGroup, "allreduce", altered)
        assert (await running.data.describe()).to_dict() == clean
        last = max(turns.values())
        assert last > 8
        for target in range(last + 1):  # noqa: B007
            with pytest.raises(AccessError, match="altered"):
                await running.data.describe()
        target = None
        assert (await running.data.describe()).to_dict() == clean
