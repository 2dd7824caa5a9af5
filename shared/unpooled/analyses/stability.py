"""The population stability index between two tables."""

from dataclasses import KW_ONLY
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from unpooled.analyses.binned import Binned
from unpooled.analyses.evaluate import Group, TrainedModel
from unpooled.analyses.models import Figured
from unpooled.protocol.figures import Cell, following, marked, marks_of, value_of
from unpooled.protocol.replies import Answered, Reply
from unpooled.protocol.requests import Columns, Nominal, OtherTable, Request
from unpooled.render.grid import Grid
from unpooled.render.result import Result
lazy from unpooled.render import lines

PREDICTION = "@prediction"
_WITHHELD_ROWS = 5  # stand for a count that is too small to show


class Shifts(Reply):
    variables: dict[str, dict[str, Binned]]  # by group, and last under "" for all the rows
    withheld: dict[str, str]


def _index(bins: Binned) -> Cell:
    counts = bins.counts
    if counts.withheld.all(axis=1).any() or not np.nansum(counts.values, axis=1).all():
        return following(None, *counts.cells())
    shares = np.where(counts.withheld, _WITHHELD_ROWS, counts.values)
    # An empty bin would make it infinite.
    before, after = np.where(shares == 0, 0.5, shares) / shares.sum(axis=1, keepdims=True)
    return following(float((after - before) @ np.log(after / before)), *counts[~counts.withheld].cells())


class PopulationStability(Result):
    """`psi[name]` is for a column or for `@prediction`, and `groups[label][name]` for a group."""

    def __init__(self, answer: Answered[Shifts]) -> None:
        self.parties, variables = answer.parties, answer.reply.variables
        self._indices = {
            (name, group): _index(bins) for name, own in variables.items() for group, bins in own.items()
        }
        self._bins: dict[str, list[Figured]] = {
            name: [
                dict(
                    zip(
                        ("bin", "baseline", "current"),
                        [title, *own[""].counts[:, at].cells(int)],
                        strict=True,
                    )
                )
                for at, title in enumerate(own[""].titles)
            ]
            for name, own in variables.items()
        }
        self.bins, self.groups = (
            {name: [*map(marked, rows)] for name, rows in self._bins.items()},
            dict[str, Any](),
        )
        for (name, group), cell in self._indices.items():
            self.groups.setdefault(group, {})[name] = value_of(cell)
        self.psi = self.groups.pop("")
        marks = marks_of((" in ".join(filter(None, key)), cell) for key, cell in self._indices.items())
        self.withheld, self.rounded = answer.reply.withheld | marks["withheld"], marks["rounded"]

    def drawings(self) -> dict[str, str]:
        return {
            "Population stability index": lines.bars({name: self._indices[name, ""] for name in self.psi})
        }

    def _figures(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("parties", "psi", "groups", "bins", "withheld", "rounded")
        }

    def _grids(self) -> list[Grid]:
        indices = [[name, group or "all", cell] for (name, group), cell in self._indices.items()]
        bins = [[name, *row.values()] for name, rows in self._bins.items() for row in rows]
        return [
            Grid(["variable", "group", "psi"], indices, "Population stability index", keys=2),
            Grid(["variable", "bin", "baseline", "current"], bins, "Rows in each bin", keys=2),
        ]


class Stability(Request[Shifts, PopulationStability]):
    """Measure how far a model's predictions, or some columns, have moved from a baseline."""

    kind, reply = "stability", Shifts
    lets_out = "For both tables, rounded counts of rows in bins that each have enough people."

    baseline: Annotated[
        OtherTable,
        Field(
            description="The dataset to compare with. With files, one for each party, with commas between."
        ),
    ]
    _: KW_ONLY
    model: TrainedModel = None
    columns: Columns = None
    nominal: Nominal = ()
    by: Group = None
    bins: Annotated[
        int, Field(ge=2, le=100, description="Of the baseline's numbers, before small ones merge.")
    ] = 10

    def __post_init__(self) -> None:
        if not self.baseline:
            raise ValueError("baseline: expected a dataset or a view")

    def result(self, answer: Answered[Shifts]) -> PopulationStability:
        return PopulationStability(answer)
