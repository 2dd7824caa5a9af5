"""The one way from a request to bytes that leave this party: admit, agree, compute, record, seal."""

import json
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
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
from unpooled.protocol.replies import Reply
from unpooled.protocol.requests import Question, Request, held_terms
from unpooled.protocol.views import View
from unpooled.render.grid import plain
from unpooled.runtime import log
from unpooled.security.envelopes import Statement, digest, seal
from unpooled.security.identity import Credentials
from unpooled.transport.collectives import BlockingGroup
from unpooled_worker.disclosure.keeper import Keeper
from unpooled_worker.disclosure.policy import Policy, admit_parties
from unpooled_worker.pages import Watch
from unpooled_worker.sources.source import name_key
from unpooled_worker.storage.shard import Shard
from unpooled_worker.tables.schema import listed
from unpooled_worker.tables.table import Limits, Table

from .agreements import Agreements, RequestData, Viewed, blaming
from .audit import AuditLog
from .kinds import analysis
from .policy_file import PolicyFile
from .replays import Asked
from .served import Served

_MAX_RECORDED_BYTES = 1 << 16
_NOT_FINITE = {"Infinity": "inf", "-Infinity": "-inf"}


class Note(Model):
    """Travels with a party's key, in the clear."""

    agreements: tuple[str | None, ...] = ()
    trusts: bool = False  # the analyst
    parties_needed: int = 0
    fault: tuple[str, str] | None = None


@dataclass(frozen=True)
class _Admitted:
    question: Question
    request: Request[Any, Any]
    policy: Policy
    dataset: str
    shards: dict[str, Shard]  # of every dataset that it reads
    views: dict[str, Viewed]


class Gate:
    def __init__(
        self,
        party: str,
        policy: PolicyFile,
        audit: AuditLog,
        keeper: Keeper,
        sources: Mapping[str, Served],
        credentials: Callable[[], Credentials | None],
    ) -> None:
        self.party, self._keeper = party, keeper
        self._policy, self._audit, self._sources, self._credentials = policy, audit, sources, credentials
        self._agreements = Agreements()
        self._asked: defaultdict[str, Asked] = defaultdict(Asked)
        self._lock = threading.Lock()

    def answer(self, order: Order, group: BlockingGroup, watch: Watch) -> memoryview:
        """Blocks. An error that it raises is fit to leave the party."""
        entry: dict[str, Any] = {"id": order.id, "party": self.party, "analyst": None}
        try:
            credentials = self._credentials()
            with ExitStack() as cleanup:
                admitted, table = self._meet(order.request, group, credentials, watch, entry, cleanup)
                with blaming(self.party):
                    reply = self._compute(admitted, table, entry["trusted"])
            with blaming(self.party):
                packed = reply.pack()
                watch("answering", None)
                checksum = digest(*packed)
                self._audit.write("released", **entry, released=_record(reply, packed, checksum))
            asked = digest(order.request.text.encode())
            statement = Statement(question=asked, parties=entry["parties"], rank=group.rank, reply=checksum)
            sent = packed if group.rank == 0 or not reply.joint else []
            return seal(statement, sent, admitted.question.reply_key, credentials)
        except Exception as error:
            told = error if isinstance(error, UnpooledError) else self._unexpected(error, order)
            event = "refused" if isinstance(told, PolicyError | AccessError) else "failed"
            with suppress(StorageError):
                self._audit.write(event, **entry, reason=str(told))
            raise told from None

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

    def _meet(
        self,
        signed: Signed,
        group: BlockingGroup,
        credentials: Credentials | None,
        watch: Watch,
        entry: dict[str, Any],
        cleanup: ExitStack,
    ) -> tuple[_Admitted, Table]:
        try:
            # Before anything is contributed, and with the signature that proves who asked.
            proof = signed.model_dump(mode="json", exclude_none=True)
            self._audit.write("asked", sync=False, id=entry["id"], signed=proof)
            admitted = self._admit(signed, credentials, watch, entry)
            data = RequestData(
                self._agreements, admitted.shards, admitted.views, admitted.policy, group.rank, watch
            )
            policy, analyst = admitted.policy, entry["analyst"]
            note = Note(
                agreements=data.ids,
                trusts=policy.trusts(analyst),
                parties_needed=policy.parties_needed(analyst),
            )
        except UnpooledError as error:  # the others hear of it, so that one error names every party at fault
            note = Note(fault=(errors.name_of(error), str(error)[:1000]))
        pool = MaskedPool(group, signed.text, credentials, self.party, note.model_dump_json())
        parties = entry["parties"] = [offer.party or f"rank {offer.rank}" for offer in pool.offers]
        notes = [Note.model_validate_json(offer.note) for offer in pool.offers]
        _raise_faults(parties, notes)
        entry["trusted"] = all(other.trusts for other in notes)
        if policy.parties is not None and sorted(parties) != sorted(policy.parties):
            raise PolicyError(
                f"the policy of {self.party} names other parties than {listed(parties)} (parties)"
            )
        agreed, ids = {}, [other.agreements for other in notes]
        with blaming(self.party):
            for name, each in data.settle(pool, parties, ids, partial(self._keeper.terms, policy)):
                admit_parties(each.agreement, [other.parties_needed for other in notes])
                agreed[name] = each

        def size_of(name: str, view: View) -> tuple[int, int]:
            shard = (
                data.view(name, view, counting=True) if view.sql or view.steps else data.datasets[name].shard
            )
            return shard.table.rows, shard.people

        def table(name: str) -> Table:
            view = admitted.views[name].view if name in admitted.views else None
            where, record = held_terms(admitted.request.where), partial(self._audit.write, **entry)
            own = agreed[name].agreement, agreed[name].shard, view, partial(size_of, name)
            return Table(name, *own, where, Limits(), pool, watch, record, cleanup)

        others = {name: table(name) for name in admitted.request.other_datasets}
        return admitted, replace(table(admitted.dataset), others=others)

    def _compute(self, admitted: _Admitted, table: Table, trusted: bool) -> Reply:
        release, limits, provenance = self._keeper.release(table, trusted, admitted.request.waive)
        others = {name: replace(other, limits=limits) for name, other in table.others.items()}
        table = replace(table, limits=limits, others=others)
        reply = analysis(admitted.question.kind).compute(admitted.request, table, release)
        return reply.model_copy(update={"provenance": provenance})

    def _admit(
        self, signed: Signed, credentials: Credentials | None, watch: Watch, entry: dict[str, Any]
    ) -> _Admitted:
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
        parameters = {key: plain(value) for key, value in question.parameters.items() if value is not None}
        entry["request"] = parameters | {"kind": question.kind, "dataset": question.dataset}
        if credentials:
            with self._lock:
                self._asked[entry["analyst"]].admit(question)
        request = analysis(question.kind).request.of(**question.parameters)
        policy = self._policy.current(self._audit, self.party)
        asked, views = self._served_as(question.dataset), dict[str, Viewed]()
        if view := question.view:
            entry["request"]["view"] = view.model_dump(exclude_defaults=True)
            # Like `where`, the filters and derived columns of a dataset also hold for the request's others.
            for name in [asked, *(() if view.sql else request.other_datasets)]:
                views[name] = Viewed(view, [*dict.fromkeys([name, *map(self._served_as, view.tables)])])
        datasets = [asked, *request.other_datasets, *(views[asked].datasets if view else ())]
        policy.admit(request, datasets, entry["analyst"], bool(view))
        shards = {name: self._shard(name, watch) for name in datasets}
        self._check_closed_columns(policy, shards, watch)
        entry["data"] = {name: shard.version for name, shard in shards.items()}
        return _Admitted(question, request, policy, asked, shards, views)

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


def _raise_faults(parties: list[str], notes: list[Note]) -> None:
    faults: dict[tuple[str, str], list[str]] = {}
    for party, note in zip(parties, notes, strict=True):
        if note.fault:
            faults.setdefault(note.fault, []).append(party)
    if faults:
        told = [f"{listed(names)}: {message}" for (_, message), names in faults.items()]
        kinds = [kind for kind, _ in faults]
        refusals = [kind for kind in kinds if kind.endswith(("AccessError", "PolicyError"))]
        raise errors.by_name((refusals or kinds)[0], "; ".join(told[:3]))


def _record(reply: Reply, packed: list[memoryview], checksum: bytes) -> dict[str, Any]:
    """Any answer's digest, and a small one in full."""
    record: dict[str, Any] = {"bytes": sum(map(len, packed)), "sha256": checksum.hex()}
    if record["bytes"] <= _MAX_RECORDED_BYTES and reply.recorded:
        values = np.frombuffer(b"".join(packed[1:]), "<f8")
        numbers = values.tolist() if np.isfinite(values).all() else plain(values.tolist())
        record |= {
            "head": json.loads(bytes(packed[0][8:]), parse_constant=_NOT_FINITE.get),
            "values": numbers,
        }
    return record
