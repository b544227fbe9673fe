"""GPTQ (Frantar et al. 2022): rounding a layer's weights so that its outputs change least.

Columns are rounded one at a time, and each takes up the error of those before it. With
H = (I + F) D (I + F)ᵀ and F strictly upper triangular, the best value for column j is
w[j] + Σ (w[i] − q[i]) F[i, j] over i < j. That needs one Cholesky factor and no inverse. A
further sweep can then move each weight to its best value given the others, with H in place of F.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.linalg
from threadpoolctl import ThreadpoolController

from onnxq.numerics import TUNING, Array
from onnxq.numerics.weights import (
    WeightQParams,
    WeightRules,
    beside,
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
        return cls.damped(moments, damping_for(columns, independent))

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

    @cached_property
    def pull(self) -> Array:
        """P (H + P)⁻¹ for a diagonal P: how far rows follow a target that attracts them by P."""
        turn = np.argsort(self.order)
        moments = self.moments.take(turn, axis=1).take(turn, axis=2)
        diagonal = np.einsum("gii->gi", moments)
        penalty = np.float32(TUNING.bounding_penalty) * diagonal
        diagonal += penalty
        return np.asarray(penalty[..., None] * np.linalg.inv(moments))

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


def damping_for(columns: int, independent: float) -> float:
    return TUNING.damping + TUNING.damping_per_column * columns / independent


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

    def qparams(self, whole: WeightQParams) -> WeightQParams:
        if whole.bits.shape[-1] == 1:
            return whole
        return replace(whole, bits=self.of(whole.bits), strides=self.of(whole.strides))

    def _view(self, values: Array) -> Array:
        return values.reshape(*values.shape[:-1], self.taps, -1)[..., self.channels]


Hessians = list[tuple[Block, Hessian]]


def round_rows(
    rows: Array,
    qparams: WeightQParams,
    hessians: Hessians,
    rules: WeightRules,
    least_scales: Array | float,
    sweeps: int = TUNING.sweeps,
) -> tuple[Array, WeightQParams]:
    """GPTQ by blocks. Narrow weights and their scales are then fitted to each other in turn."""

    def sweep(rows: Array, qparams: WeightQParams, earlier: Array | None) -> Array:
        quantized = np.empty_like(rows)
        for block, hessian in hessians:
            start = None if earlier is None else block.of(earlier)
            own = block.qparams(qparams)
            block.fill(quantized, round_correcting(block.of(rows), own, hessian, start))
        return quantized

    def product(left: Array, right: Array) -> Array:
        return tie(np.vecdot(left, right)[..., None], rules.tied, np.add)

    def rescaled(qparams: WeightQParams, top: Array, bottom: Array) -> WeightQParams:
        ratio = np.divide(top, bottom, out=np.ones_like(top), where=bottom > 0)
        wanted = np.maximum(qparams.scales * np.clip(ratio, 0.7, 1.4), least_scales)
        scales = rules.form.snap_layer(tie(wanted, rules.tied, np.maximum))
        return replace(qparams, scales=scales) if rules.form.fine else qparams

    if qparams.bits.min() == rules.spec.storage_bits:
        return sweep(rows, qparams, None), qparams
    quantized = sweep(_within_bounds(rows, qparams, hessians), qparams, None)
    aim = _through(hessians, rows)
    for _ in range(sweeps):
        values = quantized * qparams.scales
        squares = product(_through(hessians, values), values)
        qparams = rescaled(qparams, product(aim, values), squares)
        quantized = sweep(rows, qparams, quantized)
    # The least error shrinks every channel a little, and that adds up through the network.
    values = quantized * qparams.scales
    return quantized, rescaled(qparams, product(aim, rows), product(aim, values))


def round_rows_best(
    rows: Array,
    qparams: WeightQParams,
    hessians: Hessians,
    rules: WeightRules,
    least_scales: Array | float,
) -> tuple[Array, WeightQParams]:
    """`round_rows` from several multiples of the scales. Each channel keeps its best."""
    narrow = qparams.bits.max(-1, keepdims=True) < rules.spec.storage_bits
    best, scales, least = np.zeros_like(rows), qparams.scales, np.full_like(qparams.scales, np.inf)
    for factor in TUNING.scale_trials if narrow.any() and rules.form.fine else (1.0,):
        wanted = np.maximum(qparams.scales * np.where(narrow, factor, 1), least_scales)
        wanted = rules.form.snap_layer(tie(wanted, rules.tied, np.maximum))
        trial = replace(qparams, scales=wanted.astype(np.float32))
        quantized, trial = round_rows(rows, trial, hessians, rules, least_scales)
        change = quantized * trial.scales - rows
        errors = tie(np.vecdot(_through(hessians, change), change)[..., None], rules.tied, np.add)
        best = np.where(errors < least, quantized, best)
        scales, least = np.where(errors < least, trial.scales, scales), np.fmin(errors, least)
    return best, replace(qparams, scales=rules.form.snap_layer(scales))


def _within_bounds(rows: Array, qparams: WeightQParams, hessians: Hessians) -> Array:
    """The rows that keep the outputs best, of those that hardly need clipping. This is ADMM.

    GPTQ passes a clipped weight's excess only to the columns after it, which may be full too.
    """
    moved = np.empty_like(rows)
    for block, hessian in hessians:
        own, wanted, pull = block.qparams(qparams), block.of(rows), hessian.pull
        (low, high), margin = own.bounds(), TUNING.bounding_margin * own.strides
        low, high = (low - margin) * own.scales, (high + margin) * own.scales
        inside, excess = np.clip(wanted, low, high), np.zeros_like(wanted)
        for _ in range(TUNING.bounding_steps):
            excess += wanted + (inside - excess - wanted) @ pull
            inside = np.clip(excess, low, high)
            excess -= inside
        block.fill(moved, inside)
    return moved


def _through(hessians: Hessians, left: Array) -> Array:
    """left × H."""
    made = np.empty_like(left)
    for block, hessian in hessians:
        block.fill(made, hessian.apply(block.of(left)))
    return made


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
