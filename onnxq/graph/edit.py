"""Queries and edits on a loaded graph.

A loaded graph differs from its file in four ways. Tensor and node names are unique across all
bodies. An op outside the standard domain is called `domain.Op`, so that no pass mistakes it for a
standard one. A MatMul may carry its bias as a third input, which is written as an Add. And once
it is prepared, any quantizers that the file had are in the forms of `trained`.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import wraps
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.interface import Array
from onnxq.graph.ops import Kernel, op_of
from onnxq.graph.paging import paged

# A constant's values. A Python float is stored as float32, and integers as int64.
Values = Array | float | list[int]
Pass = Callable[[gs.Graph], bool]  # edits the graph, and returns whether it changed anything


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: Counter[str] = Counter()

    def claim(self, name: str) -> str:
        """The name itself if it is free, else a fresh one like it."""
        if name in self._taken:
            return self.fresh(f"{name}_")
        self._taken.add(name)
        return name

    def fresh(self, stem: str) -> str:
        while (name := f"{stem}{self._counts[stem]}") in self._taken:
            self._counts[stem] += 1
        self._taken.add(name)
        return name


class Node(gs.Node):  # type: ignore[misc]
    """Equal only to itself. gs compares nodes field by field, each time that one is unwired."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__


def bodies(node: gs.Node) -> list[gs.Graph]:
    """`node.subgraphs()` without the import that it runs on each call."""
    return [value for value in node.attrs.values() if isinstance(value, gs.Graph)]


def all_graphs(graph: gs.Graph) -> Iterator[gs.Graph]:
    """The graph, and every If, Loop and Scan body inside it."""
    yield graph
    for node in (node for node in graph.nodes if node.attrs):
        for body in bodies(node):
            yield from all_graphs(body)


def all_nodes(graph: gs.Graph) -> Iterator[gs.Node]:
    for scope in all_graphs(graph):
        yield from scope.nodes


def all_tensors(graph: gs.Graph) -> list[gs.Tensor]:
    """Every named tensor, once, those inside bodies too."""
    holders = [*all_nodes(graph), *all_graphs(graph)]
    return list({t.name: t for h in holders for t in h.inputs + h.outputs if t.name}.values())


def nodes_inside(node: gs.Node) -> list[gs.Node]:
    """The nodes of the node's bodies, at every depth."""
    return [inner for body in bodies(node) for inner in all_nodes(body)]


def operand(node: gs.Node, index: int) -> gs.Tensor | None:
    """The node's input at `index`, or None where it is omitted."""
    return node.inputs[index] if index < len(node.inputs) and node.inputs[index].name else None


def constant(tensor: gs.Tensor | None) -> Array | None:
    """The tensor's values, or None unless it is a constant. Never write into them."""
    return tensor.values if isinstance(tensor, gs.Constant) else None


def producer(tensor: gs.Tensor) -> gs.Node | None:
    return tensor.inputs[0] if tensor.inputs else None


def readers(tensor: gs.Tensor) -> list[gs.Node]:
    """The nodes that read the tensor, each once, those inside bodies too."""
    return list({id(node): node for node in tensor.outputs}.values())


def value_readers(tensor: gs.Tensor) -> list[gs.Node]:
    """The readers that need more than the tensor's shape."""
    return [node for node in readers(tensor) if not op_of(node).shape_only]


def reads(node: gs.Node) -> list[gs.Tensor]:
    """Everything that the node needs: its inputs, and what its bodies take from outside."""
    found = {tensor.name: tensor for tensor in node.inputs if tensor.name}
    found |= {tensor.name: tensor for body in bodies(node) for tensor in outer_reads(body)}
    return list(found.values())


def outer_reads(body: gs.Graph) -> list[gs.Tensor]:
    """What a body takes from the graphs around it."""
    own = {t.name for t in body.inputs} | {t.name for n in body.nodes for t in n.outputs}
    used = [tensor for inner in body.nodes for tensor in reads(inner)] + body.outputs
    return list({tensor.name: tensor for tensor in used if tensor.name not in own}.values())


def variables(tensors: Iterable[gs.Tensor]) -> list[gs.Variable]:
    """The tensors that are computed at run time."""
    return [tensor for tensor in tensors if tensor.name and not isinstance(tensor, gs.Constant)]


def constants(tensors: Iterable[gs.Tensor]) -> list[Array]:
    """The values of those tensors that are constants."""
    return [tensor.values for tensor in tensors if isinstance(tensor, gs.Constant)]


def downstream(
    graph: gs.Graph, starts: Iterable[gs.Tensor], stops: Collection[str] = ()
) -> set[str]:
    """`starts` and the tensors whose values depend on them, but not through the nodes `stops`."""
    found = {tensor.name for tensor in starts}
    for node in graph.nodes:
        passes = node.name not in stops and not op_of(node).shape_only
        if passes and any(tensor.name in found for tensor in reads(node)):
            found.update(tensor.name for tensor in variables(node.outputs))
    return found


def nodes_after(node: gs.Node) -> Iterator[gs.Node]:
    """The nodes that depend on the values of its results, nearest first."""
    found, seen = [node], {id(node)}
    for earlier in found:
        for reader in (n for tensor in earlier.outputs for n in value_readers(tensor)):
            if id(reader) not in seen:
                seen.add(id(reader))
                found.append(reader)
                yield reader


def upstream(
    graph: gs.Graph,
    ends: Iterable[str],
    stops: Callable[[gs.Tensor], bool] = lambda _: False,
    needs: Callable[[gs.Node], Iterable[gs.Tensor]] = reads,
) -> list[gs.Node]:
    """The nodes that lead to the values of `ends`, in the order that they run."""
    needed, found = set(ends), []
    for node in reversed(graph.nodes):
        asked = (tensor.name in needed and not stops(tensor) for tensor in node.outputs)
        if not op_of(node).shape_only and any(asked):
            needed.update(tensor.name for tensor in needs(node))
            found.append(node)
    return found[::-1]


def rank(tensor: gs.Tensor) -> int | None:
    return None if tensor.shape is None else len(tensor.shape)


def permutation(node: gs.Node | None) -> list[int] | None:
    """The order of a Transpose's axes. None for any other node."""
    if node is None or node.op != "Transpose":
        return None
    axes = rank(node.inputs[0])
    perm = node.attrs.get("perm", list(range(axes or 0))[::-1])
    valid = isinstance(perm, list) and perm and sorted(perm) == list(range(axes or len(perm)))
    return perm if valid else None


def clamp_bounds(node: gs.Node) -> tuple[float, float] | None:
    """The constant bounds of a Relu, a Clip or a trained quantizer."""
    if node.op == "Relu":
        return 0.0, np.inf
    if op_of(node).kernel is not Kernel.CLAMPS or variables(node.inputs[1:]):
        return None
    low, high = (constant(operand(node, index)) for index in (1, 2))
    return -np.inf if low is None else low.item(), np.inf if high is None else high.item()


def norm_operands(node: gs.Node) -> list[gs.Tensor]:
    """A normalization's gain, and its offset if it has one."""
    found = (operand(node, slot) for slot in op_of(node).gain_and_offset)
    return [tensor for tensor in found if tensor is not None]


def pads_with_zeros(node: gs.Node) -> bool:
    """Whether a Pad brings in no value of its own but zero."""
    fill = operand(node, 2)
    return fill is None or (constant(fill) is not None and not fill.values.any())


def pad_widths(pad: gs.Node) -> Array | None:
    """A Pad's constant widths as [before or after, axis], if it lists every axis."""
    widths = constant(operand(pad, 1))
    if widths is None or widths.dtype != np.int64 or operand(pad, 3) is not None:
        return None
    axes = rank(pad.inputs[0]) or widths.size // 2
    return widths.reshape(2, axes) if widths.shape == (2 * axes,) else None


def reduced_axes(node: gs.Node) -> list[int] | None:
    """The axes, sorted, counted from the end wherever the input's rank is known."""
    count, given = rank(node.inputs[0]), constant(operand(node, 1))
    if node.op == "GlobalAveragePool":
        return list(range(2 - (count or 0), 0))
    axes = node.attrs.get("axes") if given is None else given.tolist()
    if not isinstance(axes, list) or not axes or not all(type(axis) is int for axis in axes):
        return None
    if count is None:
        return sorted(axes)
    if not all(-count <= axis < count for axis in axes):
        return None
    return sorted({axis % count - count for axis in axes})


def keeps_axes(reduction: gs.Node) -> bool:
    return bool(reduction.attrs.get("keepdims", 1))


def tidy(graph: gs.Graph) -> None:
    """Drop the nodes that no output needs, and put each node after those that it reads.

    onnx-graphsurgeon's own sort recurses once per layer, and loses the model's order.
    """
    for scope in reversed(list(all_graphs(graph))):
        makers = {t.name: node for node in scope.nodes for t in node.outputs if t.name}
        needed = {id(node) for node in _after_their_inputs(scope.outputs, makers)}
        wanted = [t for node in scope.nodes if id(node) in needed for t in node.outputs]
        ordered = _after_their_inputs(wanted, makers)
        for node in scope.nodes:
            if id(node) not in needed:
                for inner in [node, *nodes_inside(node)]:
                    inner.inputs.clear()
                    inner.outputs.clear()
        scope.nodes = ordered


def _after_their_inputs(tensors: list[gs.Tensor], makers: dict[str, gs.Node]) -> list[gs.Node]:
    ordered: list[gs.Node] = []
    seen: set[int] = set()
    stack: list[tuple[gs.Node | None, Iterator[gs.Tensor]]] = [(None, iter(tensors))]
    while stack:
        node, waiting = stack[-1]
        if (tensor := next(waiting, None)) is None:
            stack.pop()
            if node is not None:
                ordered.append(node)
        elif (maker := makers.get(tensor.name)) is not None and id(maker) not in seen:
            seen.add(id(maker))
            stack.append((maker, iter(reads(maker))))
    return ordered


class Editor:
    """Adds nodes and constants to one scope of a graph, under fresh names. Call `tidy` after."""

    def __init__(self, graph: gs.Graph) -> None:
        self.root = self.graph = graph
        nodes = list(all_nodes(graph))
        self.names = Names(item.name for item in [*nodes, *all_tensors(graph)])
        self._outputs = {t.name for scope in all_graphs(graph) for t in scope.outputs}
        self._captured = {
            tensor.name for node in nodes if bodies(node) for tensor in variables(reads(node))
        }

    def nodes(self) -> Iterator[gs.Node]:
        """Every node that is still wired in. New nodes go to the scope of the last one yielded."""
        for scope in list(all_graphs(self.root)):
            self.graph = scope
            yield from (node for node in list(scope.nodes) if node.outputs)
        self.graph = self.root

    def is_output(self, tensor: gs.Tensor) -> bool:
        """Whether the graph or a body returns the tensor."""
        return tensor.name in self._outputs

    def is_used(self, tensor: gs.Tensor) -> bool:
        return bool(tensor.outputs) or self.is_output(tensor)

    def escapes(self, tensor: gs.Tensor) -> bool:
        """Whether the tensor leaves its scope: it is returned, or goes into a body."""
        return self.is_output(tensor) or tensor.name in self._captured

    def sole_reader(self, tensor: gs.Tensor) -> gs.Node | None:
        """The only node that sees the tensor, if there is just one and it is in the same scope."""
        found = tensor.outputs
        alone = found and not self.escapes(tensor) and all(node is found[0] for node in found)
        return found[0] if alone else None

    def constant(self, values: Values) -> gs.Constant:
        array = np.asarray(values, np.float32 if type(values) is float else None)
        return gs.Constant(self.names.fresh("c"), paged(array))

    def variable(self) -> gs.Variable:
        return gs.Variable(self.names.fresh("t"))

    def add(
        self, op: str, *inputs: gs.Tensor | Values, out: gs.Tensor | None = None, **attrs: Any
    ) -> gs.Variable:
        """Add a node and return its output. With `out`, it takes over from that tensor's maker."""
        operands = [x if isinstance(x, gs.Tensor) else self.constant(x) for x in inputs]
        output = self.variable() if out is None else out
        if (old := producer(output)) is not None:
            self.detach(old)
        self.graph.nodes.append(Node(op, self.names.fresh(op), attrs, operands, [output]))
        return output

    def follow(self, node: gs.Node, op: str, *inputs: gs.Tensor | Values, **attrs: Any) -> None:
        """Put a new node between `node` and its output."""
        output, node.outputs[0] = node.outputs[0], self.variable()
        self.add(op, node.outputs[0], *inputs, out=output, **attrs)

    def set_operand(self, node: gs.Node, index: int, values: Values) -> None:
        """Give the node a constant of its own, so that other readers keep the old one."""
        while len(node.inputs) <= index:
            node.inputs.append(gs.Variable.empty())
        node.inputs[index] = self.constant(values)

    def detach(self, *nodes: gs.Node) -> gs.Tensor:
        """Take the nodes out, and return the last one's output for another node to make."""
        output = nodes[-1].outputs[0]
        for node in nodes:
            node.inputs.clear()
            node.outputs.clear()
        return output

    def redirect(self, old: gs.Tensor, new: gs.Tensor) -> None:
        """Make every reader of `old` read `new`. A returned tensor keeps its name."""
        if old.name in self._captured:
            self._captured.add(new.name)
        for reader in readers(old):
            reader.inputs = [new if tensor is old else tensor for tensor in reader.inputs]
        if self.is_output(old):
            self.add("Identity", new, out=old)


Rule = Callable[[Editor, gs.Node], bool]  # edits the graph at a node, and returns whether it did


def rewrite(graph: gs.Graph, rule: Rule, ops: Collection[str] = ()) -> bool:
    """Try a rule on each node of these ops, or else on every node, in the order that they run."""
    if ops and not any(node.op in ops for node in all_nodes(graph)):
        return False
    editor = Editor(graph)
    if changed := sum(rule(editor, n) for n in editor.nodes() if not ops or n.op in ops) > 0:
        tidy(graph)
    return changed


def node_pass(*ops: str) -> Callable[[Rule], Pass]:
    """Turns a rule into the pass that rewrites a graph with it."""
    return lambda rule: wraps(rule)(lambda graph: rewrite(graph, rule, ops))
