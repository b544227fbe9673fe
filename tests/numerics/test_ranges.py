import numpy as np
import pytest

from onnxq.numerics.qparams import INT8, UINT8, QParams, QuantSpec, ScaleForm
from onnxq.numerics.ranges import Histogram, sample_values, search_qparams

RNG = np.random.default_rng(0)
TAILED = RNG.laplace(0.5, 1, 20_000).astype(np.float32)


def histogram_of(values):
    return Histogram.joined([Histogram(values, np.ones(values.size))])


def error(qparams, values):
    return np.square(qparams.dequantize(qparams.quantize(values)) - values).mean()


def test_a_quantizer_rounds_half_to_even_and_saturates():
    assert QParams(0.5, 2, QuantSpec(3)).quantize(np.array([-9, 0.25, 0.75, 9])).tolist() == [
        0,
        2,
        4,
        7,
    ]


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_search_is_as_good_as_brute_force(bits):
    found = search_qparams(histogram_of(TAILED), QuantSpec(bits), ScaleForm("float"))
    widest = np.ptp(TAILED) / (2**bits - 1)
    zeros = np.unique(np.linspace(0, 2**bits - 1, 32).astype(int))
    tried = (
        QParams(scale, int(z), QuantSpec(bits))
        for scale in widest * np.geomspace(0.1, 1, 24)
        for z in zeros
    )
    assert error(found, TAILED) <= 1.03 * min(error(qparams, TAILED) for qparams in tried)


def test_whole_pixels_lose_nothing():
    pixels = RNG.integers(0, 256, 20_000).astype(np.float32)
    assert search_qparams(histogram_of(pixels), UINT8, ScaleForm()) == QParams(1.0, 0)


def test_no_values_are_spent_on_what_the_reader_ignores():
    qparams = search_qparams(histogram_of(TAILED), UINT8, ScaleForm(), lambda x: np.maximum(x, -1))
    assert -qparams.zero_point * qparams.scale == pytest.approx(-1, abs=0.1)


def test_symmetric_qparams_are_signed_about_zero():
    qparams = search_qparams(histogram_of(TAILED), INT8, ScaleForm("pow2"))
    assert (qparams.spec.signed, qparams.zero_point, np.frexp(qparams.scale)[0]) == (True, 0, 0.5)


def test_a_small_sample_keeps_the_extremes_and_the_tails_weight():
    values = RNG.standard_t(4, 1_000_000).astype(np.float32)
    indices, weights = sample_values(values, 8192, np.random.default_rng(1))
    picked = values[indices]
    assert len(picked) <= 8192
    assert (picked.min(), picked.max()) == (values.min(), values.max())
    assert weights.sum() == pytest.approx(values.size, rel=1e-3)
    assert weights[abs(picked) > 6].sum() == pytest.approx((abs(values) > 6).sum(), rel=0.05)
