import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxq.numerics.channels import ChannelMoments
from tests.support import normal


def moments(rows, batches=4):
    found = ChannelMoments()
    for batch in np.array_split(rows, batches):
        found.add(batch)
    return found


@given(st.integers(1, 20), st.floats(-1e4, 1e4))
def test_the_variance_is_that_of_all_rows_at_any_offset(batches, offset):
    rows = normal(200, 3) * np.float32([1, 10, 1000]) + np.float32(offset)
    variance, _ = moments(rows, batches).signal(scores=False)
    assert variance == pytest.approx(rows.astype(float).var(0))


def test_chance_is_how_far_the_weakest_of_like_channels_falls():
    rng, ratios = np.random.default_rng(0), []
    for _ in range(60):
        variance, chance = moments(rng.normal(size=(32, 100))).signal(scores=False)
        ratios.append(np.max(rng.chisquare(32, 100) / 32 / variance / chance))
    assert 0.7 < np.median(ratios) < 1.2


def test_few_rows_show_the_variance_of_a_sparse_or_a_repeating_channel():
    rows = normal(256, 8)
    rows[1:, 0], rows[:, 1] = 0, np.repeat(rows[:4, 1], 64)
    _, chance = moments(rows).signal(scores=False)
    assert chance[:2].min() > 3 and chance[2:].max() < 1.3


def test_constant_dead_and_score_channels():
    rows = np.float32([[5, 0, 0.001, 0.9], [5, 0, 0.002, 0.1]] * 8)
    assert moments(rows).signal(scores=False)[0] == pytest.approx([25, np.inf, 2.5e-7, 0.16])
    assert moments(rows).signal(scores=True)[0][2] == pytest.approx(0.16 / 3, rel=1e-3)
