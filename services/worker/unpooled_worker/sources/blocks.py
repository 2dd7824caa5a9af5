"""Dense blocks: cutting and joining them, and their values as Arrow's types."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from unpooled.protocol.types import ValueType
from unpooled_worker.labels import NO_LABELS

from .arrays import Floats, Integers, Mask, strings_of, to_arrow, to_numpy
from .dates import DAY
from .model import Block, Column

ARROW_TYPES: dict[ValueType, pa.DataType] = {
    "nothing": pa.null(),
    "integer": pa.int64(),
    "long": pa.int64(),
    "single": pa.float32(),
    "float": pa.float64(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us"),
    "duration": pa.duration("us"),
    "truth": pa.bool_(),
    "text": pa.string(),
}


def arrow_type(holds: ValueType, digits: tuple[int, int]) -> pa.DataType:
    return pa.decimal128(sum(digits), digits[1]) if holds == "decimal" else ARROW_TYPES[holds]


def rows_of(block: Block, rows: slice | Integers) -> Block:
    values = block.values[:, rows] if isinstance(rows, slice) else block.values.take(rows, axis=1)
    exact = block.exact
    if exact is not None:
        exact = exact[rows] if isinstance(rows, slice) else exact.take(to_arrow(rows))
    return Block(
        values.shape[1], values, exact=exact, persons=None if block.persons is None else block.persons[rows]
    )


def stacked(blocks: Sequence[Block], out: Floats | None = None) -> Block:
    shape, exact = (len(blocks[0].values), sum(block.rows for block in blocks)), None
    values = np.empty(shape) if out is None else out
    np.concatenate([block.values for block in blocks], axis=1, out=values)
    if held := [block.exact.column_names[0] for block in blocks if block.exact is not None]:
        tables = [pa.table([pa.nulls(b.rows)], held[:1]) if b.exact is None else b.exact for b in blocks]
        exact = pa.concat_tables(tables, promote_options="default")
    persons = [block.persons for block in blocks if block.persons is not None]
    return Block(values.shape[1], values, exact=exact, persons=np.concatenate(persons) if persons else None)


def with_slots(block: Block, slots: list[int], new: Block) -> Block:
    """With the slots of `new` in the place of these."""
    values, exact = block.values.copy(), dict[str, pa.Array]()
    values[slots] = new.values
    for name in () if block.exact is None else block.exact.column_names:
        exact |= {} if int(name) in slots else {name: block.exact[name]}
    for name in () if new.exact is None else new.exact.column_names:
        exact[str(slots[int(name)])] = new.exact[name]
    return Block(block.rows, values, exact=pa.table(exact) if exact else None, persons=block.persons)


def with_gaps(values: NDArray[Any], present: Mask) -> pa.Array:
    array = to_arrow(values)
    if present.all():
        return array
    validity = pa.py_buffer(np.packbits(present, bitorder="little"))
    return pa.Array.from_buffers(array.type, len(array), [validity, array.buffers()[1]])


def filled(array: pa.Array) -> NDArray[Any]:
    """Numbers, with 0 for null."""
    zero = to_arrow(np.zeros(1, np.int8)).cast(array.type)[0]
    return to_numpy(array.fill_null(zero) if array.null_count else array)


def days(micros: Integers) -> Floats:
    whole, rest = np.divmod(micros, DAY)
    return np.asarray(whole + rest / DAY)


class Decoder:
    """Gives a column's values back, as the type `wanted`."""

    def __init__(self, column: Column, wanted: pa.DataType) -> None:
        self.slot, self._holds, self.type = column.slot, column.holds, wanted
        self._labels = strings_of(column.labels or NO_LABELS).cast(wanted) if column.labelled else None

    def __call__(self, values: Floats, exact: Any) -> pa.Array:
        if self._holds == "nothing" or self.type == pa.null():
            return pa.nulls(len(values), self.type)
        present, kept = values == values, None
        if exact is not None and str(self.slot) in exact.column_names:
            kept = exact[str(self.slot)].combine_chunks().cast(self.type)
            kept = kept.take(with_gaps(np.arange(len(values)), present))
            present = present & ~to_numpy(kept.is_valid())
        decoded = self._decoded(values, present)
        return decoded if kept is None else pc.coalesce(kept, decoded)

    def _decoded(self, values: Floats, present: Mask) -> pa.Array:
        if self._holds == "single" and self.type == pa.float64():  # by its digits, so that 0.1 stays 0.1
            return with_gaps(values, present).cast(pa.float32()).cast(pa.string()).cast(self.type)
        if self._holds in ("float", "single", "decimal"):
            return with_gaps(values, present).cast(self.type, safe=False)
        values = values if present.all() else np.where(present, values, 0)
        if self._holds in ("date", "timestamp", "duration"):
            unit, kind = (10**6, "duration") if self._holds == "duration" else (DAY, "timestamp")
            micros = values.astype(np.int64) * unit + np.rint(np.fmod(values, 1) * unit).astype(np.int64)
            moments = with_gaps(micros, present).cast(ARROW_TYPES[kind])  # type: ignore[index]
            return (moments.cast(pa.date32()) if self._holds == "date" else moments).cast(self.type)
        integers = with_gaps(values.astype(np.int64), present)
        if self._labels is not None:
            return self._labels.take(integers)
        return integers.cast(self.type)
