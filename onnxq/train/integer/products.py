"""The step's convolutions and matrix products, on 8-bit maps whose channels come last.

uint8 × uint8 is exact on every CPU. uint8 × int8 is up to twice as fast, and is exact on x86
without VNNI only while the int8 operand stays within ±64.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from onnxq.autodiff.tensor import Shape, Tensor, concat
from onnxq.graph.builder import Operand
from onnxq.graph.interface import Array
from onnxq.graph.windows import Window, window_attributes
from onnxq.train.integer.fixed_point import TUNING, largest_divisor

MIDPOINT = 128  # the zero point of gradients and weights in uint8
SAFE_INT8 = 64
LONGEST_SUM = (2**31 - 1) // (255 * 255)  # of 8-bit products in int32, whatever the operands

Sizes = tuple[int, int | Tensor, int]  # of a product: its groups, rows and columns
# Along one axis, for the inputs that lie a stride apart: the taps that meet them, last first, and
# the window of the gradient that those taps read.
Phase = tuple[range, Window]


def last(values: Tensor, shape: Shape) -> Tensor:
    """Samples of this shape, with their first axis moved last, as integer kernels want it."""
    return values.transpose(0, *range(2, len(shape) + 1), 1) if shape else values


def first(values: Tensor, shape: Shape) -> Tensor:
    """The way back. Where `last` follows, the step's builder writes neither."""
    return values.transpose(0, len(shape), *range(1, len(shape))) if shape else values


def padded(values: Tensor, windows: Sequence[Window], zero_point: int) -> Tensor:
    """With all that the windows read, and no more."""
    before, after = ([0, *(getattr(w, side) for w in windows), 0] for side in ("before", "after"))
    return values.pad(before, after, zero_point)


def convolved(
    values: Tensor,
    zero_point: int,
    operands: Sequence[Tensor | Operand],
    windows: Sequence[Window],
    channels: tuple[int, int],
    groups: int,
) -> Tensor:
    """A QLinearConv with these other operands, from `channels[0]` to `channels[1]`."""
    (top, *others), like = windows, (0,) * (len(windows) + 1)
    # The runtime packs the weights anew for each sample, so small maps are stacked into one.
    rows = max(-(-(top.size + max(top.before, top.after, 0)) // top.stride), top.count)
    stack = replace(top, size=rows * top.stride, count=rows)
    small = math.prod(w.count for w in windows) < TUNING.small_map
    if stacked := small and groups == 1 and stack.after > -top.stride:
        values = values.pad([0, *like], [0, stack.size - top.size, *like[1:]], zero_point)
        values = values.reshape(1, -1, *(w.size for w in others), channels[0])
    form = window_attributes([stack if stacked else top, *others])
    made = last(first(values, like).op("QLinearConv", *operands, group=groups, **form), like)
    if not stacked:
        return made
    made = made.reshape(-1, rows, *(w.count for w in others), channels[1])
    return made.pad([0, *like], [0, top.count - rows, *like[1:]])


def input_gradient(
    gradient: Tensor,
    weight: Tensor,
    scales: tuple[Tensor | Operand, Tensor | Operand],
    windows: Sequence[Window],
    shape: Shape,
    groups: int,
) -> Tensor:
    """A transposed convolution with int8 weights, which the kernel itself rounds to 8 bits.

    The sums are multiplied by the first of `scales`, by channel, and divided by the second.
    """
    (outputs, inputs, *kernel), zero = shape, np.uint8(MIDPOINT)
    swapped = weight.reshape(groups, outputs // groups, inputs, -1).transpose(0, 2, 1, 3)
    swapped, channels = swapped.reshape(groups * inputs, -1, *kernel), (outputs, groups * inputs)

    def of_phase(taps: Sequence[range], reads: Sequence[Window]) -> Tensor:
        source, own = (
            gradient,
            swapped.slice({2 + a: r for a, r in enumerate(taps) if kernel[a] > 1}),
        )
        if any(min(w.before, w.after) < 0 for w in reads):
            source = padded(source, reads, MIDPOINT)
            reads = [replace(w, size=w.size + w.before + w.after, before=0) for w in reads]
        operands = np.float32(1), zero, own, scales[0], np.int8(0), scales[1], zero
        return convolved(source, MIDPOINT, operands, reads, channels, groups)

    return by_phases(of_phase, windows, groups * inputs)


def by_phases(
    of_phase: Callable[[Sequence[range], Sequence[Window]], Tensor],
    windows: Sequence[Window],
    channels: int,
) -> Tensor:
    """The gradient of the windows' input, put together from the places that lie a stride apart.

    Those meet the same taps, so this takes far less work than zeros between the gradient's values.
    """
    every = [zip(*phases, strict=True) for phases in product(*map(_phases, windows))]
    parts = [of_phase(taps, reads) if all(taps) else None for taps, reads in every]
    some = next(filter(None, parts))
    nothing = some.like(MIDPOINT).op("Expand", some.op("Shape"))
    lengths = [-(-w.size // w.stride) for w in windows]
    found, run = [part or nothing for part in parts], channels
    for window, length in reversed(list(zip(windows, lengths, strict=True))):
        runs, stride = [part.reshape(-1, run) for part in found], window.stride
        found = [concat(runs[at : at + stride], 1) for at in range(0, len(runs), stride)]
        run *= stride * length
    sizes = [w.stride * length for w, length in zip(windows, lengths, strict=True)]
    spare = [w.size - size for w, size in zip(windows, sizes, strict=True)]
    return found[0].reshape(-1, *sizes, channels).pad([0] * (len(sizes) + 2), [0, *spare, 0])


def _phases(window: Window) -> list[Phase]:
    stride, dilation, phases = window.stride, window.dilation, []
    common, length = math.gcd(stride, dilation), -(-window.size // stride)
    for start in range(window.before, window.before + stride):
        meeting = (tap for tap in range(window.taps) if (start - tap * dilation) % stride == 0)
        final = max(meeting, default=-1)
        taps, before = range(final, -1, -stride // common), (final * dilation - start) // stride
        phases.append(
            (taps, Window(window.count, length, len(taps), 1, dilation // common, before))
        )
    return phases


def weight_gradient(
    values: Tensor,
    zero_point: int,
    gradient: Tensor,
    windows: Sequence[Window],
    shape: Shape,
    groups: int,
    batch: Tensor,
) -> tuple[Tensor, Tensor]:
    """Of a Conv whose weight has this shape: a row for each channel, and its divisor."""
    outputs, inputs, *kernel = shape
    # Narrow groups are multiplied n at a time, and only the diagonal blocks are kept.
    n = largest_divisor(groups, max(TUNING.kernel_width // max(outputs // groups, inputs), 1))
    blocks, width, taps = groups // n, n * inputs, math.prod(kernel)
    if blocks > 1:
        values = values.reshape(-1, blocks, width).transpose(1, 0, 2)
    values = padded(values.reshape(-1, *(w.size for w in windows), width), windows, zero_point)
    # A product for each row of the kernel, so that only a part of the patches exists at a time.
    # Where the sums are few beside the patches, it is one for each tap.
    *sliced, final = windows
    if blocks > 1 and final.stride == 1:
        sliced, columns = list(windows), width
    else:
        columns = final.taps * width
        if final.taps > 1 or final.stride > 1:
            values = values.take((final.positions + final.before).T.ravel(), axis=len(windows))
    rights = [
        values.slice(
            {
                1 + axis: w.read_by(tap)
                for axis, (w, tap) in enumerate(zip(sliced, taps_at, strict=True))
                if w.taps > 1 or w.stride > 1
            }
        )
        for taps_at in np.ndindex(*kernel[: len(sliced)])
    ]
    left, length = (
        gradient.reshape(-1, outputs).transpose(1, 0),
        math.prod(w.count for w in windows),
    )
    sizes, zeros = (blocks, outputs // blocks, columns), (MIDPOINT, zero_point)
    kept = _diagonal_blocks(n, outputs // groups, columns // width, inputs) if n > 1 else None
    sums, divisor = long_product(left, rights, zeros, sizes, batch * length, kept)
    if min(taps, inputs) > 1:
        sums = sums.reshape(outputs, taps, inputs).transpose(0, 2, 1)
    return sums.reshape(outputs, -1), divisor


def _diagonal_blocks(groups: int, outputs: int, taps: int, inputs: int) -> Array:
    """In a product of several groups' outputs and inputs, the places where a group meets itself."""
    shape = groups, outputs, taps, groups, inputs
    places = np.arange(math.prod(shape)).reshape(shape)
    return np.einsum("gotgi->goti", places).reshape(groups * outputs, -1)


def partial_products(
    left: Tensor,
    rights: Sequence[Tensor],
    zeros: tuple[int, int],
    sizes: Sizes,
    length: Tensor,
    kept: Array | None = None,
) -> tuple[Tensor, Tensor]:
    """[groups, rows, length] × each [groups, length, columns], in parts that int32 holds.

    Gives [groups, parts, rows, the columns side by side], and the number of parts. `kept` lists for
    each row the places in a product that it keeps.
    """
    (groups, rows, columns), one = sizes, length.constant(1)
    lengths = one.op("Range", length.clip(1, LONGEST_SUM).reshape() + 1, one)
    part = (lengths * (length % lengths).equals(0)).reduce("Max", [0])
    left = left.reshape(groups, rows, -1, part).transpose(0, 2, 1, 3)
    points = left.like(zeros[0]), rights[0].like(zeros[1])
    parts = (right.reshape(groups, -1, part, columns) for right in rights)
    sums = [left.op("MatMulInteger", right, *points, dtype=np.int32) for right in parts]
    if kept is not None:
        sums = [each.reshape(groups, -1, rows * columns).take(kept, axis=2) for each in sums]
    return concat(sums, 3), length // part


def long_product(
    left: Tensor,
    rights: Sequence[Tensor],
    zeros: tuple[int, int],
    sizes: Sizes,
    length: Tensor,
    kept: Array | None = None,
) -> tuple[Tensor, Tensor]:
    """The whole product over a divisor that keeps it within int32, and that divisor."""
    parts, count = partial_products(left, rights, zeros, sizes, length, kept)
    return summed_parts(parts // count, count), count


def summed_parts(parts: Tensor, count: Tensor) -> Tensor:
    """Summing over a single part is slow, so then no axis is named."""
    one = count.constant(1)
    axes = one.op("Range", count.clip(1, 2).reshape(), one)
    return parts.op("ReduceSum", axes, noop_with_empty_axes=1)


def channel_sums(signed: Tensor, shape: Shape) -> Tensor:
    """Of samples of this shape, in int8 and with their channels last. Gives int64."""
    channels, area = math.prod(shape[:1]), math.prod(shape[1:])
    if area > 1:
        ones = signed.constant(1, np.uint8).expand(1, area)
        signed = ones.op("MatMulInteger", signed.reshape(-1, area, channels), dtype=np.int32)
    return signed.reshape(-1, channels).sum([0])
