"""ONNX's shape inference within bounds, and the nodes whose sizes it may get wrong."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from onnxq.graph.interface import Array, Shape, declared_shape
from onnxq.graph.limits import MAX_RANK, check_rank
from onnxq.graph.program import bodies_of, model_graphs

# The ops through which inference follows a computed shape, value by value.
_FOLLOWED = {s.name for s in onnx.defs.get_all_schemas() if s.has_data_propagation_function}
_FOLLOWED -= {"Shape", "Size"}  # they start afresh
_MOST_PIECES = 1024
_MOST_ROUNDS = 32


def inferred(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with the types and shapes of its tensors.

    A node can double a rank, so inference stops wherever ranks may have run away, and goes on
    once it has seen that they did not.
    """
    shapes: dict[str, Shape] = {}
    stop: int | None = 0
    follow = _shapes_stay_short(model.graph)
    for _ in range(_MOST_ROUNDS):
        stop = _safe_prefix(model, shapes, stop or 0)
        result = onnx.shape_inference.infer_shapes(_cut(model, stop), data_prop=follow)
        if stop is None:
            break
        shapes = _shapes(result)
    return result


def check_ranks(model: onnx.ModelProto) -> None:
    """Refuse a model that would fill the memory of any program that infers its shapes."""
    if _safe_prefix(model, {}, 0) is not None:
        bare = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
        bare.graph.CopyFrom(model.graph)
        inferred(bare)


def sizes_are_doubtful(op: str, attrs: Mapping[str, Any], given: Sequence[Array | None]) -> bool:
    """Whether onnxruntime may give the result other sizes than inference does.

    `given` has the values of the node's inputs, where they are known.
    """
    same = str(attrs.get("auto_pad")).startswith("SAME")
    known = {index: values for index, values in enumerate(given) if values is not None}
    match op:
        case "AveragePool" | "LpPool" | "MaxPool":
            return bool(attrs.get("ceil_mode")) or (same and "dilations" in attrs)
        case "ConvTranspose":
            return "output_shape" in attrs or (same and "output_padding" in attrs)
        case "Resize":  # one multiplies in float32, and the other in float64
            inexact = 2 in known and known[2].dtype.kind == "f" and np.any(known[2] % 2**-6)
            return bool(inexact) or attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch"
        case "Range":
            return 0 in known and known[0].dtype.kind == "f"
        case "Slice":  # going backwards, onnxruntime takes the largest integer for "to the start"
            steps, ends = (known.get(index, np.zeros(0, np.int64)) for index in (4, 2))
            whole = steps.dtype.kind == ends.dtype.kind == "i"
            return whole and bool((steps < 0).any() and (ends >= 2**31 - 1).any())
    return False


def _in_order(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Each node after those in its bodies."""
    for node in graph.node:
        for body in bodies_of(node):
            yield from _in_order(body)
        yield node


def _shapes(model: onnx.ModelProto) -> dict[str, Shape]:
    """Every shape that the model states, checked against the limit."""
    shapes: dict[str, Shape] = {}
    for graph in model_graphs(model):
        for value in [*graph.input, *graph.value_info, *graph.output]:
            kind = value.type.sequence_type.elem_type.tensor_type
            kind = value.type.tensor_type if value.type.HasField("tensor_type") else kind
            check_rank(value.name, len(kind.shape.dim))
            shapes[value.name] = declared_shape(kind) or ()
        tensors = [(n.output[0], a.t) for n in graph.node for a in n.attribute if a.HasField("t")]
        for name, tensor in [*tensors, *((t.name, t) for t in graph.initializer)]:
            check_rank(name, len(tensor.dims))
            shapes[name] = tuple(tensor.dims)
    return shapes


def _safe_prefix(model: onnx.ModelProto, shapes: Mapping[str, Shape], seen: int) -> int | None:
    """How many nodes can be inferred, given the shapes after the first `seen`. None for all."""
    shapes = shapes or _shapes(model)
    ranks = {name: len(shape) for name, shape in shapes.items()}
    lengths = {name: _length(shape) or 1 for name, shape in shapes.items()}
    for index, node in enumerate(_in_order(model.graph)):
        rank, length = _bounds(node, ranks, lengths)
        if index >= seen and rank > 4 * MAX_RANK:
            return index + 1
        for name in filter(None, node.output):
            shape = shapes.get(name, ()) if index < seen or not node.input else None
            ranks[name] = rank if shape is None else len(shape)
            lengths[name] = min(_length(shape) or length, _MOST_PIECES)
    return None


def _length(shape: Shape | None) -> int | None:
    sizes = [size for size in shape or () if isinstance(size, int)]
    return math.prod(sizes) if shape and len(sizes) == len(shape) else None


def _bounds(
    node: onnx.NodeProto, ranks: Mapping[str, int], lengths: Mapping[str, int]
) -> tuple[int, int]:
    """The most axes that the node's results can have, and the most values if they are a shape."""
    returned = [value.name for body in bodies_of(node) for value in body.output]
    axes = [ranks.get(name, 1) for name in [*node.input, *returned]] or [1]
    counts = [lengths.get(name, 1) for name in node.input] or [1]
    rank, length = max(axes), max(counts) if node.op_type in _FOLLOWED else 1
    match node.op_type:
        case "Gather" | "GatherND" | "Einsum":
            return sum(axes), counts[-1]
        case "Unsqueeze":
            listed = sum(len(entry.ints) for entry in node.attribute) + sum(counts[1:])
            return axes[0] + listed, counts[0]
        case "Reshape" | "ConstantOfShape":
            return counts[-1], length
        case "Expand" | "Col2Im":
            return max(rank, counts[-1] + 2), length
        case "OneHot" | "Loop" | "Scan" | "ConcatFromSequence" | "StringSplit":
            return rank + 1, length
        case "Shape":
            return 1, rank
        case "Concat":
            return rank, sum(counts)
    return rank, length


def _cut(model: onnx.ModelProto, stop: int | None) -> onnx.ModelProto:
    """The model with the nodes from `stop` on unknown, but for those that hold bodies."""
    if stop is None:
        return model
    cut = onnx.ModelProto()
    cut.CopyFrom(model)
    for node in list(_in_order(cut.graph))[stop:]:
        node.op_type = node.op_type if bodies_of(node) else "Unknown"
    return cut


def _shapes_stay_short(graph: onnx.GraphProto) -> bool:
    """Each Concat may double the length of a shape that inference follows."""
    pieces: dict[str, int] = {}
    for node in _in_order(graph):
        if node.op_type in _FOLLOWED and not node.domain:
            counts = [pieces.get(name, 1) for name in node.input]
            pieces[node.output[0]] = total = (sum if node.op_type == "Concat" else max)(counts)
            if total > _MOST_PIECES:
                return False
    return True
