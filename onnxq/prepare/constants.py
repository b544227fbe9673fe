"""Computing once whatever does not depend on the model's inputs, and storing each constant once."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from contextlib import suppress

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper
from onnx.shape_inference import infer_shapes

from onnxq.graph.builder import Builder
from onnxq.graph.edit import (
    Editor,
    all_nodes,
    all_tensors,
    bodies,
    constant,
    constants,
    node_pass,
    nodes_inside,
    operand,
    permutation,
    producer,
    readers,
    rewrite,
    variables,
)
from onnxq.graph.interface import Array
from onnxq.graph.layers import find_layers, is_weight_operand, layers_of
from onnxq.graph.limits import MAX_GROWN_VALUES, check_tensor_size
from onnxq.graph.ops import op_of
from onnxq.graph.program import declared_shape, is_large
from onnxq.graph.validate import ONNX_ERRORS
from onnxq.runtime.session import RuntimeFailure, Session

_SMALL = 1024  # a result of this many values may be larger than its operands
# The types that onnxruntime hands back as numpy arrays of the same type.
_PLAIN_TYPES = {helper.np_dtype_to_tensor_dtype(np.dtype(kind)) for kind in "?bBhHiIqQefd"}


def fold_constants(graph: gs.Graph, but: Collection[str] = ()) -> bool:
    """Replace nodes by their results, unless that would make the file larger. `but` spares ops."""
    # A few steps on every weight fit in this, and endless copies of one do not.
    allowance = 8 * sum(values.size for values in constants(all_tensors(graph))) + 2**22
    running = (node for node in all_nodes(graph) if variables(node.inputs))
    weights = [layer.weight for node in running for layer in layers_of(node)]

    def fold(editor: Editor, node: gs.Node) -> bool:
        nonlocal allowance
        if node.op in but or (node.op == "Identity" and editor.is_output(node.outputs[0])):
            return False
        results = _known_sizes(node) or _evaluate(graph, node, allowance)
        if results is None or _copies_a_weight(node, results, weights):
            return False
        if not _is_view(node):
            allowance -= sum(values.size for values in results)
        outputs = variables(node.outputs)
        editor.detach(node)
        for output, values in zip(outputs, results, strict=True):
            name = editor.names.fresh("c") if editor.is_output(output) else output.name
            editor.redirect(output, gs.Constant(name, np.asarray(values)))
        return True

    return rewrite(graph, fold)


def _copies_a_weight(node: gs.Node, results: list[Array], weights: list[Array]) -> bool:
    """Whether the results would repeat much of a weight that a layer keeps in the file anyway."""
    return not _is_view(node) and any(
        4 * sum(values.size for values in results) >= tensor.values.size
        and any(np.may_share_memory(tensor.values, weight) for weight in weights)
        for slot, tensor in enumerate(node.inputs)
        if tensor.dtype == np.float32 and is_weight_operand(node, slot)
    )


def _known_sizes(node: gs.Node) -> list[Array] | None:
    """A Shape, or the part of one that a Gather or Slice takes, where those sizes are fixed."""
    maker = producer(node.inputs[0]) if node.op in ("Gather", "Slice") else node
    if maker is None or maker.op != "Shape" or maker.inputs[0].shape is None:
        return None
    shape = maker.inputs[0].shape[maker.attrs.get("start") : maker.attrs.get("end")]
    sizes = np.array([size if isinstance(size, int) else -1 for size in shape], np.int64)
    picks = constants(node.inputs[1:])
    if variables(node.inputs[1:]) or any(values.dtype.kind != "i" for values in picks):
        return None
    if node.op == "Gather":
        if ((picks[0] < -sizes.size) | (picks[0] >= sizes.size)).any():
            return None
        sizes = sizes[picks[0]]
    elif node.op == "Slice":
        steps = constant(operand(node, 4))
        if any(values.size != 1 for values in picks) or (steps is not None and steps != 1):
            return None
        sizes = sizes[picks[0].item() : picks[1].item()]
    return [sizes] if (sizes >= 0).all() else None


def _evaluate(graph: gs.Graph, node: gs.Node, allowance: int) -> list[Array] | None:
    unpredictable = op_of(node).random or node.op == "Dropout"
    if variables(node.inputs) or unpredictable or node.domain or bodies(node):
        return None
    divides = node.op in ("Div", "Mod") and (top := node.inputs[0].values).dtype.kind == "i"
    if divides and (top == np.iinfo(top.dtype).min).any():
        return None  # dividing the lowest integer by -1 ends the process
    builder = Builder(graph.import_domains)
    builder.copy(node)
    program = builder.finish([], [tensor.name for tensor in variables(node.outputs)])
    if not (shapes := _result_shapes(program.proto)):
        return None
    size = sum(math.prod(shape) for shape in shapes)
    given = sum(values.size for values in builder.constants.values())
    if size > given:
        check_tensor_size(node.outputs[0].name, [size], MAX_GROWN_VALUES)
    if size > max(_SMALL, min(allowance, given)):
        return None
    if _is_view(node) and (first := constant(operand(node, 0))) is not None:
        if node.op == "Transpose":
            return [first.transpose(perm)] if (perm := permutation(node)) else None
        return [first.reshape(shapes[0])] if first.size == size else None
    try:
        return list(Session(program, threads=1, plain=True).run({}).values())
    except RuntimeFailure:  # it may be in a branch that never runs
        return None


def _result_shapes(model: onnx.ModelProto) -> list[list[int]]:
    """The outputs' shapes, if all are plain tensors whose sizes can be foretold."""
    with suppress(*ONNX_ERRORS):
        kinds = [value.type.tensor_type for value in infer_shapes(model).graph.output]
        shapes = [[dim.dim_value for dim in kind.shape.dim] for kind in kinds]
        plain = all(kind.elem_type in _PLAIN_TYPES for kind in kinds)
        if plain and all(declared_shape(k) == tuple(s) for k, s in zip(kinds, shapes, strict=True)):
            return shapes
    return []


def _is_view(node: gs.Node) -> bool:
    """Whether its result can share its operand's memory."""
    return op_of(node).reshapes or node.op in ("Identity", "Transpose")


@node_pass("If")
def take_known_branches(editor: Editor, node: gs.Node) -> bool:
    if (condition := constant(node.inputs[0])) is None or condition.size != 1:
        return False
    taken = node.attrs["then_branch" if condition.item() else "else_branch"]
    if taken.inputs or len(taken.outputs) != len(node.outputs):
        return False
    results = list(zip(taken.outputs, node.outputs, strict=True))
    editor.graph.nodes.extend(taken.nodes)
    taken.nodes = []
    editor.detach(*nodes_inside(node), node)
    for result, output in results:
        if output.name:
            editor.add("Identity", result, out=output)
    return True


def merge_equal_constants(graph: gs.Graph) -> bool:
    # A glance at a few values spares nearly every weight from being hashed.
    alike = _repeats(_large_constants(graph), _glance)
    groups = [group for same in alike for group in _repeats(same, _digest)]
    editor = Editor(graph)
    for first, *copies in groups:
        for copy in copies:
            editor.redirect(copy, first)
    return bool(groups)


def tie_transposed_weights(graph: gs.Graph) -> bool:
    """Let the readers of a matrix's transpose read the matrix, as a tied output layer does."""
    weights = {layer.weight_tensor.name for layer in find_layers(graph).values()}
    matrices = [t for t in _large_constants(graph) if t.values.ndim == 2 and t.name in weights]
    kept: dict[str, gs.Constant] = {}
    for group in _repeats(matrices, lambda m: frozenset([_glance(m), _glance(m.T)])):
        # A product can read its weight either way round, so the other readers decide.
        first, *others = sorted(group, key=lambda t: all(op_of(n).product for n in readers(t)))
        kept |= {t.name: first for t in others if np.array_equal(t.values.T, first.values)}

    def turn(editor: Editor, node: gs.Node) -> bool:
        slots = [slot for slot, tensor in enumerate(node.inputs) if tensor.name in kept]
        for slot in slots:
            matrix = kept[node.inputs[slot].name]
            if slot == 1 and node.op in ("Gemm", "MatMul"):
                _multiply_by_transpose(editor, node, matrix)
            else:
                node.inputs[slot] = editor.add("Transpose", matrix, perm=[1, 0])
        return bool(slots)

    return bool(kept) and rewrite(graph, turn)


def _multiply_by_transpose(editor: Editor, node: gs.Node, matrix: gs.Constant) -> None:
    """Only a Gemm can, so a MatMul's input becomes one matrix."""
    if node.op == "MatMul":
        source, (channels, columns) = node.inputs[0], matrix.shape
        leading = editor.add("Slice", editor.add("Shape", source), [0], [-1])
        shape = editor.add("Concat", leading, [channels], axis=0)
        node.inputs[0] = editor.add("Reshape", source, [-1, columns])
        editor.follow(node, "Reshape", shape, allowzero=1)
    node.op, node.inputs[1] = "Gemm", matrix
    node.attrs["transB"] = int(not node.attrs.get("transB", 0))


def _large_constants(graph: gs.Graph) -> list[gs.Constant]:
    return [t for t in all_tensors(graph) if isinstance(t, gs.Constant) and is_large(t.values)]


def _repeats(tensors: list[gs.Tensor], key: Callable[[Array], Hashable]) -> list[list[gs.Tensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[key(tensor.values)].append(tensor)
    return [group for group in groups.values() if len(group) > 1]


def _glance(values: Array) -> Hashable:
    return values.dtype.name, values.shape, values.flat[:64].tobytes()


def _digest(values: Array) -> Hashable:
    return hashlib.sha256(np.ascontiguousarray(values).data).digest()
