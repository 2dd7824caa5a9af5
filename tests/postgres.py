"""A real PostgreSQL server on loopback, for as long as a `with` block lasts."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import pytest

PASSWORD = "s3cr:t/@ &%41é"  # with each mark that an address must escape


def programs():
    """The folder of the server's programs, which Debian keeps off the PATH."""
    found = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")), shutil.which("initdb")]
    return next((Path(path).resolve().parent for path in reversed(found) if path), None)


@dataclass
class Server:
    port: int
    password: str = PASSWORD

    @property
    def url(self):
        """Without the password, as a source states it."""
        return f"postgresql://party@127.0.0.1:{self.port}/postgres"

    def connect(self):
        from adbc_driver_postgresql import dbapi

        return dbapi.connect(f"{self.url}?password={quote(self.password, safe='')}", autocommit=True)

    def run(self, script):
        with self.connect() as connection, connection.cursor() as cursor:
            cursor.executescript(script)

    def rows(self, query):
        with self.connect() as connection, connection.cursor() as cursor:
            cursor.execute(query)
            return cursor.fetchall()

    def load(self, name, table):
        """Store an Arrow table."""
        with self.connect() as connection, connection.cursor() as cursor:
            cursor.adbc_ingest(name, table, mode="replace")


@contextmanager
def postgres():
    if (tools := programs()) is None:
        # As `unavailable` in conftest.py, which other folders' files of that name hide from an import.
        in_ci = os.environ.get("CI") and (Path(__file__).resolve().parents[2] / "shared").is_dir()
        (pytest.fail if in_ci else pytest.skip)("PostgreSQL's server is not installed")
    with tempfile.TemporaryDirectory() as folder:
        how = {"cwd": folder, "env": {"LC_ALL": "C"}}
        Path(folder, "password").write_text(PASSWORD, encoding="utf-8")
        if os.geteuid() == 0:  # it refuses to run as root
            how["user"] = "nobody"
            for path in folder, f"{folder}/password":
                shutil.chown(path, "nobody")
        setup = "-D data -U party --pwfile password -A scram-sha-256 -E UTF8 --no-sync"
        subprocess.run([tools / "initdb", *setup.split()], check=True, stdout=subprocess.DEVNULL, **how)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = [tools / "postgres", "-D", "data", "-F", "-h", "127.0.0.1", "-p", str(port), "-k", ""]
        with subprocess.Popen(command, stderr=subprocess.PIPE, **how) as process:
            log = threading.Thread(target=process.stderr.read)
            try:
                said = b""
                while b"ready to accept connections" not in said:
                    line = process.stderr.readline()
                    assert line, said.decode()
                    said += line
                log.start()
                yield Server(port)
            finally:
                process.send_signal(signal.SIGQUIT)
                if log.is_alive():
                    log.join()
