"""The one way from a request to bytes that leave this party: admit, agree, compute, record, seal."""

import json
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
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
from unpooled.render.grid import plain
from unpooled.runtime import log
from unpooled.security.envelopes import Statement, digest, seal
from unpooled.security.identity import Credentials
from unpooled.transport.collectives import BlockingGroup
from unpooled_worker.disclosure.keeper import Keeper
from unpooled_worker.disclosure.policy import Policy, admit_parties
from unpooled_worker.pages import Watch
from unpooled_worker.sources.source import name_key
from unpooled_worker.storage.derived import DerivedShards
from unpooled_worker.storage.shard import Shard
from unpooled_worker.tables.agreement import Agreement, basis
from unpooled_worker.tables.schema import listed
from unpooled_worker.tables.table import Limits, Table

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
    shards: dict[str, Shard]  # the dataset that is asked comes first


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
        self._agreements: dict[str, tuple[object, Agreement]] = {}  # each with what it holds for
        self._asked: defaultdict[str, Asked] = defaultdict(Asked)
        self._lock, self._derived = threading.Lock(), DerivedShards()

    def answer(self, order: Order, group: BlockingGroup, watch: Watch) -> memoryview:
        """Blocks. An error that it raises is fit to leave the party."""
        entry: dict[str, Any] = {"id": order.id, "party": self.party, "analyst": None}
        try:
            credentials = self._credentials()
            admitted, pool, agreements = self._meet(order.request, group, credentials, watch, entry)
            with _blaming(self.party):
                reply = self._compute(admitted, pool, agreements, watch, entry)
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
    ) -> tuple[_Admitted, MaskedPool, dict[str, Agreement]]:
        known: dict[str, Agreement] = {}
        try:
            # Before anything is contributed, and with the signature that proves who asked.
            proof = signed.model_dump(mode="json", exclude_none=True)
            self._audit.write("asked", sync=False, id=entry["id"], signed=proof)
            admitted = self._admit(signed, credentials, watch, entry)
            bases = {
                name: basis(shard, admitted.policy, group.rank) for name, shard in admitted.shards.items()
            }
            known = {
                name: a for name, (held, a) in self._agreements.copy().items() if held == bases.get(name)
            }
            ids = tuple(known[name].id if name in known else None for name in bases)
            policy, analyst = admitted.policy, entry["analyst"]
            note = Note(
                agreements=ids, trusts=policy.trusts(analyst), parties_needed=policy.parties_needed(analyst)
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
        for number, (name, shard) in enumerate(admitted.shards.items()):
            agreed = known.get(name)
            if (
                not agreed
                or agreed.parties != parties
                or any(n.agreements[number] != agreed.id for n in notes)
            ):
                with _blaming(self.party):
                    terms = self._keeper.terms(policy)
                known[name] = Agreement.reach(
                    pool,
                    parties,
                    shard,
                    terms,
                    lambda n: dict.fromkeys(policy.closed(n), ""),
                    self._derived,
                    watch,
                    policy.max_levels,
                )
                self._agreements[name] = bases[name], known[name]
            admit_parties(known[name], [other.parties_needed for other in notes])
        pool.check_key = known[admitted.question.dataset].check_key
        return admitted, pool, known

    def _compute(
        self,
        admitted: _Admitted,
        pool: MaskedPool,
        agreements: dict[str, Agreement],
        watch: Watch,
        entry: dict[str, Any],
    ) -> Reply:
        request, name = admitted.request, admitted.question.dataset
        record = partial(self._audit.write, **entry)
        with ExitStack() as cleanup:
            tables = {
                name: Table(
                    name,
                    agreements[name],
                    shard,
                    held_terms(request.where),
                    Limits(),
                    pool,
                    watch,
                    record,
                    cleanup,
                )
                for name, shard in admitted.shards.items()
            }
            release, limits, provenance = self._keeper.release(tables[name], entry["trusted"], request.waive)
            others = {other: replace(tables[other], limits=limits) for other in request.other_datasets}
            table = replace(tables[name], limits=limits, others=others)
            reply = analysis(admitted.question.kind).compute(request, table, release)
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
        policy, datasets = (
            self._policy.current(self._audit, self.party),
            [question.dataset, *request.other_datasets],
        )
        policy.admit(request, datasets, entry["analyst"])
        shards = {name: self._shard(name, watch) for name in datasets}
        self._check_closed_columns(policy, shards, watch)
        entry["data"] = {name: shard.version for name, shard in shards.items()}
        return _Admitted(question, request, policy, shards)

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
