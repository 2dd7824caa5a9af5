"""A model's formula as typed terms. A party reads a study's formula itself, so nothing here evaluates one."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from typing import Self

from unpooled.protocol.errors import LimitError, UsageError
from unpooled.protocol.r_syntax import Expression, parse
from unpooled.protocol.terms import Label, Term

MAX_PARAMETERS = 128
_MAX_SPLINE_DF = 10
Product = tuple[Expression, ...]


@dataclass(frozen=True)
class Spline:
    """A natural cubic spline, as R's `ns`."""

    name: str
    df: int
    knots: tuple[float, ...] | None = None
    boundary: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Predictor:
    term: Term
    sql: str | None = None  # that makes the term's column
    categorical: bool = False  # as stated; text always is
    reference: Label | None = None
    spline: Spline | None = None

    @property
    def sources(self) -> set[str]:
        """The columns that it is made from."""
        return {
            name.casefold() for name in (parse(self.term.column).names if self.sql else [self.term.column])
        }


@dataclass(frozen=True)
class RandomEffects:
    group: Predictor
    intercept: bool
    slopes: tuple[int, ...]  # places among the formula's variables
    correlated: bool


@dataclass(frozen=True)
class Formula:
    outcome: Predictor
    variables: tuple[Predictor, ...]
    terms: tuple[tuple[int, ...], ...]  # each a product of variables, by their places
    intercept: bool = True
    offset: Predictor | None = None
    random: RandomEffects | None = None
    columns: tuple[str, ...] = ()  # that it names
    times: tuple[Predictor, ...] = ()  # of `Surv`, whose event is the outcome: the stop, after any start
    strata: tuple[int, ...] = ()  # variables that may be in no term

    @classmethod
    def of_terms(cls, outcome: Term, predictors: Sequence[Term]) -> Self:
        names = tuple(term.column for term in (*predictors, outcome))
        terms = tuple((at,) for at in range(len(predictors)))
        return cls(Predictor(outcome), tuple(map(Predictor, predictors)), terms, columns=names)

    def require_apart(self, place: int) -> None:
        """For a variable whose effect is sought, which no other may follow unseen."""
        own = self.variables[place]
        for other in (*self.variables, self.offset):
            if other and other is not own and other.sql and own.sources <= other.sources:
                raise UsageError(
                    f"formula: {other.term.column} is made from {own.term.column}; write an interaction "
                    "as a:b"
                )

    @property
    def derived(self) -> dict[str, str]:
        every = [self.outcome, *self.variables, *self.times, self.offset, self.random and self.random.group]
        return {each.term.column: each.sql for each in every if each and each.sql}


def _column(expression: Expression) -> Predictor:
    while expression.is_a("sign", "("):
        expression = expression.parts[0]
    if expression.is_a("name", "."):
        raise UsageError("formula: name the predictors; a dot does not stand for the other columns")
    if len(name := str(expression)) > 200 or not expression.names:
        raise UsageError(f"formula: {name[:40]} names no column, or is too long")
    return Predictor(Term(column=name), None if expression.kind == "name" else expression.sql())


def _predictor(expression: Expression) -> Predictor:
    if not expression.is_a("call", "C", "factor", "as.factor", "relevel", "ns") or not expression.parts:
        return _column(expression)
    first, *others = expression.parts
    stated = {str(part.parts[0]) if part.is_a("sign", "=") else "": part.constants() for part in others}
    if len(stated) < len(others):
        raise UsageError(f"formula: {expression} has too many arguments")
    if expression.value != "ns":
        if (
            stated.keys() - {"", "ref", "reference"}
            or len(levels := [x for its in stated.values() for x in its]) > 1
        ):
            raise UsageError(f'formula: expected C(column) or C(column, ref = "level"), not {expression}')
        return replace(_predictor(first), categorical=True, reference=next(iter(levels), None))
    numbers = {key or "df": tuple(x for x in its if isinstance(x, float)) for key, its in stated.items()}
    knots, boundary = numbers.pop("knots", None), numbers.pop("Boundary.knots", None)
    df = numbers.pop("df", None if knots is None else (len(knots) + 1,))
    edges = [*(boundary or ())[:1], *(knots or ()), *(boundary or ())[1:]]
    if (
        numbers
        or df not in [(n,) for n in range(1, _MAX_SPLINE_DF + 1)]
        or (knots is not None and df != (len(knots) + 1,))
    ):
        raise UsageError(
            f"formula: expected ns(column, df) with df from 1 to {_MAX_SPLINE_DF}, or with knots = c(...)"
        )
    if (boundary is not None and len(boundary) != 2) or any(low >= high for low, high in pairwise(edges)):
        raise UsageError(f"formula: the knots of {expression} must ascend, between two Boundary.knots")
    assert df
    return replace(_column(first), spline=Spline(str(expression), int(df[0]), knots, boundary))


@dataclass
class _Side:
    """The right of a formula, while it is expanded."""

    intercept: bool = True
    offsets: list[Expression] = field(default_factory=list)
    random: list[Expression] = field(default_factory=list)
    strata: list[Expression] = field(default_factory=list)

    def terms(self, node: Expression, removing: bool = False) -> list[Product]:
        if node.is_a("number", "0", "1"):
            self.intercept = (node.value == "1") != removing
        elif node.is_a("call", "offset") and len(node.parts) == 1:
            self.offsets += node.parts
        elif node.is_a("call", "strata") and node.parts:
            self.strata += node.parts
        elif node.is_a("call", "cluster"):
            raise UsageError("formula: give the cluster beside the formula, as in cluster=id")
        elif node.is_a("sign", "|", "||"):
            self.random.append(node)
        elif node.is_a("sign", "(", "+", "-") and len(node.parts) == 1:
            found = self.terms(node.parts[0], removing != (node.value == "-"))
            return [] if node.value == "-" else found
        elif node.is_a("sign", "+", "-", "*", ":", "/", "^"):
            return _unique(self._combined(node, removing))
        elif node.kind == "sign":
            raise UsageError(f"formula: write I({node}) for a condition, and put brackets round (1 | group)")
        else:
            return [(node,)]
        return []

    def _combined(self, node: Expression, removing: bool) -> list[Product]:
        left = self.terms(node.parts[0], removing)
        if node.value == "^":
            if len(left) < 2 or not node.parts[1].is_a("number", "2", "3", "4"):
                raise UsageError(f"formula: write I({node}) for a power")
            found = left
            for _ in range(int(node.parts[1].value) - 1):
                found = _unique([one + two for one in found for two in left])
            return found
        right = self.terms(node.parts[1], removing != (node.value == "-"))
        if node.value in "+-":
            return left + right if node.value == "+" else [t for t in left if {*t} not in map(set, right)]
        if not (left and right):
            raise UsageError(f"formula: strata and offsets can be in no interaction, as in {node}")
        if node.value == "/":
            return left + [sum(left, ()) + term for term in right]
        return (left + right) * (node.value == "*") + [one + two for two in right for one in left]


def _unique(terms: list[Product]) -> list[Product]:
    found = {frozenset(term): tuple(dict.fromkeys(term)) for term in terms}
    if len(found) >= MAX_PARAMETERS:
        raise LimitError(f"the model has more terms than the limit of {MAX_PARAMETERS} parameters")
    return [*found.values()]


@lru_cache(256)
def formula_of(text: str) -> Formula:
    try:
        return _formula(parse(text))
    except RecursionError:
        raise LimitError("formula: it is too long") from None


def _formula(whole: Expression) -> Formula:
    if not whole.is_a("sign", "~"):
        raise UsageError("formula: expected the outcome, ~ and the predictors, as in died ~ arm + age")
    products = (side := _Side()).terms(whole.parts[1])
    variables = [*dict.fromkeys(part for term in products for part in term)]
    terms = sorted((tuple(sorted(map(variables.index, term))) for term in products), key=len)
    offset = random = None
    if side.offsets:
        offset = _column(
            side.offsets[0] if len(side.offsets) == 1 else Expression("sign", "+", tuple(side.offsets))
        )
    if len(side.random) > 1:
        raise UsageError(
            "formula: it may have one grouping factor; for uncorrelated effects write (x || group)"
        )
    for bar in side.random:
        slopes = (inner := _Side()).terms(bar.parts[0])
        if any(term not in products or len(term) > 1 for term in slopes) or not (inner.intercept or slopes):
            raise UsageError(
                "formula: each random slope must be a predictor that is also among the fixed terms"
            )
        places = tuple(variables.index(term[0]) for term in slopes)
        random = RandomEffects(_column(bar.parts[1]), inner.intercept, places, bar.value == "|")
    survival = (left := whole.parts[0]).is_a("call", "Surv")
    *times, outcome = left.parts or (left,) if survival else (left,)
    if survival != (0 < len(times) < 3) or (side.strata and not times):
        raise UsageError("formula: expected Surv(time, event) or Surv(start, stop, event) before the ~")
    variables = [*dict.fromkeys([*variables, *side.strata])]
    strata = tuple(dict.fromkeys(map(variables.index, side.strata)))
    predictors = tuple(
        replace(p, categorical=True) if at in strata else p for at, p in enumerate(map(_predictor, variables))
    )
    names = tuple(dict.fromkeys(whole.names))
    return Formula(
        _predictor(outcome) if times and outcome.is_a("call", "factor") else _column(outcome),
        predictors,
        tuple(terms),
        side.intercept or bool(times),
        offset,
        random,
        names,
        tuple(map(_column, times)),
        strata,
    )
