"""Picks the release step that an answer goes through, from all the parties' policies."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from unpooled.analyses.outline import Outline
from unpooled.protocol.errors import PolicyError
from unpooled.protocol.messages import Model
from unpooled.protocol.replies import Provenance
from unpooled.protocol.requests import Request
from unpooled_worker.findings import Release
from unpooled_worker.storage.shard import Shard
from unpooled_worker.tables.table import Limits, Table

from .history import History
from .policy import Policy, Rules, admit_parties
from .release import ExactRelease
from .rounding import Guard
from .sketches import Sketcher
from .state import PartyState
lazy from .guarded import GuardedRelease
lazy from .overview import NoOverview, Overviews


class PartyTerms(Model):
    """What a party tells the others, sealed."""

    rules: Rules
    secret: bytes  # its part of the one that decides which way a figure is rounded


@lru_cache(64)
def _guard(terms: tuple[str, ...]) -> Guard:
    parties = [PartyTerms.model_validate_json(text) for text in terms]
    secret = hashlib.sha256(b"".join(sorted({party.secret for party in parties}))).digest()
    return Guard(Rules.strictest([party.rules for party in parties]), secret)


class Keeper:
    def __init__(self, state: PartyState) -> None:
        self._state = state
        self._overviews: dict[str, Overviews] = {}

    def terms(self, policy: Policy) -> str:
        secret = (
            hashlib.sha256(b"rounding" + self._state.secret).digest()
            if policy.protect or policy.trusted
            else b""
        )
        return PartyTerms(rules=policy.rules, secret=secret).model_dump_json()

    def history(self, table: Table, datasets: Mapping[str, Shard], turn: str = "") -> History | None:
        """For a study's analysis of a table that is made from these."""
        if _guard(table.agreed.terms).rules.least <= 1:
            return None
        salt = int.from_bytes(hashlib.sha256(b"history" + self._state.secret).digest()[:7])
        sketcher, run = Sketcher(datasets, salt, table.watch), table.pool.transcript[:12].hex() + turn
        return History(self._state.folder / "history", sketcher, table.column_pool, run)

    def release(
        self, table: Table, request: Request[Any, Any], trusted: bool, history: History | None, whole: bool
    ) -> tuple[Release, Limits, Provenance]:
        guard = _guard(table.agreed.terms)
        plain = guard.rules.base == "strict" or (
            trusted and not guard.rules.protect and not table.agreed.closed_by_policy
        )
        name = guard.rules.base if plain else "open with rules"
        if trusted and not guard.rules.protect:
            return ExactRelease(), ExactRelease.limits, Provenance(policy=name)

        guard = replace(guard, pooled_values="pooled_values" in request.waive)
        release = GuardedRelease(replace(guard, waived="rounding" in request.waive, history=history))
        if trusted:
            rules = guard.rules.in_words() if history else ""
            return release, release.limits, Provenance(policy=name, waived=tuple(request.waive), rules=rules)
        overviews = self._overviews.setdefault(table.name, Overviews(self._state, table.name))
        rehearsal = isinstance(request, Outline)  # which can do without
        try:
            admit_parties(table.agreed, [guard.rules.min_parties * rehearsal] * len(table.agreed.parties))
            overview = overviews.current(table, replace(guard, overview=True), whole)
        except PolicyError:
            if not rehearsal:
                raise
            return NoOverview(), release.limits, Provenance(policy=name)
        return overview, release.limits, Provenance(policy=name, overview_made=overview.made)
