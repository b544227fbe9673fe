"""Before training: changes to the model's end that small steps would not reach."""

from dataclasses import dataclass, replace

import numpy as np
import scipy  # it loads scipy.optimize, which is slow to import, on first use

from onnxq.data.labels import IGNORED
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.numerics.qparams import QParams
from onnxq.numerics.ranges import qparams_between
from onnxq.spec.model import Encodings, QuantizedModel
from onnxq.train import TUNING
from onnxq.train.ending import Head, head_of
from onnxq.train.labels import truth_of
from onnxq.train.loop import TrainingRun

_LEAST_CORRELATION = 0.5  # that a gain is fitted for
_LEAST_SPREAD = 2**-12  # of a constant target, beside its size


@dataclass(frozen=True)
class HeadFit:
    """For each channel of the last layer: targets ≈ gain × it + shift."""

    head: Head
    gains: Array
    shifts: Array


def with_room_for_labels(
    run: TrainingRun, model: QuantizedModel, fit: HeadFit | None
) -> QuantizedModel:
    """Give the first output a range that suits the targets, or holds a confident answer.

    A head that knows little of the labels has small logits. They outgrow their range faster than
    it can learn, and then tie at its ends.
    """
    activations, placement = dict(model.encodings.activations), model.placement
    # A layer's bias counts in the scale of its input, so that scale must stay.
    read = {placement.reads[name][0] for name in model.lowered.input_specs}
    free = {each for each in placement.quantizers if each not in read and not each.gate}
    if fit and run.objective.on_targets:
        tensors = [fit.head.layer.output, *(node.outputs[0] for node in fit.head.between)]
        for own in free.intersection(placement.quantized.get(t.name) for t in tensors):
            activations[own] = _refitted(run, activations[own], fit)
    elif (output := placement.quantized.get(run.objective.outputs[0])) in free:
        activations[output] = _widened(run, activations[output])
    return QuantizedModel(model.lowered, placement, Encodings(activations, model.encodings.layers))


def _refitted(run: TrainingRun, qparams: QParams, fit: HeadFit) -> QParams:
    form = run.job.scheme.scale_form
    if fit.head.direct:
        low, high = sorted(fit.head.sign * bound for bound in _target_bounds(run))
        return qparams_between(low, high, qparams.spec, form)
    return replace(qparams, scale=float(form.snap(qparams.scale * fit.gains.max())))


def _widened(run: TrainingRun, qparams: QParams) -> QParams:
    objective, form, spec = run.objective, run.job.scheme.scale_form, qparams.spec
    if not objective.on_targets:
        finest = objective.logit_scale
        return (
            replace(qparams, scale=float(form.snap(finest))) if qparams.scale < finest else qparams
        )
    bounds = [*qparams.dequantize(np.array([spec.lowest, spec.highest])), *_target_bounds(run)]
    return qparams_between(float(min(bounds)), float(max(bounds)), spec, form)


def _target_bounds(run: TrainingRun) -> tuple[float, float]:
    low = high = 0.0
    for batch in run.data.take(TUNING.head_samples).batches(run.batch_size):
        targets = np.asarray(truth_of(batch), np.float64)
        counted = targets[targets != IGNORED]
        low, high = counted.min(initial=low), counted.max(initial=high)
    return float(low), float(high)


def fit_head(run: TrainingRun, model: QuantizedModel) -> HeadFit | None:
    head = head_of(model.lowered.graph, run.objective.outputs[0])
    if not (
        head and head.layer.name in model.encodings.layers and run.trains.bias(head.layer.name)
    ):
        return None
    if run.keeps_rounding and head.direct and not head.layer.shared and run.options.epochs:
        return _temperature(run, model, head)
    fits = run.objective.on_targets and (head.direct or head.private)
    return _to_targets(run, head) if fits and run.options.epochs else None


def _temperature(run: TrainingRun, model: QuantizedModel, head: Head) -> HeadFit:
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
    return HeadFit(head, np.full(head.layer.channels, gain), np.zeros(head.layer.channels))


def _to_targets(run: TrainingRun, head: Head) -> HeadFit:
    """Targets in other units lie further off than all the steps of a run reach.

    Through a Relu or a pool, there is one gain for all channels, and no shift.
    """
    layer, sums = head.layer, np.zeros((6, head.layer.channels))
    for outputs, targets in run.objective.answers(run.data.take(TUNING.head_samples)):
        x, y = (
            _by_channel(layer, v, len(outputs)) if head.direct else np.float64(v).reshape(1, -1)
            for v in (outputs, targets)
        )
        sums += [(term * (y != IGNORED)).sum(1) for term in (1, x, y, x * x, y * y, x * y)]
    x, y, xx, yy, xy = sums[1:] / np.maximum(sums[0], 1)
    x, y = (mean * head.direct for mean in (x, y))
    with np.errstate(divide="ignore", invalid="ignore"):
        slopes = (xy - x * y) / (xx - x * x)
        spreads = np.sqrt(np.maximum(yy - y * y, yy * _LEAST_SPREAD**2) / (xx - x * x))
    # Where the model follows the targets poorly, least squares would shrink it to nothing.
    gains = np.maximum(slopes, _LEAST_CORRELATION * spreads) if head.direct else spreads
    free = np.isfinite(gains) & (gains > 0) & run.trains.weights(layer.name) & (not layer.shared)
    gains = np.where(free, gains, 1)
    return HeadFit(head, gains, head.sign * np.nan_to_num(y - gains * x))


def _by_channel(layer: Layer, values: Array, samples: int) -> Array:
    """[channels, all else], from values that lie in memory as the layer wrote them."""
    before = samples if layer.channel_axis == 1 else values.size // layer.channels
    by_place = values.astype(np.float64).reshape(before, layer.channels, -1)
    return by_place.swapaxes(0, 1).reshape(layer.channels, -1)
