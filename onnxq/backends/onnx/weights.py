"""A layer's weights and bias, packed, and in the forms that keep each kind of kernel fast.

onnxruntime folds these nodes when it loads the model, and then finds an ordinary int8 layer.
"""

import numpy as np
from onnx import TensorProto

from onnxq.graph.builder import Builder
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.spec.model import Lowered, QuantizedWeights
from onnxq.spec.targets import Target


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


# What the nodes of one unpacking add to the file. A tiny layer is smaller as plain int8.
UNPACK_BYTES = 320


def write_quantized(builder: Builder, layer: Layer, encoded: QuantizedWeights) -> str:
    """The layer's codes as an int8 tensor of the weight's shape."""
    bits = layer.rows(encoded.bits).reshape(layer.channels, -1)
    widths = np.unique(bits[:, 0] if encoded.strides is None else bits)
    if len(widths) == 1:
        return _signed(builder, encoded.quantized, int(widths[0]))
    if encoded.quantized.size - bits.sum(dtype=np.int64) / 8 < UNPACK_BYTES * (len(widths) + 1):
        return builder.constant(encoded.quantized)
    rows = layer.rows(encoded.quantized).reshape(bits.shape)
    if encoded.strides is None:
        joined = _by_channel(builder, rows, bits[:, 0])
    else:
        joined = _by_weight(builder, rows, bits, encoded.strides)
    order = layer.view_order
    moved = builder.op("Reshape", joined, np.array([layer.view_shape[axis] for axis in order]))
    viewed = builder.op("Transpose", moved, perm=np.argsort(order).tolist())
    return builder.op("Reshape", viewed, np.array(layer.weight.shape))


def _by_channel(builder: Builder, rows: Array, widths: Array) -> str:
    parts = [_signed(builder, rows[widths == width], int(width)) for width in np.unique(widths)]
    places = np.argsort(np.argsort(widths, kind="stable"))
    stored = places.astype(np.min_scalar_type(places.max()))
    indices = builder.op("Cast", stored, to=TensorProto.INT32)
    return builder.op("Gather", builder.op("Concat", *parts, axis=0), indices)


def _by_weight(builder: Builder, rows: Array, bits: Array, strides: Array) -> str:
    """Two streams of codes, and a one-bit mask that says from which each weight comes."""
    high = (bits == bits.max()).reshape(-1)
    spacing = strides.astype(np.uint8)[:, None]
    compact = np.where(high, rows.reshape(-1), (rows // spacing).reshape(-1)).astype(np.int8)
    streams = [
        _signed(builder, compact[high], int(bits.max())),
        _signed(builder, compact[~high], int(bits.min())),
    ]
    stored = builder.op("Concat", *streams, axis=0)

    def whole(tensor: str | Array) -> str:
        return builder.op("Cast", tensor, to=TensorProto.INT32)

    one, axis = np.int32(1), np.int32(0)
    mask = whole(_unpacked(builder, high.astype(np.uint8), 1))
    is_high = builder.op("Equal", mask, one)
    highs_before = builder.op("CumSum", mask, axis, exclusive=1)
    lows_before = builder.op("CumSum", builder.op("Sub", one, mask), axis, exclusive=1)
    low_place = builder.op("Add", lows_before, np.int32(high.sum()))
    places = builder.op("Where", is_high, highs_before, low_place)
    shape = np.array(rows.shape)
    picked = builder.op("Reshape", whole(builder.op("Gather", stored, places)), shape)
    factors = builder.op("Where", builder.op("Reshape", is_high, shape), one, whole(spacing))
    return builder.op("Cast", builder.op("Mul", picked, factors), to=TensorProto.INT8)


def _signed(builder: Builder, codes: Array, bits: int) -> str:
    if codes.size * (8 - bits) / 8 < UNPACK_BYTES:
        return builder.constant(codes)
    offset = 2 ** (bits - 1)
    return _unpacked(builder, (codes + np.int8(offset)).view(np.uint8), bits, offset)


def _unpacked(builder: Builder, values: Array, bits: int, offset: int = 0) -> str:
    """Undoes `pack_bits`, to int8: each row's number starts in one byte and may end in the next.

    onnxruntime 1.20 and older can shift bytes, but neither add nor subtract them. Only those two
    steps are in int32, since the runtime holds every step's result while it loads the model.
    """

    def part(indices: Array, by: Array, direction: str) -> str:
        moved = builder.op(
            "BitShift", builder.op("Gather", packed, indices), by, direction=direction
        )
        return builder.op("Cast", builder.op("Mod", moved, np.uint8(2**bits)), to=TensorProto.INT32)

    packed = builder.constant(pack_bits(values, bits))
    byte, shift = np.divmod(np.arange(8, dtype=np.int32) * bits, 8)
    shift = shift.astype(np.uint8)[:, None]
    numbers = part(byte, shift, "RIGHT")
    if 8 % bits:
        rest = part(np.minimum(byte + 1, bits - 1), np.minimum(8 - shift, 7), "LEFT")
        numbers = builder.op("Add", numbers, rest)
    if offset:
        numbers = builder.op("Sub", numbers, np.int32(offset))
    numbers = builder.op("Cast", numbers, to=TensorProto.INT8)
    if values.size % 8:
        flat = builder.op("Reshape", numbers, np.array([-1]))
        numbers = builder.op("Slice", flat, np.array([0]), np.array([values.size]))
    return builder.op("Reshape", numbers, np.array(values.shape))


def _stored_codes(builder: Builder, layer: Layer, encoded: QuantizedWeights, target: Target) -> str:
    return (
        write_quantized(builder, layer, encoded)
        if target.packing
        else builder.constant(encoded.quantized)
    )


def integer_operands(
    builder: Builder,
    layer: Layer,
    encoded: QuantizedWeights,
    input_scale: float,
    target: Target,
    lowered: Lowered,
) -> list[str]:
    """The weight and any bias, as the DQ nodes that fuse into an integer kernel."""
    codes = _stored_codes(builder, layer, encoded, target)
    spec, phases = lowered.weight_specs[layer.name], lowered.phases.get(layer.name, 1)
    per_channel = spec.granularity == "channel" and not layer.batched and layer.channels > 1
    axis = layer.view_order[1] - 1
    scattered = layer.op == "ConvTranspose" and layer.groups > 1  # its channels lie on no one axis
    per_channel &= not (scattered and (encoded.scales == encoded.scales[0]).all())
    if scattered and per_channel:
        weight = folded_weight(builder, layer, encoded, target)
    elif per_channel:
        steps = _repeating(builder, encoded.scales, phases)
        weight = builder.op(
            "DequantizeLinear", codes, steps, np.zeros(layer.channels, spec.dtype), axis=axis
        )
    else:
        weight = builder.op("DequantizeLinear", codes, encoded.scales[0], spec.dtype(0))
    if encoded.bias is None:
        return [weight]
    # The exact float32 product, or the kernel's own sum would be shifted.
    bias_steps = encoded.scales * np.float32(input_scale)
    if not target.integer_bias:
        return [weight, builder.constant(encoded.bias.astype(np.float32) * bias_steps)]
    steps = (
        _repeating(builder, bias_steps, phases) if per_channel else builder.constant(bias_steps[0])
    )
    return [
        weight,
        builder.op("DequantizeLinear", encoded.bias, steps, axis=0 if per_channel else None),
    ]


def folded_weight(builder: Builder, layer: Layer, encoded: QuantizedWeights, target: Target) -> str:
    """Float weights that the runtime works out once, at load. A DQ would run every time."""
    codes = _stored_codes(builder, layer, encoded, target)
    if target.casts:
        values = builder.op("Cast", codes, to=TensorProto.FLOAT)
    else:
        values = builder.op(
            "DequantizeLinear", codes, np.float32(1), encoded.quantized.dtype.type(0)
        )
    if (encoded.scales == encoded.scales[0]).all():
        return builder.op("Mul", values, encoded.scales[0])
    steps, shape = layer.along_channels(encoded.scales), layer.weight.shape
    if layer.view_shape == (1, *shape):
        return builder.op("Mul", values, _shaped_steps(builder, layer, steps[0]))
    viewed = builder.op("Reshape", values, np.array(layer.view_shape))
    return builder.op("Reshape", builder.op("Mul", viewed, steps), np.array(shape))


def look_up(
    builder: Builder, layer: Layer, encoded: QuantizedWeights, target: Target, ids: str, out: str
) -> None:
    """An embedding: only the rows that are asked for become floats."""
    codes = _stored_codes(builder, layer, encoded, target)
    rows = builder.op("Gather", codes, ids, name=layer.name)
    by_row = encoded.scales.reshape(-1, *[1] * (layer.weight.ndim - 1))
    steps = builder.op("Gather", _shaped_steps(builder, layer, by_row), ids)
    builder.op("Mul", builder.op("Cast", rows, to=TensorProto.FLOAT), steps, out=out)


def _shaped_steps(builder: Builder, layer: Layer, steps: Array) -> str:
    """A shared weight's steps are stored once, flat, as a DQ takes them."""
    if layer.shared:
        return builder.op("Reshape", steps.reshape(-1), np.array(steps.shape))
    return builder.constant(steps)


def _repeating(builder: Builder, vector: Array, repeats: int) -> str:
    """A vector whose values each stand `repeats` times in a row, stored once."""
    if repeats == 1:
        return builder.constant(vector)
    widened = builder.op("Expand", vector[::repeats, None], np.array([1, repeats]))
    return builder.op("Reshape", widened, np.array([-1]))
