"""Storing equal large constants once, and also a matrix that is another's transpose."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import Editor, all_nodes, constant, readers, rewrite
from onnxq.graph.interface import Array
from onnxq.graph.layers import all_layers_of
from onnxq.graph.ops import op_of
from onnxq.graph.program import is_large


def merge_equal_constants(graph: gs.Graph) -> bool:
    # A glance at a few values spares nearly every weight from being hashed.
    alike = _repeats(_large_constants(graph), _glance)
    groups = [group for tensors in alike for group in _repeats(tensors, _digest)]
    if groups:
        editor = Editor(graph)
        for first, *copies in groups:
            for copy in copies:
                editor.redirect(copy, first)
    return bool(groups)


def tie_transposed_weights(graph: gs.Graph) -> bool:
    """Let the readers of a matrix's transpose read the matrix, as a tied output layer does."""
    matrices = [t for t in _large_constants(graph) if t.values.ndim == 2 and _holds_weights(t)]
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
        leading = editor.add("Slice", editor.add("Shape", source), np.array([0]), np.array([-1]))
        shape = editor.add("Concat", leading, np.array([channels]), axis=0)
        node.inputs[0] = editor.add("Reshape", source, np.array([-1, columns]))
        editor.follow(node, "Reshape", shape, allowzero=1)
    node.op, node.inputs[1] = "Gemm", matrix
    node.attrs["transB"] = int(not node.attrs.get("transB", 0))


def _holds_weights(tensor: gs.Constant) -> bool:
    return any(n.weight_tensor is tensor for node in readers(tensor) for n in all_layers_of(node))


def _large_constants(graph: gs.Graph) -> list[gs.Constant]:
    tensors = {t.name: t for n in all_nodes(graph) for t in n.inputs if constant(t) is not None}
    return [tensor for tensor in tensors.values() if is_large(tensor.values)]


def _repeats(
    tensors: list[gs.Constant], key: Callable[[Array], Hashable]
) -> list[list[gs.Constant]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[key(tensor.values)].append(tensor)
    return [group for group in groups.values() if len(group) > 1]


def _glance(values: Array) -> Hashable:
    return values.dtype.name, values.shape, values.flat[:64].tobytes()


def _digest(values: Array) -> Hashable:
    return hashlib.sha256(np.ascontiguousarray(values).data).digest()
