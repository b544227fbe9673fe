"""The grid of an activation."""

from dataclasses import dataclass

import numpy as np

from onnxq.numerics import Array


@dataclass(frozen=True)
class Grid:
    """The values (code − zero_point) × step, for every code of `bits` bits."""

    step: float
    zero_point: int = 0
    bits: int = 8
    signed: bool = False

    @property
    def lowest(self) -> int:
        return -(2 ** (self.bits - 1)) if self.signed else 0

    @property
    def highest(self) -> int:
        return self.lowest + 2**self.bits - 1

    @property
    def dtype(self) -> type[np.int8] | type[np.uint8]:
        return np.int8 if self.signed else np.uint8

    def encode(self, values: Array) -> Array:
        """Round half to even and saturate, as QuantizeLinear does."""
        codes = np.rint(values / np.float32(self.step)) + self.zero_point
        return np.clip(codes, self.lowest, self.highest).astype(self.dtype)

    def decode(self, codes: Array) -> Array:
        values = np.subtract(codes, self.zero_point, dtype=np.float32)
        values *= np.float32(self.step)
        return values
