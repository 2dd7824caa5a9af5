"""Enrolment, an organisation's own authority, and networks that are not loopback's equal."""

import asyncio
import json
import re
import socket
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.x509 import ExtendedKeyUsageOID
from identity_helpers import PEM, Federation
from study_helpers import approved

from cluster import cluster
from unpooled import Study
from unpooled.cli.certs import certs
from unpooled.protocol.errors import AccessError, FinalRefusal, LinkError, SettingsError, UsageError
from unpooled.security import certificates
from unpooled.security.identity import Credentials, Trust
from unpooled.settings import ClientSettings
from unpooled.study.results import verify
from unpooled_tracker.access import Access
from unpooled_tracker.probe import probe
from unpooled_tracker.settings import TrackerSettings
from unpooled_worker.cli.pulse import pulse
from unpooled_worker.service.settings import WorkerSettings
from unpooled_worker.service.worker import worker

DER = serialization.Encoding.DER
NOW = datetime.now(UTC)


class Issued:
    """A certificate as an organisation makes them: RSA, with its own units and short serial numbers."""

    def __init__(self, subject, serial, issuer=None, purpose=None):
        self.key = rsa.generate_private_key(65537, 2048)
        self.name = x509.Name.from_rfc4514_string(subject, {"SERIAL": x509.NameOID.SERIAL_NUMBER})
        issuer, signs = issuer or self, purpose is None
        draft = (
            x509.CertificateBuilder(issuer.name, self.name, self.key.public_key(), serial)
            .not_valid_before(NOW - timedelta(1))
            .not_valid_after(NOW + timedelta(90))
            .add_extension(x509.BasicConstraints(signs, None), critical=True)
            .add_extension(x509.KeyUsage(True, *[False] * 4, signs, signs, False, False), critical=True)
        )
        if purpose:
            here = x509.IPAddress(ip_address("127.0.0.1"))
            draft = draft.add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
            draft = draft.add_extension(x509.SubjectAlternativeName([here]), critical=False)
        self.certificate = draft.sign(issuer.key, SHA256())
        self.pem, self.der = map(self.certificate.public_bytes, (PEM, DER))

    def revoking(self, *serials, days=7):
        revoked = [x509.RevokedCertificateBuilder(serial, NOW).build() for serial in serials]
        draft = x509.CertificateRevocationListBuilder(
            self.name, NOW - timedelta(9), NOW + timedelta(days), [], revoked
        )
        return draft.sign(self.key, SHA256())


@pytest.fixture(scope="module")
def organisation():
    root = Issued("CN=Root,O=Trust", 1)
    issuing = Issued("CN=Issuing,O=Trust", 2, root)
    client, server = ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.SERVER_AUTH
    return (
        root,
        issuing,
        {
            "tracker": Issued("CN=tracker,OU=IT,OU=unpooled tracker", 1, issuing, server),
            "analyst": Issued("CN=analyst,OU=unpooled analyst,OU=Research", 2, issuing, client),
            **{
                f"p{r}": Issued(f"SERIAL={r},CN=p{r},OU=Wards,OU=unpooled party", 3 + r, issuing, client)
                for r in range(3)
            },
        },
    )


def saved(folder, organisation):
    root, issuing, members = organisation
    for name, member in members.items():
        (folder / name).mkdir(parents=True)
        key = member.key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        (folder / name / "key.pem").write_bytes(key)
        (folder / name / "certificate.pem").write_bytes(member.pem + issuing.pem)
        (folder / name / "authority.pem").write_bytes(root.pem + issuing.pem)
        (folder / name / "revoked.pem").write_bytes(issuing.revoking().public_bytes(DER))
    return {name: certificates.member_settings(folder / name) for name in members}


async def test_an_organisations_authority_serves_a_federation(organisation, monkeypatch, tmp_path):
    monkeypatch.setattr("cluster.trial", lambda folder, _: saved(folder, organisation))
    table = np.random.default_rng(0).normal(size=(90, 2))
    async with cluster(np.split(table, 3), tls=True) as running:
        assert (await running.data.describe()).columns["c1"]["mean"] == pytest.approx(table[:, 0].mean())
        study = Study("Rows", "To verify")
        study.analysis("rows", "count", "data")
        await approved(running, study)
        (await running.federation.studies.run(study)).save(tmp_path)
        root, issuing, _ = organisation
        assert verify(tmp_path, root.pem + issuing.pem)[1]
        with pytest.raises(AccessError, match=r"^the results cannot be checked.*CN=Issuing.*intermediate"):
            verify(tmp_path, root.pem)
        own = TrackerSettings.load(server_address=running.address, world_size=3, **running.members["tracker"])
        await probe(own)
        await running.tracker.aclose()
        with pytest.raises(LinkError, match="not serving"):
            await probe(own)


def test_a_tracker_does_not_start_with_only_the_roots_list(organisation, tmp_path):
    files = saved(tmp_path, organisation)["tracker"]
    (tmp_path / "tracker/revoked.pem").write_bytes(organisation[0].revoking().public_bytes(DER))
    with pytest.raises(SettingsError, match="no list from 'CN=Issuing"):
        Access(TrackerSettings.load(server_address="127.0.0.1:0", world_size=3, **files))


def test_a_missing_intermediate_is_named(organisation, tmp_path):
    files = saved(tmp_path, organisation)["analyst"]
    (tmp_path / "analyst/authority.pem").write_bytes(organisation[0].pem)
    with pytest.raises(AccessError, match=r"CN=Issuing.*intermediate"):
        Credentials.of(ClientSettings.load(server_address="127.0.0.1:1", **files | {"crl_path": None}))


@pytest.mark.parametrize(
    ("subject", "fault"), [("SERIAL=0,CN=St Mary's", "cannot be a name"), ("CN=p", "lacks its rank")]
)
def test_a_subject_that_cannot_serve_is_refused_at_the_door(organisation, subject, fault):
    root, issuing, _ = organisation
    party = Issued(f"{subject},OU=unpooled party", 9, issuing, ExtendedKeyUsageOID.CLIENT_AUTH)
    with pytest.raises((AccessError, UsageError), match=fault):
        Trust(root.pem + issuing.pem, None).member(party.der)


def test_a_list_revokes_only_its_issuers_numbers_and_expires(organisation, tmp_path):
    root, issuing, members = organisation
    path = tmp_path / "list"

    def revoked(*lists):
        path.write_bytes(b"".join(crl.public_bytes(PEM) for crl in lists))
        trust = Trust(root.pem + issuing.pem, path)
        return [name for name, member in members.items() if trust.is_revoked(member.der)]

    assert revoked(root.revoking(3), issuing.revoking(2)) == ["analyst"]
    assert revoked(root.revoking(2), issuing.revoking()) == list(members)
    with pytest.raises(SettingsError, match="no list from 'CN=Issuing"):
        revoked(root.revoking())
    with pytest.raises(SettingsError, match="expired on"):
        revoked(root.revoking(), issuing.revoking(days=-1))
    with pytest.raises(SettingsError, match="no usable"):
        revoked()


async def test_enrolment_takes_one_file_each_way(tmp_path, monkeypatch, capsys):
    def run(*words):
        function, bound, _ = certs.parse_args(words)
        function(*bound.args, **bound.kwargs)
        return capsys.readouterr().out

    federation = Federation(tmp_path / "trial")
    monkeypatch.chdir(tmp_path)
    run("init", "authority")
    names = ["tracker", "north", "south", "analyst"]
    keys = [run("request", name).split()[2] for name in names]
    tracker, north, south, analyst = (f"{name}/request.pem" for name in names)
    enrol = ["enrol", "authority", "--address", "127.0.0.1:9091", "--tracker", tracker, "--analyst", analyst]
    said = run(*enrol, "--party", north, south)
    assert all(key in said for key in keys) and run(*enrol, "--party", north, south) == said
    told = re.search(r"Authority fingerprint: (\S+)", said)[1]

    with pytest.raises(AccessError, match="not from the authority"):
        run("accept", "north", "replies/north.reply", "--fingerprint", keys[0])
    with pytest.raises(UsageError, match="is for party 'south'"):
        run("accept", "north", "replies/south.reply", "--fingerprint", told)
    reply = json.loads((tmp_path / "replies/north.reply").read_text())
    doubled = reply["authority"] + (tmp_path / "trial/authority/authority.pem").read_text()
    for change in ({"tracker": "127.0.0.1:1"}, {"world_size": 1}, {"authority": doubled}):
        (tmp_path / "altered").write_text(json.dumps(reply | change))
        with pytest.raises(AccessError, match="was altered"):
            run("accept", "north", "altered", "--fingerprint", told)
    assert sorted(path.name for path in (tmp_path / "north").iterdir()) == ["key.pem", "request.pem"]

    for name in names:
        run("accept", name, f"replies/{name}.reply", "--fingerprint", told.upper())
        federation.files[name] = certificates.member_settings(tmp_path / name)
    assert "FEDERATED_WORLD_SIZE=2\n" in (tmp_path / "tracker/federated.env").read_text()
    run("request", "twin", "--name", "North")
    with pytest.raises(UsageError, match="both ask for the name"):
        run(*enrol, "--party", north, "twin/request.pem")

    run("revoke", "authority", "north")
    newer = (tmp_path / "authority/revoked.pem").read_bytes()
    (tmp_path / "tracker/revoked.pem").write_bytes(newer)
    (tmp_path / "tracker/federated.env").write_text("FEDERATED_WORLD_SIZE=9\nFEDERATED_TIMEOUT=7\n")
    (tmp_path / "mailed").write_text(
        (tmp_path / "replies/tracker.reply").read_text(), "utf-8-sig", newline="\r\n"
    )
    run("accept", "tracker", "mailed", "--fingerprint", told)
    assert (tmp_path / "tracker/revoked.pem").read_bytes() == newer
    settings = (tmp_path / "tracker/federated.env").read_text()
    assert "TIMEOUT=7" in settings and "SIZE=9" not in settings
    run("enrol", "authority", "--address", "elsewhere:1", "--tracker", tracker)
    assert certificates.Authority(tmp_path / "authority").entries()[-1].hosts == ["elsewhere"]
    async with federation:
        await federation.start()
        await federation.connect("south")
        assert [party.name for party in (await federation.status("analyst")).parties] == [None, "south"]


def north(federation, **more):
    (data := federation.folder / "a.csv").write_text("x\n1\n")
    own = {"data": f"a={data}", "audit_path": federation.folder / "log", "retry": None}
    return worker(WorkerSettings.load(**federation.settings("north", **own | more)))


async def test_a_refused_proxy_login_is_sent_once_and_a_supervised_worker_stays(tmp_path, monkeypatch):
    monkeypatch.setattr("unpooled_worker.service.heartbeat.BEAT_SECONDS", 0.01)
    async with Federation(tmp_path / "trial") as federation:
        await federation.start()
        proxy, asked = await federation.proxy(login="right")
        login, file = f"http://north:wrong@{proxy}", tmp_path / "pulse"
        async with north(federation, proxy=login) as (_, task):
            with pytest.raises(AccessError, match="407"):
                await task
        assert len(asked) == 1
        async with north(federation, proxy=login, pulse_path=file) as (_, task), asyncio.timeout(10):
            while "407" not in file.read_text():
                assert not (await asyncio.wait([task], timeout=0.01))[0]
            pulse(file)
            with pytest.raises(LinkError, match=r"until it is restarted.*407"):
                pulse(file, enlisted=True)
            assert not task.done() and "wrong" not in file.read_text()
        assert len(asked) == 2


async def test_a_worker_ends_when_it_is_revoked_but_not_when_its_tracker_is(tmp_path):
    async with Federation(tmp_path / "trial") as federation, asyncio.timeout(10):
        await federation.start()
        async with north(federation) as (serving, task):
            while not serving._presence:
                await federation.status("analyst")
            federation.revoke("north")
            serving._presence.pipe.connection.abort()  # as the tracker would, two seconds later
            with pytest.raises(FinalRefusal, match="'north' is revoked"):
                await task
        federation.revoke("tracker", tell=["south"])
        with pytest.raises(AccessError, match="is revoked") as refused:
            await federation.dial("south")
        assert not isinstance(refused.value, FinalRefusal)


async def test_a_dead_address_does_not_hide_a_working_one(tmp_path, monkeypatch):
    async with Federation(tmp_path / "trial") as federation:
        await federation.start()
        with ExitStack() as stack:
            # A listener whose backlog is full drops what comes next, as a firewall does.
            dead = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
            stack.enter_context(socket.create_connection(dead.getsockname()))

            async def found(*_, **__):
                places = dead.getsockname(), tuple(federation.address)
                return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", place) for place in places]

            monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", found)
            assert (await federation.status("analyst")).world_size == 2
