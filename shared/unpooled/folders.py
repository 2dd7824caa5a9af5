"""Where a user's caches go."""

import atexit
import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs


@cache
def _temporary() -> Path:
    """With a name that nobody can foresee, since compiled code is loaded from it."""
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="unpooled-"), ignore_errors=True)
    return Path(folder)


def cache_folder() -> Path:
    """With no home folder to write in, one that goes when the program ends."""
    with suppress(OSError, RuntimeError):
        if os.access(folder := platformdirs.user_cache_path("unpooled", ensure_exists=True), os.W_OK):
            return folder
    return _temporary()
