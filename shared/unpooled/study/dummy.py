"""Made-up rows that look like a dataset's overview and meet a study's expectations, column by column."""

import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tomli_w
from numpy.typing import NDArray

from unpooled.analyses.describe import described
from unpooled.analyses.outline import OutlineReply
from unpooled.protocol.figures import value_of
from unpooled.protocol.terms import as_label, written
from unpooled.protocol.types import DATED, LABELLED, ValueType, days_of

from .file import Expectation
from .plan import StudyPlan

USUAL_ROWS, MAX_VALUES = 1000, 5_000_000
LIKE_AN_ID = re.compile(r"(?i:(^|[\W_])(id|no|nr|number|key)$)|[a-z]I[dD]$")
_SHARES = np.arange(1, 20) / 20
_NUMBERS: tuple[ValueType, ...] = ("integer", "long", "decimal", "single", "float")
_TYPES: dict[str, tuple[ValueType, ...]] = {  # those that meet an expected type; the first is the usual one
    "number": ("float", *_NUMBERS),
    "integer": ("integer", "long"),
    "date": ("date",),
    "timestamp": ("timestamp", "date"),
}


def meets(holds: ValueType, expected: Expectation) -> bool:
    if holds == "nothing":
        return True
    values = [*(expected.range or ()), *map(as_label, expected.levels or ())]
    if holds in LABELLED:
        fits = not expected.range
    else:
        fits = all(_is_date(x) if holds in DATED else not isinstance(x, str) for x in values)
    return fits and (not expected.type or holds in _TYPES.get(expected.type, (expected.type,)))


def _is_date(value: object) -> bool:
    with suppress(ValueError):
        return isinstance(value, str) and days_of(value) is not None
    return False


class Dummy:
    def __init__(self, replies: list[OutlineReply], plan: StudyPlan, dataset: str) -> None:
        self.outline, self._plan, self._dataset = replies[0], plan, dataset
        overviews = [reply.overview for reply in replies if reply.overview]
        self._levels = {name: found for each in overviews for name, found in each.levels.items()}
        plain = [each.model_copy(update={"levels": {}}) for each in overviews]
        self._figures = {name: c for each in plain for name, c in described(each, 0, dates=False).items()}
        sizes = overviews[0].sizes(0) if overviews else {}
        rows = value_of(sizes.get("rows")) or USUAL_ROWS
        self.rows = min(rows, MAX_VALUES // len(self.outline.holds))
        self.people = max(min(value_of(sizes.get("people")) or rows, rows) * self.rows // rows, 1)

    def table(self) -> tuple[pa.Table, NDArray[np.int64]]:
        """Also each row's person. Every dataset has the same people, so that they join."""
        turn, person = np.divmod(np.arange(self.rows), self.people)
        columns = {
            name: pa.array(person + 1)
            if name == self.outline.person
            else self._column(name, holds, person, turn)
            for name, holds in self.outline.holds.items()
            if name not in self.outline.closed
        }
        return pa.table(columns), person

    def save(self, folder: Path, parties: int) -> list[Path]:
        """A source's TOML file for each party."""
        folder.mkdir()
        (table, person), paths = self.table(), [folder / f"{party}.toml" for party in range(parties)]
        stated = {"person": self.outline.person} if self.outline.person else {}
        by_columns = self.outline.split != "rows" and table.num_columns >= parties
        stated |= {"split": "columns"} if by_columns else {}
        for party, path in enumerate(paths):
            own = (
                table.select(range(party, table.num_columns, parties))
                if by_columns
                else table.filter(person % parties == party)
            )
            with pa.ipc.new_file(path.with_suffix(".arrow"), own.schema) as file:
                file.write_table(own)
            path.write_text(tomli_w.dumps({"path": f"{party}.arrow"} | stated), "utf-8")
        return paths

    def _column(self, name: str, holds: ValueType, person: NDArray[Any], turn: NDArray[Any]) -> pa.Array:
        chance = np.random.default_rng([zlib.crc32(name.encode()), self.rows])
        expected, figures = self._plan.expectation(self._dataset, name), self._figures.get(name, {})
        expected = expected if expected and meets(holds, expected) else Expectation()
        if holds == "nothing":
            holds = _TYPES.get(expected.type or "number", (expected.type,))[0]  # type: ignore[assignment]
        labels, weights = self._labels(name, holds, expected)
        if labels:
            values = np.array(labels)[chance.choice(len(labels), self.rows, p=weights / weights.sum())]
        elif LIKE_AN_ID.search(name) and not expected.range:
            values = (person + 1) * 10_000 + turn  # so that it joins, and belongs to one person
        elif holds in LABELLED:
            values = np.char.mod("%d" if holds == "long" else "made-up %d", chance.integers(1, 4, self.rows))
        else:
            values = np.interp(chance.random(self.rows), *self._quantiles(figures, holds, expected))
        count, missing = (figures.get(key) for key in ("count", "missing"))
        gaps = chance.random(self.rows) < ((missing or 0) / ((count or 0) + missing) if missing else 0)
        return _typed(values, holds, gaps)

    def _labels(self, name: str, holds: ValueType, expected: Expectation) -> tuple[list[str], NDArray[Any]]:
        """Those of the overview in their shares, and those that are only expected as if they were rare."""
        found = self._levels.get(name)
        whole = found and (holds in LABELLED or not found.unlisted or len(found.labels) <= 10)
        counts = (
            {written(label): value_of(n) or 1 for label, n in found.of_part(0).items()}
            if found and whole
            else {}
        )
        if holds not in LABELLED and sum(counts.values()) < 0.9 * (
            self._figures.get(name, {}).get("count") or 0
        ):
            counts = {}
        stated = [written(as_label(level)) for level in expected.levels or ()]
        # Where the overview cannot tell a misspelt label from a rare one, take the analyst's word.
        if not stated and (not found or found.unlisted) and (holds == "text" or not self._figures):
            stated = [*map(written, self._plan.implied_levels(name))]
            stated += ["made-up 1"] * (holds == "text" and len({*stated, *counts}) == 1)
        stated = stated if holds != "truth" or stated else ["false", "true"]
        counts = dict.fromkeys(stated, max(sum(counts.values()) // 20, 1)) | counts
        return [*counts], np.array([*counts.values()], float)

    def _quantiles(self, figures: dict[str, Any], holds: ValueType, expected: Expectation) -> tuple[Any, Any]:
        known = [
            (share, value) for share in _SHARES.tolist() if (value := figures.get(repr(share))) is not None
        ]
        ends = expected.range and [days_of(end) if isinstance(end, str) else end for end in expected.range]
        if len(known) < 2:
            return (0, 1), ends or ((18_000, 19_000) if holds in DATED else (0, 100))
        shares, values = np.array(known).T
        values, step = np.sort(values), np.ptp(values) / len(values) or 9
        low = max(values[0] - step, 0) if values[0] >= 0 else values[0] - step
        return [0, *shares, 1], np.clip([low, *values, values[-1] + step], *(ends or (None, None)))


def _typed(values: NDArray[Any], holds: ValueType, gaps: NDArray[np.bool_]) -> pa.Array:
    if holds == "text":
        return pa.array(values.astype(str), mask=gaps)
    if holds == "truth":
        return pa.array(np.isin(values.astype(str), ["true", "1"]), mask=gaps)
    if holds in DATED and values.dtype.kind == "U":
        values = np.array([*map(days_of, values.tolist())])
    numbers = values.astype(float)
    unit = {"date": ("M8[D]", 1), "timestamp": ("M8[s]", 86400), "duration": ("m8[s]", 1)}.get(holds)
    if unit or holds in ("integer", "long"):
        form, size = unit or ("i8", 1)
        return pa.array(np.rint(numbers * size).astype(np.int64).astype(form), mask=gaps)
    return pa.array(numbers, mask=gaps)
