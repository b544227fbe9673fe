"""Each fused op against onnxruntime's own kernel for it."""

import numpy as np
import pytest

from onnxq.graph.layers import find_layers
from onnxq.prepare.unfuse import unfuse_transformers
from tests.prepare.checks import declines, ops, prepared
from tests.support import normal, text_model

HEADER = '<ir_version: 8, opset_import: ["": {}, "com.microsoft": 1]>'
NORM = {"gain": 1 + normal(8, std=0.2), "offset": normal(8, seed=1)}
MASKS = {
    "lengths": np.int32([3, 1]),
    "ends and starts": np.int32([3, 2, 1, 0]),
    "by key": np.int32([[0, 1, 1, 0, 1], [1, 1, 0, 1, 1]]),
    "by query and key": np.int32(normal(2, 3, 5) > -0.5) | np.int32([1, 0, 0, 0, 0]),
}


def model(inputs, outputs, body, opset=17, **constants):
    text = f"{HEADER.format(opset)} g ({inputs}) => ({outputs}) {{ {body} }}"
    return text_model(text, **constants)


def assert_standard(source, **given):
    graph = prepared(source, **given)
    assert not any("." in op for op in ops(graph))
    return find_layers(graph)


@pytest.mark.parametrize("mask", [None, *MASKS])
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("past", [0, 2])
def test_attention_with_each_mask(mask, causal, past):
    inputs, outputs, given = "float[N,3,8] x", "float[N,3,8] y", {}
    if mask:
        values = MASKS[mask]
        given["mask"] = values[..., : 3 + past].copy() if values.ndim > 1 else values
        inputs += f", int32[{','.join('?' * values.ndim)}] mask"
    if past:
        inputs, outputs = f"{inputs}, float[2,N,2,P,4] past", f"{outputs}, float[2,N,2,S,4] present"
    operands = ", ".join(["x, w, b", "mask" if mask else '""', "past" if past else '""'])
    body = f"""[it] y{", present" * bool(past)} =
        com.microsoft.Attention <num_heads = 2, unidirectional = {causal}> ({operands})"""
    layers = assert_standard(
        model(inputs, outputs, body, w=normal(8, 24, std=0.2), b=normal(24)), **given
    )
    assert [(name, layer.weight_only) for name, layer in layers.items()] == [("it", None)]


@pytest.mark.parametrize("opset", [11, 18])
def test_attention_with_its_own_widths_scale_and_bias(opset):
    body = """y = com.microsoft.Attention
        <num_heads = 2, qkv_hidden_sizes = [4, 4, 12], scale = 0.3, mask_filter_value = -2.0>
        (x, w, b, mask, "", added)"""
    inputs = "float[N,3,8] x, int32[N] mask, float[N,2,3,3] added"
    source = model(inputs, "float[N,3,12] y", body, opset, w=normal(8, 20, std=0.2), b=normal(20))
    assert_standard(source, mask=MASKS["lengths"])


def test_attention_on_a_shared_cache_stays_fused():
    body = "y = com.microsoft.Attention <num_heads = 2, past_present_share_buffer = 1> (x, w, b)"
    source = model("float[N,3,8] x", "float[N,3,8] y", body, w=normal(8, 24), b=normal(24))
    assert declines(unfuse_transformers, source)


@pytest.mark.parametrize(
    "operands",
    [
        "ids, kinds, words, places, segments, gain, offset, mask",
        'ids, "", words, places, "", gain, offset',
        'ids, kinds, words, places, segments, gain, offset, "", at',
    ],
)
def test_embeddings_with_their_lengths_and_sum(operands):
    source = model(
        "int32[N,T] ids, int32[N,T] kinds, int32[N,T] mask, int32[1,T] at",
        "float[N,T,8] y, int32[N] lengths, float[N,T,8] total",
        f"""[it] y, lengths, total =
            com.microsoft.EmbedLayerNormalization <epsilon = 0.1> ({operands})""",
        words=normal(40, 8),
        places=normal(32, 8),
        segments=normal(2, 8),
        **NORM,
    )
    given = {
        "ids": [[5, 0, 39], [7, 7, 1]],
        "kinds": [[0, 1, 1], [0, 0, 1]],
        "mask": [[1, 1, 1], [1, 0, 0]],
        "at": [[9, 2, 4]],
    }
    layers = assert_standard(source, **{name: np.int32(v) for name, v in given.items()})
    assert set(layers) == {"it/word", "it/position"}


@pytest.mark.parametrize(
    "body",
    [
        "y = com.microsoft.Gelu(x)",
        "y = com.microsoft.BiasGelu(x, offset)",
        "y = com.microsoft.FastGelu(x)",
        "y = com.microsoft.FastGelu(x, offset)",
        "r = Relu(x) y = com.microsoft.SkipLayerNormalization(x, r, gain)",
        """r = Relu(x) n, "", "", s =
            com.microsoft.SkipLayerNormalization <epsilon = 0.5> (x, r, gain, offset, gain)
        y = Mul(n, s)""",
        "y = com.microsoft.FusedMatMul <alpha = 0.5, transB = 1> (x, x)",
    ],
)
def test_ops_without_weights(body):
    assert_standard(model("float[N,8,8] x", "float[N,8,8] y", body, **NORM))
