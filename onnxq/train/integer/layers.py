"""Conv, Gemm and MatMul, forward and backward."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from onnxq.autodiff.tensor import Tensor, concat
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.graph.windows import Window, layer_windows
from onnxq.train.integer.builder import StepBuilder, refusal
from onnxq.train.integer.fixed_point import (
    TUNING,
    WIDE_BOUND,
    Activation,
    FixedScale,
    block_point,
    fixed_point,
)
from onnxq.train.integer.gradients import Gradient, as_signed, as_units, excess_bits, normalized
from onnxq.train.integer.products import (
    LONGEST_SUM,
    MIDPOINT,
    SAFE_INT8,
    channel_sums,
    convolved,
    first,
    input_gradient,
    last,
    long_product,
    partial_products,
    summed_parts,
    weight_gradient,
)
from onnxq.train.integer.state import MULTIPLIERS, channel_units, weight_fraction, weight_scales

# Of some of a layer's channels: their weights' gradient as a matrix, over a divisor.
WeightGradient = Callable[[range], tuple[Tensor, Tensor]]

_FRACTION, _LARGEST_FACTOR = 12, 2**26
_LARGEST_SHIFT = 2**28  # with a bias and its own update, it fits int32
_LARGEST_BIAS = 2**29  # with LONGEST_SUM products beside it, a sum stays within int32
_FACTOR_BITS = 15
_LARGEST_TOTAL = 2**22  # times a mean input, it fits int32 beside a sum
_ROW_UNIT, _COLUMN_UNIT = 2**10, 2**7  # of the two factors that make a backward kernel
_LEAST_PEAK = 1 / 16  # of an input channel's weights, beside the others: they may yet grow
_FURTHEST_SHIFT = 24  # bits between a product's sums and its 8-bit result


class LayerState:
    """One layer's part of the state, as its kernels and its update read it."""

    def __init__(self, step: StepBuilder, key: str, layer: Layer) -> None:
        self.step, self.key, self.layer = step, key, layer
        self.scales = weight_scales(step.state, key) / channel_units(step.state, key)
        self._unit = 2 ** weight_fraction(step.state, key)
        self._matrix = len(layer.weight), layer.weight[0].size  # the weight's shape as one
        self.weights = self._quantized(step.in_turn(f"{key}.weight")).to(np.uint8)
        self.bias_exponent = int(step.state[f"{key}.bias_exponent"].max())
        # How one value per output channel broadcasts against the weight as a matrix.
        self.channel_shape = (-1, 1) if layer.view_order[1] == 1 else (1, -1)
        self._axis = self.channel_shape.index(-1)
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

        def scaled(part: range) -> Tensor:
            weights = self._signed(part) * factors[part].reshape(self.channel_shape)
            return _rounded(weights, 2**_FACTOR_BITS).to(np.uint8)

        return self._joined([*map(scaled, self._parts())]).reshape(*self._matrix), exponent

    def backward_kernel(self, units: Array) -> tuple[Tensor, Array, Array]:
        """The int8 weights that pass a gradient in these units back through a Conv.

        Also gives, for each input channel, their scale and their norm. Both are those of the first
        state, since weights change little beside their range.
        """
        (_, inputs, *kernel), groups = self.layer.weight.shape, self.layer.groups
        rows = (self.scales * units).reshape(groups, -1, 1, 1)
        largest = rows.max(1, keepdims=True)
        rows = np.maximum(np.rint(rows / largest * _ROW_UNIT), 1) / _ROW_UNIT
        start = self.step.state[f"{self.key}.weight"].reshape(groups, -1, inputs, math.prod(kernel))
        start = np.floor(start / self._unit + 0.5) * rows
        peaks = np.abs(start).max((1, 3), keepdims=True)
        peaks = np.maximum(peaks, max(peaks.max() * _LEAST_PEAK, 1))
        columns = np.floor(SAFE_INT8 / peaks * _COLUMN_UNIT) / _COLUMN_UNIT

        def scaled(part: range) -> Tensor:
            own = rows.ravel()[part].reshape(groups, -1, 1) * _ROW_UNIT
            weights = self._signed(part).reshape(-1, *own.shape[:2], self._matrix[1]) * own
            rounded = _rounded(weights * by_tap, _ROW_UNIT * _COLUMN_UNIT)
            return rounded.clip(MIDPOINT - SAFE_INT8, MIDPOINT + SAFE_INT8).to(np.uint8)

        # With the taps on an axis of their own, broadcasting would be slow.
        by_tap = columns.reshape(groups, 1, -1).repeat(self.layer.taps, 2) * _COLUMN_UNIT
        narrow = as_signed(concat([*map(scaled, self._parts())], 2))
        norms = np.sqrt(np.square(start).sum((1, 3), keepdims=True)).clip(peaks)
        return narrow, (largest / columns).ravel(), (largest * norms).ravel()

    def learn(self, totals: Tensor, units: Array, gradient: WeightGradient) -> None:
        """From the sums of the result's gradient, of which each channel's count in its unit."""
        step, bias = self.step, f"{self.key}.bias"
        own = normalized(totals.reshape(-1, 1), (self.layer.channels, 1), units).reshape(-1)
        step.wait_for(own)
        directions = (self._direction(part, totals, units, gradient) for part in self._parts())
        if not step.trains.weights(self.layer.name):
            step.learn(bias, own)
        elif self._unit == 1:
            self._update(directions, own)
        else:  # the directions take half the memory of the next weights and velocities
            step.postponed.append(partial(self._update, list(directions), own))

    def _direction(
        self, part: range, totals: Tensor, units: Array, gradient: WeightGradient
    ) -> Tensor:
        """The normalized gradient, as it would be had the input's means been subtracted.

        After a Relu all inputs share a large mean. Without this, most of each step goes into that
        one direction, and a single weight that rounds the other way shifts a whole channel.
        """
        sums, divisor = gradient(part)
        totals = self.cut(totals.reshape(-1), part, 0) * self._first_multiplier
        totals //= self._input.scale.multiplier * divisor
        totals = totals.clip(-_LARGEST_TOTAL, _LARGEST_TOTAL).to(np.int32)
        along = self.step.delayed(totals, (1, *self.channel_shape))
        units = units[part] if len(units) > 1 else units
        direction = normalized(sums - along * self._quantized_means(), self._shape(part), units)
        self.step.wait_for(direction)
        return direction

    def _update(self, directions: Iterable[Tensor], of_bias: Tensor) -> None:
        step, name, weights, shifts = self.step, f"{self.key}.weight", [], []
        bounds = [b if isinstance(b, int) else b.reshape(len(b), -1) for b in step.limits[name]]
        for part, direction in zip(self._parts(), directions, strict=True):
            direction = step.delayed(direction, (1, *self._shape(part)))
            fall = step.fall(name, self._stored(part), direction, self._shape(part))
            moved = (self._stored(part).to(np.int32) - fall).clip(*bounds)
            weights.append(moved.to(step.state[name].dtype))
            shifts.append(self._output_shift(moved, part))
            step.wait_for(weights[-1], shifts[-1])
        step.keep(name, self._joined(weights))
        step.learn(f"{self.key}.bias", of_bias, concat(shifts, 0))

    def cut(self, values: Tensor, part: range, axis: int) -> Tensor:
        """Of values that have the layer's channels on this axis."""
        return values if len(part) == self.layer.channels else values.slice({axis: part})

    def _parts(self) -> list[range]:
        """Of its channels. Beside a lean state, a large layer in int32 would be the step's peak."""
        most = max(TUNING.part_share * self.step.weight_count, TUNING.least_part)
        whole, channels = self._unit > 1 or self.layer.groups > 1, self.layer.channels
        count = 1 if whole else min(math.ceil(self.layer.weight.size / most), channels)
        return [range(*ends) for ends in pairwise(channels * n // count for n in range(count + 1))]

    def _shape(self, part: range) -> tuple[int, int]:
        return (self._matrix[0], len(part)) if self._axis else (len(part), self._matrix[1])

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        return concat(parts, 1 + self._axis)

    def _output_shift(self, moved: Tensor, part: range) -> Tensor:
        """In the scale of the bias."""
        after = moved if self._unit == 1 else _rounded(moved, self._unit) - MIDPOINT
        changes = (after - self._signed(part)) * self._quantized_means()
        sums = changes.sum([2 - self._axis], 255 * 255 * self.layer.columns)
        factors = np.ldexp(self.scales[part] * self._first_scale, _FRACTION - self.bias_exponent)
        shift = sums.reshape(-1) * np.rint(factors).clip(0, _LARGEST_FACTOR) // 2**_FRACTION
        return shift.clip(-_LARGEST_SHIFT, _LARGEST_SHIFT)

    def _quantized(self, weights: Tensor) -> Tensor:
        """The state's weights, rounded and counted from −MIDPOINT."""
        if self._unit == 1:
            return weights.to(np.uint8) + MIDPOINT  # both wrap around
        return _rounded(weights.to(np.int32), self._unit)

    def _stored(self, part: range) -> Tensor:
        """These channels' weights in the state, as a stack of one matrix."""
        return self.cut(self.step.in_turn(f"{self.key}.weight"), part, 1 + self._axis)

    def _signed(self, part: range) -> Tensor:
        """The same, quantized and in int32."""
        if self._unit == 1:  # then the forward pass's copy need not be kept
            return self._stored(part).to(np.int32)
        return as_signed(self.step.delayed(self.weights, (1, *self._matrix))).to(np.int32)

    def _quantized_means(self) -> Array:
        """In the input's scale, and shaped to broadcast against the weight's matrix."""
        means = self.step.means.get(self.layer.name, np.zeros((1, 1, 1)))
        rows = np.rint(means.mT / self._first_scale).clip(-255, 255)
        full = self.layer.from_rows(np.broadcast_to(rows, self.layer.rows().shape))
        matrix = full.reshape(len(full), -1)
        return matrix if self.layer.groups > 1 else matrix.take([0], self._axis)


def _rounded(values: Tensor, unit: int) -> Tensor:
    """Above zero, division rounds down. So the result counts from −MIDPOINT."""
    return (values + (MIDPOINT * unit + unit // 2)) // unit


def convolution(step: StepBuilder, key: str, layer: Layer) -> None:
    own, shape, groups = LayerState(step, key, layer), layer.weight.shape, layer.groups
    if max(layer.columns, layer.channels // groups * layer.taps) > LONGEST_SUM:
        raise refusal(layer.node, f"its sums have over {LONGEST_SUM} terms, and could overflow")
    x, quantizer = step.read(layer.node), step.placement.quantized[layer.output.name]
    qparams, made = step.qparams(quantizer), step.shape(layer.output)
    windows, learns = layer_windows(layer, x.shape[1:]), step.trains.bias(layer.name)
    operands = (
        *(x.scale.as_float(), np.uint8(x.zero_point)),
        *(own.weights.reshape(*shape), own.scales.astype(np.float32), np.uint8(MIDPOINT)),
        *(qparams.scale.as_float(), np.uint8(qparams.zero_point)),
        own.bias(x.scale).to(np.int32),
    )
    source, channels = last(x.integers, made), (x.shape[0], made[0])
    values = convolved(source, x.zero_point, operands, windows, channels, groups)
    result = qparams.activation(first(values, made), made)

    def backward(g: Gradient) -> None:
        g = step.passed(g, result, quantizer)
        if learns:
            _learn_convolution(own, x, g, windows)
        if step.wants(x):
            step.send(x, _passed_back(own, x, g, windows))

    step.define(layer.output, result, None if learns else [x], backward)


def _learn_convolution(
    own: LayerState, x: Activation, g: Gradient, windows: Sequence[Window]
) -> None:
    step, layer, made = own.step, own.layer, own.step.shape(own.layer.output)
    gradient, units = last(g.values, made), g.channel_units
    values, zero_point, halved = step.saved(x), x.zero_point, False
    if math.prod(made) * layer.columns >= TUNING.worth_halving * math.prod(x.shape):
        if halved := step.structure.lowered.input_specs[layer.name].bits == 8:
            values, zero_point = (
                values.op("BitShift", np.uint8(1), direction="RIGHT"),
                zero_point // 2,
            )
        values, zero_point = (values - SAFE_INT8).to(np.int8), zero_point - SAFE_INT8

    def of_weights(part: range) -> tuple[Tensor, Tensor]:
        form = windows, (len(part), *layer.weight.shape[1:]), layer.groups
        own_gradient = own.cut(step.delayed(gradient, (-1, layer.channels)), part, 1)
        sums, divisor = weight_gradient(values, zero_point, own_gradient, *form, step.batch)
        return sums, divisor * (1 + halved)

    own.learn(channel_sums(as_signed(gradient), made), units, of_weights)


def _passed_back(
    own: LayerState, x: Activation, g: Gradient, windows: Sequence[Window]
) -> Gradient:
    """The kernel rounds its sums at once, so their size is foretold from the weights' norms."""
    layer, made = own.layer, own.step.shape(own.layer.output)
    kernel, scales, norms = own.backward_kernel(g.channel_units)
    units, gradient = as_units(norms, x.shape), last(g.values, made)
    phases = min(math.prod(w.stride for w in windows), layer.taps)
    fraction, exponent = math.frexp(norms.max() / math.sqrt(phases))
    shifts = np.arange(-_FURTHEST_SHIFT, _FURTHEST_SHIFT + 1)
    shift = excess_bits(gradient, MIDPOINT, made, fraction).clip(shifts[0], shifts[-1])
    power = shift.constant(np.exp2(shifts), np.float32).take(shift + _FURTHEST_SHIFT)
    factors = np.ldexp(scales / units.ravel(), -exponent).astype(np.float32)
    back = input_gradient(
        gradient, kernel, (factors, power), windows, layer.weight.shape, layer.groups
    )
    return Gradient(first(back, made), g.exponent + shift + exponent, units=units)


def dense(step: StepBuilder, key: str, layer: Layer) -> None:
    if not step.shape(layer.input):
        raise refusal(layer.node, "its input has no axis for the samples")
    own, x, made = LayerState(step, key, layer), step.read(layer.node), step.shape(layer.output)
    rows, inputs, outputs = step.batch * math.prod(made[:-1]), layer.columns, layer.channels
    as_rows = (0, 1) if layer.node.attrs.get("transB") else (1, 0)  # to [outputs, inputs], and back

    def times(left: Tensor, zero_point: int, weight: Tensor, length: int, width: int) -> Tensor:
        zeros, size = (zero_point, MIDPOINT), left.constant([length])
        parts, count = partial_products(left, [weight], zeros, (1, rows, width), size)
        return summed_parts(parts.to(np.int64), count)

    matrix, learns = (
        own.weights.reshape(*layer.weight.shape).transpose(*as_rows[::-1]),
        step.trains.bias(layer.name),
    )
    sums = times(x.integers, x.zero_point, matrix, inputs, outputs) + own.bias(x.scale)
    factors, exponent = block_point(own.scales, _FACTOR_BITS + 1)
    scale = x.scale.times(2.0**exponent)
    bound = own.largest_output(scale)
    scaled = (sums * factors).clip(-bound, bound).reshape(-1, *made)

    def backward(g: Gradient) -> None:
        g = step.rounded(g.plain(), made)

        def of_weights(part: range) -> tuple[Tensor, Tensor]:
            flipped = own.cut(step.delayed(g.values, (-1, outputs)), part, 1).transpose(1, 0)
            zeros, sizes = (MIDPOINT, x.zero_point), (1, len(part), inputs)
            change, divisor = long_product(flipped, [x.integers], zeros, sizes, rows)
            return change.reshape(len(part), inputs).transpose(*as_rows), divisor

        if learns:
            own.learn(g.centred().reshape(-1, outputs).sum([0]), g.channel_units, of_weights)
        if step.wants(x):
            kernel, shift = own.per_tensor()
            back = times(g.values, MIDPOINT, kernel.transpose(*as_rows), outputs, inputs)
            most = outputs * MIDPOINT**2
            step.send(x, Gradient.of(back.reshape(-1, *x.shape), g.exponent + shift, most))

    term = Activation(scaled, 0, scale, bound, made)
    step.define_sum(layer.output, [term], None if learns else [x], backward)
