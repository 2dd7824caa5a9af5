"""A study tried on one party's rows alone, by a federation of that one party. Nothing of it leaves."""

import math
import tempfile
from collections.abc import Mapping
from typing import Any

from unpooled.analyses.describe import described
from unpooled.analyses.summaries import Summaries
from unpooled.client.dataset import Dataset
from unpooled.client.federation import Federation
from unpooled.client.local import local
from unpooled.protocol.errors import UnpooledError
from unpooled.protocol.syntax import literal, quoted
from unpooled.protocol.terms import as_label, written
from unpooled.protocol.types import DATED, LABELLED, date_text, days_of
from unpooled.render.document import Alert, Block
from unpooled.render.grid import Grid, number
from unpooled.study.dummy import LIKE_AN_ID, meets
from unpooled.study.file import Expectation
from unpooled.study.plan import StudyPlan
from unpooled.study.wording import expected_words, named_columns, uses_every_column
from unpooled_worker.disclosure.overview import Overview
from unpooled_worker.disclosure.state import PartyState

_COMMON = 0.2  # of a party's rows, for a level that the overview lacks


async def previewed(plan: StudyPlan, state: PartyState, served: Mapping[str, Any]) -> list[Block]:
    used = {
        name: [own["path"]] for name, own in served.items() if name.lower() in map(str.lower, plan.datasets)
    }
    settings = {key: value for key, value in next(iter(served.values())).items() if key != "path"}
    with tempfile.TemporaryDirectory(prefix="unpooled-") as cache:
        async with local(used, policy="open", cache_dir=cache, dask_scheduler="", **settings) as federation:
            return await _tried(plan, state, federation, [*used])


async def _tried(
    plan: StudyPlan, state: PartyState, federation: Federation, datasets: list[str]
) -> list[Block]:
    blocks: list[Block] = [
        "These figures are of today's data, are exact, and are for this party alone. Do not pass them on."
    ]
    for name in datasets:
        try:
            data = await federation.dataset(name)
            blocks += await _unmet(plan, name, data) + await _unlike(plan, data, state)
        except UnpooledError as error:
            blocks.append(Alert(f"{name} cannot be read: {error}"))
    for name, table in plan.tables.items():
        if table.models:
            blocks.append(f"The table {name} needs a pooled model, so it has no preview.")
            continue
        try:
            grid = (
                await (data := Dataset(federation, table.dataset, table.view)).flow(from_dataset=True)
            ).as_grid()
            blocks.append(Grid(grid.heads, grid.rows, f"The table {name}"))
            blocks += await _unmet(plan, name, data, plan.made_columns)
        except UnpooledError as error:
            blocks.append(Alert(f"The table {name} fails here: {error}"))
    return blocks


def _outside(column: str, expected: Expectation) -> str:
    name, tests = quoted(column), []
    if expected.range:
        tests.append(f"{name} not between {' and '.join(map(literal, expected.range))}")
    if expected.levels:
        tests.append(f"{name} not in ({', '.join(literal(as_label(level)) for level in expected.levels)})")
    return " or ".join(tests)


async def _unmet(plan: StudyPlan, name: str, data: Dataset, only: set[str] | None = None) -> list[Block]:
    schema, checked, faults = await data.schema(), False, list[Block]()
    for column, holds in schema.holds.items():
        if not (expected := plan.expectation(name, column)) or (only is not None and column not in only):
            continue
        checked, wanted = True, expected_words(expected)
        if not meets(holds, expected):
            faults.append(Alert(f"{name}.{column} holds {holds}, but the study expects: {wanted}."))
        elif (test := _outside(column, expected)) and (count := (await data.filter(test).schema()).rows):
            faults.append(Alert(f"{name}.{column}: {count:,} of {schema.rows:,} cells are not: {wanted}."))
    return faults or [f"{name} meets the study's expectations."] * checked


async def _unlike(plan: StudyPlan, data: Dataset, state: PartyState) -> list[Block]:
    """The columns that are far from the pooled overview, as those in another unit are."""
    if not (path := state.overview_path(name := data.name)).exists():
        return [f"{name} has no pooled overview to compare with. A rehearsal makes one."]
    stored = Summaries.unpack(memoryview(Overview.read(path.read_bytes()).packed))
    pooled = described(stored.model_copy(update={"levels": {}}), 0, dates=False)
    schema, named = await data.schema(), {column.casefold() for column in named_columns(plan)}
    used = [c for c in schema.columns if c in pooled and (c.casefold() in named or uses_every_column(plan))]
    used = [
        c
        for c in used
        if schema.columns[c] != "person" and c not in schema.faults and not LIKE_AN_ID.search(c)
    ]
    own: Any = await data.describe(columns=used) if used else {}
    found: list[Block] = []
    for column in used:
        here, holds = own[column], schema.holds[column]
        if holds in LABELLED and (levels := stored.levels.get(column)) and levels.labels:
            common = {str(x) for x, n in (here.get("levels") or {}).items() if n > _COMMON * here["count"]}
            if odd := ", ".join(sorted(common - {*map(written, levels.labels)})):
                found.append(Alert(f"{name}.{column}: {odd} is common here, and is not in the overview."))
        elif here.get("std") and (there := pooled[column].get("mean")) is not None:
            mean = days_of(here["mean"]) if isinstance(here["mean"], str) else here["mean"]
            # One party in another unit moves the pooled mean away from all the others, but not the median.
            gap = min(abs(mean - there), abs(mean - (pooled[column].get("0.5") or there)))
            if gap > here["std"] * (1 + 3 / math.sqrt(here["count"])):
                means = (date_text(x // 1) if holds in DATED else number(x, 4) for x in (mean, there))
                sides = "{} here, and {} in the pooled overview".format(*means)
                found.append(Alert(f"The mean of {name}.{column} is {sides}. Is its unit the same?"))
    return found or [f"No column of {name} that the study uses is far from the pooled overview."]
