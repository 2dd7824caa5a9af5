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
import pyarrow.compute as pc

from unpooled.protocol.errors import DataError, LimitError, PolicyError, UsageError
from unpooled.protocol.syntax import every, expression, quoted
from unpooled.protocol.views import SplitSide, View
from unpooled_worker.disk import storing
from unpooled_worker.pages import Page, Watch
from unpooled_worker.sources import Block, Column, Contents, Source
from unpooled_worker.sources.arrays import to_arrow, to_numpy
from unpooled_worker.sources.blocks import Decoder, arrow_type
from unpooled_worker.sources.model import Known
from unpooled_worker.sources.source import name_key
from unpooled_worker.sql import sandbox
from unpooled_worker.storage import partitions, passing
from unpooled_worker.storage.building import Emit, write_pages
from unpooled_worker.storage.by_person import in_whole_people
from unpooled_worker.storage.derived import DerivedShards, typed_table
from unpooled_worker.storage.scratch import scratch
from unpooled_worker.storage.shard import Shard

from .agreement import PERSON, Agreed
from .draws import draws, on_sides, page_people
from .row_keys import keyed_pages
from .schema import ALL_ZERO, VIEW
from .spellings import case_clash

MAX_COLUMNS = 5000
_PLAN_SECONDS = 30
_BATCH_VALUES = 2**19
_KEYABLE = ("integer", "long", "text", "float", "nothing")
_FROM_ID = "it is made from the person's id, which is never released"


def _own_columns(base: Agreed) -> dict[int, Column]:
    return dict(zip(base.agreement.columns.places[base.rank].tolist(), base.shard.table.columns, strict=True))


def _decoders(base: Agreed) -> dict[str, Decoder]:
    """Of the columns that SQL may name. One that the party lacks has no value, or 0 in a sparse file."""
    columns, table = base.agreement.columns, base.shard.table
    own = _own_columns(base)
    lacking = Column("", ALL_ZERO, "float" if table.open_ended else "nothing")
    return {
        name: Decoder(
            own.get(place, lacking), arrow_type(columns.holds[place], columns.digits.get(place, (0, 0)))
        )
        for place, name in enumerate(columns.names)
        if base.agreement.closed[place] in ("", PERSON)
    }


def computed(base: Agreed, expressions: list[str], watch: Watch) -> Any:
    """By expression and row, as doubles. Each is of one row alone, and from a model that was trained here."""
    named = {
        name_key(node["column_names"][-1])
        for sql in expressions
        for node in every(expression(sql, "the model"))
        if "column_names" in node
    }
    decoders = {name: decoder for name, decoder in _decoders(base).items() if name_key(name) in named}
    for name in named - {*map(name_key, decoders)}:
        raise DataError(f"the model needs the column {name!r}, which is not there or is closed")
    own = partitions.Input(base.shard.pages.folder, base.shard.bounds, decoders)
    sql = f"select {', '.join(f'({each})::double as c{at}' for at, each in enumerate(expressions))} from own"
    with storing(), scratch(base.shard.pages.folder) as work:
        parts = partitions.results(sql, {"own": base.shard}, {"own": own}, work, watch)
        batches = (batch for part in parts for batch in part.to_batches())
        found = [[to_numpy(pc.fill_null(its, np.nan)).copy() for its in batch.columns] for batch in batches]
    return np.hstack([np.zeros((len(expressions), 0)), *found])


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
    order: dict[str, Any] = {
        "dataset": next(iter(bases)),
        "sql": view.sql,
        "steps": steps,
        "counting": counting,
    }
    order["named"] = [named.model_dump() for named in view.named]
    # A query keeps people apart, so it does not matter at which step some are left out.
    order["sides"] = [step.split.model_dump() for step in view.steps if step.split]
    recipe = order, [(name, base.agreement.form) for name, base in bases.items()]
    shards = [base.shard for base in bases.values()]
    shard = derived.shard(shards, recipe, partial(_build, order, bases), watch)
    return replace(shard, source=Source(path=VIEW, person=shards[0].person and partitions.PERSON))


def _build(order: dict[str, Any], bases: dict[str, Agreed], folder: Path, watch: Watch) -> Page:
    first = bases[order["dataset"]].shard
    inputs = {
        name: partitions.Input(base.shard.pages.folder, base.shard.bounds, _decoders(base))
        for name, base in bases.items()
    }
    with ExitStack() as stack, storing():
        work = stack.enter_context(scratch(first.pages.folder))
        plan = _planned(order, bases, inputs, work, watch)
        plan |= {
            key: dict.fromkeys(map(tuple, plan[key]))
            for key in ("read", "used", "compared", "spelled", "capitalised")
        }
        _check(plan, bases, inputs, watch)
        for name, whole in inputs.items():
            needed = {c: decoder for c, decoder in whole.decoders.items() if (name, c) in plan["read"]}
            inputs[name] = replace(whole, decoders=needed)
        fill = partial(_fill, order, plan, bases, inputs, work, watch)
        manifest = write_pages(folder, first.pages.engine.threads, in_whole_people(fill))
    closed, clashes = dict[str, str](), list[str]()
    for name, copies, secret in plan["columns"]:
        closed |= {name: PERSON if copies else _FROM_ID} if secret else {}
        clashes += [name] * any(bases[d].place(c) in bases[d].agreement.clashes for d, c in copies)
    manifest.facts["derived"] = {"closed": closed, "clashes": clashes}
    return manifest


def _passing(
    order: dict[str, Any], plan: dict[str, Any], base: Agreed, whole: partitions.Input
) -> tuple[dict[str, Column], partitions.Input]:
    """The result's columns that can come straight from the dataset's pages, and what the query then needs."""
    columns = base.agreement.columns
    # A filter may leave few of a column's many labels, which are then coded anew.
    own = {
        columns.names[at]: c for at, c in _own_columns(base).items() if not c.many or at in columns.persons
    }
    passed = {name: copies[0][1] for name, copies, _ in plan["columns"] if len(copies) == 1}
    passed = {name: column for name, column in passed.items() if column in own}
    unused = [c for c in whole.decoders if c in own and (order["dataset"], c) not in plan["used"]]
    numbered = next((column for column in unused if passed.get(column) == column), None)
    if order["sql"] or base.shard.table.sparse or not numbered:
        return {}, whole
    kinds = dict.fromkeys(unused, pa.null()) | {numbered: pa.int64()}
    decoders = whole.decoders | {
        name: Decoder(Column("", 0, "nothing"), kind) for name, kind in kinds.items()
    }
    return {name: own[column] for name, column in passed.items()}, replace(
        whole, decoders=decoders, numbered=numbered
    )


def _fill(
    order: dict[str, Any],
    plan: dict[str, Any],
    bases: dict[str, Agreed],
    inputs: dict[str, partitions.Input],
    work: Path,
    watch: Watch,
    emit: Emit,
    known: Known,
) -> Contents:
    base, shards = bases[order["dataset"]], {name: each.shard for name, each in bases.items()}
    passed, own = _passing(order, plan, base, inputs[order["dataset"]])
    names = [name for name, _, _ in plan["columns"] if name not in passed] + [*filter(None, [own.numbered])]
    shift = passing.width_of(base.shard) if passed else 0
    page_values = base.shard.pages.engine.page_values * len(names) // (shift + len(names))

    def add(block: Block) -> None:
        emit(passing.with_passed(base.shard, block) if passed else block)

    table = typed_table(Source(path=VIEW), names, page_values, work, add, known)
    sql = f"select {', '.join(map(quoted, [*names, partitions.PERSON]))} from ({plan['sql']})"
    sides, named = [SplitSide(**side) for side in order["sides"]], bool(base.shard.person)
    if sides and not named:
        drawn = draws(base.shard.pages.map(keyed_pages(base.shard.table), page_people, watch=watch), False)
    for result in partitions.results(sql, shards, inputs | {order["dataset"]: own}, work, watch):
        if sides:
            people = _people(result)
            result = result.filter(
                to_arrow(on_sides(people.view(np.uint64) if named else drawn[people], sides))
            )
        for batch in _by_person(result):
            people = to_numpy(batch.column(len(names)))
            table.add(batch.select(range(len(names))), np.zeros(len(people), np.int64), people)
    contents = table.finish({})
    found = {
        name: replace(c, slot=c.slot + shift) for name, c in zip(names, contents.columns, strict=True)
    } | passed
    columns = [
        _inheriting(replace(found[name], name=name), copies, bases) for name, copies, _ in plan["columns"]
    ]
    return replace(contents, columns=columns)


def _people(result: pa.Table) -> Any:
    return np.concatenate([np.zeros(0, np.int64), *map(to_numpy, result.columns[-1].chunks)])


def _by_person(result: pa.Table) -> Iterator[pa.RecordBatch]:
    people = _people(result)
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
        text = re.sub("'[^']*'", "", text)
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
        if place in agreed.columns.respelled and (dataset, name) in plan["spelled"]:
            raise DataError(agreed.columns.faults[place])
        if place in agreed.folded and (dataset, name) in plan["capitalised"]:
            raise UsageError(f"the labels of {name!r} are merged in lower case; write them so in the view")
        if place in agreed.clashes and (dataset, name) in plan["compared"]:
            raise DataError(case_clash(name))
    if len(bases) > 1:
        _check_ids(bases)
    for why, keys in plan["needs"]:
        found = (([(bases[d].shard, inputs[d].decoders[c]) for d, c in key], nulls) for key, nulls in keys)
        if not any(partitions.is_key(columns, nulls, watch) for columns, nulls in found):
            names = ", ".join(sorted({repr(column) for key, _ in keys for _, column in key}))
            raise UsageError(f"{why}. Different people share values of {names}")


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
