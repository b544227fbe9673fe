"""The reference: every operation in numpy, with integers only, and the form of its multipliers."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from onnxq.backends.integer.network import Operation
from onnxq.graph.interface import Array
from onnxq.graph.ops import op_named

Index = tuple[Any, ...]  # into the last axes of an array

_LARGEST_MULTIPLIER = 2**31 - 1
_LARGEST_SHIFT = 62


def as_multipliers(ratios: ArrayLike, shared: bool = False) -> tuple[Array, Array]:
    """The smallest multipliers and shifts with ratio = multiplier × 2^-shift, to 31 bits.

    A power of two below 1 thus gets the multiplier 1. With `shared`, there is one shift for all.
    """
    ratios = np.atleast_1d(np.asarray(ratios, np.float64))
    _, exponents = np.frexp(ratios.max(keepdims=True) if shared else ratios)
    shifts = np.clip(31 - exponents, 0, _LARGEST_SHIFT)
    multipliers = np.rint(np.ldexp(ratios, shifts)).clip(0, _LARGEST_MULTIPLIER).astype(np.int64)
    used = np.bitwise_or.reduce(multipliers, keepdims=True) if shared else multipliers
    spare = np.minimum(np.bitwise_count((used & -used) - 1), shifts)  # trailing zeros
    return (multipliers >> spare).astype(np.int32), (shifts - spare).astype(np.int32)


def rounding_shift(values: Array, shifts: Array) -> Array:
    """int64 values × 2^-shifts, rounded half to even."""
    shifts = shifts.astype(np.int64)
    odd = (values >> shifts) & 1
    nudge = np.where(shifts > 0, ((1 << shifts) >> 1) - 1 + odd, 0)
    return (values + nudge) >> shifts


def evaluate(operation: Operation, inputs: Sequence[Array]) -> Array:
    """The operation's quantized output or int32 sums, from its inputs."""
    if operation.op in _MOVES:
        return _MOVES[operation.op](operation, *inputs).astype(operation.dtype)
    arrays = operation.arrays
    zeros = arrays["input_zero_points"]
    centred = [values.astype(np.int32) - zero for values, zero in zip(inputs, zeros, strict=True)]
    sums = _SUMS[operation.op](operation, *centred)
    if "bias" in arrays:
        sums = sums + _by_channel(operation, "bias")
    if operation.qparams is None:
        return sums.astype(np.int32)
    # Add has already applied one multiplier to each input.
    if operation.op != "Add":
        sums = sums.astype(np.int64) * _by_channel(operation, "multipliers")
    values = rounding_shift(sums, _by_channel(operation, "shifts")) + arrays["output_zero_point"]
    return np.clip(values, *arrays["clamp"]).astype(operation.dtype).reshape(operation.shape)


def _by_channel(operation: Operation, name: str) -> Array:
    """An array, shaped to broadcast against the output."""
    trailing = len(operation.shape) - 2 if op_named(operation.op).convolves else 0
    return operation.arrays[name].reshape(operation.arrays[name].shape + (1,) * trailing)


def _taps(operation: Operation, counts: Sequence[int]) -> Iterator[tuple[Index, Index]]:
    """Each kernel position, with the part of the padded tensor that it meets."""
    given = operation.attributes
    for tap in np.ndindex(*given["kernel"]):
        axes = zip(tap, given["dilations"], given["strides"], counts, strict=True)
        met = (slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes)
        yield (..., *tap), (..., *met)


def _windows(operation: Operation, values: Array, fill: int = 0) -> Iterator[tuple[Index, Array]]:
    pads = np.reshape(operation.attributes["pads"], (2, -1)).T
    padded = np.pad(values, [(0, 0), (0, 0), *pads], constant_values=fill)
    return ((tap, padded[part]) for tap, part in _taps(operation, operation.shape[2:]))


def _mix(values: Array, weights: Array, groups: int, formula: str) -> Array:
    """One kernel position's products, summed over each group's input channels."""
    grouped = values.reshape(len(values), groups, values.shape[1] // groups, -1)
    matrices = weights.reshape(groups, -1, weights.shape[1]).astype(np.int32)
    return np.einsum(formula, matrices, grouped).reshape(len(values), -1, *values.shape[2:])


def _conv(operation: Operation, values: Array) -> Array:
    weights, groups = operation.arrays["weights"], operation.attributes["groups"]
    parts = _windows(operation, values)
    return reduce(np.add, (_mix(x, weights[tap], groups, "goi,ngip->ngop") for tap, x in parts))


def _conv_transpose(operation: Operation, values: Array) -> Array:
    weights, groups = operation.arrays["weights"], operation.attributes["groups"]
    begins, ends = np.reshape(operation.attributes["pads"], (2, -1))
    sums = np.zeros((*operation.shape[:2], *(begins + operation.shape[2:] + ends)), np.int32)
    for tap, part in _taps(operation, values.shape[2:]):
        sums[part] += _mix(values, weights[tap], groups, "gio,ngip->ngop")
    return sums[:, :, *map(slice, begins, begins + operation.shape[2:])]


def _add(operation: Operation, first: Array, second: Array) -> Array:
    factors = operation.arrays["multipliers"].astype(np.int64)
    return first * factors[0] + second * factors[1]


def _resize(operation: Operation, values: Array) -> Array:
    for axis in operation.attributes["axes"]:
        picked = np.moveaxis(values, axis, -1)[..., operation.arrays[f"indices_{axis}"]]
        values = np.moveaxis((picked * operation.arrays[f"weights_{axis}"]).sum(-1), -1, axis)
    return values


def _table(operation: Operation, values: Array) -> Array:
    table, entries = operation.arrays["table"], values.astype(np.int32) - np.iinfo(values.dtype).min
    if table.ndim == 1:
        return table[entries]
    trailing = values.ndim - 1 - operation.attributes["axis"]
    return table[np.arange(len(table)).reshape(-1, *[1] * trailing), entries]


def _thresholds(operation: Operation, sums: Array) -> Array:
    thresholds, pieces, rows = (operation.arrays[key] for key in ("thresholds", "codes", "rows"))
    # With the row's number above the 32 bits of each sum, one search serves all rows.
    keys = (np.arange(len(thresholds), dtype=np.int64)[:, None] << 32) + thresholds
    passed = np.searchsorted(keys.reshape(-1), (rows.astype(np.int64) << 32) + sums, "right")
    return pieces[rows, passed - rows * thresholds.shape[1]]


def _max_pool(operation: Operation, values: Array) -> Array:
    lowest = np.iinfo(values.dtype).min
    return reduce(np.maximum, (part for _, part in _windows(operation, values, lowest)))


def _take(operation: Operation, values: Array) -> Array:
    for axis in operation.attributes["axes"]:
        values = np.take(values, operation.arrays[f"indices_{axis}"], axis)
    return values


def _pad(operation: Operation, values: Array) -> Array:
    pads = np.reshape(operation.attributes["pads"], (2, -1)).T
    return np.pad(values, pads, constant_values=operation.attributes["fill"])


# Of inputs less their zero points. The sums are then rescaled.
_SUMS: dict[str, Callable[..., Array]] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": lambda o, values: values @ o.arrays["weights"].T.astype(np.int32),
    "MatMul": lambda _, first, second: first @ second,
    "Add": _add,
    "Mul": lambda _, first, second: first * second,
    "AveragePool": lambda o, values: reduce(np.add, (part for _, part in _windows(o, values))),
    "GlobalAveragePool": lambda o, values: values.reshape(*o.shape, -1).sum(-1),
    "Resize": _resize,
    "Rescale": lambda _, values: values,
}
# Of the integers as they are.
_MOVES: dict[str, Callable[..., Array]] = {
    "Constant": lambda o: o.arrays["values"],
    "Table": _table,
    "Thresholds": _thresholds,
    "Clip": lambda o, values: np.clip(values, *o.arrays["clamp"]),
    "MaxPool": _max_pool,
    "Concat": lambda o, *parts: np.concatenate(parts, o.attributes["axis"]),
    "Reshape": lambda o, values: values.reshape(o.shape),
    "Transpose": lambda o, values: values.transpose(o.attributes["perm"]),
    "Take": _take,
    "Pad": _pad,
}
