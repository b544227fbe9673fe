"""Block-wise weights: a scale and a zero point for each run of columns in each channel.

Weights are rows of shape [channels, columns]. A quantized weight is counted from its block's zero
point, so that it stands for itself times the scale.
"""

from dataclasses import dataclass, replace

import numpy as np

from onnxq.numerics import Array
from onnxq.numerics.qparams import SMALLEST_SCALE, QuantSpec, ScaleForm

MULTIPLIER_BITS = 8  # the most in the M of a block's scale, which is stored as one byte


def block_spec(bits: int, block_size: int) -> QuantSpec:
    """At 8 bits, a zero point would cost more than it gains."""
    return QuantSpec(bits, bits == 8, bits == 8, "block", block_size)


@dataclass(frozen=True)
class BlockQParams:
    scales: Array  # float32 [channels, blocks]
    zero_points: Array  # the same
    spec: QuantSpec

    def spread(self, by_block: Array, columns: int) -> Array:
        """One value for each block, repeated for each of its weights."""
        return np.repeat(by_block, self.spec.block_size or columns, axis=-1)[..., :columns]

    def nearest(self, rows: Array) -> Array:
        scales, zeros = (self.spread(a, rows.shape[-1]) for a in (self.scales, self.zero_points))
        return np.clip(np.rint(rows / scales), self.spec.lowest - zeros, self.spec.highest - zeros)


def channel_exponents(scales: Array, bits: int = MULTIPLIER_BITS) -> Array:
    """For each channel, the e with which its largest scale is M × 2^e for an M of `bits` bits."""
    return np.frexp(scales.max(-1, keepdims=True))[1] - bits


def snap_blocks(scales: Array, form: ScaleForm) -> Array:
    """The nearest scales of the form. Fixed ones share one exponent in each channel."""
    scales = np.maximum(scales, np.float32(SMALLEST_SCALE))
    if form.scales != "fixed":
        return form.snap(scales, np.rint)
    bits = min(form.bits, MULTIPLIER_BITS)
    unit = np.ldexp(np.float32(1), channel_exponents(scales, bits))
    return np.clip(np.rint(scales / unit), 1, 2**bits - 1) * unit


def choose_block_qparams(rows: Array, spec: QuantSpec, form: ScaleForm) -> BlockQParams:
    size = spec.block_size or rows.shape[-1]
    blocks = np.pad(rows, ((0, 0), (0, -rows.shape[-1] % size))).reshape(len(rows), -1, size)
    low, high = blocks.min(-1, initial=0), blocks.max(-1, initial=0)
    wanted = (
        np.maximum(high, -low) / spec.highest if spec.symmetric else (high - low) / spec.highest
    )
    found = BlockQParams(snap_blocks(wanted, form), np.zeros_like(low), spec)
    if spec.symmetric:
        return found
    return replace(found, zero_points=np.clip(np.rint(-low / found.scales), 0, spec.highest))
