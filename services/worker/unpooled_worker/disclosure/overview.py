"""The overview: each whole column's rounded figures, computed once and stored. Any analyst may have them."""

import hashlib
import io
import time
import zipfile
import zlib
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from unpooled.analyses.summaries import Summaries
from unpooled.exact.pool import MaskedPool
from unpooled.protocol.errors import PolicyError, StorageError
from unpooled.protocol.figures import Figures
from unpooled.protocol.messages import Model
from unpooled_worker.arrays import Integers
from unpooled_worker.findings import Wanted
from unpooled_worker.hashing import hashed
from unpooled_worker.pages import Page
from unpooled_worker.tables.rows import Rows
from unpooled_worker.tables.schema import listed
from unpooled_worker.tables.table import Table

from .exact import TEXT, no_bins, no_levels, share_of
from .guarded import GuardedRelease
from .policy import Rules
from .release import EXTREMES, QUANTILES, answered_here, whole_columns, without_columns
from .rounding import Guard
from .state import PartyState, keeping, write_whole

FORMAT = 1
_RENEWAL = 10  # times `min_count` people
_BUCKETS = 1 << 20
_NO_COLUMNS = np.zeros(0, np.int64)


class Origin(Model):
    """What an overview was made from."""

    format: int = FORMAT
    made: int  # seconds since 1970
    parties: list[str]
    rules: Rules
    closed: list[str]


@dataclass(frozen=True)
class Overview:
    origin: Origin
    packed: bytes  # its `Summaries`
    people: NDArray[np.uint32]  # how many of this party's people had each keyed hash

    @property
    def id(self) -> int:
        return int.from_bytes(
            hashlib.sha256(self.origin.model_dump_json().encode() + self.packed).digest()[:6]
        )

    def saved(self, people: bool = True) -> bytes:
        file, origin = io.BytesIO(), self.origin.model_dump_json().encode()
        texts = {"origin": np.frombuffer(origin, np.uint8), "summaries": np.frombuffer(self.packed, np.uint8)}
        np.savez_compressed(file, allow_pickle=False, people=self.people[: None if people else 0], **texts)
        return file.getvalue()

    @classmethod
    def read(cls, saved: bytes) -> Self:
        try:
            with np.load(io.BytesIO(saved)) as arrays:
                origin = Origin.model_validate_json(arrays["origin"].tobytes())
                if origin.format <= FORMAT:
                    return cls(origin, arrays["summaries"].tobytes(), arrays["people"])
        except ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error:
            pass
        raise StorageError("its stored overview is damaged, or of a later release; move that file away")


def _in_use(rules: Rules) -> tuple[float, ...]:
    return rules.least, rules.tail, rules.min_parties, rules.max_levels, rules.dominance


def _page_people(page: Page, salt: int) -> Integers:
    return (hashed(salt, np.add.reduceat(page.arrays["keys"], page.first_rows)) % _BUCKETS).view(np.int64)


class Overviews:
    """A party's stored overview of one dataset. Every party keeps the same figures, and its own people."""

    def __init__(self, state: PartyState, dataset: str) -> None:
        self._state, self._dataset = state, dataset
        self._kept: tuple[Overview, int, Summaries] | None = None  # with its id
        self._changes: tuple[object, list[int]] = None, []

    def _people(self, table: Table) -> NDArray[np.uint32]:
        rows, people = Rows.of(table, _NO_COLUMNS), np.zeros(_BUCKETS, np.uint32)
        salt = int.from_bytes(hashlib.sha256(b"people" + self._state.secret).digest()[:7])
        for buckets in rows.map(_page_people, salt, kind=rows.keyed):
            np.add.at(people, buckets, np.uint32(1))
        return people

    def _keep(self, overview: Overview) -> tuple[Overview, int, Summaries]:
        self._kept = overview, overview.id, Summaries.unpack(memoryview(overview.packed))
        return self._kept

    def _stored(self) -> tuple[Overview, int, Summaries] | None:
        path = self._state.overview_path(self._dataset)
        with keeping():
            return self._kept or (self._keep(Overview.read(path.read_bytes())) if path.exists() else None)

    def _changed(self, table: Table, overview: Overview, id: int) -> list[int]:
        """Of this party's people: how many are new, gone or different, are the same, and there were."""
        known, counts = self._changes
        if known != (id, table.shard.version):
            now, then = self._people(table), overview.people
            same, before = int(np.minimum(now, then).sum()), int(then.sum())
            counts = [max(int(now.sum()), before) - same, same, before]
            self._changes = (id, table.shard.version), counts
        # In blocks, one person's row is at several parties.
        share = table.columns.holders[table.pool.group.rank].mean() if table.agreed.split == "blocks" else 1
        return [int(count * share) for count in counts]

    def current(self, table: Table, guard: Guard, whole: bool) -> OverviewRelease:
        """Unless the parties are the `whole` federation, one is made only if they have agreed to
        just these.
        """
        agreed, pool, rules = table.agreed, table.column_pool, guard.rules
        parties = len(agreed.parties) if isinstance(pool, MaskedPool) else 1
        unsound = {*np.flatnonzero(agreed.closed != "").tolist(), *agreed.columns.faults, *agreed.clashes}
        closed = [agreed.columns.names[column] for column in sorted(unsound - agreed.columns.persons)]
        consent = self._state.consent_to(self._dataset)
        own, kept = (
            [int(consent == sorted(agreed.parties) or (consent == [] and whole)), *[0] * 7],
            self._stored(),
        )
        if kept:
            origin = kept[0].origin
            outdated = _in_use(origin.rules) != _in_use(rules) or not set(origin.closed) <= set(closed)
            outdated |= agreed.personal != (kept[2].people is not None)
            own[1:] = (
                1,
                kept[1],
                outdated,
                sorted(agreed.parties) != origin.parties,
                *self._changed(table, *kept[:2]),
            )
        consents, holders, ids, outdated, other_roster, changed, same, before = pool.sum(
            np.array(own, np.int64)
        ).tolist()
        reason: Literal["first", "consent", "data", "policy"] | None = None
        if (not holders and whole) or consents == parties:
            reason = "consent" if holders else "first"
        elif other_roster or not holders:
            raise PolicyError(
                f"the overview of {self._dataset!r} is that of other parties than {listed(agreed.parties)}, "
                "and a new one would show the difference. To agree to that, each party runs: "
                f"unpooled renew {self._dataset}" + f" --parties {','.join(agreed.parties)}" * (not whole)
            )
        elif outdated or changed >= max(_RENEWAL * rules.least, 1) or (changed and 10 * same <= before):
            reason = "policy" if outdated else "data"
        if reason:
            made = int(pool.sum(np.array([time.time()], np.int64))[0]) // parties
            origin = Origin(made=made, parties=sorted(agreed.parties), rules=rules, closed=closed)
            kept = self._store(
                table, Overview(origin, self._computed(table, guard), self._people(table)), reason
            )
            self._state.spend_consent(self._dataset)
        elif isinstance(pool, MaskedPool) and (not kept or holders < parties or ids != parties * kept[1]):
            # A party has lost its copy, or two requests made one each. All take the latest.
            copies = map(
                Overview.read, filter(None, pool.share(kept[0].saved(people=False) if kept else b""))
            )
            latest = max(copies, key=lambda overview: (overview.origin.made, overview.id))
            if not kept or latest.id != kept[1]:
                kept = self._store(table, replace(latest, people=self._people(table)), "copy")
        assert kept
        return OverviewRelease(kept[2], datetime.fromtimestamp(kept[0].origin.made, UTC).isoformat())

    def _store(self, table: Table, overview: Overview, reason: str) -> tuple[Overview, int, Summaries]:
        with keeping():
            write_whole(self._state.overview_path(self._dataset), overview.saved())
        table.record("overview", reason=reason)
        return self._keep(overview)

    def _computed(self, table: Table, guard: Guard) -> bytes:
        # Each overview has draws of its own. Else the one count that differs from the last would stand out.
        secret = hashlib.sha256(guard.secret + repr([self._dataset, table.agreed.rows]).encode()).digest()
        release = GuardedRelease(replace(guard, secret=secret))
        return b"".join(release.overview(replace(table, limits=release.limits)).pack())


class NoOverview:
    """For parties that are too few for one, or are not those that made it."""

    def overview(self, table: Table) -> Summaries | None:
        return None

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise PolicyError("that is not in the overview")

    rows = summaries = counts = people = flow = estimates = within_limits = _refuse


@dataclass(frozen=True)
class OverviewRelease(NoOverview):
    """Answers from the stored figures, and reads no row."""

    stored: Summaries
    made: str

    def rows(self, _: Table) -> tuple[Figures, Figures | None]:
        return self.stored.rows, self.stored.people

    def overview(self, table: Table) -> Summaries:
        return self.summaries(table, whole_columns(table))

    def _statistic(self, name: str) -> Figures:
        share, nothing = share_of(name), Figures(np.full((1, 1, len(self.stored.columns)), np.nan))
        if name in EXTREMES or share in (0, 1):
            return nothing.withhold(True, "the overview has no minimum or maximum")
        if share is not None and abs(share * QUANTILES - round(share * QUANTILES)) < 1e-9:
            name = repr(round(share * QUANTILES) / QUANTILES)
        if name not in self.stored.statistics:
            return nothing.withhold(
                True, f"the overview has only the quantiles at multiples of {100 // QUANTILES}%"
            )
        return self.stored.figures[:, [self.stored.statistics.index(name)]]

    def summaries(self, table: Table, wanted: Wanted) -> Summaries:
        table.require_sound(wanted.columns)
        table.require_sound(wanted.columns[np.full(len(wanted.columns), wanted.nominal)], labels=True)
        stored, places = self.stored, answered_here(table, wanted.columns)
        columns = wanted.columns[places]
        names = [table.columns.names[column] for column in columns.tolist()]
        known = {name: at for at, name in enumerate(stored.columns)}
        figures = Figures.joined([stored.figures[:, :0], *map(self._statistic, wanted.statistics)], axis=1)
        figures = figures[..., [known.get(name, 0) for name in names]]
        of_numbers = ~np.isin(wanted.statistics, ["count", "missing"])[:, None]
        figures = figures.where(
            ~(of_numbers & table.columns.text[columns]), Figures(np.nan).withhold(True, TEXT)
        )
        applies = np.broadcast_to(wanted.applies, (len(wanted.statistics), len(wanted.columns)))[:, places]
        nominal = np.broadcast_to(wanted.nominal, len(wanted.columns))[places]
        changes = {
            "columns": names,
            "places": places.tolist(),
            "types": [table.columns.types[column] for column in columns.tolist()],
            "statistics": [*wanted.statistics],
            "figures": figures.where(applies, Figures(np.nan)),
            "levels": {
                n: stored.levels.get(n, no_levels("")) for n, flag in zip(names, nominal, strict=True) if flag
            },
            "bins": {name: stored.bins.get(name, no_bins("")) for name in names if wanted.bins is not None},
        }
        newer = ["" if name in known else "the column is newer than the overview" for name in names]
        reasons = [closed or new for closed, new in zip(table.agreed.closed[columns], newer, strict=True)]
        return without_columns(stored.model_copy(update=changes), reasons)
