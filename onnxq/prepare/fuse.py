"""Spelled-out activations, LayerNorms, Softmaxes and global pools as single ops.

They are known by their values on trial inputs, and not by their spelling.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import (
    Editor,
    clamp_bounds,
    constants,
    keeps_axes,
    node_pass,
    rank,
    reduced_axes,
    rewrite,
    variables,
)
from onnxq.graph.interface import Array
from onnxq.graph.ops import op_of
from onnxq.prepare.affine import affine_of
from onnxq.prepare.opset import LAYER_NORM_OPSET, raise_opset
from onnxq.prepare.regions import (
    Region,
    is_scalar_function,
    region_function,
    regions_from,
    tabulate,
)
from onnxq.runtime.session import RuntimeFailure

_GELU_OPSET = 20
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


def _gelu_ops(approximate: str = "none") -> list[str]:
    """The ops that `spell_gelu` writes, in the order that a region lists them."""
    curve = ["Pow", "Mul", "Add", "Mul", "Tanh"] if approximate == "tanh" else ["Div", "Erf"]
    return ["Mul", *curve, "Add", "Mul"]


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


def _gelu(x: Array) -> Array:
    return x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


def _tanh_gelu(x: Array) -> Array:
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


_KNOWN = [
    _Curve("HardSwish", lambda x: x * _hard_sigmoid(x), {*_CLAMPS, "HardSigmoid"}, True),
    _Curve("Gelu", _gelu, {"Erf"}, True),
    _Curve("Gelu", _tanh_gelu, {"Tanh"}, True, {"approximate": "tanh"}),
    _Curve("HardSigmoid", _hard_sigmoid, _CLAMPS, attrs={"alpha": 1 / 6}),
    _Curve("HardSigmoid", partial(_hard_sigmoid, alpha=0.2), _CLAMPS, attrs={"alpha": 0.2}),
    _Curve("Sigmoid", lambda x: (1 + np.tanh(x / 2)) / 2, {"Exp"}),
]


def fuse_activations(graph: gs.Graph) -> bool:
    settled: set[int] = set()  # the nodes of Gelus that are spelled as they should be

    def fuse(editor: Editor, node: gs.Node) -> bool:
        sources = variables(node.inputs)
        if id(node) in settled or not sources or sources[0].dtype not in (None, np.float32):
            return False
        admits = partial(is_scalar_function, axes=rank(sources[0]))
        if not admits(node):
            return False
        for region in regions_from(sources[0], editor.escapes, admits):
            if node in region.nodes and (changed := _fuse_activation(editor, region)) is not None:
                settled.update(() if changed else map(id, region.nodes))
                return changed
        return False

    return rewrite(graph, fuse)


def _fuse_activation(editor: Editor, region: Region) -> bool | None:
    """Whether the region was replaced. None where it is no known activation."""
    ops = set(region.ops)
    candidates = [known for known in _KNOWN if known.made_of & ops and _has_form(region, known)]
    clamps = ops <= _CLAMPS and region.ops != ["Relu"]
    if not (candidates or clamps):
        return None
    try:
        if clamps:
            return _as_clamp(editor, region)
        values = tabulate(editor.root, region, _POINTS).astype(np.float64)
    except RuntimeFailure:  # its type was not known, and is not float32
        return None
    for known in candidates:
        if (terms := _match(known, values)) is not None:
            return _write_activation(editor, region, known, *terms)
    return None


def _has_form(region: Region, known: _Curve) -> bool:
    """A quick look that spares most regions a run."""
    joins = any(len(variables(node.inputs)) > 1 for node in region.nodes)
    if not known.gated:
        return not joins and 1 < len(region.nodes) <= 5
    return joins and len(region.nodes) <= 14 and affine_of(region.nodes[-1]) is None


def _match(known: _Curve, values: Array) -> tuple[float, float] | None:
    """The factor and offset that turn the activation into these values."""
    points = _POINTS.astype(np.float64)
    expected, factor, offset = known.function(points), 1.0, 0.0
    if known.gated:
        offset, top = values[points == 0][0], points == 8
        factor = ((values[top] - offset) / expected[top])[0]
    room = _TOLERANCE * abs(factor) * (np.maximum(np.abs(points), 1) if known.gated else 1)
    close = np.abs(values - factor * expected - offset) <= room
    return (factor, offset) if factor and np.isfinite(factor) and close.all() else None


def _write_activation(
    editor: Editor, region: Region, known: _Curve, factor: float, offset: float
) -> bool:
    scales = abs(factor - 1) > 5e-7
    spelled = known.op == "Gelu" and editor.opset < _GELU_OPSET
    if spelled and not (scales or offset) and region.ops == _gelu_ops(**known.attrs):
        return False
    output = editor.detach(*region.nodes)
    if spelled:
        spell_gelu(editor, region.input, output, **known.attrs)
    else:
        editor.add(known.op, region.input, out=output, **known.attrs)
    last = output.inputs[0]
    if offset:
        editor.follow(last, "Add", float(offset))
    if scales:
        editor.follow(last, "Mul", float(factor))
    return True


def _as_clamp(editor: Editor, region: Region) -> bool | None:
    """Any tree of Max, Min, Clip and Relu with constants is one clamp."""
    if region.input.dtype is None:
        return None
    if region.ops == ["Clip"]:
        bounds = clamp_bounds(region.nodes[0])
    else:
        bounds = tuple(tabulate(editor.root, region, np.array([-np.inf, np.inf])))
    if bounds is None or not bounds[0] < bounds[1]:
        return None
    op = "Clip"
    if bounds[1] >= float(np.finfo(np.float32).max) and bounds[0] == 0:
        op = "Relu"
    elif bounds == (-np.inf, np.inf):
        op = "Identity"
    if region.ops == [op]:
        return None
    operands = map(float, bounds) if op == "Clip" else []
    editor.add(op, region.input, *operands, out=editor.detach(*region.nodes))
    return True


@dataclass(frozen=True)
class _Rowwise:
    """A region that reduces along one axis, and otherwise works element by element."""

    region: Region
    axis: int  # counted from the end
    shape: tuple[int, ...]  # of an input to try it on

    @property
    def constants(self) -> list[Array]:
        given = constants(tensor for node in self.region.nodes for tensor in node.inputs)
        return [values for values in given if values.dtype == np.float32]

    def run(self, graph: gs.Graph, trials: Array) -> Array | None:
        """The result for each trial. None unless each has the shape of its input."""
        try:
            results = list(map(region_function(graph, self.region), trials))
        except RuntimeFailure:
            return None
        same = all(values.shape == self.shape for values in results)
        return np.stack(results) if same else None


def _rowwise_regions(editor: Editor, node: gs.Node) -> Iterator[_Rowwise]:
    """The regions that start at the node's input and hold the node, largest first."""
    source = node.inputs[0]
    if source.dtype != np.float32 or not source.shape or not variables([source]):
        return
    for region in regions_from(source, editor.escapes, _is_rowwise):
        reduced = [reduced_axes(inner) for inner in region.nodes if _reduces(inner)]
        axes = reduced[0] if reduced else None
        if node not in region.nodes or axes is None or any(other != axes for other in reduced):
            continue
        if len(axes) == 1 and -len(source.shape) <= axes[0] < 0:
            shape = _trial_shape(region, axes[0])
            if 0 < math.prod(shape) <= _LARGEST_TRIAL:
                yield _Rowwise(region, axes[0], shape)


def _is_rowwise(node: gs.Node) -> bool:
    moves = node.op in (*_SHAPED, "Unsqueeze") and not variables(node.inputs[1:])
    return op_of(node).elementwise or _reduces(node) or moves


def _reduces(node: gs.Node) -> bool:
    return op_of(node).reduces or node.op == "GlobalAveragePool"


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


def fuse_layer_norms(graph: gs.Graph) -> bool:
    """Raises the opset to 17 where there is one."""
    means = ("ReduceMean", "ReduceSum", "GlobalAveragePool")
    if changed := rewrite(graph, _fuse_layer_norm, means):
        raise_opset(graph, LAYER_NORM_OPSET)
    return changed


def _fuse_layer_norm(editor: Editor, node: gs.Node) -> bool:
    for rows in _rowwise_regions(editor, node):
        if _could_be_norm(rows) and (found := _norm_parameters(editor.root, rows)):
            gain, bias, epsilon = found
            source, output = rows.region.input, editor.detach(*rows.region.nodes)
            editor.add("LayerNormalization", source, gain, bias, out=output, epsilon=epsilon)
            return True
    return False


def _could_be_norm(rows: _Rowwise) -> bool:
    width = rows.region.input.shape[-1]
    if rows.axis != -1 or not isinstance(width, int) or width < 3:
        return False
    per_column = all(values.size == math.prod(values.shape[-1:]) for values in rows.constants)
    return per_column and sum(map(_reduces, rows.region.nodes)) == 2


def _norm_parameters(graph: gs.Graph, rows: _Rowwise) -> tuple[Array, Array, float] | None:
    """The gain, bias and epsilon that give the region's values, if there are any."""
    width, random = rows.shape[-1], np.random.default_rng(0)
    trials = np.stack([random.normal(s / 2, s, rows.shape) for s in _NORM_TRIALS], dtype="f4")
    if (results := rows.run(graph, trials)) is None:
        return None
    inputs, results = (values.reshape(-1, width).astype(np.float64) for values in (trials, results))
    bias = results[0]  # of a row of zeros
    centred = inputs - inputs.mean(1, keepdims=True)
    variance = np.mean(centred**2, 1, keepdims=True)
    for epsilon in sorted({v.item() for v in rows.constants if v.size == 1 and 0 < v.item() < 1}):
        normal = centred / np.sqrt(variance + epsilon)
        gain = np.sum((results - bias) * normal, 0) / np.sum(normal**2, 0)
        errors = np.abs(results - normal * gain - bias)
        if (errors <= 1e-4 * np.abs(gain) + 1e-6 * np.abs(bias)).all():
            return gain.astype(np.float32), bias.astype(np.float32), epsilon
    return None


@node_pass("ReduceMax", "Exp")
def fuse_softmaxes(editor: Editor, node: gs.Node) -> bool:
    for rows in _rowwise_regions(editor, node):
        if _is_softmax(editor.root, rows):
            output = editor.detach(*rows.region.nodes)
            editor.add("Softmax", rows.region.input, out=output, axis=rows.axis)
            return True
    return False


def _is_softmax(graph: gs.Graph, rows: _Rowwise) -> bool:
    if "Exp" not in rows.region.ops or any(values.size != 1 for values in rows.constants):
        return False
    noise = np.random.default_rng(0).uniform(-1, 1, rows.shape)
    trials = np.stack([middle + width * noise for middle, width in _SOFTMAX_TRIALS], dtype="f4")
    powers = np.exp(trials - trials.max(rows.axis, keepdims=True))
    expected = powers / powers.sum(rows.axis, keepdims=True)
    results = rows.run(graph, trials)
    return results is not None and np.allclose(results, expected, rtol=5e-5, atol=1e-12)


@node_pass("ReduceMean")
def means_as_pools(editor: Editor, node: gs.Node) -> bool:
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
