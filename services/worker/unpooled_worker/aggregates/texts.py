"""Tells all parties some texts, and not who had them.

Each holder adds its count times the text, read as integers. The pooled count divides that out again.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from unpooled.exact.pool import Pool
from unpooled_worker.arrays import Integers, owners, starts_of

_HEAD_BYTES = 36  # the length and the start; only longer texts take a second round
_LENGTH_BYTES = 4
_WORDS_AT_ONCE = 1 << 19


def pooled_texts(
    pool: Pool, totals: Integers, places: Integers, weights: Integers, own: list[bytes]
) -> Iterator[bytes]:
    """A text for each of the pooled counts `totals`. This party has `own` at `places`, which ascend."""
    # From the size of a round the tracker would see a finer step than this in the largest count.
    width = 6 if totals.max() < 1 << 15 else 4 if totals.max() < 1 << 31 else 2

    def summed(sizes: Integers, piece: Callable[[bytes], bytes]) -> Iterator[bytes]:
        words = -(-sizes // width)
        starts = starts_of(words)
        cuts = np.unique([*starts[:-1].searchsorted(np.arange(0, starts[-1], _WORDS_AT_ONCE)), len(sizes), 0])
        for first, stop in pairwise(cuts.tolist()):
            mine = slice(*places.searchsorted([first, stop]))
            edges = (starts[first : stop + 1] - starts[first]) * width
            spelled, factors = bytearray(int(edges[-1])), np.zeros(stop - first, np.int64)
            for at, text in zip(edges[places[mine] - first].tolist(), map(piece, own[mine]), strict=True):
                spelled[at : at + len(text)] = text
            factors[places[mine] - first] = weights[mine]
            octets, whose = np.zeros((len(spelled) // width, 8), np.uint8), owners(edges // width)
            octets[:, :width] = np.frombuffer(spelled, np.uint8).reshape(-1, width)
            if len(numbers := octets.view("<i8")[:, 0]):
                numbers[:] = pool.sum(numbers * factors[whose]) // totals[first:stop][whose]
            found = octets[:, :width].tobytes()
            yield from (
                found[at : at + size]
                for at, size in zip(edges.tolist(), sizes[first:stop].tolist(), strict=False)
            )

    start = _HEAD_BYTES - _LENGTH_BYTES
    heads = [
        *summed(
            np.full(len(totals), _HEAD_BYTES), lambda text: len(text).to_bytes(_LENGTH_BYTES) + text[:start]
        )
    ]
    lengths = np.array([int.from_bytes(head[:_LENGTH_BYTES]) for head in heads])
    tails = summed((lengths - start).clip(0), lambda text: text[start:])
    for head, length, tail in zip(heads, lengths.tolist(), tails, strict=True):
        yield head[_LENGTH_BYTES:][:length] + tail
