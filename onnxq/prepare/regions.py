"""Groups of nodes that are one function of a tensor, such as an affine one, or change together."""

from collections import Counter
from collections.abc import Callable, Set
from dataclasses import dataclass, field, replace
from itertools import zip_longest

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.builder import Builder, tensor_info
from onnxq.graph.edit import Editor, constants, producer, rank, readers, variables
from onnxq.graph.interface import Array
from onnxq.graph.ops import op_of
from onnxq.runtime.session import Session

# More than any spelled-out op has. It keeps a search from each tensor linear in the graph.
_MOST_NODES = 32
_ONE, _ZERO = np.ones(()), np.zeros(())
# Adding this much rounds a float32 to 2^-9. Models round in that way on purpose, and taking such an
# offset away is exact only in the order that the model has.
_ROUNDING_SHIFT = 2.0**14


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
        for node in source.outputs[:_MOST_NODES]:
            operands = [t.name for t in variables(node.inputs)]
            if len(ancestry) > _MOST_NODES or node.outputs[0].name in ancestry:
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


def activation_before(tensor: gs.Tensor) -> Region | None:
    """The largest element-wise function of one tensor that ends in this one."""
    found, source = None, tensor
    for _ in range(_MOST_NODES):
        if (maker := producer(source)) is None or not op_of(maker).elementwise:
            break
        source = next(iter(variables(maker.inputs)), source)
        if (region := elementwise_region(source, set())) and region.output is tensor:
            found = region
    return found


def lowest_value(graph: gs.Graph, tensor: gs.Tensor) -> float:
    """The least that the activation function which makes the tensor can give, if there is one."""
    if (region := activation_before(tensor)) is None:
        return -np.inf
    sizes = np.geomspace(1e-3, 1e9, 2048)
    lowest = tabulate(graph, region, np.concatenate([-sizes, [0], sizes])).min()
    return -np.inf if np.isnan(lowest) else float(lowest)


def tabulate(graph: gs.Graph, region: Region, points: Array) -> Array:
    """An element-wise region's value at each of the points."""
    return region_function(graph, region)(np.ravel(points)).reshape(np.shape(points))


def _reads(region: Region) -> Counter[str]:
    return Counter(tensor.name for node in region.nodes for tensor in node.inputs)


@dataclass(frozen=True)
class Affine(Region):
    """`input × scale + shift`, which `nodes` compute. Both broadcast as in numpy."""

    scale: Array
    shift: Array

    @property
    def scales(self) -> bool:
        return bool((self.scale != 1).any())

    @property
    def shifts(self) -> bool:
        return bool(self.shift.any())

    def then(self, after: "Affine") -> "Affine":
        scale, shift = self.scale * after.scale, self.shift * after.scale + after.shift
        return Affine(self.input, self.nodes + after.nodes, scale, shift)

    def may_grow(self, values: Array) -> bool:
        """Whether broadcasting against this constant can change the input's shape."""
        own = self.input.shape or ()
        pairs = zip(values.shape[::-1], own[::-1], strict=False)
        return values.ndim > len(own) or any(size not in (1, other) for size, other in pairs)

    def along(self, axis: int, channels: int, axes: int | None) -> "Affine | None":
        """With one scale and shift per channel, if they vary along no other of its `axes`."""
        from_end = axis if axis < 0 else axis - (axes or 0)
        vectors = []
        for values in (self.scale, self.shift):
            on_axis = values.shape[from_end] if values.ndim >= -from_end else 1
            if values.ndim > (axes or 1) or values.size != on_axis or on_axis not in (1, channels):
                return None
            vectors.append(np.broadcast_to(values.ravel(), channels))
        return replace(self, scale=vectors[0], shift=vectors[1])


def affine_of(node: gs.Node | None, axes: int | None = None) -> Affine | None:
    """What the node does, if it is affine. `axes` is its input's rank, where inference lost it."""
    if node is None or not op_of(node).affine:
        return None
    sources, given = variables(node.inputs), constants(node.inputs)
    if len(sources) != 1 or not given or any(v.dtype != np.float32 or not v.size for v in given):
        return None
    first = sources[0] is node.inputs[0]
    values = given[0].astype(np.float64)
    match node.op:
        case "Add":
            terms = _ONE, values
        case "Sub":
            terms = (_ONE, -values) if first else (-_ONE, values)
        case "Mul":
            terms = values, _ZERO
        case "Div" if first and values.all():
            terms = 1 / values, _ZERO
        case "BatchNormalization" if first and not node.attrs.get("training_mode", 0):
            axes = axes or rank(sources[0]) or 0
            if axes < 2 or any(v.shape != (values.size,) for v in given):
                return None
            shape = (-1, *[1] * (axes - 2))
            gain, bias, mean, variance = (v.astype(np.float64).reshape(shape) for v in given)
            scale = gain / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
            terms = scale, bias - mean * scale
        case _:
            return None
    exact = node.op == "BatchNormalization" or not rounds_away(terms[1])
    return Affine(sources[0], (node,), *terms) if exact and fits_float32(*terms) else None


def affine_chain(editor: Editor, node: gs.Node) -> Affine | None:
    """The run of affine nodes that starts at `node`, as far as its constants need not grow."""
    chain = affine_of(node)
    while chain and len(chain.nodes) < _MOST_NODES:
        after = affine_of(editor.sole_reader(chain.output))
        if after is None or not _nested(chain.scale, chain.shift, after.scale, after.shift):
            break
        longer = chain.then(after)
        if rounds_away(longer.shift) or not fits_float32(longer.scale, longer.shift):
            break
        chain = longer
    return chain


def write_affine(editor: Editor, chain: Affine, scale: Array | None, shift: Array | None) -> None:
    """Replace the chain's nodes by a Mul and an Add, either of which may be left out."""
    tensor, output = chain.input, editor.detach(*chain.nodes)
    terms = [(op, v) for op, v in (("Mul", scale), ("Add", shift)) if v is not None]
    for op, values in terms:
        out = output if op == terms[-1][0] else None
        tensor = editor.add(op, tensor, values.astype(np.float32), out=out)
    if not terms:
        editor.redirect(output, tensor)


def _nested(*arrays: Array) -> bool:
    """Whether they all broadcast to the size of the largest."""
    largest = max(arrays, key=lambda values: values.size).shape[::-1]
    return all(
        size in (1, limit)
        for values in arrays
        for size, limit in zip_longest(values.shape[::-1], largest, fillvalue=1)
    )


def rounds_away(shift: Array) -> bool:
    """Whether adding it in float32 may lose digits that matter."""
    return bool((np.abs(shift) >= _ROUNDING_SHIFT).any())


def fits_float32(*arrays: Array) -> bool:
    """False for infinities, NaN and the huge values that stand for a mask."""
    return all(values.min() > -1e30 and values.max() < 1e30 for values in arrays)
