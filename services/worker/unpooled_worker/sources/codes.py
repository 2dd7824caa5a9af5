"""Text as codes."""

import secrets
import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from unpooled.compiled import inline, kernel
from unpooled_worker.disk import Spill
from unpooled_worker.labels import NO_LABELS, Labels

from .arrays import Floats, Mask, strings, to_arrow, to_numpy, where
from .model import MAX_LABELS
from .notation import PADDING

MAX_LABEL_CHARACTERS = 2**24
_FIRST_LABELS, _RECENT = 7, 256
_ODD = np.uint64(0x9E3779B97F4A7C15)
_SEED = secrets.randbits(63)  # so that no view can be written to make its labels collide


def tidied(cells: pa.Array) -> pa.Array:
    """Trimmed, and with one spelling of each accent and space."""
    cells = pc.utf8_trim(cells, PADDING)
    if not (foreign := ~to_numpy(pc.string_is_ascii(cells))).any():
        return cells
    texts = [unicodedata.normalize("NFC", text) for text in where(cells, foreign).to_pylist()]
    return pc.replace_with_mask(cells, to_arrow(foreign), pc.replace_substring(strings(texts), "\xa0", " "))


@inline
def _hash(word: Any, seed: int) -> Any:
    state = np.uint64(seed)
    for octet in word:
        state = ((state << np.uint64(23) | state >> np.uint64(41)) ^ np.uint64(octet)) * _ODD
    return state >> np.uint64(32)


@inline
def _same(word: Any, other: Any) -> bool:
    if len(word) != len(other):
        return False
    differing = 0
    for at in range(len(word)):
        differing |= word[at] ^ other[at]
    return differing == 0


@kernel("i4[:] u1[:] i4[:] !f8[:] !i4[:] !u1[:] !i4[:] !i8[:] i8")
def _enter(
    starts: Any,
    words: Any,
    places: Any,
    codes: Any,
    offsets: Any,
    text: Any,
    table: Any,
    used: Any,
    seed: int,
) -> int:
    """Codes the words at `places`, but where `codes` has NaN. Returns how many it did before it had no room.

    `table` is a hash table of each code plus 1. `used` counts the labels and their characters.
    """
    recent = np.full((_RECENT, 2), -1, np.int32)
    for at, place in enumerate(places):
        if np.isnan(codes[at]):
            continue
        if recent[place % _RECENT, 0] != place:
            word = words[starts[place] : starts[place + 1]]
            slot = np.int64(_hash(word, seed)) & len(table) - 1
            while table[slot] and not _same(word, text[offsets[table[slot] - 1] : offsets[table[slot]]]):
                slot = slot + 1 & len(table) - 1
            if not table[slot]:
                count, end = used[0] + 1, offsets[used[0]]
                if count == len(offsets) or end + len(word) > len(text):
                    return at
                for index, octet in enumerate(word):
                    text[end + index] = octet
                    used[1] += octet >> 6 != 2  # not a later byte of a character
                if used[1] > MAX_LABEL_CHARACTERS:
                    return at
                used[0], table[slot], offsets[count] = count, count, end + len(word)
            recent[place % _RECENT, 0], recent[place % _RECENT, 1] = place, table[slot] - 1
        codes[at] = recent[place % _RECENT, 1]
    return len(places)


class Codebook:
    """Gives each label a code, in order of appearance, until it is full."""

    def __init__(self, spill: Spill) -> None:
        self._spill, self.full = spill, False
        self._offsets, self._text, self._used = NO_LABELS.offsets, NO_LABELS.text, np.zeros(2, np.int64)
        self._grow(0)

    @property
    def labels(self) -> Labels:
        return Labels(self._offsets[: self._used[0] + 1], self._text[: self._offsets[self._used[0]]])

    def encode(self, spellings: Labels, places: NDArray[Any], present: Mask) -> Floats:
        """For the cells `spellings[places]`. From the label that fills it on, each code is 0."""
        codes, done = np.where(present, 0, np.nan), 0
        while not self.full:
            own = self._offsets, self._text, self._table, self._used
            done += _enter(spellings.offsets, spellings.text, places[done:], codes[done:], *own, _SEED)
            if done == len(places):
                break
            self.full = bool(self._used[0] == MAX_LABELS or self._used[1] > MAX_LABEL_CHARACTERS)
            if not self.full:
                self._grow(len(spellings.spelling(places[done])))
        return codes

    def _grow(self, next_bytes: int) -> None:
        old = self.labels
        most = min(2 * len(old) + _FIRST_LABELS, MAX_LABELS)
        self._offsets = self._spill.zeros(most + 1, np.int32)
        self._text = self._spill.zeros(2 * (len(old.text) + next_bytes) + 16 * _FIRST_LABELS, np.uint8)
        self._table = self._spill.zeros(2 << most.bit_length(), np.int32)
        self._used[:] = 0
        self.encode(old, np.arange(len(old), dtype=np.int32), np.ones(len(old), np.bool_))
