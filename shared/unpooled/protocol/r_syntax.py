"""R's expressions, as formulas have them: parsed into a tree, written back, and turned into SQL."""

import math
import re
from dataclasses import dataclass

from unpooled.protocol.errors import LimitError, UsageError
from unpooled.protocol.syntax import literal, quoted
from unpooled.protocol.terms import PARTY

_TOKEN = re.compile(
    r"""\s*(?:(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)L?(?![\w.])|(?P<name>@party\b|[\w.]+)|`(?P<ticked>[^`]+)`
    |(?P<text>"[^"]*"|'[^']*')|(?P<sign>%in%|%%|\*\*|\|\||&&|[<>=!]=|[-+*/^:~|&!<>=(),]))""",
    re.X,
)
_BINDING = {"~": 1, "|": 2, "||": 2, "&": 3, "&&": 3, "+": 6, "-": 6, "*": 7, "/": 7, "%in%": 8, "%%": 8}
_BINDING |= dict.fromkeys(["==", "!=", "<", ">", "<=", ">="], 5) | {":": 9, "^": 11, "**": 11}
_PREFIXES = {"!": 4, "-": 10, "+": 10}
_MAX_DEPTH, _MAX_TOKENS = 30, 1500
_SIGNS = {"==": "=", "&": "and", "&&": "and", "|": "or", "||": "or", "!": "not"}
_FUNCTIONS = {  # each with its SQL
    **{name: f"{name}({{}})" for name in ("log2", "log10", "exp", "sqrt", "abs", "floor", "ceiling")},
    "I": "{}",
    "log": "ln({})",
    "log1p": "ln(1 + {})",
    "as.numeric": "{}::double",
    "is.na": "({} is null)",
    "pmin": "(case when {0} < {1} then {0} when {0} >= {1} then {1} end)",
    "pmax": "(case when {0} > {1} then {0} when {0} <= {1} then {1} end)",
    "ifelse": "(case when {0} then {1} when not {0} then {2} end)",
}


@dataclass(frozen=True)
class Expression:
    kind: str  # name, number, text, call or sign. Brackets are the sign "(", and a keyword the sign "=".
    value: str
    parts: tuple[Expression, ...] = ()

    def is_a(self, kind: str, *values: str) -> bool:
        return self.kind == kind and self.value in values

    def __str__(self) -> str:
        parts = [*map(str, self.parts)]
        if self.kind != "sign":
            return (
                f"{self.value}({', '.join(parts)})"
                if self.kind == "call"
                else f'"{self.value}"'
                if self.kind == "text"
                else self.value
            )
        if len(parts) == 1:
            return f"({parts[0]})" if self.value == "(" else self.value + parts[0]
        return (self.value if self.value in "^:/" else f" {self.value} ").join(parts)

    @property
    def names(self) -> list[str]:
        """The columns in it."""
        own = [self.value] * (self.kind == "name" and self.value not in ("TRUE", "FALSE"))
        return own + [name for part in self.parts[self.is_a("sign", "=") :] for name in part.names]

    def constants(self) -> list[str | float]:
        """Of a number, a text or c(...)."""
        if self.is_a("call", "c", "Treatment") or self.is_a("sign", "="):
            return [value for part in self.parts[self.kind == "sign" :] for value in part.constants()]
        if self.is_a("name", "TRUE", "FALSE"):
            return [self.value.lower()]
        if self.kind == "text":
            return [self.value]
        if not re.fullmatch(r"-?[\d.][-+\d.eE]*", str(self)):
            raise UsageError(f"formula: expected a number or a text in quotes, not {self}")
        return [float(str(self))]

    def sql(self) -> str:
        if self.kind in ("number", "text"):
            return self.value if self.kind == "number" else literal(self.value)
        if self.is_a("name", PARTY):
            raise UsageError("formula: @party is a predictor of its own, and cannot stand in an expression")
        if self.kind == "name":
            return quoted(self.value) if self.names else self.value
        if self.value == "%in%":
            return f"({self.parts[0].sql()} in ({', '.join(map(literal, self.parts[1].constants()))}))"
        parts = [part.sql() for part in self.parts]
        if self.kind == "call":
            form = _FUNCTIONS.get(self.value, "")
            if not form or len(parts) != len({*re.findall("{.?}", form)}):
                raise UsageError(
                    f"formula: {self} is not known here; there are C, ns, offset, {', '.join(_FUNCTIONS)}"
                )
            if len(text := form.format(*parts)) > 100_000:
                raise LimitError("formula: it is nested too deeply")
            return text
        if self.value in ":~=":
            raise UsageError(f"formula: {self} is no value; to compare, write ==")
        if self.value in "+-*/^":  # R counts a truth value as 0 or 1
            parts = [
                f"{text}::int" if part._is_condition() else text
                for part, text in zip(self.parts, parts, strict=True)
            ]
        if self.value == "%%":  # with the sign of the divisor
            return f"fmod({', '.join(parts)})"
        sign = _SIGNS.get(self.value, self.value.strip("("))
        return f"({sign} {parts[0]})" if len(parts) == 1 else f"({f' {sign} '.join(parts)})"

    def _is_condition(self) -> bool:
        if self.is_a("sign", "("):
            return self.parts[0]._is_condition()
        return self.kind == "sign" and (self.value in ("!", "%in%") or _BINDING[self.value] <= 5)


class _FormulaParser:
    def __init__(self, text: str) -> None:
        self._tokens: list[Expression] = []
        at, text = 0, text.rstrip()
        while at < len(text):
            if not (found := _TOKEN.match(text, at)):
                raise UsageError(
                    f"formula: cannot read {text[at:].strip()[:20]!r}; put an unusual name in `backticks`"
                )
            kind, at = str(found.lastgroup), found.end()
            value = found[kind][1:-1] if kind == "text" else found[kind]
            if kind == "number" and math.isinf(float(value)):
                raise UsageError("formula: a number is too large")
            self._tokens.append(
                Expression(kind.replace("ticked", "name"), "^" if (kind, value) == ("sign", "**") else value)
            )
        if len(self._tokens) > _MAX_TOKENS:
            raise LimitError(f"formula: it has over {_MAX_TOKENS:,} names and signs")
        self._tokens = [Expression("end", "its end"), *reversed(self._tokens)]

    def _take(self, *signs: str) -> bool:
        return self._tokens[-1].is_a("sign", *signs) and bool(self._tokens.pop())

    def _unexpected(self) -> UsageError:
        return UsageError(f"formula: something is missing before {self._tokens[-1]}")

    def whole(self) -> Expression:
        found = self._expression(0, 0)
        if len(self._tokens) > 1:
            raise self._unexpected()
        return found

    def _expression(self, binding: int, depth: int) -> Expression:
        if depth > _MAX_DEPTH:
            raise LimitError("formula: it is nested too deeply")
        left = self._operand(depth + 1)
        while (sign := self._tokens[-1]).kind == "sign" and (own := _BINDING.get(sign.value, 0)) > binding:
            self._tokens.pop()
            left = Expression(
                "sign", sign.value, (left, self._expression(own - (sign.value == "^"), depth + 1))
            )
        return left

    def _operand(self, depth: int) -> Expression:
        token = self._tokens[-1]
        if self._take(*_PREFIXES):
            return Expression("sign", token.value, (self._expression(_PREFIXES[token.value], depth),))
        if self._take("("):
            inner = self._expression(0, depth)
            if not self._take(")"):
                raise self._unexpected()
            return Expression("sign", "(", (inner,))
        if token.kind in ("sign", "end"):
            raise self._unexpected()
        self._tokens.pop()
        if token.kind != "name" or not self._take("("):
            return token
        arguments: list[Expression] = []
        while not self._take(")"):
            if arguments and not self._take(","):
                raise self._unexpected()
            given = self._expression(0, depth)
            arguments.append(
                Expression("sign", "=", (given, self._expression(0, depth))) if self._take("=") else given
            )
        return Expression("call", token.value, tuple(arguments))


def parse(text: str) -> Expression:
    return _FormulaParser(text).whole()
