"""What all requests share. They are a closed set of typed messages, with no code but a view's SQL.

A request's fields are the one statement of its parameters: the `Dataset` method, the command's flags and
the message all come from them. A field with a description gets a flag.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self, cast, dataclass_transform

import numpy as np
import pydantic.dataclasses
from pydantic import BeforeValidator, ConfigDict, Field, GetPydanticSchema, TypeAdapter, ValidationError

from unpooled.protocol.errors import UsageError, explain
from unpooled.protocol.messages import Model, Name, Names, Progress
from unpooled.protocol.replies import Answered, Reply
from unpooled.protocol.terms import (
    ColumnName,
    Term,
    Variable,
    Variables,
    Where,
    condition_fields,
    term_fields,
)
from unpooled.protocol.views import View

OnProgress = Callable[[Progress], object]

TABLE_PARAMETERS, MODEL_PARAMETERS = ("validation", "gain", "baseline"), ("model", "start")
_MAX_TERMS = 16
_CONFIG = ConfigDict(extra="forbid", defer_build=True, validate_default=True, ser_json_inf_nan="constants")


@dataclasses.dataclass(frozen=True)
class Spelling:
    """Names the way in which a parameter is written as text, as on the command line."""

    name: Literal[
        "names", "texts", "numbers", "codes", "bins", "variable", "variables", "conditions", "pairs"
    ]


def held_as(kind: Any, convert: Callable[[Any], Any]) -> GetPydanticSchema:
    """For a parameter that callers may give in several forms, and that a request holds in one."""
    return GetPydanticSchema(lambda _, handler: handler(Annotated[kind, BeforeValidator(convert)]))


def as_names(names: Any) -> Any:
    """Anything that is no list of names is passed on, to be refused."""
    given = (names,) if isinstance(names, str) else tuple(names) if isinstance(names, Iterable) else names
    if isinstance(given, tuple) and any(isinstance(name, int) for name in given):
        raise ValueError(
            'columns go by name, not by number; those of a file with no header are "c1", "c2", ...'
        )
    return given


def as_numbers(given: Any) -> list[float]:
    try:
        return [*np.asarray(given, float).reshape(-1).tolist()]
    except TypeError, ValueError, OverflowError:
        raise ValueError("expected numbers") from None


def held_terms(parameter: Where | Variables | None) -> tuple[Term, ...]:
    """A request's conditions, groups or variables, which became terms when it was made."""
    return (parameter,) if isinstance(parameter, Term) else cast(tuple[Term, ...], parameter)


def names_of(kind: Any) -> GetPydanticSchema:
    return held_as(tuple[kind, ...], lambda names: () if names is None else as_names(names))


def terms_of(most: int, convert: Callable[[Any], Any] = term_fields) -> GetPydanticSchema:
    return held_as(Annotated[tuple[Term, ...], Field(max_length=most)], convert)


def one_term(variable: Any) -> Any:
    if len(fields := term_fields(variable)) != 1:
        raise ValueError("expected one column, event or set of bins")
    return fields[0]


Columns = Annotated[
    Sequence[str] | None,
    held_as(Annotated[tuple[ColumnName, ...], Field(min_length=1)] | None, as_names),
    Spelling("names"),
    Field(description="Only these columns, in this order."),
]
Nominal = Annotated[
    Sequence[str],
    names_of(ColumnName),
    Spelling("names"),
    Field(description="Numeric columns that hold categories."),
]
By = Annotated[
    Variables | None,
    terms_of(_MAX_TERMS),
    Spelling("variables"),
    Field(description="Group by a column, an event (num>0), bins (age:40,60) or @party."),
]
OneVariable = Annotated[Variable, held_as(Term, one_term), Spelling("variable")]
OptionalVariable = Annotated[
    Variable | None,
    held_as(Term | None, lambda given: None if given is None else one_term(given)),
    Spelling("variable"),
]
OtherTable = Annotated[Any, held_as(Name | None, lambda dataset: getattr(dataset, "name", dataset))]
ModelName = Annotated[Any, held_as(ColumnName | None, lambda given: given)]
Gain = Annotated[
    OtherTable,
    Field(
        description="Held-out rows, on which each party alone learns how this model compares with its own."
    ),
]


@dataclass_transform(frozen_default=True)
class _Checked:
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        pydantic.dataclasses.dataclass(config=_CONFIG, frozen=True)(cls)


class Request[R: Reply, T](_Checked):
    """R is what the parties reply, and T what the analyst gets."""

    kind: ClassVar[str]  # names the worker's module
    reply: ClassVar[type[Reply]]
    lets_out: ClassVar[str] = ""  # to the analyst, in words for a study's review
    aliases: ClassVar[dict[str, str]] = {}
    attempts: ClassVar[int] = 1  # above 1 if asking again after a party's loss goes on where it stopped

    _: KW_ONLY
    where: Annotated[
        Where | None,
        terms_of(_MAX_TERMS, condition_fields),
        Spelling("conditions"),
        Field(description="Only rows with sex=1, cp=3,4, age>=40 or age=40..60."),
    ] = None
    waive: Annotated[
        Sequence[str],
        names_of(Literal["rounding", "pooled_values"]),
        Spelling("names"),
        Field(
            description="As a trusted analyst. rounding: get exact figures where they would be rounded. "
            "pooled_values: let the parties see pooled counts at single values, for exact ranks."
        ),
    ] = ()
    progress: Annotated[OnProgress | None, Field(exclude=True)] = None

    @classmethod
    def by_name(cls, /, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        names = [field.name for field in dataclasses.fields(cls) if not field.kw_only]
        if len(arguments) > len(names):
            raise UsageError(
                f"{cls.kind} takes {', '.join(names) or 'nothing'} by position, and the rest by name"
            )
        given = dict(zip(names, arguments, strict=False))
        for name, value in keywords.items():
            if (own := cls.aliases.get(name, name)) in given:
                raise UsageError(f"{own} is given twice, or under two of its names")
            given[own] = value
        return given

    @classmethod
    def of(cls, /, *arguments: Any, **keywords: Any) -> Self:
        """Raises UsageError for any fault."""
        try:
            return cls(**cls.by_name(*arguments, **keywords))
        except ValidationError as error:
            raise UsageError(
                explain(error).replace(": is not known here", f" is not a parameter of {cls.kind}")[:500]
            ) from None

    def parameters(self) -> dict[str, Any]:
        """As they travel."""
        return cast(dict[str, Any], _adapter(self.__class__).dump_python(self))

    def result(self, answer: Answered[R]) -> T:
        raise NotImplementedError

    def read(self, parties: list[str], parts: Sequence[bytes | memoryview], made_up: bool = False) -> T:
        """The result of the parties' replies, as they were sent."""
        replies = [cast(R, self.reply.unpack(memoryview(part))) for part in parts]
        made = self.result(Answered(parties, replies))
        if hasattr(made, "provenance"):
            made.provenance = replies[0].provenance.model_copy(update={"made_up": made_up})
        return made

    @property
    def title(self) -> str:
        """How `--stats` lists it."""
        return self.kind

    @property
    def permission(self) -> str:
        """Its name in a policy's list of `requests`."""
        return self.kind

    @property
    def in_overview(self) -> bool:
        return False

    @property
    def derived(self) -> dict[str, str]:
        """The columns that it needs a view to add, each with its SQL."""
        return {}

    @property
    def named_columns(self) -> tuple[str, ...]:
        """Those that a reader of its terms and lists of columns would miss."""
        return ()

    @property
    def other_datasets(self) -> tuple[str, ...]:
        """Those that it reads beside the one that is asked."""
        return tuple(dict.fromkeys(filter(None, map(vars(self).get, TABLE_PARAMETERS))))

    @property
    def uses_model(self) -> str | None:
        """Its id or, in a study, the analysis that trains it."""
        return next(filter(None, map(vars(self).get, MODEL_PARAMETERS)), None)

    def scorer(self, reply: R) -> Any:
        """The model that it has trained, if it is one that can predict."""
        return None


_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


class Question(Model):
    """What the analyst signs. The nonce and the time keep the tracker from asking it again."""

    kind: str = Field(max_length=64)
    dataset: str = Field("", max_length=64)
    view: View | None = None
    parameters: dict[str, Any] = Field(default_factory=dict)
    others: dict[Name, tuple[Name, View | None]] = Field(
        default_factory=dict, max_length=8
    )  # by the parameters' names for them
    parties: Names | None = None
    # In place of a dataset, a view and parameters: a proposal's digest, and one of its analyses.
    study: str | None = Field(None, pattern=r"^[0-9a-f]{64}$")
    analysis: str = Field("", max_length=100)
    reply_key: bytes = Field(min_length=32, max_length=32)  # the answer is sealed to it
    nonce: str = Field(max_length=64)
    time: float = Field(allow_inf_nan=False)
