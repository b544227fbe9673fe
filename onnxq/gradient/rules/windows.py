"""The geometry that convolutions and pools share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from onnxq.gradient.value import Shape, Value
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
