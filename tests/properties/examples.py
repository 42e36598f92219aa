"""Each property runs twice: on the same few examples in every test run, and on many random ones under `-m slow`."""

import os
from random import Random

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

SEEDED = 60
FUZZED = int(os.environ.get("CREWRT_FUZZ_EXAMPLES", "2000"))

_COMMON = settings(database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow], print_blob=True)


def holds_for(*strategies):
    """Make a test of a function that takes one value from each strategy."""

    def decorate(check):
        @pytest.mark.parametrize("seeded", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["seeded", "fuzz"])
        def test(seeded):
            chosen = settings(_COMMON, derandomize=seeded, max_examples=SEEDED if seeded else FUZZED)
            chosen(given(*strategies)(check))()

        return test

    return decorate


texts = st.text(st.sampled_from('ab {}[]":,\\`\n\r\x85\u2028é→😀'), max_size=12)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts
json_values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3), max_leaves=6
)
json_objects = st.dictionaries(texts, json_values, max_size=3)
cuts = st.lists(st.integers(0, 10_000), max_size=12)


def cut(whole, places):
    """Text, bytes or a list in pieces that are not empty."""
    ends = sorted({place % (len(whole) + 1) for place in places} | {0, len(whole)})
    return [whole[ends[n - 1] : ends[n]] for n in range(1, len(ends))]


def with_one_part_replaced(value, choice, replacement):
    """Damage JSON data at a place that the number `choice` picks."""
    if not value or not isinstance(value, dict | list) or choice % 7 == 6:
        return replacement
    choice, index = divmod(choice // 7, len(value))
    key, copy = list(value)[index] if isinstance(value, dict) else index, value.copy()
    copy[key] = with_one_part_replaced(value[key], choice, replacement)
    return copy


choices = st.integers(0, 2**32).map(lambda seed: Random(seed).getrandbits(64))
"""Evenly spread, where plain integers would mostly be small."""
