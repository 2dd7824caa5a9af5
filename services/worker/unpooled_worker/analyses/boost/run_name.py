"""What tells one run's checkpoints from another's. These texts are part of the checkpoints' format 1."""

import json
from typing import Any

from pydantic_core import to_json

from unpooled.analyses.boost import Boost
from unpooled_worker.tables.table import Limits, Table

_FIRST = ("columns", "label", "nominal", "validation", "eval_metric")
# Later parameters count only where they are set.
_ADDED = dict.fromkeys(["weights", "base_margin", "start", "folds", "gain"]) | {
    "subsample": 1,
    "monotone_constraints": {},
    "interaction_constraints": (),
    "search": {},
}
_NO_RULES = (
    '{"min_rows":0,"min_parties":1,"min_count":0,"tail_rows":0,"max_levels":100000,"dominance":1.0,'
    '"quantile_step":0,"per_row":true,"per_party":true,"min_incomplete":0,"rows_per_parameter":0,"bins":null,'
    '"boosting":true}'
)


def run_name(request: Boost, table: Table) -> list[str]:
    given: dict[str, Any] = request.parameters()
    later = {name: given.pop(name) for name in ("where", "waive")}
    given["label"] = request.term.column if request.term.is_plain else given["label"]
    given = {name: value for name, value in given.items() if value != _ADDED.get(name, ...)}
    asked = {"kind": request.kind, "dataset": table.name} | {name: given.pop(name) for name in _FIRST} | given
    asked |= {"start": table.model.id} if table.model else {}
    if table.limits == Limits() and not later["where"]:
        return [to_json(asked).decode(), _NO_RULES]
    return [to_json(asked).decode(), json.dumps([later, vars(table.limits)])]
