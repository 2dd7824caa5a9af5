"""Shows whether a sum is the sum of its parts, to those who share a key. No I/O here.

Poly1305 is a polynomial in its message, so the parts' tags add up to the tag of their sum, once the tag
of zeros is counted just once. A tag is cut to 128 bits and added as two words, which loses a few carries.
"""

import os
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.poly1305 import Poly1305
from numpy.typing import NDArray

Words = NDArray[np.uint64]
FINGERPRINT_WORDS = 2
_AT_ONCE = 1 << 14  # so that a large sum is never copied whole
_BLUR_BITS = 24  # the lost carries would say a little about each part


def _tag(key: bytes, integers: NDArray[Any]) -> Words:
    """Of the array as one long number, which negative words would borrow from."""
    tag = Poly1305(key)
    for start in range(0, len(integers), _AT_ONCE):
        piece = np.ascontiguousarray(integers[start : start + _AT_ONCE])
        tag.update((piece ^ np.int64(-(1 << 63)) if piece.dtype.kind == "i" else piece).view(np.uint8).data)
    return np.frombuffer(tag.finalize(), np.uint64)


def fingerprint(key: bytes, part: NDArray[Any], rank: int, world_size: int) -> Words:
    """Of a flat array of int64 or unsigned integers, whose sum over the ranks fits that type."""
    words = _tag(key, part) + (np.frombuffer(os.urandom(8), np.uint32) >> 32 - _BLUR_BITS)
    if rank == world_size - 1:  # the first has a mask more to make
        words -= _tag(key, np.broadcast_to(part.dtype.type(0), len(part))) * np.uint64(rank)
    return words


def adds_up(key: bytes, total: NDArray[Any], fingerprints: Words, world_size: int) -> bool:
    """Whether this is the sum of the parts whose fingerprints were added."""
    gaps = (fingerprints - _tag(key, total)).view(np.int64).tolist()
    return all(abs(gap) <= world_size << _BLUR_BITS + 1 for gap in gaps)
