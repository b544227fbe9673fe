"""A quantized graph, with what one run of it shows."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.autodiff.tracing import Example, trace
from onnxq.backends.integer.network import NotInteger, Operation, OutputRange, Sum
from onnxq.backends.onnx.reader import Constants, stated_qparams
from onnxq.backends.onnx.records import ShortBiases
from onnxq.graph.builder import Builder, value_info
from onnxq.graph.edit import downstream, operand, producer
from onnxq.graph.interface import Array, Feed
from onnxq.numerics.qparams import QParams


@dataclass(frozen=True)
class TracedModel:
    graph: gs.Graph
    constants: Constants
    seen: Mapping[str, Example]
    fed: set[str]  # the tensors that depend on the inputs' values, and not only on their shapes
    short_biases: ShortBiases | None
    # What has been read so far: the model's integer tensors, and its float ones rounded or as sums.
    integers: dict[str, Operation] = field(default_factory=dict)
    rounded: dict[tuple[str, OutputRange], Operation] = field(default_factory=dict)
    accumulators: dict[str, Sum | None] = field(default_factory=dict)

    @classmethod
    def of(cls, graph: gs.Graph, feed: Feed, short_biases: ShortBiases | None) -> "TracedModel":
        seen = trace(Builder.holding(graph), [value_info(t) for t in graph.inputs], feed)
        return cls(graph, Constants(graph), seen, downstream(graph, graph.inputs), short_biases)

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
