"""One HTML page that loads nothing and runs nothing."""

from collections.abc import Mapping
from html import escape

from unpooled.render.terminal import printable

_ALLOWED = "default-src 'none'; style-src 'unsafe-inline'"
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
small, text { color: #56616d; fill: #56616d }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(270px, 1fr)); gap: 1em 1.5em }
figure { margin: 0; break-inside: avoid; overflow-wrap: anywhere }
figcaption { font-weight: 600 }
text { font-size: 10px; text-anchor: middle }
rect { fill: #3572a5; stroke: white }
rect.open { fill: #9dbbd4 }
rect.withheld { fill: #f1f1f1; stroke: #8b949e; stroke-dasharray: 3 2 }
.map td { padding: 0; min-width: 2.9em; height: 2.3em; text-align: center; border: 1px solid white }
.map { font-size: 12px }
.map th { text-align: right; border: 0 }
.map thead th { writing-mode: sideways-lr; text-align: left }
.map .withheld { background: repeating-linear-gradient(45deg, #f6f6f6 0 4px, #e3e3e3 4px 8px) }
* { print-color-adjust: exact }
"""


def escaped(text: str) -> str:
    return escape(printable(text))


def note(text: str) -> str:
    return f"<p><small>{escaped(text)}</small></p>"


def page(title: str, sections: Mapping[str, str]) -> str:
    """`sections` has HTML by heading."""
    body = "".join(f"<h2>{name}</h2>\n<section>{content}</section>\n" for name, content in sections.items())
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_ALLOWED}">'
        f"<title>{escaped(title)}</title><style>{_STYLE}</style></head>\n"
        f"<body><h1>{escaped(title)}</h1>\n{body}</body></html>\n"
    )
