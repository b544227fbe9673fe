"""Computing a half-precision model in float32, with Casts only at its inputs and outputs."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import TensorProto, helper

from onnxq.graph.edit import Editor, all_graphs, all_nodes, producer, rewrite, tidy
from onnxq.graph.walk import messages
from onnxq.passes.shapes import infer_shapes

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
