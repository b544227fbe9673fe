"""A model's layers, with no data: how they are stored, or what the default plan would do."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.backends.onnx.reader import StoredLayer, read_layers
from onnxq.calibrate.samples import float_shapes
from onnxq.graph.interface import InputSpec, input_specs
from onnxq.graph.layers import find_layers
from onnxq.graph.load import load_graph
from onnxq.graph.program import Program, Shape
from onnxq.graph.read import is_quantized
from onnxq.place import float_ops, place
from onnxq.place.arithmetic import macs
from onnxq.plan.defaults import complete_plan
from onnxq.prepare import prepare
from onnxq.runtime.session import RuntimeFailure
from onnxq.spec.targets import Scheme

# MACs need sizes. A dynamic first axis is taken as 1, and any other as one of these.
_IMAGE_SIDE, _OTHER_SIZE = 224, 64
_LARGEST_FEED = 2**27


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    shape: Shape | None
    assumed_shape: tuple[int, ...] | None = None  # what the MACs were counted at


@dataclass(frozen=True)
class FloatLayer:
    name: str
    op: str
    weights: int
    channels: int
    macs: int | None  # None where the model does not run on a made-up feed
    stays_float: str | None  # why its arithmetic would


@dataclass(frozen=True)
class QuantizedLayer:
    name: str
    op: str
    weights: int
    weight_bits: int | None  # None for float
    weight_steps: tuple[float, float] | None  # the smallest scale and the largest
    integer: bool
    input_bits: int | None
    input_scale: float | None


@dataclass(frozen=True)
class Preview:
    quantized: bool
    inputs: tuple[Input, ...]
    layers: tuple[FloatLayer, ...] | tuple[QuantizedLayer, ...]
    float_ops: dict[str, int]  # of a float model: the other ops that would stay float


def preview(program: Program) -> Preview:
    if not is_quantized(program.proto):
        return _preview_float(program)
    layers = tuple(map(_quantized, read_layers(load_graph(program))))
    return Preview(True, tuple(map(_input, input_specs(program.proto))), layers, {})


def _preview_float(program: Program) -> Preview:
    graph, specs = prepare(program), input_specs(program.proto)
    assumed = {spec.name: _assumed_shape(spec) for spec in specs}
    shapes = _shapes_on_ones(graph, specs, assumed)
    layers = find_layers(graph)
    reasons = {name: layer.weight_only for name, layer in layers.items()}
    others = dict(Counter(node.op for node in graph.nodes if node.domain))
    if shapes:
        choices = complete_plan(graph, shapes, Scheme())
        reasons = dict(choices.reasons)
        integer = {
            name: Scheme().target.activations
            for name, entry in choices.plan.items()
            if entry.integer
        }
        others = float_ops(graph, place(graph, integer, shapes, Scheme()), shapes)
    rows = tuple(
        FloatLayer(
            name,
            layer.op,
            layer.weight.size,
            layer.channels,
            macs(layer, shapes) if shapes and not layer.nested else None,
            reasons.get(name),
        )
        for name, layer in layers.items()
    )
    inputs = tuple(_input(spec, assumed[spec.name] if shapes else None) for spec in specs)
    return Preview(False, inputs, rows, others)


def _assumed_shape(spec: InputSpec) -> tuple[int, ...]:
    other = _IMAGE_SIDE if len(spec.shape or ()) == 4 else _OTHER_SIZE
    return tuple(
        size if isinstance(size, int) else other if axis else 1
        for axis, size in enumerate(spec.shape or ())
    )


def _shapes_on_ones(
    graph: gs.Graph, specs: list[InputSpec], shapes: dict[str, tuple[int, ...]]
) -> dict[str, tuple[int, ...]]:
    if any(np.prod(shape, dtype=np.float64) > _LARGEST_FEED for shape in shapes.values()):
        return {}
    feed = {spec.name: np.ones(shapes[spec.name], spec.dtype) for spec in specs}
    try:
        return dict(float_shapes(graph, feed))
    except RuntimeFailure:
        return {}


def _input(spec: InputSpec, assumed: tuple[int, ...] | None = None) -> Input:
    kind = "unknown" if spec.dtype is None else spec.dtype.name
    return Input(spec.name, f"sequence of {kind}" if spec.sequence else kind, spec.shape, assumed)


def _quantized(layer: StoredLayer) -> QuantizedLayer:
    scales = (
        None if layer.scales is None else (float(layer.scales.min()), float(layer.scales.max()))
    )
    read = (layer.input.spec.bits, layer.input.scale) if layer.input else (None, None)
    return QuantizedLayer(
        layer.node.name, layer.node.op, layer.values.size, layer.bits, scales, layer.integer, *read
    )
