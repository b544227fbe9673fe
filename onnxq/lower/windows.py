"""Each Resize, AveragePool and Pad in a form that the compilers of NPUs get right.

Their kernels find their positions from the sizes alone, as TFLite's do. Where a node reads others,
by its rounding, its padding or a scale that leaves a remainder, QNN is wrong with no warning.
Such a node is spelled out in Gathers.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial, reduce

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.backends.integer.network import NotInteger, TracedModel
from onnxq.backends.integer.operations import blends, resize_taps
from onnxq.graph.builder import value_info
from onnxq.graph.interface import Array, port_spec
from onnxq.graph.windows import (
    is_same,
    pad_amounts,
    pool_counts,
    reads_as_kernel,
    window_attributes,
    windows_of,
)
from onnxq.lower.lowering import Lowering

_MODE = "coordinate_transformation_mode"
_FLOORED = {_MODE: "asymmetric", "nearest_mode": "floor"}


def simplify_windows(work: Lowering) -> bool:
    rules, kept = {"AveragePool": _pool, "Pad": _pad, "Resize": _resize}, work.scheme.float_nodes
    nodes = [node for node in work.graph.nodes if node.op in rules and node.name not in kept]
    if not nodes or work.graph is not work.lowered.graph:  # in a body, sizes may change
        return False
    feed = {tensor.name: port_spec(value_info(tensor)).ones() for tensor in work.graph.inputs}
    traced, changed = TracedModel(work.graph, feed, None), False
    for node in nodes:
        with suppress(NotInteger):  # its sizes depend on the input
            changed |= rules[node.op](work, traced, node)
    return changed


def _resize(work: Lowering, traced: TracedModel, node: gs.Node) -> bool:
    x, shape, made = node.inputs[0], traced.shape(node.inputs[0]), traced.shape(node.outputs[0])
    taps = {axis: (at, weights) for axis, at, weights in resize_taps(traced, node)}
    mode = node.attrs.get(_MODE, "half_pixel")
    agrees = partial(reads_as_kernel, taps, shape, node.attrs.get("mode", "nearest"))
    if blends(node):
        if agrees(aligned=mode == "align_corners", centred="half_pixel" in mode):
            return False
    elif agrees(aligned=False, centred=False):
        if _FLOORED.items() <= node.attrs.items():
            return False
        if not np.remainder(made, shape).any():
            scales = np.divide(made, shape, dtype=np.float32)
            work.add("Resize", x, gs.Variable.empty(), scales, out=work.detach(node), **_FLOORED)
            return True
    _spell_out(work, node, len(shape), taps)
    return True


def _pool(work: Lowering, traced: TracedModel, node: gs.Node) -> bool:
    shape, attrs = traced.shape(node.inputs[0]), node.attrs
    windows = windows_of(attrs, shape[2:], traced.shape(node.outputs[0])[2:])
    counts = pool_counts(attrs, windows)
    whole = all((own == w.taps).all() for own, w in zip(counts, windows, strict=True))
    counts_padding = attrs.get("count_include_pad") and any(attrs.get("pads", ()))
    if whole or (all(w.after <= 0 or is_same([w]) for w in windows) and not counts_padding):
        if not attrs.pop("ceil_mode", 0):
            return False
        attrs.pop("auto_pad", None)
        attrs.update(pads=window_attributes(windows)["pads"], count_include_pad=int(whole))
        return True
    taps = {}
    for axis, (window, own) in enumerate(zip(windows, counts, strict=True), start=2):
        at = window.positions.T.clip(0, window.size - 1)
        taps[axis] = at, (at == window.positions.T) / own[:, None]
    _spell_out(work, node, len(shape), taps)
    return True


def _pad(work: Lowering, traced: TracedModel, node: gs.Node) -> bool:
    """QNN keeps its input's range, whatever the fill. So that is added to a border of zeros."""
    pads, fill, axes = (traced.setting(node, index) for index in (1, 2, 3))
    if node.attrs.get("mode", "constant") != "constant" or pads is None or fill is None:
        return False
    if fill.dtype != np.float32 or not 0 < abs(fill.item()) < np.inf:
        return False
    made = traced.shape(node.outputs[0])
    amounts = pad_amounts(len(made), pads, axes).clip(0)
    inside = np.zeros(np.where(amounts.any(0), made - amounts.sum(0), 1), np.float32)
    work.set_operand(node, 2, 0.0)
    work.follow(node, "Add", np.pad(inside, amounts.T, constant_values=fill.item()))
    return True


def _spell_out(
    work: Lowering, node: gs.Node, rank: int, taps: Mapping[int, tuple[Array, Array]]
) -> None:
    """Along each axis in turn, output o is Σ input[indices[o]] × weights[o]."""
    x = node.inputs[0]
    for axis, (indices, weights) in taps.items():
        count = np.count_nonzero(weights, 1).max()
        used = np.argsort(weights == 0, 1, kind="stable")[:, :count]
        rows, factors = (np.take_along_axis(table, used, 1).T for table in (indices, weights))
        terms = [work.add("Gather", x, row.astype(np.int64), axis=axis) for row in rows]
        if not np.allclose(factors, 1):
            factors = factors.astype(np.float32).reshape(count, -1, *[1] * (rank - axis - 1))
            terms = list(map(partial(work.add, "Mul"), terms, factors))
        x = reduce(partial(work.add, "Add"), terms)
    work.redirect(work.detach(node), x)
