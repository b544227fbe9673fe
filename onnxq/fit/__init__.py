"""The fit: activations first, then each layer in turn, on the quantized model's own activations."""

from dataclasses import dataclass

import onnx_graphsurgeon as gs

from onnxq.calibrate.patches import gather_samples
from onnxq.calibrate.samples import Samples
from onnxq.calibrate.sensitivity import Fisher, gradient_fisher, measured_fisher
from onnxq.calibrate.statistics import observe
from onnxq.calibrate.stream import Stream
from onnxq.fit.activations import activation_after, choose_qparams
from onnxq.fit.layers import LayerForm, fit_layer, fits_to_data
from onnxq.graph.edit import variables
from onnxq.graph.layers import find_layers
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
    """Unless `thorough`, it takes no gradients and rounds weights to the nearest value."""
    graph = lowered.graph
    layers = [layer for name, layer in find_layers(graph).items() if name in lowered.weight_bits]
    fitted = [layer for layer in layers if fits_to_data(layer, lowered)]
    observed = observe(graph, samples, _judged_tensors(graph, placement), fitted, thorough)
    encodings = Encodings({}, {})
    model = FittedModel(lowered, placement, encodings, {}, observed.fisher)

    for quantizer in track(placement.quantizers, "Choosing ranges"):
        encodings.activations[quantizer], model.errors[quantizer] = choose_qparams(
            graph, quantizer, observed.histograms, samples.count, scheme
        )
    for layer in layers:
        if not fits_to_data(layer, lowered):
            encodings.layers[layer.name] = fit_layer(LayerForm.within(model, layer, scheme))

    stream = Stream(model, scheme, samples)
    for layer in track(fitted, "Fitting layers"):
        holder = placement.quantized.get(layer.input.name)
        held = encodings.activations[holder] if holder else None
        read = encodings.input_qparams(placement, layer.name)
        seen = gather_samples(layer, stream.input_of(layer), samples, observed.outputs, held, read)
        form = LayerForm.within(model, layer, scheme)
        encodings.layers[layer.name] = fit_layer(form, seen, thorough)
    return model


def quantizer_noise(model: FittedModel, samples: Samples, thorough: bool) -> dict[Quantizer, float]:
    """The noise that each quantizer adds to the outputs. Give the arguments of the model's fit."""
    graph, fisher = model.lowered.graph, model.fisher
    judged = _judged_tensors(graph, model.placement)
    if thorough:  # the errors are weighted already
        factors = dict.fromkeys(fisher.of, 1.0)
    else:
        fisher = gradient_fisher(graph, list(judged.values()), samples)
        factors = {name: float(values.mean()) for name, values in fisher.of.items()}
    blocked = {at.name: at for at in judged.values() if at.name in fisher.blocked}
    for name, measured in measured_fisher(graph, list(blocked.values()), samples).items():
        factors[name] = max(factors.get(name, 0.0), measured)
    noise = {}
    for quantizer, error in model.errors.items():
        own = (factors.get(judged[t.name].name, 0.0) for t in variables(quantizer.tensors))
        noise[quantizer] = error * max(own, default=0.0)
    return noise


def _judged_tensors(graph: gs.Graph, placement: Placement) -> dict[str, gs.Tensor]:
    """Where each quantized tensor's error is judged: after its activation, if it has one."""
    judged: dict[str, gs.Tensor] = {}
    for quantizer in placement.quantizers:
        region = activation_after(graph, quantizer)
        judged |= {t.name: region.output if region else t for t in variables(quantizer.tensors)}
    return judged
