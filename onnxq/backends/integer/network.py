"""A model as integer operations on tensors of fixed shape, and the graph they are read from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.autodiff import trace
from onnxq.backends.onnx import ShortBiases
from onnxq.backends.onnx.reader import Constants, stated_qparams
from onnxq.graph.builder import Builder, value_info
from onnxq.graph.edit import downstream, operand, producer
from onnxq.graph.interface import Array, Feed
from onnxq.numerics.qparams import QParams


@dataclass(frozen=True, eq=False)
class Operation:
    """Stands for its one output too. `op`, `attributes` and `arrays` are all that it runs on."""

    op: str
    inputs: tuple["Operation", ...]
    shape: tuple[int, ...]
    qparams: QParams | None  # None where the output is an int32 sum
    attributes: Mapping[str, Any] = field(default_factory=dict)  # integers, and lists of them
    arrays: Mapping[str, Array] = field(default_factory=dict)
    node: str = ""  # its name in the model, if it has one there
    tensor: str = ""  # the model's tensor that holds the same integers, if one does

    @property
    def dtype(self) -> np.dtype[np.integer]:
        return np.dtype(self.qparams.spec.dtype if self.qparams else np.int32)


Sum = tuple[Operation, Array]  # an operation that writes int32, and the scale of what it writes


@dataclass(frozen=True)
class OutputRange:
    """The qparams that an operation is to write with, and the range that it clamps to."""

    qparams: QParams
    low: int
    high: int

    @classmethod
    def all_of(cls, qparams: QParams) -> "OutputRange":
        return cls(qparams, qparams.spec.lowest, qparams.spec.highest)

    def after_clamping(self, low: float, high: float) -> "OutputRange":
        """What is wanted of a tensor that is clamped to these quantized values first."""
        bounds = np.clip([low, high], self.low, self.high)
        return replace(self, low=int(bounds[0]), high=int(bounds[1]))

    @property
    def clamp(self) -> Array:
        return np.array([self.low, self.high], np.int32)


class NotInteger(Exception):
    """A value comes from float arithmetic. The argument is the node that does it, if any."""


class TracedModel:
    """A quantized graph, with what one run of it shows."""

    def __init__(self, graph: gs.Graph, feed: Feed, short_biases: ShortBiases | None) -> None:
        self.graph, self.constants, self.short_biases = graph, Constants(graph), short_biases
        self.seen = trace(Builder.holding(graph), [value_info(t) for t in graph.inputs], feed)
        # The tensors that depend on the inputs' values, and not only on their shapes.
        self.fed = downstream(graph, graph.inputs)
        # What has been read so far: the integer tensors, and the float ones rounded or as sums.
        self.integers: dict[str, Operation] = {}
        self.rounded: dict[tuple[str, OutputRange], Operation] = {}
        self.accumulators: dict[str, Sum | None] = {}

    def shape(self, tensor: gs.Tensor) -> tuple[int, ...]:
        return self.seen[tensor.name].shape

    def setting(self, node: gs.Node, index: int) -> Array | None:
        """An operand that is the same for every sample, such as a Slice's bounds."""
        if (tensor := operand(node, index)) is None:
            return None
        if tensor.name in self.fed:
            raise NotInteger(node)
        return self.constants[tensor] if tensor in self.constants else self.seen[tensor.name].values

    def qparams(self, node: gs.Node) -> QParams:
        """Of a Q or a DQ."""
        qparams = stated_qparams(node, self.constants)
        if qparams is None or np.prod(self.shape(node.inputs[1])) != 1:
            raise NotInteger(node)
        if qparams.spec.bits != 8 or not 0 < qparams.scale < np.inf:
            raise NotInteger(node)
        return qparams

    def dequantized(self, tensor: gs.Tensor) -> tuple[Operation, QParams]:
        """The integers behind a DQ, and the qparams that it reads them with."""
        node = producer(tensor)
        if node is None or node.op != "DequantizeLinear":
            raise NotInteger(node)
        given, qparams = node.inputs[0], self.qparams(node)
        if given.name not in self.integers and given in self.constants:
            shape, arrays = self.shape(given), {"values": self.constants[given]}
            self.integers[given.name] = Operation("Constant", (), shape, qparams, {}, arrays)
        if given.name not in self.integers:
            raise NotInteger(producer(given))
        return self.integers[given.name], qparams
