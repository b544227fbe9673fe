"""Forms that change no value, and keep onnxruntime's optimizer from undoing the placement."""

from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.builder import Builder
from onnxq.graph.edit import producer, value_readers
from onnxq.graph.interface import fixed_sizes
from onnxq.graph.layers import Layer
from onnxq.graph.ops import Kernel, op_of
from onnxq.place.kernels import keeps_own_layout
from onnxq.spec.model import Placement, QuantizedWeights
from onnxq.spec.targets import Target


def needs_gemm(layer: Layer, weights: QuantizedWeights, target: Target) -> bool:
    """Where it knows the shapes, onnxruntime would join a MatMul and its Add into a float Gemm.

    With int8 activations, the Reshape that it adds for that can keep the model from loading.
    """
    wanted = target.reshape_layers or fixed_sizes(layer.input.shape) is not None
    return layer.op == "MatMul" and weights.bias is not None and wanted


def write_as_gemm(
    builder: Builder, layer: Layer, rows: str, leading: str, operands: Sequence[str], out: str
) -> None:
    """A MatMul whose input is given as a matrix, and as the sizes that became its rows."""
    product = builder.op("Gemm", rows, *operands, name=layer.name)
    sizes = [size if isinstance(size, int) and size else -1 for size in layer.output.shape or ()]
    if sizes and sizes[:-1].count(-1) <= 1:
        shape = builder.constant(np.array([*sizes[:-1], layer.channels]))
    else:
        shape = builder.op("Concat", leading, np.array([layer.channels]), axis=0)
    builder.op("Reshape", product, shape, allowzero=int(builder.makes(shape)), out=out)


class Barriers:
    """Nodes that do nothing but hide the integer part of a model from a float node."""

    def __init__(self, builder: Builder, placement: Placement, target: Target) -> None:
        self._builder, self._placement, self._target = builder, placement, target
        self._sums: dict[str, str] = {}

    def operands(self, node: gs.Node, values: Sequence[str]) -> list[str]:
        """What a float node is to read, given the values of its inputs."""
        guarded = [
            self._behind_sum(value)
            if self._must_hide_dq(node, tensor) or self._must_hide_gemm(node, tensor)
            else value
            for tensor, value in zip(node.inputs, values, strict=True)
        ]
        if keeps_own_layout(node) and self._placement.reads:
            guarded[0] = self._behind_reshape(node.inputs[0], guarded[0])
        return guarded

    def _behind_reshape(self, tensor: gs.Tensor, value: str) -> str:
        """No layout passes a Flatten. A Reshape alone is dropped where the sizes are known."""
        builder, sizes = self._builder, fixed_sizes(tensor.shape)
        maker = next((node for node in reversed(builder.nodes) if value in node.output), None)
        if maker and maker.op_type == "DequantizeLinear" and self._target.integer_ops:
            # On the integers, so that the node still reads a DQ.
            quantized = self._behind_reshape(tensor, maker.input[0])
            return builder.op("DequantizeLinear", quantized, *maker.input[1:])
        shape = builder.op("Shape", value) if sizes is None else sizes
        return builder.op("Reshape", builder.op("Flatten", value), shape, allowzero=1)

    def _must_hide_dq(self, node: gs.Node, tensor: gs.Tensor) -> bool:
        """onnxruntime quantizes a float layer between a DQ and a Q, and copies a DQ per reader."""
        held, source = self._placement.held, tensor
        while not held(source.name) and (maker := producer(source)) is not None:
            if op_of(maker).kernel is not Kernel.MOVES:
                break
            source = maker.inputs[0]
        float_readers = [n for n in value_readers(tensor) if n.name not in self._placement.reads]
        exposed = op_of(node).product or (source is tensor and len(float_readers) > 1)
        # From opset 21 it puts an int8 Q of its own after a move, and then fails to make it uint8.
        moves = op_of(node).kernel is Kernel.MOVES or node.op == "MatMul"
        clashes = self._target.activations.signed and self._builder.opset >= 21 and source is tensor
        breaks = _is_misfused(node) or (clashes and moves)
        return held(source.name) is not None and (breaks or (exposed and self._target.float_layers))

    def _must_hide_gemm(self, node: gs.Node, tensor: gs.Tensor) -> bool:
        """Before a Relu or Clip that no Q follows, onnxruntime leaves an integer Gemm in float."""
        maker, reads = producer(tensor), self._placement.reads
        if maker is None or maker.op != "Gemm" or maker.name not in reads:
            return False
        clamps = op_of(node).kernel is Kernel.CLAMPS and bool(value_readers(node.outputs[0]))
        return clamps and self._target.float_layers and not self._placement.held(tensor.name)

    def _behind_sum(self, value: str) -> str:
        if value not in self._sums:
            self._sums[value] = self._builder.op("Sum", value)
        return self._sums[value]


def _is_misfused(node: gs.Node) -> bool:
    """The integer AveragePool has no `dilations`, and counts what `ceil_mode` adds as padding."""
    miscounts = node.attrs.get("ceil_mode") and node.attrs.get("count_include_pad")
    return node.op == "AveragePool" and bool(miscounts or "dilations" in node.attrs)
