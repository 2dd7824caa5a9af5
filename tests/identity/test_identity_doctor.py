import asyncio
import json

import pytest
from identity_helpers import command, trial_federation

from unpooled import DeadlineError, LinkError
from unpooled.client.diagnosis import examine
from unpooled.security import certificates
from unpooled.transport.status import ask_status
from unpooled_tracker import parties
from unpooled_tracker.probe import probe
from unpooled_tracker.settings import TrackerSettings

federation = pytest.fixture(trial_federation)

STEPS = ["settings", "name", "connection", "TLS", "identity", "protocol", "data"]


async def findings(federation, name, **more):
    return [finding async for finding in examine(**federation.settings(name, **more))]


async def fails(federation, name, step, *phrases, **more):
    *passed, last = await findings(federation, name, **more)
    assert (last.verdict, last.step) == ("FAIL", step), last
    assert [finding.step for finding in passed] == STEPS[: STEPS.index(step)]
    assert all(phrase in f"{last.text} {last.fix}" for phrase in phrases), last


async def test_a_party_before_and_after_its_worker_starts(federation, tmp_path):
    (tmp_path / "a.csv").write_text("age,sex\n50,f\n61,m\n47,f\n")
    await federation.start()
    data = f"heart={tmp_path / 'a.csv'},copy={tmp_path / 'a.csv'}"
    code, output = await command("doctor", settings=federation.settings("north", data=data))
    assert code == 0, output
    assert [line.split()[:2] for line in output.splitlines() if line[0] != " "] == [["ok", s] for s in STEPS]
    assert " ".join(output.split()).endswith("heart has 3 rows and 2 columns; copy has 3 rows and 2 columns")
    worker = await federation.connect("north")
    assert [finding.verdict for finding in await findings(federation, "north")] == ["ok"] * 6 + ["skip"]
    assert await worker.pipe.connection.alive()


async def test_a_failure_exits_with_a_fix(federation):
    code, output = await command("doctor")
    assert code == 1
    assert output.startswith("FAIL  settings    FEDERATED_SERVER_ADDRESS: is not set\n      to fix  ")


async def test_settings(federation):
    await federation.start()
    await fails(federation, "north", "settings", "only partly", client_key_path=None)
    other_key = federation.files["south"]["client_key_path"]
    await fails(federation, "north", "settings", "FEDERATED_CLIENT_KEY_PATH", client_key_path=other_key)
    await fails(federation, "north", "settings", "FEDERATED_CRL_PATH", crl_path=other_key)


async def test_name(federation):
    await federation.start()
    # An empty label fails before any resolver is asked.
    more = {"server_address": "tracker.example:1", "proxy": "http://it:secret@proxy..example:3128"}
    await fails(federation, "north", "name", "cannot look up proxy..example", "HTTPS_PROXY", **more)
    assert "secret" not in str(await findings(federation, "north", **more))


async def test_connection(federation):
    await federation.start()
    await fails(federation, "north", "connection", "firewalls", server_address=federation.closed_port())
    locked, _ = await federation.proxy(login="unknown")
    await fails(federation, "north", "connection", "407", "login", proxy=locked)
    proxy, _ = await federation.proxy()
    found = await findings(federation, "north", proxy=proxy, server_address=federation.closed_port())
    assert [finding.verdict for finding in found[:6]] == ["ok"] * 6


async def test_tls(federation, tmp_path):
    await federation.start(None)
    await fails(federation, "north", "TLS", "runs without TLS")
    federation.enrol("elsewhere", "tracker", hosts=["tracker.example"])
    await federation.start("elsewhere")
    await fails(federation, "north", "TLS", "mismatch", "--host")
    federation.enrol("lapsed", "tracker", hosts=["127.0.0.1"], expired=True)
    await federation.start("lapsed")
    await fails(federation, "north", "TLS", "expired", "renew")
    await federation.start()
    await fails(federation, None, "TLS", "needs TLS")
    federation.files["foreign"] = certificates.trial(tmp_path / "foreign", ["north"])["north"]
    await fails(federation, "foreign", "TLS", "FEDERATED_SERVER_CERT_PATH")
    federation.revoke("tracker", tell=["south"])
    await fails(federation, "south", "TLS", "the tracker is revoked")
    federation.pose_as_tracker("north")
    await federation.start()
    await fails(federation, "north", "TLS", "refused")


async def test_identity(federation):
    federation.outsider("unknown")
    federation.enrol("lapsed", "analyst", expired=True)
    federation.revoke("south")
    await federation.start()
    await fails(federation, "unknown", "identity", "does not trust")
    await fails(federation, "lapsed", "identity", "has expired", "certs renew")
    await fails(federation, "south", "identity", "'south' is revoked")
    await fails(federation, "north", "identity", "Unset FEDERATED_RANK", rank=1)
    await fails(federation, "north", "identity", "Unset FEDERATED_PARTY", party="south")
    await fails(federation, "north", "identity", "world size is 2, not 3", world_size=3)
    (federation.folder / "tracker" / "revoked.pem").unlink()
    await fails(federation, "north", "identity", "the tracker fails", "FEDERATED_CRL_PATH", "operator")


async def test_what_does_not_apply_is_skipped(federation):
    federation.outsider("shared")
    federation.trust_at_tracker("shared")
    await federation.start()
    assert [finding.verdict for finding in await findings(federation, "shared")] == ["ok"] * 6 + ["skip"]
    await federation.start(None, world_size=1)
    await federation.connect(None, party="north")
    skipped = {finding.step: finding.verdict for finding in await findings(federation, None)}
    assert skipped == dict.fromkeys(STEPS, "ok") | {"TLS": "skip", "identity": "skip"}
    await fails(federation, None, "identity", "'north' is connected with rank 0", party="south", rank=0)


async def test_protocol(federation, monkeypatch):
    status = parties.Status
    monkeypatch.setattr(parties, "Status", lambda **fields: status(**fields, protocol=99))
    await federation.start()
    await fails(federation, "north", "protocol", "protocol 99", "same version")


async def test_data_at_a_party(federation, tmp_path):
    await federation.start()
    (tmp_path / "ragged.csv").write_text("a,b\n1,2\n3,4\n5,6,7\n8,9\n")
    await fails(federation, "north", "data", "ragged.csv", "line 4", data=f"heart={tmp_path / 'ragged.csv'}")
    await fails(federation, "north", "data", "absent.csv", data=f"heart={tmp_path / 'absent.csv'}")
    await fails(federation, "north", "data", "FEDERATED_DATA", data="heart.csv")


async def test_data_for_an_analyst(federation):
    await federation.start()
    await federation.connect("north", datasets=["heart", "lung"])
    await fails(federation, "analyst", "data", "not connected: rank 1")
    await federation.connect("south")
    await fails(federation, "analyst", "data", "'lung' is not served by south")


async def test_status(federation):
    await federation.start()
    datasets = [letter * 64 for letter in "xyz"]
    await federation.connect("south", version="[red]\x1b[2J", datasets=datasets)
    settings = federation.settings("analyst")
    (code, table), (_, text) = await asyncio.gather(
        command("status", settings=settings), command("status", "--format", "json", settings=settings)
    )
    assert code == 0
    assert "1 of 2 parties connected" in table
    assert "[red]\\x1b[2J" in table
    assert max(map(len, table.splitlines())) <= 80
    assert table.count("z") == 64
    absent, south = json.loads(text)["parties"]
    assert (absent["connected"], south["name"], south["datasets"]) == (False, "south", datasets)
    assert 0 < south["round_trip_ms"] < 5000


async def test_status_can_wait_for_every_party(federation):
    await federation.start()
    await federation.connect("north")
    line, told = await federation.dial("analyst"), asyncio.Queue()
    with pytest.raises(DeadlineError, match="missing: rank 1"):
        await ask_status(line, wait=True, timeout=0.05)
    waiting = asyncio.create_task(ask_status(line, wait=True, timeout=60, progress=told.put_nowait))
    assert (await told.get()).text == "waiting for rank 1"
    await federation.connect("south")
    assert [party.name for party in (await asyncio.wait_for(waiting, 5)).parties] == ["north", "south"]


@pytest.mark.parametrize("holder", ["elsewhere", None])
async def test_the_tracker_checks_its_own_health(federation, holder):
    federation.enrol("elsewhere", "tracker", hosts=["tracker.example"])
    await federation.start(holder)
    own = {"world_size": 2, "allow_plaintext": True, **federation.files.get(holder, {})}
    assert await command("health", settings=own | {"server_address": federation.address}) == (0, "")
    with pytest.raises(LinkError, match="not serving"):
        await probe(TrackerSettings.load(**own, server_address=federation.closed_port()))


async def test_a_tracker_whose_certificate_is_revoked_is_not_healthy(federation):
    await federation.start()
    own = TrackerSettings.load(world_size=2, server_address=federation.address, **federation.files["tracker"])
    await probe(own)
    federation.revoke("tracker")
    with pytest.raises(LinkError, match="own certificate is revoked"):
        await probe(own)
