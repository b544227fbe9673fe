"""The pieces between the products, against exact arithmetic."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

from onnxq.train.integer.fixed_point import LEARNED_MULTIPLIERS, Activation, FixedScale, rescaled
from onnxq.train.integer.gradients import Gradient, RoundingNoise, merged, normalized
from onnxq.train.integer.loss import logarithm, softmax
from tests.train.integer.harness import computed

quick = settings(max_examples=30, deadline=None, derandomize=True)


def to_8_bits(values, seed=0, counter=0):
    def function(values, batch, seed, counter):
        gradient = Gradient(values, values.constant(0), 2**29)
        result = RoundingNoise(seed, counter).rounded(gradient, (size,), batch)
        return result.values, result.exponent

    size = values.shape[1]
    narrow, exponent = computed(function, values.astype(np.int32), [len(values)], seed, counter)
    return narrow.astype(np.int64) - 128, int(exponent)


@pytest.mark.parametrize("value", [-700, -1, 13, 200])
def test_rounding_is_right_on_average(value):
    values = np.full((64, 1024), value)
    values[0, 0] = 127 * 256
    draws = [to_8_bits(values, counter=counter) for counter in range(4)]
    narrow = np.array([narrow[1:] for narrow, _ in draws])
    assert {exponent for _, exponent in draws} == {8}
    assert set(np.unique(narrow)) == {value // 256, value // 256 + 1}
    assert narrow.mean() == pytest.approx(value / 256, abs=0.004)  # 4 standard errors


def test_noise_is_unrelated_between_neighbours_samples_steps_and_seeds():
    halves = np.full((64, 1024), 128)
    halves[0, 0] = 127 * 256
    first, again, later, other = (
        to_8_bits(halves, *key)[0][1:] for key in [(5, 9), (5, 9), (5, 10), (6, 9)]
    )
    assert np.array_equal(first, again)
    for a, b in [
        (first, later),
        (first, other),
        (first[1:], first[:-1]),
        (first[:, 1:], first[:, :-1]),
    ]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.25  # 4 standard errors


@pytest.mark.parametrize("peak", [0, 1, 127, 128, 254, 255, 127 * 2**22, 2**29])
def test_the_largest_gradient_fills_8_bits_and_never_wraps(peak):
    values = np.tile([peak, -peak], (50, 8))
    narrow, exponent = to_8_bits(values)
    assert np.abs(narrow * 2**exponent - values).max() < 2**exponent
    assert min(peak, 63) <= np.abs(narrow).max() <= 127


@quick
@given(st.lists(st.tuples(st.integers(7, 29), st.integers(-60, 10)), min_size=2, max_size=5))
def test_gradients_with_any_exponents_add_up(forms):
    def function(signs):
        parts = [
            Gradient(signs * (2**bits - 1), signs.constant(e), 2**bits - 1) for bits, e in forms
        ]
        total = merged(parts, ())
        return total.values, total.exponent

    values, exponent = computed(function, np.array([1, -1], np.int32))
    true = sum((2**bits - 1) * 2.0**e for bits, e in forms)
    np.testing.assert_allclose(values * 2.0 ** int(exponent), [true, -true], rtol=1e-3)


multipliers = st.sampled_from(LEARNED_MULTIPLIERS) | st.integers(*LEARNED_MULTIPLIERS)


@quick
@given(st.tuples(multipliers, multipliers, multipliers), st.integers(-30, 12), st.integers(0, 255))
def test_a_sum_lands_on_the_nearest_quantized_value(scales, exponent, zero):
    a, b = np.random.default_rng(0).integers(0, 256, (2, 200), np.uint8)
    a[:3], b[:3] = (0, 255, zero), (0, 255, 7)

    def function(a, b, first, second, target):
        terms = [
            Activation(a, zero, FixedScale(first, exponent, LEARNED_MULTIPLIERS), 255, ()),
            Activation(b, 7, FixedScale(second, -1, LEARNED_MULTIPLIERS), 255, ()),
        ]
        return rescaled(terms, FixedScale(target, 0, LEARNED_MULTIPLIERS), -100, 155)

    ratios = Fraction(2) ** exponent * scales[0] / scales[2], Fraction(scales[1], 2 * scales[2])
    exact = [
        float((int(p) - zero) * ratios[0] + (int(q) - 7) * ratios[1])
        for p, q in zip(a, b, strict=True)
    ]
    assert np.abs(computed(function, a, b, *scales) - 100 - np.clip(exact, -100, 155)).max() < 0.52


def test_the_tables_follow_softmax_and_the_logarithm():
    logits = np.random.default_rng(0).integers(-1500, 1500, (20, 1, 1000, 1))
    logits[0, 0, :2, 0] = 2**24, -(2**24)
    chances, surprise = computed(softmax, logits)
    true = log_softmax(logits / 256, axis=2)
    np.testing.assert_allclose(chances / 2**20, np.exp(true), atol=3e-6)
    np.testing.assert_allclose(surprise / 2**20, -true, atol=2e-4)
    numbers = np.array([1, 2, 3, 2**20 - 1, 2**20, 123_456_789, 2**48 - 1])
    np.testing.assert_allclose(
        computed(logarithm, numbers) / 2**20, np.log(numbers / 2**20), atol=2e-4
    )


@pytest.mark.parametrize("scale", [1, 1000, 2**40])
def test_a_gradient_of_any_size_gets_a_mean_of_256(scale):
    got = computed(
        lambda g: normalized(g, (2, 2), np.array([1, 0.5])), np.array([[4, -2], [2, -2]]) * scale
    )
    np.testing.assert_allclose(got, [[512, -256], [128, -128]], atol=2)


def test_no_gradient_stays_none_and_a_lone_one_is_limited():
    def of(sums):
        return computed(lambda g: normalized(g, sums.shape, np.ones(1)), sums)

    sums = np.zeros((100, 1000), np.int32)
    assert not of(sums).any()
    sums[0, 3] = -(2**31) + 1
    assert of(sums)[0, 2:5].tolist() == [0, -(2**13), 0]


def test_maps_whose_channels_have_units_add_up_in_8_bits():
    parts = np.random.default_rng(0).normal(128, 15, (2, 5, 3, 8, 8)).astype(np.uint8)
    units, found = np.array([[1, 0.03, 0.5], [1, 0.1, 0.2]]).reshape(2, 3, 1, 1), []

    def function(a, b):
        given = (
            Gradient(a, a.constant(-3), units=units[0]),
            Gradient(b, b.constant(-5), units=units[1]),
        )
        found.append(merged(given, (3, 8, 8)))
        return found[0].values, found[0].exponent

    values, exponent = computed(function, *parts)
    true = (parts[0] - 128.0) * units[0] / 8 + (parts[1] - 128.0) * units[1] / 32
    wanted = 128 + true / found[0].units / 2.0**exponent
    assert np.abs(values - wanted.clip(0, 255)).max() < 0.55
    assert np.mean(wanted != wanted.clip(0, 255)) < 0.005
    assert (values.std((0, 2, 3)) > 6).all()  # the small channel too has many levels
