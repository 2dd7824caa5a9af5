"""Reads a source into plain lists, holding the reader to the contract of blocks on the way."""

import json

import numpy as np
import openpyxl
import pytest

from unpooled.protocol.errors import DataError
from unpooled.protocol.types import DATED, date_text
from unpooled_worker.sources import Source, read, until_sure


class Loaded:
    def __init__(self, path, split="rows", block_values=1000, threads=1, **settings):
        source = Source.at(describe(path, **settings) if settings else path, split)

        def attempt(known):
            self.blocks = []
            return read(source, self.blocks.append, known, block_values=block_values, threads=threads)

        self.table = until_sure(attempt)
        self.faults = {c.name: DataError(c.fault, c.private) for c in self.table.columns if c.fault}
        self.holds = {column.name: column.holds for column in self.table.columns}
        assert sum(block.rows for block in self.blocks) == self.table.rows
        for block in self.blocks:
            assert 0 < block.rows <= 2**21
            assert block.values.dtype == np.float64 and block.values.flags.c_contiguous
            assert block.values.size <= block_values or block.rows == 1
            assert (block.starts is not None) == self.table.sparse
        self.names = [column.name for column in self.table.columns]
        self.notes = self.table.notes

    def values(self, column):
        return np.concatenate([np.zeros(0), *(_slot(block, column.slot) for block in self.blocks)])

    @property
    def matrix(self):
        return np.column_stack([self.values(column) for column in self.table.columns])

    @property
    def cells(self):
        """By column name, with labels for codes, dates as text and None for missing values."""
        return {
            column.name: [_cell(column, value) for value in self.values(column).tolist()]
            for column in self.table.columns
            if not column.fault
        }


def _cell(column, value):
    if value != value:
        return None
    return (
        column.labels[int(value)] if column.labels else date_text(value) if column.holds in DATED else value
    )


def _slot(block, slot):
    if block.starts is None:
        assert block.values.shape[1] == block.rows
        return block.values[slot]
    assert (block.starts.dtype, block.indices.dtype) == (np.int64, np.int32)
    dense = np.zeros(block.rows)
    if slot + 1 < len(block.starts):
        span = slice(*block.starts[slot : slot + 2])
        assert (np.diff(block.indices[span]) > 0).all()
        dense[block.indices[span]] = block.values[span]
    return dense


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f'"{key}" = {_toml(item)}' for key, item in value.items()) + "}"
    return json.dumps(value)


def describe(path, **settings):
    """Writes a TOML file beside `path`."""
    toml = path.with_name("source.toml")
    toml.write_text(
        "".join(f"{key} = {_toml(value)}\n" for key, value in {"path": path.name, **settings}.items())
    )
    return toml


def save(folder, content, name="data.csv"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def refusal(path, **options):
    """Of the whole source, or of its first faulty column."""
    with pytest.raises(DataError) as caught:
        for fault in Loaded(path, **options).faults.values():
            raise fault
    assert str(path.parent) not in str(caught.value)
    return caught.value


def xlsx(path, *sheets):
    book = openpyxl.Workbook()
    for at, rows in enumerate(sheets):
        sheet = book.create_sheet(f"s{at}")
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path
