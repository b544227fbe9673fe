"""Gradients of the ops that move, pick or resample values."""

from collections.abc import Sequence
from itertools import accumulate
from math import ceil, prod

import numpy as np

from onnxq.autodiff.tensor import TUNING, Call, NoRule, Tensor, concat, ints
from onnxq.graph.builder import Operand
from onnxq.graph.interface import Array
from onnxq.graph.windows import pad_amounts, pad_positions, slice_positions

ADDING_SCATTER_OPSET = 16


def _send_back(g: Tensor, axis: int, sources: Array, size: int) -> Tensor:
    """The gradient of `take(x, sources, axis)`, for an axis of x that has `size` entries."""
    order = np.argsort(sources, kind="stable")
    turn = np.arange(len(order)) - np.searchsorted(sources[order], sources[order])
    # Row k holds each entry's k-th reader, or else the position of an appended zero.
    readers = np.full((turn.max() + 1, size), len(sources), np.int64)
    readers[turn, sources[order]] = order
    extended = concat([g, g.slice({axis: range(1)}) * 0], axis)
    if len(readers) == 1:
        return extended.take(readers[0], axis)
    return extended.take(readers, axis).op("ReduceSum", np.array([axis]), keepdims=0)


def slice_(c: Call) -> Tensor:
    shape, g = c.x.shape, c.g
    if 0 in c.y.shape:
        return g.zeros(*shape)
    before, after = [0] * len(shape), [0] * len(shape)
    positions = slice_positions(shape, c.y.shape, c.inputs[1].values, c.setting(3), c.setting(4))
    for axis, kept in positions.items():
        if kept.step == 1:
            before[axis], after[axis] = kept.start, shape[axis] - kept.stop
        else:
            g = _send_back(g, axis, ints(kept), shape[axis])
    return g.pad(before, after)


def pad(c: Call) -> Tensor:
    shape, mode, g = c.inputs[0].shape, c.attrs.get("mode", "constant"), c.g
    amounts = pad_amounts(len(shape), c.inputs[1].values, c.setting(3))
    if mode == "constant":
        return g.pad(*(-amounts).tolist())
    for axis, sources in pad_positions(shape, amounts, mode).items():
        g = _send_back(g, axis, sources, shape[axis])
    return g


def pad_fill(c: Call) -> Tensor | None:
    if c.attrs.get("mode", "constant") != "constant":
        return None
    axes = range(len(c.y.shape))
    return (c.g.sum(axes) - pad(c).sum(axes)).reshape(*c.x.shape)


def concatenate(c: Call) -> Tensor:
    axis = c.axis(0)
    edges = [0, *accumulate(part.shape[axis] for part in c.inputs)]
    return c.g.slice({axis: range(edges[c.at], edges[c.at + 1])})


def split(c: Call) -> Tensor:
    parts = [g or y.zeros(*y.shape) for y, g in zip(c.outputs, c.gradients, strict=True)]
    return concat(parts, c.axis(0))


def tile(c: Call) -> Tensor:
    pairs = zip(c.inputs[1].values.tolist(), c.x.shape, strict=True)
    apart = c.g.reshape(*(size for pair in pairs for size in pair))
    return apart.sum(range(0, 2 * len(c.x.shape), 2)).reshape(*c.x.shape)


def depth_to_space(c: Call) -> Tensor:
    (batch, _, height, width), block = c.x.shape, c.attrs["blocksize"]
    order = [0, 1, 3, 5, 2, 4] if c.attrs.get("mode") == "CRD" else [0, 3, 5, 1, 2, 4]
    return c.g.reshape(batch, -1, height, block, width, block).transpose(*order).reshape(*c.x.shape)


def transpose(c: Call) -> Tensor:
    return c.g.transpose(*np.argsort(c.attrs.get("perm", range(len(c.x.shape))[::-1])).tolist())


def _add_rows(rows: Tensor, places: Tensor, count: int, size: int, width: int) -> Tensor:
    """A [size, width] table of zeros with `count` rows added in at `places`, which may repeat."""
    table, rows = rows.zeros(size, width), rows.reshape(count, width)
    builder, places = rows.builder, places.reshape(count)
    if builder.opset >= ADDING_SCATTER_OPSET:
        # ScatterND is quicker, but its threads race where places repeat.
        spread = places.reshape(count, 1).expand(count, width)
        return table.op("ScatterElements", spread, rows, reduction="add")
    distinct = places.op("Unique").reshape(-1, 1)
    return table.op("ScatterND", distinct, distinct.equals(places).to(np.float32) @ rows)


def _numbered(c: Call, shape: Sequence[int]) -> Tensor:
    """0, 1, 2 and so on. An op that picks values from x picks their positions from this."""
    return c.g.constant(0).op("Range", np.int64(prod(shape)), np.int64(1)).reshape(*shape)


def gather(c: Call) -> Tensor:
    shape, axis, count = c.x.shape, c.axis(0), prod(c.inputs[1].shape)
    outer, size, inner = prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])
    rows = c.g.reshape(outer, count, inner).swap(0, 1, 3)
    table = _add_rows(rows, c.inputs[1].to(np.int64) % size, count, size, outer * inner)
    return table.reshape(size, outer, inner).swap(0, 1, 3).reshape(*shape)


def picked_along(c: Call, indices: Tensor, axis: int) -> Tensor:
    places = _numbered(c, c.x.shape).op("GatherElements", indices, axis=axis)
    return _add_rows(c.g, places, prod(c.y.shape), prod(c.x.shape), 1).reshape(*c.x.shape)


def gather_nd(c: Call) -> Tensor:
    shape, indices = c.x.shape, c.inputs[1]
    end, count = c.attrs.get("batch_dims", 0) + indices.shape[-1], prod(indices.shape[:-1])
    places = _numbered(c, shape[:end]).op("GatherND", indices, **c.attrs)
    return _add_rows(c.g, places, count, prod(shape[:end]), prod(shape[end:])).reshape(*shape)


def scatter_nd(c: Call) -> Tensor:
    reduction, (_, indices, updates) = c.attrs.get("reduction", "none"), c.inputs
    if reduction not in ("none", "add"):
        raise NoRule
    if c.at == 2:
        return c.g.op("GatherND", indices)
    return c.g if reduction == "add" else c.g.op("ScatterND", indices, c.g.zeros(*updates.shape))


def _responses(c: Call, axis: int, scale: float, period: int) -> Tensor:
    """[period, outputs]: row p is the resized vector with ones at p, p + period, ...

    The node's own attributes resize them, so every mode agrees with the runtime. These nodes read
    only constants, and are folded when the graph loads.
    """
    combs = np.arange(c.x.shape[axis]) % period == np.arange(period)[:, None]
    attrs = {key: value for key, value in c.attrs.items() if key != "axes"}
    scales, sizes = np.array([1, 1, 1, scale], np.float32), ints([period, 1, 1, c.y.shape[axis]])
    target: list[Operand] = [scales] if scale else ["", sizes]
    resized = c.g.like(combs[:, None, None]).op("Resize", "", *target, **attrs)
    # The length is spelled out, since shape inference may round a scaled one the other way.
    return resized.reshape(period, c.y.shape[axis])


def _resized_back(c: Call, axis: int, scale: float, g: Tensor) -> Tensor:
    """Along one axis: by the whole matrix if it is short, and else by the band that is not zero."""
    size, count, inner = c.x.shape[axis], c.y.shape[axis], prod(c.y.shape[axis + 1 :])
    g = g.reshape(-1, count, inner)
    if size <= TUNING.longest_dense:
        matrix = _responses(c, axis, scale, size)
        return matrix @ g if inner > 1 else g.reshape(-1, count).op("Gemm", matrix, transB=1)
    # In inputs: a cubic kernel's half width, and how far coordinate modes and rounding move it.
    radius = 4 * max(size / count, 1)
    period, reach = ceil(3 * radius), ceil(radius * count / size)
    inputs = np.arange(size, dtype=np.int64)
    near = inputs * count // size + np.arange(-reach, reach + 1)[:, None]
    inside, near = (near >= 0) & (near < count), near.clip(0, count - 1)
    weights = _responses(c, axis, scale, period).reshape(-1).take(inputs % period * count + near)
    weights = (weights * inside).reshape(-1, size, 1)
    return (g.take(near, 1) * weights).sum([1])


def resize(c: Call) -> Tensor:
    cropping = c.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if cropping or c.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NoRule
    g, scales = c.g, np.zeros(len(c.x.shape))  # they stay 0 where the node is given sizes
    if (given := c.setting(2)) is not None and given.size:
        scales += 1
        scales[c.attrs.get("axes", slice(None))] = given
    for axis, scale in enumerate(scales.tolist()):
        if c.x.shape[axis] != c.y.shape[axis] or scale not in (0, 1):
            g = _resized_back(c, axis, scale, g)
    return g.reshape(*c.x.shape)
