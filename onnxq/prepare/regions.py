"""Finding groups of nodes: those that are one function of a tensor, or that change together."""

from collections import Counter
from collections.abc import Callable, Set
from dataclasses import dataclass, field

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.builder import Builder, tensor_info
from onnxq.graph.edit import constants, producer, rank, readers, variables
from onnxq.graph.interface import Array
from onnxq.graph.ops import op_of
from onnxq.runtime.session import Session

# More than any spelled-out op has. It keeps a search from each tensor linear in the graph.
MOST_NODES = 32


@dataclass(frozen=True)
class Region:
    input: gs.Tensor
    nodes: tuple[gs.Node, ...]  # in the order that they run

    @property
    def output(self) -> gs.Tensor:
        return self.nodes[-1].outputs[0]

    @property
    def ops(self) -> list[str]:
        return [node.op for node in self.nodes]


@dataclass(frozen=True)
class TiedGroup:
    """Tensors that must all change in the same way, and the nodes around them, by name."""

    tensors: dict[str, gs.Tensor] = field(default_factory=dict)
    inner: dict[str, gs.Node] = field(default_factory=dict)  # the nodes that tie them
    makers: dict[str, gs.Node] = field(default_factory=dict)
    users: dict[str, gs.Node] = field(default_factory=dict)


def tied_group(start: gs.Tensor, ties: Callable[[gs.Node], list[gs.Tensor]]) -> TiedGroup:
    """`ties` gives the tensors that a node ties together, or none."""
    group, waiting = TiedGroup(), [start]
    while waiting:
        tensor = waiting.pop()
        if tensor.name in group.tensors:
            continue
        group.tensors[tensor.name] = tensor
        for node in [*tensor.inputs, *readers(tensor)]:
            tied = ties(node)
            if any(other is tensor for other in tied):
                group.inner[node.name] = node
                waiting += tied
            else:
                (group.makers if node is producer(tensor) else group.users)[node.name] = node
    return group


def elementwise_region(
    tensor: gs.Tensor, returned: Set[str], any_constants: bool = False
) -> Region | None:
    """The largest group of element-wise nodes that alone reads the tensor's values.

    `returned` names the graph's outputs. The constants must be scalars, unless `any_constants`.
    """

    def admits(node: gs.Node) -> bool:
        return op_of(node).elementwise if any_constants else is_scalar_function(node, rank(tensor))

    if tensor.name in returned:
        return None
    uses = sum(not op_of(node).shape_only for node in tensor.outputs)
    found = regions_from(tensor, lambda inner: inner.name in returned, admits)
    return next((region for region in found if _reads(region)[tensor.name] == uses), None)


def is_scalar_function(node: gs.Node, axes: int | None) -> bool:
    """Whether the node is element-wise, and its constants are scalars that add no axis."""
    given = constants(node.inputs)
    return op_of(node).elementwise and all(v.size == 1 and v.ndim <= (axes or 0) for v in given)


def regions_from(
    tensor: gs.Tensor, is_output: Callable[[gs.Tensor], bool], admits: Callable[[gs.Node], bool]
) -> list[Region]:
    """Every region of admitted nodes that starts at `tensor`, largest first.

    A region's nodes read only the tensor, each other and constants, and nothing but the last one's
    output is seen from outside. The tensor may have other readers too.
    """
    found: list[Region] = []
    ancestry: dict[str, dict[int, gs.Node]] = {tensor.name: {}}
    reached = [tensor]
    for source in reached:
        for node in source.outputs[:MOST_NODES]:
            operands = [t.name for t in variables(node.inputs)]
            if len(ancestry) > MOST_NODES or node.outputs[0].name in ancestry:
                continue
            if not (all(name in ancestry for name in operands) and admits(node)):
                continue
            nodes = {key: n for name in operands for key, n in ancestry[name].items()}
            ancestry[node.outputs[0].name] = nodes = nodes | {id(node): node}
            reached.append(node.outputs[0])
            region = Region(tensor, tuple(nodes.values()))
            inner, inside = (n.outputs[0] for n in region.nodes[:-1]), _reads(region)
            if all(inside[t.name] == len(t.outputs) and not is_output(t) for t in inner):
                found.append(region)
    return sorted(found, key=lambda region: -len(region.nodes))


def region_function(graph: gs.Graph, region: Region) -> Callable[[Array], Array]:
    """The region as onnxruntime computes it, on float32 arrays of any shape."""
    builder = Builder(graph.import_domains)
    for node in region.nodes:
        builder.copy(node)
    source, result = region.input.name, region.output.name
    program = builder.finish([tensor_info(source, np.float32)], [result])
    session = Session(program, threads=1, plain=True)
    return lambda values: session.run({source: np.asarray(values, np.float32)})[result]


def tabulate(graph: gs.Graph, region: Region, points: Array) -> Array:
    """An element-wise region's value at each of the points."""
    return region_function(graph, region)(np.ravel(points)).reshape(np.shape(points))


def _reads(region: Region) -> Counter[str]:
    return Counter(tensor.name for node in region.nodes for tensor in node.inputs)
