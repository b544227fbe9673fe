"""Integer tensors whose operators write ONNX nodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import helper

from onnxq.graph.builder import Builder, Operand
from onnxq.graph.interface import Array

Shape = tuple[int, ...]

_POWERS = 2 ** np.arange(63, dtype=np.int64)


class Graph:
    """A builder that writes each distinct node once."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._written: dict[str, str] = {}

    def constant(self, values: Any, dtype: Any = np.int64) -> "Tensor":
        return Tensor(self, self.builder.constant(np.asarray(values, dtype)), np.dtype(dtype))

    def op(self, op_type: str, dtype: Any, *inputs: "Tensor | Operand", **attrs: Any) -> "Tensor":
        given = [x.name if isinstance(x, Tensor) else x for x in inputs]
        names = [x if isinstance(x, str) else self.builder.constant(x) for x in given]
        if (key := repr((op_type, names, attrs))) not in self._written:
            self._written[key] = self.builder.op(op_type, *names, **attrs)
        return Tensor(self, self._written[key], np.dtype(dtype))


@dataclass(frozen=True)
class Tensor:
    """A plain number or array beside a tensor takes the tensor's type."""

    graph: Graph
    name: str
    dtype: np.dtype[Any]

    def op(self, op_type: str, *others: "Tensor | Operand", **attrs: Any) -> "Tensor":
        """A node whose result has this tensor's type."""
        return self.graph.op(op_type, self.dtype, self, *others, **attrs)

    def __add__(self, other: Any) -> "Tensor":
        return self if _is(other, 0) else self.op("Add", self._like(other))

    def __sub__(self, other: Any) -> "Tensor":
        return self if _is(other, 0) else self.op("Sub", self._like(other))

    def __rsub__(self, other: int) -> "Tensor":
        return self._like(other) - self

    def __mul__(self, other: Any) -> "Tensor":
        return self if _is(other, 1) else self.op("Mul", self._like(other))

    def __floordiv__(self, other: Any) -> "Tensor":
        """ONNX's division, which rounds towards zero."""
        return self if _is(other, 1) else self.op("Div", self._like(other))

    def __mod__(self, other: Any) -> "Tensor":
        return self.op("Mod", self._like(other))

    def __xor__(self, other: Any) -> "Tensor":
        return self.op("BitwiseXor", self._like(other))

    def __abs__(self) -> "Tensor":
        return self.op("Abs")

    def to(self, dtype: Any) -> "Tensor":
        if self.dtype == dtype:
            return self
        return self.graph.op(
            "Cast", dtype, self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        )

    def clip(self, low: Any, high: Any = None) -> "Tensor":
        """Arrays are bounds for each value. Other bounds are scalars."""
        if isinstance(low, np.ndarray):
            return self.op("Max", self._like(low)).op("Min", self._like(high))
        return self.op("Clip", *(self._like(bound) for bound in (low, high) if bound is not None))

    def test(self, comparison: str, other: Any, dtype: Any = np.uint8) -> "Tensor":
        """1 where the comparison holds, and 0 elsewhere."""
        return self.graph.op(comparison, np.bool_, self, self._like(other)).to(dtype)

    def reshape(self, *sizes: "int | Tensor") -> "Tensor":
        """A size that is known only at run time is a tensor of shape [1]."""
        if all(isinstance(size, int) for size in sizes):
            return self.op("Reshape", np.array(sizes, np.int64))
        parts = [size if isinstance(size, Tensor) else np.array([size]) for size in sizes]
        return self.op("Reshape", self.graph.op("Concat", np.int64, *parts, axis=0))

    def transpose(self, *order: int) -> "Tensor":
        return self if list(order) == sorted(order) else self.op("Transpose", perm=order)

    def take(self, indices: Any, axis: int = 0) -> "Tensor":
        chosen = indices if isinstance(indices, Tensor) else np.asarray(indices, np.int32)
        return self.op("Gather", chosen, axis=axis)

    def pad(self, before: Sequence[int], after: Sequence[int], fill: int = 0) -> "Tensor":
        """A negative amount cuts."""
        if not any([*before, *after]):
            return self
        return self.op("Pad", np.array([*before, *after], np.int64), self._like(fill))

    def reduce(self, kind: str, axes: Sequence[int] | None = None) -> "Tensor":
        """The given axes keep a size of 1. Without any, the result is a scalar."""
        if axes is None:
            return self.op(f"Reduce{kind}", keepdims=0)
        return self.op(f"Reduce{kind}", np.array(axes, np.int64)) if axes else self

    def sum(self, axes: Sequence[int] | None = None, most: int = 2**62) -> "Tensor":
        """As int64. A sum is several times faster if the `most` that it can be fits int32."""
        return self.to(np.int32 if most < 2**31 else np.int64).reduce("Sum", axes).to(np.int64)

    def peak(self) -> "Tensor":
        """The largest magnitude."""
        return self.reduce("Max").op("Max", 0 - self.reduce("Min")).to(np.int64)

    def bit_length(self) -> "Tensor":
        """Of a scalar that is not negative."""
        return self.to(np.int64).test("GreaterOrEqual", _POWERS, np.int64).sum()

    def power_of_two(self) -> "Tensor":
        """2 to this exponent, which is held within 0 and 62."""
        return self.graph.constant(_POWERS).take(self.clip(0, len(_POWERS) - 1))

    def _like(self, other: "Tensor | Array | float") -> "Tensor":
        return (
            other.to(self.dtype)
            if isinstance(other, Tensor)
            else self.graph.constant(other, self.dtype)
        )


def largest_divisor(number: int, most: int) -> int:
    return next(n for n in range(min(number, most), 0, -1) if number % n == 0)


def _is(value: Any, number: int) -> bool:
    return isinstance(value, int) and value == number


_PRIME = 2**31 - 1  # the product of two residues fits int64
_MULTIPLIER = 1_583_458_089
_LONGEST_ROW = 4096
_SHORTEST_RUN = 32  # values; broadcasting over fewer is slow


class Noise:
    def __init__(self, seed: Tensor, counter: Tensor) -> None:
        self._key = _mixed(_mixed(seed % _PRIME) + counter % _PRIME)
        self._draws = 0
        self.scalar = _mixed(self._key)  # enough where a rounding error is far below one code

    def _draw(self, count: Tensor | int) -> Tensor:
        """`count` fresh numbers, uniform below 2^31 − 1."""
        self._draws += 1
        end = count.reshape() if isinstance(count, Tensor) else np.int64(count)
        places = self._key.graph.op("Range", np.int64, np.int64(0), end, np.int64(1))
        return _mixed(places + (self._key + _MULTIPLIER * self._draws % _PRIME))

    def round(
        self, values: Tensor, shape: Shape, batch: Tensor, unit: Tensor, offset: int
    ) -> Tensor:
        """floor(values / unit + offset + u) with u uniform in [0, 1): right on average.

        `values` are `batch` samples of int32 in `shape`, and `unit` is a power of two. The offset
        must lift every value above zero. The result has the values' order, in another shape.
        """
        # A map's channels share their noise. A weight's gradient sums within one channel, and an
        # input's sums over channels with weights of either sign, so neither adds the errors up.
        shared = len(shape) > 2 and math.prod(shape[1:]) >= _SHORTEST_RUN
        channels = shape[0] if shared else 1
        size = math.prod(shape) // channels
        # The xor of a number for the row and one for the column is uniform, and independent between
        # any three places. It costs one pass, where a hash for each value would cost ten.
        width = largest_divisor(size, min(8 * math.isqrt(size), _LONGEST_ROW))
        rows = self._draw(batch * (size // width)) % unit + unit * offset
        noise = rows.to(np.int32).reshape(-1, 1) ^ self._draw(width) % unit
        return (values.reshape(-1, channels, size) + noise.reshape(-1, 1, size)) // unit


def _mixed(values: Tensor) -> Tensor:
    """A hash of numbers below 2^32. The xor keeps it from being linear."""
    values = values * _MULTIPLIER % _PRIME
    return (values ^ values // 2**15) * _MULTIPLIER % _PRIME
