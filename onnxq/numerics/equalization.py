"""Factors that move range from a tensor's widest channels into the weights that read them.

This is cross-layer equalization (Nagel et al. 2019) and SmoothQuant (Xiao et al. 2023), with the
strength chosen by the noise that it is expected to leave.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxq.numerics import TUNING, Array

# Factors are weight^b / absmax^a, for each of these (a, b).
_STRENGTHS = [
    (0.25, 0), (0.5, 0), (0.75, 0), (1, 0), (0.25, 0.25), (0.5, 0.25), (0.75, 0.25), (0.5, 0.5),
    (0, 0.25), (0, 0.5), (0.25, 0.5),
]  # fmt: skip
_NARROWEST, _WIDEST = 2.0**-8, 2.0**24  # a channel far under the median is as good as dead


@dataclass(frozen=True)
class Reader:
    """A layer that reads the tensor. Its weights are in units of each output's own spread."""

    peaks: Array  # [groups, outputs, inputs]: the largest magnitude over the kernel
    energy: Array  # [channels]: the sum of squares of the weights that read each channel
    taps: int
    low: Array
    high: Array
    variance: Array
    input_levels: float  # infinite under float arithmetic
    weight_levels: float  # on each side of zero

    def noise(self, factors: Array) -> float:
        """Twelve times the rounding noise at the outputs, with the channels times `factors`."""
        span = (self.high * factors).max(initial=0) - (self.low * factors).min(initial=0)
        from_inputs = (span / self.input_levels) ** 2 * (self.energy / factors**2).sum()
        grouped = factors.reshape(len(self.peaks), 1, -1).astype(np.float32)
        scales = (self.peaks / grouped).max(-1) / self.weight_levels
        power = (self.variance * factors**2).reshape(len(self.peaks), -1).sum(-1)
        return float(from_inputs + self.taps * np.square(scales, dtype=np.float64).sum(-1) @ power)


@dataclass(frozen=True)
class Equalization:
    factors: Array
    noise_reduction: float  # by how many times they cut the noise
    noise: float  # without them, as a share of the outputs' power


def best_equalization(readers: Sequence[Reader], absmax: Array, doubt: float) -> Equalization:
    """The factors with the least noise.

    A narrow channel is left `doubt` times the room that it was seen to need.
    """
    weight = np.max([_relative(reader.peaks.max(1).reshape(-1)) for reader in readers], axis=0)
    absmax = _relative(np.minimum(absmax * doubt, absmax.max()))
    trials = [np.ones(len(absmax)), *(weight**b / absmax**a for a, b in _STRENGTHS)]
    noise = [sum(reader.noise(factors) for reader in readers) for factors in trials]
    best = int(np.argmin(noise))
    outputs = sum(reader.peaks[..., 0].size for reader in readers)
    noise_reduction = noise[0] / noise[best] if noise[best] else 1.0
    return Equalization(trials[best].astype(np.float32), noise_reduction, noise[0] / 12 / outputs)


def _relative(values: Array) -> Array:
    """As multiples of the median. A dead channel counts as an ordinary one."""
    alive = values > 0
    ratios = values / np.median(values[alive]) if alive.any() else values
    return np.where(alive, np.clip(ratios, _NARROWEST, _WIDEST), 1.0)


def smoothing_power(bits: float) -> float:
    """Of the ratio of an input's variance to that of its weights, by which the input shrinks.

    At 8 bits the kernel's rounding of the input weighs as much as that of the weights, and the two
    are balanced. Narrow weights have far more error, most of which GPTQ moves out of the way.
    """
    return TUNING.wide_smoothing if bits > 6 else TUNING.narrow_smoothing


def block_smoothing(variance: Array, rows: Sequence[Array], bits: float) -> tuple[Array, float]:
    """Factors for an input that block-wise `rows` read, and by how many times they cut the noise.

    A block's error follows the size of all its weights, and is felt through the largest inputs.
    """
    energy: Array = np.sum([1 / (np.vecdot(r, r) + 1e-30) @ np.square(r) for r in rows], axis=0)
    variance, energy = map(_over_median, (variance, energy))
    # A channel that is huge on a few tokens must not take over its block.
    ratio = np.clip(variance, 1 / TUNING.smoothing_limit, TUNING.smoothing_limit) / energy
    squares = ratio ** (-2 * smoothing_power(bits))
    reduction = variance.sum() * energy.sum() / ((variance @ squares) * (energy @ (1 / squares)))
    return np.sqrt(squares).astype(np.float32), float(reduction)


def _over_median(values: Array) -> Array:
    return values / (np.median(values) + 1e-30) + 1e-6
