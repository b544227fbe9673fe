"""Resize, which is one linear map per axis.

The maps are found by resizing unit vectors with the node's own attributes, so every mode agrees
with the runtime. Those nodes read only constants, and are folded when the graph loads.
"""

from math import ceil, prod

import numpy as np

from onnxq.gradient.step import Rule, Step, each
from onnxq.gradient.value import NoRule, Value, ints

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


RULES: dict[str, Rule] = {"Resize": each(_resize)}
