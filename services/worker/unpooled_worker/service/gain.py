"""What a party gains by joining: the pooled model against one of its own rows. Only its own log is told."""

from dataclasses import replace
from typing import Any, cast

from unpooled.analyses.boost import Boost
from unpooled.analyses.evaluate import Evaluate, Evaluation
from unpooled.exact.pool import MaskedPool
from unpooled.protocol.errors import UnpooledError, UsageError
from unpooled.protocol.replies import Answered
from unpooled.protocol.requests import Request
from unpooled.scoring.scorers import Scorer, TreeScorer
from unpooled.transport.collectives import Array, BlockingGroup
from unpooled_worker.disclosure.release import ExactRelease
from unpooled_worker.tables.table import Table

from .kinds import analysis


class _GroupOfOne:
    rank, world_size = 0, 1

    def allreduce(self, array: Array) -> Array:
        return array

    def allgather(self, data: bytes) -> list[bytes]:
        return [data]


def _alone(table: Table, pool: MaskedPool) -> Table:
    agreed, rank, shard = table.agreed, table.pool.group.rank, table.shard
    columns = replace(
        agreed.columns, places=[agreed.columns.places[rank]], holders=agreed.columns.holders[[rank]]
    )
    own = replace(
        agreed,
        parties=[table.party],
        rows=shard.table.rows,
        people=shard.people,
        columns=columns,
        remembered={},
    )
    others = {name: _alone(other, pool) for name, other in table.others.items()}
    return replace(table, agreed=own, pool=pool, others=others, record=lambda *_, **__: None)


def _metrics(held_out: Table, model: Scorer | None) -> dict[str, Any]:
    if not model:
        raise UsageError("the model predicts nothing")
    request = Evaluate(model.id, thresholds=())
    reply = analysis(request.kind).compute(request, replace(held_out, model=model), ExactRelease())
    found = Evaluation(Answered([], [cast(Any, reply)]), request)
    return {"rows": found.rows} | found.metrics


def record_gain(request: Request[Any, Any], table: Table, pooled: Scorer | None) -> None:
    alone = _alone(table, MaskedPool(cast(BlockingGroup, _GroupOfOne()), "", None, table.party))
    held_out, found = alone.others[vars(request)["gain"]], dict[str, Any]()
    try:
        found["pooled"] = _metrics(held_out, pooled)
        if isinstance(request, Boost) and isinstance(pooled, TreeScorer):
            request = request.with_objective(pooled.objective)
        own = analysis(request.kind).compute(request, alone, ExactRelease())
        found["own"] = _metrics(held_out, request.scorer(own))
    except UnpooledError as error:  # which must not reach the others
        found["reason"] = f"with this party's rows alone, {error}"
    table.record("gain", **found)
