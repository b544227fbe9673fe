"""The table of what each op is. Other modules ask it, and keep no lists of op names."""

from dataclasses import dataclass
from enum import Enum, auto

import onnx_graphsurgeon as gs


class Kernel(Enum):
    """How an op that is not a layer works on integer codes."""

    FLOAT = auto()  # it does not
    MOVES = auto()  # it only moves or picks values of its first input: the grid passes through
    CLAMPS = auto()  # a grid's own range does its work
    COMPUTES = auto()  # it has an integer kernel, and its output has a grid of its own
    GATES = auto()  # piecewise linear, and made of clipped codes


@dataclass(frozen=True)
class Op:
    weights: tuple[int, ...] = ()  # the operands that may hold a layer's weights
    product: bool = False  # a convolution or a matrix product
    weighted: tuple[int, ...] = ()  # operands that are weights, in a form that only the op knows
    exact: bool = False  # its large operands are positions or angles, and never weights
    kernel: Kernel = Kernel.FLOAT
    elementwise: bool = False
    # Each channel is handled alone, and f(s * x) = s * f(x) for s > 0.
    homogeneous: bool = False
    random: bool = False
    chooses: bool = False  # a small change of its input can pick other values or sizes
    reduces: bool = False  # over the axes that it is given
    discrete: bool = False  # the smallest change in its input can make its result jump
    shape_only: bool = False  # reads no values
    quantized: bool = False  # found only in models that are already quantized


def _rows(names: str, op: Op) -> dict[str, Op]:
    return dict.fromkeys(names.split(), op)


_TABLE: dict[str, Op] = {
    **_rows("Conv ConvTranspose Gemm", Op(weights=(1,), product=True)),
    "MatMul": Op(weights=(1, 0), product=True),
    "Einsum": Op(product=True, weighted=(0, 1, 2, 3)),
    **_rows(
        "DeformConv com.microsoft.Attention com.microsoft.ConvTransposeWithDynamicPads "
        "com.microsoft.FusedConv com.microsoft.FusedGemm com.microsoft.FusedMatMul",
        Op(weighted=(1,)),
    ),
    "com.microsoft.EmbedLayerNormalization": Op(weighted=(2, 3, 4)),
    "com.microsoft.MoE": Op(weighted=(2, 4, 6)),
    **_rows(
        "BitCast GridSample RotaryEmbedding com.microsoft.GridSample "
        "com.microsoft.GroupQueryAttention com.microsoft.MRotaryEmbedding "
        "com.microsoft.RotaryEmbedding com.microsoft.SparseAttention",
        Op(exact=True),
    ),
    "Gather": Op(weights=(0,)),
    **_rows("LSTM GRU RNN", Op(weights=(1, 2))),
    **_rows("MaxPool Resize Pad", Op(kernel=Kernel.MOVES, homogeneous=True)),
    **_rows(
        "Reshape Flatten Squeeze Unsqueeze Transpose Slice Split DepthToSpace",
        Op(kernel=Kernel.MOVES),
    ),
    "Relu": Op(kernel=Kernel.CLAMPS, elementwise=True, homogeneous=True),
    "Clip": Op(kernel=Kernel.CLAMPS, elementwise=True),
    **_rows("AveragePool GlobalAveragePool", Op(kernel=Kernel.COMPUTES, homogeneous=True)),
    "LeakyRelu": Op(kernel=Kernel.COMPUTES, elementwise=True, homogeneous=True),
    **_rows("Add Mul Sigmoid", Op(kernel=Kernel.COMPUTES, elementwise=True)),
    "Concat": Op(kernel=Kernel.COMPUTES),
    **_rows("HardSwish HardSigmoid", Op(kernel=Kernel.GATES, elementwise=True)),
    "PRelu": Op(elementwise=True, homogeneous=True),
    **_rows("Shape Size", Op(shape_only=True)),
    **_rows("ArgMax ArgMin Compress NonMaxSuppression NonZero TopK", Op(chooses=True)),
    **_rows("Ceil Floor Round", Op(chooses=True, discrete=True)),
    "GlobalMaxPool": Op(homogeneous=True),
    **_rows(
        "Abs Celu Div Elu Erf Exp Gelu Identity Log Max Min Mish Neg Pow Reciprocal Selu Softplus "
        "Softsign Sqrt Sub Swish Tanh",
        Op(elementwise=True),
    ),
    **_rows("ReduceMax ReduceMean ReduceMin ReduceSum ReduceSumSquare", Op(reduces=True)),
    **_rows(
        "Cast Equal Greater GreaterOrEqual Less LessOrEqual Range Sign",
        Op(discrete=True),
    ),
    **_rows(
        "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
        Op(random=True),
    ),
    **_rows(
        "ConvInteger DequantizeLinear DynamicQuantizeLinear MatMulInteger QLinearConv "
        "QLinearMatMul QuantizeLinear",
        Op(quantized=True),
    ),
    **_rows(
        "com.microsoft.DequantizeLinear com.microsoft.DynamicQuantizeLSTM "
        "com.microsoft.DynamicQuantizeMatMul com.microsoft.MatMulIntegerToFloat "
        "com.microsoft.MatMulNBits com.microsoft.QAttention com.microsoft.QGemm "
        "com.microsoft.QLinearConv com.microsoft.QuantizeLinear",
        Op(quantized=True),
    ),
}
_UNKNOWN = Op()


def op_of(node: gs.Node) -> Op:
    return op_named(node.op)


def op_named(op_type: str) -> Op:
    """Ops outside the standard domain are named with their domain in front, as in a graph."""
    return _TABLE.get(op_type, _UNKNOWN)
