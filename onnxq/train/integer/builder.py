"""Writing a training step: each op adds its forward nodes, and leaves a function for backward."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from onnx import ValueInfoProto, helper

from onnxq.autodiff.tensor import Shape, Tensor
from onnxq.errors import InputError
from onnxq.graph.builder import Builder, Operand, tensor_info
from onnxq.graph.edit import constant
from onnxq.graph.interface import Feed, Shapes
from onnxq.spec.model import Quantizer
from onnxq.train.checkpoint import State
from onnxq.train.integer.fixed_point import Activation, FixedScale, rescaled, wide_exponent, widened
from onnxq.train.integer.gradients import MIDPOINT, Gradient, RoundingNoise, merged, run_sums
from onnxq.train.integer.state import MULTIPLIERS, Structure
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


class StepBuilder(Builder):
    """Gradients are taken with respect to real values, so that rescaling passes them on."""

    def __init__(
        self, structure: Structure, state: State, example: Feed, shapes: Shapes, trains: Trainable
    ) -> None:
        opset = helper.make_opsetid("", max(structure.lowered.graph.opset, _OPSET))
        super().__init__([opset], example)
        self._written: dict[str, str] = {}
        self.structure, self.placement = structure, structure.placement
        self.state, self.shapes, self.trains = state, shapes, trains
        self.inputs: list[ValueInfoProto] = []
        # The model's inputs, and what prepares them for a layer.
        self.floats = {name: self.input(name, x.dtype, x.shape[1:]) for name, x in example.items()}
        self.batch = self.floats[self.inputs[0].name].op("Shape", dtype=np.int64, end=1)
        self.noise = RoundingNoise(self.stored("state.seed"), self.stored("state.step"))
        self.activations: dict[str, Activation] = {}
        self.gradients: dict[str, Tensor] = {}  # by name in the state, each up to a factor
        self.clip_gradients: dict[int, list[Gradient]] = defaultdict(list)
        # `batch` as it is known after the sums so far, and the sums that it does not yet wait for.
        self._turn, self._unawaited = self.batch, list[Tensor]()
        self._numbers = {each: number for number, each in enumerate(self.placement.quantizers)}
        self._backward: dict[Activation, Backward] = {}
        self._arrived: dict[Activation, list[Gradient]] = defaultdict(list)
        self._requantized: dict[tuple[Activation, Quantizer], Activation] = {}

    def op(self, op_type: str, *inputs: Operand, out: str = "", **attrs: Any) -> str:
        """Each distinct node is written once."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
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

    def shape(self, tensor: gs.Tensor) -> Shape:
        """Of one sample."""
        return self.shapes[tensor.name][1:]

    def qparams(self, quantizer: Quantizer) -> LearnedQParams:
        number = self._numbers[quantizer]
        exponent = int(self.state["state.grids.exponent"][number])
        zero_point = int(self.state["state.grids.zero_point"][number])
        multiplier = self.stored(MULTIPLIERS).take(number)
        scale = FixedScale.learned(multiplier, exponent, self.structure.scale_bits)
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
        qparams, size = self.qparams(quantizer), math.prod(result.shape)
        at_end = {end: result.integers.equals(end).to(np.uint8) for end in (0, qparams.top)}
        for end, mask in at_end.items():
            if quantizer.gate is None and end != qparams.zero_point:
                picked = run_sums(g.values * mask, 0, size) - run_sums(mask, 0, size) * MIDPOINT
                total = picked.sum() * (end - qparams.zero_point)
                self.clip_gradients[qparams.number].append(Gradient.of_scalar(total, g.exponent))
                self._unawaited.append(total)
        return g.without(at_end[0] + at_end[qparams.top])

    def rounded(self, g: Gradient, shape: Shape) -> Gradient:
        """In 8 bits, and only after the sums that read the gradients so far.

        onnxruntime would leave those for last, and hold every layer's activations until then.
        """
        while self._unawaited:
            self._turn += self._unawaited.pop().reshape(-1).take([0]) * 0
        return g if g.values.dtype == np.uint8 else self.noise.rounded(g, shape, self._turn)

    def keep(self, name: str, gradient: Tensor) -> None:
        self.gradients[name] = gradient
        self._unawaited.append(gradient)

    def wants(self, activation: Activation) -> bool:
        """Whether anything that learns lies before the activation."""
        return activation in self._backward

    def send(self, activation: Activation, gradient: Gradient) -> None:
        self._arrived[activation].append(gradient)

    def write_backward(self) -> None:
        for result, backward in reversed(self._backward.items()):
            if arrived := self._arrived[result]:
                backward(merged(arrived))

    def _quantized(
        self, terms: Sequence[Activation], quantizer: Quantizer, shape: Shape
    ) -> Activation:
        qparams = self.qparams(quantizer)
        low, high = -qparams.zero_point, qparams.top - qparams.zero_point
        return qparams.activation(rescaled(terms, qparams.scale, low, high).to(np.uint8), shape)
