"""Layers: the nodes that hold weights, and one matrix view of every kind of weight.

Rounding adds noise of about 1% of a row's size. To learned weights that is little. To a mask, a
mesh, a list of anchors or a table of sines it is an error, which an output's SQNR may not show.
"""

import itertools
import math
import weakref
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import all_graphs, constant, nodes_after, operand, readers
from onnxq.graph.interface import Array
from onnxq.graph.ops import Kernel, op_of

_FEWEST_VALUES = 1024
_FEWEST_VECTORS = 4  # a recurrent layer's two rows of biases are no matrix
_SHORTEST_CHANNEL = 32  # values that share a scale
_SAMPLE_SIDE, _SHORTEST_RUN = 256, 8
_RARER_SIGN = 0.1  # the least share of the values that it has in learned weights
_MOST_LOST = 0.1  # the share of the values that 8 bits may round to zero
_ROUGHNESS = 0.25  # 1 for independent neighbours, and 0 for equal ones
# A Gather from a smaller table is a look-up of exact values, not an embedding.
_SMALLEST_TABLE, _SHORTEST_TABLE_ROW = 256, 8


@dataclass(frozen=True)
class Profile:
    """Of a tensor that is read as a matrix with `rows` rows."""

    rows: int
    by_column: bool  # a scale for each column fits it better than one for each row
    finite: bool
    learned: bool


_PROFILES: dict[int, Profile] = {}  # by the array's id, for as long as it lives


def is_bulky(values: Array, flat_too: bool = False) -> bool:
    """Whether they are worth storing small. Biases and a norm's vectors are not."""
    enough = values.size >= _FEWEST_VALUES
    return enough and (flat_too or values.size >= _FEWEST_VECTORS * max(values.shape))


def profile(values: Array) -> Profile:
    if id(values) not in _PROFILES:
        _PROFILES[id(values)] = _measure(values)
        weakref.finalize(values, _PROFILES.pop, id(values), None)
    return _PROFILES[id(values)]


def _measure(values: Array) -> Profile:
    tails = [math.prod(values.shape[axis:]) for axis in range(values.ndim)]
    width = min((n for n in tails if _SHORTEST_CHANNEL <= n < values.size), default=tails[-1])
    matrix = values.reshape(-1, width)
    peaks = [
        np.maximum(matrix.max(a, keepdims=True), -matrix.min(a, keepdims=True)) for a in (1, 0)
    ]
    if not np.isfinite(peaks[0]).all():
        return Profile(len(matrix), by_column=False, finite=False, learned=False)
    row_size, column_size = (np.log(np.maximum(p, 1e-30)).mean() for p in peaks)
    # Rows are the output channels of most weights, so they win a near tie.
    finer = len(matrix) >= _SHORTEST_CHANNEL and column_size < row_size - 0.2
    by_column = bool(finer or width < _SHORTEST_CHANNEL)
    picks = tuple(slice(None, None, -(-size // _SAMPLE_SIDE)) for size in matrix.shape)
    sample, absmax = matrix[picks], np.broadcast_to(peaks[by_column], matrix.shape)[picks]
    learned = _bears_rounding(sample[sample != 0], absmax[sample != 0]) and _is_rough(values)
    return Profile(len(matrix), by_column, finite=True, learned=learned)


def _bears_rounding(values: Array, peaks: Array) -> bool:
    """Masks and indices are whole, anchors and gains have one sign, and a mask dwarfs its bias."""
    if (values == np.rint(values)).all():
        return False
    centred = _RARER_SIGN < np.mean(values > 0) < 1 - _RARER_SIGN
    return bool(centred and np.mean(np.abs(values) < peaks / 254) < _MOST_LOST)


def _is_rough(values: Array) -> bool:
    """Meshes and tables of sines change little from one position to the next."""
    for axis in (axis for axis, size in enumerate(values.shape) if size >= _SHORTEST_RUN):
        runs = np.moveaxis(values, axis, 0)[:_SAMPLE_SIDE]
        runs = runs.reshape(len(runs), -1)
        runs = runs[:, :: -(-runs.shape[1] // _SAMPLE_SIDE)].astype(np.float64)
        if np.mean(np.diff(runs, axis=0) ** 2) < _ROUGHNESS * 2 * np.mean(runs**2):
            return False
    return True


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
        return 1 if op_of(self.node).convolves else -1

    @property
    def batched(self) -> bool:
        """A MatMul with a stack of matrices. Integer kernels take only one scale for it."""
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
    def role(self) -> Hashable:
        """It is equal for two layers that do the same with one stored weight."""
        return self.weight_tensor.name, self.layout, op_of(self.node)

    @property
    def groups(self) -> int:
        return self.view_shape[0]

    @property
    def channels(self) -> int:
        return self.groups * self.view_shape[self.view_order[1]]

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
        return self.layout[0]

    @property
    def view_order(self) -> tuple[int, ...]:
        """The axes of `view_shape` in the order of `rows`."""
        return self.layout[1]

    @property
    def weight_only(self) -> str | None:
        """Why the layer is not a plain `input × rows + bias` that can be fitted, if it is not."""
        bias = operand(self.node, 2)
        if op_of(self.node).lookup:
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
        shape, order = self.layout
        values = self.weight if like_weight is None else like_weight
        return values.reshape(shape).transpose(order).reshape(self.groups, -1, self.columns)

    def from_rows(self, rows: Array) -> Array:
        shape, order = self.layout
        viewed = rows.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
        return np.ascontiguousarray(viewed).reshape(self.weight.shape)

    def along_channels(self, vector: Array) -> Array:
        """One value per output channel, shaped to broadcast against `view_shape`."""
        shape, order = self.layout
        return vector.reshape([size if axis in order[:2] else 1 for axis, size in enumerate(shape)])

    def per_channel(self, vector: Array) -> Array:
        """One value per channel, shaped to broadcast against the layer's input or output."""
        return vector.reshape(-1, *[1] * (self.weight.ndim - 2 if self.channel_axis == 1 else 0))

    def per_weight(self, vector: Array) -> Array:
        """One value per output channel, repeated to the weight's shape."""
        repeated = np.broadcast_to(self.along_channels(vector), self.view_shape)
        return repeated.reshape(self.weight.shape)

    def scaled(self, outputs: Array | None = None, inputs: Array | None = None) -> Array:
        """The weight times a factor per output channel and one per input channel."""
        shape, order = self.layout
        values = self.weight.reshape(shape)
        if outputs is not None:
            values = values * self.along_channels(outputs)
        if inputs is not None:
            kept = (0, order[-1])
            values = values * inputs.reshape([n if a in kept else 1 for a, n in enumerate(shape)])
        return values.reshape(self.weight.shape).astype(np.float32, copy=False)

    @property
    def layout(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """A shape for the weight, and the order of its axes: group, channel, then the columns.

        It is equal for two layers that see one weight as the same channels.
        """
        shape, attrs = self.weight.shape, self.node.attrs
        if op_of(self.node).convolves:
            groups = attrs.get("group", 1)
            channel, column = (1, 2) if self.op == "Conv" else (2, 1)
            view = (groups, shape[0] // groups, *shape[1:])
            return view, (0, channel, *range(3, len(view)), column)
        if len(shape) == 1:
            return (1, 1, shape[0]), (0, 1, 2)
        if op_of(self.node).lookup:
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
    def weight_only(self) -> str:
        return "its weights are not the matrix of a plain product"

    @property
    def layout(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        for node in readers(self.weight_tensor) if self.shared else ():
            for layer in layers_of(node):
                if layer.weight_tensor is self.weight_tensor:
                    return layer.layout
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
    if _is_added_to_output(node):  # such a map may dwarf the part that depends on the input
        return False
    return profile(values).finite if slot in op.weighted else profile(values).learned


def _is_added_to_output(node: gs.Node) -> bool:
    """Whether its operand goes into a sum, and no later op averages the rounding errors away."""
    added = False
    for later in itertools.chain([node], nodes_after(node)):
        op = op_of(later)
        if not (op.elementwise or op.copies or op.softmax or op.kernel is not Kernel.FLOAT):
            return False
        added |= later.op in ("Add", "Sub", "Sum")
    return added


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
    if not op_of(node).lookup:
        return True
    by_row = node.attrs.get("axis", 0) == 0 and values[0].size >= _SHORTEST_TABLE_ROW
    return by_row and values.size >= _SMALLEST_TABLE and profile(values).finite
