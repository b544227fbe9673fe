"""Trained weights that break the pair rule: int8 where the CPU sums exactly, and else uint8.

The file holds one product that saturates, and an If on its result. onnxruntime works both out when
it loads the model, and fuses the branch that is left. Both branches mean the same.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from numpy.typing import DTypeLike
from onnx import TensorProto, helper

from onnxq.graph.builder import Builder, tensor_info
from onnxq.graph.edit import Editor, constant, node_pass, nodes_inside, producer
from onnxq.graph.load import load_graph
from onnxq.graph.program import Program
from onnxq.spec.model import QuantizedWeights
from onnxq.spec.targets import Target

_INPUTS, _WEIGHTS = np.full((2, 2), 255, np.uint8), np.full((2, 1), 127, np.int8)
_OFFSET = 128
Use = Callable[[str, np.integer], str]  # writes what reads quantized weights and their zero point


class PairGuard:
    def __init__(self, builder: Builder, target: Target) -> None:
        self._builder, self._target = builder, target

    def write(self, use: Use, stored: str, weights: QuantizedWeights, result: DTypeLike) -> str:
        """What `use` writes, for weights of a type that does not saturate."""
        op = self._builder.op
        if not (weights.saturates and self._target.unsigned_weights):
            return use(stored, weights.stored_zero_point)

        def unsigned() -> str:
            shifted = op("Add", op("Cast", stored, to=TensorProto.INT32), np.int32(_OFFSET))
            return use(op("Cast", shifted, to=TensorProto.UINT8), np.uint8(_OFFSET))

        fast = self._branch(lambda: use(stored, np.int8(0)), result)
        safe = self._branch(unsigned, result)
        for node in safe.node:
            node.ClearField("name")
        return op("If", self._sums_exactly, then_branch=fast, else_branch=safe)

    @cached_property
    def _sums_exactly(self) -> str:
        op, exact = self._builder.op, (_INPUTS.astype(np.int32) @ _WEIGHTS).min()
        least = op("ReduceMin", op("MatMulInteger", _INPUTS, _WEIGHTS), keepdims=0)
        return op("Equal", least, exact)

    def _branch(self, write: Callable[[], str], dtype: DTypeLike) -> onnx.GraphProto:
        nodes = self._builder.nodes
        start, result = len(nodes), write()
        inside, nodes[start:] = nodes[start:], []
        return helper.make_graph(inside, "branch", [], [tensor_info(result, dtype)])


def load_written(program: Program) -> gs.Graph:
    """The graph of a quantized file, with the int8 weights in place of each such If."""
    graph = load_graph(program)
    _take_fast_branch(graph)
    return graph


@node_pass("If")
def _take_fast_branch(editor: Editor, node: gs.Node) -> bool:
    maker: gs.Node | None = node
    for op in ("Equal", "ReduceMin", "MatMulInteger"):
        if maker is None or (maker := producer(maker.inputs[0])) is None or maker.op != op:
            return False
    if maker is None or not np.array_equal(constant(maker.inputs[0]), _INPUTS):  # type: ignore[arg-type]
        return False
    fast = node.attrs["then_branch"]
    (use,), fast.nodes = fast.nodes, []
    use.outputs[0] = editor.detach(*nodes_inside(node), node)
    editor.graph.nodes.append(use)
    return True
