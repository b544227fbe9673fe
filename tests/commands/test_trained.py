"""Models that come with quantizers, against their own outputs with no graph optimization."""

import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

import onnxq
from tests.support import normal, op_types, run, sqnr

X = normal(32, 8, 6, 6)
FRESH = normal(16, 8, 6, 6, seed=1)
INT4 = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
STEP = 0.05  # of the outputs
MIDDLE, SYMMETRIC = np.uint8(120), np.int8(0)  # zero points


class Net:
    """Writes a model as an exporter of quantization-aware training would."""

    def __init__(self, stored=False, opset=13):
        self.nodes, self.stored, self.opset = [], stored, opset
        self.weights, self.steps = [], []  # the quantized weights, and the activations' scales

    def op(self, kind, *inputs, **attrs):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        name = f"{kind}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [f"{name}_out"], name, **attrs))
        return f"{name}_out"

    def constant(self, values):
        values = np.asarray(values)
        values = values.astype(np.float32) if values.dtype == np.float64 else values
        return self.op("Constant", value=numpy_helper.from_array(values))

    def rounded(self, x, step=0.04, zero=MIDDLE, top=None):
        self.steps.append(np.float32(step))
        integers = self.op("QuantizeLinear", x, step, zero)
        if top is not None:
            integers = self.op("Clip", integers, "", type(zero)(top))
        return self.op("DequantizeLinear", integers, step, zero)

    def weight(self, *shape, axis=0, peak=127, zero=SYMMETRIC):
        rng = np.random.default_rng(len(self.nodes))
        values = rng.integers(-peak, peak + 1, shape)
        count = () if axis is None else shape[axis]
        fan_in = values.size / shape[axis or 0]
        scales = (rng.uniform(1, 1.5, count) / peak / np.sqrt(fan_in)).astype(np.float32)
        self.weights.append(values)
        given, integers = (scales, np.full(count, zero)), (values + int(zero)).astype(zero.dtype)
        if not self.stored:
            spread = np.reshape(scales, (-1, *[1] * (len(shape) - 1 - (axis or 0))))
            floats = (values + rng.uniform(-0.4, 0.4, shape)) * spread
            integers = self.op("QuantizeLinear", floats, *given, axis=axis)
        return self.op("DequantizeLinear", integers, *given, axis=axis)

    def conv(self, x, channels=(8, 8), **form):
        bias = normal(channels[0], std=0.1, seed=len(self.nodes))
        return self.op("Conv", x, self.weight(*channels, 3, 3, **form), bias, pads=[1] * 4)

    def norm(self, x):
        gain = np.linspace(-1.1, 1.2, 8)
        return self.op("BatchNormalization", x, gain, gain / 5, gain / 7, np.abs(gain))

    def model(self, result, rank=4):
        self.nodes.append(helper.make_node("Identity", [result], ["y"]))
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["N", *X.shape[1:]])
        y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None] * rank)
        opsets = [helper.make_opsetid("", self.opset)]
        graph = helper.make_graph(self.nodes, "g", [x], [y])
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def residual(net, top=None, **form):
    """With a quantizer after every block, as torch writes it."""
    zero = np.uint8(120 if top is None else top // 2)
    x = net.rounded("x", 0.03, zero, top)
    first = net.rounded(net.op("Relu", net.norm(net.conv(x, **form))), 0.02, np.uint8(0), top)
    second = net.rounded(net.conv(first, **form), 0.035, zero, top)
    both = net.rounded(net.op("Relu", net.op("Add", first, second)), 0.025, np.uint8(0), top)
    pooled = net.op("MaxPool", both, kernel_shape=[2, 2], strides=[2, 2])
    flat = net.op("Flatten", net.rounded(pooled, 0.025, np.uint8(0), top))
    head = net.op("Gemm", flat, net.weight(10, 72, **form), normal(10, std=0.1), transB=1)
    return net.model(net.rounded(head, STEP, zero, top), rank=2)


def inputs_only(net):
    """As for TensorRT: int8 on each layer's input, and a Transpose after a weight's DQ."""
    zero = np.int8(0)
    first = net.op("Relu", net.norm(net.conv(net.rounded("x", 0.03, zero))))
    left, right = (net.conv(net.rounded(first, 0.03, zero)) for _ in range(2))
    flat = net.op("Flatten", net.op("Relu", net.op("Concat", left, right, axis=1)))
    weight = net.op("Transpose", net.weight(10, 576))
    head = net.op("MatMul", net.rounded(flat, 0.02, zero), weight)
    return net.model(net.rounded(head, STEP, zero), rank=2)


def channels_last(net):
    """As tf2onnx writes it."""
    x = net.rounded(net.op("Transpose", "x", perm=[0, 2, 3, 1]), 0.03, np.int8(-3))
    for step in (0.02, STEP):
        weight = net.op("Transpose", net.weight(3, 3, 8, 8, axis=3), perm=[3, 2, 0, 1])
        x = net.op("Conv", net.op("Transpose", x, perm=[0, 3, 1, 2]), weight, pads=[1] * 4)
        x = net.op("Clip", net.op("Transpose", x, perm=[0, 2, 3, 1]), 0.0, 3.0)
        x = net.rounded(x, step, np.int8(-128))
    return net.model(x)


def unfused(net):
    """A quantizer after every op, and so two in a row."""
    x = net.rounded(net.norm(net.rounded(net.conv(net.rounded("x")))), 0.045)
    x = net.rounded(net.op("HardSigmoid", net.rounded(x, 0.3)), 1 / 255, np.uint8(0))
    return net.model(net.rounded(net.conv(x), STEP))


def reshaped(net):
    """Lowering pads the depthwise layer's channels, and makes a Conv of the ConvTranspose."""
    x = net.rounded(net.conv(net.rounded("x"), (12, 8)))
    x = net.rounded(net.op("Conv", x, net.weight(12, 1, 3, 3), group=12))
    x = net.rounded(net.conv(x, (8, 12)))
    x = net.op("ConvTranspose", x, net.weight(8, 4, 2, 2, axis=1), strides=[2, 2])
    return net.model(net.rounded(x, STEP))


def literal(model, x=FRESH):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})[0]


def assert_within_a_step(model, got):
    steps = np.abs(got - literal(model)) / STEP
    assert steps.max() < 1.01
    assert (steps > 0.5).mean() < 0.1


def constants(model, dtype):
    arrays = map(numpy_helper.to_array, model.graph.initializer)
    return [values for values in arrays if values.dtype == dtype]


TRAINED = {
    "float weights": lambda: residual(Net()),
    "int8 weights": lambda: residual(Net(stored=True)),
    "one scale": lambda: residual(Net(), axis=None),
    "reduced range": lambda: residual(Net(), top=127),
    "four bits": lambda: residual(Net(), top=15, peak=7),
    "int4 weights": lambda: residual(Net(opset=21), peak=7, zero=np.zeros((), INT4)),
    "odd range": lambda: residual(Net(), top=200),
    "uint8 weights": lambda: residual(Net(), axis=None, zero=np.uint8(128)),
    "opset 21": lambda: residual(Net(opset=21)),
    "inputs only": lambda: inputs_only(Net()),
    "channels last": lambda: channels_last(Net(stored=True)),
    "unfused": lambda: unfused(Net()),
    "reshaped": lambda: reshaped(Net()),
}


@pytest.mark.parametrize("data", [None, X], ids=["no data", "data"])
@pytest.mark.parametrize("kind", TRAINED)
def test_a_trained_model_keeps_its_outputs_on_integer_kernels(kind, data):
    model = TRAINED[kind]()
    result = onnxq.quantize(model, data)
    onnx.checker.check_model(result.model, full_check=True)
    assert_within_a_step(model, run(result.model, {"x": FRESH})[0])
    assert result.integer_kernels >= 2
    assert result.float_kernels == 0
    assert "BatchNormalization" not in op_types(result.model)


def test_the_trained_numbers_are_in_the_file():
    net = Net()
    written = onnxq.quantize(residual(net), X).model
    stored = [values for values in constants(written, np.int8) if values.size > 500]
    signs = np.sign(np.linspace(-1.1, 1.2, 8))[:, None, None, None]  # of the folded gains
    for trained in (net.weights[0] * signs, *net.weights[1:]):
        assert any(np.array_equal(trained, values) for values in stored)
    scales = {values.item() for values in constants(written, np.float32) if values.size == 1}
    assert scales == set(map(float, net.steps))


def test_narrow_weights_are_packed():
    result = onnxq.quantize(residual(Net(), peak=7))
    assert {entry.weight_bits for entry in result.plan.values()} == {4}


def test_weights_that_int8_cannot_hold_stay_uint8():
    net = Net()
    values = np.random.default_rng(0).integers(0, 256, (8, 8, 3, 3)).astype(np.uint8)
    weight = net.op("DequantizeLinear", values, 0.001, np.uint8(100))
    model = net.model(net.rounded(net.op("Conv", net.rounded("x"), weight), STEP))
    result = onnxq.quantize(model)
    assert any(np.array_equal(values, own) for own in constants(result.model, np.uint8))
    assert result.integer_kernels == 1
    assert_within_a_step(model, run(result.model, {"x": FRESH})[0])
    other = onnxq.quantize(model, X, target="openvino")
    assert any("rounded again" in note for note in other.notes)


def partly(net):
    x = net.op("Relu", net.norm(net.conv(net.rounded("x"))))
    x = net.op("Relu", net.op("Conv", x, normal(32, 8, 3, 3, std=0.1)))
    return net.model(net.op("Conv", x, normal(8, 32, 3, 3, std=0.1)))


def weights_only(net):
    flat = net.op("Flatten", net.op("Relu", net.conv("x")))
    return net.model(net.op("MatMul", flat, net.weight(288, 2048, axis=1)), rank=2)


@pytest.mark.parametrize("data", [None, X], ids=["no data", "data"])
@pytest.mark.parametrize("make", [partly, weights_only])
def test_the_rest_is_fitted(make, data):
    net = Net()
    model = make(net)
    result = onnxq.quantize(model, data, all_integer=data is not None)
    assert sqnr(literal(model), run(result.model, {"x": FRESH})[0]) > 28
    assert result.float_kernels == 0 or data is None
    stored = [np.abs(values) for values in constants(result.model, np.int8)]
    assert all(any(np.array_equal(np.abs(w), own) for own in stored) for w in net.weights)


def test_integer_inputs_and_outputs_stay():
    net = Net()
    x = net.op("DequantizeLinear", "x", 0.02, np.uint8(128))
    model = net.model(net.op("QuantizeLinear", net.conv(x), STEP, np.int8(3)))
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT8
    pixels = np.random.default_rng(0).integers(0, 256, X.shape).astype(np.uint8)
    result = onnxq.quantize(model)
    assert result.integer_kernels == 1
    (got,) = run(result.model, {"x": pixels})
    assert np.abs(got.astype(int) - literal(model, pixels)).max() <= 1


@pytest.mark.parametrize(
    "options",
    [
        {"target": "int8-symmetric"},
        {"target": "openvino"},
        {"all_integer": True},
        {"keep_float": ["Conv"]},
        {"effort": "fast"},
    ],
    ids=str,
)
def test_other_forms_keep_the_outputs(options):
    model = inputs_only(Net())
    assert_within_a_step(model, literal(onnxq.quantize(model, X, **options).model))


@pytest.mark.parametrize("data", [None, X], ids=["no data", "data"])
def test_a_saved_plan_gives_the_same_file(data, tmp_path):
    model, plan = residual(Net(), top=127), tmp_path / "plan.json"
    first = onnxq.quantize(model, data, save_plan=plan).model
    assert onnxq.quantize(model, data, plan=plan).model == first


def test_the_other_commands_take_the_pair_of_files(tmp_path):
    model, path = residual(Net()), tmp_path / "out.onnx"
    onnxq.quantize(model, X, path, report=tmp_path / "report.html")
    assert "If" in op_types(onnx.load(path))
    checked = onnxq.check(model, path, FRESH, layers=True, min_sqnr=25)
    assert checked.passed
    assert [(n.weight_bits, n.integer) for n in checked.layers] == [(8, True)] * 3
    assert min(layer.sqnr_db for layer in checked.layers) > 20
    assert [layer.weight_bits for layer in onnxq.inspect(path).layers] == [8] * 3
    onnxq.export(path, tmp_path / "firmware")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"weight_bits": 4}, "--weight-bits"),
        ({"average_bits": 5}, "--average-bits"),
        ({"scales": "pow2"}, "--scales pow2"),
        ({"target": "int8-symmetric"}, "--target int8-symmetric"),
    ],
)
def test_options_that_would_change_trained_scales_are_refused(options, named):
    with pytest.raises(onnxq.InputError, match=f"already quantized, and {named} would"):
        onnxq.quantize(residual(Net()), X, **options)


def test_what_cannot_be_improved_is_refused():
    model = residual(Net())
    with pytest.raises(onnxq.InputError, match="already quantized, by onnxq"):
        onnxq.quantize(onnxq.quantize(model).model, X)
    with pytest.raises(onnxq.InputError, match="trains only float models"):
        onnxq.finetune(model, X)
    for fault, given in {
        "each channel": (np.full(8, 0.1), np.zeros(8, np.uint8)),
        "type int16": (0.1, np.int16(0)),
        "positive number": (0.0, np.int8(0)),
    }.items():
        net = Net(opset=21)
        x = net.op("DequantizeLinear", net.op("QuantizeLinear", "x", *given), *given)
        with pytest.raises(onnxq.InputError, match=fault):
            onnxq.quantize(net.model(net.conv(x)), X)
    net = Net()
    weight = net.op("DequantizeLinear", np.ones((8, 8, 1, 1), np.int8), np.ones(5), axis=0)
    with pytest.raises(onnxq.InputError, match="do not fit its input"):
        onnxq.quantize(net.model(net.op("Conv", "x", weight)), X)
    net = Net()
    integers = net.op("QuantizeLinear", "x", 0.1, np.uint8(0))
    sums = net.op("ConvInteger", integers, np.ones((8, 8, 1, 1), np.uint8))
    with pytest.raises(onnxq.InputError, match="its ConvInteger nodes work on integers"):
        onnxq.quantize(net.model(net.op("Cast", sums, to=1)), X)


RUNNER = """
import sys, numpy as np, onnxruntime as ort
options = ort.SessionOptions()
options.intra_op_num_threads = 1
for name in sys.argv[1:]:
    session = ort.InferenceSession(name + ".onnx", options)
    np.save(name + ".npy", session.run(None, {"x": np.load("x.npy")})[0])
"""


def test_trained_weights_do_not_saturate_without_vnni(tmp_path):
    if not shutil.which("valgrind") or platform.machine() != "x86_64":
        pytest.skip("needs valgrind on x86-64, which hides VNNI")
    model, products = residual(Net(stored=True)), weights_only(Net())
    written = {
        "safe": onnxq.quantize(model),
        "unsafe": onnxq.quantize(model, target="openvino"),
        "dynamic": onnxq.quantize(products),
    }
    assert written["dynamic"].integer_kernels == 1
    for name, result in written.items():
        onnx.save(result.model, tmp_path / f"{name}.onnx")
    np.save(tmp_path / "x.npy", FRESH)
    command = ["valgrind", "--tool=none", "-q", sys.executable, "-c", RUNNER, *written]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=600)
    assert_within_a_step(model, np.load(tmp_path / "safe.npy"))
    assert np.abs(np.load(tmp_path / "unsafe.npy") - literal(model)).max() > 2 * STEP
    assert sqnr(literal(products), np.load(tmp_path / "dynamic.npy")) > 35
