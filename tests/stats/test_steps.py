"""The search for steps, and rounds that computations share."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unpooled.exact.pool import Pool
from unpooled.exact.turns import in_one_round, in_turns
from unpooled_worker.aggregates.ranges import measured, pooled_ranges
from unpooled_worker.aggregates.steps import steps_in_memory


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.tuples(st.floats(), st.integers(1, 30)), max_size=30), st.integers(1, 12))
def test_steps_hold_every_value_and_enough_each(pairs, least):
    values = np.repeat([value for value, _ in pairs], np.array([count for _, count in pairs], int))
    (steps,) = steps_in_memory(Pool(), [values], least)
    assert np.bincount(steps.of(known := values[values == values])).tolist() == steps.counts.tolist()
    assert (steps.counts >= min(least, len(known))).all()


def test_steps_are_about_as_fine_as_asked_and_find_ties():
    rng = np.random.default_rng(0)
    days = np.append(rng.integers(1, 1826, 2000), [1826] * 40)
    plain, shifted, tied = steps_in_memory(
        Pool(), [rng.normal(size=2000), 1e9 + rng.random(2000), days * 1.0], 11
    )
    assert len(plain.counts) > 100 and len(shifted.counts) > 100 and tied.last[:, -1].tolist() == [1826, 1826]


@pytest.mark.parametrize("tie", [365, 1000 / 3])
def test_the_search_for_a_tie_does_not_place_a_lone_value_beside_it(tie):
    lone, asked = tie + 17.3, []

    def measure(ranges):
        asked.append(ranges)
        return measured([np.array([*[tie] * 29, lone])], ranges)

    (_, lows, highs), counts = pooled_ranges(Pool(), measure, np.array([30]), np.array([11]))
    assert counts.tolist() == [29, 1] and lows[0] <= tie <= highs[0] < lows[0] + 1e-3
    widths = [(highs - lows)[(lows <= lone) & (lone < highs)] for _, lows, highs in asked]
    assert np.concatenate(widths).min() >= 10


def test_computations_share_rounds_and_all_end_if_one_fails():
    rounds, ended = [], []

    def doubled(parts):
        rounds.append(parts)
        return [2 * part for part in parts]

    def chain(value, steps):
        try:
            for _ in range(steps):
                (value,) = in_one_round(doubled, [value])
            return 1 / value
        finally:
            ended.append(steps)

    inner = [lambda: chain(3, 1), lambda: chain(5, 2)]
    assert in_turns([lambda: chain(1, 3), lambda: in_turns(inner, [doubled])], [doubled]) == [
        1 / 8,
        [1 / 6, 1 / 20],
    ]
    assert rounds == [[1, 3, 5], [2, 10], [4]]
    with pytest.raises(ZeroDivisionError):
        in_turns([lambda: chain(1, 9), lambda: chain(0, 1)], [doubled])
    assert ended[-2:] == [1, 9]
