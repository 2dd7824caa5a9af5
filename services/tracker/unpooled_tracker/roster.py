"""Which party holds which rank. No I/O."""

from unpooled.protocol.errors import MembershipError
from unpooled.protocol.messages import MAX_RANKS
from unpooled_tracker.rounds import free_rank


class Roster:
    """It waits until `world_size` parties have come. Where certificates name them, more may join."""

    def __init__(self, world_size: int, certified: bool = False) -> None:
        self.world_size, self._most = world_size, MAX_RANKS if certified else world_size
        self.revoked: set[int] = set()
        self.names: dict[int, str] = {}  # kept after a party leaves, so that it gets its rank back
        self.present: set[int] = set()
        self.lent: set[int] = set()  # assigned before all had met, so the owner may yet come

    def rank_of(self, name: str | None) -> int | None:
        return next((rank for rank, known in self.names.items() if known == name), None)

    def claim(self, name: str | None, wanted: int | None, last: int | None) -> int | None:
        """The rank that a party has a right to: the one that it sets, or else the one that it had."""
        if wanted is not None:
            return wanted
        if (known := self.rank_of(name)) is not None:
            return None if known in self.lent else known
        if last is None or last >= self.world_size:
            return None
        nameless = last not in self.present and self.names.get(last) == f"party{last}"
        return last if last not in self.names or last in self.lent or nameless else None

    def connect(self, name: str | None, claim: int | None) -> tuple[str, int]:
        known = self.rank_of(name)
        if known in self.present:
            raise MembershipError(f"a party named {name!r} is already connected, with rank {known}")
        unused = min(set(range(self.world_size)) - self.names.keys(), default=None)
        wanted = next((rank for rank in (claim, known, unused) if rank is not None), None)
        rank = free_rank(wanted, self._most, self.present)
        name = name or f"party{rank}"
        if self.rank_of(name) in self.present:
            raise MembershipError(f"a party named {name!r} is already connected")
        self.names = {r: other for r, other in self.names.items() if other != name} | {rank: name}
        self.present.add(rank)
        self.revoked.discard(rank)
        self.lent = self.lent | {rank} if claim is None else self.lent - {rank}
        if not self.missing():
            self.lent.clear()
        return name, rank

    def leave(self, rank: int) -> None:
        self.present.discard(rank)

    def describe(self, ranks: list[int]) -> str:
        return ", ".join(f"{self.names[r]} (rank {r})" if r in self.names else f"rank {r}" for r in ranks)

    def members(self) -> list[int]:
        """With the lowest free ranks for those that have yet to come."""
        unseen = [rank for rank in range(self.world_size) if rank not in self.names]
        awaited = unseen[: max(self.world_size - len(self.names), 0)]
        return sorted({*self.names, *awaited} - self.revoked)

    def missing(self) -> list[int]:
        return [rank for rank in self.members() if rank not in self.present]
