"""Gradients as integers with one exponent, and their rounding to 8 bits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxq.autodiff.tensor import Shape, Tensor, Term
from onnxq.graph.interface import Array
from onnxq.train.integer.fixed_point import (
    TUNING,
    FixedScale,
    absolute_maximum,
    bit_length,
    largest_divisor,
    power_of_two,
)
from onnxq.train.integer.products import MIDPOINT, first, last

Move = Callable[[Tensor, int], Tensor]  # given the integers, and their zero point

UNIT_BITS = 12  # after the point, of a channel's unit
MEAN = 2**8  # the mean magnitude of a normalized gradient

_LARGEST_GRADIENT = 2**13  # of a normalized one
_ROOM = 29  # bits: a gradient leaves space in int32 for its rounding noise
_SCALAR_BITS = 20
_PRIME = 2**31 - 1  # the product of two residues fits int64
_MULTIPLIER = 1_583_458_089


@dataclass(frozen=True)
class Gradient:
    """(values − zero_point) × 2^exponent: in int32, or in the uint8 that a product reads.

    The channels of a map differ too widely to share 8 bits, so each may count in a unit of its own.
    """

    values: Tensor
    exponent: Tensor
    bound: int = MIDPOINT  # of |values − zero_point|
    units: Array | None = None  # only in uint8: at most 1, and shaped to broadcast against a sample

    @classmethod
    def of(cls, values: Tensor, exponent: Tensor, bound: int) -> "Gradient":
        """From signed integers of any width."""
        shift = max(bound.bit_length() - _ROOM, 0)
        return cls((values // 2**shift).to(np.int32), exponent + shift, bound >> shift)

    @classmethod
    def of_scalar(cls, value: Tensor, exponent: Tensor) -> "Gradient":
        """From one integer of unknown size. It keeps its leading bits."""
        shift = (bit_length(abs(value)) - _SCALAR_BITS).clip(0)
        return cls((value // power_of_two(shift)).to(np.int32), exponent + shift, 2**_SCALAR_BITS)

    @property
    def zero_point(self) -> int:
        return MIDPOINT if self.values.dtype == np.uint8 else 0

    @property
    def channel_units(self) -> Array:
        return np.ones(1) if self.units is None else self.units.ravel()

    def centred(self) -> Tensor:
        """In int32, and in its own units."""
        return as_signed(self.values).to(np.int32) if self.zero_point else self.values

    def plain(self) -> "Gradient":
        """With one unit for all channels."""
        if self.units is None:
            return self
        values = self.centred() * whole_units(self.units)
        return Gradient(values, self.exponent - UNIT_BITS, self.bound << UNIT_BITS)

    def moved(self, move: Move) -> "Gradient":
        own = self.plain()
        return replace(own, values=move(own.values, own.zero_point))

    def without(self, mask: Tensor) -> "Gradient":
        """Zero where the mask is 1. This is many times faster than the Where op."""
        return replace(self, values=self.values - (self.values - self.zero_point) * mask)

    def times(self, scale: FixedScale | float, factors: Term = 1, bound: int = 1) -> "Gradient":
        """Multiplied by `scale` × `factors`, where `bound` limits the factors."""
        own = self.plain()
        scale = scale if isinstance(scale, FixedScale) else FixedScale.of(scale, own.values)
        product = own.centred().to(np.int64) * factors * scale.multiplier
        bound *= own.bound * scale.limits[1]
        return Gradient.of(product, own.exponent + scale.exponent, bound)

    def summed_to(self, shape: Shape, broadcast: Shape) -> "Gradient":
        """The gradient of an operand whose samples were broadcast from `shape` to `broadcast`."""
        if shape == broadcast:
            return self
        own, count = self.plain(), math.prod(broadcast) // math.prod(shape)
        sums = own.centred().sum_to((-1, *shape), (-1, *broadcast))
        return Gradient.of(sums, own.exponent, own.bound * count)


def as_signed(values: Tensor) -> Tensor:
    """uint8 values less MIDPOINT, as int8. Both the difference and the cast wrap around."""
    return (values - MIDPOINT).to(np.int8)


def whole_units(units: Array) -> Array:
    return np.rint(units * 2**UNIT_BITS)


def as_units(sizes: Array, shape: Shape) -> Array:
    """For a gradient whose channels are expected to have these sizes."""
    shares = np.maximum(sizes / (sizes.max() or 1), TUNING.least_unit)
    return shares.reshape(-1, *(1,) * (len(shape) - 1))


def excess_bits(values: Tensor, zero_point: int, shape: Shape, growth: float = 1.0) -> Tensor:
    """By how many bits `growth` times these values would overfill 8 bits, or with less than 0 not.

    Their size is the mean peak of short runs, weighted by itself. So a few values saturate, and
    samples that have no gradient do not count.
    """
    runs = values.reshape(-1, largest_divisor(math.prod(shape), TUNING.peak_run))
    high, low = (runs.reduce(end, [1]).to(np.int64) - zero_point for end in ("Max", "Min"))
    peaks = high.op("Max", -low)
    weights = peaks // (peaks.reduce("Max") // 2**8 + 1)
    size = (peaks * weights).sum() * 2**8 // weights.sum().clip(1)
    fraction, exponent = math.frexp(growth / TUNING.usual_peak * math.sqrt(0.5))
    return bit_length(size * round(fraction * 2**8)) + (exponent - 16)


def merged(parts: Sequence[Gradient], shape: Shape) -> Gradient:
    """The sum. That of maps in 8 bits is in 8 bits again."""
    if len(parts) == 1:
        return parts[0]
    known = [part.units / part.units.mean() for part in parts if part.units is not None]
    if not known or not all(part.zero_point for part in parts):
        return _sum([part.plain() for part in parts], np.ones(1))
    units = as_units(np.sqrt(np.mean(np.square(known), 0)), shape)
    total = _sum([replace(part, values=last(part.values, shape)) for part in parts], units.ravel())
    shift = excess_bits(total.values, 0, shape).clip(0, _ROOM - 7)
    unit = power_of_two(shift).to(np.int32)
    values = ((total.values + (unit * MIDPOINT + unit // 2)) // unit).clip(0, 255).to(np.uint8)
    return Gradient(first(values, shape), total.exponent + shift, units=units)


def _sum(parts: Sequence[Gradient], units: Array) -> Gradient:
    """In these units along the last axis, with an exponent that leaves room for the largest."""
    room, ratios = _ROOM - (len(parts) - 1).bit_length(), [p.channel_units / units for p in parts]
    bounds = [math.ceil(p.bound * ratio.max()) for p, ratio in zip(parts, ratios, strict=True)]
    tops = [part.exponent + bound.bit_length() for part, bound in zip(parts, bounds, strict=True)]
    exponent, terms = tops[0].op("Max", *tops[1:]) - room, []
    for part, ratio in zip(parts, ratios, strict=True):
        up, down = power_of_two(part.exponent - exponent), exponent - part.exponent
        if part.zero_point:
            factors = up * whole_units(ratio) // power_of_two(down.clip(0) + UNIT_BITS)
            terms.append(part.centred() * factors)
        else:
            terms.append(part.values * up // power_of_two(down.clip(0, _ROOM)))
    return Gradient(sum(terms[1:], terms[0]), exponent, 2**_ROOM - 1)


def normalized(sums: Tensor, shape: tuple[int, int], units: Array) -> Tensor:
    """A matrix of any size whose rows count in `units`, as int16 with a mean magnitude of MEAN."""
    # A stride of this form meets each tap of a kernel alike.
    stride = math.prod(shape) // TUNING.mean_sample // 30 * 30 + 1
    columns, factors = range(0, shape[1], stride), sums.constant(whole_units(units)[:, None])
    sample = sums.slice({-1: columns}) if stride > 1 else sums
    total, count = (abs(sample).sum([-1]) * factors).sum(), shape[0] * len(columns)
    # Small sums are multiplied first, so that the divisor has 8 bits at least.
    up = (sums.constant(count * MEAN << (UNIT_BITS + 8)) // total.clip(1)).clip(1, 2**16)
    down = (total * up // (factors * (count * MEAN))).clip(1)
    most = sums.constant(np.iinfo(sums.dtype).max) // up
    scaled = sums.clip(-most, most) * up // down
    return scaled.clip(-_LARGEST_GRADIENT, _LARGEST_GRADIENT).to(np.int16)


class RoundingNoise:
    """Rounding noise that is a hash of a seed and a counter, so that a step can be repeated."""

    def __init__(self, seed: Tensor, counter: Tensor) -> None:
        self._key = _hashed(_hashed(seed % _PRIME) + counter % _PRIME)
        self._draws = 0
        self.scalar = _hashed(self._key)  # enough where a rounding error is far below one unit

    def rounded(self, gradient: Gradient, shape: Shape, batch: Tensor) -> Gradient:
        """`batch` samples of `shape`, at the least exponent that holds them in 8 bits.

        Each value becomes floor(value / unit + u) with u uniform in [0, 1): right on average.
        """
        shift = bit_length((absolute_maximum(gradient.values) - 1) // (MIDPOINT - 1))
        unit = power_of_two(shift)
        # A map's channels share their noise. A weight's gradient sums within one channel, and an
        # input's sums over channels with weights of either sign, so neither adds the errors up.
        shared = len(shape) > 2 and math.prod(shape[1:]) >= TUNING.shortest_run
        channels = shape[0] if shared else 1
        size = math.prod(shape) // channels
        width = largest_divisor(size, min(8 * math.isqrt(size), TUNING.widest_row))
        # The midpoint lifts every value above zero, where division rounds down.
        noise = self.below(unit, batch * (size // width), width, unit * MIDPOINT)
        values = (gradient.values.reshape(-1, channels, size) + noise.reshape(-1, 1, size)) // unit
        return Gradient(values.to(np.uint8).reshape(-1, *shape), gradient.exponent + shift)

    def below(self, unit: Tensor, rows: Tensor | int, columns: int, lift: Term) -> Tensor:
        """A matrix in int32, uniform below a power of two, plus a `lift` that is a multiple of it.

        The xor of a number for the row and one for the column is uniform, and independent between
        any three places. It costs one pass, where a hash for each value would cost ten.
        """
        lifted = (self._draw(rows) % unit + lift).to(np.int32)
        return lifted.reshape(-1, 1) ^ self._draw(columns) % unit

    def _draw(self, count: Tensor | int) -> Tensor:
        """`count` fresh numbers, uniform below 2^31 − 1."""
        self._draws += 1
        end = count.reshape() if isinstance(count, Tensor) else np.int64(count)
        places = self._key.constant(0).op("Range", end, np.int64(1))
        return _hashed(places + (self._key + _MULTIPLIER * self._draws % _PRIME))


def _hashed(values: Tensor) -> Tensor:
    """A hash of numbers below 2^32. The xor keeps it from being linear."""
    values = values * _MULTIPLIER % _PRIME
    return (values ^ values // 2**15) * _MULTIPLIER % _PRIME
