"""Mutual TLS contexts for both ends."""

import ssl
from pathlib import Path

from unpooled.protocol.errors import SettingsError
from unpooled.settings import Settings


class _Unwrapped(ssl.SSLObject):
    """The loop calls these for every 16 KiB record, where even a thin wrapper in Python shows."""

    read = property(lambda self: self._sslobj.read)
    write = property(lambda self: self._sslobj.write)
    pending = property(lambda self: self._sslobj.pending)


def context(settings: Settings) -> ssl.SSLContext | None:
    if not settings.uses_tls:
        return None
    serving = settings.own_key == "server_key_path"
    own, trusted = ("server_cert_path", "client_cert_path")[:: 1 if serving else -1]
    paths: dict[str, Path] = {name: getattr(settings, name) for name in (own, trusted, settings.own_key)}
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if serving else ssl.PROTOCOL_TLS_CLIENT)
    tls.minimum_version = ssl.TLSVersion.TLSv1_2
    tls.sslobject_class = _Unwrapped
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.set_alpn_protocols(["h2"])
    try:
        tls.load_verify_locations(paths[trusted])
    except OSError as error:
        raise SettingsError(
            f"FEDERATED_{trusted.upper()}: not a readable PEM certificate ({error})"
        ) from None
    try:
        tls.load_cert_chain(paths[own], paths[settings.own_key], password=lambda: b"")
    except OSError as error:
        raise SettingsError(
            f"FEDERATED_{own.upper()} and FEDERATED_{settings.own_key.upper()}: "
            f"not a PEM certificate and its unencrypted key ({error})"
        ) from None
    return tls
