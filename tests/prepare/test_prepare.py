import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from onnxq.errors import InputError
from onnxq.graph.layers import find_layers
from onnxq.graph.read import read_model
from onnxq.prepare import prepare
from tests.prepare.checks import ops, prepared
from tests.support import normal, text_model


def small_net():
    return text_model(
        """g (float[N,2,4,4] x) => (float[N,3] y) {
            p = Pad(x, pads)
            [stem] c = Conv <group = 1> (p, w)
            n = BatchNormalization(c, v, v, v, v)
            t = Transpose <perm = [0, 2, 3, 1]> (n)
            r = Clip(t, zero, six)
            m = ReduceMean <axes = [1, 2], keepdims = 0> (r)
            d = MatMul(m, k)
            y = Add(d, six)
        }""",
        pads=np.int64([0, 0, 1, 1] * 2),
        w=normal(2, 2, 1, 1),
        v=[0.5, 2.0],
        k=normal(2, 3),
        zero=0.0,
        six=6.0,
    )


def test_layers_keep_their_names_and_tensors_get_shapes():
    graph = prepared(small_net())
    assert ops(graph) == ["Conv", "Clip", "GlobalAveragePool", "Flatten", "Gemm"]
    assert list(find_layers(graph)) == ["stem", "MatMul_0"]
    assert (graph.nodes[1].outputs[0].shape, graph.nodes[1].outputs[0].dtype) == (
        ("N", 2, 6, 6),
        "f4",
    )


def test_the_program_is_untouched_and_unchanged_weights_are_not_copied():
    text = (
        "g (float[N,40] x) => (float[N,40] y) { t = Transpose(w) m = MatMul(x, t) y = Add(m, b) }"
    )
    program = read_model(text_model(text, w=normal(40, 40), b=normal(40)))
    before = program.proto.SerializeToString()
    (layer,) = find_layers(prepare(program)).values()
    assert np.shares_memory(layer.weight, program.weights["w"])
    assert program.proto.SerializeToString() == before


def test_stale_shapes_are_not_trusted():
    model = text_model("g (float[N,6] x) => (int64[2] y) { r = Relu(x) y = Shape(r) }")
    model.graph.value_info.append(helper.make_tensor_value_info("r", TensorProto.FLOAT, [1, 6]))
    assert "Shape" in ops(prepared(model))


@pytest.mark.parametrize("opset", [17, 16])
def test_local_functions_are_inlined_with_their_default_attributes(opset):
    model = text_model(
        """<ir_version: 9, opset_import: ["": 17, "f": 1]>
        g (float[N,4] x) => (float[N,4] y) { h = f.Block(x, w) y = f.Block <slope = 0.1> (h, w) }
        <domain: "f", opset_import: ["": 17]>
        Block <slope: float = 0.5> (a, k) => (c) {
            [dense] b = MatMul(a, k)
            c = LeakyRelu <alpha: float = @slope> (b)
        }""",
        w=normal(4, 4),
    )
    model.functions[0].opset_import[0].version = opset
    graph = prepared(model)
    assert ops(graph) == ["Gemm", "LeakyRelu"] * 2
    assert len(find_layers(graph)) == 2


def test_passes_work_inside_a_loop_body():
    model = text_model(
        """g (float[2,4] x) => (float[2,4] y) {
            y = Loop <body = b (int64 i, bool go, float[2,4] s) => (bool on, float[2,4] next) {
                on = Identity(go)
                m = MatMul(s, w)
                n = BatchNormalization(m, v, v, v, v)
                next = Add(n, x)
            }> (three, "", x)
        }""",
        w=normal(4, 4),
        v=[0.5, 1.0, 2.0, 3.0],
        three=np.int64(3),
    )
    assert ops(prepared(model)) == ["Loop", "Identity", "Gemm", "Add"]


def test_a_model_with_integer_ops_is_told_so():
    model = text_model("g (float[2] x) => (uint8[2] y) { y, s, z = DynamicQuantizeLinear(x) }")
    with pytest.raises(InputError, match="already quantized"):
        prepare(read_model(model))


@pytest.mark.parametrize(
    ("node", "weight", "message"),
    [
        ("Conv <group = 3>", normal(4, 4, 1), "do not fit"),
        ("Conv", normal(4, 4), "do not fit"),
        ("Gemm", normal(4), "do not fit"),
        ("Conv", np.full((4, 4, 1), np.nan), "NaN"),
    ],
)
def test_impossible_weights_are_refused(node, weight, message):
    model = text_model(f"g (float[1,4,4] x) => (float y) {{ y = {node} (x, w) }}", w=weight)
    with pytest.raises(InputError, match=message):
        prepare(read_model(model))


def test_truncated_and_corrupted_files_give_a_graph_or_a_message(tmp_path):
    whole, path, rng = small_net().SerializeToString(), tmp_path / "m.onnx", random.Random(0)
    copies = [whole[:length] for length in range(0, len(whole), 7)]
    for _ in range(500):
        copies.append(bytearray(whole))
        copies[-1][rng.randrange(len(whole))] = rng.choice([0, 1, 255, rng.randrange(256)])
    outcomes = set()
    for copy in copies:
        path.write_bytes(copy)
        try:
            outcomes.add(bool(prepare(read_model(path)).outputs))
        except InputError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_an_opset_past_onnxruntimes_kernels_is_lowered():
    model = small_net()
    model.graph.node[5].CopyFrom(helper.make_node("ReduceMean", ["r", "axes"], ["m"], keepdims=0))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.int64([1, 2]), "axes"))
    model.opset_import[0].version = onnx.defs.onnx_opset_version()
    assert prepare(read_model(model)).opset == 27


def test_a_pad_after_a_transpose_still_folds_into_its_conv():
    model = text_model(
        """g (float[N,5,5,4] x) => (float[N,4,5,5] y) {
            m = MatMul(x, k) t = Transpose <perm = [0, 3, 1, 2]> (m) p = Pad(t, pads) y = Conv(p, w)
        }""",
        k=normal(4, 4),
        pads=np.int64([0, 0, 1, 1] * 2),
        w=normal(4, 4, 3, 3),
    )
    assert ops(prepared(model)) == ["MatMul", "Transpose", "Conv"]
