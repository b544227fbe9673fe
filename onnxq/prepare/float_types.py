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
    all_nodes,
    all_tensors,
    bodies,
    constant,
    operand,
    producer,
    tidy,
    variables,
)
from onnxq.graph.layers import is_weight, is_weight_operand
from onnxq.graph.ops import op_of
from onnxq.graph.program import messages
from onnxq.prepare.shapes import infer_shapes

_HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_HALF_DTYPES = [helper.tensor_dtype_to_np_dtype(kind) for kind in _HALF_TYPES]
# Beside a larger constant, float32 keeps less of a unit than 8 bits would.
_LARGEST_CONSTANT = 2.0**14
_TYPE_ATTRIBUTES = {"to", "dtype", "value"}


def widen_halves(graph: gs.Graph) -> None:
    # A Cast cannot convert a sequence.
    if any(_half_parts(tensor) for tensor in graph.inputs + graph.outputs):
        return
    # A BitCast needs the very bits, so it still reads or writes halves, between Casts.
    if bit_casts := [node for node in all_nodes(graph) if node.op == "BitCast"]:
        infer_shapes(graph)
    read = {node: node.inputs[0].dtype for node in bit_casts if _is_half(node.inputs[0])}
    ends = {t.name: (t, t.dtype) for t in graph.inputs + graph.outputs if _is_half(t)}
    held = [v for n in all_nodes(graph) for v in n.attrs.values() if isinstance(v, gs.Constant)]
    for tensor in all_tensors(graph) + held:
        _widen(tensor)
    editor = Editor(graph)
    for node in editor.nodes():
        keys = [k for k in ("to", "dtype", "output_datatype") if node.attrs.get(k) in _HALF_TYPES]
        if node in read:
            to = helper.np_dtype_to_tensor_dtype(read[node])
            node.inputs[0] = editor.add("Cast", node.inputs[0], to=to)
        if keys and node.op == "BitCast":
            editor.follow(node, "Cast", to=TensorProto.FLOAT)
        else:
            node.attrs.update(dict.fromkeys(keys, TensorProto.FLOAT))
    for end, dtype in ends.values():
        _cast_at_end(editor, end, dtype)
    tidy(graph)


def _is_half(tensor: gs.Tensor) -> bool:
    return isinstance(tensor.dtype, np.dtype) and tensor.dtype in _HALF_DTYPES


def _half_parts(tensor: gs.Tensor) -> list[onnx.TypeProto.Tensor]:
    """The half-precision tensors inside a sequence's or an optional's type."""
    parts = messages(tensor.dtype) if isinstance(tensor.dtype, onnx.TypeProto) else ()
    return [p for p in parts if isinstance(p, onnx.TypeProto.Tensor) and p.elem_type in _HALF_TYPES]


def _widen(tensor: gs.Tensor) -> None:
    if _half_parts(tensor):
        tensor.dtype = onnx.TypeProto.FromString(tensor.dtype.SerializeToString())
        for part in _half_parts(tensor):
            part.elem_type = TensorProto.FLOAT
    elif _is_half(tensor) and isinstance(tensor, gs.Constant):
        tensor.values = tensor.values.astype(np.float32)
    elif _is_half(tensor):
        tensor.dtype = np.dtype(np.float32)


def _cast_at_end(editor: Editor, end: gs.Tensor, dtype: np.dtype[np.generic]) -> None:
    """Give one of the graph's inputs or outputs its own type again."""
    end.dtype, wide = dtype, editor.variable()
    for reader in list(end.outputs):
        reader.inputs = [wide if tensor is end else tensor for tensor in reader.inputs]
    if (maker := producer(end)) is None:
        editor.add("Cast", end, out=wide, to=TensorProto.FLOAT)
    else:
        maker.outputs = [wide if tensor is end else tensor for tensor in maker.outputs]
        editor.add("Cast", wide, out=end, to=helper.np_dtype_to_tensor_dtype(dtype))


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

    for node in editor.nodes():
        doubles = [tensor for tensor in node.inputs if tensor.dtype == np.float64]
        follows = node in between and doubles and _may_narrow(node)
        at_hand = (_is_modest(t) if isinstance(t, gs.Constant) else single(t) for t in doubles)
        if not (node in layers or (follows and all(at_hand))):
            continue
        bias = operand(node, 2)
        if node.op == "Gemm" and isinstance(bias, gs.Constant) and not _is_modest(bias):
            node.inputs = node.inputs[:2]
            editor.follow(node, "Add", bias.values * node.attrs.pop("beta", 1))
        for slot, tensor in enumerate(node.inputs):
            # A product's operands all have one type, even where inference lost it.
            untyped = tensor.name and tensor.dtype is None and op_of(node).product
            if tensor.dtype == np.float64 or untyped:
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


def _may_narrow(node: gs.Node) -> bool:
    """Whether the node's types follow its inputs', and its result does not jump."""
    op, tensors = op_of(node), variables([*node.inputs, *node.outputs])
    typed = all(isinstance(tensor.dtype, np.dtype) for tensor in tensors)
    plain = not (bodies(node) or _TYPE_ATTRIBUTES & node.attrs.keys())
    return typed and plain and not (op.discrete or op.chooses or op.exact)


def _is_modest(tensor: gs.Constant) -> bool:
    return bool(np.abs(tensor.values).max(initial=0) <= _LARGEST_CONSTANT)


def _reached(nodes: Iterable[gs.Node], starts: set[gs.Node], near: str, far: str) -> set[gs.Node]:
    """The nodes that a path joins to one of `starts`, entering each at its `near` side."""
    found, tensors = set(), set[str]()
    for node in nodes:
        if node in starts or any(tensor.name in tensors for tensor in getattr(node, near)):
            found.add(node)
            tensors.update(tensor.name for tensor in variables(getattr(node, far)))
    return found
