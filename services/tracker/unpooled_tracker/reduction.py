"""Combining the ranks' chunks, always in rank order so that float results repeat."""

from collections.abc import Sequence

import numpy as np

from unpooled.protocol.messages import Call
from unpooled.transport.collectives import Array

_UFUNCS: dict[str | None, np.ufunc] = {
    "sum": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_CACHED = 8192  # elements whose temporaries fit the cache


def _compensated(first: Array, rest: list[Array]) -> tuple[Array, Array]:
    high, low = first.real.copy(), first.imag.copy()
    for part in rest:
        term = part.real.copy()
        rounded = high + term
        seen = rounded - high
        term -= seen
        seen -= rounded
        high += seen
        low += part.imag
        low += high
        low += term
        high = rounded
    return high, low


@np.errstate(all="ignore")
def reduce(call: Call, chunks: Sequence[memoryview]) -> memoryview:
    """May overwrite the first chunk."""
    if len(chunks) == 1:
        return chunks[0]
    first, *rest = [np.frombuffer(chunk, call.dtype) for chunk in chunks]
    total = first if first.flags.writeable and first.flags.aligned else np.empty_like(first)
    if first.dtype.char in "gG":  # a long double has padding, which must not carry old memory out
        total = np.zeros_like(first)
    if call.op == "compensated":  # each element is a sum and its rounding error so far
        for start in range(0, len(first), _CACHED):
            piece = slice(start, start + _CACHED)
            total.real[piece], total.imag[piece] = _compensated(first[piece], [part[piece] for part in rest])
    else:
        for part in rest:
            first = _UFUNCS[call.op](first, part, out=total)
    return total.view(np.uint8).data
