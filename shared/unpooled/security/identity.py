"""Who a certificate says its holder is, and signatures by that holder."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Literal, Self, cast, get_args

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.x509.oid import NameOID

from unpooled.protocol.errors import AccessError, SettingsError
from unpooled.protocol.messages import Signed
from unpooled.settings import ClientSettings

Role = Literal["authority", "tracker", "party", "analyst"]
_SIGNATURE = ec.ECDSA(SHA256())
_DOMAIN = b"unpooled signed text 1\n"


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
        roles = {f"unpooled {role}": role for role in get_args(Role)}
        rank = parts.get(NameOID.SERIAL_NUMBER, "")
        return cls(
            parts.get(NameOID.COMMON_NAME, ""),
            roles.get(parts.get(NameOID.ORGANIZATIONAL_UNIT_NAME, "")),
            int(rank) if rank.isdecimal() else None,
        )


class Trust:
    """The authorities in a trust root, and what they have revoked."""

    def __init__(self, root: Path | bytes, crl_path: Path | None) -> None:
        roots = x509.load_pem_x509_certificates(root if isinstance(root, bytes) else root.read_bytes())
        # Any self-signed certificate can sign others, so only our authority's word gives a role.
        self.authorities = [root for root in roots if Member.claimed_by(root.subject).role == "authority"]
        self._crl_path = crl_path
        self._crl: tuple[bytes, frozenset[int]] | None = None
        self._read = lru_cache(4096)(self._read_once)
        self._revoked()

    def _read_once(self, der: bytes) -> tuple[x509.Certificate, Member]:
        certificate = x509.load_der_x509_certificate(der)
        claimed = Member.claimed_by(certificate.subject)
        for authority in self.authorities:
            try:
                certificate.verify_directly_issued_by(authority)
            except ValueError, TypeError, InvalidSignature:
                continue
            return certificate, claimed
        return certificate, Member(claimed.name)

    def _revoked(self) -> frozenset[int]:
        if self._crl_path is None:
            return frozenset()
        try:
            text = self._crl_path.read_bytes()
            if self._crl is None or self._crl[0] != text:
                crl = x509.load_pem_x509_crl(text)
                keys = [cast(ec.EllipticCurvePublicKey, root.public_key()) for root in self.authorities]
                if not any(map(crl.is_signature_valid, keys)):
                    raise ValueError("the federation's authority did not sign it")
                # Revocation is final, so an older list that is copied in by mistake undoes nothing.
                known = self._crl[1] if self._crl else frozenset()
                self._crl = text, known | {entry.serial_number for entry in crl}
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise SettingsError(f"FEDERATED_CRL_PATH: no usable revocation list ({reason})") from None
        return self._crl[1]

    def is_revoked(self, der: bytes) -> bool:
        return self._read(der)[0].serial_number in self._revoked()

    def member(self, der: bytes, at: datetime | None = None) -> Member:
        certificate, member = self._read(der)
        if (
            not certificate.not_valid_before_utc
            <= (at or datetime.now(UTC))
            <= certificate.not_valid_after_utc
        ):
            raise AccessError(f"the certificate of {member.name!r} has expired, or is not valid yet")
        if self.is_revoked(der):
            raise AccessError(f"the certificate of {member.name!r} is revoked")
        return member

    def author(self, signed: Signed, what: str, at: datetime | None = None) -> Member:
        if signed.certificate is None or signed.signature is None:
            raise AccessError(f"{what} is not signed")
        try:
            key = self._read(signed.certificate)[0].public_key()
            member = self.member(signed.certificate, at)
            if member.role is None or not isinstance(key, ec.EllipticCurvePublicKey):
                raise AccessError(f"{what} is signed by a certificate that the authority did not issue")
            key.verify(signed.signature, _DOMAIN + signed.text.encode(), _SIGNATURE)
        except ValueError, InvalidSignature:
            raise AccessError(f"{what} has a false signature") from None
        return member


@dataclass(frozen=True)
class Credentials:
    """A member's own key and certificate."""

    member: Member
    trust: Trust
    key: ec.EllipticCurvePrivateKey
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
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise SettingsError("FEDERATED_CLIENT_KEY_PATH: a member's key must be an elliptic-curve key")
        der = certificate.public_bytes(serialization.Encoding.DER)
        trust.member(der)
        return cls(member, trust, key, der)

    def sign(self, text: str) -> Signed:
        signature = self.key.sign(_DOMAIN + text.encode(), _SIGNATURE)
        return Signed(text=text, certificate=self.certificate, signature=signature)
