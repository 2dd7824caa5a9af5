"""What a reader hands to the page cache."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from unpooled.protocol.types import LABELLED, ValueType
from unpooled_worker.labels import Labels

MAX_LABELS = 100_000
Known = dict[tuple[str, Path | None], int]  # what each column's cells have shown, in one file or in all


class Misread(Exception):
    """A late cell has changed how a column is read, so the blocks so far are wrong."""

    def __init__(self, known: Known) -> None:
        self.known = known


@dataclass(frozen=True)
class Block:
    """A run of rows, stored by column. NaN is missing, and text is an index into the column's labels.

    Dates and timestamps are days since 1970, and durations are seconds.
    Dense: `values` has shape (slots, rows), C-contiguous.
    Sparse (CSC): slot j holds `values[starts[j]:starts[j + 1]]` at the ascending `indices` beside
    them, counted from the block's first row. Absent entries are 0, as are slots past `starts`.
    """

    rows: int
    values: NDArray[np.float64]
    starts: NDArray[np.int64] | None = None
    indices: NDArray[np.int32] | None = None
    exact: Any = None  # an Arrow table, by slot, of the values that their doubles do not give back
    persons: NDArray[np.int64] | None = None  # for each row, a number that stands for its person


@dataclass(frozen=True)
class Column:
    name: str
    slot: int  # its position in the blocks
    holds: ValueType
    declared: Literal["scale", "nominal", "ordinal"] | None = None
    numbered: bool = False  # the file gave no name, so this is c1, c2, ...
    line: int | None = None  # where its first value stands, for errors about its type
    labels: Labels | None = None  # in order of appearance
    many: bool = False  # it has more than those, and a later row's code only marks presence
    digits: tuple[int, int] = (0, 0)  # of a decimal, before and after the mark
    fits: tuple[ValueType, ...] = ()  # other types that would hold each of its values
    numerals: Literal["", "1", "1.0", "other"] = ""  # how its labels write numbers, if any do
    title: str = ""  # the variable's label in SAS, SPSS or Stata
    fault: str = ""  # why no request can use it
    private: str = ""  # more of that, for the party's own eyes

    @property
    def labelled(self) -> bool:
        return self.holds in LABELLED


@dataclass(frozen=True)
class Contents:
    """What is known once the last block has been read."""

    rows: int
    columns: list[Column]
    sparse: bool = False
    open_ended: bool = False  # the format states no width: a numbered column that it lacks is all 0
    notes: dict[str, str] = field(default_factory=dict)  # how the file was understood, for `inspect`
