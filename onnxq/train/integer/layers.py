"""Conv, Gemm and MatMul, forward and backward.

After a Relu all inputs share a large mean. Without this, most of each step goes into that one
direction, and a single code that flips shifts a whole channel's output.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxq.autodiff.rules.windows import Window, windows_of
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.place.kernels import value_readers
from onnxq.train.integer.gradients import (
    CENTRE,
    LONGEST_SUM,
    input_gradient,
    long_product,
    run_sums,
    weight_gradient,
)
from onnxq.train.integer.state import WEIGHT_FRACTION, weight_steps
from onnxq.train.integer.tape import Flow, Gradient, Rounded, Tape, refusal
from onnxq.train.integer.tensors import Tensor
from onnxq.train.integer.values import WIDE_BOUND, Step, Value, block_point, fixed_point

_FRACTION, _LARGEST_FACTOR = 12, 2**26
_LARGEST_SHIFT = 2**28  # with a bias and its own step, it fits int32


@dataclass(frozen=True)
class Centre:
    tape: Tape
    key: str
    layer: Layer
    means: Array  # of the layer's input: [groups, columns, 1]

    def gradient(self) -> Tensor:
        """The weights' gradient, had the input's mean been subtracted."""
        now, first, _ = self._input_grid()
        totals = self.tape.gradients[f"{self.key}.bias"] * first // now
        sums = self.tape.gradients[f"{self.key}.weight"].reshape(len(self.layer.weight), -1)
        return sums - totals.reshape(*channel_shape(self.layer)) * self._codes()

    def shift(self, weights: Tensor) -> Tensor:
        """What these new weights add to each channel's mean output, on the grid of its bias."""
        state, before = self.tape.state, self.tape.stored(f"{self.key}.weight")
        changes = (centred_codes(weights).to(np.int32) - centred_codes(before)) * self._codes()
        sums = changes.sum([channel_shape(self.layer).index(1)], 255 * 255 * self.layer.columns)
        factors = np.ldexp(
            weight_steps(state, self.key) * self._input_grid()[2],
            _FRACTION - state[f"{self.key}.bias_exponent"],
        )
        shift = sums.reshape(-1) * np.rint(factors).clip(0, _LARGEST_FACTOR) // 2**_FRACTION
        return shift.clip(-_LARGEST_SHIFT, _LARGEST_SHIFT)

    def _input_grid(self) -> tuple[Tensor, int, float]:
        """The step's multiplier now, and at the start, and the step at the start."""
        coding = self.tape.coding(self.tape.frame.placement.reads[self.layer.name][0])
        first = int(self.tape.state["state.grids.step"][coding.number])
        return coding.step.multiplier, first, math.ldexp(first, coding.step.exponent)

    def _codes(self) -> Array:
        """The means in steps of the input, shaped to broadcast against the weight's matrix."""
        rows = np.rint(self.means.mT / self._input_grid()[2]).clip(-255, 255)
        full = self.layer.from_rows(np.broadcast_to(rows, self.layer.rows().shape))
        matrix, axis = full.reshape(len(full), -1), channel_shape(self.layer).index(-1)
        return matrix if self.layer.groups > 1 else matrix.take([0], axis)


_LARGEST_BIAS = 2**29  # with LONGEST_SUM products beside it, a sum stays within int32
_FACTOR_BITS = 15


def window_attributes(windows: Sequence[Window]) -> dict[str, Any]:
    return {
        "kernel_shape": [w.taps for w in windows],
        "pads": [w.before for w in windows] + [max(w.after, 0) for w in windows],
        "strides": [w.stride for w in windows],
        "dilations": [w.dilation for w in windows],
    }


def channel_shape(layer: Layer) -> tuple[int, int]:
    """How one value per output channel broadcasts against the layer's weight as a matrix."""
    return (-1, 1) if layer.view_order[1] == 1 else (1, -1)


def centred_codes(weights: Tensor) -> Tensor:
    """The nearest codes with CENTRE added, in uint8."""
    unit = 2**WEIGHT_FRACTION
    return ((weights + (CENTRE * unit + unit // 2)) // unit).to(np.uint8)


@dataclass(frozen=True)
class _Weights:
    """One layer's parameters, as its kernels read them."""

    tape: Tape
    key: str
    layer: Layer

    @property
    def steps(self) -> Array:
        return weight_steps(self.tape.state, self.key)

    @property
    def codes(self) -> Tensor:
        return centred_codes(self.tape.stored(f"{self.key}.weight"))

    def bias(self, input_scale: Step) -> Tensor:
        """On the grid of the layer's sums, which moves with its input's step."""
        exponent = int(self.tape.state[f"{self.key}.bias_exponent"]) - input_scale.exponent
        factors, shifts = fixed_point(2.0**exponent / self.steps, 31)
        divisors = input_scale.multiplier * 2 ** np.clip(-shifts - 1, 0, 44)
        halves = self.tape.stored(f"{self.key}.bias").to(np.int64) * factors // divisors
        return (halves - halves // 2).clip(-_LARGEST_BIAS, _LARGEST_BIAS)

    def largest_output(self, step: Step) -> int:
        """A bound on a dense layer's sums times their channel's factor, in units of `step`."""
        state, frame = self.tape.state, self.tape.frame
        code = (
            -frame.code_range(self.layer)[0].min()
            << frame.lowered.input_specs[self.layer.name].bits
        )
        products = min(int(code) * self.layer.columns, WIDE_BOUND) << (_FACTOR_BITS + 1)
        bias = np.ldexp(np.abs(state[f"{self.key}.bias"]).max(), state[f"{self.key}.bias_exponent"])
        return min(products + round(16 * float(bias) / step.typical), 2**60)

    def on_one_grid(self) -> tuple[Tensor, int]:
        """Codes with one exponent for all channels, since the input's gradient sums over them."""
        reach = self.steps * -self.tape.frame.code_range(self.layer)[0]
        exponent = math.ceil(math.log2(reach.max() / (CENTRE - 1)))
        factors = np.floor(np.ldexp(self.steps, _FACTOR_BITS - exponent))
        unit, along = 2**_FACTOR_BITS, factors.reshape(channel_shape(self.layer))
        codes = (self.codes.to(np.int32) * along + (CENTRE * (unit - along) + unit // 2)) // unit
        return codes.to(np.uint8), exponent


def convolution(tape: Tape, key: str, layer: Layer) -> None:
    node, weights, shape = layer.node, _Weights(tape, key, layer), layer.weight.shape
    backward_terms = layer.channels // layer.groups * layer.taps
    if max(layer.columns, backward_terms) > LONGEST_SUM:
        raise refusal(node, f"its sums have over {LONGEST_SUM} terms, and could overflow")
    source, quantizer = tape.read(node), tape.frame.placement.quantized[layer.output.name]
    coding, made = tape.coding(quantizer), tape.shape(layer.output)
    windows = windows_of(node.attrs, (1, *source.shape), (1, *made), shape[2:])
    codes = source.integers.op(
        "QLinearConv",
        source.step.scale(),
        np.uint8(source.zero),
        weights.codes.reshape(*shape),
        weights.steps.astype(np.float32),
        np.uint8(CENTRE),
        coding.step.scale(),
        np.uint8(coding.zero),
        weights.bias(source.step).to(np.int32),
        group=layer.groups,
        **window_attributes(windows),
    )

    def backward(gradient: Rounded) -> None:
        totals = run_sums(gradient.codes, CENTRE, math.prod(made[1:]))
        change = weight_gradient(
            source.integers, source.zero, gradient.codes, windows, shape, layer.groups, tape.batch
        )
        tape.keep(f"{key}.bias", totals.reshape(-1, layer.channels).sum([0]).reshape(-1))
        tape.keep(f"{key}.weight", change)
        if tape.wants(source):
            kernel, exponent = weights.on_one_grid()
            back = input_gradient(gradient.codes, kernel, windows, shape, layer.groups)
            bound = backward_terms * (CENTRE - 1) ** 2
            flow: Gradient = Flow(back.sums, gradient.exponent + exponent, bound)
            if len(value_readers(layer.input)) == 1:  # nothing is added, and bytes move faster
                flow = tape.rounded(flow, back.shape)
            tape.send(source, flow.moved(back.side_by_side))

    result = tape.values[layer.output.name] = coding.value(codes, made)
    tape.on_gradient(result, None, backward, quantizer)


def dense(tape: Tape, key: str, layer: Layer) -> None:
    node, weights = layer.node, _Weights(tape, key, layer)
    source, made = tape.read(node), tape.shape(layer.output)
    rows, inputs, outputs = tape.batch * math.prod(made[:-1]), layer.columns, layer.channels
    as_rows = (0, 1) if node.attrs.get("transB") else (1, 0)  # to [outputs, inputs], and back

    def times(left: Tensor, zero: int, weight: Tensor, length: int, width: int) -> Tensor:
        size = tape.graph.constant([length])
        return long_product(left, weight, (zero, CENTRE), (1, rows, width), size)

    matrix = weights.codes.transpose(*as_rows[::-1])
    sums = times(source.integers, source.zero, matrix, inputs, outputs) + weights.bias(source.step)
    factors, exponent = block_point(weights.steps, _FACTOR_BITS + 1)
    step = source.step.times(Step.fixed(tape.graph, 2.0**exponent))
    bound = weights.largest_output(step)
    term = Value((sums * factors).clip(-bound, bound).reshape(-1, *made), 0, step, bound, made)

    def backward(gradient: Rounded) -> None:
        totals = gradient.wide().values.reshape(-1, outputs).sum([0])
        flipped, zeros = gradient.codes.reshape(-1, outputs).transpose(1, 0), (CENTRE, source.zero)
        change = long_product(flipped, source.integers, zeros, (1, outputs, inputs), rows)
        tape.keep(f"{key}.bias", totals.reshape(-1))
        tape.keep(f"{key}.weight", change.reshape(outputs, inputs).transpose(*as_rows))
        if tape.wants(source):
            kernel, shift = weights.on_one_grid()
            back = times(gradient.codes, CENTRE, kernel.transpose(*as_rows), outputs, inputs)
            back, most = back.reshape(-1, *source.shape), outputs * (CENTRE - 1) ** 2
            tape.send(source, Flow.of(back, gradient.exponent + shift, most))

    tape.put(layer.output, [term], None, backward)
