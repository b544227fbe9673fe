"""Each profile's rules, read from the written file."""

import json

import numpy as np
import onnx
import pytest

import onnxq
from onnxq.cli import main
from tests.backends.integer.forms import (
    FORMS,
    GATES,
    IMAGE,
    digits,
    form,
    quantized,
    quantized_demo,
    samples_for,
    weights,
)
from tests.support import normal, op_types, run, sqnr, text_model


def quantizers(model):
    """Each Q and DQ, with its constant operands. None stands for a computed one."""
    stored = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    nodes = (node for node in model.graph.node if node.op_type.lower().endswith("quantizelinear"))
    return [(node, *(stored.get(name) for name in [*node.input, ""][:3])) for node in nodes]


def assert_symmetric(model):
    """Signed, with no zero point, and with int8 tensors nowhere but around a Q or a DQ."""
    onnx.checker.check_model(model, full_check=True)
    found = quantizers(model)
    integers = {t.name for t in model.graph.initializer if t.data_type == onnx.TensorProto.INT8}
    integers |= {node.output[0] for node, *_ in found if node.op_type == "QuantizeLinear"}
    readers = {node.op_type for node in model.graph.node if integers & set(node.input)}
    assert readers <= {"QuantizeLinear", "DequantizeLinear"} and readers
    for _, raw, scale, zero in found:
        assert scale.dtype == np.float32 and (scale > 0).all()
        assert raw is not None or scale.ndim == 0
        if raw is None or raw.dtype != np.int32:
            assert zero.dtype == np.int8 and not zero.any()


def test_int8_symmetric_has_steps_per_channel_and_no_int32():
    model, data = quantized_demo(target="int8-symmetric"), digits(200)
    assert_symmetric(model)
    stored = [(raw, scale) for _, raw, scale, _ in quantizers(model) if raw is not None]
    assert len(stored) == 7
    for raw, scale in stored:
        assert raw.dtype == np.int8 and raw.min() >= -127 and scale.shape == raw.shape[:1]
    assert np.mean(run(model, data)[0].argmax(1) == data["labels"]) > 0.95


def test_npu_pow2_has_one_power_of_two_for_each_tensor():
    model, data = quantized_demo(target="npu-pow2"), digits(200)
    assert_symmetric(model)
    assert all(
        scale.ndim == 0 and np.frexp(scale)[0] == 0.5 for _, _, scale, _ in quantizers(model)
    )
    assert np.mean(run(model, data)[0].argmax(1) == data["labels"]) > 0.95


@pytest.mark.parametrize(
    "source", [GATES, FORMS["moves"], FORMS["sequence"]], ids=["gates", "moves", "sequence"]
)
def test_other_forms_keep_the_symmetric_rules(source):
    model, samples = quantized(source, target="int8-symmetric"), samples_for(source)
    assert_symmetric(model)
    assert sqnr(run(source, samples)[0], run(model, samples)[0]) > 20


def test_a_table_is_read_through_a_dq_on_a_symmetric_target():
    text = "t (int64[N, 3] ids) => (float[N, 3, 8] y) { e = Gather(table, ids) y = MatMul(e, w) }"
    source = text_model(text, table=normal(40, 8), w=normal(8, 8))
    samples = {"ids": np.arange(39).reshape(13, 3)}
    model = onnxq.quantize(source, samples, target="int8-symmetric", effort="fast").model
    assert_symmetric(model)
    assert sqnr(run(source, samples)[0], run(model, samples)[0]) > 30


def test_web_keeps_depthwise_layers_in_float():
    body = "a = Conv(x, w1) d = Conv <group = 256> (a, w2) y = Conv(d, w3)"
    shapes = {"w1": (256, 256, 1, 1), "w2": (256, 1, 3, 3), "w3": (256, 256, 1, 1)}
    source = form("256, 8, 8", body, IMAGE, **weights(**shapes))
    for target, expected in {"onnxruntime": [True] * 3, "web": [True, False, True]}.items():
        model = quantized(source, target=target, all_integer=False)
        assert [layer.integer for layer in onnxq.inspect(model).layers] == expected
        assert ("Sum" in op_types(model)) == (target == "web")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "opnvino"}, "Did you mean 'openvino'"),
        ({"target": "openvino", "weight_bits": 3}, "Use 8"),
        ({"target": "int8-symmetric", "activation_bits": 4}, "Use 8"),
        ({"target": "npu-pow2", "scales": "fixed"}, "only pow2"),
    ],
)
def test_what_a_target_lacks_is_refused(options, message):
    with pytest.raises(onnxq.InputError, match=message):
        quantized(GATES, **options)


def test_the_result_says_whose_speed_it_gives():
    result = onnxq.quantize(GATES, samples_for(GATES), target="web", effort="fast")
    assert any("On web they differ" in note for note in result.notes)


def test_the_command_lists_every_target(capsys):
    names = [
        "onnxruntime",
        "openvino",
        "web",
        "int8-symmetric",
        "npu-pow2",
        "tflite",
        "qnn",
        "rknn",
    ]
    assert main(["targets"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[2:10]] == names
    assert main(["targets", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)["targets"]
    assert [target["name"] for target in listed] == names
    assert [target["activations"] for target in listed] == ["uint8"] * 3 + ["int8"] * 3 + [
        "uint8"
    ] * 2
