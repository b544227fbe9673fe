"""The rules for ops that move or pick values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.backends.integer.network import Operation
from onnxq.backends.integer.operations import blends, moved, resize_taps
from onnxq.backends.tflite.flatbuffer import Tensor
from onnxq.backends.tflite.source import NoForm, Source
from onnxq.backends.tflite.subgraph import Order, Value, channels_last
from onnxq.graph.edit import value_readers
from onnxq.graph.interface import Array
from onnxq.graph.layers import layers_of
from onnxq.graph.ops import op_of
from onnxq.graph.windows import reads_as_kernel
from onnxq.numerics.qparams import QParams

_MOST_SLICED_AXES = 4  # on TFLite Micro


def only_rearranges(node: gs.Node) -> bool:
    """Such a node writes no operator, and so has no type of its own."""
    return op_of(node).reshapes or node.op in ("Transpose", "DepthToSpace")


def move(source: Source, node: gs.Node) -> list[Value]:
    """Through the few operations that the integer export brings every move down to."""
    given = Operation("Input", (), source.traced.shape(node.inputs[0]), QParams(1.0))

    def written(operation: Operation, x: Value) -> Value:
        if operation is given:
            return x
        x, settings = written(operation.inputs[0], x), operation.attributes
        match operation.op:
            case "Reshape":
                return x.reshaped(operation.shape)
            case "Transpose":
                return x.transposed(settings["perm"])
            case "Take":
                arrays = operation.arrays
                return taken(source, x, {a: arrays[f"indices_{a}"] for a in settings["axes"]})
        fill = source.traced.setting(node, 2)
        amounts = np.reshape(settings["pads"], (2, -1))
        return padded(source, x, amounts, 0.0 if fill is None else fill.item(), x.order)

    x = source.value(node.inputs[0]) if only_rearranges(node) else source.read(node)
    return [written(moved(source.traced, tensor, given), x) for tensor in node.outputs]


def taken(source: Source, x: Value, positions: Mapping[int, Array]) -> Value:
    """The value at these positions along some of its axes."""
    if len(x.shape) > _MOST_SLICED_AXES and x.shape[0] == 1 and 0 not in positions:
        rest = taken(source, x.reshaped(x.shape[1:]), {a - 1: at for a, at in positions.items()})
        return rest.reshaped((1, *rest.shape))
    order, tensor = x.order, source.arranged(x, x.order)
    bounds = np.array([(0, size, 1) for size in tensor.shape])
    for axis, kept in ((order.index(axis), kept) for axis, kept in positions.items()):
        if not len(kept):
            raise NoForm("its result is empty")
        if (steps := np.unique(np.diff(kept))).size < 2 and (steps > 0).all():
            bounds[axis] = kept[0], kept[-1] + 1, steps.max(initial=1)
        else:
            shape = (*tensor.shape[:axis], len(kept), *tensor.shape[axis + 1 :])
            tensor, bounds[axis, 1] = (
                source.move("GATHER", tensor, shape, kept, axis=axis),
                len(kept),
            )
    if (shape := tuple(len(range(*row)) for row in bounds)) != tensor.shape:
        tensor = source.move("STRIDED_SLICE", tensor, shape, *bounds.T)
    return Value.of(tensor, order)


def padded(source: Source, x: Value, amounts: Array, fill: float, order: Order) -> Value:
    """`amounts` are [before or after, axis]. The result's tensor has its axes in `order`."""
    tensor, widths = source.arranged(x, order), amounts.T[list(order)]
    if widths.any():
        shape, value = (tensor.shape + widths.sum(1)).tolist(), source.constant([fill], x.qparams)
        if value.values == source.constant([0], x.qparams).values:
            tensor = source.move("PAD", tensor, shape, widths)
        else:
            tensor = source.move("PADV2", tensor, shape, widths, value)
    return Value.of(tensor, order)


def concat(source: Source, node: gs.Node) -> Value:
    qparams, result = source.written(node), node.outputs[0]
    shape, slots = source.traced.shape(result), range(len(node.inputs))
    parts = [source.read(node, i) if qparams else source.value(node.inputs[i]) for i in slots]
    parts, axis = [part for part in parts if part.places.size], node.attrs["axis"] % len(shape)

    def joined(parts: list[Value], order: Order) -> Tensor:
        tensors = [source.converted(Value.of(source.arranged(p, order)), qparams) for p in parts]
        inputs, sizes = [value.tensor for value in tensors], [shape[a] for a in order]
        return source.add("CONCATENATION", inputs, sizes, qparams, axis=order.index(axis))

    if shape[:-1] == (1,) and axis == 1 and all(map(layers_of, value_readers(result))):
        # Flattened maps join as they lie, and the layers after them take on their order.
        starts = np.cumsum([0, *(part.places.size for part in parts)])
        places = np.hstack([part.places + at for part, at in zip(parts, starts, strict=False)])
        flat = [Value.of(part.tensor).reshaped(part.shape) for part in parts]
        return Value(joined(flat, (0, 1)), places, (0, 1))
    # The parts of a float output take its order while they are still small integers.
    order = (not qparams and source.ports.get(result.name)) or leading(parts).order
    return Value.of(joined(parts, order), order)


def leading(operands: list[Value]) -> Value:
    """The one whose layout the others take: it would cost most to move."""
    return max(operands, key=lambda x: (x.tensor.values is None, x.places.size))


def space_to_depth(source: Source, node: gs.Node) -> Value:
    x, block = source.read(node), node.attrs["blocksize"]
    batch, channels, height, width = x.shape
    shape = (batch, height // block, width // block, channels * block**2)
    tensor = source.arranged(x, order := channels_last(4))
    return Value.of(source.move("SPACE_TO_DEPTH", tensor, shape, blockSize=block), order)


def resize(source: Source, node: gs.Node) -> Value:
    """As whichever of TFLite's modes reads the same positions as onnxruntime does."""
    x, shape = source.read(node), source.traced.shape(node.outputs[0])
    taps = {axis: (at, weights) for axis, at, weights in resize_taps(source.traced, node)}
    rank, mode = len(shape), node.attrs.get("mode", "nearest")
    orders = [channels_last(rank), tuple(range(rank))] if rank in (3, 4) else []
    order = next((order for order in orders if taps.keys() <= set(order[1:-1])), None)
    for aligned, centred in [(False, False), (False, True), (True, False)]:
        if order and reads_as_kernel(taps, x.shape, mode, aligned, centred):
            options = {"alignCorners": aligned, "halfPixelCenters": centred}
            made = _resized(source, x.transposed(order), np.take(shape, order), node, options)
            return made.transposed(np.argsort(order).tolist())
    if blends(node):
        raise NoForm("TFLite blends only linearly, over height and width, from corners or centres")
    return taken(source, x, {axis: at[weights > 0] for axis, (at, weights) in taps.items()})


def _resized(
    source: Source, x: Value, shape: Array, node: gs.Node, options: dict[str, Any]
) -> Value:
    """Of a value whose channels are its last axis."""
    given, made = ([sizes[0], *(1, *sizes[1:])[-3:]] for sizes in (x.shape, shape.tolist()))
    code = "RESIZE_BILINEAR" if blends(node) else "RESIZE_NEAREST_NEIGHBOR"
    tensor = source.arranged(x.reshaped(given), (0, 1, 2, 3))
    return Value.of(source.move(code, tensor, made, made[1:3], **options)).reshaped(shape.tolist())
