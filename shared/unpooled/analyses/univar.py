"""SystemDS's matrix of univariate statistics."""

from dataclasses import KW_ONLY
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from unpooled.analyses.groups import Groups, by_group
from unpooled.analyses.summaries import DESCRIBED, Summaries
from unpooled.analyses.values import Values
from unpooled.protocol.figures import Cell, Figures, Withheld, value_of
from unpooled.protocol.replies import Answered
from unpooled.protocol.requests import By, Columns, Request, Spelling, as_numbers, held_as

OF_SCALE = (*DESCRIBED[2:14], "median", "iq_mean")
_ROWS = (*OF_SCALE, "largest_category", "mode", "modes")


def _codes(types: Any) -> list[int]:
    for place, code in enumerate(codes := as_numbers(types), 1):
        if code not in (1, 2, 3):
            raise ValueError(
                f"the type code of column {place} is {code:g}, not 1 (scale), 2 (nominal) or 3 (ordinal)"
            )
    return [*map(int, codes)]


class Univar(Request[Summaries, Values | Groups[Values]]):
    """Compute SystemDS's 17 univariate statistics for each column."""

    kind, reply = "univar", Summaries
    lets_out = "For each column and group: counts, moments and quantiles, or its levels with their counts."

    types: Annotated[
        ArrayLike,
        held_as(tuple[int, ...], _codes),
        Spelling("codes"),
        Field(description="A code for each column: 1 scale, 2 nominal, 3 ordinal."),
    ]
    _: KW_ONLY
    columns: Columns = None
    by: By = None

    @property
    def in_overview(self) -> bool:
        return not self.by

    def result(self, answer: Answered[Summaries]) -> Values | Groups[Values]:
        return by_group(answer, self._matrix)

    def _matrix(self, reply: Summaries, part: int) -> Values:
        """The reply has the figures of a column of type scale, and then the count."""
        figures, scale = reply.figures[part], np.equal(self.types, 1)
        modes: list[list[Cell]] = [[0.0] * len(scale), [0.0] * len(scale)]
        for at, (name, total) in enumerate(zip(reply.columns, figures[-1].cells(int), strict=True)):
            if levels := reply.levels.get(name):
                found = levels.figures(levels.of_part(part), total)
                text = isinstance(value_of(found["mode"]), str)
                modes[0][at] = Withheld("the column holds text") if text else found["mode"]
                modes[1][at] = found["modes"]
        rows = [
            figures[:-1].where(scale, Figures(0)),
            figures[[OF_SCALE.index("max")]].where(~scale, Figures(0)),
            Figures.of_cells([*modes[0], *modes[1]]).reshape(2, -1),
        ]
        return Values.of(Figures.joined(rows), _ROWS, reply.columns, reply.provenance, {})
