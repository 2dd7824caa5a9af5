"""Quantiles of each column."""

from dataclasses import KW_ONLY
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from unpooled.analyses.groups import Groups, by_group
from unpooled.analyses.summaries import Summaries
from unpooled.analyses.values import Values
from unpooled.protocol.replies import Answered
from unpooled.protocol.requests import By, Columns, Request, Spelling, as_numbers, held_as

MAX_QUANTILES = 1001


def _shares(q: Any) -> float | list[float]:
    shares = as_numbers(q)
    if not 0 < len(shares) <= MAX_QUANTILES or not all(0 <= share <= 1 for share in shares):
        raise ValueError(f"expected up to {MAX_QUANTILES:,} quantiles from 0 to 1, such as 0.95")
    return shares if np.ndim(q) else shares[0]


class Quantile(Request[Summaries, Values | Groups[Values]]):
    """Compute quantiles of each column, as numpy defines them."""

    kind, reply = "quantile", Summaries
    lets_out = "The quantiles asked for, of each column and group."

    q: Annotated[
        ArrayLike,
        held_as(float | tuple[float, ...], _shares),
        Spelling("numbers"),
        Field(description="Numbers from 0 to 1."),
    ] = (0.25, 0.5, 0.75)
    _: KW_ONLY
    columns: Columns = None
    by: By = None

    @property
    def in_overview(self) -> bool:
        return not self.by

    @property
    def statistics(self) -> list[str]:
        return [*map(repr, as_numbers(self.q))]

    def result(self, answer: Answered[Summaries]) -> Values | Groups[Values]:
        """A row for each quantile, or flat for a single number."""

        def values(reply: Summaries, part: int) -> Values:
            figures = reply.figures[part] if np.ndim(self.q) else reply.figures[part, 0]
            return Values.of(figures, reply.statistics, reply.columns, reply.provenance, reply.timed)

        return by_group(answer, values)
