"""Block-wise weights, as the DequantizeLinear and MatMul that onnxruntime fuses into MatMulNBits.

That kernel keeps the weights packed, and rounds each block of its input to 8 bits as it runs.
"""

import numpy as np
from numpy.typing import DTypeLike
from onnx import TensorProto, helper

from onnxq.autodiff.tensor import Tensor, concat
from onnxq.backends.onnx.weights import UNPACK_BYTES, unpacked
from onnxq.graph.builder import Builder
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.graph.ops import op_of
from onnxq.numerics.blocks import BlockQParams, channel_exponents
from onnxq.numerics.qparams import QuantSpec, ScaleForm
from onnxq.spec.model import QuantizedWeights

# The widths that ONNX has a type for, with the first opset in which that type may have blocks.
_TYPES = {2: (TensorProto.UINT2, 25), 4: (TensorProto.UINT4, 21), 8: (TensorProto.UINT8, 21)}
_TWO_BIT_BLOCKS = (32, 64, 128)  # onnxruntime has no fast kernel for the others


def held_bits(layer: Layer, spec: QuantSpec) -> int:
    """The width that the runtime holds the weights in. Others are unpacked to it at load."""
    # onnxruntime cannot fold a node that makes 2-bit values, and repacks them wrongly unless each
    # row of the matrix fills whole bytes.
    two_bits = spec.block_size in _TWO_BIT_BLOCKS and layer.channels % 4 == 0 and not layer.shared
    return min(bits for bits in _TYPES if bits >= spec.bits and (bits > 2 or two_bits))


def needed_opset(layer: Layer, spec: QuantSpec) -> int:
    return _TYPES[held_bits(layer, spec)][1]


def block_bytes(weights: int, bits: int, block_size: int) -> float:
    """What so many weights take in the file, with their scales and zero points."""
    zero_point_bits = 0 if bits == 8 else min(held for held in _TYPES if held >= bits)
    nodes = 0 if bits in _TYPES else UNPACK_BYTES
    return weights * (bits + (8 + zero_point_bits) / block_size) / 8 + nodes


class BlockWriter:
    def __init__(self, builder: Builder, form: ScaleForm) -> None:
        self._builder, self._form = builder, form

    def product(self, layer: Layer, weights: QuantizedWeights, source: str, out: str) -> None:
        op, stored = self._builder.op, _Stored(self._builder, layer, weights, self._form)
        matrix = op("DequantizeLinear", *stored.matrices(), axis=0, block_size=stored.block_size)
        if weights.bias is None:
            op("MatMul", source, matrix, name=layer.name, out=out)
        else:
            op("Add", op("MatMul", source, matrix, name=layer.name), weights.bias, out=out)

    def look_up(self, layer: Layer, weights: QuantizedWeights, ids: str, out: str) -> None:
        """Only the rows that are asked for are unpacked."""
        op, stored = self._builder.op, _Stored(self._builder, layer, weights, self._form)
        rows = op("DequantizeLinear", *stored.rows(ids), axis=-1, block_size=stored.block_size)
        op("Sum", rows, out=out)  # a product that read the DQ itself would not be fused


class _Stored:
    """One layer's constants: the operands of its DQ.

    Tables and shared weights are stored by rows, in bytes that a Gather can pick. Each product gets
    its own matrix from those, through nodes that the runtime folds at load.
    """

    def __init__(
        self, builder: Builder, layer: Layer, weights: QuantizedWeights, form: ScaleForm
    ) -> None:
        assert weights.blocks is not None
        self._builder, self._layer, self._form = builder, layer, form
        self._qparams: BlockQParams = weights.blocks
        self._spec, self.block_size = self._qparams.spec, self._qparams.spec.block_size
        held = _TYPES[held_bits(layer, self._spec)][0]
        self._dtype = np.int8 if self._spec.signed else helper.tensor_dtype_to_np_dtype(held)
        self._zeros = self._qparams.zero_points.astype(np.int8)
        self._values = layer.rows(weights.quantized)[0]
        if not self._spec.symmetric:
            self._values = self._values + self._qparams.spread(self._zeros, layer.columns)

    def matrices(self) -> list[str]:
        """With a column for each channel."""
        if (layer := self._layer).shared:
            values, scales, *zeros = (t.transpose(1, 0) for t in self._by_rows(None))
            # onnxruntime fuses no constants that two products read, and joins nodes that are alike.
            products = [user.name for user in layer.sharers if op_of(user.node).product]
            if turn := products.index(layer.name):
                values, scales = (
                    t.slice({0: range(layer.columns + turn)}) for t in (values, scales)
                )
        else:
            values, scales = self._narrow(self._values.T), self._scales(transposed=True)
            zeros = [] if self._spec.symmetric else [self._constant(self._zeros.T, self._dtype)]
        return [values.to(self._dtype).name, scales.name, *(z.to(self._dtype).name for z in zeros)]

    def rows(self, ids: str) -> list[str]:
        return [tensor.name for tensor in self._by_rows(ids)]

    def _by_rows(self, ids: str | None) -> list[Tensor]:
        """Those rows, or all, with a byte for each weight and each zero point."""

        def picked(table: Tensor, name: str = "") -> Tensor:
            return table if ids is None else table.op("Gather", ids, name=name)

        bits, values = self._spec.bits, self._values
        if bits in (2, 4) and values.shape[1] % (8 // bits) == 0:
            shifts = np.arange(0, 8, bits, dtype=np.uint8)
            parts = np.split(values.view(np.uint8), len(shifts), axis=1)
            joined = np.bitwise_or.reduce(np.stack(parts) << shifts[:, None, None])
            packed = picked(self._constant(joined, np.uint8), self._layer.name)
            moved = (packed.op("BitShift", s, direction="RIGHT") if s else packed for s in shifts)
            mask = np.uint8(2**bits - 1)
            rows = concat([part.op("BitwiseAnd", mask) for part in moved], -1)
        else:
            rows = picked(self._narrow(values).to(self._spec.dtype), self._layer.name)
        operands = [rows, picked(self._scales(transposed=False))]
        if not self._spec.symmetric:
            operands.append(picked(self._constant(self._zeros, self._dtype).to(np.uint8)))
        return operands

    def _narrow(self, values: Array) -> Tensor:
        """The values in their own width."""
        if self._spec.bits == held_bits(self._layer, self._spec):
            return self._constant(values, self._dtype)
        return unpacked(self._builder, values.view(np.uint8), self._spec.bits)

    def _scales(self, transposed: bool) -> Tensor:
        """A byte for each block's M, and one for each channel's exponent."""

        def stored(values: Array, dtype: type) -> Tensor:
            return self._constant(values.T if transposed else values, dtype).to(np.float32)

        scales = self._qparams.scales
        if self._form.scales != "fixed":
            return stored(scales, np.float32)
        exponents = channel_exponents(scales)
        multipliers = stored(np.ldexp(scales, -exponents), np.uint8)
        return multipliers * multipliers.like(2).op("Pow", stored(exponents, np.int8))

    def _constant(self, values: Array, dtype: DTypeLike) -> Tensor:
        return Tensor(self._builder, self._builder.constant(values.astype(dtype)), dtype)
