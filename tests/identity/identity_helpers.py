import asyncio
import os
import shutil
import socket
import sys
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256

from unpooled.protocol.messages import Hello, Welcome
from unpooled.security import certificates
from unpooled.security.certificates import Authority
from unpooled.settings import ClientSettings
from unpooled.transport.dial import dial
from unpooled.transport.status import ask_status
from unpooled_tracker.server import tracker
from unpooled_tracker.settings import TrackerSettings

PEM = serialization.Encoding.PEM


class Federation(AsyncExitStack):
    """A trial's certificates for the parties north and south, and a real tracker once started."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.files = certificates.trial(folder, ["north", "south"])
        self.authority = Authority(folder / "authority")

    async def start(self, holder="tracker", **more):
        files = self.files[holder] if holder else {}
        given = {"server_address": "127.0.0.1:0", "world_size": 2, **files, **more}
        self.address = await self.enter_async_context(tracker(TrackerSettings.load(**given)))

    def settings(self, name, **more):
        files = self.files[name] if name else {}
        return {"server_address": str(self.address), "retry": 1, "timeout": 5, **files, **more}

    async def dial(self, name, **more):
        line = await dial(ClientSettings.load(**self.settings(name, **more)))
        self.callback(line.close)
        return line

    async def status(self, name, **more):
        return await ask_status(await self.dial(name, **more))

    async def open(self, name, method, head, reply=Welcome):
        link = await (await self.dial(name)).call(method)
        await link.send(head)
        await link.opening(reply)
        return link

    async def connect(self, name, **hello):
        return await self.open(name, "Connect", Hello(**{"version": "1.2", "datasets": ["heart"], **hello}))

    def enrol(self, name, role, *, expired=False, **terms):
        home = self.folder / name
        certificates.request(home, name)
        now = datetime.now(UTC) - timedelta(days=400 * expired)
        Authority(self.authority.folder, now).sign(home / "request.pem", home, role, **terms)
        self.files[name] = certificates.member_settings(home)

    def revoke(self, name, tell=("tracker",)):
        self.authority.revoke(name)
        for member in tell:
            shutil.copy(self.authority.folder / "revoked.pem", self.files[member]["crl_path"])

    def outsider(self, name, subject=None, issuer=None):
        """A certificate that the authority did not issue: self-signed, or signed by another outsider."""
        key = ec.generate_private_key(ec.SECP256R1())
        subject = subject or x509.Name.from_rfc4514_string(f"CN={name}")
        issuer_name, issuer_key = issuer or (subject, key)
        now = datetime.now(UTC)
        certificate = (
            x509.CertificateBuilder(issuer_name, subject, key.public_key(), x509.random_serial_number())
            .not_valid_before(now - timedelta(1))
            .not_valid_after(now + timedelta(90))
            .add_extension(x509.BasicConstraints(issuer is None, None), critical=True)
            .sign(issuer_key, SHA256())
        )
        path = self.folder / f"{name}.pem"
        secret = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        path.write_bytes(certificate.public_bytes(PEM) + secret)
        self.files[name] = self.files["analyst"] | {"client_cert_path": path, "client_key_path": path}
        return subject, key

    def trust_at_tracker(self, name):
        certificate = certificates.read_certificate(self.files[name]["client_cert_path"])
        with open(self.files["tracker"]["client_cert_path"], "ab") as root:
            root.write(certificate.public_bytes(PEM))

    def pose_as_tracker(self, name):
        own = self.files[name]
        self.files["tracker"] |= {
            "server_cert_path": own["client_cert_path"],
            "server_key_path": own["client_key_path"],
        }

    def closed_port(self):
        """Bound, so that nothing else can take it, but not listening."""
        holder = self.enter_context(socket.socket())
        holder.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{holder.getsockname()[1]}"

    async def proxy(self, login=None):
        """An HTTP proxy that joins every CONNECT to the tracker. Returns its address and its requests."""
        asked = []

        async def pump(reader, writer):
            with suppress(ConnectionError):
                while data := await reader.read(1 << 16):
                    writer.write(data)
            writer.close()

        async def serve(reader, writer):
            head = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")
            asked.append(head[0])
            if login and f"Proxy-Authorization: Basic {login}" not in head:
                writer.write(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
                writer.close()
                return
            far_reader, far_writer = await asyncio.open_connection(*self.address)
            writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

        server = await asyncio.start_server(serve, "127.0.0.1", 0)
        self.callback(server.close)
        return f"127.0.0.1:{server.sockets[0].getsockname()[1]}", asked


async def trial_federation(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith("FEDERATED_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    async with Federation(tmp_path / "trial") as federation:
        yield federation


async def command(*arguments, settings=None, cwd=None):
    """Run `unpooled` with these settings as variables. Returns its exit code and all that it printed."""
    variables = {f"FEDERATED_{name.upper()}": str(value) for name, value in (settings or {}).items()}
    process = await asyncio.create_subprocess_exec(
        Path(sys.executable).with_name("unpooled"),
        *arguments,
        env=os.environ | variables | {"COLUMNS": "80"},
        cwd=cwd,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    output, _ = await process.communicate()
    return process.returncode, output.decode()
