"""Where convolutions, pools, slices, pads and resizes read their values, given the shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer

_TOLERANCE = 1e-3  # of a position, which onnxruntime works out in float32


@dataclass(frozen=True)
class Window:
    """Along one axis, output o reads inputs o × stride + tap × dilation − before.

    For a ConvTranspose, input and output change places.
    """

    size: int  # of the input
    count: int  # of outputs
    taps: int
    stride: int
    dilation: int
    before: int = 0

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def after(self) -> int:
        """How far the last window overhangs the input. Negative where it stops short."""
        return (self.count - 1) * self.stride + self.extent - self.size - self.before

    @property
    def positions(self) -> Array:
        """[taps, count]: the input position that each tap reads. Padding lies outside the input."""
        return np.array([self.read_by(tap) for tap in range(self.taps)]) - self.before

    def read_by(self, tap: int) -> range:
        """The positions in the padded input that one tap reads."""
        first = tap * self.dilation
        return range(first, first + (self.count - 1) * self.stride + 1, self.stride)


def windows_of(
    attrs: Mapping[str, Any],
    sizes: Sequence[int],
    counts: Sequence[int],
    kernel: Sequence[int] = (),
) -> list[Window]:
    """One per spatial axis, with `auto_pad` and `output_shape` worked out.

    A pool needs no `kernel`: it has the attribute, or else it is global.
    """
    kernel, mode = kernel or attrs.get("kernel_shape", sizes), attrs.get("auto_pad", "NOTSET")
    spacings = (attrs.get(key, [1] * len(sizes)) for key in ("strides", "dilations"))
    unpadded = [Window(*axis) for axis in zip(sizes, counts, kernel, *spacings, strict=True)]
    befores = attrs.get("pads", [0] * len(sizes))[: len(sizes)]
    if mode.startswith("SAME") or "output_shape" in attrs:
        total = np.add([w.after for w in unpadded], attrs.get("output_padding", 0)).clip(0)
        befores = (total // 2 if mode == "SAME_UPPER" else total - total // 2).tolist()
    return [replace(w, before=before) for w, before in zip(unpadded, befores, strict=True)]


def layer_windows(layer: Layer, spatial: Sequence[int]) -> list[Window]:
    """The windows of a Conv or ConvTranspose whose input has these spatial sizes."""
    output = output_sizes(layer, spatial)
    sizes, counts = (spatial, output) if layer.op == "Conv" else (output, spatial)
    return windows_of(layer.node.attrs, sizes, counts, layer.weight.shape[2:])


def output_sizes(layer: Layer, spatial: Sequence[int]) -> list[int]:
    attrs, rank = layer.node.attrs, len(spatial)
    sizes, kernel = np.array(spatial), np.array(layer.weight.shape[2:])
    strides, dilations = (np.array(attrs.get(key, [1] * rank)) for key in ("strides", "dilations"))
    pads = np.reshape(attrs.get("pads", [0] * 2 * rank), (2, rank)).sum(0)
    extent, same = (kernel - 1) * dilations + 1, attrs.get("auto_pad", "").startswith("SAME")
    if layer.op == "Conv":
        return (-(-sizes // strides) if same else (sizes + pads - extent) // strides + 1).tolist()
    full = (sizes - 1) * strides + extent + np.array(attrs.get("output_padding", 0))
    output = np.minimum(sizes * strides, full) if same else full - pads
    return attrs.get("output_shape", output.tolist())[-rank:]


def window_attributes(windows: Sequence[Window]) -> dict[str, Any]:
    """The ONNX attributes that give these windows, with the padding spelled out."""
    return {
        "kernel_shape": [w.taps for w in windows],
        "strides": [w.stride for w in windows],
        "dilations": [w.dilation for w in windows],
        "pads": [w.before for w in windows] + [max(w.after, 0) for w in windows],
    }


def is_same(windows: Sequence[Window]) -> bool:
    """Whether TFLite's SAME padding gives these windows."""
    return all(
        w.count == -(-w.size // w.stride) and w.before == max(w.before + w.after, 0) // 2
        for w in windows
    )


def pool_divisors(attrs: Mapping[str, Any], windows: Sequence[Window]) -> Array:
    """What an AveragePool divides by, at each output position."""
    return np.maximum(reduce(np.multiply.outer, pool_counts(attrs, windows)), 1)


def pool_counts(attrs: Mapping[str, Any], windows: Sequence[Window]) -> list[Array]:
    """Along each axis, how many taps of each window an AveragePool counts."""
    same = attrs.get("auto_pad", "").startswith("SAME")
    # With ceil_mode, a window may reach past the stated padding, and that part never counts.
    stated = (window_attributes(windows) if same else attrs).get("pads", [0] * 2 * len(windows))
    counted = np.reshape(stated, (2, -1)).T * attrs.get("count_include_pad", 0)
    return [
        ((w.positions >= -before) & (w.positions < w.size + after)).sum(0)
        for w, (before, after) in zip(windows, counted, strict=True)
    ]


def slice_positions(
    shape: Sequence[int], made: Sequence[int], starts: Array, axes: Array | None, by: Array | None
) -> dict[int, range]:
    """For each axis of a Slice from `shape` to `made`, the input positions that it keeps."""
    positions = {}
    for index, start in enumerate(starts.tolist()):
        axis = index if axes is None else int(axes[index]) % len(shape)
        stride, size = 1 if by is None else int(by[index]), shape[axis]
        first = min(max(start + size * (start < 0), 0), size - 1)
        positions[axis] = range(first, first + stride * made[axis], stride)
    return positions


def pad_amounts(rank: int, pads: Array, axes: Array | None) -> Array:
    """[2, rank]: what a Pad adds before and after each axis. A negative amount cuts."""
    amounts = np.zeros((2, rank), np.int64)
    amounts[:, slice(None) if axes is None else axes] = pads.reshape(2, -1)
    return amounts


def pad_positions(shape: Sequence[int], amounts: Array, mode: Any) -> dict[int, Array]:
    """For each axis that a Pad cuts or repeats values on, the input positions that it copies."""
    cuts, copies = np.maximum(-amounts, 0), np.maximum(amounts, 0) * (mode != "constant")
    return {
        axis: np.pad(np.arange(cuts[0, axis], size - cuts[1, axis]), copies[:, axis], mode)
        for axis, size in enumerate(shape)
        if cuts[:, axis].any() or copies[:, axis].any()
    }


def reads_as_kernel(
    taps: Mapping[int, tuple[Array, Array]],
    shape: Sequence[int],
    mode: str,
    aligned: bool,
    centred: bool,
) -> bool:
    """Whether a Resize equals the kernel of TFLite and of NPUs, which knows only the two sizes.

    `taps` has the indices and the weights, both [outputs, taps], for each axis that changes.
    """

    def agrees(size: int, at: Array, weights: Array) -> bool:
        count = len(at)
        step = np.float32((size - 1) / (count - 1) if aligned and count > 1 else size / count)
        own = (np.arange(count, dtype=np.float32) + np.float32(centred / 2)) * step
        own = np.floor(own + aligned / 2) if mode == "nearest" else own - centred / 2
        pairs = np.count_nonzero(weights > _TOLERANCE, 1).max() <= 2
        return pairs and np.allclose(own.clip(0, size - 1), (at * weights).sum(1), 0, _TOLERANCE)

    return mode != "cubic" and all(agrees(shape[axis], *own) for axis, own in taps.items())
