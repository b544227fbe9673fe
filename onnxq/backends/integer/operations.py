"""The integer operation for each ONNX op: those that add up products, and those that move values.

To add an op, give it a case in `sum_at` or in `moved`, and give the reference any new operation.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.backends.integer.network import NotInteger, Operation, OutputRange, Sum, TracedModel
from onnxq.backends.integer.reference import as_multipliers
from onnxq.backends.onnx.reader import channel_values
from onnxq.graph.builder import Builder, tensor_info
from onnxq.graph.edit import operand, producer
from onnxq.graph.interface import Array
from onnxq.graph.ops import Kernel, op_of
from onnxq.graph.windows import (
    Window,
    pad_amounts,
    pad_positions,
    pool_divisors,
    slice_positions,
    window_attributes,
    windows_of,
)
from onnxq.numerics.qparams import QParams
from onnxq.runtime.session import Session

_RESIZE_BITS = 22  # of all axes' weights together, so that the sum fits an int32
_WIDEST_FILTER = 4  # cubic


def is_move(node: gs.Node) -> bool:
    return op_of(node).kernel is Kernel.MOVES or node.op in ("Gather", "GlobalMaxPool")


def blends(node: gs.Node) -> bool:
    return node.op == "Resize" and node.attrs.get("mode", "nearest") != "nearest"


def sum_at(model: TracedModel, tensor: gs.Tensor) -> Sum | None:
    """The sum whose real value a float tensor holds. None where its node is of another kind."""
    if (node := producer(tensor)) is None:
        return None
    if op_of(node).convolves or node.op == "Gemm" or _has_matrix(model, node):
        return _layer(model, node, operand(node, 2))
    match node.op:
        case "Add":
            first, second = node.inputs
            if _has_matrix(model, producer(first)) and second in model.constants:
                return _layer(model, producer(first), second)
            return _reading(model, node, "Add", node.inputs)
        case "MatMul" | "Mul":
            operation, scales = _reading(model, node, node.op, node.inputs)
            return operation, scales.prod(keepdims=True)
        case "DequantizeLinear":
            return _reading(model, node, "Rescale", node.outputs)
        case "AveragePool" | "GlobalAveragePool":
            return averaged(model, node, model.dequantized(node.inputs[0]))
        case "Resize" if blends(node):
            return _resize(model, node)
    return None


def rescaled(found: Sum, wanted: OutputRange) -> Operation:
    operation, scales = found
    multipliers, shifts = as_multipliers(scales / wanted.qparams.scale, operation.op == "Add")
    arrays = {**operation.arrays, "multipliers": multipliers, "shifts": shifts}
    arrays["output_zero_point"] = np.array([wanted.qparams.zero_point], np.int32)
    return replace(operation, qparams=wanted.qparams, arrays=arrays | {"clamp": wanted.clamp})


def sum_of(
    model: TracedModel, node: gs.Node, op: str, held: Sequence[tuple[Operation, QParams]]
) -> Sum:
    """An operation on integers that are read with these qparams, and the scale of each of them."""
    inputs, qparams = zip(*held, strict=True)
    zeros = {"input_zero_points": np.array([each.zero_point for each in qparams], np.int32)}
    operation = Operation(op, inputs, model.shape(node.outputs[0]), None, {}, zeros, node.name)
    return operation, np.array([each.scale for each in qparams])


def averaged(model: TracedModel, node: gs.Node, held: tuple[Operation, QParams]) -> Sum:
    (operation, scale), windows = sum_of(model, node, node.op, [held]), _windows(model, node)
    if node.op == "GlobalAveragePool":
        return operation, scale / math.prod(w.size for w in windows)
    divisors = pool_divisors(node.attrs, windows)
    if (divisors == divisors.max()).all():
        divisors = divisors.max()
    return replace(operation, attributes=_attributes(windows)), scale / divisors


def _windows(model: TracedModel, node: gs.Node, kernel: Sequence[int] = ()) -> list[Window]:
    given, made = (model.shape(tensor)[2:] for tensor in (node.inputs[0], node.outputs[0]))
    sizes, counts = (made, given) if node.op == "ConvTranspose" else (given, made)
    return windows_of(node.attrs, sizes, counts, kernel)


def _attributes(windows: Sequence[Window]) -> dict[str, Any]:
    attributes = window_attributes(windows)
    return {"kernel": attributes.pop("kernel_shape"), **attributes}


def _reading(model: TracedModel, node: gs.Node, op: str, tensors: list[gs.Tensor]) -> Sum:
    return sum_of(model, node, op, [model.dequantized(tensor) for tensor in tensors])


def _layer(model: TracedModel, node: gs.Node, bias: gs.Tensor | None) -> Sum:
    plain = {"alpha": 1, "beta": 1, "transA": 0}
    convolves, by_row = op_of(node).convolves, node.op == "Conv" or node.attrs.get("transB", 0)
    stored = channel_values(node.inputs[1], 0 if by_row else 1, model.constants)
    if stored is None or any(node.attrs.get(key, value) != value for key, value in plain.items()):
        raise NotInteger(node)
    weights, weight_scales = stored
    operation, scale = _reading(model, node, node.op if convolves else "Gemm", node.inputs[:1])
    if convolves:
        window = _attributes(_windows(model, node, weights.shape[2:]))
        operation = replace(operation, attributes=window | {"groups": node.attrs.get("group", 1)})
    elif not by_row:
        weights = weights.T
    scales = scale * np.resize(weight_scales, operation.shape[1 if convolves else -1])
    biases = _biases(model, node, bias, scales)
    return replace(operation, arrays={"weights": weights, **biases, **operation.arrays}), scales


def _biases(
    model: TracedModel, node: gs.Node, bias: gs.Tensor | None, scales: Array
) -> dict[str, Array]:
    if bias is not None and (bias not in model.constants or model.shape(bias) != scales.shape):
        raise NotInteger(node)
    real = np.zeros_like(scales) if bias is None else model.constants[bias]
    if bias is not None and (stored := channel_values(bias, 0, model.constants)):
        real = stored[0] * stored[1]  # float32 would lose the last bits of a large one
    limits = np.iinfo(np.int32)
    sums = np.clip(np.rint(real / scales), limits.min, limits.max).astype(np.int32)
    short = model.short_biases
    if short is None or node.name not in short.steps:
        return {"bias": sums}
    scale, top = short.steps[node.name], 2 ** (short.bits - 1) - 1
    narrow = np.clip(np.rint(sums * scales / scale), -top, top).astype(np.min_scalar_type(-top))
    multipliers, shifts = as_multipliers(scale / scales)
    rescaling = {"short_bias_multipliers": multipliers, "short_bias_shifts": shifts}
    return {"bias": sums, "short_bias": narrow, **rescaling}


def _has_matrix(model: TracedModel, node: gs.Node | None) -> bool:
    if node is None or node.op != "MatMul":
        return False
    return node.inputs[1] in model.constants and len(model.shape(node.inputs[1])) == 2


def _resize(model: TracedModel, node: gs.Node) -> Sum:
    operation, scale = _reading(model, node, "Resize", node.inputs[:1])
    taps, arrays = list(resize_taps(model, node)), dict(operation.arrays)
    unit = 2 ** (_RESIZE_BITS // max(len(taps), 1))
    for axis, indices, real in taps:
        weights = np.rint(real * unit).astype(np.int32)
        used = np.argsort(weights == 0, 1, kind="stable")[:, : np.count_nonzero(weights, 1).max()]
        arrays[f"indices_{axis}"] = np.take_along_axis(indices, used, 1)
        arrays[f"weights_{axis}"] = np.take_along_axis(weights, used, 1)
    operation = replace(operation, attributes={"axes": [tap[0] for tap in taps]}, arrays=arrays)
    return operation, scale / unit ** len(taps)


def resize_taps(model: TracedModel, node: gs.Node) -> Iterator[tuple[int, Array, Array]]:
    """For each axis that a Resize changes: the indices that each output reads, and their weights.

    They are read off onnxruntime's answers to combs, whatever the node's modes. A comb's teeth
    are so far apart that an output sees only one: height 1 gives its weight, and i its index.
    """
    if node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise NotInteger(node)
    shape, builder = model.shape(node.inputs[0]), Builder(model.graph.import_domains)
    settings = (model.setting(node, index) for index in range(1, len(node.inputs)))
    builder.copy(node, ["x", *("" if values is None else values for values in settings)], ["y"])
    session = Session(builder.finish([tensor_info("x", np.float32, shape)], ["y"]), 1, plain=True)

    def answers(axis: int, lines: Array) -> Array:
        corner, found = (0,) * (len(shape) - 1), []
        for line in lines:
            probe = np.broadcast_to(line.reshape(-1, *[1] * (len(shape) - axis - 1)), shape)
            resized = session.run({"x": np.ascontiguousarray(probe, np.float32)})["y"]
            found.append(np.moveaxis(resized, axis, -1)[corner].astype(np.float64))
        return np.stack(found, 1)

    for axis, (size, made) in enumerate(zip(shape, model.shape(node.outputs[0]), strict=True)):
        spacing = _WIDEST_FILTER * (size // max(made, 1) + 1 if node.attrs.get("antialias") else 1)
        combs = np.arange(size) % spacing == np.arange(min(spacing, size))[:, None]
        weights = answers(axis, combs)
        places = answers(axis, combs * np.arange(size)) / np.where(weights == 0, 1, weights)
        indices = np.clip(np.rint(places), 0, size - 1).astype(np.int32)
        own = weights * (indices == np.arange(made)[:, None])
        if size != made or not np.allclose(own.sum(1), 1):
            yield axis, indices, weights


def moved(model: TracedModel, made: gs.Tensor, x: Operation) -> Operation:
    """What the move that makes a tensor does to the integers of its first input.

    ONNX's many moves come down to five operations.
    """
    node, shape = made.inputs[0], model.shape(made)
    match node.op:
        case _ if op_of(node).reshapes:
            return _then(x, "Reshape", shape)
        case "MaxPool" | "GlobalMaxPool":
            return _then(x, "MaxPool", shape, **_attributes(_windows(model, node)))
        case "Transpose":
            return _transposed(x, node.attrs.get("perm") or list(range(len(shape)))[::-1])
        case "DepthToSpace":
            return _then(_blocks_apart(node, x), "Reshape", shape)
        case "Slice":
            starts, _, axes, by = (model.setting(node, index) for index in range(1, 5))
            assert starts is not None
            return _take(x, slice_positions(x.shape, shape, starts, axes, by))
        case "Split":
            model.setting(node, 1)  # refuses sizes that depend on the sample
            axis = node.attrs.get("axis", 0) % len(shape)
            earlier = node.outputs[: [t.name for t in node.outputs].index(made.name)]
            first = sum(model.shape(part)[axis] for part in earlier)
            return _take(x, {axis: range(first, first + shape[axis])})
        case "Gather" if (indices := model.setting(node, 1)) is not None:
            axis = node.attrs.get("axis", 0) % len(x.shape)
            return _then(_take(x, {axis: indices.ravel() % x.shape[axis]}), "Reshape", shape)
        case "Resize":
            taps = resize_taps(model, node)
            return _take(x, {axis: indices[weights > 0] for axis, indices, weights in taps})
        case "Pad":
            return _pad(model, node, made, x)
    raise NotInteger(node)


def _then(x: Operation, op: str, shape: Any, **attributes: Any) -> Operation:
    return Operation(op, (x,), tuple(map(int, shape)), x.qparams, attributes)


def _take(x: Operation, indices: Mapping[int, Array | range]) -> Operation:
    shape = tuple(len(indices.get(axis, range(size))) for axis, size in enumerate(x.shape))
    arrays = {f"indices_{axis}": np.array(picked, np.int32) for axis, picked in indices.items()}
    return Operation("Take", (x,), shape, x.qparams, {"axes": list(indices)}, arrays)


def _transposed(x: Operation, perm: list[int]) -> Operation:
    return _then(x, "Transpose", [x.shape[axis] for axis in perm], perm=perm)


def _blocks_apart(node: gs.Node, x: Operation) -> Operation:
    """A DepthToSpace, up to its last reshape."""
    (batch, channels, *sides), block = x.shape, node.attrs["blocksize"]
    depth = channels // block**2
    if node.attrs.get("mode", "DCR") == "DCR":
        apart, perm = (batch, block, block, depth, *sides), [0, 3, 4, 1, 5, 2]
    else:
        apart, perm = (batch, depth, block, block, *sides), [0, 1, 4, 2, 5, 3]
    return _transposed(_then(x, "Reshape", apart), perm)


def _pad(model: TracedModel, node: gs.Node, made: gs.Tensor, x: Operation) -> Operation:
    pads, fill, axes = (model.setting(node, index) for index in (1, 2, 3))
    assert pads is not None and x.qparams is not None
    amounts, mode = pad_amounts(len(x.shape), pads, axes), node.attrs.get("mode", "constant")
    indices = pad_positions(x.shape, amounts, mode)
    if mode != "constant":
        return _take(x, indices)
    fill = np.zeros((), model.seen[made.name].dtype) if fill is None else fill
    value = (x.qparams.quantize(fill) if fill.dtype.kind == "f" else fill).item()
    kept, added = _take(x, indices) if indices else x, amounts.clip(0).ravel().tolist()
    return _then(kept, "Pad", model.shape(made), pads=added, fill=value)
