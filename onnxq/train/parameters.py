"""The parameters that float training learns, and Adam's update of them.

A layer computes exp(gain) × round(latent) · (x − mean input) + offset. Centring the input, and
giving each channel a gain, restores the easy training that BatchNorm gave before it was folded: a
weight that rounds to another value leaves its channel's mean output where it was.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxq.calibrate.patches import by_group, draw_positions, output_shape, patches_at
from onnxq.calibrate.samples import Samples
from onnxq.calibrate.stream import watch_floats
from onnxq.fit.layers import LayerForm, quantized_weights
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, find_layers
from onnxq.numerics.qparams import SMALLEST_SCALE, QParams, ScaleForm
from onnxq.numerics.weights import WeightQParams, tie
from onnxq.options.commands import TrainingOptions
from onnxq.spec.model import Lowered, QuantizedWeights
from onnxq.train import TUNING
from onnxq.train.checkpoint import State
from onnxq.train.fake_quantization import LossGradients

RANGES = "ranges"  # in a state: the logarithm of the factor by which each quantizer's range grew
_WIDEST_LOG = 5.0  # of a gain or such a factor
_HALF_INTERVAL = 0.49  # how far a latent weight may lie from an integer and surely round to it
_NEGLIGIBLE = 1e-3  # gradients this far below the others in their array are noise
_TINY = 1e-30


@dataclass(frozen=True)
class LayerStats:
    """Of a layer in the float model."""

    input_mean: Array  # [groups, columns, 1]
    output_std: Array  # [groups, channels, 1]


def measure_stats(lowered: Lowered, samples: Samples) -> dict[str, LayerStats]:
    """For the layers that have a bias."""
    readers: dict[str, list[Layer]] = {}
    for name, layer in find_layers(lowered.graph).items():
        if name in lowered.weight_bits and layer.weight_only is None and not layer.batched:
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

    watch_floats(lowered.graph, samples, readers, record)
    return {name: joined(seen[name]) for name in sorted(seen)}


@dataclass(frozen=True)
class TrainableLayer:
    """Its parameters are latent weights as rows, and a gain and an offset for each channel."""

    form: LayerForm
    qparams: WeightQParams  # at a gain of zero
    stats: LayerStats
    biased: bool

    @classmethod
    def of(
        cls, form: LayerForm, fitted: QuantizedWeights, stats: LayerStats | None
    ) -> "TrainableLayer":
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

    def reading(self, input_scale: float | None) -> "TrainableLayer":
        """With its bias on another input scale, or with None a real one."""
        return replace(self, form=replace(self.form, input_scale=input_scale))

    def start(self, fitted: QuantizedWeights, leeway: float) -> State:
        """Parameters that give the fitted values.

        Each weight is as near the float one as the share `leeway` of its rounding interval allows.
        """
        layer, rows = self.layer, self.layer.rows(fitted.weight(self.layer))
        reach = leeway * _HALF_INTERVAL * self.qparams.scales * self.qparams.strides
        latent = np.clip(layer.rows(), rows - reach, rows + reach)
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
        rows, offset = self.centred(found)
        gain = np.einsum("gcw,gcw->gc", rows, self.layer.rows(found.at.weights[self.layer.name]))
        gain = tie(gain, self.form.rules.tied, np.add).reshape(offset.shape)
        return dict(zip(self.keys, (rows, gain, offset), strict=True))

    def changes(self, state: State, updates: Sequence[Array]) -> tuple[Array, Array, Array]:
        """A weight's update counts in its channel's RMS, and an offset's in its output's."""
        size = np.sqrt(np.square(state[self.keys[0]]).mean(-1, keepdims=True))
        latent, gain, offset = updates
        offset = TUNING.offset_lr_factor * self.stats.output_std * offset
        return size * latent, TUNING.gain_lr_factor * gain, offset

    def updated(self, state: State, updates: Sequence[Array], decay: float) -> State:
        changes = zip(self.keys, self.changes(state, updates), strict=True)
        latent, gain, offset = (state[key] + change for key, change in changes)
        # A weight far past the last quantized value would take many steps to come back.
        (low, high), scales = self.qparams.bounds(), self.qparams.scales
        reach = _HALF_INTERVAL * self.qparams.strides
        latent = np.clip(latent, (low - reach) * scales, (high + reach) * scales)
        gain = np.clip(gain - decay, -_WIDEST_LOG, _WIDEST_LOG)
        return dict(zip(self.keys, (latent, gain, offset), strict=True))

    def _real_bias(self, quantized: QuantizedWeights) -> Array:
        if quantized.bias is None:
            return np.zeros_like(quantized.scales)
        if self.form.input_scale is None:
            return quantized.bias
        unit = quantized.scales * np.float32(self.form.input_scale)
        return (quantized.bias * unit).astype(np.float32)


def grown(qparams: QParams, log_factor: float, form: ScaleForm) -> QParams:
    """An activation's qparams, with its range larger by a learned factor."""
    if not log_factor:
        return qparams
    scale = form.snap(_just_under(qparams.scale * np.exp(log_factor), form))
    return replace(qparams, scale=float(scale))


def _just_under(scales: Array | float, form: ScaleForm) -> Array:
    """What to round up, so that a scale of this form does not jump at the least rise."""
    bits = {"fixed": form.bits, "pow2": 1, "float": np.inf}[form.scales]
    return np.asarray(scales, np.float64) * (1 - 2.0 ** -(bits + 1))


def with_moments(parameters: State) -> State:
    """A first state: the parameters, and Adam's means of each gradient and of its square."""
    zeros = {
        f"{kind} {name}": np.zeros(array.shape, np.float32)
        for kind in ("mean", "square")
        for name, array in parameters.items()
    }
    return parameters | zeros | {"count": np.zeros((), np.int64)}


def moments(state: State, name: str, momentum: float) -> tuple[Array, Array]:
    """The gradient's recent mean and root mean square."""
    count = int(state["count"])
    mean = state[f"mean {name}"] / (1 - momentum**count)
    return mean, np.sqrt(state[f"square {name}"] / (1 - TUNING.adam_beta2**count))


def adam_step(
    state: State,
    layers: Iterable[TrainableLayer],
    found: LossGradients,
    others: Mapping[str, Array],
    lr: float,
    options: TrainingOptions,
) -> State:
    """`others` holds the gradient of the ranges, and any of which only the moments are kept."""
    # A weight that several layers share is stored once, and must stay the same in all.
    moving = [each for each in layers if each.layer.name in found.weights and not each.layer.shared]
    gradients = dict(others)
    for layer in moving:
        gradients |= layer.gradients(found)
    state = state | {"count": np.array(state["count"] + 1)}
    for name, gradient in gradients.items():
        # Its square must stay finite in float32.
        gradients[name] = gradient = np.clip(gradient, -1e18, 1e18).astype(np.float32, copy=False)
        mean, square = state[f"mean {name}"], state[f"square {name}"]
        state[f"mean {name}"] = mean + (1 - options.momentum) * (gradient - mean)
        state[f"square {name}"] = square + (1 - TUNING.adam_beta2) * (gradient * gradient - square)

    def uphill(name: str) -> Array:
        """About 1 in size where the gradient is steady."""
        mean, size = moments(state, name, options.momentum)
        mean += TUNING.newest_gradient_share * (gradients[name] - mean)
        return mean / (size + (_NEGLIGIBLE * size.mean() + _TINY))

    for layer in moving:
        updates = [-lr * uphill(key) for key in layer.keys]
        state |= layer.updated(state, updates, lr * options.weight_decay)
    if state[RANGES].size:
        ranges = state[RANGES] - TUNING.range_lr_factor * lr * uphill(RANGES)
        state[RANGES] = np.clip(ranges, -_WIDEST_LOG, _WIDEST_LOG)
    return state
