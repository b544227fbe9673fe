"""Weights below 8 bits: packed bytes, and the nodes that unpack them when the model is loaded.

onnxruntime folds constants in passes, and holds every node's result until a pass ends. So the nodes
here are few, and a large model is unpacked over several passes. Sums and products are in int32,
since onnxruntime 1.20 and older have none for bytes.
"""

from collections import Counter, defaultdict
from functools import cache, partial, reduce
from itertools import compress

import ml_dtypes
import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper, numpy_helper

from onnxq.autodiff.tensor import Tensor, concat
from onnxq.graph.builder import Builder, tensor_info
from onnxq.graph.edit import Editor, node_pass, nodes_inside
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.spec.model import Lowered, QuantizedWeights

# What the nodes of one unpacking add to the file. A tiny layer is smaller as plain int8.
UNPACK_BYTES = 320
_PIECE = 2**19  # the most values that are unpacked together
_PASS_BYTES = 2**17  # of packed weights, that are worth a pass of their own
_PASSES = 8  # onnxruntime makes up to 10
_SHRINKAGE = 0.93  # of each pass's share, since the results of those before it take up room
# The widths that one Cast unpacks: their type, and the opset that has it.
_NATIVE = {2: (ml_dtypes.int2, 25), 4: (ml_dtypes.int4, 21)}
_WORTH_AN_OPSET = 2**20  # narrow weights
_BITWISE_OPSET = 18
_DELAY = "next_pass"  # the name of a delaying If's branches


def opset_for_unpacking(lowered: Lowered) -> int:
    """The opset with the leanest nodes for those widths that many weights have, or else 0."""
    counts = Counter[int]()
    for name in lowered.weight_specs.keys() - lowered.blocked:
        if (bits := lowered.weight_specs[name].bits) < 8:
            counts[_NATIVE.get(bits, (None, _BITWISE_OPSET))[1]] += lowered.weight_bits[name].size
    opsets = [opset for opset, count in counts.items() if count >= _WORTH_AN_OPSET]
    return max(opsets, default=_BITWISE_OPSET * (counts.total() >= _WORTH_AN_OPSET))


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


def write_packed(
    builder: Builder, layer: Layer, weights: QuantizedWeights, tables: bool = False
) -> str:
    """The layer's quantized weights as an int8 tensor of the weight's shape.

    With `tables`, unpacking takes less memory, and the file up to 7 kB more.
    """
    bits = layer.rows(weights.bits).reshape(layer.channels, -1)
    widths = np.unique(bits[:, 0] if weights.strides is None else bits)
    if len(widths) == 1:
        return _signed(builder, weights.quantized, int(widths[0]), tables).name
    if weights.quantized.size - bits.sum(dtype=np.int64) / 8 < UNPACK_BYTES * (len(widths) + 1):
        return builder.constant(weights.quantized)
    if weights.strides is not None:
        return _by_weight(builder, layer, weights, weights.strides).name
    if (axis := layer.view_order[1] - 1) == 0 or layer.groups == 1:
        return _by_channel(builder, weights.quantized, bits[:, 0], axis, tables).name
    # The channels lie on two axes.
    order = layer.view_order
    rows = weights.quantized.reshape(layer.view_shape).transpose(order)
    joined = _by_channel(builder, rows.reshape(bits.shape), bits[:, 0], 0, tables)
    return (
        joined.reshape(*rows.shape)
        .transpose(*np.argsort(order).tolist())
        .reshape(*layer.weight.shape)
        .name
    )


def _by_channel(
    builder: Builder, quantized: Array, widths: Array, axis: int, tables: bool
) -> Tensor:
    parts = [
        _signed(builder, quantized.compress(widths == width, axis), int(width), tables)
        for width in np.unique(widths)
    ]
    places = np.argsort(np.argsort(widths, kind="stable"))
    indices = parts[0].constant(places, np.min_scalar_type(places.max())).to(np.int32)
    return concat(parts, axis).op("Gather", indices, axis=axis or None)


def _by_weight(builder: Builder, layer: Layer, weights: QuantizedWeights, strides: Array) -> Tensor:
    """Every weight's low bits, a one-bit mask of the wide weights, and their other bits."""
    low, high = int(weights.bits.min()), int(weights.bits.max())
    quantized, wide, half = weights.quantized.astype(np.int16), weights.bits == high, 2 ** (low - 1)
    digits = np.where(wide, quantized % 2**low - half, quantized // layer.per_weight(strides))
    narrow = _signed(builder, digits.astype(np.int8).reshape(layer.view_shape), low)
    mask = unpacked(builder, wide.astype(np.uint8).reshape(layer.view_shape), 1)
    # A NonZero would need less memory, but onnxruntime does not fold it.
    places = mask.reshape(-1).to(np.int32).op("CumSum", np.int32(0), exclusive=1)
    upper = _signed(builder, np.pad(quantized[wide] >> low, (0, 1)).astype(np.int8), high - low)
    narrow, upper = narrow.to(np.int32), upper.to(np.int32) * 2**low + half
    whole = upper.op("Gather", places.reshape(*layer.view_shape)) + narrow
    spaced = narrow * narrow.constant(layer.along_channels(strides), np.uint8).to(np.int32)
    return whole.where(mask.to(np.bool_), spaced).to(np.int8).reshape(*quantized.shape)


def _signed(builder: Builder, quantized: Array, bits: int, tables: bool = False) -> Tensor:
    if quantized.size * (8 - bits) / 8 < UNPACK_BYTES:
        return Tensor(builder, builder.constant(quantized), np.int8)
    if bits in _NATIVE and builder.opset >= _NATIVE[bits][1]:
        dtype = _NATIVE[bits][0]
        return Tensor(builder, builder.constant(quantized.astype(dtype)), dtype).to(np.int8)
    if tables:
        return _looked_up(builder, quantized, bits)
    offset = 2 ** (bits - 1)
    return unpacked(builder, (quantized + np.int8(offset)).view(np.uint8), bits, offset)


def _looked_up(builder: Builder, quantized: Array, bits: int) -> Tensor:
    """In planes of 1, 2 and 4 bits, lowest first. A table gives the values that each byte holds."""
    padded = np.pad(quantized.reshape(-1), (0, -quantized.size % 8)).view(np.uint8)
    pieces = []
    for piece in np.split(padded, range(_PIECE, padded.size, _PIECE)):
        planes, done = [], 0
        for width in (width for width in (1, 2, 4) if bits & width):
            shifts, mask = np.arange(0, 8, width, dtype=np.uint8), 2**width - 1
            packed = ((piece >> done) & mask).reshape(-1, len(shifts)) @ (1 << shifts)
            table = (np.arange(256, dtype=np.uint8)[:, None] >> shifts) & mask
            spare = 8 - width if done + width == bits else 0  # the highest plane has the sign
            table = (table << spare).view(np.int8) >> spare << done
            axes = [2] * (width.bit_length() - 1)
            indices = Tensor(builder, builder.constant(packed.reshape(-1, *axes)), np.uint8)
            stored = indices.constant(table.reshape(256, *[2] * (3 - len(axes))), np.int8)
            planes.append(stored.op("Gather", indices.to(np.int32)))
            done += width
        pieces.append(reduce(lambda low, high: low.op("BitwiseOr", high), planes))
    values = concat(pieces, 0) if len(pieces) > 1 else pieces[0]
    if quantized.size % 8:
        values = values.reshape(-1).op("Slice", np.array([0]), np.array([quantized.size]))
    return values.reshape(*quantized.shape)


def unpacked(builder: Builder, values: Array, bits: int, offset: int = 0) -> Tensor:
    """Undoes `pack_bits`, to int8: each row's number starts in one byte and may end in the next."""
    if values.size > _PIECE:
        axis = int(np.argmax(values.shape))
        count = min(-(-values.size // _PIECE), values.shape[axis])
        pieces = np.array_split(values, count, axis)
        return concat([unpacked(builder, piece, bits, offset) for piece in pieces], axis)
    stored = pack_bits(values, bits)
    packed = Tensor(builder, builder.constant(stored if 8 % bits else stored[:, None]), np.uint8)
    byte, shift = np.divmod(np.arange(8, dtype=np.int32) * bits, 8)
    shift = shift.astype(np.uint8)[:, None]
    if 8 % bits:
        first = packed.op("Gather", byte).op("BitShift", shift, direction="RIGHT")
        rest = packed.op("Gather", np.minimum(byte + 1, bits - 1))
        rest = rest.op("BitShift", np.minimum(8 - shift, 7), direction="LEFT")
        numbers = (first % 2**bits).to(np.int32) + (rest % 2**bits).to(np.int32)
    else:  # two shifts are faster than a Mod
        numbers = packed.op("BitShift", 8 - bits - shift[: 8 // bits], direction="LEFT")
        numbers = numbers.op("BitShift", np.uint8(8 - bits), direction="RIGHT")
    numbers = (numbers.to(np.int32) - offset if offset else numbers).to(np.int8)
    if values.size % 8:
        numbers = numbers.reshape(-1).op("Slice", np.array([0]), np.array([values.size]))
    return numbers.reshape(*values.shape)


def spread_over_passes(builder: Builder) -> None:
    """Make each share of a written model's packed weights wait for a later pass of folding.

    An operand of its first nodes goes through an Expand to the shape [1]. That changes
    nothing, but the runtime learns the shape only in that pass.
    """
    constants, nodes = builder.constants, builder.nodes
    firsts = defaultdict(list)
    for node in (n for n in nodes if n.op_type in ("BitShift", "Gather", "Cast")):
        if constants.keys() >= set(node.input) and constants[node.input[0]].dtype == np.uint8:
            firsts[node.input[0]].append(node)
    names = list(firsts)  # as they were written, so that a layer is finished before the next
    sizes = np.array([constants[name].size for name in names], np.int64)
    ends = np.cumsum(_SHRINKAGE ** np.arange(np.clip(sizes.sum() // _PASS_BYTES, 1, _PASSES)))
    passes = np.searchsorted(ends / ends[-1] * sizes.sum(), np.cumsum(sizes) - sizes / 2)
    builder.nodes, shape = [], builder.constant(np.array([1]))
    for later in np.unique(passes)[1:]:
        shape = _next_pass(builder, shape)
        delayed = cache(partial(builder.op, "Expand"))
        for node in (n for name in compress(names, passes == later) for n in firsts[name]):
            node.input[-1] = delayed(node.input[-1], shape)
    builder.nodes += nodes


def _next_pass(builder: Builder, shape: str) -> str:
    """The shape [1] again. What comes out of a folded If is itself folded in the next pass."""
    value = numpy_helper.from_array(np.array([True]))
    # The Abs keeps the runtime from inferring the result's shape ahead of time.
    true = builder.op("ConstantOfShape", builder.op("Abs", shape), value=value)

    def branch() -> onnx.GraphProto:
        node = helper.make_node("Shape", [true], [builder.names.fresh("v")])
        return helper.make_graph([node], _DELAY, [], [tensor_info(node.output[0], np.int64)])

    return builder.op("If", true, then_branch=branch(), else_branch=branch())


@node_pass("If")
def drop_delays(editor: Editor, node: gs.Node) -> bool:
    """Undoes the waiting in a loaded file."""
    if node.attrs["then_branch"].name != _DELAY:
        return False
    editor.add("Identity", np.array([1]), out=editor.detach(*nodes_inside(node), node))
    return True
