"""How the few loops that numpy cannot make fast are compiled."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, cast

import numba
import numpy as np
from numba import types

# numba loads scipy's BLAS if it finds one, which slows a worker's start. No kernel calls it.
if "scipy.linalg" not in sys.modules:
    sys.modules["scipy.linalg"] = None  # type: ignore[assignment]
    try:
        import_module("numba.np.arraymath")
    finally:
        del sys.modules["scipy.linalg"]


def _type(code: str) -> Any:
    scalar = numba.from_dtype(np.dtype(code.lstrip("!").partition("[")[0]))
    if "[" not in code:
        return scalar
    return types.Array(scalar, code.count(":"), "C", readonly=not code.startswith("!"))


def kernel[Function: Callable[..., Any]](arguments: str) -> Callable[[Function], Function]:
    """Compile once, for arguments such as "f8[:] !i8[::] i8": a colon a dimension, and ! if written to.

    Stated types keep read-only pages and plain arrays from being compiled for twice.
    """
    signature = tuple(map(_type, arguments.split()))
    return cast(
        Callable[[Function], Function], numba.njit(signature, cache=True, nogil=True, error_model="numpy")
    )


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """A helper of kernels. The cache of one in another file misses a change to it: touch that file too."""
    return cast(Function, numba.njit(nogil=True, error_model="numpy", forceinline=True)(function))
