"""How the few loops that numpy cannot make fast are compiled: at first use, and once for a machine."""

import os
import shutil
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys
lazy import filelock

from unpooled.folders import cache_folder

# An install that cannot be written to is compiled into the user's own folder, or else into a temporary one.
if not numba.config.CACHE_DIR and not os.access(Path(__file__).parent, os.W_OK):
    numba.config.CACHE_DIR = str(cache_folder() / "kernels")

_PATIENCE = 120  # seconds, for another process's compiler
KERNELS: list[Kernel] = []


def _type(code: str) -> Any:
    scalar = numba.from_dtype(np.dtype(code.lstrip("!").partition("[")[0]))
    if "[" not in code:
        return scalar
    return types.Array(scalar, code.count(":"), "C", readonly=not code.startswith("!"))


def _cached(dispatcher: Any, signature: tuple[Any, ...]) -> bool:
    """numba's own way into its cache first loads its whole compiler, which takes a fifth of a second."""
    if not dispatcher.stats.cache_path:
        return False
    with global_compiler_lock:
        rtsys.initialize(dispatcher.targetctx)
        try:
            found = dispatcher._cache._load_overload(signature, dispatcher.targetctx)
        except Exception:  # a damaged pickle can raise any
            dispatcher._cache.flush()
            return False
        if found:
            dispatcher.add_overload(found)
    return bool(found)


class Kernel:
    def __init__(self, function: Callable[..., Any], arguments: str) -> None:
        self._function, self._arguments = function, arguments
        self._compiled: Any = None
        KERNELS.append(self)

    def __call__(self, *arguments: Any) -> Any:
        if not self._compiled and not self.load(0):
            # Another process is compiling it, so this one takes on others that both may need.
            for other in [*KERNELS]:
                if not self.load(0):
                    other.load(0)
            self.load(_PATIENCE)
        return self._compiled(*arguments)

    def load(self, patience: float = _PATIENCE) -> bool:
        """From the cache, or into it. False if another process was at it for too long."""
        if self._compiled:
            return True
        options: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
        dispatcher = numba.njit(**options)(self._function)
        with suppress(RuntimeError):  # there is no folder to write in
            dispatcher.enable_caching()
        signature, lock = tuple(map(_type, self._arguments.split())), None
        if folder := dispatcher.stats.cache_path:
            name = f"{self._function.__module__}.{self._function.__name__}-{self._arguments[:2]}.lock"
            lock = filelock.FileLock(Path(folder, name))
        try:
            with lock.acquire(patience) if lock else nullcontext():
                self._take_over(folder)
                if not _cached(dispatcher, signature):
                    dispatcher.compile(signature)
        except filelock.Timeout:
            if not patience:
                return False
            dispatcher.compile(signature)
        dispatcher.disable_compile()
        self._compiled = dispatcher
        return True

    def _take_over(self, folder: str | None) -> None:
        """What was compiled into an install before it was made read-only, where numba would not look."""
        source = Path(self._function.__code__.co_filename)
        for path in source.with_name("__pycache__").glob(f"{source.stem}.{self._function.__name__}-*.nb?"):
            if folder and not Path(folder, path.name).exists():
                shutil.copyfile(path, Path(folder, path.name))


def kernel[Function: Callable[..., Any]](arguments: str) -> Callable[[Function], Function]:
    """For arguments such as "f8[:] !i8[::] i8": a colon a dimension, and ! if written to.

    Stated types keep read-only pages and plain arrays from being compiled for twice.
    """
    return lambda function: cast(Any, Kernel(function, arguments))


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """A helper of kernels. The cache of one in another file misses a change to it: touch that file too."""
    return cast(Function, numba.njit(nogil=True, error_model="numpy", forceinline=True)(function))
