"""A description's columns with their weighted figures in place of the plain ones."""

from unpooled.analyses.describe import Column
from unpooled.analyses.summaries import WEIGHTED, Summaries
from unpooled.protocol.figures import Cell, Rounded, cell_of, following, marked, value_of
from unpooled.protocol.types import statistic_as


def weighted(reply: Summaries, part: int, plain: dict[str, Column], dates: bool = True) -> dict[str, Column]:
    """`count` and `missing` are still numbers of rows. `weight` is the sum over those with a value."""
    columns = {}
    for name, column in plain.items():
        found, holds = reply.weighted[name], reply.timed.get(name, "") if dates else ""
        own: dict[str, Cell] = {key: cell_of(column, key) for key in ("count", "missing")}
        for key, cell in zip(WEIGHTED, found.figures[:, part].cells(), strict=True):
            if key in column or key not in ("mean", "std"):
                own[key] = following(statistic_as(holds, key, value_of(cell)), cell_of(column, key), cell)
        kept = {key: column[key] for key in ("type", "unit") if key in column}
        if "levels" not in column:
            columns[name] = kept | marked(own)
            continue
        sums = reply.levels[name].of_part(part, found.levels)
        own["categories"] = cell_of(column, "categories")
        own["levels"] = following(
            0, cell_of(column, "levels") if "levels" in column["withheld"] else 0, *sums.values()
        )
        new = columns[name] = kept | marked(own)
        new["levels"] = column["levels"] and {str(label): value_of(cell) for label, cell in sums.items()}
        if "levels" in new["withheld"] and any(isinstance(cell, Rounded) for cell in sums.values()):
            new["rounded"].append("levels")
    return columns
