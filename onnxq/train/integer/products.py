"""A layer's gradients, as products of uint8 operands."""

import math
from collections.abc import Sequence

import numpy as np

from onnxq.autodiff.tensor import Shape, Tensor
from onnxq.graph.interface import Array
from onnxq.graph.windows import Window
from onnxq.train.integer.fixed_point import TUNING, Activation, largest_divisor
from onnxq.train.integer.gradients import MIDPOINT, Move

Sizes = tuple[int, int | Tensor, int]  # of a product: its groups, rows and columns

LONGEST_SUM = (2**31 - 1) // (255 * 255)  # of products in int32, whatever the operands


def _product(left: Tensor, right: Tensor, zeros: tuple[int, int]) -> Tensor:
    return left.op("MatMulInteger", right, *np.array(zeros, np.uint8), dtype=np.int32)


def long_product(
    left: Tensor, right: Tensor, zeros: tuple[int, int], sizes: Sizes, length: Tensor
) -> Tensor:
    """[groups, rows, length] × [groups, length, columns] as int64, in parts that int32 holds."""
    groups, rows, columns = sizes
    one = length.constant(1)
    lengths = one.op("Range", np.int64(LONGEST_SUM + 1), one)
    part = (lengths * (length % lengths).equals(0)).reduce("Max", [0])
    left = left.reshape(groups, rows, -1, part).transpose(0, 2, 1, 3)
    parts = _product(left, right.reshape(groups, -1, part, columns), zeros).to(np.int64)
    # Summing over a single part is slow, so then no axis is named.
    axes = one.op("Range", (length // part).clip(1, 2).reshape(), one)
    return parts.op("ReduceSum", axes, noop_with_empty_axes=1).reshape(groups, rows, columns)


def run_sums(values: Tensor, zero: int, length: int) -> Tensor:
    """The sum of values − zero over each run of `length`, as a column of int64."""
    width = largest_divisor(length, TUNING.widest_row)
    rows = _product(values.reshape(-1, width), values.like(np.ones((width, 1))), (zero, 0))
    return rows.reshape(-1, length // width).sum([1])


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
