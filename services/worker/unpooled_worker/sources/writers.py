"""Whether a program is still writing a file. Its times cannot tell a pause from the end."""

import os
import re
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
lazy import fcntl

_IDLE_SECONDS = 600
_PAUSE_SECONDS = 0.5
# A spreadsheet program holds these open after saving them, and half of one cannot be read.
_WORKBOOKS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
_WITH_AN_END = {*_WORKBOOKS, ".parquet", ".arrow", ".feather", ".npy"}


def wait_out_pause(paths: list[Path]) -> None:
    """A writer may close a file, or a folder's last one, between appends. A single typed file has an end."""
    if len(paths) > 1 or not {path.suffix.lower() for path in paths} <= _WITH_AN_END:
        with suppress(OSError):
            age = time.time() - max(path.stat().st_mtime for path in paths)
            time.sleep(_PAUSE_SECONDS - age if 0 <= age < _PAUSE_SECONDS else 0)


def is_being_written(path: Path) -> bool:
    """Whether it changed lately and is open for writing. False where the system does not say."""
    if sys.platform != "linux" or path.suffix.lower() in _WORKBOOKS:
        return False

    with suppress(OSError):  # such as for a file of another user, who alone may take a lease
        status = path.stat()
        if time.time() - status.st_ctime < _IDLE_SECONDS:
            with path.open("rb") as file:
                # A writer that comes during the lease sends its holder a signal, and the usual one kills.
                fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
                try:
                    fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                except BlockingIOError:
                    return not _is_remote(status.st_dev)
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False


def _is_remote(device: int) -> bool:
    """NFS and SMB refuse leases for reasons of their own."""
    mount = rb"^\d+ \d+ %d:%d .* - (nfs|cifs|smb)" % (os.major(device), os.minor(device))
    return re.search(mount, Path("/proc/self/mountinfo").read_bytes(), re.M) is not None
