"""The plan: bits for each layer's weights and input, in the model's own layer names."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.numerics.qparams import QuantSpec
from onnxq.spec import FLOAT_WIDTH
from onnxq.spec.targets import Target

Float = Literal["float"]
FLOAT: Float = "float"


@dataclass(frozen=True, eq=False)
class PerWeight:
    """Two widths, mixed within a layer."""

    high: int
    low: int
    mask: Array  # of the weight's shape; true where a weight gets the high width


WeightBits = int | Float | tuple[int, ...] | PerWeight  # a tuple has one width per channel
InputBits = int | Float


@dataclass(frozen=True)
class LayerPlan:
    """None leaves the choice to onnxq."""

    weight_bits: WeightBits | None = None
    input_bits: InputBits | None = None  # "float" means float arithmetic, on weights still small
    rounding: Literal["nearest"] | None = None  # in place of the fit to the data

    @property
    def integer(self) -> bool:
        return isinstance(self.input_bits, int)

    def input_spec(self, target: Target) -> QuantSpec | None:
        """None under float arithmetic."""
        bits = self.input_bits
        return target.activations.with_bits(bits) if isinstance(bits, int) else None

    def weight_spec(self, target: Target) -> QuantSpec | None:
        """At the largest of the layer's bit widths. None for float weights."""
        widths = widths_used(self.weight_bits)
        return target.weights.with_bits(max(widths)) if widths else None


Plan = Mapping[str, LayerPlan]


def bits_per_weight(layer: Layer, bits: WeightBits | None) -> Array | None:
    """Each weight's width, in the weight's shape. None for float weights."""
    if isinstance(bits, PerWeight):
        return np.where(bits.mask, np.uint8(bits.high), np.uint8(bits.low))
    if isinstance(bits, tuple):
        return layer.spread(np.array(bits, np.uint8))
    return np.broadcast_to(np.uint8(bits), layer.weight.shape) if isinstance(bits, int) else None


def mean_bits(bits: WeightBits | None) -> float:
    if isinstance(bits, PerWeight):
        return bits.low + (bits.high - bits.low) * float(bits.mask.mean())
    return float(np.mean(bits)) if isinstance(bits, int | tuple) else float(FLOAT_WIDTH)


def is_narrow(plan: Plan) -> bool:
    """Whether any weights or input have fewer bits than the type that holds them."""
    sides = (bits for entry in plan.values() for bits in (entry.weight_bits, entry.input_bits))
    return any(QuantSpec(width).narrow for bits in sides for width in widths_used(bits))


def has_narrow_weights(plan: Plan, target: Target) -> bool:
    return any(widths_used(entry.weight_bits) - {target.weights.bits} for entry in plan.values())


def widths_used(bits: WeightBits | None) -> set[int]:
    if isinstance(bits, PerWeight):
        return {bits.high, bits.low}
    return set(bits) if isinstance(bits, tuple) else {bits} if isinstance(bits, int) else set()


@dataclass(frozen=True)
class Choices:
    """A complete plan, and the parts of it that the user left to onnxq."""

    plan: Plan
    reasons: Mapping[str, str]  # why each layer with float arithmetic has it
    open_arithmetic: frozenset[str]  # the layers whose arithmetic the user left to onnxq
    open_weights: frozenset[str]  # and those whose weight bits
    open_inputs: frozenset[str] = frozenset()  # and the integer ones whose input bits

    @property
    def all_open(self) -> bool:
        """Whether every layer may go all the way to float."""
        return all(
            (name in self.open_weights or entry.weight_bits == FLOAT)
            and (name in self.open_arithmetic or not entry.integer)
            for name, entry in self.plan.items()
        )

    @property
    def movable(self) -> set[str]:
        """The integer layers that may get float arithmetic."""
        return {name for name in self.open_arithmetic if self.plan[name].integer}

    def with_nearest(self, names: Iterable[str]) -> "Choices":
        changed = {name: replace(self.plan[name], rounding="nearest") for name in names}
        return replace(self, plan={**self.plan, **changed})

    def with_float(self, reasons: Mapping[str, str], weights: bool = False) -> "Choices":
        """These layers get float arithmetic, and with `weights` float weights too."""
        changed = {
            n: LayerPlan(FLOAT, FLOAT) if weights else replace(self.plan[n], input_bits=FLOAT)
            for n in reasons
        }
        return replace(self, plan={**self.plan, **changed}, reasons={**self.reasons, **reasons})
