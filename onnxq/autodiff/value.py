"""A tensor in a builder, with operators, so that rules read like their formulas."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxq.autodiff.tracing import Example
from onnxq.graph.builder import Builder
from onnxq.graph.interface import Array

Shape = tuple[int, ...]


class NoRule(Exception):
    """Raised by a rule for a form of its op that it cannot differentiate."""


@dataclass(frozen=True)
class Value:
    builder: Builder
    name: str
    example: Example | None = None  # tensors of the forward pass have one

    @property
    def shape(self) -> Shape:
        assert self.example, "only tensors of the forward pass know their shape"
        return self.example.shape

    @property
    def values(self) -> Array:
        """What a small tensor held in the traced run. For axes, bounds and sizes only."""
        if self.example is None or self.example.values is None:
            raise NoRule
        return self.example.values

    def op(self, op_type: str, *others: "Term", **attrs: Any) -> "Value":
        """An op with this tensor as its first input. Python numbers become float32."""
        names = [self.lift(other).name for other in others]
        return Value(self.builder, self.builder.op(op_type, self.name, *names, **attrs))

    def lift(self, term: "Term") -> "Value":
        if isinstance(term, Value):
            return term
        values = term if isinstance(term, np.ndarray | np.generic) else np.float32(term)
        return Value(self.builder, self.builder.constant(values))

    def __add__(self, other: "Term") -> "Value":
        return self.op("Add", other)

    def __sub__(self, other: "Term") -> "Value":
        return self.op("Sub", other)

    def __rsub__(self, other: float) -> "Value":
        return self.lift(other) - self

    def __mul__(self, other: "Term") -> "Value":
        return self.op("Mul", other)

    def __truediv__(self, other: "Term") -> "Value":
        return self.op("Div", other)

    def __matmul__(self, other: "Term") -> "Value":
        return self.op("MatMul", other)

    def __neg__(self) -> "Value":
        return self.op("Neg")

    def __gt__(self, other: "Term") -> "Value":
        return self.op("Greater", other)

    def __lt__(self, other: "Term") -> "Value":
        return self.op("Less", other)

    def __and__(self, other: "Value") -> "Value":
        return self.op("And", other)

    def __invert__(self) -> "Value":
        return self.op("Not")

    def equals(self, other: "Term") -> "Value":
        return self.op("Equal", other)

    def to_float(self) -> "Value":
        return self.op("Cast", to=TensorProto.FLOAT)

    def only(self, mask: "Value") -> "Value":
        """Zero where the mask is false. A product is several times faster than Where."""
        return self * mask.to_float()

    def over(self, divisor: "Value") -> "Value":
        """The quotient, or zero where the divisor is zero."""
        return self * divisor.equals(0).op("Where", 0, divisor.op("Reciprocal"))

    def zeros(self, shape: Iterable[int]) -> "Value":
        return self.lift(ints(shape)).op("ConstantOfShape")

    def reshape(self, shape: Iterable[int]) -> "Value":
        sizes = ints(shape)
        return self.op("Reshape", sizes, allowzero=int(0 in sizes))

    def expand(self, shape: Iterable[int]) -> "Value":
        return self.op("Expand", ints(shape))

    def transpose(self, order: Iterable[int]) -> "Value":
        perm = [int(axis) for axis in order]
        return self if perm == sorted(perm) else self.op("Transpose", perm=perm)

    def swap(self, first: int, second: int, rank: int) -> "Value":
        order = list(range(rank))
        order[first], order[second] = order[second], order[first]
        return self.transpose(order)

    def sum(self, axes: Iterable[int]) -> "Value":
        """The summed axes are kept, with size 1."""
        listed = ints(axes)
        return self.op("ReduceSum", listed) if listed.size else self

    def sum_to(self, shape: Sequence[int], broadcast: Sequence[int]) -> "Value":
        """Undo the broadcasting of `shape` to `broadcast`, which is this tensor's shape."""
        padded = [1] * (len(broadcast) - len(shape)) + list(shape)
        total = self.sum(axis for axis, size in enumerate(broadcast) if size != padded[axis])
        return total if len(shape) == len(broadcast) else total.reshape(shape)

    def slice(self, spans: Mapping[int, range]) -> "Value":
        """For each axis, the positions to keep."""
        if not spans:
            return self
        starts, steps = [r.start for r in spans.values()], [r.step for r in spans.values()]
        # ONNX counts a negative stop from the end.
        stops = [r.stop if r.stop >= 0 else np.iinfo(np.int64).min for r in spans.values()]
        return self.op("Slice", ints(starts), ints(stops), ints(spans), ints(steps))

    def pad(self, before: Sequence[int], after: Sequence[int]) -> "Value":
        """Amounts for every axis. Negative ones crop."""
        amounts = ints([*before, *after])
        value = self
        if (amounts > 0).any():
            value = value.op("Pad", np.maximum(amounts, 0))
        if (amounts < 0).any():
            stops = [n if n < 0 else np.iinfo(np.int64).max for n in after]
            value = value.op("Slice", np.maximum(-ints(before), 0), ints(stops))
        return value


Term = Value | float | Array | np.generic


def ints(values: Iterable[int]) -> Array:
    return np.array(list(values), np.int64)


def concat(values: Sequence[Value], axis: int) -> Value:
    return values[0].op("Concat", *values[1:], axis=axis) if len(values) > 1 else values[0]


@dataclass(frozen=True)
class Step:
    inputs: Sequence[Value]  # an omitted one has an empty name
    outputs: Sequence[Value]
    gradients: Sequence[Value | None]  # one per output
    attrs: dict[str, Any]
    at: int  # the input whose gradient the rule returns

    @property
    def x(self) -> Value:
        return self.inputs[self.at]

    @property
    def y(self) -> Value:
        return self.outputs[0]

    @property
    def g(self) -> Value:
        """The gradient at `y`, for rules that know of no other output."""
        first, *others = self.gradients
        if first is None or any(others):
            raise NoRule
        return first

    def optional(self, index: int) -> Value | None:
        given = index < len(self.inputs) and self.inputs[index].name
        return self.inputs[index] if given else None

    def axis(self, default: int) -> int:
        """The `axis` attribute, counted from the front of the first input."""
        return self.attrs.get("axis", default) % len(self.inputs[0].shape)


# Returns a float32 tensor of x's shape, or None where the output does not vary with x.
Rule = Callable[[Step], Value | None]


def each(*rules: Rule | None) -> Rule:
    """One rule per input. Inputs without one have no gradient."""
    return lambda s: rule(s) if s.at < len(rules) and (rule := rules[s.at]) else None


def broadcasting(rule: Rule) -> Rule:
    """The rule for an op that broadcasts its inputs, from one that returns y's shape."""
    return lambda s: (wide := rule(s)) and wide.sum_to(s.x.shape, s.y.shape)


def unchanged(s: Step) -> Value:
    return s.g
