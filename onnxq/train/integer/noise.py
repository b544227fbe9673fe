"""Rounding noise as a hash of the seed and the step counter, so that a run can be repeated."""

import math

import numpy as np

from onnxq.train.integer.tensors import Shape, Tensor, largest_divisor

_PRIME = 2**31 - 1  # the product of two residues fits int64
_MULTIPLIER = 1_583_458_089
_LONGEST_ROW = 4096
_SHORTEST_RUN = 32  # values; broadcasting over fewer is slow


class Noise:
    def __init__(self, seed: Tensor, counter: Tensor) -> None:
        self._key = _mixed(_mixed(seed % _PRIME) + counter % _PRIME)
        self._draws = 0
        self.scalar = _mixed(self._key)  # enough where a rounding error is far below one code

    def _draw(self, count: Tensor | int) -> Tensor:
        """`count` fresh numbers, uniform below 2^31 − 1."""
        self._draws += 1
        end = count.reshape() if isinstance(count, Tensor) else np.int64(count)
        places = self._key.graph.op("Range", np.int64, np.int64(0), end, np.int64(1))
        return _mixed(places + (self._key + _MULTIPLIER * self._draws % _PRIME))

    def round(
        self, values: Tensor, shape: Shape, batch: Tensor, unit: Tensor, offset: int
    ) -> Tensor:
        """floor(values / unit + offset + u) with u uniform in [0, 1): right on average.

        `values` are `batch` samples of int32 in `shape`, and `unit` is a power of two. The offset
        must lift every value above zero. The result has the values' order, in another shape.
        """
        # A map's channels share their noise. A weight's gradient sums within one channel, and an
        # input's sums over channels with weights of either sign, so neither adds the errors up.
        shared = len(shape) > 2 and math.prod(shape[1:]) >= _SHORTEST_RUN
        channels = shape[0] if shared else 1
        size = math.prod(shape) // channels
        # The xor of a number for the row and one for the column is uniform, and independent between
        # any three places. It costs one pass, where a hash for each value would cost ten.
        width = largest_divisor(size, min(8 * math.isqrt(size), _LONGEST_ROW))
        rows = self._draw(batch * (size // width)) % unit + unit * offset
        noise = rows.to(np.int32).reshape(-1, 1) ^ self._draw(width) % unit
        return (values.reshape(-1, channels, size) + noise.reshape(-1, 1, size)) // unit


def _mixed(values: Tensor) -> Tensor:
    """A hash of numbers below 2^32. The xor keeps it from being linear."""
    values = values * _MULTIPLIER % _PRIME
    return (values ^ values // 2**15) * _MULTIPLIER % _PRIME
