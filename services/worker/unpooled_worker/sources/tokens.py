"""The words of a sparse text file as indices and values."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unpooled.protocol.errors import DataError

from .arrays import Floats, Integers, matches, to_numpy, where
from .notation import Spellings, among, missing_markers
from .source import Source
from .streams import Lines

Refusal = Callable[[int], DataError]  # the error for the word at a position


def content(run: Lines, comment: str) -> tuple[pa.Array, Integers]:
    """The lines that hold more than a comment, and their numbers."""
    texts = run.texts()
    if comment.encode() in run.data:
        texts = pc.replace_substring_regex(texts, f"{comment}.*", "")
    filled = ~to_numpy(pc.ascii_is_space(texts))
    return where(texts, filled), run.numbers[filled]


def indices(words: pa.Array, refusal: Refusal) -> Integers:
    if not (whole := to_numpy(pc.ascii_is_decimal(words)) & (to_numpy(pc.binary_length(words)) < 19)).all():
        raise refusal(int(whole.argmin()))
    return to_numpy(words.cast(pa.int64()))


def values(source: Source, words: pa.Array, refusal: Refusal) -> Floats:
    with suppress(pa.ArrowInvalid):
        return to_numpy(words.cast(pa.float64()))
    present = ~among(words, [marker for marker in missing_markers(source) if marker])
    numbers = np.where(present, Spellings(words).numbers("."), np.nan)
    if (
        bad := present & np.isnan(numbers) & ~matches(words, "[-+]?(?i:nan)") | matches(words, ".*,.*")
    ).any():
        raise refusal(int(np.argmax(bad)))
    return numbers
