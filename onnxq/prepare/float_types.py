"""Computing a half or double precision model in float32, with its inputs and outputs as they were.

What comes before the first layer or after the last stays in float64, since that is where large
offsets, such as a timestamp's, are taken away and added.
"""

from collections.abc import Iterable

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import TensorProto, helper

from onnxq.graph.edit import (
    Editor,
    all_graphs,
    all_nodes,
    bodies,
    constant,
    operand,
    producer,
    rewrite,
    tidy,
    variables,
)
from onnxq.graph.layers import is_weight, is_weight_operand
from onnxq.graph.ops import op_of
from onnxq.graph.program import messages
from onnxq.prepare.shapes import infer_shapes

_HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_HALF_DTYPES = [helper.tensor_dtype_to_np_dtype(code) for code in _HALF_TYPES]


def widen_halves(graph: gs.Graph) -> bool:
    # A Cast cannot convert a sequence.
    if any(_half_parts(tensor) for tensor in graph.inputs + graph.outputs):
        return False
    bit_casts = _half_bit_casts(graph)
    ends = {t.name: t.dtype for t in graph.inputs + graph.outputs if _is_half(t)}
    nodes = list(all_nodes(graph))
    tensors = [tensor for scope in all_graphs(graph) for tensor in scope.inputs]
    tensors += [tensor for node in nodes for tensor in node.inputs + node.outputs]
    tensors += [v for node in nodes for v in node.attrs.values() if isinstance(v, gs.Constant)]
    changed = sum(map(_widen_tensor, tensors)) + sum(map(_widen_attributes, nodes))
    if bit_casts:
        rewrite(
            graph,
            lambda editor, node: node in bit_casts and _keep_bits(editor, node, *bit_casts[node]),
        )
    if ends:
        _cast_at_ends(graph, ends)
    return changed > 0


def _half_bit_casts(graph: gs.Graph) -> dict[gs.Node, tuple[int | None, int]]:
    """The type that each BitCast reads, where that is a half, and the type that it writes."""
    found = [node for node in all_nodes(graph) if node.op == "BitCast"]
    if found:
        infer_shapes(graph)
    return {
        n: (
            helper.np_dtype_to_tensor_dtype(n.inputs[0].dtype) if _is_half(n.inputs[0]) else None,
            n.attrs["to"],
        )
        for n in found
    }


def _keep_bits(editor: Editor, node: gs.Node, read: int | None, written: int) -> bool:
    node.attrs["to"] = written
    if read is not None:
        node.inputs[0] = editor.add("Cast", node.inputs[0], to=read)
    if written in _HALF_TYPES:
        editor.follow(node, "Cast", to=TensorProto.FLOAT)
    return True


def _is_half(tensor: gs.Tensor) -> bool:
    return isinstance(tensor.dtype, np.dtype) and tensor.dtype in _HALF_DTYPES


def _half_parts(tensor: gs.Tensor) -> list[onnx.TypeProto.Tensor]:
    """The half-precision tensors inside a sequence's or an optional's type."""
    parts = messages(tensor.dtype) if isinstance(tensor.dtype, onnx.TypeProto) else ()
    return [p for p in parts if isinstance(p, onnx.TypeProto.Tensor) and p.elem_type in _HALF_TYPES]


def _widen_tensor(tensor: gs.Tensor) -> bool:
    if _half_parts(tensor):
        tensor.dtype = onnx.TypeProto.FromString(tensor.dtype.SerializeToString())
        for part in _half_parts(tensor):
            part.elem_type = TensorProto.FLOAT
    elif not _is_half(tensor):
        return False
    elif isinstance(tensor, gs.Constant):
        tensor.values = tensor.values.astype(np.float32)
    else:
        tensor.dtype = np.dtype(np.float32)
    return True


def _widen_attributes(node: gs.Node) -> bool:
    keys = [key for key in ("to", "dtype", "output_datatype") if node.attrs.get(key) in _HALF_TYPES]
    node.attrs.update(dict.fromkeys(keys, TensorProto.FLOAT))
    return bool(keys)


def _cast_at_ends(graph: gs.Graph, dtypes: dict[str, np.dtype[np.generic]]) -> None:
    editor = Editor(graph)
    for end in {t.name: t for t in graph.inputs + graph.outputs if t.name in dtypes}.values():
        end.dtype, wide = dtypes[end.name], editor.variable()
        for reader in list(end.outputs):
            reader.inputs = [wide if tensor is end else tensor for tensor in reader.inputs]
        if (maker := producer(end)) is None:
            editor.add("Cast", end, out=wide, to=TensorProto.FLOAT)
        else:
            maker.outputs = [wide if tensor is end else tensor for tensor in maker.outputs]
            editor.add("Cast", wide, out=end, to=helper.np_dtype_to_tensor_dtype(end.dtype))
    tidy(graph)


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
