"""Whether this party takes part in a request, and with which data."""

import threading
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from unpooled.protocol.errors import AccessError, DataError, SettingsError, StorageError, UsageError, explain
from unpooled.protocol.messages import Signed
from unpooled.protocol.requests import Question, Request
from unpooled.protocol.studies import DESK_KINDS, POSTED_KINDS
from unpooled.protocol.views import View, ViewStep
from unpooled.render.grid import plain
from unpooled.security.identity import Credentials
from unpooled_worker.disclosure.policy import Policy
from unpooled_worker.disclosure.state import PartyState, keeping
from unpooled_worker.pages import Watch
from unpooled_worker.sources.source import name_key
from unpooled_worker.storage.engine import Engine
from unpooled_worker.storage.shard import Shard
lazy from unpooled.scoring.scorers import Scorer
lazy from unpooled_worker.studies.frozen import freeze
lazy from unpooled_worker.studies.store import StoredAnswer, StudyStore, read
lazy from unpooled_worker.tables.survey import repeated_ids

from .agreements import Agreements, Viewed
from .kinds import analysis
from .model_store import ModelStore
from .replays import Asked, require_recent
from .served import Served

if TYPE_CHECKING:  # a dataclass would resolve a lazy import
    from unpooled_worker.studies.store import KeptStudy

_POSTED_DAYS = 30  # for which a proposal may have waited at the tracker


@dataclass(frozen=True)
class Admitted:
    request: Request[Any, Any]
    tables: dict[str, str]  # by the request's name for each, its dataset. The one that is asked comes first.
    datasets: list[str]  # all that it reads
    views: dict[str, Viewed]
    agreements: Agreements | None  # in a study, once it is this request's turn
    model: Scorer | None
    study: KeptStudy | None = None


def _logged(request: Mapping[str, Any], kind: str, dataset: str, view: View | None) -> dict[str, Any]:
    parameters = {key: plain(value) for key, value in request.items() if value is not None}
    viewed = {"view": view.model_dump(exclude_defaults=True)} if view else {}
    return parameters | {"kind": kind, "dataset": dataset} | viewed


class Admission:
    def __init__(
        self, state: PartyState, sources: Mapping[str, Served], engine: Engine, models: ModelStore
    ) -> None:
        self._engine, self.models = engine, models
        self._state, self._sources, self._agreements = state, sources, Agreements()
        self._asked: defaultdict[str, Asked] = defaultdict(Asked)
        self._lock = threading.Lock()

    def question(self, signed: Signed, credentials: Credentials | None, entry: dict[str, Any]) -> Question:
        if credentials:
            author = credentials.trust.author(signed, "the request")
            entry["analyst"] = author.name
            if author.role != "analyst":
                raise AccessError(f"the request is signed by {author}, not by an analyst")
        try:
            question = Question.model_validate_json(signed.text)
        except ValidationError as error:
            raise UsageError(f"the request is malformed, or of a later release: {explain(error)}") from None
        parameters = {} if question.kind in DESK_KINDS else question.parameters
        entry["request"] = _logged(parameters, question.kind, question.dataset, question.view)
        if question.others:
            entry["others"] = question.model_dump(include={"others"}, exclude_defaults=True)["others"]
        if question.kind in POSTED_KINDS:
            require_recent(question, _POSTED_DAYS)
        elif credentials:
            with self._lock:
                self._asked[entry["analyst"]].admit(question)
        return question

    def unapproved(self, question: Question, policy: Policy, entry: dict[str, Any]) -> Admitted:
        request, view = analysis(question.kind).request.of(**question.parameters), question.view
        # Like `where`, the filters and derived columns of a dataset also hold for the request's others.
        asked = {
            name: question.others.get(name, (name, view and view.unsplit)) for name in request.other_datasets
        }
        name = self._served_as(question.dataset)
        if asked.get(name, (name, view)) != (name, view):
            raise UsageError(f"{name!r} is both the dataset that is asked and, with other rows, a second one")
        asked = {name: (name, view)} | asked
        tables, views, datasets = self._resolved(asked, request)
        policy.admit(request, datasets, entry["analyst"])
        policy.admit_unapproved(request, entry["analyst"], bool(views))
        model = self.models.get(request.uses_model) if request.uses_model else None
        return Admitted(request, tables, datasets, views, self._agreements, model)

    def in_study(self, study: KeptStudy, name: str, policy: Policy, entry: dict[str, Any]) -> Admitted:
        if not (planned := study.plan.analyses.get(name)):
            raise UsageError(f"the study has no analysis {name!r}")
        request = planned.request
        found = {name: study.plan.table(name) for name in study.plan.tables_of(planned)}
        predicted = partial(self._prediction, study)
        tables, views, datasets = self._resolved(
            {n: (t.dataset, t.resolved(predicted)) for n, t in found.items()}, request
        )
        view = views[planned.table].view if planned.table in views else None
        entry["request"] = _logged(request.parameters(), request.kind, tables[planned.table], view)
        policy.admit(request, datasets, entry["analyst"])
        model = self._trained(study, request.uses_model).scorer if request.uses_model else None
        return Admitted(request, tables, datasets, views, None, model, study)

    def shards(
        self, admitted: Admitted, policy: Policy, watch: Watch, entry: dict[str, Any]
    ) -> dict[str, Shard]:
        current = partial(self._shard, watch=watch)
        if study := admitted.study:  # all of its datasets are frozen together, so that they are of one moment
            every = [*map(self._served_as, study.plan.datasets)]
            shards = freeze(StudyStore(self._state), study, every, current, self._engine)
        else:
            shards = {name: current(name) for name in admitted.datasets}
        self._check_closed_columns(policy, shards, watch)
        entry["data"] = {name: shard.version for name, shard in shards.items()}
        return {name: shards[name] for name in admitted.datasets}

    def check_proposal(self, policy: Policy, watch: Watch, study: KeptStudy) -> dict[str, list[str]]:
        """Refuses now what would be refused after every party's committee has met."""
        datasets, found = [*map(self._served_as, study.plan.datasets)], {}
        policy.admit_roster(study.proposal.parties)
        for planned in study.plan.analyses.values():
            policy.admit(planned.request, datasets, study.proposal.analyst)
        for name in datasets:
            if name not in self._sources:
                raise DataError(f"the dataset {name!r} is not served")
            with suppress(DataError, StorageError):  # it may be mended before the study runs
                found[name] = repeated_ids(self._shard(name, watch))
        return found

    def _resolved(
        self, asked: Mapping[str, tuple[str, View | None]], request: Request[Any, Any]
    ) -> tuple[dict[str, str], dict[str, Viewed], list[str]]:
        if steps := [ViewStep(sql=sql, column=column) for column, sql in request.derived.items()]:
            name, (dataset, view) = next(iter(asked.items()))
            view = view or View()
            asked = {**asked, name: (dataset, view.model_copy(update={"steps": (*view.steps, *steps)}))}
        tables = {name: self._served_as(dataset) for name, (dataset, _) in asked.items()}
        views = {
            name: Viewed(view, [*dict.fromkeys([tables[name], *map(self._served_as, view.tables)])])
            for name, (_, view) in asked.items()
            if view
        }
        datasets = [*tables.values(), *(name for viewed in views.values() for name in viewed.datasets)]
        return tables, views, [*dict.fromkeys(datasets)]

    def _trained(self, study: KeptStudy, model: str) -> Any:
        if not (stored := read(StoredAnswer, study.answer_path(model))):
            raise UsageError(f"it uses the model {model!r}, which has no answer")
        with keeping():
            reply = self._state.released_path(stored.digest).read_bytes()
        return study.plan.analyses[model].request.read(stored.parties, [reply])

    def _prediction(self, study: KeptStudy, model: str, what: str) -> dict[str, Any]:
        fit = self._trained(study, model)
        return {"sql": fit.expression(what), "rounded": not fit.exact}

    def _served_as(self, name: str) -> str:
        """SQL takes no heed of letter case."""
        alike = (served for served in self._sources if served.lower() == name.lower())
        return name if name in self._sources else next(alike, name)

    def _shard(self, name: str, watch: Watch) -> Shard:
        if name not in self._sources:
            raise DataError(f"the dataset {name!r} is not served")
        return self._sources[name].current(watch)

    def _check_closed_columns(self, policy: Policy, shards: dict[str, Shard], watch: Watch) -> None:
        """A misspelt name would leave the real column open."""
        unmatched = set(map(name_key, policy.closed_columns))
        for name in (*shards, *self._sources):
            if unmatched:
                table = (shards.get(name) or self._shard(name, watch)).table
                unmatched -= {name_key(column.name) for column in table.columns}
        if unmatched:
            raise SettingsError(
                f"its policy closes {min(unmatched)!r}, a column that none of its datasets has"
            )
