"""Where a built model's error comes from, by the gains of its grids."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from onnxq.fit.gains import gradient_gains, measured_gains
from onnxq.fit.walk import judged_tensors
from onnxq.graph.edit import producer, variables
from onnxq.pipeline import Built, Job
from onnxq.scheme.placement import Site


@dataclass(frozen=True)
class Damage:
    """The noise of one grid, which stays for as long as any of its layers is integer."""

    site: Site
    layers: frozenset[str]
    noise: float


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
