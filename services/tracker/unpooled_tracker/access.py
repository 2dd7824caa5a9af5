"""What each certificate may do at the tracker. Without TLS there are no names to check."""

lazy from cryptography.hazmat.primitives.serialization import Encoding

from unpooled.protocol.errors import AccessError, MembershipError, SettingsError
from unpooled.protocol.messages import PROTOCOL
from unpooled.transport.http2 import Connection
from unpooled_tracker.settings import TrackerSettings
lazy from unpooled.security.certificates import read_certificate
lazy from unpooled.security.identity import Member, Trust


class Access:
    def __init__(self, settings: TrackerSettings) -> None:
        self._world_size = settings.world_size
        self._trust, self.own_is_revoked = None, False
        if settings.client_cert_path and settings.server_cert_path:
            self._trust = Trust(settings.client_cert_path, settings.crl_path)
            # Fails now, and not at the first call, if the list is not from the authority that issues.
            own = read_certificate(settings.server_cert_path).public_bytes(Encoding.DER)
            self.own_is_revoked = self._trust.is_revoked(own)

    def member(self, connection: Connection) -> Member | None:
        try:
            return self._trust.member(connection.certificate or b"") if self._trust else None
        except SettingsError as error:
            raise SettingsError(f"the tracker's {error}") from None

    def is_revoked(self, certificate: bytes) -> bool:
        return bool(self._trust and self._trust.is_revoked(certificate))

    def require(self, connection: Connection, action: str, *roles: str | None) -> Member | None:
        member = self.member(connection)
        if member and member.role not in roles:
            raise AccessError(f"{member} may not {action}")
        return member

    def rank(self, member: Member | None, wanted: int | None) -> int | None:
        """A party's certificate fixes its rank."""
        if member is None or member.role is None:
            return wanted
        if wanted not in (None, member.rank):
            raise AccessError(
                f"{member} has rank {member.rank} by its certificate, and may not take rank {wanted}"
            )
        return member.rank

    def check_terms(self, protocol: int, world_size: int | None = None) -> None:
        if protocol != PROTOCOL:
            raise MembershipError(
                f"the tracker speaks protocol {PROTOCOL}, not {protocol}: upgrade the older end"
            )
        if world_size not in (None, self._world_size):
            raise MembershipError(f"the tracker's world size is {self._world_size}, not {world_size}")
