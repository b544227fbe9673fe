"""Groups of nodes that together are one function of one tensor, by element or by row."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.builder import Builder, tensor_info
from onnxq.graph.edit import Editor, constant, operand, rank, variables
from onnxq.graph.interface import Array
from onnxq.graph.ops import op_of
from onnxq.runtime.session import RuntimeFailure, Session


def reduced_axes(node: gs.Node) -> list[int] | None:
    """The axes, sorted, counted from the end wherever the input's rank is known."""
    given = constant(operand(node, 1))
    axes = node.attrs.get("axes") if given is None else given.tolist()
    if not isinstance(axes, list) or not axes or not all(type(axis) is int for axis in axes):
        return None
    count = rank(node.inputs[0])
    if count is None:
        return sorted(axes)
    if not all(-count <= axis < count for axis in axes):
        return None
    return sorted({axis % count - count for axis in axes})


def set_reduced_axes(editor: Editor, node: gs.Node, axes: list[int]) -> None:
    if "axes" in node.attrs:
        node.attrs["axes"] = axes
    else:
        editor.set_operand(node, 1, np.array(axes, np.int64))


def keeps_axes(node: gs.Node) -> bool:
    return bool(node.attrs.get("keepdims", 1))


# More than any spelled-out op has. It keeps a search from each tensor linear in the graph.
_MOST_NODES = 32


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


def elementwise_region(tensor: gs.Tensor, is_output: Callable[[gs.Tensor], bool]) -> Region | None:
    """The largest group of element-wise nodes with scalar constants that alone reads `tensor`."""
    if is_output(tensor):
        return None
    found = regions_from(tensor, is_output, partial(is_scalar_function, axes=rank(tensor)))
    return next((r for r in found if _reads(r.nodes)[tensor.name] == len(tensor.outputs)), None)


def is_scalar_function(node: gs.Node, axes: int | None) -> bool:
    """Whether the node is element-wise, and its constants are scalars that add no axis."""
    given = (values for tensor in node.inputs if (values := constant(tensor)) is not None)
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
        for node in source.outputs[:_MOST_NODES]:
            operands = [t.name for t in variables(node.inputs)]
            if len(ancestry) > _MOST_NODES or node.outputs[0].name in ancestry:
                continue
            if not (all(name in ancestry for name in operands) and admits(node)):
                continue
            nodes = {key: n for name in operands for key, n in ancestry[name].items()}
            ancestry[node.outputs[0].name] = nodes = nodes | {id(node): node}
            reached.append(node.outputs[0])
            if _is_closed(region := Region(tensor, tuple(nodes.values())), is_output):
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


def clear_region(editor: Editor, region: Region) -> gs.Tensor:
    """Remove the region's nodes, and return its output for a new node to make."""
    output = region.output
    for node in region.nodes:
        editor.detach(node)
    return output


def _is_closed(region: Region, is_output: Callable[[gs.Tensor], bool]) -> bool:
    inside = _reads(region.nodes)
    inner = (node.outputs[0] for node in region.nodes[:-1])
    return all(inside[t.name] == len(t.outputs) and not is_output(t) for t in inner)


def _reads(nodes: tuple[gs.Node, ...]) -> Counter[str]:
    return Counter(tensor.name for node in nodes for tensor in node.inputs)


_SHAPED = {"Reshape", "Expand"}  # their constants fix the input's shape
_LARGEST_TRIAL = 2**22  # values
_ANY_LENGTH = 13


@dataclass(frozen=True)
class Rowwise:
    region: Region
    axis: int  # counted from the end
    shape: tuple[int, ...]  # of an input to try it on

    @property
    def constants(self) -> list[Array]:
        given = (constant(tensor) for node in self.region.nodes for tensor in node.inputs)
        return [values for values in given if values is not None and values.dtype == np.float32]

    def run(self, graph: gs.Graph, trials: Array) -> Array | None:
        """The result for each trial. None unless each has the shape of its input."""
        try:
            results = list(map(region_function(graph, self.region), trials))
        except RuntimeFailure:
            return None
        same = all(values.shape == self.shape for values in results)
        return np.stack(results) if same else None


def rowwise_regions(editor: Editor, node: gs.Node) -> Iterator[Rowwise]:
    """The regions that start at the node's input and hold the node, largest first."""
    source = node.inputs[0]
    if source.dtype != np.float32 or not source.shape or not variables([source]):
        return
    for region in regions_from(source, editor.escapes, _is_rowwise):
        reduced = [_reduced(inner) for inner in region.nodes if _reduces(inner)]
        axes = reduced[0] if reduced else None
        if node not in region.nodes or axes is None or any(other != axes for other in reduced):
            continue
        if len(axes) == 1 and -len(source.shape) <= axes[0] < 0:
            shape = _trial_shape(region, axes[0])
            if 0 < math.prod(shape) <= _LARGEST_TRIAL:
                yield Rowwise(region, axes[0], shape)


def _is_rowwise(node: gs.Node) -> bool:
    moves = node.op in (*_SHAPED, "Unsqueeze") and not variables(node.inputs[1:])
    return op_of(node).elementwise or _reduces(node) or moves


def _reduces(node: gs.Node) -> bool:
    return op_of(node).reduces or node.op == "GlobalAveragePool"


def _reduced(node: gs.Node) -> list[int] | None:
    if node.op == "GlobalAveragePool":
        return list(range(2 - (rank(node.inputs[0]) or 0), 0))
    return reduced_axes(node)


def _trial_shape(region: Region, axis: int) -> tuple[int, ...]:
    """The input's shape with its other axes cut short, and unequal so that a mix-up shows."""
    declared = region.input.shape
    shape = [2 + index % 2 for index in range(len(declared))]
    shape[axis] = _ANY_LENGTH
    for index, size in enumerate(declared):
        if isinstance(size, int):
            exact = index == axis % len(shape) or _SHAPED.intersection(region.ops)
            shape[index] = size if exact else min(size, shape[index])
    return tuple(shape)
