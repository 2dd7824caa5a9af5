"""`python -m unpooled_worker.precompile` compiles ahead, so that no first request waits for it."""

import compileall
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path

import numba

import unpooled
import unpooled_worker
from unpooled.compiled import KERNELS

_MAX_PROCESSES = 4
_PACKAGES = [Path(str(module.__file__)).parent for module in (unpooled_worker, unpooled)]


def _done() -> Path:
    """It is there once this install's kernels are compiled."""
    changed = max(path.stat().st_mtime_ns for package in _PACKAGES for path in package.rglob("*.py"))
    return Path(
        numba.config.CACHE_DIR or _PACKAGES[0] / "__pycache__", f"compiled-{numba.__version__}-{changed}"
    )


@contextmanager
def _another(*flags: str) -> Iterator[subprocess.Popen[bytes]]:
    command, quiet = [sys.executable, "-P", "-m", "unpooled_worker.precompile", *flags], subprocess.DEVNULL
    own = os.environ | {"NUMBA_CACHE_DIR": numba.config.CACHE_DIR}
    with subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, env=own) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def behind() -> Iterator[None]:
    """Beside a worker that has just started."""
    with ExitStack() as stack:
        if not _done().exists():
            stack.enter_context(_another("--alone"))
        yield


def main() -> None:
    with ExitStack() as stack:
        count = 0 if sys.argv[1:] else min(os.process_cpu_count() or 1, _MAX_PROCESSES) - 1
        for _ in range(count):
            stack.enter_context(_another("--alone"))
        for package in _PACKAGES:
            if not sys.argv[1:]:  # an editable install has no bytecode, and Python may be told to write none
                compileall.compile_dir(package, quiet=2)
            for path in sorted(package.rglob("*.py")):
                if "\n@kernel(" in path.read_text("utf-8"):
                    import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))
        for kernel in [kernel for kernel in KERNELS if not kernel.load(0)]:
            kernel.load()
    with suppress(OSError):
        _done().touch()


if __name__ == "__main__":
    main()
