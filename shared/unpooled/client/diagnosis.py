"""The steps from a member's settings to its data, each tried alone so that a fault has one cause."""

import asyncio
import os
import secrets
import socket
import ssl
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.metadata import entry_points
from typing import Any, Literal, NamedTuple

from cryptography.hazmat.primitives.serialization import Encoding

from unpooled.protocol.errors import AccessError, DataError, MembershipError, UnpooledError, UsageError
from unpooled.protocol.messages import PROTOCOL, Join, Name, Status, Welcome
from unpooled.runtime import VERSION
from unpooled.security.certificates import read_certificate
from unpooled.security.identity import Member, Trust
from unpooled.settings import Address, RankSettings
from unpooled.transport import tls
from unpooled.transport.dial import HungUp, Line, dial_once, proxy_for, reach
from unpooled.transport.status import ask_status

_STEP_SECONDS = 10
_RENEW_DAYS = 30
_UPGRADE = "Install the same version of Unpooled here and at the tracker."
_ENROL = (
    "Ask the authority to renew an expired certificate (unpooled certs renew), or to sign a new request in "
    "place of a revoked or unknown one (unpooled certs request). If it should be valid, check this clock."
)
_WRONG_HOST = (
    "Dial the tracker by a name in its certificate, or have the authority add this one: "
    "unpooled certs renew --host."
)
_FIXES_BY_OPENSSL_CODE = {
    9: "Check this machine's clock.",
    10: "Check this machine's clock, then have the tracker's certificate renewed: unpooled certs renew.",
    26: "What answers holds a member's certificate, not the tracker's. Tell the authority's keeper.",
    62: _WRONG_HOST,
    64: _WRONG_HOST,
}
_UNTRUSTED = (
    "Set FEDERATED_SERVER_CERT_PATH to this federation's authority.pem. If it is that, a proxy or firewall "
    "may be opening TLS on the way: have the tracker's address exempted."
)


class Finding(NamedTuple):
    verdict: Literal["ok", "skip", "FAIL"]
    step: str
    text: str
    fix: str = ""


class _Fault(Exception):
    """What is wrong, and how to fix it."""


class _Skipped(Exception):
    """Why a step does not apply."""


class _Settings(RankSettings):
    party: Name | None = None
    split: str | None = None


@contextmanager
def _fixed_by(fix: str, what: str = "") -> Iterator[None]:
    try:
        yield
    except (UnpooledError, OSError, UnicodeError) as error:
        private = f" ({error.private})" if isinstance(error, DataError) and error.private else ""
        raise _Fault(f"{what}{str(error) or 'no answer'}{private}", fix) from None


async def examine(data: Sequence[str] | str = (), **settings: Any) -> AsyncIterator[Finding]:
    """A finding for each step, up to the first that fails. Takes no rank, so a worker may be running."""
    case = _Examination(settings, data or os.environ.get("FEDERATED_DATA"))
    steps = {
        "settings": case.load,
        "name": case.resolve,
        "connection": case.connect,
        "TLS": case.shake_hands,
        "identity": case.identify,
        "protocol": case.compare_versions,
        "data": case.find_data,
    }
    try:
        for step, attempt in steps.items():
            try:
                yield Finding("ok", step, await attempt())
            except _Skipped as reason:
                yield Finding("skip", step, str(reason))
            except _Fault as fault:
                yield Finding("FAIL", step, *fault.args)
                return
    finally:
        if case.line:
            case.line.close()


class _Examination:
    def __init__(self, given: dict[str, Any], data: Sequence[str] | str | None) -> None:
        self.given, self.data = given, data
        self.line: Line | None = None
        self.member: Member | None = None
        self.status: Status | None = None
        self.misunderstanding: UnpooledError | None = None

    async def load(self) -> str:
        with _fixed_by("Correct the variable, or give the flag of the same name: unpooled doctor --help."):
            self.settings = settings = _Settings.load(**self.given)
            self.context, self.proxy = tls.context(settings), proxy_for(settings)
            if settings.server_cert_path and settings.client_cert_path:
                self.certificate = read_certificate(settings.client_cert_path)
                self.member = Member.claimed_by(self.certificate.subject)
                self.trust = Trust(settings.server_cert_path, settings.crl_path)
        self.seconds = min(settings.timeout or _STEP_SECONDS, _STEP_SECONDS)
        self.first_hop = settings.server_address
        if self.proxy:
            self.first_hop = Address(self.proxy.hostname or "", self.proxy.port or 80)
        route = f", through the proxy at {self.first_hop}" if self.proxy else ""
        return f"the tracker is at {settings.server_address}{route}"

    async def resolve(self) -> str:
        host, port = self.first_hop
        setting = "FEDERATED_PROXY or HTTPS_PROXY" if self.proxy else "FEDERATED_SERVER_ADDRESS"
        fix = f"Check the spelling in {setting}, and this machine's DNS."
        if not self.proxy:
            fix += " If only a proxy knows outside names, set HTTPS_PROXY."
        with _fixed_by(fix, f"cannot look up {host}: "):
            async with asyncio.timeout(self.seconds):
                found = await asyncio.to_thread(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
        addresses = ", ".join(dict.fromkeys(str(entry[4][0]) for entry in found))
        return f"{host} needs no look-up" if addresses == host else f"{host} is {addresses}"

    async def connect(self) -> str:
        address = self.settings.server_address
        fix = (
            f"Check that the tracker runs, and that firewalls let this machine reach port {address.port}. "
            "If connections must go through a proxy, set HTTPS_PROXY."
        )
        if self.proxy:
            fix = (
                "Check the proxy's address and login (http://user:password@host:port), that it allows "
                f"CONNECT to port {address.port}, and that the tracker runs. FEDERATED_PROXY=none avoids it."
            )
        with _fixed_by(fix, f"cannot reach {address}: "):
            async with asyncio.timeout(self.seconds):
                (await reach(address, self.proxy)).close()
        return f"{address} accepts connections"

    async def shake_hands(self) -> str:
        fix = "Check the port in FEDERATED_SERVER_ADDRESS. If it is right, the tracker " + (
            "runs without TLS: give it its certificate."
            if self.context
            else "needs TLS: set the variables that unpooled certs env prints."
        )
        with _fixed_by(fix, "no tracker answers: "):
            try:
                self.line = await dial_once(self.settings, self.context)
            except ssl.SSLCertVerificationError as error:
                fix = _FIXES_BY_OPENSSL_CODE.get(error.verify_code, _UNTRUSTED)
                raise _Fault(f"the tracker's certificate is refused: {error.verify_message}", fix) from None
            except AccessError as error:
                raise _Fault(str(error), "The tracker needs a new key and certificate.") from None
            except HungUp:
                # With TLS this comes after the handshake, so the fault lies with our own certificate.
                if not self.context:
                    raise
        if not self.context:
            raise _Skipped("not set up: the link is plaintext")
        return f"the tracker's certificate is trusted for {self.settings.server_address.host}"

    async def identify(self) -> str:
        with _fixed_by(_ENROL):
            if self.member:
                self.trust.member(self.certificate.public_bytes(Encoding.DER))
            if self.line is None:
                raise AccessError("the tracker hangs up: it does not trust FEDERATED_CLIENT_CERT_PATH")
        if self.member and self.member.role == "tracker":
            raise _Fault("this is the tracker's own certificate", "Use a party's or an analyst's.")
        try:
            await self._call(self.line)
        except AccessError as error:
            raise _Fault(f"the tracker refuses: {error}", _ENROL) from None
        except (UsageError, MembershipError) as error:
            self.misunderstanding = error
        except UnpooledError as error:
            raise _Fault(f"the tracker fails: {error}", "The fault is not here: tell its operator.") from None
        self._check_place()
        if self.member is None:
            raise _Skipped("without TLS there are no certificates")
        expiry = self.certificate.not_valid_after_utc
        rank = "" if self.member.rank is None else f", rank {self.member.rank}"
        soon = "; renew it soon" if (expiry - datetime.now(UTC)).days < _RENEW_DAYS else ""
        return f"{self.member}{rank}, valid until {expiry:%Y-%m-%d}{soon}"

    async def _call(self, line: Line) -> None:
        if self.member is None or self.member.role:
            self.status = await ask_status(line, timeout=self.seconds)
            return
        # A certificate with no role may only join a run, so it joins one that nobody else knows.
        link = await line.call("Collect")
        await link.send(Join(task_id=f"doctor-{secrets.token_hex(8)}"))
        await link.opening(Welcome)

    def _check_place(self) -> None:
        """What the tracker would say to this party's worker."""
        name, rank = self.settings.party, self.settings.rank
        if self.member and self.member.role == "party":
            for setting, stated, held in (
                ("PARTY", name, self.member.name),
                ("RANK", rank, self.member.rank),
            ):
                if stated not in (None, held):
                    raise _Fault(
                        f"FEDERATED_{setting} is {stated!r}, but the certificate says {held!r}",
                        f"Unset FEDERATED_{setting}: the certificate decides.",
                    )
            name, rank = self.member.name, self.member.rank
        if self.status is None:
            return
        size = self.status.world_size
        with _fixed_by("Agree on the ranks and on FEDERATED_WORLD_SIZE with the tracker's operator."):
            if self.settings.world_size not in (None, size):
                raise MembershipError(f"the tracker's world size is {size}, not {self.settings.world_size}")
            if rank is not None and rank >= size and not (self.member and self.member.role):
                raise MembershipError(f"rank {rank} is outside the tracker's world size of {size}")
            for other in self.status.parties:
                if other.connected and other.rank == rank and name not in (None, other.name):
                    raise MembershipError(f"{other.name!r} is connected with rank {rank}")

    async def compare_versions(self) -> str:
        if self.misunderstanding:
            raise _Fault(str(self.misunderstanding), _UPGRADE)
        if self.status is None:
            return f"both ends speak protocol {PROTOCOL}"
        versions = f"version {VERSION} here, {self.status.version} at the tracker"
        if self.status.protocol != PROTOCOL:
            raise _Fault(
                f"the tracker speaks protocol {self.status.protocol}, not {PROTOCOL}; {versions}", _UPGRADE
            )
        return f"protocol {PROTOCOL}; {versions}"

    async def find_data(self) -> str:
        if self.status is None:
            raise _Skipped("a certificate with no role gets plain collectives only")
        is_party = self.member.role == "party" if self.member else bool(self.data or self.settings.party)
        if not is_party:
            return _common_datasets(self.status)
        if not self.data:
            raise _Skipped("give --data NAME=PATH, or set FEDERATED_DATA, to have it read")
        with _fixed_by("Correct the setting or the file; unpooled inspect PATH shows how a file is read."):
            check = entry_points(group="unpooled.services")["check_data"].load()
            return str(await asyncio.to_thread(check, self.given | {"data": self.data}))


def _common_datasets(status: Status) -> str:
    if absent := [party.name or f"rank {party.rank}" for party in status.parties if not party.connected]:
        raise _Fault(
            f"not connected: {', '.join(absent)}",
            "Start the worker at each. If it runs, unpooled doctor there says why it cannot join.",
        )
    names = sorted({name for party in status.parties for name in party.datasets})
    gaps = [
        f"{name!r} is not served by {', '.join(lacking)}"
        for name in names
        if (lacking := [str(party.name) for party in status.parties if name not in party.datasets])
    ]
    if gaps or not names:
        raise _Fault(
            "; ".join(gaps) or "no party serves a dataset",
            "Give every party's worker the same names in --data NAME=PATH.",
        )
    return f"every party is connected and serves {', '.join(names)}"
