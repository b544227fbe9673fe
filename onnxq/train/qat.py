"""Quantization-aware training at fixed bit widths, in float arithmetic.

A layer computes exp(gain) × round(latent) · (x − mean input) + offset. Centring the input, and
giving each channel a gain, restores the easy training that BatchNorm gave before it was folded: a
weight that rounds to another value leaves its channel's mean output where it was.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from onnxq.calibrate.patches import by_group, draw_positions, output_shape, patches_at
from onnxq.calibrate.samples import Samples
from onnxq.calibrate.stream import watch_floats
from onnxq.fit.layers import LayerForm, quantized_weights
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, find_layers
from onnxq.numerics.qparams import SMALLEST_SCALE, QParams, ScaleForm
from onnxq.numerics.weights import WeightQParams, tie
from onnxq.runtime.session import Session
from onnxq.spec.model import Encodings, Placement, QuantizedModel, QuantizedWeights, Quantizer
from onnxq.train import TUNING
from onnxq.train.checkpoint import State
from onnxq.train.eigenbasis import Eigenbases
from onnxq.train.fake_quantization import (
    BackwardPass,
    FakeQuantGraph,
    FakeQuantValues,
    LossGradients,
)
from onnxq.train.head import fit_head, with_room_for_labels
from onnxq.train.loop import TrainingRun
from onnxq.train.objective import TrainingBatch
from onnxq.train.stored import StoredModel

RANGES = "ranges"  # in a state: the logarithm of the factor by which each quantizer's range grew
_WIDEST_LOG = 5.0  # of such a factor
_WIDEST_GAIN = 20.0  # a regressor's targets may be in any unit
_HALF_INTERVAL = 0.49  # how far a latent weight may lie from an integer and surely round to it
_NEGLIGIBLE = 1e-3  # gradients this far below the others in their array are noise
_TINY = 1e-30
_TRIAL_LR = 1e-4  # small enough that the outputs move in proportion


@dataclass(frozen=True)
class LayerStats:
    """Of a layer in the float model."""

    input_mean: Array  # [groups, columns, 1]
    output_std: Array  # [groups, channels, 1]


def measure_stats(model: QuantizedModel, samples: Samples) -> dict[str, LayerStats]:
    """For the layers that have a bias."""
    readers: dict[str, list[Layer]] = {}
    for name, layer in find_layers(model.lowered.graph).items():
        if name in model.encodings.layers and layer.weight_only is None and not layer.batched:
            readers.setdefault(layer.input.name, []).append(layer)
    samples = samples.first(TUNING.mean_samples)
    quota = -(-TUNING.mean_patches // samples.batches)
    seen: dict[str, dict[int, tuple[Array, Array]]] = {}

    def record(batch: int, values: Mapping[str, Array]) -> None:
        for layer, tensor in ((layer, v) for n, v in values.items() for layer in readers[n]):
            shape = output_shape(layer, tensor.shape)
            if all(shape) and np.isfinite(tensor).all():
                positions = draw_positions(layer, shape, quota, samples.rng(batch))
                patches = by_group(layer, patches_at(layer, tensor, positions)).mT
                found = patches.mean(-1, keepdims=True), layer.rows() @ patches
                seen.setdefault(layer.name, {})[batch] = found

    def joined(batches: Mapping[int, tuple[Array, Array]]) -> LayerStats:
        means, outputs = zip(*(batches[batch] for batch in sorted(batches)), strict=True)
        return LayerStats(np.mean(means, 0), np.concatenate(outputs, -1).std(-1, keepdims=True))

    watch_floats(model.lowered.graph, samples, readers, record)
    return {name: joined(seen[name]) for name in sorted(seen)}


@dataclass(frozen=True)
class TrainableLayer:
    """Its parameters are latent weights as rows, and a gain and an offset for each channel."""

    form: LayerForm
    qparams: WeightQParams  # at a gain of zero
    stats: LayerStats
    biased: bool
    gain_lr_factor: float = TUNING.gain_lr_factor

    @classmethod
    def of(cls, form: LayerForm, fitted: QuantizedWeights, stats: LayerStats | None) -> Self:
        """With the fitted scales. Only a layer that has a bias can be centred."""
        layer, bits = form.layer, form.row_bits
        if stats is None or fitted.bias is None:
            mean = np.zeros((layer.groups, layer.columns, 1), np.float32)
            stats = LayerStats(mean, np.zeros_like(layer.rows()[..., :1]))
        strides = np.ones((1, 1, 1), np.float32)
        if fitted.strides is not None:
            coarse = bits < bits.max(-1, keepdims=True)
            strides = np.where(coarse, fitted.strides.reshape(layer.groups, -1, 1), strides)
        qparams = form.rules.qparams(fitted.scales.reshape(layer.groups, -1, 1), bits, strides)
        return cls(form, qparams, stats, fitted.bias is not None)

    @property
    def layer(self) -> Layer:
        return self.form.layer

    @property
    def keys(self) -> list[str]:
        """Of its parameters in a state."""
        return [f"{part} {self.layer.name}" for part in ("latent", "gain", "offset")]

    def reading(self, qparams: QParams | None) -> Self:
        """With its bias on the scale of this input, or with None a real one."""
        scale = qparams.scale if qparams else None
        return replace(self, form=replace(self.form, input_scale=scale))

    def start(self, fitted: QuantizedWeights, leeway: float) -> State:
        """Parameters that give the fitted values.

        Each weight is as near the float one as the share `leeway` of its rounding interval allows.
        """
        layer, rows = self.layer, self.layer.rows(fitted.weight(self.layer))
        margin = leeway * _HALF_INTERVAL * self.qparams.scales * self.qparams.strides
        latent = np.clip(layer.rows(), rows - margin, rows + margin)
        offset = rows @ self.stats.input_mean + self._real_bias(fitted).reshape(layer.groups, -1, 1)
        return dict(zip(self.keys, (latent, np.zeros_like(offset), offset), strict=True))

    def quantized(self, state: State) -> QuantizedWeights:
        """Valid quantized values, scales and bias."""
        latent, gain, offset = (state[key] for key in self.keys)
        factor, rules, mean = np.exp(gain), self.form.rules, self.stats.input_mean
        rows = latent * factor
        # The offset bounds the bias closely enough for an accumulator with room to spare.
        least = self.form.least_scales((offset - rows @ mean) * self.biased) / 16
        scales = _just_under(self.qparams.scales * factor, rules.form)
        scales = tie(np.maximum(scales, np.maximum(least, SMALLEST_SCALE)), rules.tied, np.maximum)
        qparams = replace(self.qparams, scales=rules.form.snap_layer(scales))
        values = qparams.nearest(rows)
        bias = (offset - values @ mean * qparams.scales) * self.biased
        return quantized_weights(self.form, values, qparams, bias)

    def fake_quantized(self, state: State) -> tuple[Array, Array]:
        """The real weight and bias that the quantized ones stand for."""
        quantized = self.quantized(state)
        return quantized.weight(self.layer), self._real_bias(quantized)

    def centred(self, found: LossGradients) -> tuple[Array, Array]:
        """The gradients of the real weights, as rows, and of the offset."""
        layer = self.layer
        bias = found.biases.get(layer.name, np.zeros(layer.channels, np.float32))
        offset = bias.reshape(layer.groups, -1, 1)
        return layer.rows(found.weights[layer.name]) - offset * self.stats.input_mean.mT, offset

    def gradients(self, found: LossGradients) -> State:
        """Of its parameters. Rounding passes them straight through."""
        if (name := self.layer.name) not in found.weights:
            return {self.keys[2]: found.biases[name].reshape(self.layer.groups, -1, 1)}
        rows, offset = self.centred(found)
        gain = np.einsum("gcw,gcw->gc", rows, self.layer.rows(found.at.weights[name]))
        gain = tie(gain, self.form.rules.tied, np.add).reshape(offset.shape)
        return dict(zip(self.keys, (rows, gain, offset), strict=True))

    def sizes(self, state: State) -> Array:
        """The RMS of each channel's latent weights."""
        latent = state[self.keys[0]]
        return np.sqrt(np.vecdot(latent, latent)[..., None] / latent.shape[-1])

    def changes(self, state: State, updates: State) -> tuple[Array, Array, Array]:
        """A weight's update counts in its channel's RMS, and an offset's in its output's."""
        size = self.sizes(state)
        latent, gain, offset = (updates.get(key, np.zeros_like(size)) for key in self.keys)
        offset = TUNING.offset_lr_factor * self.stats.output_std * offset
        return size * latent, self.gain_lr_factor * gain, offset

    def updated(self, state: State, updates: State, decay: float) -> State:
        changes = zip(self.keys, self.changes(state, updates), strict=True)
        latent, gain, offset = (state[key] + change for key, change in changes)
        # A weight far past the last quantized value would take many steps to come back.
        (low, high), scales = self.qparams.bounds(), self.qparams.scales
        margin = _HALF_INTERVAL * self.qparams.strides
        latent = np.clip(latent, (low - margin) * scales, (high + margin) * scales)
        gain = np.clip(gain - decay, -_WIDEST_GAIN, _WIDEST_GAIN)
        moved = dict(zip(self.keys, (latent, gain, offset), strict=True))
        return {key: moved[key] for key in updates}

    def _real_bias(self, quantized: QuantizedWeights) -> Array:
        if quantized.bias is None:
            return np.zeros_like(quantized.scales)
        if self.form.input_scale is None:
            return quantized.bias
        unit = quantized.scales * np.float32(self.form.input_scale)
        return (quantized.bias * unit).astype(np.float32)


def _just_under(scales: Array | float, form: ScaleForm) -> Array:
    """What to round up, so that a scale of this form does not jump at the least rise."""
    bits = {"fixed": form.bits, "pow2": 1, "float": np.inf}[form.scales]
    return np.asarray(scales, np.float64) * (1 - 2.0 ** -(bits + 1))


@dataclass(frozen=True)
class StartingPoint:
    """All that a trainer needs to begin, and to read its later states."""

    model: StoredModel  # learned gains and ranges are factors of its scales
    stats: Mapping[str, LayerStats]
    state: State


@dataclass(frozen=True)
class QatTrainer:
    """A state holds the parameters, and Adam's means of each one's gradient and of its square."""

    run: TrainingRun
    origin: StartingPoint
    lr: float

    @cached_property
    def layers(self) -> dict[str, TrainableLayer]:
        model, trainable = self.origin.model, {}
        layers, depth = find_layers(model.lowered.graph), _depth(self.run, model)
        for name, fitted in model.encodings.layers.items():
            form = LayerForm.within(model, layers[name], self.run.job.scheme)
            own = TrainableLayer.of(form, fitted, self.origin.stats.get(name))
            trainable[name] = replace(own, gain_lr_factor=TUNING.gain_lr_factor / depth)
        return trainable

    @property
    def stepping(self) -> dict[str, TrainableLayer]:
        """The layers, as a step changes them."""
        return self.layers

    @cached_property
    def bases(self) -> dict[str, Eigenbases]:
        """For the layers whose weights are fine enough to take long steps."""
        return {
            name: Eigenbases.of(own.keys[0], own.layer.rows())
            for name, own in self.stepping.items()
            if self.run.takes_long_steps and self.run.trains.weights(name)
            if own.qparams.bits.min() >= TUNING.fine_bits
        }

    @cached_property
    def weight_lr_factors(self) -> dict[str, float]:
        """Of those layers. They rise from the first trained layer to the last."""
        names = list(filter(self.run.trains.weights, self.layers))
        growth = min(TUNING.lr_growth ** len(names), TUNING.most_lr_growth)
        usual = TUNING.eigenbasis_lr_factor / _depth(self.run, self.origin.model)
        if not any(n.layer.op == "Conv" and n.layer.weight.ndim > 3 for n in self.layers.values()):
            usual = min(usual, 1.0)
        most, factors = max(TUNING.highest_weight_lr / (self.lr or 1), 1), {}
        for name, rise in zip(names, growth ** np.linspace(-0.5, 0.5, len(names)), strict=True):
            if name in self.bases:
                own = usual if self.bases[name].sizes else 1.0
                own = TUNING.depthwise_lr_factor if self.layers[name].layer.depthwise else own
                factors[name] = min(own * float(rise), most)
        return factors

    @cached_property
    def placement(self) -> Placement:
        return self.origin.model.placement

    @cached_property
    def backward(self) -> BackwardPass:
        lowered = self.origin.model.lowered
        return BackwardPass(self.run, lowered, self.placement, self.values(self.start()))

    def start(self, **others: Array) -> State:
        ranges = np.zeros(len(self.placement.quantizers), np.float32)
        state = self.origin.state | {RANGES: ranges} | others
        for kind, name in itertools.product(("mean", "square"), list(state)):
            state[f"{kind} {name}"] = np.zeros(state[name].shape, np.float32)
        for bases in self.bases.values():
            state |= bases.start()
        return state | {"count": np.zeros((), np.int64)}

    def step(
        self, state: State, batches: Iterable[TrainingBatch], lr_factor: float
    ) -> tuple[State, float]:
        found = self.backward.run(self.values(state), batches)
        return self._adam_step(state, found, lr_factor * self.lr), found.loss

    def model_of(self, state: State) -> QuantizedModel:
        activations, layers = self._at_learned_ranges(state)
        weights = {name: layer.quantized(state) for name, layer in layers.items()}
        return replace(self.origin.model, encodings=Encodings(activations, weights))

    def values(self, state: State) -> FakeQuantValues:
        """Exactly those of the model that would be written."""
        activations, layers = self._at_learned_ranges(state)
        values = FakeQuantValues(quantizers={key: [own] for key, own in activations.items()})
        for name, layer in layers.items():
            values.weights[name], bias = layer.fake_quantized(state)
            if layer.biased:
                values.biases[name] = bias
        return values

    def _at_learned_ranges(
        self, state: State
    ) -> tuple[dict[Quantizer, QParams], dict[str, TrainableLayer]]:
        """The activations' qparams, and the layers with their biases on those scales."""
        activations = self._grown(state, self.origin.model.encodings.activations)
        read = partial(Encodings(activations, {}).input_qparams, self.placement)
        return activations, {name: own.reading(read(name)) for name, own in self.layers.items()}

    def _grown(self, state: State, fitted: Mapping[Quantizer, QParams]) -> dict[Quantizer, QParams]:
        """Those that are placed, each with its range larger by the learned factor."""
        form = self.run.job.scheme.scale_form
        log_factors = dict(zip(self.placement.quantizers, state[RANGES].tolist(), strict=True))
        grown = {key: qparams for key, qparams in fitted.items() if key in log_factors}
        for quantizer, qparams in grown.items():
            if log_factor := log_factors[quantizer]:
                scale = form.snap(_just_under(qparams.scale * np.exp(log_factor), form))
                grown[quantizer] = replace(qparams, scale=float(scale))
        return grown

    def _adam_step(self, state: State, found: LossGradients, lr: float) -> State:
        # A weight that several layers share is stored once, and must stay the same in all.
        moving = [
            own for n, own in self.stepping.items() if n in found.layers and not own.layer.shared
        ]
        state = state | {"count": np.array(state["count"] + 1)}
        for layer in moving:
            updates = {key: -lr * up for key, up in self._directions(state, layer, found).items()}
            decay = lr * self.run.options.weight_decay
            state |= layer.updated(state, self.learned(layer, updates), decay)
        if state[RANGES].size:
            change = TUNING.range_lr_factor * lr * self._uphill(state, RANGES, found.log_scales)
            state[RANGES] = np.clip(state[RANGES] - change, -_WIDEST_LOG, _WIDEST_LOG)
        return state

    def learned(self, layer: TrainableLayer, updates: State) -> State:
        """Those that are made. A last layer would learn that most classes never occur."""
        if not self.run.keeps_rounding:
            return updates
        last = layer.layer.name == next(reversed(self.layers))
        return {} if last else {key: own for key, own in updates.items() if key != layer.keys[0]}

    def _directions(self, state: State, layer: TrainableLayer, found: LossGradients) -> State:
        """Uphill, for each of the layer's parameters that has a gradient."""
        gradients, name, latent = layer.gradients(found), layer.layer.name, layer.keys[0]
        bases = self.bases.get(name) if latent in gradients else None
        if bases:
            gradients[latent] = bases.entered(state, layer.sizes(state) * gradients[latent])
        directions = {key: self._uphill(state, key, own) for key, own in gradients.items()}
        if bases:
            directions[latent] = self.weight_lr_factors[name] * bases.left(
                state, directions[latent]
            )
        return directions

    def _uphill(self, state: State, name: str, gradient: Array) -> Array:
        """Adam's direction, about 1 in size where the gradient is steady."""
        gradient, mean, size = self._add_to_moments(state, name, gradient)
        mean += TUNING.newest_gradient_share * (gradient - mean)
        return mean / (size + (_NEGLIGIBLE * size.mean() + _TINY))

    def _add_to_moments(self, state: State, name: str, gradient: Array) -> tuple[Array, ...]:
        """Changes `state`. Gives the gradient in float32, and its recent mean and RMS."""
        beta1, beta2, count = self.run.options.momentum, TUNING.adam_beta2, int(state["count"])
        # Its square must stay finite.
        gradient = np.clip(gradient, -1e18, 1e18).astype(np.float32, copy=False)
        mean, square = state[f"mean {name}"], state[f"square {name}"]
        state[f"mean {name}"] = mean = mean + (1 - beta1) * (gradient - mean)
        state[f"square {name}"] = square = square + (1 - beta2) * (gradient * gradient - square)
        return gradient, mean / (1 - beta1**count), np.sqrt(square / (1 - beta2**count))


def _depth(run: TrainingRun, model: QuantizedModel) -> float:
    """As a multiple of a shallow model's. The integer step has no gains, and its own factor."""
    counts = run.objective.labelled and not run.job.trains_in_integers
    learning = sum(map(run.trains.weights, model.encodings.layers))
    return max(learning / TUNING.shallow_layers, 1) if counts else 1


def starting_point(
    run: TrainingRun, fitted: QuantizedModel, trained: bool = False
) -> StartingPoint:
    """Its state gives the fitted model, with the last layer adjusted unless it is `trained`."""
    fit = None if trained else fit_head(run, fitted)
    model = with_room_for_labels(run, fitted, fit)
    stats, state = measure_stats(model, run.job.samples), State()
    start = StartingPoint(model, stats, state)
    with_labels = TUNING.refitted_leeway if trained else 1.0
    leeway = with_labels if run.objective.labelled else TUNING.distilling_leeway
    layers = QatTrainer(run, start, 0).layers
    for name, layer in layers.items():
        state |= layer.start(model.encodings.layers[name], leeway)
    if fit:
        own = layers[fit.head.layer.name]
        _, gain, offset = own.keys
        gains, shifts = (
            v.astype(np.float32).reshape(state[gain].shape) for v in (fit.gains, fit.shifts)
        )
        state |= {gain: np.log(gains), offset: gains * state[offset] + shifts}
        stats[own.layer.name] = replace(own.stats, output_std=gains * own.stats.output_std)
    return start


def first_trainer(run: TrainingRun, fitted: QuantizedModel) -> QatTrainer:
    origin = run.checkpoint.kept("origin", StartingPoint, lambda: starting_point(run, fitted))
    lr = run.checkpoint.kept("lr", float, lambda: run.options.lr or measure_lr(run, origin))
    return QatTrainer(run, origin, lr)


def measure_lr(run: TrainingRun, origin: StartingPoint) -> float:
    """A share of the rate at which a step moves the outputs as far as their targets are."""
    trainer, objective = QatTrainer(run, origin, _TRIAL_LR), run.objective
    data, declared = run.viewed(run.data.take(TUNING.lr_samples)), run.job.samples.declared
    found = trainer.backward.run(trainer.values(trainer.start()), objective.batches(data))
    before, after = replace(found.at, quantizers={}), _after_trial_step(trainer, found)
    graph = FakeQuantGraph(origin.model.lowered.graph, Placement({}, {}), before, declared)
    session = Session(graph.builder.finish(graph.inputs, objective.outputs))
    distance = replace(objective, loss="kl" if objective.classes else "mse", on_targets=False)
    moved = 0.0
    for batch in objective.batches(data):
        first, second = (session.run(batch.feed | graph.feed(v)) for v in (before, after))
        moved += distance.measure(second, replace(batch, expected=first)) / len(data)
    full_rate = _TRIAL_LR * math.sqrt(max(found.loss, 0) / moved) if moved > 0 else 0.0
    share = TUNING.lr_share_with_labels if objective.labelled else TUNING.lr_share_without_labels
    if run.relies_on_refit:
        share = TUNING.lr_share_of_search
    share *= math.sqrt(_depth(run, origin.model))
    lr = share * full_rate * math.sqrt(min(run.batch_size / TUNING.lr_samples, 1))
    return min(lr, TUNING.highest_lr) if math.isfinite(lr) else 0.0


def _after_trial_step(trainer: QatTrainer, found: LossGradients) -> FakeQuantValues:
    """Adam's first step follows the gradients' signs. Nothing is rounded."""
    weights, biases = dict(found.at.weights), dict(found.at.biases)
    for name in found.layers:
        own = trainer.layers[name]
        updates = {key: -trainer.lr * np.sign(slope) for key, slope in own.gradients(found).items()}
        latent, gain, offset = own.changes(trainer.origin.state, trainer.learned(own, updates))
        change = latent * np.exp(trainer.origin.state[own.keys[1]]) + gain * own.layer.rows(
            weights[name]
        )
        weights[name] = weights[name] + own.layer.from_rows(change)
        if name in biases:
            biases[name] = biases[name] + (offset - change @ own.stats.input_mean).reshape(-1)
    return FakeQuantValues(weights, biases)
