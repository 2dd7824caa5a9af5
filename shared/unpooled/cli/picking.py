"""The command line's spelling of conditions and groups. It parses to the SDK's types, and runs nothing."""

import math
import re
from typing import Annotated, Any

from cyclopts import Parameter

from unpooled.cli.asking import names
from unpooled.protocol.errors import UsageError
from unpooled.protocol.terms import Bins, Condition, Event, Range, Variable

WhereFlag = Annotated[
    list[str] | None,
    Parameter(help="Only rows with sex=1, cp=3,4, age>=40 or age=40..60; repeat for more.", negative=()),
]
ByFlag = Annotated[
    list[str] | None,
    Parameter(
        help="Group by a column, an event (num>0), bins (age:40,60) or @party; repeat for more.", negative=()
    ),
]
_TERM = re.compile(
    r'\s*(?:"(?P<quoted>[^"]+)"\s*|(?P<name>[^<>=:]+))(?:(?P<sign>[<>]=?|[=:])(?P<rest>.+))?', re.S
)
_SPAN = re.compile(r"\s*([-+]?\d[\d.e+-]*?)\.\.([-+]?\d[\d.e+-]*)\s*")
_FORMS = "COLUMN, COLUMN=A,B, COLUMN=LOW..HIGH, COLUMN>=X (or >, <, <=) or COLUMN:EDGE,EDGE"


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
            return Event(name, Range(*map(float, span.groups())) if span else names(rest) or [])
        edge = float(rest) if sign in (">=", "<") else math.nextafter(float(rest), math.inf)
        return Event(name, Range(low=edge) if sign[0] == ">" else Range(high=edge))
    except ValueError:
        raise UsageError(
            f"cannot read {text!r}: expected {_FORMS}, with numbers for X and the edges"
        ) from None


def variables(texts: list[str] | None) -> list[Variable]:
    """Plain names may stand together with commas between them; any other form stands alone."""
    found: list[Variable] = []
    for text in texts or ():
        plain = not re.search("[<>=:]", re.sub('"[^"]*"', "", text))
        if not plain and re.match('[^"<>=:]*,', text):
            raise UsageError(f"cannot read {text!r}: an event or bins take a flag of their own")
        found += names(text) or [] if plain else [variable(text)]
    return found


def picked(where: list[str] | None, by: list[str] | None) -> dict[str, Any]:
    """The SDK's `where` and `by`."""
    conditions: dict[str, Condition] = {}
    for text in where or ():
        if not isinstance(event := variable(text), Event):
            raise UsageError(f"--where {text}: expected a condition, such as sex=1 or age>=40")
        condition, earlier = event.condition, conditions.get(event.column)
        if isinstance(condition, Range) and isinstance(earlier, Range):
            condition = Range(max(condition.low, earlier.low), min(condition.high, earlier.high))
        elif earlier is not None:
            raise UsageError(f"--where names {event.column!r} twice; list its levels with commas")
        conditions[event.column] = condition
    return {"where": conditions, "by": variables(by) or None}
