"""A study file: its keys, and a way to write one from Python."""

import dataclasses
import os
import tomllib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import Field

from unpooled.protocol.errors import LimitError, PolicyError, UsageError
from unpooled.protocol.messages import Model, Name
from unpooled.protocol.requests import MODEL_PARAMETERS, TABLE_PARAMETERS, Request
from unpooled.protocol.studies import MAX_TEXT, StudyId
from unpooled.protocol.terms import Bins, ColumnName, Event, Label, Range, term_fields
from unpooled.protocol.views import MAX_STEPS, Sql, View, ViewStep

PREDICTED = ("mean", "inverse", "overlap")
Text = Annotated[str, Field(min_length=1, max_length=10_000)]


class Expectation(Model):
    """What a study expects of a column."""

    type: Literal["number", "integer", "text", "truth", "date", "timestamp", "duration"] | None = None
    levels: tuple[Label | bool, ...] | None = Field(None, min_length=1, max_length=1000)
    range: tuple[float, float] | tuple[str, str] | None = None  # both ends are allowed values
    unit: Text | None = None
    label: Text | None = None


class TableStep(Model):
    """One of `filter`, `split`, `derive` and `predict`. The last two make a `column`."""

    filter: Sql | None = None
    split: Literal["train", "test"] | None = None
    test: float = 0.2  # the share of the people who are held out
    seed: int = 0
    derive: Sql | None = None
    predict: Name | None = None  # an earlier analysis
    weight: Literal["inverse", "overlap"] | None = None  # in place of the mean that it predicts
    column: ColumnName | None = None
    label: ColumnName | None = None


class TableEntry(Model):
    sql: Sql | None = None
    source: Name | None = Field(None, alias="from")
    steps: tuple[TableStep, ...] = Field((), max_length=MAX_STEPS)


class Heading(Model):
    version: Literal[1] = 1
    title: str = Field(min_length=1, max_length=300)
    purpose: Text
    parties: tuple[Name, ...] | None = Field(None, min_length=1)
    amends: StudyId | Literal[False] | None = None  # unless stated, the analyst's latest with this title


class Study:
    """A study file. An approval is for its exact `text`, which any change here writes anew."""

    def __init__(self, title: str, purpose: str, parties: Sequence[str] | None = None) -> None:
        self.text = ""
        self._write({"version": 1, "title": title, "purpose": purpose, "parties": parties})

    @classmethod
    def parse(cls, text: str) -> Self:
        if len(text) > MAX_TEXT:
            raise LimitError(f"a study file may have up to {MAX_TEXT:,} characters")
        study = cls.__new__(cls)
        study.text = text
        return study

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            return cls.parse(Path(path).read_text("utf-8-sig"))
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise UsageError(f"{path} is not text in UTF-8") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.text, "utf-8")

    def document(self) -> dict[str, Any]:
        try:
            return tomllib.loads(self.text)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"the study file is not valid TOML: {error}") from None

    def _write(self, document: dict[str, Any]) -> Self:
        try:
            self.text = tomli_w.dumps(_as_toml(document), multiline_strings=True)
        except TypeError as error:
            raise UsageError(f"that cannot stand in a study file: {error}") from None
        return self

    def _add(self, section: str, name: str, entry: Any) -> Self:
        document = self.document()
        if name in document.setdefault(section, {}):
            raise UsageError(f"the study already has {section}.{name}")
        document[section][name] = entry
        return self._write(document)

    def with_sections(self, **sections: Any) -> Self:
        return self._write(self.document() | sections)

    def table(self, name: str, sql: str) -> Self:
        """A SELECT over the datasets and the tables before it."""
        return self._add("tables", name, sql)

    def analysis(self, name: str, kind: str, table: str, **keywords: Any) -> Self:
        """`kind` names a method of `Dataset`, and the keywords are that method's."""
        return self._add("analyses", name, {"kind": kind, "table": table, **keywords})

    def expect(self, column: str, **expected: Any) -> Self:
        """A column's `type`, `levels`, `range`, `unit` and `label`."""
        return self._add("columns", column, expected)

    def add_asked(
        self, asked: Iterable[tuple[str, View | None, Request[Any, Any], dict[str, Any], Any]]
    ) -> Self:
        """Each request with its dataset and view, its other views, and its result if that is a model."""
        tables: dict[tuple[str, View | None], str] = {}
        steps: dict[str, dict[str, str | None]] = {}
        entries: list[tuple[str, dict[str, Any]]] = []
        models: dict[str, str] = {}

        def table(dataset: str, view: View | None) -> str:
            if view and (dataset, view) not in tables:
                tables[dataset, view] = f"table_{len(tables) + 1}"
                self._add("tables", tables[dataset, view], _table_entry(dataset, view, steps))
            return tables.get((dataset, view), dataset)

        for dataset, view, request, others, model in asked:
            if request.kind in ("schema", "per_row"):
                continue
            keys = {"table": table(dataset, view), **_stated(request)}
            for key in filter(keys.get, TABLE_PARAMETERS):
                keys[key] = table(*others.get(keys[key], (keys[key], view and view.unsplit)))
            keys |= {key: models.get(keys[key], keys[key]) for key in filter(keys.get, MODEL_PARAMETERS)}
            if (request.kind, keys) not in entries:
                entries.append((request.kind, keys))
                self.analysis(name := f"{request.kind}_{len(entries)}", request.kind, **keys)
                with suppress(PolicyError, UsageError):  # not every model predicts, or gives weights
                    models |= {model.scorer.id: name} if model else {}
                    for what in PREDICTED if hasattr(model, "expression") else ():
                        steps[model.expression(what)] = {
                            "predict": name,
                            "weight": None if what == "mean" else what,
                        }
        return self

    def __repr__(self) -> str:
        return self.text


def _table_entry(dataset: str, view: View, models: dict[str, Any]) -> Any:
    def step(own: ViewStep) -> dict[str, Any]:
        if side := own.split:
            return {"split": "test" if side.held_out else "train", "test": side.share, "seed": side.seed}
        if own.column is None:
            return {"filter": own.sql, "label": own.label}
        return dict(models.get(own.sql, {"derive": own.sql})) | {"column": own.column}

    steps = [*map(step, view.steps)]
    return {"sql": view.sql, "from": None if view.sql else dataset, "steps": steps} if steps else view.sql


def _stated(request: Request[Any, Any]) -> dict[str, Any]:
    """The parameters that are not left at the defaults of its kind, which for `corr` are those of `cov`."""
    kind = next(base for base in type(request).__mro__ if "kind" in vars(base))
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    given = request.parameters().items()
    return {name: value for name, value in given if value != defaults[name] and value not in ((), {})}


def _as_toml(value: Any) -> Any:
    if isinstance(value, Event | Bins):
        return _as_toml(term_fields(value)[0])
    if isinstance(value, Range):
        return dataclasses.asdict(value)
    if isinstance(value, dict):
        stated = {key: _as_toml(item) for key, item in value.items() if item is not None}
        return stated["column"] if "edges" in value and stated.keys() == {"column"} else stated
    if isinstance(value, list | tuple | set) or (hasattr(value, "__array__") and value.ndim):
        return [*map(_as_toml, value)]
    return value.item() if hasattr(value, "item") else value
