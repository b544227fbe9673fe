"""Fitting one layer to samples: its weights, its bias, and the error that earlier layers left."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxq.numerics import TUNING, Array
from onnxq.numerics.gptq import (
    Block,
    Hessian,
    Hessians,
    column_blocks,
    column_spans,
    damping_for,
    is_wide,
    round_rows,
    round_rows_best,
)
from onnxq.numerics.weights import WeightQParams, WeightRules, choose_weight_qparams


@dataclass(frozen=True)
class LossHessian:
    """Of a training loss in a layer's columns, by diagonal blocks, and up to a factor."""

    blocks: Sequence[tuple[Block, Array]]
    trust: float  # its share beside the inputs' Hessian, which needs far fewer samples

    def joined(self, inputs: Array, independent: float) -> Hessians:
        hessians = []
        for block, moments in self.blocks:
            own = block.of(inputs)
            mixed = self.trust * _unit_trace(moments) + (1 - self.trust) * _unit_trace(own.mT @ own)
            hessians.append((block, Hessian.damped(mixed, damping_for(own.shape[-1], independent))))
        return hessians


def _unit_trace(moments: Array) -> Array:
    traces = np.einsum("gii->g", moments)[:, None, None]
    return np.asarray(moments / np.where(traces > 0, traces, 1))


@dataclass(frozen=True)
class LayerSamples:
    """What a layer reads in the quantized model, and what it gives in the float one."""

    inputs: Array  # [groups, patches, columns]
    outputs: Array | None  # [groups, patches, channels]; None where the two cannot be lined up
    sample_starts: Array  # the first patch of each sample
    taps: int = 1  # the columns are each input channel at the first tap, then at the second...
    loss: LossHessian | None = None  # with it, several scales are tried too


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
    slack = TUNING.slack if correcting else 1
    qparams = choose_weight_qparams(moved, bits, rules, importance, least_scales, slack)
    if correcting and samples.loss:
        hessians = samples.loss.joined(inputs, independent)
        quantized, qparams = round_rows_best(moved, qparams, hessians, rules, least_scales)
    elif correcting:
        sweeps = 0 if rough else TUNING.sweeps
        quantized, qparams = round_rows(moved, qparams, hessians, rules, least_scales, sweeps)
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
