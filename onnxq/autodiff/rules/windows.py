"""Gradients of convolutions and pools."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from math import ceil, prod
from operator import add
from typing import Any

import numpy as np

from onnxq.autodiff.rules.movement import ADDING_SCATTER_OPSET
from onnxq.autodiff.value import Rule, Shape, Step, Value, concat, each
from onnxq.graph.interface import Array
from onnxq.graph.windows import padding_before


@dataclass(frozen=True)
class Window:
    """Along one axis, output o reads inputs o × stride + tap × dilation − before."""

    size: int  # of the input
    count: int  # of outputs
    taps: int
    stride: int
    dilation: int
    before: int = 0

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def after(self) -> int:
        """How far the last window overhangs the input. Negative where it stops short."""
        return (self.count - 1) * self.stride + self.reach - self.size - self.before

    def read_by(self, tap: int) -> range:
        """The positions in the padded input that one tap reads."""
        first = tap * self.dilation
        return range(first, first + (self.count - 1) * self.stride + 1, self.stride)


def windows_of(
    attrs: dict[str, Any], wide: Shape, narrow: Shape, kernel: Sequence[int]
) -> list[Window]:
    """One per spatial axis. For a ConvTranspose, `wide` is the output's shape."""
    steps = (attrs.get(key, [1] * len(kernel)) for key in ("strides", "dilations"))
    unpadded = [Window(*sizes) for sizes in zip(wide[2:], narrow[2:], kernel, *steps, strict=True)]
    befores = padding_before(attrs, [window.after for window in unpadded])
    return [replace(w, before=before) for w, before in zip(unpadded, befores, strict=True)]


def padded(x: Value, windows: Sequence[Window], first: int = 2) -> Value:
    """x, whose spatial axes start at `first`, with the zeros that the windows read."""
    front, back = [0] * first, [0] * (2 - first)
    before, after = [w.before for w in windows], [max(w.after, 0) for w in windows]
    return x.pad(front + before + back, front + after + back)


def tap_views(x: Value, windows: Sequence[Window], first: int = 2) -> Iterator[Value]:
    """For each tap of the kernel, what it reads from x at every output position."""
    source = padded(x, windows, first)
    for taps in product(*(range(w.taps) for w in windows)):
        spans = enumerate(zip(windows, taps, strict=True), start=first)
        yield source.slice({a: w.read_by(t) for a, (w, t) in spans if w.taps * w.stride > 1})


# Past this, a product per tap makes the graph too large.
_MOST_TAPS = 49
# With so few input channels, as in an image, a product per tap is too thin to be fast.
_FEW_CHANNELS = 4
# From this length, rows are copied about as fast as whole blocks are.
_LONG_ROW = 32


@dataclass(frozen=True)
class Convolution:
    windows: Sequence[Window]
    batch: int
    groups: int
    inputs: int  # channels per group
    outputs: int

    @property
    def kernel(self) -> list[int]:
        return [w.taps for w in self.windows]

    @property
    def rank(self) -> int:
        return len(self.windows) + 2

    @property
    def attrs(self) -> dict[str, int | list[int]]:
        strides, dilations = [w.stride for w in self.windows], [w.dilation for w in self.windows]
        return {"group": self.groups, "strides": strides, "dilations": dilations}


def _convolution(s: Step, wide: Value, narrow: Value) -> Convolution:
    filters, inputs, *kernel = s.inputs[1].shape
    groups, windows = s.attrs.get("group", 1), windows_of(s.attrs, wide.shape, narrow.shape, kernel)
    return Convolution(windows, wide.shape[0], groups, inputs, filters // groups)


def input_gradient(c: Convolution, g: Value, weights: Value) -> Value:
    # onnxruntime's fastest Conv kernels need constant weights.
    if all(w.stride == 1 for w in c.windows) and weights.name in g.builder.constants:
        return _flipped(c, g, weights)
    pads = [w.before for w in c.windows] + [max(w.after, 0) for w in c.windows]
    unread = [max(-w.after, 0) for w in c.windows]
    return g.op("ConvTranspose", weights, pads=pads, output_padding=unread, **c.attrs)


def _flipped(c: Convolution, g: Value, weights: Value) -> Value:
    """A Conv with the kernel mirrored and its channels swapped."""
    taps = prod(c.kernel)
    mirrored = weights.reshape([c.groups, c.outputs, c.inputs, taps]).swap(1, 2, 4)
    mirrored = mirrored.slice({3: range(taps - 1, -1, -1)} if taps > 1 else {})
    mirrored = mirrored.reshape([c.groups * c.inputs, c.outputs, *c.kernel])
    before = [w.reach - 1 - w.before for w in c.windows]
    after = [w.reach - 1 - w.after for w in c.windows]
    g = g.pad([0, 0, *(min(n, 0) for n in before)], [0, 0, *(min(n, 0) for n in after)])
    attrs = c.attrs | {"strides": [1] * len(c.windows)}
    return g.op("Conv", mirrored, pads=[max(n, 0) for n in before + after], **attrs)


def _weight_gradient(c: Convolution, x: Value, g: Value) -> Value:
    """Three equal forms. The shapes decide which is fastest."""
    taps, positions = prod(c.kernel), prod(w.count for w in c.windows)
    if taps > _MOST_TAPS or (taps > 1 and c.groups == 1 and c.inputs <= _FEW_CHANNELS):
        return _correlated(c, x, g)
    if any(w.stride > 1 for w in c.windows):
        reorder = True
    elif taps > 1:
        reorder = c.windows[-1].count < _LONG_ROW
    else:  # where a result for each sample would outweigh moving x and g
        reorder = c.batch > 1 and c.inputs * c.outputs > 4 * positions * (c.inputs + c.outputs)
    plain = c.groups == 1 or c.inputs == c.outputs == 1
    per_tap = _channels_last(c, x, g) if reorder and plain else _per_sample(c, x, g)
    stacked = concat([found.reshape([1, -1]) for found in per_tap], 0)
    return (stacked.swap(0, 1, 2) if taps > 1 else stacked).reshape([-1, c.inputs, *c.kernel])


def _per_sample(c: Convolution, x: Value, g: Value) -> Iterator[Value]:
    rows = g.reshape([c.batch, c.groups, c.outputs, -1])
    for view in tap_views(x, c.windows):
        found = rows @ view.reshape([c.batch, c.groups, c.inputs, -1]).swap(2, 3, 4)
        yield found.sum([0] if c.batch > 1 else [])


def _channels_last(c: Convolution, x: Value, g: Value) -> Iterator[Value]:
    """With positions first, every tap copies long runs. For a dense or a depthwise Conv."""
    order = [*range(2, c.rank), 0, 1]
    rows = g.transpose(order).reshape([-1, c.groups * c.outputs])
    ones = g.zeros([1, c.batch * prod(w.count for w in c.windows)]) + 1
    for view in tap_views(x.transpose(order), c.windows, first=0):
        read = view.reshape([-1, c.groups * c.inputs])
        yield rows.op("Gemm", read, transA=1) if c.groups == 1 else ones @ (rows * read)


def _correlated(c: Convolution, x: Value, g: Value) -> Value:
    """One Conv in which g is the kernel and the samples are the channels."""
    space = [w.size for w in c.windows]
    by_channel = x.reshape([c.batch, c.groups, c.inputs, -1]).swap(0, 2, 4)
    found = padded(by_channel.reshape([c.inputs, -1, *space]), c.windows).op(
        "Conv",
        g.swap(0, 1, c.rank),
        group=c.groups,
        strides=c.attrs["dilations"],
        dilations=c.attrs["strides"],
    )
    return found.slice(dict(enumerate(map(range, c.kernel), start=2))).swap(0, 1, c.rank)


def _bias(s: Step) -> Value:
    return s.g.reshape([*s.y.shape[:2], -1]).sum([2]).sum([0]).reshape([-1])


def _transposed_input(s: Step) -> Value:
    c = _convolution(s, s.y, s.x)
    before, after = [w.before for w in c.windows], [w.after for w in c.windows]
    g = s.g.pad([0] * c.rank, [0, 0, *(min(n, 0) for n in after)])
    return g.op("Conv", s.inputs[1], pads=[max(n, 0) for n in before + after], **c.attrs)


RULES: dict[str, Rule] = {
    "Conv": each(
        lambda s: input_gradient(_convolution(s, s.x, s.y), s.g, s.inputs[1]),
        lambda s: _weight_gradient(_convolution(s, s.inputs[0], s.y), s.inputs[0], s.g),
        _bias,
    ),
    "ConvTranspose": each(
        _transposed_input,
        lambda s: _weight_gradient(_convolution(s, s.y, s.inputs[0]), s.g, s.inputs[0]),
        _bias,
    ),
}


def _windows(s: Step) -> list[Window]:
    return windows_of(s.attrs, s.x.shape, s.y.shape, s.attrs["kernel_shape"])


def _taps_inside(w: Window) -> Array:
    read = np.array([w.read_by(tap) for tap in range(w.taps)]) - w.before
    return ((read >= 0) & (read < w.size)).sum(axis=0, dtype=np.float32)


def _average(s: Step) -> Value:
    windows, (batch, channels, *space) = _windows(s), s.x.shape
    # Pooling ones shows what each window was divided by, whatever the padding and rounding modes.
    filled = (s.g.zeros([1, 1, *space]) + 1).op("AveragePool", **s.attrs)
    filled = filled.reshape(s.y.shape[2:])
    inside = reduce(np.multiply.outer, map(_taps_inside, windows))
    shares = s.g * (filled / np.maximum(inside, 1))
    if all(w.taps == w.stride == w.reach for w in windows):
        apart = shares.reshape([-1, *(n for w in windows for n in (w.count, 1))])
        whole = apart.expand([1, *(n for w in windows for n in (w.count, w.taps))])
        whole = whole.reshape([batch, channels, *(w.count * w.taps for w in windows)])
        return whole.pad(
            [0, 0, *(-w.before for w in windows)], [0, 0, *(-w.after for w in windows)]
        )
    c = Convolution(windows, batch, channels, 1, 1)
    return input_gradient(c, shares, s.g.lift(np.ones([channels, 1, *c.kernel], np.float32)))


def _max(s: Step) -> Value:
    """Each window's gradient goes to its first largest entry."""
    builder, windows = s.g.builder, _windows(s)
    outputs = [builder.names.fresh("v") for _ in range(2)]
    builder.node("MaxPool", [s.x.name], outputs, **(s.attrs | {"storage_order": 0}))
    places, empty = Value(builder, outputs[1]), s.g.zeros([prod(s.x.shape)])

    def scattered(spans: dict[int, range], **attrs: str) -> Value:
        flat = (value.slice(spans).reshape([-1]) for value in (places, s.g))
        return empty.op("ScatterElements", *flat, **attrs)

    if builder.opset >= ADDING_SCATTER_OPSET:
        return scattered({}, reduction="add").reshape(s.x.shape)
    # This scatter overwrites, so it takes windows that do not overlap.
    parts = (scattered(dict(enumerate(spans, start=2))) for spans in product(*map(_apart, windows)))
    return reduce(add, parts).reshape(s.x.shape)


def _apart(w: Window) -> list[range]:
    gap = ceil(w.reach / w.stride)
    return [range(first, w.count, gap) for first in range(min(gap, w.count))]


RULES |= {"AveragePool": _average, "MaxPool": _max}
