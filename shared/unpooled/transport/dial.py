"""Reaching the tracker: through a proxy if need be, and again with backoff."""

import asyncio
import base64
import random
import socket
import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field
from urllib.parse import SplitResult, unquote, urlsplit
lazy import urllib.request

from aiohappyeyeballs import start_connection

from unpooled.protocol.errors import AccessError, FinalRefusal, LinkError, SettingsError
from unpooled.runtime import log
from unpooled.settings import ABSENT_SECONDS, Address, ClientSettings
from unpooled.transport import tls
from unpooled.transport.http2 import Connection, client_connection
from unpooled.transport.link import Link, path
lazy from unpooled.security.identity import Trust

_ATTEMPT_SECONDS = 15
_NEXT_ADDRESS_SECONDS = 0.25


def backoff() -> Iterator[float]:
    """Pauses that double up to a few seconds, with jitter so that parties do not return in step."""
    pause = 0.02
    while True:
        yield pause * random.uniform(0.5, 1)
        pause = min(2 * pause, 3)


def proxy_for(settings: ClientSettings) -> SplitResult | None:
    url = settings.proxy
    if url is None and not urllib.request.proxy_bypass(str(settings.server_address)):
        url = urllib.request.getproxies().get("https")
    if url in (None, "none"):
        return None
    try:
        proxy = urlsplit(url if "://" in url else f"http://{url}")
        if proxy.scheme != "http" or not proxy.hostname:
            raise ValueError
        distant = not Address(proxy.hostname, proxy.port or 80).is_loopback
    except ValueError:
        raise SettingsError(
            "FEDERATED_PROXY or HTTPS_PROXY: expected http://[user:password@]host:port"
        ) from None
    return None if distant and settings.server_address.is_loopback else proxy


async def _connected(host: str, port: int) -> socket.socket:
    """Tries a name's addresses side by side, so that a dead one does not use up the attempt."""
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return await start_connection(found, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS)


async def reach(target: Address, proxy: SplitResult | None) -> socket.socket:
    """A socket whose other end is `target`. The caller sets the deadline."""
    if proxy is None:
        return await _connected(*target)
    request = f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n"
    if proxy.username:
        login = base64.b64encode(unquote(f"{proxy.username}:{proxy.password or ''}").encode()).decode()
        request += f"Proxy-Authorization: Basic {login}\r\n"
    loop = asyncio.get_running_loop()
    with await _connected(proxy.hostname or "", proxy.port or 80) as line:
        await loop.sock_sendall(line, f"{request}\r\n".encode())
        # Byte by byte: to read ahead would swallow the tracker's first frames.
        reply = b""
        while (
            not reply.endswith(b"\r\n\r\n") and len(reply) < 16384 and (byte := await loop.sock_recv(line, 1))
        ):
            reply += byte
        code, said = reply.split()[1:2], f"the proxy answered {reply.partition(bytes([13]))[0][:80]!r}"
        if code == [b"407"]:
            raise FinalRefusal(f"{said}: check the login in FEDERATED_PROXY or HTTPS_PROXY")
        if code != [b"200"]:
            raise ConnectionError(said)
        return line.dup()


@dataclass(frozen=True)
class Line:
    """A connection to the tracker."""

    connection: Connection
    address: Address
    token: str | None = field(repr=False)

    async def call(self, method: str) -> Link:
        return Link(await self.connection.open(path(method), str(self.address), self.token))

    def close(self) -> None:
        self.connection.abort()


async def dial_once(settings: ClientSettings, context: ssl.SSLContext | None) -> Line:
    loop, address = asyncio.get_running_loop(), settings.server_address

    def factory() -> Connection:
        return client_connection(settings.ping_timeout)

    name = address.host if context else None
    async with asyncio.timeout(min(_ATTEMPT_SECONDS, settings.timeout or ABSENT_SECONDS)):
        line = await reach(address, proxy_for(settings))
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _, connection = await loop.create_connection(factory, sock=line, ssl=context, server_hostname=name)
        try:
            # A tracker that refuses our certificate hangs up only after the handshake.
            answered = await connection.alive()
            if settings.crl_path and settings.server_cert_path and connection.certificate:
                trust = Trust(settings.server_cert_path, settings.crl_path)
                if trust.is_revoked(connection.certificate):  # not final: it may get a new one
                    raise AccessError("the certificate of the tracker is revoked")
        except BaseException:
            connection.abort()
            raise
    if not answered:
        raise HungUp(connection.lost.result())
    return Line(connection, address, settings.token)


class HungUp(ConnectionError):
    """Something accepted the connection and dropped it without a word."""


async def dial(settings: ClientSettings, again: bool = False) -> Line:
    """`again`: these settings have worked, so what hangs up before TLS is a relay with no tracker yet."""
    loop, context = asyncio.get_running_loop(), tls.context(settings)
    deadline = loop.time() + (settings.timeout or ABSENT_SECONDS)
    pauses, attempts, hang_ups = backoff(), 0, 0
    while True:
        attempts += 1
        try:
            return await dial_once(settings, context)
        except ssl.SSLError as error:
            raise AccessError(
                f"TLS with the tracker at {settings.server_address} failed: "
                f"{getattr(error, 'verify_message', None) or error.reason}"
            ) from None
        except OSError as error:
            hang_ups = hang_ups + 1 if isinstance(error, HungUp) else 0
            pause = next(pauses)
            spent = settings.retry is not None and attempts >= settings.retry
            if (hang_ups >= 7 and (context or not again)) or spent or loop.time() + pause > deadline:
                if hang_ups and context:
                    raise AccessError(
                        f"the tracker at {settings.server_address} hangs up: it does not trust "
                        "FEDERATED_CLIENT_CERT_PATH (unknown or expired)"
                    ) from None
                cause = "it hangs up; does it need TLS?" if hang_ups else str(error) or "no answer"
                raise LinkError(
                    f"cannot reach the tracker at {settings.server_address} "
                    f"after {attempts} attempt{'s' * (attempts > 1)}: {cause}"
                ) from None
            if attempts == 1:
                log(
                    "waiting for the tracker",
                    address=str(settings.server_address),
                    error=str(error) or "no answer",
                )
            await asyncio.sleep(pause)
