"""Conv, Gemm and MatMul, forward and backward."""

import math

import numpy as np

from onnxq.autodiff.tensor import Tensor
from onnxq.graph.edit import value_readers
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.graph.windows import layer_windows, window_attributes
from onnxq.train.integer import products
from onnxq.train.integer.builder import StepBuilder, refusal
from onnxq.train.integer.fixed_point import (
    WIDE_BOUND,
    Activation,
    FixedScale,
    block_point,
    fixed_point,
)
from onnxq.train.integer.gradients import MIDPOINT, Gradient
from onnxq.train.integer.products import LONGEST_SUM
from onnxq.train.integer.state import MULTIPLIERS, WEIGHT_FRACTION, weight_scales

_FRACTION, _LARGEST_FACTOR = 12, 2**26
_LARGEST_SHIFT = 2**28  # with a bias and its own update, it fits int32
_LARGEST_BIAS = 2**29  # with LONGEST_SUM products beside it, a sum stays within int32
_FACTOR_BITS = 15


class LayerState:
    """One layer's part of the state, as its kernels and its update read it."""

    def __init__(self, step: StepBuilder, key: str, layer: Layer) -> None:
        self.step, self.key, self.layer = step, key, layer
        self.scales = weight_scales(step.state, key)
        self.weights = _quantized(step.stored(f"{key}.weight"))
        self.bias_exponent = int(step.state[f"{key}.bias_exponent"])
        # How one value per output channel broadcasts against the weight as a matrix.
        self.channel_shape = (-1, 1) if layer.view_order[1] == 1 else (1, -1)
        self._input = step.qparams(step.placement.reads[layer.name][0])
        # The input's scale at the start of training.
        self._first_multiplier = int(step.state[MULTIPLIERS][self._input.number])
        self._first_scale = math.ldexp(self._first_multiplier, self._input.scale.exponent)

    def bias(self, input_scale: FixedScale) -> Tensor:
        """In the scale of the layer's sums, which moves with that of its input."""
        ratios = 2.0 ** (self.bias_exponent - input_scale.exponent) / self.scales
        factors, shifts = fixed_point(ratios, 31)
        divisors = input_scale.multiplier * 2 ** np.clip(-shifts - 1, 0, 44)
        halves = self.step.stored(f"{self.key}.bias").to(np.int64) * factors // divisors
        return (halves - halves // 2).clip(-_LARGEST_BIAS, _LARGEST_BIAS)

    def largest_output(self, scale: FixedScale) -> int:
        """A bound on a dense layer's sums times their channel's factor, in units of `scale`."""
        structure, layer = self.step.structure, self.layer
        input_bits = structure.lowered.input_specs[layer.name].bits
        most = -structure.weight_range(layer)[0].min() << input_bits
        sums = min(int(most) * layer.columns, WIDE_BOUND) << (_FACTOR_BITS + 1)
        bias = math.ldexp(np.abs(self.step.state[f"{self.key}.bias"]).max(), self.bias_exponent)
        return min(sums + round(16 * bias / scale.typical), 2**60)

    def per_tensor(self) -> tuple[Tensor, int]:
        """The weights with one exponent for all channels, which the input's gradient sums over."""
        largest = self.scales * -self.step.structure.weight_range(self.layer)[0]
        exponent = math.ceil(math.log2(largest.max() / (MIDPOINT - 1)))
        factors = np.floor(np.ldexp(self.scales, _FACTOR_BITS - exponent))
        unit, along = 2**_FACTOR_BITS, factors.reshape(self.channel_shape)
        weights = self.weights.to(np.int32) * along + (MIDPOINT * (unit - along) + unit // 2)
        return (weights // unit).to(np.uint8), exponent

    def centred_gradient(self, means: Array) -> Tensor:
        """The weights' gradient, had the input's means, [groups, columns, 1], been subtracted.

        After a Relu all inputs share a large mean. Without this, most of each step goes into that
        one direction, and a single weight that rounds the other way shifts a whole channel.
        """
        now, first = self._input.scale.multiplier, self._first_multiplier
        totals = self.step.gradients[f"{self.key}.bias"] * first // now
        sums = self.step.gradients[f"{self.key}.weight"].reshape(len(self.layer.weight), -1)
        return sums - totals.reshape(*self.channel_shape) * self._quantized_means(means)

    def output_shift(self, means: Array, updated: Tensor) -> Tensor:
        """What the updated weights add to each channel's mean output, in the scale of its bias."""
        changes = (_quantized(updated).to(np.int32) - self.weights) * self._quantized_means(means)
        sums = changes.sum([self.channel_shape.index(1)], 255 * 255 * self.layer.columns)
        factors = np.ldexp(self.scales * self._first_scale, _FRACTION - self.bias_exponent)
        shift = sums.reshape(-1) * np.rint(factors).clip(0, _LARGEST_FACTOR) // 2**_FRACTION
        return shift.clip(-_LARGEST_SHIFT, _LARGEST_SHIFT)

    def _quantized_means(self, means: Array) -> Array:
        """In the input's scale, and shaped to broadcast against the weight's matrix."""
        rows = np.rint(means.mT / self._first_scale).clip(-255, 255)
        full = self.layer.from_rows(np.broadcast_to(rows, self.layer.rows().shape))
        matrix, axis = full.reshape(len(full), -1), self.channel_shape.index(-1)
        return matrix if self.layer.groups > 1 else matrix.take([0], axis)


def _quantized(weights: Tensor) -> Tensor:
    """The state's weights, rounded to uint8 around MIDPOINT."""
    unit = 2**WEIGHT_FRACTION
    return ((weights + (MIDPOINT * unit + unit // 2)) // unit).to(np.uint8)


def convolution(step: StepBuilder, key: str, layer: Layer) -> None:
    own, shape, groups = LayerState(step, key, layer), layer.weight.shape, layer.groups
    backward_terms = layer.channels // groups * layer.taps
    if max(layer.columns, backward_terms) > LONGEST_SUM:
        raise refusal(layer.node, f"its sums have over {LONGEST_SUM} terms, and could overflow")
    x, quantizer = step.read(layer.node), step.placement.quantized[layer.output.name]
    qparams, made = step.qparams(quantizer), step.shape(layer.output)
    windows = layer_windows(layer, x.shape[1:])
    values = x.integers.op(
        "QLinearConv",
        *(x.scale.as_float(), np.uint8(x.zero_point)),
        *(own.weights.reshape(*shape), own.scales.astype(np.float32), np.uint8(MIDPOINT)),
        *(qparams.scale.as_float(), np.uint8(qparams.zero_point)),
        own.bias(x.scale).to(np.int32),
        group=groups,
        **window_attributes(windows),
    )
    result = qparams.activation(values, made)

    def backward(g: Gradient) -> None:
        g = step.passed(g, result, quantizer)
        totals = products.run_sums(g.values, MIDPOINT, math.prod(made[1:]))
        change = products.weight_gradient(x, g.values, windows, shape, step.batch)
        step.keep(f"{key}.bias", totals.reshape(-1, layer.channels).sum([0]).reshape(-1))
        step.keep(f"{key}.weight", change)
        if step.wants(x):
            kernel, exponent = own.per_tensor()
            sums, apart, order = products.input_gradient(g.values, kernel, windows, shape, groups)
            back = Gradient(sums, g.exponent + exponent, backward_terms * (MIDPOINT - 1) ** 2)
            if len(value_readers(layer.input)) == 1:  # nothing is added, and bytes move faster
                back = step.rounded(back, apart)
            step.send(x, back.moved(order))

    step.define(layer.output, result, None, backward)


def dense(step: StepBuilder, key: str, layer: Layer) -> None:
    if not step.shape(layer.input):
        raise refusal(layer.node, "its input has no axis for the samples")
    own, x, made = LayerState(step, key, layer), step.read(layer.node), step.shape(layer.output)
    rows, inputs, outputs = step.batch * math.prod(made[:-1]), layer.columns, layer.channels
    as_rows = (0, 1) if layer.node.attrs.get("transB") else (1, 0)  # to [outputs, inputs], and back

    def times(left: Tensor, zero_point: int, weight: Tensor, length: int, width: int) -> Tensor:
        size = left.constant([length])
        return products.long_product(left, weight, (zero_point, MIDPOINT), (1, rows, width), size)

    matrix = own.weights.transpose(*as_rows[::-1])
    sums = times(x.integers, x.zero_point, matrix, inputs, outputs) + own.bias(x.scale)
    factors, exponent = block_point(own.scales, _FACTOR_BITS + 1)
    scale = x.scale.times(2.0**exponent)
    bound = own.largest_output(scale)
    scaled = (sums * factors).clip(-bound, bound).reshape(-1, *made)

    def backward(g: Gradient) -> None:
        totals = g.centred().reshape(-1, outputs).sum([0])
        flipped, zeros = g.values.reshape(-1, outputs).transpose(1, 0), (MIDPOINT, x.zero_point)
        change = products.long_product(flipped, x.integers, zeros, (1, outputs, inputs), rows)
        step.keep(f"{key}.bias", totals.reshape(-1))
        step.keep(f"{key}.weight", change.reshape(outputs, inputs).transpose(*as_rows))
        if step.wants(x):
            kernel, shift = own.per_tensor()
            back = times(g.values, MIDPOINT, kernel.transpose(*as_rows), outputs, inputs)
            most = outputs * (MIDPOINT - 1) ** 2
            step.send(x, Gradient.of(back.reshape(-1, *x.shape), g.exponent + shift, most))

    step.define_sum(layer.output, [Activation(scaled, 0, scale, bound, made)], None, backward)
