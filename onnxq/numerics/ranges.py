"""Choosing an activation's qparams: the range with the least squared error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from onnxq.numerics import TUNING, Array
from onnxq.numerics.qparams import QParams, QuantSpec, ScaleForm

Response = Callable[[Array], Array]  # the function that a tensor's reader applies to it

# With nothing to measure, assume values of about unit size.
_BLIND_BOUND = 4.0


@dataclass(frozen=True)
class Histogram:
    """Weighted values that stand for everything a tensor held."""

    values: Array
    weights: Array

    @classmethod
    def sampled(
        cls, tensor: Array, count: int, rng: np.random.Generator, importance: ArrayLike | None
    ) -> "Histogram":
        """About `count` of the finite values. `importance` broadcasts against the tensor."""
        indices, weights = sample_values(tensor, count, rng)
        if importance is not None:
            weights = weights * np.broadcast_to(importance, tensor.shape).flat[indices]
        values = tensor.reshape(-1)[indices]
        finite = np.isfinite(values) & np.isfinite(weights)
        return cls(values[finite], weights[finite])

    @classmethod
    def joined(cls, parts: Sequence["Histogram"], factor: float = 1.0) -> "Histogram":
        """With the weights times `factor`. A bin keeps its mean, so whole numbers stay whole."""
        values = np.concatenate([part.values for part in parts])
        weights = np.concatenate([part.weights for part in parts])
        if values.size <= TUNING.bins:
            return cls(values, weights * factor)
        values = values.astype(np.float64)
        width = np.ptp(values) / TUNING.bins or 1.0
        # Bin 0 holds the exact zeros, which any qparams represent.
        bins = np.where(values == 0, 0, 1 + (values - values.min()) // width).astype(np.intp)
        counts = np.bincount(bins)
        used = counts > 0
        means = np.bincount(bins, values)[used] / counts[used]
        return cls(means, np.bincount(bins, weights)[used] * factor)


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
    candidates: Sequence[QParams], histogram: Histogram, response: Response | None = None
) -> Array:
    """The weighted squared error after `response`, for each of some qparams of one spec."""
    scales = np.array([[qparams.scale] for qparams in candidates])
    zeros, spec = np.array([[q.zero_point] for q in candidates]), candidates[0].spec
    rounded = histogram.values / scales  # in place from here on: new arrays would cost more
    np.clip(np.rint(rounded, out=rounded), spec.lowest - zeros, spec.highest - zeros, out=rounded)
    rounded *= scales
    respond = response or (lambda values: values)
    errors = respond(rounded)
    errors -= respond(histogram.values)
    return np.einsum("qv,qv,v->q", errors, errors, histogram.weights)


def qparams_between(low: float, high: float, spec: QuantSpec, form: ScaleForm) -> QParams:
    """The smallest scale of this form whose range holds zero and both bounds."""
    return _qparams_for(np.array([[low, high]], float), spec, form)[0]


def _qparams_for(ranges: Array, spec: QuantSpec, form: ScaleForm) -> list[QParams]:
    """The same for each row of bounds."""
    low, high = ranges.T
    if spec.symmetric:
        scales, zeros = form.snap(np.maximum(-low, high) / spec.highest), np.zeros(len(low), int)
    else:
        levels = spec.highest - spec.lowest
        scales = form.snap((high - low) / levels)
        zeros = spec.lowest + np.minimum(np.rint(-low / scales), levels).astype(int)
        # With shifts for rescaling, Add and Mul round exactly only about an even zero point.
        zeros = zeros & ~1 if form.scales == "pow2" else zeros
    return [QParams(*own, spec) for own in zip(scales.tolist(), zeros.tolist(), strict=True)]


def search_qparams(
    histogram: Histogram, spec: QuantSpec, form: ScaleForm, response: Response | None = None
) -> QParams:
    """Move one bound at a time to where the error is least."""
    extremes = np.array([histogram.values.min(initial=0), histogram.values.max(initial=0)], float)
    if not extremes.any():
        return qparams_between(-_BLIND_BOUND, _BLIND_BOUND, spec, form)
    # Both bounds first shrink together: one alone may not reach the next allowed scale.
    moves = [(True, True), (True, False), (False, True), (True, False)]
    shares = np.geomspace(1, TUNING.least_range, TUNING.range_trials)  # the widest wins a tie
    bounds = extremes
    for moving in moves if extremes.all() and not spec.symmetric else moves[:1]:
        trials = np.vstack([bounds, np.where(moving, shares[:, None] * extremes, bounds)])
        candidates = _qparams_for(trials, spec, form)
        best = int(np.argmin(rounding_errors(candidates, histogram, response)))
        bounds = trials[best]
    return candidates[best]
