"""Lines joined into records, where a quoted cell holds a line break."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from .arrays import Integers
from .job import MAX_LINE_LENGTH, Job
from .streams import Lines

_QUOTE, _NEWLINE = b'"\n'
_UNCLOSED = "a quote opens a cell and is not closed where a cell ends; close it, or remove it"


def records(job: Job, runs: Iterable[Lines], separator: str) -> Iterator[Lines]:
    """Runs whose `ends` are those of whole records, quoted as RFC 4180 has it."""
    rest, line = b"", 0
    for run in runs:
        if not rest and b'"' not in run.data:
            yield run
            continue
        data, line = rest + run.data[: run.ends[-1]], line if rest else int(run.numbers[0])
        if (quotes := _regular_quotes(data, separator)) is None:
            data = _requote(job, data, separator, line)
            quotes = np.flatnonzero(np.frombuffer(data, np.uint8) == _QUOTE)
        breaks = np.flatnonzero(np.frombuffer(data, np.uint8) == _NEWLINE)
        closing = np.flatnonzero(np.searchsorted(quotes, breaks) % 2 == 0)
        rest = data
        if len(closing):
            starts = line + np.concatenate([[0], closing + 1])
            yield Lines(data, breaks[closing] + 1, starts[:-1])
            rest, line = data[breaks[closing[-1]] + 1 :], int(starts[-1])
        if len(rest) > MAX_LINE_LENGTH:
            break
    if rest:
        raise job.error(_UNCLOSED, line)


def _regular_quotes(data: bytes, separator: str) -> Integers | None:
    """Where the quotes are, if each one opens a cell, closes one or is doubled."""
    octets = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(octets == _QUOTE)
    borders = np.zeros(256, np.bool_)
    borders[[ord(separator), _NEWLINE, _QUOTE]] = True
    # Before the first byte comes, by wrapping round, the last line's end.
    is_regular = borders[octets[quotes[::2] - 1]].all() and borders[octets[quotes[1::2] + 1]].all()
    return quotes if is_regular else None


def _requote(job: Job, data: bytes, separator: str, line: int) -> bytes:
    """Drop the padding around quoted cells, and quote the cells that hold a bare quote, as in 5'10"."""
    border = re.escape(separator).encode() + rb"\n"
    cell = rb'(?<![^%b])(?: *+("(?:[^"]++|"")*+(?:"|\Z)) *(?![^%b])|([^"%b]*+"[^%b]*+))' % ((border,) * 4)

    def repair(found: re.Match[bytes]) -> bytes:
        if found[1]:
            return found[1]
        if found[2].lstrip().startswith(b'"') and found[2].count(b'"') % 2:
            raise job.error(_UNCLOSED, line + data.count(b"\n", 0, found.start()))
        return b'"%b"' % found[2].replace(b'"', b'""')

    return re.sub(cell, repair, data)
