"""Telling each layer's own error from the error that it is handed.

The float model is run one layer at a time, and after each layer it goes on from the quantized
model's result. What then differs at a layer comes from quantizing its inputs, its weights, its
bias and its output.

A tool may scale a layer's channels and undo that in the next layer's weights. So a factor per
channel is fitted and taken out, unless the next layer shows that it expects none.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.autodiff.tracing import Example, trace
from onnxq.backends.onnx import IntegerIO
from onnxq.backends.onnx.reader import Constants, qparams_of
from onnxq.calibrate.samples import declare
from onnxq.data import Dataset
from onnxq.graph.builder import Builder, value_info
from onnxq.graph.edit import readers, reads, variables
from onnxq.graph.interface import Array, Feed, Shapes
from onnxq.graph.layers import Layer
from onnxq.graph.ops import Kernel, op_of
from onnxq.prepare.regions import elementwise_region, region_function
from onnxq.progress import announce
from onnxq.runtime.session import Session
from onnxq.verify.output_error import Noise

_QUANTIZING = ("QuantizeLinear", "DequantizeLinear")
_TINY = 1e-30
# A wrong bias must not pass for a factor, but a channel that hardly varies has only its mean.
_MEAN_WEIGHT = 0.01
_CLEARLY_LESS = 0.3

Swap = Callable[[Layer, Array], Array]


class Taps:
    """The quantized model, run for its float outputs and for the results of `layers`.

    A result is read behind its own QuantizeLinear. onnxruntime then still fuses the layer, so that
    the values come from the integer kernel that users get.
    """

    def __init__(
        self,
        graph: gs.Graph,
        ports: IntegerIO,
        nodes: Mapping[Layer, gs.Node],
        shapes: Shapes,
        example: Feed,
    ) -> None:
        builder, inputs = Builder.holding(graph), [value_info(t) for t in graph.inputs]
        seen, constants = trace(builder, inputs, ports.encode(example)), Constants(graph)
        self._tensors: dict[str, str] = {}
        for layer, node in nodes.items():
            wanted = shapes[layer.output.name]
            passed = _chain(layer, node, wanted, seen, constants)
            if usable := [n for n in passed if _holds_result(n, layer, wanted, seen)]:
                self._tensors[layer.name] = _as_floats(usable[-1], builder)
        self._ports, self._outputs = ports, [tensor.name for tensor in graph.outputs]
        names = dict.fromkeys([*self._outputs, *self._tensors.values()])
        self._session = Session(builder.finish(inputs, list(names)))

    @property
    def layers(self) -> list[str]:
        """Those whose results were found."""
        return list(self._tensors)

    def run(self, feed: Feed) -> tuple[dict[str, Array], Feed]:
        """The results by layer, and the model's outputs."""
        values = self._session.run(self._ports.encode(feed))
        results = {layer: values[tensor] for layer, tensor in self._tensors.items()}
        return results, self._ports.decode({name: values[name] for name in self._outputs})


def _in_float_shape(result: Array, layer: Layer, shape: tuple[int, ...]) -> Array | None:
    """Without the channels that were added as padding. None if it is not that tensor at all."""
    if not _fits(result.shape, layer, shape):
        return None
    kept = result[:, : shape[1]] if layer.channel_axis == 1 else result.reshape(shape)
    return kept.astype(np.float32, copy=False)


def _fits(found: tuple[int, ...], layer: Layer, wanted: tuple[int, ...]) -> bool:
    if layer.channel_axis != 1:  # a MatMul may have become a Gemm on flattened rows
        return found[-1:] == wanted[-1:] and math.prod(found) == math.prod(wanted)
    return found[:1] + found[2:] == wanted[:1] + wanted[2:] and found[1:2] >= wanted[1:2]


def _chain(
    layer: Layer,
    node: gs.Node,
    wanted: tuple[int, ...],
    seen: Mapping[str, Example],
    constants: Constants,
) -> Iterator[gs.Node]:
    """The layer's node, and those after it that do what the prepared float layer does alone."""
    clamped = False
    while True:
        yield node
        tensor = _output(node)
        following = [reader for reader in readers(tensor) if not op_of(reader).shape_only]
        if tensor.name not in seen or len(following) != 1:
            return
        fits = _fits(seen[tensor.name].shape, layer, wanted)
        previous, node = node, following[0]
        if _kind(node) in _QUANTIZING or op_of(node).copies:
            # A second quantizer straight after the first belongs to the layer that reads it.
            goes_on = not (fits and _kind(previous) == "DequantizeLinear")
        elif op_of(node).kernel is Kernel.CLAMPS:
            goes_on = clamped = _is_clamped(layer) or seen[tensor.name].dtype != np.float32
        elif op_of(node).affine:
            qparams = qparams_of(tensor, constants)  # one that starts at zero does a Relu's work
            clamped |= (
                qparams is not None
                and qparams.zero_point == qparams.spec.lowest
                and _is_clamped(layer)
            )
            applies_scales = previous.op == "Cast" and node.op == "Mul"
            goes_on = applies_scales or (not clamped and _was_folded(node, layer, seen, constants))
        else:
            goes_on = op_of(node).kernel is Kernel.MOVES and not fits
        if not goes_on:
            return


def _is_clamped(layer: Layer) -> bool:
    return all(op_of(node).kernel is Kernel.CLAMPS for node in readers(layer.output))


def _was_folded(
    node: gs.Node, layer: Layer, seen: Mapping[str, Example], constants: Constants
) -> bool:
    """Whether the node works with one constant per channel, as a bias or a BatchNorm does."""
    fixed = [seen[t.name].shape for t in node.inputs if t in constants and t.name in seen]
    per_channel = all(math.prod(shape) in (1, layer.channels) for shape in fixed)
    # The float layer's own follower of this kind would stand in the file as well.
    remains = any(reader.op == node.op != "Add" for reader in readers(layer.output))
    return len(fixed) == len(node.inputs) - 1 and per_channel and not (layer.weight_only or remains)


def _holds_result(
    node: gs.Node, layer: Layer, wanted: tuple[int, ...], seen: Mapping[str, Example]
) -> bool:
    if (example := seen.get(_output(node).name)) is None or example.dtype is None:
        return False
    # A DQ may read its values with another scale, and so do the work of an activation.
    real = example.dtype.kind == "f" and not _follows_quantizer(node)
    return (real or _quantizer_of(node) is not None) and _fits(example.shape, layer, wanted)


def _follows_quantizer(node: gs.Node) -> bool:
    source = node.inputs[0].inputs
    return _kind(node) == "DequantizeLinear" and bool(source and _quantizer_of(source[0]))


def _quantizer_of(node: gs.Node) -> gs.Node | None:
    """The QuantizeLinear whose values the node makes, or clips."""
    while node.op == "Clip" and node.inputs[0].inputs:
        node = node.inputs[0].inputs[0]
    return node if _kind(node) == "QuantizeLinear" else None


def _as_floats(node: gs.Node, builder: Builder) -> str:
    if (quantizer := _quantizer_of(node)) is None:
        return _output(node).name
    qparams = [builder.use(tensor) for tensor in quantizer.inputs[1:]]
    axes = {key: value for key, value in quantizer.attrs.items() if key in ("axis", "block_size")}
    quantized = _output(node).name
    return builder.op("DequantizeLinear", quantized, *qparams, domain=quantizer.domain, **axes)


def _output(node: gs.Node) -> gs.Tensor:
    return next(tensor for tensor in node.outputs if tensor.name)


def _kind(node: gs.Node) -> str:
    """onnxruntime has a Q and a DQ of its own domain."""
    return node.op.rpartition(".")[2]


class Likeness:
    """Sums over the batches so far. The lowest and highest values are left out, as clipped."""

    def __init__(self) -> None:
        self._sums: Array = np.zeros((6, 1))  # count, e, g, e², g², e × g
        self._shape: tuple[int, ...] = (1,)

    def add(self, expected: Array, got: Array, channel_axis: int) -> None:
        if not got.size:
            return
        free = (got > got.min()) & (got < got.max()) & np.isfinite(expected)
        one, other = (np.where(free, values, np.float32(0)) for values in (expected, got))
        axis = channel_axis % max(got.ndim, 1)
        others = tuple(a for a in range(got.ndim) if a != axis)
        terms = free, one, other, one * one, other * other, one * other
        sums = np.stack([term.sum(others, dtype=np.float64).reshape(-1) for term in terms])
        self._sums = self._sums + sums
        self._shape = (-1, *[1] * (got.ndim - axis - 1))

    @property
    def factors(self) -> Array:
        """What makes `got` vary as `expected` does. Least squares would shrink a noisy channel."""
        count, totals, squares = self._sums[0], self._sums[1:3], self._sums[3:5]
        expected, got = squares - (1 - _MEAN_WEIGHT) * totals**2 / np.maximum(count, 1)
        ratios = np.where(got > 0, expected / np.maximum(got, _TINY), 1)
        return np.sqrt(ratios).astype(np.float32).reshape(self._shape)

    @property
    def misfit(self) -> float:
        """1 − cosine, averaged over the channels. No factor changes it."""
        count, _, _, expected, got, shared = self._sums
        cosines = shared / np.maximum(np.sqrt(expected * got), _TINY)
        return float(count @ (1 - cosines) / max(count.sum(), 1))


class _Segment:
    """Some of the graph's nodes. They are loaded when their inputs' types are first seen."""

    def __init__(self, root: Builder, nodes: Sequence[gs.Node], outputs: list[str]) -> None:
        self._builder, self._outputs = root.branch(), outputs
        for node in nodes:
            self._builder.copy(node)
        needed = (tensor for node in nodes for tensor in variables(reads(node)))
        self.inputs = {t.name: t for t in needed if not self._builder.makes(t.name)}
        self._session: Session | None = None

    def run(self, values: Feed) -> Feed:
        if not self._outputs:
            return {}
        if self._session is None:
            declared = [
                declare(name, values[name]) if tensor.inputs else value_info(tensor)
                for name, tensor in self.inputs.items()
            ]
            self._session = Session(self._builder.finish(declared, self._outputs), threads=1)
        return self._session.run(values)


class _LayerRunner:
    """Takes one batch through all layers, where a Stream takes all batches through one."""

    def __init__(self, graph: gs.Graph, layers: Sequence[Layer]) -> None:
        root, ends = Builder.beside(graph), {layer.node.name: layer for layer in layers}
        self._returned = {tensor.name for tensor in graph.outputs}
        runs: list[list[gs.Node]] = [[]]
        for node in graph.nodes:
            runs[-1].append(node)
            runs += [[]] if node.name in ends else []
        self._last_read = {
            tensor.name: index for index, run in enumerate(runs) for n in run for tensor in reads(n)
        }
        self._segments: list[tuple[_Segment, Layer | None]] = []
        for index, run in enumerate(runs):
            layer = ends.get(run[-1].name) if run else None
            made = (tensor for node in run for tensor in variables(node.outputs))
            result = layer.output if layer else None
            kept = [t.name for t in made if self._lives(t.name, index) or t is result]
            self._segments.append((_Segment(root, run, kept), layer))
        self._activations = {
            layer.name: region_function(graph, region)
            for layer in layers
            if (region := elementwise_region(layer.output, self._returned, any_constants=True))
        }

    def run(self, feed: Feed, swap: Swap) -> Feed:
        """The graph's outputs, with what `swap` returns in place of each layer's result."""
        values: dict[str, Any] = dict(feed)
        for index, (segment, layer) in enumerate(self._segments):
            values |= segment.run(values)
            if layer:
                values[layer.output.name] = swap(layer, values[layer.output.name])
            values = {name: value for name, value in values.items() if self._lives(name, index)}
        return values

    def activated(self, layer: Layer, result: Array) -> Array:
        """The result after the layer's activation, if it has one."""
        return self._activations.get(layer.name, np.asarray)(result)

    def _lives(self, name: str, after: int) -> bool:
        return name in self._returned or self._last_read.get(name, -1) > after


def noise_by_layer(
    graph: gs.Graph, layers: list[Layer], taps: Taps, data: Dataset, batch_size: int
) -> tuple[dict[str, Noise], dict[str, Noise]]:
    """Each layer's own noise, and all the noise at it, both after its activation."""
    runner = _LayerRunner(graph, layers)

    def runs(stage: str) -> Iterator[tuple[Feed, dict[str, Array], Feed]]:
        done = 0
        for batch in data.batches(batch_size):
            announce(stage, done, len(data))
            yield batch.feed, *taps.run(batch.feed)
            done += batch.count

    plain, rescaled = _Fit(set(taps.layers)), _Fit(set())
    for run in runs("Looking for rescaled channels"):
        plain.add(runner, *run)
        rescaled.add(runner, *run)
    readers = _first_readers(graph, layers).items()
    final = _Fit({n for n, r in readers if plain.misfit(r) < _CLEARLY_LESS * rescaled.misfit(r)})
    for run in runs("Fitting the channels' factors"):
        final.add(runner, *run)

    own, accumulated = defaultdict[str, Noise](Noise), defaultdict[str, Noise](Noise)

    def swap(noise: dict[str, Noise], layer: Layer, expected: Array) -> Array:
        if (got := _in_float_shape(results[layer.name], layer, expected.shape)) is None:
            return expected
        got = final.applied(layer, got)
        noise[layer.name].add(runner.activated(layer, expected), runner.activated(layer, got))
        return got if noise is own else expected

    for run in runs("Measuring each layer"):
        feed, results, _ = run
        runner.run(feed, partial(swap, own))
        runner.run(feed, partial(swap, accumulated))
    return own, accumulated


@dataclass
class _Fit:
    """The factors that bring the quantized results into the float model, and how well they do."""

    unscaled: Set[str]  # the layers that get none
    layers: dict[str, Likeness] = field(default_factory=lambda: defaultdict(Likeness))
    outputs: dict[str, Noise] = field(default_factory=lambda: defaultdict(Noise))

    def add(
        self, runner: _LayerRunner, feed: Feed, results: dict[str, Array], outputs: Feed
    ) -> None:
        for name, expected in runner.run(feed, partial(self._swap, results)).items():
            got = outputs[name]
            if getattr(got, "dtype", None) == np.float32 and got.shape == expected.shape:
                self.outputs[name].add(expected, got)

    def applied(self, layer: Layer, got: Array) -> Array:
        return got if layer.name in self.unscaled else got * self.layers[layer.name].factors

    def misfit(self, reader: Layer | str) -> float:
        if isinstance(reader, Layer):
            return self.layers[reader.name].misfit
        return self.outputs[reader].noise

    def _swap(self, results: dict[str, Array], layer: Layer, expected: Array) -> Array:
        if (got := _in_float_shape(results[layer.name], layer, expected.shape)) is None:
            return expected
        self.layers[layer.name].add(expected, got, layer.channel_axis)
        return self.applied(layer, got)


def _first_readers(graph: gs.Graph, layers: list[Layer]) -> dict[str, Layer | str]:
    """For each layer, the next one that its result reaches, or else the output."""
    by_node = {layer.node.name: layer for layer in layers}
    reaches: dict[str, Layer | str] = {tensor.name: tensor.name for tensor in graph.outputs}
    for node in reversed(graph.nodes):
        onward = (reaches[tensor.name] for tensor in node.outputs if tensor.name in reaches)
        if reader := by_node.get(node.name) or next(onward, None):
            reaches |= {tensor.name: reader for tensor in reads(node)}
    return {la.name: reaches[la.output.name] for la in layers if la.output.name in reaches}
