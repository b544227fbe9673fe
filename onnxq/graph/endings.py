"""What a graph's last nodes say of a tensor that it returns."""

from dataclasses import dataclass

import onnx_graphsurgeon as gs

from onnxq.graph.edit import producer, readers, variables
from onnxq.graph.layers import Layer, layers_of
from onnxq.graph.ops import Kernel, op_of

_MOST_NODES = 512
_COPIES = ("Cast", "Identity")
_SQUASHING = ("Sigmoid", "HardSigmoid", "Softmax")
_PICKING_A_CLASS = ("ArgMax", "Softmax", "LogSoftmax")


@dataclass(frozen=True)
class Ending:
    names: tuple[str, ...] = ()  # its own, and those of its copies in another type
    widths: frozenset[tuple[int, int]] = frozenset()  # each last layer's channels, and their axis
    joined: bool = False  # a Concat lies after those layers
    squashed: bool = False  # and a function whose results run from 0 to 1
    linear: bool = False  # nothing does but sums and moves
    picked_from: int | None = None  # the axis along which a node picks a class from it


def ending_of(tensor: gs.Tensor) -> Ending:
    layers: list[Layer] = []
    nodes, waiting = dict[str, gs.Node](), [tensor]
    for reached in waiting:
        node = producer(reached)
        if node is None or node.name in nodes or op_of(node).shape_only:
            continue
        if found := layers_of(node):
            layers += found if op_of(node).product else []
        elif len(nodes) < _MOST_NODES:
            nodes[node.name] = node
            waiting += variables(node.inputs)
    ops = {node.op for node in nodes.values()}
    curved = {n.op for n in nodes.values() if op_of(n).kernel is not Kernel.MOVES} - {*_COPIES}
    copies = [node.outputs[0].name for node in readers(tensor) if node.op in _COPIES]
    pickers = (node for node in readers(tensor) if node.op in _PICKING_A_CLASS)
    axes = (node.attrs.get("axis", 0 if node.op == "ArgMax" else -1) for node in pickers)
    return Ending(
        (tensor.name, *copies),
        frozenset((layer.channels, layer.channel_axis) for layer in layers),
        "Concat" in ops,
        not ops.isdisjoint(_SQUASHING),
        bool(layers) and curved <= {"Add", "GlobalAveragePool"},
        next(axes, None),
    )
