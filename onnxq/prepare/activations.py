"""Spelled-out activations as single ops. They are known by their values, not by their spelling.

Both end in the product of two tensors, so that no constant is left for the next layer to absorb.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import Editor, clamp_bounds, rank, rewrite, variables
from onnxq.graph.interface import Array
from onnxq.prepare.affine import affine_of
from onnxq.prepare.regions import Region, clear_region, is_scalar_function, regions_from, tabulate
from onnxq.runtime.session import RuntimeFailure

GELU_OPSET = 20


def spelled_ops(approximate: str = "none") -> list[str]:
    """The ops that `spell_gelu` writes, in the order that a region lists them."""
    curve = ["Pow", "Mul", "Add", "Mul", "Tanh"] if approximate == "tanh" else ["Div", "Erf"]
    return ["Mul", *curve, "Add", "Mul"]


def spell_gelu(
    editor: Editor, source: gs.Tensor, output: gs.Tensor, approximate: str = "none"
) -> None:
    def apply(op: str, tensor: gs.Tensor, value: float) -> gs.Tensor:
        return editor.add(op, tensor, np.array(value, np.float32))

    half = apply("Mul", source, 0.5)
    if approximate == "tanh":
        cubic = editor.add("Add", source, apply("Mul", apply("Pow", source, 3), 0.044715))
        curve = editor.add("Tanh", apply("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        curve = editor.add("Erf", apply("Div", source, math.sqrt(2)))
    editor.add("Mul", half, apply("Add", curve, 1), out=output)


# Dense where activations bend, and then far out, to catch a late clamp.
_FAR = np.geomspace(1e-6, 1e12, 73)
_POINTS = np.concatenate([np.linspace(-8, 8, 321), -_FAR, _FAR]).astype(np.float32)
_TOLERANCE = 3e-5  # the two forms of Gelu differ by 5e-4
_LARGEST = float(np.finfo(np.float32).max)
_CLAMPS = {"Relu", "Clip", "Max", "Min"}


@dataclass(frozen=True)
class _Activation:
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
    _Activation("HardSwish", lambda x: x * _hard_sigmoid(x), {*_CLAMPS, "HardSigmoid"}, True),
    _Activation("Gelu", _gelu, {"Erf"}, True),
    _Activation("Gelu", _tanh_gelu, {"Tanh"}, True, {"approximate": "tanh"}),
    _Activation("HardSigmoid", _hard_sigmoid, _CLAMPS, attrs={"alpha": 1 / 6}),
    _Activation("HardSigmoid", partial(_hard_sigmoid, alpha=0.2), _CLAMPS, attrs={"alpha": 0.2}),
    _Activation("Sigmoid", lambda x: (1 + np.tanh(x / 2)) / 2, {"Exp"}),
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
            if node in region.nodes and (changed := _try(editor, region)) is not None:
                settled.update(() if changed else map(id, region.nodes))
                return changed
        return False

    return rewrite(graph, fuse)


def _try(editor: Editor, region: Region) -> bool | None:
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
            return _replace(editor, region, known, *terms)
    return None


def _has_form(region: Region, known: _Activation) -> bool:
    """A quick look that spares most regions a run."""
    joins = any(len(variables(node.inputs)) > 1 for node in region.nodes)
    if not known.gated:
        return not joins and 1 < len(region.nodes) <= 5
    return joins and len(region.nodes) <= 14 and affine_of(region.nodes[-1]) is None


def _match(known: _Activation, values: Array) -> tuple[float, float] | None:
    """The factor and offset that turn the activation into these values."""
    points = _POINTS.astype(np.float64)
    expected, factor, offset = known.function(points), 1.0, 0.0
    if known.gated:
        offset, top = values[points == 0][0], points == 8
        factor = ((values[top] - offset) / expected[top])[0]
    room = _TOLERANCE * abs(factor) * (np.maximum(np.abs(points), 1) if known.gated else 1)
    close = np.abs(values - factor * expected - offset) <= room
    return (factor, offset) if factor and np.isfinite(factor) and close.all() else None


def _replace(
    editor: Editor, region: Region, known: _Activation, factor: float, offset: float
) -> bool:
    scales = abs(factor - 1) > 5e-7
    spelled = known.op == "Gelu" and editor.opset < GELU_OPSET
    if spelled and not (scales or offset) and region.ops == spelled_ops(**known.attrs):
        return False
    output = clear_region(editor, region)
    if spelled:
        spell_gelu(editor, region.input, output, **known.attrs)
    else:
        editor.add(known.op, region.input, out=output, **known.attrs)
    last = output.inputs[0]
    if offset:
        editor.follow(last, "Add", np.array(offset, np.float32))
    if scales:
        editor.follow(last, "Mul", np.array(factor, np.float32))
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
    if bounds[1] >= _LARGEST and bounds[0] == 0:
        op = "Relu"
    elif bounds == (-np.inf, np.inf):
        op = "Identity"
    if region.ops == [op]:
        return None
    operands = [np.array(bound, np.float32) for bound in bounds] if op == "Clip" else []
    editor.add(op, region.input, *operands, out=clear_region(editor, region))
    return True
