import asyncio
import base64
import shutil
from pathlib import Path

import numpy as np
import pytest
from identity_helpers import trial_federation

import unpooled
from unpooled import AccessError, LinkError, SettingsError
from unpooled.protocol.messages import Answer, Ask, AskStatus, Hello, Join, Signed, Status, Welcome
from unpooled.security import certificates
from unpooled.security.identity import Member
from unpooled.settings import ClientSettings
from unpooled_tracker.settings import TrackerSettings

federation = pytest.fixture(trial_federation)

CALLS = {
    "Connect": (Hello(version="1", datasets=[]), Welcome),
    "Collect": (Join(), Welcome),
    "Status": (AskStatus(), Status),
    "Ask": (Ask(request=Signed(text="{}")), Answer),
}


async def pooled_sum(federation, names, **more):
    async def rank(name):
        async with unpooled.communicator(**federation.settings(name, **more)) as comm:
            return int(await comm.allreduce(np.array(comm.rank + 1)))

    return await asyncio.gather(*map(rank, names))


async def test_an_unknown_or_expired_certificate_is_refused(federation):
    federation.outsider("unknown", Member("north", "party", 0).subject())
    federation.enrol("expired", "analyst", expired=True)
    await federation.start()
    for name in ("unknown", "expired"):
        with pytest.raises(AccessError, match="unknown or expired"):
            await federation.status(name)
    assert (await federation.status("north")).world_size == 2


async def test_revocation_cuts_off_one_member_and_no_other(federation):
    await federation.start()
    north, south = await federation.connect("north"), await federation.connect("south")
    crl = Path(federation.files["tracker"]["crl_path"])
    older = crl.read_bytes()
    federation.revoke("north")
    with pytest.raises(AccessError, match="'north' is revoked"):
        await federation.connect("north")
    crl.write_bytes(older)
    await asyncio.wait_for(north.pipe.connection.lost, 10)
    assert await south.pipe.connection.alive()
    federation.enrol("heir", "party", rank=0)
    await federation.connect("heir")
    assert [party.name for party in (await federation.status("analyst")).parties] == ["heir", "south"]


async def test_renewal_changes_one_member_and_revocation_takes_both_its_certificates(federation, tmp_path):
    await federation.start()
    others = {path: path.read_bytes() for path in federation.folder.glob("[!a]*/*")}
    certificates.request(tmp_path / "fresh", "anything")
    federation.authority.renew("north", tmp_path / "fresh", request_path=tmp_path / "fresh" / "request.pem")
    federation.files["fresh"] = certificates.member_settings(tmp_path / "fresh")
    assert {path: path.read_bytes() for path in others} == others
    for name in ("north", "fresh"):
        assert await pooled_sum(federation, [name, "south"]) == [3, 3]
    federation.revoke("north")
    for name in ("north", "fresh"):
        with pytest.raises(AccessError, match="revoked"):
            await federation.status(name)


async def test_a_revocation_list_that_is_not_the_authoritys_lets_nobody_in(federation, tmp_path):
    await federation.start()
    foreign = certificates.Authority.create(tmp_path / "foreign", "trial")
    shutil.copy(foreign.folder / "revoked.pem", federation.files["tracker"]["crl_path"])
    with pytest.raises(SettingsError, match=r"FEDERATED_CRL_PATH.*did not sign it"):
        await federation.status("analyst")


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("analyst", "Collect"),
        ("analyst", "Connect"),
        ("north", "Ask"),
        *((name, method) for name in ("shared", "forged") for method in ("Connect", "Status", "Ask")),
        *(("tracker as client", method) for method in CALLS),
    ],
)
async def test_a_role_allows_only_its_own_calls(federation, name, method):
    federation.outsider("forged", Member("north", "party", 0).subject(), federation.outsider("shared"))
    federation.trust_at_tracker("shared")
    own = federation.files["tracker"]
    federation.files["tracker as client"] = federation.files["north"] | {
        "client_cert_path": own["server_cert_path"],
        "client_key_path": own["server_key_path"],
    }
    await federation.start()
    with pytest.raises(AccessError, match="may not"):
        await federation.open(name, method, *CALLS[method])


async def test_a_trusted_certificate_with_no_role_gets_plain_collectives(federation):
    federation.outsider("shared")
    federation.trust_at_tracker("shared")
    await federation.start()
    assert await pooled_sum(federation, ["shared", "shared"]) == [3, 3]


async def test_a_party_cannot_take_anothers_name_or_rank(federation):
    await federation.start()
    with pytest.raises(AccessError, match="may not take the name 'south'"):
        await federation.connect("north", party="south")
    with pytest.raises(AccessError, match="may not take rank 1"):
        await federation.connect("north", rank=1)
    with pytest.raises(AccessError, match="may not take rank 1"):
        await federation.open("north", "Collect", Join(rank=1))
    await federation.connect("south")
    assert [party.name for party in (await federation.status("north")).parties] == [None, "south"]


async def test_a_member_named_like_the_host_cannot_pose_as_the_tracker(federation):
    federation.enrol("localhost", "analyst")
    federation.pose_as_tracker("localhost")
    await federation.start()
    with pytest.raises(AccessError, match="certificate purpose"):
        await federation.dial("north", server_address=f"localhost:{federation.address.port}")


async def test_a_client_refuses_a_revoked_tracker(federation):
    await federation.start()
    federation.revoke("tracker", tell=["north"])
    with pytest.raises(AccessError, match="the tracker is revoked"):
        await federation.dial("north")


async def test_a_tracker_with_tls_refuses_plaintext(federation):
    await federation.start()
    with pytest.raises(LinkError, match="does it need TLS"):
        await federation.dial(None)


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "192.0.2.1", "tracker.example", "localhost.example"])
@pytest.mark.parametrize(("model", "more"), [(ClientSettings, {}), (TrackerSettings, {"world_size": 2})])
def test_plaintext_beyond_loopback_needs_saying(model, more, host):
    with pytest.raises(SettingsError, match="FEDERATED_ALLOW_PLAINTEXT"):
        model.load(server_address=f"{host}:9091", **more)
    assert not model.load(server_address=f"{host}:9091", allow_plaintext=True, **more).uses_tls


@pytest.mark.parametrize(
    ("model", "name", "more"),
    [(ClientSettings, "north", {}), (TrackerSettings, "tracker", {"world_size": 2})],
)
def test_partial_tls_is_refused(federation, model, name, more):
    files = federation.files[name]
    more = more | {"server_address": "localhost:9091", "allow_plaintext": True}
    for setting in files:
        with pytest.raises(SettingsError, match="only partly"):
            model.load(**more, **{setting: files[setting]})
        if setting != "crl_path":
            with pytest.raises(SettingsError, match=f"set FEDERATED_{setting.upper()} too"):
                model.load(**more, **files | {setting: None})


async def test_ranks_dial_through_a_proxy(federation, monkeypatch):
    await federation.start()
    address, asked = await federation.proxy(login=base64.b64encode(b"it:p@ss").decode())
    monkeypatch.setenv("HTTPS_PROXY", f"http://it:p%40ss@{address}")
    # Only the proxy leads from this address to the tracker.
    target = federation.closed_port()
    assert await pooled_sum(federation, ["north", "south"], server_address=target) == [3, 3]
    assert asked == [f"CONNECT {target} HTTP/1.1"] * 2
    with pytest.raises(AccessError, match="407") as refused:
        await federation.dial("north", proxy=f"http://it:secret@{address}")
    assert "secret" not in str(refused.value)
    await federation.dial("north", proxy="none")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    await federation.dial("north")
    assert len(asked) == 3
