"""The fit: activations first, then each layer in turn, on the quantized model's own activations."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.calibrate.bodies import sampled_scopes
from onnxq.calibrate.head import Head
from onnxq.calibrate.patches import gather_samples
from onnxq.calibrate.samples import Samples
from onnxq.calibrate.sensitivity import Fisher, gradient_fisher, measured_fisher
from onnxq.calibrate.statistics import observe
from onnxq.calibrate.stream import Stream, in_parallel
from onnxq.fit.blocks import fit_blocks, fit_vocabularies
from onnxq.fit.layers import (
    LayerForm,
    fit_layer,
    fit_without_data,
    fits_to_data,
    follow,
)
from onnxq.fit.recurrent import fit_recurrent, fits_to_steps
from onnxq.graph.edit import (
    clamp_bounds,
    constant,
    nodes_inside,
    producer,
    value_readers,
    variables,
)
from onnxq.graph.interface import Shapes
from onnxq.graph.layers import find_layers
from onnxq.graph.ops import Kernel, op_of
from onnxq.graph.trained import has_trained_weights
from onnxq.numerics import TUNING
from onnxq.numerics.qparams import QParams, ScaleForm
from onnxq.numerics.ranges import Histogram, Response, rounding_errors, search_qparams
from onnxq.place import quantizers_of
from onnxq.prepare.regions import Region, elementwise_region, tabulate
from onnxq.progress import announce, track
from onnxq.spec.model import Encodings, Lowered, Placement, QuantizedModel, Quantizer
from onnxq.spec.targets import Scheme


@dataclass(frozen=True)
class FittedModel(QuantizedModel):
    errors: dict[Quantizer, float]  # squared error per batch, weighted by `fisher` where it has one
    fisher: Fisher


def fit(
    lowered: Lowered,
    placement: Placement,
    samples: Samples,
    scheme: Scheme,
    thorough: bool = True,
    shapes: Shapes | None = None,
) -> FittedModel:
    """Unless `thorough`, it takes no gradients and rounds weights to the nearest value.

    The graph's `shapes` let its first layers do with fewer samples.
    """
    graph = lowered.graph
    layers = [layer for name, layer in find_layers(graph).items() if name in lowered.weight_bits]
    encodings = Encodings({q: q.trained for q in placement.quantizers if q.trained}, {})
    model = FittedModel(lowered, placement, encodings, {}, Fisher({}, {}))
    if not samples.count:  # then the plan has no scale to calibrate
        encodings.layers.update(fit_vocabularies(lowered, layers, scheme))
        layers = [layer for layer in layers if layer.name not in encodings.layers]
        for layer in track(layers, "Rounding weights"):
            form, mean = LayerForm.within(model, layer, scheme), lowered.input_means.get(layer.name)
            plain = layer.name in lowered.nearest or has_trained_weights(layer)
            weights = fit_layer(form) if plain else fit_without_data(form, mean)
            encodings.layers[layer.name] = weights
        return model
    leaders = dict[Hashable, LayerForm]()
    for scope, own in [(graph, samples)] if scheme.float_bodies else sampled_scopes(graph, samples):
        _fit_scope(model.within(scope), own, scheme, thorough, shapes or {}, leaders)
    return model


def _fit_scope(
    model: FittedModel,
    samples: Samples,
    scheme: Scheme,
    thorough: bool,
    shapes: Shapes,
    leaders: dict[Hashable, LayerForm],
) -> None:
    """The graph or a body, and the bodies in it that no sample ran.

    `leaders` gathers, by their roles, the layers that those in other bodies follow.
    """
    lowered, placement, encodings = model.lowered, model.placement, model.encodings
    graph, due = lowered.graph, lowered.weight_bits.keys() - encodings.layers.keys()
    layers = [layer for name, layer in find_layers(graph).items() if name in due]
    reached = [n for n in layers if not n.nested and n.role not in leaders]
    fitted = [layer for layer in reached if fits_to_data(layer, lowered)]
    judged = _judged_tensors(graph, placement)
    head = Head.of(graph, shapes, samples)
    narrow = any(lowered.weight_specs[n.name].narrow for n in fitted if n.channel_axis == 1)
    fisher, histograms, outputs = observe(graph, samples, judged, fitted, thorough, head, narrow)
    model.fisher.of.update(fisher.of)
    model.fisher.blocked.update(fisher.blocked)

    def choose(quantizer: Quantizer) -> tuple[QParams, float]:
        room = _headroom(quantizer, samples.count)
        parts = [_histogram_of(tensor, histograms, room) for tensor in quantizer.tensors]
        return _choose_qparams(graph, quantizer, Histogram.joined(parts), scheme)

    announce("Choosing ranges")
    free = _own_quantizers(graph, placement)
    for quantizer, chosen in zip(free, in_parallel(choose, free), strict=True):
        source = placement.held(quantizer.tensors[0].name)
        if source and quantizer.spec.wide and not source.spec.wide:  # it only converts
            encodings.activations[quantizer] = encodings.activations[source].widened(quantizer.spec)
        else:
            encodings.activations[quantizer], model.errors[quantizer] = chosen
    for quantizer in placement.quantizers:  # a sketch's few samples may miss a body
        encodings.activations.setdefault(quantizer, QParams(1.0, 0, quantizer.spec))
    recurrent = [layer for layer in reached if fits_to_steps(layer, lowered)]
    encodings.layers.update(fit_recurrent(model, recurrent, samples, scheme, thorough))
    encodings.layers.update(
        fit_blocks(lowered, reached, scheme, samples)
        if thorough
        else fit_vocabularies(lowered, reached, scheme)
    )
    for layer in (n for n in layers if not (n.name in encodings.layers or n in fitted)):
        form, leader = LayerForm.within(model, layer, scheme), leaders.get(layer.role)
        same = leader and follow(form, leader, encodings.layers[leader.layer.name])
        encodings.layers[layer.name] = same or fit_layer(form)

    stream = Stream(model, scheme, samples.first(head.count or samples.count))
    for layer in track(fitted, "Fitting layers"):
        holder = placement.quantized.get(layer.input.name)
        held = encodings.activations[holder] if holder else None
        read = encodings.input_qparams(placement, layer.name)
        own = head.samples_for(layer.output.name, samples)
        seen = gather_samples(layer, stream.input_of(layer, own.batches), own, outputs, held, read)
        form = LayerForm.within(model, layer, scheme)
        encodings.layers[layer.name] = fit_layer(form, seen, thorough)
        del seen  # or two layers' patches would be in memory at once
    leaders |= {n.role: LayerForm.within(model, n, scheme) for n in reached if n.shared}


def quantizer_noise(model: FittedModel, samples: Samples, thorough: bool) -> dict[Quantizer, float]:
    """The noise that each quantizer adds to the outputs. Give the arguments of the model's fit."""
    noise: dict[Quantizer, float] = {}
    for scope, own in sampled_scopes(model.lowered.graph, samples):
        noise |= _noise_in_scope(model.within(scope), own, thorough)
    return noise


def _noise_in_scope(model: FittedModel, samples: Samples, thorough: bool) -> dict[Quantizer, float]:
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
    for quantizer in (q for q in _own_quantizers(graph, model.placement) if q in model.errors):
        own = (factors.get(judged[t.name].name, 0.0) for t in variables(quantizer.tensors))
        noise[quantizer] = model.errors[quantizer] * max(own, default=0.0)
    return noise


def _own_quantizers(graph: gs.Graph, placement: Placement) -> list[Quantizer]:
    """Those that need a range, outside the graph's bodies."""
    inner = {
        q for n in graph.nodes for deep in nodes_inside(n) for q in quantizers_of(deep, placement)
    }
    return [q for q in placement.quantizers if not (q.trained or q in inner)]


def _judged_tensors(graph: gs.Graph, placement: Placement) -> dict[str, gs.Tensor]:
    """Where each quantized tensor's error is judged: after its activation, if it has one."""
    judged: dict[str, gs.Tensor] = {}
    for quantizer in _own_quantizers(graph, placement):
        region = _activation_after(graph, quantizer)
        judged |= {t.name: region.output if region else t for t in variables(quantizer.tensors)}
    return judged


def _activation_after(graph: gs.Graph, quantizer: Quantizer) -> Region | None:
    """The element-wise function that alone reads the quantizer's values."""
    returned = {tensor.name for tensor in graph.outputs}
    if len(quantizer.tensors) > 1 or constant(quantizer.tensors[0]) is not None:
        return None
    tensor = quantizer.tensors[0]
    if region := elementwise_region(tensor, returned):
        return region
    # A head may arrange its logits before the Sigmoid. Over their whole range, a threshold on the
    # scores would move by up to half a scale, and the same way for every one of them.
    while tensor.name not in returned and len(after := value_readers(tensor)) == 1:
        op = op_of(after[0])
        if op.kernel is not Kernel.MOVES or op.homogeneous or len(after[0].outputs) > 1:
            break
        tensor = after[0].outputs[0]
    region = elementwise_region(tensor, returned)
    return region if region and op_of(region.nodes[-1]).squashes else None


def _choose_qparams(
    graph: gs.Graph, quantizer: Quantizer, histogram: Histogram, scheme: Scheme
) -> tuple[QParams, float]:
    """The qparams, and the weighted squared error that they cause."""
    region, form = _activation_after(graph, quantizer), scheme.scale_form
    response = _response(graph, region, histogram) if region else None
    if quantizer.gate is None:
        candidates = [search_qparams(histogram, quantizer.spec, form, response)]
    elif quantizer.opened and (fixed := scheme.target.fixed_outputs.get(quantizer.gate.op)):
        candidates = [QParams(*fixed, quantizer.spec)]
    else:
        candidates = _gate_qparams(quantizer, quantizer.gate, form)
    errors = rounding_errors(candidates, histogram, response)
    return candidates[errors.argmin()], float(errors.min())


def _gate_qparams(quantizer: Quantizer, gate: gs.Node, form: ScaleForm) -> list[QParams]:
    """The qparams with which the quantizer's gate is exact."""
    spec = quantizer.spec
    levels = (spec.highest - spec.lowest) & ~1  # even, so that a gate of one half is exact
    if gate.op == "HardSwish":
        exact = [(3 / k, k) for k in range(1, levels // 2 + 1)]
    elif quantizer.opened:
        exact = [(1 / levels, spec.lowest)]
    else:
        exact = [(1 / gate.attrs.get("alpha", 0.2) / levels, gate.attrs.get("beta", 0.5) * levels)]
    return [QParams(float(form.snap(scale, np.rint)), round(zero), spec) for scale, zero in exact]


def _headroom(quantizer: Quantizer, samples: int) -> float:
    """Unseen samples reach further than a few seen ones. At 16 bits, room for them is free."""
    if quantizer.spec.wide:
        return TUNING.wide_headroom
    return 1 + 0.5 / samples if samples < TUNING.enough_samples else 1


def _histogram_of(tensor: gs.Tensor, histograms: dict[str, Histogram], room: float) -> Histogram:
    if (values := constant(tensor)) is not None:
        return Histogram(values.reshape(-1), np.ones(values.size))
    histogram = histograms[tensor.name]
    if room == 1:
        return histogram
    maker = producer(tensor)  # no sample reaches past a Clip
    bounds = (maker is not None and clamp_bounds(maker)) or (-np.inf, np.inf)
    return Histogram(np.clip(histogram.values * room, *bounds), histogram.weights)


def _response(graph: gs.Graph, region: Region, histogram: Histogram) -> Response | None:
    low, high = histogram.values.min(initial=0), histogram.values.max(initial=0)
    points = np.linspace(1.1 * low, 1.1 * high, TUNING.response_points)
    table = tabulate(graph, region, points).astype(np.float64)
    # A flat table says nothing of the range that unseen samples need.
    usable = np.isfinite(table).all() and np.ptp(table) > 0
    return (lambda values: np.interp(values, points, table)) if usable else None
