"""Which party holds which rank. No I/O."""

from unpooled.errors import MembershipError
from unpooled_tracker.rounds import free_rank


class Roster:
    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        self.names: dict[int, str] = {}  # kept after a party leaves, so that it gets its rank back
        self.present: set[int] = set()

    def rank_of(self, name: str | None) -> int | None:
        return next((rank for rank, known in self.names.items() if known == name), None)

    def enlist(self, name: str | None, wanted: int | None) -> tuple[str, int]:
        known = self.rank_of(name)
        if known in self.present:
            raise MembershipError(f"a party named {name!r} is already connected, with rank {known}")
        if wanted is None:
            unused = set(range(self.world_size)) - self.names.keys()
            wanted = known if known is not None else min(unused, default=None)
        rank = free_rank(wanted, self.world_size, self.present)
        name = name or f"party{rank}"
        if self.rank_of(name) in self.present:
            raise MembershipError(f"a party named {name!r} is already connected")
        self.names = {r: other for r, other in self.names.items() if other != name} | {rank: name}
        self.present.add(rank)
        return name, rank

    def leave(self, rank: int) -> None:
        self.present.discard(rank)

    def describe(self, ranks: list[int]) -> str:
        return ", ".join(f"{self.names[r]} (rank {r})" if r in self.names else f"rank {r}" for r in ranks)

    def missing(self) -> list[int]:
        return [rank for rank in range(self.world_size) if rank not in self.present]
