"""The fit: activations first, then each layer in turn, on the quantized model's own activations."""

from dataclasses import dataclass
from functools import partial

import onnx_graphsurgeon as gs

from onnxq.backends.onnx.writer import Writer
from onnxq.calibrate.samples import Samples
from onnxq.calibrate.sensitivity import Fisher, gradient_fisher
from onnxq.calibrate.statistics import observe
from onnxq.calibrate.stream import Stream
from onnxq.fit.activations import activation_after, choose_qparams
from onnxq.fit.layers import LayerForm, fit_layer, fits_to_data, gather_samples
from onnxq.graph.edit import variables
from onnxq.graph.layers import Layer, find_layers
from onnxq.numerics.regression import LayerSamples
from onnxq.progress import track
from onnxq.spec.model import Encodings, Lowered, Placement, QuantizedModel, Quantizer
from onnxq.spec.targets import Scheme


@dataclass(frozen=True)
class FittedModel(QuantizedModel):
    errors: dict[Quantizer, float]  # squared error per batch, weighted by `fisher` where it has one
    fisher: Fisher


def fit(
    lowered: Lowered, placement: Placement, samples: Samples, scheme: Scheme, thorough: bool = True
) -> FittedModel:
    graph = lowered.graph
    layers = [layer for name, layer in find_layers(graph).items() if name in lowered.weight_bits]
    judged = judged_tensors(graph, placement)
    fisher = Fisher({}, {})
    if thorough:
        fisher = gradient_fisher(graph, list(judged.values()), samples)
    tensors = variables(
        tensor for quantizer in placement.quantizers for tensor in quantizer.tensors
    )
    weights = {name: fisher.of[at.name] for name, at in judged.items() if at.name in fisher.of}
    fitted = [n for n in layers if fits_to_data(n) and n.name not in lowered.nearest]
    observed = observe(graph, samples, tensors, weights, fitted, thorough)

    encodings, errors = Encodings({}, {}), {}
    for quantizer in track(placement.quantizers, "Choosing ranges"):
        encodings.activations[quantizer], errors[quantizer] = choose_qparams(
            graph, quantizer, observed.histograms, samples.count, scheme
        )

    def encode(layer: Layer, evidence: LayerSamples | None) -> None:
        qparams = encodings.input_qparams(placement, layer.name)
        form = LayerForm.of(layer, lowered, scheme, qparams.scale if qparams else None)
        encodings.layers[layer.name] = fit_layer(form, evidence, thorough)

    for layer in layers:
        if layer.name in lowered.nearest or not fits_to_data(layer):
            encode(layer, None)

    writer = partial(
        Writer, lowered=lowered, placement=placement, encodings=encodings, scheme=scheme
    )
    stream = Stream(graph, samples, writer)
    positions = {node.name: position for position, node in enumerate(graph.nodes)}
    for layer in track(fitted, "Fitting layers"):
        stream.advance(positions[layer.name])
        held = placement.quantized.get(layer.input.name)
        evidence = gather_samples(
            layer,
            stream.live[layer.input.name],
            samples,
            observed.targets.pop(layer.name, None),
            encodings.activations[held] if held else None,
            encodings.input_qparams(placement, layer.name),
        )
        encode(layer, evidence)
    return FittedModel(lowered, placement, encodings, errors, fisher)


def judged_tensors(graph: gs.Graph, placement: Placement) -> dict[str, gs.Tensor]:
    """For each tensor on a grid, where its error is judged: after its activation, if it has one."""
    judged: dict[str, gs.Tensor] = {}
    for quantizer in placement.quantizers:
        region = activation_after(graph, quantizer)
        judged |= {t.name: region.output if region else t for t in variables(quantizer.tensors)}
    return judged
