"""A tracker that meddles with the parties' signed keys is found out."""

import asyncio
import secrets

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from identity_helpers import trial_federation

from unpooled import AccessError
from unpooled.exact.pool import MaskedPool, Offer
from unpooled.protocol.messages import Join, Signed
from unpooled.security.identity import Credentials
from unpooled.settings import ClientSettings
from unpooled.transport.collectives import BlockingGroup, Group

federation = pytest.fixture(trial_federation)


class Meddled(BlockingGroup):
    """Real rounds, but south's key passes through `meddle` on its way to north."""

    def __init__(self, group, meddle):
        super().__init__(group)
        self._meddle = meddle

    def allgather(self, data):
        parts = super().allgather(data)
        if self.rank == 0:
            parts[1] = self._meddle(Signed.model_validate_json(parts[1])).model_dump_json().encode()
        return parts


def credentials(federation, name):
    return Credentials.of(ClientSettings.load(**federation.settings(name)))


async def norths_sum(federation, meddle=lambda signed: signed, purpose="request"):
    task_id = secrets.token_hex()
    own = {name: credentials(federation, name) for name in ("north", "south")}

    async def party(rank, name):
        link = await federation.open(name, "Collect", Join(task_id=task_id))
        group = Meddled(Group(link, rank, 2, 5), meddle)
        try:
            return await asyncio.to_thread(
                lambda: MaskedPool(group, purpose, own[name]).sum(np.array([rank + 1])).tolist()
            )
        finally:
            link.pipe.close()

    north, _ = await asyncio.gather(party(0, "north"), party(1, "south"), return_exceptions=True)
    if isinstance(north, Exception):
        raise north
    return north


def with_another_key(signed):
    key = X25519PrivateKey.generate().public_key().public_bytes_raw()
    return Offer.model_validate_json(signed.text).model_copy(update={"key": key}).model_dump_json()


@pytest.mark.parametrize(
    ("signer", "message"),
    [
        ("nobody", "is not signed"),
        ("old signature", "false signature"),
        ("north", "does not hold that rank"),
        ("analyst", "does not hold that rank"),
        ("impostor", "authority did not issue"),
    ],
)
async def test_a_swapped_key_is_refused(federation, signer, message):
    await federation.start()
    federation.outsider("impostor", credentials(federation, "south").member.subject())

    def swap(signed):
        text = with_another_key(signed)
        if signer == "nobody":
            return Signed(text=text)
        if signer == "old signature":
            return signed.model_copy(update={"text": text})
        return credentials(federation, signer).sign(text)

    with pytest.raises(AccessError, match=message):
        await norths_sum(federation, swap)


@pytest.mark.parametrize(("purpose", "message"), [("request", "replayed"), ("another", "another request")])
async def test_a_replayed_key_is_refused(federation, purpose, message):
    await federation.start()
    recorded = []
    assert await norths_sum(federation, lambda signed: recorded.append(signed) or signed) == [3]
    with pytest.raises(AccessError, match=message):
        await norths_sum(federation, lambda _: recorded[0], purpose)


async def test_a_party_refuses_a_revoked_peer_that_the_tracker_lets_in(federation):
    await federation.start()
    federation.revoke("south", tell=["north"])
    with pytest.raises(AccessError, match="'south' is revoked"):
        await norths_sum(federation)
