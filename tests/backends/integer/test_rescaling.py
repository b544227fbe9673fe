from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from onnxq.backends.integer.reference import as_multipliers, rounding_shift


@given(st.integers(-(2**62), 2**62), st.integers(0, 62), st.booleans())
def test_a_shift_rounds_half_to_even(value, shift, tie):
    if tie and shift:
        value = (value >> shift << shift) + 2 ** (shift - 1)
    got = rounding_shift(np.array([value]), np.array([shift], np.int32))
    assert got.item() == round(Fraction(value, 2**shift))


@given(st.lists(st.floats(2.0**-30, 2.0**30), min_size=1, max_size=4), st.booleans())
def test_multipliers_hold_31_bits_of_the_ratio(ratios, shared):
    multipliers, shifts = as_multipliers(ratios, shared)
    assert multipliers.dtype == shifts.dtype == np.int32
    assert len(shifts) == (1 if shared else len(ratios))
    error = np.abs(np.ldexp(multipliers.astype(float), -shifts) - ratios)
    assert (error <= 2.0**-30 * (max(ratios) if shared else np.array(ratios))).all()


def test_a_power_of_two_is_a_bare_shift():
    multipliers, shifts = as_multipliers([2**-9, 1, 4, 0.75])
    assert (multipliers.tolist(), shifts.tolist()) == ([1, 1, 4, 3], [9, 0, 0, 2])


def test_ratios_out_of_range_give_zero_or_saturate():
    multipliers, shifts = as_multipliers([2.0**-80, 2.0**40])
    assert (multipliers.tolist(), shifts[1]) == ([0, 2**31 - 1], 0)
    assert 0 <= shifts[0] <= 62
