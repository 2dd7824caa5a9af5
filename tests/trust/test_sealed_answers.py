"""Whatever the tracker does to an answer, the analyst gets the parties' own or an error."""

import numpy as np
import pytest

from cluster import cluster
from unpooled import AccessError
from unpooled.protocol.messages import Part
from unpooled.security import envelopes
from unpooled.security.certificates import trial
from unpooled.security.identity import Credentials
from unpooled.settings import ClientSettings
from unpooled_tracker.relay import _Relayed


@pytest.fixture
def alter(monkeypatch):
    """Has the tracker pass the parties' envelopes through a function."""
    compute = _Relayed.compute

    def install(change):
        async def altered(self):
            sent = change([bytes(chunk) for _, chunk in await compute(self)])
            return [(Part(size=len(part)), memoryview(part)) for part in sent]

        monkeypatch.setattr(_Relayed, "compute", altered)

    return install


def flipped(part, at):
    return part[:at] + bytes([part[at] ^ 1]) + part[at:][1:]


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("split", ["rows", "columns"])
async def test_an_altered_swapped_or_replayed_answer_is_refused(alter, tls, split):
    shards, earlier = np.split(np.arange(9.0).reshape(3, 3), 3, axis=int(split == "columns")), []
    async with cluster(shards, tls=tls, split=split) as running:
        alter(lambda parts: earlier.extend(parts) or parts)
        assert (await running.data.sum(0)).tolist() == [9, 12, 15]
        for change in (
            lambda parts: [flipped(parts[0], -20), *parts[1:]],
            lambda parts: [*parts[:2], flipped(parts[2], 3)],
            lambda parts: [parts[0][:-1], *parts[1:]],
            lambda parts: parts[::-1],
            lambda parts: [parts[0], parts[1], parts[1]],
            lambda parts: [parts[0], parts[1], b""],
            lambda parts: earlier,
            lambda parts: [earlier[0], *parts[1:]],
        ):
            alter(change)
            with pytest.raises(AccessError, match="altered"):
                await running.data.sum(0)


def test_only_every_partys_signature_on_the_same_reply_will_do(tmp_path):
    key, reply, names = envelopes.Recipient(), memoryview(b"a reply"), ["p0", "p1", "p2"]
    members = trial(tmp_path, names)
    analyst, *parties = (
        Credentials.of(ClientSettings.load(server_address="127.0.0.1:1", **members[name]))
        for name in ["analyst", *names]
    )

    def envelope(rank, signer, said=reply, sent=None):
        statement = envelopes.Statement(
            question=envelopes.digest(b"asked"), parties=names, rank=rank, reply=envelopes.digest(said)
        )
        content = [sent or said] if rank == 0 else []
        return envelopes.seal(statement, content, key.public_key, signer)

    honest, other = [envelope(rank, signer) for rank, signer in enumerate(parties)], memoryview(b"another")
    answer = envelopes.open_answer(honest, key, "asked", analyst)
    assert (answer.parties, answer.replies) == (names, [reply])
    for forged in (
        honest[:2],
        [*honest[:2], envelope(2, None)],
        [*honest[:2], envelope(2, analyst)],
        [*honest[:2], envelope(2, parties[1])],
        [envelope(0, parties[0], other), *honest[1:]],
        [envelope(0, parties[0], sent=other), *honest[1:]],
    ):
        with pytest.raises(AccessError):
            envelopes.open_answer(forged, key, "asked", analyst)
