"""Activations, arithmetic, and rounding that gradients pass straight through."""

from math import pi, prod, sqrt

from onnxq.autodiff.value import NoRule, Rule, Step, Term, Value, broadcasting, each, unchanged

# A factor this large turns zeros and ones into a mask for a Softmax.
_MASKING_FACTOR = 1e30


def _leaky(s: Step, slope: Term) -> Value:
    above = s.g.only(s.inputs[0] > 0)
    return above + (s.g - above) * slope


def _elu(s: Step, alpha: float, gamma: float = 1) -> Value:
    return s.g * (s.x > 0).op("Where", gamma, s.y + alpha * gamma)


def _clip(s: Step) -> Value:
    """Reads only y, so that onnxruntime can still fuse the Clip into the Conv before it."""
    low, high = s.optional(1), s.optional(2)
    above = s.y > low.to_float() if low else None
    below = s.y < high.to_float() if high else None
    inside = above & below if above and below else above or below
    mask = (inside, above and ~above, below and ~below)[s.at]
    return s.g.only(mask) if mask else s.g


def _hard_swish(s: Step) -> Value:
    # With h = HardSigmoid(x), the slope is h + x/6 between -3 and 3, and h outside.
    gate = s.x.op("HardSigmoid", alpha=1 / 6, beta=0.5)
    return s.g * (gate + (s.x * (1 / 6)).only(s.x.op("Abs") < 3))


def _gelu(s: Step) -> Value:
    x, square = s.x, s.x * s.x
    if s.attrs.get("approximate") == "tanh":
        t = (x * (square * 0.044715 + 1) * sqrt(2 / pi)).op("Tanh")
        inner = (square * (3 * 0.044715) + 1) * sqrt(2 / pi)
        return s.g * (t + 1 + x * (1 - t * t) * inner) * 0.5
    cumulative = ((x * sqrt(0.5)).op("Erf") + 1) * 0.5
    return s.g * (cumulative + x * (square * -0.5).op("Exp") * (1 / sqrt(2 * pi)))


def _mish(s: Step) -> Value:
    t = s.x.op("Softplus").op("Tanh")
    return s.g * (t + s.x * (1 - t * t) * s.x.op("Sigmoid"))


def _swish(s: Step) -> Value:
    alpha = s.attrs.get("alpha", 1.0)
    gate = (s.x * alpha).op("Sigmoid")
    return s.g * (gate + s.y * (1 - gate) * alpha)


def _product(s: Step) -> Value | None:
    """A mask has no gradient. It would overflow."""
    factor = s.inputs[1 - s.at]
    if prod(factor.shape) == 1 and abs(factor.values.item()) >= _MASKING_FACTOR:
        return None
    return s.g * factor


def _pow_base(s: Step) -> Value:
    exponent = s.inputs[1].to_float()
    # x^0 has slope 0 even at x = 0, where x^-1 is infinite.
    lowered = (exponent - 1).only(~exponent.equals(0))
    return s.g * exponent * s.x.op("Pow", lowered)


def _pow_exponent(s: Step) -> Value:
    base = s.inputs[0].to_float()
    return s.g * s.y * (base > 0).op("Where", base, 1).op("Log")


def _extreme(s: Step) -> Value:
    """Of equal inputs, the first takes the gradient."""
    chosen = s.x.equals(s.y)
    for earlier in s.inputs[: s.at]:
        chosen &= ~earlier.equals(s.y)
    return s.g.only(chosen)


def _step_size(s: Step) -> Value:
    """A quantizer's scale, shaped to broadcast against its input."""
    scale = s.inputs[1]
    if s.attrs.get("block_size"):
        raise NoRule
    if scale.shape in ((), (1,)):
        return scale.reshape([])
    return scale.reshape([-1] + [1] * (len(s.x.shape) - s.axis(1) - 1))


def _dropout(s: Step) -> Value:
    if (training := s.optional(2)) and training.values:
        raise NoRule
    return s.g


def _square(value: Value) -> Value:
    return value * value


_UNARY: dict[str, Rule] = {
    **dict.fromkeys(["Cast", "Ceil", "Floor", "Identity", "Round"], unchanged),
    "Abs": lambda s: s.g * s.x.op("Sign"),
    "Atan": lambda s: s.g / (_square(s.x) + 1),
    "Celu": lambda s: s.g * (s.y / s.attrs.get("alpha", 1.0) + 1).op("Min", 1),
    "Cos": lambda s: -s.g * s.x.op("Sin"),
    "Elu": lambda s: _elu(s, s.attrs.get("alpha", 1.0)),
    "Erf": lambda s: s.g * (-_square(s.x)).op("Exp") * (2 / sqrt(pi)),
    "Exp": lambda s: s.g * s.y,
    "Gelu": _gelu,
    "HardSigmoid": lambda s: s.g.only((s.y > 0) & (s.y < 1)) * s.attrs.get("alpha", 0.2),
    "HardSwish": _hard_swish,
    "LeakyRelu": lambda s: _leaky(s, s.attrs.get("alpha", 0.01)),
    "Log": lambda s: s.g / s.x,
    "Mish": _mish,
    "Neg": lambda s: -s.g,
    "Reciprocal": lambda s: -s.g * _square(s.y),
    "Relu": lambda s: s.g.only(s.y > 0),
    "Selu": lambda s: _elu(s, s.attrs.get("alpha", 1.6732632), s.attrs.get("gamma", 1.050701)),
    "Sigmoid": lambda s: s.g * s.y * (1 - s.y),
    "Sin": lambda s: s.g * s.x.op("Cos"),
    "Softplus": lambda s: s.g * s.x.op("Sigmoid"),
    "Softsign": lambda s: s.g / _square(s.x.op("Abs") + 1),
    "Sqrt": lambda s: s.g.over(s.y * 2),
    "Swish": _swish,
    "Tan": lambda s: s.g * (_square(s.y) + 1),
    "Tanh": lambda s: s.g * (1 - _square(s.y)),
    "ThresholdedRelu": lambda s: s.g.only(s.x > s.attrs.get("alpha", 1.0)),
}

_BROADCASTING: dict[str, Rule] = {
    **dict.fromkeys(["Add", "Sum"], unchanged),
    **dict.fromkeys(["Max", "Min"], _extreme),
    "Clip": _clip,
    "Div": each(lambda s: s.g / s.inputs[1], lambda s: -s.g * s.y / s.x),
    "Mean": lambda s: s.g / len(s.inputs),
    "Mul": _product,
    "PRelu": each(lambda s: _leaky(s, s.inputs[1]), lambda s: s.g * s.inputs[0].op("Min", 0)),
    "Pow": each(_pow_base, _pow_exponent),
    "Sub": each(unchanged, lambda s: -s.g),
    "Where": each(None, lambda s: s.g.only(s.inputs[0]), lambda s: s.g.only(~s.inputs[0])),
}

RULES: dict[str, Rule] = {
    **_UNARY,
    **{op: broadcasting(rule) for op, rule in _BROADCASTING.items()},
    "CastLike": each(unchanged),
    "DequantizeLinear": each(lambda s: s.g * _step_size(s)),
    "Dropout": each(_dropout),
    "QuantizeLinear": each(lambda s: s.g / _step_size(s)),
}
