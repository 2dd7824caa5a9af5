"""A view of a party's datasets, as a shard of its own."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from unpooled.protocol.errors import DataError, LimitError, PolicyError, UsageError
from unpooled.protocol.views import View
from unpooled_worker.pages import Page, Watch
from unpooled_worker.sources import Column, Contents, Source
from unpooled_worker.sources.arrays import to_arrow, to_numpy
from unpooled_worker.sources.blocks import Decoder, arrow_type
from unpooled_worker.sources.model import Known
from unpooled_worker.sources.source import name_key
from unpooled_worker.sql import sandbox
from unpooled_worker.storage import partitions
from unpooled_worker.storage.building import Emit, write_pages
from unpooled_worker.storage.by_person import in_whole_people
from unpooled_worker.storage.derived import DerivedShards, typed_table
from unpooled_worker.storage.scratch import scratch
from unpooled_worker.storage.shard import Shard, storing

from .agreement import PERSON, Agreed
from .schema import ALL_ZERO, VIEW
from .spellings import case_clash

MAX_COLUMNS = 5000
_PLAN_SECONDS = 30
_BATCH_VALUES = 2**19
_KEYABLE = ("integer", "long", "text", "float", "nothing")
_FROM_ID = "it is made from the person's id, which is never released"


def _decoders(base: Agreed) -> dict[str, Decoder]:
    """Of the columns that SQL may name. One that the party lacks has no value, or 0 in a sparse file."""
    columns, table = base.agreement.columns, base.shard.table
    own = dict(zip(columns.places[base.rank].tolist(), table.columns, strict=True))
    lacking = Column("", ALL_ZERO, "float" if table.open_ended else "nothing")
    return {
        name: Decoder(
            own.get(place, lacking), arrow_type(columns.holds[place], columns.digits.get(place, (0, 0)))
        )
        for place, name in enumerate(columns.names)
        if base.agreement.closed[place] in ("", PERSON)
    }


def view_shard(
    view: View, bases: dict[str, Agreed], derived: DerivedShards, watch: Watch, counting: bool = False
) -> Shard:
    """The dataset that is asked comes first. With `counting`, the view has only its rows and people."""
    for name, base in bases.items():
        if base.agreement.split != "rows":
            raise UsageError(f"a view needs data that is split by rows, and {name!r} is not")
        if len(base.agreement.columns.names) > MAX_COLUMNS:
            raise LimitError(f"{name!r} has more columns than a view's limit of {MAX_COLUMNS:,}; use `where`")
    steps = [step.model_dump(include={"sql", "column"}) for step in view.steps]
    order = {"dataset": next(iter(bases)), "sql": view.sql, "steps": steps, "counting": counting}
    recipe = order, [(name, base.agreement.form) for name, base in bases.items()]
    shards = [base.shard for base in bases.values()]
    shard = derived.shard(shards, recipe, partial(_build, order, bases), watch)
    # Its rows are the datasets' people's, and letter case that they keep apart stays so.
    return replace(
        shard,
        source=Source(
            path=VIEW, person=shards[0].person and partitions.PERSON, letter_case=shards[0].source.letter_case
        ),
    )


def closed_in(shard: Shard) -> dict[str, str]:
    """A view's columns that are never released, and why."""
    return {name: reason for name, reason in shard.facts.items() if reason}


def _build(order: dict[str, Any], bases: dict[str, Agreed], folder: Path, watch: Watch) -> Page:
    shards = {name: base.shard for name, base in bases.items()}
    first = next(iter(shards.values()))
    inputs = {
        n: partitions.Input(b.shard.pages.folder, b.shard.bounds, _decoders(b)) for n, b in bases.items()
    }
    with ExitStack() as stack, storing():
        work = stack.enter_context(scratch(first.pages.folder))
        plan = _planned(order, bases, inputs, work, watch)
        _check(plan, bases, inputs, watch)
        read = {*map(tuple, plan["read"])}
        inputs = {
            name: replace(whole, decoders={c: d for c, d in whole.decoders.items() if (name, c) in read})
            for name, whole in inputs.items()
        }
        names = [name for name, _, _ in plan["columns"]]

        def fill(emit: Emit, known: Known) -> Contents:
            table = typed_table(Source(path=VIEW), names, first.pages.engine.page_values, emit, known)
            for result in partitions.results(plan["sql"], shards, inputs, work, watch):
                for batch in _by_person(result):
                    people = to_numpy(batch.column(len(names)))
                    table.add(batch.select(range(len(names))), np.zeros(len(people), np.int64), people)
            contents = table.finish({})
            columns = [
                _inheriting(c, copies, bases)
                for c, (_, copies, _) in zip(contents.columns, plan["columns"], strict=True)
            ]
            return replace(contents, columns=columns)

        manifest = write_pages(folder, first.pages.engine.threads, in_whole_people(fill))
    manifest.facts["derived"] = {
        name: secret and (PERSON if copies else _FROM_ID) for name, copies, secret in plan["columns"]
    }
    return manifest


def _by_person(result: pa.Table) -> Iterator[pa.RecordBatch]:
    people = np.concatenate([np.zeros(0, np.int64), *map(to_numpy, result.columns[-1].chunks)])
    step = max(_BATCH_VALUES // result.num_columns, 128)
    if (people[1:] >= people[:-1]).all():
        yield from result.to_batches(step)
        return
    order, whole = np.argsort(people, kind="stable"), result.combine_chunks()
    for start in range(0, len(order), step):
        yield from whole.take(to_arrow(order[start : start + step])).to_batches()


def _planned(
    order: dict[str, Any],
    bases: dict[str, Agreed],
    inputs: dict[str, partitions.Input],
    work: Path,
    watch: Watch,
) -> dict[str, Any]:
    tables, ids, keyable = {}, [], []
    for at, (name, base) in enumerate(bases.items()):
        tables[name] = str(work / f"schema{at}")
        inputs[name].write(Path(tables[name]))
        columns = base.agreement.columns
        if base.shard.person:
            ids.append((name, columns.names[base.place(base.shard.person)]))
            keyable += [
                (name, c) for c, holds in zip(columns.names, columns.holds, strict=True) if holds in _KEYABLE
            ]
    secret = [
        (n, b.agreement.columns.names[at]) for n, b in bases.items() for at in b.agreement.columns.persons
    ]
    order = order | {"tables": tables, "ids": ids, "keyable": keyable + ids, "secret": secret}
    memory = partitions.memory_of(next(iter(bases.values())).shard)
    try:
        return sandbox.ask(order, memory, _PLAN_SECONDS, lambda: watch("planning the view", None))
    except sandbox.TooLarge:
        raise LimitError("planning the view needs more memory than FEDERATED_MEMORY_LIMIT allows") from None
    except UsageError as error:
        # To SQL, a closed column is not there, and one that has words among its numbers is text.
        text = name_key(" ".join([order["sql"] or "", *(step["sql"] for step in order["steps"])]))
        for agreed in (base.agreement for base in bases.values()):
            for place, name in enumerate(agreed.columns.names):
                if re.search(rf"(?<!\w){re.escape(name_key(name))}(?!\w)", text):
                    if agreed.closed[place] not in ("", PERSON):
                        raise PolicyError(
                            f"{name!r}: {agreed.closed[place]}; leave it out of the view"
                        ) from None
                    if place in agreed.columns.faults and "VARCHAR" in str(error):
                        raise DataError(agreed.columns.faults[place]) from None
        raise


def _check(
    plan: dict[str, Any], bases: dict[str, Agreed], inputs: dict[str, partitions.Input], watch: Watch
) -> None:
    for dataset, name in plan["used"]:
        agreed, place = bases[dataset].agreement, bases[dataset].place(name)
        if place in agreed.columns.faults and agreed.columns.holds[place] != "text":
            raise DataError(agreed.columns.faults[place])
        if place in agreed.clashes and [dataset, name] in plan["compared"]:
            raise DataError(case_clash(name))
    if len(bases) > 1:
        _check_ids(bases)
    for why, keys in plan["needs"]:
        found = (([(bases[d].shard, inputs[d].decoders[c]) for d, c in key], nulls) for key, nulls in keys)
        if not any(partitions.is_key(columns, nulls, watch) for columns, nulls in found):
            raise UsageError(why)


def _check_ids(bases: dict[str, Agreed]) -> None:
    """SQL would take 007 for 7, but they would be two people."""
    padded, numeric = [], []
    for name, base in bases.items():
        if not (person := base.shard.person):
            raise UsageError(
                f"a view of several datasets needs `person` in the source of each, and {name!r} has none"
            )
        column = next(c for c in base.shard.table.columns if name_key(c.name) == name_key(person))
        padded += [name] * any(re.fullmatch(r"0\d+", label) for label in column.labels or ())
        numeric += [name] * (column.holds not in ("text", "nothing"))
    if padded and numeric:
        raise DataError(
            f"the person's id has leading zeros in {padded[0]!r} but is a number in {numeric[0]!r}; "
            "give it one form with `types` or a `query` in their TOML files"
        )


def _inheriting(column: Column, copies: list[list[str]], bases: dict[str, Agreed]) -> Column:
    """A column that the view passes on keeps what is stated of it, and its fault."""
    column = replace(
        column, fits=() if column.holds == "text" else column.fits, numerals=column.numerals and "other"
    )
    for dataset, name in copies:
        columns, place = bases[dataset].agreement.columns, bases[dataset].place(name)
        if place in columns.faults:
            return replace(column, holds="nothing", labels=None, fault=columns.faults[place])
        if columns.holds[place] == column.holds or column.holds == "nothing":
            kind = columns.types[place]
            column = replace(column, declared=kind if kind == "nominal" or kind == "ordinal" else None)
    return column
