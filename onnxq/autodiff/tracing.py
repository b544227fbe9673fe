"""Every tensor's type and shape, from one real run."""

import copy
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import onnx

from onnxq.graph.builder import Builder, names_read
from onnxq.graph.interface import Array, Feed
from onnxq.graph.ops import op_named
from onnxq.graph.program import is_sub_byte, op_name
from onnxq.runtime.session import Session

# Enough for the axes, bounds and sizes that ops take as inputs.
_KEPT_VALUES = 256


@dataclass(frozen=True)
class Example:
    dtype: np.dtype[Any] | None  # None for a sequence, a map or an empty optional
    shape: tuple[int, ...]
    values: Array | None = None  # kept for small tensors only

    @property
    def real(self) -> bool:
        """Sequences count, since they may hold real numbers."""
        return self.dtype is None or "float" in self.dtype.name


Examples = Mapping[str, Example]
Inputs = Sequence[onnx.ValueInfoProto]


def tracer(
    builder: Builder, inputs: Inputs, floats: Set[str] = frozenset()
) -> Callable[[Feed], Examples]:
    """Runs the nodes that `inputs` suffice for, and returns a few numbers about each tensor.

    The `floats` are known to be float32, and only their shapes are wanted.
    """
    builder, fed = duplicate(builder), [value.name for value in inputs]
    constants = {name: _example(values) for name, values in builder.constants.items()}
    known, whole, shaped = {"", *fed, *builder.constants}, list[str](), list[str]()
    for node in builder.nodes:
        if known.issuperset(node.input):
            known.update(node.output)
            if not _packs(node):
                made = (name for name in node.output if name and name not in fed)
                (shaped if _makes_only_tensors(node) else whole).extend(made)
    end, start, stop = (builder.constant(np.array([size])) for size in (-1, 0, _KEPT_VALUES))
    heads = {
        name: builder.op("Slice", builder.op("Reshape", name, end), start, stop)
        for name in shaped
        if name not in floats
    }
    shapes = {name: builder.op("Shape", name) for name in shaped}
    session = Session(
        builder.finish(inputs, [*whole, *heads.values(), *shapes.values()]), plain=True
    )

    def run(feed: Feed) -> Examples:
        results = session.run(feed)
        examples = constants | {name: _example(feed.get(name)) for name in fed}
        examples |= {name: _example(results[name]) for name in whole}
        for name in shaped:
            shape = tuple(results[shapes[name]].tolist())
            if name in floats:
                examples[name] = Example(np.dtype(np.float32), shape)
                continue
            head = results[heads[name]]
            values = head.reshape(shape) if head.size == prod(shape) else None
            examples[name] = Example(head.dtype, shape, values)
        return examples

    return run


def trace(builder: Builder, inputs: Inputs, feed: Feed) -> Examples:
    return tracer(builder, inputs)(feed)


def duplicate(builder: Builder) -> Builder:
    """A builder that can grow by itself. It shares the original's arrays and nodes."""
    shared = [*builder.constants.values(), *builder.nodes]
    return copy.deepcopy(builder, {id(item): item for item in shared})


def sizing_tensors(builder: Builder, inputs: Inputs) -> list[str]:
    """The tensors that are computed from the feed's values and that decide some shape."""
    fed, sizing = {value.name for value in inputs}, []
    for node in builder.nodes:
        op = op_named(op_name(node))
        sizing += [n for slot, n in enumerate(node.input) if slot in op.sizing and n in fed]
        if not op.shape_only and not fed.isdisjoint(names_read(node)):
            fed.update(name for name in node.output if name)
    return sizing


def _packs(node: onnx.NodeProto) -> bool:
    """Whether it casts to a type of under a byte, which onnxruntime cannot slice or return."""
    kinds = (a.i for a in node.attribute if node.op_type == "Cast" and a.name == "to")
    return any(is_sub_byte(np.empty(0, onnx.helper.tensor_dtype_to_np_dtype(k))) for k in kinds)


def _makes_only_tensors(node: onnx.NodeProto) -> bool:
    if not onnx.defs.has(node.op_type, node.domain):
        return False
    outputs = onnx.defs.get_schema(node.op_type, domain=node.domain).outputs
    return all(kind.startswith("tensor") for output in outputs for kind in output.types)


def _example(values: Any) -> Example:
    if not isinstance(values, np.ndarray | np.generic):
        return Example(None, ())
    kept = np.array(values) if values.size <= _KEPT_VALUES else None
    return Example(values.dtype, values.shape, kept)
