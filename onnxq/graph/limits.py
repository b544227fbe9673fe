"""The largest model that is accepted, and shape inference that stays within those limits.

Each limit is well above what real models need.
"""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence

import onnx

from onnxq.errors import InputError
from onnxq.graph.program import Body, Shape, bodies_of, declared_shape, model_graphs, scopes

MAX_NODES = 200_000  # with every call of a local function written out
MAX_NESTING = 24  # If, Loop and Scan bodies and function calls, one inside the other
MAX_RANK = 64  # numpy has no larger arrays
MAX_TENSOR_VALUES = 2**32  # in one tensor, stored or computed
# In a constant that grows out of smaller ones, in all sparse tensors once they are dense, and in
# the tensors inside local functions once each call has its copy.
MAX_GROWN_VALUES = 2**28
# One protobuf holds less than 2 GiB. The margin is for the fields around the tensors' bytes.
MAX_PROTO_BYTES = 2**31 - 2**24

# The ops through which inference follows a computed shape, value by value.
_FOLLOWED = {s.name for s in onnx.defs.get_all_schemas() if s.has_data_propagation_function}
_FOLLOWED -= {"Shape", "Size"}  # they start afresh
_MOST_PIECES = 1024
_MOST_ROUNDS = 32


def check_tensor_size(name: str, shape: Sequence[object], limit: float = MAX_TENSOR_VALUES) -> None:
    """Refuse a tensor that is too large even if each of its dynamic sizes is 1."""
    sizes = (size for size in shape if isinstance(size, int) and size > 0)
    holder, remedy = f"The model's tensor {name!r}", "Export the model with smaller shapes."
    _check(len(shape), MAX_RANK, "axes", holder, remedy)
    _check(math.prod(sizes), limit, "values", holder, remedy)


def _check(count: int, limit: float, what: str, holder: str, remedy: str) -> None:
    if count > limit:
        raise InputError(f"{holder} has more than the limit of {limit:,} {what}. {remedy}")


def check_extent(model: onnx.ModelProto) -> None:
    """Refuse a model that is past the limits once its local functions are written out."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    known: dict[tuple[str, str, str], tuple[int, int, int]] = {}

    def measure(body: Body, depth: int) -> tuple[int, int, int]:
        """The body's nodes, levels of nesting, and values inside functions."""
        copied = scopes(body) if isinstance(body, onnx.FunctionProto) else ()
        entries = [a for scope in copied for node in scope.node for a in node.attribute]
        sizes = (abs(math.prod(t.dims)) for a in entries for t in (a.t, *a.g.initializer) if t.dims)
        nodes, nesting, values = len(body.node), 0, sum(sizes)
        _check_counts(nodes, depth, values)
        for node in body.node:
            parts = [measure(inner, depth + 1) for inner in bodies_of(node)]
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                if key not in known:
                    known[key] = measure(functions[key], depth + 1)
                parts.append(known[key])
            for more, levels, held in parts:
                nodes, nesting, values = nodes + more, max(nesting, levels + 1), values + held
                _check_counts(nodes, nesting, values)
        return nodes, nesting, values

    measure(model.graph, 0)


def _check_counts(nodes: int, nesting: int, values: int) -> None:
    words = "The model", "Export it in smaller parts."
    _check(nodes, MAX_NODES, "nodes", *words)
    _check(nesting, MAX_NESTING, "levels of nested bodies and function calls", *words)
    _check(values, MAX_GROWN_VALUES, "values inside local functions", *words)


def inferred(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with the types and shapes of its tensors.

    A node can double a rank, so inference stops wherever ranks may have run away, and goes on
    once it has seen that they did not.
    """
    result, stop, follow = model, 0, _shapes_stay_short(model.graph)
    for _ in range(_MOST_ROUNDS):
        if not (stop := _safe_prefix(model, _shapes(result), stop)):
            return onnx.shape_inference.infer_shapes(model, data_prop=follow)
        cut = copy.deepcopy(model)
        for node in list(_in_order(cut.graph))[stop:]:
            node.op_type = node.op_type if bodies_of(node) else "Unknown"
        result = onnx.shape_inference.infer_shapes(cut, data_prop=follow)
    return result


def check_ranks(model: onnx.ModelProto) -> None:
    """Refuse a model that would fill the memory of any program that infers its shapes."""
    if _safe_prefix(model, _shapes(model), 0):
        bare = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
        bare.graph.CopyFrom(model.graph)
        inferred(bare)


def _in_order(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Each node after those in its bodies."""
    for node in graph.node:
        for body in bodies_of(node):
            yield from _in_order(body)
        yield node


def _shapes(model: onnx.ModelProto) -> dict[str, Shape]:
    """Every shape that the model states, with its rank checked."""
    shapes: dict[str, Shape] = {}
    for graph in model_graphs(model):
        for value in [*graph.input, *graph.value_info, *graph.output]:
            kind = value.type.sequence_type.elem_type.tensor_type
            kind = value.type.tensor_type if value.type.HasField("tensor_type") else kind
            shapes[value.name] = declared_shape(kind) or ()
            check_tensor_size(value.name, shapes[value.name], limit=math.inf)
        held = {n.output[0]: a.t for n in graph.node for a in n.attribute if a.HasField("t")}
        held |= {tensor.name: tensor for tensor in graph.initializer}
        shapes |= {name: tuple(tensor.dims) for name, tensor in held.items()}
    return shapes


def _safe_prefix(model: onnx.ModelProto, shapes: Mapping[str, Shape], seen: int) -> int:
    """How many nodes can be inferred, given the shapes after the first `seen`. 0 for all."""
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
    return 0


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
