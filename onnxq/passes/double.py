"""Computing the layers of a float64 model in float32, and what lies between them.

What comes before the first layer or after the last stays in float64, since that is where large
offsets, such as a timestamp's, are taken away and added.
"""

from collections.abc import Iterable

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from onnxq.graph.edit import Editor, all_nodes, bodies, constant, operand, tidy, variables
from onnxq.graph.layers import is_weight, is_weight_operand
from onnxq.graph.ops import op_of

# Beside a larger constant, float32 keeps less of a unit than 8 bits would.
_LARGEST_CONSTANT = 2.0**14
_TYPE_ATTRIBUTES = {"to", "dtype", "value"}


def narrow_doubles(graph: gs.Graph) -> bool:
    nodes = list(all_nodes(graph))
    layers = {node for node in nodes if _has_double_weights(node)}
    if not layers:
        return False
    after = _reached(nodes, layers, "inputs", "outputs")
    between = after & _reached(reversed(nodes), layers, "outputs", "inputs")
    editor = Editor(graph)
    # Each float64 tensor in float32. A Cast that is added serves only its own scope.
    singles: dict[str, gs.Tensor] = {}
    casts: dict[tuple[int, str], gs.Tensor] = {}

    def single(tensor: gs.Tensor) -> gs.Tensor | None:
        if (values := constant(tensor)) is not None and tensor.name not in singles:
            singles[tensor.name] = editor.constant(values.astype(np.float32))
        return singles.get(tensor.name, casts.get((id(editor.graph), tensor.name)))

    def is_at_hand(tensor: gs.Tensor) -> bool:
        return _is_modest(tensor) if isinstance(tensor, gs.Constant) else bool(single(tensor))

    for node in editor.nodes():
        doubles = [tensor for tensor in node.inputs if tensor.dtype == np.float64]
        if node in layers:
            _set_large_bias_apart(editor, node)
        elif not (
            node in between and doubles and _may_narrow(node) and all(map(is_at_hand, doubles))
        ):
            continue
        for slot, tensor in enumerate(node.inputs):
            if _is_double(node, tensor):
                if single(tensor) is None:
                    cast = editor.add("Cast", tensor, to=TensorProto.FLOAT)
                    casts[id(editor.graph), tensor.name] = cast
                node.inputs[slot] = single(tensor)
        for slot, tensor in enumerate(node.outputs):
            if tensor.dtype == np.float64 or (tensor.name and tensor.dtype is None):
                node.outputs[slot] = singles[tensor.name] = editor.variable()
                editor.add("Cast", node.outputs[slot], out=tensor, to=TensorProto.DOUBLE)
    tidy(graph)
    return True


def _has_double_weights(node: gs.Node) -> bool:
    return any(
        is_weight(node, tensor.values)
        if slot in op_of(node).weights
        else _may_narrow(node) and is_weight_operand(node, slot)
        for slot, tensor in enumerate(node.inputs)
        if isinstance(tensor, gs.Constant) and tensor.dtype == np.float64
    )


def _is_double(node: gs.Node, tensor: gs.Tensor) -> bool:
    """A product's operands all have one type, even where inference lost it."""
    return tensor.dtype == np.float64 or (
        bool(tensor.name) and tensor.dtype is None and op_of(node).product
    )


def _may_narrow(node: gs.Node) -> bool:
    """Whether the node's types follow its inputs', and its result does not jump."""
    op, tensors = op_of(node), variables([*node.inputs, *node.outputs])
    typed = all(isinstance(tensor.dtype, np.dtype) for tensor in tensors)
    plain = not (bodies(node) or _TYPE_ATTRIBUTES & node.attrs.keys())
    return typed and plain and not (op.discrete or op.chooses or op.exact)


def _is_modest(tensor: gs.Constant) -> bool:
    return bool(np.abs(tensor.values).max(initial=0) <= _LARGEST_CONSTANT)


def _set_large_bias_apart(editor: Editor, node: gs.Node) -> None:
    bias = operand(node, 2)
    if node.op == "Gemm" and isinstance(bias, gs.Constant) and not _is_modest(bias):
        node.inputs = node.inputs[:2]
        editor.follow(node, "Add", bias.values * node.attrs.pop("beta", 1))


def _reached(nodes: Iterable[gs.Node], starts: set[gs.Node], near: str, far: str) -> set[gs.Node]:
    """The nodes that a path joins to one of `starts`, entering each at its `near` side."""
    found, tensors = set(), set[str]()
    for node in nodes:
        if node in starts or any(tensor.name in tensors for tensor in getattr(node, near)):
            found.add(node)
            tensors.update(tensor.name for tensor in variables(getattr(node, far)))
    return found
