"""All that an analyst can ask: a closed set of typed messages, with no code, expressions or row numbers."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError

from unpooled.errors import UsageError, explain
from unpooled.wire.messages import Model, Name

MOST_QUANTILES = 1001
Statistic = Literal["sum", "sumsq", "count", "min", "max", "mean", "var", "std"]
ColumnName = Annotated[str, Field(max_length=1000)]


class Request(Model):
    kind: str
    dataset: Name
    columns: tuple[ColumnName, ...] | None = Field(None, min_length=1)  # all, unless given

    @classmethod
    def checked(cls, **given: Any) -> Self:
        try:
            return cls(**given)
        except ValidationError as error:
            raise UsageError(explain(error)[:500]) from None

    @property
    def title(self) -> str:
        """How `--stats` lists it."""
        return self.kind

    @property
    def datasets(self) -> tuple[str, ...]:
        """Every dataset that answering reads."""
        return (self.dataset,)


class Schema(Request):
    kind: Literal["schema"] = "schema"


class Aggregate(Request):
    kind: Literal["aggregate"] = "aggregate"
    statistic: Statistic
    whole: bool  # one figure over all the columns, or one for each

    @property
    def title(self) -> str:
        return self.statistic if self.whole else f"{self.statistic} per column"


class PerRow(Request):
    kind: Literal["per_row"] = "per_row"
    statistic: Statistic

    @property
    def title(self) -> str:
        return f"{self.statistic} per row"


class Quantile(Request):
    kind: Literal["quantile"] = "quantile"
    q: tuple[Annotated[float, Field(ge=0, le=1)], ...] = Field(min_length=1, max_length=MOST_QUANTILES)


class Describe(Request):
    kind: Literal["describe"] = "describe"
    nominal: tuple[ColumnName, ...] = ()


class Univar(Request):
    kind: Literal["univar"] = "univar"
    types: tuple[Literal[1, 2, 3], ...]


AnyRequest = Schema | Aggregate | PerRow | Quantile | Describe | Univar


class Question(Model):
    """What the analyst signs. The nonce and the time keep the tracker from asking it again."""

    request: Annotated[AnyRequest, Field(discriminator="kind")]
    nonce: str = Field(max_length=64)
    time: float = Field(allow_inf_nan=False)
