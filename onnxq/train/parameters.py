"""What every float trainer does to a model's layers and grids: read them off a state, and learn.

The layer computes exp(gain) × round(latent) · (x − centre) + offset. Measuring the input from its
mean, and giving each channel a gain, restores the easy training that BatchNorm gave before it was
folded: a weight that moves to another code leaves its channel's mean output where it was.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxq.calibrate.patches import (
    by_group,
    draw_positions,
    output_shape,
    patches_at,
    position_count,
)
from onnxq.calibrate.samples import Samples
from onnxq.calibrate.stream import watch_floats
from onnxq.fit.layers import LayerForm, quantized_weights
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, find_layers
from onnxq.numerics.qparams import SMALLEST_SCALE, QParams, ScaleForm
from onnxq.numerics.weights import WeightQParams
from onnxq.spec.model import Lowered, QuantizedWeights, Quantizer
from onnxq.train.checkpoint import State
from onnxq.train.fake_quantization import FakeQuantValues, LossGradients

# Runs are short, and after drift the gradient changes fast. So its size is soon forgotten, and a
# share of each step follows the newest gradient, where momentum alone would lag and overshoot.
_SQUARE_MEMORY, _NEWEST_SHARE = 0.95, 0.3
# Gradients this far below the others in their array are noise, and get no full step.
_NEGLIGIBLE = 1e-3
_TINY = 1e-30


@dataclass(frozen=True)
class Rates:
    lr: float | None  # None leaves it to the trainer
    momentum: float
    weight_decay: float


def with_moments(values: State) -> State:
    """The values, and for each the running means of its gradient and of that squared."""
    zeros = {
        f"{kind} {name}": np.zeros(array.shape, np.float32)
        for kind in ("mean", "square")
        for name, array in values.items()
    }
    return values | zeros | {"count": np.zeros((), np.int64)}


def observed(state: State, gradients: Mapping[str, Array], momentum: float) -> State:
    """The state, with one more step's gradients in its running means."""
    new = state | {"count": np.array(state["count"] + 1)}
    for name, gradient in gradients.items():
        mean, square = f"mean {name}", f"square {name}"
        gradient = _squarable(gradient)
        new[mean] = state[mean] + (1 - momentum) * (gradient - state[mean])
        new[square] = state[square] + (1 - _SQUARE_MEMORY) * (gradient * gradient - state[square])
    return new


def moments(state: State, name: str, momentum: float) -> tuple[Array, Array]:
    """The gradient's recent mean and root mean square."""
    count = int(state["count"])
    mean = state[f"mean {name}"] / (1 - momentum**count)
    return mean, np.sqrt(state[f"square {name}"] / (1 - _SQUARE_MEMORY**count))


def direction(state: State, name: str, gradient: Array, momentum: float) -> Array:
    """Uphill, with values of about 1 where the gradient is steady. `state` has observed it."""
    mean, size = moments(state, name, momentum)
    mean += _NEWEST_SHARE * (_squarable(gradient) - mean)
    return mean / (size + (_NEGLIGIBLE * size.mean() + _TINY))


def _squarable(gradient: Array) -> Array:
    return np.clip(gradient, -1e18, 1e18).astype(np.float32, copy=False)


_CENTRING_SAMPLES = 64
_CENTRING_PATCHES = 2048
_CELL = 0.49  # of a code: how far a latent weight may lie from it and still round to it


@dataclass(frozen=True)
class Scale:
    """What a layer reads and gives in the float model."""

    centre: Array  # [groups, columns, 1]: the mean of its input
    spread: Array  # [groups, channels, 1]: the standard deviation of its output


@dataclass(frozen=True)
class Numbers:
    """Rows are [groups, channels, columns], and the others [groups, channels, 1]."""

    latent: Array
    gain: Array
    offset: Array


def measure_scales(lowered: Lowered, samples: Samples) -> dict[str, Scale]:
    """For the layers that have a bias."""
    layers = [
        layer
        for name, layer in find_layers(lowered.graph).items()
        if name in lowered.weight_bits and layer.weight_only is None and not layer.batched
    ]
    samples = samples.first(_CENTRING_SAMPLES)
    quota = -(-_CENTRING_PATCHES // samples.batches)
    readers: dict[str, list[Layer]] = {}
    for layer in layers:
        readers.setdefault(layer.input.name, []).append(layer)
    seen: dict[str, dict[int, tuple[Array, Array]]] = {layer.name: {} for layer in layers}

    def watch(batch: int, values: Mapping[str, Array]) -> None:
        for layer, tensor in ((layer, v) for n, v in values.items() for layer in readers[n]):
            count = position_count(layer, output_shape(layer, tensor.shape))
            if count and np.isfinite(tensor).all():
                positions = draw_positions(count, quota, samples.rng(batch))
                patches = by_group(layer, patches_at(layer, tensor, positions)).mT
                seen[layer.name][batch] = patches.mean(-1, keepdims=True), layer.rows() @ patches

    watch_floats(lowered.graph, samples, [found[0].input for found in readers.values()], watch)
    return {name: _scale([by[b] for b in sorted(by)]) for name, by in seen.items() if by}


def _scale(batches: list[tuple[Array, Array]]) -> Scale:
    centres, outputs = zip(*batches, strict=True)
    return Scale(np.mean(centres, axis=0), np.concatenate(outputs, -1).std(-1, keepdims=True))


def lattice_of(form: LayerForm, encoded: QuantizedWeights) -> WeightQParams:
    """The lattice that fitted codes lie on."""
    bits, groups = form.row_bits, form.layer.groups
    strides = np.ones((1, 1, 1), np.float32)
    if encoded.strides is not None:
        coarse = bits < bits.max(-1, keepdims=True)
        strides = np.where(coarse, encoded.strides.reshape(groups, -1, 1), strides)
    return form.rules.qparams(encoded.scales.reshape(groups, -1, 1), bits, strides)


def real_bias(encoded: QuantizedWeights, input_scale: float | None) -> Array:
    if encoded.bias is None:
        return np.zeros_like(encoded.scales)
    if input_scale is None:
        return encoded.bias
    return (encoded.bias * (encoded.scales * np.float32(input_scale))).astype(np.float32)


def first_numbers(
    form: LayerForm, encoded: QuantizedWeights, centre: Array, leeway: float
) -> Numbers:
    """Numbers that give the fitted codes.

    Each weight starts as near the float one as it can within the share `leeway` of its code's cell.
    """
    layer, lattice = form.layer, lattice_of(form, encoded)
    rows, reach = (
        layer.rows(encoded.weight(layer)),
        leeway * _CELL * lattice.scales * lattice.strides,
    )
    bias = real_bias(encoded, form.input_scale)
    offset = rows @ centre + bias.reshape(layer.groups, -1, 1)
    return Numbers(np.clip(layer.rows(), rows - reach, rows + reach), np.zeros_like(offset), offset)


def within_reach(latent: Array, lattice: WeightQParams) -> Array:
    """A weight far past the last code would take many steps to come back."""
    low, high = lattice.bounds()
    reach = _CELL * lattice.strides
    return np.clip(latent, (low - reach) * lattice.scales, (high + reach) * lattice.scales)


def nearly(steps: Array | float, form: ScaleForm) -> Array:
    """What to round up, so that a step of this form does not jump at the least rise."""
    bits = {"fixed": form.bits, "pow2": 1, "float": np.inf}[form.scales]
    return np.asarray(steps, np.float64) * (1 - 2.0 ** -(bits + 1))


def encode(
    form: LayerForm, lattice: WeightQParams, numbers: Numbers, centre: Array, biased: bool
) -> QuantizedWeights:
    """Valid codes, steps and bias. `lattice` is the one at a gain of zero."""
    gain, rules = np.exp(numbers.gain), form.rules
    rows = numbers.latent * gain
    # The offset bounds the bias closely enough for an accumulator with room to spare.
    least = form.least_scales((numbers.offset - rows @ centre) * biased) / 16
    steps = np.maximum(nearly(lattice.scales * gain, rules.form), np.maximum(least, SMALLEST_SCALE))
    tied = np.repeat(steps.reshape(-1, rules.tied).max(1), rules.tied).reshape(steps.shape)
    lattice = replace(lattice, scales=rules.form.snap_layer(tied))
    codes = lattice.nearest(rows)
    bias = (numbers.offset - codes @ centre * lattice.scales) * biased
    return quantized_weights(form, codes, lattice, bias)


RANGES = "ranges"  # in a state: the logarithm of the factor by which each site's range has grown
_WIDEST_LOG = 5.0  # of a gain or such a factor
# Gains and ranges are few and see every sample, so they take longer steps than weights. An offset
# moves all of a channel's outputs the same way, and takes shorter ones.
_GAIN_PACE, _OFFSET_PACE, _RANGE_PACE = 2.0, 0.7, 3.0


@dataclass(frozen=True)
class Learner:
    """One layer."""

    form: LayerForm
    fitted: QuantizedWeights
    scale: Scale

    @classmethod
    def of(cls, form: LayerForm, fitted: QuantizedWeights, scale: Scale | None) -> "Learner":
        """Only a layer that has a bias can be centred."""
        layer = form.layer
        if scale is None or fitted.bias is None:
            centre = np.zeros((layer.groups, layer.columns, 1), np.float32)
            scale = Scale(centre, np.zeros_like(layer.rows()[..., :1]))
        return cls(form, fitted, scale)

    @property
    def keys(self) -> list[str]:
        return [f"{part} {self.form.layer.name}" for part in ("latent", "gain", "offset")]

    def numbers(self, state: State) -> Numbers:
        return Numbers(*(state[key] for key in self.keys))

    def start(self, leeway: float) -> State:
        numbers = first_numbers(self.form, self.fitted, self.scale.centre, leeway)
        return dict(zip(self.keys, vars(numbers).values(), strict=True))

    def codes(self, state: State, form: LayerForm, lattice: WeightQParams) -> QuantizedWeights:
        biased = self.fitted.bias is not None
        return encode(form, lattice, self.numbers(state), self.scale.centre, biased)

    def centred(self, slopes: LossGradients) -> tuple[Array, Array]:
        """The gradients of the real weights, as rows, and of the offset."""
        layer = self.form.layer
        rows = layer.rows(slopes.weights[layer.name])
        bias = slopes.biases.get(layer.name, np.zeros(layer.channels, np.float32))
        offset = bias.reshape(layer.groups, -1, 1)
        return rows - offset * self.scale.centre.mT, offset

    def gradients(self, setting: FakeQuantValues, slopes: LossGradients) -> dict[str, Array]:
        layer, tied = self.form.layer, self.form.rules.tied
        rows, offset = self.centred(slopes)
        gain = np.einsum("gcw,gcw->gc", rows, layer.rows(setting.weights[layer.name]))
        gain = np.repeat(gain.reshape(-1, tied).sum(1), tied).reshape(offset.shape)
        return dict(zip(self.keys, (rows, gain, offset), strict=True))

    def move(self, state: State, shares: Sequence[Array]) -> Numbers:
        """A weight's step is a share of its channel's RMS, and an offset's of its output's."""
        size = np.sqrt(np.square(self.numbers(state).latent).mean(-1, keepdims=True))
        latent, gain, offset = shares
        return Numbers(size * latent, _GAIN_PACE * gain, _OFFSET_PACE * self.scale.spread * offset)

    def moved(
        self,
        state: State,
        uphill: Callable[[str], Array],
        lattice: WeightQParams,
        lr: float,
        decay: float,
    ) -> State:
        old = self.numbers(state)
        move = self.move(state, [-lr * uphill(key) for key in self.keys])
        new = (
            within_reach(old.latent + move.latent, lattice),
            np.clip(old.gain + move.gain - lr * decay, -_WIDEST_LOG, _WIDEST_LOG),
            old.offset + move.offset,
        )
        return dict(zip(self.keys, new, strict=True))


def grown(qparams: QParams, log_factor: float, form: ScaleForm) -> QParams:
    if not log_factor:
        return qparams
    return replace(
        qparams, scale=float(form.snap(nearly(qparams.scale * np.exp(log_factor), form)))
    )


def learn(
    state: State,
    learners: Sequence[tuple[Learner, WeightQParams]],
    quantizers: Sequence[Quantizer],
    setting: FakeQuantValues,
    slopes: LossGradients,
    rates: Rates,
    lr: float,
    others: Mapping[str, Array],
) -> State:
    """One step for the layers and the ranges. The `others` gradients are only recorded."""
    # A weight that several layers share is stored once, and must stay the same in all.
    moving = [
        (learner, lattice)
        for learner, lattice in learners
        if learner.form.layer.name in slopes.weights and not learner.form.layer.shared
    ]
    gradients = {
        RANGES: np.array([slopes.log_steps.get(quantizer, 0.0) for quantizer in quantizers]),
        **others,
    }
    for learner, _ in moving:
        gradients |= learner.gradients(setting, slopes)
    state = observed(state, gradients, rates.momentum)

    def uphill(key: str) -> Array:
        return direction(state, key, gradients[key], rates.momentum)

    for learner, lattice in moving:
        state |= learner.moved(state, uphill, lattice, lr, rates.weight_decay)
    if quantizers:
        ranges = state[RANGES] - _RANGE_PACE * lr * uphill(RANGES)
        state[RANGES] = np.clip(ranges, -_WIDEST_LOG, _WIDEST_LOG)
    return state
