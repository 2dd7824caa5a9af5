"""What a statistic comes back as when it is asked `by` groups."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from unpooled.protocol.replies import Answered, Figures, Reply
from unpooled.protocol.terms import written
from unpooled.render.grid import Grid, Shown, pandas

T = TypeVar("T")


class Groups(Shown, Mapping[Any, T]):
    """Each group's result by its label or, with several columns in `by`, by the tuple of its labels."""

    def __init__(
        self, answer: Answered[Figures], result: Callable[[Answered[Figures]], T], name: str
    ) -> None:
        (reply,) = answer.replies
        self.by, self._name = reply.head.by, name
        self._labels = [labels for labels, _ in reply.head.groups]
        keys = [labels[0] if len(labels) == 1 else labels for labels in self._labels]
        heads = {key: head for key, (_, head) in zip(keys, reply.head.groups, strict=True)}
        self.rows = {key: head.rows for key, head in heads.items()}
        self._results: dict[Any, Any] = {
            key: result(Answered(answer.parties, [Reply(head, values)]))
            for (key, head), values in zip(heads.items(), np.split(reply.values, len(keys)), strict=True)
        }

    def __getitem__(self, key: Any) -> T:
        found: T = self._results[key]
        return found

    def __iter__(self) -> Iterator[Any]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def _each(self) -> Iterator[tuple[tuple[Any, ...], int, Any]]:
        return zip(self._labels, self.rows.values(), self._results.values(), strict=True)

    @property
    def _scalar(self) -> bool:
        return isinstance(next(iter(self._results.values())), int | float)

    def to_dict(self) -> dict[str, Any]:
        groups = [
            {"group": [*labels], "rows": rows} | ({self._name: result} if self._scalar else result.to_dict())
            for labels, rows, result in self._each()
        ]
        return {"by": self.by, "groups": groups}

    def to_pandas(self) -> Any:
        """Indexed by group."""
        if self._scalar:
            return pandas().Series(self._results, name=self._name).rename_axis(self.by)
        parts = {key: result.to_pandas() for key, result in self._results.items()}
        whole = pandas().concat(parts, names=self.by)
        if whole.ndim == 2:
            return whole
        return pandas().DataFrame([*parts.values()], index=whole.index.droplevel(-1).unique())

    def grids(self) -> list[Grid]:
        if self._scalar:
            return [self.as_grid()]
        return [
            self._stacked([*grids])
            for grids in zip(*(r.grids() for r in self._results.values()), strict=True)
        ]

    def as_grid(self) -> Grid:
        if self._scalar:
            return self._stacked(
                [Grid([self._name], [[value]], digits=15, keys=0) for value in self._results.values()]
            )
        return self._stacked([result.as_grid() for result in self._results.values()])

    def _stacked(self, grids: list[Grid]) -> Grid:
        rows = [
            [*(label if isinstance(label, int) else written(label) for label in labels), *row]
            for labels, grid in zip(self._labels, grids, strict=True)
            for row in grid.rows
        ]
        return Grid(
            [*self.by, *grids[0].heads], rows, digits=grids[0].digits, keys=len(self.by) + grids[0].keys
        )
