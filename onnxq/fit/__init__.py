"""The fit: activations first, then each layer in turn, on the quantized model's own activations."""

from functools import partial

import onnx_graphsurgeon as gs

from onnxq.backends.onnx.writer import Writer
from onnxq.calibrate.samples import Samples
from onnxq.calibrate.sensitivity import Gains, gradient_gains
from onnxq.calibrate.statistics import observe
from onnxq.calibrate.stream import Stream
from onnxq.fit.activations import activation_after, choose_grid
from onnxq.fit.layers import LayerForm, fit_layer, gather_evidence, takes_evidence
from onnxq.graph.edit import variables
from onnxq.graph.layers import Layer, find_layers
from onnxq.numerics.regression import Evidence
from onnxq.progress import track
from onnxq.spec.model import Encodings, Lowered, Placement, Site
from onnxq.spec.targets import Scheme


def fit(
    lowered: Lowered, placement: Placement, samples: Samples, scheme: Scheme, thorough: bool = True
) -> tuple[Encodings, dict[Site, float], Gains]:
    """The encodings, the error of each grid, and the gains that it was weighted by."""
    graph = lowered.graph
    layers = [layer for name, layer in find_layers(graph).items() if name in lowered.weight_bits]
    judged = judged_tensors(graph, placement)
    gains = Gains({}, {})
    if thorough:
        gains = gradient_gains(graph, list(judged.values()), samples)
    tensors = variables(tensor for site in placement.sites for tensor in site.tensors)
    weights = {name: gains.of[at.name] for name, at in judged.items() if at.name in gains.of}
    fitted = [n for n in layers if takes_evidence(n) and n.name not in lowered.nearest]
    observed = observe(graph, samples, tensors, weights, fitted, thorough)

    encodings, errors = Encodings({}, {}), {}
    for site in track(placement.sites, "Choosing ranges"):
        encodings.grids[site], errors[site] = choose_grid(
            graph, site, observed.spreads, samples.count, scheme
        )

    def encode(layer: Layer, evidence: Evidence | None) -> None:
        grid = encodings.input_grid(placement, layer.name)
        form = LayerForm.of(layer, lowered, scheme, grid.step if grid else None)
        encodings.layers[layer.name] = fit_layer(form, evidence, thorough)

    for layer in layers:
        if layer.name in lowered.nearest or not takes_evidence(layer):
            encode(layer, None)

    writer = partial(
        Writer, lowered=lowered, placement=placement, encodings=encodings, scheme=scheme
    )
    stream = Stream(graph, samples, writer)
    positions = {node.name: position for position, node in enumerate(graph.nodes)}
    for layer in track(fitted, "Fitting layers"):
        stream.advance(positions[layer.name])
        held = placement.coded.get(layer.input.name)
        evidence = gather_evidence(
            layer,
            stream.live[layer.input.name],
            samples,
            observed.targets.pop(layer.name, None),
            encodings.grids[held] if held else None,
            encodings.input_grid(placement, layer.name),
        )
        encode(layer, evidence)
    return encodings, errors, gains


def judged_tensors(graph: gs.Graph, placement: Placement) -> dict[str, gs.Tensor]:
    """For each tensor on a grid, where its error is judged: after its activation, if it has one."""
    judged: dict[str, gs.Tensor] = {}
    for site in placement.sites:
        region = activation_after(graph, site)
        judged |= {t.name: region.output if region else t for t in variables(site.tensors)}
    return judged
