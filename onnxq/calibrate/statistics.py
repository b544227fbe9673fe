"""Statistics of the float model: channel ranges, histograms, and samples of layers' outputs."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.calibrate.patches import LayerOutputs, draw_positions, patch_quota
from onnxq.calibrate.samples import Samples
from onnxq.calibrate.sensitivity import Fisher, gradient_fisher
from onnxq.calibrate.stream import watch_floats
from onnxq.calibrate.tuning import TUNING
from onnxq.graph.builder import as_program
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, find_layers
from onnxq.graph.paging import release_pages
from onnxq.numerics.channels import Channels, Statistics, merge_summaries, summarize
from onnxq.numerics.ranges import Histogram
from onnxq.progress import announce


def collect_statistics(graph: gs.Graph, samples: Samples) -> Statistics:
    """Each channel's range and variance, at every layer's input and output."""
    announce("Collecting channel statistics")
    samples = samples.first(TUNING.channel_samples)
    layers = [layer for layer in find_layers(graph).values() if layer.weight_only is None]
    inputs = {layer.name: (layer.input.name, layer.channel_axis) for layer in layers}
    outputs = {layer.name: (layer.output.name, layer.channel_axis) for layer in layers}
    axes: dict[str, set[int]] = defaultdict(set)
    for name, axis in [*inputs.values(), *outputs.values()]:
        axes[name].add(axis)
    seen: list[dict[tuple[str, int], list[Array]]] = [{} for _ in range(samples.batches)]

    def watch(batch: int, values: Mapping[str, Array]) -> None:
        for name, value in values.items():
            for axis in axes[name] if value.size else ():
                alone = samples.batches == 1 and value.ndim > 1 and len(value) > 1
                pieces = np.array_split(value, 2) if alone else [value]
                seen[batch][name, axis] = [summarize(piece, axis) for piece in pieces]

    def merged(keys: Mapping[str, tuple[str, int]]) -> dict[str, Channels]:
        rows = {n: [row for batch in seen for row in batch.get(key, ())] for n, key in keys.items()}
        return {name: merge_summaries(summaries) for name, summaries in rows.items() if summaries}

    watch_floats(graph, samples, axes, watch)
    return Statistics(merged(inputs), merged(outputs), samples.count)


def observe(
    graph: gs.Graph,
    samples: Samples,
    judged: Mapping[str, gs.Tensor],
    layers: Sequence[Layer],
    thorough: bool,
) -> tuple[Fisher, dict[str, Histogram], LayerOutputs]:
    """All that the fit needs from the float model. Histograms are per batch, weighted by Fisher.

    `judged` names the tensors that need one, and where the error of each is judged.

    The result is kept with the samples. It is used again only for the very same request, so that a
    plan gives one model, whatever plans were tried before it.
    """
    kept = samples.observations
    places = tuple((name, at.name) for name, at in judged.items())
    key = _digest(graph), places, tuple(layer.name for layer in layers), thorough
    if (observed := kept.pop(key, None)) is None:
        if len(kept) >= TUNING.kept_observations:
            del kept[next(iter(kept))]
        fisher = gradient_fisher(graph, list(judged.values()) if thorough else [], samples)
        weights = {name: fisher.of[at] for name, at in places if at in fisher.of}
        observed = fisher, *sample_tensors(graph, samples, judged, weights, layers, thorough)
    kept[key] = observed  # as the most recent
    return observed


def sample_tensors(
    graph: gs.Graph,
    samples: Samples,
    names: Iterable[str],
    fisher: Mapping[str, Array],
    layers: Sequence[Layer] = (),
    correcting: bool = False,
) -> tuple[dict[str, Histogram], LayerOutputs]:
    """One float pass, for the named tensors' histograms and the layers' outputs."""
    making, outputs = {layer.output.name: layer for layer in layers}, LayerOutputs()
    parts: dict[str, list[Any]] = {name: [None] * samples.batches for name in names}

    def watch(batch: int, values: Mapping[str, Array]) -> None:
        rng = samples.rng(batch)
        for name, value in values.items():
            if name in parts:
                weights = _importance(fisher[name], value) if name in fisher else None
                parts[name][batch] = Histogram.sampled(value, samples.histogram_quota, rng, weights)
            if layer := making.get(name):
                quota = patch_quota(layer, samples, correcting)
                outputs.add(layer, batch, value, draw_positions(layer, value.shape, quota, rng))

    announce("Observing the float model")
    watch_floats(graph, samples, {*parts, *making}, watch)
    return {name: Histogram.joined(own, 1 / len(own)) for name, own in parts.items()}, outputs


def _importance(fisher: Array, value: Array) -> Array | None:
    if not value.ndim:
        return None
    floored = fisher + TUNING.least_sensitivity * fisher.mean()
    sizes = zip(fisher.shape, value.shape, strict=False)
    fits = fisher.ndim == value.ndim and all(own in (1, size) for own, size in sizes)
    return floored if fits else floored.mean()


def _digest(graph: gs.Graph) -> bytes:
    """Equal for two graphs that have the same nodes, names and weights."""
    program = as_program(graph)
    digest = hashlib.sha256(program.proto.SerializeToString(deterministic=True))
    for values in program.weights.values():
        digest.update(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
        release_pages()
    return digest.digest()
