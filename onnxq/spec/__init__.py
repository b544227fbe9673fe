"""The types that the stages exchange: targets, plans, placements and encodings.

They describe each quantizer by a `QuantSpec`, which is in numerics/qparams.py.
"""

from typing import Annotated

from pydantic import AfterValidator

WIDTHS = (2, 3, 4, 5, 6, 7, 8)  # the bit widths that a plan may ask for
WIDE = 16  # and one more for activations, on the targets that have such kernels
FLOAT_WIDTH = 32
BLOCK_SIZES = (16, 32, 64, 128, 256)  # those that onnxruntime has kernels for
BLOCK_SIZE_FORM = f"a power of two from {BLOCK_SIZES[0]} to {BLOCK_SIZES[-1]}, or 0 for no blocks"


def _valid_block_size(size: int) -> int:
    if size and size not in BLOCK_SIZES:
        raise ValueError(f"give {BLOCK_SIZE_FORM}")
    return size


BlockSize = Annotated[int, AfterValidator(_valid_block_size)]
