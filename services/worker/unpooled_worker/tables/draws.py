"""A number for each row's person that looks random, and is the same wherever that person's rows are kept."""

from collections.abc import Iterable

import numpy as np

from unpooled.protocol.views import SplitSide
from unpooled_worker.arrays import Flags, Integers
from unpooled_worker.hashing import hashed
from unpooled_worker.pages import Page

from .row_keys import Words

_FOR_SPLITS = 1


def page_people(page: Page) -> Integers:
    return np.array([page.persons, page.arrays.get("keys", page.persons).view(np.int64)])


def draws(pages: Iterable[Integers], named: bool) -> Words:
    """From each page's `page_people`. Unless people are `named`, one goes by the values of their first row.

    Those with equal values are numbered, or else a table of few distinct rows would be split in lumps.
    """
    people, keys = np.hstack([np.zeros((2, 0), np.int64), *pages])
    if named or not len(people):
        return np.asarray(people.view(np.uint64))
    is_first = np.append(True, people[1:] != people[:-1])
    order = np.argsort(keys := keys[is_first], kind="stable")
    turns = np.empty(len(keys), np.int64)
    turns[order] = np.arange(len(keys)) - keys[order].searchsorted(keys[order])
    return np.asarray(hashed(keys, turns)[np.cumsum(is_first) - 1])


def shares(own: Words, *salt: int) -> Words:
    """From 0 to 2 ** 32."""
    return hashed(hashed(*salt), own) >> np.uint64(32)


def on_sides(own: Words, sides: list[SplitSide]) -> Flags:
    """A split of a split is drawn anew, even with the same seed."""
    kept = np.ones(len(own), np.bool_)
    for depth, side in enumerate(sides):
        kept &= (shares(own, _FOR_SPLITS, depth, side.seed) < side.share * 2**32) == side.held_out
    return kept
