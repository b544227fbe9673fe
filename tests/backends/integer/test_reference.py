"""The expected outputs in the exported files, against the model on plain onnxruntime."""

import platform

import numpy as np
import pytest

import onnxq
from tests.backends.integer.forms import (
    FORMS,
    FUNCTIONS_OF_SUMS,
    GATES,
    IMAGE,
    INEXACT,
    MOBILE,
    convolutions,
    digits,
    form,
    quantized,
    quantized_demo,
    samples_for,
    weights,
)
from tests.support import normal, run

SHIFTS = {"scales": "pow2", "quantize_outputs": True}


def expected_values(exported):
    """Each output of the reference, as real numbers."""
    for output in exported.manifest["outputs"]:
        values = np.concatenate(np.load(exported.output / f"{output['layer']}.expected.npy"))
        assert values.dtype.kind in "iu"
        yield (values.astype(np.int64) - output["zero_point"]) * np.array(output["scale"])


def assert_bit_for_bit(model, samples, folder):
    if platform.machine().lower() not in ("x86_64", "amd64"):
        pytest.skip("onnxruntime's Add rounds half to even only on x86")
    exported = onnxq.export(model, folder, samples, max_samples=16)
    for ours, theirs in zip(expected_values(exported), run(model, samples), strict=True):
        np.testing.assert_array_equal(ours, theirs)
        assert len(np.unique(theirs)) > 8
    assert exported.difference == 0
    return exported


@pytest.mark.parametrize("options", [SHIFTS, {"scales": "pow2"}, {**SHIFTS, "weight_bits": 3}])
def test_the_demo_model_is_bit_for_bit_with_shifts(options, tmp_path):
    exported = assert_bit_for_bit(quantized_demo(**options), digits(16), tmp_path)
    for file in exported.output.glob("*conv.multipliers.npy"):
        assert (np.load(file) == 1).all()


@pytest.mark.parametrize("target", ["onnxruntime", "npu-pow2"])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_is_bit_for_bit_with_shifts(name, target, tmp_path):
    model = quantized(FORMS[name], target=target, **SHIFTS)
    assert_bit_for_bit(model, samples_for(FORMS[name]), tmp_path)


@pytest.mark.parametrize("name", ["moves", "functions"])
def test_narrow_inputs_are_bit_for_bit_with_shifts(name, tmp_path):
    model = quantized(FORMS[name], activation_bits=5, **SHIFTS)
    assert_bit_for_bit(model, samples_for(FORMS[name]), tmp_path)


@pytest.mark.parametrize(
    ("model", "options", "ops"),
    [
        (FORMS["residual"], {"activation_bits": 4}, {"Pad", "Conv", "Add", "Gemm", "Rescale"}),
        (FORMS["sequence"], {"target": "int8-symmetric"}, {"Gemm", "MatMul"}),
        (FORMS["sequence"], {"activation_bits": 5}, {"Gemm", "MatMul"}),
        (GATES, {}, {"Clip", "Mul", "Table", "GlobalAveragePool"}),
        (INEXACT, {"integer_io": True}, {"Resize", "AveragePool"}),
    ],
    ids=["narrow", "symmetric", "smoothed", "gates", "inexact"],
)
def test_fixed_scales_are_within_one_unit_in_each_layer(model, options, ops, tmp_path):
    written = quantized(model, quantize_outputs=True, **options)
    layers = onnxq.export(written, tmp_path, samples_for(model), max_samples=8).manifest["layers"]
    assert ops <= {layer["op"] for layer in layers if "difference" in layer}
    assert max(layer.get("difference", 0) for layer in layers) <= 1


@pytest.mark.parametrize("target", ["onnxruntime", "npu-pow2"])
@pytest.mark.parametrize("name", FUNCTIONS_OF_SUMS)
def test_a_function_of_a_sum_is_bit_for_bit_with_shifts(name, target, tmp_path):
    model = FUNCTIONS_OF_SUMS[name]
    written = quantized(model, target=target, **SHIFTS)
    exported = assert_bit_for_bit(written, samples_for(model, 16), tmp_path)
    assert "Thresholds" in {layer["op"] for layer in exported.manifest["layers"]}


@pytest.mark.parametrize("options", [{}, {"activation_bits": 5}])
@pytest.mark.parametrize("name", FUNCTIONS_OF_SUMS)
def test_a_function_of_a_sum_is_within_one_unit_with_fixed_scales(name, options, tmp_path):
    model = FUNCTIONS_OF_SUMS[name]
    written, samples = quantized(model, **options), samples_for(model)
    assert onnxq.export(written, tmp_path, samples, max_samples=8).difference <= 1


@pytest.mark.parametrize("op", ["HardSwish", "HardSigmoid"])
def test_a_gate_after_a_convolution_is_bit_for_bit_with_shifts(op, tmp_path):
    model = convolutions(f"h = {op}(a)")
    assert_bit_for_bit(quantized(model, **SHIFTS), samples_for(model), tmp_path)


@pytest.mark.parametrize("options", [SHIFTS, {"target": "npu-pow2"}, {"target": "int8-symmetric"}])
def test_squeeze_excite_in_float_is_within_one_unit(options, tmp_path):
    exported = onnxq.export(
        quantized(MOBILE, **options), tmp_path, samples_for(MOBILE), max_samples=8
    )
    layers = exported.manifest["layers"]
    assert {"Table", "GlobalAveragePool"} <= {e["op"] for e in layers if e["dtype"] == "int32"}
    assert exported.difference <= 1


@pytest.mark.parametrize("options", [SHIFTS, {}])
def test_factors_after_a_function_and_moves_are_within_one_unit(options, tmp_path):
    sizes = np.geomspace(0.02, 3, 8, dtype=np.float32)  # so uneven that they are equalized
    model = form(
        "4, 6, 6",
        """a = Conv(x, w)  e = Elu(a)  m = MaxPool <kernel_shape = [3, 3], strides = [3, 3]> (e)
        f = Flatten(m)  y = Gemm <transB = 1> (f, v)""",
        w=normal(8, 4, 1, 1) * sizes.reshape(-1, 1, 1, 1),
        v=normal(4, 32) / sizes.repeat(4),
    )
    exported = onnxq.export(quantized(model, **options), tmp_path, samples_for(model))
    ops = [layer["op"] for layer in exported.manifest["layers"]]
    assert ops[2:-1] == ["Table", "MaxPool", "Reshape", "Rescale"] and exported.difference <= 1


def test_a_wrong_reference_shows_in_the_difference(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxq.backends.integer.reference.rounding_shift", np.right_shift)
    assert onnxq.export(quantized_demo(**SHIFTS), tmp_path, digits(1)).difference == 1


@pytest.mark.parametrize(
    "modes",
    [
        'mode = "cubic", exclude_outside = 1',
        'mode = "linear", coordinate_transformation_mode = "align_corners"',
        'mode = "nearest", nearest_mode = "ceil"',
    ],
)
def test_a_resize_is_within_one_unit_in_any_mode(modes, tmp_path):
    body = f"a = Conv(x, w)  u = Resize <{modes}> (a, , factors)  y = Conv(u, w)"
    source = form("2, 10, 11", body, IMAGE, **weights(w=(2, 2, 1, 1)), factors=[1, 1, 1.09, 1.7])
    assert onnxq.export(quantized(source), tmp_path, samples_for(source)).difference <= 1
