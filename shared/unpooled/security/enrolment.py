"""Enrolment with one file each way: a member's request goes to the authority, and one reply comes back."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Literal

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key
from pydantic import BaseModel

from unpooled.protocol.errors import AccessError, MembershipError, UsageError
from unpooled.security.certificates import (
    CERTIFICATE,
    CRL,
    ENV,
    KEY,
    MEMBER_DAYS,
    ROOT,
    Authority,
    Entry,
    as_env,
    fingerprint,
    member_settings,
    read_request,
    reading,
    store,
)
from unpooled.security.identity import Member, Trust, check_name
from unpooled.settings import Address, WorldSize, parse_address

type Applicant = tuple[Literal["tracker", "party", "analyst"], Path]  # a role and a request


class Enrolment(BaseModel):
    """All that a member needs beside its key. Nothing in it is secret."""

    version: Literal[1]
    tracker: str
    world_size: WorldSize
    certificate: str
    authority: str
    revoked: str
    signature: str = ""  # the authority's, in hexadecimal

    def signed_part(self) -> bytes:
        return b"unpooled enrolment 1\n" + self.model_dump_json(exclude={"signature"}).encode()


def enrol(
    authority: Authority,
    applicants: Sequence[Applicant],
    tracker: Address,
    out: Path,
    days: int = MEMBER_DAYS,
) -> list[tuple[Entry, Path]]:
    """Sign each request and write its reply. One that was signed before gets its reply again."""
    asked: dict[str, Path] = {}
    for _, path in applicants:  # a slip stops the command before anything is signed
        check_name(name := read_request(path)[0])
        if name.casefold() in asked:
            raise UsageError(f"{asked[name.casefold()]} and {path} both ask for the name {name!r}")
        asked[name.casefold()] = path
    entries = [_signed(authority, applicant, tracker, days) for applicant in applicants]
    parties = {entry.member for entry in _live(authority) if entry.member.role == "party"}
    written = []
    for entry in entries:
        reply = Enrolment(
            version=1,
            tracker=str(tracker),
            world_size=len(parties) or 1,
            certificate=entry.pem,
            authority=(authority.folder / ROOT).read_text(),
            revoked=(authority.folder / CRL).read_text(),
        )
        reply.signature = authority.signature(reply.signed_part()).hex()
        written.append((entry, out / f"{entry.member.name}.reply"))
        store(written[-1][1], reply.model_dump_json(indent=2).encode())
    return written


def _live(authority: Authority) -> Iterator[Entry]:
    """The newest first."""
    return (entry for entry in reversed(authority.entries()) if entry.state(authority.now) == "live")


def _signed(authority: Authority, applicant: Applicant, tracker: Address, days: int) -> Entry:
    role, path = applicant
    name, key = read_request(path)
    hosts = [tracker.host] if role == "tracker" else []
    taken = {entry.member.rank for entry in _live(authority)}
    rank = next(rank for rank in count() if rank not in taken) if role == "party" else None
    with tempfile.TemporaryDirectory() as unused:
        for entry in _live(authority):
            if (entry.member.name, entry.member.role, entry.certificate.public_key()) == (name, role, key):
                if {*hosts} <= {*entry.hosts}:
                    return entry
                return authority.renew(name, Path(unused), hosts=hosts, days=days)
        try:
            return authority.sign(path, Path(unused), role, rank=rank, hosts=hosts, days=days)
        except MembershipError as error:
            raise MembershipError(f"{path}: {error}") from None


def accept(folder: Path, reply_path: Path, expected: str) -> Member:
    """Put a reply's files and the settings beside the key, if the `expected` authority signed it."""
    with reading(folder / KEY, "an unencrypted key") as text:
        key = load_pem_private_key(text, None).public_key()
    with reading(reply_path, "a whole reply from unpooled certs enrol") as text:
        reply = Enrolment.model_validate_json(text.decode("utf-8-sig"))
        signer = x509.load_pem_x509_certificate(reply.authority.encode()).public_key()
        certificate = x509.load_pem_x509_certificate(reply.certificate.encode())
        revoked = x509.load_pem_x509_crl(reply.revoked.encode())
        tracker = parse_address(reply.tracker)
    if _digits(fingerprint(signer)) != _digits(expected) or not isinstance(signer, ec.EllipticCurvePublicKey):
        raise AccessError(
            f"{reply_path} is not from the authority with the fingerprint {expected}: ask its keeper "
            "to read the fingerprint out again, and to send the file anew"
        )
    try:
        signer.verify(bytes.fromhex(reply.signature), reply.signed_part(), ec.ECDSA(SHA256()))
    except InvalidSignature, ValueError:
        raise AccessError(
            f"{reply_path} was altered after its authority signed it: ask for it anew"
        ) from None
    member = Trust(reply.authority.encode(), None).member(certificate.public_bytes(Encoding.DER))
    if certificate.public_key() != key:
        raise UsageError(f"{reply_path} is for {member}, whose key is not {folder / KEY}")
    files = {ROOT: reply.authority, CRL: reply.revoked, CERTIFICATE: reply.certificate}
    with suppress(OSError, ValueError):  # a list only grows, and an old reply must not undo a revocation
        held = x509.load_pem_x509_crl((folder / CRL).read_bytes())
        if held.is_signature_valid(signer) and len(held) > len(revoked):
            del files[CRL]
    for name, pem in files.items():
        store(folder / name, pem.encode())
    place = {"server_address": str(tracker)}
    if member.role == "tracker":
        listening = Address("::" if ":" in tracker.host else "0.0.0.0", tracker.port)
        place = {
            "server_address": str(tracker if tracker.is_loopback else listening),
            "world_size": str(reply.world_size),
        }
    text = os.fsencode(as_env(place | member_settings(folder)))
    with suppress(FileNotFoundError):  # the member's own lines stay
        ours = tuple(line.partition(b"=")[0] + b"=" for line in text.splitlines())
        text += b"".join(
            line for line in (folder / ENV).read_bytes().splitlines(True) if not line.startswith(ours)
        )
    store(folder / ENV, text)
    return member


def _digits(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))
