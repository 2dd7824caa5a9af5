"""The tracker's check on itself, for a container that holds no other certificate."""

import asyncio
import ssl
from pathlib import Path

lazy from cryptography.x509 import ExtendedKeyUsage
lazy from cryptography.x509.oid import ExtendedKeyUsageOID

from unpooled.protocol.errors import LinkError
from unpooled.settings import Address, ClientSettings
from unpooled.transport import fields, tls
from unpooled.transport.dial import HungUp, dial_once
from unpooled_tracker.access import Access
from unpooled_tracker.health import CHECK, SERVING
from unpooled_tracker.settings import TrackerSettings
lazy from unpooled.security.certificates import read_certificate

_SECONDS = 5
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def _only_serves(path: Path) -> bool:
    stated = [extension.value for extension in read_certificate(path).extensions]
    return any(
        isinstance(uses, ExtendedKeyUsage) and ExtendedKeyUsageOID.CLIENT_AUTH not in uses for uses in stated
    )


async def probe(settings: TrackerSettings) -> None:
    if Access(settings).own_is_revoked:  # this also fails if the list cannot be used, as every call would
        raise LinkError(
            "the tracker's own certificate is revoked, so members refuse it; enrol it anew and restart it"
        )
    host, port = settings.server_address
    address = Address(_LOOPBACK_OF.get(host, host), port)
    client = ClientSettings.model_construct(
        server_address=address,
        proxy="none",
        server_cert_path=settings.server_cert_path,
        client_cert_path=settings.server_cert_path,
        client_key_path=settings.server_key_path,
    )
    if context := tls.context(client):
        # The listening address need not be in the certificate. The root covers a renewal before its restart.
        context.check_hostname = False
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.load_verify_locations(settings.client_cert_path)
    try:
        async with asyncio.timeout(_SECONDS):
            line = await dial_once(client, context)
            try:
                call = await line.connection.open(CHECK, str(address), settings.token)
                await call.send(b"")
                if bytes(await call.receive(1024) or b"") != fields.number(1, SERVING):
                    raise LinkError(f"the tracker at {address} is stopping")
            finally:
                line.close()
    except OSError as error:
        # No call is open to a certificate that is for servers only. That the handshake was done must do.
        if (
            isinstance(error, HungUp)
            and settings.server_cert_path
            and _only_serves(settings.server_cert_path)
        ):
            return
        raise LinkError(f"the tracker at {address} is not serving: {str(error) or 'no answer'}") from None
