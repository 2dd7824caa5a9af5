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

from unpooled_worker.labels import Labels

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]


def to_numpy(array: pa.Array) -> NDArray[Any]:
    """A read-only view of numbers or booleans that have no nulls."""
    if array.type == pa.bool_():
        return to_numpy(array.cast(pa.uint8())).view(np.bool_)
    return np.from_dlpack(array)


def present_in(array: pa.Array) -> Mask:
    return to_numpy(array.is_valid())


def to_arrow(values: NDArray[Any], present: Mask | None = None, kind: pa.DataType = None) -> pa.Array:
    """Null where not `present`. `kind` is a type that is stored as `values` are, such as a date as int32."""
    if values.dtype == np.bool_:
        return to_arrow(values.view(np.uint8), present).cast(pa.bool_())
    kind = pa.from_numpy_dtype(values.dtype) if kind is None else kind
    buffers = [_bitmap(present), pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(kind, len(values), buffers)


def _bitmap(present: Mask | None) -> pa.Buffer:
    return None if present is None or present.all() else pa.py_buffer(np.packbits(present, bitorder="little"))


def from_times(values: NDArray[Any], present: Mask) -> pa.Array:
    """datetime64 or timedelta64, in the nearest unit that Arrow has."""
    kind, unit = values.dtype.kind, np.datetime_data(values.dtype)[0]
    if kind == "M" and unit in ("Y", "M", "W", "D"):
        return to_arrow(values.astype("M8[D]").astype(np.int32), present, pa.date32())
    unit = unit if unit in ("ms", "us", "ns") else "ns" if unit in ("ps", "fs", "as") else "s"
    ticks = np.where(present, values.astype(f"{kind}8[{unit}]").view(np.int64), 0)
    return to_arrow(ticks, present, pa.timestamp(unit) if kind == "M" else pa.duration(unit))


def cut(data: bytes, ends: NDArray[Any]) -> pa.Array:
    """The strings of UTF-8 `data` that stop at the offsets `ends`, without a copy."""
    offsets = np.concatenate([[0], ends]).astype(np.int32)
    return pa.Array.from_buffers(pa.string(), len(ends), [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def strings(texts: Sequence[str | bytes | None], kind: pa.DataType = None) -> pa.Array:
    encoded = [text.encode() if isinstance(text, str) else text or b"" for text in texts]
    _, *buffers = cut(b"".join(encoded), np.cumsum(list(map(len, encoded)))).buffers()
    present = np.array([text is not None for text in texts]) if None in texts else None
    return pa.Array.from_buffers(
        pa.string() if kind is None else kind, len(texts), [_bitmap(present), *buffers]
    )


def labels_of(texts: pa.Array) -> Labels:
    """Of strings that have no nulls, without a copy."""
    _, offsets, text = texts.buffers()
    return Labels(
        np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset),
        np.frombuffer(text or b"", np.uint8),
    )


def strings_of(labels: Labels) -> pa.Array:
    return pa.Array.from_buffers(
        pa.string(), len(labels), [None, pa.py_buffer(labels.offsets), pa.py_buffer(labels.text)]
    )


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
