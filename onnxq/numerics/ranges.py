"""Choosing an activation's grid: the range with the least squared error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxq.numerics import Array
from onnxq.numerics.qparams import QParams, QuantSpec, ScaleForm

Response = Callable[[Array], Array]  # the function that a tensor's reader applies to it

_BINS = 2048
_VALUES_PER_TENSOR = 2**16
# Bounds to try, as shares of the observed one. The widest comes first, and wins a tie.
_SHARES = np.geomspace(1, 0.02, 64)
# With nothing to measure, assume values of about unit size.
_BLIND_BOUND = 4.0


@dataclass(frozen=True)
class Histogram:
    """Weighted values that stand for everything a tensor held."""

    values: Array
    weights: Array

    @classmethod
    def joined(cls, parts: Sequence["Histogram"]) -> "Histogram":
        return cls(
            *(
                np.concatenate(side)
                for side in zip(*((p.values, p.weights) for p in parts), strict=True)
            )
        )

    def condensed(self) -> "Histogram":
        """One value per histogram bin. It is the bin's mean, so that whole numbers stay whole."""
        if self.values.size <= _BINS:
            return self
        values = self.values.astype(np.float64)
        width = np.ptp(values) / _BINS or 1.0
        # Bin 0 holds the exact zeros, which every grid represents.
        bins = np.where(values == 0, 0, 1 + (values - values.min()) // width).astype(np.intp)
        counts = np.bincount(bins)
        used = counts > 0
        means = np.bincount(bins, values)[used] / counts[used]
        return Histogram(means, np.bincount(bins, self.weights)[used])


def batch_quota(batches: int) -> int:
    """How many of a tensor's values to sample from each batch."""
    return max(_VALUES_PER_TENSOR // batches, 256)


def sample_values(values: Array, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """About `count` flat indices, and how many values each stands for.

    The clip is decided by the rarest values, so the tails are sampled apart and the extremes kept.
    """
    flat = values.reshape(-1)
    if flat.size <= count:
        return np.arange(flat.size), np.ones(flat.size, np.float32)
    share = max(count // 4, 1)
    drawn = rng.integers(flat.size, size=2 * share)
    picked = flat[drawn]
    ranked = np.sort(picked)
    low, high = ranked[share // 128], ranked[-1 - share // 128]
    bulk = drawn[(picked >= low) & (picked <= high)]
    tails = np.flatnonzero((flat < low) | (flat > high))
    strata = [(bulk, flat.size - tails.size)]
    if tails.size > 2 * share:
        order = np.argpartition(-np.abs(flat[tails] - (low + high) / 2), share)
        rest, tails = tails[order[share:]], tails[order[:share]]
        strata.append((rng.choice(rest, share), rest.size))
    strata.append((tails, tails.size))
    stands_for = [np.full(i.size, total / max(i.size, 1), np.float32) for i, total in strata]
    return np.concatenate([indices for indices, _ in strata]), np.concatenate(stands_for)


def rounding_errors(
    activations: Sequence[QParams], spread: Histogram, response: Response | None = None
) -> Array:
    """The weighted squared error that each grid causes, after `response`."""
    step, zero = np.array([(qparams.scale, qparams.zero_point) for qparams in activations]).T[
        ..., None
    ]
    codes = np.clip(
        np.rint(spread.values / step),
        activations[0].spec.lowest - zero,
        activations[0].spec.highest - zero,
    )
    respond = response or (lambda values: values)
    return np.square(respond(step * codes) - respond(spread.values)) @ spread.weights


def best_of(
    activations: Sequence[QParams], spread: Histogram, response: Response | None = None
) -> QParams:
    return activations[int(np.argmin(rounding_errors(activations, spread, response)))]


def qparams_between(low: float, high: float, spec: QuantSpec, form: ScaleForm) -> QParams:
    """The smallest scale of this form whose range holds zero and both bounds."""
    if spec.symmetric:
        return QParams(float(form.snap(max(-low, high) / spec.highest)), 0, spec)
    levels = spec.highest - spec.lowest
    scale = float(form.snap((high - low) / levels))
    zero_point = spec.lowest + min(round(-low / scale), levels)
    # With shifts for rescaling, Add and Mul round exactly only about an even zero point.
    return QParams(scale, zero_point & ~1 if form.scales == "pow2" else zero_point, spec)


def search_qparams(
    spread: Histogram, spec: QuantSpec, form: ScaleForm, response: Response | None = None
) -> QParams:
    """Move one bound at a time to where the error is least."""
    extremes = np.array([spread.values.min(initial=0), spread.values.max(initial=0)], np.float64)
    if not extremes.any():
        return qparams_between(-_BLIND_BOUND, _BLIND_BOUND, spec, form)
    # Both bounds first shrink together: one alone may not reach the next allowed step.
    moves = [(True, True), (True, False), (False, True), (True, False)]
    bounds = extremes
    for moving in moves if extremes.all() and not spec.symmetric else moves[:1]:
        trials = np.where(moving, _SHARES[:, None] * extremes, bounds)
        trials = np.vstack([bounds, trials])
        activations = [qparams_between(low, high, spec, form) for low, high in trials]
        best = int(np.argmin(rounding_errors(activations, spread, response)))
        bounds = trials[best]
    return activations[best]
