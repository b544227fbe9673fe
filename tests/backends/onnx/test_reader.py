import numpy as np
import pytest

from onnxq.backends.onnx.reader import Constants, channel_values, read_layers
from onnxq.graph.load import load_graph
from onnxq.graph.read import read_model
from onnxq.numerics.qparams import QParams, QuantSpec
from tests.backends.integer.forms import quantized_demo
from tests.support import text_model

QUANTIZED, SCALES = np.int8([[1, -4], [3, 2], [0, 1]]), np.float32([0.5, 0.25])
INPUT = "q = QuantizeLinear(x, scale, zero) c = Clip(q, , top) d = DequantizeLinear(c, scale, zero)"


def graph_of(body):
    constants = {
        "quantized": QUANTIZED,
        "scales": SCALES,
        "scale": 0.125,
        "one": 1.0,
        "plain": QUANTIZED * SCALES,
    }
    constants |= {"zero": np.uint8(7), "top": np.uint8(31), "zeros": np.int8([1, -127])}
    text = f"g (float[N, 3] x) => (float[N, 2] y) {{ {INPUT} {body} }}"
    return load_graph(read_model(text_model(text, **constants)))


@pytest.mark.parametrize(
    ("weight", "integer"),
    [
        ("w = DequantizeLinear(quantized, scales)", True),
        ("f = Cast <to = 1> (quantized)  w = Mul(f, scales)", False),
        ("f = DequantizeLinear(quantized, one)  w = Mul(f, scales)", False),
    ],
)
def test_values_and_scales_are_found_in_each_form(weight, integer):
    (layer,) = read_layers(graph_of(f"{weight} y = MatMul(d, w)"))
    assert (layer.values.tolist(), layer.scales.tolist()) == (QUANTIZED.tolist(), SCALES.tolist())
    assert (layer.bits, layer.input, layer.integer) == (3, QParams(0.125, 7, QuantSpec(5)), integer)


def test_float_weights_and_float_inputs_are_told_apart():
    (layer,) = read_layers(graph_of("y = MatMul(d, plain)"))
    assert (layer.bits, layer.scales, layer.integer) == (None, None, False)
    (layer,) = read_layers(graph_of("w = DequantizeLinear(quantized, scales)  y = MatMul(x, w)"))
    assert (layer.bits, layer.input, layer.integer) == (3, None, False)


def test_channel_values_lose_their_zero_points_and_need_the_right_axis():
    graph = graph_of(
        "w = DequantizeLinear <axis = -1> (quantized, scales, zeros)  y = MatMul(d, w)"
    )
    weight, constants = graph.nodes[-1].inputs[1], Constants(graph)
    quantized, scales = channel_values(weight, 1, constants)
    assert (quantized.tolist(), scales.tolist()) == ([[0, 123], [2, 129], [-1, 128]], [0.5, 0.25])
    assert channel_values(weight, 0, constants) is None


def test_packed_weights_and_narrow_inputs_are_read_back():
    model = quantized_demo(weight_bits=3, activation_bits=5)
    layers = list(read_layers(load_graph(read_model(model))))
    assert [(layer.bits, layer.input.spec.bits) for layer in layers] == [(3, 8)] + [(3, 5)] * 6
