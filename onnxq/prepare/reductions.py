"""A spelled-out LayerNorm, Softmax or global pool as the single op."""

import math

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import Editor, rank, rewrite
from onnxq.graph.interface import Array
from onnxq.prepare.opset import LAYER_NORM_OPSET, raise_opset
from onnxq.prepare.regions import Rowwise, clear_region, keeps_axes, reduced_axes, rowwise_regions

_MEANS = ("ReduceMean", "ReduceSum", "GlobalAveragePool")
_SPREADS = (1e3, 30, 1, 1, 1e-2, 1e-4, 1e-6)  # the small ones bring out epsilon


def fuse_layer_norms(graph: gs.Graph) -> bool:
    """Raises the opset to 17 where there is one."""
    if changed := rewrite(graph, _fuse):
        raise_opset(graph, LAYER_NORM_OPSET)
    return changed


def _fuse(editor: Editor, node: gs.Node) -> bool:
    for rows in rowwise_regions(editor, node) if node.op in _MEANS else ():
        if _could_be_norm(rows) and (found := _parameters(editor.root, rows)):
            gain, bias, epsilon = found
            output = clear_region(editor, rows.region)
            source = rows.region.input
            editor.add("LayerNormalization", source, gain, bias, out=output, epsilon=epsilon)
            return True
    return False


def _could_be_norm(rows: Rowwise) -> bool:
    width, ops = rows.region.input.shape[-1], rows.region.ops
    if rows.axis != -1 or not isinstance(width, int) or width < 3:
        return False
    per_column = all(values.size == math.prod(values.shape[-1:]) for values in rows.constants)
    return per_column and sum(op.startswith(("Reduce", "Global")) for op in ops) == 2


def _parameters(graph: gs.Graph, rows: Rowwise) -> tuple[Array, Array, float] | None:
    """The gain, bias and epsilon that give the region's values, if there are any."""
    width, random = rows.shape[-1], np.random.default_rng(0)
    trials = np.stack([random.normal(s / 2, s, rows.shape) for s in (0, *_SPREADS)], dtype="f4")
    if (results := rows.run(graph, trials)) is None:
        return None
    inputs, results = (values.reshape(-1, width).astype(np.float64) for values in (trials, results))
    bias = results[0]  # of a row of zeros
    centred = inputs - inputs.mean(1, keepdims=True)
    variance = np.mean(centred**2, 1, keepdims=True)
    for epsilon in sorted({v.item() for v in rows.constants if v.size == 1 and 0 < v.item() < 1}):
        normal = centred / np.sqrt(variance + epsilon)
        gain = np.sum((results - bias) * normal, 0) / np.sum(normal**2, 0)
        if (
            np.abs(results - normal * gain - bias) <= 1e-4 * np.abs(gain) + 1e-6 * np.abs(bias)
        ).all():
            return gain.astype(np.float32), bias.astype(np.float32), epsilon
    return None


# The middle and half the width of each trial's logits. exp overflows at 88.
_TRIALS = ((0, 1), (0, 8), (-60, 4), (60, 4))


def fuse_softmaxes(graph: gs.Graph) -> bool:
    return rewrite(graph, _fuse_softmax)


def _fuse_softmax(editor: Editor, node: gs.Node) -> bool:
    for rows in rowwise_regions(editor, node) if node.op in ("ReduceMax", "Exp") else ():
        if _is_softmax(editor.root, rows):
            output = clear_region(editor, rows.region)
            editor.add("Softmax", rows.region.input, out=output, axis=rows.axis)
            return True
    return False


def _is_softmax(graph: gs.Graph, rows: Rowwise) -> bool:
    if "Exp" not in rows.region.ops or any(values.size != 1 for values in rows.constants):
        return False
    noise = np.random.default_rng(0).uniform(-1, 1, rows.shape)
    trials = np.stack([middle + width * noise for middle, width in _TRIALS]).astype(np.float32)
    powers = np.exp(trials - trials.max(rows.axis, keepdims=True))
    expected = powers / powers.sum(rows.axis, keepdims=True)
    results = rows.run(graph, trials)
    return results is not None and np.allclose(results, expected, rtol=5e-5, atol=1e-12)


def means_as_pools(graph: gs.Graph) -> bool:
    return rewrite(graph, _replace)


def _replace(editor: Editor, node: gs.Node) -> bool:
    if node.op != "ReduceMean":
        return False
    source, axes = node.inputs[0], rank(node.inputs[0]) or 0
    if not 3 <= axes <= 5 or source.dtype != np.float32:
        return False
    if reduced_axes(node) != list(range(2 - axes, 0)) or (axes == 3 and _normalizes(node)):
        return False
    if not keeps_axes(node):
        editor.follow(node, "Flatten")
    editor.add("GlobalAveragePool", source, out=node.outputs[0])
    return True


def _normalizes(mean: gs.Node) -> bool:
    """Whether it is a norm's mean or variance, which goes to arithmetic rather than to a layer."""
    arithmetic = ("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Max", "Clip")
    return any(reader.op in arithmetic for reader in mean.outputs[0].outputs)
