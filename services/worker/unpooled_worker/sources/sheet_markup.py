"""What the XML of an xlsx or ods workbook says about a sheet, and calamine does not tell.

Rows and columns count from 1. Elements are known by their local names, since writers differ in prefixes.
"""

import posixpath
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple
from xml.etree import ElementTree
from xml.parsers import expat
from zipfile import ZipFile

Attributes = dict[str, str]


class Span(NamedTuple):
    top: int
    left: int
    bottom: int
    right: int


def _rows_by_column() -> dict[int, list[int]]:
    return defaultdict(list)


@dataclass
class Markup:
    filled: int = 0  # cells with a value
    height: int = 0  # up to the last of those
    width: int = 0
    rows: int = 0  # with the empty ones that were saved below
    merged: list[Span] = field(default_factory=list)
    totals: list[Span] = field(default_factory=list)
    errors: list[Span] = field(default_factory=list)  # those that calamine takes for values
    # Formulas with no result, with a 0 that may stand in for one, and with any other.
    unsaved: dict[int, list[int]] = field(default_factory=_rows_by_column)
    zero: dict[int, list[int]] = field(default_factory=_rows_by_column)
    saved: dict[int, list[int]] = field(default_factory=_rows_by_column)

    def fill(self, row: int, column: int, cells: int = 1) -> None:
        self.filled += cells
        if row > self.height:
            self.height = row
        if column > self.width:
            self.width = column


def _local(name: str) -> str:
    return name.rpartition(":")[2]


@cache
def _column(letters: str) -> int:
    return 26 * _column(letters[:-1]) + ord(letters[-1].upper()) - ord("A") + 1 if letters else 0


def _position(cell: str) -> tuple[int, int]:
    letters = cell.rstrip("0123456789")
    return int(cell[len(letters) :]), _column(letters)


class XlsxMarkup:
    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        self._names = {name.replace("\\", "/").lower(): name for name in archive.namelist()}
        (book,) = self._links("", "officeDocument").values()
        root, parts = self._tree(book), self._links(book, "worksheet")
        self._sheets = {
            sheet.attrib["name"]: parts[link]
            for sheet in root.iterfind(".//{*}sheet")
            for key, link in sheet.items()
            if key.endswith("}id") and link in parts
        }
        # A library that computes no formulas saves 0 for each, and asks Excel to compute them on opening.
        self._stale = any(c.get("fullCalcOnLoad") in ("1", "true") for c in root.iterfind("{*}calcPr"))

    def sheet(self, name: str, tick: Callable[[], None]) -> Markup:
        found, parser = Markup(), expat.ParserCreate()
        column, is_text, result = 0, False, list[str]()

        def start(tag: str, attributes: Attributes) -> None:
            nonlocal column, is_text
            tag = _local(tag) if ":" in tag else tag
            if tag == "c":
                place = attributes.get("r")
                found.rows, column = _position(place) if place else (found.rows, column + 1)
                is_text = attributes.get("t") in ("str", "inlineStr")
            elif tag in ("v", "is"):
                found.fill(found.rows, column)
                if parser.EndElementHandler:
                    parser.CharacterDataHandler = result.append
            elif tag == "row":
                found.rows, column = int(attributes.get("r", found.rows + 1)), 0
            elif tag == "f":  # only a formula's cell is followed to its end, which halves the time
                parser.EndElementHandler = end

        def end(tag: str) -> None:
            if _local(tag) == "c":
                value = "".join(result).strip()
                kind = found.saved if value or (is_text and parser.CharacterDataHandler) else found.unsaved
                (found.zero if self._stale and value in ("0", "0.0") else kind)[column].append(found.rows)
                parser.EndElementHandler = parser.CharacterDataHandler = None
                result.clear()

        parser.StartElementHandler = start
        _parse(parser, self._archive, self._names[self._sheets[name]], tick)
        for table in map(self._tree, self._links(self._sheets[name], "table").values()):
            if count := int(table.get("totalsRowCount", 0)):
                (_, left), (bottom, right) = map(_position, table.attrib["ref"].split(":"))
                found.totals.append(Span(bottom - count + 1, left, bottom, right))
        return found

    def _tree(self, part: str) -> ElementTree.Element:
        return ElementTree.fromstring(self._archive.read(self._names[part]))

    def _links(self, part: str, kind: str) -> dict[str, str]:
        """The parts of one kind that `part` refers to, by id."""
        folder, name = posixpath.split(part)
        if (links := posixpath.join(folder, "_rels", f"{name}.rels")) not in self._names:
            return {}
        return {
            link.attrib["Id"]: posixpath.normpath(posixpath.join("/", folder, link.attrib["Target"]))[
                1:
            ].lower()
            for link in self._tree(links)
            if link.attrib["Type"].endswith(f"/{kind}")
        }


def ods_markup(archive: ZipFile, tick: Callable[[], None]) -> dict[str, Markup]:
    sheets: dict[str, Markup] = {}
    found, parser = Markup(), expat.ParserCreate()
    bottom = top = right = 0
    bare: list[int] | None = None  # where the last cell was listed, if it is a formula with no value

    def start(tag: str, attributes: Attributes) -> None:
        nonlocal found, top, bottom, right, bare
        tag, said = _local(tag), {_local(key): value for key, value in attributes.items()}
        if tag == "table":
            found, bottom = sheets.setdefault(said.get("name", ""), Markup()), 0
        elif tag == "table-row":
            top, bottom, right = bottom + 1, bottom + int(said.get("number-rows-repeated", 1)), 0
        elif tag in ("table-cell", "covered-table-cell"):
            left, right, bare = right + 1, right + int(said.get("number-columns-repeated", 1)), None
            if "value-type" in said:
                found.fill(bottom, right, (bottom - top + 1) * (right - left + 1))
            elif "formula" in said:
                (bare := found.unsaved[left]).append(top)
            if any(value == "error" and _local(key) == "value-type" for key, value in attributes.items()):
                found.errors.append(Span(top, left, bottom, right))
            if (rows := int(said.get("number-rows-spanned", 1))) > 1:
                columns = int(said.get("number-columns-spanned", 1))
                found.merged.append(Span(top, left, top + rows - 1, left + columns - 1))
        elif tag == "p" and bare:  # its result is empty text
            bare.pop()
            bare = None

    parser.StartElementHandler = start
    _parse(parser, archive, "content.xml", tick)
    return sheets


def _parse(parser: expat.XMLParserType, archive: ZipFile, part: str, tick: Callable[[], None]) -> None:
    with archive.open(part) as xml:
        while data := xml.read(2**20):
            parser.Parse(data)
            tick()
    parser.Parse(b"", True)
