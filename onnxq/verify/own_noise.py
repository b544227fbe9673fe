"""Telling each layer's own error from the error that it is handed.

The float model is run one layer at a time, and after each layer it goes on from the quantized
model's result. What then differs at a layer comes from quantizing its inputs, its weights, its
bias and its output.

A tool may scale a layer's channels and undo that in the next layer's weights. So a factor per
channel is fitted and taken out, unless the next layer shows that it expects none.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.autodiff.tracing import Example, trace
from onnxq.backends.onnx import IntegerIO
from onnxq.backends.onnx.reader import Constants, qparams_of, restores_rows
from onnxq.calibrate.samples import Column, MemoryLimit, Samples
from onnxq.calibrate.stream import Stream
from onnxq.graph.builder import Builder, value_info
from onnxq.graph.edit import producer, readers, reads, value_readers
from onnxq.graph.interface import Array, Feed, Shapes
from onnxq.graph.layers import Layer
from onnxq.graph.ops import Kernel, op_of
from onnxq.graph.trained import Grid
from onnxq.prepare.regions import elementwise_region, region_function
from onnxq.progress import announce
from onnxq.runtime.session import Session
from onnxq.verify.output_error import Noise

_QUANTIZING = ("QuantizeLinear", "DequantizeLinear")
_TINY = 1e-30
# A wrong bias must not pass for a factor, but a channel that hardly varies has only its mean.
_MEAN_WEIGHT = 0.01
_CLEARLY_LESS = 0.3
_BYTES_IN_MEMORY = 2**27  # of the quantized model's results; the rest goes to disk


def quantized_results(
    graph: gs.Graph,
    ports: IntegerIO,
    nodes: Mapping[Layer, gs.Node],
    shapes: Shapes,
    example: Feed,
    samples: Samples,
) -> dict[str, Column]:
    """The quantized model's outputs, and its layers' results, by the float tensors' names.

    A result is read behind its own QuantizeLinear. onnxruntime then still fuses the layer, so that
    the values come from the integer kernel that users get.
    """
    builder, inputs = Builder.holding(graph), [value_info(t) for t in graph.inputs]
    seen, constants = trace(builder, inputs, ports.encode(example)), Constants(graph)
    tapped = {tensor.name: tensor.name for tensor in graph.outputs}
    for layer, node in nodes.items():
        wanted = shapes[layer.output.name]
        passed = _chain(layer, node, wanted, seen, constants)
        if usable := [n for n in passed if _holds_result(n, layer, wanted, seen)]:
            tapped[layer.output.name] = _as_floats(usable[-1], builder)
    names = [*(tensor.name for tensor in graph.outputs), *tapped.values()]
    session = Session(builder.finish(inputs, list(dict.fromkeys(names))))
    memory = MemoryLimit(_BYTES_IN_MEMORY)
    results = {name: Column(memory) for name in tapped}
    for batch in range(samples.batches):
        values = ports.decode(session.run(ports.encode(samples.feed(batch))))
        for name, tensor in tapped.items():
            results[name][batch] = values[tensor]
    return results


def _has_shape(found: tuple[int, ...], layer: Layer, wanted: tuple[int, ...]) -> bool:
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
        following = value_readers(tensor)
        if tensor.name not in seen or len(following) != 1:
            return
        fits = _has_shape(seen[tensor.name].shape, layer, wanted)
        previous, node = node, following[0]
        if _kind(node) in _QUANTIZING or op_of(node).copies:
            # A second quantizer straight after the first belongs to the layer that reads it.
            goes_on = not (fits and _kind(previous) == "DequantizeLinear")
        elif op_of(node).kernel is Kernel.CLAMPS:
            goes_on = clamped = _is_clamped(layer) or seen[tensor.name].dtype != np.float32
        elif node.op == "Neg":  # unless the model has its own, the layer is stored negated
            goes_on = all(reader.op != "Neg" for reader in readers(layer.output))
        elif op_of(node).affine:
            qparams = qparams_of(tensor, constants)  # one that starts at zero does a Relu's work
            if qparams and qparams.zero_point == qparams.spec.lowest:
                clamped |= _is_clamped(layer)
            applies_scales = (previous.op == "Cast" and node.op == "Mul") or restores_rows(node)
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
    source = producer(node.inputs[0])
    requantized = _kind(node) == "DequantizeLinear" and source and _quantizer_of(source)
    real = example.dtype.kind == "f" and not requantized
    return (real or _quantizer_of(node) is not None) and _has_shape(example.shape, layer, wanted)


def _quantizer_of(node: gs.Node) -> gs.Node | None:
    """The QuantizeLinear whose values the node makes, or clips."""
    while node.op == "Clip" and (source := producer(node.inputs[0])) is not None:
        node = source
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


def likeness(pairs: Iterable[tuple[Array, Array]], axis: int) -> tuple[Array, float]:
    """The factors that make each channel vary as in float, and the misfit that no factor changes.

    That is 1 − cosine, averaged over the channels. The extreme values are left out, as clipped.
    """
    sums, shape = np.zeros((6, 1)), [1]  # count, e, g, e², g², e × g
    for expected, got in (pair for pair in pairs if pair[1].size):
        free = (got > got.min()) & (got < got.max()) & np.isfinite(expected)
        one, other = (np.where(free, values, np.float32(0)) for values in (expected, got))
        shape = [-1 if a == axis % got.ndim else 1 for a in range(got.ndim)]
        others = tuple(a for a, size in enumerate(shape) if size == 1)
        terms = free, one, other, one * one, other * other, one * other
        sums = sums + np.stack([term.sum(others, dtype=np.float64).reshape(-1) for term in terms])
    count, totals, squares, shared = sums[0], sums[1:3], sums[3:5], sums[5]
    # The ratio of the deviations, since least squares would shrink a noisy channel.
    wanted, found = squares - (1 - _MEAN_WEIGHT) * totals**2 / np.maximum(count, 1)
    factors = np.sqrt(np.where(found > 0, wanted / np.maximum(found, _TINY), 1)).astype(np.float32)
    cosines = shared / np.maximum(np.sqrt(squares.prod(0)), _TINY)
    return factors.reshape(shape), float(count @ (1 - cosines) / max(count.sum(), 1))


@dataclass(frozen=True)
class _Fit:
    factors: Array | float = 1.0  # that bring a quantized result into the float model
    misfit: float = 0.0
    noise: Noise = field(default_factory=Noise)


@dataclass(frozen=True)
class LayerRuns:
    """Takes all samples through the float model, and stops at each tensor of `quantized`."""

    graph: gs.Graph
    samples: Samples
    layers: Mapping[str, Layer]  # by their results' names, as is everything here
    quantized: Mapping[str, Column]

    def sqnrs(self) -> dict[Layer, tuple[float, float]]:
        """Against each layer's own noise, and all the noise at it, both after its activation."""
        plain = self._fits("Looking for rescaled channels", ())
        rescaled = self._fits("Fitting the channels' factors", self.layers)
        scaled = [
            name
            for name, reader in self._first_readers().items()
            if reader != name and plain[reader].misfit >= _CLEARLY_LESS * rescaled[reader].misfit
        ]
        fits = self._fits("Measuring each layer", scaled)
        return {
            self.layers[name]: (fit.noise.sqnr_db, self._noise(name, floats, fit.factors).sqnr_db)
            for name, floats in self._float_results("Measuring the total at each layer")
            if name in self.layers and (fit := fits[name]).noise != Noise()
        }

    def _fits(self, stage: str, scaled: Collection[str]) -> dict[str, _Fit]:
        """The float model goes on from each quantized result, with factors if it is `scaled`."""
        fits = defaultdict[str, _Fit](_Fit)
        for name, floats in self._float_results(stage):
            if name not in self.layers:  # an output, which takes no factors
                fits[name] = _Fit(misfit=self._noise(name, floats, 1.0).noise)
                continue
            pairs = (pair for _, pair in self._pairs(name, floats))
            fitted, misfit = likeness(pairs, self.layers[name].channel_axis)
            factors = fitted if name in scaled else 1.0
            fits[name] = _Fit(factors, misfit, self._noise(name, floats, factors))
            for batch, (_, got) in self._pairs(name, floats):
                floats[batch] = got * factors
        return fits

    def _float_results(self, stage: str) -> Iterator[tuple[str, Column]]:
        stream = Stream.of_floats(self.graph, self.samples)
        for done, node in enumerate(self.graph.nodes):
            if any(tensor.name in self.quantized for tensor in node.outputs):
                announce(stage, done, len(self.graph.nodes))
                made = stream.outputs_of(node)
                yield from ((name, made[name]) for name in made if name in self.quantized)

    def _pairs(self, name: str, floats: Column) -> Iterator[tuple[int, tuple[Array, Array]]]:
        """Each batch where both models have that tensor, without channels that only pad."""
        layer = self.layers.get(name)
        for batch in range(self.samples.batches):
            expected, got = floats[batch], self.quantized[name][batch]
            if layer and _has_shape(got.shape, layer, expected.shape):
                got = got[:, : expected.shape[1]] if layer.channel_axis == 1 else got
                got = got.reshape(expected.shape).astype(np.float32, copy=False)
            if getattr(got, "dtype", None) == np.float32 and got.shape == expected.shape:
                yield batch, (expected, got)

    def _noise(self, name: str, floats: Column, factors: Array | float) -> Noise:
        layer, returned = self.layers.get(name), {tensor.name for tensor in self.graph.outputs}
        result, bounds = layer and layer.output, (-np.inf, np.inf)
        if result and len(after := value_readers(result)) == 1 and op_of(after[0]).rounds:
            result, bounds = after[0].outputs[0], Grid.of(after[0]).bounds
        region = result and elementwise_region(result, returned, any_constants=True)
        activated, noise = region_function(self.graph, region) if region else np.asarray, Noise()
        for _, (expected, got) in self._pairs(name, floats):
            noise.add(*(activated(np.clip(side, *bounds)) for side in (expected, got * factors)))
        return noise

    def _first_readers(self) -> dict[str, str]:
        """For each layer, the next one that its result reaches, or else the output."""
        by_node = {layer.node.name: name for name, layer in self.layers.items()}
        reaches = {tensor.name: tensor.name for tensor in self.graph.outputs}
        for node in reversed(self.graph.nodes):
            onward = (reaches[tensor.name] for tensor in node.outputs if tensor.name in reaches)
            if reader := by_node.get(node.name) or next(onward, None):
                reaches |= {tensor.name: reader for tensor in reads(node)}
        return {name: reader for name, reader in reaches.items() if name in self.layers}
