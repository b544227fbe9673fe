"""What an output holds: class scores or plain values, and along which axes its channels lie."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
from scipy.special import logsumexp

from onnxq.graph.interface import Array
from onnxq.graph.outputs import Ending

# Probabilities are divided by and their logarithm is taken, so smaller ones count as this.
LEAST_PROBABILITY = 1e-12
MASKED_LOGIT = -9000.0  # masks are written as -10000, or lower
# No trained classifier's logits lie further apart: such values are sizes, positions or prices.
_WIDEST_LOGITS = 100.0
# The deviation of the rows' means, over that within the rows. Softmax ignores the mean, so training
# gives it no reason to move: classifiers stay under 1, and under 2 on their worst four rows.
_MOST_SHARED = 3.0
_FEWEST_ROWS = 8  # to tell how the columns differ
_LIKE_SPREAD = 20.0  # the classes' deviations lie within this factor; a table's units do not
# A trained classifier's winner is this many times further from the mean than its loser.
_STANDING_OUT, _FEWEST_TO_STAND_OUT = 1.5, 16


class OutputKind(Enum):
    LOGITS = auto()
    PROBABILITIES = auto()
    OTHER = auto()


@dataclass(frozen=True)
class OutputSpec:
    kind: OutputKind = OutputKind.OTHER  # classes only where something shows that they are
    axes: tuple[int, ...] = ()  # of the channels or classes, from the end; none for one channel
    scores: bool = False  # its channels that lie from 0 to 1 are in one unit
    may_be_classes: bool = False  # enough to report a top choice, though not to rely on it

    @property
    def is_classes(self) -> bool:
        return self.kind is not OutputKind.OTHER

    def rows(self, values: Array) -> Array:
        """[positions, channels]."""
        moved = self._padded(values).transpose(self._order(values))
        return moved.reshape(-1, math.prod(moved.shape[moved.ndim - len(self.axes) :]))

    def from_rows(self, rows: Array, like: Array) -> Array:
        order = self._order(like)
        moved = rows.reshape([self._padded(like).shape[axis] for axis in order])
        return moved.transpose(np.argsort(order)).reshape(like.shape)

    def _padded(self, values: Array) -> Array:
        """A Squeeze takes the first axis from a batch of one."""
        return values.reshape((1,) * (-min(self.axes, default=0) - values.ndim) + values.shape)

    def _order(self, values: Array) -> list[int]:
        rank = self._padded(values).ndim
        last = [rank + axis for axis in self.axes]
        return [axis for axis in range(rank) if axis not in last] + last


def output_spec(ending: Ending, batches: Sequence[Array], told: str = "auto") -> OutputSpec:
    """From the graph and some of the float model's batches. `told` is the user's word on it."""
    batches = [batch for batch in batches if batch.size]
    if not batches or batches[0].dtype.kind != "f":
        return OutputSpec()
    wide = _steady_axes(batches)
    plain = OutputSpec(OutputKind.OTHER, _channel_axes(ending, batches[0], wide), ending.squashed)
    if told == "values":
        return plain
    for axis in sorted(wide, key=lambda axis: axis not in plain.axes):
        rows = _rows(OutputSpec(axes=(axis,)), batches)
        if _are_probabilities(rows):
            return OutputSpec(OutputKind.PROBABILITIES, (axis,), may_be_classes=True)
        if rows.max() <= 1e-3 and np.allclose(logsumexp(rows, -1), 0, atol=2e-3):
            return OutputSpec(OutputKind.LOGITS, (axis,), may_be_classes=True)
    rank = batches[0].ndim
    picked = None if ending.picked_from is None else ending.picked_from % max(rank, 1) - rank
    axes = (picked,) if picked in wide and picked is not None else plain.axes[-1:]
    if told == "classes":
        axes = axes or tuple(wide[-1:])
    logits = OutputSpec(OutputKind.LOGITS, axes, may_be_classes=True)
    if not axes or told == "classes" or picked in wide:
        return logits if axes else plain
    rows = _rows(logits, batches)
    if len(plain.axes) > 1 or not _compete(rows):
        return plain
    named = any("logit" in name.lower() for name in ending.names)
    shown = named or (ending.linear and axes == (-1,) and _winners_stand_out(rows))
    return logits if shown else replace(plain, may_be_classes=len(wide) == 1)


def output_kind(*batches: Array) -> OutputKind:
    """What an output's values alone look like, with classes along the last axis.

    Only [samples, classes] counts as logits: token features and images have more axes.
    """
    if not all(b.dtype.kind == "f" and b.ndim > 1 and b.shape[-1] > 1 and b.size for b in batches):
        return OutputKind.OTHER
    if all(map(_are_probabilities, batches)):
        return OutputKind.PROBABILITIES
    classes = batches[0].shape[-1]
    if any(b.shape[-1] != classes or b.size != len(b) * classes for b in batches):
        return OutputKind.OTHER
    rows = np.concatenate([b.reshape(-1, classes) for b in batches], dtype=np.float64)
    return OutputKind.LOGITS if _are_logits(rows) else OutputKind.OTHER


def _steady_axes(batches: Sequence[Array]) -> list[int]:
    """From the end: those after the first that are longer than 1, and the same in every batch."""
    first = max(batches, key=np.ndim)
    return [
        axis
        for axis in range(min(1 - first.ndim, -1), 0)
        if all(b.ndim >= -axis and b.shape[axis] == first.shape[axis] > 1 for b in batches)
    ]


def _channel_axes(ending: Ending, values: Array, wide: list[int]) -> tuple[int, ...]:
    """Those that the last layers' channels became. Positions, as of pixels, are no channels."""
    widths = {width for width, _ in ending.widths}
    own = {(width, axis if axis < 0 else axis - values.ndim) for width, axis in ending.widths}
    exact = [axis for axis in wide if (values.shape[axis], axis) in own]
    if matching := exact or [axis for axis in wide if values.shape[axis] in widths]:
        return (matching[-1],)
    if values.ndim < 2 or (widths == {1} and not ending.joined):
        return ()
    for start in range(len(wide)):
        if math.prod(values.shape[axis] for axis in wide[start:]) in widths:
            return tuple(wide[start:])
    if values.ndim > 3 and values.shape[1] == 1 and not ending.joined:
        return ()
    return (min(wide, key=lambda axis: values.shape[axis]),) if wide else ()


def _rows(spec: OutputSpec, batches: Sequence[Array]) -> Array:
    return np.concatenate([spec.rows(batch) for batch in batches])


def _compete(rows: Array) -> bool:
    """Whether the columns are in one unit, and more than one of them ever wins."""
    if len(rows) < _FEWEST_ROWS:
        return True
    histograms = rows[:, (rows > MASKED_LOGIT).all(0)].std(0)
    low, high = (
        np.quantile(histograms, [0.02, 0.98], method="nearest") if histograms.size else (1, 1)
    )
    return bool(high <= _LIKE_SPREAD * low and np.ptp(rows.argmax(1)) > 0)


def _winners_stand_out(rows: Array) -> bool:
    if min(rows.shape[1], 2 * len(rows)) < _FEWEST_TO_STAND_OUT or not _are_logits(rows):
        return False
    centred = rows - rows.mean(0)
    centred -= centred.mean(1, keepdims=True)
    return bool(np.median(centred.max(1) + _STANDING_OUT * centred.min(1)) > 0)


def _are_probabilities(values: Array) -> bool:
    return values.min() >= 0 and np.allclose(values.sum(axis=-1, dtype=np.float64), 1, atol=1e-3)


def _are_logits(rows: Array) -> bool:
    if not np.isfinite(rows).all():
        return False
    scores = rows.min() >= 0 and rows.max() <= 1
    embeddings = np.allclose(np.linalg.norm(rows, axis=1), 1, atol=1e-3)
    wide = np.ptp(rows, axis=1).max() > _WIDEST_LOGITS
    move_together = rows.mean(axis=1).var() > _MOST_SHARED**2 * rows.var(axis=1).mean()
    return not (scores or embeddings or wide or move_together)
