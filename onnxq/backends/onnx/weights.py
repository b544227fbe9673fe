"""A layer's weights and bias, packed, and in the forms that keep each kind of kernel fast.

onnxruntime folds these nodes when it loads the model, and then finds an ordinary int8 layer.
"""

import numpy as np
from onnx import TensorProto

from onnxq.autodiff.tensor import Tensor, concat
from onnxq.backends.onnx.pairs import PairGuard
from onnxq.graph.builder import Builder
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.graph.ops import op_of
from onnxq.spec.model import Lowered, QuantizedWeights
from onnxq.spec.targets import Target

# What the nodes of one unpacking add to the file. A tiny layer is smaller as plain int8.
UNPACK_BYTES = 320


class WeightWriter:
    def __init__(self, builder: Builder, lowered: Lowered, target: Target) -> None:
        self._builder, self._lowered, self._target = builder, lowered, target
        self.guard = PairGuard(builder, target)
        self._made: dict[str, list[tuple[Layer, QuantizedWeights, str]]] = {}

    def integer_operands(
        self, layer: Layer, weights: QuantizedWeights, input_scale: float
    ) -> list[str]:
        """The weight and any bias, as the DQ nodes that fuse into an integer kernel."""
        op, spec = self._builder.op, self._lowered.weight_specs[layer.name]
        stored, scales = self._stored(layer, weights), weights.scales
        per_channel = spec.granularity == "channel" and not layer.batched and layer.channels > 1
        scattered = layer.op == "ConvTranspose" and layer.groups > 1  # channels lie on two axes
        per_channel &= not (scattered and (scales == scales[0]).all())
        shape, axis = (layer.channels, layer.view_order[1] - 1) if per_channel else ((), None)
        if scattered and per_channel:
            weight = self._folded(layer, weights)
        else:
            own = self._vector(layer, scales) if per_channel else scales[0]

            def dequantized(values: str, zero: np.integer) -> str:
                return op("DequantizeLinear", values, own, np.full(shape, zero), axis=axis)

            weight = self.guard.write(dequantized, stored, weights, np.float32)
        if weights.bias is None:
            return [weight]
        # The exact float32 product, or the kernel's own sum would be shifted.
        scales = scales * np.float32(input_scale)
        if not self._target.integer_bias:
            return [weight, self._builder.constant(weights.bias.astype(np.float32) * scales)]
        name = self._vector(layer, scales) if per_channel else self._builder.constant(scales[0])
        # The zero point is optional, but Rockchip's compiler crashes without it.
        zero = [np.zeros(shape, np.int32)] if self._target.as_written else []
        axis = 0 if per_channel else None
        return [weight, op("DequantizeLinear", weights.bias, name, *zero, axis=axis)]

    def matrix(self, layer: Layer, weights: QuantizedWeights) -> str:
        """A product's quantized weights, with a column for each output channel."""
        stored, transposed = self._stored(layer, weights), layer.node.attrs.get("transB")
        if op_of(layer.node).recurrent:
            return self._builder.op("Transpose", stored, perm=[0, 2, 1])
        return self._builder.op("Transpose", stored) if transposed else stored

    def floats(self, layer: Layer, weights: QuantizedWeights) -> str:
        """Float weights, written once for all the layers that share the same numbers."""
        made = self._made.setdefault(layer.weight_tensor.name, [])
        for other, known, name in made:
            if np.array_equal(known.weight(other), weights.weight(layer)):
                return name
        made.append((layer, weights, name := self._folded(layer, weights)))
        return name

    def look_up(self, layer: Layer, weights: QuantizedWeights, ids: str, out: str) -> None:
        """An embedding: only the rows that are asked for become floats."""
        op = self._builder.op
        rows = op("Gather", self._stored(layer, weights), ids, name=layer.name)
        by_row = weights.scales.reshape(-1, *[1] * (layer.weight.ndim - 1))
        scales = op("Gather", self._shaped(layer, by_row), ids)
        op("Mul", self._centred(rows, weights), scales, out=out)

    def _folded(self, layer: Layer, weights: QuantizedWeights) -> str:
        """Float weights that the runtime works out once, at load. A DQ would run every time."""
        op, stored = self._builder.op, self._stored(layer, weights)
        if self._target.casts:
            values = self._centred(stored, weights)
        else:
            values = op("DequantizeLinear", stored, np.float32(1), weights.stored_zero_point)
        if (weights.scales == weights.scales[0]).all():
            return op("Mul", values, weights.scales[0])
        scales, shape = layer.along_channels(weights.scales), layer.weight.shape
        if layer.view_shape == (1, *shape):
            return op("Mul", values, self._shaped(layer, scales[0]))
        viewed = op("Reshape", values, np.array(layer.view_shape))
        return op("Reshape", op("Mul", viewed, scales), np.array(shape))

    def _centred(self, stored: str, weights: QuantizedWeights) -> str:
        op, zero = self._builder.op, np.float32(weights.stored_zero_point)
        values = op("Cast", stored, to=TensorProto.FLOAT)
        return op("Sub", values, zero) if zero else values

    def _stored(self, layer: Layer, weights: QuantizedWeights) -> str:
        if weights.zero_point is not None:
            return self._builder.constant((weights.quantized + weights.zero_point).astype(np.uint8))
        if self._target.packing:
            return write_packed(self._builder, layer, weights)
        return self._builder.constant(weights.quantized)

    def _shaped(self, layer: Layer, scales: Array) -> str:
        """A shared weight's scales are stored once, flat, as a DQ takes them."""
        if layer.shared:
            return self._builder.op("Reshape", scales.reshape(-1), np.array(scales.shape))
        return self._builder.constant(scales)

    def _vector(self, layer: Layer, scales: Array) -> str:
        """Where lowering made several channels of one, their scale is stored once."""
        if (phases := self._lowered.phases.get(layer.name, 1)) == 1:
            return self._builder.constant(scales)
        widened = self._builder.op("Expand", scales[::phases, None], np.array([1, phases]))
        return self._builder.op("Reshape", widened, np.array([-1]))


def pack_bits(values: Array, bits: int) -> Array:
    """Numbers below 2^bits as uint8 [bits, N / 8], with zeros added to reach a multiple of 8.

    The numbers are laid out as [8, N / 8]. Each column is joined into one number, with row k at bit
    k × bits, and stored as its `bits` bytes, lowest first.
    """
    rows = np.pad(values.reshape(-1), (0, -values.size % 8)).reshape(8, -1)
    joined = np.zeros(rows.shape[1], "<u8")
    for k, row in enumerate(rows):
        joined |= row.astype(np.uint64) << np.uint64(k * bits)
    return np.ascontiguousarray(joined.view(np.uint8).reshape(-1, 8)[:, :bits].T)


def write_packed(builder: Builder, layer: Layer, weights: QuantizedWeights) -> str:
    """The layer's quantized weights as an int8 tensor of the weight's shape."""
    bits = layer.rows(weights.bits).reshape(layer.channels, -1)
    widths = np.unique(bits[:, 0] if weights.strides is None else bits)
    if len(widths) == 1:
        return _signed(builder, weights.quantized, int(widths[0])).name
    if weights.quantized.size - bits.sum(dtype=np.int64) / 8 < UNPACK_BYTES * (len(widths) + 1):
        return builder.constant(weights.quantized)
    rows, order = layer.rows(weights.quantized).reshape(bits.shape), layer.view_order
    if weights.strides is None:
        joined = _by_channel(builder, rows, bits[:, 0])
    else:
        joined = _by_weight(builder, rows, bits, weights.strides)
    moved = joined.reshape(*(layer.view_shape[axis] for axis in order))
    return moved.op("Transpose", perm=np.argsort(order).tolist()).reshape(*layer.weight.shape).name


def _by_channel(builder: Builder, rows: Array, widths: Array) -> Tensor:
    parts = [_signed(builder, rows[widths == width], int(width)) for width in np.unique(widths)]
    places = np.argsort(np.argsort(widths, kind="stable"))
    indices = parts[0].constant(places, np.min_scalar_type(places.max())).to(np.int32)
    return concat(parts, 0).op("Gather", indices)


def _by_weight(builder: Builder, rows: Array, bits: Array, strides: Array) -> Tensor:
    """Two streams of values, and a one-bit mask that says from which each weight comes."""
    high, spacing = (bits == bits.max()).reshape(-1), strides.astype(np.uint8)[:, None]
    compact = np.where(high, rows.reshape(-1), (rows // spacing).reshape(-1)).astype(np.int8)
    highs = _signed(builder, compact[high], int(bits.max()))
    stored = concat([highs, _signed(builder, compact[~high], int(bits.min()))], 0)
    mask = unpacked(builder, high.astype(np.uint8), 1).to(np.int32)
    is_high = mask.equals(1)
    highs_before = mask.op("CumSum", np.int32(0), exclusive=1)
    lows_before = (1 - mask).op("CumSum", np.int32(0), exclusive=1)
    places = highs_before.where(is_high, lows_before + high.sum())
    picked = stored.op("Gather", places).to(np.int32).reshape(*rows.shape)
    factors = mask.like(1).where(is_high.reshape(*rows.shape), mask.constant(spacing, np.uint8))
    return (picked * factors).to(np.int8)


def _signed(builder: Builder, quantized: Array, bits: int) -> Tensor:
    if quantized.size * (8 - bits) / 8 < UNPACK_BYTES:
        return Tensor(builder, builder.constant(quantized), np.int8)
    offset = 2 ** (bits - 1)
    return unpacked(builder, (quantized + np.int8(offset)).view(np.uint8), bits, offset)


def unpacked(builder: Builder, values: Array, bits: int, offset: int = 0) -> Tensor:
    """Undoes `pack_bits`, to int8: each row's number starts in one byte and may end in the next.

    onnxruntime 1.20 and older can shift bytes, but neither add nor subtract them. Only those two
    steps are in int32, since the runtime holds every step's result while it loads the model.
    """
    packed = Tensor(builder, builder.constant(pack_bits(values, bits)), np.uint8)

    def part(indices: Array, by: Array, direction: str) -> Tensor:
        moved = packed.op("Gather", indices).op("BitShift", by, direction=direction)
        return (moved % 2**bits).to(np.int32)

    byte, shift = np.divmod(np.arange(8, dtype=np.int32) * bits, 8)
    shift = shift.astype(np.uint8)[:, None]
    numbers = part(byte, shift, "RIGHT")
    if 8 % bits:
        numbers += part(np.minimum(byte + 1, bits - 1), np.minimum(8 - shift, 7), "LEFT")
    numbers = (numbers - offset).to(np.int8)
    if values.size % 8:
        numbers = numbers.reshape(-1).op("Slice", np.array([0]), np.array([values.size]))
    return numbers.reshape(*values.shape)
