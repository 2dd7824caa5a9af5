"""Text as codes."""

import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .arrays import Floats, Mask, strings, to_arrow, to_numpy, where
from .model import MAX_LABELS
from .notation import PADDING

MAX_LABEL_CHARACTERS = 2**24


def tidied(cells: pa.Array) -> pa.Array:
    """Trimmed, and with one spelling of each accent and space."""
    cells = pc.utf8_trim(cells, PADDING)
    if not (foreign := ~to_numpy(pc.string_is_ascii(cells))).any():
        return cells
    texts = [unicodedata.normalize("NFC", text) for text in where(cells, foreign).to_pylist()]
    return pc.replace_with_mask(cells, to_arrow(foreign), pc.replace_substring(strings(texts), "\xa0", " "))


class Labels:
    """Gives each label a code, in order of appearance, until it is full."""

    def __init__(self) -> None:
        self.codes: dict[str, int] = {}
        self._characters = 0
        self.full = False

    def code(self, label: str) -> int:
        if label not in self.codes:
            self._characters += len(label)
            self.full |= len(self.codes) == MAX_LABELS or self._characters > MAX_LABEL_CHARACTERS
        return 0 if self.full else self.codes.setdefault(label, len(self.codes))

    def encode(self, spellings: pa.Array, places: np.ndarray, present: Mask) -> Floats:
        """For the cells `spellings[places]`."""
        values = np.where(present, 0, np.nan)
        if not self.full and present.any():
            distinct = to_arrow(places[present]).dictionary_encode()
            codes = np.array([*map(self.code, spellings.take(distinct.dictionary).to_pylist())], np.float64)
            values[present] = codes.take(to_numpy(distinct.indices))
        return values
