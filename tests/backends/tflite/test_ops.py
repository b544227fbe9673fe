"""Each op's TFLite form, on LiteRT's two sets of kernels and on TFLite Micro."""

from functools import cache, partial

import numpy as np
import pytest

from onnxq import InputError
from tests.backends.tflite.litert import (
    codes,
    converted,
    float_codes,
    likeness,
    on_litert,
    on_micro,
)
from tests.support import normal, text_model
from tests.written import weight

CONSTANTS = {
    "w0": weight(8, 4, 1, 1), "w": weight(8, 8, 3, 3), "b": normal(8, std=0.3),
    "dw": weight(16, 1, 3, 2), "gw": weight(8, 4, 3, 3), "tw": weight(8, 4, 4, 4),
    "w1": weight(8, 8, 5), "dw1": weight(8, 1, 4), "pw": weight(1, 4, 1, 1), "fc": weight(5, 384),
    "wide": weight(5, 480), "m": weight(8, 5), "slope": normal(8, 1, 1, std=0.3),
    "gain": np.linspace(0.1, 3, 8), "twice": np.array([1.0, 1, 2, 2]),
    "odd": np.array([1, 1, 1.5, 0.7]),
    "grid": normal(1, 8, 6), "low": -0.5, "high": 0.8, "zero": 0.0, "six": 6.0, "two": 2.0,
}  # fmt: skip


def ints(**lists):
    return " ".join(f"{n} = Constant<value_ints={list(values)}>()" for n, values in lists.items())


SIGNAL = f"{ints(line=[1, 8, 48])} s = Reshape(c, line)"
# From `c`, a Conv's 1x8x8x6 result, to `y`. Each names an operator that it must be written with.
CASES = {
    "same": ("y = Conv<pads=[1,1,1,1]>(c, w, b)", "CONV_2D"),
    "strided": ("y = Conv<pads=[1,1,1,1], strides=[2,2]>(c, w, b)", "PAD"),
    "dilated": ("y = Conv<pads=[2,0,1,3], dilations=[2,1]>(c, w)", "PAD"),
    "lower": ('y = Conv<auto_pad="SAME_LOWER", strides=[2,1]>(c, w)', "PAD"),
    "depthwise": ("y = Conv<group=8, strides=[2,1]>(c, dw)", "DEPTHWISE_CONV_2D"),
    "grouped": ("y = Conv<group=2>(c, gw, b)", "CONV_2D"),
    "signal": (f"{SIGNAL} r = Conv<pads=[4,0], strides=[2]>(s, w1) d = Conv<group=8>(r, dw1) "
               "y = MaxPool<kernel_shape=[2], strides=[2]>(d)", "MAX_POOL_2D"),
    "transposed": ("y = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(c, tw)", "TRANSPOSE_CONV"),
    "transposed, cut": ("t = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>"
                        "(c, w, b) y = Relu(t)", "STRIDED_SLICE"),
    "transposed, grouped": ("y = ConvTranspose<group=2, dilations=[2,1], strides=[1,3], "
                            "output_padding=[0,2]>(c, gw)", "TRANSPOSE_CONV"),
    "flatten": ("f = Flatten(c) r = Relu(f) y = Gemm<transB=1>(r, fc)", "FULLY_CONNECTED"),
    "flatten two": ("p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c) f = Flatten(c) "
                    "g = Flatten(p) j = Concat<axis=1>(f, g) y = Gemm<transB=1>(j, wide)",
                    "CONCATENATION"),
    "per position": ("t = Transpose<perm=[0,2,3,1]>(c) y = MatMul(t, m)", "FULLY_CONNECTED"),
    "max pool": ("y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(c)", "PADV2"),
    "ceil": ("y = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(c)", "MAX_POOL_2D"),
    "average": ("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(c)",
                "DEPTHWISE_CONV_2D"),
    "average inside": ("y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(c)",
                       "AVERAGE_POOL_2D"),
    "average of all": ("y = AveragePool<kernel_shape=[8,6]>(c)", "MEAN"),
    "global max": ("y = GlobalMaxPool(c)", "MAX_POOL_2D"),
    "reductions": ("r = ReduceMax<axes=[2], keepdims=0>(c) y = ReduceMean<axes=[1]>(r)", "MEAN"),
    "squeeze-excite": ("p = GlobalAveragePool(c) h = HardSigmoid(p) y = Mul(h, c)", "MUL"),
    "silu": ("s = Sigmoid(c) y = Mul(c, s)", "LOGISTIC"),
    "hardswish": ("y = HardSwish(c)", "HARD_SWISH"),
    "prelu": ("y = PRelu(c, slope)", "PRELU"),
    "leaky": ("l = LeakyRelu<alpha=0.1>(c) y = Tanh(l)", "LEAKY_RELU"),
    "elu": ("y = Elu(c)", "ELU"),
    "clips": ("k = Clip(c, low, high) r = Relu(c) y = Sub(k, r)", "MINIMUM"),
    "fused clip": ("o = Conv<pads=[1,1,1,1]>(c, w) k = Clip(o, zero, six) y = Concat<axis=1>(k, c)",
                   "CONCATENATION"),
    "maximum": ("o = Conv<pads=[1,1,1,1]>(c, w) y = Max(o, c)", "MAXIMUM"),
    "norm": ("r = Tanh(c) y = BatchNormalization(r, gain, b, b, gain)", "DEPTHWISE_CONV_2D"),
    "grid": ("r = Relu(c) a = Add(r, grid) s = Abs(a) y = Div(s, six)", "ADD"),
    "square": ("y = Pow(c, two)", "MUL"),
    "softmax": ("y = Softmax<axis=1>(c)", "SOFTMAX"),
    "log softmax": ("y = LogSoftmax<axis=1>(c)", "LOG_SOFTMAX"),
    "nearest": ('y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">'
                "(c, , twice)", "RESIZE_NEAREST_NEIGHBOR"),
    "nearest, odd": ('y = Resize<nearest_mode="ceil">(c, , odd)', "GATHER"),
    "linear": ('y = Resize<mode="linear">(c, , twice)', "RESIZE_BILINEAR"),
    "corners": ('y = Resize<mode="linear", coordinate_transformation_mode="align_corners">'
                "(c, , twice)", "RESIZE_BILINEAR"),
    "split": ("p, q = Split<axis=1>(c) s = Sigmoid(q) y = Concat<axis=1>(s, p)", "STRIDED_SLICE"),
    "slice": (f"{ints(at=[1, -1], to=[99, -99], on=[2, 3], by=[2, -1])} "
              "y = Slice(c, at, to, on, by)", "STRIDED_SLICE"),
    "pad": (f"{ints(by=[0, 1, 1, -1, 0, 0, 2, 1])} y = Pad(c, by, high)", "PADV2"),
    "reflect": (f'{ints(by=[0, 0, 2, 1, 0, 0, 1, 2])} y = Pad<mode="reflect">(c, by)', "GATHER"),
    "to depth": ("y = SpaceToDepth<blocksize=2>(c)", "SPACE_TO_DEPTH"),
    "to space": ('y = DepthToSpace<blocksize=2, mode="CRD">(c)', "TRANSPOSE"),
    "anchors": (f"{ints(apart=[1, 2, 4, 8, 6], rows=[1, -1, 4])} r = Reshape(c, apart) "
                "t = Transpose<perm=[0,1,3,4,2]>(r) p, q = Split<axis=4>(t) g = Sigmoid(p) "
                "s = Concat<axis=4>(g, q) "
                "y = Reshape(s, rows)", "TRANSPOSE"),
    "distribution": (f"{ints(bins=[1, 2, 4, 48], rows=[1, 2, 48])} r = Reshape(c, bins) "
                     "t = Transpose<perm=[0,2,1,3]>(r) s = Softmax<axis=1>(t) o = Conv(s, pw) "
                     "y = Reshape(o, rows)", "SOFTMAX"),
    "attention": (f"{SIGNAL} t = Transpose<perm=[0,2,1]>(s) y = MatMul(s, t)", "BATCH_MATMUL"),
}  # fmt: skip
NO_TRANSPOSE = CASES.keys() - {"to space", "anchors", "distribution", "attention", "signal"}


def model_of(body):
    text = f"g (float[N, 4, 8, 6] x) => (float[] y) {{ c = Conv(x, w0) {body} }}"
    return text_model(text, **{n: v for n, v in CONSTANTS.items() if n in body or n == "w0"})


@cache
def written(case):
    return model_of(CASES[case][0]), converted(model_of(CASES[case][0]))


@pytest.mark.parametrize("case", CASES)
def test_an_op_runs_in_integers_as_the_float_model_does(case):
    model, content = written(case)
    assert CASES[case][1] in codes(content) and not float_codes(content)
    assert case not in NO_TRANSPOSE or "TRANSPOSE" not in codes(content)
    assert likeness(model, content) > 25
    assert likeness(model, content, partial(on_litert, builtin=True)) > 25


@pytest.mark.parametrize("case", CASES)
def test_an_op_runs_on_tflite_micro(case):
    pytest.importorskip("tflite_micro")
    assert likeness(*written(case), on_micro) > 25


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[soft] s = Softsign(c) y = Sin(s)", r"no TFLite form for Softsign \('soft'\), Sin"),
        (
            '[up] y = Resize<mode="cubic">(c, , twice)',
            r"Resize \('up': TFLite blends only linearly",
        ),
        ("y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(c)", "MaxPool .* it has dilations"),
        ("y = Conv(c, c)", "Conv .* its weights are not constant"),
        ("a = Abs(c) [root] y = Sqrt(a)", r"no integer kernel for Sqrt \('root'\).* --keep-float"),
    ],
)
def test_an_op_with_no_form_is_refused_by_name_before_calibration(body, message, monkeypatch):
    monkeypatch.delattr("onnxq.pipeline.calibrate")
    with pytest.raises(InputError, match=message):
        converted(model_of(body))


def test_a_node_that_is_kept_float_runs_between_two_conversions():
    model = model_of("a = Abs(c) r = Sqrt(a) y = Conv(r, w)")
    content = converted(model, keep_float="Sqrt")
    assert float_codes(content) == ["SQRT"]
    assert likeness(model, content) > 25
