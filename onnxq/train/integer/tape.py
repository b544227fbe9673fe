"""The forward pass's values, with what the backward pass will do at each."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.errors import InputError
from onnxq.graph.edit import constant
from onnxq.graph.interface import Shapes
from onnxq.spec.model import Quantizer
from onnxq.train.checkpoint import State
from onnxq.train.integer.gradients import CENTRE, run_sums
from onnxq.train.integer.state import Frame
from onnxq.train.integer.tensors import Graph, Noise, Shape, Tensor
from onnxq.train.integer.values import LEARNED_STEPS, Step, Value, rescaled, wide_unit, widened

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


LARGEST_BATCH = 4096


def refusal(node: gs.Node, cause: str = "it has no integer gradient") -> InputError:
    return InputError(
        f"The {node.op} {node.name!r} cannot be trained in integers: {cause}. "
        "Use finetune without --integer."
    )


@dataclass(frozen=True)
class Coding:
    """A site's grid. Codes count from 0, also where the written model's are signed."""

    number: int
    step: Step
    zero: int
    top: int
    learns: bool

    def value(self, codes: Tensor, shape: Shape) -> Value:
        codes = codes.clip(0, self.top) if self.top < 255 else codes
        return Value(codes, self.zero, self.step, 255, shape)


class Tape:
    """Gradients are taken with respect to real values, so that a change of grid passes them on."""

    def __init__(self, graph: Graph, frame: Frame, state: State, shapes: Shapes, batch: Tensor):
        self.graph, self.frame, self.state, self.shapes = graph, frame, state, shapes
        self.batch = batch  # the number of samples, of shape [1]
        self.noise = Noise(self.stored("state.seed"), self.stored("state.step"))
        self.floats: dict[str, Tensor] = {}  # the inputs, and what prepares them for a layer
        self.values: dict[str, Value] = {}
        self.gradients: dict[str, Tensor] = {}  # by name in the state, each up to a factor
        self.clip_gradients: dict[int, list[Gradient]] = defaultdict(list)
        self._turn, self._unawaited = batch, list[Tensor]()  # `batch`, as known after those sums
        self._numbers = {
            quantizer: number for number, quantizer in enumerate(frame.placement.quantizers)
        }
        self._records: list[tuple[Value, Callable[[Gradient], None]]] = []
        self._arrived: dict[Value, list[Gradient]] = {}
        self._regridded: dict[tuple[Value, Quantizer], Value] = {}

    def stored(self, name: str) -> Tensor:
        """A tensor of the state, with two axes at most: a last axis of 1 is slow to broadcast."""
        like = self.state[name]
        tensor = Tensor(self.graph, name, like.dtype)
        return tensor.reshape(len(like), -1) if like.ndim > 2 else tensor

    def shape(self, tensor: gs.Tensor) -> Shape:
        """Of one sample."""
        return self.shapes[tensor.name][1:]

    def coding(self, quantizer: Quantizer) -> Coding:
        number = self._numbers[quantizer]
        exponent, zero = (
            self.state[f"state.grids.{n}"][number] for n in ("exponent", "zero_point")
        )
        learned = self.stored("state.grids.step").clip(*LEARNED_STEPS).to(np.int64).take(number)
        # The written model keeps the leading bits of a step, and so does the forward pass.
        unit = (learned.bit_length() - self.frame.step_bits).power_of_two()
        step = Step((learned + unit // 2) // unit * unit, int(exponent), LEARNED_STEPS)
        return Coding(number, step, int(zero), 2**quantizer.spec.bits - 1, quantizer.gate is None)

    def read(self, node: gs.Node, index: int = 0) -> Value:
        """An operand, on the grid that the node reads it from."""
        tensor, placement = node.inputs[index], self.frame.placement
        quantizer = placement.reads.get(node.name, {}).get(index)
        if (values := constant(tensor)) is not None:
            rank = len(self.shape(node.outputs[0]))
            if values.ndim > rank and len(values) > 1:
                raise refusal(node, "it has a constant for each place in a batch")
            return Value.constant(self.graph, values, rank)
        if tensor.name in self.floats:
            return self._quantized_input(node, tensor, quantizer)
        if quantizer is None or quantizer is placement.quantized.get(tensor.name):
            return self.values[tensor.name]
        return self.regridded(self.values[tensor.name], quantizer)

    def regridded(self, source: Value, quantizer: Quantizer) -> Value:
        if (source, quantizer) not in self._regridded:
            result = self._regridded[source, quantizer] = self._on_grid(
                [source], quantizer, source.shape
            )
            self.on_gradient(result, [source], partial(self.send, source), quantizer)
        return self._regridded[source, quantizer]

    def put(
        self,
        tensor: gs.Tensor,
        terms: Sequence[Value],
        sources: Sequence[Value] | None,
        backward: Callable[[Rounded], None],
    ) -> None:
        """Make the tensor the sum of the terms: on its grid, or as wide integers if it has none."""
        quantizer, shape = self.frame.placement.quantized.get(tensor.name), self.shape(tensor)
        result = (
            self._on_grid(terms, quantizer, shape)
            if quantizer
            else widened(terms, shape, wide_unit(terms))
        )
        self.values[tensor.name] = result
        self.on_gradient(result, sources, backward, quantizer)

    def on_gradient(
        self,
        result: Value,
        sources: Sequence[Value] | None,
        backward: Callable[[Rounded], None],
        clipped_to: Quantizer | None = None,
    ) -> None:
        """`backward` gets the result's gradient in 8 bits. `sources` is None for a layer."""

        def round_first(gradient: Gradient) -> None:
            codes = self.rounded(gradient, result.shape)
            backward(self._unclipped(codes, result, clipped_to) if clipped_to else codes)

        self.on_any_gradient(result, sources, round_first)

    def on_any_gradient(
        self, result: Value, sources: Sequence[Value] | None, backward: Callable[[Gradient], None]
    ) -> None:
        if sources is None or any(map(self.wants, sources)):
            self._arrived[result] = []
            self._records.append((result, backward))

    def rounded(self, gradient: Gradient, shape: Shape) -> Rounded:
        """In 8 bits, and only after the sums that read the gradients so far.

        onnxruntime would leave those for last, and hold every layer's codes until then.
        """
        while self._unawaited:
            self._turn += self._unawaited.pop().reshape(-1).take([0]) * 0
        return rounded(gradient, shape, self._turn, self.noise)

    def keep(self, name: str, gradient: Tensor) -> None:
        self.gradients[name] = gradient
        self._unawaited.append(gradient)

    def wants(self, value: Value) -> bool:
        """Whether anything that learns lies before the value."""
        return value in self._arrived

    def send(self, value: Value, gradient: Gradient) -> None:
        if self.wants(value):
            self._arrived[value].append(gradient)

    def run_backward(self) -> None:
        for result, backward in reversed(self._records):
            if arrived := self._arrived[result]:
                backward(merged(arrived))

    def _quantized_input(
        self, node: gs.Node, tensor: gs.Tensor, quantizer: Quantizer | None
    ) -> Value:
        others = (s for s in self.frame.placement.quantizers if any(t is tensor for t in s.tensors))
        if (quantizer := quantizer or next(others, None)) is None:
            raise refusal(node, f"it reads {tensor.name!r}, which has no grid")
        coding, values = self.coding(quantizer), self.floats[tensor.name]
        codes = self.graph.op(
            "QuantizeLinear", np.uint8, values, coding.step.scale(), np.uint8(coding.zero)
        )
        return coding.value(codes, self.shape(tensor))

    def _on_grid(self, terms: Sequence[Value], quantizer: Quantizer, shape: Shape) -> Value:
        coding = self.coding(quantizer)
        codes = rescaled(terms, coding.step, -coding.zero, coding.top - coding.zero)
        return coding.value(codes.to(np.uint8), shape)

    def _unclipped(self, gradient: Rounded, result: Value, quantizer: Quantizer) -> Rounded:
        """A value at an end of its grid gives its gradient to the clip bound, and to no other."""
        coding, codes, size = self.coding(quantizer), result.integers, math.prod(result.shape)
        at_end = {end: codes.test("Equal", end) for end in (0, coding.top)}
        for end, mask in at_end.items():
            if coding.learns and end != coding.zero:
                picked = run_sums(gradient.codes * mask, 0, size) - run_sums(mask, 0, size) * CENTRE
                total = picked.sum() * (end - coding.zero)
                self.clip_gradients[coding.number].append(Flow.of_scalar(total, gradient.exponent))
                self._unawaited.append(total)
        return gradient.without(at_end[0] + at_end[coding.top])
