import numpy as np
import onnx
from hypothesis import given
from hypothesis import strategies as st

from onnxq.backends.onnx.weights import pack_bits, write_packed
from onnxq.graph.builder import Builder
from onnxq.graph.layers import find_layers
from onnxq.graph.load import load_graph
from onnxq.graph.read import read_model
from onnxq.spec.model import QuantizedWeights
from tests.support import normal, run, text_model

LAYERS = [("Conv", (21, 37, 3, 5)), ("ConvTranspose", (37, 21, 3, 5)), ("MatMul", (555, 21))]


def test_packs_by_hand():
    # 1 + 2·8 + 3·64 + 7·8^7 = 0xE000D1
    assert pack_bits(np.uint8([1, 2, 3, 0, 0, 0, 0, 7]), 3).tolist() == [[0xD1], [0x00], [0xE0]]


@given(st.sampled_from(LAYERS), st.integers(2, 7), st.sampled_from(["layer", "channel", "weight"]))
def test_the_runtime_unpacks_the_values_from_a_smaller_file(kind, low, per):
    op, shape = kind
    model = text_model(f"g (float[] x) => (float[] y) {{ y = {op}(x, w) }}", w=normal(*shape))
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
    )
    packed = builder.finish([], [builder.op("Cast", name, to=onnx.TensorProto.INT32)]).embedded()
    np.testing.assert_array_equal(run(packed, {})[0], quantized)
    # onnxruntime 1.20 has no kernel for these on bytes.
    typed = onnx.shape_inference.infer_shapes(packed).graph
    sums = {node.output[0] for node in typed.node if node.op_type in ("Add", "Sub", "Mul")}
    kinds = {v.type.tensor_type.elem_type for v in typed.value_info if v.name in sums}
    assert kinds == {onnx.TensorProto.INT32}
    assert packed.ByteSize() < (bits.mean() + (per == "weight")) * quantized.size / 8 + 2200
