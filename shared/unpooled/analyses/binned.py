"""A column's bins, as a scorecard or a measure of stability has them."""

import math

from unpooled.protocol.figures import Figures
from unpooled.protocol.messages import Model
from unpooled.protocol.syntax import literal, quoted
from unpooled.protocol.terms import Label, Range, written
from unpooled.protocol.types import date_text
from unpooled.scoring.frames import checked_number, place_among


class Binned(Model):
    edges: Figures | None  # of numbers. A value on an edge belongs to the bin above.
    labels: list[Label]  # of categories
    places: list[int]  # the bin of each label, and then of any other; and last, that of a missing value
    counts: Figures  # by side and bin
    dated: bool = False

    @property
    def titles(self) -> list[str]:
        titles = [list[str]() for _ in range(self.counts.values.shape[1])]
        if self.edges:
            ends = [-math.inf, *self.edges.values.tolist(), math.inf]
            for own, low, high in zip(titles, ends, ends[1:], strict=False):
                sides = [
                    f"{sign} {date_text(end)}"
                    for sign, end in ((">=", low), ("<", high))
                    if self.dated and math.isfinite(end)
                ]
                own.append(" and ".join(sides) or str(Range(low, high)))
        for name, place in zip(
            [*map(written, self.labels), *["other"] * bool(self.labels), "missing"], self.places, strict=True
        ):
            titles[place].append(name)
        return [", ".join(own) for own in titles]

    def sql(self, name: str, values: list[str], plain: bool = False) -> str:
        """That gives each row its bin's value.

        `plain` SQL suits any database, if the column has its usual type.
        """
        column, cases = quoted(name), list[tuple[str, str]]()
        if self.edges:
            column = column if plain else f"nullif({checked_number(name)}, 'nan')"
            for edge, value in zip(self.edges.values.tolist(), values, strict=False):
                cases.append(
                    (
                        f"{column} < timestamp '{date_text(edge)}'"
                        if plain and self.dated
                        else f"{column} {Range(high=edge)}",
                        value,
                    )
                )
        for place in dict.fromkeys(self.places[:-2]):
            own = [at for at, its in enumerate(self.places[:-2]) if its == place]
            listed = ", ".join(literal(self.labels[at]) if plain else str(at + 1) for at in own)
            cases.append(
                (f"{column if plain else place_among(column, self.labels)} in ({listed})", values[place])
            )
        other = values[len(cases) if self.edges else self.places[-2]]
        whens = "".join(
            f" when {case} then {value}"
            for case, value in [
                (
                    f"{column} is null"
                    if plain or self.edges
                    else f"coalesce(trim({column}::text), '') = ''",
                    values[self.places[-1]],
                ),
                *cases,
            ]
        )
        return f"(case{whens} else {other} end)"
