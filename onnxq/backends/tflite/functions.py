"""The rules for element-wise ops, reductions and products of two activations."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from onnxq.backends.tflite.layers import fully_connected, scaled
from onnxq.backends.tflite.moves import leading
from onnxq.backends.tflite.source import NoForm, Source
from onnxq.backends.tflite.subgraph import Value
from onnxq.graph.edit import clamp_bounds, producer, reduced_axes
from onnxq.graph.layers import layers_of
from onnxq.graph.ops import op_of
from onnxq.numerics.qparams import ScaleForm
from onnxq.numerics.ranges import qparams_between
from onnxq.prepare.regions import Affine, affine_of

UNARY = {
    "Abs": "ABS", "Elu": "ELU", "Exp": "EXP", "Gelu": "GELU", "HardSwish": "HARD_SWISH",
    "LeakyRelu": "LEAKY_RELU", "Log": "LOG", "Sigmoid": "LOGISTIC", "Sqrt": "SQRT", "Tanh": "TANH",
}  # fmt: skip
BINARY = {
    "Add": "ADD", "Div": "DIV", "Max": "MAXIMUM", "Min": "MINIMUM", "Mul": "MUL", "Pow": "POW",
    "PRelu": "PRELU", "Sub": "SUB", "Sum": "ADD",
}  # fmt: skip
REDUCTIONS = {"ReduceMax": "REDUCE_MAX", "ReduceMean": "MEAN", "ReduceSum": "SUM"}
_ACTIVATIONS = {"RELU": (0, np.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}
_FUSED = "fusedActivationFunction"
_FUSING = ("ADD", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "MUL", "SUB")


def unary(source: Source, node: gs.Node) -> Value:
    x, options = source.read(node), dict[str, Any]()
    if node.op == "LeakyRelu":
        options["alpha"] = node.attrs.get("alpha", 0.01)
    elif node.op == "Gelu":
        options["approximate"] = node.attrs.get("approximate") == "tanh"
    elif node.attrs.get("alpha", 1) != 1:
        raise NoForm("its alpha is not 1")
    made = source.add(UNARY[node.op], [x.tensor], x.tensor.shape, source.written(node), **options)
    return replace(x, tensor=made)


def binary(source: Source, node: gs.Node) -> Value:
    if len(node.inputs) != 2:
        raise NoForm(f"it has {len(node.inputs)} operands")
    qparams, shape = source.written(node), source.traced.shape(node.outputs[0])
    code, operands = BINARY[node.op], [source.read(node, slot) for slot in (0, 1)]
    if code == "DIV" and qparams:
        if (factors := _affine(node, operands[0]).scale).squeeze().ndim <= 1:
            return affine(source, node)
        own = qparams_between(
            factors.min(initial=0), factors.max(initial=0), qparams.spec, ScaleForm()
        )
        code, operands[1] = "MUL", Value.of(source.constant(factors, own))
    if node.op in ("Max", "Min"):  # they compare quantized values
        operands = [source.converted(x, qparams) for x in operands]
    first, second = operands
    if first.tensor.shape == second.tensor.shape and np.array_equal(first.places, second.places):
        tensors = [first.tensor, second.tensor]
        return replace(first, tensor=source.add(code, tensors, first.tensor.shape, qparams))
    operands = [x.reshaped((1,) * (len(shape) - len(x.shape)) + x.shape) for x in operands]
    order = leading(operands).order
    tensors = [source.arranged(x, order) for x in operands]
    return Value.of(source.add(code, tensors, [shape[a] for a in order], qparams), order)


def affine(source: Source, node: gs.Node) -> Value:
    x = source.read(node)
    if node.op == "Neg":
        return scaled(source, x, -1, 0, source.written(node))
    found = _affine(node, x)
    return scaled(source, x, found.scale, found.shift, source.written(node))


def _affine(node: gs.Node, x: Value) -> Affine:
    if (found := affine_of(node, len(x.shape))) is None:
        raise NoForm("only its first operand may vary, unless --keep-float names a Div")
    return found


def hard_sigmoid(source: Source, node: gs.Node) -> Value:
    """A slope and a clamp. Factors for each channel before it join the slope."""
    x, slope, qparams = source.read(node), node.attrs.get("alpha", 0.2), source.written(node)
    before = affine_of(maker := producer(node.inputs[0]))
    if maker and before and maker.op == "Mul" and maker.inputs[0] is before.input:
        given = source.read(maker)
        alike = given.shape == x.shape and bool(given.qparams) == bool(qparams)
        if alike and before.scale.squeeze().ndim <= 1:
            x, slope = given, slope * before.scale
    line = scaled(source, x, slope, node.attrs.get("beta", 0.5), qparams)
    return _clamped(source, line, 0, 1, private=True)


def clamp(source: Source, node: gs.Node) -> Value:
    if (bounds := clamp_bounds(node)) is None:
        raise NoForm("its bounds are not constant")
    return _clamped(source, source.read(node), *bounds, node.inputs[0].name in source.private)


def _clamped(source: Source, x: Value, low: float, high: float, private: bool) -> Value:
    """The range of the quantized values mostly does it. If `private`, the operator before may."""

    def ends(*bounds: float) -> list[float]:
        return x.qparams.quantize(np.array(bounds)).tolist() if x.qparams else list(bounds)

    tensor, wanted, widest = x.tensor, ends(low, high), ends(-np.inf, np.inf)
    known = next((name for name, own in _ACTIVATIONS.items() if ends(*own) == wanted), None)
    if wanted == widest:
        return x
    maker = tensor.maker if known and private else None
    if maker and maker.code in _FUSING and maker.options.setdefault(_FUSED, known) == known:
        return x
    if known in ("RELU", "RELU6"):
        return replace(x, tensor=source.move(known, tensor, tensor.shape))
    for code, bound, end, limit in zip(
        ("MAXIMUM", "MINIMUM"), (low, high), wanted, widest, strict=True
    ):
        if end != limit:
            tensor = source.move(code, tensor, tensor.shape, source.constant([bound], x.qparams))
    return replace(x, tensor=tensor)


def softmax(source: Source, node: gs.Node) -> Value:
    x = source.read(node)
    tensor = source.arranged(x, order := x.order_ending(node.attrs.get("axis", -1)))
    code, options = ("SOFTMAX", {"beta": 1.0}) if node.op == "Softmax" else ("LOG_SOFTMAX", {})
    made = source.add(code, [tensor], tensor.shape, source.written(node), **options)
    return Value.of(made, order)


def reduction(source: Source, node: gs.Node) -> Value:
    x = source.read(node)
    if (reduced := reduced_axes(node)) is None:
        raise NoForm("it does not list its axes")
    axes = sorted(x.order.index(axis % len(x.shape)) for axis in reduced)
    tensor = source.arranged(x, x.order)
    shape = [1 if axis in axes else size for axis, size in enumerate(tensor.shape)]
    qparams = x.qparams if op_of(node).picks else source.written(node)
    made = source.add(REDUCTIONS[node.op], [tensor, axes], shape, qparams, keepDims=True)
    return Value.of(made, x.order)


def arg_max(source: Source, node: gs.Node) -> Value:
    """Quantized values have the order of the real ones."""
    x = source.value(node.inputs[0])
    tensor = source.arranged(x, order := x.order_ending(node.attrs.get("axis", 0)))
    inputs: list[Any] = [tensor, len(order) - 1]
    made = source.add("ARG_MAX", inputs, tensor.shape[:-1], None, outputType="INT64")
    made.dtype = "int64"
    return Value.of(made).reshaped((*made.shape, 1)).transposed(np.argsort(order).tolist())


def copy(source: Source, node: gs.Node) -> Value:
    """An 8-bit input counts as quantized, with a scale of 1. So its Cast changes nothing."""
    x, to = source.value(node.inputs[0]), node.attrs.get("to", onnx.TensorProto.FLOAT)
    if node.op == "Cast" and (to != onnx.TensorProto.FLOAT or x.tensor.dtype == "int64"):
        raise NoForm("only 8-bit inputs can be cast, and only to float32")
    return x


def matrix_product(source: Source, node: gs.Node) -> Value:
    if layers_of(node):
        return fully_connected(source, node)
    operands, shape = [source.read(node, i) for i in (0, 1)], source.traced.shape(node.outputs[0])
    if min(len(x.shape) for x in operands) < 2:
        raise NoForm("an operand is a vector")
    tensors = [source.arranged(x, tuple(range(len(x.shape)))) for x in operands]
    return Value.of(source.add("BATCH_MATMUL", tensors, shape, source.written(node)))
