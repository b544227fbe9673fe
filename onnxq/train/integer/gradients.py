"""Gradients as integers with one exponent, and their stochastic rounding to 8 bits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxq.autodiff.tensor import Shape, Tensor, Term
from onnxq.train.integer.fixed_point import (
    TUNING,
    FixedScale,
    absolute_maximum,
    bit_length,
    largest_divisor,
    power_of_two,
)

Move = Callable[[Tensor, int], Tensor]  # given the integers, and their zero point

# The zero point of gradients and weights. uint8 × uint8 is exact on every CPU, while
# uint8 × int8 saturates on x86 without VNNI.
MIDPOINT = 128
LONGEST_SUM = (2**31 - 1) // (255 * 255)  # of such products in int32, whatever the operands
MEAN = 2**8  # the mean magnitude of a normalized gradient

_PEAK_BITS = 12  # of a gradient on its way there
_LARGEST_GRADIENT = 2**13  # of a normalized one
_ROOM = 29  # bits: a gradient leaves space in int32 for its rounding noise
_SCALAR_BITS = 20
_SPARE_BITS = 12  # a gradient this narrow that has to shrink is too small to matter in a sum
_PRIME = 2**31 - 1  # the product of two residues fits int64
_MULTIPLIER = 1_583_458_089


@dataclass(frozen=True)
class Gradient:
    """(values − zero_point) × 2^exponent: in int32, or in the uint8 that a product reads."""

    values: Tensor
    exponent: Tensor
    bound: int = MIDPOINT - 1  # of |values − zero_point|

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

    def centred(self) -> Tensor:
        return self.values.to(np.int32) - self.zero_point

    def moved(self, move: Move) -> "Gradient":
        return replace(self, values=move(self.values, self.zero_point))

    def without(self, mask: Tensor) -> "Gradient":
        """Zero where the mask is 1. This is many times faster than the Where op."""
        return self.moved(lambda values, zero_point: values * (1 - mask) + mask * zero_point)

    def times(self, scale: FixedScale | float, factors: Term = 1, bound: int = 1) -> "Gradient":
        """Multiplied by `scale` × `factors`, where `bound` limits the factors."""
        scale = scale if isinstance(scale, FixedScale) else FixedScale.of(scale, self.values)
        bound *= self.bound * scale.limits[1]
        product = self.centred().to(np.int64) * factors * scale.multiplier
        return Gradient.of(product, self.exponent + scale.exponent, bound)

    def summed_to(self, shape: Shape, broadcast: Shape) -> "Gradient":
        """The gradient of an operand whose samples were broadcast from `shape` to `broadcast`."""
        if shape == broadcast:
            return self
        sums = self.centred().sum_to((-1, *shape), (-1, *broadcast))
        count = math.prod(broadcast) // math.prod(shape)
        return Gradient.of(sums, self.exponent, self.bound * count)


def merged(parts: Sequence[Gradient]) -> Gradient:
    """The sum, with an exponent that leaves room for the largest."""
    if len(parts) == 1:
        return parts[0]
    room = _ROOM - (len(parts) - 1).bit_length()
    tops = [part.exponent + part.bound.bit_length() for part in parts]
    exponent, terms = tops[0].op("Max", *tops[1:]) - room, []
    for part in parts:
        values = part.centred() * power_of_two(part.exponent - exponent)
        if part.bound.bit_length() > _SPARE_BITS:
            values //= power_of_two((exponent - part.exponent).clip(0, _ROOM))
        terms.append(values)
    return Gradient(sum(terms[1:], terms[0]), exponent, 2**_ROOM - 1)


def normalized(gradient: Tensor, count: int) -> Tensor:
    """`count` sums of any size, as int32 with a mean magnitude of 256."""
    unit = power_of_two(bit_length(absolute_maximum(gradient)) - _PEAK_BITS)
    values = (gradient // unit).to(np.int32)
    width = largest_divisor(count, 2**_PEAK_BITS)
    total = abs(values).reshape(-1, width).sum([1], width << _PEAK_BITS).sum()
    # The factor has 10 bits after the point, and times a value it stays within int32.
    factor = gradient.constant(count * MEAN * 2**10) // total.clip(count)
    return (values * factor // 2**10).clip(-_LARGEST_GRADIENT, _LARGEST_GRADIENT)


def run_sums(values: Tensor, zero: int, length: int) -> Tensor:
    """The sum of uint8 values − zero over each run of `length`, as a column of int64."""
    width = largest_divisor(length, TUNING.widest_row)
    ones = np.ones((width, 1), np.uint8)
    rows = values.reshape(-1, width).op("MatMulInteger", ones, np.uint8(zero), dtype=np.int32)
    return rows.reshape(-1, length // width).sum([1])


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
        # The xor of a number for the row and one for the column is uniform, and independent between
        # any three places. It costs one pass, where a hash for each value would cost ten.
        width = largest_divisor(size, min(8 * math.isqrt(size), TUNING.widest_row))
        # The midpoint lifts every value above zero, where division rounds down.
        rows = self._draw(batch * (size // width)) % unit + unit * MIDPOINT
        noise = rows.to(np.int32).reshape(-1, 1) ^ self._draw(width) % unit
        values = (gradient.values.reshape(-1, channels, size) + noise.reshape(-1, 1, size)) // unit
        return Gradient(values.to(np.uint8).reshape(-1, *shape), gradient.exponent + shift)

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
