"""Statistics of the float model: channel ranges, histograms, and samples of layers' outputs."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from operator import attrgetter

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.calibrate.bodies import sampled_scopes
from onnxq.calibrate.head import Head
from onnxq.calibrate.patches import LayerOutputs, draw_positions, patch_quota
from onnxq.calibrate.samples import Samples
from onnxq.calibrate.sensitivity import Fisher, gradient_fisher
from onnxq.calibrate.stream import in_parallel, watch_floats
from onnxq.calibrate.tuning import TUNING
from onnxq.graph.bodies import own_layers, twin_layers
from onnxq.graph.builder import as_program
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.graph.paging import release_pages
from onnxq.numerics.channels import Channels, Statistics, merge_summaries, summarize
from onnxq.numerics.ranges import Histogram
from onnxq.progress import announce


def collect_statistics(
    graph: gs.Graph, samples: Samples, count: int = TUNING.channel_samples, keeping: bool = False
) -> Statistics:
    """Each channel's range and variance, at every layer's input and output, on `count` samples.

    Twins get the same figures, so that lowering treats their one weight alike. With `keeping`,
    the same pass fills in `samples.outputs`.
    """
    announce("Collecting channel statistics")
    inputs, outputs = dict[str, Channels](), dict[str, Channels]()
    for scope, own in sampled_scopes(graph, samples):
        read, made = _channels(scope, own.first(count), keeping and scope is graph)
        inputs, outputs = inputs | read, outputs | made
    for side, twins in product((inputs, outputs), twin_layers(graph)):
        if all(name in side for name in twins):
            side.update(
                dict.fromkeys(twins, max((side[n] for n in twins), key=attrgetter("count")))
            )
    return Statistics(inputs, outputs, samples.first(count).count)


def _channels(
    graph: gs.Graph, samples: Samples, keeping: bool
) -> tuple[dict[str, Channels], dict[str, Channels]]:
    layers = [layer for layer in own_layers(graph).values() if layer.weight_only is None]
    inputs = {layer.name: (layer.input.name, layer.channel_axis) for layer in layers}
    outputs = {layer.name: (layer.output.name, layer.channel_axis) for layer in layers}
    axes: dict[str, set[int]] = defaultdict(set)
    for name, axis in [*inputs.values(), *outputs.values()]:
        axes[name].add(axis)
    seen: list[dict[tuple[str, int], list[Array]]] = [{} for _ in range(samples.batches)]
    kept = samples.watched if keeping else []

    def watch(batch: int, values: Mapping[str, Array]) -> None:
        for name, value in values.items():
            if name in kept:
                samples.outputs.setdefault(batch, {})[name] = value.copy()  # out of the arena
            for axis in axes[name] if value.size else ():
                alone = samples.batches == 1 and value.ndim > 1 and len(value) > 1
                pieces = np.array_split(value, 2) if alone else [value]
                seen[batch][name, axis] = [summarize(piece, axis) for piece in pieces]

    def merged(keys: Mapping[str, tuple[str, int]]) -> dict[str, Channels]:
        rows = {n: [row for batch in seen for row in batch.get(key, ())] for n, key in keys.items()}
        return {name: merge_summaries(summaries) for name, summaries in rows.items() if summaries}

    watch_floats(graph, samples, [*axes, *kept], watch)
    return merged(inputs), merged(outputs)


def observe(
    graph: gs.Graph,
    samples: Samples,
    judged: Mapping[str, gs.Tensor],
    layers: Sequence[Layer],
    thorough: bool,
    head: Head,
    narrow: bool = False,
) -> tuple[Fisher, dict[str, Histogram], LayerOutputs]:
    """All that the fit needs from the float model. Histograms are per batch, weighted by Fisher.

    `judged` names the tensors that need one, and where the error of each is judged.
    Convolutions get more patches where some have `narrow` weights.

    The result is kept with the samples. It is used again only for the very same request, so that a
    plan gives one model, whatever plans were tried before it.
    """
    kept = samples.observations
    places = tuple((name, at.name) for name, at in judged.items())
    key = _digest(graph), places, tuple(layer.name for layer in layers), thorough, head, narrow
    if (observed := kept.pop(key, None)) is None:
        if len(kept) >= TUNING.kept_observations:
            del kept[next(iter(kept))]
        fisher = gradient_fisher(graph, list(judged.values()) if thorough else [], samples)
        weights = {name: fisher.of[at] for name, at in places if at in fisher.of}
        sampled = sample_tensors(graph, samples, judged, weights, layers, thorough, head, narrow)
        observed = fisher, *sampled
    kept[key] = observed  # as the most recent
    return observed


def sample_tensors(
    graph: gs.Graph,
    samples: Samples,
    names: Iterable[str],
    fisher: Mapping[str, Array],
    layers: Sequence[Layer] = (),
    correcting: bool = False,
    head: Head | None = None,
    narrow: bool = False,
) -> tuple[dict[str, Histogram], LayerOutputs]:
    """One float pass, for the named tensors' histograms and the layers' outputs."""
    making, outputs = {layer.output.name: layer for layer in layers}, LayerOutputs()
    parts: dict[str, dict[int, Histogram]] = {name: {} for name in names}
    head = head or Head()
    drawn = {name: head.samples_for(name, samples) for name in [*parts, *making]}
    quotas = {
        name: patch_quota(layer, drawn[name], correcting, narrow) for name, layer in making.items()
    }

    def watch(batch: int, values: Mapping[str, Array]) -> None:
        rng = samples.rng(batch)
        for name, value in values.items():
            if name in parts:
                weights = _importance(fisher[name], value) if name in fisher else None
                quota = drawn[name].histogram_quota
                parts[name][batch] = Histogram.sampled(value, quota, rng, weights)
            if layer := making.get(name):
                positions = draw_positions(
                    layer, value.shape, quotas[name], rng, samples.unpadded(batch)
                )
                outputs.add(layer, batch, value, positions)

    announce("Observing the float model")
    done = 0
    for batches in sorted({own.batches for own in drawn.values()}):
        due = [name for name, own in drawn.items() if own.batches >= batches]
        watch_floats(graph, samples.first(sum(samples.counts[:batches])), due, watch, skipped=done)
        done = batches

    def joined(own: Mapping[int, Histogram]) -> Histogram:
        return Histogram.joined([own[batch] for batch in sorted(own)], 1 / len(own))

    return dict(zip(parts, in_parallel(joined, list(parts.values())), strict=True)), outputs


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
