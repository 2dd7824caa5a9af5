"""Arrow to numpy and back, through buffers.

pyarrow's own conversions import pandas where it is installed, which takes longer than reading
100 MB. So do Python values passed as arguments of its compute functions.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]


def to_numpy(array: pa.Array) -> NDArray[Any]:
    """A read-only view of numbers or booleans that have no nulls."""
    if array.type == pa.bool_():
        return to_numpy(array.cast(pa.uint8())).view(np.bool_)
    return np.from_dlpack(array)


def to_arrow(values: NDArray[Any]) -> pa.Array:
    if values.dtype == np.bool_:
        return to_arrow(values.view(np.uint8)).cast(pa.bool_())
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def cut(data: bytes, ends: NDArray[Any]) -> pa.Array:
    """The strings of UTF-8 `data` that stop at the offsets `ends`, without a copy."""
    offsets = np.concatenate([[0], ends]).astype(np.int32)
    return pa.Array.from_buffers(pa.string(), len(ends), [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def strings(texts: Sequence[str]) -> pa.Array:
    encoded = [text.encode() for text in texts]
    return cut(b"".join(encoded), np.cumsum(list(map(len, encoded))))


def batch_of(columns: list[pa.Array], rows: int) -> pa.RecordBatch:
    if not columns:
        return pa.RecordBatch.from_arrays([pa.nulls(rows)], [""]).select([])
    return pa.RecordBatch.from_arrays(columns, [""] * len(columns))


def joined(texts: pa.Array) -> pa.Buffer:
    """The bytes of all the strings, end to end."""
    offsets = np.frombuffer(texts.buffers()[1], np.int32)[texts.offset :]
    return texts.buffers()[2][offsets[0] : offsets[len(texts)]]


def matches(texts: pa.Array, pattern: str) -> Mask:
    return to_numpy(pc.match_substring_regex(texts, f"^(?:{pattern})$"))


def where(texts: pa.Array, mask: Mask) -> pa.Array:
    return texts if mask.all() else texts.filter(to_arrow(mask))


def words_of(lines: pa.Array, quoted: bool = False) -> tuple[pa.Array, Integers]:
    """All the words of lines that are not blank, and how many each line has."""
    lines = pc.ascii_trim_whitespace(lines)
    if quoted and pc.any(pc.match_substring(lines, '"')).as_py():
        marked = pc.replace_substring_regex(lines, r'((?:"(?:[^"\\]|\\.)*")+|\S+)\s*', "\\1\n")
        split = pc.split_pattern(pc.ascii_rtrim_whitespace(marked), "\n")
        words = pc.replace_substring_regex(split.flatten(), '^"(.*)"$', r"\1")
        words = pc.replace_substring_regex(words, r'["\\]"', '"')
    else:
        words = (split := pc.ascii_split_whitespace(lines)).flatten()
    return words, np.diff(to_numpy(split.offsets)).astype(np.int64)
