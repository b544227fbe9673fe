"""A model whose large constants lie outside the protobuf and its 2 GB limit, and walks over it."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message

from onnxq.numerics import Array

Body = onnx.GraphProto | onnx.FunctionProto
Shape = tuple[int | str | None, ...]  # fixed, named or unknown sizes
# Constants up to this size stay in the protobuf, where shape inference can read them.
INLINE_BYTES = 1024


def messages(root: Message) -> Iterator[Message]:
    """The message and all those inside it. Each may be changed before its parts are visited."""
    waiting = [root]
    while waiting:
        yield (message := waiting.pop())
        for entry, value in message.ListFields():
            if entry.message_type is not None:
                waiting.extend([value] if isinstance(value, Message) else value)


def bodies_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [entry.g for entry in node.attribute if entry.HasField("g")]


def roots(model: onnx.ModelProto) -> list[Body]:
    return [model.graph, *model.functions]


def scopes(*bodies: Body) -> Iterator[Body]:
    """The graphs or functions, and every body inside them."""
    for body in bodies:
        yield body
        yield from scopes(*(inner for node in body.node for inner in bodies_of(node)))


def model_graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    """The main graph, and every body inside it or inside a function."""
    return [scope for scope in scopes(*roots(model)) if isinstance(scope, onnx.GraphProto)]


def model_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for scope in scopes(*roots(model)) for node in scope.node]


def declared_dtype(tensor: onnx.TypeProto.Tensor) -> np.dtype[Any] | None:
    known = tensor.elem_type in onnx.helper.get_all_tensor_dtypes()
    return onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if known else None


def declared_shape(tensor: onnx.TypeProto.Tensor) -> Shape | None:
    if not tensor.HasField("shape"):
        return None
    # Some exporters write -1 for a dynamic size.
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )


def op_name(node: onnx.NodeProto) -> str:
    """The op's name in the op table: outside the standard domain, `domain.Op`."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


@dataclass(frozen=True)
class Program:
    proto: onnx.ModelProto  # each name in `weights` is an initializer with a shape but no data
    weights: dict[str, Array] = field(default_factory=dict)
    path: Path | None = None  # of the user's file, until the model is rewritten
    external: bool = False  # the user's file keeps its weights in another one

    @property
    def nbytes(self) -> int:
        return self.proto.ByteSize() + sum(values.nbytes for values in self.weights.values())

    def embedded(self) -> onnx.ModelProto:
        """The model as one protobuf."""
        model = copy.deepcopy(self.proto)
        for tensor in model.graph.initializer:
            if (values := self.weights.get(tensor.name)) is not None:
                tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
        return model


def is_large(values: Array) -> bool:
    plain = values.dtype.kind in "fiu" and values.dtype.isbuiltin == 1
    return (plain or is_sub_byte(values)) and values.nbytes > INLINE_BYTES


def is_sub_byte(values: Array) -> bool:
    """Whether ONNX packs several of these integers into a byte. In numpy each has its own."""
    return values.dtype.kind == "V" and "int" in values.dtype.name


def raw_data(values: Array) -> Array:
    """The bytes that stand for the values in a file."""
    if is_sub_byte(values):
        return np.frombuffer(onnx.numpy_helper.from_array(values).raw_data, np.uint8)
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def initializer(name: str, values: Array, outside: bool) -> onnx.TensorProto:
    """Where the values lie outside the protobuf, it stands for them without holding them."""
    if not outside:
        return onnx.numpy_helper.from_array(values, name)
    return onnx.TensorProto(
        name=name,
        data_type=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(values.dtype)),
        dims=values.shape,
        data_location=onnx.TensorProto.EXTERNAL,
        external_data=[onnx.StringStringEntryProto(key="location", value="weights")],
    )
