"""The gradient of a convolution's input, as an integer convolution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxq.gradient.rules.windows import Window
from onnxq.graph.interface import Array
from onnxq.train.integer.products import CENTRE
from onnxq.train.integer.tensors import Shape, Tensor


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
    gradient: Tensor, codes: Tensor, windows: Sequence[Window], weight: Sequence[int], groups: int
) -> Phases:
    """A transposed convolution as one ConvInteger.

    Each phase gets channels of its own, which takes far fewer products than putting zeros between
    the gradient's values.
    """
    channels = weight[1] * groups
    spacings = [w.dilation if w.stride == 1 else 1 for w in windows]
    taps = [_phase_taps(w, spacing) for w, spacing in zip(windows, spacings, strict=True)]
    kernel = _phase_kernel(codes, taps, weight, groups)
    reaches = [(t.shape[1] - 1) * spacing for t, spacing in zip(taps, spacings, strict=True)]
    margins = map(_margins, windows, reaches)
    begins, ends, cut_before, cut_after, lengths = zip(*margins, strict=True)
    zero, form = np.uint8(CENTRE), {"pads": begins + ends, "dilations": spacings, "group": groups}
    sums = gradient.graph.op("ConvInteger", np.int32, gradient, kernel, zero, zero, **form)
    shape = (channels, *(w.stride for w in windows), *lengths)
    return Phases(sums, shape, (cut_before, cut_after))


def _phase_taps(window: Window, spacing: int) -> Array:
    """[phases, taps per phase] in reverse. One past the last tap stands for a zero."""
    count = -(-((window.reach - 1) // spacing + 1) // window.stride)
    offsets = np.arange(count)[::-1] * spacing * window.stride + np.arange(window.stride)[:, None]
    real = (offsets % window.dilation == 0) & (offsets < window.reach)
    return np.where(real, offsets // window.dilation, window.taps)


def _phase_kernel(codes: Tensor, taps: list[Array], weight: Sequence[int], groups: int) -> Tensor:
    """[input channels × phases, output channels of a group, *taps per phase]."""
    outputs, inputs, *kernel = weight
    rank, size = len(kernel), math.prod(kernel)
    flat = np.pad(np.arange(size).reshape(kernel), (0, 1), constant_values=size)
    chosen = flat[np.ix_(*(t.ravel() for t in taps))].reshape([n for t in taps for n in t.shape])
    chosen = chosen.transpose([*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)])
    counts, width = chosen.shape[rank:], outputs // groups
    # With the output channels last, picking taps copies whole rows.
    rows = codes.reshape(groups, width, -1).transpose(0, 2, 1)
    if chosen.size == 1:
        return rows.reshape(-1, width, *counts)
    zeros = [0, width * int(chosen.max() == size)]
    rows = rows.reshape(groups * inputs, -1).pad([0, 0], zeros, CENTRE)
    picked = rows.reshape(groups * inputs, -1, width).take(chosen.ravel(), axis=1)
    return (
        picked.reshape(-1, math.prod(counts), width).transpose(0, 2, 1).reshape(-1, width, *counts)
    )


def _margins(window: Window, reach: int) -> tuple[int, int, int, int, int]:
    """Along one axis: the gradient's padding, the result's (at most 0), and a phase's length."""
    first = min(window.before // window.stride, reach)
    last = max((window.before + window.size - 1) // window.stride, window.count - 1)
    length, skipped = last - first + 1, window.before - first * window.stride
    spare = length * window.stride - skipped - window.size
    return reach - first, last - window.count + 1, -skipped, -spare, length
