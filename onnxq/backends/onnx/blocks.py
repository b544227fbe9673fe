"""Block-wise weights, as the DequantizeLinear and MatMul that onnxruntime fuses into MatMulNBits.

That kernel keeps the weights packed, and rounds each block of its input to 8 bits as it runs. Where
com.microsoft ops are allowed it is written directly, since the fusion leaves the process with
memory that it never uses again.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike
from onnx import TensorProto, helper

from onnxq.autodiff.tensor import Tensor
from onnxq.backends.onnx.packing import UNPACK_BYTES, unpacked
from onnxq.graph.builder import Builder, Operand
from onnxq.graph.edit import rank
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.graph.ops import CONTRIB_DOMAIN, op_of
from onnxq.graph.paging import paged
from onnxq.numerics.blocks import channel_exponents
from onnxq.numerics.qparams import QuantSpec
from onnxq.runtime.session import INT8_ACCURACY_LEVEL
from onnxq.spec.model import QuantizedWeights
from onnxq.spec.targets import Scheme

# The widths that ONNX has a type for, with the first opset in which that type may have blocks.
_TYPES = {2: (TensorProto.UINT2, 25), 4: (TensorProto.UINT4, 21), 8: (TensorProto.UINT8, 21)}
PACKED_WIDTHS = tuple(_TYPES)
_TWO_BIT_BLOCKS = (32, 64, 128)  # onnxruntime has no fast kernel for the others


def held_bits(layer: Layer, spec: QuantSpec, scheme: Scheme, typed: bool) -> int:
    """The width that the runtime holds the weights in. Others are unpacked to it at load.

    `typed` says that the layer may have a constant of a 2-bit type.
    """
    # onnxruntime cannot fold a node that makes 2-bit values, and its fusion repacks them wrongly
    # unless each row of the matrix fills whole bytes.
    fuses = scheme.contrib_ops or (typed and layer.channels % 4 == 0 and not layer.shared)
    two_bits = fuses and spec.block_size in _TWO_BIT_BLOCKS
    return min(bits for bits in _TYPES if bits >= spec.bits and (bits > 2 or two_bits))


def needed_opset(layer: Layer, spec: QuantSpec, scheme: Scheme) -> int:
    if op_of(layer.node).lookup:
        return _TYPES[8][1]
    return 0 if scheme.contrib_ops else _TYPES[held_bits(layer, spec, scheme, not layer.nested)][1]


def pads_rows(layer: Layer, scheme: Scheme) -> bool:
    """Whether its weights are stored by channel, and so in whole blocks."""
    return scheme.contrib_ops or layer.shared or layer.nested or op_of(layer.node).lookup


def block_bytes(weights: int, bits: int, block_size: int, padded_row: int = 0) -> float:
    """What so many weights take in the file, with their scales and zero points.

    `padded_row` is the length of the rows, where each is padded to whole blocks.
    """
    if padded_row:
        weights += weights // padded_row * (-padded_row % block_size)
    zero_point_bits = 0 if bits == 8 else min(held for held in _TYPES if held >= bits)
    nodes = 0 if bits in _TYPES else UNPACK_BYTES
    return weights * (bits + (8 + zero_point_bits) / block_size) / 8 + nodes


class BlockWriter:
    """Writes one layer. Equal constants are stored once, and so a tied table is.

    Weights lie either as the matrix that a DQ reads, or by channel in bytes, as MatMulNBits takes
    them and a Gather can pick them. The runtime folds the nodes that turn those into a matrix.
    """

    def __init__(
        self, builder: Builder, layer: Layer, weights: QuantizedWeights, scheme: Scheme
    ) -> None:
        assert weights.blocks is not None
        self._builder, self._layer, self._weights, self._scheme = builder, layer, weights, scheme
        self._qparams, self._spec = weights.blocks, weights.blocks.spec
        typed = builder.opset >= _TYPES[2][1] and not builder.in_body
        self._size, self._held = (
            self._spec.block_size or 0,
            held_bits(layer, self._spec, scheme, typed),
        )
        # Signed weights are stored from the middle of uint8, which is MatMulNBits's default.
        self._zeros = (self._qparams.zero_points.astype(np.int16) - self._spec.lowest).astype("u1")
        self._values = self._qparams.spread(self._zeros, layer.columns)
        self._values += layer.rows(weights.quantized)[0].view(np.uint8)

    def product(self, source: str, out: str) -> None:
        op, bias, basis = self._builder.op, self._weights.bias, self._weights.basis
        if basis and basis.centre is not None:
            turn = self._floats(basis.matrix.T, np.float16).name
            source = op("MatMul", op("Sub", source, basis.centre), turn)
        if self._scheme.contrib_ops:
            self._kernel(source, out)
            return
        matrix = op("DequantizeLinear", *self._matrices(), axis=0, block_size=self._size)
        product = op(
            "MatMul", source, matrix, name=self._layer.name, out=out if bias is None else ""
        )
        if bias is not None:
            op("Add", product, bias, out=out)

    def look_up(self, ids: str, out: str) -> None:
        """Only the rows that are asked for are unpacked."""
        op, basis = self._builder.op, self._weights.basis
        values = self._bytes().op("Gather", ids, name=self._layer.name)
        zeros = self._zero_bytes().op("Gather", ids)
        scales = self._scales(lambda table: table.op("Gather", ids))
        values = self._as_rows(values, ids, self._layer.columns, self._size)
        zeros = self._as_rows(zeros, ids, self._zeros.shape[1], 8 // self._held)
        rows = values.op("DequantizeLinear", scales, zeros, axis=-1, block_size=self._size).name
        rows = op("Sum", rows, out="" if basis else out)  # a fusion must not take the DQ as its own
        if basis:
            op("MatMul", rows, self._floats(basis.matrix, np.float16).name, out=out)

    def _kernel(self, source: str, out: str) -> None:
        layer, bias = self._layer, self._weights.bias
        zeros = "" if self._spec.symmetric else self._zero_bytes().name
        operands: list[Operand] = [self._bytes().name, self._scales().name, zeros]
        if bias is not None:
            operands += ["", bias]
        self._builder.op(
            "MatMulNBits",
            source,
            *operands,
            K=layer.columns,
            N=layer.channels,
            bits=self._held,
            block_size=self._size,
            accuracy_level=INT8_ACCURACY_LEVEL,
            domain=CONTRIB_DOMAIN,
            name=layer.name,
            out=out,
        )

    def _matrices(self) -> list[str]:
        """The operands of a DQ, with a column for each channel."""
        layer, dtype = self._layer, helper.tensor_dtype_to_np_dtype(_TYPES[self._held][0])
        # In a body, onnxruntime fails unless the operands are the body's own, as folded ones are.
        if layer.shared or self._builder.in_body:
            values = self._as_matrix(self._bytes(), 3, layer.columns, self._size)
            zeros = self._as_matrix(self._zero_bytes(), 2, self._zeros.shape[1], 8 // self._held)
        else:
            values = self._narrow(self._values.T, dtype)
            zeros = self._zero_points(self._zeros.T, dtype)
        scales = self._scales(lambda stored: stored.transpose(1, 0))
        # onnxruntime fuses no constants that two products read, and joins nodes that are alike.
        if turn := [n.name for n in layer.sharers if op_of(n.node).product].index(layer.name):
            values, scales = (t.slice({0: range(layer.columns + turn)}) for t in (values, scales))
        return [values.to(dtype).name, scales.name, zeros.to(dtype).name]

    def _as_rows(self, joined: Tensor, ids: str, count: int, multiple: int) -> Tensor:
        """`count` values for each id, from bytes that hold a `multiple` of them."""
        op, padded = self._builder.op, np.array([count + -count % multiple])
        shape: Operand = op("Concat", op("Shape", ids), padded, axis=0)
        if (axes := rank(self._layer.input)) is not None:
            shape = np.pad(padded, (axes, 0))  # from which the runtime can infer the result's
        rows = self._split(joined.op("Unsqueeze", np.array([-1])), (-1,)).op("Reshape", shape)
        return rows.slice({-1: range(count)} if count % multiple else {})

    def _as_matrix(self, joined: Tensor, axes: int, count: int, multiple: int) -> Tensor:
        """The same, as a column for each channel. Each node leaves a copy behind at load."""
        order = [*range(1, axes), 0] if self._held == 8 else [*range(2, axes + 1), 0, 1]
        matrix = self._split(joined, (-1, *[1] * axes)).transpose(*order)
        matrix = matrix.reshape(-1, self._layer.channels)
        return matrix.slice({0: range(count)} if count % multiple else {})

    def _split(self, joined: Tensor, along: tuple[int, ...]) -> Tensor:
        """Each byte's values, along the axis that is -1 in this shape."""
        if self._held == 8:
            return joined
        shifts = np.arange(0, 8, self._held, dtype=np.uint8).reshape(along)
        moved = joined.op("BitShift", shifts, direction="RIGHT")
        return moved.op("BitwiseAnd", np.uint8(2**self._held - 1))

    def _bytes(self) -> Tensor:
        """[channels, blocks, bytes], with the first of a byte's weights in its lowest bits."""
        padded = np.pad(self._values, ((0, 0), (0, -self._layer.columns % self._size)))
        blocks = padded.reshape(len(padded), -1, self._size)
        if self._spec.bits == self._held:
            return self._constant(_joined(blocks, self._held), np.uint8)
        # Each place in the byte is a tensor of its own, so that no loop at load is short.
        places = np.moveaxis(blocks.reshape(*blocks.shape[:2], -1, 8 // self._held), -1, 0)
        values = self._narrow(places, np.uint8).to(np.uint8)
        joined = values.take(0)
        for place in range(1, len(places)):
            joined += values.take(place).op("BitShift", np.uint8(self._held), direction="LEFT")
        return joined

    def _zero_bytes(self) -> Tensor:
        return self._zero_points(_joined(self._zeros, self._held), np.uint8)

    def _narrow(self, values: Array, dtype: DTypeLike) -> Tensor:
        """The values in their own width."""
        if self._spec.bits == self._held:
            return self._constant(values, dtype)
        return unpacked(self._builder, values, self._spec.bits)

    def _zero_points(self, zeros: Array, dtype: DTypeLike) -> Tensor:
        if self._spec.symmetric:
            return self._constant(zeros[:1, :1], dtype).expand(*zeros.shape)
        return self._constant(zeros, dtype)

    def _scales(self, read: Callable[[Tensor], Tensor] = lambda stored: stored) -> Tensor:
        """A byte for each block's M, and one for each channel's exponent, as `read` takes them."""

        def stored(values: Array, dtype: DTypeLike) -> Tensor:
            return read(self._constant(values, dtype)).to(np.float32)

        scales = self._qparams.scales
        if self._scheme.scale_form.scales != "fixed":
            return stored(scales, np.float32)
        exponents = channel_exponents(scales)
        multipliers = stored(np.ldexp(scales, -exponents), np.uint8)
        return multipliers * multipliers.like(2).op("Pow", stored(exponents, np.int8))

    def _floats(self, values: Array, stored_as: DTypeLike) -> Tensor:
        return self._constant(values, stored_as).to(np.float32)

    def _constant(self, values: Array, dtype: DTypeLike) -> Tensor:
        name = self._builder.constant(paged(values.astype(dtype, copy=False)))
        return Tensor(self._builder, name, dtype)


def _joined(values: Array, bits: int) -> Array:
    """Neighbours along the last axis, joined into bytes."""
    count = 8 // bits
    joined = values[..., ::count].copy()
    for place in range(1, count):
        part = values[..., place::count]
        joined[..., : part.shape[-1]] |= part << np.uint8(place * bits)
    return joined
