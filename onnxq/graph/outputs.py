"""A graph's outputs: which tensors to watch, what leads to them, and the parts that they join."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from onnxq.graph.builder import Builder
from onnxq.graph.edit import downstream, nodes_inside, producer, readers, variables
from onnxq.graph.interface import Shapes
from onnxq.graph.layers import Layer, all_layers_of, layers_of
from onnxq.graph.ops import Kernel, op_of


def pinned_tensors(graph: gs.Graph) -> list[gs.Tensor]:
    """Random draws, and discrete choices that quantization can flip.

    Both models are given the float model's. Otherwise a box in another place, or other noise,
    would look like damage.
    """
    read = (node for node in _deciders(graph) if any(tensor.outputs for tensor in node.outputs))
    return [tensor for node in read for tensor in variables(node.outputs)]


def watched_tensors(graph: gs.Graph, shapes: Shapes) -> list[gs.Tensor]:
    """The float outputs, and the last float tensors before every other output and every choice."""
    deciders = {node.name: node for node in _deciders(graph)}
    disturbed = _after_layers(graph, stops=set(deciders))
    waiting = [*graph.outputs, *(tensor for node in deciders.values() for tensor in node.inputs)]
    found: dict[str, gs.Tensor] = {}
    for tensor in waiting:
        if tensor.name in disturbed and tensor.name not in found:
            found[tensor.name] = tensor
            if tensor.name not in shapes and (maker := producer(tensor)) is not None:
                waiting += variables(maker.inputs)
    return [tensor for name, tensor in found.items() if name in shapes]


def _deciders(graph: gs.Graph) -> Iterator[gs.Node]:
    disturbed = _after_layers(graph, stops=set())
    for node in graph.nodes:
        if op_of(node).random or (_chooses(node) and any(t.name in disturbed for t in node.inputs)):
            yield node


def _chooses(node: gs.Node) -> bool:
    if node.op != "Cast":
        return op_of(node).chooses
    before, after = (getattr(t.dtype, "kind", "f") for t in (node.inputs[0], node.outputs[0]))
    return before not in "iu" and after in "iu"


def _after_layers(graph: gs.Graph, stops: set[str]) -> set[str]:
    """The tensors whose values depend on a layer, other than through the nodes in `stops`."""
    nodes = (node for node in graph.nodes if node.name not in stops)
    layers = (node for node in nodes if any(map(all_layers_of, [node, *nodes_inside(node)])))
    return downstream(graph, (t for node in layers for t in variables(node.outputs)), stops)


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
