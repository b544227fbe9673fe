"""The quantized model as the rules for its nodes see it."""

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.backends.integer.network import TracedModel
from onnxq.backends.tflite.flatbuffer import Tensor
from onnxq.backends.tflite.subgraph import Order, Subgraph, Value
from onnxq.graph.builder import as_program
from onnxq.graph.edit import constant
from onnxq.graph.interface import Feed
from onnxq.graph.layers import all_layers_of
from onnxq.numerics.qparams import QParams
from onnxq.runtime.session import Session
from onnxq.spec.model import QuantizedModel, Quantizer
from onnxq.spec.targets import Target


class NoForm(Exception):
    """TFLite cannot run a node. The argument says why, in a few words."""


class Source(Subgraph):
    """A subgraph that knows what has been written for each of the model's tensors."""

    def __init__(
        self, model: QuantizedModel, target: Target, traced: TracedModel, feed: Feed
    ) -> None:
        super().__init__()
        self.placement, self.encodings = model.placement, model.encodings
        self.target, self.traced, self._feed = target, traced, feed
        self.values: dict[str, Value] = {}
        self.ports: dict[str, Order] = {}  # of the inputs and outputs
        self.private: set[str] = set()  # the tensors whose memory only their one reader sees

    def qparams(self, quantizer: Quantizer | None) -> QParams | None:
        """A trained quantizer may have fewer bits than its type, and its node clamps to those."""
        if quantizer is None:
            return None
        return replace(self.encodings.activations[quantizer], spec=self.target.activations)

    def value(self, tensor: gs.Tensor) -> Value:
        """As it was written. What follows from shapes alone is a constant."""
        if tensor.name not in self.values:
            if (values := constant(tensor)) is None:
                program = as_program(self.traced.graph, [tensor.name])
                values = Session(program, plain=True).run(self._feed)[tensor.name]
            self.values[tensor.name] = Value.of(Tensor.holding(values.astype(np.float32)))
        return self.values[tensor.name]

    def read(self, node: gs.Node, slot: int = 0) -> Value:
        """An operand, in the type and with the qparams that the node takes it in."""
        value = self.value(node.inputs[slot])
        for layer in all_layers_of(node):
            if layer.slot == slot and (weights := self.encodings.layers.get(layer.name)):
                value = replace(value, tensor=Tensor.holding(weights.weight(layer)))
        quantizer = self.placement.reads.get(node.name, {}).get(slot)
        return self.converted(value, self.qparams(quantizer))

    def written(self, node: gs.Node) -> QParams | None:
        """The qparams of the node's result. None under float arithmetic."""
        if node.name not in self.placement.reads:
            return None
        if fixed := self.target.fixed_outputs.get(node.op):  # whatever training made of them
            return QParams(*fixed, self.target.activations)
        return self.qparams(self.placement.quantized[node.outputs[0].name])
