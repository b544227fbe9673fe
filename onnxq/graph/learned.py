"""Telling learned weights from tables that must stay exact, by their values alone.

Rounding adds noise of about 1% of a row's size. To learned weights that is little. To a mask, a
grid, a list of anchors or a table of sines it is an error, which an output's SQNR may not show.
"""

import math
import weakref
from dataclasses import dataclass

import numpy as np

from onnxq.graph.interface import Array

_FEWEST_VALUES = 1024
_FEWEST_VECTORS = 4  # a recurrent layer's two rows of biases are no matrix
_SHORTEST_CHANNEL = 32  # values that share a scale
_SAMPLE_SIDE, _SHORTEST_RUN = 256, 8
_RARER_SIGN = 0.1  # the least share of the values that it has in learned weights
_MOST_LOST = 0.1  # the share of the values that 8 bits may round to zero
_ROUGHNESS = 0.25  # 1 for independent neighbours, and 0 for equal ones


@dataclass(frozen=True)
class Profile:
    """Of a tensor that is read as a matrix with `rows` rows."""

    rows: int
    by_column: bool  # a scale for each column fits it better than one for each row
    finite: bool
    learned: bool


_PROFILES: dict[int, Profile] = {}  # by the array's id, for as long as it lives


def is_bulky(values: Array, flat_too: bool = False) -> bool:
    """Whether they are worth storing small. Biases and a norm's vectors are not."""
    enough = values.size >= _FEWEST_VALUES
    return enough and (flat_too or values.size >= _FEWEST_VECTORS * max(values.shape))


def profile(values: Array) -> Profile:
    if id(values) not in _PROFILES:
        _PROFILES[id(values)] = _measure(values)
        weakref.finalize(values, _PROFILES.pop, id(values), None)
    return _PROFILES[id(values)]


def _measure(values: Array) -> Profile:
    tails = [math.prod(values.shape[axis:]) for axis in range(values.ndim)]
    width = min((n for n in tails if _SHORTEST_CHANNEL <= n < values.size), default=tails[-1])
    matrix = values.reshape(-1, width)
    peaks = [
        np.maximum(matrix.max(a, keepdims=True), -matrix.min(a, keepdims=True)) for a in (1, 0)
    ]
    if not np.isfinite(peaks[0]).all():
        return Profile(len(matrix), by_column=False, finite=False, learned=False)
    row_size, column_size = (np.log(np.maximum(p, 1e-30)).mean() for p in peaks)
    # Rows are the output channels of most weights, so they win a near tie.
    finer = len(matrix) >= _SHORTEST_CHANNEL and column_size < row_size - 0.2
    by_column = bool(finer or width < _SHORTEST_CHANNEL)
    spread = tuple(slice(None, None, -(-size // _SAMPLE_SIDE)) for size in matrix.shape)
    sample, reach = matrix[spread], np.broadcast_to(peaks[by_column], matrix.shape)[spread]
    learned = _bears_rounding(sample[sample != 0], reach[sample != 0]) and _is_rough(values)
    return Profile(len(matrix), by_column, finite=True, learned=learned)


def _bears_rounding(values: Array, peaks: Array) -> bool:
    """Masks and indices are whole, anchors and gains have one sign, and a mask dwarfs its bias."""
    if (values == np.rint(values)).all():
        return False
    centred = _RARER_SIGN < np.mean(values > 0) < 1 - _RARER_SIGN
    return bool(centred and np.mean(np.abs(values) < peaks / 254) < _MOST_LOST)


def _is_rough(values: Array) -> bool:
    """Grids and tables of sines change little from one position to the next."""
    for axis in (axis for axis, size in enumerate(values.shape) if size >= _SHORTEST_RUN):
        runs = np.moveaxis(values, axis, 0)[:_SAMPLE_SIDE]
        runs = runs.reshape(len(runs), -1)
        runs = runs[:, :: -(-runs.shape[1] // _SAMPLE_SIDE)].astype(np.float64)
        if np.mean(np.diff(runs, axis=0) ** 2) < _ROUGHNESS * 2 * np.mean(runs**2):
            return False
    return True
