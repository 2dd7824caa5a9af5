"""Who a certificate says its holder is, and signatures by that holder."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Literal, Self, cast, get_args

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.hashes import SHA256
from pydantic import TypeAdapter
lazy from cryptography import x509
lazy from cryptography.hazmat.primitives import serialization
lazy from cryptography.x509.oid import NameOID

from unpooled.protocol.errors import AccessError, FinalRefusal, SettingsError, UnknownIssuer, UsageError
from unpooled.protocol.messages import Name, Signed
from unpooled.settings import ClientSettings

Role = Literal["authority", "tracker", "party", "analyst"]
_ELLIPTIC = ec.ECDSA(SHA256())
_RSA = padding.PSS(padding.MGF1(SHA256()), padding.PSS.DIGEST_LENGTH), SHA256()
_WHO_COUNTS = "the trust root needs each intermediate authority too, with the key usage keyCertSign"
_DOMAIN = b"unpooled signed text 1\n"


@lru_cache(4096)
def check_name(name: str) -> None:
    try:
        if len(TypeAdapter(Name).validate_python(name).encode()) > 64:  # X.509 counts bytes
            raise ValueError
    except ValueError:
        raise UsageError(
            f"{name!r} cannot be a name: start with a letter or digit, "
            "and use at most 64 bytes of letters, digits, spaces and _.@+-"
        ) from None


@dataclass(frozen=True)
class Member:
    name: str
    role: Role | None = None
    rank: int | None = None

    def __str__(self) -> str:
        return f"{self.role} {self.name!r}" if self.role else f"{self.name!r}, whose certificate has no role"

    def subject(self) -> x509.Name:
        parts = [
            (NameOID.ORGANIZATIONAL_UNIT_NAME, f"unpooled {self.role}"),
            (NameOID.COMMON_NAME, self.name),
        ]
        if self.rank is not None:
            parts.append((NameOID.SERIAL_NUMBER, str(self.rank)))
        return x509.Name([x509.NameAttribute(*part) for part in parts])

    @classmethod
    def claimed_by(cls, subject: x509.Name) -> Self:
        parts = {part.oid: str(part.value) for part in subject}
        units = {part.value for part in subject.get_attributes_for_oid(NameOID.ORGANIZATIONAL_UNIT_NAME)}
        roles = [role for role in get_args(Role) if f"unpooled {role}" in units]
        rank = parts.get(NameOID.SERIAL_NUMBER, "")
        return cls(
            parts.get(NameOID.COMMON_NAME, ""),
            roles[0] if len(roles) == 1 else None,
            int(rank) if rank.isdecimal() else None,
        )


def _signs_certificates(certificate: x509.Certificate) -> bool:
    return any(isinstance(e.value, x509.KeyUsage) and e.value.key_cert_sign for e in certificate.extensions)


def _revocation_lists(text: bytes) -> list[x509.CertificateRevocationList]:
    """One in DER, or in PEM one for each authority."""
    blocks = re.findall(rb"-----BEGIN X509 CRL-----.+?-----END X509 CRL-----", text, re.S)
    return [*map(x509.load_pem_x509_crl, blocks)] or [x509.load_der_x509_crl(text)]


class Trust:
    """The authorities in a trust root, and what they have revoked."""

    def __init__(self, root: Path | bytes, crl_path: Path | None) -> None:
        roots = x509.load_pem_x509_certificates(root if isinstance(root, bytes) else root.read_bytes())
        # Any self-signed certificate can sign others, so where ours is present only its word gives a role.
        ours = [root for root in roots if Member.claimed_by(root.subject).role == "authority"]
        self.authorities = ours or [*filter(_signs_certificates, roots)]
        self._crl_path, self._crl_text = crl_path, b""
        self._due: datetime | None = None
        self._serials: dict[x509.Name, set[int]] = {}  # the revoked, by their issuer
        self._listed: set[x509.Name] = set()  # the authorities that have a list in the file
        self._read = lru_cache(4096)(self._read_once)
        self._refresh()

    def _issuer(self, certificate: x509.Certificate) -> x509.Certificate | None:
        for authority in self.authorities:
            with suppress(ValueError, TypeError, InvalidSignature):
                certificate.verify_directly_issued_by(authority)
                return authority
        return None

    def _read_once(self, der: bytes) -> tuple[x509.Certificate, Member, list[tuple[x509.Name, int]]]:
        """With the serial numbers whose revocation ends it: its own, then those of the authorities above."""
        chain = [x509.load_der_x509_certificate(der)]
        while (issuer := self._issuer(chain[-1])) and issuer not in chain:
            chain.append(issuer)
        claimed = Member.claimed_by(chain[0].subject)
        serials = [(link.issuer, link.serial_number) for link in chain]
        return chain[0], claimed if chain[1:] else Member(claimed.name), serials

    def _refresh(self) -> None:
        try:
            if self._crl_path and ((text := self._crl_path.read_bytes()) != self._crl_text or not text):
                lists = _revocation_lists(text)
                for crl in lists:
                    keys = [root.public_key() for root in self.authorities if root.subject == crl.issuer]
                    if not any(crl.is_signature_valid(cast(ec.EllipticCurvePublicKey, key)) for key in keys):
                        raise ValueError(f"the federation's authority did not sign it; {_WHO_COUNTS}")
                # Revocation is final, so an older list that is copied in by mistake undoes nothing.
                for crl in lists:
                    self._serials.setdefault(crl.issuer, set()).update(entry.serial_number for entry in crl)
                self._listed = {crl.issuer for crl in lists}
                self._due = min(filter(None, (crl.next_update_utc for crl in lists)), default=None)
                self._crl_text = text
            if self._due and self._due < datetime.now(UTC):
                raise ValueError(f"it expired on {self._due:%Y-%m-%d at %H:%M} UTC; fetch the current one")
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise SettingsError(f"FEDERATED_CRL_PATH: no usable revocation list ({reason})") from None

    def is_revoked(self, der: bytes) -> bool:
        self._refresh()
        certificate, _, serials = self._read(der)
        if any(serial in self._serials.get(issuer, ()) for issuer, serial in serials):
            return True
        if self._crl_path and serials[1:] and certificate.issuer not in self._listed:
            raise SettingsError(
                f"FEDERATED_CRL_PATH: it has no list from {certificate.issuer.rfc4514_string()!r}, "
                "and only the authority that issues a certificate can revoke it"
            )
        return False

    def member(self, der: bytes, at: datetime | None = None) -> Member:
        certificate, member, _ = self._read(der)
        if (
            not certificate.not_valid_before_utc
            <= (at or datetime.now(UTC))
            <= certificate.not_valid_after_utc
        ):
            raise AccessError(f"the certificate of {member.name!r} has expired, or is not valid yet")
        if self.is_revoked(der):
            raise FinalRefusal(f"the certificate of {member.name!r} is revoked")
        if member.role in ("party", "analyst"):
            check_name(member.name)
        if member.role == "party" and member.rank is None:
            raise AccessError(f"the certificate of {member} lacks its rank, as serialNumber in the subject")
        return member

    def author(self, signed: Signed, what: str, at: datetime | None = None) -> Member:
        if signed.certificate is None or signed.signature is None:
            raise AccessError(f"{what} is not signed")
        try:
            certificate, _, serials = self._read(signed.certificate)
            key, member = certificate.public_key(), self.member(signed.certificate, at)
            if not serials[1:]:
                raise UnknownIssuer(
                    f"{what} is signed by a certificate that the authority did not issue. If its issuer "
                    f"{certificate.issuer.rfc4514_string()!r} is the federation's, {_WHO_COUNTS}"
                )
            if member.role is None or not isinstance(key, ec.EllipticCurvePublicKey | rsa.RSAPublicKey):
                raise AccessError(f"{what} is signed by a certificate with no role, or an unusable key")
            if isinstance(key, rsa.RSAPublicKey):
                key.verify(signed.signature, _DOMAIN + signed.text.encode(), *_RSA)
            else:
                key.verify(signed.signature, _DOMAIN + signed.text.encode(), _ELLIPTIC)
        except ValueError, InvalidSignature:
            raise AccessError(f"{what} has a false signature") from None
        return member


@dataclass(frozen=True)
class Credentials:
    """A member's own key and certificate."""

    member: Member
    trust: Trust
    key: ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey
    certificate: bytes

    @classmethod
    def of(cls, settings: ClientSettings) -> Self | None:
        """None without TLS, or with a certificate that has no role."""
        if not (settings.server_cert_path and settings.client_cert_path and settings.client_key_path):
            return None
        try:
            certificate = x509.load_pem_x509_certificate(settings.client_cert_path.read_bytes())
            member = Member.claimed_by(certificate.subject)
            if member.role is None:
                return None
            key = serialization.load_pem_private_key(settings.client_key_path.read_bytes(), None)
            trust = Trust(settings.server_cert_path, settings.crl_path)
        except (OSError, ValueError, TypeError) as error:
            raise SettingsError(
                "FEDERATED_CLIENT_CERT_PATH, FEDERATED_CLIENT_KEY_PATH or FEDERATED_SERVER_CERT_PATH "
                f"is not a readable PEM file ({error})"
            ) from None
        if not isinstance(key, ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey):
            raise SettingsError(
                "FEDERATED_CLIENT_KEY_PATH: a member's key must be an elliptic-curve or RSA key"
            )
        der = certificate.public_bytes(serialization.Encoding.DER)
        if trust.member(der) != member and certificate.issuer != certificate.subject:
            raise AccessError(
                f"the certificate of {member} is issued by {certificate.issuer.rfc4514_string()!r}, "
                f"which is no authority in FEDERATED_SERVER_CERT_PATH; {_WHO_COUNTS}"
            )
        return cls(member, trust, key, der)

    def sign(self, text: str) -> Signed:
        key, data = self.key, _DOMAIN + text.encode()
        signature = key.sign(data, *_RSA) if isinstance(key, rsa.RSAPrivateKey) else key.sign(data, _ELLIPTIC)
        return Signed(text=text, certificate=self.certificate, signature=signature)
