"""Nodes with rare attributes between two integer layers, held against the float model."""

import numpy as np
import pytest

import onnxq
from onnxq.prepare.simplify import list_all_pad_axes, list_all_resize_axes
from tests.prepare.checks import applied, ops, prepared
from tests.support import normal, op_types, run, sqnr, text_model

CONSTANTS = {
    "v": normal(8, 8, 1, 1) / 3,
    "u": normal(8, 8, 1, 1, seed=1) / 3,
    "shrink": [1, 1, 0.5, 0.7],
    "barely": [1, 1, 1.1, 2.0],
    "rows": [1, 2, 2.0, 1],
    "two": [2.0, 1.5],
    "sizes": np.int64([12, 5]),
    "roi": [0.1, 0.2, 0.9, 0.7],
    "pads": np.int64([1, 0, 2, 1]),
    "axes": np.int64([-1, 2]),
    "zero": np.int64([0]),
    "eight": np.int64([8]),
    "channel": np.int64([1]),
    "big": np.float32(1.5 * 2**19),
    "minus": np.float32(-1.5 * 2**19),
    "matrix": normal(6, 6) / 2,
    "bias": normal(6),
}
CROP = 'coordinate_transformation_mode="tf_crop_and_resize"'
WITH_AXES = [
    "b = Pad(a, pads, , axes)",
    'b = Pad<mode="edge">(a, pads, , axes)',
    "b = Resize<axes=[3,2]>(a, , two)",
    'b = Resize<axes=[-2,-1], mode="linear">(a, , , sizes)',
    f'b = Resize<axes=[2,3], mode="linear", {CROP}>(a, roi, , sizes)',
]


def _between(body, opset=19, shape="N,8,6,6"):
    text = f"""g (float[{shape}] x) => (float[?,?,?,?] y) {{
        a = Conv(x, v) {body} y = Conv(b, u) }}"""
    return text_model(text, opset, **CONSTANTS)


def _converted(model, *shapes, **options):
    data = [{"x": normal(4, 8, 6, 6, seed=seed)} for seed in range(8)]
    written = onnxq.quantize(model, data, effort="fast", all_integer=True, **options).model
    for shape in [(4, 8, 6, 6), *shapes]:
        feed = {"x": normal(*shape, std=0.8)}
        (expected,), (got,) = run(model, feed), run(written, feed)
        assert got.shape == expected.shape
        assert sqnr(expected, got) > 24
    return written


@pytest.mark.parametrize("body", WITH_AXES)
def test_listed_axes_become_all_axes(body):
    model = _between(body, shape="N,8,H,6")
    rewrite = list_all_pad_axes if "Pad" in body else list_all_resize_axes
    node = next(n for n in applied(rewrite, model).nodes if n.op in ("Pad", "Resize"))
    assert "axes" not in node.attrs
    assert node.op == "Resize" or len(node.inputs) < 4


@pytest.mark.parametrize("shape", ["4,8,6,6", "N,8,H,W"])
@pytest.mark.parametrize(
    "body",
    [
        *WITH_AXES,
        "n = Size(x) z = Sub(n, n) k = Add(axes, z) b = Pad(a, pads, , k)",
        'b = Resize<axes=[2,3], keep_aspect_ratio_policy="not_smaller">(a, , , sizes)',
        "b = CenterCropPad<axes=[2,3]>(a, sizes)",
        "b = Resize<axes: ints = []>(a, , shrink)",
        'b = Resize<mode="cubic">(a, , shrink)',
        'b = Resize<mode="cubic">(a, , barely)',
        'r = Resize<mode="linear">(a, , rows) b = Slice(r, zero, eight, channel)',
        "b = AveragePool<kernel_shape=[2,2], dilations=[1,1]>(a)",
        "b = AveragePool<kernel_shape=[2,2], dilations=[2,1]>(a)",
        """b = AveragePool<kernel_shape=[3,3], strides=[3,3], pads=[1,1,1,1], ceil_mode=1,
            count_include_pad=1>(a)""",
        """b = AveragePool<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_UPPER", ceil_mode=1,
            count_include_pad=1>(a)""",
    ],
)
def test_onnxruntime_optimizes_the_written_model_to_the_same_results(body, shape):
    others = [(2, 8, 7, 8), (1, 8, 5, 9)] if shape[0] == "N" else []
    _converted(_between(body, shape=shape), *others)


def test_the_first_group_normalization_converts():
    _converted(_between("b = GroupNormalization<num_groups=2>(a, two, two)", 18))


def test_a_float_pool_is_not_given_the_integer_kernel_that_miscounts():
    pool = "kernel_shape=[3,3], strides=[2,2], ceil_mode=1, count_include_pad=1"
    model = _between(f"b = AveragePool<{pool}>(a)")
    model.graph.node[1].name = "pool"
    _converted(model, keep_float=["pool"], target="int8-symmetric")


@pytest.mark.parametrize("target", ["int8-symmetric", "npu-pow2"])
@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose<perm=[0,1,3,2]>(a) b = Softmax(t)",
        "p = MaxPool<kernel_shape=[2,2]>(a) b = Tanh(p)",
        "m = MatMul(a, matrix) b = Add(m, bias)",
    ],
)
def test_int8_activations_load_from_opset_21(body, target):
    _converted(_between(body, 21, "4,8,6,6"), target=target)


@pytest.mark.parametrize(
    "body",
    [
        "t = Add(a, big) b = Sub(t, big)",
        "t = Add(a, big) b = Add(t, minus)",
        "r = Tanh(a) t = Sub(big, r) b = Sub(big, t)",
        "r = Mul(a, bias) t = Add(r, big) s = Sub(t, big) b = Div(s, bias)",
    ],
)
def test_rounding_by_a_large_offset_is_kept(body):
    model = _between(body)
    assert sum(op in ("Add", "Sub") for op in ops(prepared(model, tolerance=0.02))) == 2


def test_a_large_offset_is_added_in_float():
    assert op_types(_converted(_between("t = Add(a, big) b = Add(t, minus)"))).count("Add") == 2


@pytest.mark.parametrize("sizes", ["6,6", "H,W"])
def test_a_conv_transpose_keeps_its_output_shape(sizes):
    model = text_model(
        f"""g (float[N,8,{sizes}] x) => (float[?,?,?,?] y) {{
            y = ConvTranspose<strides=[2,1], output_shape=[12,7]>(x, w) }}""",
        w=normal(8, 8, 4, 3),
    )
    written = _converted(model, *[(2, 8, 7, 8)] * (sizes == "H,W"))
    assert ("ConvTranspose" in op_types(written)) == (sizes == "H,W")
