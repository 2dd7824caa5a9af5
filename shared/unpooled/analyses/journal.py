"""A variable's lines in Table 1, as a journal prints them."""

import math
import re
from collections.abc import Sequence

from unpooled.analyses.describe import Column, level_cell, percent_cell, timed_cell
from unpooled.protocol.figures import Cell, Rounded, Withheld, cell_of, value_of

_SHOWN = {
    "mean": ("mean (SD)", "{} ({})", ("mean", "std")),
    "median": ("median [IQR]", "{} [{}, {}]", ("median", "q1", "q3")),
}
_NO_AND_YES = (("no", "yes"), ("n", "y"), ("false", "true"), ("0", "1"))


def text(cell: Cell, form: str) -> str:
    if (value := value_of(cell)) is None:
        return "withheld" if isinstance(cell, Withheld) else "-"
    return value if isinstance(value, str) else format(value, form)


def _filled(template: str, cells: Sequence[Cell], forms: Sequence[str]) -> Cell:
    """Several figures in one cell, which is marked as rounded if any of them is."""
    if value_of(cells[0]) is None:
        return cells[0]
    whole = template.format(*map(text, cells, forms, strict=False))
    return Rounded(whole) if any(isinstance(cell, Rounded) for cell in cells) else whole


def _form(values: list[float], spreads: list[float], whole: bool) -> str:
    """One for a whole line: two digits of the spread, and a decimal unless that would be a fourth."""
    largest = max(map(abs, values), default=0)
    spread = min(filter(None, spreads), default=largest) or 1
    if largest >= 1e9 or spread < 1e-5:
        return f".{min(3 + max(math.floor(math.log10(largest or spread) - math.log10(spread)), 0), 15)}g"
    return f"z.{0 if whole else max(1 - math.floor(math.log10(spread)), int(spread < 100))}f"


def scale_line(columns: Sequence[Column], centre: str) -> list[Cell]:
    """`centre` is "mean" or "median"."""
    title, template, keys = _SHOWN[centre]
    cells = [[timed_cell(column, key) for key in keys] for column in columns]
    rows = [[x for x in map(value_of, row) if isinstance(x, float) and math.isfinite(x)] for row in cells]
    spreads = [row[1] if centre == "mean" else row[2] - row[1] for row in rows if len(row) == len(keys)]
    values = [x for row in rows for x in row]
    form = _form(values, spreads[:1], centre == "median" and all(x.is_integer() for x in values))
    return [title, *(_filled(template, row, [form] * 3) for row in cells)]


def with_percent(count: Cell, percent: Cell) -> Cell:
    if value_of(percent) is None:
        return count if isinstance(value_of(count), int) else _filled("{}", [count], [".1f"])
    return _filled("{} ({}%)", [count, percent], ["d" if isinstance(value_of(count), int) else ".1f", ".1f"])


def level_lines(columns: Sequence[Column], levels: Sequence[str]) -> list[list[Cell]]:
    return [
        [level, *(with_percent(level_cell(c, level), percent_cell(c, level)) for c in columns)]
        for level in levels
    ]


def without_no(levels: list[str]) -> list[str]:
    """Of a yes/no variable's levels, only the yes. They may be numbered, as in 0_no and 1_yes."""
    words = {re.sub(r"^\d[\W_]+(?=[a-z])", "", level.casefold()): level for level in levels}
    return next(
        ([words[yes]] for no, yes in _NO_AND_YES if len(levels) == 2 and words.keys() == {no, yes}), levels
    )


def missing_lines(columns: Sequence[Column]) -> list[list[Cell]]:
    return [["(missing)", *(cell_of(c, "missing") for c in columns)]] * (columns[0]["missing"] != 0)
