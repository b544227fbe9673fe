"""Moving Transposes out of the way, as in models that were exported channels-last.

A zone is a connected group of nodes that work in any order of axes. It is switched to the other
side of a neighbouring Transpose where that leaves fewer Transposes, or brings it next to a layer.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import (
    Editor,
    all_graphs,
    constant,
    keeps_axes,
    operand,
    pad_widths,
    permutation,
    producer,
    rank,
    reduced_axes,
    rewrite,
    variables,
)
from onnxq.graph.layers import layers_of
from onnxq.graph.ops import op_of
from onnxq.graph.program import Shape
from onnxq.prepare.regions import tied_group


def merge_transposes(graph: gs.Graph) -> bool:
    made: dict[tuple[int, str, tuple[int, ...]], gs.Tensor] = {}

    def merge(editor: Editor, node: gs.Node) -> bool:
        if node.op == "Shape":
            return _shape_of_source(editor, node)
        if (perm := permutation(node)) is None:
            return False
        source, output, earlier = node.inputs[0], node.outputs[0], producer(node.inputs[0])
        first = permutation(earlier)
        if merged := earlier is not None and first is not None and len(first) == len(perm):
            source, perm = earlier.inputs[0], [first[axis] for axis in perm]
            node.inputs[0], node.attrs["perm"] = source, perm
        twin = made.setdefault((id(editor.graph), source.name, tuple(perm)), output)
        if perm != sorted(perm) and twin is output:
            return merged
        editor.detach(node)
        editor.redirect(output, source if perm == sorted(perm) else twin)
        return True

    return rewrite(graph, merge, ("Shape", "Transpose"))


def _shape_of_source(editor: Editor, node: gs.Node) -> bool:
    """Taking a shape should not keep a Transpose alive."""
    maker = producer(node.inputs[0])
    if maker is None or (perm := permutation(maker)) is None:
        return False
    if any(reader.op != "Shape" for reader in node.inputs[0].outputs):
        return False
    picked = np.array(perm[node.attrs.get("start") : node.attrs.get("end")], np.int64)
    editor.add("Gather", editor.add("Shape", maker.inputs[0]), picked, out=node.outputs[0])
    return True


def keeps_order(shape: Shape | None, perm: list[int]) -> bool:
    """Whether a Transpose of this shape leaves every value where it is in memory."""
    if shape is None or len(shape) != len(perm):
        return False
    moved = [axis for axis in perm if shape[axis] != 1]
    return moved == sorted(moved)


@dataclass(frozen=True)
class _Zone:
    """Each tensor is now `transpose(t, perm)`, and would become `t`."""

    perm: list[int]
    tensors: dict[str, gs.Tensor]
    nodes: dict[str, gs.Node]

    @property
    def inverse(self) -> list[int]:
        return np.argsort(self.perm).tolist()

    def is_entry(self, tensor: gs.Tensor) -> bool:
        return not any(maker.name in self.nodes for maker in tensor.inputs)


def push_transposes(graph: gs.Graph) -> bool:
    seen: set[tuple[str, tuple[int, ...]]] = set()
    scope_of = {node.name: scope for scope in all_graphs(graph) for node in scope.nodes}

    def ties(scope: gs.Graph, perm: list[int], node: gs.Node) -> list[gs.Tensor]:
        fits = scope_of.get(node.name) is scope and _can_switch(node, perm)
        return _switched_tensors(node) if fits else []

    def push(editor: Editor, node: gs.Node) -> bool:
        if (perm := permutation(node)) is None:
            return False
        for start, order in ((node.outputs[0], perm), (node.inputs[0], np.argsort(perm).tolist())):
            if (start.name, tuple(order)) in seen or not variables([start]):
                continue
            group = tied_group(start, partial(ties, editor.graph, order))
            zone = _Zone(order, group.tensors, group.inner)
            seen.update((name, tuple(order)) for name in zone.tensors)
            if zone.nodes and _is_worth_it(editor, zone, node):
                _switch(editor, zone)
                for name in zone.nodes:  # once is enough, until the new Transposes are merged
                    del scope_of[name]
                return True
        return False

    if changed := rewrite(graph, push, ("Transpose",)):
        merge_transposes(graph)
    return changed


def _is_pointwise(node: gs.Node) -> bool:
    return op_of(node).elementwise or op_of(node).copies or node.op == "Where"


def _data(node: gs.Node) -> list[gs.Tensor]:
    """The inputs whose axes matter. A scalar has none."""
    if _is_pointwise(node):
        return [t for t in node.inputs if t.name and rank(t) != 0]
    return list(node.inputs) if node.op == "Concat" else node.inputs[:1]


def _switched_tensors(node: gs.Node) -> list[gs.Tensor]:
    drops_axes = op_of(node).reduces and not keeps_axes(node)
    return variables(_data(node) + ([] if drops_axes else list(node.outputs)))


def _can_switch(node: gs.Node, perm: list[int]) -> bool:
    axes = len(perm)
    if op_of(node).reduces:
        if not (reduced := reduced_axes(node)):
            return False
        left = [perm[axis] for axis in range(axes) if axis - axes not in reduced]
        supported = keeps_axes(node) or left == sorted(left)
    elif node.op == "Pad":
        supported = pad_widths(node) is not None
    elif node.op == "Slice":
        listed = constant(operand(node, 3))
        supported = listed is not None and listed.dtype.kind == "i"
    else:
        supported = _is_pointwise(node) or node.op in ("Concat", "Split")
    return supported and all(
        rank(t) == axes or (isinstance(t, gs.Constant) and t.values.ndim < axes)
        for t in _data(node)
    )


def _is_worth_it(editor: Editor, zone: _Zone, seed: gs.Node) -> bool:
    saved = sum(_saving(editor, zone, tensor) for tensor in zone.tensors.values())
    if saved != 0:
        return saved > 0
    # At no cost, a zone joins the layer before it, or else the layer after it.
    if seed.outputs[0].name in zone.tensors:
        return _is_product(producer(seed.inputs[0]))
    entries = [producer(tensor) for tensor in zone.tensors.values() if zone.is_entry(tensor)]
    return any(map(_is_product, seed.outputs[0].outputs)) and not any(map(_is_product, entries))


def _is_product(node: gs.Node | None) -> bool:
    return node is not None and op_of(node).product and bool(layers_of(node))


def _saving(editor: Editor, zone: _Zone, tensor: gs.Tensor) -> int:
    """How many Transposes at this tensor the switch removes, less those that it adds."""
    if keeps_order(tensor.shape, zone.inverse):
        return 0
    outside = [n for n in tensor.outputs if n.name not in zone.nodes and n.op != "Shape"]
    perms = [permutation(node) for node in outside]
    stays, undone = editor.escapes(tensor) or None in perms, zone.inverse in perms
    if not zone.is_entry(tensor):
        return undone - stays
    made = permutation(producer(tensor))
    removed = made is not None and not stays
    added = made != zone.perm and not undone
    return removed - added


def _switch(editor: Editor, zone: _Zone) -> None:
    entries = {name for name, tensor in zone.tensors.items() if zone.is_entry(tensor)}
    switched = {name: editor.variable() for name in zone.tensors}
    for node in zone.nodes.values():
        _switch_settings(editor, node, zone)
        data = {tensor.name for tensor in _data(node)}
        node.inputs = [
            _switched(editor, t, zone, switched) if t.name in data else t for t in node.inputs
        ]
        node.outputs = [switched.get(tensor.name, tensor) for tensor in node.outputs]
    for name, tensor in zone.tensors.items():
        if name in entries:
            editor.add("Transpose", tensor, out=switched[name], perm=zone.inverse)
        else:
            editor.add("Transpose", switched[name], out=tensor, perm=zone.perm)


def _switched(
    editor: Editor, tensor: gs.Tensor, zone: _Zone, switched: dict[str, gs.Tensor]
) -> gs.Tensor:
    if (values := constant(tensor)) is None:
        return switched[tensor.name]
    if values.size == 1:
        return tensor
    return editor.constant(np.array(values, ndmin=len(zone.perm)).transpose(zone.inverse))


def _switch_settings(editor: Editor, node: gs.Node, zone: _Zone) -> None:
    """Axis `a` of a tensor is axis `perm[a]` of its switched form."""
    perm = zone.perm
    if op_of(node).reduces:
        axes = sorted(perm[axis] for axis in reduced_axes(node) or ())
        if "axes" in node.attrs:
            node.attrs["axes"] = axes
        else:
            editor.set_operand(node, 1, axes)
    elif node.op in ("Concat", "Split"):
        node.attrs["axis"] = perm[node.attrs.get("axis", 0) % len(perm)]
    elif node.op == "Slice":
        listed = node.inputs[3].values
        editor.set_operand(node, 3, np.array(perm, listed.dtype)[listed % len(perm)])
    elif node.op == "Pad" and (widths := pad_widths(node)) is not None:
        editor.set_operand(node, 1, widths[:, zone.inverse].ravel())
