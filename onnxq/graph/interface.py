"""What a model takes as input."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from onnxq.numerics import Array as Array

Feed = dict[str, Any]  # an array per input, or a list of arrays for a sequence
Shape = tuple[int | str | None, ...]  # fixed, named or unknown sizes
Shapes = Mapping[str, tuple[int, ...]]  # of every float32 tensor, in one real run


@dataclass(frozen=True)
class InputSpec:
    name: str
    dtype: np.dtype[Any] | None  # None where the input is neither a tensor nor a sequence of them
    shape: Shape | None  # None where even the rank is not declared
    sequence: bool = False  # dtype and shape then describe the elements
    optional: bool = False


def input_specs(model: onnx.ModelProto) -> list[InputSpec]:
    return [_spec(value) for value in fed_inputs(model.graph)]


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller must feed: those that are not also initializers."""
    stored = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in stored]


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


def fixed_sizes(shape: Shape | None) -> Array | None:
    """The sizes, if there are some and all of them are fixed."""
    fixed = shape and all(isinstance(size, int) for size in shape)
    return np.array(shape, np.int64) if fixed else None


def _spec(value: onnx.ValueInfoProto) -> InputSpec:
    kind = value.type
    if optional := kind.HasField("optional_type"):
        kind = kind.optional_type.elem_type
    if sequence := kind.HasField("sequence_type"):
        kind = kind.sequence_type.elem_type
    tensor = kind.tensor_type
    return InputSpec(value.name, declared_dtype(tensor), declared_shape(tensor), sequence, optional)
