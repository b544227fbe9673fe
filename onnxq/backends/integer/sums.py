"""The operations that add up products of codes, and then rescale the sum."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.backends.integer.geometry import pool_counts, resize_taps, window
from onnxq.backends.integer.network import NotInteger, Operation, Sum, Wanted, as_multipliers
from onnxq.backends.integer.source import Source
from onnxq.backends.onnx.reader import channel_values
from onnxq.graph.edit import operand, producer
from onnxq.graph.interface import Array
from onnxq.numerics.qparams import QParams

_RESIZE_BITS = 22  # of all axes' weights together, so that the sum fits an int32


def sum_at(source: Source, tensor: gs.Tensor) -> Sum | None:
    """The sum whose real value a float tensor holds. None where its node is of another kind."""
    node = producer(tensor)
    if node is None or node.op not in _RULES or _nearest(node):
        return None
    return _RULES[node.op](source, node)


def rescaled(found: Sum, wanted: Wanted) -> Operation:
    operation, steps = found
    multipliers, shifts = as_multipliers(steps / wanted.qparams.scale, shared=operation.op == "Add")
    arrays = {**operation.arrays, "multipliers": multipliers, "shifts": shifts, **wanted.arrays}
    return replace(operation, qparams=wanted.qparams, arrays=arrays)


def sum_of(
    source: Source, node: gs.Node, op: str, held: Sequence[tuple[Operation, QParams]]
) -> Sum:
    """An operation on integers that are read on these grids, and the step of each of them."""
    inputs, activations = zip(*held, strict=True)
    zeros = {
        "input_zero_points": np.array([qparams.zero_point for qparams in activations], np.int32)
    }
    operation = Operation(op, inputs, source.shape(node.outputs[0]), None, {}, zeros, node.name)
    return operation, np.array([qparams.scale for qparams in activations])


def is_average(node: gs.Node) -> bool:
    return _RULES.get(node.op) is _average_pool


def averaged(source: Source, node: gs.Node, held: tuple[Operation, QParams]) -> Sum:
    operation, step = sum_of(source, node, node.op, [held])
    if node.op == "GlobalAveragePool":
        return operation, step / math.prod(source.shape(node.inputs[0])[2:])
    attributes = window(source, node, node.attrs["kernel_shape"])
    return replace(operation, attributes=attributes), step / pool_counts(source, node, attributes)


def _reading(source: Source, node: gs.Node, op: str, tensors: list[gs.Tensor]) -> Sum:
    return sum_of(source, node, op, [source.dequantized(tensor) for tensor in tensors])


def _layer(source: Source, node: gs.Node, bias: gs.Tensor | None = None) -> Sum:
    plain = {"alpha": 1, "beta": 1, "transA": 0}
    by_row = node.op == "Conv" or node.attrs.get("transB", 0)
    stored = channel_values(node.inputs[1], 0 if by_row else 1, source.constants)
    if stored is None or any(node.attrs.get(key, value) != value for key, value in plain.items()):
        raise NotInteger(node)
    weights, weight_steps = stored
    convolves = node.op.startswith("Conv")
    operation, step = _reading(source, node, node.op if convolves else "Gemm", node.inputs[:1])
    if convolves:
        attributes = window(source, node, weights.shape[2:]) | {
            "groups": node.attrs.get("group", 1)
        }
        operation = replace(operation, attributes=attributes)
    elif not by_row:
        weights = weights.T
    steps = step * np.resize(weight_steps, operation.shape[1 if convolves else -1])
    biases = _biases(source, node, operand(node, 2) if bias is None else bias, steps)
    return replace(operation, arrays={"weights": weights, **biases, **operation.arrays}), steps


def _biases(
    source: Source, node: gs.Node, bias: gs.Tensor | None, steps: Array
) -> dict[str, Array]:
    if bias is not None and (bias not in source.constants or source.shape(bias) != steps.shape):
        raise NotInteger(node)
    real = np.zeros_like(steps) if bias is None else source.constants[bias]
    if bias is not None and (stored := channel_values(bias, 0, source.constants)):
        real = stored[0] * stored[1]  # float32 would lose the last bits of a large one
    limits = np.iinfo(np.int32)
    sums = np.clip(np.rint(real / steps), limits.min, limits.max).astype(np.int32)
    short = source.short_biases
    if short is None or node.name not in short.steps:
        return {"bias": sums}
    step, top = short.steps[node.name], 2 ** (short.bits - 1) - 1
    codes = np.clip(np.rint(sums * steps / step), -top, top).astype(np.min_scalar_type(-top))
    multipliers, shifts = as_multipliers(step / steps)
    return {
        "bias": sums,
        "short_bias": codes,
        "short_bias_multipliers": multipliers,
        "short_bias_shifts": shifts,
    }


def _has_matrix(source: Source, node: gs.Node | None) -> bool:
    if node is None or node.op != "MatMul":
        return False
    return node.inputs[1] in source.constants and len(source.shape(node.inputs[1])) == 2


def _product(source: Source, node: gs.Node) -> Sum:
    if _has_matrix(source, node):
        return _layer(source, node)
    operation, steps = _reading(source, node, node.op, node.inputs)
    return operation, steps.prod(keepdims=True)


def _add(source: Source, node: gs.Node) -> Sum:
    first, second = node.inputs
    if _has_matrix(source, producer(first)) and second in source.constants:
        return _layer(source, producer(first), second)
    return _reading(source, node, "Add", node.inputs)


def _average_pool(source: Source, node: gs.Node) -> Sum:
    return averaged(source, node, source.dequantized(node.inputs[0]))


def _nearest(node: gs.Node) -> bool:
    return node.op == "Resize" and node.attrs.get("mode", "nearest") == "nearest"


def _resize(source: Source, node: gs.Node) -> Sum:
    operation, step = _reading(source, node, "Resize", node.inputs[:1])
    taps, arrays = list(resize_taps(source, node)), dict(operation.arrays)
    unit = 2 ** (_RESIZE_BITS // max(len(taps), 1))
    for axis, indices, real in taps:
        weights = np.rint(real * unit).astype(np.int32)
        used = np.argsort(weights == 0, 1, kind="stable")[:, : np.count_nonzero(weights, 1).max()]
        arrays[f"indices_{axis}"] = np.take_along_axis(indices, used, 1)
        arrays[f"weights_{axis}"] = np.take_along_axis(weights, used, 1)
    operation = replace(operation, attributes={"axes": [tap[0] for tap in taps]}, arrays=arrays)
    return operation, step / unit ** len(taps)


_RULES: dict[str, Callable[[Source, gs.Node], Sum]] = {
    **dict.fromkeys(["Conv", "ConvTranspose", "Gemm"], _layer),
    **dict.fromkeys(["MatMul", "Mul"], _product),
    **dict.fromkeys(["AveragePool", "GlobalAveragePool"], _average_pool),
    "Add": _add,
    "Resize": _resize,
    "DequantizeLinear": lambda source, node: _reading(source, node, "Rescale", node.outputs),
}
