"""The tflite target through the commands, mostly on the demo model."""

import json
import sys
from functools import partial

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from onnx.shape_inference import infer_shapes

import onnxq
from onnxq import InputError
from onnxq.cli import main
from onnxq.testing import assert_accuracy
from tests.backends.tflite.litert import (
    codes,
    converted,
    cpu_operators,
    float_codes,
    likeness,
    on_litert,
    on_micro,
    operators,
    parsed,
    samples,
)
from tests.support import normal, text_model
from tests.written import DIGITS, DIGITS_CALIB, DIGITS_EVAL, digits, weight

SMALL = text_model(
    """g (float[N, 3, 8, 8] x) => (float[N, 5] y) {
        [first] c = Conv<pads=[1,1,1,1]>(x, w0) r = Relu(c) [depthwise] d = Conv<group=15>(r, w1)
        h = HardSwish(d) f = Flatten(h) [dense] o = Gemm<transB=1>(f, w2) y = Softmax(o) }""",
    w0=weight(15, 3, 3, 3),
    w1=weight(15, 1, 3, 3),
    w2=weight(5, 540),
)
DATA = {"x": normal(48, 3, 8, 8)}


def ports(path):
    interpreter = Interpreter(str(path))
    return interpreter.get_input_details() + interpreter.get_output_details()


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return onnxq.quantize(DIGITS, digits(count=128), tmp_path_factory.mktemp("demo") / "d.tflite")


def test_the_demo_model_keeps_its_accuracy_on_litert(demo):
    content, data = demo.output.read_bytes(), np.load(DIGITS_EVAL)
    run, images = on_litert(content), data["image"].astype(np.float32).transpose(0, 2, 3, 1)
    top1 = 100 * np.mean(
        [run({"image": x[None]})["logits"].argmax() for x in images] == data["labels"]
    )
    checked = onnxq.check(DIGITS, demo.output, DIGITS_EVAL, max_drop=1)
    assert checked.passed and checked.top1 == pytest.approx(top1)
    assert (checked.runtime, checked.bytes, checked.float_kernels) == ("LiteRT", len(content), 0)
    assert not float_codes(content) and "TRANSPOSE" not in codes(content)
    found = [(p["name"], p["shape"].tolist(), p["dtype"]) for p in ports(demo.output)]
    assert found == [("image", [1, 28, 28, 1], np.float32), ("logits", [1, 10], np.float32)]
    assert any("'image' is 1x28x28x1 with its channels last" in note for note in demo.notes)


def test_vela_leaves_no_operator_to_the_cpu(tmp_path):
    pytest.importorskip("ethosu.vela")
    (path := tmp_path / "m.tflite").write_bytes(converted(SMALL, integer_io=True))
    assert cpu_operators(path, tmp_path) == 0


def test_weights_are_aligned_in_the_file(demo):
    content = np.frombuffer(demo.output.read_bytes(), np.uint8)
    buffers = parsed(content).buffers[1:]
    assert {(buffer.data.ctypes.data - content.ctypes.data) % 16 for buffer in buffers} == {0}


def test_check_has_its_limits_baselines_and_reports(demo, tmp_path, capsys):
    data, baseline, page = digits(DIGITS_EVAL), tmp_path / "b.json", tmp_path / "r.html"
    onnxq.check(DIGITS, demo.output, data, baseline=baseline, update_baseline=True, report=page)
    assert "Measured on LiteRT" in page.read_text()
    assert_accuracy(DIGITS, demo.output, data, baseline=baseline)
    with pytest.raises(AssertionError, match="SQNR"):
        assert_accuracy(DIGITS, demo.output, data, min_sqnr=90)
    with pytest.raises(InputError, match="only in ONNX files"):
        onnxq.check(DIGITS, demo.output, data, layers=True)
    with pytest.raises(InputError, match="Give the float model first"):
        onnxq.check(demo.output, DIGITS, data)
    with pytest.raises(InputError, match="Give the float model that it was made from"):
        onnxq.check(SMALL, demo.output, DATA)


def test_a_damaged_file_is_refused(demo, tmp_path):
    (cut := tmp_path / "cut.tflite").write_bytes(demo.output.read_bytes()[:2000])
    with pytest.raises(InputError, match=r"LiteRT cannot load cut\.tflite.*convert it again"):
        onnxq.check(DIGITS, cut, digits())


@pytest.mark.parametrize(
    ("shape", "before", "kernel"),
    [
        ((3, 8, 6), "Identity", (3, 3)),
        ((3, 3, 3), "Identity", (1, 1)),  # the sizes do not tell
        ((3, 9), "Identity", (3,)),
        ((8, 6, 3), "Transpose <perm = [0, 3, 1, 2]>", (3, 3)),
    ],
)
def test_check_takes_a_file_with_other_names_and_no_metadata(shape, before, kernel, tmp_path):
    source = text_model(
        f"""g (float[N, {str(shape)[1:-1]}] x) => (float[N, {", ".join("?" * len(shape))}] y,
        float[N, 4] z) {{
        t = {before} (x)  y = Conv(t, w)  p = GlobalMaxPool(y)  z = Flatten(p) }}""",
        w=weight(4, 3, *kernel),
    )
    source, data = infer_shapes(source), {"x": normal(16, *shape)}
    own = onnxq.quantize(source, data, tmp_path / "own.tflite", effort="fast").output
    model, builder = parsed(own.read_bytes()), flatbuffers.Builder()
    model.metadata = model.signatureDefs = None
    for number, tensor in enumerate(model.subgraphs[0].tensors):
        tensor.name = f"PartitionedCall:{number}"
    builder.Finish(model.Pack(builder), b"TFL3")
    (other := tmp_path / "other.tflite").write_bytes(builder.Output())
    ours, theirs = (onnxq.check(source, path, data) for path in (own, other))
    assert theirs.sqnr_db == ours.sqnr_db > 25 and theirs.notes == ours.notes
    assert theirs.notes[0].startswith("The file has fixed shapes")


def test_integer_io_has_int8_ports_and_no_conversions(tmp_path):
    path, page = tmp_path / "m.tflite", tmp_path / "r.html"
    onnxq.quantize(SMALL, DATA, path, integer_io=True, effort="fast", report=page)
    assert [(p["name"], p["dtype"]) for p in ports(path)] == [("x", np.int8), ("y", np.int8)]
    assert not {"QUANTIZE", "DEQUANTIZE"} & set(codes(path.read_bytes()))
    assert onnxq.check(SMALL, path, DATA).sqnr_db > 28
    assert "depthwise" in page.read_text()


@pytest.mark.parametrize(
    ("name", "options"), [("m.onnx", ["--target", "tflite"]), ("m.tflite", ["--target", "web"])]
)
def test_a_target_and_a_suffix_that_disagree_are_refused(name, options, tmp_path, capsys):
    words = ["quantize", str(DIGITS), "--data", str(DIGITS_CALIB), "-o", str(tmp_path / name)]
    assert main([*words, *options]) == 2
    assert "leave out --target" in " ".join(capsys.readouterr().err.split())
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_shows_before_any_work(demo, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    with pytest.raises(InputError, match="pip install ai_edge_litert"):
        onnxq.quantize(DIGITS, "missing.npz", target="tflite")
    with pytest.raises(InputError, match="pip install ai_edge_litert"):
        onnxq.check(DIGITS, demo.output, "missing.npz")


def test_only_a_quantized_file_is_replaced(tmp_path):
    (path := tmp_path / "m.tflite").write_bytes(converted(SMALL, keep_float="*"))
    write = partial(onnxq.quantize, SMALL, DATA, path, effort="fast")
    with pytest.raises(InputError, match="is not a quantized model"):
        write()
    write(overwrite=True)
    write()


@pytest.mark.parametrize("bits", [3, 4])
@pytest.mark.parametrize("runtime", [partial(on_litert, builtin=True), on_litert, on_micro])
def test_narrow_weights_are_int4(bits, runtime):
    if runtime is on_micro:
        pytest.importorskip("tflite_micro")
    content = converted(SMALL, weight_bits=bits)
    assert [types[1] for _, types in operators(content) if len(types) == 4] == ["INT4"] * 3
    assert likeness(SMALL, content, runtime) > 6 * bits - 10


def test_a_budget_takes_the_widths_that_are_stored():
    whole = len(converted(SMALL))
    result = onnxq.quantize(SMALL, DATA, target="tflite", size=whole - 500, effort="fast")
    assert len(result.model) == result.bytes <= whole - 500
    assert {entry.weight_bits for entry in result.plan.values()} == {4, 8}
    with pytest.raises(InputError, match="tflite has no weights under 4 bits"):
        onnxq.quantize(SMALL, DATA, target="tflite", average_bits=3)


def test_a_plan_may_mix_widths_and_float_arithmetic(tmp_path):
    layers = {"first": {"input_bits": "float"}, "dense": {"weight_bits": 4}}
    (plan := tmp_path / "plan.json").write_text(json.dumps({"version": 1, "layers": layers}))
    content = converted(SMALL, plan=plan)
    assert float_codes(content) == ["CONV_2D"]
    assert [types[1] for _, types in operators(content) if len(types) == 4] == [
        "FLOAT32",
        "INT8",
        "INT4",
    ]
    assert likeness(SMALL, content) > 15


@pytest.mark.parametrize(
    ("train", "options"),
    [(onnxq.finetune, {"weight_bits": 4}), (onnxq.search, {"average_bits": 6})],
)
def test_a_trained_model_is_written(train, options):
    result = train(SMALL, DATA, target="tflite", epochs=1, **options)
    assert result.steps and not float_codes(result.model)
    assert likeness(SMALL, result.model) > 15


def test_a_model_that_is_channels_last_already_keeps_its_shapes():
    model = text_model(
        """g (float[N, 6, 6, 6] x) => (float[N, 4, 4, 4] y, int64[N, 4, 4] best) {
            t = Transpose<perm=[0,3,1,2]>(x) c = Conv(t, w) y = Transpose<perm=[0,2,3,1]>(c)
            best = ArgMax<axis=1, keepdims=0>(c) }""",
        w=weight(4, 6, 3, 3),
    )
    content = converted(model)
    assert codes(content) == ["QUANTIZE", "CONV_2D", "ARG_MAX", "DEQUANTIZE"]
    assert likeness(model, content) > 10


@pytest.mark.parametrize(
    ("pixels", "grid", "floats"),
    [(2.0, 0, set()), (640.0, 0, {"CONCATENATION"}), (8.0, 16, {"MUL", "ADD", "CONCATENATION"})],
)
def test_scores_and_offsets_are_not_lost_beside_large_coordinates(pixels, grid, floats):
    model = text_model(
        """g (float[N, 4, 6, 6] x) => (float[N, 8, 6, 6] y) {
            b = Conv(x, w0) s = Sigmoid(b) offsets = Mul(s, pixels) boxes = Add(offsets, grid)
            c = Conv(x, w1) scores = Sigmoid(c) y = Concat<axis=1>(boxes, scores) }""",
        w0=weight(4, 4, 1, 1),
        w1=weight(4, 4, 1, 1, seed=1),
        pixels=pixels,
        grid=grid * np.arange(36.0).reshape(6, 6),
    )
    result = onnxq.quantize(model, samples(model, 32), target="tflite")
    assert set(float_codes(result.model)) == floats
    assert result.weakest_part.sqnr_db > 25


@pytest.mark.parametrize("activation", ["h = HardSwish(c)", "s = Sigmoid(c) h = Mul(c, s)"])
def test_narrow_channels_keep_their_precision_through_a_gate(activation):
    sizes = np.geomspace(0.3, 60, 16).reshape(-1, 1, 1, 1)
    model = text_model(
        f"""g (float[N, 8, 6, 6] x) => (float[N, 16, 4, 4] y) {{
            c = Conv(x, w0) {activation} y = Conv<group=16>(h, w1) }}""",
        w0=weight(16, 8, 1, 1) * sizes,
        w1=weight(16, 1, 3, 3) / sizes,
    )
    content = converted(model, 32)
    assert not float_codes(content)
    assert likeness(model, content) > 27  # one scale for all channels leaves about 10


def test_sizes_that_are_not_fixed_are_refused():
    model = text_model(
        "g (float[N, 3, H, W] x) => (float[] y) { y = Conv(x, w) }", w=weight(4, 3, 3, 3)
    )
    with pytest.raises(InputError, match="--input-shape"):
        onnxq.quantize(model, [{"x": normal(1, 3, n, 8)} for n in (8, 9)], target="tflite")
