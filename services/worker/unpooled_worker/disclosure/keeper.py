"""Picks the release step that an answer goes through, from all the parties' policies."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from unpooled.protocol.messages import Model
from unpooled.protocol.replies import Provenance
from unpooled_worker.findings import Release
from unpooled_worker.tables.table import Limits, Table

from .policy import Policy, Rules
from .release import ExactRelease
from .rounding import Guard
from .state import PartyState
lazy from .guarded import GuardedRelease
lazy from .overview import Overviews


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

    def release(
        self, table: Table, trusted: bool, waive: Sequence[str]
    ) -> tuple[Release, Limits, Provenance]:
        guard = _guard(table.agreed.terms)
        plain = guard.rules.base == "strict" or (
            trusted and not guard.rules.protect and not table.agreed.closed_by_policy
        )
        name = guard.rules.base if plain else "open with rules"
        if trusted and not guard.rules.protect:
            return ExactRelease(), ExactRelease.limits, Provenance(policy=name)

        release = GuardedRelease(replace(guard, waived="rounding" in waive))
        if trusted:
            return release, release.limits, Provenance(policy=name, waived=tuple(waive))
        overviews = self._overviews.setdefault(table.name, Overviews(self._state, table.name))
        overview = overviews.current(table, replace(guard, overview=True))
        return overview, release.limits, Provenance(policy=name, overview_made=overview.made)
