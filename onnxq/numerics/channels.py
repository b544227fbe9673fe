"""Statistics of a tensor, channel by channel."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from scipy.special import fdtri

from onnxq.numerics import Array

_ROUNDINGS = 16  # a channel that moves by fewer units in its type's last place is constant
# Under this power, or this share of the median channel's, a channel is dead.
_DEAD, _DEAD_SHARE = 1e-24, 1e-14


@dataclass(frozen=True)
class Channels:
    low: Array
    high: Array
    variance: Array
    count: int  # values seen per channel
    # The largest magnitude in half of the samples. The rest show how far unseen ones go.
    early_absmax: Array

    @property
    def absmax(self) -> Array:
        return (-self.low).clip(min=self.high)


@dataclass(frozen=True)
class Statistics:
    """Of the float model, by layer name."""

    inputs: Mapping[str, Channels]
    outputs: Mapping[str, Channels]
    samples: int
    # Only where there is no data: the input channels' means, as far as the model states them.
    means: Mapping[str, Array] = field(default_factory=dict)


def summarize(value: Array, axis: int) -> Array:
    """Rows: lowest, highest, sum, sum of squares, count."""
    axis %= value.ndim
    split = value.reshape(-1, value.shape[axis], math.prod(value.shape[axis + 1 :]))
    with np.errstate(all="ignore"):
        sums = [np.einsum("acb->c", split), np.einsum("acb,acb->c", split, split)]
    count = np.full(split.shape[1], split.size // split.shape[1])
    return np.array([split.min((0, 2)), split.max((0, 2)), *sums, count], np.float64)


def merge_summaries(summaries: list[Array]) -> Channels:
    low, high, total, squares, count = np.stack(summaries, axis=1)
    seen = int(count[:, 0].sum())
    with np.errstate(all="ignore"):
        variance = np.maximum(squares.sum(0) / seen - (total.sum(0) / seen) ** 2, 0)
    early = np.maximum(-low, high)[: (len(summaries) + 1) // 2].max(0)
    return Channels(low.min(0), high.max(0), variance, seen, early)


@dataclass
class ChannelMoments:
    """How much an output's channels vary, from rows of [positions, channels] as batches go by."""

    count: int = 0
    _origin: Array = field(default_factory=lambda: np.zeros(0))  # near the mean, for precision
    _sums: Array = field(default_factory=lambda: np.zeros((4, 1)))  # of the first four powers
    _changes: Array = field(default_factory=lambda: np.zeros(1))  # squared, from row to row
    _batches: int = 0
    _in_unit_range: Array = field(default_factory=lambda: np.ones(1, bool))
    _resolution: float = 0.0

    def add(self, rows: Array) -> None:
        if not self.count:
            self._origin = rows.mean(0, dtype=np.float64)
            self._resolution = _ROUNDINGS * float(np.finfo(rows.dtype).eps)
        moved = rows - self._origin
        squared = moved * moved
        powers = [np.einsum("pc,pc->c", squared, other) for other in (moved, squared)]
        self._sums = self._sums + np.stack([moved.sum(0), squared.sum(0), *powers])
        self._in_unit_range = self._in_unit_range & (rows.min(0) >= 0) & (rows.max(0) <= 1)
        changes = np.diff(moved, axis=0)
        self._changes = self._changes + np.einsum("pc,pc->c", changes, changes)
        self.count, self._batches = self.count + len(rows), self._batches + 1

    def signal(self, scores: bool) -> tuple[Array, Array]:
        """Each channel's variance, and by how many times chance may understate the weakest one.

        A channel that is constant counts with its square, and a dead one with infinity. With
        `scores`, those that lie from 0 to 1 are in one unit, and none counts as under their mean.
        """
        m1, m2, m3, m4 = self._sums / self.count
        variance, square = np.maximum(m2 - m1**2, 0), (self._origin + m1) ** 2
        with np.errstate(all="ignore"):
            kurtosis = (m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4) / variance**2
            # Rows that are like their neighbours count as fewer, and so do the rows of a channel
            # that is seldom open.
            novelty = np.minimum(self._changes / variance / 2, self.count - self._batches)
            freedom = (self._batches + novelty) * np.minimum(2 / np.maximum(kurtosis - 1, 1), 1) - 1
            # The median of the largest among so many F-distributed ratios.
            chance = fdtri(self.count, freedom, 0.5 ** (1 / len(variance)))
        chance = np.maximum(np.nan_to_num(chance, nan=np.inf, posinf=np.inf), 1)
        constant = variance <= self._resolution**2 * square
        variance[constant] = square[constant]
        chance[constant] = 1 if self._batches > 1 else np.inf  # one row may stand repeated
        if scores and (alike := self._in_unit_range).any():
            variance[alike] = np.maximum(variance[alike], variance[alike].mean())
        least = max(_DEAD, _DEAD_SHARE * np.quantile(variance, 0.5, method="lower"))
        return np.where(variance > least, variance, np.inf), chance
