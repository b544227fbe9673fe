"""A layer's weights and bias, in the forms that keep each kind of kernel fast."""

import numpy as np
from onnx import TensorProto

from onnxq.emit.unpack import write_codes
from onnxq.graph.builder import Builder
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.scheme.encodings import LayerCodes
from onnxq.scheme.targets import Target


def _stored_codes(builder: Builder, layer: Layer, encoded: LayerCodes, target: Target) -> str:
    return (
        write_codes(builder, layer, encoded) if target.packing else builder.constant(encoded.codes)
    )


def integer_operands(
    builder: Builder,
    layer: Layer,
    encoded: LayerCodes,
    input_step: float,
    target: Target,
    phases: int,
) -> list[str]:
    """The weight and any bias, as the DQ nodes that fuse into an integer kernel."""
    codes = _stored_codes(builder, layer, encoded, target)
    per_channel = target.per_channel and not layer.batched and layer.channels > 1
    axis = layer.view_order[1] - 1
    scattered = layer.op == "ConvTranspose" and layer.groups > 1  # its channels lie on no one axis
    per_channel &= not (scattered and (encoded.steps == encoded.steps[0]).all())
    if scattered and per_channel:
        weight = folded_weight(builder, layer, encoded, target)
    elif per_channel:
        steps = _repeating(builder, encoded.steps, phases)
        weight = builder.op(
            "DequantizeLinear", codes, steps, np.zeros(layer.channels, np.int8), axis=axis
        )
    else:
        weight = builder.op("DequantizeLinear", codes, encoded.steps[0], np.int8(0))
    if encoded.bias is None:
        return [weight]
    # The exact float32 product, or the kernel's own sum would be shifted.
    bias_steps = encoded.steps * np.float32(input_step)
    if not target.integer_bias:
        return [weight, builder.constant(encoded.bias.astype(np.float32) * bias_steps)]
    steps = (
        _repeating(builder, bias_steps, phases) if per_channel else builder.constant(bias_steps[0])
    )
    return [
        weight,
        builder.op("DequantizeLinear", encoded.bias, steps, axis=0 if per_channel else None),
    ]


def folded_weight(builder: Builder, layer: Layer, encoded: LayerCodes, target: Target) -> str:
    """Float weights that the runtime works out once, at load. A DQ would run every time."""
    codes = _stored_codes(builder, layer, encoded, target)
    if target.casts:
        values = builder.op("Cast", codes, to=TensorProto.FLOAT)
    else:
        values = builder.op("DequantizeLinear", codes, np.float32(1), np.int8(0))
    if (encoded.steps == encoded.steps[0]).all():
        return builder.op("Mul", values, encoded.steps[0])
    steps, shape = layer.along_channels(encoded.steps), layer.weight.shape
    if layer.view_shape == (1, *shape):
        return builder.op("Mul", values, _shaped_steps(builder, layer, steps[0]))
    viewed = builder.op("Reshape", values, np.array(layer.view_shape))
    return builder.op("Reshape", builder.op("Mul", viewed, steps), np.array(shape))


def look_up(
    builder: Builder, layer: Layer, encoded: LayerCodes, target: Target, ids: str, out: str
) -> None:
    """An embedding: only the rows that are asked for become floats."""
    codes = _stored_codes(builder, layer, encoded, target)
    rows = builder.op("Gather", codes, ids, name=layer.name)
    by_row = encoded.steps.reshape(-1, *[1] * (layer.weight.ndim - 1))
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
