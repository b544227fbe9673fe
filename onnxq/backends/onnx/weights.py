"""A layer's weights and bias, packed, and in the forms that keep each kind of kernel fast.

onnxruntime folds these nodes when it loads the model, and then finds an ordinary int8 layer.
"""

from functools import cached_property

import numpy as np
from onnx import TensorProto

from onnxq.backends.onnx.packing import opset_for_unpacking, write_packed
from onnxq.backends.onnx.pairs import PairGuard
from onnxq.graph.builder import Builder
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.graph.ops import op_of
from onnxq.spec.model import Lowered, QuantizedWeights
from onnxq.spec.targets import Target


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
            return write_packed(self._builder, layer, weights, self._tables)
        return self._builder.constant(weights.quantized)

    @cached_property
    def _tables(self) -> bool:
        return 0 < opset_for_unpacking(self._lowered) <= self._builder.opset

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
