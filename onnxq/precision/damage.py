"""Where a built model's error comes from, by the gains of its grids and weights."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.fit.gains import gradient_gains, measured_gains
from onnxq.fit.walk import judged_tensors
from onnxq.graph.edit import producer, variables
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, find_layers
from onnxq.pipeline import Built, Job
from onnxq.place.kernels import size
from onnxq.scheme.placement import Site


@dataclass(frozen=True)
class Damage:
    """The noise of one grid, which stays for as long as any of its layers is integer."""

    site: Site
    layers: frozenset[str]
    noise: float


@dataclass(frozen=True)
class OutputGains:
    of: dict[str, Array]  # by layer, one per output channel
    blocked: dict[str, str]  # the layers whose gain was measured, and the op with no gradient rule


def output_gains(job: Job, layers: Sequence[Layer]) -> OutputGains:
    """The gain at each layer's output: from gradients, or measured where there are none."""
    tensors = [layer.output for layer in layers]
    found = gradient_gains(job.graph, tensors, job.samples)
    blocked = [tensor for tensor in tensors if tensor.name in found.blocked]
    measured = measured_gains(job.graph, blocked, job.samples)
    gains = {}
    for layer in layers:
        gain = np.reshape(found.of.get(layer.output.name, measured.get(layer.output.name, 0.0)), -1)
        by_channel = gain.size == layer.channels and layer.opaque is None
        gains[layer.name] = gain if by_channel else np.full(layer.channels, gain.mean())
    causes = {
        n.name: found.blocked[n.output.name] for n in layers if n.output.name in found.blocked
    }
    return OutputGains(gains, causes)


def grid_damage(job: Job, built: Built) -> list[Damage]:
    graph, gains = built.lowered.graph, built.gains
    judged = judged_tensors(graph, built.placement)
    if not job.thorough:  # its errors are not weighted yet
        gains = gradient_gains(graph, list(judged.values()), job.samples)
    blocked = {at.name: at for at in judged.values() if at.name in gains.blocked}
    missing = measured_gains(graph, list(blocked.values()), job.samples)
    found = []
    for site, owners in _owners(built).items():
        names = [judged[tensor.name].name for tensor in variables(site.tensors)]
        known = [1.0 if job.thorough else gains.of[n].mean() for n in names if n in gains.of]
        gain = max([*known, *(missing.get(name, 0.0) for name in names)], default=0.0)
        found.append(Damage(site, frozenset(owners), float(gain * built.errors[site])))
    return found


def weight_damage(job: Job, built: Built, names: Sequence[str]) -> dict[str, float]:
    """The noise that rounding each layer's weights adds, taking its errors as independent."""
    layers = find_layers(job.graph)
    gains = output_gains(job, [layers[name] for name in names if not layers[name].nested]).of
    noise = {}
    for name in names:
        layer, seen = layers[name], job.survey.inputs.get(name)
        steps = np.abs(layer.rows()).max(-1).reshape(-1) / 2.0 ** (
            built.lowered.weight_bits[name].mean() - 1
        )
        power = seen.variance.mean() * layer.columns if seen else 1.0
        gain = gains[name] if name in gains else np.zeros(1)
        noise[name] = float(np.mean(gain * steps**2) * power * size(layer.output, job.shapes) / 12)
    return noise


def _owners(built: Built) -> dict[Site, set[str]]:
    """The layers that read each grid or must write it. Failing those, the ones before it."""
    graph, placement, integer = built.lowered.graph, built.placement, built.lowered.input_bits
    owners: dict[Site, set[str]] = defaultdict(set)
    for node in graph.nodes:
        if node.name in integer:
            owners[placement.reads[node.name][0]].add(node.name)
            if node.op == "Conv":
                owners[placement.coded[node.outputs[0].name]].add(node.name)
    for site in placement.sites:
        if site not in owners:
            owners[site] = set(_layer_before(site.tensors[0], built))
    return owners


def _layer_before(tensor: gs.Tensor, built: Built) -> Iterator[str]:
    while (node := producer(tensor)) is not None and variables(node.inputs):
        if node.name in built.lowered.input_bits:
            yield node.name
            return
        inputs = variables(node.inputs)
        tensor = next((t for t in inputs if t.name in built.placement.coded), inputs[0])
