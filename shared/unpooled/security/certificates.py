"""A federation's certificate authority, and the folder in which each member keeps its key."""

import hashlib
import ipaddress
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_pem_private_key,
)
from cryptography.x509.oid import ExtendedKeyUsageOID
from filelock import FileLock, Timeout
from pydantic import AwareDatetime, BaseModel, ValidationError

from unpooled.protocol.errors import MembershipError, StorageError, UsageError, explain
from unpooled.protocol.messages import MAX_RANKS
from unpooled.security.identity import Member, check_name
from unpooled.settings import Address

KEY, REQUEST, CERTIFICATE = "key.pem", "request.pem", "certificate.pem"
ROOT, CRL, REGISTER, ENV = "authority.pem", "revoked.pem", "register.json", "federated.env"
MEMBER_DAYS, AUTHORITY_DAYS, TRIAL_PORT = 365, 3650, 9091

_CLOCK_SKEW = timedelta(hours=1)
_LOCK_SECONDS = 10


class Entry(BaseModel):
    """A certificate that the authority has issued."""

    pem: str
    revoked: AwareDatetime | None = None

    @property
    def certificate(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.pem.encode())

    @property
    def member(self) -> Member:
        return Member.claimed_by(self.certificate.subject)

    @property
    def hosts(self) -> list[str]:
        found = [e.value for e in self.certificate.extensions]
        return [
            str(host.value)
            for names in found
            if isinstance(names, x509.SubjectAlternativeName)
            for host in names
        ]

    def state(self, now: datetime) -> Literal["live", "expired", "revoked"]:
        if self.revoked:
            return "revoked"
        return "live" if now <= self.certificate.not_valid_after_utc else "expired"


class _Register(BaseModel):
    version: Literal[1]
    certificates: list[Entry]


def fingerprint(key: CertificatePublicKeyTypes) -> str:
    """Short enough to read out on the telephone."""
    digest = hashlib.sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)).digest()
    return digest[:16].hex("-", 2)


@contextmanager
def reading(path: Path, what: str) -> Iterator[bytes]:
    try:
        yield path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except ValidationError as error:
        raise UsageError(f"{path} is not {what} ({explain(error)})") from None
    except ValueError, TypeError, UnsupportedAlgorithm:
        raise UsageError(f"{path} is not {what}") from None


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from None


def store(path: Path, data: bytes, *, secret: bool = False) -> None:
    """Readers see the old file or the new one, never a part. A secret is never replaced."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    with _writing(path):
        try:
            with open(draft, "xb", opener=partial(os.open, mode=0o600 if secret else 0o644)) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            (os.link if secret else os.replace)(draft, path)
        except FileExistsError:
            raise UsageError(
                f"{path} exists, and a key is never overwritten: choose another folder"
            ) from None
        finally:
            draft.unlink(missing_ok=True)


def _new_key(folder: Path) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP256R1())
    store(folder / KEY, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()), secret=True)
    return key


def read_certificate(path: Path) -> x509.Certificate:
    with reading(path, "a PEM certificate") as text:
        return x509.load_pem_x509_certificate(text)


def read_request(path: Path) -> tuple[str, ec.EllipticCurvePublicKey]:
    with reading(path, "a PEM signing request, signed by its own P-256 key") as text:
        asked = x509.load_pem_x509_csr(text)
        key = asked.public_key()
        is_p256 = isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1)
        if not (is_p256 and asked.is_signature_valid):
            raise ValueError
        assert isinstance(key, ec.EllipticCurvePublicKey)
        return Member.claimed_by(asked.subject).name, key


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if len(host) > 253 or not re.fullmatch(r"([\w-]{1,63}\.)*[\w-]{1,63}", host, re.A):
            raise UsageError(
                f"{host!r} is not a host name or an IP address; give it without a port"
            ) from None
        return x509.DNSName(host)


def _check_terms(member: Member, hosts: Sequence[str]) -> None:
    check_name(member.name)
    if member.role not in ("tracker", "party", "analyst"):
        raise UsageError(f"a member is a tracker, a party or an analyst, not {member.role!r}")
    if member.rank not in (range(MAX_RANKS) if member.role == "party" else [None]):
        raise UsageError(f"a party needs a rank from 0 to {MAX_RANKS - 1}, and no other member has one")
    if (member.role == "tracker") != bool([_host(host) for host in hosts]):
        raise UsageError("the tracker needs a host name that the others dial, and no other member has one")


def _expiry(now: datetime, days: int) -> datetime:
    if not 1 <= days <= 36500:
        raise UsageError(f"a certificate lasts from 1 to 36500 days, not {days}")
    return now + timedelta(days)


def _draft(
    member: Member, key: ec.EllipticCurvePublicKey, now: datetime, expiry: datetime
) -> x509.CertificateBuilder:
    signs = member.role == "authority"
    usage = x509.KeyUsage(not signs, False, False, False, False, signs, signs, False, False)
    return (
        x509.CertificateBuilder()
        .subject_name(member.subject())
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(expiry)
        .add_extension(x509.BasicConstraints(signs, 0 if signs else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def request(folder: Path, name: str) -> str:
    """Make a member's key and its signing request. Returns the key's fingerprint."""
    check_name(name)
    key = _new_key(folder)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    asked = x509.CertificateSigningRequestBuilder().subject_name(subject).sign(key, SHA256())
    store(folder / REQUEST, asked.public_bytes(Encoding.PEM))
    return fingerprint(key.public_key())


class Authority:
    """An authority's folder: its key and certificate, what it has issued and what it has revoked."""

    def __init__(self, folder: Path, now: datetime | None = None) -> None:
        self.folder, self.now = folder, now or datetime.now(UTC)
        self.root = read_certificate(folder / ROOT)

    @classmethod
    def create(cls, folder: Path, name: str = "federation", days: int = AUTHORITY_DAYS) -> Self:
        check_name(name)
        member, now = Member(name, "authority"), datetime.now(UTC)
        expiry = _expiry(now, days)
        for used in (folder / REGISTER, folder / ROOT):
            if os.path.exists(used):
                raise UsageError(f"{used} exists: a new authority needs a folder of its own")
        key = _new_key(folder)
        root = _draft(member, key.public_key(), now, expiry).issuer_name(member.subject()).sign(key, SHA256())
        store(folder / ROOT, root.public_bytes(Encoding.PEM))
        authority = cls(folder, now)
        authority._save([])
        return authority

    @cached_property
    def _key(self) -> ec.EllipticCurvePrivateKey:
        with reading(self.folder / KEY, f"the unencrypted key of {self.folder / ROOT}") as text:
            key = load_pem_private_key(text, None)
            if not isinstance(key, ec.EllipticCurvePrivateKey) or key.public_key() != self.root.public_key():
                raise ValueError
            return key

    @property
    def _key_id(self) -> x509.AuthorityKeyIdentifier:
        return x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())

    def signature(self, data: bytes) -> bytes:
        return self._key.sign(data, ec.ECDSA(SHA256()))

    def entries(self) -> list[Entry]:
        """Every certificate issued, oldest first."""
        with reading(self.folder / REGISTER, "an authority's register of version 1") as text:
            entries = _Register.model_validate_json(text).certificates
            if any(entry.certificate.issuer != self.root.subject for entry in entries):
                raise ValueError
            return entries

    def sign(
        self,
        request_path: Path,
        out: Path,
        role: Literal["tracker", "party", "analyst"],
        *,
        name: str | None = None,
        rank: int | None = None,
        hosts: Sequence[str] = (),
        days: int = MEMBER_DAYS,
    ) -> Entry:
        """Enrol a member. Of the request only the key counts and, unless one is given, the name."""
        asked_name, key = read_request(request_path)
        member = Member(name or asked_name, role, rank)
        with self._locked() as entries:
            if any(e.member == member and e.state(self.now) == "live" for e in entries):
                raise MembershipError(f"{member} holds a live certificate: renew it, or revoke it first")
            return self._issue(entries, member, key, hosts, days, out)

    def renew(
        self,
        name: str,
        out: Path,
        *,
        request_path: Path | None = None,
        hosts: Sequence[str] = (),
        days: int = MEMBER_DAYS,
    ) -> Entry:
        """The same role and rank again, for the same key or a request's. Older certificates stay valid."""
        with self._locked() as entries:
            last = self._held_by(name, entries)[-1]
            if last.revoked:
                raise MembershipError(f"{last.member} is revoked: sign a new request to enrol it again")
            key = read_request(request_path)[1] if request_path else last.certificate.public_key()
            assert isinstance(key, ec.EllipticCurvePublicKey)
            return self._issue(entries, last.member, key, hosts or last.hosts, days, out)

    def revoke(self, name: str) -> None:
        """Put all of a member's certificates on the revocation list."""
        with self._locked() as entries:
            for entry in self._held_by(name, entries):
                entry.revoked = entry.revoked or self.now
            self._save(entries)

    @contextmanager
    def _locked(self) -> Iterator[list[Entry]]:
        lock = FileLock(self.folder / ".lock", _LOCK_SECONDS)
        with _writing(self.folder / ".lock"):
            try:
                lock.acquire()
            except Timeout:
                raise StorageError(f"another command is using the authority in {self.folder}") from None
        try:
            yield self.entries()
        finally:
            lock.release()

    def _held_by(self, name: str, entries: list[Entry]) -> list[Entry]:
        if held := [entry for entry in entries if entry.member.name == name]:
            return held
        raise UsageError(f"{self.folder / REGISTER} has no member named {name!r}")

    def _check_free(self, entries: list[Entry], member: Member, key: ec.EllipticCurvePublicKey) -> None:
        for entry in entries:
            holder, same_key = entry.member, entry.certificate.public_key() == key
            if same_key and entry.revoked:
                raise MembershipError(f"this key was revoked with {holder}: make a new key and request")
            if holder != member and entry.state(self.now) == "live":
                clashes = {
                    "this key": same_key,
                    f"the name {member.name!r}": holder.name.casefold() == member.name.casefold(),
                    f"rank {member.rank}": member.rank is not None and holder.rank == member.rank,
                }
                if taken := [what for what, clash in clashes.items() if clash]:
                    raise MembershipError(f"{holder} holds {' and '.join(taken)} by a live certificate")

    def _issue(
        self,
        entries: list[Entry],
        member: Member,
        key: ec.EllipticCurvePublicKey,
        hosts: Sequence[str],
        days: int,
        out: Path,
    ) -> Entry:
        _check_terms(member, hosts)
        self._check_free(entries, member, key)
        expiry = min(_expiry(self.now, days), self.root.not_valid_after_utc)
        if expiry <= self.now:
            raise UsageError(f"{self.folder / ROOT} has expired: create a new authority")
        if os.path.exists(out / ROOT) and read_certificate(out / ROOT) != self.root:
            raise UsageError(f"{out / ROOT} is another authority's: choose another folder")
        if os.path.exists(out / CERTIFICATE):
            holder = Member.claimed_by(read_certificate(out / CERTIFICATE).subject)
            if holder.name != member.name:
                raise UsageError(f"{out / CERTIFICATE} belongs to {holder}: choose another folder")
        # Without serverAuth no member can pose as the tracker, which dials only its own health service.
        purposes = [ExtendedKeyUsageOID.CLIENT_AUTH, *([ExtendedKeyUsageOID.SERVER_AUTH] if hosts else [])]
        draft = (
            _draft(member, key, self.now, expiry)
            .issuer_name(self.root.subject)
            .add_extension(self._key_id, critical=False)
            .add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
        )
        if hosts:
            draft = draft.add_extension(x509.SubjectAlternativeName(map(_host, hosts)), critical=False)
        entry = Entry(pem=draft.sign(self._key, SHA256()).public_bytes(Encoding.PEM).decode())
        # A folder that cannot be written fails first, and no certificate leaves that the register lacks.
        store(out / ROOT, self.root.public_bytes(Encoding.PEM))
        store(out / CRL, self._save([*entries, entry]))
        store(out / CERTIFICATE, entry.pem.encode())
        return entry

    def _save(self, entries: list[Entry]) -> bytes:
        """Write the register and the revocation list, and return the list."""
        revoked = [
            x509.RevokedCertificateBuilder(entry.certificate.serial_number, entry.revoked).build()
            for entry in entries
            if entry.revoked
        ]
        crl = (
            x509.CertificateRevocationListBuilder(revoked_certificates=revoked)
            .issuer_name(self.root.subject)
            .last_update(min(self.now, self.root.not_valid_after_utc) - _CLOCK_SKEW)
            .next_update(self.root.not_valid_after_utc)
            .add_extension(self._key_id, critical=False)
            .add_extension(x509.CRLNumber(len(revoked)), critical=False)
            .sign(self._key, SHA256())
            .public_bytes(Encoding.PEM)
        )
        register = _Register(version=1, certificates=entries)
        store(self.folder / REGISTER, register.model_dump_json(indent=2).encode())
        store(self.folder / CRL, crl)
        return crl


def member_settings(folder: Path) -> dict[str, str]:
    """The settings keywords that name the files in a member's folder."""
    serves = Member.claimed_by(read_certificate(folder / CERTIFICATE).subject).role == "tracker"
    own, other = ("server", "client") if serves else ("client", "server")
    files = {f"{own}_key": KEY, f"{own}_cert": CERTIFICATE, f"{other}_cert": ROOT, "crl": CRL}
    for file in files.values():
        if not os.path.isfile(folder / file):
            raise UsageError(f"{folder / file} is missing")
    return {f"{setting}_path": str(folder.absolute() / file) for setting, file in files.items()}


def as_env(settings: dict[str, str]) -> str:
    return "".join(f"FEDERATED_{name.upper()}={shlex.quote(value)}\n" for name, value in settings.items())


def trial(
    folder: Path,
    parties: Sequence[str],
    analysts: Sequence[str] = ("analyst",),
    hosts: Sequence[str] = ("localhost", "127.0.0.1"),
    *,
    port: int = TRIAL_PORT,
) -> dict[str, dict[str, str]]:
    """An authority and a folder per member, all in one place. Returns each member's TLS settings."""
    members = [
        Member("tracker", "tracker"),
        *(Member(name, "party", rank) for rank, name in enumerate(parties)),
        *(Member(name, "analyst") for name in analysts),
    ]
    names = ["authority", *(member.name.casefold() for member in members)]
    for member in members:
        _check_terms(member, hosts if member.role == "tracker" else ())
        if names.count(member.name.casefold()) > 1:
            raise UsageError(f"the name {member.name!r} is taken: each needs a folder of its own")
        if os.path.exists(folder / member.name):
            raise UsageError(f"{folder / member.name} exists: choose another folder")
    if not parties or not 0 < port < 65536:
        raise UsageError("a trial needs at least one party, and a port from 1 to 65535")
    authority = Authority.create(folder / "authority", "trial")
    common = {"server_address": str(Address(hosts[0], port)), "world_size": str(len(parties))}
    settings = {}
    for member in members:
        home = folder / member.name
        key = _new_key(home).public_key()
        with authority._locked() as entries:
            authority._issue(
                entries, member, key, hosts if member.role == "tracker" else (), MEMBER_DAYS, home
            )
        settings[member.name] = member_settings(home)
        store(home / ENV, os.fsencode(as_env(common | settings[member.name])))
    return settings
