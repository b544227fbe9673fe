"""Telling each layer's own error from the error that it is handed.

The float model is run one layer at a time, and after each layer it goes on from the quantized
model's result. What then differs at a layer comes from the grids that it reads, its weights, its
bias and its output grid.

A tool may scale a layer's channels and undo that in the next layer's weights. So a factor per
channel is fitted and taken out, unless the next layer shows that it expects none.
"""

from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.data import Dataset
from onnxq.graph.edit import reads
from onnxq.graph.interface import Array, Feed
from onnxq.graph.layers import Layer
from onnxq.progress import announce
from onnxq.verify.likeness import Likeness
from onnxq.verify.output_error import Noise
from onnxq.verify.stepper import Stepper
from onnxq.verify.taps import Taps, in_float_shape

_CLEARLY_LESS = 0.3


def noise_by_layer(
    graph: gs.Graph, layers: list[Layer], taps: Taps, data: Dataset, batch_size: int
) -> tuple[dict[str, Noise], dict[str, Noise]]:
    """Each layer's own noise, and all the noise at it, both after its activation."""
    stepper = Stepper(graph, layers)

    def runs(stage: str) -> Iterator[tuple[Feed, dict[str, Array], Feed]]:
        done = 0
        for batch in data.batches(batch_size):
            announce(stage, done, len(data))
            yield batch.feed, *taps.run(batch.feed)
            done += batch.count

    plain, rescaled = _Fit(set(taps.layers)), _Fit(set())
    for run in runs("Looking for rescaled channels"):
        plain.add(stepper, *run)
        rescaled.add(stepper, *run)
    readers = _first_readers(graph, layers).items()
    final = _Fit({n for n, r in readers if plain.misfit(r) < _CLEARLY_LESS * rescaled.misfit(r)})
    for run in runs("Fitting the channels' factors"):
        final.add(stepper, *run)

    own, accumulated = defaultdict[str, Noise](Noise), defaultdict[str, Noise](Noise)

    def swap(noise: dict[str, Noise], layer: Layer, expected: Array) -> Array:
        if (got := in_float_shape(results[layer.name], layer, expected.shape)) is None:
            return expected
        got = final.applied(layer, got)
        noise[layer.name].add(stepper.activated(layer, expected), stepper.activated(layer, got))
        return got if noise is own else expected

    for run in runs("Measuring each layer"):
        feed, results, _ = run
        stepper.run(feed, partial(swap, own))
        stepper.run(feed, partial(swap, accumulated))
    return own, accumulated


@dataclass
class _Fit:
    """The factors that bring the quantized results into the float model, and how well they do."""

    unscaled: Set[str]  # the layers that get none
    layers: dict[str, Likeness] = field(default_factory=lambda: defaultdict(Likeness))
    outputs: dict[str, Noise] = field(default_factory=lambda: defaultdict(Noise))

    def add(self, stepper: Stepper, feed: Feed, results: dict[str, Array], outputs: Feed) -> None:
        for name, expected in stepper.run(feed, partial(self._swap, results)).items():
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
