"""The one way from a request to bytes that leave this party: admit, agree, compute, record, seal."""

import json
import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError

from unpooled.exact.pool import MaskedPool
from unpooled.protocol import errors
from unpooled.protocol.errors import (
    AccessError,
    ApprovalError,
    PolicyError,
    StorageError,
    UnpooledError,
    UsageError,
    explain,
)
from unpooled.protocol.messages import Model, Order
from unpooled.protocol.replies import Reply
from unpooled.protocol.requests import Question, held_terms
from unpooled.protocol.studies import DESK_KINDS, PREPARE, Batch
from unpooled.protocol.views import View
from unpooled.render.grid import plain
from unpooled.runtime import log
from unpooled.security.envelopes import Statement, digest, seal
from unpooled.security.identity import Credentials
from unpooled.transport.collectives import BlockingGroup
from unpooled_worker.disclosure.keeper import Keeper
from unpooled_worker.disclosure.policy import Policy, admit_parties
from unpooled_worker.disclosure.state import PartyState, keeping, write_whole
from unpooled_worker.pages import Watch
from unpooled_worker.storage.shard import Shard
from unpooled_worker.tables.schema import listed
from unpooled_worker.tables.table import Limits, Table
lazy from unpooled_worker.studies.frozen import frozen
lazy from unpooled_worker.studies.store import KeptStudy, StoredAnswer, read, write

from .admission import Admission, Admitted
from .agreements import RequestData, blaming
from .audit import AuditLog
from .kinds import analysis
from .policy_file import PolicyFile
from .side_by_side import Computed, Records, side_by_side
lazy from .desk import Desk
lazy from .gain import record_gain

_COPIES = 4  # of a study's data, that one analysis may hold
_MAX_RECORDED_BYTES = 1 << 16
_NOT_FINITE = {"Infinity": "inf", "-Infinity": "-inf"}


class Note(Model):
    """Travels with a party's key, in the clear."""

    agreements: tuple[str | None, ...] = ()
    trusts: bool = False  # the analyst
    parties_needed: int = 0
    stored: str | None = None  # the run that made its stored answer
    fault: tuple[str, str] | None = None


class _Run(NamedTuple):
    """One request at this party."""

    order: Order
    group: BlockingGroup
    credentials: Credentials | None
    watch: Watch
    entry: dict[str, Any]  # for the audit log
    cleanup: ExitStack


class _Met(NamedTuple):
    question: Question
    admitted: Admitted
    policy: Policy
    data: RequestData | None  # None in a study
    pool: MaskedPool
    notes: list[Note]


class Gate:
    def __init__(
        self,
        party: str,
        policy: PolicyFile,
        audit: AuditLog,
        state: PartyState,
        admission: Admission,
        credentials: Callable[[], Credentials | None],
    ) -> None:
        self.party, self._state, self._keeper = party, state, Keeper(state)
        self._policy, self._audit, self._admission, self._credentials = policy, audit, admission, credentials
        self._desk: Desk | None = None
        self._lock = threading.Lock()

    @property
    def desk(self) -> Desk:
        """Made on first need, since most requests can do without its imports."""
        with self._lock:
            self._desk = self._desk or Desk(self._state, self._audit)
            return self._desk

    def sweep(self) -> None:
        if (self._state.folder / "studies").exists():
            self.desk.sweep()

    def answer(self, order: Order, group: BlockingGroup, watch: Watch) -> memoryview:
        """Blocks. An error that it raises is fit to leave the party."""
        entry: dict[str, Any] = {"id": order.id, "party": self.party, "analyst": None}
        try:
            with ExitStack() as cleanup:
                run = _Run(order, group, self._credentials(), watch, entry, cleanup)
                if isinstance(met := self._meet(run), memoryview):
                    return met
                with blaming(self.party):
                    try:
                        if met.admitted.study and met.question.kind == PREPARE:
                            return self._prepare(run, met, met.admitted.study)
                        return self._release(run, met, self._stored(run, met) or self._alone(run, met))
                    except StorageError:  # a study's end takes its pages away
                        if met.admitted.study:
                            self._still_approved(run, met)
                        raise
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

    def _meet(self, run: _Run) -> _Met | memoryview:
        """The parties of an analysis, or the whole answer of a request that this party answers alone."""
        signed, entry, data = run.order.request, run.entry, None
        try:
            # Before anything is contributed, and with the signature that proves who asked.
            proof = signed.model_dump(mode="json", exclude_none=True)
            self._audit.write("asked", sync=False, id=entry["id"], signed=proof)
            question, analyst = self._admission.question(signed, run.credentials, entry), entry["analyst"]
            policy = self._policy.current(self._audit, self.party)
            if question.kind in DESK_KINDS:
                policy.admit_analyst(analyst)
                check = partial(self._admission.check_proposal, policy, run.watch)
                standing = self.desk.answer(question, analyst, self.party, check, entry).pack()
                return self._sealed(run, question, [self.party], digest(*standing), standing)
            if question.study:  # its data is not touched until every party is known to approve
                entry |= {"study": question.study[:12], "analysis": question.analysis}
                study = self.desk.approved(question.study, analyst)
                name = _batch(question)[0] if question.kind == PREPARE else question.analysis
                admitted = self._admission.in_study(
                    study, name, policy, {**entry} if question.kind == PREPARE else entry
                )
                stored = read(StoredAnswer, study.answer_path(question.analysis))
                admitted = admitted if stored else self._in_turn(run, admitted)
                note = Note(trusts=True, stored=stored and stored.run)
            else:
                admitted = self._admission.unapproved(question, policy, entry)
                data = self._data(run, admitted, policy)
                needed = 0 if question.kind == "outline" else policy.parties_needed(analyst)
                note = Note(agreements=data.ids, trusts=policy.trusts(analyst), parties_needed=needed)
        except UnpooledError as error:  # the others hear of it, so that one error names every party at fault
            note = _faulty(error)
        pool = MaskedPool(run.group, signed.text, run.credentials, self.party, note.model_dump_json())
        parties = entry["parties"] = [offer.party or f"rank {offer.rank}" for offer in pool.offers]
        notes = [Note.model_validate_json(offer.note) for offer in pool.offers]
        _raise_faults(parties, notes)
        entry["trusted"] = all(other.trusts for other in notes)
        named = admitted.study.proposal.parties if admitted.study else question.parties
        if named and sorted(parties) != sorted({*named}):
            raise AccessError(f"the request is for other parties than {listed(parties)}")
        policy.admit_roster(parties, f"the policy of {self.party}")
        return _Met(question, admitted, policy, data, pool, notes)

    def _stored(self, run: _Run, met: _Met) -> tuple[Reply, list[memoryview]] | None:
        """A study's answer, if every party has kept the same one."""
        study, runs = met.admitted.study, {note.stored for note in met.notes}
        stored = study and read(StoredAnswer, study.answer_path(met.question.analysis))
        if not stored or runs != {stored.run}:
            return None
        with keeping():
            packed = memoryview(self._state.released_path(stored.digest).read_bytes())
        if digest(packed).hex() != stored.digest:
            raise StorageError("its stored answer is damaged")
        reply = met.admitted.request.reply.unpack(packed)
        if not reply.joint and stored.parties != run.entry["parties"]:
            raise AccessError("the parties are not in the order in which they gave this answer")
        run.entry.update({"again": True} if stored.released else {"prepared_in": stored.run})
        return reply, reply.pack()

    def _in_turn(self, run: _Run, admitted: Admitted) -> Admitted:
        if admitted.agreements or not admitted.study:
            return admitted
        return replace(admitted, agreements=run.cleanup.enter_context(self.desk.turn(admitted.study)))

    def _data(self, run: _Run, admitted: Admitted, policy: Policy) -> RequestData:
        shards = self._admission.shards(admitted, policy, run.watch, run.entry)
        assert admitted.agreements
        return RequestData(admitted.agreements, shards, admitted.views, policy, run.group.rank, run.watch)

    def _frozen(self, run: _Run, met: _Met) -> tuple[RequestData, list[Note]]:
        try:
            note = Note(agreements=(data := self._data(run, met.admitted, met.policy)).ids)
        except UnpooledError as error:
            note = _faulty(error)
        notes = [*map(Note.model_validate_json, met.pool.share(note.model_dump_json().encode()))]
        _raise_faults(run.entry["parties"], notes)
        return data, notes

    def _tables(self, run: _Run, met: _Met) -> tuple[Table, RequestData]:
        data, notes = (met.data, met.notes) if met.data else self._frozen(run, met)
        admitted, agreed, terms = met.admitted, {}, partial(self._keeper.terms, met.policy)
        ids = [note.agreements for note in notes]
        for name, each in data.settle(met.pool, run.entry["parties"], ids, terms):
            admit_parties(each.agreement, [note.parties_needed for note in notes])
            agreed[name] = each

        def part_of(name: str, view: View) -> Shard:
            whole = data.datasets[admitted.tables[name]].shard
            return data.view(name, view, counting=True) if view.sql or view.steps else whole

        def table(name: str) -> Table:
            view, dataset = (
                viewed.view if (viewed := admitted.views.get(name)) else None,
                admitted.tables[name],
            )
            own = agreed[name] if view else data.datasets[dataset]
            where, record = held_terms(admitted.request.where), partial(self._audit.write, **run.entry)
            made = own.agreement, own.shard, view, partial(part_of, name)
            return Table(
                dataset,
                *made,
                where,
                Limits(),
                met.pool,
                run.watch,
                record,
                run.cleanup,
                model=admitted.model,
            )

        others = {name: table(name) for name in admitted.request.other_datasets}
        return replace(table(next(iter(admitted.tables))), others=others), data

    def _compute(self, run: _Run, met: _Met, turn: str = "", earlier: Records | None = None) -> Computed:
        admitted, (table, data), history = met.admitted, self._tables(run, met), None
        request, study = admitted.request, admitted.study
        if study:
            viewed = admitted.views.get(next(iter(admitted.tables)))
            names = viewed.datasets if viewed else [table.name]
            history = self._keeper.history(table, {name: data.shards[name] for name in names}, turn)
            history = history and replace(history, unsaved=earlier or {})
        release, limits, provenance = self._keeper.release(
            table, request, run.entry["trusted"], history, run.order.whole
        )
        others = {name: replace(other, limits=limits) for name, other in table.others.items()}
        reply = analysis(request.kind).compute(request, replace(table, limits=limits, others=others), release)
        if model := request.scorer(reply):
            self._admission.models.keep(model)
        if vars(request).get("gain"):
            record_gain(request, table, model)
        views: list[Any] = [table.view, *table.view.named] if table.view else []
        facts = {
            "study": study and study.id,
            "near_earlier": bool(history and history.rounded and "rounding" not in request.waive),
            "from_rounded": tuple(
                dict.fromkeys(step.column for view in views for step in view.steps if step.rounded)
            ),
        }
        return Computed(reply.model_copy(update={"provenance": provenance.model_copy(update=facts)}), history)

    def _settle(self, run: _Run, met: _Met, found: list[Computed]) -> None:
        """No party lets a study's answer out before all have noted whom it is about, and still approve."""
        for history in filter(None, (each.history for each in found)):
            history.save()
        if met.admitted.study:
            self._still_approved(run, met)
            run.group.allgather(b"")

    def _alone(self, run: _Run, met: _Met) -> tuple[Reply, list[memoryview]]:
        found = self._compute(run, met._replace(admitted=self._in_turn(run, met.admitted)))
        self._settle(run, met, [found])
        return found.reply, found.reply.pack()

    def _prepare(self, run: _Run, met: _Met, study: KeptStudy) -> memoryview:
        """Any failure ends it, since the parties could no longer tell which analysis a sum is for."""
        names, pool, parts = _batch(met.question), met.pool, {}
        shards = self._admission.shards(met.admitted, met.policy, run.watch, {}).values()
        needed = _COPIES * sum(8 * shard.table.rows * len(shard.table.columns) for shard in shards)
        room = min(shard.pages.engine.memory_limit for shard in shards) // max(needed, 1)
        stored = [(own := read(StoredAnswer, study.answer_path(name))) and own.run for name in names]
        rooms, runs = zip(
            *map(json.loads, pool.share(json.dumps([min(room, len(names)), stored]).encode())), strict=True
        )
        for name, *theirs in zip(names, *runs, strict=True):
            if not theirs[0] or len({*theirs}) > 1:
                entry = run.entry | {"analysis": name}
                admitted = replace(
                    self._admission.in_study(study, name, met.policy, entry),
                    agreements=met.admitted.agreements,
                )
                parts[name] = run._replace(entry=entry), met._replace(admitted=admitted)
        # Each table is agreed on once, and not by each of its analyses.
        firsts = {tuple(pair[1].admitted.tables): pair for pair in parts.values()}
        pool.together(*(partial(self._tables, *pair) for pair in firsts.values()))
        for batch in batched(parts, max(min(rooms), 1), strict=False):
            with ExitStack() as cleanup:

                def compute(at: int, turn: str, earlier: Records, batch: tuple[str, ...] = batch) -> Computed:
                    first, its = parts[batch[at]]
                    return self._compute(
                        first._replace(cleanup=cleanup), its, f"-{names.index(batch[0])}{turn}", earlier
                    )

                self._settle(run, met, found := side_by_side(pool, len(batch), compute))
            for name, each in zip(batch, found, strict=True):
                self._keep(run, met, name, each.reply.pack(), released=False)
        self._audit.write("prepared", **run.entry, analyses=[*parts])
        packed = Reply().pack()
        return self._sealed(
            run, met.question, run.entry["parties"], digest(*packed), [] if run.group.rank else packed
        )

    def _keep(self, run: _Run, met: _Met, name: str, packed: list[memoryview], released: bool) -> None:
        with keeping():
            if not (path := self._state.released_path(checksum := digest(*packed).hex())).exists():
                write_whole(path, packed)
        if study := met.admitted.study:
            made = run.entry.get("prepared_in", met.pool.transcript[:12].hex())
            write(
                StoredAnswer(run=made, parties=run.entry["parties"], digest=checksum, released=released),
                study.answer_path(name),
            )

    def _still_approved(self, run: _Run, met: _Met) -> None:
        try:
            self.desk.approved(str(met.question.study), run.entry["analyst"])
        except ApprovalError as error:
            raise ApprovalError(f"{self.party}: {error}") from None

    def _release(self, run: _Run, met: _Met, answer: tuple[Reply, list[memoryview]]) -> memoryview:
        (reply, packed), study, parties = answer, met.admitted.study, run.entry["parties"]
        run.watch("answering", None)
        record = _record(reply, packed, checksum := digest(*packed))
        # A figure for each row is as large as the data, and only a party without rules gives one.
        if "again" not in run.entry and (study or ("head" not in record and met.question.kind != "per_row")):
            self._keep(run, met, met.question.analysis, packed, released=True)
        self._audit.write("released", **run.entry, released=record)
        versions = {name: str(dataset) for name, dataset in frozen(study).items()} if study else {}
        sent = packed if run.group.rank == 0 or not reply.joint else []
        return self._sealed(run, met.question, parties, checksum, sent, versions)

    def _sealed(
        self,
        run: _Run,
        question: Question,
        parties: list[str],
        checksum: bytes,
        sent: list[memoryview],
        data: dict[str, str] | None = None,
    ) -> memoryview:
        asked = digest(run.order.request.text.encode())
        statement = Statement(
            question=asked, parties=parties, rank=run.group.rank, reply=checksum, data=data or {}
        )
        return seal(statement, sent, question.reply_key, run.credentials)


def _batch(question: Question) -> tuple[str, ...]:
    try:
        return tuple(dict.fromkeys(Batch.model_validate(question.parameters).analyses))
    except ValidationError as error:
        raise UsageError(f"the request is malformed: {explain(error)}") from None


def _faulty(error: UnpooledError) -> Note:
    return Note(fault=(errors.name_of(error), str(error)[:1000]))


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
