"""A column's labels, packed end to end. As Python strings they would take several times the room."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

_AT_ONCE = 1024


@dataclass(frozen=True, eq=False, slots=True)
class Labels:
    """In the order of their codes."""

    offsets: NDArray[np.int32]  # where each begins in `text`, and where the last one ends
    text: NDArray[np.uint8]  # UTF-8

    @classmethod
    def of(cls, texts: Sequence[str]) -> Self:
        spelled = [text.encode() for text in texts]
        return cls(
            np.cumsum([0, *map(len, spelled)], dtype=np.int32), np.frombuffer(b"".join(spelled), np.uint8)
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Labels) and [*self] == [*other]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, code: int) -> str:
        return self.spelling(code).decode()

    def __iter__(self) -> Iterator[str]:
        text = self.text.data
        for first in range(0, len(self), _AT_ONCE):
            for begin, end in pairwise(self.offsets[first : first + _AT_ONCE + 1].tolist()):
                yield str(text[begin:end], "utf-8")

    def spelling(self, code: int) -> bytes:
        return self.text[self.offsets[code] : self.offsets[code + 1]].tobytes()


NO_LABELS = Labels.of([])
