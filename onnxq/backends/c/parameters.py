"""Weights and multipliers, in the forms that the kernels read from flash."""

import numpy as np

from onnxq.backends.integer.network import Operation
from onnxq.errors import InputError
from onnxq.graph.interface import Array

GROUP = 32  # weights that are unpacked at a time. They fill as many words as they have bits.
_LANE = 16  # bits in half a word
_HIGH_WORD = 33  # after this shift, rounding needs only the high word of a product
_LARGEST_VALUE = 256  # a result beyond it is clamped, whatever the zero point


def pack(rows: Array) -> dict[str, Array]:
    """Each row of an even number of weights, at the fewest bits that hold it.

    The low halves of a row's words are one stream of bits, with the even weights, and the high
    halves another. So a shift and a mask give a pair. See `pair_at` in templates/products.c.
    """
    largest = np.maximum(rows.max(1), ~rows.min(1))
    bits = np.maximum(np.frexp(largest.astype(np.float64))[1] + 1, 2)
    if bits.max() > _LANE:
        raise InputError(
            f"The model has weights of {bits.max()} bits, and the C kernels take up to {_LANE}. "
            "Quantize the float model with `onnxq quantize --all-integer`."
        )
    ends = np.cumsum(-(-rows.shape[1] // 2 * bits // _LANE))
    words = np.zeros(ends[-1] + bits.max(), np.uint32)  # the last rows are read in whole groups too
    for width in map(int, np.unique(bits)):
        raised = rows[bits == width].astype(np.uint16) + (2 ** (width - 1) if width < _LANE else 0)
        lanes = _streams(raised[:, 0::2], width) | _streams(raised[:, 1::2], width) << _LANE
        words[ends[bits == width, None] + np.arange(-lanes.shape[1], 0)] = lanes
    return {"weights": words, "bits": bits.astype(np.uint8)}


def _streams(values: Array, width: int) -> Array:
    """Each row's lowest bits one after another, 16 to a word."""
    digits = np.stack([(values >> bit & 1).astype(np.uint8) for bit in range(width)], -1)
    packed = np.packbits(digits.reshape(len(values), -1), 1, "little")
    even = np.pad(packed, [(0, 0), (0, packed.shape[1] % 2)])
    return even.view("<u2").astype(np.uint32)


def rescaling(operation: Operation) -> tuple[str, dict[str, Array]]:
    """The fastest function in templates/arithmetic.c that is exact, and its arrays."""
    multipliers, shifts = (operation.arrays[k].astype(np.int64) for k in ("multipliers", "shifts"))
    raised = np.maximum(_HIGH_WORD - shifts, 0)
    function = "rescale_any"
    if (multipliers < 2.0 ** (31 - raised)).all():
        # A product that lies halfway is at least half of the multiplier's odd factor.
        odd = multipliers // np.maximum(multipliers & -multipliers, 1)
        function = "rescale" if (odd > 2 * _LARGEST_VALUE + 1).all() else "rescale_with_ties"
        multipliers, shifts = multipliers << raised, shifts + raised - _HIGH_WORD
    return function, {
        "multipliers": multipliers.astype(np.int32),
        "shifts": shifts.astype(np.uint8),
    }
