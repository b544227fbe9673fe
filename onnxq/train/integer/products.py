"""A layer's gradients, as products of uint8 operands."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from onnxq.autodiff.tensor import Shape, Tensor
from onnxq.graph.interface import Array
from onnxq.graph.windows import Window
from onnxq.train.integer.fixed_point import TUNING, largest_divisor
from onnxq.train.integer.gradients import MIDPOINT

LONGEST_SUM = (2**31 - 1) // (255 * 255)  # of products in int32, whatever the operands


def _product(left: Tensor, right: Tensor, zeros: tuple[int, int]) -> Tensor:
    return left.op("MatMulInteger", right, *np.array(zeros, np.uint8), dtype=np.int32)


def long_product(
    left: Tensor,
    right: Tensor,
    zeros: tuple[int, int],
    sizes: Sequence[int | Tensor],
    length: Tensor,
) -> Tensor:
    """[groups, rows, length] × [groups, length, columns] as int64, for any length.

    `sizes` are the groups, rows and columns. The sum is cut into equal parts that int32 holds.
    """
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
    ones = values.like(np.ones((width, 1)))
    return (
        _product(values.reshape(-1, width), ones, (zero, 0)).reshape(-1, length // width).sum([1])
    )


@dataclass(frozen=True)
class Phases:
    """Inputs that lie a stride apart meet the same taps, and make up one phase."""

    sums: Tensor  # int32
    shape: Shape  # of one sample: channels, a phase along each axis, and the places in a phase
    cuts: tuple[Sequence[int], Sequence[int]]  # the padding before and after, at most 0

    def side_by_side(self, values: Tensor, zero: int = 0) -> Tensor:
        """The sums, or what they were rounded to, in the order of the input."""
        channels, *sizes = self.shape
        rank = len(sizes) // 2
        strides, lengths = sizes[:rank], sizes[rank:]
        # onnxruntime is fast at moving one axis, and slow at moving several at once.
        for axis in reversed(range(rank) if max(strides) > 1 else ()):
            done = math.prod(lengths[axis + 1 :]) * math.prod(strides[axis + 1 :])
            ahead = math.prod(lengths[: axis + 1])
            values = values.reshape(-1, strides[axis], ahead, done).transpose(0, 2, 1, 3)
        whole = (n * s for n, s in zip(lengths, strides, strict=True))
        before, after = ([0, 0, *side] for side in self.cuts)
        return values.reshape(-1, channels, *whole).pad(before, after, zero)


def input_gradient(
    gradient: Tensor, weight: Tensor, windows: Sequence[Window], shape: Sequence[int], groups: int
) -> Phases:
    """A transposed convolution as one ConvInteger.

    Each phase gets channels of its own, which takes far fewer products than putting zeros between
    the gradient's values.
    """
    channels = shape[1] * groups
    spacings = [w.dilation if w.stride == 1 else 1 for w in windows]
    taps = [_phase_taps(w, spacing) for w, spacing in zip(windows, spacings, strict=True)]
    kernel = _phase_kernel(weight, taps, shape, groups)
    extents = [(t.shape[1] - 1) * spacing for t, spacing in zip(taps, spacings, strict=True)]
    margins = map(_margins, windows, extents)
    begins, ends, cut_before, cut_after, lengths = zip(*margins, strict=True)
    zero, form = np.uint8(MIDPOINT), {"pads": begins + ends, "dilations": spacings, "group": groups}
    sums = gradient.op("ConvInteger", kernel, zero, zero, dtype=np.int32, **form)
    return Phases(sums, (channels, *(w.stride for w in windows), *lengths), (cut_before, cut_after))


def _phase_taps(window: Window, spacing: int) -> Array:
    """[phases, taps per phase] in reverse. One past the last tap stands for a zero."""
    count = -(-((window.extent - 1) // spacing + 1) // window.stride)
    offsets = np.arange(count)[::-1] * spacing * window.stride + np.arange(window.stride)[:, None]
    real = (offsets % window.dilation == 0) & (offsets < window.extent)
    return np.where(real, offsets // window.dilation, window.taps)


def _phase_kernel(weight: Tensor, taps: list[Array], shape: Sequence[int], groups: int) -> Tensor:
    """[input channels × phases, output channels of a group, *taps per phase]."""
    outputs, inputs, *kernel = shape
    rank, size = len(kernel), math.prod(kernel)
    flat = np.pad(np.arange(size).reshape(kernel), (0, 1), constant_values=size)
    chosen = flat[np.ix_(*(t.ravel() for t in taps))].reshape([n for t in taps for n in t.shape])
    chosen = chosen.transpose([*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)])
    counts, width = chosen.shape[rank:], outputs // groups
    # With the output channels last, picking taps copies whole rows.
    rows = weight.reshape(groups, width, -1).transpose(0, 2, 1)
    if chosen.size == 1:
        return rows.reshape(-1, width, *counts)
    zeros = [0, width * int(chosen.max() == size)]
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
    source: Tensor,
    zero: int,
    gradient: Tensor,
    windows: Sequence[Window],
    shape: Sequence[int],
    groups: int,
    batch: Tensor,
) -> Tensor:
    """Of a Conv whose weight has the given shape, as int64."""
    (outputs, inputs, *kernel), first = shape, windows[0]
    on_source, on_gradient = list(windows), [_in_place(w.count) for w in windows]
    if first.stride == 1 and math.prod(w.size for w in windows) >= outputs // groups:
        # The gradient moves along the first axis in the input's stead, and the other way. A 3 × 3
        # kernel then takes three copies of each, where it would take nine of the input.
        on_source[0] = _in_place(first.size)
        on_gradient[0] = Window(
            first.count, first.size, first.taps, 1, -first.dilation, -first.before
        )
    own, moved = math.prod(w.taps for w in on_source), on_gradient[0].taps
    sizes = groups, outputs // groups * moved, inputs * own
    left = _unfolded(gradient, MIDPOINT, outputs, on_gradient)
    right = _unfolded(source, zero, inputs * groups, on_source)
    sums = _group_products(left, right, zero, sizes, batch * math.prod(w.count for w in on_source))
    if moved > 1:
        sums = sums.reshape(outputs, moved, inputs, own).transpose(0, 2, 1, 3)
    return sums.reshape(outputs, inputs, *kernel)


def _group_products(
    left: Tensor, right: Tensor, zero: int, sizes: tuple[int, int, int], length: Tensor
) -> Tensor:
    """[groups, rows, length] by the transpose of [groups, columns, length].

    Narrow groups are multiplied several at a time, and only the diagonal blocks are kept.
    """
    groups, rows, columns = sizes
    n = largest_divisor(groups, max(TUNING.kernel_width // min(rows, columns), 1))
    flipped = right.reshape(groups // n, n * columns, -1).transpose(0, 2, 1)
    sums = long_product(
        left, flipped, (MIDPOINT, zero), (groups // n, n * rows, n * columns), length
    )
    if n > 1:
        blocks = sums.reshape(-1, n, rows, n, columns).transpose(0, 1, 3, 2, 4)
        sums = blocks.reshape(-1, n * n, rows * columns).take(np.arange(n) * (n + 1), axis=1)
    return sums.reshape(*sizes)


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
    read = _positions_read(moving)
    padding = [0, int(read.max() == area), 0]
    padded = planes.reshape(channels, area, -1).pad([0, 0, 0], padding, zero)
    return padded.take(read, axis=1)


def _positions_read(windows: Sequence[Window]) -> Array:
    """The flat input position for each tap and output position. Padding is one past the last."""
    rank, along = len(windows), []
    for axis, w in enumerate(windows):
        shape = [1] * 2 * rank
        shape[axis], shape[rank + axis] = w.taps, w.count
        along.append(w.positions.reshape(shape))
    sizes = [w.size for w in windows]
    inside = reduce(np.logical_and, [(a >= 0) & (a < n) for a, n in zip(along, sizes, strict=True)])
    flat = np.ravel_multi_index(tuple(along), sizes, mode="clip")
    return np.where(inside, flat, math.prod(sizes)).reshape(-1)
