"""Telling each layer's own error from the error that it is handed.

The float model is run one layer at a time, and after each layer it goes on from the quantized
model's result. What then differs at a layer comes from quantizing its inputs, its weights, its
bias and its output.

A tool may scale a layer's channels and undo that in the next layer's weights. So a factor per
channel is fitted and taken out, unless the next layer shows that it expects none.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.calibrate.samples import declare
from onnxq.data import Dataset
from onnxq.graph.builder import Builder, value_info
from onnxq.graph.edit import reads, variables
from onnxq.graph.interface import Array, Feed
from onnxq.graph.layers import Layer
from onnxq.prepare.regions import elementwise_region, region_function
from onnxq.progress import announce
from onnxq.runtime.session import Session
from onnxq.verify.output_error import Noise
from onnxq.verify.taps import Taps, in_float_shape

_TINY = 1e-30
# A wrong bias must not pass for a factor, but a channel that hardly varies has only its mean.
_MEAN_WEIGHT = 0.01
_CLEARLY_LESS = 0.3

Swap = Callable[[Layer, Array], Array]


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
        if (got := in_float_shape(results[layer.name], layer, expected.shape)) is None:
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
        if (got := in_float_shape(results[layer.name], layer, expected.shape)) is None:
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
