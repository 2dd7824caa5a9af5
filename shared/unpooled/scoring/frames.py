"""Reads what a model needs from a data frame of the analyst's own."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import duckdb
lazy import pyarrow

from unpooled.protocol.errors import UsageError
from unpooled.protocol.syntax import literal, quoted
from unpooled.protocol.terms import Label


def as_number(column: str) -> str:
    """A date counts in days since 1970, and a duration in seconds."""
    moment, span = (f"epoch(try_cast({column}::text as {kind}))" for kind in ("timestamp", "interval"))
    return f"coalesce(try_cast({column} as double), {moment} / 86400, {span})"


def checked_number(name: str) -> str:
    """Words among numbers are a fault, and no missing value."""
    column, fault = quoted(name), literal(f"the column {name} must hold numbers")
    return f"coalesce({as_number(column)}, case when trim({column}::text) <> '' then error({fault}) end)"


def place_among(column: str, labels: Sequence[Label]) -> str:
    """From 1; NULL for any other value. Letter case counts only where it tells two labels apart."""
    if not any(isinstance(label, str) for label in labels):
        return f"list_position([{', '.join(map(literal, labels))}]::double[], try_cast({column} as double))"
    text, words = f"trim({column}::text)", [*map(str, labels)]
    if {*words} <= {"false", "true"}:
        text = f"try_cast({column} as boolean)::text"
    elif len({word.lower() for word in words}) == len(words):
        text, words = f"lower({text})", [word.lower() for word in words]
    return f"list_position([{', '.join(map(literal, words))}], {text})"


def _selected(frame: Any, expressions: Sequence[str]) -> NDArray[np.float64]:
    # A model's file may come from anyone, so its SQL reaches nothing but the frame.
    with duckdb.connect(config={"enable_external_access": False, "lock_configuration": True}) as connection:
        try:
            connection.register("frame", frame)
            columns = ", ".join(f"({sql})::double as c{at}" for at, sql in enumerate(expressions))
            found = connection.execute(f"select {columns} from frame").fetchnumpy()
        except duckdb.Error as error:
            told = str(error).partition("Error: ")[2].splitlines()[0]
            told = re.sub('Referenced column (".*") not found.*', r"the rows lack the column \1", told)
            raise UsageError(
                f"predict: {'expected a data frame' if 'replacement scans' in str(error) else told}"
            ) from None
    return np.array([np.ma.filled(column, np.nan) for column in found.values()])


def numbers(frame: Any, sql: str) -> NDArray[np.float64]:
    return np.asarray(_selected(frame, [sql])[0])


def coded(
    frame: Any, names: Sequence[str], categories: Mapping[str, Sequence[Label]], places: Sequence[int] | None
) -> NDArray[np.float64]:
    """By column and row. An array has the columns in order, or at their `places` if it is wider."""
    if isinstance(frame, np.ndarray):
        places = places if places and frame.shape[-1] > max(places) else range(len(names))
        if frame.ndim != 2 or (frame.shape[1] != len(names) and isinstance(places, range)):
            raise UsageError(f"predict: expected a data frame, or an array with {len(names)} columns")
        frame = pyarrow.table({name: frame[:, at] for name, at in zip(names, places, strict=False)})
    read = [
        f"{place_among(quoted(name), categories[name])} - 1" if name in categories else checked_number(name)
        for name in names
    ]
    return _selected(frame, read)
