"""Block-wise weights: a scale and a zero point for each run of columns in each channel.

Weights are rows of shape [channels, columns]. A quantized weight is counted from its block's zero
point, so that it stands for itself times the scale.

Blocks are rounded in turn, and each takes up the error of those before it. A block is rounded at
several scales, and each channel keeps the one that really left it the least error. A scale that is
chosen before GPTQ has moved the weights cannot know that.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg

from onnxq.numerics import TUNING, Array
from onnxq.numerics.gptq import Hessian, round_correcting
from onnxq.numerics.qparams import SMALLEST_SCALE, QuantSpec, ScaleForm
from onnxq.numerics.weights import WeightQParams

_MULTIPLIER_BITS = 8  # the most in the M of a block's scale, which is stored as one byte
_ROOM = 1.25  # for a channel's scales to grow as GPTQ moves its weights
_TRIED_AT_ONCE = 2**13  # channels times scales: so many roundings of a block stay in the cache

Spans = list[tuple[slice, Hessian]]  # runs of whole blocks that cover the columns


def block_spec(bits: int, block_size: int) -> QuantSpec:
    """At 8 bits, a zero point would cost more than it gains."""
    return QuantSpec(bits, bits == 8, bits == 8, "block", block_size)


@dataclass(frozen=True)
class BlockQParams:
    scales: Array  # float32 [channels, blocks]
    zero_points: Array  # int8, of the same shape
    spec: QuantSpec

    def spread(self, by_block: Array, columns: int) -> Array:
        """One value for each block, repeated for each of its weights."""
        return np.repeat(by_block, self.spec.block_size or columns, axis=-1)[..., :columns]


def channel_exponents(scales: Array, bits: int = _MULTIPLIER_BITS) -> Array:
    """For each channel, the e with which its largest scale is M × 2^e for an M of `bits` bits."""
    return np.frexp(scales.max(-1, keepdims=True))[1] - bits


def block_order(variance: Array, size: int) -> Array:
    """The columns block by block, largest variance first, both of the blocks and within each."""
    blocks = np.arange(len(variance)) // size
    means = np.bincount(blocks, variance) / np.bincount(blocks)
    return np.lexsort((-variance, blocks, -means[blocks]))


def round_blocks(
    rows: Array, spec: QuantSpec, form: ScaleForm, spans: Spans | None = None
) -> tuple[Array, BlockQParams]:
    """The quantized rows as int8. Each span's Hessian is in the order of `block_order`.

    Without Hessians, each weight is rounded to the nearest value.
    """
    size, shrinks = spec.block_size or rows.shape[1], _shrinks(spec, thorough=spans is not None)
    steps = _steps(spans, size) if spans else _plain_steps(rows.shape[1], size)
    quantized = np.empty(rows.shape[::-1], np.int8)
    scales, zeros = (np.empty((len(steps), len(rows)), kind) for kind in (np.float32, np.int8))
    order = np.concatenate([step.columns for step in steps])
    for start in range(0, len(rows), count := _TRIED_AT_ONCE // len(shrinks)):
        own = slice(start, start + count)
        weights = np.ascontiguousarray(rows[own].T)  # a row for each column, for long loops
        grid, errors, done = _Grid.of(weights, spec, form), weights[order], 0
        for step in steps:
            block = wanted = errors[done : done + len(step.columns)]
            if step.carry is not None:
                wanted = block + step.carry @ errors[done - step.carry.shape[1] : done]
            index = step.columns[0] // size
            values, scale, zeros[index, own] = _round_block(wanted, grid, shrinks, step.hessian)
            quantized[step.columns, own], scales[index, own] = values, scale
            block -= values * scale
            done += len(block)
    return quantized.T, BlockQParams(scales.T, zeros.T, spec)


@dataclass(frozen=True)
class _Step:
    """The rounding of one block."""

    columns: Array  # in their order
    hessian: Hessian | None = None  # of those alone, given that later blocks make up for them
    carry: Array | None = None  # how they best take up the errors of the columns just before


def _plain_steps(columns: int, size: int) -> list[_Step]:
    return [_Step(np.arange(at, min(at + size, columns))) for at in range(0, columns, size)]


def _steps(spans: Spans, size: int) -> list[_Step]:
    steps = []
    for span, hessian in spans:
        starts = np.flatnonzero(np.diff(hessian.order // size, prepend=-1))
        for start, stop in zip(starts, [*starts[1:], len(hessian.order)], strict=True):
            above, own = np.split(hessian.factor[0, :stop, start:stop], [start])
            carry = scipy.linalg.solve_triangular(own, above.T, trans="T") if start else None
            alone = Hessian(np.arange(len(own)), (own @ own.T)[None], own[None])
            steps.append(_Step(span.start + hessian.order[start:stop], alone, carry))
    return steps


def _shrinks(spec: QuantSpec, thorough: bool) -> Array:
    """The shares of a block's whole range to try. Fewer bits call for more clipping."""
    if spec.symmetric:
        return np.ones(1, np.float32)
    count, reach = TUNING.block_scales if thorough else TUNING.quick_block_scales, 2**spec.bits + 2
    return np.linspace(1 + min(1.5 / reach, 0.1), 1 - 3 / reach, count, dtype=np.float32)


@dataclass(frozen=True)
class _Grid:
    """The scales that some channels' blocks may have. Fixed ones share a channel's exponent."""

    spec: QuantSpec
    form: ScaleForm
    units: Array | None  # 2^e, for each channel

    @classmethod
    def of(cls, weights: Array, spec: QuantSpec, form: ScaleForm) -> "_Grid":
        if form.scales != "fixed":
            return cls(spec, form, None)
        form = replace(form, bits=min(form.bits, _MULTIPLIER_BITS))
        widest = np.maximum(_ROOM * _whole_range(weights, spec)[0], SMALLEST_SCALE)
        exponents = channel_exponents(widest[:, None], form.bits)[:, 0]
        return cls(spec, form, np.ldexp(np.float32(1), exponents))

    def snap(self, scales: Array) -> Array:
        if self.units is None:
            return self.form.snap(scales)
        return np.clip(np.ceil(scales / self.units), 1, 2**self.form.bits - 1) * self.units


def _whole_range(weights: Array, spec: QuantSpec) -> tuple[Array, Array]:
    """For each channel: the scale at which no weight is clipped, and the middle of the range."""
    low, high = weights.min(0, initial=0), weights.max(0, initial=0)
    if spec.symmetric:
        return np.maximum(high, -low) / spec.highest, np.zeros_like(low)
    return (high - low) / spec.highest, (high + low) / 2


def _round_block(
    wanted: Array, grid: _Grid, shrinks: Array, hessian: Hessian | None
) -> tuple[Array, Array, Array]:
    """The values of a block [columns, channels], and each channel's scale and zero point."""
    spec, (whole, middle) = grid.spec, _whole_range(wanted, grid.spec)
    scales = grid.snap(shrinks[:, None] * whole)
    zeros = shifts = np.zeros_like(scales)
    if not spec.symmetric:
        zeros = np.clip(np.rint(spec.highest / 2 - middle / scales), 0, spec.highest)
        shifts = 2 ** (spec.bits - 1) - zeros
    # As one layer with a copy of each channel for each scale.
    tried = WeightQParams.shifted(scales.reshape(1, -1, 1), spec.bits, shifts.reshape(1, -1, 1))
    copies = np.tile(wanted, len(shrinks))
    rows = copies.T[None]
    values = (round_correcting(rows, tried, hessian) if hessian else tried.nearest(rows))[0].T
    if len(shrinks) == 1:
        return values, scales[0], zeros[0]
    copies -= values * scales.reshape(-1)
    errors = hessian.factor[0].T @ copies if hessian else copies
    losses = np.einsum("ij,ij->j", errors, errors).reshape(scales.shape)
    best = losses.argmin(0) * len(whole) + np.arange(len(whole))
    return values.take(best, axis=1), scales.take(best), zeros.take(best)
