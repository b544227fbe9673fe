"""What a quantizer is (`QuantSpec`), the form of its scale, and its scale and zero point."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from onnxq.numerics import Array

Scales = Literal["fixed", "pow2", "float"]
Rounding = Callable[[Array], Array]

# The product of two scales is a bias's scale, and must stay a normal float32.
SMALLEST_SCALE = 2.0**-60
_LEAST_SHARED_M = 4  # rounding up a smaller one would cost its channel much of its precision
_FINEST_SHARE = 2.0**-32


@dataclass(frozen=True)
class QuantSpec:
    """Describes a quantizer, whatever its scale. The default is a uint8 activation."""

    bits: int = 8
    signed: bool = False
    symmetric: bool = False  # the zero point is 0
    granularity: Literal["tensor", "row", "channel", "block"] = "tensor"  # what shares a scale
    block_size: int | None = None  # values in a block
    dynamic: bool = False  # the runtime works the scale out on every run

    @property
    def lowest(self) -> int:
        return -(2 ** (self.bits - 1)) if self.signed else 0

    @property
    def highest(self) -> int:
        return self.lowest + 2**self.bits - 1

    @property
    def storage_bits(self) -> int:
        return next(size for size in (8, 16, 32) if size >= self.bits)

    @property
    def dtype(self) -> type[np.integer]:
        """The smallest integer type that holds the quantized values."""
        return np.dtype(f"{'int' if self.signed else 'uint'}{self.storage_bits}").type

    @property
    def narrow(self) -> bool:
        """Whether it uses only a part of its storage type's range."""
        return self.bits < self.storage_bits

    @property
    def wide(self) -> bool:
        """Whether it needs more than a byte."""
        return self.storage_bits > 8

    def with_bits(self, bits: int) -> "QuantSpec":
        return replace(self, bits=bits)

    @classmethod
    def stored_as(cls, dtype: DTypeLike, zero_point: int) -> "QuantSpec":
        """Of a per-tensor quantizer that was found in a file."""
        signed = np.dtype(dtype).kind == "i"
        return cls(8 * np.dtype(dtype).itemsize, signed, symmetric=signed and zero_point == 0)


UINT8 = QuantSpec()
INT8 = QuantSpec(signed=True, symmetric=True)
INT8_PER_CHANNEL = replace(INT8, granularity="channel")


@dataclass(frozen=True)
class ScaleForm:
    """The scales that a device can apply: M × 2^-n ("fixed"), powers of two, or any float."""

    scales: Scales = "fixed"
    bits: int = 12  # of M, for fixed scales

    @property
    def fine(self) -> bool:
        """Whether any value has a scale of this form within 1%."""
        return self.scales == "float" or (self.scales == "fixed" and self.bits >= 8)

    def snap(self, scales: ArrayLike, rounding: Rounding = np.ceil) -> Array:
        """Each scale as the next one of this form, with an exponent of its own."""
        wanted = np.maximum(np.asarray(scales, np.float64), SMALLEST_SCALE)
        if self.scales == "float":
            return wanted.astype(np.float32)
        bits = 1 if self.scales == "pow2" else self.bits
        fraction, exponent = np.frexp(wanted)
        return np.ldexp(rounding(np.ldexp(fraction, bits)), exponent - bits).astype(np.float32)

    def snap_layer(self, scales: Array) -> Array:
        """A layer's scales, rounded up. Fixed ones share one n, unless it would swamp them."""
        if self.scales != "fixed":
            return self.snap(scales)
        _, exponent = np.frexp(self.snap(scales.max()))
        unit = np.ldexp(1.0, exponent - self.bits)
        shared = (np.ceil(scales / unit) * unit).astype(np.float32)
        own = self.snap(np.maximum(scales, unit * _FINEST_SHARE))
        return np.where(scales < _LEAST_SHARED_M * unit, own, shared)


def as_fixed_point(scale: float) -> tuple[int, int]:
    """The smallest whole M, and the n, with scale = M × 2^-n."""
    multiplier, power = scale.as_integer_ratio()
    spare = (multiplier & -multiplier).bit_length() - 1 if multiplier else 0
    return multiplier >> spare, power.bit_length() - 1 - spare


@dataclass(frozen=True)
class QParams:
    """An activation's qparams: the quantized value q stands for (q − zero_point) × scale."""

    scale: float
    zero_point: int = 0
    spec: QuantSpec = UINT8

    def widened(self, spec: QuantSpec) -> "QParams":
        """The same values in a larger type."""
        factor = 2 ** (spec.storage_bits - self.spec.storage_bits)
        return QParams(self.scale / factor, self.zero_point * factor, spec)

    def quantize(self, values: Array) -> Array:
        """Round half to even and saturate, as QuantizeLinear does."""
        rounded = np.rint(values / np.float32(self.scale)) + self.zero_point
        return np.clip(rounded, self.spec.lowest, self.spec.highest).astype(self.spec.dtype)

    def dequantize(self, quantized: Array) -> Array:
        values = np.subtract(quantized, self.zero_point, dtype=np.float32)
        values *= np.float32(self.scale)
        return values
