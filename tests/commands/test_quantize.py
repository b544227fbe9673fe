from dataclasses import replace

import numpy as np
import onnx
import pytest

import onnxq
from onnxq import calibrate
from onnxq.numerics.qparams import as_fixed_point
from tests.support import op_types, run, sqnr
from tests.written import (
    DIGITS,
    DIGITS_CALIB,
    DIGITS_EVAL,
    FLOAT_KERNELS,
    dequantized_operands,
    digits,
    kernels,
    values_of,
)

FEED = digits(DIGITS_EVAL, 200)


def quantized(**options):
    return onnxq.quantize(DIGITS, digits(), **options).model


def decibels(model):
    return sqnr(run(DIGITS, FEED)[0], run(model, FEED)[0])


def multipliers(model):
    """Of every weight's and activation's step."""
    biases = {node.input[2] for node in model.graph.node if node.op_type in ("Conv", "Gemm")}
    nodes = [
        n for n in model.graph.node if "uantizeLinear" in n.op_type and n.output[0] not in biases
    ]
    steps = np.concatenate(values_of(model, [node.input[1] for node in nodes]), None)
    return {as_fixed_point(float(step))[0] for step in steps}


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    return onnxq.quantize(DIGITS, DIGITS_CALIB, tmp_path_factory.mktemp("out") / "q.onnx")


def test_the_default_is_small_standard_accurate_and_integer(default):
    model = onnx.load(default.output)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert "BatchNormalization" not in op_types(model)
    assert not FLOAT_KERNELS & set(kernels(model))
    assert default.bytes == default.output.stat().st_size < 0.3 * DIGITS.stat().st_size
    assert [file.name for file in default.output.parent.iterdir()] == ["q.onnx"]
    assert (default.calibration_samples, default.held_back) == (224, 32)
    assert default.sqnr_db == pytest.approx(decibels(model), abs=3)
    assert decibels(model) > 40
    assert 2048 < max(multipliers(model)) < 4096


def test_the_same_input_gives_the_same_bytes_however_it_is_passed(default):
    original, arrays = onnx.load(DIGITS), dict(np.load(DIGITS_CALIB))
    assert onnxq.quantize(original, arrays).model == onnx.load(default.output)
    assert original == onnx.load(DIGITS)


def test_biases_are_int32_on_the_exact_product_of_the_steps(default):
    model = onnx.load(default.output)
    operands = zip(*(dequantized_operands(model, index, FEED) for index in range(3)), strict=True)
    checked = 0
    for (_, _, read), (_, _, steps), (_, bias, bias_steps) in operands:
        assert bias.dtype == np.int32
        np.testing.assert_array_equal(bias_steps, read.astype(np.float64) * steps)
        checked += 1
    assert checked == default.integer_kernels


@pytest.mark.parametrize(
    ("options", "limit", "least_db"),
    [({"scales": "pow2"}, 2, 30), ({"scale_bits": 6}, 64, 35), ({"scales": "float"}, 2**24, 38)],
)
def test_forms_of_scale(options, limit, least_db):
    model = quantized(**options)
    assert limit / 4 < max(multipliers(model)) < limit
    assert not FLOAT_KERNELS & set(kernels(model))
    assert decibels(model) > least_db


def test_short_biases_share_one_scale_per_layer():
    def fits_eight_bits(values, scales):
        """To the accumulator's resolution, at the scale that the largest bias suggests."""
        bias = values * scales.astype(np.float64)
        tried = abs(bias).max() / 127 * np.linspace(0.999, 1.002, 6001)[:, None]
        return (
            (abs(bias - np.rint(bias / tried) * tried) <= 0.51 * scales + 1e-4 * tried).all(1).any()
        )

    short, long = (dequantized_operands(quantized(bias_bits=bits), 2) for bits in (8, None))
    assert all(fits_eight_bits(values, scales) for _, values, scales in short)
    assert not any(fits_eight_bits(values, scales) for _, values, scales in long[:-1])


def test_outputs_are_quantized_only_when_asked(default):
    assert len(np.unique(run(default.output, FEED)[0])) > 1000
    assert len(np.unique(run(quantized(quantize_outputs=True), FEED)[0])) <= 256


@pytest.mark.parametrize(
    ("bits", "least_db"), [(2, 8), (3, 16), (4, 22), (5, 27), (6, 31), (7, 35)]
)
def test_narrow_weights_are_packed_and_run_in_integers(default, bits, least_db):
    model = quantized(weight_bits=bits)
    layers = dequantized_operands(model, 1, FEED)
    assert all(-(2 ** (bits - 1)) <= c.min() <= c.max() < 2 ** (bits - 1) for _, c, _ in layers)
    saved = sum(integers.size for _, integers, _ in layers) * (8 - bits) / 8
    assert model.ByteSize() < default.bytes - 0.6 * saved
    assert not FLOAT_KERNELS & set(kernels(model))
    assert decibels(model) > least_db


def test_layers_read_narrow_inputs_but_the_first_and_the_residual_do_not():
    model = quantized(activation_bits=4)
    first, *others = (integers.max() for _, integers, _ in dequantized_operands(model, 0, FEED))
    assert first > 15 >= max(others)
    add = next(node for node in model.graph.node if node.op_type == "Add")
    assert all(len(np.unique(values)) > 16 for values in values_of(model, add.input, FEED))
    assert not FLOAT_KERNELS & set(kernels(model))
    assert decibels(model) > 15


def test_under_sixteen_samples_none_is_held_back_and_it_says_so():
    result = onnxq.quantize(DIGITS, digits(count=15))
    assert (result.calibration_samples, result.held_back) == (15, 0)
    assert any("none was held out" in note for note in result.notes)


def test_the_draw_is_limited_and_seeded():
    first, second = (onnxq.quantize(DIGITS, DIGITS_CALIB, max_samples=16, seed=s) for s in (0, 1))
    assert (first.calibration_samples, first.held_back) == (14, 2)
    assert first.model != second.model


def test_a_small_model_draws_more_samples_by_default(monkeypatch):
    data = digits(DIGITS_EVAL, 400)
    assert onnxq.quantize(DIGITS, data, effort="fast").held_back == 400 // 8
    monkeypatch.setattr(calibrate, "TUNING", replace(calibrate.TUNING, small_model_values=100))
    assert onnxq.quantize(DIGITS, data, effort="fast").held_back == 256 // 8


def test_a_quantized_model_is_told_so(default):
    with pytest.raises(onnxq.InputError, match="already quantized"):
        onnxq.quantize(default.output, DIGITS_CALIB)


def test_a_mistyped_option_is_refused():
    with pytest.raises(onnxq.InputError, match="Did you mean 'weight_bits'"):
        onnxq.quantize(DIGITS, DIGITS_CALIB, weight_bit=4)
