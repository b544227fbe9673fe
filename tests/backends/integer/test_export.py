import json

import numpy as np
import onnx
import pytest

import onnxq
from onnxq import InputError
from onnxq.cli import main
from tests.backends.integer.forms import (
    IMAGE,
    MODELS,
    digits,
    form,
    perceptron,
    quantized,
    quantized_demo,
    samples_for,
    weights,
)
from tests.support import normal, run, text_model


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def demo():
    return quantized_demo(scales="pow2")


def test_the_command_writes_what_its_manifest_lists(demo, tmp_path, capsys):
    onnx.save(demo, tmp_path / "q.onnx")
    command = ["export", str(tmp_path / "q.onnx"), "-o", str(tmp_path / "out")]
    assert main([*command, "--data", str(MODELS / "eval.npz")]) == 0
    assert "On 2 test vectors, each layer is" in capsys.readouterr().out
    assert main([*command, "--json"]) == 0
    manifest = json.loads((tmp_path / "out" / "manifest.json").read_text())
    assert json.loads(capsys.readouterr().out)["layers"] == manifest["layers"]
    assert (manifest["version"], manifest["samples"]) == (1, 0)
    entries = [entry for layer in manifest["layers"] for entry in layer["arrays"].values()]
    listed = {"manifest.json", "model.h", *(entry["file"] for entry in entries)}
    assert contents(tmp_path / "out").keys() == listed | {"model.c", "model_run.h"}
    for entry in entries:
        values = np.load(tmp_path / "out" / entry["file"])
        assert (values.dtype.name, list(values.shape)) == (entry["dtype"], entry["shape"])
        assert values.dtype.kind in "iu"


def test_two_exports_have_the_same_bytes(demo, tmp_path):
    first, second = (onnxq.export(demo, tmp_path / name, digits(1)).output for name in "ab")
    assert contents(first) == contents(second)


def test_short_biases_give_back_the_long_ones(tmp_path):
    manifest = onnxq.export(quantized_demo(all_integer=True, bias_bits=8), tmp_path).manifest
    layers = [layer for layer in manifest["layers"] if "bias" in layer["arrays"]]
    assert len(layers) == 7
    for layer in layers:
        arrays = {key: np.load(tmp_path / e["file"]) for key, e in layer["arrays"].items()}
        stored = arrays["short_bias"]
        assert (stored.dtype, layer["short_bias"]["bits"], np.abs(stored).max()) == (
            np.int8,
            8,
            127,
        )
        ratios = np.ldexp(arrays["short_bias_multipliers"], -arrays["short_bias_shifts"])
        assert np.abs(stored * ratios - arrays["bias"]).max() <= 0.51


@pytest.mark.parametrize("target", ["onnxruntime", "int8-symmetric"])
def test_a_float_layer_is_refused_by_name(target, tmp_path):
    entry = {"/conv/conv.0/Conv": {"weight_bits": 8, "input_bits": "float"}}
    (tmp_path / "plan.json").write_text(json.dumps({"version": 1, "layers": entry}))
    model = quantized_demo(plan=tmp_path / "plan.json", target=target, all_integer=True)
    with pytest.raises(InputError, match=r"float layers: '/conv/conv.0/Conv' \(Conv\)\. "):
        onnxq.export(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_float_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="float layers: '/stem/"):
        onnxq.export(MODELS / "digits.onnx", tmp_path)


def test_float_ops_are_refused_between_layers_and_listed_around_them(tmp_path):
    constants = weights(w=(4, 4, 1, 1))
    between = form("4, 3, 3", "a = Conv(x, w) s = Softmax(a) y = Conv(s, w)", IMAGE, **constants)
    with pytest.raises(InputError, match=r"between its layers: '\w+' \(Softmax\)\. "):
        onnxq.export(quantized(between), tmp_path)
    around = form("4, 3, 3", "s = Tanh(x) a = Conv(s, w) y = Softmax(a)", IMAGE, **constants)
    model, samples = quantized(around, quantize_outputs=True), samples_for(around, 1)
    manifest = onnxq.export(model, tmp_path, samples).manifest
    assert (manifest["float_before"], manifest["float_after"]) == (["Tanh"], ["Softmax"])
    entry, _ = manifest["layers"]
    stored = np.load(tmp_path / entry["arrays"]["expected"]["file"])[0].astype(int)
    values = (stored - entry["zero_point"]) * entry["scale"]
    assert np.median(np.abs(values - np.tanh(samples["x"]))) <= entry["scale"] / 2


@pytest.mark.parametrize(
    ("between", "op", "remedy"),
    [
        ("s = Softmax(a)  f = Flatten(s)  h = Tanh(f)", "Softmax", "Build the model from"),
        ("c = Gemm(a, w)  s = Sub(c, a)  h = Tanh(s)", "Sub", "Build the model from"),
        ("t = Tanh(a)  c = Gemm(t, w)  s = Add(c, t)  h = Tanh(s)", "Add", "Relu or Clip"),
    ],
)
def test_a_refusal_names_only_the_cause_and_gives_a_remedy(between, op, remedy, tmp_path):
    model = quantized(perceptron(between, **weights(w=(16, 16))))
    with pytest.raises(InputError, match=rf"layers: '\w+' \({op}\)\. .*{remedy}.*extract_model"):
        onnxq.export(model, tmp_path)


def test_a_function_after_the_last_layer_is_left_to_the_caller(tmp_path):
    model = form("12", "a = Gemm(x, w)  y = Tanh(a)", **weights(w=(12, 4)))
    manifest = onnxq.export(quantized(model, quantize_outputs=True), tmp_path).manifest
    assert (manifest["float_after"], manifest["layers"][-1]["dtype"]) == (["Tanh"], "int32")


def test_a_function_may_feed_both_a_layer_and_an_output(tmp_path):
    model = perceptron("h = Tanh(a)", "float[N, ?] y, float[N, ?] h")
    exported = onnxq.export(quantized(model), tmp_path, samples_for(model))
    assert exported.manifest["float_after"] == ["Tanh"] and exported.difference <= 1


def test_open_sizes_need_a_shape_or_data(tmp_path):
    text = "open (float[N, 4, H, 3] x) => (float[N, 4, H, 3] y) { y = Conv(x, w) }"
    source = text_model(text, **weights(w=(4, 4, 1, 1)))
    model = onnxq.quantize(source, normal(4, 4, 5, 3), all_integer=True, effort="fast").model
    with pytest.raises(InputError, match="Give --input-shape or --data"):
        onnxq.export(model, tmp_path)
    manifest = onnxq.export(model, tmp_path, input_shape="x=1x4x7x3").manifest
    assert manifest["layers"][-1]["shape"] == [1, 4, 7, 3]
    with pytest.raises(InputError, match="samples differ in shape"):
        onnxq.export(model, tmp_path, [{"x": normal(1, 4, rows, 3)} for rows in (2, 3)])


def test_another_tools_weights_may_have_a_zero_point(tmp_path):
    model = text_model(
        """other (float[N, 3] x) => (float[N, 2] y) {
        q = QuantizeLinear(x, scale, zero)  d = DequantizeLinear(q, scale, zero)
        w = DequantizeLinear(stored, scale, zero)  y = MatMul(d, w) }""",
        scale=0.125,
        zero=np.uint8(100),
        stored=np.uint8([[0, 255], [100, 7], [101, 99]]),
    )
    samples = {"x": normal(1, 3)}
    onnxq.export(model, tmp_path, samples)
    assert np.load(tmp_path / "l1_matmul_0.weights.npy").tolist() == [[-100, 0, 1], [155, -93, -1]]
    sums = np.load(tmp_path / "l1_matmul_0.expected.npy")[0]
    np.testing.assert_array_equal(sums / 64, run(model, samples)[0])


def test_nothing_of_the_users_is_replaced(demo, tmp_path, monkeypatch):
    folder = onnxq.export(demo, tmp_path / "out", digits(1)).output
    with pytest.raises(InputError, match="overlaps the input"):
        onnxq.export(demo, folder, folder / "l00_image.expected.npy")
    with pytest.raises(InputError, match="is not a folder"):
        onnxq.export(demo, folder / "model.h")
    with pytest.raises(InputError, match="Cannot write"):
        onnxq.export(demo, tmp_path / "no" / "such")
    (folder / "main.c").write_text("mine")
    before = contents(folder)
    with pytest.raises(InputError, match=r"holds main\.c"):
        onnxq.export(demo, folder)
    monkeypatch.chdir(folder)
    with pytest.raises(InputError, match="current folder"):
        onnxq.export(demo, ".")
    assert contents(folder) == before


def test_a_failed_write_leaves_the_earlier_export(demo, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    folder = onnxq.export(demo, tmp_path / "out").output
    before = contents(folder)
    monkeypatch.setattr("pathlib.Path.write_text", full)
    with pytest.raises(InputError, match="No space left"):
        onnxq.export(demo, folder, digits(1))
    assert list(tmp_path.iterdir()) == [folder] and contents(folder) == before


def test_the_prefix_must_be_a_c_name(demo, tmp_path):
    with pytest.raises(InputError, match="--prefix cannot be"):
        onnxq.export(demo, tmp_path, prefix="../x")
