import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxq.autodiff import Backprop
from onnxq.autodiff.rules import RULES
from tests.autodiff.attention_cases import FUSED
from tests.autodiff.checks import build, case, check_case, infos, positive, spaced
from tests.support import normal

PLAIN = "Abs Atan Celu Cos Elu Erf Exp HardSigmoid HardSwish Identity LeakyRelu Neg Relu Selu "
PLAIN += "Sigmoid Sin Softplus Softsign Tanh ThresholdedRelu Dropout Softmax LogSoftmax"
REDUCE = "L1 L2 LogSumExp Max Mean Min Prod SumSquare"
IMAGE = (2, 4, 5, 6)
END = 2**62

ELEMENTWISE = [
    *(case(op, (4, 5)) for op in PLAIN.split()),
    *(case(op, (4, 5), alpha=0.7) for op in ["Celu", "Elu", "HardSigmoid", "LeakyRelu", "Selu"]),
    *(case(op, positive(4, 5)) for op in ["Log", "Reciprocal", "Sqrt"]),
    *(case(op, (2, 1, 4), (3, 1)) for op in ["Add", "Sub", "Mul"]),
    *(case(op, (2, 3), (3,), ()) for op in ["Sum", "Mean", "Max", "Min"]),
    case("Tan", spaced(9) / 4),
    case("Gelu", (4, 5), opset=20),
    case("Gelu", (4, 5), opset=20, approximate="tanh"),
    case("Mish", (4, 5), opset=18),
    case("Swish", (4, 5), opset=24, alpha=1.5),
    case("Cast", (4,), to=11),
    case("CastLike", (4,), [1.0]),
    case("Clip", (4, 5), np.array(-1, np.float32), np.array(2, np.float32)),
    case("Clip", (4, 5), None, 1.0),
    case("Clip", (4, 5), 0.0),
    case("Clip", (4, 5)),
    case("Div", (2, 3), positive(3)),
    case("PRelu", (2, 3, 4), (3, 1)),
    case("Pow", positive(2, 3), spaced(3) / 3),
    case("Pow", (2, 3), 2.0),
    case("Pow", (2, 3), 3),
    case("Where", [[True], [False]], (2, 3), ()),
]
MOVEMENT = [
    case("Concat", (2, 1), (2, 3), (2, 2), axis=-1),
    case("DepthToSpace", (1, 8, 2, 3), blocksize=2),
    case("DepthToSpace", (1, 8, 2, 3), blocksize=2, mode="CRD"),
    case("SpaceToDepth", (1, 2, 4, 6), blocksize=2),
    case("Expand", (3, 1), [2, 1, 4]),
    case("Flatten", (2, 3, 2)),
    case("Reshape", (2, 6), [0, 2, -1]),
    case("Squeeze", (2, 1, 3), [1]),
    case("Unsqueeze", (2, 3), [0, -1]),
    case("Pad", (3, 4), [1, -1, 0, 2], ()),
    case("Pad", (3, 4), [1, 2], None, [-1], opset=18),
    *(case("Pad", (3, 4), [1, 3, 2, 1], mode=m, opset=19) for m in ["edge", "reflect", "wrap"]),
    case("Pad", (3, 5), [1, -1, 0, 2], mode="reflect"),
    case("Slice", (4, 5), [1, -3], [END, -1]),
    case("Slice", (4, 5), [-1, 1], [-END, 9], [1, 0], [-2, 2]),
    case("Slice", (4, 5), [2], [2]),
    case("Split", (2, 5), [2, 3], axis=1, outputs=2),
    case("Split", (5, 2), num_outputs=2, outputs=2, opset=18),
    case("Tile", (2, 3), [2, 3]),
    case("Transpose", (2, 3, 4), perm=[1, 2, 0]),
    case("Transpose", (2, 3, 4)),
    case("Trilu", (4, 4), 1, upper=0),
]
INDEXING = [
    one
    for opset in (14, 17)
    for one in [
        case("Gather", (5, 3), [[0, 4], [-1, 0]], opset=opset),
        case("Gather", (2, 4, 3), np.int32(-2), axis=1, opset=opset),
        case("GatherElements", (3, 4), [[0, 0, -1], [2, 1, 2]], axis=1, opset=opset),
        case("GatherND", (3, 4, 2), [[0, 1], [2, -1], [0, 1]], opset=opset),
        case("GatherND", (2, 4, 2), [[[1], [1]], [[3], [0]]], batch_dims=1, opset=opset),
        case("ScatterND", (4, 3), [[2], [0]], (2, 3), opset=opset),
        case("TopK", (3, 5), [2], outputs=2, opset=opset),
    ]
] + [case("ScatterND", (4, 3), [[2], [0]], (2, 3), reduction="add")]
REDUCTION = [
    *(case(f"Reduce{op}", (2, 3, 2), axes=[-1, 0], keepdims=0) for op in REDUCE.split()),
    *(case(f"Reduce{op}", (2, 3, 2), [1], opset=18) for op in REDUCE.split()),
    case("ReduceProd", np.array([[0, 2, 3], [0, 0, 1]], np.float32), axes=[1]),
    case("ReduceLogSum", positive(2, 3), axes=[1]),
    case("ReduceSum", (2, 3), keepdims=0),
    case("ReduceSum", (2, 3), noop_with_empty_axes=1),
    case("CumSum", (3, 4), 1),
    case("CumSum", (3, 4), 0, exclusive=1, reverse=1),
    case("Softmax", (2, 3, 4), axis=1),
    case("GlobalAveragePool", (2, 2, 2, 3)),
    case("GlobalMaxPool", (2, 2, 2, 3)),
]
NORMALIZATION = [
    case("BatchNormalization", (2, 3, 2, 2), (3,), (3,), (3,), positive(3), epsilon=0.1),
    case("BatchNormalization", (2, 3), (3,), (3,), (3,), positive(3)),
    case("InstanceNormalization", (2, 3, 5), (3,), (3,)),
    case("GroupNormalization", (2, 4, 3), (4,), (4,), num_groups=2, opset=21),
    case("LayerNormalization", (2, 3, 4), (4,), (4,), epsilon=0.1),
    case("LayerNormalization", (2, 3, 4), (3, 4), axis=1),
    case("RMSNormalization", (2, 3, 4), (4,), opset=23),
    case("LpNormalization", (3, 4)),
    case("LpNormalization", (3, 4), p=1, axis=0),
]
PRODUCTS = [
    case("MatMul", (2, 3, 4), (4, 5)),
    case("MatMul", (2, 1, 3, 4), (3, 4, 2)),
    case("MatMul", (3, 4), (2, 4, 2)),
    case("MatMul", (4,), (2, 4, 3)),
    case("MatMul", (2, 3, 4), (4,)),
    case("MatMul", (4,), (4,)),
    case("Gemm", (2, 3), (3, 4), (4,), alpha=0.5, beta=2.0),
    case("Gemm", (3, 2), (3, 4), (2, 1), transA=1),
    case("Gemm", (2, 3), (4, 3), transB=1),
    case("Gemm", (3, 2), (4, 3), transA=1, transB=1),
    case("Einsum", (2, 3, 4), (2, 5, 4), equation="bid, bjd -> bij"),
    case("Einsum", (2, 3, 4), (1, 4, 2), equation="...ij,...jk->...ik"),
    case("Einsum", (3, 4), (4, 2), equation="ij,jk"),
    case("Einsum", (3, 4), (4,), equation="ij,j->j"),
]
WINDOWS = [
    case("Conv", IMAGE, (3, 4, 3, 3), (3,), pads=[1, 1, 1, 1]),
    case("Conv", IMAGE, (3, 4, 1, 1)),
    case("Conv", IMAGE, normal(3, 4, 1, 1).tolist(), pads=[2, 0, 1, 1]),
    case("Conv", normal(2, 9, 1, 1), normal(10, 9, 1, 1)),
    case("Conv", normal(2, 5, 3, 33), normal(2, 5, 2, 2), pads=[1, 0, 0, 1]),
    case("Conv", normal(2, 5, 6, 5), normal(2, 5, 3, 2), strides=[2, 1], pads=[1, 0, 0, 1]),
    case("Conv", IMAGE, (3, 4, 1, 1), strides=[2, 2]),
    case("Conv", IMAGE, (3, 4, 1, 1), pads=[2, 0, 1, 1]),
    case("Conv", IMAGE, (4, 1, 3, 3), group=4, pads=[1, 1, 1, 1]),
    case("Conv", IMAGE, (4, 1, 3, 3), group=4, strides=[2, 2], auto_pad="SAME_UPPER"),
    case("Conv", IMAGE, (6, 2, 2, 3), group=2, strides=[2, 1], auto_pad="SAME_LOWER"),
    case("Conv", IMAGE, (2, 4, 2, 2), strides=[2, 3], auto_pad="VALID"),
    case("Conv", normal(2, 4, 131), normal(2, 2, 60), group=2, strides=[7], dilations=[2]),
    case("ConvTranspose", IMAGE, (4, 3, 2, 2), (3,), strides=[2, 2]),
    case("ConvTranspose", IMAGE, (4, 1, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
    case("ConvTranspose", IMAGE, (4, 1, 3, 3), strides=[2, 2], auto_pad="SAME_LOWER"),
    case("ConvTranspose", IMAGE, (4, 1, 3, 3), strides=[2, 2], output_shape=[10, 12]),
    *(
        case(op, (2, 2, 5, 6), **attrs)
        for op in ["MaxPool", "AveragePool"]
        for attrs in [
            {"kernel_shape": [2, 2], "strides": [2, 2]},
            {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1},
            {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1], "opset": 14},
            {"kernel_shape": [3, 2], "strides": [2, 1], "auto_pad": "SAME_LOWER"},
            {"kernel_shape": [2, 2], "dilations": [2, 3], "opset": 19},
        ]
    ),
]
RESIZE = [
    *(
        case("Resize", (1, 2, 3, 4), None, *target, mode=mode, coordinate_transformation_mode=how)
        for mode in ["nearest", "linear", "cubic"]
        for how in ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]
        for target in [([1, 1, 2, 1.7],), (None, [1, 2, 7, 3])]
    ),
    case("Resize", (1, 1, 4, 6), None, [0.5], axes=[3], mode="linear", antialias=1, opset=18),
    case("Resize", (1, 2, 3), None, [1, 1, 2.0], mode="linear"),
    case("Resize", (1, 1, 10, 10), None, [1, 1, 0.7, 1.3], mode="linear"),
    case("Resize", (1, 1, 2, 3, 2), None, [1, 1, 2.0, 2, 2], mode="linear"),
    *(
        case("Resize", normal(1, 2, 601), None, [1, 1, scale], mode=mode)
        for mode in ["nearest", "linear"]
        for scale in [0.3, 2.6]
    ),
]
CASES = [*ELEMENTWISE, *MOVEMENT, *INDEXING, *REDUCTION, *NORMALIZATION, *PRODUCTS, *WINDOWS]
CASES += RESIZE + FUSED

# Staircases have no useful finite differences: each gives the derivative of the line it follows.
STAIRCASES = ["Round", "Floor", "Ceil"]
QUANTIZERS = ["QuantizeLinear", "DequantizeLinear"]


@pytest.mark.parametrize("one", CASES, ids=lambda one: one.op)
def test_rule_matches_finite_differences(one):
    check_case(one)


def test_every_rule_has_a_case():
    assert {one.op for one in CASES} | {*STAIRCASES, *QUANTIZERS} == set(RULES)


def wide_difference(builder, feed, output):
    """The gradient, and the finite difference over a distance that is a whole number of stairs."""
    seed = normal(2, 3)
    backprop = Backprop(builder, infos(feed), [output], ["x0"], also=[output])
    gradients, here = backprop.run(feed, {output: seed})
    _, there = backprop.run({"x0": feed["x0"] + 1}, {output: seed})
    return gradients["x0"], seed * (there[output] - here[output])


@pytest.mark.parametrize("op", STAIRCASES)
def test_rounding_passes_gradients_straight_through(op):
    builder, feed, (output,) = build(case(op, (2, 3)))
    np.testing.assert_allclose(*wide_difference(builder, feed, output))


@pytest.mark.parametrize("scale", [0.25, [0.25, 0.5, 0.125]])
@pytest.mark.parametrize("gain", [1, 3])
def test_quantizer_pair_follows_its_line(scale, gain):
    zero = np.full(np.shape(scale), 100, np.uint8)
    builder, feed, (quantized,) = build(case("QuantizeLinear", (2, 3), scale, zero))
    clipped = builder.op("Clip", quantized, np.uint8(1), np.uint8(200))
    output = builder.op("DequantizeLinear", clipped, np.float32(scale) * np.float32(gain), zero)
    np.testing.assert_allclose(*wide_difference(builder, feed, output), rtol=1e-6)


@st.composite
def geometries(draw):
    rank = draw(st.integers(1, 3))

    def per_axis(low, high):
        return draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    kernel, strides, dilations = per_axis(1, 3), per_axis(1, 3), per_axis(1, 2)
    pads = [draw(st.integers(0, taps - 1)) for taps in kernel * 2]
    space = [(k - 1) * d + n for k, d, n in zip(kernel, dilations, per_axis(1, 4), strict=True)]
    return space, {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}


channel_counts = st.tuples(*[st.integers(1, 2)] * 2, *[st.sampled_from([1, 2, 5])] * 2)


@settings(max_examples=30)
@given(geometries(), channel_counts)
def test_any_conv(geometry, counts):
    (space, attrs), (batch, groups, inputs, outputs) = geometry, counts
    x = normal(batch, groups * inputs, *space)
    weights = normal(groups * outputs, inputs, *attrs["kernel_shape"])
    check_case(case("Conv", x, weights, group=groups, **attrs))
    check_case(case("Conv", x, weights.tolist(), group=groups, **attrs))


@settings(max_examples=30)
@given(geometries(), channel_counts, st.booleans())
def test_any_conv_transpose(geometry, counts, extend):
    (space, attrs), (batch, groups, inputs, outputs) = geometry, counts
    x = normal(batch, groups * inputs, *space)
    weights = normal(groups * inputs, outputs, *attrs["kernel_shape"])
    extra = [(stride - 1) * extend for stride in attrs["strides"]]
    check_case(case("ConvTranspose", x, weights, group=groups, output_padding=extra, **attrs))


@settings(max_examples=30)
@given(geometries(), st.sampled_from([14, 19]), st.integers(0, 1))
def test_any_max_pool(geometry, opset, ceil_mode):
    space, attrs = geometry
    check_case(case("MaxPool", (1, 2, *space), opset=opset, ceil_mode=ceil_mode, **attrs))


@settings(max_examples=30)
@given(geometries(), st.sampled_from([14, 19]), st.integers(0, 1), st.integers(0, 1))
def test_any_average_pool(geometry, opset, ceil_mode, count_pads):
    space, attrs = geometry
    attrs = {key: value for key, value in attrs.items() if opset >= 19 or key != "dilations"}
    attrs |= {"ceil_mode": ceil_mode, "count_include_pad": count_pads}
    check_case(case("AveragePool", normal(1, 2, *space), opset=opset, **attrs))
