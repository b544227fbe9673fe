"""Written files on the runtimes that they are written for."""

import sys

import numpy as np
import onnx
import pytest

import onnxq
from tests.backends.integer.forms import (
    IMAGE,
    digits,
    form,
    quantized,
    quantized_demo,
    samples_for,
    weights,
)
from tests.support import run, sqnr
from tests.targets import on_tract
from tests.targets.engines import ENGINES, compile_on_openvino


def needs(target):
    return pytest.mark.skipif(bool(ENGINES[target].absent), reason=ENGINES[target].absent or "")


@pytest.mark.parametrize(
    ("target", "options"),
    [
        pytest.param("openvino", {}, marks=needs("openvino")),
        pytest.param("openvino", {"activation_bits": 6}, marks=needs("openvino")),
        pytest.param("web", {}, marks=needs("web")),
    ],
)
def test_the_demo_model_keeps_its_top1(target, options, tmp_path):
    model, data = quantized_demo(target=target, **options), digits(200)
    onnx.save(model, tmp_path / "q.onnx")
    ours, theirs = run(model, data)[0], ENGINES[target].outputs(tmp_path / "q.onnx", data["image"])
    top1 = [100 * np.mean(scores.argmax(1) == data["labels"]) for scores in (ours, theirs)]
    assert top1[1] > 95 and abs(top1[0] - top1[1]) <= 0.5
    assert sqnr(ours, theirs) > 30


@needs("openvino")
def test_openvino_runs_integer_kernels_and_reports_to_no_one(tmp_path):
    onnx.save(quantized_demo(target="openvino"), tmp_path / "q.onnx")
    kernels = [
        op.get_rt_info()
        for op in compile_on_openvino(tmp_path / "q.onnx").get_runtime_model().get_ops()
    ]
    types = [
        k["runtimePrecision"].astype(str)
        for k in kernels
        if k["layerType"].astype(str) == "Convolution"
    ]
    assert types.count("u8") >= 5
    assert sys.modules["openvino.tools.ovc.telemetry_utils"].tm.__name__.endswith("stub")


@pytest.mark.parametrize(
    ("target", "window"),
    [
        pytest.param("openvino", "pads = [1, 1, 1, 1]", marks=needs("openvino")),
        ("onnxruntime", "strides = [2, 2], ceil_mode = 1"),
        ("onnxruntime", "strides = [2, 2], ceil_mode = 1, pads = [1, 1, 1, 1]"),
    ],
)
def test_a_pool_that_counts_its_padding_is_right(target, window, tmp_path):
    pool = f"v = AveragePool <kernel_shape = [3, 3], count_include_pad = 1, {window}> (a)"
    source = form(
        "4, 8, 8",
        f"a = Conv(x, w, b) {pool} y = Conv(v, w)",
        IMAGE,
        **weights(w=(4, 4, 1, 1), b=(4,)),
    )
    samples, file = samples_for(source), tmp_path / "q.onnx"
    onnx.save(quantized(source, target=target), file)
    got = (
        ENGINES[target].outputs(file, samples["x"]) if target in ENGINES else run(file, samples)[0]
    )
    assert sqnr(run(source, samples)[0].reshape(-1), got.reshape(-1)) > 28


@needs("openvino")
def test_openvino_does_not_saturate_on_an_odd_number_of_channels(tmp_path):
    # Neighbours cancel in onnxruntime's order, and add up in OpenVINO's at every other tap.
    rows = np.resize([1.0, -1, -1, 1], (16, 3, 3, 5))
    source = form("5, 8, 8", "y = Conv(x, w)", IMAGE, w=rows.transpose(0, 3, 1, 2))
    samples, file = np.random.default_rng(0).random((8, 5, 8, 8), np.float32), tmp_path / "q.onnx"
    onnxq.quantize(source, samples, file, target="openvino", all_integer=True, effort="fast")
    expected = run(source, {"x": samples})[0].reshape(8, -1)
    assert sqnr(expected, ENGINES["openvino"].outputs(file, samples)) > 35


@pytest.mark.skipif(bool(on_tract.ABSENT), reason=on_tract.ABSENT or "")
@pytest.mark.parametrize("target", ["onnxruntime", "int8-symmetric", "npu-pow2"])
def test_tract_agrees_with_onnxruntime(target, tmp_path):
    model, data = quantized_demo(target=target), digits(20)
    onnx.save(model, tmp_path / "q.onnx")
    assert (
        sqnr(run(model, data)[0], on_tract.tract_outputs(tmp_path / "q.onnx", data["image"])) > 35
    )
