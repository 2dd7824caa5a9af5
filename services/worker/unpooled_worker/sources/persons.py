"""A person's id as 64 bits that look random, and are the same in each of a party's datasets."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unpooled_worker.arrays import owners
from unpooled_worker.hashing import hashed

from .arrays import Integers, joined, matches, strings, to_numpy, where
from .blocks import filled


def of_numbers(ids: np.ndarray) -> Integers:
    """Different integers never get the same bits."""
    if ids.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            ids = np.where((whole := ids.astype(np.int64)) == ids, whole, ids.view(np.int64))
    return hashed(ids).view(np.int64)


def of_values(values: pa.Array) -> Integers:
    """NULL counts as 0, or as empty."""
    if values.type == pa.string():
        encoded = values.fill_null(strings([""])[0]).dictionary_encode()
        return of_texts(encoded.dictionary)[to_numpy(encoded.indices)]  # type: ignore[no-any-return]
    return of_numbers(filled(values.cast(pa.int64()) if values.type == pa.null() else values))


def of_texts(ids: pa.Array) -> Integers:
    """The text 17 is the same person as the number."""
    starts = np.concatenate([[0], np.cumsum(to_numpy(pc.binary_length(ids)))])
    which, octets = owners(starts), np.frombuffer(joined(ids), np.uint8)
    sums = np.cumsum(hashed((np.arange(len(octets)) - starts[which]) << 8 | octets))
    persons = hashed(np.diff(np.append(np.uint64(0), sums)[starts])).view(np.int64)
    if (numerals := matches(ids, "0|-?[1-9][0-9]{0,17}|-?[1-8][0-9]{18}|-?9[01][0-9]{17}")).any():
        persons[numerals] = of_numbers(to_numpy(where(ids, numerals).cast(pa.int64())))
    return persons
