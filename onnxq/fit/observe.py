"""One pass over the float graph: the values at each site, and a sample of each layer's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.fit.patches import draw_positions, patches_wanted, position_count, values_at
from onnxq.fit.samples import Samples
from onnxq.fit.store import Budget, Column
from onnxq.fit.stream import watch_floats
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.numerics.ranges import Spread, batch_quota, sample_spread
from onnxq.progress import announce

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
    spreads: dict[str, Spread]  # weighted by gain, and per batch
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
    parts: dict[str, dict[int, Spread]] = {tensor.name: {} for tensor in tensors}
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
    joined = {n: Spread.joined([by[b] for b in sorted(by)]).condensed() for n, by in parts.items()}
    return Observed(
        {n: Spread(s.values, s.weights / samples.batches) for n, s in joined.items()}, targets
    )


def _spread(value: Array, gain: Array | None, quota: int, rng: np.random.Generator) -> Spread:
    indices, weights = sample_spread(value, quota, rng)
    if gain is not None and value.ndim:
        floored = gain + _LEAST_GAIN * gain.mean()
        fits = all(g in (1, v) for g, v in zip(gain.shape, value.shape, strict=True))
        stretched = np.broadcast_to(floored if fits else floored.mean(), value.shape)
        weights = weights * stretched[np.unravel_index(indices, value.shape)]
    values = value.reshape(-1)[indices]
    finite = np.isfinite(values)
    return Spread(values[finite], weights[finite])
