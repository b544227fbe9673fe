"""What to hold equal, and what to look at, when a quantized graph is compared with its original."""

from collections.abc import Iterator

import onnx_graphsurgeon as gs

from onnxq.graph.edit import nodes_inside, producer, reads, variables
from onnxq.graph.interface import Shapes
from onnxq.graph.layers import all_layers_of
from onnxq.graph.ops import op_of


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
    disturbed = _downstream(graph, stops=set(deciders))
    waiting = [*graph.outputs, *(tensor for node in deciders.values() for tensor in node.inputs)]
    found: dict[str, gs.Tensor] = {}
    for tensor in waiting:
        if tensor.name in disturbed and tensor.name not in found:
            found[tensor.name] = tensor
            if tensor.name not in shapes and (maker := producer(tensor)) is not None:
                waiting += variables(maker.inputs)
    return [tensor for name, tensor in found.items() if name in shapes]


def _deciders(graph: gs.Graph) -> Iterator[gs.Node]:
    disturbed = _downstream(graph, stops=set())
    for node in graph.nodes:
        if op_of(node).random or (_chooses(node) and any(t.name in disturbed for t in node.inputs)):
            yield node


def _chooses(node: gs.Node) -> bool:
    if node.op != "Cast":
        return op_of(node).chooses
    before, after = (getattr(t.dtype, "kind", "f") for t in (node.inputs[0], node.outputs[0]))
    return before not in "iu" and after in "iu"


def _downstream(graph: gs.Graph, stops: set[str]) -> set[str]:
    """The tensors whose values depend on a layer, other than through the nodes in `stops`."""
    found: set[str] = set()
    for node in graph.nodes:
        inner = [node, *nodes_inside(node)]
        follows = not op_of(node).shape_only and any(t.name in found for t in reads(node))
        if node.name not in stops and (follows or any(all_layers_of(n) for n in inner)):
            found.update(tensor.name for tensor in variables(node.outputs))
    return found
