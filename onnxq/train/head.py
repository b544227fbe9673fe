"""Before training: changes to the model's end that small steps would not reach."""

from dataclasses import dataclass, replace

import numpy as np
import scipy  # it loads scipy.optimize, which is slow to import, on first use

from onnxq.data.labels import IGNORED
from onnxq.graph.edit import producer
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, layers_of
from onnxq.graph.ops import op_of
from onnxq.numerics.qparams import QParams
from onnxq.numerics.ranges import qparams_between
from onnxq.spec.model import Encodings, QuantizedModel
from onnxq.train import TUNING
from onnxq.train.loop import TrainingRun


def with_room_for_labels(run: TrainingRun, model: QuantizedModel) -> QuantizedModel:
    """Widen the range of the first output, so that it holds the targets or a confident answer.

    A head that knows little of the labels has small logits. They outgrow their range faster than
    it can learn, and then tie at its ends.
    """
    activations, placement = dict(model.encodings.activations), model.placement
    output = placement.quantized.get(run.objective.outputs[0])
    # A layer's bias counts in the scale of its input, so that scale must stay.
    read = {placement.reads[name][0] for name in model.lowered.input_specs}
    if output and output not in read and not output.gate:
        activations[output] = _widened(run, activations[output])
    return QuantizedModel(model.lowered, placement, Encodings(activations, model.encodings.layers))


def _widened(run: TrainingRun, qparams: QParams) -> QParams:
    objective, form, spec = run.objective, run.job.scheme.scale_form, qparams.spec
    if not objective.on_targets:
        finest = objective.logit_scale
        return (
            replace(qparams, scale=float(form.snap(finest))) if qparams.scale < finest else qparams
        )
    low, high = qparams.dequantize(np.array([spec.lowest, spec.highest]))
    for batch in objective.batches(run.data.take(TUNING.head_samples)):
        (targets,) = batch.expected.values()
        counted = targets[targets != IGNORED]
        low, high = counted.min(initial=low), counted.max(initial=high)
    return qparams_between(float(low), float(high), spec, form)


@dataclass(frozen=True)
class HeadFit:
    """For each channel of the last layer: targets ≈ gain × it + shift."""

    layer: str
    gains: Array
    shifts: Array


def fit_head(run: TrainingRun, model: QuantizedModel) -> HeadFit | None:
    head = _last_layer(model, run.objective.outputs[0]) if run.options.epochs else None
    if head is None or head.name not in model.encodings.layers or not run.trains.bias(head.name):
        return None
    if run.keeps_rounding and not head.shared:
        return _temperature(run, model, head)
    return _to_targets(run, head) if run.objective.on_targets else None


def _temperature(run: TrainingRun, model: QuantizedModel, head: Layer) -> HeadFit:
    """Rounding in a deep model shrinks all logits. One gain undoes that.

    It comes from held-out samples: on those that the fit has seen, the logits hardly shrink.
    """
    objective, name, session = run.objective, run.objective.outputs[0], run.session(model)
    batches = objective.batches(run.judging.take(TUNING.head_samples))
    runs = [(session.run(batch.feed), replace(batch, feed={})) for batch in batches]

    def loss(gain: float) -> float:
        return sum(objective.measure(got | {name: gain * got[name]}, batch) for got, batch in runs)

    gain = scipy.optimize.minimize_scalar(
        loss, bounds=TUNING.temperature_gains, options={"xatol": 0.01}
    ).x
    return HeadFit(head.name, np.full(head.channels, gain), np.zeros(head.channels))


def _to_targets(run: TrainingRun, head: Layer) -> HeadFit:
    """Targets in other units lie further off than all the steps of a run reach."""
    objective = run.objective
    sums = np.zeros((6, head.channels))
    for outputs, targets in objective.answers(run.data.take(TUNING.head_samples)):
        x, y = (_by_channel(head, values, len(outputs)) for values in (outputs, targets))
        sums += [(term * (y != IGNORED)).sum(1) for term in (1, x, y, x * x, y * y, x * y)]
    x, y, xx, yy, xy = sums[1:] / np.maximum(sums[0], 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        slopes, spreads = (xy - x * y) / (xx - x * x), np.sqrt((yy - y * y) / (xx - x * x))
    # Where the model follows the targets poorly, least squares would shrink it to nothing.
    gains = np.median([slopes, spreads, np.ones_like(x)], axis=0)
    free = np.isfinite(gains) & (gains > 0) & run.trains.weights(head.name) & (not head.shared)
    gains = np.where(free, gains, 1)
    return HeadFit(head.name, gains, np.nan_to_num(y - gains * x))


def _last_layer(model: QuantizedModel, output: str) -> Layer | None:
    node = producer(model.lowered.graph.tensors()[output])
    while node is not None and op_of(node).reshapes:
        node = producer(node.inputs[0])
    return next(iter(layers_of(node)), None) if node is not None and op_of(node).product else None


def _by_channel(layer: Layer, values: Array, samples: int) -> Array:
    """[channels, all else], from values that lie in memory as the layer wrote them."""
    before = samples if layer.channel_axis == 1 else values.size // layer.channels
    by_place = values.astype(np.float64).reshape(before, layer.channels, -1)
    return by_place.swapaxes(0, 1).reshape(layer.channels, -1)
