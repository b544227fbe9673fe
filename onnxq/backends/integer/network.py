"""A model as a list of integer operations on tensors of fixed shape."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from onnxq.graph.interface import Array
from onnxq.numerics.qparams import QParams

_LARGEST_MULTIPLIER = 2**31 - 1
_LARGEST_SHIFT = 62


def as_multipliers(ratios: ArrayLike, shared: bool = False) -> tuple[Array, Array]:
    """The smallest multipliers and shifts with ratio = multiplier × 2^-shift, to 31 bits.

    A power of two below 1 thus gets the multiplier 1. With `shared`, there is one shift for all.
    """
    ratios = np.atleast_1d(np.asarray(ratios, np.float64))
    _, exponents = np.frexp(ratios.max(keepdims=True) if shared else ratios)
    shifts = np.clip(31 - exponents, 0, _LARGEST_SHIFT)
    multipliers = np.rint(np.ldexp(ratios, shifts)).clip(0, _LARGEST_MULTIPLIER).astype(np.int64)
    used = np.bitwise_or.reduce(multipliers, keepdims=True) if shared else multipliers
    spare = np.minimum(np.bitwise_count((used & -used) - 1), shifts)  # trailing zeros
    return (multipliers >> spare).astype(np.int32), (shifts - spare).astype(np.int32)


def rounding_shift(values: Array, shifts: Array) -> Array:
    """int64 values × 2^-shifts, rounded half to even."""
    shifts = shifts.astype(np.int64)
    odd = (values >> shifts) & 1
    nudge = np.where(shifts > 0, ((1 << shifts) >> 1) - 1 + odd, 0)
    return (values + nudge) >> shifts


@dataclass(frozen=True, eq=False)
class Operation:
    """Stands for its one output too. `op`, `attributes` and `arrays` are all that it runs on."""

    op: str
    inputs: tuple["Operation", ...]
    shape: tuple[int, ...]
    qparams: QParams | None  # None where the output is an int32 sum
    attributes: Mapping[str, Any] = field(default_factory=dict)  # integers, and lists of them
    arrays: Mapping[str, Array] = field(default_factory=dict)
    node: str = ""  # its name in the model, if it has one there
    tensor: str = ""  # the model's tensor that holds the same integers, if one does

    @property
    def dtype(self) -> np.dtype[np.integer]:
        return np.dtype(self.qparams.spec.dtype if self.qparams else np.int32)


Sum = tuple[Operation, Array]  # an operation that writes int32, and the scale of what it writes


@dataclass(frozen=True)
class NetworkOutput:
    """Where the integer part ends. The value is (integer − zero_point) × scale."""

    tensor: str  # the model's float tensor with that value
    operation: Operation
    scale: Array  # one, or one per channel
    zero_point: int


@dataclass(frozen=True)
class Network:
    operations: tuple[Operation, ...]  # in the order that they run, with each Input and Constant
    results: Mapping[str, NetworkOutput]  # by the name of the model's output, where it is one
    before: tuple[str, ...]  # the float ops that lead to the inputs, and are left to the caller
    after: tuple[str, ...]  # and those that follow the results


@dataclass(frozen=True)
class OutputRange:
    """The qparams that an operation is to write with, and the range that it clamps to."""

    qparams: QParams
    low: int
    high: int

    @classmethod
    def all_of(cls, qparams: QParams) -> "OutputRange":
        return cls(qparams, qparams.spec.lowest, qparams.spec.highest)

    def after_clamping(self, low: float, high: float) -> "OutputRange":
        """What is wanted of a tensor that is clamped to these quantized values first."""
        bounds = np.clip([low, high], self.low, self.high)
        return replace(self, low=int(bounds[0]), high=int(bounds[1]))

    @property
    def arrays(self) -> dict[str, Array]:
        return {
            "output_zero_point": np.array([self.qparams.zero_point], np.int32),
            "clamp": np.array([self.low, self.high], np.int32),
        }


class NotInteger(Exception):
    """A value comes from float arithmetic. The argument is the node that does it, if any."""
