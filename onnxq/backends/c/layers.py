"""Conv, ConvTranspose and Gemm as one kernel, templates/layer.c.jinja: its shapes and its tiles.

The kernel widens a tile of the input to 16 bits. Then it unpacks the weights of a few output
channels at a time, and runs them over the tile. So one inner loop serves every width of weights.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from onnxq.backends.c.memory import ALIGNMENT, View, round_up
from onnxq.backends.c.parameters import GROUP, pack
from onnxq.backends.integer.network import Operation
from onnxq.graph.interface import Array

LAYERS = ("Conv", "ConvTranspose", "Gemm")
_LANES = [0, 2, 1, 3]  # the order that four bytes are widened in
_DEPTHWISE_GROUP = 16  # channels in a tile
_MOST_PADDING = 4 / 3  # of the channels, before patches are the better tile
_NEARLY_FASTEST = 1.01  # a smaller tile also stays in the cache, where there is one
# Instructions on a Cortex-M4, where a MAC takes about one. They only rank tiles.
_PER_WEIGHT, _PER_BLOCK, _PER_ROW, _PER_WIDENED, _PER_GATHERED = 2, 60, 40, 2, 6


class Axis(NamedTuple):
    """How a kernel slides along one spatial axis."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0  # at the beginning

    def span(self, outputs: int) -> int:
        return (outputs - 1) * self.stride + (self.kernel - 1) * self.dilation + 1


class Walk(NamedTuple):
    """`struct walk` of templates/products.c."""

    next_pixel: int
    rows: int
    next_row: int
    runs: int
    next_run: int
    quads: int


@dataclass(frozen=True)
class Layer:
    """Its views are [batch, channels, *spatial], and tiles lie along the last two axes."""

    x: View
    y: View
    residual: View | None  # which a fused Add reads
    axes: tuple[Axis, ...]
    weights: Array  # [outputs, *kernel, inputs of a group]
    zero_point: int
    transposed: bool
    rows: int = 1  # of the output, in a tile
    columns: int = 2

    @classmethod
    def of(cls, operation: Operation, x: View, y: View, residual: View | None) -> "Layer":
        views, weights = [x, y, *filter(None, [residual])], operation.arrays["weights"]
        given, transposed = operation.attributes, operation.op == "ConvTranspose"
        if operation.op == "Gemm":
            rank = len(x.shape)
            views = [_expanded(view.transposed([rank - 1, *range(rank - 1)]), 0) for view in views]
            axes = [Axis()] * (rank - 1)
        else:
            axes = list(map(Axis, *(given[k] for k in ("kernel", "strides", "dilations", "pads"))))
        if transposed:
            grouped = weights.reshape(given["groups"], -1, *weights.shape[1:])
            weights = grouped.swapaxes(1, 2).reshape(y.shape[1], -1, *weights.shape[2:])
        weights = weights[:, : views[0].shape[1]]  # less any channels that only met padding
        if set(axes) <= {Axis()} and views[0].shape[2:] == views[1].shape[2:]:
            flat = [view.reshaped((*view.shape[:2], math.prod(view.shape[2:]))) for view in views]
            if all(flat):
                views, axes = list(filter(None, flat)), [Axis()]
        if len(axes) == 1:
            views, axes = [_expanded(view, 2) for view in views], [Axis(), *axes]
        # Pixels are paired along the last axis, so it should be the one that wastes least.
        sizes = views[1].shape[2:]
        order = sorted(range(len(axes)), key=lambda axis: -(sizes[axis] % 2) / sizes[axis])
        spatial = [2 + axis for axis in order]
        x, y, *others = (view.transposed([0, 1, *spatial]) for view in views)
        weights = weights.reshape(*weights.shape[:2], *(axis.kernel for axis in axes))
        return cls(
            x,
            y,
            next(iter(others), None),
            tuple(axes[axis] for axis in order),
            weights.transpose(0, *spatial, 1),
            int(operation.arrays["input_zero_points"][0]) - np.iinfo(x.dtype).min,
            transposed,
        )

    @cached_property
    def kind(self) -> Literal["depthwise", "dense", "patches", "vector"]:
        """A tile holds a part of the image in the first two, and else what each output reads."""
        slides, inputs = len(self.axes) == 2 and not self.transposed, self.weights.shape[-1]
        if slides and inputs == 1 and self.x.shape[1] == self.y.shape[1] > 1:
            return "depthwise"
        if math.prod(self.y.shape[2:]) == 1:
            return "vector"
        return "dense" if slides and round_up(inputs, 4) <= inputs * _MOST_PADDING else "patches"

    @property
    def gathers(self) -> bool:
        return self.kind in ("patches", "vector")

    @property
    def block(self) -> int:
        """The output channels that are worked out together."""
        return {"depthwise": 4, "vector": 1}.get(self.kind, 2)

    @property
    def inputs(self) -> int:
        """The input channels in a tile."""
        if self.kind != "depthwise":
            return self.weights.shape[-1]
        channels = self.x.shape[1]
        return channels if channels % 4 else math.gcd(channels, _DEPTHWISE_GROUP)

    @property
    def groups(self) -> int:
        return self.x.shape[1] // self.inputs

    @property
    def outputs(self) -> int:
        """The output channels that read one tile."""
        return self.y.shape[1] // self.groups

    @property
    def depth(self) -> int:
        """The values at each position of a tile."""
        count = self.weights[0].size if self.gathers else self.inputs
        return round_up(count, GROUP if self.kind == "vector" else 4)

    @property
    def row_length(self) -> int:
        """The weights that are unpacked at a time."""
        if self.gathers:
            return round_up(self.weights[0].size, 4)
        return math.prod(self.weights.shape[1:-1]) * (4 if self.kind == "depthwise" else self.depth)

    @property
    def tile_axes(self) -> Sequence[Axis]:
        return (Axis(), Axis()) if self.gathers else self.axes

    @property
    def tile(self) -> tuple[int, int]:
        down, across = self.tile_axes
        return down.span(self.rows), across.span(self.columns)

    @property
    def walk(self) -> Walk:
        (down, across), depth = self.tile_axes, self.depth
        rows = down.kernel, down.dilation * self.tile[1] * depth * (down.kernel > 1)
        if self.kind != "depthwise" and across.dilation == 1:
            return Walk(across.stride * depth, *rows, 1, 0, across.kernel * depth // 4)
        quads = 1 if self.kind == "depthwise" else depth // 4
        return Walk(across.stride * depth, *rows, across.kernel, across.dilation * depth, quads)

    @property
    def scratch(self) -> tuple[int, int, int]:
        """The bytes of the sums of one row of a tile, of unpacked weights, and of the tile."""
        sums = round_up(4 * self.columns * self.block, ALIGNMENT)
        unpacked = 0 if self.kind == "vector" else 2 * 2 * round_up(self.row_length, GROUP)
        return sums, unpacked, 2 * math.prod(self.tile) * self.depth

    def tiled(self, room: int) -> "Layer":
        """With the smallest tile that is about as fast as any whose scratch fits."""
        height, width = self.y.shape[-2:]
        pixels = 2 if self.block == 2 else 1
        options = [
            replace(self, rows=rows, columns=pixels * columns)
            for rows in _even_parts(height)
            for columns in _even_parts(-(-width // pixels))
        ]
        fitting = [layer for layer in options if sum(layer.scratch) <= room]
        costs = [(layer, layer._instructions()) for layer in fitting or options[:1]]
        enough = min(cost for _, cost in costs) * _NEARLY_FASTEST
        fast = (layer for layer, cost in costs if cost <= enough)
        return min(fast, key=lambda layer: sum(layer.scratch))

    def _instructions(self) -> int:
        height, width = self.y.shape[-2:]
        across, blocks = -(-width // self.columns), -(-self.y.shape[1] // self.block)
        filling = self.groups * math.prod(self.tile) * self.depth
        per_tile = _PER_WEIGHT * self.weights.size + _PER_BLOCK * blocks
        per_tile += filling * (_PER_GATHERED if self.gathers else _PER_WIDENED)
        overhead = across * (-(-height // self.rows) * per_tile + height * blocks * _PER_ROW)
        return overhead + height * width * self.weights.size

    def constants(self, by_channel: Mapping[str, Array]) -> dict[str, Array]:
        """The packed weights, and the bias and other arrays with one entry for each output."""
        # A tile holds its values as they are, and the bias makes up for the zero point.
        totals = self.weights.sum(tuple(range(1, self.weights.ndim)), np.int64)
        bias = (by_channel["bias"] - self.zero_point * totals).astype(np.int32)
        arrays = {key: self._in_blocks(v) for key, v in {**by_channel, "bias": bias}.items()}
        rows = self._in_blocks(self.weights.reshape(len(totals), -1, self.weights.shape[-1]))
        if self.kind == "depthwise":
            rows = rows.reshape(-1, 4, rows.shape[1]).swapaxes(1, 2)
        elif self.gathers:
            rows = rows.reshape(len(rows), 1, -1)
        quads = _padded(rows, 2, 4).reshape(len(rows), -1, 4)
        return pack((quads if self.gathers else quads[..., _LANES]).reshape(len(rows), -1)) | arrays

    def _in_blocks(self, values: Array) -> Array:
        """With zeros after each group's channels, up to a whole block."""
        grouped = values.reshape(self.groups, self.outputs, *values.shape[1:])
        return _padded(grouped, 1, self.block).reshape(-1, *values.shape[1:])


def _expanded(view: View, axis: int) -> View:
    shape, strides = ((*sizes[:axis], 1, *sizes[axis:]) for sizes in (view.shape, view.strides))
    return replace(view, shape=shape, strides=strides)


def _padded(values: Array, axis: int, multiple: int) -> Array:
    pads = [(0, -size % multiple * (a == axis)) for a, size in enumerate(values.shape)]
    return np.pad(values, pads)


def _even_parts(size: int) -> list[int]:
    """For each number of parts, the smallest part that covers the size."""
    return sorted({-(-size // parts) for parts in range(1, size + 1)})
