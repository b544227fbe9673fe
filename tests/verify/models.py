"""A small network, quantized by onnxq and by onnxruntime's own tool, and ways to damage it."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime import quantization

import onnxq
from tests.support import normal, run, text_model

LAYERS = ["stem", "expand", "depthwise", "project", "shortcut", "head"]
_TEXT = """net (float[N, 3, 8, 8] x) => (float[N, 10] y) {
    [stem] a = Conv <pads = [1, 1, 1, 1]> (x, w0)
    [norm] b = BatchNormalization(a, gamma, beta, mean, variance)
    c = Relu(b)
    [expand] d = Conv(c, w1, b1)
    e = Relu(d)
    [depthwise] f = Conv <pads = [1, 1, 1, 1], group = 12> (e, w2, b2)
    g = Relu(f)
    [project] h = Conv(g, w3, b3)
    [shortcut] i = Conv(c, w4, b4)
    j = Add(h, i)
    k = Relu(j)
    l = Flatten(k)
    [head] m = MatMul(l, w5)
    y = Add(m, b5)
}"""


def network():
    """Its channels are uneven, so that onnxq rescales them, and it pads the depthwise ones."""
    uneven = np.geomspace(0.3, 3, 12).astype(np.float32)
    weights = {
        "w0": normal(8, 3, 3, 3, std=0.2),
        "w1": normal(12, 8, 1, 1, std=0.4) * uneven[:, None, None, None],
        "w2": normal(12, 1, 3, 3, std=0.3),
        "w3": normal(8, 12, 1, 1, std=0.4) / uneven[:, None, None],
        "w4": normal(8, 8, 1, 1, std=0.3),
        "w5": normal(512, 10, std=0.05),
    }
    sizes = {"b1": 12, "b2": 12, "b3": 8, "b4": 8, "b5": 10, "beta": 8, "mean": 8}
    biases = {name: normal(n, seed=i, std=0.2) for i, (name, n) in enumerate(sizes.items())}
    norm = {"gamma": np.linspace(-1.5, 1.5, 8), "variance": np.linspace(0.5, 2, 8)}
    return text_model(_TEXT, **weights, **biases, **norm)


def samples(count=64, seed=1):
    """Labelled with the float model's own answers."""
    x = normal(count, 3, 8, 8, seed=seed)
    return {"x": x, "labels": run(network(), {"x": x})[0].argmax(1)}


def by_onnxq(**options):
    return onnx.ModelProto.FromString(_by_onnxq(**options))


def by_onnxruntime():
    """It leaves BatchNormalization as it is. Weights of 7 bits cannot saturate on any CPU."""
    return onnx.ModelProto.FromString(_by_onnxruntime())


@functools.cache
def _by_onnxq(**options):
    result = onnxq.quantize(network(), samples(seed=0), effort="fast", all_integer=True, **options)
    return result.model.SerializeToString()


@functools.cache
def _by_onnxruntime():
    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{"x": samples(seed=0)["x"]}])

        def get_next(self):
            return next(self.feeds, None)

    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder) / "float.onnx", Path(folder) / "int8.onnx"
        onnx.save(network(), source)
        quantization.quantize_static(
            source,
            result,
            Reader(),
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
        )
        return result.read_bytes()


def damaged(model, layer, how="weights"):
    node = next(n for n in model.graph.node if n.name == layer)
    makers = {name: n for n in model.graph.node for name in n.output}
    if how == "weights":
        _edit(model, makers[node.input[1]].input[0], _shuffle_a_third)
    elif how == "scale":
        for operand in node.input[1:]:
            _edit(model, makers[operand].input[1], lambda steps: steps * 1.6)
    elif how == "bias":
        steps = _values(model, makers[node.input[2]].input[1])
        _edit(model, makers[node.input[2]].input[0], lambda integers: integers + 0.6 / steps)
    elif how == "range":
        quantizer = next(n for n in model.graph.node if node.output[0] in n.input)
        _edit(model, quantizer.input[1], lambda step: step * 24)
    return model


def _shuffle_a_third(integers):
    flat = integers.reshape(-1).copy()
    flat[::3] = np.random.default_rng(0).permutation(flat[::3])
    return flat.reshape(integers.shape)


def _values(model, name):
    return numpy_helper.to_array(next(t for t in model.graph.initializer if t.name == name))


def _edit(model, name, change):
    values = _values(model, name)
    tensor = next(t for t in model.graph.initializer if t.name == name)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(values), values.dtype), name))


def write_files(folder):
    """float.onnx, good.onnx, bad.onnx and eval.npz."""
    onnx.save(network(), folder / "float.onnx")
    onnx.save(by_onnxruntime(), folder / "good.onnx")
    onnx.save(damaged(by_onnxruntime(), "project"), folder / "bad.onnx")
    np.savez(folder / "eval.npz", **samples())
