"""A view: the rows that a query, filters and derived columns make of each party's datasets."""

from typing import Annotated, Any

from pydantic import Field, ValidationError

from unpooled.protocol import syntax
from unpooled.protocol.errors import UsageError, explain
from unpooled.protocol.messages import Model, Name
from unpooled.protocol.terms import ColumnName

MAX_STEPS = 200
Sql = Annotated[str, Field(min_length=1, max_length=200_000)]


class SplitSide(Model):
    """The people who are held out, or the others."""

    held_out: bool
    share: float = Field(gt=0, lt=1)  # of those who are held out
    seed: int = Field(0, ge=0, lt=2**63)

    def __str__(self) -> str:
        side = f"the {self.share * 100:g}% of people who are"
        return f"{'' if self.held_out else 'all but '}{side} held out (seed {self.seed})"


class ViewStep(Model):
    """A filter or, with `column`, a derived column."""

    sql: Sql
    column: ColumnName | None = None
    label: ColumnName | None = None  # for a filter, in a cohort's flow
    rounded: bool = False  # it is what a rounded model predicts
    split: SplitSide | None = None


class NamedView(Model):
    """A study's table that a later one reads."""

    name: Name
    dataset: Name
    sql: Sql | None = None
    steps: tuple[ViewStep, ...] = Field((), max_length=MAX_STEPS)


class View(Model):
    """Without `sql`, its steps begin with the dataset that is asked."""

    sql: Sql | None = None
    steps: tuple[ViewStep, ...] = Field((), max_length=MAX_STEPS)
    tables: tuple[Name, ...] = Field((), max_length=64)  # the datasets that its SQL names
    named: tuple[NamedView, ...] = Field((), max_length=MAX_STEPS)

    @classmethod
    def of_query(cls, sql: str) -> View:
        """Raises UsageError for a fault in its syntax."""
        view = cls._checked(sql=sql)
        if not (view := view._naming(syntax.parsed(sql))).tables:
            raise UsageError("the query reads no dataset; a view reads no file")
        return view

    def then(self, sql: str, **step: Any) -> View:
        view = self._checked(**dict(self) | {"steps": [*self.steps, {"sql": sql, **step}]})
        return view._naming(
            syntax.expression(sql, repr(step["column"]) if "column" in step else "the filter")
        )

    def split(self, held_out: bool, share: float, seed: int) -> View:
        return self.then("true", split={"held_out": held_out, "share": share, "seed": seed})

    @property
    def unsplit(self) -> View | None:
        """What a request's other datasets take over from it."""
        steps = tuple(step for step in self.steps if not step.split)
        return self.model_copy(update={"steps": steps}) if steps and not self.sql else None

    def _naming(self, tree: dict[str, Any]) -> View:
        names = [".".join(table["qualified_name"]["path"]) for table in syntax.tables(tree)]
        try:
            return self._checked(**dict(self) | {"tables": [*dict.fromkeys([*self.tables, *names])]})
        except UsageError:
            raise UsageError(f"a view reads up to 64 datasets and nothing else, not {names[:3]}") from None

    @classmethod
    def _checked(cls, **fields: Any) -> View:
        try:
            return cls(**fields)
        except ValidationError as error:
            raise UsageError(explain(error)) from None
