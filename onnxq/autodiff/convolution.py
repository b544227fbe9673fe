"""Gradients of convolutions and pools."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from math import ceil, prod
from operator import add
from typing import Any

import numpy as np

from onnxq.autodiff.movement import ADDING_SCATTER_OPSET
from onnxq.autodiff.tensor import TUNING, Call, Tensor, concat
from onnxq.graph.windows import Window, pool_divisors, windows_of


@dataclass(frozen=True)
class _Convolution:
    windows: Sequence[Window]
    batch: int
    groups: int
    inputs: int  # channels per group
    outputs: int

    @classmethod
    def of(cls, c: Call, wide: Tensor, narrow: Tensor) -> "_Convolution":
        """For a ConvTranspose, `wide` is the output."""
        (filters, inputs, *kernel), groups = c.inputs[1].shape, c.attrs.get("group", 1)
        windows = windows_of(c.attrs, wide.shape[2:], narrow.shape[2:], kernel)
        return cls(windows, wide.shape[0], groups, inputs, filters // groups)

    @property
    def kernel(self) -> list[int]:
        return [w.taps for w in self.windows]

    @property
    def rank(self) -> int:
        return len(self.windows) + 2

    @property
    def attrs(self) -> dict[str, Any]:
        strides, dilations = [w.stride for w in self.windows], [w.dilation for w in self.windows]
        return {"group": self.groups, "strides": strides, "dilations": dilations}


def conv(c: Call) -> Tensor:
    if c.at == 2:
        return _bias(c)
    x, weights = c.inputs[:2]
    k = _Convolution.of(c, x, c.y)
    return _weight_gradient(k, x, c.g) if c.at else _input_gradient(k, c.g, weights)


def conv_transpose(c: Call) -> Tensor:
    if c.at == 2:
        return _bias(c)
    x, weights = c.inputs[:2]
    k = _Convolution.of(c, c.y, x)
    if c.at:
        return _weight_gradient(k, c.g, x)
    return _padded_conv(c.g, weights, [(w.before, w.after) for w in k.windows], k.attrs)


def _bias(c: Call) -> Tensor:
    return c.g.reshape(*c.y.shape[:2], -1).sum([2]).sum([0]).reshape(-1)


def _padded_conv(
    x: Tensor, weights: Tensor, pads: list[tuple[int, int]], attrs: dict[str, Any]
) -> Tensor:
    """A Conv whose padding before and after each axis may be negative."""
    cuts = np.minimum([(0, 0), (0, 0), *pads], 0).T.tolist()
    return x.pad(*cuts).op("Conv", weights, pads=np.maximum(pads, 0).T.ravel().tolist(), **attrs)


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
    # onnxruntime's fastest Conv kernels need constant weights.
    if all(w.stride == 1 for w in k.windows) and weights.name in g.builder.constants:
        return _flipped(k, g, weights)
    pads = [w.before for w in k.windows] + [max(w.after, 0) for w in k.windows]
    unread = [max(-w.after, 0) for w in k.windows]
    return g.op("ConvTranspose", weights, pads=pads, output_padding=unread, **k.attrs)


def _flipped(k: _Convolution, g: Tensor, weights: Tensor) -> Tensor:
    """A Conv with the kernel mirrored and its channels swapped."""
    taps = prod(k.kernel)
    mirrored = weights.reshape(k.groups, k.outputs, k.inputs, taps).swap(1, 2, 4)
    mirrored = mirrored.slice({3: range(taps - 1, -1, -1)} if taps > 1 else {})
    mirrored = mirrored.reshape(k.groups * k.inputs, k.outputs, *k.kernel)
    pads = [(w.extent - 1 - w.before, w.extent - 1 - w.after) for w in k.windows]
    return _padded_conv(g, mirrored, pads, k.attrs)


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
    found = _padded(by_channel.reshape(k.inputs, -1, *space), k.windows).op(
        "Conv",
        g.swap(0, 1, k.rank),
        group=k.groups,
        strides=k.attrs["dilations"],
        dilations=k.attrs["strides"],
    )
    return found.slice(dict(enumerate(map(range, k.kernel), start=2))).swap(0, 1, k.rank)


def average_pool(c: Call) -> Tensor:
    batch, channels, *sizes = c.x.shape
    windows = windows_of(c.attrs, sizes, c.y.shape[2:])
    shares = c.g * (1 / pool_divisors(c.attrs, windows))
    if all(w.taps == w.stride == w.extent for w in windows):
        apart = shares.reshape(-1, *(n for w in windows for n in (w.count, 1)))
        whole = apart.expand(1, *(n for w in windows for n in (w.count, w.taps)))
        whole = whole.reshape(batch, channels, *(w.count * w.taps for w in windows))
        return whole.pad(
            [0, 0, *(-w.before for w in windows)], [0, 0, *(-w.after for w in windows)]
        )
    k = _Convolution(windows, batch, channels, 1, 1)
    return _input_gradient(k, shares, c.g.like(np.ones([channels, 1, *k.kernel])))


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
    parts = (scattered(dict(enumerate(spans, start=2))) for spans in product(*map(_apart, windows)))
    return reduce(add, parts).reshape(*c.x.shape)


def _apart(w: Window) -> list[range]:
    gap = ceil(w.extent / w.stride)
    return [range(first, w.count, gap) for first in range(min(gap, w.count))]
