"""Moving Transposes out of the way, as in models that were exported channels-last.

A zone is a connected group of nodes that work in any order of axes. It is switched to the other
side of a neighbouring Transpose where that leaves fewer Transposes, or brings it next to a layer.
"""

from collections.abc import Iterable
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
from onnxq.prepare.regions import TiedGroup, tied_group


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


def push_transposes(graph: gs.Graph) -> bool:
    seen: set[tuple[str, tuple[int, ...]]] = set()
    scope_of = {node.name: scope for scope in all_graphs(graph) for node in scope.nodes}

    def ties(scope: gs.Graph, perm: list[int], node: gs.Node) -> list[gs.Tensor]:
        if scope_of.get(node.name) is not scope or not _can_switch(node, perm):
            return []
        drops_axes = op_of(node).reduces and not keeps_axes(node)
        return variables(_data(node) + ([] if drops_axes else list(node.outputs)))

    def push(editor: Editor, node: gs.Node) -> bool:
        if (perm := permutation(node)) is None:
            return False
        for start, order in ((node.outputs[0], perm), (node.inputs[0], np.argsort(perm).tolist())):
            if (start.name, tuple(order)) in seen or not variables([start]):
                continue
            zone = tied_group(start, partial(ties, editor.graph, order))
            seen.update((name, tuple(order)) for name in zone.tensors)
            saved = sum(_saving(editor, zone, order, tensor) for tensor in zone.tensors.values())
            if zone.inner and (saved > 0 or (saved == 0 and _joins_a_layer(zone, node))):
                _switch(editor, zone, order)
                for name in zone.inner:  # once is enough, until the new Transposes are merged
                    del scope_of[name]
                return True
        return False

    if changed := rewrite(graph, push, ("Transpose",)):
        merge_transposes(graph)
    return changed


def _is_pointwise(node: gs.Node) -> bool:
    op = op_of(node)
    return op.elementwise or op.copies or op.rounds or node.op == "Where"


def _data(node: gs.Node) -> list[gs.Tensor]:
    """The inputs whose axes matter. A scalar has none."""
    if _is_pointwise(node):
        return [t for t in node.inputs if t.name and rank(t) != 0]
    return list(node.inputs) if node.op == "Concat" else node.inputs[:1]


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


def _joins_a_layer(zone: TiedGroup, seed: gs.Node) -> bool:
    """At no cost, a zone joins the layer before it, or else the layer after it."""

    def has_product(nodes: Iterable[gs.Node]) -> bool:
        return any(op_of(node).product and layers_of(node) for node in nodes)

    if seed.outputs[0].name in zone.tensors:
        return has_product(seed.inputs[0].inputs)
    return has_product(seed.outputs[0].outputs) and not has_product(zone.makers.values())


def _saving(editor: Editor, zone: TiedGroup, perm: list[int], tensor: gs.Tensor) -> int:
    """How many Transposes at this tensor the switch removes, less those that it adds."""
    if keeps_order(tensor.shape, inverse := np.argsort(perm).tolist()):
        return 0
    outside = [n for n in tensor.outputs if n.name not in zone.inner and n.op != "Shape"]
    others = [permutation(node) for node in outside]
    stays, undone = editor.escapes(tensor) or None in others, inverse in others
    if any(maker.name in zone.inner for maker in tensor.inputs):
        return undone - stays
    made = permutation(producer(tensor))
    removed = made is not None and not stays
    added = made != perm and not undone
    return removed - added


def _switch(editor: Editor, zone: TiedGroup, perm: list[int]) -> None:
    """Each tensor is now `transpose(t, perm)`, and becomes `t`."""
    inverse = np.argsort(perm).tolist()
    inner = {tensor.name for node in zone.inner.values() for tensor in node.outputs}
    switched = {name: editor.variable() for name in zone.tensors}
    for node in zone.inner.values():
        _switch_settings(editor, node, perm)
        data = {tensor.name for tensor in _data(node)}
        for slot, tensor in enumerate(node.inputs):
            values = constant(tensor)
            if tensor.name in data and values is None:
                node.inputs[slot] = switched[tensor.name]
            elif tensor.name in data and values is not None and values.size != 1:
                editor.set_operand(node, slot, np.array(values, ndmin=len(perm)).transpose(inverse))
        node.outputs = [switched.get(tensor.name, tensor) for tensor in node.outputs]
    for name, tensor in zone.tensors.items():
        if name in inner:
            editor.add("Transpose", switched[name], out=tensor, perm=perm)
        else:
            editor.add("Transpose", tensor, out=switched[name], perm=inverse)


def _switch_settings(editor: Editor, node: gs.Node, perm: list[int]) -> None:
    """Axis `a` of a tensor is axis `perm[a]` of its switched form."""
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
        editor.set_operand(node, 1, widths[:, np.argsort(perm)].ravel())
