"""The quantized values that a layer's weights may take, and the choice of each channel's scale.

Weights are rows of shape [groups, channels, columns].
"""

from dataclasses import dataclass, replace

import numpy as np

from onnxq.numerics import Array
from onnxq.numerics.qparams import INT8_PER_CHANNEL, SMALLEST_SCALE, QuantSpec, ScaleForm

# x86 without VNNI adds neighbouring uint8 × int8 products in 16 bits: 255 × 128 still fits.
PAIR_LIMIT = 128
_NO_STRIDES = np.ones((1, 1, 1), np.float32)


@dataclass(frozen=True)
class WeightRules:
    """What the device and the kernels demand of one layer's weights."""

    form: ScaleForm
    pairs: bool = False  # columns 2j and 2j + 1 may sum to PAIR_LIMIT at most
    tied: int = 1  # this many channels in a row share a scale
    spec: QuantSpec = INT8_PER_CHANNEL

    def qparams(self, scales: Array, bits: Array, strides: Array = _NO_STRIDES) -> "WeightQParams":
        return WeightQParams(scales, bits, strides, self.limits_pairs(bits), self.spec)

    def limits_pairs(self, bits: Array) -> bool:
        """Narrow weights are too small to overflow a pair."""
        return self.pairs and bool((bits == self.spec.storage_bits).any())


@dataclass(frozen=True)
class WeightQParams:
    scales: Array  # [groups, channels, 1]
    bits: Array  # [groups, channels, 1], or one per weight
    strides: Array  # a weight with fewer bits than its channel's others takes every n-th value
    pairs: bool
    spec: QuantSpec = INT8_PER_CHANNEL
    shifts: Array | None = None  # like `scales`: how far a zero point moves the bounds

    @classmethod
    def shifted(cls, scales: Array, bits: int, shifts: Array) -> "WeightQParams":
        return cls(scales, np.full((1, 1, 1), bits), _NO_STRIDES, False, shifts=shifts)

    def bounds(self) -> tuple[Array, Array]:
        """The lowest and highest value. Most runtimes refuse the storage type's own minimum."""
        half = np.exp2(self.bits - 1, dtype=np.float32)
        least = -np.iinfo(self.spec.dtype).max
        low, high = np.maximum(-half * self.strides, least), (half - 1) * self.strides
        return (low, high) if self.shifts is None else (low + self.shifts, high + self.shifts)

    def nearest(self, rows: Array) -> Array:
        low, high = self.bounds()
        wanted = rows / self.scales
        quantized = snap(wanted, low, high, self.strides)
        if self.pairs and rows.shape[-1] > 1:
            second = np.s_[..., 1::2]
            limits = (low, high, self.strides)
            low, high, strides = (a[second] if a.shape[-1] > 1 else a for a in limits)
            first = quantized[..., :-1:2]
            quantized[second] = snap(wanted[second], *beside(first, low, high), strides)
        return quantized


def snap(wanted: Array, low: Array, high: Array, strides: Array) -> Array:
    """The nearest multiple of the stride within the bounds."""
    if strides.size == 1 and strides.item() == 1:
        rounded: Array = np.rint(wanted)
        return np.minimum(np.maximum(rounded, low, out=rounded), high, out=rounded)
    return np.clip(np.rint(wanted / strides), np.ceil(low / strides), high // strides) * strides


def beside(partner: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """The bounds of a weight whose partner in the pair is already chosen."""
    return np.maximum(low, -PAIR_LIMIT - partner), np.minimum(high, PAIR_LIMIT - partner)


def widest_pairs(rows: Array) -> Array:
    return np.abs(rows[..., :-1:2] + rows[..., 1::2]).max(-1, keepdims=True, initial=0)


def choose_weight_qparams(
    rows: Array,
    bits: Array,
    rules: WeightRules,
    importance: Array | None = None,
    least_scales: Array | float = 0.0,
    slack: float = 1.0,
) -> WeightQParams:
    """Each channel's scale: from its absolute maximum, and if narrow, shrunk to the least error.

    `importance` [groups, 1, columns] weighs each column's error. A scale is shrunk by `slack` less.
    """
    widest = bits.max(-1, keepdims=True)
    uniform = bool((bits == widest).all())
    qparams = rules.qparams(np.ones((1, 1, 1), np.float32), widest)
    low, high = qparams.bounds()
    scales = np.maximum(rows.max(-1, keepdims=True) / high, rows.min(-1, keepdims=True) / low)
    if qparams.pairs:
        scales = np.maximum(scales, widest_pairs(rows) / (PAIR_LIMIT - 0.01))
    # An all-zero channel takes the layer's largest scale, so that its bias fits as the others' do.
    scales = np.where(scales > 0, scales, scales.max() or 1 / np.iinfo(rules.spec.dtype).max)

    def settled(wanted: Array) -> WeightQParams:
        wanted = np.maximum(wanted, np.maximum(least_scales, SMALLEST_SCALE))
        return replace(qparams, scales=rules.form.snap_layer(tie(wanted, rules.tied, np.maximum)))

    free = (widest < rules.spec.storage_bits) | (rules.form.scales == "pow2")
    if free.any():
        shrinks = _shrinks(rules.spec.storage_bits - int(widest.min()), rules.form)
        pairs = qparams.pairs and bool(free.all())  # else only narrow channels' errors count
        trials = (replace(settled(scales * shrink), pairs=pairs) for shrink in shrinks)
        errors = [tie(_error(trial, rows, importance), rules.tied, np.add) for trial in trials]
        best = shrinks[np.argmin(errors, axis=0)] * (slack if rules.form.fine else 1)
        scales = scales * np.where(free, np.minimum(best, 1), 1)
    qparams = settled(scales)
    return qparams if uniform else _with_strides(replace(qparams, bits=bits), rows, importance)


def _shrinks(spare_bits: int, form: ScaleForm) -> Array:
    """The shares of the largest scale that are worth a try. Fewer bits call for more clipping."""
    if form.scales == "pow2":
        return np.array([1, 0.5, 0.25])
    return np.geomspace(1, 1 / (spare_bits + 1), 4 * spare_bits + 2)


def _with_strides(qparams: WeightQParams, rows: Array, importance: Array | None) -> WeightQParams:
    """Give each channel's narrower weights the stride at which they have the least error."""
    widest = qparams.bits.max(-1, keepdims=True)
    coarse = qparams.bits < widest
    longest = np.exp2(widest - qparams.bits.min(-1, keepdims=True), dtype=np.float32)
    # Keep clear of the storage type's minimum.
    longest = np.where(widest == qparams.spec.storage_bits, np.maximum(longest - 1, 1), longest)

    def strided(strides: Array) -> WeightQParams:
        strides = np.where(coarse, np.minimum(strides, longest), np.float32(1))
        return replace(qparams, strides=strides)

    choices = np.arange(1, longest.max() + 1, dtype=np.float32)
    errors = [_error(strided(stride), rows, importance) for stride in choices]
    return strided(choices[np.argmin(errors, axis=0)])


def _error(qparams: WeightQParams, rows: Array, importance: Array | None) -> Array:
    error = qparams.nearest(rows)
    error *= qparams.scales
    error -= rows
    error *= error
    return error.sum(-1, keepdims=True) if importance is None else error @ importance.mT


def tie(values: Array, tied: int, join: np.ufunc) -> Array:
    """Each run of `tied` channels, joined to one value."""
    return np.repeat(join.reduce(values.reshape(-1, tied), axis=1), tied).reshape(values.shape)
