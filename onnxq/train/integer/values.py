"""The forward pass's numbers, and how they move from one grid to another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxq.graph.interface import Array
from onnxq.train.integer.tensors import Graph, Shape, Tensor

# A step is M × 2^exponent. M starts with STEP_BITS bits, and learns within LEARNED_STEPS.
STEP_BITS = 16
LEARNED_STEPS = (2 ** (STEP_BITS - 3), 2 ** (STEP_BITS + 2))
WIDE_BOUND = 2**24  # of values that have no 8-bit grid

_FACTOR_BITS = 40  # at most, so that a factor times an M fits int64
_FINE_ENOUGH = 14  # fractional bits at which rescaling may stay in int32


@dataclass(frozen=True)
class Step:
    multiplier: Tensor  # an int64 scalar
    exponent: int
    limits: tuple[int, int]  # of the multiplier

    @classmethod
    def fixed(cls, graph: Graph, step: float) -> "Step":
        multiplier, exponent = fixed_point(step, STEP_BITS)
        return cls(graph.constant(multiplier), int(exponent), (int(multiplier),) * 2)

    @property
    def typical(self) -> float:
        return math.ldexp(math.sqrt(math.prod(self.limits)), self.exponent)

    def times(self, other: "Step") -> "Step":
        low, high = (a * b >> STEP_BITS for a, b in zip(self.limits, other.limits, strict=True))
        multiplier = self.multiplier * other.multiplier // 2**STEP_BITS
        return Step(multiplier, self.exponent + other.exponent + STEP_BITS, (low, high))

    def scale(self) -> Tensor:
        """The step as the float32 that QuantizeLinear and QLinearConv take. It is exact."""
        return self.multiplier.to(np.float32) * 2.0**self.exponent


@dataclass(frozen=True, eq=False)
class Value:
    """(integers − zero) × step, with the samples on the first axis."""

    integers: Tensor  # uint8 codes, or wider
    zero: int
    step: Step
    bound: int  # of |integers − zero|
    shape: Shape  # of one sample

    @classmethod
    def constant(cls, graph: Graph, values: Array, rank: int) -> "Value":
        """With 15 bits, and `rank` axes after the one for the samples."""
        integers, exponent = block_point(values, 15)
        shaped = integers.reshape((1,) * (rank + 1 - values.ndim) + values.shape)
        step = Step.fixed(graph, 2.0**exponent)
        return cls(graph.constant(shaped, np.int32), 0, step, 2**15, shaped.shape[1:])

    @property
    def quantized(self) -> bool:
        return self.integers.dtype == np.uint8

    def within_31_bits(self) -> "Value":
        """Without the lowest bits of a sum or product that may be wider. `zero` is 0 for those."""
        if (shift := self.bound.bit_length() - 31) <= 0:
            return self
        step = replace(self.step, exponent=self.step.exponent + shift)
        return Value(self.integers // 2**shift, 0, step, self.bound >> shift, self.shape)

    def centred(self, dtype: type[np.integer] = np.int64) -> Tensor:
        return self.integers.to(dtype) - self.zero


def fixed_point(steps: Array | float, bits: int) -> tuple[Array, Array]:
    """Each step's M of `bits` bits, and its exponent."""
    fraction, exponent = np.frexp(np.asarray(steps, np.float64))
    return np.rint(np.ldexp(fraction, bits)).astype(np.int64), exponent.astype(np.int64) - bits


def block_point(values: Array, bits: int) -> tuple[Array, int]:
    """Integers of at most 2^bits in magnitude, and the one exponent that they share."""
    exponent = math.frexp(float(np.abs(values).max()))[1] - bits
    return np.rint(np.ldexp(values.astype(np.float64), -exponent)).astype(np.int64), exponent


def rescaled(terms: Sequence[Value], step: Step, low: int, high: int) -> Tensor:
    """The terms' sum in units of `step`, rounded, clipped, and counted from `low`."""
    terms = [term.within_31_bits() for term in terms]
    ratios = [
        math.ldexp(term.step.limits[1] / step.limits[0], term.step.exponent - step.exponent)
        for term in terms
    ]
    reach = sum(2 * term.bound * ratio for term, ratio in zip(terms, ratios, strict=True))
    bits = math.ceil(math.log2(reach + high - low))
    narrow = 30 - bits >= _FINE_ENOUGH and all(term.bound < 2**9 for term in terms)
    dtype = np.int32 if narrow else np.int64
    fraction = 30 - bits if narrow else min(62 - bits, _FACTOR_BITS - math.frexp(max(ratios))[1])
    unit = 2 ** max(fraction, 0)

    factors = [_factor(term.step, step, fraction) for term in terms]
    offset = step.multiplier.graph.constant(unit // 2 - low * unit)
    for term, factor in zip(terms, factors, strict=True):
        offset -= factor * term.zero if term.zero else 0
    total = terms[0].integers.to(dtype) * factors[0] + offset
    for term, factor in zip(terms[1:], factors[1:], strict=True):
        total += term.integers.to(dtype) * factor
    return (total // unit).clip(0, high - low)


def widened(terms: Sequence[Value], shape: Shape, unit: float) -> Value:
    """The terms' sum in int32, on a grid whose step is `unit` rounded up to a power of two."""
    step = Step.fixed(terms[0].integers.graph, 2.0 ** math.ceil(math.log2(unit)))
    integers = rescaled(terms, step, -WIDE_BOUND, WIDE_BOUND) - WIDE_BOUND
    return Value(integers.to(np.int32), 0, step, WIDE_BOUND, shape)


def wide_unit(terms: Sequence[Value]) -> float:
    """The finest step at which each term fits a wide value, however far its own step grows."""
    return max(math.ldexp(t.step.limits[1] * t.bound, t.step.exponent) for t in terms) / WIDE_BOUND


def in_units(values: Tensor, exponent: int, shape: Shape) -> Value:
    """Floats from outside, as whole multiples of 2^exponent."""
    whole = (values.to(np.float32) * 2.0**-exponent).clip(-WIDE_BOUND, WIDE_BOUND).op("Round")
    return Value(whole.to(np.int32), 0, Step.fixed(values.graph, 2.0**exponent), WIDE_BOUND, shape)


def _factor(source: Step, target: Step, fraction: int) -> Tensor:
    """source / target, with `fraction` bits after the point."""
    shift = source.exponent - target.exponent + fraction
    divisor = target.multiplier * 2 ** min(max(-shift, 0), _FACTOR_BITS)
    return (source.multiplier * 2 ** max(shift, 0) + divisor // 2) // divisor
