"""A table for people, in each of the forms that they read. Names and labels stay text in all of them."""

import csv
import html
import io
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
lazy from textwrap import fill

lazy from rich.cells import cell_len, set_cell_size

from unpooled.protocol.figures import Cell, Rounded, Withheld, following, value_of
from unpooled.render.terminal import printable, visible

ROUNDED_SIGN = "~"
_WIDEST_TEXT = 30


class Precise(float):
    """A number that is shown with digits of its own."""

    digits: int

    def __new__(cls, value: float, digits: int) -> Precise:
        precise = super().__new__(cls, value)
        precise.digits = digits
        return precise


def elided(text: str, size: int) -> str:
    """Long names often differ only at their end."""
    return text if len(text) <= size else f"{text[: (size - 2) // 2]}...{text[len(text) - (size - 3) // 2 :]}"


def number(value: float, digits: int) -> str:
    """With no exponent at the sizes that people write out."""
    if isinstance(value, int) or (10**digits <= abs(value) < 10**9):
        return f"{value:.0f}" if isinstance(value, float) else str(value)
    return f"{value:.{digits}g}"


@dataclass(frozen=True)
class Grid:
    """Cells that are None or NaN do not apply. The first `keys` columns say what a row is about."""

    heads: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    title: str = ""
    digits: int = 4
    keys: int = 1
    notes: Sequence[str] = ()

    policy: str = ""
    beside: Mapping[str, Cell] = field(default_factory=dict)  # figures in the title and the notes

    def shown(self, clean: Callable[[str], str] = printable) -> tuple[list[list[str]], list[bool], list[str]]:
        """The cells as text with the heads first, which columns align left, and the notes below."""
        marks: dict[str, str] = {}
        rounded = False

        def shown(cell: Cell) -> str:
            nonlocal rounded
            if isinstance(cell, Withheld):
                return marks.setdefault(cell.reason, f"[{len(marks) + 1}]")
            if isinstance(cell, Rounded):
                rounded = True
                return ROUNDED_SIGN + shown(cell.value)
            if cell is None or cell != cell:
                return "-"
            return (
                clean(cell) if isinstance(cell, str) else number(cell, getattr(cell, "digits", self.digits))
            )

        cells = [[*map(shown, row)] for row in (self.heads, *self.rows)]
        left = [
            any(isinstance(text := value_of(row[at]), str) and text for row in self.rows)
            for at in range(len(self.heads))
        ]
        for cell in self.beside.values():
            shown(cell)
        notes = [f"{mark} withheld: {reason}" for reason, mark in marks.items()]
        policy = [f"{ROUNDED_SIGN} marks a rounded figure."] * rounded + [f"Policy: {self.policy}."] * bool(
            self.policy
        )
        return cells, left, [*map(clean, [*notes, *self.notes, *filter(None, [" ".join(policy)])])]

    def text(self, width: int = 80) -> str:
        """Columns that do not fit go on in a further panel below."""
        cells, left, notes = self.shown()
        sizes = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        if sum(sizes) + len(sizes) - 1 > width:
            widest = max(_WIDEST_TEXT, width // 2 // max(self.keys, 1))
            sizes[: self.keys] = [min(size, widest) for size in sizes[: self.keys]]
        # Narrow gaps are better than a second panel.
        gap = 1 if sum(sizes) + len(sizes) - 1 <= width < sum(sizes) + 2 * (len(sizes) - 1) else 2
        panels, keys = [list(range(self.keys))], sum(sizes[: self.keys]) + gap * self.keys
        for at in range(self.keys, len(sizes)):
            sizes[at] = min(sizes[at], max(width - keys, 12))
            if len(panels[-1]) > self.keys and sum(sizes[a] + gap for a in panels[-1]) + sizes[at] > width:
                panels.append(list(range(self.keys)))
            panels[-1].append(at)

        def fitted(cell: str, at: int) -> str:
            room = sizes[at] - cell_len(cell)
            if room < 0:
                return set_cell_size(elided(cell, len(cell) + room), sizes[at])
            return cell + " " * room if left[at] else " " * room + cell

        cells.insert(1, ["-" * size for size in sizes])
        blocks = [
            "\n".join((" " * gap).join(fitted(row[at], at) for at in panel).rstrip() for row in cells)
            for panel in panels
        ]
        below = "\n".join(fill(note, width, subsequent_indent="    ") for note in notes)
        return "\n\n".join(filter(None, [fill(printable(self.title), width), *blocks, below]))

    def markdown(self) -> str:
        cells, left, notes = self.shown()

        def escaped(text: str) -> str:
            return re.sub(r"[\\`*_<>|&~$!#]|(?<=\])[(:]", lambda found: f"\\{found[0]}", text)

        lines = [[*map(escaped, row)] for row in cells]
        lines.insert(1, [":--" if flag else "--:" for flag in left])
        table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return "\n\n".join(filter(None, [escaped(printable(self.title)), table, *map(escaped, notes)]))

    def html(self) -> str:
        cells, left, notes = self.shown(visible)

        def line(row: list[str], tag: str) -> str:
            sides = ("left" if flag else "right" for flag in left)
            parts = (
                f'<{tag} style="text-align:{s}">{html.escape(c)}</{tag}>'
                for c, s in zip(row, sides, strict=True)
            )
            return f"<tr>{''.join(parts)}</tr>"

        caption = f"<caption>{html.escape(self.title)}</caption>" if self.title else ""
        body = "".join(line(row, "td") for row in cells[1:])
        below = "".join(f"<p><small>{html.escape(note)}</small></p>" for note in notes)
        return f"<table>{caption}<thead>{line(cells[0], 'th')}</thead><tbody>{body}</tbody></table>{below}"

    def csv(self) -> str:
        """With every digit. A quote goes before text that a spreadsheet would run as a formula.

        Under a policy with rules, two more columns name each row's rounded figures and the policy.
        """

        def written(cell: Cell) -> Cell:
            if isinstance(cell, Withheld):
                return f"withheld: {cell.reason}"
            cell = value_of(cell)
            if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell):
                return f"'{cell}"
            return None if cell != cell else cell

        rows = [self.heads, *self.rows]
        if self.policy not in ("", "open"):
            rows = [[*self.heads, "rounded", "policy"]]
            for row in self.rows:
                rounded = (
                    head for head, cell in zip(self.heads, row, strict=True) if isinstance(cell, Rounded)
                )
                rows.append([*row, "; ".join(rounded), self.policy])
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(map(written, row) for row in rows)
        return text.getvalue().removesuffix("\n")


def plain(value: Any) -> Any:
    """For strict JSON, which has neither NaN nor infinities."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(plain, value)]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def p_value(p: Cell) -> Cell:
    """As journals print it."""
    value = value_of(p)
    return following(value if value is None else "<0.001" if value < 0.001 else f"{value:.3f}", p)


def text_of(cell: Cell, form: str = "") -> str:
    """For a figure within a sentence."""
    if (value := value_of(cell)) is None:
        return "withheld" if isinstance(cell, Withheld) else "-"
    text = format(value, form) if form or isinstance(value, str) else number(value, 6)
    return ROUNDED_SIGN * isinstance(cell, Rounded) + text


def rows_from(sizes: Mapping[str, Cell], parties: Sequence[str]) -> str:
    count = "A withheld number of" if isinstance(sizes["rows"], Withheld) else text_of(sizes["rows"], ",")
    people = "" if value_of(sizes.get("people")) is None else f" of {text_of(sizes['people'], ',')} people"
    return f"{count} rows{people} from {', '.join(parties)}"
