"""Choosing integer or float arithmetic for each layer, by a minimum cut over the modelled time.

The figures are fixed, and nothing is timed, so that a model converts the same way everywhere.
"""

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs
from scipy.sparse import csgraph, csr_array

from onnxq.graph.bodies import layer_scopes
from onnxq.graph.edit import producer, value_readers, variables
from onnxq.graph.interface import Array, Shapes
from onnxq.graph.layers import Layer, layers_of
from onnxq.graph.ops import Kernel, op_of
from onnxq.graph.recurrent import has_integer_kernel
from onnxq.place import integer_capable, size
from onnxq.spec.targets import Scheme, Target


@dataclass(frozen=True)
class Cost:
    in_float: float
    in_integers: float

    def __mul__(self, count: float) -> "Cost":
        return Cost(self.in_float * count, self.in_integers * count)

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.in_float + other.in_float, self.in_integers + other.in_integers)


@dataclass(frozen=True)
class PlaceTuning:
    """The modelled time of each piece of work, in nanoseconds."""

    per_mac: Cost
    per_depthwise_mac: Cost
    per_weight: Cost  # fetching it, which decides the time at small batches
    per_output: Cost
    per_value: Mapping[str, Cost]  # for the ops between layers
    per_other_value: Cost
    conversion: float  # a Q or a DQ, per value
    relayout: float  # float and integer convolutions keep their channels in different places
    unfused: float = 0.0  # what a float HardSwish adds where no float Conv before it takes it in
    # A float Mul by one value per channel leaves the Convs' layout: for each value, and channel.
    around_broadcast: tuple[float, float] = (0.0, 0.0)
    # An integer Conv over three axes copies each tap of each position.
    per_volume_tap: Cost = Cost(0.0, 2.5)
    # An integer Conv with fewer channels than a vector holds is all overhead: for each position,
    # and for each of its taps. That shrinks to nothing at these many output and input channels.
    per_thin_position: tuple[float, float] = (0.0, 0.0)
    thin_channels: tuple[int, int] = (16, 32)
    thin_positions: int = 512  # a smaller map loses only microseconds by it
    per_scattered_output: Cost = Cost(2.0, 1.0)  # of a ConvTranspose
    start: float = 2000.0  # of a conversion's nodes
    start_share: float = 0.001  # its most, of the model's time: in a tiny one the call hides it
    # What an integer matrix product adds to every call: in all, and for each channel's scale.
    per_call: tuple[float, float] = (0.0, 0.0)
    per_row: float = 100.0  # that gets a dynamic scale of its own
    # Each step of a recurrent node in integers: on a kernel of its own, and as the nodes of a Scan.
    per_step: tuple[float, float] = (1000.0, 18000.0)
    # A dynamic scale must save this share of the mean layer's time, to be worth its error.
    least_dynamic_saving: float = 0.02


# By the name that a target gives in `costs`.
TUNING = {
    # Between what x86 gives with and without VNNI.
    "native": PlaceTuning(
        per_mac=Cost(0.024, 0.010),
        per_depthwise_mac=Cost(0.055, 0.065),
        per_weight=Cost(0.05, 0.015),
        per_output=Cost(0.1, 0.2),
        per_value={
            # As with AVX-512, where a float SiLU is one quick pass. An integer one takes 0.48, and
            # the rest is for its three roundings: a near tie goes to float.
            "Sigmoid": Cost(0.1, 0.6),
            "LeakyRelu": Cost(0.05, 0.5),
            "HardSwish": Cost(0.1, 0.47),
            "HardSigmoid": Cost(0.05, 0.0),
            "Mul": Cost(0.2, 0.37),
            "Add": Cost(0.1, 0.2),
        },
        per_other_value=Cost(0.2, 0.1),
        conversion=0.2,
        relayout=0.45,
        unfused=0.45,
        around_broadcast=(0.22, 22.0),
        per_thin_position=(8.0, 3.0),
        per_call=(550.0, 6.5),
    ),
    # On WebAssembly, integer products are quick, but rescaling and depthwise sums are slow.
    "wasm": PlaceTuning(
        per_mac=Cost(0.095, 0.033),
        per_depthwise_mac=Cost(0.8, 1.25),
        per_weight=Cost(0.2, 0.2),
        per_output=Cost(0.6, 5.5),
        per_value={
            "HardSwish": Cost(1.0, 3.0),
            "HardSigmoid": Cost(0.3, 0.0),
            "Mul": Cost(0.3, 2.2),
            "Add": Cost(0.3, 2.2),
        },
        per_other_value=Cost(0.7, 0.7),
        conversion=0.6,
        relayout=0.7,
    ),
    # Here 16 bits stand in for float. They are taken to double all work on activations.
    "npu": PlaceTuning(
        per_mac=Cost(0.002, 0.001),
        per_depthwise_mac=Cost(0.016, 0.008),
        per_weight=Cost(0.02, 0.02),
        per_output=Cost(0.2, 0.1),
        per_value={},
        per_other_value=Cost(0.0, 0.0),  # they follow their layers, whose outputs pay for them
        conversion=0.0,
        relayout=0.0,
        start=0.0,
    ),
}
_INTEGER, _FLOAT = 0, 1  # the two ends of the cut
_CAPACITY = 2**29  # scipy's flows are int32


def macs(layer: Layer, shapes: Shapes) -> int:
    """Multiply-accumulates in one run. A look-up has none."""
    if op_of(layer.node).lookup:
        return 0
    if layer.op == "ConvTranspose":
        return size(layer.input, shapes) * layer.weight.size // layer.input_channels
    if not op_of(layer.node).product:
        return math.prod(shapes.get(layer.input.name, (0, 0))[:2]) * layer.weight.size
    return size(layer.output, shapes) * layer.columns


def _node_cost(node: gs.Node, shapes: Shapes, rates: PlaceTuning) -> Cost:
    if layers := layers_of(node):
        return sum((_layer_cost(layer, shapes, rates) for layer in layers), Cost(0, 0))
    if op_of(node).shape_only or op_of(node).kernel is Kernel.CLAMPS:
        return Cost(0, 0)
    if op_of(node).product:
        depth = shapes.get(node.inputs[0].name, (0,))[-1:]
        return rates.per_mac * (size(node.outputs[0], shapes) * math.prod(depth))
    values = max((size(t, shapes) for t in variables([*node.inputs, *node.outputs])), default=0)
    cost = rates.per_value.get(node.op, rates.per_other_value) * values
    if _scales_channels(node, shapes):
        channels = min(size(tensor, shapes) for tensor in node.inputs)
        cost += Cost(float(np.dot(rates.around_broadcast, (values, channels))), 0)
    return cost


def _scales_channels(node: gs.Node, shapes: Shapes) -> bool:
    """Whether it multiplies a feature map by one computed value per channel, as squeeze-excite."""
    own = sorted((shapes.get(tensor.name, ()) for tensor in variables(node.inputs)), key=math.prod)
    return node.op == "Mul" and len(own) == 2 and own[0] != own[1] and own[0][2:] == (1, 1)


def _layer_cost(layer: Layer, shapes: Shapes, rates: PlaceTuning) -> Cost:
    outputs = size(layer.output, shapes)
    if op_of(layer.node).lookup:
        return rates.per_other_value * outputs
    positions = outputs // layer.channels
    per_mac = rates.per_depthwise_mac if layer.depthwise else rates.per_mac
    per_output = rates.per_scattered_output if layer.op == "ConvTranspose" else rates.per_output
    passes = _steps(layer, shapes) if op_of(layer.node).recurrent and layer.slot == 2 else 1
    cost = per_mac * macs(layer, shapes) + rates.per_weight * (layer.weight.size * passes)
    if layer.op == "Conv" and layer.weight.ndim > 4 and layer.taps > 1:
        cost += rates.per_volume_tap * (positions * layer.taps)
    elif layer.op == "Conv" and layer.groups == 1 and positions >= rates.thin_positions:
        idle = 1 - np.minimum(
            np.divide((layer.channels, layer.input_channels), rates.thin_channels), 1
        )
        overhead = np.dot(rates.per_thin_position, (1, layer.taps)) * idle.prod()
        cost += Cost(0, float(overhead) * positions)
    return cost + per_output * outputs


def _steps(layer: Layer, shapes: Shapes) -> int:
    return shapes.get(layer.input.name, (0,))[0]


def recurrent_cost(node: gs.Node, shapes: Shapes, scheme: Scheme) -> Cost:
    """Of an LSTM or a GRU, with all that its integer form adds."""
    rates, layer = TUNING[scheme.target.costs], layers_of(node)[0]
    per_step = rates.per_step[not has_integer_kernel(node, scheme.contrib_ops)]
    extra = rates.start + per_step * _steps(layer, shapes) * layer.groups
    return _node_cost(node, shapes, rates) + Cost(0, extra)


def dynamic_overhead(layer: Layer, by_row: bool, shapes: Shapes, target: Target) -> float:
    """What finding the scale adds to the time of a layer that quantizes its input."""
    rates, read = TUNING[target.costs], size(layer.input, shapes)
    extra = rates.conversion * read
    if by_row:  # the rows are divided, and multiplied again
        extra += rates.start + rates.conversion * (read + size(layer.output, shapes))
        extra += rates.per_row * read / layer.columns
    return extra


def faster_when_dynamic(
    layers: Mapping[str, Layer], by_row: Mapping[str, bool], shapes: Shapes, target: Target
) -> set[str]:
    """Of the layers in `by_row`, which says whether each of their rows gets its own scale.

    Such a layer takes and gives floats, so its time does not depend on its neighbours.
    """
    rates, faster = TUNING[target.costs], set()
    costs = {name: _layer_cost(layer, shapes, rates) for name, layer in layers.items()}
    least = rates.least_dynamic_saving * np.mean([cost.in_float for cost in costs.values()])
    for name, rows in by_row.items():
        extra = rates.start + rates.conversion * size(layers[name].input, shapes)
        extra += dynamic_overhead(layers[name], rows, shapes, target)
        if costs[name].in_float - costs[name].in_integers - extra > least:
            faster.add(name)
    return faster


@dataclass(frozen=True)
class Split:
    integer: frozenset[str]  # the layers with integer arithmetic
    speedup: float  # modelled, over the float model


class ArithmeticChoice:
    """Each node pays its own time, and each edge between the two kinds pays a conversion."""

    def __init__(
        self, graph: gs.Graph, shapes: Shapes, scheme: Scheme, layers: Mapping[str, bool | None]
    ) -> None:
        """`layers` says of each layer whether it is integer, or None where that is open."""
        scopes = [graph] if scheme.float_bodies else list(layer_scopes(graph))
        nodes = [node for scope in scopes for node in scope.nodes]
        free = {name for scope in scopes for name in integer_capable(scope, shapes, scheme)}
        free |= {name for name, integer in layers.items() if integer is None}
        self.layers, self.rates = layers, TUNING[scheme.target.costs]
        self.vertex = {node.name: _INTEGER if layers.get(node.name) else _FLOAT for node in nodes}
        self.vertex |= {name: index for index, name in enumerate(sorted(free), start=2)}
        self.vertices = len(free) + 2
        # An edge is paid for when its tail is integer and its head is float.
        self.edges: list[tuple[int, int, float]] = []
        self.float_time = 1e-9
        for node in nodes:
            cost, vertex = _node_cost(node, shapes, self.rates), self.vertex[node.name]
            self.float_time += cost.in_float
            self.edges += [(_INTEGER, vertex, cost.in_float), (vertex, _FLOAT, cost.in_integers)]
        returned = {tensor.name for scope in scopes for tensor in scope.outputs}
        fed = {tensor.name: tensor for scope in scopes for tensor in scope.inputs}
        for tensor in (fed | {t.name: t for n in nodes for t in variables(n.outputs)}).values():
            if tensor.name in shapes:
                self._add_conversions(tensor, shapes, tensor.name in returned)

    def best(self, penalties: Sequence[tuple[Set[str], float]] = ()) -> Split:
        """The fastest split. A penalty is time that is paid unless all of its layers are float."""
        edges = list(self.edges)
        for vertex, (names, time) in enumerate(penalties, start=self.vertices):
            edges += [(self.vertex[name], vertex, time) for name in sorted(names)]
            edges.append((vertex, _FLOAT, time))
        integer = _integer_side(edges, self.vertices + len(penalties))
        time = sum(cost for tail, head, cost in self.edges if integer[tail] and not integer[head])
        chosen = (name for name in self.layers if integer[self.vertex.get(name, _FLOAT)])
        return Split(frozenset(chosen), self.float_time / max(time, 1e-9))

    def pays_for_one_row(self, products: Iterable[Layer]) -> bool:
        """Whether these integer layers gain more than they add to a call. A batch shares that."""
        added = sum(np.dot(self.rates.per_call, (1, layer.channels)) for layer in products)
        return bool(self.float_time * (1 - 1 / self.best().speedup) >= added)

    def _add_conversions(self, tensor: gs.Tensor, shapes: Shapes, returned: bool) -> None:
        maker, users = producer(tensor), value_readers(tensor)
        convolved = len(shapes[tensor.name]) > 3 and shapes[tensor.name][-1] > 1
        convolved &= not any(node is not None and node.op == "MatMul" for node in [maker, *users])
        convolved &= maker is None or not _scales_channels(maker, shapes)  # that has paid for it
        targets = [self.vertex.get(node.name, _FLOAT) for node in users] + [_FLOAT] * returned
        per_value = self.rates.conversion + self.rates.relayout * convolved
        start = min(self.rates.start, self.rates.start_share * self.float_time)
        cost = (start + size(tensor, shapes) * per_value) / max(len(targets), 1)
        # A matrix product writes floats at no extra cost, and a MatMul writes nothing else.
        source = _FLOAT if maker is None or maker.op == "MatMul" else self.vertex[maker.name]
        unfused = self.rates.unfused * convolved * any(node.op == "HardSwish" for node in users)
        extra = unfused * size(tensor, shapes) / max(len(targets), 1)
        for user in (node for node in users if convolved and _scales_channels(node, shapes)):
            # It is integer only where its feature map is, so it pays the other readers' shares too.
            self.edges.append((self.vertex[user.name], source, cost * (len(targets) - 1)))
        for target in targets:
            self.edges.append((target, source, cost))
            if maker is not None and maker.op != "Gemm":
                self.edges.append((source, target, cost + extra))


def _integer_side(edges: list[tuple[int, int, float]], vertices: int) -> Array:
    cuttable = (e for e in edges if e[0] not in (_FLOAT, e[1]) and e[1] != _INTEGER)
    open_edges = [edge for edge in cuttable if edge[:2] != (_INTEGER, _FLOAT)]
    tails, heads, costs = np.array([*open_edges, (_INTEGER, _FLOAT, 0)]).T
    # No cut is dearer than leaving every open layer in float, so larger costs can be capped.
    ceiling = 2 * costs[tails == _INTEGER].sum() + 1
    ends = tails.astype(np.int32), heads.astype(np.int32)
    capacity = csr_array((costs, ends), (vertices, vertices))
    capacity.data = np.rint(np.minimum(capacity.data / ceiling, 1) * _CAPACITY)
    capacity = capacity.astype(np.int32)
    spare = capacity - csgraph.maximum_flow(capacity, _INTEGER, _FLOAT).flow
    spare.eliminate_zeros()
    side = np.zeros(vertices, bool)
    side[csgraph.breadth_first_order(spare, _INTEGER, return_predecessors=False)] = True
    return side
