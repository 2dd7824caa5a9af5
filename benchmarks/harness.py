"""What the benchmarks share: processes that are always ended, trackers, certificates and a slow link."""

import os
import platform
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

HERE = Path(__file__).resolve().parent
TRACKER = [sys.executable, "-c", "from unpooled.cli.app import main; main()", "tracker"]
_XGBOOST_SERVER = """
import os
from xgboost.federated import run_federated_server

given = {name[10:].lower(): value for name, value in os.environ.items() if name.startswith("FEDERATED_")}
paths = {name: given.get(name) for name in ("server_key_path", "server_cert_path", "client_cert_path")}
run_federated_server(int(given["world_size"]), int(given["server_address"].split(":")[1]), **paths)
"""
XGBOOST_TRACKER = [sys.executable, "-c", _XGBOOST_SERVER]


def isolate() -> None:
    """Start this program again where there is only loopback: XGBoost's tracker listens everywhere."""
    if [name for _, name in socket.if_nameindex()] == ["lo"] or os.environ.get("BENCHMARK_ISOLATED"):
        return
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    command = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *sys.orig_argv]
    os.execvpe("unshare", command, os.environ | {"BENCHMARK_ISOLATED": "1"})


def machine() -> str:
    return f"{os.cpu_count()} cores, Python {platform.python_version()}, load {os.getloadavg()[0]:.1f}"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def megabytes(pid: int, field: str = "VmHWM") -> float:
    """A process's peak resident memory, or with "VmRSS" its current one."""
    lines = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(lines[field].split()[0]) * 1024 / 1e6


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def save_csv(path: Path, table: Any) -> None:
    """With no header, and every digit."""
    import pyarrow.csv

    columns = pyarrow.table({str(place): column for place, column in enumerate(table.T)})
    pyarrow.csv.write_csv(columns, path, pyarrow.csv.WriteOptions(include_header=False))


def self_signed(folder: Path) -> dict[str, str]:
    """TLS settings by XGBoost's convention: one self-signed pair for the tracker, one for all clients."""
    settings = {}
    for side in ("server", "client"):
        key, now = rsa.generate_private_key(65537, 2048), datetime.now(UTC)
        name = x509.Name.from_rfc4514_string("CN=localhost")
        builder = x509.CertificateBuilder(
            name, name, key.public_key(), x509.random_serial_number(), now - timedelta(1), now + timedelta(1)
        ).add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
        contents = {
            "cert": builder.sign(key, hashes.SHA256()).public_bytes(pem),
            "key": key.private_bytes(pem, form, serialization.NoEncryption()),
        }
        for kind, content in contents.items():
            (file := folder / f"{side}-{kind}.pem").write_bytes(content)
            settings[f"{side}_{kind}_path"] = str(file)
    return settings


@contextmanager
def started(
    command: Sequence[str], settings: Mapping[str, object], **options: Any
) -> Iterator[subprocess.Popen[str]]:
    """Run a command with these settings as its only FEDERATED_* variables, and kill it afterwards."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("FEDERATED_")}
    env |= {f"FEDERATED_{name.upper()}": str(value) for name, value in settings.items()}
    with subprocess.Popen(command, env=env | {"OPENBLAS_NUM_THREADS": "1"}, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@dataclass(frozen=True)
class Service:
    process: subprocess.Popen[str]
    port: int
    settings: dict[str, Any]  # for its clients


@contextmanager
def serving(command: Sequence[str], **settings: Any) -> Iterator[Service]:
    """Start a server, such as TRACKER, that listens at FEDERATED_SERVER_ADDRESS."""
    port = free_port()
    settings["server_address"] = f"localhost:{port}"
    with started(command, {"log_level": "warning"} | settings, stdout=subprocess.DEVNULL) as process:
        deadline = time.monotonic() + 60
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", port)).close()
                break
            time.sleep(0.02)
        else:
            raise RuntimeError(f"{command} did not start listening")
        yield Service(process, port, {k: v for k, v in settings.items() if k != "server_key_path"})


@contextmanager
def slow_link(service: Service, round_trip_ms: float = 40, megabits: float = 100) -> Iterator[Service]:
    """The same service, with a line of this delay and speed for each connection."""
    relay = [sys.executable, str(HERE / "slow_link.py"), str(service.port), str(round_trip_ms), str(megabits)]
    with serving(relay) as near:
        yield Service(service.process, near.port, service.settings | near.settings)
