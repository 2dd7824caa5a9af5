"""The agreements that a party keeps from one request to the next, on datasets and on views of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from unpooled.exact.pool import MaskedPool
from unpooled.protocol.errors import DataError, LimitError, StorageError
from unpooled.protocol.views import View
from unpooled.runtime import log
from unpooled_worker.disclosure.policy import Policy
from unpooled_worker.pages import Watch
from unpooled_worker.storage.derived import DerivedShards
from unpooled_worker.storage.shard import Shard
from unpooled_worker.tables.agreement import Agreed, Agreement, basis
from unpooled_worker.tables.spellings import conformed
lazy from unpooled_worker.tables.views import view_shard

_MAX_VIEWS = 256
Key = str | tuple[str, View]


@dataclass(frozen=True)
class Viewed:
    view: View
    datasets: list[str]  # the one that is asked comes first


@dataclass
class Agreements:
    kept: dict[Key, tuple[object, Agreement]] = field(default_factory=dict)  # each with what it holds for
    derived: DerivedShards = field(default_factory=DerivedShards)


class RequestData:
    """One request's datasets and views. An agreement is used again only if every party still has it."""

    def __init__(
        self,
        agreements: Agreements,
        shards: Mapping[str, Shard],
        views: Mapping[str, Viewed],
        policy: Policy,
        rank: int,
        watch: Watch,
    ) -> None:
        self._all, self.shards, self._views = agreements, shards, views
        self._policy, self._rank, self._watch = policy, rank, watch
        self._keys: list[Key] = [*shards, *((name, viewed.view) for name, viewed in views.items())]
        self._known: dict[Key, Agreement] = {}
        for key in self._keys:
            held, agreement = agreements.kept.get(key, (None, None))
            if agreement and held == self._basis(key):
                self._known[key] = agreement
        self.datasets: dict[str, Agreed] = {}

    @property
    def ids(self) -> tuple[str | None, ...]:
        return tuple(self._known[key].id if key in self._known else None for key in self._keys)

    def _basis(self, key: Key) -> object:
        if isinstance(key, str):
            return basis(self.shards[key], self._policy, self._rank)
        return [name in self._known and self._known[name].id for name in self._views[key[0]].datasets]

    def settle(
        self,
        pool: MaskedPool,
        parties: list[str],
        ids: Sequence[Sequence[str | None]],
        terms: Callable[[], str],
    ) -> Iterator[tuple[str, Agreed]]:
        """The datasets, and then each view under the name that it is asked by. `ids` has every party's."""
        for number, key in enumerate(self._keys):
            shard = self.shards[key] if isinstance(key, str) else self.view(*key)
            agreed = self._known.get(key)
            if (
                not agreed
                or agreed.parties != parties
                or any(theirs[number] != agreed.id for theirs in ids)
                or (not isinstance(key, str) and any(self._known[n].id not in ids[0] for n in self.shards))
            ):
                closes, most = self._policy.closed, self._policy.max_levels
                agreed = Agreement.reach(
                    pool, parties, shard, terms(), closes, most, self._all.derived, self._watch
                )
                self._known[key] = agreed
                self._keep(key, agreed)
            pool.check_key = agreed.check_key
            shard = conformed(
                shard, agreed.columns, self._rank, agreed.folded, self._all.derived, self._watch
            )
            if isinstance(key, str):
                self.datasets[key] = Agreed(shard, agreed, self._rank)
            yield key if isinstance(key, str) else key[0], Agreed(shard, agreed, self._rank)

    def _keep(self, key: Key, agreed: Agreement) -> None:
        kept = self._all.kept
        for oldest in [other for other in list(kept) if not isinstance(other, str)][:-_MAX_VIEWS]:
            kept.pop(oldest, None)
        kept[key] = self._basis(key), agreed

    def view(self, name: str, view: View, counting: bool = False) -> Shard:
        """It names no other datasets than the request's view of this name does."""
        bases = {each: self.datasets[each] for each in self._views[name].datasets}
        party = next(iter(bases.values())).agreement.parties[self._rank]
        try:
            return view_shard(view, bases, self._all.derived, self._watch, counting)
        except (DataError, LimitError) as error:
            if isinstance(error, DataError) and not error.private:
                raise
            log("view failed", dataset=name, detail=getattr(error, "private", str(error)))
            raise type(error)(f"{party}: {error}") from None


@contextmanager
def blaming(party: str) -> Iterator[None]:
    """Names the party in the errors of its own disk, which the other parties do not raise too."""
    try:
        yield
    except StorageError as error:
        raise StorageError(f"{party}: {error}") from None
