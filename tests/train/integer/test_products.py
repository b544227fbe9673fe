from itertools import product

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from onnxq.graph.windows import Window
from onnxq.train.integer.products import (
    LONGEST_SUM,
    first,
    input_gradient,
    last,
    long_product,
    weight_gradient,
)
from tests.train.integer.harness import computed


@st.composite
def windows(draw):
    size, taps, stride, dilation = (draw(st.integers(1, most)) for most in (7, 3, 3, 2))
    before, after = draw(st.integers(0, 3)), draw(st.integers(0, 3))
    count = (size + before + after - (taps - 1) * dilation - 1) // stride + 1
    assume(count > 0)
    return Window(size, count, taps, stride, dilation, before)


def by_definition(x, w, g, geometry, groups):
    """Both gradients, one product of the convolution at a time."""
    dx, dw = np.zeros_like(x), np.zeros_like(w)
    outputs, inputs = len(w) // groups, w.shape[1]
    for tap, at in product(np.ndindex(w.shape[2:]), np.ndindex(g.shape[2:])):
        read = [
            a * v.stride + t * v.dilation - v.before
            for t, a, v in zip(tap, at, geometry, strict=True)
        ]
        if all(0 <= r < v.size for r, v in zip(read, geometry, strict=True)):
            for group in range(groups):
                o, i = (slice(group * n, (group + 1) * n) for n in (outputs, inputs))
                dx[:, i, *read] += g[:, o, *at] @ w[o, :, *tap]
                dw[o, :, *tap] += g[:, o, *at].T @ x[:, i, *read]
    return dx, dw


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(windows(), min_size=1, max_size=3), *[st.integers(1, 3)] * 4, st.integers(0, 255))
def test_both_gradients_of_a_convolution_are_exact(geometry, batch, groups, inputs, outputs, zero):
    rng = np.random.default_rng(zero)
    x = rng.integers(0, 256, (batch, groups * inputs, *(w.size for w in geometry)))
    w = rng.integers(-64, 65, (groups * outputs, inputs, *(w.taps for w in geometry)))
    g = rng.integers(1, 256, (batch, groups * outputs, *(w.count for w in geometry)))

    scales, unit = rng.choice([0.5, 1], groups * inputs).astype(np.float32), np.float32(128)

    def both(source, weight, gradient, count):
        source, gradient = (last(each, x.shape[1:]) for each in (source, gradient))
        back = input_gradient(gradient, weight, (scales, unit), geometry, w.shape, groups)
        sums, _ = weight_gradient(source, zero, gradient, geometry, w.shape, groups, count)
        return first(back, x.shape[1:]), sums

    dx, dw = computed(both, x.astype(np.uint8), w.astype(np.int8), g.astype(np.uint8), [batch])
    true_dx, true_dw = by_definition(x - zero, w, g - 128, geometry, groups)
    rounded = np.rint(true_dx * scales.reshape(-1, *[1] * len(geometry)) / unit).clip(-128, 127)
    np.testing.assert_array_equal(dx - 128.0, rounded, strict=True)
    np.testing.assert_array_equal(dw, true_dw.reshape(len(w), -1))


@pytest.mark.parametrize("length", [LONGEST_SUM, LONGEST_SUM + 1, 3 * 30_011, 2**18])
@pytest.mark.parametrize(("value", "zero"), [(255, 0), (0, 255)])
def test_the_largest_operands_overflow_no_sum(length, value, zero):
    left, right = np.full((2, length), 255, np.uint8), np.full((length, 3), value, np.uint8)
    got, divisor = computed(
        lambda a, b, n: long_product(a, [b], (0, zero), (1, 2, 3), n), left, right, [length]
    )
    true = np.full((2, 3), length * 255 * (value - zero))
    np.testing.assert_allclose(
        got.reshape(2, 3) * divisor, true, rtol=0, atol=divisor.item() ** 2 - 1
    )
