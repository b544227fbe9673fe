from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxq.numerics.qparams import INT8, UINT8, ScaleForm, as_fixed_point

scales = st.floats(1e-12, 1e6)


@pytest.mark.parametrize(
    ("form", "wanted", "expected"),
    [
        (ScaleForm("fixed", 4), 0.3, 10 / 32),
        (ScaleForm("fixed", 4), 0.99, 1.0),
        (ScaleForm("pow2"), 0.3, 0.5),
        (ScaleForm("pow2"), 0.25, 0.25),
        (ScaleForm("float"), 0.3, np.float32(0.3)),
    ],
)
def test_snaps_by_hand(form, wanted, expected):
    assert form.snap(wanted) == expected


@given(scales, st.integers(2, 24))
def test_a_fixed_scale_is_the_next_one_with_a_short_multiplier(wanted, bits):
    scale = float(ScaleForm("fixed", bits).snap(wanted))
    multiplier, shift = as_fixed_point(scale)
    assert Fraction(multiplier) * Fraction(2) ** -shift == Fraction(scale)
    assert multiplier < 2**bits
    assert wanted <= scale <= wanted * (1 + 2.0 ** (1 - bits))


@given(st.lists(scales, min_size=1, max_size=8))
def test_a_layers_scales_share_one_exponent_that_swamps_none(wanted):
    wanted = np.array(wanted)
    snapped = ScaleForm().snap_layer(wanted).astype(np.float64)
    assert (snapped >= wanted).all()
    assert (snapped <= np.maximum(1.25 * wanted, 1e-12 * wanted.max())).all()
    assert all(as_fixed_point(scale)[0] < 4096 for scale in snapped)
    near = snapped[wanted > wanted.max() / 500]
    assert near.max() * 2.0 ** max(as_fixed_point(scale)[1] for scale in near) < 4096


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (UINT8, (0, 255, np.uint8, False)),
        (INT8, (-128, 127, np.int8, False)),
        (INT8.with_bits(3), (-4, 3, np.int8, True)),
        (UINT8.with_bits(12), (0, 4095, np.uint16, True)),
        (INT8.with_bits(16), (-32768, 32767, np.int16, False)),
    ],
)
def test_a_spec_knows_its_range_and_its_storage(spec, expected):
    assert (spec.lowest, spec.highest, spec.dtype, spec.narrow) == expected
