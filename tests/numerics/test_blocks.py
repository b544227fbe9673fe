import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxq.numerics.block_fit import InputMoments, vocabulary_basis
from onnxq.numerics.blocks import block_spec, channel_exponents, round_blocks
from onnxq.numerics.qparams import ScaleForm
from tests.support import normal, sqnr


def correlated(count, columns=96, seed=0):
    """Inputs with a few strong directions."""
    mixing = normal(columns, columns) * np.float32(np.geomspace(1, 0.02, columns))[:, None]
    return normal(count, columns, seed=seed + 1) @ mixing


def moments(inputs, floats=None, size=32, centred=False):
    return InputMoments.of(
        inputs.copy(), (inputs if floats is None else floats).copy(), size, centred
    )


def rounded(rows, bits=4, size=32, spans=None):
    quantized, qparams = round_blocks(rows, block_spec(bits, size), ScaleForm(), spans)
    return quantized * np.repeat(qparams.scales, size, axis=1)[:, : rows.shape[1]]


@given(
    st.integers(2, 8),
    st.sampled_from([16, 32, 64]),
    st.integers(1, 100),
    st.integers(1, 12),
    st.sampled_from([0.0, 1e-30, 1.0, 1e12]),
    st.booleans(),
)
def test_every_value_fits_its_type(bits, size, columns, scale_bits, magnitude, fitted):
    rows, spec = normal(5, columns) * np.float32(magnitude), block_spec(bits, size)
    rows[0], rows[1, :size] = np.abs(rows[0]), 0
    spans = moments(normal(40, columns), size=size).spans if fitted else None
    quantized, qparams = round_blocks(rows, spec, ScaleForm(bits=scale_bits), spans)
    stored = quantized + np.repeat(qparams.zero_points.astype(int), size, axis=1)[:, :columns]
    assert spec.lowest <= stored.min() <= stored.max() <= spec.highest
    assert 0 <= qparams.zero_points.min() <= qparams.zero_points.max() < 2**bits
    multipliers = np.ldexp(qparams.scales, -channel_exponents(qparams.scales))
    assert set(multipliers.ravel()) <= set(range(1, 256))


def test_it_beats_the_range_of_each_block():
    blocks = normal(64, 3, 32)
    low, high = blocks.min(-1, keepdims=True), blocks.max(-1, keepdims=True)
    scales = (high - low) / 15
    zeros = np.rint(-low / scales)
    plain = (np.clip(np.rint(blocks / scales) + zeros, 0, 15) - zeros) * scales
    rows = blocks.reshape(64, -1)
    assert sqnr(rows, rounded(rows)) > sqnr(blocks, plain) + 0.3


@pytest.mark.parametrize("columns", [96, 77])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_hessian_lowers_the_error_on_other_inputs(bits, columns):
    rows, unseen = normal(48, columns), correlated(500, columns, seed=1)
    spans = moments(correlated(2000, columns)).spans
    plain, fitted = (
        sqnr(unseen @ rows.T, unseen @ rounded(rows, bits, 32, s).T) for s in (None, spans)
    )
    assert fitted > plain + 2


def test_the_correction_undoes_much_of_a_linear_error():
    floats, rows = normal(4000, 96), normal(48, 96)
    inputs = floats @ (np.eye(96, dtype=np.float32) + normal(96, 96, std=0.01))
    corrected = moments(inputs, floats).corrected(rows)
    assert sqnr(floats @ rows.T, inputs @ corrected.T) > sqnr(floats @ rows.T, inputs @ rows.T) + 5


def test_a_huge_token_does_not_speak_for_all():
    inputs = correlated(1000)
    usual = moments(inputs).spans[0][1].moments
    inputs[0] *= 1000
    assert np.trace(moments(inputs).spans[0][1].moments[0]) < 1.05 * np.trace(usual[0])


def test_a_table_with_a_common_direction_rounds_better_in_its_basis():
    rows, inputs = normal(3000, 64, std=0.1) + normal(1, 64, std=0.2), correlated(1000, 64) / 4
    seen = moments(inputs, centred=True)
    matrix, turned, spans = vocabulary_basis(rows, seen, 4, 32)
    np.testing.assert_allclose(turned @ matrix, rows, atol=1e-4)
    plain, better = rounded(rows, spans=seen.spans), rounded(turned, spans=spans) @ matrix
    assert sqnr(inputs @ rows.T, inputs @ better.T) > sqnr(inputs @ rows.T, inputs @ plain.T) + 4
    assert sqnr(rows, better) > sqnr(rows, plain) + 4


def test_without_data_a_table_spares_the_directions_in_which_its_words_are_alike():
    """As in GPT-2: a few channels of the input are huge, and all scores are far from zero."""
    spread = np.where(np.arange(64) < 3, 0.002, 0.1).astype(np.float32)
    rows = normal(4000, 64) * spread + normal(1, 64, std=0.1)
    inputs = normal(200, 64, seed=1) / spread / 8 - 30 * rows.mean(0)
    matrix, turned, spans = vocabulary_basis(rows, InputMoments.implied_by(rows, 32), 4, 32)
    plain, better = rounded(rows), rounded(turned, spans=spans) @ matrix
    assert sqnr(inputs @ rows.T, inputs @ better.T) > sqnr(inputs @ rows.T, inputs @ plain.T) + 10
