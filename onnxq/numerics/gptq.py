"""GPTQ (Frantar et al. 2022): rounding a layer's weights so that its outputs change least.

Columns are rounded one at a time, and each takes up the error of those before it. With
H = (I + F) D (I + F)ᵀ and F strictly upper triangular, the best value for column j is
w[j] + Σ (w[i] − q[i]) F[i, j] over i < j. That needs one Cholesky factor and no inverse. A
further sweep can then move each weight to its best value given the others, with H in place of F.

`fit_rows` is the entry. It also corrects the bias, and the error that earlier layers left.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg
from threadpoolctl import ThreadpoolController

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
_LAPACK_WORK_FOR_THREADS = 1e10
BLAS = ThreadpoolController()


@dataclass(frozen=True)
class Hessian:
    """The damped second moments H = XᵀX / n of a layer's inputs, factored."""

    order: Array  # the columns, largest variance first
    moments: Array  # [groups, columns, columns]: H, in that order
    factor: Array  # upper triangular R with H = R Rᵀ
    damping: Array | float = 0.0  # [groups, 1, columns]: what the diagonal gained

    @classmethod
    def of(cls, inputs: Array, independent: float) -> "Hessian":
        """From centred inputs [groups, samples, columns], worth `independent` separate samples."""
        _, samples, columns = inputs.shape
        moments = inputs.mT @ inputs
        moments /= samples
        return cls.damped(
            moments, TUNING.damping + TUNING.damping_per_column * columns / independent
        )

    @classmethod
    def damped(cls, moments: Array, share: float, order: Array | None = None) -> "Hessian":
        """Adds about this `share` to the diagonal of `moments`, in place."""
        variance = np.einsum("gii->gi", moments).copy()
        typical = variance.mean(-1, keepdims=True)
        typical = np.where(typical > _SILENT, typical, np.float32(1))
        if order is None:
            order = np.argsort(-(variance / typical).sum(0), kind="stable")
        damping = share * (variance + typical) / 2
        np.einsum("gii->gi", moments)[...] += damping
        moments = moments.take(order[::-1], axis=1).take(order[::-1], axis=2)[:, ::-1, ::-1]
        return cls(order, moments, _upper_factor(moments), damping[:, None])

    def apply(self, rows: Array) -> Array:
        """rows × H."""
        backwards = self.order[::-1]
        product = rows.take(backwards, axis=-1) @ self.moments[:, ::-1, ::-1]
        return product.take(np.argsort(backwards), axis=-1)

    def solve(self, right: Array) -> Array:
        """right × H⁻¹, for `right` of shape [groups, channels, columns]."""
        backwards = self.order[::-1]
        lower, sides = self.factor[:, ::-1, ::-1], right.take(backwards, axis=-1).mT
        if len(lower) == 1:
            with _lapack_threads(right.size * len(backwards)):
                solved = scipy.linalg.cho_solve(
                    (lower[0], True), sides[0], overwrite_b=True, check_finite=False
                )
        else:
            solved = np.linalg.solve(self.moments[:, ::-1, ::-1], sides)
        return solved.mT.take(np.argsort(backwards), axis=-1).reshape(right.shape)


def _upper_factor(moments: Array) -> Array:
    """The lower factor of the reversed matrix, reversed again, is the upper one."""
    backwards = moments[:, ::-1, ::-1]
    if len(moments) > 1:
        return np.linalg.cholesky(backwards)[:, ::-1, ::-1]
    # numpy would copy one large matrix twice, and work in float64.
    with _lapack_threads(moments.shape[-1] ** 3 / 6):
        lower = scipy.linalg.cholesky(backwards[0].T, lower=True, check_finite=False)
    return lower[None, ::-1, ::-1]


def _lapack_threads(products: float) -> AbstractContextManager[object]:
    """scipy brings a BLAS of its own, whose threads and numpy's would spin in each other's way."""
    return nullcontext() if products > _LAPACK_WORK_FOR_THREADS else BLAS.limit(limits=1)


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
    errors = np.zeros_like(np.moveaxis(wanted, 0, 1), order="C")
    if earlier is not None:
        errors[...] = np.moveaxis(wanted - quantized, 0, 1)
    turn = np.argsort(order)
    partner_turn = np.append(turn, columns)[order ^ 1].tolist()  # an odd last column has none

    for start in range(0, columns, _BLOCK):
        block = slice(start, min(start + _BLOCK, columns))
        known = block.stop if earlier is None else columns
        pivots = np.einsum("gii->gi", coupling[:, block, block])
        feedback = np.divide(coupling[:, :known, block].mT, pivots[..., None], order="C")
        inside = np.tril(feedback[..., block])
        feedback[..., block] -= inside
        # Until its turn a column holds its target so far, which the unit diagonal picks up.
        errors[:, block] = feedback @ errors[:, :known] + np.moveaxis(wanted[block], 0, 1)
        for count, j in enumerate(range(block.start, block.stop), 1):
            target = (inside[:, count - 1 : count, :count] @ errors[:, start : j + 1])[:, 0]
            bounds = low[j], high[j]
            if qparams.pairs and partner_turn[j] < (j if earlier is None else columns):
                bounds = beside(quantized[partner_turn[j]], *bounds)
            quantized[j] = chosen = snap(target, *bounds, strides[j])
            np.subtract(wanted[j], chosen, out=errors[:, j])
    return np.moveaxis(quantized[turn], 0, -1)


def round_kernels(rows: Array, qparams: WeightQParams, kernel: tuple[int, ...]) -> Array:
    """Without samples. Neighbouring inputs are alike, so errors can cancel within each kernel."""
    groups, channels, _ = rows.shape
    places = np.array(list(np.ndindex(kernel)))
    distances = np.abs(places[:, None] - places).sum(-1)
    moments = TUNING.neighbour_correlation ** distances[None].astype(np.float32)
    hessian = Hessian(np.arange(len(places)), moments, _upper_factor(moments))
    kernels = rows.reshape(groups * channels, len(places), -1).mT
    scales, bits = (
        np.repeat(a.reshape(1, -1, 1), kernels.shape[1], 1) for a in (qparams.scales, qparams.bits)
    )
    each = replace(qparams, scales=scales, bits=bits)
    rounded = round_correcting(kernels.reshape(1, -1, len(places)), each, hessian)
    return rounded.reshape(kernels.shape).mT.reshape(rows.shape)


@dataclass(frozen=True)
class Block:
    """Some of a layer's columns: a span of the input channels, at each tap."""

    taps: int
    channels: slice

    def of(self, values: Array) -> Array:
        return self._view(values).reshape(*values.shape[:-1], -1)

    def fill(self, values: Array, own: Array) -> None:
        self._view(values)[...] = own.reshape(*own.shape[:-1], self.taps, -1)

    def _view(self, values: Array) -> Array:
        return values.reshape(*values.shape[:-1], self.taps, -1)[..., self.channels]


@dataclass(frozen=True)
class LayerSamples:
    """What a layer reads in the quantized model, and what it gives in the float one."""

    inputs: Array  # [groups, patches, columns]
    outputs: Array | None  # [groups, patches, channels]; None where the two cannot be lined up
    sample_starts: Array  # the first patch of each sample
    taps: int = 1  # the columns are each input channel at the first tap, then at the second...


def fit_rows(
    rows: Array,
    bias: Array,
    bits: Array,
    rules: WeightRules,
    samples: LayerSamples,
    least_scales: Array | float = 0.0,
    correcting: bool = True,
    rough: bool = False,
) -> tuple[Array, WeightQParams, Array]:
    """The quantized rows, their qparams, and the corrected bias. Centres `samples.inputs`.

    A `rough` fit, which is enough to compare widths, cuts a wide Hessian finer and makes one sweep.
    """
    inputs, starts = samples.inputs, samples.sample_starts
    sizes, means = group_means(inputs, starts)
    centre = trusted_mean(sizes, means)
    inputs -= centre  # before multiplying: float32 cancellation would make H indefinite
    independent = min(inputs.shape[1], len(starts) * TUNING.patches_per_sample)
    coarse = rough or bits.min() == rules.spec.storage_bits
    widest = TUNING.coarse_hessian_columns if coarse else TUNING.hessian_columns
    pairs = rules.limits_pairs(bits)
    blocks = column_blocks(rows.shape[-1], samples.taps, widest, pairs) if correcting else []
    hessians = [(block, Hessian.of(block.of(inputs), independent)) for block in blocks]
    moved = rows
    if samples.outputs is not None:
        residuals = group_means(samples.outputs, starts)[1] - means @ rows.mT - bias.mT
        bias = bias + trusted_mean(sizes, residuals).mT
        if correcting:
            outputs = samples.outputs - (centre @ rows.mT + bias.mT)
            if is_wide(rows.shape[-1]):
                moved = _remixed(rows, inputs, outputs, independent)
            else:
                moved = _towards_outputs(rows, inputs, outputs, hessians[0][1], independent)

    power = np.einsum("gpc,gpc->gc", inputs, inputs)[:, None]
    importance = power + power.mean(-1, keepdims=True) * (0.01 + 4 / independent)
    qparams = choose_weight_qparams(
        moved, bits, rules, importance, least_scales, TUNING.slack if correcting else 1
    )
    if correcting:
        sweeps = 0 if rough else TUNING.sweeps
        quantized, qparams = _round(moved, qparams, hessians, rules, least_scales, sweeps)
    else:
        quantized = qparams.nearest(moved)
    return quantized, qparams, bias + (rows - quantized * qparams.scales) @ centre.mT


def _towards_outputs(
    rows: Array, inputs: Array, outputs: Array, hessian: Hessian, independent: float
) -> Array:
    """The rows, moved part of the way to the least-squares answer, which is damped towards them."""
    best = hessian.solve(outputs.mT @ inputs / inputs.shape[1] + rows * hessian.damping)
    return rows + TUNING.correction * independent / (independent + rows.shape[-1]) * (best - rows)


def _remixed(rows: Array, inputs: Array, outputs: Array, independent: float) -> Array:
    """The same among the mixtures of the rows, for a layer that is too wide for one Hessian.

    Those hold nearly all of the gain, and have far fewer unknowns.
    """
    moved = np.empty_like(rows)
    for span in column_spans(rows.shape[1], TUNING.hessian_columns):
        own, made = rows[:, span], inputs @ rows[:, span].mT
        unmixed, hessian = np.eye(own.shape[1], dtype=np.float32), Hessian.of(made, independent)
        mixing = _towards_outputs(unmixed, made, outputs[..., span], hessian, independent)
        moved[:, span] = mixing @ own
    return moved


def _round(
    rows: Array,
    qparams: WeightQParams,
    hessians: list[tuple[Block, Hessian]],
    rules: WeightRules,
    least_scales: Array | float,
    sweeps: int,
) -> tuple[Array, WeightQParams]:
    """Narrow weights and their scales are then fitted to each other in turn."""

    def sweep(qparams: WeightQParams, earlier: Array | None) -> Array:
        quantized = np.empty_like(rows)
        for block, hessian in hessians:
            start = None if earlier is None else block.of(earlier)
            own = qparams
            if qparams.bits.shape[-1] > 1:
                own = replace(own, bits=block.of(own.bits), strides=block.of(own.strides))
            block.fill(quantized, round_correcting(block.of(rows), own, hessian, start))
        return quantized

    def through(left: Array) -> Array:
        """left × H."""
        made = np.empty_like(left)
        for block, hessian in hessians:
            block.fill(made, hessian.apply(block.of(left)))
        return made

    def product(left: Array, right: Array) -> Array:
        return tie(np.vecdot(left, right)[..., None], rules.tied, np.add)

    def rescaled(qparams: WeightQParams, top: Array, bottom: Array) -> WeightQParams:
        ratio = np.divide(top, bottom, out=np.ones_like(top), where=bottom > 0)
        wanted = np.maximum(qparams.scales * np.clip(ratio, 0.7, 1.4), least_scales)
        scales = rules.form.snap_layer(tie(wanted, rules.tied, np.maximum))
        return replace(qparams, scales=scales) if rules.form.fine else qparams

    quantized = sweep(qparams, None)
    if qparams.bits.min() == rules.spec.storage_bits:
        return quantized, qparams
    aim = through(rows)
    for _ in range(sweeps):
        values = quantized * qparams.scales
        qparams = rescaled(qparams, product(aim, values), product(through(values), values))
        quantized = sweep(qparams, quantized)
    # The least error shrinks every channel a little, and that adds up through the network.
    values = quantized * qparams.scales
    return quantized, rescaled(qparams, product(aim, rows), product(aim, values))


def group_means(values: Array, sample_starts: Array) -> tuple[Array, Array]:
    """The patches in each of a few groups of samples, and their means along the patches' axis."""
    starts = sample_starts[:: -(-len(sample_starts) // TUNING.mean_groups)]
    sizes = np.diff(starts, append=values.shape[1])
    parts = zip(starts, sizes, strict=True)
    means = [np.full((1, n), 1 / n, np.float32) @ values[:, s : s + n] for s, n in parts]
    return sizes, np.concatenate(means, axis=1)


def trusted_mean(sizes: Array, means: Array) -> Array:
    """The mean of the groups, shrunk by as much of it as chance explains (James and Stein)."""
    if len(sizes) < 2:
        return np.zeros_like(means[:, :1])
    mean = (sizes / sizes.sum()).astype(np.float32)[None, None] @ means
    chance = means.var(1, ddof=1, keepdims=True) / len(sizes)
    # Each column in units of its own spread, or the widest would decide for all.
    explained = np.square(mean) / (np.square(mean) + chance + np.finfo(np.float32).tiny)
    pooled = max(1 - (1 - explained).sum() / max(explained.sum(), 1e-30), 0.0)
    own = np.maximum(1 - 4 * chance / (np.square(mean) + np.finfo(np.float32).tiny), 0)
    return (mean * np.maximum(own, pooled)).astype(np.float32)


def is_wide(columns: int) -> bool:
    """Whether a layer has too many for one Hessian."""
    return columns > TUNING.hessian_columns


def column_blocks(columns: int, taps: int, widest: int, pairs: bool) -> list[Block]:
    """The diagonal blocks of a wide Hessian. One channel's taps are most alike, and share one."""
    if not is_wide(columns):
        return [Block(1, slice(None))]
    taps = 1 if pairs and columns // taps % 2 else taps  # or pairs would straddle the taps
    each = max(widest // taps & ~1, 2)
    return [Block(taps, span) for span in column_spans(columns // taps, each)]


def column_spans(columns: int, widest: int, multiple: int = 2) -> Iterator[slice]:
    """Of equal width. They split no pair, nor any such `multiple`."""
    count = -(-columns // widest)
    width = -(-columns // (multiple * count)) * multiple
    return (slice(start, start + width) for start in range(0, columns, width))
