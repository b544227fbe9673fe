"""GPTQ (Frantar et al. 2022): rounding a layer's weights so that its outputs change least.

Columns are rounded one at a time, and each takes up the error of those before it. With
H = (I + F) D (I + F)ᵀ and F strictly upper triangular, the best value for column j is
w[j] + Σ (w[i] − q[i]) F[i, j] over i < j. That needs one Cholesky factor and no inverse. A
further sweep can then move each weight to its best value given the others, with H in place of F.

`fit_rows` is the entry. It also corrects the bias, and the error that earlier layers left.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg

from onnxq.numerics import TUNING, Array
from onnxq.numerics.weights import (
    WeightQParams,
    WeightRules,
    beside,
    choose_weight_qparams,
    snap,
    tie,
)

_BLOCK = 64  # columns whose errors are passed on in one matrix product
_SILENT = 1e-30


@dataclass(frozen=True)
class Hessian:
    """The damped second moments H = XᵀX / n of a layer's inputs, factored."""

    order: Array  # the columns, largest variance first
    moments: Array  # [groups, columns, columns]: H, in that order
    factor: Array  # upper triangular R with H = R Rᵀ

    @classmethod
    def of(cls, inputs: Array, independent: float) -> "Hessian":
        """From centred inputs [groups, samples, columns], worth `independent` separate samples."""
        _, samples, columns = inputs.shape
        moments = inputs.mT @ inputs
        moments /= samples
        variance = np.einsum("gii->gi", moments).copy()
        typical = variance.mean(-1, keepdims=True)
        typical = np.where(typical > _SILENT, typical, np.float32(1))
        order = np.argsort(-(variance / typical).sum(0), kind="stable")
        damping = TUNING.damping + TUNING.damping_per_column * columns / independent
        np.einsum("gii->gi", moments)[...] += damping * (variance + typical) / 2
        moments = moments[:, order].take(order, axis=2)
        # The lower factor of the reversed matrix, reversed again, is the upper one.
        return cls(order, moments, _cholesky(moments[:, ::-1, ::-1].copy())[:, ::-1, ::-1])

    def apply(self, rows: Array) -> Array:
        """rows × H."""
        return (rows[..., self.order] @ self.moments)[..., np.argsort(self.order)]

    def solve(self, right: Array) -> Array:
        """right × H⁻¹, for `right` of shape [groups, channels, columns]."""
        backwards = self.order[::-1]
        lower, sides = self.factor[:, ::-1, ::-1], right[..., backwards].mT
        if len(lower) == 1:
            solved = scipy.linalg.cho_solve((lower[0].T, False), sides[0], check_finite=False)[None]
        else:
            solved = np.linalg.solve(self.moments[:, ::-1, ::-1], sides)
        return solved.mT[..., np.argsort(backwards)]


def _cholesky(moments: Array) -> Array:
    if len(moments) > 1:
        return np.linalg.cholesky(moments)
    # numpy would copy one large matrix twice, and work in float64.
    return scipy.linalg.cholesky(moments[0].T, overwrite_a=True, check_finite=False).T[None]


def round_correcting(
    rows: Array, qparams: WeightQParams, hessian: Hessian, earlier: Array | None = None
) -> Array:
    """Quantized values for `rows` [groups, channels, columns] that keep the layer's outputs close.

    Given `earlier` ones, it improves on those.
    """
    order, columns = hessian.order, len(hessian.order)
    coupling = hessian.factor if earlier is None else hessian.moments

    def by_column(values: Array) -> Array:
        """[columns, groups, channels], in rounding order."""
        moved = np.moveaxis(values, -1, 0)
        whole = (columns, *moved.shape[1:])
        return moved[order] if len(moved) == columns else np.broadcast_to(moved, whole)

    wanted = np.ascontiguousarray(by_column(rows / qparams.scales))
    low, high, strides = (by_column(values) for values in (*qparams.bounds(), qparams.strides))
    quantized = np.zeros_like(wanted) if earlier is None else by_column(earlier).copy()
    errors = ((wanted - quantized) * (earlier is not None)).transpose(1, 0, 2).copy()
    turn = np.argsort(order)
    partner_turn = np.append(turn, columns)[order ^ 1]  # an odd last column has no partner

    for start in range(0, columns, _BLOCK):
        block = slice(start, min(start + _BLOCK, columns))
        known = block.stop if earlier is None else columns
        pivots = np.einsum("gii->gi", coupling[:, block, block])
        feedback = np.ascontiguousarray((coupling[:, :known, block] / pivots[:, None]).mT)
        inside = feedback[..., block] * (1 - np.eye(pivots.shape[1], dtype=np.float32))
        feedback[..., block] = 0
        carried = feedback @ errors[:, :known]
        for offset, j in enumerate(range(block.start, block.stop)):
            recent = inside[:, offset, None] @ errors[:, block]
            bounds = low[j], high[j]
            if qparams.pairs and partner_turn[j] < (j if earlier is None else columns):
                bounds = beside(quantized[partner_turn[j]], *bounds)
            target = wanted[j] + carried[:, offset] + recent[:, 0]
            quantized[j] = snap(target, *bounds, strides[j])
            errors[:, j] = wanted[j] - quantized[j]
    return np.moveaxis(quantized[turn], 0, -1)


def round_kernels(rows: Array, qparams: WeightQParams, kernel: tuple[int, ...]) -> Array:
    """Without samples. Neighbouring inputs are alike, so errors can cancel within each kernel."""
    groups, channels, _ = rows.shape
    places = np.array(list(np.ndindex(kernel)))
    distances = np.abs(places[:, None] - places).sum(-1)
    moments = TUNING.neighbour_correlation ** distances[None].astype(np.float32)
    hessian = Hessian(np.arange(len(places)), moments, _cholesky(moments.copy())[:, ::-1, ::-1])
    kernels = rows.reshape(groups * channels, len(places), -1).mT
    scales, bits = (
        np.repeat(a.reshape(1, -1, 1), kernels.shape[1], 1) for a in (qparams.scales, qparams.bits)
    )
    each = replace(qparams, scales=scales, bits=bits)
    rounded = round_correcting(kernels.reshape(1, -1, len(places)), each, hessian)
    return rounded.reshape(kernels.shape).mT.reshape(rows.shape)


@dataclass(frozen=True)
class LayerSamples:
    """What a layer reads in the quantized model, and what it gives in the float one."""

    inputs: Array  # [groups, patches, columns]
    outputs: Array | None  # [groups, patches, channels]; None where the two cannot be lined up
    sample_starts: Array  # the first patch of each sample


def fit_rows(
    rows: Array,
    bias: Array,
    bits: Array,
    rules: WeightRules,
    samples: LayerSamples,
    least_scales: Array | float = 0.0,
    correcting: bool = True,
) -> tuple[Array, WeightQParams, Array]:
    """The quantized rows, their qparams, and the corrected bias. Centres `samples.inputs`."""
    inputs, starts = samples.inputs, samples.sample_starts
    residual = None
    if samples.outputs is not None:
        residual = samples.outputs - inputs @ rows.mT - bias.mT
        drift = trusted_mean(residual, starts)
        residual -= drift
        bias = bias + drift.mT
    # Centred before multiplying: float32 cancellation would make H indefinite.
    centre = trusted_mean(inputs, starts)
    inputs -= centre
    independent = min(inputs.shape[1], len(starts) * TUNING.patches_per_sample)

    moved, hessians = rows, []
    if correcting:
        moved = rows.copy()
        for block in _blocks(rows.shape[-1]):
            hessians.append((block, Hessian.of(inputs[..., block], independent)))
            if residual is not None:
                pull = residual.mT @ inputs[..., block] / inputs.shape[1]
                trust = TUNING.correction * independent / (independent + rows.shape[-1])
                move = trust * hessians[-1][1].solve(pull)
                moved[..., block] += move
                residual -= inputs[..., block] @ move.mT

    power = np.einsum("gpc,gpc->gc", inputs, inputs)[:, None]
    importance = power + power.mean(-1, keepdims=True) * (0.01 + 4 / independent)
    qparams = choose_weight_qparams(
        moved, bits, rules, importance, least_scales, TUNING.slack if correcting else 1
    )
    if correcting:
        quantized, qparams = _round(moved, qparams, hessians, rules, least_scales)
    else:
        quantized = qparams.nearest(moved)
    return quantized, qparams, bias + (rows - quantized * qparams.scales) @ centre.mT


def _round(
    rows: Array,
    qparams: WeightQParams,
    hessians: list[tuple[slice, Hessian]],
    rules: WeightRules,
    least_scales: Array | float,
) -> tuple[Array, WeightQParams]:
    """Narrow weights and their scales are then fitted to each other in turn."""

    def sweep(qparams: WeightQParams, earlier: Array | None) -> Array:
        parts = []
        for block, hessian in hessians:
            start = None if earlier is None else earlier[..., block]
            own = qparams
            if qparams.bits.shape[-1] > 1:
                own = replace(own, bits=own.bits[..., block], strides=own.strides[..., block])
            parts.append(round_correcting(rows[..., block], own, hessian, start))
        return np.concatenate(parts, axis=-1)

    def product(left: Array, right: Array) -> Array:
        """left × H × rightᵀ, for each channel."""
        parts = [np.vecdot(h.apply(left[..., b]), right[..., b]) for b, h in hessians]
        return tie(np.sum(parts, axis=0)[..., None], rules.tied, np.add)

    def rescaled(qparams: WeightQParams, top: Array, bottom: Array) -> WeightQParams:
        ratio = np.divide(top, bottom, out=np.ones_like(top), where=bottom > 0)
        wanted = np.maximum(qparams.scales * np.clip(ratio, 0.7, 1.4), least_scales)
        scales = rules.form.snap_layer(tie(wanted, rules.tied, np.maximum))
        return replace(qparams, scales=scales) if rules.form.fine else qparams

    quantized = sweep(qparams, None)
    if qparams.bits.min() == rules.spec.storage_bits:
        return quantized, qparams
    for _ in range(TUNING.sweeps):
        values = quantized * qparams.scales
        qparams = rescaled(qparams, product(values, rows), product(values, values))
        quantized = sweep(qparams, quantized)
    # The least error shrinks every channel a little, and that adds up through the network.
    values = quantized * qparams.scales
    return quantized, rescaled(qparams, product(rows, rows), product(rows, values))


def trusted_mean(values: Array, sample_starts: Array) -> Array:
    """The mean over patches, shrunk by as much of it as chance explains (James and Stein)."""
    sample_starts = sample_starts[:: -(-len(sample_starts) // TUNING.mean_groups)]
    samples = len(sample_starts)
    if samples < 2:
        return np.zeros_like(values[:, :1])
    sizes = np.diff(sample_starts, append=values.shape[1])
    means = np.stack(
        [values[:, s : s + n].mean(1) for s, n in zip(sample_starts, sizes, strict=True)], 1
    )
    mean = (sizes / sizes.sum()).astype(np.float32)[None, None] @ means
    chance = means.var(1, ddof=1, keepdims=True) / samples
    # Each column in units of its own spread, or the widest would decide for all.
    explained = np.square(mean) / (np.square(mean) + chance + np.finfo(np.float32).tiny)
    pooled = max(1 - (1 - explained).sum() / max(explained.sum(), 1e-30), 0.0)
    own = np.maximum(1 - 4 * chance / (np.square(mean) + np.finfo(np.float32).tiny), 0)
    return (mean * np.maximum(own, pooled)).astype(np.float32)


def _blocks(columns: int) -> Iterator[slice]:
    count = -(-columns // TUNING.hessian_columns)
    width = -(-columns // (2 * count)) * 2  # even, so that no pair is split
    return (slice(start, start + width) for start in range(0, columns, width))
