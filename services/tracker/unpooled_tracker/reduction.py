"""Combining the ranks' chunks, always in rank order so that float results repeat."""

from collections.abc import Sequence

import numpy as np

from unpooled.wire.messages import Call

_UFUNCS: dict[str | None, np.ufunc] = {
    "sum": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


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
        high, low = first.real.copy(), first.imag.copy()
        for part in rest:
            term = part.real.copy()
            rounded = high + term
            seen = rounded - high
            low += (high - (rounded - seen)) + (term - seen) + part.imag
            high = rounded
        total.real, total.imag = high, low
    else:
        for part in rest:
            first = _UFUNCS[call.op](first, part, out=total)
    return total.view(np.uint8).data
