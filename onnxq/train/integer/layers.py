"""Conv, Gemm and MatMul, forward and backward. Every product is one of uint8 operands."""

import math
from collections.abc import Sequence

import numpy as np

from onnxq.autodiff.tensor import Shape, Tensor
from onnxq.graph.edit import value_readers
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.graph.windows import Window, layer_windows, window_attributes
from onnxq.train.integer.builder import StepBuilder, refusal
from onnxq.train.integer.fixed_point import (
    TUNING,
    WIDE_BOUND,
    Activation,
    FixedScale,
    block_point,
    fixed_point,
    largest_divisor,
)
from onnxq.train.integer.gradients import LONGEST_SUM, MIDPOINT, Gradient, Move, run_sums
from onnxq.train.integer.state import MULTIPLIERS, WEIGHT_FRACTION, weight_scales

Sizes = tuple[int, int | Tensor, int]  # of a product: its groups, rows and columns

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
        totals = run_sums(g.values, MIDPOINT, math.prod(made[1:]))
        if step.trains.bias(layer.name):
            step.keep(f"{key}.bias", totals.reshape(-1, layer.channels).sum([0]).reshape(-1))
        if step.trains.weights(layer.name):
            step.keep(f"{key}.weight", weight_gradient(x, g.values, windows, shape, step.batch))
        if step.wants(x):
            kernel, exponent = own.per_tensor()
            sums, by_phase, in_order = input_gradient(g.values, kernel, windows, shape, groups)
            back = Gradient(sums, g.exponent + exponent, backward_terms * (MIDPOINT - 1) ** 2)
            if len(value_readers(layer.input)) == 1:  # nothing is added, and bytes move faster
                back = step.rounded(back, by_phase)
            step.send(x, back.moved(in_order))

    step.define(layer.output, result, None if step.trains.bias(layer.name) else [x], backward)


def dense(step: StepBuilder, key: str, layer: Layer) -> None:
    if not step.shape(layer.input):
        raise refusal(layer.node, "its input has no axis for the samples")
    own, x, made = LayerState(step, key, layer), step.read(layer.node), step.shape(layer.output)
    rows, inputs, outputs = step.batch * math.prod(made[:-1]), layer.columns, layer.channels
    as_rows = (0, 1) if layer.node.attrs.get("transB") else (1, 0)  # to [outputs, inputs], and back

    def times(left: Tensor, zero_point: int, weight: Tensor, length: int, width: int) -> Tensor:
        size = left.constant([length])
        return long_product(left, weight, (zero_point, MIDPOINT), (1, rows, width), size)

    matrix = own.weights.transpose(*as_rows[::-1])
    sums = times(x.integers, x.zero_point, matrix, inputs, outputs) + own.bias(x.scale)
    factors, exponent = block_point(own.scales, _FACTOR_BITS + 1)
    scale = x.scale.times(2.0**exponent)
    bound = own.largest_output(scale)
    scaled = (sums * factors).clip(-bound, bound).reshape(-1, *made)

    def backward(g: Gradient) -> None:
        totals = g.centred().reshape(-1, outputs).sum([0])
        flipped, zeros = g.values.reshape(-1, outputs).transpose(1, 0), (MIDPOINT, x.zero_point)
        change = long_product(flipped, x.integers, zeros, (1, outputs, inputs), rows)
        if step.trains.bias(layer.name):
            step.keep(f"{key}.bias", totals.reshape(-1))
        if step.trains.weights(layer.name):
            step.keep(f"{key}.weight", change.reshape(outputs, inputs).transpose(*as_rows))
        if step.wants(x):
            kernel, shift = own.per_tensor()
            back = times(g.values, MIDPOINT, kernel.transpose(*as_rows), outputs, inputs)
            most = outputs * (MIDPOINT - 1) ** 2
            step.send(x, Gradient.of(back.reshape(-1, *x.shape), g.exponent + shift, most))

    step.define_sum(
        layer.output,
        [Activation(scaled, 0, scale, bound, made)],
        None if step.trains.bias(layer.name) else [x],
        backward,
    )


def long_product(
    left: Tensor, right: Tensor, zeros: tuple[int, int], sizes: Sizes, length: Tensor
) -> Tensor:
    """[groups, rows, length] × [groups, length, columns] as int64, in parts that int32 holds."""
    groups, rows, columns = sizes
    one = length.constant(1)
    lengths = one.op("Range", np.int64(LONGEST_SUM + 1), one)
    part = (lengths * (length % lengths).equals(0)).reduce("Max", [0])
    left = left.reshape(groups, rows, -1, part).transpose(0, 2, 1, 3)
    right = right.reshape(groups, -1, part, columns)
    parts = left.op("MatMulInteger", right, *np.array(zeros, np.uint8), dtype=np.int32).to(np.int64)
    # Summing over a single part is slow, so then no axis is named.
    axes = one.op("Range", (length // part).clip(1, 2).reshape(), one)
    return parts.op("ReduceSum", axes, noop_with_empty_axes=1).reshape(groups, rows, columns)


def input_gradient(
    gradient: Tensor, weight: Tensor, windows: Sequence[Window], shape: Shape, groups: int
) -> tuple[Tensor, Shape, Move]:
    """A transposed convolution as one ConvInteger: its sums, their shape, and how to order them.

    Inputs that lie a stride apart meet the same taps, and make up one phase. Each phase gets
    channels of its own, which takes far fewer products than zeros between the gradient's values.
    """
    channels, strides = shape[1] * groups, [w.stride for w in windows]
    spacings = [w.dilation if w.stride == 1 else 1 for w in windows]
    taps = list(map(_phase_taps, windows, spacings))
    extents = [(t.shape[1] - 1) * spacing for t, spacing in zip(taps, spacings, strict=True)]
    begins, ends, before, after, lengths = zip(*map(_margins, windows, extents), strict=True)

    def in_order(values: Tensor, zero: int) -> Tensor:
        # onnxruntime is fast at moving one axis, and slow at moving several at once.
        for axis in reversed(range(len(windows)) if max(strides) > 1 else ()):
            done = math.prod(lengths[axis + 1 :]) * math.prod(strides[axis + 1 :])
            ahead = math.prod(lengths[: axis + 1])
            values = values.reshape(-1, strides[axis], ahead, done).transpose(0, 2, 1, 3)
        whole = values.reshape(-1, channels, *np.multiply(lengths, strides))
        return whole.pad([0, 0, *before], [0, 0, *after], zero)

    zero, form = np.uint8(MIDPOINT), {"pads": begins + ends, "dilations": spacings, "group": groups}
    kernel = _phase_kernel(weight, taps, shape, groups)
    sums = gradient.op("ConvInteger", kernel, zero, zero, dtype=np.int32, **form)
    return sums, (channels, *strides, *lengths), in_order


def _phase_taps(window: Window, spacing: int) -> Array:
    """[phases, taps per phase] in reverse. One past the last tap stands for a zero."""
    count = -(-((window.extent - 1) // spacing + 1) // window.stride)
    offsets = np.arange(count)[::-1] * spacing * window.stride + np.arange(window.stride)[:, None]
    real = (offsets % window.dilation == 0) & (offsets < window.extent)
    return np.where(real, offsets // window.dilation, window.taps)


def _phase_kernel(weight: Tensor, taps: list[Array], shape: Shape, groups: int) -> Tensor:
    """[input channels × phases, output channels of a group, *taps per phase]."""
    outputs, inputs, *kernel = shape
    chosen = _flat_positions(taps, kernel)
    counts, width = chosen.shape[len(kernel) :], outputs // groups
    # With the output channels last, picking taps copies whole rows.
    rows = weight.reshape(groups, width, -1).transpose(0, 2, 1)
    if chosen.size == 1:
        return rows.reshape(-1, width, *counts)
    zeros = [0, width * int(chosen.max() == math.prod(kernel))]
    rows = rows.reshape(groups * inputs, -1).pad([0, 0], zeros, MIDPOINT)
    picked = rows.reshape(groups * inputs, -1, width).take(chosen.ravel(), axis=1)
    return picked.reshape(-1, math.prod(counts), width).swap(1, 2, 3).reshape(-1, width, *counts)


def _margins(window: Window, extent: int) -> tuple[int, int, int, int, int]:
    """Along one axis: the gradient's padding, the result's (at most 0), and a phase's length."""
    first = min(window.before // window.stride, extent)
    last = max((window.before + window.size - 1) // window.stride, window.count - 1)
    length, skipped = last - first + 1, window.before - first * window.stride
    spare = length * window.stride - skipped - window.size
    return extent - first, last - window.count + 1, -skipped, -spare, length


def weight_gradient(
    x: Activation, gradient: Tensor, windows: Sequence[Window], shape: Shape, batch: Tensor
) -> Tensor:
    """Of a Conv whose weight has the given shape, as int64."""
    (outputs, inputs, *kernel), groups, top = shape, x.shape[0] // shape[1], windows[0]
    on_source, on_gradient = list(windows), [_in_place(w.count) for w in windows]
    if top.stride == 1 and math.prod(w.size for w in windows) >= outputs // groups:
        # The gradient moves along the first axis in the input's stead, and the other way. A 3 × 3
        # kernel then takes three copies of each, where it would take nine of the input.
        on_source[0] = _in_place(top.size)
        on_gradient[0] = Window(top.count, top.size, top.taps, 1, -top.dilation, -top.before)
    own, moved = math.prod(w.taps for w in on_source), on_gradient[0].taps
    rows, columns = outputs // groups * moved, inputs * own
    # Narrow groups are multiplied n at a time, and only the diagonal blocks are kept.
    n = largest_divisor(groups, max(TUNING.kernel_width // min(rows, columns), 1))
    left = _unfolded(gradient, MIDPOINT, outputs, on_gradient)
    right = _unfolded(x.integers, x.zero_point, x.shape[0], on_source)
    right = right.reshape(groups // n, n * columns, -1).transpose(0, 2, 1)
    sizes, length = (groups // n, n * rows, n * columns), math.prod(w.count for w in on_source)
    sums = long_product(left, right, (MIDPOINT, x.zero_point), sizes, batch * length)
    if n > 1:
        blocks = sums.reshape(-1, n, rows, n, columns).transpose(0, 1, 3, 2, 4)
        sums = blocks.reshape(-1, n * n, rows * columns).take(np.arange(n) * (n + 1), axis=1)
    if moved > 1:
        sums = sums.reshape(outputs, moved, inputs, own).transpose(0, 2, 1, 3)
    return sums.reshape(outputs, inputs, *kernel)


def _in_place(size: int) -> Window:
    return Window(size, size, 1, 1, 1)


def _unfolded(values: Tensor, zero: int, channels: int, windows: Sequence[Window]) -> Tensor:
    """What the windows read, in the order of channels, taps, positions and samples."""
    area, moving = math.prod(w.size for w in windows), list(windows)
    # With the samples last, and the axes that stay in place, an index copies a long run of bytes.
    planes = values.reshape(-1, channels * area).transpose(1, 0)
    while moving and moving[-1] == _in_place(moving[-1].size):
        area //= moving.pop().size
    if not moving:
        return planes
    read = _flat_positions([w.positions for w in moving], [w.size for w in moving]).ravel()
    padding = [0, int(read.max() == area), 0]
    padded = planes.reshape(channels, area, -1).pad([0, 0, 0], padding, zero)
    return padded.take(read, axis=1)


def _flat_positions(tables: Sequence[Array], sizes: Sequence[int]) -> Array:
    """Joins each axis's [rows, columns] of positions. Those outside become one past the last."""
    rank, area = len(sizes), math.prod(sizes)
    flat = np.pad(np.arange(area).reshape(sizes), 1, constant_values=area)
    along = (table.clip(-1, size).ravel() + 1 for table, size in zip(tables, sizes, strict=True))
    joined = flat[np.ix_(*along)].reshape([n for table in tables for n in table.shape])
    return joined.transpose([*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)])
