"""What a reader hands to the page cache."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

MAX_LABELS = 100_000


@dataclass(frozen=True)
class Block:
    """A run of rows, stored by column. NaN is missing, and text is an index into the column's labels.

    Dense: `values` has shape (slots, rows), C-contiguous.
    Sparse (CSC): slot j holds `values[starts[j]:starts[j + 1]]` at the ascending `indices` beside
    them, counted from the block's first row. Absent entries are 0, as are slots past `starts`.
    """

    rows: int
    values: NDArray[np.float64]
    starts: NDArray[np.int64] | None = None
    indices: NDArray[np.int32] | None = None


@dataclass(frozen=True)
class Column:
    name: str
    slot: int  # its position in the blocks
    holds: Literal["numbers", "text", "nothing"]
    declared: Literal["scale", "nominal", "ordinal"] | None = None
    numbered: bool = False  # the file gave no name, so this is c1, c2, ...
    line: int | None = None  # where its first value stands, for errors about its type
    # Text only, in order of appearance. None past MAX_LABELS, when the codes only mark presence.
    labels: list[str] | None = None


@dataclass(frozen=True)
class Contents:
    """What is known once the last block has been read."""

    rows: int
    columns: list[Column]
    sparse: bool = False
    open_ended: bool = False  # the format states no width: a numbered column that it lacks is all 0
    notes: dict[str, str] = field(default_factory=dict)  # how the file was understood, for `inspect`
