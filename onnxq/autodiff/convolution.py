"""Gradients of convolutions and pools."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from math import ceil, prod
from operator import add
from typing import Any

import numpy as np

from onnxq.autodiff.movement import ADDING_SCATTER_OPSET
from onnxq.autodiff.tensor import TUNING, Call, Shape, Tensor, concat
from onnxq.graph.windows import Window, pool_divisors, window_attributes, windows_of


class _Convolution:
    """From `wide` to `narrow`, with weights of the given shape. A ConvTranspose runs it back."""

    def __init__(self, attrs: dict[str, Any], wide: Shape, narrow: Shape, weights: Shape) -> None:
        self.batch, self.rank, self.groups = wide[0], len(wide), attrs.get("group", 1)
        self.outputs, self.inputs = weights[0] // self.groups, weights[1]  # channels per group
        self.kernel = weights[2:]
        self.windows = windows_of(attrs, wide[2:], narrow[2:], self.kernel)
        self.attrs = window_attributes(self.windows) | {"group": self.groups}

    def apply(self, x: Tensor, weights: Tensor, pads: list[tuple[int, int]]) -> Tensor:
        """A Conv with other padding before and after each axis, which may be negative."""
        cuts = np.minimum([(0, 0), (0, 0), *pads], 0).T.tolist()
        attrs = self.attrs | {"pads": np.maximum(pads, 0).T.ravel().tolist()}
        return x.pad(*cuts).op("Conv", weights, **attrs)


def conv(c: Call) -> Tensor:
    x, weights = c.inputs[:2]
    k = _Convolution(c.attrs, x.shape, c.y.shape, weights.shape)
    return _weight_gradient(k, x, c.g) if c.at else _input_gradient(k, c.g, weights)


def conv_transpose(c: Call) -> Tensor:
    x, weights = c.inputs[:2]
    k = _Convolution(c.attrs, c.y.shape, x.shape, weights.shape)
    if c.at:
        return _weight_gradient(k, c.g, x)
    return k.apply(c.g, weights, [(w.before, w.after) for w in k.windows])


def bias(c: Call) -> Tensor:
    return c.g.reshape(*c.y.shape[:2], -1).sum([2]).sum([0]).reshape(-1)


def _padded(x: Tensor, windows: Sequence[Window], first: int = 2) -> Tensor:
    """x, whose spatial axes start at `first`, with the zeros that the windows read."""
    front, back = [0] * first, [0] * (2 - first)
    before, after = [w.before for w in windows], [max(w.after, 0) for w in windows]
    return x.pad(front + before + back, front + after + back)


def _tap_views(x: Tensor, windows: Sequence[Window], first: int = 2) -> Iterator[Tensor]:
    """For each tap of the kernel, what it reads from x at every output position."""
    source = _padded(x, windows, first)
    for taps in product(*(range(w.taps) for w in windows)):
        spans = enumerate(zip(windows, taps, strict=True), start=first)
        yield source.slice({a: w.read_by(t) for a, (w, t) in spans if w.taps * w.stride > 1})


def _input_gradient(k: _Convolution, g: Tensor, weights: Tensor) -> Tensor:
    if any(w.stride > 1 for w in k.windows) or weights.name not in g.builder.constants:
        unread = [max(-w.after, 0) for w in k.windows]
        return g.op("ConvTranspose", weights, output_padding=unread, **k.attrs)
    # onnxruntime's fastest kernels are Convs with constant weights: here mirrored and transposed.
    taps = prod(k.kernel)
    mirrored = weights.reshape(k.groups, k.outputs, k.inputs, taps).swap(1, 2, 4)
    mirrored = mirrored.slice({3: range(taps - 1, -1, -1)} if taps > 1 else {})
    mirrored = mirrored.reshape(k.groups * k.inputs, k.outputs, *k.kernel)
    pads = [(w.extent - 1 - w.before, w.extent - 1 - w.after) for w in k.windows]
    return k.apply(g, mirrored, pads)


def _weight_gradient(k: _Convolution, x: Tensor, g: Tensor) -> Tensor:
    """Three equal forms. The shapes decide which is fastest."""
    taps, positions = prod(k.kernel), prod(w.count for w in k.windows)
    if taps > TUNING.most_taps or (taps > 1 and k.groups == 1 and k.inputs <= TUNING.few_channels):
        return _correlated(k, x, g)
    if any(w.stride > 1 for w in k.windows):
        reorder = True
    elif taps > 1:
        reorder = k.windows[-1].count < TUNING.long_row
    else:  # where a result for each sample would outweigh moving x and g
        reorder = k.batch > 1 and k.inputs * k.outputs > 4 * positions * (k.inputs + k.outputs)
    plain = k.groups == 1 or k.inputs == k.outputs == 1
    per_tap = _channels_last(k, x, g) if reorder and plain else _per_sample(k, x, g)
    stacked = concat([found.reshape(1, -1) for found in per_tap], 0)
    return (stacked.swap(0, 1, 2) if taps > 1 else stacked).reshape(-1, k.inputs, *k.kernel)


def _per_sample(k: _Convolution, x: Tensor, g: Tensor) -> Iterator[Tensor]:
    rows = g.reshape(k.batch, k.groups, k.outputs, -1)
    for view in _tap_views(x, k.windows):
        found = rows @ view.reshape(k.batch, k.groups, k.inputs, -1).swap(2, 3, 4)
        yield found.sum([0] if k.batch > 1 else [])


def _channels_last(k: _Convolution, x: Tensor, g: Tensor) -> Iterator[Tensor]:
    """With positions first, every tap copies long runs. For a dense or a depthwise Conv."""
    order = [*range(2, k.rank), 0, 1]
    rows = g.transpose(*order).reshape(-1, k.groups * k.outputs)
    ones = g.zeros(1, k.batch * prod(w.count for w in k.windows)) + 1
    for view in _tap_views(x.transpose(*order), k.windows, first=0):
        read = view.reshape(-1, k.groups * k.inputs)
        yield rows.op("Gemm", read, transA=1) if k.groups == 1 else ones @ (rows * read)


def _correlated(k: _Convolution, x: Tensor, g: Tensor) -> Tensor:
    """One Conv in which g is the kernel and the samples are the channels."""
    space = [w.size for w in k.windows]
    by_channel = x.reshape(k.batch, k.groups, k.inputs, -1).swap(0, 2, 4)
    source = _padded(by_channel.reshape(k.inputs, -1, *space), k.windows)
    swapped = {"strides": k.attrs["dilations"], "dilations": k.attrs["strides"]}
    found = source.op("Conv", g.swap(0, 1, k.rank), group=k.groups, **swapped)
    return found.slice(dict(enumerate(map(range, k.kernel), start=2))).swap(0, 1, k.rank)


def average_pool(c: Call) -> Tensor:
    """A depthwise Conv with a kernel of ones, and a division."""
    ones = np.ones([c.x.shape[1], 1, *c.attrs["kernel_shape"]])
    k = _Convolution(c.attrs | {"group": len(ones)}, c.x.shape, c.y.shape, ones.shape)
    return _input_gradient(k, c.g * (1 / pool_divisors(c.attrs, k.windows)), c.g.like(ones))


def max_pool(c: Call) -> Tensor:
    """Each window's gradient goes to its first largest entry."""
    builder, windows = c.g.builder, windows_of(c.attrs, c.x.shape[2:], c.y.shape[2:])
    outputs = [builder.names.fresh("v") for _ in range(2)]
    builder.node("MaxPool", [c.x.name], outputs, **(c.attrs | {"storage_order": 0}))
    places, empty = Tensor(builder, outputs[1], np.int64), c.g.zeros(prod(c.x.shape))

    def scattered(spans: dict[int, range], **attrs: str) -> Tensor:
        flat = (value.slice(spans).reshape(-1) for value in (places, c.g))
        return empty.op("ScatterElements", *flat, **attrs)

    if builder.opset >= ADDING_SCATTER_OPSET:
        return scattered({}, reduction="add").reshape(*c.x.shape)
    # This scatter overwrites, so it takes windows that do not overlap.
    gaps = [(w.count, ceil(w.extent / w.stride)) for w in windows]
    apart = [[range(first, count, gap) for first in range(min(gap, count))] for count, gap in gaps]
    parts = (scattered(dict(enumerate(spans, start=2))) for spans in product(*apart))
    return reduce(add, parts).reshape(*c.x.shape)
