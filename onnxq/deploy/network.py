"""A model as a list of integer operations on tensors of fixed shape."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxq.graph.interface import Array
from onnxq.numerics.grid import Grid


@dataclass(frozen=True, eq=False)
class Operation:
    """Stands for its one output too. `op`, `attributes` and `arrays` are all that it runs on."""

    op: str
    inputs: tuple["Operation", ...]
    shape: tuple[int, ...]
    grid: Grid | None  # None where the output is an int32 sum
    attributes: Mapping[str, Any] = field(default_factory=dict)  # integers, and lists of them
    arrays: Mapping[str, Array] = field(default_factory=dict)
    node: str = ""  # its name in the model, if it has one there
    tensor: str = ""  # the model's tensor that holds the same codes, if one does

    @property
    def dtype(self) -> np.dtype[np.integer]:
        return np.dtype(self.grid.dtype if self.grid else np.int32)


Sum = tuple[Operation, Array]  # an operation that writes int32, and the step of what it writes


@dataclass(frozen=True)
class Result:
    """Where the integer part ends. The value is (code − zero_point) × scale."""

    tensor: str  # the model's float tensor with that value
    source: Operation
    scale: Array  # one, or one per channel
    zero_point: int


@dataclass(frozen=True)
class Network:
    operations: tuple[Operation, ...]  # in the order that they run, with each Input and Constant
    results: Mapping[str, Result]  # by the name of the model's output, where it is one
    before: tuple[str, ...]  # the float ops that lead to the inputs, and are left to the caller
    after: tuple[str, ...]  # and those that follow the results


@dataclass(frozen=True)
class Wanted:
    """The codes that an operation is to write: their grid, and the range that they are kept in."""

    grid: Grid
    low: int
    high: int

    @classmethod
    def all_of(cls, grid: Grid) -> "Wanted":
        return cls(grid, grid.lowest, grid.highest)

    def after_clamping(self, low: float, high: float) -> "Wanted":
        """What is wanted of a tensor that is clamped to these codes first."""
        bounds = np.clip([low, high], self.low, self.high)
        return replace(self, low=int(bounds[0]), high=int(bounds[1]))

    @property
    def arrays(self) -> dict[str, Array]:
        return {
            "output_zero_point": np.array([self.grid.zero_point], np.int32),
            "clamp": np.array([self.low, self.high], np.int32),
        }


class NotInteger(Exception):
    """A value comes from float arithmetic. The argument is the node that does it, if any."""
