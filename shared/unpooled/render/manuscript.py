"""Tables for a manuscript, as LaTeX or Word. Names and labels stay text in both."""

import io
import re
from collections.abc import Iterable
from html import escape
lazy import zipfile

from unpooled.render.grid import Grid
from unpooled.render.terminal import visible

_TEX_NAMES = {
    "\\": "backslash",
    "^": "asciicircum",
    "<": "less",
    ">": "greater",
    "|": "bar",
}
_FORMATS = "http://schemas.openxmlformats.org"
_PARTS = {
    "[Content_Types].xml": f'<Types xmlns="{_FORMATS}/package/2006/content-types">'
    '<Default Extension="rels" ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
    '<Override PartName="/word/document.xml" '
    'ContentType="application/vnd.openxmlformats-officedocument.wordprocessingml.document.main+xml"/></Types>',
    "_rels/.rels": f'<Relationships xmlns="{_FORMATS}/package/2006/relationships">'
    f'<Relationship Id="rId1" Type="{_FORMATS}/officeDocument/2006/relationships/officeDocument" '
    'Target="word/document.xml"/></Relationships>',
}
_RULE = '<w:{} w:val="single" w:sz="6"/>'


def _tex(text: str) -> str:
    def escaped(found: re.Match[str]) -> str:
        sign = found[0]
        if sign == "~":  # the text's own is a small accent
            return r"\ensuremath{\sim}"
        if sign in _TEX_NAMES:
            return f"\\text{_TEX_NAMES[sign]}{{}}"
        return f"\\{sign}" if sign in "&%$#_{}" else f"{{{sign}}}"

    # After the end of a row, [ and * would be its options. The others would join the next sign.
    return re.sub(r"[\\~^<>|&%$#_{}\[\]*`\"]|-(?=-)", escaped, text)


def latex(grids: Iterable[Grid]) -> str:
    lines = [r"% Needs \usepackage{booktabs,longtable}"]
    for grid in grids:
        cells, left, notes = grid.shown(visible)
        head, *rows = (" & ".join(map(_tex, row)) + r" \\" for row in cells)
        lines.append(rf"\begin{{longtable}}{{{''.join('l' if flag else 'r' for flag in left)}}}")
        lines += [rf"\caption{{{_tex(visible(grid.title))}}} \\"] * bool(grid.title)
        lines += [
            r"\toprule",
            head,
            r"\midrule",
            r"\endfirsthead",
            r"\toprule",
            head,
            r"\midrule",
            r"\endhead",
        ]
        lines += [*rows, r"\bottomrule", r"\end{longtable}"]
        lines += [rf"{{\footnotesize\noindent {_tex(note)}\par}}" for note in notes]
    return "\n".join(lines) + "\n"


def _paragraph(text: str, left: bool = True, bold: bool = False, size: int = 10) -> str:
    side = "left" if left else "right"
    return (
        f'<w:p><w:pPr><w:spacing w:before="20" w:after="20"/><w:jc w:val="{side}"/></w:pPr>'
        f'<w:r><w:rPr>{"<w:b/>" * bold}<w:sz w:val="{2 * size}"/></w:rPr>'
        f'<w:t xml:space="preserve">{escape(text)}</w:t></w:r></w:p>'
    )


def _word_table(grid: Grid) -> str:
    cells, left, notes = grid.shown(visible)
    rows = []
    for at, row in enumerate(cells):
        rule = f"<w:tcPr><w:tcBorders>{_RULE.format('bottom')}</w:tcBorders></w:tcPr>" * (not at)
        own = (f"<w:tc>{rule}{_paragraph(c, flag, not at)}</w:tc>" for c, flag in zip(row, left, strict=True))
        rows.append(f"<w:tr>{'<w:trPr><w:tblHeader/></w:trPr>' * (not at)}{''.join(own)}</w:tr>")
    sizes = [max(map(len, column)) + 2 for column in zip(*cells, strict=True)]
    widths = "".join(f'<w:gridCol w:w="{9000 * size // sum(sizes)}"/>' for size in sizes)
    return (
        f'{_paragraph(visible(grid.title), bold=True)}<w:tbl><w:tblPr><w:tblW w:w="5000" w:type="pct"/>'
        f"<w:tblBorders>{_RULE.format('top')}{_RULE.format('bottom')}</w:tblBorders></w:tblPr>"
        f"<w:tblGrid>{widths}</w:tblGrid>{''.join(rows)}</w:tbl>"
        + "".join(_paragraph(note, size=8) for note in notes or [""])
    )


def word(grids: Iterable[Grid]) -> bytes:
    """With no date, no compression and no library's template, so the bytes are the same everywhere."""
    body = "".join(map(_word_table, grids))
    document = (
        f'<w:document xmlns:w="{_FORMATS}/wordprocessingml/2006/main"><w:body>{body}</w:body></w:document>'
    )
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, text in (_PARTS | {"word/document.xml": document}).items():
            entry = zipfile.ZipInfo(name)
            entry.create_system = 0
            archive.writestr(entry, f'<?xml version="1.0" encoding="UTF-8" standalone="yes"?>\n{text}')
    return file.getvalue()
