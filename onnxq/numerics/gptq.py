"""Error-correcting rounding in closed form (GPTQ, Frantar et al. 2022).

Columns are rounded one at a time, and each takes up the error of those before it. With
H = (I + F) D (I + F)ᵀ and F strictly upper triangular, the best value for column j is
w[j] + Σ (w[i] − q[i]) F[i, j] over i < j. That needs one Cholesky factor and no inverse. A
further sweep can then move each code to its best value given all the others, with H in place of F.
"""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from onnxq.numerics import Array
from onnxq.numerics.weights import WeightQParams, beside, snap

_BLOCK = 64
_SILENT = 1e-30
_BASE_DAMPING = 0.01
_DAMPING_PER_COLUMN = 0.1  # times columns / samples: a thin sample says little about correlations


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
        damping = _BASE_DAMPING + _DAMPING_PER_COLUMN * columns / independent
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
    rows: Array, lattice: WeightQParams, hessian: Hessian, earlier: Array | None = None
) -> Array:
    """Codes for `rows` [groups, channels, columns] that keep the layer's outputs close.

    Given the `earlier` codes, it improves on those.
    """
    order, columns = hessian.order, len(hessian.order)
    coupling = hessian.factor if earlier is None else hessian.moments

    def by_column(values: Array) -> Array:
        """[columns, groups, channels], in rounding order."""
        moved = np.moveaxis(values, -1, 0)
        whole = (columns, *moved.shape[1:])
        return moved[order] if len(moved) == columns else np.broadcast_to(moved, whole)

    wanted = np.ascontiguousarray(by_column(rows / lattice.scales))
    low, high, strides = (by_column(values) for values in (*lattice.bounds(), lattice.strides))
    codes = np.zeros_like(wanted) if earlier is None else by_column(earlier).copy()
    errors = ((wanted - codes) * (earlier is not None)).transpose(1, 0, 2).copy()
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
            if lattice.pairs and partner_turn[j] < (j if earlier is None else columns):
                bounds = beside(codes[partner_turn[j]], *bounds)
            target = wanted[j] + carried[:, offset] + recent[:, 0]
            codes[j] = snap(target, *bounds, strides[j])
            errors[:, j] = wanted[j] - codes[j]
    return np.moveaxis(codes[turn], 0, -1)
