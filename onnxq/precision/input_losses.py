"""What it would cost in accuracy for a layer to read fewer bits."""

from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.fit.gains import measured_gains
from onnxq.fit.outputs import watch_outputs
from onnxq.fit.samples import Samples
from onnxq.gradient import Backprop
from onnxq.graph.builder import Builder
from onnxq.graph.edit import Editor, tidy
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.numerics.ranges import Spread, batch_quota, grid_errors, sample_spread, search_grid
from onnxq.progress import track
from onnxq.scheme.targets import Scheme


def input_losses(
    graph: gs.Graph,
    layers: Sequence[Layer],
    widths: Sequence[int],
    samples: Samples,
    scheme: Scheme,
) -> tuple[dict[str, Array], dict[str, str]]:
    """Losses by layer and width, and the op in the way of those with no gradient. Edits `graph`."""
    editor = Editor(graph)
    for layer in layers:  # the tensor's other readers keep 8 bits, so each gets its own gradient
        layer.node.inputs[0] = editor.add("Identity", layer.input)
    tidy(graph)
    spreads, blocked = _weighted_values(graph, [layer.input.name for layer in layers], samples)
    stuck = [layer.input for layer in layers if layer.input.name in blocked]
    gains = measured_gains(graph, stuck, samples)
    losses = {}
    for layer in layers:
        spread = spreads[layer.input.name]
        grids = [search_grid(spread, w, scheme.steps, scheme.target.symmetric) for w in widths]
        errors = np.concatenate([grid_errors([grid], spread) for grid in grids])
        losses[layer.name] = errors * gains.get(layer.input.name, 1.0) / samples.batches
    return losses, {n.name: blocked[n.input.name] for n in layers if n.input.name in blocked}


def _weighted_values(
    graph: gs.Graph, names: list[str], samples: Samples
) -> tuple[dict[str, Spread], dict[str, str]]:
    """A sample of each tensor's values, each weighted by its squared gradient if it has one."""
    outputs = watch_outputs(graph, samples)
    backprop = Backprop(Builder.holding(graph), samples.declared, list(outputs), names, names)
    parts: dict[str, list[Spread]] = {name: [] for name in names}
    quota = batch_quota(samples.batches)
    for batch in track(range(samples.batches), "Weighing inputs"):
        rng = samples.rng(batch)
        probes = {name: watched.probe(batch, rng) for name, watched in outputs.items()}
        gradients, values = backprop.run(samples.feed(batch), probes)
        for name, value in values.items():
            indices, weights = sample_spread(value, quota, rng)
            if name not in backprop.blocked:
                gradient = gradients[name].reshape(-1)[indices] if name in gradients else 0.0
                weights = weights * np.square(gradient, dtype=np.float64)
            drawn = value.reshape(-1)[indices]
            finite = np.isfinite(drawn) & np.isfinite(weights)
            parts[name].append(Spread(drawn[finite], weights[finite]))
    return {name: Spread.joined(part).condensed() for name, part in parts.items()}, backprop.blocked
