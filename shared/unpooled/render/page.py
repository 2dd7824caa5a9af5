"""One HTML page that loads nothing and runs nothing."""

from collections.abc import Iterable
from html import escape

from unpooled.render.terminal import visible

_ALLOWED = "default-src 'none'; style-src 'unsafe-inline'"
DRAWING_STYLE = """
text { font-size: 10px; text-anchor: middle; fill: #56616d }
text.left { text-anchor: start }
text.right { text-anchor: end }
rect { fill: #3572a5; stroke: white }
rect.open { fill: #9dbbd4 }
rect.box { fill: #f3f5f7; stroke: #8b949e }
rect.withheld { fill: #f1f1f1; stroke: #8b949e; stroke-dasharray: 3 2 }
line { stroke: #56616d }
"""
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2530 }
body { max-width: 64em; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 1.8em; border-bottom: 1px solid #ccd3da }
section { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin-bottom: .6em }
caption { text-align: left; color: #56616d; padding-bottom: .4em }
th, td { padding: .15em .7em; white-space: nowrap }
thead th { border-bottom: 1px solid #1c2530 }
tbody tr:has(td:first-child:not(:empty)) { border-top: 1px solid #e4e8ec }
p { margin: .3em 0 }
small { color: #56616d }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(270px, 1fr)); gap: 1em 1.5em }
figure { margin: 0; break-inside: avoid; overflow-wrap: anywhere }
figcaption { font-weight: 600 }
h1, h2, h3, p { overflow-wrap: anywhere }
h2, h3, caption { break-after: avoid }
td:not([style]) { white-space: normal }
.alert { border-left: 4px solid #c85028; background: #fbeee9; padding: .4em .8em; margin: .6em 0 }
.beside { display: grid; grid-template-columns: 1fr 1fr; gap: 0 1.5em; margin-bottom: 1em }
.beside h3 { grid-column: 1 / 3; margin: .6em 0 .2em; font-size: 1em }
pre { margin: 0; padding: .5em; background: #f3f5f7; white-space: pre-wrap; overflow-wrap: anywhere }
.drawing { max-width: 42em; margin: .8em 0 }
tr, .beside { break-inside: avoid }
@media print { body { font-size: 11px; margin: 0 } section { overflow: visible } }
.map td { padding: 0; min-width: 2.9em; height: 2.3em; text-align: center; border: 1px solid white }
.map { font-size: 12px }
.map th { text-align: right; border: 0 }
.map thead th { writing-mode: sideways-lr; text-align: left }
.map .withheld { background: repeating-linear-gradient(45deg, #f6f6f6 0 4px, #e3e3e3 4px 8px) }
* { print-color-adjust: exact }
"""


def escaped(text: str) -> str:
    return escape(visible(text))


def note(text: str) -> str:
    return f"<p><small>{escaped(text)}</small></p>"


def framed(html: str) -> str:
    """For a notebook, whose style stays apart from the page's."""
    return f'<iframe sandbox srcdoc="{escape(html)}" style="width:100%;height:40em"></iframe>'


def page(title: str, sections: Iterable[tuple[str, str]], opening: str = "") -> str:
    """Each section has a heading and its HTML."""
    body = opening + "".join(
        f"<h2>{escaped(name)}</h2>\n<section>{html}</section>\n" for name, html in sections
    )
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_ALLOWED}">'
        f"<title>{escaped(title)}</title><style>{_STYLE}{DRAWING_STYLE}</style></head>\n"
        f"<body><h1>{escaped(title)}</h1>\n{body}</body></html>\n"
    )
