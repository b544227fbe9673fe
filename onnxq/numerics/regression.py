"""Fitting one layer's codes and bias, so that its quantized inputs give the float outputs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnxq.numerics import Array
from onnxq.numerics.gptq import Hessian, round_correcting
from onnxq.numerics.weights import WeightQParams, WeightRules, choose_weight_qparams, tie

# How far the weights move towards the least-squares answer, which cancels earlier layers' error.
_CORRECTION = 0.7
_SLACK = 1.15  # corrections spread the weights, so they need more room than nearest rounding does
_SWEEPS = 2
_MEAN_GROUPS = 32  # samples are pooled into this many, to see how much a mean varies
_WIDEST_BLOCK = 4608  # columns; a wider H is cut into diagonal blocks
_PATCHES_PER_SAMPLE = 64  # patches of one sample are alike: more of them add little


@dataclass(frozen=True)
class LayerSamples:
    """What a layer reads in the quantized model, and what it gives in the float one."""

    inputs: Array  # [groups, patches, columns]
    outputs: Array | None  # [groups, patches, channels]; None where the two cannot be lined up
    sample_starts: Array  # the first patch of each sample


@dataclass(frozen=True)
class FittedRows:
    codes: Array  # [groups, channels, columns]
    lattice: WeightQParams
    bias: Array  # [groups, channels, 1], real-valued


def fit_rows(
    rows: Array,
    bias: Array,
    bits: Array,
    rules: WeightRules,
    evidence: LayerSamples,
    least_scales: Array | float = 0.0,
    correcting: bool = True,
) -> FittedRows:
    """Round `rows` and correct `bias`. Centres `evidence.inputs` in place."""
    inputs, starts = evidence.inputs, evidence.sample_starts
    residual = None
    if evidence.outputs is not None:
        residual = evidence.outputs - inputs @ rows.mT - bias.mT
        drift = trusted_mean(residual, starts)
        residual -= drift
        bias = bias + drift.mT
    # Centred before multiplying: float32 cancellation would make H indefinite.
    centre = trusted_mean(inputs, starts)
    inputs -= centre
    independent = min(inputs.shape[1], len(starts) * _PATCHES_PER_SAMPLE)

    moved, hessians = rows, []
    if correcting:
        moved = rows.copy()
        for block in _blocks(rows.shape[-1]):
            hessians.append((block, Hessian.of(inputs[..., block], independent)))
            if residual is not None:
                pull = residual.mT @ inputs[..., block] / inputs.shape[1]
                trust = _CORRECTION * independent / (independent + rows.shape[-1])
                move = trust * hessians[-1][1].solve(pull)
                moved[..., block] += move
                residual -= inputs[..., block] @ move.mT

    power = np.einsum("gpc,gpc->gc", inputs, inputs)[:, None]
    importance = power + power.mean(-1, keepdims=True) * (0.01 + 4 / independent)
    lattice = choose_weight_qparams(
        moved, bits, rules, importance, least_scales, _SLACK if correcting else 1
    )
    if correcting:
        codes, lattice = _round(moved, lattice, hessians, rules, least_scales)
    else:
        codes = lattice.nearest(moved)
    return FittedRows(codes, lattice, bias + (rows - codes * lattice.scales) @ centre.mT)


def _round(
    rows: Array,
    lattice: WeightQParams,
    hessians: list[tuple[slice, Hessian]],
    rules: WeightRules,
    least_scales: Array | float,
) -> tuple[Array, WeightQParams]:
    """Under 8 bits, the steps and the codes are then fitted to each other in turn."""

    def sweep(lattice: WeightQParams, earlier: Array | None) -> Array:
        parts = [
            round_correcting(
                rows[..., b], _cut(lattice, b), c, None if earlier is None else earlier[..., b]
            )
            for b, c in hessians
        ]
        return np.concatenate(parts, axis=-1)

    def product(left: Array, right: Array) -> Array:
        """left × H × rightᵀ, for each channel."""
        parts = [np.vecdot(c.apply(left[..., b]), right[..., b]) for b, c in hessians]
        return tie(np.sum(parts, axis=0)[..., None], rules.tied, np.add)

    def rescaled(lattice: WeightQParams, top: Array, bottom: Array) -> WeightQParams:
        ratio = np.divide(top, bottom, out=np.ones_like(top), where=bottom > 0)
        wanted = np.maximum(lattice.scales * np.clip(ratio, 0.7, 1.4), least_scales)
        steps = rules.form.snap_layer(tie(wanted, rules.tied, np.maximum))
        return replace(lattice, scales=steps) if rules.form.fine else lattice

    codes = sweep(lattice, None)
    if lattice.bits.min() == rules.spec.storage_bits:
        return codes, lattice
    for _ in range(_SWEEPS):
        values = codes * lattice.scales
        lattice = rescaled(lattice, product(values, rows), product(values, values))
        codes = sweep(lattice, codes)
    # The least error shrinks every channel a little, and that adds up through the network.
    return codes, rescaled(lattice, product(rows, rows), product(rows, codes * lattice.scales))


def trusted_mean(values: Array, sample_starts: Array) -> Array:
    """The mean over patches, shrunk by as much of it as chance explains (James and Stein)."""
    sample_starts = sample_starts[:: -(-len(sample_starts) // _MEAN_GROUPS)]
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
    evidence = np.square(mean) / (np.square(mean) + chance + np.finfo(np.float32).tiny)
    pooled = max(1 - (1 - evidence).sum() / max(evidence.sum(), 1e-30), 0.0)
    own = np.maximum(1 - 4 * chance / (np.square(mean) + np.finfo(np.float32).tiny), 0)
    return (mean * np.maximum(own, pooled)).astype(np.float32)


def _blocks(columns: int) -> Iterator[slice]:
    count = -(-columns // _WIDEST_BLOCK)
    width = -(-columns // (2 * count)) * 2  # even, so that no pair is split
    return (slice(start, start + width) for start in range(0, columns, width))


def _cut(lattice: WeightQParams, block: slice) -> WeightQParams:
    bits, strides = (
        a[..., block] if a.shape[-1] > 1 else a for a in (lattice.bits, lattice.strides)
    )
    return replace(lattice, bits=bits, strides=strides)
