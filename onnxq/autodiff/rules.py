"""The rule table: for each op, the gradient at one input from the gradient at the output.

A rule is a function of a `Call`, in which `x` is the input, `y` the output and `g` the gradient at
`y`. The element-wise rules are here, and the longer ones in the modules that the table names.
"""

from math import pi, prod, sqrt

import numpy as np

from onnxq.autodiff import attention, convolution, movement, reduction
from onnxq.autodiff.reduction import reducing
from onnxq.autodiff.tensor import Call, NoRule, Rule, Tensor, Term
from onnxq.graph.ops import CONTRIB_DOMAIN, op_named, ops_where

# A factor this large turns zeros and ones into a mask for a Softmax.
_MASKING_FACTOR = 1e30


def is_constant(op: str) -> bool:
    """Whether a small change of an input changes nothing, or only a shape, in the op's output."""
    flat = op in ("EyeLike", "Hardmax", "OneHot", "Range", "Sign")
    return flat or op_named(op).shape_only or op_named(op).random


def each(*rules: Rule | None) -> Rule:
    """One rule per input. Inputs without one have no gradient."""
    return lambda c: rule(c) if c.at < len(rules) and (rule := rules[c.at]) else None


def _broadcasting(rule: Rule) -> Rule:
    """The rule for an op that broadcasts its inputs, from one that returns y's shape."""
    return lambda c: (wide := rule(c)) and wide.sum_to(c.x.shape, c.y.shape)


def _unchanged(c: Call) -> Tensor:
    return c.g


def _leaky(c: Call, factor: Term) -> Tensor:
    above = c.g * (c.inputs[0] > 0)
    return above + (c.g - above) * factor


def _prelu(c: Call) -> Tensor:
    return c.g * c.inputs[0].op("Min", np.float32(0)) if c.at else _leaky(c, c.inputs[1])


def _elu(c: Call, alpha: float, gamma: float = 1) -> Tensor:
    return c.g * c.x.like(gamma).where(c.x > 0, c.y + alpha * gamma)


def _clip(c: Call) -> Tensor:
    """Reads only y, so that onnxruntime can still fuse the Clip into the Conv before it."""
    low, high = c.optional(1), c.optional(2)
    above, below = low and c.y > low, high and c.y < high
    inside = above & below if above and below else above or below
    mask = (inside, above and ~above, below and ~below)[c.at]
    return c.g * mask if mask else c.g


def _hard_swish(c: Call) -> Tensor:
    # With h = HardSigmoid(x), the derivative is h + x/6 between -3 and 3, and h outside.
    gate = c.x.op("HardSigmoid", alpha=1 / 6, beta=0.5)
    return c.g * (gate + c.x * (1 / 6) * (abs(c.x) < 3))


def _gelu(c: Call) -> Tensor:
    x, square = c.x, c.x * c.x
    if c.attrs.get("approximate") == "tanh":
        t = (x * (square * 0.044715 + 1) * sqrt(2 / pi)).op("Tanh")
        inner = (square * (3 * 0.044715) + 1) * sqrt(2 / pi)
        return c.g * (t + 1 + x * (1 - t * t) * inner) * 0.5
    cumulative = ((x * sqrt(0.5)).op("Erf") + 1) * 0.5
    return c.g * (cumulative + x * (square * -0.5).op("Exp") * (1 / sqrt(2 * pi)))


def _mish(c: Call) -> Tensor:
    t = c.x.op("Softplus").op("Tanh")
    return c.g * (t + c.x * (1 - t * t) * c.x.op("Sigmoid"))


def _swish(c: Call, usual: float = 1.0) -> Tensor:
    alpha = c.attrs.get("alpha", usual)
    gate = (c.x * alpha).op("Sigmoid")
    return c.g * (gate + c.y * (1 - gate) * alpha)


def _product(c: Call) -> Tensor | None:
    """A mask has no gradient. It would overflow."""
    factor = c.inputs[1 - c.at]
    if prod(factor.shape) == 1 and abs(factor.values.item()) >= _MASKING_FACTOR:
        return None
    return c.g * factor


def _pow(c: Call) -> Tensor:
    base, exponent = (c.x.like(operand) for operand in c.inputs)
    if c.at == 1:
        return c.g * c.y * base.where(base > 0, 1).op("Log")
    # x^0 has a derivative of 0 even at x = 0, where x^-1 is infinite.
    return c.g * exponent * base.op("Pow", (exponent - 1) * ~exponent.equals(0))


def _extreme(c: Call) -> Tensor:
    """Of equal inputs, the first takes the gradient."""
    chosen = c.x.equals(c.y)
    for earlier in c.inputs[: c.at]:
        chosen &= ~earlier.equals(c.y)
    return c.g * chosen


def _scale(c: Call) -> Tensor:
    """A quantizer's scale, shaped to broadcast against its input."""
    scale = c.inputs[1]
    if c.attrs.get("block_size"):
        raise NoRule
    if scale.shape in ((), (1,)):
        return scale.reshape()
    return scale.reshape(-1, *[1] * (len(c.x.shape) - c.axis(1) - 1))


def _dropout(c: Call) -> Tensor:
    if c.setting(2):  # in training mode
        raise NoRule
    return c.g


RULES: dict[str, Rule] = {
    # Rounding passes gradients straight through.
    **dict.fromkeys(["Cast", "Ceil", "Floor", "Identity", "Round"], _unchanged),
    "CastLike": each(_unchanged),
    "DequantizeLinear": each(lambda c: c.g * _scale(c)),
    "Dropout": each(_dropout),
    "QuantizeLinear": each(lambda c: c.g / _scale(c)),
    # Functions of one tensor
    "Abs": lambda c: c.g * c.x.op("Sign"),
    "Atan": lambda c: c.g / (c.x * c.x + 1),
    "Celu": lambda c: c.g * (c.y / c.attrs.get("alpha", 1.0) + 1).op("Min", np.float32(1)),
    "Cos": lambda c: -c.g * c.x.op("Sin"),
    "Elu": lambda c: _elu(c, c.attrs.get("alpha", 1.0)),
    "Erf": lambda c: c.g * (-(c.x * c.x)).op("Exp") * (2 / sqrt(pi)),
    "Exp": lambda c: c.g * c.y,
    "Gelu": _gelu,
    "HardSigmoid": lambda c: c.g * ((c.y > 0) & (c.y < 1)) * c.attrs.get("alpha", 0.2),
    "HardSwish": _hard_swish,
    "LeakyRelu": lambda c: _leaky(c, c.attrs.get("alpha", 0.01)),
    "Log": lambda c: c.g / c.x,
    "Mish": _mish,
    "Neg": lambda c: -c.g,
    "Reciprocal": lambda c: -c.g * (c.y * c.y),
    "Relu": lambda c: c.g * (c.y > 0),
    "Selu": lambda c: _elu(c, c.attrs.get("alpha", 1.6732632), c.attrs.get("gamma", 1.050701)),
    "Sigmoid": lambda c: c.g * c.y * (1 - c.y),
    "Sin": lambda c: c.g * c.x.op("Cos"),
    "Softplus": lambda c: c.g * c.x.op("Sigmoid"),
    "Softsign": lambda c: c.g / (abs(c.x) + 1).op("Pow", np.float32(2)),
    "Sqrt": lambda c: c.g.over(c.y * 2),
    "Swish": _swish,
    "Tan": lambda c: c.g * (c.y * c.y + 1),
    "Tanh": lambda c: c.g * (1 - c.y * c.y),
    "ThresholdedRelu": lambda c: c.g * (c.x > c.attrs.get("alpha", 1.0)),
    # Arithmetic that broadcasts
    **dict.fromkeys(["Add", "Expand", "Sum"], _broadcasting(_unchanged)),
    **dict.fromkeys(["Max", "Min"], _broadcasting(_extreme)),
    "Clip": _broadcasting(_clip),
    "Div": _broadcasting(each(lambda c: c.g / c.inputs[1], lambda c: -c.g * c.y / c.x)),
    "Mean": _broadcasting(lambda c: c.g / len(c.inputs)),
    "Mul": _broadcasting(_product),
    "PRelu": _broadcasting(_prelu),
    "Pow": _broadcasting(_pow),
    "Sub": _broadcasting(each(_unchanged, lambda c: -c.g)),
    "Where": _broadcasting(each(None, lambda c: c.g * c.inputs[0], lambda c: c.g * ~c.inputs[0])),
    # Products and pools
    "AveragePool": convolution.average_pool,
    "Conv": each(convolution.conv, convolution.conv, convolution.bias),
    "ConvTranspose": each(convolution.conv_transpose, convolution.conv_transpose, convolution.bias),
    "Einsum": reduction.einsum,
    "Gemm": reduction.gemm,
    "MatMul": reduction.matmul,
    "MaxPool": convolution.max_pool,
    # Reductions
    "CumSum": reduction.running_sum,
    "GlobalAveragePool": reducing(reduction.mean, spatial=True),
    "GlobalMaxPool": reducing(reduction.extreme, spatial=True),
    "ReduceL1": reducing(lambda c: c.g * c.x.op("Sign")),
    "ReduceL2": reducing(lambda c: c.g.over(c.y) * c.x),
    "ReduceLogSum": reducing(lambda c: (c.g / c.y.op("Exp")).expand(*c.x.shape)),
    "ReduceLogSumExp": reducing(lambda c: c.g * (c.x - c.y).op("Exp")),
    **dict.fromkeys(["ReduceMax", "ReduceMin"], reducing(reduction.extreme)),
    "ReduceMean": reducing(reduction.mean),
    "ReduceProd": reducing(reduction.product),
    "ReduceSum": reducing(lambda c: c.g.expand(*c.x.shape)),
    "ReduceSumSquare": reducing(lambda c: c.g * 2 * c.x),
    # Normalizations
    "BatchNormalization": reduction.batch_norm,
    **dict.fromkeys(["GroupNormalization", "InstanceNormalization"], reduction.group_norm),
    "LayerNormalization": reduction.layer_norm,
    "LogSoftmax": lambda c: c.g - c.y.op("Exp") * c.g.sum([c.axis(-1)]),
    "LpNormalization": reduction.unit_length,
    "RMSNormalization": lambda c: reduction.layer_norm(c, centred=False),
    "SimplifiedLayerNormalization": lambda c: reduction.layer_norm(c, centred=False),
    "Softmax": reduction.softmax,
    # The fused ops of transformers
    "Attention": attention.attention,
    "RotaryEmbedding": attention.rotary(sines=2),
    "com.microsoft.GroupQueryAttention": attention.group_query_attention,
    "com.microsoft.MultiHeadAttention": attention.multi_head_attention,
    "com.microsoft.QuickGelu": lambda c: _swish(c, 1.702),
    "com.microsoft.RotaryEmbedding": attention.rotary(sines=3, domain=CONTRIB_DOMAIN),
    "com.microsoft.SkipLayerNormalization": attention.skip_norm(centred=True),
    "com.microsoft.SkipSimplifiedLayerNormalization": attention.skip_norm(centred=False),
    # Ops that move, pick or resample values
    **dict.fromkeys(ops_where(lambda op: op.reshapes), each(lambda c: c.g.reshape(*c.x.shape))),
    "Concat": movement.concatenate,
    "DepthToSpace": movement.depth_to_space,
    "Gather": movement.gather,
    "GatherElements": lambda c: movement.picked_along(c, c.inputs[1], c.axis(0)),
    "GatherND": movement.gather_nd,
    "Pad": each(movement.pad, None, movement.pad_fill),
    "Resize": each(movement.resize),
    "ScatterND": movement.scatter_nd,
    "Slice": movement.slice_,
    "SpaceToDepth": lambda c: c.g.op("DepthToSpace", **c.attrs),
    "Split": movement.split,
    "Tile": movement.tile,
    "TopK": each(lambda c: movement.picked_along(c, c.outputs[1], c.axis(-1))),
    "Transpose": movement.transpose,
    "Trilu": lambda c: c.g.op("Trilu", *c.inputs[1:], **c.attrs),
}
