"""The types that the stages exchange: targets, plans, placements and encodings.

They describe each quantizer by a `QuantSpec`, which is in numerics/qparams.py.
"""

WIDTHS = (2, 3, 4, 5, 6, 7, 8)  # the bit widths that a plan may ask for
WIDE = 16  # and one more for activations, on the targets that have such kernels
FLOAT_WIDTH = 32
BLOCK_SIZES = (16, 32, 64, 128, 256)  # those that onnxruntime has kernels for
