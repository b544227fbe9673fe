"""A hypothesis strategy for small random models, written the ways that exporters write them."""

import math
from dataclasses import dataclass

import numpy as np
import onnx
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

BATCH = 2


@dataclass(frozen=True)
class RandomModel:
    """It has one float input, `x`, whose first axis is a dynamic batch, and one output, `y`."""

    model: onnx.ModelProto
    sample_shape: tuple[int, ...]

    def feeds(self, count=1, seed=0):
        random = np.random.default_rng(seed)
        shape = (BATCH, *self.sample_shape)
        return [{"x": random.normal(size=shape).astype(np.float32)} for _ in range(count)]

    def __repr__(self):
        return " ".join(node.op_type for node in self.model.graph.node)


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple[int, ...]  # without the batch
    last: bool  # whether the channels are on the last axis

    @property
    def channels(self):
        return self.shape[-1 if self.last else 0]

    def resized(self, name, channels):
        shape = (*self.shape[:-1], channels) if self.last else (channels, *self.shape[1:])
        return Value(name, shape, self.last)

    def named(self, name):
        return Value(name, self.shape, self.last)


class Writer:
    def __init__(self, draw, opset, seed):
        self.draw, self.opset, self.random = draw, opset, np.random.default_rng(seed)
        self.nodes, self.initializers, self.count = [], [], 0

    def pick(self, *options):
        return self.draw(st.sampled_from(options))

    def fresh(self):
        self.count += 1
        return f"t{self.count}"

    def op(self, op_type, *inputs, **attrs):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op_type, names, [self.fresh()], **attrs))
        return self.nodes[-1].output[0]

    def constant(self, values):
        array = np.asarray(values)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        if self.random.random() < 0.2:
            return self.op("Constant", value=numpy_helper.from_array(array))
        self.initializers.append(numpy_helper.from_array(array, self.fresh()))
        return self.initializers[-1].name

    def weight(self, *shape, fan_in):
        values = self.random.normal(0, 1.2 / math.sqrt(fan_in), shape)
        form = self.pick("plain", "plain", "Transpose", "Identity")
        return values if form == "plain" else self.op(form, values.T if form[0] == "T" else values)

    def factors(self, *shape):
        return self.random.uniform(0.6, 1.4, shape) * self.random.choice([1, 1, 1, -1], shape)

    def offsets(self, *shape):
        return self.random.normal(0, 0.3, shape)

    def reduce(self, op_type, name, axes, keepdims=1):
        if self.opset >= (13 if op_type == "ReduceSum" else 18):
            return self.op(op_type, name, np.array(axes, np.int64), keepdims=keepdims)
        return self.op(op_type, name, axes=axes, keepdims=keepdims)

    def channels_first(self, x):
        if not x.last or len(x.shape) == 1:
            return x
        axes = len(x.shape)
        name = self.op("Transpose", x.name, perm=[0, axes, *range(1, axes)])
        return Value(name, (x.shape[-1], *x.shape[:-1]), last=False)

    def channels_last(self, x):
        if x.last:
            return x
        name = self.op("Transpose", x.name, perm=[0, *range(2, len(x.shape) + 1), 1])
        return Value(name, (*x.shape[1:], x.shape[0]), last=True)

    def like(self, x, model):
        return self.channels_last(x) if model.last else self.channels_first(x)


def layer(w, x, channels=None):
    """A layer that keeps every size but the channels'."""
    channels = channels or w.pick(4, 8, 12)
    if len(x.shape) == 1 or w.pick(False, False, True):
        return w.like(dense(w, w.channels_last(x), channels), x)
    return w.like(conv(w, w.channels_first(x), channels), x)


def conv(w, x, channels):
    axes, size, name = len(x.shape) - 1, w.pick(1, 3), x.name
    groups = w.pick(1, 1, 2, math.gcd(channels, x.channels))
    kernel, pads = [size] * axes, [size // 2] * axes
    fan_in = x.channels // groups * size**axes
    bias = w.pick([], [0]) and [w.offsets(channels)]
    form = w.pick("pads", "auto_pad", "Pad", "transposed")
    if form == "transposed":
        weight = w.weight(x.channels, channels // groups, *kernel, fan_in=fan_in)
        name = w.op("ConvTranspose", name, weight, *bias, group=groups, pads=pads * 2)
        return x.resized(name, channels)
    if form == "Pad":
        name = w.op("Pad", name, np.array([0, 0, *pads] * 2, np.int64))
    attrs = {"pads": {"pads": pads * 2}, "auto_pad": {"auto_pad": "SAME_UPPER"}}.get(form, {})
    weight = w.weight(channels, x.channels // groups, *kernel, fan_in=fan_in)
    return x.resized(w.op("Conv", name, weight, *bias, group=groups, **attrs), channels)


def dense(w, x, channels):
    form = w.pick("MatMul", "Gemm", "left")
    if form == "Gemm" and len(x.shape) == 1:
        flipped = w.pick(0, 1)
        weight = w.weight(*(x.channels, channels)[:: -1 if flipped else 1], fan_in=x.channels)
        bias = w.offsets(*w.pick((channels,), (1, channels), ()))
        attrs = {"transB": flipped, "alpha": w.pick(1.0, 0.75), "beta": w.pick(1.0, -2.0)}
        return x.resized(w.op("Gemm", x.name, weight, bias, **attrs), channels)
    if form == "left" and len(x.shape) == 2:
        first = w.channels_first(x)
        name = w.op("MatMul", w.weight(channels, x.channels, fan_in=x.channels), first.name)
        return w.channels_last(first.resized(name, channels))
    weight = w.weight(x.channels, channels, fan_in=x.channels)
    return x.resized(w.op("MatMul", x.name, weight), channels)


def affine(w, x):
    per_channel = (x.channels, *[1] * (0 if x.last else len(x.shape) - 1))
    shape = w.pick((), (1,), per_channel, (1, *per_channel), x.shape)
    op_type = w.pick("Add", "Mul", "Sub", "Div")
    operands = [x.name, w.factors(*shape) if op_type in ("Mul", "Div") else w.offsets(*shape)]
    return x.named(w.op(op_type, *operands[:: 1 if op_type == "Div" else w.pick(1, -1)]))


def batch_norm(w, x):
    first, count = w.channels_first(x), x.channels
    numbers = w.factors(count), w.offsets(count), w.offsets(count), np.abs(w.factors(count))
    return w.like(first.named(w.op("BatchNormalization", first.name, *numbers)), x)


def activation(w, x):
    op, t = w.op, x.name
    spellings = {
        "Relu": lambda: op("Relu", t),
        "LeakyRelu": lambda: op("LeakyRelu", t, alpha=0.2),
        "Tanh": lambda: op("Tanh", t),
        "Relu6": lambda: op("Min", op("Max", t, 0.0), 6.0),
        "SiLU": lambda: op("Mul", t, op("Sigmoid", t)),
        "HardSwish": lambda: op("Div", op("Mul", t, op("Clip", op("Add", t, 3.0), 0.0, 6.0)), 6.0),
        "gated": lambda: op("Mul", op("HardSigmoid", t, alpha=1 / 6), t),
        "Gelu": lambda: op(
            "Mul", op("Mul", t, op("Add", op("Erf", op("Div", t, math.sqrt(2))), 1.0)), 0.5
        ),
        "Identity": lambda: op(w.pick("Identity", "Dropout"), t),
    }
    return x.named(spellings[w.pick(*spellings)]())


def layer_norm(w, x):
    last = w.channels_last(x)
    centred = w.op("Sub", last.name, w.reduce("ReduceMean", last.name, [-1]))
    variance = w.reduce("ReduceMean", w.op("Pow", centred, 2.0), [-1])
    normal = w.op("Div", centred, w.op("Sqrt", w.op("Add", variance, 0.01)))
    name = w.op("Add", w.op("Mul", normal, w.factors(x.channels)), w.offsets(x.channels))
    return w.like(last.named(name), x)


def softmax(w, x):
    axes = [-1 if x.last else 1]
    powers = w.op("Exp", w.op("Sub", x.name, w.reduce("ReduceMax", x.name, axes)))
    return x.named(w.op("Div", powers, w.reduce("ReduceSum", powers, axes)))


def residual(w, x):
    branch = w.pick(activation, affine, batch_norm)(w, layer(w, x, x.channels))
    return x.named(w.op("Add", branch.name, x.name))


def concat(w, x):
    other = layer(w, x, 4)
    name = w.op("Concat", x.name, other.name, axis=-1 if x.last else 1)
    return x.resized(name, x.channels + 4)


def mean(w, x, keepdims=0):
    if len(x.shape) == 1:
        return x
    axes = [axis + (1 if x.last else 2) for axis in range(len(x.shape) - 1)]
    name = w.reduce("ReduceMean", x.name, axes, keepdims)
    kept = Value(name, (1,) * len(x.shape), x.last) if keepdims else Value(name, (1,), True)
    return kept.resized(name, x.channels)


def squeeze_excite(w, x):
    gate = w.op("Sigmoid", layer(w, mean(w, x, keepdims=1), x.channels).name)
    return x.named(w.op("Mul", x.name, gate))


def max_pool(w, x):
    if len(x.shape) == 1:
        return x
    first, axes = w.channels_first(x), len(x.shape) - 1
    name = w.op("MaxPool", first.name, kernel_shape=[3] * axes, pads=[1] * 2 * axes)
    return w.like(first.named(name), x)


def turn(w, x):
    return w.channels_first(x) if x.last else w.channels_last(x)


def branch(w, x):
    """An If on the batch's size, or on a constant, with a layer in each branch."""
    outer, bodies = w.nodes, {}
    for key in ("then_branch", "else_branch"):
        w.nodes = []
        result = w.pick(affine, batch_norm, activation)(w, layer(w, x, x.channels))
        outputs = [helper.make_tensor_value_info(result.name, TensorProto.FLOAT, None)]
        bodies[key] = helper.make_graph(w.nodes, key, [], outputs)
    w.nodes = outer
    size = w.op("Gather", w.op("Shape", x.name), np.int64(w.pick(0, 0, 1)))
    return x.named(w.op("If", w.op("Less", size, np.int64(w.pick(1, 9))), **bodies))


STEPS = (
    *(layer, activation, affine) * 3,
    *(batch_norm, layer_norm, softmax, residual, concat, mean, squeeze_excite, max_pool, turn),
    branch,
)


@st.composite
def random_models(draw, steps=STEPS, most_steps=8):
    """A RandomModel with at least one layer."""
    # Hypothesis takes no number under 100 from the imported source. So the same models are drawn in
    # every run, which tests with a bound on accuracy need: a rare model is too hard for any bound.
    w = Writer(draw, draw(st.sampled_from((17, 11, 13, 18, 21))), draw(st.integers(0, 99)))
    sizes = w.pick((5, 4), (4, 4), (6,), ())
    last = not sizes or w.pick(False, True)
    x = start = Value("x", (*sizes, 4) if last else (4, *sizes), last)
    chosen = draw(st.lists(st.sampled_from(steps), min_size=2, max_size=most_steps))
    chosen.insert(draw(st.integers(0, 2)), layer)
    for step in chosen:
        x = step(w, x)
    w.nodes.append(helper.make_node("Identity", [x.name], ["y"]))
    ends = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", *value.shape])]
        for name, value in (("x", start), ("y", x))
    )
    graph = helper.make_graph(w.nodes, "random", *ends, w.initializers)
    opsets = [helper.make_opsetid("", w.opset)]
    return RandomModel(helper.make_model(graph, opset_imports=opsets, ir_version=10), start.shape)
