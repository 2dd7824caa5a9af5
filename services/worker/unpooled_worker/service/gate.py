"""The one way from a request to bytes that leave this party: admit, agree, screen, compute, record."""

import hashlib
import logging
import math
import pkgutil
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from pydantic import ValidationError

from unpooled.exact.pool import MaskedPool
from unpooled.protocol import errors
from unpooled.protocol.errors import (
    AccessError,
    DataError,
    PolicyError,
    SettingsError,
    StorageError,
    UnpooledError,
    UsageError,
)
from unpooled.protocol.messages import Model, Order, Signed
from unpooled.protocol.replies import Reply, Rows
from unpooled.protocol.requests import Question, Request
from unpooled.runtime import log
from unpooled.security.identity import Credentials
from unpooled.transport.collectives import BlockingGroup
from unpooled_worker.disclosure.policy import Policy
from unpooled_worker.sources.source import name_key
from unpooled_worker.storage.shard import Shard, Watch
from unpooled_worker.tables.agreement import Agreement, basis
from unpooled_worker.tables.schema import listed
from unpooled_worker.tables.table import Analysis, Data, Job

from .audit import AuditLog
from .replays import Asked
from .served import Served

# Named, not imported, so that a worker compiles only the kernels that it is asked to use.
ANALYSES = {
    "schema": "analyses.describe:SCHEMA",
    "aggregate": "analyses.aggregate:AGGREGATE",
    "per_row": "analyses.per_row:PER_ROW",
    "quantile": "analyses.describe:QUANTILE",
    "describe": "analyses.describe:DESCRIBE",
    "univar": "analyses.describe:UNIVAR",
    "histogram": "analyses.histogram:HISTOGRAM",
    "covariance": "analyses.covariance:COVARIANCE",
    "glm": "analyses.glm.fit:GLM",
    "boost": "analyses.boost.training:BOOST",
}
_MAX_RECORDED_BYTES = 1 << 16


@cache
def analysis(kind: str) -> Analysis[Any, Any]:
    found = pkgutil.resolve_name(f"unpooled_worker.{ANALYSES[kind]}")
    assert isinstance(found, Analysis)
    return found


class Note(Model):
    """Travels with a party's key, in the clear."""

    agreements: tuple[str | None, ...] = ()
    fault: tuple[str, str] | None = None


class Gate:
    def __init__(
        self,
        party: str,
        policy: Policy,
        audit: AuditLog,
        sources: Mapping[str, Served],
        credentials: Callable[[], Credentials | None],
    ) -> None:
        self.party = party
        self._policy, self._audit, self._sources, self._credentials = policy, audit, sources, credentials
        self._agreements: dict[str, Agreement] = {}
        self._roster: list[str] | None = None
        self._asked: defaultdict[str, Asked] = defaultdict(Asked)
        self._lock = threading.Lock()

    def answer(self, order: Order, group: BlockingGroup, watch: Watch) -> memoryview:
        """Blocks. An error that it raises is fit to leave the party."""
        entry: dict[str, Any] = {"id": order.id, "party": self.party, "analyst": None}
        try:
            reply = self._compute(order.request, group, watch, entry)
            packed = reply.pack()
            watch("answering", None)
            with _blaming(self.party):
                self._audit.write("released", **entry, released=_record(reply, packed))
        except Exception as error:
            told = error if isinstance(error, UnpooledError) else self._unexpected(error, order)
            event = "refused" if isinstance(told, PolicyError | AccessError) else "failed"
            with suppress(StorageError):
                self._audit.write(event, **entry, reason=str(told))
            raise told from None
        return packed if group.rank == 0 or not reply.joint else memoryview(b"")

    def _unexpected(self, error: Exception, order: Order) -> UnpooledError:
        """Its message could quote a value, so only its class and place are told, even to our own log."""
        frame = error.__traceback__
        while frame and frame.tb_next:
            frame = frame.tb_next
        place = frame and f"{frame.tb_frame.f_code.co_filename}:{frame.tb_lineno}"
        log("internal error", logging.ERROR, id=order.id, error=type(error).__name__, place=place)
        if isinstance(error, MemoryError):
            return errors.LimitError(f"{self.party} ran out of memory")
        return errors.PeerError(f"{self.party} failed with {type(error).__name__}; its log says where")

    def _compute(
        self, signed: Signed, group: BlockingGroup, watch: Watch, entry: dict[str, Any]
    ) -> Reply[Model]:
        credentials = self._credentials()
        shards: dict[str, Shard] = {}
        known: dict[str, Agreement] = {}
        try:
            # Before anything is contributed, and with the signature that proves who asked.
            self._audit.write(
                "asked", sync=False, id=entry["id"], signed=signed.model_dump(mode="json", exclude_none=True)
            )
            request = self._admit(signed, credentials, entry)
            shards = {name: self._shard(name, watch) for name in request.datasets}
            self._check_closed_columns(shards, watch)
            entry["data"] = {name: shard.version for name, shard in shards.items()}
            known = {
                n: a
                for n, a in self._agreements.copy().items()
                if n in shards and a.basis == basis(shards[n])
            }
            note = Note(agreements=tuple(known[name].id if name in known else None for name in shards))
        except UnpooledError as error:  # the others hear of it, so that one error names every party at fault
            note = Note(fault=(type(error).__name__, str(error)[:1000]))

        pool = MaskedPool(group, signed.text, credentials, self.party, note.model_dump_json())
        parties = [offer.party or f"rank {offer.rank}" for offer in pool.offers]
        entry["parties"] = parties
        notes = [Note.model_validate_json(offer.note) for offer in pool.offers]
        _raise_faults(parties, notes)
        self._check_roster(parties)
        for number, (name, shard) in enumerate(shards.items()):
            if name not in known or any(other.agreements[number] != known[name].id for other in notes):
                known[name] = self._agreements[name] = Agreement.reach(pool, parties, shard, self._policy)

        datasets = {name: Data(known[name], shard, watch) for name, shard in shards.items()}
        job = Job(pool, datasets, lambda event, **facts: self._audit.write(event, **entry, **facts))
        pool.check_key = job.data.agreed.check_key
        steps = analysis(request.kind)
        with _blaming(self.party), job.cleanup:
            return steps.compute(request, job, steps.screen(request, job))

    def _admit(self, signed: Signed, credentials: Credentials | None, entry: dict[str, Any]) -> Request:
        if credentials:
            author = credentials.trust.author(signed, "the request")
            entry["analyst"] = author.name
            if author.role != "analyst":
                raise AccessError(f"the request is signed by {author}, not by an analyst")
        try:
            question = Question.model_validate_json(signed.text)
        except ValidationError as error:
            raise UsageError(
                f"the request is malformed, or of a later release: {errors.explain(error)}"
            ) from None
        entry["request"] = question.request.model_dump(mode="json", exclude_none=True)
        if credentials:
            with self._lock:
                self._asked[entry["analyst"]].admit(question)
        self._policy.admit(question.request, entry["analyst"])
        return question.request

    def _shard(self, name: str, watch: Watch) -> Shard:
        if name not in self._sources:
            raise DataError(f"the dataset {name!r} is not served")
        return self._sources[name].current(watch)

    def _check_closed_columns(self, shards: dict[str, Shard], watch: Watch) -> None:
        """A misspelt name would leave the real column open."""
        unmatched = set(map(name_key, self._policy.closed_columns))
        for name in (*shards, *self._sources):
            if unmatched:
                table = (shards.get(name) or self._shard(name, watch)).table
                unmatched -= {name_key(column.name) for column in table.columns}
        if unmatched:
            raise SettingsError(
                f"its policy closes {min(unmatched)!r}, a column that none of its datasets has"
            )

    def _check_roster(self, parties: list[str]) -> None:
        """Answers from two rosters would differ by the parties that changed."""
        if self._policy.parties is not None and sorted(parties) != sorted(self._policy.parties):
            raise PolicyError(
                f"the policy of {self.party} names other parties than {listed(parties)} (parties)"
            )
        with self._lock:
            self._roster = self._roster or parties
        if self._policy.fixed_roster and sorted(parties) != sorted(self._roster):
            raise PolicyError(
                f"the policy of {self.party} fixes the parties as {listed(self._roster)} until its worker "
                f"restarts (fixed_roster), and they are {listed(parties)}"
            )


@contextmanager
def _blaming(party: str) -> Iterator[None]:
    """Names the party in the errors of its own disk, which the other parties do not raise too."""
    try:
        yield
    except StorageError as error:
        raise StorageError(f"{party}: {error}") from None


def _raise_faults(parties: list[str], notes: list[Note]) -> None:
    faults: dict[tuple[str, str], list[str]] = {}
    for party, note in zip(parties, notes, strict=True):
        if note.fault:
            faults.setdefault(note.fault, []).append(party)
    if faults:
        told = [f"{listed(names)}: {message}" for (_, message), names in faults.items()]
        kinds = [kind for kind, _ in faults]
        refusals = [kind for kind in kinds if kind in ("AccessError", "PolicyError")]
        raise errors.by_name((refusals or kinds)[0], "; ".join(told[:3]))


def _record(reply: Reply[Model], packed: memoryview) -> dict[str, Any]:
    """Any answer's digest, and a small one in full, unless that would make the log a copy of the rows."""
    record: dict[str, Any] = {"bytes": len(packed), "sha256": hashlib.sha256(packed).hexdigest()}
    if len(packed) <= _MAX_RECORDED_BYTES and not isinstance(reply.head, Rows):
        values = [
            v if math.isfinite(v) else None if v != v else str(v) for v in reply.values.ravel().tolist()
        ]
        record |= {"head": reply.head.model_dump(mode="json", exclude_defaults=True), "values": values}
    return record
