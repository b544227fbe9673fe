"""What samples tell the rounding of block-wise weights, and a better basis for a vocabulary."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg
from scipy.special import softmax

from onnxq.numerics import TUNING, Array
from onnxq.numerics.blocks import Spans, block_order
from onnxq.numerics.equalization import smoothing_power
from onnxq.numerics.gptq import Hessian, column_spans

_TINY = 1e-30
_KEPT_TOKENS = 512  # on which the likely words are told from the rare ones
_ROWS_AT_ONCE = 2**13


@dataclass(frozen=True)
class InputMoments:
    """Of one tensor, for all the layers that read it. A wide one is taken in spans of columns."""

    spans: Spans
    # For each span, the matrix that moves rows towards the least-squares answer. That maps the
    # inputs in the quantized model to the outputs of the float one, and so cancels earlier error.
    corrections: list[Array]
    centre: Array  # the mean input where the layers have a bias to take it up, and else zeros
    float_centre: Array
    tokens: Array  # a few of the float model's inputs

    @classmethod
    def of(cls, inputs: Array, floats: Array, block_size: int, centred: bool) -> "InputMoments":
        """`inputs` and `floats` are [tokens, columns] in either model. Both are overwritten."""
        tokens = floats[:: -(-len(floats) // _KEPT_TOKENS)].copy()
        drift = np.subtract(floats, inputs, out=floats)
        centre, mean_drift = np.zeros((2, inputs.shape[1]), np.float32)
        if centred:
            weights = np.square(_token_factors(inputs))
            centre, mean_drift = (weights @ side / weights.sum() for side in (inputs, drift))
            inputs -= centre
            drift -= mean_drift
        factors = _token_factors(inputs)[:, None]
        inputs *= factors
        drift *= factors
        spans, corrections = [], []
        for span in column_spans(inputs.shape[1], TUNING.block_hessian_columns, block_size):
            own = inputs[:, span]
            count, columns = own.shape
            share = TUNING.block_damping + TUNING.damping_per_column * columns / count
            hessian = _ordered(own.T @ own / count, share, block_size)
            move = hessian.solve((drift[:, span].T @ own / count)[None])[0]
            move *= TUNING.block_correction * count / (count + columns)
            spans.append((span, hessian))
            corrections.append(move + np.eye(columns, dtype=np.float32))
        return cls(spans, corrections, centre, centre + mean_drift, tokens)

    @classmethod
    def implied_by(cls, rows: Array, block_size: int) -> "InputMoments":
        """Of a vocabulary's input, without data. It can be large only where the words are alike."""
        columns, some = rows.shape[1], rows[:: -(-len(rows) // _ROWS_AT_ONCE)]
        mean = some.mean(0, dtype=np.float64)
        moments = _power(np.cov(some.T), -1)
        # Scores may all be far from zero, since a softmax does not mind.
        common = moments @ mean / max(np.sqrt(mean @ moments @ mean), _TINY)
        moments += columns * np.outer(common, common)
        hessian = _ordered(moments.astype(np.float32), TUNING.damping, block_size)
        zeros, unmoved = np.zeros(columns, np.float32), np.eye(columns, dtype=np.float32)
        return cls([(slice(0, columns), hessian)], [unmoved], zeros, zeros, zeros[None])

    def corrected(self, rows: Array) -> Array:
        pairs = zip(self.spans, self.corrections, strict=True)
        return np.concatenate([matrix.T @ rows[:, span].T for (span, _), matrix in pairs]).T


def _token_factors(inputs: Array) -> Array:
    """A few tokens are thousands of times the size of the others, and must not speak for all."""
    energy = np.vecdot(inputs, inputs) + np.float32(_TINY)
    limit = TUNING.largest_token * np.median(energy[energy >= 1e-12 * energy.max()])
    return np.sqrt(np.minimum(limit / energy, 1))


def _ordered(moments: Array, share: float, block_size: int) -> Hessian:
    return Hessian.damped(moments[None], share, block_order(np.diag(moments), block_size))


@dataclass(frozen=True)
class Basis:
    """A change of basis for a layer's columns: its weights are the stored rows times `matrix`."""

    matrix: Array  # float16 [columns, columns]
    centre: Array | None = None  # what a product takes off its input first


def vocabulary_basis(
    rows: Array, inputs: InputMoments, bits: int, block_size: int
) -> tuple[Array, Array, Spans]:
    """A basis in which the rows round well, the rows in it, and the Hessian there.

    The words of a table share a few directions, which use up most of each block's range. The basis
    whitens the likely words, leans towards the directions in which the input is large, and then
    turns at random, so that no column stands out on either side.
    """
    ((span, hessian),), columns = inputs.spans, rows.shape[1]
    likelihood = np.sqrt(softmax(inputs.tokens @ rows.T, axis=1).mean(0))
    spread = np.zeros((columns, columns))
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        own = slice(start, start + _ROWS_AT_ONCE)
        spread += (rows[own].T * likelihood[own]) @ rows[own]
    turn = np.argsort(hessian.order)
    moments = hessian.moments[0][turn][:, turn].astype(np.float64)
    matrix = _power(spread, 0.5)
    matrix = _power(matrix @ moments @ matrix, -smoothing_power(bits)) @ matrix
    matrix = np.linalg.qr(np.random.default_rng(0).normal(size=spread.shape))[0] @ matrix
    stored = (matrix / np.sqrt(np.mean(matrix**2) * columns)).astype(np.float16)
    matrix = stored.astype(np.float64)
    inverse = scipy.linalg.inv(matrix).astype(np.float32)
    turned = _ordered((matrix @ moments @ matrix.T).astype(np.float32), 1e-4, block_size)
    return stored, (inverse.T @ rows.T).T, [(span, turned)]


def _power(symmetric: Array, exponent: float) -> Array:
    """Up to a factor. Directions that are all but empty count as small ones."""
    values, vectors = np.linalg.eigh(symmetric)
    values = np.maximum(values / max(values.mean(), _TINY), 1e-3)
    return (vectors * values**exponent) @ vectors.T
