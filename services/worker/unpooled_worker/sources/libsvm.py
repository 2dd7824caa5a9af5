"""LIBSVM: a label, perhaps a query id, then `index:value` for each entry that is not 0."""

import re
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unpooled.protocol.errors import DataError
from unpooled_worker.disk import Spill

from . import tokens
from .arrays import Floats, Integers, Mask, labels_of, to_arrow, to_numpy, where, words_of
from .codes import Codebook
from .job import MAX_SPARSE_COLUMNS, Job, state
from .model import Contents
from .naming import column_names, distinct
from .notation import among, is_number, missing_markers
from .source import Source, name_key
from .sparse import SparseTable
from .streams import body

_LABEL, _QID, _INDEX_0 = 0, 1, 2  # slots
_PAIRS = re.compile(r"\s*(?P<label>[^\s:;]*)(?:(?:^|\s+)(?:qid|\d+):[^\s:,;]+)+\s*")
_TIME = re.compile(r"(?<!\S)[012]?\d:[0-5]\d(?::[0-5]\d)?(?!\S)")


def _sample(head: list[str]) -> list[str]:
    return [text for line in head[:1000] if (text := line.partition("#")[0][:2000].strip())]


def looks_like_libsvm(job: Job, head: list[str]) -> bool:
    lines = [" ".join(line.split()[:4]) for line in _sample(head) if not is_number(line)]
    found = [pairs for line in lines if (pairs := _PAIRS.fullmatch(line))]
    if 2 * len(found) < len(lines) or not any(all(map(is_number, p["label"].split(","))) for p in found):
        return False
    if any(":" in _TIME.sub("", line) for line in _sample(head) if not line[0].isalpha()):
        return True
    if _PAIRS.fullmatch(lines[0]) and not {".csv", ".tsv"} & {*map(str.lower, job.path.suffixes)}:
        fix = state('format = "libsvm" or format = "csv"')
        raise job.error(f"its cells may be LIBSVM's pairs or times of day; {fix}")
    return False


class LibsvmReader:
    def __init__(self, source: Source, table: SparseTable) -> None:
        self._source = source
        self._table = table
        self._job: Job | None = None
        self._labels: Codebook | None = None
        self._has_qid: bool | None = None
        self._base = 1 if source.index_base is None else source.index_base
        self._highest = -1

    def read(self, job: Job, head: list[str]) -> None:
        source, stated = self._source, self._table.stated
        if self._job is None:
            self._job = job
            lists = any(re.match(r"\d+,\d[\d,]*(\s|$)", line) for line in _sample(head))
            if stated.is_text("label") or (lists and stated.declared("label") != "scale"):
                job.note("labels", "read as text")
                self._labels = Codebook(Spill(job.scratch))
            self._table.apply_statements(job, self._mentioned(job))
        with closing(body(job, (source.skip_lines or 0) + 1)) as runs:
            for run in runs:
                texts, lines = tokens.content(run, "#")
                if len(lines):
                    self._add(job, texts, lines)

    def finish(self, notes: dict[str, str]) -> Contents:
        table, names = self._table, self._source.names
        table.flush()
        columns = [table.column("label", _LABEL, False), table.column("qid", _QID, False)][
            : 1 + bool(self._has_qid)
        ]
        if self._labels:
            columns[0] = replace(columns[0], holds="text", labels=self._labels.labels, many=self._labels.full)
        features = names or [f"c{index}" for index in range(self._base, self._highest + 1)]
        columns += [
            table.column(name.strip(), slot, not names)
            for slot, name in enumerate(features, _INDEX_0 + self._base)
        ]
        notes["first index"] = str(self._base)
        kept = [column for column in columns if table.stated.keeps(column.name)]
        return Contents(table.rows, kept, sparse=True, open_ended=not names, notes=notes)

    def _mentioned(self, job: Job) -> dict[int, str]:
        """The columns that the source's statements may mean, by slot."""
        source = self._source
        names = {_LABEL: "label", _QID: "qid"}
        if source.names:
            if {"label", "qid"} & set(map(name_key, source.names)):
                raise job.error("in LIBSVM, names lists the indexed columns only, not label or qid")
            names |= dict(
                enumerate(distinct(job, column_names(job, None, len(source.names))), _INDEX_0 + self._base)
            )
        else:
            for name in map(name_key, [*source.types, *source.leave_out, *source.column_missing]):
                if re.fullmatch(r"c(0|[1-9][0-9]{0,8})", name):
                    names[_INDEX_0 + int(name[1:])] = name
        self._table.stated.check(job, names.values())
        return names

    def _name(self, slot: int) -> str:
        if slot < _INDEX_0:
            return ["label", "qid"][slot]
        names = self._source.names
        return names[slot - _INDEX_0 - self._base] if names else f"c{slot - _INDEX_0}"

    def _add(self, job: Job, texts: pa.Array, lines: Integers) -> None:
        words, counts = words_of(texts)
        rows = np.repeat(np.arange(len(lines)), counts)
        firsts = np.cumsum(counts) - counts

        def refuse(at: int, cause: str, column: str = "") -> DataError:
            return job.error(cause, lines[rows[at]], column, f"the entry is {words[at].as_py()!r}")

        halves = pc.split_pattern(words, ":", max_splits=1)
        bounds, parts = to_numpy(halves.offsets), halves.flatten()
        is_pair = np.diff(bounds) == 2
        is_qid = to_numpy(pc.starts_with(words, "qid:"))
        stray = ~is_pair
        stray[firsts] = False
        if stray.any():
            raise refuse(int(stray.argmax()), "an entry is not index:value; correct it")
        indexed = np.flatnonzero(is_pair & ~is_qid)
        slots = np.where(is_qid, _QID, _LABEL)
        slots[indexed] = _INDEX_0 + tokens.indices(
            parts.take(to_arrow(bounds[indexed])),
            lambda at: refuse(indexed[at], "an index is not a whole number from 0; correct it"),
        )
        for fault, cause in self._faults(rows, slots):
            if fault.any():
                raise refuse(int(fault.argmax()), cause)
        self._highest = max(self._highest, int(slots.max()) - _INDEX_0)
        self._base = 0 if (slots == _INDEX_0).any() else self._base

        kept = self._table.keeps(slots)
        is_text = kept & (slots == _LABEL) & (self._labels is not None)
        numeric = np.flatnonzero(kept & ~is_text)

        def refuse_word(at: int) -> DataError:
            slot = int(slots[numeric[at]])
            fix = state('the column\'s type as "text"' if slot == _LABEL else "it as missing")
            return refuse(numeric[at], f"a word among numbers; correct it, or {fix}", self._name(slot))

        values = np.zeros(len(words))
        read = tokens.values(self._source, parts.take(to_arrow(bounds[numeric + 1] - 1)), refuse_word)
        values[numeric] = self._table.mark_missing(slots[numeric], read)
        if self._labels:
            values[is_text] = self._codes(self._labels, where(words, is_text))
        if self._table.stated.keeps("label") and len(bare := firsts[is_pair[firsts]]):
            # A row without a label has a missing one, not 0.
            rows, slots = np.insert(rows, bare, rows[bare]), np.insert(slots, bare, _LABEL)
            values = np.insert(values, bare, np.nan)
        self._table.add(len(lines), rows, slots, values)

    def _faults(self, rows: Integers, slots: Integers) -> list[tuple[Mask, str]]:
        """For each rule of the format, the entries that break it."""
        source = self._source
        has_qid = np.zeros(rows[-1] + 1, np.bool_)
        has_qid[rows[slots == _QID]] = True
        if self._has_qid is None:
            self._has_qid = bool(has_qid[0])
        unordered = np.concatenate([[False], (np.diff(slots) <= 0) & (np.diff(rows) == 0)])
        faults = [
            (unordered, "the indices do not ascend; sort each line's entries, and give each index once"),
            ((has_qid != self._has_qid)[rows], "some lines have a qid and others have none; give it on all"),
            (
                slots > _INDEX_0 + MAX_SPARSE_COLUMNS,
                f"an index is past the limit of {MAX_SPARSE_COLUMNS:,}",
            ),
        ]
        if self._base == 1 and (source.index_base == 1 or source.names):
            faults.append((slots == _INDEX_0, f"an index is 0; {state('index_base = 0')}"))
        if source.names:
            past = slots >= _INDEX_0 + self._base + len(source.names)
            faults.append((past, f"an index is past the {len(source.names):,} columns that names lists"))
        return faults

    def _codes(self, labels: Codebook, words: pa.Array) -> Floats:
        markers = [*missing_markers(self._source), *self._table.stated.missing("label")]
        encoded = words.dictionary_encode()
        places = to_numpy(encoded.indices)
        return labels.encode(
            labels_of(encoded.dictionary), places, ~among(encoded.dictionary, markers)[places]
        )
