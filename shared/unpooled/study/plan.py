"""What a study file asks for, as views and requests. The analyst and each party read it with this code."""

import importlib
import pkgutil
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import date
from functools import cache
from typing import Any, Self, get_args, get_type_hints

from pydantic import ValidationError

from unpooled import analyses
from unpooled.analyses.aggregate import Statistic
from unpooled.analyses.boost import Boost
from unpooled.analyses.covariance import Correlation, Covariance
from unpooled.analyses.flow import Flow
from unpooled.analyses.glm import Glm
from unpooled.analyses.mixed import Mixed
from unpooled.analyses.models import ModelRequest
from unpooled.analyses.scorecard import Scorecard
from unpooled.protocol import spellings, syntax
from unpooled.protocol.errors import StudyError, UnpooledError, UsageError, explain
from unpooled.protocol.requests import Request, Spelling
from unpooled.protocol.studies import MAX_BATCH
from unpooled.protocol.terms import Label, Range, Term
from unpooled.protocol.types import days_of
from unpooled.protocol.views import NamedView, View

from .file import PREDICTED, Expectation, Heading, Study, TableEntry, TableStep

MAX_ANALYSES = 200
FLOW = "flow: "  # before a table's name, for the flow that a study gets without asking
_NAME = re.compile(r"\w[\w .-]{0,59}")
_SECTIONS = ("tables", "analyses", "columns")
_MODEL = "predict({}, {})"  # stands in a view for what an analysis predicts
_NOT_STUDIED = ("outline", "per_row")


@cache
def kinds() -> dict[str, type[Request[Any, Any]]]:
    """By the name of the `Dataset` method."""
    for module in pkgutil.iter_modules(analyses.__path__):
        importlib.import_module(f"{analyses.__name__}.{module.name}")
    every: list[Any] = [Request]
    for kind in every:
        every += kind.__subclasses__()
    found = {kind.kind: kind for kind in every if vars(kind).get("kind", "per_row") not in _NOT_STUDIED}
    return (
        found
        | {"cov": Covariance, "corr": Correlation}
        | dict.fromkeys(get_args(Statistic), found["aggregate"])
    )


@dataclass(frozen=True)
class StudyTable:
    dataset: str
    view: View | None = None
    models: tuple[str, ...] = ()  # the analyses whose predictions it has

    def resolved(self, prediction: Callable[[str, str], dict[str, Any]]) -> View | None:
        """With each model's SQL in its place."""
        if not self.view or not self.models:
            return self.view
        document = self.view.model_dump()
        own = {
            _MODEL.format(repr(name), repr(what)): (name, what) for name in self.models for what in PREDICTED
        }
        for view in (document, *document["named"]):
            for step in view["steps"]:
                step |= prediction(*own[step["sql"]]) if step["sql"] in own else {}
        return View.model_validate(document)


@dataclass(frozen=True)
class StudyAnalysis:
    table: str
    request: Request[Any, Any]


@dataclass
class StudyPlan:
    """Of what is sound in the file. `faults` has the rest, by its place."""

    heading: Heading
    entries: dict[str, TableEntry] = field(default_factory=dict)
    tables: dict[str, StudyTable] = field(default_factory=dict)
    analyses: dict[str, StudyAnalysis] = field(default_factory=dict)
    expected: dict[str, Expectation] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, study: Study) -> Self:
        """Raises one error that lists every fault."""
        plan = cls.leniently(study)
        raise_faults(plan.faults)
        return plan

    @classmethod
    def leniently(cls, study: Study) -> Self:
        document, plan = study.document(), cls(Heading(title="?", purpose="?"))
        sections = {name: document.pop(name, {}) for name in _SECTIONS}
        with plan._noting("the heading"):
            plan.heading = Heading.model_validate(document)
            if len({*(parties := plan.heading.parties or ())}) < len(parties):
                raise UsageError("parties: one is named twice")
        readers = {
            "tables": plan._add_table,
            "analyses": plan._add_analysis,
            "columns": plan._add_expectation,
        }
        for section, entries in sections.items():
            with plan._noting(section):
                if not isinstance(entries, dict) or (section != "columns" and len(entries) > MAX_ANALYSES):
                    raise UsageError(f"expected up to {MAX_ANALYSES} of them, as [{section}.NAME]")
                if section == "analyses" and not entries:
                    raise UsageError("the study has none")
                for name, entry in entries.items():
                    with plan._noting(f"{section}.{name}"):
                        readers[section](name, entry)
        plan._add_flows()
        return plan

    @contextmanager
    def _noting(self, place: str) -> Iterator[None]:
        try:
            yield
        except ValidationError as error:
            self.faults[place] = explain(error)
        except RecursionError, OverflowError:
            self.faults[place] = "it is nested too deeply, or has too large a number"
        except UnpooledError as error:
            self.faults[place] = str(error)

    @property
    def datasets(self) -> list[str]:
        tables = [self.table(name) for each in self.analyses.values() for name in self.tables_of(each)]
        names = [
            name for table in tables for name in (table.dataset, *(table.view.tables if table.view else ()))
        ]
        return [*{name.lower(): name for name in reversed(names)}.values()][::-1]

    @property
    def made_columns(self) -> set[str]:
        """The names that its tables give to something."""
        trees = [syntax.parsed(entry.sql) for entry in self.entries.values() if entry.sql]
        aliases = {node.get("alias") for tree in trees for node in syntax.every(tree)}
        steps = {step.column for entry in self.entries.values() for step in entry.steps}
        return {name for name in aliases | steps if name}

    def batches(self) -> Iterator[list[str]]:
        """Runs of analyses of which none needs another's model."""
        batch: list[str] = []
        for name, analysis in self.analyses.items():
            needed = {model for used in self.tables_of(analysis) for model in self.table(used).models}
            if len(batch) == MAX_BATCH or not {*needed, analysis.request.uses_model}.isdisjoint(batch):
                yield batch
                batch = []
            batch.append(name)
        yield batch

    def tables_of(self, analysis: StudyAnalysis) -> list[str]:
        return [analysis.table, *analysis.request.other_datasets]

    def table(self, name: str) -> StudyTable:
        """One of the study's, or else a dataset as it is."""
        if any(place.lower() == f"tables.{name.lower()}" for place in self.faults):
            raise UsageError(f"it uses the table {name!r}, which has a fault")
        return next(
            (table for own, table in self.tables.items() if own.lower() == name.lower()), StudyTable(name)
        )

    def _add_table(self, name: str, stated: Any) -> None:
        _check_name(name, self.tables)
        for earlier, table in self.tables.items():
            if name.lower() in map(str.lower, (table.dataset, *(table.view.tables if table.view else ()))):
                raise UsageError(f"the table {earlier} reads the dataset of this name; give this one another")
        entry = TableEntry.model_validate({"sql": stated} if isinstance(stated, str) else stated)
        if bool(entry.sql) == bool(entry.source):
            raise UsageError("a table has either `sql` or `from`")
        base = self.table(entry.source) if entry.source else StudyTable("")
        view, models = View.of_query(entry.sql) if entry.sql else base.view or View(), [*base.models]
        for step in entry.steps:
            view = _then(view, step)
            models += [step.predict] if step.predict else []
        for tree in trees_of(entry):  # a party could not show or run one that is nested too deeply
            syntax.as_sql(tree)
        # Its SQL may name the tables before it. Those come along, and their datasets take their place.
        named, datasets = {each.name: each for each in view.named}, [base.dataset] if base.dataset else []
        for used in view.tables:
            table = StudyTable(used) if base.view and used in base.view.tables else self.table(used)
            datasets += [table.dataset, *(table.view.tables if table.view else ())]
            if used != table.dataset or table.view:
                own = table.view or View()
                if any(step.split for step in own.steps):
                    raise UsageError(
                        f"SQL cannot read the split table {used!r}; use `from`, or split afterwards"
                    )
                named |= {each.name: each for each in own.named}
                named[used.lower()] = NamedView(
                    name=used.lower(), dataset=table.dataset, sql=own.sql, steps=own.steps
                )
                models += table.models
        view = View(
            sql=view.sql, steps=view.steps, tables=[*dict.fromkeys(datasets)], named=[*named.values()]
        )
        self.entries[name] = entry
        self.tables[name] = StudyTable(
            datasets[0], view if view.sql or view.steps else None, (*dict.fromkeys(models),)
        )

    def _add_analysis(self, name: str, stated: Any) -> None:
        _check_name(name, self.analyses)
        keys = dict(stated) if isinstance(stated, dict) else {}
        kind, table = keys.pop("kind", None), keys.pop("table", None)
        if not isinstance(kind, str) or kind not in kinds():
            raise UsageError(f"kind: expected one of {', '.join(sorted(kinds()))}")
        if not isinstance(table, str) or "progress" in keys:
            raise UsageError("table: expected the name of one of the study's tables, or of a dataset")
        keys |= {"statistic": kind} if kind in get_args(Statistic) else {}
        analysis = StudyAnalysis(table, kinds()[kind].of(**_keywords(kinds()[kind], keys)))
        for model in (model for used in self.tables_of(analysis) for model in self.table(used).models):
            if model not in self.analyses or self.analyses[model].request.kind not in (
                "glm",
                "mixed",
                "scorecard",
            ):
                raise UsageError(
                    f"its table predicts with {model!r}, which is not a sound glm that comes before it"
                )
        if (used := analysis.request.uses_model) and not isinstance(
            getattr(self.analyses.get(used), "request", None), Glm | Mixed | Boost | Scorecard
        ):
            raise UsageError(f"{used!r} is not a sound glm, mixed, boost or scorecard that comes before it")
        self.analyses[name] = analysis

    def _add_expectation(self, name: str, stated: Any) -> None:
        for key in ("range", "levels"):
            if isinstance(stated, dict) and isinstance(values := stated.get(key), list):
                stated[key] = [value.isoformat() if isinstance(value, date) else value for value in values]
        self.expected[name] = expected = Expectation.model_validate(stated)
        if expected.range and list(expected.range) != sorted(expected.range):
            raise UsageError("range: expected the lower end first")
        try:
            [days_of(end) for end in expected.range or () if isinstance(end, str)]
        except ValueError:
            del self.expected[name]
            raise UsageError("range: expected two numbers, or two dates such as 2024-01-31") from None

    def _add_flows(self) -> None:
        """Last, so that they round no figure that the study asks for."""
        counted = {each.table.lower() for each in self.analyses.values() if each.request.kind == "flow"}
        for name in self.tables:
            used = any(each.table.lower() == name.lower() for each in self.analyses.values())
            if used and name.lower() not in counted and self.tables[name].view:
                self.analyses[FLOW + name] = StudyAnalysis(name, Flow(from_dataset=True))

    def implied_levels(self, column: str) -> list[Label]:
        """Those that its analyses take the column to have."""
        found: list[Label] = []
        for request in (each.request for each in self.analyses.values()):
            fields = [
                value
                for own in vars(request).values()
                for value in (own if isinstance(own, tuple) else [own])
            ]
            terms = [
                term
                for term in fields
                if isinstance(term, Term) and term.column.casefold() == column.casefold()
            ]
            found += [level for term in terms for level in term.levels or ()]
            if isinstance(request, ModelRequest) and (request.family, request.model.outcome.term) == (
                "binomial",
                Term(column=column),
            ):
                found += [0, 1]
        return found

    def expectation(self, dataset: str, column: str) -> Expectation | None:
        by_key = {name.casefold(): expected for name, expected in self.expected.items()}
        return by_key.get(f"{dataset}.{column}".casefold()) or by_key.get(column.casefold())

    def labelled(self, analysis: StudyAnalysis) -> Request[Any, Any]:
        """Its request, with the labels and units of `[columns]` wherever it states none."""
        request, own = analysis.request, (analysis.table, self.table(analysis.table).dataset)
        changes: dict[str, Any] = {}
        for key, keyword in (("label", "labels"), ("unit", "units")):
            if hasattr(request, keyword):
                stated = {
                    name.casefold(): text for name, it in self.expected.items() if (text := getattr(it, key))
                }
                for prefix in (f"{name.casefold()}." for name in own):
                    stated |= {
                        name.removeprefix(prefix): stated[name] for name in stated if name.startswith(prefix)
                    }
                given = {name.casefold(): text for name, text in getattr(request, keyword).items()}
                changes[keyword] = stated | given
        return request.of(**request.parameters() | changes) if changes else request


def trees_of(entry: TableEntry) -> list[syntax.Node]:
    steps = [syntax.expression(sql, "a step") for step in entry.steps if (sql := step.filter or step.derive)]
    return [syntax.parsed(entry.sql), *steps] if entry.sql else steps


def raise_faults(faults: dict[str, str]) -> None:
    if faults:
        raise StudyError(f"the study has {len(faults)} fault{'s' * (len(faults) > 1)}:", faults)


def _check_name(name: str, taken: dict[str, Any]) -> None:
    """It names a file too."""
    if not _NAME.fullmatch(name) or name.lower() in map(str.lower, taken):
        raise UsageError(
            "a name has up to 60 letters, digits, spaces, _, . and -, and is no other's in any case"
        )


def _then(view: View, step: TableStep) -> View:
    kinds = [step.filter, step.split, step.derive, step.predict]
    if kinds.count(None) != 3 or bool(step.filter or step.split) == bool(step.column):
        raise UsageError("a step is a `filter` or a `split`, or a `derive` or `predict` with its `column`")
    if step.split:
        return view.split(step.split == "test", step.test, step.seed)
    if step.filter:
        return view.then(step.filter, label=step.label)
    return view.then(
        step.derive or _MODEL.format(repr(step.predict), repr(step.weight or "mean")), column=step.column
    )


def _keywords(request: type[Request[Any, Any]], keys: dict[str, Any]) -> dict[str, Any]:
    """Events, bins and conditions are written as on the command line."""

    def variable(given: Any) -> Any:
        return spellings.variable(given) if isinstance(given, str) and re.search('[<>=:"]', given) else given

    def condition(given: Any) -> Any:
        if isinstance(given, dict) and not given.keys() <= {"low", "high"}:
            raise UsageError("where: a range is written as {low = 40, high = 60}")
        return Range(**given) if isinstance(given, dict) else str(given) if isinstance(given, date) else given

    hints, keys = get_type_hints(request, include_extras=True), dict(keys)
    for name, given in keys.items():
        notes = getattr(hints.get(name), "__metadata__", ())
        spelling = next((note.name for note in notes if isinstance(note, Spelling)), None)
        listed = given if isinstance(given, list) else [given]
        if spelling in ("variable", "variables"):
            keys[name] = [*map(variable, given)] if isinstance(given, list) else variable(given)
        elif spelling == "conditions" and isinstance(given, dict):
            keys[name] = {column: condition(wanted) for column, wanted in given.items()}
        elif spelling == "conditions" and all(isinstance(each, str) for each in listed):
            keys[name] = spellings.conditions(listed)
    return keys
