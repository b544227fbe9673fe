"""What a model takes as input, and fixing the sizes that it leaves open."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from onnxq.errors import InputError, nearest
from onnxq.graph.limits import check_tensor_size
from onnxq.graph.program import Program, Shape, declared_dtype, declared_shape
from onnxq.numerics import Array as Array

Feed = dict[str, Any]  # an array per input, or a list of arrays for a sequence
Shapes = Mapping[str, tuple[int, ...]]  # of every float32 tensor, in one real run
Pins = Mapping[str, tuple[int | None, ...]]  # None leaves a batch free


@dataclass(frozen=True)
class InputSpec:
    name: str
    dtype: np.dtype[Any] | None  # None where the input is neither a tensor nor a sequence of them
    shape: Shape | None  # None where even the rank is not declared
    sequence: bool = False  # dtype and shape then describe the elements
    optional: bool = False
    table_rows: int = 0  # of the embedding table that its values index, where that is known
    filled: bool = False  # it is made where the data lacks it, as a decoder's mask and cache are

    @property
    def needed(self) -> bool:
        return not (self.optional or self.filled)

    def ones(self) -> Array | None:
        """One sample, for its shape alone. None unless only the batch is left open."""
        if self.shape is None or self.sequence or not all(type(n) is int for n in self.shape[1:]):
            return None
        sizes = [size if isinstance(size, int) else 1 for size in self.shape]
        check_tensor_size(self.name, sizes)
        return np.ones(sizes, self.dtype)


def input_specs(model: onnx.ModelProto) -> list[InputSpec]:
    return [port_spec(value) for value in fed_inputs(model.graph)]


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller must feed: those that are not also initializers."""
    stored = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in stored]


def fixed_sizes(shape: Shape | None) -> Array | None:
    """The sizes, if there are some and all of them are fixed."""
    fixed = shape and all(isinstance(size, int) for size in shape)
    return np.array(shape, np.int64) if fixed else None


def port_spec(value: onnx.ValueInfoProto) -> InputSpec:
    kind = value.type
    if optional := kind.HasField("optional_type"):
        kind = kind.optional_type.elem_type
    if sequence := kind.HasField("sequence_type"):
        kind = kind.sequence_type.elem_type
    tensor = kind.tensor_type
    return InputSpec(value.name, declared_dtype(tensor), declared_shape(tensor), sequence, optional)


def pin_inputs(program: Program, shapes: Pins) -> Program:
    """A copy whose inputs have these shapes. The name "" stands for a model's only input."""
    if not shapes:
        return program
    specs = {spec.name: spec for spec in input_specs(program.proto)}
    if "" in shapes and len(specs) != 1:
        raise InputError(
            f"--input-shape must name one of the inputs {list(specs)}, as in NAME=1x3x224x224."
        )
    pinned = {name or next(iter(specs)): shape for name, shape in shapes.items()}
    for name, shape in pinned.items():
        if (spec := specs.get(name)) is None:
            hint = nearest(name, specs)
            raise InputError(f"--input-shape names {name!r}, which is not an input.{hint}")
        if spec.dtype is None or spec.sequence or spec.optional:
            raise InputError(f"--input-shape takes only plain tensors, and {name!r} is not one.")
        check_tensor_size(name, shape)
        declared = shape if spec.shape is None else spec.shape
        pairs = zip(declared, shape, strict=False)
        if len(declared) != len(shape) or any(isinstance(d, int) and d != n for d, n in pairs):
            raise InputError(
                f"--input-shape gives {name!r} the shape {shape_text(shape)}, but the model "
                f"declares {shape_text(declared)}. Give every axis, and keep the sizes that are "
                "already fixed."
            )
    return _with_shapes(program, pinned)


def shape_text(shape: Shape) -> str:
    return "x".join(str(size) if isinstance(size, int) else "?" for size in shape) or "a scalar"


def pin_outputs(program: Program, graph: gs.Graph) -> Program:
    """A copy whose outputs declare the shapes that were inferred in full for the graph."""
    known = (t for t in graph.outputs if fixed_sizes(t.shape) is not None)
    return _with_shapes(program, {tensor.name: tuple(tensor.shape) for tensor in known})


def narrowed(spec: InputSpec, other: onnx.ModelProto) -> InputSpec:
    """The input, with the sizes that it leaves open and the other model fixes."""
    theirs = next((s.shape for s in input_specs(other) if s.name == spec.name), None)
    if spec.shape is None or theirs is None or len(theirs) != len(spec.shape):
        return spec if spec.shape is not None else replace(spec, shape=theirs)
    pairs = zip(spec.shape, theirs, strict=True)
    sizes = (new if type(new) is int and type(own) is not int else own for own, new in pairs)
    return replace(spec, shape=tuple(sizes))


def _with_shapes(program: Program, shapes: Pins) -> Program:
    model = copy.deepcopy(program.proto)
    for value in [*model.graph.input, *model.graph.output]:
        if value.name in shapes:
            dims = value.type.tensor_type.shape.dim
            batch = next((dim.dim_param for dim in dims), "") or "N"
            del dims[:]
            for size in shapes[value.name]:
                dims.add(dim_value=size, dim_param=batch if size is None else None)
    return replace(program, proto=model)
