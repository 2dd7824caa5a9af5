"""What boosted trees go by: mean absolute SHAP values, and partial dependence."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from itertools import islice
from typing import Annotated, Any

from pydantic import Field

from unpooled.analyses.evaluate import TrainedModel
from unpooled.analyses.summaries import sizes_of
from unpooled.protocol.figures import Figures, marked, marks_of, value_of
from unpooled.protocol.replies import Answered, Reply
from unpooled.protocol.requests import Request, Spelling, names_of
from unpooled.protocol.terms import ColumnName, Label, written
from unpooled.render.grid import Grid, rows_from
from unpooled.render.result import Drawn
lazy from unpooled.render import lines


class Explained(Reply):
    rows: Figures
    people: Figures | None
    features: list[str]
    means: Figures  # for each feature, and then for each point of each grid
    grids: dict[str, Figures]
    categories: dict[str, list[Label]]


class Explanation(Drawn):
    """`shap[feature]` goes from the largest down.

    `dependence[feature]` has a `value` and a `mean` for each point.
    """

    def __init__(self, answer: Answered[Explained]) -> None:
        self._reply, self.parties, reply = answer.reply, answer.parties, answer.reply
        self._own, cells = sizes_of(reply.rows, reply.people), iter(reply.means.cells())
        self._shap = dict(
            sorted(zip(reply.features, cells, strict=False), key=lambda pair: -(value_of(pair[1]) or 0))
        )
        self._points = {
            name: [
                *zip(reply.categories.get(name, grid.cells()), islice(cells, len(grid.values)), strict=False)
            ]
            for name, grid in reply.grids.items()
        }
        self.shap = {name: value_of(cell) for name, cell in self._shap.items()}
        self.dependence = {
            name: [marked({"value": x, "mean": y}) for x, y in own] for name, own in self._points.items()
        }
        points = [(f"dependence on {name}", cell) for name, own in self._points.items() for _, cell in own]
        marks = marks_of([*self._own.items(), *self._shap.items(), *points])
        self.rows, self.withheld, self.rounded = (
            value_of(self._own["rows"]),
            marks["withheld"],
            marks["rounded"],
        )

    def drawings(self) -> dict[str, str]:
        return {"Mean absolute SHAP value": lines.bars(dict(islice(self._shap.items(), 30)))} | {
            f"Partial dependence on {name}": lines.bars({written(x): y for x, y in own})
            if name in self._reply.categories
            else lines.drawn({name: own}, name, "mean prediction")
            for name, own in self._points.items()
        }

    def _figures(self) -> dict[str, Any]:
        return {
            name: getattr(self, name)
            for name in ("parties", "rows", "shap", "dependence", "withheld", "rounded")
        }

    def _flat_grid(self) -> Grid:
        points = [[name, x, None, y] for name, own in self._points.items() for x, y in own]
        return Grid(
            ["feature", "value", "shap", "mean"],
            [[name, "", cell, None] for name, cell in self._shap.items()] + points,
            keys=2,
        )

    def _grids(self) -> list[Grid]:
        title = f"Mean absolute SHAP values: {rows_from(self._own, self.parties)}"
        points = [[name, *point] for name, own in self._points.items() for point in own]
        return [
            Grid(["feature", "shap"], [*map(list, self._shap.items())], title, beside=self._own),
            *[Grid(["feature", "value", "mean"], points, "Partial dependence", keys=2)] * bool(points),
        ]


class Explain(Request[Explained, Explanation]):
    """Explain boosted trees by their mean absolute SHAP values, and by partial dependence."""

    kind, reply = "explain", Explained
    lets_out = "For each feature, rounded means over all the rows. No person's SHAP value or prediction."

    model: TrainedModel
    _: KW_ONLY
    dependence: Annotated[
        Sequence[str],
        names_of(ColumnName),
        Spelling("names"),
        Field(description="Features for which to give the mean prediction at each of their values."),
    ] = ()

    def result(self, answer: Answered[Explained]) -> Explanation:
        return Explanation(answer)
