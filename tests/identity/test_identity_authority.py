import json
import os
import shlex
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from identity_helpers import PEM, trial_federation

from unpooled import MembershipError, StorageError, UsageError
from unpooled.cli.certs import certs
from unpooled.security import certificates
from unpooled.security.certificates import Authority
from unpooled.security.identity import Member
from unpooled.settings import ClientSettings
from unpooled.transport import tls
from unpooled_tracker.settings import TrackerSettings

federation = pytest.fixture(trial_federation)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.fixture
def newcomer(tmp_path):
    certificates.request(tmp_path / "west", "west")
    return tmp_path / "west" / "request.pem", tmp_path / "west"


def test_keys_are_private_and_never_overwritten(federation):
    keys = list(federation.folder.glob("*/key.pem"))
    assert [key.stat().st_mode & 0o777 for key in keys] == [0o600] * 5
    before = contents(federation.folder)
    for again in (
        lambda: certificates.request(federation.folder / "north", "north"),
        lambda: Authority.create(federation.folder / "authority"),
        lambda: certificates.trial(federation.folder, ["east"]),
    ):
        with pytest.raises(UsageError, match="exists"):
            again()
    assert contents(federation.folder) == before


def test_a_request_cannot_choose_its_role_rank_or_hosts(federation, tmp_path):
    asked = (
        x509.CertificateSigningRequestBuilder(Member("west", "tracker", 0).subject())
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
        .add_extension(x509.BasicConstraints(True, None), critical=True)
        .sign(ec.generate_private_key(ec.SECP256R1()), SHA256())
    )
    (tmp_path / "request.pem").write_bytes(asked.public_bytes(PEM))
    entry = federation.authority.sign(tmp_path / "request.pem", tmp_path / "out", "analyst")
    assert (entry.member, entry.hosts) == (Member("west", "analyst"), [])
    assert not entry.certificate.extensions.get_extension_for_class(x509.BasicConstraints).value.ca


@pytest.mark.parametrize(
    ("terms", "error", "message"),
    [
        ({"role": "party", "rank": 1}, MembershipError, "'south' holds rank 1"),
        ({"role": "party", "rank": 2, "name": "North"}, MembershipError, "'north' holds the name"),
        ({"role": "analyst", "name": "north"}, MembershipError, "'north' holds the name"),
        ({"role": "party", "rank": 0, "name": "north"}, MembershipError, "renew it"),
        ({"role": "party"}, UsageError, "needs a rank"),
        ({"role": "party", "rank": -1}, UsageError, "needs a rank"),
        ({"role": "analyst", "rank": 5}, UsageError, "no other member has one"),
        ({"role": "analyst", "hosts": ["localhost"]}, UsageError, "no other member has one"),
        ({"role": "tracker"}, UsageError, "needs a host"),
        ({"role": "tracker", "hosts": ["localhost:9091"]}, UsageError, "without a port"),
        ({"role": "authority"}, UsageError, "not 'authority'"),
        ({"role": "analyst", "name": "../up"}, UsageError, "cannot be a name"),
        ({"role": "analyst", "name": "é" * 33}, UsageError, "64 bytes"),
        ({"role": "analyst", "days": 0}, UsageError, "days"),
    ],
)
def test_signing_is_refused_and_changes_nothing(federation, newcomer, tmp_path, terms, error, message):
    before = contents(tmp_path)
    with pytest.raises(error, match=message):
        federation.authority.sign(*newcomer, **terms)
    assert contents(tmp_path) == before


def test_a_file_that_is_no_request_is_named(federation, newcomer):
    path, out = newcomer
    with pytest.raises(UsageError, match=r"key\.pem is not a PEM signing request"):
        federation.authority.sign(out / "key.pem", out, "analyst")
    der = x509.load_pem_x509_csr(path.read_bytes()).public_bytes(certificates.Encoding.DER)
    path.write_bytes(x509.load_der_x509_csr(der.replace(b"west", b"east")).public_bytes(PEM))
    with pytest.raises(UsageError, match="signed by its own"):
        federation.authority.sign(path, out, "analyst")


def test_an_unusable_out_folder_enrols_nobody(federation, newcomer):
    path, _ = newcomer
    before = contents(federation.folder)
    with pytest.raises(UsageError, match="belongs to party 'north'"):
        federation.authority.sign(path, federation.folder / "north", "analyst")
    with pytest.raises(StorageError, match="cannot write"):
        federation.authority.sign(path, path, "analyst")
    assert contents(federation.folder) == before


def test_a_key_serves_one_member_and_stays_revoked(federation, newcomer, tmp_path):
    authority = federation.authority
    authority.sign(*newcomer, "analyst")
    with pytest.raises(MembershipError, match="holds this key"):
        authority.sign(newcomer[0], tmp_path / "twin", "analyst", name="twin")
    authority.revoke("west")
    with pytest.raises(MembershipError, match="is revoked"):
        authority.renew("west", newcomer[1])
    with pytest.raises(MembershipError, match="make a new key"):
        authority.sign(*newcomer, "analyst")


def test_a_lapsed_rank_is_free_and_its_old_holder_cannot_renew_into_it(federation):
    federation.enrol("old", "party", rank=2, expired=True)
    federation.enrol("new", "party", rank=2)
    with pytest.raises(MembershipError, match="'new' holds rank 2"):
        federation.authority.renew("old", federation.folder / "old")


def test_no_certificate_outlasts_the_authority(federation, newcomer):
    authority = federation.authority
    entry = authority.sign(*newcomer, "analyst", days=9000)
    assert entry.certificate.not_valid_after_utc == authority.root.not_valid_after_utc
    with pytest.raises(UsageError, match="has expired"):
        Authority(authority.folder, datetime.now(UTC) + timedelta(4000)).renew("west", newcomer[1])


def test_a_register_of_another_version_is_left_alone(federation):
    path = federation.authority.folder / "register.json"
    path.write_text(text := path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(UsageError, match=r"register\.json is not .* version 1"):
        federation.authority.revoke("north")
    assert path.read_text() == text


def test_commands_at_once_lose_no_entry(federation):
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda number: federation.enrol(f"a{number}", "analyst"), range(6)))
    assert len(federation.authority.entries()) == 4 + 6


@pytest.mark.parametrize("parties", [["tracker"], ["Authority"], ["a", "A"], ["a/b"], []])
def test_a_trial_with_bad_names_writes_nothing(tmp_path, parties):
    with pytest.raises(UsageError):
        certificates.trial(tmp_path, parties)
    assert not os.listdir(tmp_path)


def test_an_env_file_holds_any_path_as_text(tmp_path):
    folder = tmp_path / "it's $(here)"
    settings = certificates.trial(folder, ["St. Mary"], hosts=["::1"], port=7000)["St. Mary"]
    lines = shlex.split((folder / "St. Mary" / "federated.env").read_text())
    assert dict(line.split("=", 1) for line in lines) == {
        "FEDERATED_SERVER_ADDRESS": "[::1]:7000",
        "FEDERATED_WORLD_SIZE": "1",
        **{f"FEDERATED_{name.upper()}": path for name, path in settings.items()},
    }


def test_certificates_pass_strict_x509_checks(federation):
    shared = {"server_address": "localhost:1", "world_size": 2}
    server = tls.context(TrackerSettings.load(**shared, **federation.files["tracker"]))
    client = tls.context(ClientSettings.load(server_address="localhost:1", **federation.files["north"]))
    for context in (server, client):
        context.load_verify_locations(federation.authority.folder / "revoked.pem")
        context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_CRL_CHECK_LEAF
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up, server_hostname="localhost"), server.wrap_bio(up, down, server_side=True)
    for end in ends * 3:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    assert [end.getpeercert()["subject"][1][0][1] for end in ends] == ["tracker", "north"]


def test_the_commands_from_enrolment_to_revocation(tmp_path, monkeypatch, capsys):
    def run(line):
        certs(line, result_action="return_value", exit_on_error=False)
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    run("init ca")
    fingerprint = run("request home --name west").split()[2]
    assert fingerprint in run("sign ca home/request.pem --role party --rank 0 --out home")
    assert f"FEDERATED_CLIENT_KEY_PATH={Path.cwd() / 'home' / 'key.pem'}\n" in run("env home")
    assert fingerprint in run("renew ca west --out home")
    run("request next --name west")
    assert fingerprint not in run("renew ca west --request next/request.pem --out next")
    assert run("list ca").split().count("live") == 3
    run("revoke ca west")
    listed = json.loads(run("list ca --format json"))
    assert [(row["name"], row["rank"], row["state"]) for row in listed] == [("west", 0, "revoked")] * 3
    assert "federated.env" in run("trial t --party a --party b")
    assert [e.member.rank for e in Authority(Path("t/authority")).entries()] == [None, 0, 1, None]
