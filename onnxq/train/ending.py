"""What lies between a model's last layer and an output."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from onnxq.graph.edit import downstream, producer, reads, upstream, value_readers, variables
from onnxq.graph.layers import Layer, layers_of
from onnxq.graph.ops import Kernel, op_of


@dataclass(frozen=True)
class Head:
    """A layer whose gain is that of an output."""

    layer: Layer
    between: tuple[gs.Node, ...]  # from the output back

    @property
    def direct(self) -> bool:
        """Whether the output holds the layer's values as they lie in memory, up to their sign."""
        return all(map(_hands_on, self.between))

    @property
    def sign(self) -> int:
        return (-1) ** sum(node.op == "Neg" for node in self.between)

    @property
    def private(self) -> bool:
        """Whether nothing else reads it."""
        return all(len(value_readers(node.inputs[0])) == 1 for node in self.between)


def head_of(graph: gs.Graph, output: str) -> Head | None:
    def scales(node: gs.Node) -> bool:
        return _hands_on(node) or op_of(node).homogeneous or op_of(node).kernel is Kernel.MOVES

    source, between = _source(graph.tensors()[output], scales)
    node = producer(source)
    layers = layers_of(node) if node is not None and op_of(node).product else []
    return Head(layers[0], between) if layers else None


def tied_to(graph: gs.Graph, output: str, watched: Iterable[str]) -> set[str]:
    """The tensors that must change if this output does, as its logits and probabilities must.

    So must the `watched` ones that are no outputs, and lie on the way to it.
    """

    def recodes(node: gs.Node) -> bool:
        op = op_of(node)
        return op.elementwise or op.softmax or op.reshapes or node.op == "Transpose"

    inner = set(watched) - {tensor.name for tensor in graph.outputs}
    before = {tensor.name for node in upstream(graph, [output]) for tensor in reads(node)}
    return (inner & before) | downstream(graph, [_source(graph.tensors()[output], recodes)[0]])


def _hands_on(node: gs.Node) -> bool:
    return op_of(node).reshapes or op_of(node).copies or node.op == "Neg"


def _source(
    tensor: gs.Tensor, passes: Callable[[gs.Node], bool]
) -> tuple[gs.Tensor, tuple[gs.Node, ...]]:
    """What the tensor is made from by such nodes alone, and those nodes."""
    between = []
    while (node := producer(tensor)) is not None and len(node.outputs) == 1 and passes(node):
        read = variables(node.inputs[:1] if op_of(node).kernel is Kernel.MOVES else node.inputs)
        if len(read) != 1:
            break
        between.append(node)
        tensor = read[0]
    return tensor, tuple(between)
