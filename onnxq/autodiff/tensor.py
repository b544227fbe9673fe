"""A tensor whose operators write ONNX nodes, so that gradient rules read like their formulas."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import helper

from onnxq.autodiff.tracing import Example
from onnxq.graph.builder import Builder, Operand
from onnxq.graph.interface import Array

Shape = tuple[int, ...]

_INT64 = np.iinfo(np.int64)


class NoRule(Exception):
    """Raised by a rule for a form of its op that it cannot differentiate."""


def _operator(
    op_type: str, neutral: int | None = None, dtype: Any = None
) -> Callable[["Tensor", "Term"], "Tensor"]:
    """The right operand takes the type of the left. The `neutral` integer writes no node."""

    def apply(left: "Tensor", right: "Term") -> "Tensor":
        if isinstance(right, int) and right == neutral:
            return left
        return left.op(op_type, left.like(right), dtype=dtype)

    return apply


@dataclass(frozen=True)
class Tensor:
    builder: Builder
    name: str
    dtype: Any = np.float32
    example: Example | None = None  # the tensors of a traced forward pass have one

    __add__ = _operator("Add", neutral=0)
    __sub__ = _operator("Sub", neutral=0)
    __mul__ = _operator("Mul", neutral=1)
    __truediv__ = _operator("Div", neutral=1)
    __floordiv__ = __truediv__  # for integers, which ONNX rounds towards zero
    __mod__ = _operator("Mod")
    __matmul__ = _operator("MatMul")
    __xor__ = _operator("BitwiseXor")
    __and__ = _operator("And")
    __gt__ = _operator("Greater", dtype=np.bool_)
    __ge__ = _operator("GreaterOrEqual", dtype=np.bool_)
    __lt__ = _operator("Less", dtype=np.bool_)
    __le__ = _operator("LessOrEqual", dtype=np.bool_)
    equals = _operator("Equal", dtype=np.bool_)

    def __rsub__(self, other: float) -> "Tensor":
        return self.like(other) - self

    def __neg__(self) -> "Tensor":
        return self.op("Neg")

    def __abs__(self) -> "Tensor":
        return self.op("Abs")

    def __invert__(self) -> "Tensor":
        return self.op("Not")

    @property
    def shape(self) -> Shape:
        assert self.example, "only tensors of a traced forward pass know their shape"
        return self.example.shape

    @property
    def values(self) -> Array:
        """What a small tensor held in the traced run. For axes, bounds and sizes only."""
        if self.example is None or self.example.values is None:
            raise NoRule
        return self.example.values

    def of_shape(self, *sizes: int) -> "Tensor":
        """The same tensor, known to have this shape."""
        return replace(self, example=Example(np.dtype(self.dtype), sizes))

    def op(
        self, op_type: str, *others: "Tensor | Operand", dtype: Any = None, **attrs: Any
    ) -> "Tensor":
        """An op with this tensor as its first input, and by default with its type."""
        names = [other.name if isinstance(other, Tensor) else other for other in others]
        made = self.builder.op(op_type, self.name, *names, **attrs)
        return Tensor(self.builder, made, dtype or self.dtype)

    def constant(self, values: Any, dtype: Any = np.int64) -> "Tensor":
        """A constant in the same graph."""
        return Tensor(self.builder, self.builder.constant(np.asarray(values, dtype)), dtype)

    def like(self, term: "Term") -> "Tensor":
        """The term as a tensor of this one's type."""
        return term.to(self.dtype) if isinstance(term, Tensor) else self.constant(term, self.dtype)

    def zeros(self, *sizes: int) -> "Tensor":
        return self.constant(sizes).op("ConstantOfShape", dtype=np.float32)

    def to(self, dtype: Any) -> "Tensor":
        if np.dtype(self.dtype) == dtype:
            return self
        return self.op("Cast", dtype=dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def where(self, mask: "Tensor", other: "Term") -> "Tensor":
        """This where the mask holds, else `other`. `x * mask` is several times faster."""
        return mask.op("Where", self, self.like(other), dtype=self.dtype)

    def over(self, divisor: "Tensor") -> "Tensor":
        """The quotient, or zero where the divisor is zero."""
        return self * self.like(0).where(divisor.equals(0), divisor.op("Reciprocal"))

    def clip(self, low: Any, high: Any = None) -> "Tensor":
        """Arrays are bounds for each value. Other bounds are scalars."""
        if isinstance(low, np.ndarray):
            return self.op("Max", self.like(low)).op("Min", self.like(high))
        return self.op("Clip", *(self.like(bound) for bound in (low, high) if bound is not None))

    def reduce(self, kind: str, axes: Iterable[int] | None = None) -> "Tensor":
        """The given axes keep a size of 1. With None, the result is a scalar."""
        if axes is None:
            return self.op(f"Reduce{kind}", keepdims=0)
        return self.op(f"Reduce{kind}", listed) if (listed := ints(axes)).size else self

    def sum(self, axes: Iterable[int] | None = None, most: int = _INT64.max) -> "Tensor":
        """Integers give int64. That is several times faster if the `most` it can be fits int32."""
        if np.dtype(self.dtype).kind == "f":
            return self.reduce("Sum", axes)
        return self.to(np.int32 if most < 2**31 else np.int64).reduce("Sum", axes).to(np.int64)

    def sum_to(self, shape: Sequence[int], broadcast: Sequence[int]) -> "Tensor":
        """Undo the broadcasting of `shape` to `broadcast`, which is this tensor's shape."""
        padded = [1] * (len(broadcast) - len(shape)) + list(shape)
        total = self.sum(axis for axis, size in enumerate(broadcast) if size != padded[axis])
        return total if len(shape) == len(broadcast) else total.reshape(*shape)

    def reshape(self, *sizes: "int | Tensor") -> "Tensor":
        """A size that is known only at run time is a tensor of shape [1]."""
        if any(isinstance(size, Tensor) for size in sizes):
            parts = [n if isinstance(n, Tensor) else self.constant([n]) for n in sizes]
            return self.op("Reshape", concat(parts, 0))
        return self.op("Reshape", np.array(sizes, np.int64), allowzero=1 if 0 in sizes else None)

    def expand(self, *sizes: int) -> "Tensor":
        return self.op("Expand", ints(sizes))

    def transpose(self, *order: int) -> "Tensor":
        return self if list(order) == sorted(order) else self.op("Transpose", perm=order)

    def swap(self, first: int, second: int, rank: int) -> "Tensor":
        order = list(range(rank))
        order[first], order[second] = order[second], order[first]
        return self.transpose(*order)

    def take(self, indices: "Tensor | Array | Sequence[int] | int", axis: int = 0) -> "Tensor":
        chosen = indices if isinstance(indices, Tensor) else np.asarray(indices, np.int32)
        return self.op("Gather", chosen, axis=axis)

    def slice(self, spans: Mapping[int, range]) -> "Tensor":
        """For each axis, the positions to keep."""
        if not spans:
            return self
        starts, strides = [r.start for r in spans.values()], [r.step for r in spans.values()]
        # ONNX counts a negative stop from the end.
        stops = [r.stop if r.stop >= 0 else _INT64.min for r in spans.values()]
        return self.op("Slice", ints(starts), ints(stops), ints(spans), ints(strides))

    def pad(self, before: Sequence[int], after: Sequence[int], fill: int = 0) -> "Tensor":
        """Amounts for every axis. Negative ones cut."""
        amounts, result = ints([*before, *after]), self
        if (amounts > 0).any():
            result = result.op("Pad", np.maximum(amounts, 0), self.like(fill))
        if (amounts < 0).any():
            stops = [n if n < 0 else _INT64.max for n in after]
            result = result.op("Slice", np.maximum(-ints(before), 0), ints(stops))
        return result


Term = Tensor | float | Array | np.generic


def ints(values: Iterable[int]) -> Array:
    return np.array(list(values), np.int64)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0].op("Concat", *parts[1:], axis=axis) if len(parts) > 1 else parts[0]


@dataclass(frozen=True)
class Call:
    """What a gradient rule sees of one node of the forward pass."""

    inputs: Sequence[Tensor]  # an omitted one has an empty name
    outputs: Sequence[Tensor]
    gradients: Sequence[Tensor | None]  # one per output
    attrs: dict[str, Any]
    at: int  # the input whose gradient the rule returns

    @property
    def x(self) -> Tensor:
        return self.inputs[self.at]

    @property
    def y(self) -> Tensor:
        return self.outputs[0]

    @property
    def g(self) -> Tensor:
        """The gradient at `y`, for rules that know of no other output."""
        first, *others = self.gradients
        if first is None or any(others):
            raise NoRule
        return first

    def optional(self, index: int) -> Tensor | None:
        given = index < len(self.inputs) and self.inputs[index].name
        return self.inputs[index] if given else None

    def setting(self, index: int) -> Array | None:
        """The values of an optional input that holds axes, bounds or sizes."""
        return given.values if (given := self.optional(index)) else None

    def axis(self, default: int) -> int:
        """The `axis` attribute, counted from the front of the first input."""
        return self.attrs.get("axis", default) % len(self.inputs[0].shape)


# Returns a float32 tensor of x's shape, or None where the output does not vary with x.
Rule = Callable[[Call], Tensor | None]


@dataclass(frozen=True)
class AutodiffTuning:
    """These choose between equal forms of a gradient, by their speed."""

    most_taps: int = 49  # past this, a product for each tap of a Conv makes the graph too large
    few_channels: int = 4  # with so few inputs, as in an image, such a product is too thin
    long_row: int = 32  # from this length, rows are copied about as fast as whole blocks are
    longest_dense: int = 512  # the whole matrix of a Resize's longer axis would be slow and large


TUNING = AutodiffTuning()
