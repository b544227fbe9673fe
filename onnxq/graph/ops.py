"""The table of what each op is. Other modules ask it, and name only ops that they rewrite.

To add an op, put its name in the row that describes it, or add a row. An op that is not listed
runs in float, and a large constant that it reads is stored small if it looks like learned weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import onnx_graphsurgeon as gs

# Ops and attributes whose names start so are onnxq's own, and are never written as they are.
NOTE = "onnxq."
FAKE_QUANTIZE, STEP = f"{NOTE}FakeQuantize", f"{NOTE}step"  # a Clip that rounds, and its scale
CONTRIB_DOMAIN = "com.microsoft"  # of onnxruntime's own ops
# A Max whose readers give the same without it. It narrows a range, and no file has it.
IDLE_FLOOR = f"{NOTE}IdleFloor"
EXACT = f"{NOTE}exact"  # marks a Mul whose constant loses nothing in 8 bits


class Kernel(Enum):
    """How an op that is not a layer works on quantized values."""

    FLOAT = auto()  # it does not
    MOVES = auto()  # it moves or picks values of its first input, and keeps their qparams
    CLAMPS = auto()  # the quantizer's own range does its work
    COMPUTES = auto()  # it has an integer kernel, and its output has qparams of its own
    GATES = auto()  # it is piecewise linear, and is made by clipping quantized values


class Writes(Enum):
    """What an op's integer kernel can write."""

    QUANTIZED = auto()
    FLOAT = auto()
    EITHER = auto()


@dataclass(frozen=True)
class Op:
    # Layers
    weights: tuple[int, ...] = ()  # the operands that may hold a layer's weights
    product: bool = False  # a convolution or a matrix product
    convolves: bool = False  # it slides a kernel, and has its channels on axis 1
    lookup: bool = False  # its weights are a table, of which it picks rows
    recurrent: bool = False  # its second weights multiply its own result of the step before
    weighted: tuple[int, ...] = ()  # operands that are weights, in a form that only the op knows
    exact: bool = False  # its large operands are positions or angles, and never weights
    # Integer arithmetic
    kernel: Kernel = Kernel.FLOAT
    writes: Writes = Writes.QUANTIZED
    quantized: bool = False  # found only in models that are already quantized
    rounds: bool = False  # it stands for a quantizer that the model came with
    quantized_gain: bool = False  # a normalization whose kernel reads its gain as weights
    # What it does to values
    elementwise: bool = False
    averages: bool = False  # a pool that takes the mean of its window
    homogeneous: bool = False  # it handles each channel alone, and f(s × x) = s × f(x) for s > 0
    affine: bool = False  # with constants for its other operands, it scales and shifts
    norm_axis: int | None = None  # a normalization: its gain and offset lie along this axis
    gain_and_offset: tuple[int, ...] = (1, 2)  # the operands that they are
    copies: bool = False  # it hands on the same values, perhaps in another type
    picks: bool = False  # its results are among the values of its first input
    squashes: bool = False  # its results run from 0 to 1
    softmax: bool = False  # its input holds logits along its `axis`
    exponential: bool = False  # its small results are like e^x
    magnifies: bool = False  # an error that is small beside its input's range can be large after it
    discrete: bool = False  # the smallest change in its input can make its result jump
    chooses: bool = False  # a small change in its input can pick other values or sizes
    random: bool = False
    # What it does to shapes
    reshapes: bool = False  # it leaves every value where it is in memory
    reduces: bool = False  # over the axes that it is given
    shape_only: bool = False  # it reads no values
    sizing: range = range(0)  # the operands whose values decide the shape of its result


_ALL, _AFTER_FIRST, _SECOND = range(2**31), range(1, 2**31), range(1, 2)

# The ops of a row are parted by spaces. Outside the standard domain, an op is `domain.Op`.
ROWS = {
    # Layers
    "Conv": Op(weights=(1,), product=True, convolves=True),
    "ConvTranspose": Op(weights=(1,), product=True, convolves=True, writes=Writes.EITHER),
    "Gemm": Op(weights=(1,), product=True, writes=Writes.EITHER),
    "MatMul": Op(weights=(1, 0), product=True, writes=Writes.FLOAT),
    "Gather": Op(weights=(0,), lookup=True, picks=True),
    "GRU LSTM RNN": Op(weights=(1, 2), recurrent=True),
    # Other ops whose large operands are, or are not, weights
    "Einsum": Op(product=True, weighted=(0, 1, 2, 3)),
    "DeformConv com.microsoft.Attention com.microsoft.ConvTransposeWithDynamicPads "
    "com.microsoft.FusedConv com.microsoft.FusedGemm com.microsoft.FusedMatMul": Op(weighted=(1,)),
    "com.microsoft.EmbedLayerNormalization": Op(weighted=(2, 3, 4)),
    "com.microsoft.MoE": Op(weighted=(2, 4, 6)),
    "BitCast GridSample RotaryEmbedding com.microsoft.GridSample com.microsoft.GroupQueryAttention "
    "com.microsoft.MRotaryEmbedding com.microsoft.RotaryEmbedding "
    "com.microsoft.SparseAttention": Op(exact=True),
    # Element-wise ops
    "Relu": Op(kernel=Kernel.CLAMPS, elementwise=True, homogeneous=True),
    "Clip": Op(kernel=Kernel.CLAMPS, elementwise=True),
    "HardSwish": Op(kernel=Kernel.GATES, elementwise=True),
    "HardSigmoid": Op(kernel=Kernel.GATES, elementwise=True, squashes=True),
    "Sigmoid": Op(kernel=Kernel.COMPUTES, elementwise=True, squashes=True),
    "LeakyRelu": Op(kernel=Kernel.COMPUTES, elementwise=True, homogeneous=True),
    "Add Mul": Op(kernel=Kernel.COMPUTES, elementwise=True, affine=True),
    "Div Sub": Op(elementwise=True, affine=True),
    "PRelu": Op(elementwise=True, homogeneous=True),
    "Identity": Op(elementwise=True, copies=True, picks=True),
    "Exp Softplus": Op(elementwise=True, exponential=True),
    "Log": Op(elementwise=True, magnifies=True),
    "Cos Sin Tan": Op(magnifies=True),
    "Abs Celu Elu Erf Gelu Max Min Mish Neg Pow Reciprocal Selu Softsign Sqrt Sum Swish Tanh": Op(
        elementwise=True
    ),
    # Ops that move values
    "Flatten Squeeze Unsqueeze": Op(kernel=Kernel.MOVES, reshapes=True),
    "Reshape": Op(kernel=Kernel.MOVES, reshapes=True, sizing=_AFTER_FIRST),
    "DepthToSpace Transpose": Op(kernel=Kernel.MOVES),
    "Slice Split": Op(kernel=Kernel.MOVES, sizing=_AFTER_FIRST),
    "Resize": Op(kernel=Kernel.MOVES, homogeneous=True, sizing=_AFTER_FIRST),
    "Pad": Op(kernel=Kernel.MOVES, homogeneous=True, sizing=_SECOND),
    IDLE_FLOOR: Op(kernel=Kernel.MOVES),
    "Concat": Op(kernel=Kernel.COMPUTES),
    "SpaceToDepth": Op(picks=True),
    "Expand Tile": Op(sizing=_AFTER_FIRST),
    # Pools, reductions and normalizations
    "MaxPool": Op(kernel=Kernel.MOVES, homogeneous=True),
    "AveragePool GlobalAveragePool": Op(kernel=Kernel.COMPUTES, averages=True, homogeneous=True),
    "GlobalMaxPool": Op(homogeneous=True, picks=True),
    "ReduceMax ReduceMin": Op(reduces=True, picks=True),
    "ReduceMean ReduceSum ReduceSumSquare": Op(reduces=True),
    "BatchNormalization": Op(affine=True, norm_axis=1),
    "InstanceNormalization": Op(quantized_gain=True),
    "LayerNormalization": Op(norm_axis=-1, quantized_gain=True),
    "RMSNormalization SimplifiedLayerNormalization": Op(norm_axis=-1),
    "com.microsoft.SkipLayerNormalization": Op(norm_axis=-1, gain_and_offset=(2, 3)),
    "com.microsoft.SkipSimplifiedLayerNormalization": Op(norm_axis=-1, gain_and_offset=(2,)),
    "Softmax": Op(softmax=True, squashes=True),
    "LogSoftmax": Op(softmax=True),
    # Ops whose results jump
    "Cast": Op(discrete=True, copies=True),
    "Equal Greater GreaterOrEqual Less LessOrEqual Sign": Op(discrete=True),
    "Range": Op(discrete=True, sizing=_ALL),
    "Ceil Floor Round": Op(discrete=True, chooses=True),
    "ArgMax ArgMin": Op(chooses=True),
    "TopK": Op(chooses=True, sizing=_SECOND),
    "Compress NonMaxSuppression NonZero": Op(chooses=True, sizing=_ALL),
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike": Op(
        random=True
    ),
    # Shapes and control flow
    "Shape Size": Op(shape_only=True),
    "ConstantOfShape If Loop Unique": Op(sizing=_ALL),
    "OneHot": Op(sizing=_SECOND),
    # Ops of quantized models
    FAKE_QUANTIZE: Op(kernel=Kernel.CLAMPS, rounds=True),
    "ConvInteger DequantizeLinear DynamicQuantizeLinear MatMulInteger QLinearConv QLinearMatMul "
    "QuantizeLinear com.microsoft.DequantizeLinear com.microsoft.DynamicQuantizeLSTM "
    "com.microsoft.DynamicQuantizeMatMul com.microsoft.MatMulIntegerToFloat "
    "com.microsoft.MatMulNBits com.microsoft.QAttention com.microsoft.QGemm "
    "com.microsoft.QLinearConv com.microsoft.QuantizeLinear": Op(quantized=True),
}
_BY_NAME = {name: op for names, op in ROWS.items() for name in names.split()}
_UNLISTED = Op()


def op_of(node: gs.Node) -> Op:
    return op_named(node.op)


def op_named(name: str) -> Op:
    return _BY_NAME.get(name, _UNLISTED)


def ops_where(test: Callable[[Op], bool]) -> list[str]:
    """The names of the ops that pass the test, as keys for a table of rules."""
    return [name for name, op in _BY_NAME.items() if test(op)]
