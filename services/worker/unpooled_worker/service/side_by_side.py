"""Runs several of a study's analyses in shared rounds, with the results that they would have one by one.

An analysis's figures are rounded if its people are nearly those of an earlier one. That is seldom so. So each
first runs as if it were not, and one that turns out to be near an earlier one is run again.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from unpooled.exact.pool import Pool
from unpooled.protocol.replies import Reply
from unpooled_worker.disclosure.history import Earlier, History

Records = dict[str, Earlier]


class Computed(NamedTuple):
    reply: Reply
    history: History | None


def side_by_side(pool: Pool, count: int, compute: Callable[[int, str, Records], Computed]) -> list[Computed]:
    """`compute` takes an analysis's place, a name for this run of it, and what the earlier ones
    have released.
    """
    found, stale, earlier = dict[int, Computed](), [*range(count)], [Records()] * count

    def is_stale(at: int) -> bool:
        if not (history := found[at].history) or earlier[at].keys() == history.unsaved.keys():
            return False
        now, then = pool.together(partial(history.near, earlier[at]), partial(history.near, history.unsaved))
        return bool(now != then)

    for attempt in range(count):  # each settles the first that was stale
        runs = (partial(compute, at, f"-{at}-{attempt}", earlier[at]) for at in stale)
        found |= zip(stale, pool.together(*runs), strict=True)
        for at in range(1, count):
            earlier[at] = earlier[at - 1] | (history.added if (history := found[at - 1].history) else {})
        flags = pool.together(*(partial(is_stale, at) for at in range(count)))
        if not (stale := [at for at in range(count) if flags[at]]):
            break
    return [found[at] for at in range(count)]
