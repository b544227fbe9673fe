"""Statistics of the float model: channel ranges, histograms, and samples of layers' outputs."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.calibrate.patches import draw_positions, patches_wanted, position_count, values_at
from onnxq.calibrate.samples import Budget, Column, Samples
from onnxq.calibrate.stream import watch_floats
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, find_layers
from onnxq.numerics.ranges import Histogram, batch_quota, sample_values
from onnxq.progress import announce
from onnxq.spec.statistics import Channels, Statistics

_SAMPLES = 32


def collect_statistics(graph: gs.Graph, samples: Samples) -> Statistics:
    announce("Surveying channels")
    samples = samples.first(_SAMPLES)
    layers = [layer for layer in find_layers(graph).values() if layer.weight_only is None]
    tensors = {t.name: t for layer in layers for t in (layer.input, layer.output)}
    axes: dict[str, set[int]] = defaultdict(set)
    for layer in layers:
        for tensor in (layer.input, layer.output):
            axes[tensor.name].add(layer.channel_axis)
    seen: dict[tuple[str, int], dict[int, list[Array]]] = {
        (n, a): {} for n in axes for a in axes[n]
    }

    def watch(batch: int, values: Mapping[str, Array]) -> None:
        for name, value in values.items():
            for axis in axes[name] if value.size else ():
                alone = samples.batches == 1 and value.ndim > 1 and len(value) > 1
                pieces = np.array_split(value, 2) if alone else [value]
                seen[name, axis][batch] = [_summary(piece, axis) for piece in pieces]

    watch_floats(graph, samples, list(tensors.values()), watch)
    found = {
        key: _merged([row for b in sorted(rows) for row in rows[b]])
        for key, rows in seen.items()
        if rows
    }

    def at(tensors: Mapping[str, gs.Tensor]) -> dict[str, Channels]:
        keys = {layer.name: (tensors[layer.name].name, layer.channel_axis) for layer in layers}
        return {name: found[key] for name, key in keys.items() if key in found}

    inputs = at({layer.name: layer.input for layer in layers})
    return Statistics(inputs, at({layer.name: layer.output for layer in layers}), samples.count)


def _summary(value: Array, axis: int) -> Array:
    """Rows: lowest, highest, sum, sum of squares, count."""
    axis %= value.ndim
    split = value.reshape(-1, value.shape[axis], math.prod(value.shape[axis + 1 :]))
    with np.errstate(all="ignore"):
        sums = [np.einsum("acb->c", split), np.einsum("acb,acb->c", split, split)]
    count = np.full(split.shape[1], split.size // split.shape[1])
    return np.array([split.min((0, 2)), split.max((0, 2)), *sums, count], np.float64)


def _merged(summaries: list[Array]) -> Channels:
    low, high, total, squares, count = np.stack(summaries, axis=1)
    seen = int(count[:, 0].sum())
    with np.errstate(all="ignore"):
        variance = np.maximum(squares.sum(0) / seen - (total.sum(0) / seen) ** 2, 0)
    early = np.maximum(-low, high)[: (len(summaries) + 1) // 2].max(0)
    return Channels(low.min(0), high.max(0), variance, seen, early)


_TARGET_BYTES = 160 * 2**20
# A channel that the gradients found idle may still matter on other samples.
_LEAST_GAIN = 0.02


@dataclass(frozen=True)
class Targets:
    """A layer's float outputs at sampled positions, by batch."""

    positions: dict[int, Array]
    shapes: dict[int, tuple[int, ...]]
    values: Column


@dataclass(frozen=True)
class Observed:
    histograms: dict[str, Histogram]  # weighted by gain, and per batch
    targets: dict[str, Targets]


def observe(
    graph: gs.Graph,
    samples: Samples,
    tensors: Sequence[gs.Tensor],
    gains: Mapping[str, Array],
    layers: Sequence[Layer],
    correcting: bool,
) -> Observed:
    budget = Budget(_TARGET_BYTES)
    making = {layer.output.name: layer for layer in layers}
    targets = {layer.name: Targets({}, {}, Column(budget)) for layer in making.values()}
    parts: dict[str, dict[int, Histogram]] = {tensor.name: {} for tensor in tensors}
    quota = batch_quota(samples.batches)

    def watch(batch: int, values: Mapping[str, Array]) -> None:
        rng = samples.rng(batch)
        for name, value in values.items():
            if name in parts:
                parts[name][batch] = _spread(value, gains.get(name), quota, rng)
            if layer := making.get(name):
                wanted = -(-patches_wanted(layer, correcting) // samples.batches)
                positions = draw_positions(position_count(layer, value.shape), wanted, rng)
                found = targets[layer.name]
                found.positions[batch], found.shapes[batch] = positions, value.shape
                found.values[batch] = values_at(layer, value, positions)

    announce("Observing the float model")
    watch_floats(graph, samples, [*tensors, *(layer.output for layer in making.values())], watch)
    joined = {
        n: Histogram.joined([by[b] for b in sorted(by)]).condensed() for n, by in parts.items()
    }
    return Observed(
        {n: Histogram(s.values, s.weights / samples.batches) for n, s in joined.items()}, targets
    )


def _spread(value: Array, gain: Array | None, quota: int, rng: np.random.Generator) -> Histogram:
    indices, weights = sample_values(value, quota, rng)
    if gain is not None and value.ndim:
        floored = gain + _LEAST_GAIN * gain.mean()
        fits = all(g in (1, v) for g, v in zip(gain.shape, value.shape, strict=True))
        stretched = np.broadcast_to(floored if fits else floored.mean(), value.shape)
        weights = weights * stretched[np.unravel_index(indices, value.shape)]
    values = value.reshape(-1)[indices]
    finite = np.isfinite(values)
    return Histogram(values[finite], weights[finite])
