"""The targets qnn and rknn: their form, 16-bit activations, and the files on QNN's compiler."""

import json

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxq
from tests.backends.integer.forms import (
    FORMS,
    FUNCTIONS_OF_SUMS,
    GATES,
    IMAGE,
    MOBILE,
    convolutions,
    digits,
    form,
    quantized,
    quantized_demo,
    samples_for,
    weights,
)
from tests.support import normal, op_types, run, sqnr, text_model
from tests.targets.qnn import ABSENT, compile_on_htp

needs_qnn = pytest.mark.skipif(bool(ABSENT), reason=ABSENT or "")
QDQ = {"QuantizeLinear", "DequantizeLinear"}
# Boxes in pixels beside scores: one 8-bit scale cannot hold both.
DETECTOR = form(
    "3, 8, 8",
    """[stem] a = Conv(x, w1, b1)  s = Sigmoid(a)  h = Mul(a, s)  u = Resize(h, , twice)
    [boxes] p = Conv(u, w2)  q = Sigmoid(p)  r = Mul(q, pixels)
    [scores] c = Conv(u, w3)  d = Sigmoid(c)  [join] y = Concat <axis = 1> (r, d)""",
    IMAGE,
    **weights(w1=(16, 3, 1, 1), b1=(16,), w2=(4, 16, 1, 1), w3=(3, 16, 1, 1)),
    twice=[1.0, 1, 2, 2],
    pixels=640.0,
)
ATTENTION = form(
    "6, 16",
    """n = LayerNormalization(x, gain, b)  m = MatMul(n, w1)  q = Add(m, b)  k = MatMul(n, w2)
    t = Transpose <perm = [0, 2, 1]> (k)  s = MatMul(q, t)  c = Where(later, masked, s)
    p = Softmax(c)  v = MatMul(p, n)  y = MatMul(v, w3)""",
    "float[N, ?, ?] y",
    **weights(b=(16,), w2=(16, 16), w3=(16, 16)),
    w1=normal(16, 16, std=0.05),
    gain=1 + normal(16, std=0.2),
    later=np.triu(np.ones((6, 6), bool), 1),
    masked=-1e9,
)
TIED = form("12", "a = Gemm <transB = 1> (x, w)  r = Relu(a)  y = Gemm(r, w)", **weights(w=(8, 12)))
MODELS = {
    **{name: FORMS[name] for name in ("residual", "joins", "sequence")},
    "mobile": MOBILE,
    "gelu": FUNCTIONS_OF_SUMS["gelu"],
    "attention": ATTENTION,
    "tied": TIED,
}


def one_by_one(model, samples):
    name = model.graph.input[0].name
    return np.concatenate([run(model, {name: sample[None]})[0] for sample in samples])


def assert_near_float(source, model, least_db, runner=None):
    samples = samples_for(source)
    got = runner(samples["x"]) if runner else one_by_one(model, samples["x"])
    assert sqnr(run(source, samples)[0], got) > least_db


def assert_enclosed(model):
    """Each op reads DQs and is read by Qs, and writes the type that it reads."""
    onnx.checker.check_model(model, full_check=True)
    stored = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    makers = {name: node for node in model.graph.node for name in node.output}
    for node in model.graph.node:
        if node.op_type in QDQ:
            assert len(node.input) == 3
            continue
        before = [makers[name] for name in node.input if name in makers]
        after = [n for n in model.graph.node if set(n.input) & set(node.output)]
        assert {n.op_type for n in before} == {"DequantizeLinear"}
        assert {n.op_type for n in after} == {"QuantizeLinear"}
        assert len({stored[n.input[2]].dtype for n in [before[0], *after]}) == 1


@pytest.mark.parametrize("target", ["qnn", "rknn"])
def test_every_op_of_the_demo_model_is_in_integers_at_a_batch_of_one(target):
    model, data = quantized_demo(target=target), digits(100)
    assert_enclosed(model)
    for value in (model.graph.input[0], model.graph.output[0]):
        assert value.type.tensor_type.shape.dim[0].dim_value == 1
    assert np.mean(one_by_one(model, data["image"]).argmax(1) == data["labels"]) > 0.95


@needs_qnn
def test_qnn_takes_the_demo_model_whole():
    model, data = quantized_demo(target="qnn"), digits(40)
    compiled = compile_on_htp(model)
    assert compiled.whole
    theirs = compiled.outputs(data["image"])
    assert sqnr(one_by_one(model, data["image"]), theirs) > 25
    assert np.mean(theirs.argmax(1) == data["labels"]) >= 0.95


@needs_qnn
@pytest.mark.parametrize(("bits", "least_db"), [(8, 15), (16, 30)])
@pytest.mark.parametrize("name", MODELS)
def test_qnn_takes_other_forms_whole(name, bits, least_db):
    model = quantized(MODELS[name], target="qnn", activation_bits=bits)
    compiled = compile_on_htp(model)
    assert compiled.whole
    assert_near_float(MODELS[name], model, least_db, compiled.outputs)


@needs_qnn
def test_qnn_looks_a_table_up_in_integers():
    text = "t (int64[N, 3] ids) => (float[N, 3, 8] y) { e = Gather(table, ids) y = MatMul(e, w) }"
    source = text_model(text, table=normal(40, 8), w=normal(8, 8))
    samples = {"ids": np.arange(39).reshape(13, 3)}
    result = onnxq.quantize(source, samples, target="qnn", effort="fast")
    compiled = compile_on_htp(result.model)
    assert compiled.whole and not result.float_layers
    assert sqnr(run(source, samples)[0], compiled.outputs(samples["ids"])) > 28


@needs_qnn
def test_the_fallback_gives_16_bits_and_a_saved_plan_replays_it(tmp_path):
    samples, plan = samples_for(DETECTOR, 32), tmp_path / "plan.json"
    result = onnxq.quantize(DETECTOR, samples, target="qnn", save_plan=plan)
    saved = json.loads(plan.read_text())
    assert saved["version"] == 3 and saved["layers"]["stem"]["input_bits"] == 8
    assert not result.float_layers and any("16-bit" in note for note in result.notes)
    assert onnxq.quantize(DETECTOR, samples, target="qnn", plan=plan).model == result.model
    compiled = compile_on_htp(result.model)
    expected, got = run(DETECTOR, samples)[0][:4], compiled.outputs(samples["x"][:4])
    assert compiled.whole and min(sqnr(expected[:, c], got[:, c]) for c in range(7)) > 25


def test_boxes_and_scores_that_8_bits_cannot_join_are_named():
    samples = samples_for(DETECTOR, 32)
    with pytest.raises(onnxq.AccuracyError, match="--keep-float 'join'"):
        onnxq.quantize(DETECTOR, samples, target="qnn", activation_bits=8, effort="fast")
    result = onnxq.quantize(DETECTOR, samples, target="rknn", effort="fast")
    assert any("not all in integers" in note and "Concat 'join'" in note for note in result.notes)


@settings(max_examples=4, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([8, 16]), min_size=4, max_size=4))
def test_any_mix_of_widths_converts_between_ops(tmp_path_factory, widths):
    names = [layer.name for layer in onnxq.inspect(GATES).layers]
    layers = {name: {"input_bits": bits} for name, bits in zip(names, widths, strict=True)}
    plan = tmp_path_factory.mktemp("plan") / "plan.json"
    plan.write_text(json.dumps({"version": 3, "layers": layers}))
    model = quantized(GATES, target="qnn", plan=plan)
    assert_enclosed(model)
    assert [layer.input_bits for layer in onnxq.inspect(model).layers] == widths
    assert_near_float(GATES, model, 22, compile_on_htp(model).outputs if not ABSENT else None)


def test_16_bit_inputs_and_outputs_are_uint16():
    model = quantized(GATES, target="qnn", activation_bits=16, integer_io=True)
    assert model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.UINT16
    assert onnxq.check(GATES, model, samples_for(GATES)).sqnr_db > 32


def test_export_and_integer_training_refuse_16_bits(tmp_path):
    wide = {"target": "qnn", "activation_bits": 16}
    with pytest.raises(onnxq.InputError, match="no 16-bit"):
        onnxq.export(quantized(TIED, **wide), tmp_path / "c")
    with pytest.raises(onnxq.InputError, match="no 16-bit"):
        onnxq.finetune(GATES, samples_for(GATES, 24), integer=True, loss="mse", **wide)


def test_a_large_bias_costs_16_bit_layers_no_precision():
    source = form("16", "y = Gemm(x, w, b)", w=normal(16, 8), b=[30.0] * 8)
    assert_near_float(source, quantized(source, target="qnn", activation_bits=16), 55)


def test_rknn_gets_convs_for_a_global_pool_and_an_opset_that_it_reads():
    body = "a = Conv(x, w1)  g = Gelu(a)  m = GlobalAveragePool(g)  y = Conv(m, w2)"
    source = form("4, 14, 8", body, IMAGE, **weights(w1=(8, 4, 1, 1), w2=(3, 8, 1, 1)))
    source.opset_import[0].version, source.ir_version = 21, 10
    model = quantized(source, target="rknn")
    onnx.checker.check_model(model, full_check=True)
    assert model.opset_import[0].version == 19 and op_types(model).count("Conv") == 4
    assert_near_float(source, model, 28)


def test_rknn_refuses_an_op_that_its_opset_lacks():
    source = convolutions("h = Swish(a)")
    source.opset_import[0].version, source.ir_version = 24, 12
    with pytest.raises(onnxq.InputError, match="no opset past 19, and the Swish"):
        quantized(source, target="rknn")


def test_a_free_size_other_than_the_batch_must_be_given():
    source = form("4, H, 6", "y = Conv(x, w)", IMAGE, **weights(w=(4, 4, 1, 1)))
    samples = normal(8, 4, 5, 6)
    with pytest.raises(onnxq.InputError, match=r"--input-shape x=\?x4x\?x6"):
        onnxq.quantize(source, samples, target="qnn")
    result = onnxq.quantize(source, samples, target="qnn", input_shape="2x4x5x6", effort="fast")
    assert any("only x=2x4x5x6" in note for note in result.notes)


@pytest.mark.parametrize("target", ["qnn", "rknn"])
def test_a_batch_of_n_stays_free_in_every_input(target):
    source = text_model(
        """two (float[B, 4, H, 6] x, float[B, 4, 1, 1] gain) => (float[B, 4, 1, 1] y) {
        a = Conv(x, w)  m = Mul(a, gain)  p = GlobalAveragePool(m)  y = Conv(p, w) }""",
        **weights(w=(4, 4, 1, 1)),
    )
    samples = {"x": normal(16, 4, 5, 6), "gain": normal(16, 4, 1, 1)}
    result = onnxq.quantize(source, samples, target=target, input_shape="x=Nx4x5x6", effort="fast")
    assert sum("The batch size 'B' is free" in note for note in result.notes) == 1
    assert sqnr(run(source, samples)[0], run(result.model, samples)[0]) > 20
    assert ("GlobalAveragePool" in op_types(result.model)) == (target == "qnn")
    if target == "qnn" and not ABSENT:
        assert compile_on_htp(result.model, B=1).whole
    with pytest.raises(onnxq.InputError, match="only the first size may be N"):
        onnxq.quantize(source, samples, target=target, input_shape="x=1x4xNx6")


@needs_qnn
@pytest.mark.parametrize(
    ("body", "bits"),
    [
        # Both constants are stored as 255.
        ("s = Sigmoid(a)  m = Mul(s, three)  t = Tanh(m)  y = Add(t, half)", 8),
        ("c = Clip(a, , half)  y = Sub(a, c)", 16),
        ("y = Pad(a, border, three)", 8),
        ("y = Pow(a, two)", 8),
        ("y = InstanceNormalization(a, gain, offset)", 8),
        ("y = InstanceNormalization(a, gain, offset)", 16),
    ],
)
def test_qnn_gets_an_ops_constants_right(body, bits):
    numbers = {"half": 0.5, "two": 2.0, "three": 3.0, "border": [0, 0, 1, 0, 0, 0, 0, 2]}
    stored = weights(w=(4, 4, 1, 1), gain=(4,), offset=(4,))
    source = form("4, 3, 3", f"a = Conv(x, w)  {body}", IMAGE, **stored, **numbers)
    compiled = compile_on_htp(quantized(source, target="qnn", activation_bits=bits))
    assert compiled.whole
    assert_near_float(source, None, 22, compiled.outputs)


def resizing(factor, mode="nearest", positions="half_pixel", rounding="round_prefer_floor"):
    attributes = f'mode = "{mode}", coordinate_transformation_mode = "{positions}"'
    node = f'Resize <{attributes}, nearest_mode = "{rounding}">'
    return f"s = Constant <value_floats = [1.0, 1.0, {factor}, {factor}]> ()  h = {node} (a, , s)"


@needs_qnn
@pytest.mark.parametrize(
    ("between", "gathers"),
    [
        ("h = AveragePool <kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1> (a)", 0),
        (
            "h = AveragePool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], "
            "ceil_mode = 1, count_include_pad = 1> (a)",
            6,
        ),
        ("h = AveragePool <kernel_shape = [5, 5], strides = [2, 2], pads = [0, 0, 1, 1]> (a)", 10),
        (resizing(2.0), 0),
        (resizing(2.0, "linear"), 0),
        (resizing(2.0, rounding="floor"), 2),
        (resizing(0.7, positions="align_corners"), 2),
        (resizing(1.3, "linear"), 4),
    ],
)
def test_qnn_reads_the_positions_that_onnxruntime_does(between, gathers):
    source = convolutions(between)
    model = quantized(source, target="qnn", activation_bits=8)
    compiled = compile_on_htp(model)
    assert compiled.whole and op_types(model).count("Gather") == gathers
    assert_near_float(source, model, 25, compiled.outputs)


@pytest.mark.parametrize(
    ("target", "bits", "remedy"),
    [
        ("onnxruntime", 16, "2 to 8, or --target qnn"),
        ("rknn", 16, "8, or --target qnn"),
        ("qnn", 12, "8 or 16, or another target"),
    ],
)
def test_a_width_that_the_target_lacks_is_refused(target, bits, remedy):
    with pytest.raises(onnxq.InputError, match=f"{bits} bits, which the target {target}.*{remedy}"):
        quantized(GATES, target=target, activation_bits=bits)
