"""Weights that break the pair rule: int8 where the CPU sums exactly, and else uint8.

The file holds one product that saturates, and an If on its result. onnxruntime works both out when
it loads the model, and fuses the branch that is left. Both branches mean the same.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from numpy.typing import DTypeLike
from onnx import TensorProto, helper

from onnxq.backends.onnx.packing import drop_delays
from onnxq.graph.builder import Builder, tensor_info
from onnxq.graph.edit import Editor, constant, node_pass, nodes_inside, producer
from onnxq.graph.load import load_graph
from onnxq.graph.program import Program
from onnxq.spec.model import QuantizedWeights
from onnxq.spec.targets import Target

_INPUTS, _WEIGHTS = np.full((2, 2), 255, np.uint8), np.full((2, 1), 127, np.int8)
_OFFSET = 128
Use = Callable[[str, np.integer], str]  # writes what reads quantized weights and their zero point
Typed = Callable[[str], tuple[str, np.integer]]  # from int8 weights to those, and their zero point
Branch = Callable[[Typed], list[str]]


def as_signed(stored: str) -> tuple[str, np.integer]:
    return stored, np.int8(0)


class PairGuard:
    def __init__(self, builder: Builder, target: Target) -> None:
        self._builder, self._target = builder, target

    def write(self, use: Use, stored: str, weights: QuantizedWeights, result: DTypeLike) -> str:
        """What `use` writes, for weights of a type that does not saturate."""
        if not self.guards(weights):
            return use(stored, weights.stored_zero_point)
        out = self._builder.names.fresh("v")
        self.either(lambda typed: [use(*typed(stored))], [out], result)
        return out

    def guards(self, weights: QuantizedWeights) -> bool:
        return weights.saturates and self._target.unsigned_weights

    def either(self, write: Branch, outputs: Sequence[str], dtype: DTypeLike) -> None:
        """An If that makes the outputs. `write` is called for each type of weights."""
        fast, safe = (self._branch(write, typed, dtype) for typed in (as_signed, self._unsigned))
        for node in safe.node:
            node.ClearField("name")
        self._builder.node("If", [self._sums_exactly], outputs, then_branch=fast, else_branch=safe)

    def _unsigned(self, stored: str) -> tuple[str, np.integer]:
        op = self._builder.op
        shifted = op("Add", op("Cast", stored, to=TensorProto.INT32), np.int32(_OFFSET))
        return op("Cast", shifted, to=TensorProto.UINT8), np.uint8(_OFFSET)

    @cached_property
    def _sums_exactly(self) -> str:
        op, exact = self._builder.op, (_INPUTS.astype(np.int32) @ _WEIGHTS).min()
        least = op("ReduceMin", op("MatMulInteger", _INPUTS, _WEIGHTS), keepdims=0)
        return op("Equal", least, exact)

    def _branch(self, write: Branch, typed: Typed, dtype: DTypeLike) -> onnx.GraphProto:
        with self._builder.apart() as inside:
            results = write(typed)
        return helper.make_graph(
            inside, "branch", [], [tensor_info(name, dtype) for name in results]
        )


def load_written(program: Program) -> gs.Graph:
    """A quantized file's graph, with the int8 weights in place of each such If, and no delays."""
    graph = load_graph(program)
    _take_fast_branch(graph)
    drop_delays(graph)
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
    results = {inner.name: outer for inner, outer in zip(fast.outputs, node.outputs, strict=True)}
    editor.detach(*nodes_inside(node), node)
    use.outputs = [results.get(tensor.name, tensor) for tensor in use.outputs]
    editor.graph.nodes.append(use)
    return True
