"""Showing names and other text that came from someone else."""

import sys
from collections.abc import Sequence

lazy from rich import box
lazy from rich.console import Console
lazy from rich.table import Table


def visible(text: str) -> str:
    """Control characters become escapes. This is for files, which must not depend on the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable(text: str) -> str:
    """Control characters, and what the terminal cannot encode, become escapes."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return visible(text).encode(encoding, "backslashreplace").decode(encoding)


def print_table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Long cells fold, so that nothing is cut off. None is shown as a dash, and a list with commas."""

    def shown(cell: object) -> str:
        text = ", ".join(cell) if isinstance(cell, list) else "" if cell is None else str(cell)
        return printable(text) or "-"

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for head in heads:
        table.add_column(head, overflow="fold")
    for row in rows:
        table.add_row(*map(shown, row))
    Console(markup=False, highlight=False, emoji=False).print(table)
