"""Lets several straight-line computations share their rounds.

They take turns in one thread, in a fixed order, so every party batches the same calls.
"""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from itertools import islice
from typing import Any

from greenlet import getcurrent, greenlet

Exchange = Callable[[list[Any]], list[Any]]  # one round, with an answer for each part


def in_one_round(exchange: Exchange, parts: list[Any]) -> list[Any]:
    """At once or, within `in_turns`, when the other computations have come as far."""
    own = getcurrent()
    if getattr(own, "exchanges", None) is None or exchange not in own.exchanges:
        return exchange(parts)
    assert own.parent
    return list(own.parent.switch(exchange, parts))


def in_turns(works: Sequence[Callable[[], Any]], exchanges: Sequence[Exchange]) -> list[Any]:
    """Each one's result. Of the `exchanges` that are waited for, the first goes first."""
    turns, results = [greenlet(work) for work in works], [None] * len(works)
    waiting: dict[int, tuple[Exchange, list[Any]]] = {}

    def resume(at: int, *answers: list[Any]) -> None:
        found = turns[at].switch(*answers)
        if turns[at].dead:
            results[at] = found
        else:
            waiting[at] = found

    try:
        for at, turn in enumerate(turns):
            turn.gr_context, turn.exchanges = copy_context(), exchanges
            resume(at)
        while waiting:
            exchange = min((its for its, _ in waiting.values()), key=exchanges.index)
            served = {at: waiting.pop(at)[1] for at in sorted(waiting) if waiting[at][0] == exchange}
            answers = iter(in_one_round(exchange, [part for parts in served.values() for part in parts]))
            for at, parts in served.items():
                resume(at, [*islice(answers, len(parts))])
        return results
    finally:
        for turn in turns:
            while turn:  # begun, and not ended
                turn.throw()
