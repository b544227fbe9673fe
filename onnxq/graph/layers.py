"""Layers: the nodes that hold weights, and one matrix view of every kind of weight."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import all_graphs, constant, operand, readers
from onnxq.graph.interface import Array
from onnxq.graph.learned import is_bulky, profile
from onnxq.graph.ops import Kernel, op_of

# A Gather from a smaller table is a look-up of exact values, not an embedding.
_SMALLEST_TABLE = 256
_SHORTEST_TABLE_ROW = 8


@dataclass(frozen=True, eq=False)
class Layer:
    """A live view of one weight of one node.

    `rows` shows the weight as [groups, channels per group, columns]. A row is one output channel.
    Columns are in the order that integer kernels take them: kernel position, then input channel.
    """

    name: str
    node: gs.Node
    slot: int = 1  # which of the node's inputs is the weight
    nested: bool = False  # inside an If, Loop or Scan body

    @property
    def op(self) -> str:
        return self.node.op

    @property
    def weight_tensor(self) -> gs.Constant:
        return self.node.inputs[self.slot]

    @property
    def weight(self) -> Array:
        return self.weight_tensor.values

    @property
    def bias(self) -> Array:
        """One value per channel, zero where the layer has no bias."""
        values = constant(operand(self.node, 2))
        return np.zeros(self.channels, np.float32) if values is None else values

    @property
    def input(self) -> gs.Tensor:
        return self.node.inputs[1 if self.slot == 0 else 0]

    @property
    def output(self) -> gs.Tensor:
        return next(tensor for tensor in self.node.outputs if tensor.name)

    @property
    def channel_axis(self) -> int:
        """Where the channels are in the layer's input and output."""
        return 1 if self.op in ("Conv", "ConvTranspose") else -1

    @property
    def batched(self) -> bool:
        """A MatMul with a stack of matrices. Integer kernels take only one step for it."""
        return self.op == "MatMul" and self.weight.ndim > 2

    @property
    def shared(self) -> bool:
        return len(self.weight_tensor.outputs) > 1

    @property
    def sharers(self) -> list["Layer"]:
        """Every layer with the same stored weight, and so this one too."""
        found = (layer for node in readers(self.weight_tensor) for layer in all_layers_of(node))
        return [layer for layer in found if layer.weight_tensor is self.weight_tensor]

    @property
    def groups(self) -> int:
        return self.view_shape[0]

    @property
    def channels(self) -> int:
        return self.groups * self.view_shape[self._view[1][1]]

    @property
    def columns(self) -> int:
        return self.weight.size // self.channels

    @property
    def taps(self) -> int:
        """Kernel positions."""
        return math.prod(self.view_shape[3:])

    @property
    def input_channels(self) -> int:
        return self.groups * self.columns // self.taps

    @property
    def depthwise(self) -> bool:
        return self.op == "Conv" and 1 < self.groups == self.channels == self.input_channels

    @property
    def view_shape(self) -> tuple[int, ...]:
        """The weight's shape with its groups on an axis of their own."""
        return self._view[0]

    @property
    def view_order(self) -> tuple[int, ...]:
        """The axes of `view_shape` in the order of `rows`."""
        return self._view[1]

    @property
    def layout(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Equal for two layers that see one weight as the same channels."""
        return self.view_shape, self.view_order

    @property
    def opaque(self) -> str | None:
        """Why the layer is not a plain `input × rows + bias` that can be fitted, if it is not."""
        bias = operand(self.node, 2)
        if self.nested:
            return "it is inside an If, Loop or Scan body"
        if self.op == "Gather":
            return "it is a table look-up"
        if not op_of(self.node).product:
            return f"standard ONNX has no integer {self.op}"
        if constant(self.input) is not None:
            return "its input is a constant"
        if self.slot == 0 or self.weight.ndim == 1:
            return "its operands are in a form that has no integer kernel"
        if bias is not None and (constant(bias) is None or bias.shape != (self.channels,)):
            return "its bias is not one constant per channel"
        plain = {"alpha": 1, "beta": 1, "transA": 0}
        if any(self.node.attrs.get(key, value) != value for key, value in plain.items()):
            return "it scales or transposes its input"
        return None

    def rows(self, like_weight: Array | None = None) -> Array:
        """The weight, or another array of its shape, as [groups, channels per group, columns]."""
        shape, order = self._view
        values = self.weight if like_weight is None else like_weight
        return values.reshape(shape).transpose(order).reshape(self.groups, -1, self.columns)

    def from_rows(self, rows: Array) -> Array:
        shape, order = self._view
        viewed = rows.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
        return np.ascontiguousarray(viewed).reshape(self.weight.shape)

    def along_channels(self, vector: Array) -> Array:
        """One value per output channel, shaped to broadcast against `view_shape`."""
        shape, order = self._view
        return vector.reshape([size if axis in order[:2] else 1 for axis, size in enumerate(shape)])

    def along_inputs(self, vector: Array) -> Array:
        """One value per input channel, shaped to broadcast against `view_shape`."""
        shape, order = self._view
        kept = (0, order[-1])
        return vector.reshape([size if axis in kept else 1 for axis, size in enumerate(shape)])

    def spread(self, vector: Array) -> Array:
        """One value per output channel, repeated to the weight's shape."""
        repeated = np.broadcast_to(self.along_channels(vector), self.view_shape)
        return repeated.reshape(self.weight.shape)

    def scaled(self, outputs: Array | None = None, inputs: Array | None = None) -> Array:
        """The weight times a factor per output channel and one per input channel."""
        values = self.weight.reshape(self.view_shape)
        if outputs is not None:
            values = values * self.along_channels(outputs)
        if inputs is not None:
            values = values * self.along_inputs(inputs)
        return values.reshape(self.weight.shape).astype(np.float32, copy=False)

    @property
    def _view(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """A shape for the weight, and the order of its axes: group, channel, then the columns."""
        shape, attrs = self.weight.shape, self.node.attrs
        if self.op in ("Conv", "ConvTranspose"):
            groups = attrs.get("group", 1)
            channel, column = (1, 2) if self.op == "Conv" else (2, 1)
            view = (groups, shape[0] // groups, *shape[1:])
            return view, (0, channel, *range(3, len(view)), column)
        if len(shape) == 1:
            return (1, 1, shape[0]), (0, 1, 2)
        if self.op == "Gather":
            return (1, shape[0], math.prod(shape[1:])), (0, 1, 2)
        by_column = op_of(self.node).product and self.slot == 1 and not attrs.get("transB", 0)
        return (math.prod(shape[:-2]), *shape[-2:]), (0, 2, 1) if by_column else (0, 1, 2)


class StoredOperand(Layer):
    """Weights that any other op reads, such as a kernel that the graph modulates.

    The node runs as it did, on values that were stored small. The layer is called `NAME#SLOT`.
    """

    @property
    def input(self) -> gs.Tensor:
        return gs.Variable.empty()  # what the weights meet, and how often, is the op's own affair

    @property
    def bias(self) -> Array:
        return np.zeros(self.channels, np.float32)

    @property
    def opaque(self) -> str:
        return "its weights are not the matrix of a plain product"

    @property
    def _view(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        for node in readers(self.weight_tensor) if self.shared else ():
            for layer in layers_of(node):
                if layer.weight_tensor is self.weight_tensor:
                    return layer._view
        found = profile(self.weight)
        shape = (1, found.rows, self.weight.size // found.rows)
        return shape, (0, 2, 1) if found.by_column else (0, 1, 2)


def layers_of(node: gs.Node, nested: bool = False) -> list[Layer]:
    """The layers that the node is. An LSTM is two, and its recurrent one is called `NAME/R`."""
    slots = [
        slot
        for slot in op_of(node).weights
        if (values := constant(operand(node, slot))) is not None
        and values.dtype == np.float32
        and is_weight(node, values)
    ]
    if op_of(node).product:
        del slots[1:]  # of two constants, the other is the input
    return [Layer(node.name + ("/R" if slot == 2 else ""), node, slot, nested) for slot in slots]


def all_layers_of(node: gs.Node, nested: bool = False) -> list[Layer]:
    """Those, and the other weights that it reads."""
    layers = layers_of(node, nested)
    others = (slot for slot in range(len(node.inputs)) if all(slot != n.slot for n in layers))
    return layers + [
        StoredOperand(f"{node.name}#{slot}", node, slot, nested)
        for slot in others
        if node.inputs[slot].dtype == np.float32 and is_weight_operand(node, slot)
    ]


def is_weight_operand(node: gs.Node, slot: int) -> bool:
    """Whether a float operand is a large constant that bears rounding."""
    op, values = op_of(node), constant(node.inputs[slot])
    if values is None or op.exact or op.discrete or op.chooses or op.shape_only:
        return False
    if not is_bulky(values, flat_too=op.kernel is Kernel.MOVES):
        return False
    return profile(values).finite if slot in op.weighted else profile(values).learned


def find_layers(graph: gs.Graph) -> dict[str, Layer]:
    """Every layer by name, in the order that they run. Those inside bodies come last."""
    return {
        layer.name: layer
        for scope in all_graphs(graph)
        for node in scope.nodes
        for layer in all_layers_of(node, nested=scope is not graph)
    }


def is_weight(node: gs.Node, values: Array) -> bool:
    """Whether floats in one of the op's weight slots make it a layer."""
    if values.size == 0 or values.ndim == 0:
        return False
    if node.op != "Gather":
        return True
    by_row = node.attrs.get("axis", 0) == 0 and values[0].size >= _SHORTEST_TABLE_ROW
    return by_row and values.size >= _SMALLEST_TABLE and profile(values).finite
