"""Spelled-out activations, LayerNorms, Softmaxes and global pools as single ops.

They are known by their values on trial inputs, and not by their spelling.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from scipy.special import erf, expit, softmax

from onnxq.graph.edit import (
    Editor,
    clamp_bounds,
    constant,
    constants,
    keeps_axes,
    node_pass,
    rank,
    reduced_axes,
    variables,
)
from onnxq.graph.interface import Array
from onnxq.graph.ops import op_of
from onnxq.prepare.opset import raise_opset
from onnxq.prepare.regions import (
    Region,
    affine_of,
    is_scalar_function,
    region_function,
    regions_from,
    tabulate,
)
from onnxq.runtime.session import RuntimeFailure

GELU_OPSET = 20
# Dense where activations bend, and then far out, to catch a late clamp.
_FAR = np.geomspace(1e-6, 1e12, 73)
_POINTS = np.concatenate([np.linspace(-8, 8, 321), -_FAR, _FAR]).astype(np.float32)
_TOLERANCE = 3e-5  # the two forms of Gelu differ by 5e-4
_CLAMPS = {"Relu", "Clip", "Max", "Min"}
_SHAPED = {"Reshape", "Expand"}  # their constants fix the input's shape
_LARGEST_TRIAL = 2**22  # values
_ANY_LENGTH = 13
_NORM_TRIALS = (0, 1e3, 30, 1, 1, 1e-2, 1e-4, 1e-6)  # deviations: the small ones bring out epsilon
# The middle and half the width of each trial's logits. exp overflows at 88.
_SOFTMAX_TRIALS = ((0, 1), (0, 8), (-60, 4), (60, 4))
# The ops that `spell_gelu` writes for either form, in the order that a region lists them.
_GELUS = ("Mul Div Erf Add Mul", "Mul Pow Mul Add Mul Tanh Add Mul")


def spell_gelu(
    editor: Editor, source: gs.Tensor, output: gs.Tensor, approximate: str = "none"
) -> None:
    """It ends in a product of two tensors, so that no constant is left to fold into a layer."""
    add = editor.add
    half = add("Mul", source, 0.5)
    if approximate == "tanh":
        cubic = add("Add", source, add("Mul", add("Pow", source, 3.0), 0.044715))
        curve = add("Tanh", add("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        curve = add("Erf", add("Div", source, math.sqrt(2)))
    add("Mul", half, add("Add", curve, 1.0), out=output)


@dataclass(frozen=True)
class _Curve:
    """An activation that has an op of its own."""

    op: str
    function: Callable[[Array], Array]
    made_of: set[str]  # any spelling has one of these
    gated: bool = False  # x × gate(x). These are also known with a factor and an offset after them.
    attrs: dict[str, Any] = field(default_factory=dict)


def _hard_sigmoid(x: Array, alpha: float = 1 / 6) -> Array:
    return np.clip(alpha * x + 0.5, 0, 1)


def _tanh_gelu(x: Array) -> Array:
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


_KNOWN = [
    _Curve("HardSwish", lambda x: x * _hard_sigmoid(x), {*_CLAMPS, "HardSigmoid"}, True),
    _Curve("Gelu", lambda x: x / 2 * (1 + erf(x / math.sqrt(2))), {"Erf"}, True),
    _Curve("Gelu", _tanh_gelu, {"Tanh"}, True, {"approximate": "tanh"}),
    _Curve("HardSigmoid", _hard_sigmoid, _CLAMPS, attrs={"alpha": 1 / 6}),
    _Curve("HardSigmoid", partial(_hard_sigmoid, alpha=0.2), _CLAMPS, attrs={"alpha": 0.2}),
    _Curve("Sigmoid", expit, {"Exp"}),
]


@node_pass()
def fuse_activations(editor: Editor, node: gs.Node) -> bool:
    sources = variables(node.inputs)
    if not sources or sources[0].dtype not in (None, np.float32):
        return False
    admits = partial(is_scalar_function, axes=rank(sources[0]))
    for region in regions_from(sources[0], editor.escapes, admits) if admits(node) else ():
        fuse = _as_clamp if set(region.ops) <= _CLAMPS else _as_curve
        with suppress(RuntimeFailure):  # its type was not known, and is not float32
            if node in region.nodes and fuse(editor, region):
                return True
    return False


def fuse_spelled_gelus(graph: gs.Graph) -> bool:
    """An older opset has to spell a Gelu out, with ops that may have no integer kernel."""
    if not any(node.op in ("Erf", "Tanh") for node in graph.nodes):
        return False
    names = {node.outputs[0].name: node.name for node in graph.nodes}
    changed = raise_opset(graph, GELU_OPSET) | fuse_activations(graph)
    for node in (node for node in graph.nodes if node.op == "Gelu"):  # --keep-float may name it
        node.name = names.get(node.outputs[0].name, node.name)
    return changed


@node_pass("Pow")
def squares_as_products(editor: Editor, node: gs.Node) -> bool:
    """For runtimes that multiply in integers, and have no such Pow."""
    base, exponent = node.inputs[0], constant(node.inputs[1])
    if exponent is None or not is_scalar_function(node, rank(base)) or exponent.item() != 2:
        return False
    node.op, node.inputs = "Mul", [base, base]
    return True


def _as_curve(editor: Editor, region: Region) -> bool:
    # A quick look at its form spares most regions a run.
    gated = any(len(variables(node.inputs)) > 1 for node in region.nodes)
    candidates = [k for k in _KNOWN if k.gated == gated and k.made_of.intersection(region.ops)]
    if not candidates or not 1 < len(region.nodes) <= (14 if gated else 5):
        return False
    if gated and affine_of(region.nodes[-1]):
        return False
    points = _POINTS.astype(np.float64)
    values = tabulate(editor.root, region, _POINTS).astype(np.float64)
    for known in candidates:
        expected, factor, offset = known.function(points), 1.0, 0.0
        if gated:
            offset = values[points == 0].item()
            factor = (values[points == 8].item() - offset) / expected[points == 8].item()
        room = _TOLERANCE * abs(factor) * (np.maximum(np.abs(points), 1) if gated else 1)
        if 0 < abs(factor) < np.inf and (np.abs(values - factor * expected - offset) <= room).all():
            return _write(editor, region, known, factor, offset)
    return False


def _write(editor: Editor, region: Region, known: _Curve, factor: float, offset: float) -> bool:
    scales = abs(factor - 1) > 5e-7
    spelled = known.op == "Gelu" and editor.root.opset < GELU_OPSET
    if spelled and not (scales or offset) and " ".join(region.ops) in _GELUS:
        return False
    output = editor.detach(*region.nodes)
    if spelled:
        spell_gelu(editor, region.input, output, **known.attrs)
    else:
        editor.add(known.op, region.input, out=output, **known.attrs)
    last = output.inputs[0]
    if offset:
        editor.follow(last, "Add", offset)
    if scales:
        editor.follow(last, "Mul", factor)
    return True


def _as_clamp(editor: Editor, region: Region) -> bool:
    """Any tree of Max, Min, Clip and Relu with constants is one clamp."""
    if region.input.dtype is None:
        return False
    alone = clamp_bounds(region.nodes[0]) if len(region.nodes) == 1 else None
    low, high = alone or map(float, tabulate(editor.root, region, np.array([-np.inf, np.inf])))
    op, bounds = "Clip", [low, high]
    if low == 0 and high >= float(np.finfo(np.float32).max):
        op, bounds = "Relu", []
    elif bounds == [-np.inf, np.inf]:
        op, bounds = "Identity", []
    if changed := low < high and region.ops != [op]:
        editor.add(op, region.input, *bounds, out=editor.detach(*region.nodes))
    return changed


def _rowwise_regions(editor: Editor, node: gs.Node) -> Iterator[tuple[Region, int, list[int]]]:
    """The regions that start at the node's input, hold the node and reduce just one axis.

    Each comes with that axis, counted from the end, and the shape of an input to try it on.
    """

    def admits(inner: gs.Node) -> bool:
        moves = inner.op in (*_SHAPED, "Unsqueeze") and not variables(inner.inputs[1:])
        return op_of(inner).elementwise or _reduces(inner) or moves

    source = node.inputs[0]
    if source.dtype != np.float32 or not source.shape or not variables([source]):
        return
    for region in regions_from(source, editor.escapes, admits):
        reduced = [reduced_axes(inner) for inner in region.nodes if _reduces(inner)]
        axes = reduced[0] if reduced else None
        if node not in region.nodes or axes is None or any(other != axes for other in reduced):
            continue
        if len(axes) == 1 and -len(source.shape) <= axes[0] < 0:
            shape = _trial_shape(region, axes[0])
            if 0 < math.prod(shape) <= _LARGEST_TRIAL:
                yield region, axes[0], shape


def _reduces(node: gs.Node) -> bool:
    return op_of(node).reduces or node.op == "GlobalAveragePool"


def _trial_shape(region: Region, axis: int) -> list[int]:
    """The input's shape with its other axes cut short, and unequal so that a mix-up shows."""
    shape = [2 + index % 2 for index in range(len(region.input.shape))]
    shape[axis] = _ANY_LENGTH
    for index, size in enumerate(region.input.shape):
        if isinstance(size, int):
            exact = index == axis % len(shape) or _SHAPED.intersection(region.ops)
            shape[index] = size if exact else min(size, shape[index])
    return shape


def _float_constants(region: Region) -> list[Array]:
    return [v for node in region.nodes for v in constants(node.inputs) if v.dtype == np.float32]


def _results(editor: Editor, region: Region, trials: Array) -> Array:
    """The result for each trial. NaN unless each has the shape of its input."""
    with suppress(RuntimeFailure):
        results = np.stack(list(map(region_function(editor.root, region), trials)))
        if results.shape == trials.shape:
            return results
    return np.full_like(trials, np.nan)


@node_pass("ReduceMean", "ReduceSum", "GlobalAveragePool")
def fuse_layer_norms(editor: Editor, node: gs.Node) -> bool:
    for region, axis, shape in _rowwise_regions(editor, node):
        if axis != -1 or not isinstance(region.input.shape[-1], int) or shape[-1] < 3:
            continue
        if found := _norm_parameters(editor, region, shape):
            gain, bias, epsilon = found
            output = editor.detach(*region.nodes)
            editor.add("LayerNormalization", region.input, gain, bias, out=output, epsilon=epsilon)
            return True
    return False


def _norm_parameters(
    editor: Editor, region: Region, shape: list[int]
) -> tuple[Array, Array, float] | None:
    """The gain, bias and epsilon that give the region's values, if there are any."""
    given, random = _float_constants(region), np.random.default_rng(0)
    per_column = all(values.size == math.prod(values.shape[-1:]) for values in given)
    if not per_column or sum(map(_reduces, region.nodes)) != 2:
        return None
    trials = np.stack([random.normal(s / 2, s, shape) for s in _NORM_TRIALS], dtype="f4")
    inputs = trials.reshape(-1, shape[-1]).astype(np.float64)
    results = _results(editor, region, trials).reshape(inputs.shape).astype(np.float64)
    bias = results[0]  # of a row of zeros
    centred = inputs - inputs.mean(1, keepdims=True)
    for epsilon in sorted({v.item() for v in given if v.size == 1 and 0 < v.item() < 1}):
        normal = centred / np.sqrt(np.mean(centred**2, 1, keepdims=True) + epsilon)
        gain = np.sum((results - bias) * normal, 0) / np.sum(normal**2, 0)
        errors = np.abs(results - normal * gain - bias)
        if (errors <= 1e-4 * np.abs(gain) + 1e-6 * np.abs(bias)).all():
            return gain.astype(np.float32), bias.astype(np.float32), epsilon
    return None


@node_pass("ReduceMax", "Exp")
def fuse_softmaxes(editor: Editor, node: gs.Node) -> bool:
    for region, axis, shape in _rowwise_regions(editor, node):
        if "Exp" not in region.ops or any(v.size != 1 for v in _float_constants(region)):
            continue
        noise = np.random.default_rng(0).uniform(-1, 1, shape)
        trials = np.stack([middle + width * noise for middle, width in _SOFTMAX_TRIALS], dtype="f4")
        if np.allclose(_results(editor, region, trials), softmax(trials, axis), 5e-5, atol=1e-12):
            editor.add("Softmax", region.input, out=editor.detach(*region.nodes), axis=axis)
            return True
    return False


@node_pass("ReduceMean")
def means_as_pools(editor: Editor, node: gs.Node) -> bool:
    source, axes = node.inputs[0], rank(node.inputs[0]) or 0
    spatial = 3 <= axes <= 5 and reduced_axes(node) == list(range(2 - axes, 0))
    # A norm's mean or variance goes to arithmetic, rather than to a layer.
    arithmetic = ("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Max", "Clip")
    in_norm = axes == 3 and any(reader.op in arithmetic for reader in node.outputs[0].outputs)
    if not spatial or in_norm or source.dtype != np.float32:
        return False
    if not keeps_axes(node):
        editor.follow(node, "Flatten")
    editor.add("GlobalAveragePool", source, out=node.outputs[0])
    return True
