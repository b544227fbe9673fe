"""Gradients of the ops that move, pick or resample values.

The maps are found by resizing unit vectors with the node's own attributes, so every mode agrees
with the runtime. Those nodes read only constants, and are folded when the graph loads.
"""

from itertools import accumulate
from math import ceil, prod

import numpy as np
from onnx import TensorProto

from onnxq.autodiff.value import (
    NoRule,
    Rule,
    Step,
    Value,
    broadcasting,
    concat,
    each,
    ints,
    unchanged,
)
from onnxq.graph.interface import Array


def _send_back(g: Value, axis: int, sources: Array, size: int) -> Value:
    """The gradient of `take(x, sources, axis)`, for an axis of x that has `size` entries."""
    order = np.argsort(sources, kind="stable")
    turn = np.arange(len(order)) - np.searchsorted(sources[order], sources[order])
    # Row k holds each entry's k-th reader, or else the position of an appended zero.
    readers = np.full((turn.max() + 1, size), len(sources), np.int64)
    readers[turn, sources[order]] = order
    extended = concat([g, g.slice({axis: range(1)}) * 0], axis)
    if len(readers) == 1:
        return extended.op("Gather", readers[0], axis=axis)
    return extended.op("Gather", readers, axis=axis).op("ReduceSum", np.array([axis]), keepdims=0)


def _listed(s: Step, index: int, default: range | list[int]) -> list[int]:
    return given.values.tolist() if (given := s.optional(index)) else list(default)


def _slice(s: Step) -> Value:
    shape, g = s.x.shape, s.g
    if 0 in s.y.shape:
        return g.zeros(shape)
    starts = s.inputs[1].values.tolist()
    axes, steps = _listed(s, 3, range(len(starts))), _listed(s, 4, [1] * len(starts))
    before, after = [0] * len(shape), [0] * len(shape)
    for start, axis, step in zip(starts, axes, steps, strict=True):
        size, kept = shape[axis], s.y.shape[axis]
        first = min(max(start + size if start < 0 else start, 0), size - 1)
        if step == 1:
            before[axis], after[axis] = first, size - first - kept
        else:
            g = _send_back(g, axis % len(shape), first + step * np.arange(kept), size)
    return g.pad(before, after)


def _pad(s: Step) -> Value:
    shape, mode, g = s.inputs[0].shape, s.attrs.get("mode", "constant"), s.g
    amounts = np.zeros((2, len(shape)), np.int64)
    amounts[:, _listed(s, 3, range(len(shape)))] = s.inputs[1].values.reshape(2, -1)
    if mode == "constant":
        return g.pad(*(-amounts).tolist())
    for axis in np.flatnonzero(amounts.any(axis=0)).tolist():
        cropped = np.maximum(-amounts[:, axis], 0)
        kept = np.arange(cropped[0], shape[axis] - cropped[1])
        g = _send_back(g, axis, np.pad(kept, np.maximum(amounts[:, axis], 0), mode), shape[axis])
    return g


def _pad_fill(s: Step) -> Value | None:
    if s.attrs.get("mode", "constant") != "constant":
        return None
    axes = range(len(s.y.shape))
    return (s.g.sum(axes) - _pad(s).sum(axes)).reshape(s.x.shape)


def _concat(s: Step) -> Value:
    axis = s.axis(0)
    edges = [0, *accumulate(part.shape[axis] for part in s.inputs)]
    return s.g.slice({axis: range(edges[s.at], edges[s.at + 1])})


def _split(s: Step) -> Value:
    parts = [g or y.zeros(y.shape) for y, g in zip(s.outputs, s.gradients, strict=True)]
    return concat(parts, s.axis(0))


def _tile(s: Step) -> Value:
    pairs = zip(s.inputs[1].values.tolist(), s.x.shape, strict=True)
    apart = s.g.reshape(size for pair in pairs for size in pair)
    return apart.sum(range(0, 2 * len(s.x.shape), 2)).reshape(s.x.shape)


def _depth_to_space(s: Step) -> Value:
    (batch, _, height, width), block = s.x.shape, s.attrs["blocksize"]
    order = [0, 1, 3, 5, 2, 4] if s.attrs.get("mode") == "CRD" else [0, 3, 5, 1, 2, 4]
    return s.g.reshape([batch, -1, height, block, width, block]).transpose(order).reshape(s.x.shape)


def _transpose(s: Step) -> Value:
    return s.g.transpose(np.argsort(s.attrs.get("perm", range(len(s.x.shape))[::-1])))


RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ["Flatten", "Reshape", "Squeeze", "Unsqueeze"], each(lambda s: s.g.reshape(s.x.shape))
    ),
    "Concat": _concat,
    "DepthToSpace": _depth_to_space,
    "Expand": broadcasting(unchanged),
    "Pad": each(_pad, None, _pad_fill),
    "Slice": _slice,
    "SpaceToDepth": lambda s: s.g.op("DepthToSpace", **s.attrs),
    "Split": _split,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": lambda s: s.g.op("Trilu", *s.inputs[1:], **s.attrs),
}


ADDING_SCATTER_OPSET = 16


def _add_rows(rows: Value, places: Value, count: int, size: int, width: int) -> Value:
    """A [size, width] table of zeros with `count` rows added in at `places`, which may repeat."""
    table, rows = rows.zeros([size, width]), rows.reshape([count, width])
    builder, places = rows.builder, places.reshape([count])
    if builder.opset >= ADDING_SCATTER_OPSET:
        # ScatterND is quicker, but its threads race where places repeat.
        spread = places.reshape([count, 1]).expand([count, width])
        return table.op("ScatterElements", spread, rows, reduction="add")
    distinct = places.op("Unique").reshape([-1, 1])
    return table.op("ScatterND", distinct, distinct.equals(places).to_float() @ rows)


def _from_front(indices: Value, sizes: int | tuple[int, ...]) -> Value:
    return indices.op("Cast", to=TensorProto.INT64).op("Mod", np.array(sizes, np.int64))


def _gather(s: Step) -> Value:
    shape, axis, count = s.x.shape, s.axis(0), prod(s.inputs[1].shape)
    outer, size, inner = prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])
    rows = s.g.reshape([outer, count, inner]).swap(0, 1, 3)
    table = _add_rows(rows, _from_front(s.inputs[1], size), count, size, outer * inner)
    return table.reshape([size, outer, inner]).swap(0, 1, 3).reshape(shape)


def _picked_along(s: Step, indices: Value, axis: int) -> Value:
    shape = s.x.shape
    strides = [prod(shape[later:]) for later in range(1, len(shape) + 1)]
    places = _from_front(indices, shape[axis]) * np.int64(strides[axis])
    for other, positions in enumerate(np.indices(s.y.shape, np.int64, sparse=True)):
        if other != axis:
            places += positions * strides[other]
    return _add_rows(s.g, places, prod(s.y.shape), prod(shape), 1).reshape(shape)


def _gather_nd(s: Step) -> Value:
    shape, indices, batch = s.x.shape, s.inputs[1], s.attrs.get("batch_dims", 0)
    end = batch + indices.shape[-1]
    strides = ints(prod(shape[axis + 1 : end]) for axis in range(batch, end))
    places = (_from_front(indices, shape[batch:end]) * strides).sum([-1])
    starts = np.arange(prod(shape[:batch]), dtype=np.int64)[:, None] * prod(shape[batch:end])
    places = places.reshape([len(starts), -1]) + starts
    count = prod(indices.shape[:-1])
    return _add_rows(s.g, places, count, prod(shape[:end]), prod(shape[end:])).reshape(shape)


def _scatter_nd(s: Step) -> Value:
    reduction, (_, indices, updates) = s.attrs.get("reduction", "none"), s.inputs
    if reduction not in ("none", "add"):
        raise NoRule
    if s.at == 2:
        return s.g.op("GatherND", indices)
    return s.g if reduction == "add" else s.g.op("ScatterND", indices, s.g.zeros(updates.shape))


RULES |= {
    "Gather": _gather,
    "GatherElements": lambda s: _picked_along(s, s.inputs[1], s.axis(0)),
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
    "TopK": each(lambda s: _picked_along(s, s.outputs[1], s.axis(-1))),
}


# Longer axes are treated as a band, since their whole matrix would be slow and large.
_LONGEST_DENSE = 512


def _scales(s: Step) -> list[float] | None:
    """One per axis, or None where the node is given sizes."""
    given = s.optional(2)
    if given is None or given.shape == (0,):
        return None
    scales = np.ones(len(s.x.shape))
    scales[s.attrs.get("axes", slice(None))] = given.values
    return scales.tolist()


def _responses(s: Step, axis: int, period: int) -> Value:
    """[period, outputs]: row p is the resized vector with ones at p, p + period, ..."""
    combs = np.arange(s.x.shape[axis]) % period == np.arange(period)[:, None]
    rows, omitted = s.g.lift(combs.astype(np.float32)[:, None, None]), Value(s.g.builder, "")
    attrs = {key: value for key, value in s.attrs.items() if key != "axes"}
    if scales := _scales(s):
        target = [rows.lift(np.array([1, 1, 1, scales[axis]], np.float32))]
    else:
        target = [omitted, rows.lift(ints([period, 1, 1, s.y.shape[axis]]))]
    # The length is spelled out, since shape inference may round a scaled one the other way.
    return rows.op("Resize", omitted, *target, **attrs).reshape([period, s.y.shape[axis]])


def _dense(s: Step, axis: int, g: Value, inner: int) -> Value:
    matrix = _responses(s, axis, s.x.shape[axis])
    if inner == 1:
        return g.reshape([-1, s.y.shape[axis]]).op("Gemm", matrix, transB=1)
    return matrix @ g


def _banded(s: Step, axis: int, g: Value) -> Value:
    size, count = s.x.shape[axis], s.y.shape[axis]
    # In inputs: a cubic kernel's half width, and how far coordinate modes and rounding move it.
    radius = 4 * max(size / count, 1)
    period, reach = ceil(3 * radius), ceil(radius * count / size)
    inputs = np.arange(size, dtype=np.int64)
    near = inputs * count // size + np.arange(-reach, reach + 1)[:, None]
    inside, near = (near >= 0) & (near < count), near.clip(0, count - 1)
    weights = _responses(s, axis, period).reshape([-1]).op("Gather", inputs % period * count + near)
    weights = (weights * inside.astype(np.float32)).reshape([-1, size, 1])
    return (g.op("Gather", near, axis=1) * weights).sum([1])


def _resize(s: Step) -> Value:
    cropping = s.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if cropping or s.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NoRule
    g, scales = s.g, _scales(s)
    for axis, (size, count) in enumerate(zip(s.x.shape, s.y.shape, strict=True)):
        if size != count or (scales and scales[axis] != 1):
            inner = prod(s.y.shape[axis + 1 :])
            g = g.reshape([-1, count, inner])
            g = _dense(s, axis, g, inner) if size <= _LONGEST_DENSE else _banded(s, axis, g)
    return g.reshape(s.x.shape)


RULES |= {"Resize": each(_resize)}
