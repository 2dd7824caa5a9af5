"""What a statistic comes back as when it is asked `by` groups."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from unpooled.analyses.summaries import OTHERS, Summaries
from unpooled.analyses.values import Scalar
from unpooled.protocol.figures import Cell, Withheld, marked, marks_of, value_of
from unpooled.protocol.replies import Answered
from unpooled.protocol.terms import written
from unpooled.render.grid import Grid
from unpooled.render.result import Result, pandas


class Groups[T: Result](Result, Mapping[Any, T]):
    """Each group's result by its label or, with several columns in `by`, by the tuple of its labels.

    A group whose label is withheld is left out, and `withheld["groups"]` says so.
    """

    def __init__(self, reply: Summaries, result: Callable[[Summaries, int], T]) -> None:
        self.by, self._labels = reply.by, reply.groups
        keys = [labels[0] if len(labels) == 1 else labels for labels in reply.groups]
        self._sizes, self._results = reply.rows.cells(int), {k: result(reply, n) for n, k in enumerate(keys)}
        self.rows = {key: value_of(size) for key, size in zip(keys, self._sizes, strict=True)}
        self._both = [reply.sizes(part) for part in range(len(keys))]
        self.people = {k: value_of(n.get("people", n["rows"])) for k, n in zip(keys, self._both, strict=True)}
        self._unlisted = Withheld(reply.unlisted) if reply.unlisted else None
        marks = marks_of([("groups", self._unlisted), *(pair for n in self._both for pair in n.items())])
        self.withheld: dict[str, str] = marks["withheld"]
        self.rounded: list[str] = marks["rounded"]

    def __getitem__(self, key: Any) -> T:
        return self._results[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def _figures(self) -> dict[str, Any]:
        groups = []
        for labels, size, result in zip(self._labels, self._both, self._results.values(), strict=True):
            own, figures = marked(size), result._figures()
            own["withheld"] |= figures.get("withheld", {})
            own["rounded"] = [*dict.fromkeys(own["rounded"] + figures.get("rounded", []))]
            groups.append({"group": [*labels], "rows": None} | figures | own)
        return {"by": self.by, "groups": groups, "withheld": self.withheld, "rounded": self.rounded}

    def _frame(self) -> Any:
        """Indexed by group, with a row of NaN for those that are not listed."""
        frame = self._listed_frame()
        if self._unlisted and len(frame):
            others = (OTHERS, *[""] * (frame.index.nlevels - 1)) if frame.index.nlevels > 1 else OTHERS
            return frame.reindex(pandas().Index([*frame.index, others]).set_names(frame.index.names))
        return frame

    def _listed_frame(self) -> Any:
        if not self._results:
            return pandas().DataFrame()
        if isinstance(first := next(iter(self._results.values())), Scalar):
            values = {key: result._frame().item() for key, result in self._results.items()}
            return pandas().Series(values, name=first.statistic).rename_axis(self.by)
        parts = {key: result._frame() for key, result in self._results.items()}
        whole = pandas().concat(parts, names=self.by)
        if whole.ndim == 2:
            return whole
        return pandas().DataFrame([*parts.values()], index=whole.index.droplevel(-1).unique())

    def _grids(self) -> list[Grid]:
        alike = zip(*(result._grids() for result in self._results.values()), strict=True)
        return [self._stacked([*grids]) for grids in alike] or [self._stacked([])]

    def _flat_grid(self) -> Grid:
        return self._stacked([result._flat_grid() for result in self._results.values()])

    def _stacked(self, grids: list[Grid]) -> Grid:
        first = grids[0] if grids else Grid(["rows"], [], keys=0)
        rows: list[list[Cell]] = [
            [*(label if isinstance(label, int) else written(label) for label in labels), *row]
            for labels, grid in zip(self._labels, grids, strict=True)
            for row in grid.rows
        ]
        if self._unlisted:
            blank = [""] * (len(self.by) + first.keys - 1)
            rows.append([OTHERS, *blank, *[self._unlisted] * (len(first.heads) - first.keys)])
        return Grid([*self.by, *first.heads], rows, digits=first.digits, keys=len(self.by) + first.keys)


def by_group[T: Result](answer: Answered[Summaries], result: Callable[[Summaries, int], T]) -> T | Groups[T]:
    """`result` makes that of one part."""
    reply = Summaries.side_by_side(answer.replies)
    return Groups(reply, result) if reply.by else result(reply, 0)
