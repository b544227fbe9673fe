"""A model's layers, with no data: how they are stored, or what the default plan would do."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from onnxq.backends.onnx.pairs import load_written
from onnxq.backends.onnx.reader import StoredLayer, read_layers
from onnxq.calibrate.bodies import example_shapes
from onnxq.data.made_up import LARGEST_FEED, assumed_shapes
from onnxq.errors import InputError
from onnxq.graph.decoder import decoder_of
from onnxq.graph.interface import InputSpec, input_specs
from onnxq.graph.layers import find_layers
from onnxq.graph.program import Program, Shape
from onnxq.graph.read import is_quantized
from onnxq.place import float_ops, place
from onnxq.place.arithmetic import macs
from onnxq.plan.blocks import widest_in_blocks
from onnxq.plan.defaults import complete_plan
from onnxq.prepare import prepare
from onnxq.spec.targets import Scheme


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
    layers = tuple(map(_quantized, read_layers(load_written(program))))
    return Preview(True, tuple(map(_input, input_specs(program.proto))), layers, {})


def _preview_float(program: Program) -> Preview:
    graph, specs, scheme = prepare(program), input_specs(program.proto), Scheme()
    assumed, shapes, decoder = assumed_shapes(specs), {}, decoder_of(program.proto, specs)
    if all(math.prod(shape) <= LARGEST_FEED for shape in assumed):
        feed = {s.name: np.ones(shape, s.dtype) for s, shape in zip(specs, assumed, strict=True)}
        with suppress(InputError):
            if decoder and decoder.caches and decoder.takes_text:  # its sizes depend on each other
                feed |= decoder.completed({decoder.tokens.name: feed[decoder.tokens.name]})
                assumed = [feed[spec.name].shape for spec in specs]
            shapes = dict(example_shapes(graph, feed))
    layers = find_layers(graph)
    reasons = {name: layer.weight_only for name, layer in layers.items()}
    others = dict(Counter(node.op for node in graph.nodes if node.domain))
    if shapes:
        choices = complete_plan(graph, shapes, scheme, widest_blocks=widest_in_blocks(decoder))
        reasons = dict(choices.reasons)
        integer = {n: scheme.target.activations for n in layers if choices.plan[n].integer}
        others = float_ops(graph, place(graph, integer, shapes, scheme), shapes)
    counts = {name: macs(n, shapes) for name, n in layers.items() if n.output.name in shapes}
    rows = tuple(
        FloatLayer(name, n.op, n.weight.size, n.channels, counts.get(name), reasons.get(name))
        for name, n in layers.items()
    )
    inputs = tuple(map(_input, specs, assumed) if shapes else map(_input, specs))
    return Preview(False, inputs, rows, others)


def _input(spec: InputSpec, assumed: tuple[int, ...] | None = None) -> Input:
    kind = "unknown" if spec.dtype is None else spec.dtype.name
    return Input(spec.name, f"sequence of {kind}" if spec.sequence else kind, spec.shape, assumed)


def _quantized(layer: StoredLayer) -> QuantizedLayer:
    node, scales = layer.node, layer.scales
    ends = None if scales is None else (float(scales.min()), float(scales.max()))
    read = (layer.input.spec.bits, layer.input.scale) if layer.input else (None, None)
    size = layer.values.size
    return QuantizedLayer(node.name, node.op, size, layer.bits, ends, layer.integer, *read)
