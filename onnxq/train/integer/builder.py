"""Writing a training step: each op adds its forward nodes, and leaves a function for backward."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from onnx import ValueInfoProto, helper

from onnxq.autodiff.tensor import Shape, Tensor, concat
from onnxq.errors import InputError
from onnxq.graph.builder import Builder, Operand, tensor_info
from onnxq.graph.edit import constant
from onnxq.graph.interface import Array, Feed, Shapes
from onnxq.spec.model import Quantizer
from onnxq.train.checkpoint import State
from onnxq.train.integer.fixed_point import (
    LEARNED_MULTIPLIERS,
    Activation,
    FixedScale,
    learned_multipliers,
    rescaled,
    wide_exponent,
    widened,
)
from onnxq.train.integer.gradients import (
    MEAN,
    UNIT_BITS,
    Gradient,
    RoundingNoise,
    merged,
    whole_units,
)
from onnxq.train.integer.products import MIDPOINT, channel_sums, first, last
from onnxq.train.integer.state import MULTIPLIERS, RATES, Structure
from onnxq.train.integer.update import Descent, Paces
from onnxq.train.trainable import Trainable

Backward = Callable[[Gradient], None]  # given the gradient of an op's result
Sources = Sequence[Activation] | None  # what an op reads. None for a layer that learns.

_OPSET = 18  # the first with BitwiseXor


def refusal(node: gs.Node, cause: str = "it has no integer gradient") -> InputError:
    return InputError(
        f"The {node.op} {node.name!r} cannot be trained in integers: {cause}. "
        "Use finetune without --integer."
    )


@dataclass(frozen=True)
class LearnedQParams:
    """Quantized values count from 0 in the step, also where the written model's are signed."""

    number: int  # its place in the state
    scale: FixedScale
    zero_point: int
    top: int

    def activation(self, values: Tensor, shape: Shape) -> Activation:
        values = values.clip(0, self.top) if self.top < 255 else values
        return Activation(values, self.zero_point, self.scale, 255, shape)


@dataclass(frozen=True)
class Clamp:
    """Quantized values, and the two ends at which no gradient passes."""

    result: Activation
    low: Tensor | int
    high: Tensor | int


class StepBuilder(Builder):
    """Gradients are taken with respect to real values, so that rescaling passes them on."""

    def __init__(
        self,
        structure: Structure,
        state: State,
        example: Feed,
        shapes: Shapes,
        trains: Trainable,
        means: Mapping[str, Array],
        paces: Paces,
    ) -> None:
        """`means` holds each layer's mean input."""
        opset = helper.make_opsetid("", max(structure.lowered.graph.opset, _OPSET))
        super().__init__([opset], example)
        self._written: dict[str, str] = {}
        self._transposed: dict[tuple[str, Shape], str] = {}  # by a tensor and an order of axes
        self.structure, self.placement = structure, structure.placement
        self.state, self.shapes, self.trains, self.means = state, shapes, trains, means
        self.weight_count = sum(layer.weight.size for layer in structure.layers.values())
        self.inputs: list[ValueInfoProto] = []
        # The model's inputs, and what prepares them for a layer.
        self.floats = {name: self.input(name, x.dtype, x.shape[1:]) for name, x in example.items()}
        self.batch = self.floats[self.inputs[0].name].op("Shape", dtype=np.int64, end=1)
        self.noise = RoundingNoise(self.stored("state.seed"), self.stored("state.step"))
        self.activations: dict[str, Activation] = {}
        rates = {name: self.stored(f"state.{name}") for name in RATES}
        self._descent = Descent(structure, state, rates, self.noise, paces)
        self.limits = structure.limits(state)
        self.postponed: list[Callable[[], None]] = []  # the updates that follow the backward pass
        self.following = {"state.step": self.stored("state.step") + 1}  # the tensors that change
        # For each quantizer by its number, the terms of its gradient, each with an exponent.
        self._clip_gradients: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self.clamps: dict[Activation, Clamp] = {}  # that are a result's only reader
        # A zero that is known only after the sums so far, and those that it does not yet wait for.
        self._turn, self._unawaited = self.batch * 0, list[Tensor]()
        self._ranges = trains.ranges(structure.lowered, self.placement)
        self._multipliers = learned_multipliers(self.stored(MULTIPLIERS), structure.scale_bits)
        self._numbers = {each: number for number, each in enumerate(self.placement.quantizers)}
        self._backward: dict[Activation, Backward] = {}
        self._arrived: dict[Activation, list[Gradient]] = defaultdict(list)
        self._requantized: dict[tuple[Activation, Quantizer], Activation] = {}

    def op(self, op_type: str, *inputs: Operand, out: str = "", **attrs: Any) -> str:
        """Each distinct node is written once, and a Transpose that undoes another not at all."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        if op_type == "Transpose" and (order := tuple(attrs.get("perm", ()))):
            if (names[0], order) not in self._transposed:
                made = self._transposed[names[0], order] = super().op(op_type, *names, **attrs)
                self._transposed[made, tuple(np.argsort(order).tolist())] = names[0]
            return self._transposed[names[0], order]
        if (key := repr((op_type, names, out, attrs))) not in self._written:
            self._written[key] = super().op(op_type, *names, out=out, **attrs)
        return self._written[key]

    def input(self, name: str, dtype: Any, shape: Shape) -> Tensor:
        """Declare a batch of samples that have this shape."""
        self.inputs.append(tensor_info(name, dtype, ["batch", *shape]))
        return Tensor(self, name, dtype)

    def stored(self, name: str) -> Tensor:
        """A tensor of the state, with two axes at most: a last axis of 1 is slow to broadcast."""
        like = self.state[name]
        tensor = Tensor(self, name, like.dtype)
        return tensor.reshape(len(like), -1) if like.ndim > 2 else tensor

    def in_turn(self, name: str) -> Tensor:
        """A tensor of the state, delayed: as a row, or as a stack of one matrix.

        Its first size is then unknown when the step loads. onnxruntime would else keep each array
        that is made from it for as long as another of that shape is to come.
        """
        return self.delayed(self.stored(name), (1, *self.state[name].shape[:-1][:1], -1))

    def saved(self, x: Activation) -> Tensor:
        """For the backward pass, with the channels last."""
        return self.delayed(last(x.integers, x.shape), (-1, *x.shape[1:], *x.shape[:1]))

    def delayed(self, values: Tensor, shape: Shape) -> Tensor:
        """The same values, once the sums so far are known.

        onnxruntime would else leave the sums for last, and hold all that they read until then. It
        would also compute whatever needs no gradient at the start.
        """
        return values.op("Reshape", self.awaited() + np.array(shape))

    def shape(self, tensor: gs.Tensor) -> Shape:
        """Of one sample."""
        return self.shapes[tensor.name][1:]

    def qparams(self, quantizer: Quantizer) -> LearnedQParams:
        number = self._numbers[quantizer]
        exponent = int(self.state["state.grids.exponent"][number])
        zero_point = int(self.state["state.grids.zero_point"][number])
        scale = FixedScale(self._multipliers.take(number), exponent, LEARNED_MULTIPLIERS)
        return LearnedQParams(number, scale, zero_point, 2**quantizer.spec.bits - 1)

    def read(self, node: gs.Node, index: int = 0) -> Activation:
        """An operand, through the quantizer that the node reads it by."""
        tensor, quantizer = node.inputs[index], self.placement.reads.get(node.name, {}).get(index)
        if (values := constant(tensor)) is not None:
            rank = len(self.shape(node.outputs[0]))
            if values.ndim > rank and len(values) > 1:
                raise refusal(node, "it has a constant for each place in a batch")
            return Activation.constant(values, rank, self.batch)
        if tensor.name in self.floats:
            others = (q for q in self.placement.quantizers if any(t is tensor for t in q.tensors))
            if (quantizer := quantizer or next(others, None)) is None:
                raise refusal(node, f"it reads {tensor.name!r}, which is not quantized")
            qparams = self.qparams(quantizer)
            settings = qparams.scale.as_float(), np.uint8(qparams.zero_point)
            quantized = self.floats[tensor.name].op("QuantizeLinear", *settings, dtype=np.uint8)
            return qparams.activation(quantized, self.shape(tensor))
        if quantizer is None or quantizer is self.placement.quantized.get(tensor.name):
            return self.activations[tensor.name]
        return self.requantized(self.activations[tensor.name], quantizer)

    def requantized(self, x: Activation, quantizer: Quantizer) -> Activation:
        if (key := (x, quantizer)) not in self._requantized:
            result = self._requantized[key] = self._quantized([x], quantizer, x.shape)
            if self.wants(x):
                self._backward[result] = lambda g: self.send(x, self.passed(g, result, quantizer))
        return self._requantized[key]

    def define(
        self, tensor: gs.Tensor, result: Activation, sources: Sources, backward: Backward
    ) -> None:
        self.activations[tensor.name] = result
        if sources is None or any(map(self.wants, sources)):
            self._backward[result] = backward

    def define_sum(
        self, tensor: gs.Tensor, terms: Sequence[Activation], sources: Sources, backward: Backward
    ) -> None:
        """The tensor is the terms' sum: quantized, or else wide. `backward` is given 8 bits."""
        if quantizer := self.placement.quantized.get(tensor.name):
            result = self._quantized(terms, quantizer, self.shape(tensor))
        else:
            result = widened(terms, self.shape(tensor), wide_exponent(terms))
        self.define(tensor, result, sources, lambda g: backward(self.passed(g, result, quantizer)))

    def passed(self, g: Gradient, result: Activation, quantizer: Quantizer | None) -> Gradient:
        """What passes the quantizer, in 8 bits. The rest goes to the bounds that clipped it."""
        g = self.rounded(g, result.shape)
        if quantizer is None:
            return g
        qparams = self.qparams(quantizer)
        clamp, shape = self.clamps.get(result, Clamp(result, 0, qparams.top)), result.shape
        saved, rest = self.saved(clamp.result), last(g.values, shape) - MIDPOINT  # which wraps
        learned = []
        for end, own in ((clamp.low, 0), (clamp.high, qparams.top)):
            clipped = rest * saved.equals(end)
            rest -= clipped
            if quantizer in self._ranges and own != qparams.zero_point:
                nearer = 1 if isinstance(end, int) else end.equals(own)  # than the clamp's bound
                sums = channel_sums(clipped.to(np.int8), shape) * nearer
                learned.append(sums * (whole_units(g.channel_units) * (own - qparams.zero_point)))
        if learned:
            total = sum(learned[1:], learned[0]).sum()
            self._clip_gradients[qparams.number].append((total, g.exponent - UNIT_BITS))
            self._unawaited.append(total)
        return replace(g, values=first(rest + MIDPOINT, shape))

    def rounded(self, g: Gradient, shape: Shape) -> Gradient:
        """In 8 bits."""
        return g if g.zero_point else self.noise.rounded(g, shape, self.batch + self.awaited())

    def wait_for(self, *tensors: Tensor) -> None:
        """What is delayed from now on comes after these."""
        self._unawaited += tensors

    def keep(self, name: str, values: Tensor) -> None:
        """As the next value of a tensor of the state."""
        self.following[name] = values.to(self.state[name].dtype)
        self.wait_for(self.following[name])

    def learn(self, name: str, direction: Tensor, shift: Tensor | int = 0) -> None:
        """Move a vector of the state against its normalized gradient, and back by `shift`."""
        values = self.in_turn(name)
        fall = self.fall(name, values, direction, (1, len(self.state[name])))
        self.keep(name, (values - fall - shift).clip(*self.limits[name]))

    def fall(self, name: str, values: Tensor, direction: Tensor, shape: tuple[int, int]) -> Tensor:
        """In int32: by how much a matrix of values from the named tensor falls in this step."""
        if (velocity := f"{name}_velocity") in self.state:
            direction = self._descent.velocity(self.in_turn(velocity), direction)
            self.keep(velocity, direction)
            return self._descent.fall(name, values, direction)
        # These take whole steps. If they shared their noise, they would all take one at once.
        fall = self._descent.fall(name, values, direction, (self.awaited() + shape[0], shape[1]))
        self.wait_for(fall)
        return fall

    def wants(self, activation: Activation) -> bool:
        """Whether anything that learns lies before the activation."""
        return activation in self._backward

    def send(self, activation: Activation, gradient: Gradient) -> None:
        self._arrived[activation].append(gradient)

    def write_backward(self) -> None:
        for result, backward in reversed(self._backward.items()):
            if arrived := self._arrived[result]:
                self._unawaited += [
                    g.values if g.units is None else last(g.values, result.shape) for g in arrived
                ]
                backward(merged(arrived, result.shape))
        for update in reversed(self.postponed):
            update()
        self.learn(MULTIPLIERS, self._clip_directions())

    def _clip_directions(self) -> Tensor:
        """Each bound is a tensor of one value, so its normalized gradient is its sign."""

        def total(parts: list[tuple[Tensor, Tensor]]) -> Tensor:
            if len(parts) > 1:
                return merged([Gradient.of_scalar(*part) for part in parts], ()).values.to(np.int64)
            return parts[0][0] if parts else self.batch.constant(0)

        totals = [total(self._clip_gradients[n]).reshape(1) for n in self._numbers.values()]
        return concat(totals, 0).clip(-1, 1).to(np.int32) * MEAN

    def awaited(self) -> Tensor:
        """A zero of shape [1], once all that is waited for is known."""
        while self._unawaited:
            self._turn *= self._unawaited.pop().op("Size", dtype=np.int64)
        return self._turn

    def _quantized(
        self, terms: Sequence[Activation], quantizer: Quantizer, shape: Shape
    ) -> Activation:
        qparams = self.qparams(quantizer)
        low, high = -qparams.zero_point, qparams.top - qparams.zero_point
        return qparams.activation(rescaled(terms, qparams.scale, low, high).to(np.uint8), shape)
