"""Sections of text, SQL and tables, for a terminal or as one page. All but `Html` stays text in both."""

import textwrap
from dataclasses import dataclass, field
from typing import NamedTuple

from unpooled.render.grid import Grid
from unpooled.render.page import escaped, page
from unpooled.render.terminal import printable


class Alert(NamedTuple):
    text: str


class Html(NamedTuple):
    """Left out in a terminal."""

    html: str


class Beside(NamedTuple):
    """Words, and the code that they are about."""

    title: str
    words: list[str]
    code: str


type Block = str | Alert | Html | Beside | Grid


def _lines(code: str) -> list[str]:
    return textwrap.dedent(code.expandtabs(4)).strip("\n").split("\n") if code else []


def _wrapped(text: str, width: int, indent: str = "  ") -> str:
    """Always indented, so that nobody's text can pass for a heading."""
    shown = printable(" ".join(text.split()))
    return textwrap.fill(
        shown, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )


def _text(block: Block, width: int) -> str:
    match block:
        case Grid():
            return block.text(width)
        case Alert(text):
            return _wrapped(text, width, "! ")
        case Beside(title, words, code):
            lines = [_wrapped(title, width), *(_wrapped(sentence, width, "    ") for sentence in words)]
            return "\n".join(lines + [f"    | {printable(line)}" for line in _lines(code)])
    return _wrapped(block, width) if isinstance(block, str) else ""


def _html(block: Block) -> str:
    def paragraph(text: str, kind: str = "") -> str:
        return f"<p{kind and f' class="{kind}"'}>{escaped(' '.join(text.split()))}</p>"

    match block:
        case Grid():
            return block.html()
        case Alert(text):
            return paragraph(text, "alert")
        case Html(html):
            return html
        case Beside(title, words, code):
            left, right = "".join(map(paragraph, words)), "\n".join(map(escaped, _lines(code)))
            return f'<div class="beside"><h3>{escaped(title)}</h3><div>{left}</div><pre>{right}</pre></div>'
    return paragraph(block)


@dataclass
class Document:
    title: str
    opening: list[Block]
    sections: list[tuple[str, list[Block]]] = field(default_factory=list)

    def text(self, width: int = 80) -> str:
        parts = []
        for rule, (title, blocks) in zip(
            "=" + "-" * len(self.sections), [(self.title, self.opening), *self.sections], strict=True
        ):
            parts.append(f"{printable(title)}\n{rule * min(len(title), width)}")
            parts += filter(None, (_text(block, width) for block in blocks))
        return "\n\n".join(parts)

    def html(self) -> str:
        sections = [(title, "".join(map(_html, blocks))) for title, blocks in self.sections]
        return page(self.title, sections, "".join(map(_html, self.opening)))
