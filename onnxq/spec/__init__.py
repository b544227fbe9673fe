"""The types that the stages exchange: quantizers, targets, plans, placements and encodings."""

FLOAT_WIDTH = 32
