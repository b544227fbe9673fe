"""The forward pass's integers, and how they are rescaled from one scale to another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxq.autodiff.tensor import Shape, Tensor
from onnxq.graph.interface import Array

# A scale is M × 2^exponent. M starts with SCALE_BITS bits, and learns within LEARNED_MULTIPLIERS.
SCALE_BITS = 16
LEARNED_MULTIPLIERS = (2 ** (SCALE_BITS - 3), 2 ** (SCALE_BITS + 2))
WIDE_BOUND = 2**24  # of the values that are not quantized to 8 bits

_NARROW_BITS, _NARROW_RATIO = 21, 2**10  # of the factors of 8-bit values in int32, and their most
_FACTOR_BITS = 40  # at most, so that a factor times an M fits int64
_POWERS = 2 ** np.arange(63, dtype=np.int64)


@dataclass(frozen=True)
class IntegerTuning:
    rate_factor: float = 2.5  # the default learning rate, as a multiple of float training's
    # With labels, factors on that rate. Those of float training suit Adam, and are too large here.
    most_lr_growth: float = 4.0  # from the first trained layer to the last
    full_rate_depth: float = 0.9  # the layers before this point take shorter steps
    depthwise_lr_factor: float = 3.0
    # A classifier's head has a factor of one for every so many layers, and samples per class.
    layers_per_head_factor: int = 6
    samples_per_head_factor: int = 100
    off_centre: float = 0.45  # how far a weight may start from its quantized value
    widest_row: int = 4096  # of the matrices that noise and sums are laid out in
    shortest_run: int = 32  # broadcasting noise over fewer values is slow
    kernel_width: int = 16  # a narrower matrix product takes about as long
    small_map: int = 128  # with fewer places, packing a Conv's weights takes much of its time
    worth_halving: int = 128  # the products for each input, from which 7 bits of it save time
    compared_taps: int = 9  # of a MaxPool, up to which comparing is faster than indices are
    mean_sample: int = 2048  # a large gradient's mean magnitude comes from at least so many values
    # A map's gradient is scaled so that runs of this length have such a peak, of at most 127.
    # With less, small values round to zero, which costs more than a few that saturate.
    peak_run: int = 1024
    usual_peak: float = 100.0
    least_unit: float = 1 / 64  # of a channel's gradient, beside the largest
    lean_weights: int = 2**12  # in a lean state, a layer with more holds only its quantized weights
    # Its update takes many bytes for each weight, so it goes by parts of this share of the model.
    part_share: float = 1 / 25
    least_part: int = 2**16


TUNING = IntegerTuning()


@dataclass(frozen=True)
class FixedScale:
    multiplier: Tensor  # an int64 scalar
    exponent: int
    limits: tuple[int, int]  # of the multiplier

    @classmethod
    def of(cls, scale: float, beside: Tensor) -> "FixedScale":
        """A scale that does not learn, in the graph of another tensor."""
        multiplier, exponent = fixed_point(scale, SCALE_BITS)
        return cls(beside.constant(multiplier), int(exponent), (int(multiplier),) * 2)

    @property
    def typical(self) -> float:
        return math.ldexp(math.sqrt(math.prod(self.limits)), self.exponent)

    def times(self, other: "FixedScale | float") -> "FixedScale":
        other = other if isinstance(other, FixedScale) else self.of(other, self.multiplier)
        low, high = (a * b >> SCALE_BITS for a, b in zip(self.limits, other.limits, strict=True))
        multiplier = self.multiplier * other.multiplier // 2**SCALE_BITS
        return FixedScale(multiplier, self.exponent + other.exponent + SCALE_BITS, (low, high))

    def as_float(self) -> Tensor:
        """The float32 that QuantizeLinear and QLinearConv take. It is exact."""
        return self.multiplier.to(np.float32) * 2.0**self.exponent


@dataclass(frozen=True, eq=False)
class Activation:
    """(integers − zero_point) × scale, with the samples on the first axis."""

    integers: Tensor  # uint8 quantized values, or wider
    zero_point: int
    scale: FixedScale
    bound: int  # of |integers − zero_point|
    shape: Shape  # of one sample

    @classmethod
    def constant(cls, values: Array, rank: int, beside: Tensor) -> "Activation":
        """With 15 bits, and `rank` axes after the one for the samples."""
        integers, exponent = block_point(values, 15)
        shaped = integers.reshape((1,) * (rank + 1 - values.ndim) + values.shape)
        scale = FixedScale.of(2.0**exponent, beside)
        return cls(beside.constant(shaped, np.int32), 0, scale, 2**15, shaped.shape[1:])

    @classmethod
    def wide(cls, integers: Tensor, exponent: int, shape: Shape) -> "Activation":
        """From whole multiples of 2^exponent."""
        scale = FixedScale.of(2.0**exponent, integers)
        return cls(integers.clip(-WIDE_BOUND, WIDE_BOUND), 0, scale, WIDE_BOUND, shape)

    @property
    def quantized(self) -> bool:
        return self.integers.dtype == np.uint8

    def within_31_bits(self) -> "Activation":
        """Without the lowest bits of a sum or product that may be wider. Its zero point is 0."""
        if (shift := self.bound.bit_length() - 31) <= 0:
            return self
        scale = replace(self.scale, exponent=self.scale.exponent + shift)
        return Activation(self.integers // 2**shift, 0, scale, self.bound >> shift, self.shape)

    def centred(self) -> Tensor:
        return self.integers.to(np.int64) - self.zero_point

    def integer_at(self, real: float) -> Tensor:
        """The integer that stands for a real number, or the nearest that this can hold."""
        low, high = (0, 255) if self.quantized else (-WIDE_BOUND, WIDE_BOUND)
        if real == 0 or math.isinf(real):
            return self.integers.constant(high if real > 0 else low if real else self.zero_point)
        halves = self.integers.constant(min(math.ldexp(abs(real), 1 - self.scale.exponent), 2**62))
        steps = (halves // self.scale.multiplier + 1) // 2 * (1 if real > 0 else -1)
        return (steps + self.zero_point).clip(low, high)


def learned_multipliers(stored: Tensor, bits: int) -> Tensor:
    """The written model keeps the leading `bits` of each scale, and so does the forward pass."""
    multipliers = stored.clip(*LEARNED_MULTIPLIERS).to(np.int64)
    units = power_of_two(bit_length(multipliers.reshape(-1, 1), axis=1).reshape(-1) - bits)
    return (multipliers + units // 2) // units * units


def fixed_point(scales: Array | float, bits: int) -> tuple[Array, Array]:
    """Each scale's M of `bits` bits, and its exponent."""
    fraction, exponent = np.frexp(np.asarray(scales, np.float64))
    return np.rint(np.ldexp(fraction, bits)).astype(np.int64), exponent.astype(np.int64) - bits


def block_point(values: Array, bits: int) -> tuple[Array, int]:
    """Integers of at most 2^bits in magnitude, and the one exponent that they share."""
    exponent = math.frexp(float(np.abs(values).max()))[1] - bits
    return np.rint(np.ldexp(values.astype(np.float64), -exponent)).astype(np.int64), exponent


def rescaled(terms: Sequence[Activation], scale: FixedScale, low: int, high: int) -> Tensor:
    """The terms' sum in units of `scale`, rounded, clipped, and counted from `low`."""
    terms = [term.within_31_bits() for term in terms]
    ratios = [
        math.ldexp(term.scale.limits[1] / scale.limits[0], term.scale.exponent - scale.exponent)
        for term in terms
    ]
    largest = sum(2 * term.bound * ratio for term, ratio in zip(terms, ratios, strict=True))
    bits = math.ceil(math.log2(largest + high - low))
    fraction = min(62 - bits, _FACTOR_BITS - math.frexp(max(ratios))[1])
    factors = [_factor(term.scale, scale, fraction) for term in terms]
    unit = scale.multiplier.constant(2 ** max(fraction, 0))
    in_8_bits = all(term.quantized for term in terms) and high - low < 2**8
    if narrow := in_8_bits and sum(ratios) <= _NARROW_RATIO:
        # int32 takes half the memory, and will do where the factors keep only their leading bits.
        dropped = power_of_two(bit_length(sum(factors, unit)) - _NARROW_BITS)
        factors, unit = [factor // dropped for factor in factors], unit // dropped
    products, offset = [], unit // 2 - unit * low
    for term, factor in zip(terms, factors, strict=True):
        products.append(term.integers.to(np.int32 if narrow else np.int64) * factor)
        offset -= factor * term.zero_point if term.zero_point else 0
    return (sum(products[1:], products[0] + offset) // unit).clip(0, high - low)


def _factor(source: FixedScale, target: FixedScale, fraction: int) -> Tensor:
    """source / target, with `fraction` bits after the point."""
    shift = source.exponent - target.exponent + fraction
    divisor = target.multiplier * 2 ** min(max(-shift, 0), _FACTOR_BITS)
    return (source.multiplier * 2 ** max(shift, 0) + divisor // 2) // divisor


def widened(terms: Sequence[Activation], shape: Shape, exponent: int) -> Activation:
    """The terms' sum in int32, with a scale of 2^exponent."""
    scale = FixedScale.of(2.0**exponent, terms[0].integers)
    integers = rescaled(terms, scale, -WIDE_BOUND, WIDE_BOUND) - WIDE_BOUND
    return Activation(integers.to(np.int32), 0, scale, WIDE_BOUND, shape)


def wide_exponent(terms: Sequence[Activation]) -> int:
    """The least at which each term can be widened, however far its own scale grows."""
    largest = max(math.ldexp(t.scale.limits[1] * t.bound, t.scale.exponent) for t in terms)
    return math.ceil(math.log2(largest / WIDE_BOUND))


def in_units(values: Tensor, exponent: int, units: Array | float = 1.0) -> Tensor:
    """Floats from outside, as whole multiples of `units` × 2^exponent in int32."""
    return (
        (values * (2.0**-exponent / units)).clip(-WIDE_BOUND, WIDE_BOUND).op("Round").to(np.int32)
    )


def absolute_maximum(values: Tensor) -> Tensor:
    return values.reduce("Max").op("Max", 0 - values.reduce("Min")).to(np.int64)


def bit_length(values: Tensor, axis: int | None = None) -> Tensor:
    """Of a scalar that is not negative, or of several whose last `axis` has the size 1."""
    return (values.to(np.int64) >= _POWERS).sum(None if axis is None else [axis])


def power_of_two(exponent: Tensor) -> Tensor:
    """The exponent is held within 0 and 62."""
    return exponent.constant(_POWERS).take(exponent.clip(0, len(_POWERS) - 1))


def largest_divisor(number: int, most: int) -> int:
    return next(n for n in range(min(number, most), 0, -1) if number % n == 0)
