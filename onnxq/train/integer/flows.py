"""Gradients on fixed-point grids: integers, and an exponent that follows their size."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxq.train.integer.noise import Noise
from onnxq.train.integer.products import CENTRE
from onnxq.train.integer.tensors import Shape, Tensor
from onnxq.train.integer.values import Step

Move = Callable[[Tensor, int], Tensor]  # given the integers, and the one that stands for zero

_ROOM = 29  # bits: a flow leaves space in int32 for its rounding noise
_SCALAR_BITS = 20
_SPARE_BITS = 12  # a flow this narrow that has to shrink is too small beside the others to matter


@dataclass(frozen=True)
class Flow:
    """A gradient of values × 2^exponent, the values in int32 and at most `bound` in magnitude."""

    values: Tensor
    exponent: Tensor
    bound: int

    @classmethod
    def of(cls, values: Tensor, exponent: Tensor, bound: int) -> "Flow":
        """From integers of any width."""
        shift = max(bound.bit_length() - _ROOM, 0)
        return cls((values // 2**shift).to(np.int32), exponent + shift, bound >> shift)

    @classmethod
    def of_scalar(cls, value: Tensor, exponent: Tensor) -> "Flow":
        """From one integer of unknown size. It keeps its leading bits."""
        shift = (abs(value).bit_length() - _SCALAR_BITS).clip(0)
        return cls((value // shift.power_of_two()).to(np.int32), exponent + shift, 2**_SCALAR_BITS)

    def wide(self) -> "Flow":
        return self

    def moved(self, move: Move) -> "Flow":
        return Flow(move(self.values, 0), self.exponent, self.bound)

    def times(self, step: Step, factors: Tensor | int = 1, bound: int = 1) -> "Flow":
        """Multiplied by `step` × `factors`, where `bound` limits the factors."""
        bound *= self.bound * step.limits[1]
        product = self.values.to(np.int64) * factors * step.multiplier
        return Flow.of(product, self.exponent + step.exponent, bound)


@dataclass(frozen=True)
class Rounded:
    """A gradient of (codes − CENTRE) × 2^exponent, the codes in uint8: what a product reads."""

    codes: Tensor
    exponent: Tensor

    def wide(self) -> Flow:
        return Flow(self.codes.to(np.int32) - CENTRE, self.exponent, CENTRE - 1)

    def moved(self, move: Move) -> "Rounded":
        return Rounded(move(self.codes, CENTRE), self.exponent)

    def without(self, mask: Tensor) -> "Rounded":
        """Zero where the mask is 1. This is many times faster than the Where op."""
        return Rounded(self.codes * (1 - mask) + mask * CENTRE, self.exponent)


Gradient = Flow | Rounded


def rounded(gradient: Gradient, shape: Shape, batch: Tensor, noise: Noise) -> Rounded:
    """On the finest grid that holds its largest value in 8 bits. `shape` is one sample's."""
    if isinstance(gradient, Rounded):
        return gradient
    shift = ((gradient.values.peak() - 1) // (CENTRE - 1)).bit_length()
    codes = noise.round(gradient.values, shape, batch, shift.power_of_two(), CENTRE)
    return Rounded(codes.to(np.uint8).reshape(-1, *shape), gradient.exponent + shift)


def merged(gradients: Sequence[Gradient]) -> Gradient:
    """The sum, on a grid that leaves room for the largest."""
    if len(gradients) == 1:
        return gradients[0]
    flows = [gradient.wide() for gradient in gradients]
    room = _ROOM - (len(flows) - 1).bit_length()
    tops = [flow.exponent + flow.bound.bit_length() for flow in flows]
    exponent = tops[0].op("Max", *tops[1:]) - room
    total = _on_grid(flows[0], exponent)
    for flow in flows[1:]:
        total += _on_grid(flow, exponent)
    return Flow(total, exponent, 2**_ROOM - 1)


def _on_grid(flow: Flow, exponent: Tensor) -> Tensor:
    values = flow.values * (flow.exponent - exponent).power_of_two()
    if flow.bound.bit_length() <= _SPARE_BITS:
        return values
    return values // (exponent - flow.exponent).clip(0, _ROOM).power_of_two()


def summed_to(gradient: Gradient, shape: Shape, wide: Shape) -> Gradient:
    """The gradient of an operand that was broadcast from `shape` to `wide`."""
    axes = [axis for axis, (a, b) in enumerate(zip(shape, wide, strict=True), start=1) if a != b]
    if not axes:
        return gradient
    flow = gradient.wide()
    bound = flow.bound * math.prod(wide) // math.prod(shape)
    return Flow.of(flow.values.sum(axes), flow.exponent, bound)
