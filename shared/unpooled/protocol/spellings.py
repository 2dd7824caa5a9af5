"""How the command line spells a request's parameters. It parses to the SDK's types, and runs nothing."""

import csv
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from unpooled.protocol.errors import UsageError
from unpooled.protocol.terms import Bins, Condition, Event, Range, Variable

_TERM = re.compile(
    r'\s*(?:"(?P<quoted>[^"]+)"\s*|(?P<name>[^<>=:]+))(?:(?P<sign>[<>]=?|[=:])(?P<rest>.+))?', re.S
)
_SPAN = re.compile(r"\s*([-+]?\d[\d.e+-]*?)\.\.([-+]?\d[\d.e+-]*)\s*")
_FORMS = "COLUMN, COLUMN=A,B, COLUMN=LOW..HIGH, COLUMN>=X (or >, <, <=) or COLUMN:EDGE,EDGE"


def names(text: str) -> list[str]:
    """Names between commas. One that holds a comma is in double quotes, as in CSV."""
    return [name.strip() for name in next(csv.reader([text], skipinitialspace=True))]


def numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in re.split(r"[\s,;]+", text.strip())]
    except ValueError:
        raise UsageError(f"cannot read {text[:80]!r}: expected numbers with commas between them") from None


def codes(text: str) -> list[float]:
    try:
        return numbers(text if re.fullmatch(r"[\d\s.,;-]*", text) else Path(text).read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"--types: neither codes nor a readable file ({error})") from None


def pairs(texts: list[str]) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise UsageError(f"cannot read {text!r}: expected a column, = and its text")
    return dict(text.split("=", 1) for text in texts)


def variable(text: str) -> Variable:
    """A name that holds one of < > = : , goes in double quotes."""
    if not (found := _TERM.fullmatch(text)) or re.match('[^"<>=:]*[!=]=', text):
        raise UsageError(f"cannot read {text!r}: expected {_FORMS}")
    name, sign, rest = found["quoted"] or found["name"].strip(), found["sign"], found["rest"]
    try:
        if not sign:
            return name
        if sign == ":":
            return Bins(name, [*map(float, rest.split(","))])
        if sign == "=":
            span = _SPAN.fullmatch(rest)
            return Event(name, Range(*map(float, span.groups())) if span else names(rest))
        edge = float(rest) if sign in (">=", "<") else math.nextafter(float(rest), math.inf)
        return Event(name, Range(low=edge) if sign[0] == ">" else Range(high=edge))
    except ValueError:
        raise UsageError(
            f"cannot read {text!r}: expected {_FORMS}, with numbers for X and the edges"
        ) from None


def variables(texts: list[str]) -> list[Variable]:
    """Plain names may stand together with commas between them; any other form stands alone."""
    found: list[Variable] = []
    for text in texts:
        plain = not re.search("[<>=:]", re.sub('"[^"]*"', "", text))
        if not plain and re.match('[^"<>=:]*,', text):
            raise UsageError(f"cannot read {text!r}: an event or bins take a flag of their own")
        found += names(text) if plain else [variable(text)]
    return found


def conditions(where: list[str]) -> dict[str, Condition]:
    found: dict[str, Condition] = {}
    for text in where:
        if not isinstance(event := variable(text), Event):
            raise UsageError(f"--where {text}: expected a condition, such as sex=1 or age>=40")
        condition, earlier = event.condition, found.get(event.column)
        if isinstance(condition, Range) and isinstance(earlier, Range):
            condition = Range(max(condition.low, earlier.low), min(condition.high, earlier.high))
        elif earlier is not None:
            raise UsageError(f"--where names {event.column!r} twice; list its levels with commas")
        found[event.column] = condition
    return found


class Form(NamedTuple):
    kind: Any  # a list for a flag that may be repeated
    parse: Callable[[Any], Any]
    help: str = ""


# By the name of a field's `Spelling`. With none, the text goes to the request, which checks it.
FORMS = {
    None: Form(str, str),
    "names": Form(str, names, "With commas between them."),
    "texts": Form(list[str], list, "Repeat it for more."),
    "numbers": Form(str, numbers, "With commas between them."),
    "codes": Form(str, codes, "With commas between them, or a file of those."),
    "bins": Form(str, lambda text: int(text) if text.isdecimal() else numbers(text), "Edges take commas."),
    "variable": Form(str, variable),
    "variables": Form(
        list[str], variables, "Names take commas; repeat the flag for each event or set of bins."
    ),
    "conditions": Form(list[str], conditions, "Repeat it for more."),
    "pairs": Form(list[str], pairs, "Repeat it for more."),
}
