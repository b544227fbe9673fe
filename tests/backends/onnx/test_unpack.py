import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxq
from onnxq.backends.onnx.packing import pack_bits, write_packed
from onnxq.backends.onnx.pairs import load_written
from onnxq.backends.onnx.reader import read_layers
from onnxq.graph.builder import Builder
from onnxq.graph.layers import find_layers
from onnxq.graph.load import load_graph
from onnxq.graph.read import read_model
from onnxq.spec.model import QuantizedWeights
from tests.support import normal, run, sqnr, text_model
from tests.written import kernels

LAYERS = [
    ("Conv", (21, 37, 3, 5)),
    ("Conv<group=3>", (21, 37, 3, 5)),
    ("ConvTranspose", (37, 21, 3, 5)),
    ("ConvTranspose<group=3>", (111, 7, 3, 5)),
    ("MatMul", (555, 21)),
]


def test_packs_by_hand():
    # 1 + 2·8 + 3·64 + 7·8^7 = 0xE000D1
    assert pack_bits(np.uint8([1, 2, 3, 0, 0, 0, 0, 7]), 3).tolist() == [[0xD1], [0x00], [0xE0]]


@given(
    st.sampled_from(LAYERS),
    st.integers(2, 7),
    st.sampled_from(["layer", "channel", "weight"]),
    st.sampled_from([14, 18, 25]),
)
def test_the_runtime_unpacks_the_values_from_a_smaller_file(kind, low, per, opset):
    op, shape = kind
    model = text_model(f"g (float[] x) => (float[] y) {{ y = {op}(x, w) }}", w=normal(*shape))
    model.opset_import[0].version = opset
    graph, rng = load_graph(read_model(model)), np.random.default_rng(low)
    (layer,) = find_layers(graph).values()
    high = {
        "layer": False,
        "channel": layer.per_weight(rng.random(21) < 0.3),
        "weight": rng.random(shape) < 0.1,
    }
    bits = np.broadcast_to(np.where(high[per], 8, low).astype(np.uint8), shape)
    half = 2 ** (bits.astype(int) - 1)
    quantized, strides = rng.integers(-half, half), None
    if per == "weight":
        strides = rng.integers(1, 2 ** (8 - low), 21)
        quantized *= np.where(high[per], 1, layer.per_weight(strides))
    builder = Builder.beside(graph)
    name = write_packed(
        builder,
        layer,
        QuantizedWeights(quantized.astype(np.int8), np.ones(21), bits, None, strides),
        tables=opset == 18,
    )
    packed = builder.finish([], [builder.op("Cast", name, to=onnx.TensorProto.INT32)]).embedded()
    np.testing.assert_array_equal(run(packed, {})[0], quantized)
    assert not kernels(packed), "every node folds"
    spare = 2200 + 3600 * (opset == 18)
    assert packed.ByteSize() < (bits.mean() + (per == "weight")) * quantized.size / 8 + spare


@pytest.mark.parametrize(
    ("bits", "opset", "delays"), [(2, 25, 0), (3, 18, 2), (4, 21, 0), (7, 18, 6)]
)
def test_a_large_model_is_unpacked_in_little_memory_and_still_folds(bits, opset, delays):
    model = text_model(
        "g (float[N,1024] x) => (float[N,256] y) { h = Gemm(x, v) r = Relu(h) y = Gemm(r, w) }",
        v=normal(1024, 1024, std=0.03),
        w=normal(1024, 256, std=0.03, seed=1),
    )
    model.opset_import[0].version = 17
    options = {"weight_bits": bits, "effort": "fast", "force": True}
    written = onnxq.quantize(model, normal(32, 1024), **options).model
    onnx.checker.check_model(written, full_check=True)
    assert written.opset_import[0].version == opset
    assert sum(node.op_type == "If" for node in written.graph.node) == delays
    assert kernels(written) == {"QuantizeLinear": 1, "QGemm": 2}
    layers = list(read_layers(load_written(read_model(written))))
    assert [(layer.bits, layer.integer) for layer in layers] == [(bits, True)] * 2
    for layer, name in zip(layers, model.graph.initializer, strict=True):
        original = onnx.numpy_helper.to_array(name)
        assert sqnr(original, layer.values * layer.scales) > 4 * bits - 1
