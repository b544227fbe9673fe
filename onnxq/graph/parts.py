"""The parts of an output that joins different things, such as boxes and scores."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from onnxq.graph.builder import Builder
from onnxq.graph.edit import producer
from onnxq.graph.ops import Kernel, op_of

_MOST_PARTS = 16  # more are the steps of a sequence, not different things
_MOST_STEPS = 64


def mark_parts(builder: Builder, graph: gs.Graph) -> dict[str, str]:
    """Add nodes that put part numbers through the same Concats and moves as each output.

    Returns, by output, the tensor of its shape that holds each value's part.
    """
    marked = {}
    for output in graph.outputs:
        sources = _sources(output)
        if 1 < len(sources) <= _MOST_PARTS:
            marked[output.name] = _numbered(builder, output, sources)
    return marked


def _joined(tensor: gs.Tensor) -> list[gs.Tensor]:
    """The tensors that this one only rearranges."""
    node = producer(tensor)
    if node is None or len(node.outputs) > 1:
        return []
    if node.op == "Concat":
        return list(node.inputs)
    moves = op_of(node).kernel is Kernel.MOVES and not op_of(node).homogeneous
    return node.inputs[:1] if moves or node.op in ("Identity", "Cast") else []


def _sources(output: gs.Tensor) -> list[str]:
    found: list[str] = []
    waiting = [output]
    for _ in range(_MOST_STEPS):
        if not waiting:
            return list(dict.fromkeys(found))
        tensor = waiting.pop()
        waiting += reversed(_joined(tensor))
        found += [] if _joined(tensor) else [tensor.name]
    return []


def _numbered(builder: Builder, tensor: gs.Tensor, sources: list[str]) -> str:
    if tensor.name in sources:
        number = onnx.numpy_helper.from_array(np.array([sources.index(tensor.name)], np.int32))
        return builder.op("ConstantOfShape", builder.op("Shape", builder.use(tensor)), value=number)
    (node,) = tensor.inputs
    numbers = [_numbered(builder, part, sources) for part in _joined(tensor)]
    if node.op == "Cast":
        return numbers[0]
    others = [builder.use(other) for other in node.inputs[len(numbers) :]]
    return builder.op(node.op, *numbers, *others, **node.attrs)
