"""Seeded property tests over lengths, chunk sizes, splits, masks and segments."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.scans.cases import (
    CHUNKED,
    EVERY,
    METHODS,
    assert_close,
    by_token,
    check,
    compiled,
    cotangents_for,
    full,
    make,
)
from ssm_hybrid import scan

LENGTH = 20
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=30)
masks = st.lists(st.booleans(), min_size=LENGTH, max_size=LENGTH)
ids = st.lists(st.integers(-1, 1), min_size=LENGTH, max_size=LENGTH)


@settings(seeded, max_examples=8)
@given(st.randoms(use_true_random=True))
def test_any_length_and_chunk_size(random):
    name = random.choice(CHUNKED)
    sizes = {"T": random.randint(1, 70), "K": random.randint(2, 9), "n": random.randint(1, 3)}
    inputs = make(name, **sizes, decay=random.choice([None, "scalar", "channel"]), extras="state")
    check(name, inputs, method=random.choice(METHODS), chunk_size=random.randint(1, 21))


@pytest.mark.parametrize("name", EVERY)
@seeded
@given(mask=masks, segment_ids=ids)
def test_any_mask_and_segments(name, mask, segment_ids):
    inputs = full(name, T=LENGTH)
    inputs["mask"][0], inputs["segment_ids"][0] = mask, segment_ids
    check(name, inputs)


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize("pieces", [[19, 1], [1, 19], [1] * LENGTH])
def test_a_stream_in_pieces_equals_the_whole(name, pieces):
    inputs = full(name, T=LENGTH)
    inputs["segment_ids"][:] = 0
    whole = compiled(getattr(scan, name))(inputs, cotangents_for(name, inputs))[:2]

    state, outputs, start = inputs.pop("initial_state"), [], 0
    for size in pieces:
        piece = {key: inputs[key][:, start : start + size] for key in by_token(name, inputs)}
        output, state = getattr(scan, name)(**inputs | piece, initial_state=state)
        outputs, start = [*outputs, output], start + size
    assert_close((np.concatenate(outputs, axis=1), state), whole)
