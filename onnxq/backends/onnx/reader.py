"""Reading the layers of a quantized file, whichever tool wrote it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeGuard

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from onnxq.graph.builder import Builder
from onnxq.graph.edit import all_nodes, constant, operand, producer, readers, variables
from onnxq.graph.interface import Array
from onnxq.graph.layers import is_bulky
from onnxq.graph.ops import Kernel, op_of
from onnxq.graph.program import is_sub_byte
from onnxq.numerics.qparams import QParams, QuantSpec
from onnxq.runtime.session import INT8_ACCURACY_LEVEL, Session

# Ops that hold their own qparams: the operands with the quantized weight and its scales.
_FUSED = {
    "ConvInteger": (1, None),
    "MatMulInteger": (1, None),
    "QLinearConv": (3, 4),
    "QLinearMatMul": (3, 4),
    "com.microsoft.QGemm": (3, 4),
}
_INTEGER_LSTM = "com.microsoft.DynamicQuantizeLSTM"  # which has two weights, each transposed
_SUB_BYTE_TYPES = (TensorProto.INT2, TensorProto.UINT2, TensorProto.INT4, TensorProto.UINT4)
_UNPACKERS = ("BitShift", "BitwiseAnd", "Cast", "Mul", "Pow", "Reshape", "Slice", "Unsqueeze")
_CARRIERS = ("Identity", "Reshape", "Transpose")


@dataclass(frozen=True)
class StoredLayer:
    node: gs.Node
    values: Array  # quantized, or the weights themselves where they are float
    scales: Array | None  # flat; None where they are float, or applied elsewhere
    input: QParams | None  # None where the layer reads floats, or has dynamic scales
    integer: bool  # in its arithmetic

    @property
    def bits(self) -> int | None:
        """The fewest bits that hold every value. None for float weights."""
        if self.values.dtype.kind == "f":
            return None
        low, high = int(self.values.min(initial=0)), int(self.values.max(initial=0))
        return max(max(high, -low - 1).bit_length() + (self.values.dtype.kind != "u"), 2)


class Constants:
    """The tensors that a runtime works out at load, such as unpacked weights."""

    def __init__(self, graph: gs.Graph) -> None:
        self._builder = Builder.beside(graph)
        for node in all_nodes(graph):
            known = all(self._builder.makes(t.name) for t in variables(node.inputs))
            if known and not op_of(node).random and not any(node.subgraphs()):
                self._builder.copy(node)

    def __contains__(self, tensor: gs.Tensor) -> bool:
        return constant(tensor) is not None or self._builder.makes(tensor.name)

    def __getitem__(self, tensor: gs.Tensor) -> Array:
        maker = producer(tensor)
        if maker and maker.op == "Cast" and maker.attrs["to"] in _SUB_BYTE_TYPES:
            return self[maker.inputs[0]]  # onnxruntime hands back no such type
        if (values := constant(tensor)) is None:
            session = Session(self._builder.finish([], [tensor.name]), threads=1, plain=True)
            values = session.run({})[tensor.name]
        return values.astype(values.dtype.name[:-1] + "8") if is_sub_byte(values) else values


def read_layers(graph: gs.Graph) -> Iterator[StoredLayer]:
    constants = Constants(graph)
    for node in all_nodes(graph):
        if node.op in _FUSED:
            at, slot = _FUSED[node.op]
            if node.inputs[at] in constants:
                found = _fused_scales(node, slot, constants)
                qparams = None if slot is None else _clipped_qparams(node, constants)
                yield StoredLayer(node, constants[node.inputs[at]], found, qparams, True)
        elif node.op == _INTEGER_LSTM:
            for weight, scale in ((node.inputs[a], node.inputs[b]) for a, b in ((1, 8), (2, 10))):
                if weight in constants and scale in constants:
                    values = constants[weight].swapaxes(1, 2)
                    yield StoredLayer(node, values, constants[scale].reshape(-1), None, True)
        elif node.op == "com.microsoft.MatMulNBits":
            if all(tensor in constants for tensor in node.inputs[1:3]):
                packed, by_block = (constants[tensor] for tensor in node.inputs[1:3])
                rows = _split_bytes(packed, node.attrs.get("bits", 4))[:, : node.attrs["K"]]
                integer = node.attrs.get("accuracy_level") == INT8_ACCURACY_LEVEL
                yield StoredLayer(node, rows.T, by_block.reshape(-1), None, integer)
        elif op_of(node).lookup:
            yield from _table(node, constants)
        elif not all(tensor in constants for tensor in node.inputs):
            slots = (operand(node, slot) for slot in op_of(node).weights)
            for weight in (t for t in slots if t is not None and t in constants):
                qparams = qparams_of(node.inputs[0], constants)
                values, scales = _stored_weight(weight, constants)
                source = _maker(weight)
                integer = _is_dequantizer(source) and bool(
                    qparams or source.attrs.get("block_size")
                )
                yield StoredLayer(node, values, scales, qparams, integer)
            yield from _operands(node, constants)


def _fused_scales(node: gs.Node, slot: int | None, constants: Constants) -> Array | None:
    """An op without a `slot` for them gives a sum, which is cast and multiplied by both scales."""
    if slot is not None:
        return constants[node.inputs[slot]].reshape(-1)
    scalers = (n for cast in readers(node.outputs[0]) for n in readers(cast.outputs[0]))
    products = (producer(n.inputs[1]) for n in scalers if n.op == "Mul")
    factors = (tensor for n in products if n is not None and n.op == "Mul" for tensor in n.inputs)
    return next((constants[t].reshape(-1) for t in factors if t in constants), None)


def restores_rows(node: gs.Node) -> bool:
    """Whether it is a Mul by what the rows of a dynamically quantized input were divided by."""
    divisions = (n for n in readers(node.inputs[-1]) if node.op == "Mul" and n.op == "Div")
    return any(n.op == "DynamicQuantizeLinear" for d in divisions for n in readers(d.outputs[0]))


def _stored_weight(tensor: gs.Tensor, constants: Constants) -> tuple[Array, Array | None]:
    """Quantized values and scales behind a DQ or a Mul. Failing that, the float values and None."""
    node = _maker(tensor)
    if _is_dequantizer(node):
        return constants[node.inputs[0]], constants[node.inputs[1]].reshape(-1)
    cast = _maker(node.inputs[0]) if node is not None and node.op == "Mul" else None
    if node and cast and (cast.op == "Cast" or _is_dequantizer(cast)):
        return constants[cast.inputs[0]], constants[node.inputs[1]].reshape(-1)
    return constants[tensor], None


def channel_values(
    tensor: gs.Tensor, axis: int, constants: Constants
) -> tuple[Array, Array] | None:
    """Quantized values less their zero points, and float64 scales: one, or one along `axis`.

    None unless the tensor is a constant that comes straight from such a DQ.
    """
    node = producer(tensor)
    if not _is_dequantizer(node) or tensor not in constants:
        return None
    values, scales = constants[node.inputs[0]], constants[node.inputs[1]]
    if scales.size != 1 and (scales.ndim != 1 or node.attrs.get("axis", 1) % values.ndim != axis):
        return None
    if values.dtype.kind not in "iu" or not ((scales > 0) & (scales < np.inf)).all():
        return None
    if (zero := operand(node, 2)) is not None and (zeros := constants[zero]).any():
        wider = np.promote_types(values.dtype, np.int16)
        values = values.astype(wider) - zeros.reshape(-1, *[1] * (values.ndim - axis - 1))
    return values, scales.reshape(-1).astype(np.float64)


def qparams_of(tensor: gs.Tensor, constants: Constants) -> QParams | None:
    """The qparams that a tensor was just dequantized with."""
    node = producer(tensor)
    while node is not None and op_of(node).kernel is Kernel.MOVES and not op_of(node).homogeneous:
        node = producer(node.inputs[0])
    return _clipped_qparams(node, constants) if _is_dequantizer(node) else None


def stated_qparams(node: gs.Node, constants: Constants) -> QParams | None:
    """From a node whose second and third operands are a scale and a zero point."""
    if not all(tensor in constants for tensor in node.inputs[1:3] if tensor.name):
        return None
    scale = constants[node.inputs[1]].reshape(-1)[0]
    zero = np.zeros((), np.uint8) if (given := operand(node, 2)) is None else constants[given]
    if zero.dtype.kind not in "iu":
        return None
    zero_point = int(zero.reshape(-1)[0])
    return QParams(float(scale), zero_point, QuantSpec.stored_as(zero.dtype, zero_point))


def _clipped_qparams(node: gs.Node, constants: Constants) -> QParams | None:
    """The stated qparams, with only the bits that the Clips before the node leave."""
    if (qparams := stated_qparams(node, constants)) is None:
        return None
    top = qparams.spec.highest
    source = producer(node.inputs[0])
    while source is not None and source.op in ("Clip", "Pad"):
        if source.op == "Clip" and (bound := operand(source, 2)) is not None:
            top = min(top, int(constants[bound]))
        source = producer(source.inputs[0])
    return replace(qparams, spec=qparams.spec.with_bits(top.bit_length() + qparams.spec.signed))


def _table(node: gs.Node, constants: Constants) -> Iterator[StoredLayer]:
    table, ids = node.inputs
    if table not in constants or ids in constants:
        return
    if (reached := _block_dequantizer(node.outputs[0])) is not None:
        yield from _block_table(node, *reached, constants)
        return
    values, scales = _stored_weight(table, constants)
    quantized = values.dtype.kind != "f"
    if values.ndim < 2 or values.shape[-1] == 1 or (quantized and values.itemsize > 1):
        return
    for scaler in (n for cast in readers(node.outputs[0]) for n in readers(cast.outputs[0])):
        rows = producer(scaler.inputs[-1])
        if scaler.op == "Mul" and rows and op_of(rows).lookup and rows.inputs[0] in constants:
            scales = constants[rows.inputs[0]].reshape(-1) if quantized else None
    yield StoredLayer(node, values, scales, None, False)


def _block_dequantizer(rows: gs.Tensor) -> tuple[gs.Node, gs.Tensor] | None:
    """The DQ with blocks that a table's rows go to once they are unpacked, and what it reads."""
    while len(after := readers(rows)) == 1 and after[0].op in _UNPACKERS:
        rows = after[0].outputs[0]
    found = len(after) == 1 and _is_dequantizer(after[0]) and after[0].attrs.get("block_size")
    return (after[0], rows) if found else None


def _block_table(
    node: gs.Node, dq: gs.Node, rows: gs.Tensor, constants: Constants
) -> Iterator[StoredLayer]:
    """The tables of its scales and zero points are no layers."""
    if rows is dq.inputs[0] and (packed := constants[node.inputs[0]]).ndim == 3:
        values = _split_bytes(packed, 8 * packed.shape[-1] // dq.attrs["block_size"])
        cut = producer(rows)
        if cut is not None and cut.op == "Slice":  # of what pads the last block
            values = values[:, : constants[cut.inputs[2]][0]]
        yield StoredLayer(node, values, None, None, False)


def _split_bytes(packed: Array, bits: int) -> Array:
    """A row of values for each row of bytes, whose lowest bits come first."""
    parts = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, max(bits, 1))]
    return np.stack(parts, axis=-1).reshape(len(packed), -1)


def _operands(node: gs.Node, constants: Constants) -> Iterator[StoredLayer]:
    """The large operands of any other op that are stored quantized."""
    for slot, tensor in enumerate(node.inputs):
        if slot in op_of(node).weights or tensor not in constants:
            continue
        stored, maker = tensor, _maker(tensor)
        if maker is None or not (maker.op == "Mul" or _is_dequantizer(maker)):
            continue
        if _is_dequantizer(maker) and (first := _maker(maker.inputs[0])):
            stored = first.inputs[0] if first.op == "QuantizeLinear" else tensor
        values, scales = _stored_weight(stored, constants)
        if scales is not None and values.itemsize == 1 and is_bulky(values, flat_too=True):
            yield StoredLayer(node, values, scales, None, False)


def _is_dequantizer(node: gs.Node | None) -> TypeGuard[gs.Node]:
    return node is not None and node.op.endswith("DequantizeLinear")


def _maker(tensor: gs.Tensor) -> gs.Node | None:
    node = producer(tensor)
    while node is not None and node.op in _CARRIERS:
        node = producer(node.inputs[0])
    return node
