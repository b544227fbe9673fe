"""Reading each layer's result out of a quantized model.

A result is read behind its own QuantizeLinear. onnxruntime then still fuses the layer, so that
the values come from the integer kernel that users get.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.autodiff.tracing import Example, trace
from onnxq.backends.onnx.reader import Constants, qparams_of
from onnxq.backends.onnx.records import IntegerIO
from onnxq.graph.builder import Builder, value_info
from onnxq.graph.edit import readers
from onnxq.graph.interface import Array, Feed, Shapes
from onnxq.graph.layers import Layer
from onnxq.graph.ops import Kernel, op_of
from onnxq.runtime.session import Session

_QUANTIZING = ("QuantizeLinear", "DequantizeLinear")


class Taps:
    """The quantized model, run for its float outputs and for the results of `layers`."""

    def __init__(
        self,
        graph: gs.Graph,
        ports: IntegerIO,
        nodes: Mapping[Layer, gs.Node],
        shapes: Shapes,
        example: Feed,
    ) -> None:
        builder, inputs = Builder.holding(graph), [value_info(t) for t in graph.inputs]
        seen, constants = trace(builder, inputs, ports.encode(example)), Constants(graph)
        self._tensors: dict[str, str] = {}
        for layer, node in nodes.items():
            wanted = shapes[layer.output.name]
            passed = _chain(layer, node, wanted, seen, constants)
            if usable := [n for n in passed if _holds_result(n, layer, wanted, seen)]:
                self._tensors[layer.name] = _as_floats(usable[-1], builder)
        self._ports, self._outputs = ports, [tensor.name for tensor in graph.outputs]
        names = dict.fromkeys([*self._outputs, *self._tensors.values()])
        self._session = Session(builder.finish(inputs, list(names)))

    @property
    def layers(self) -> list[str]:
        """Those whose results were found."""
        return list(self._tensors)

    def run(self, feed: Feed) -> tuple[dict[str, Array], Feed]:
        """The results by layer, and the model's outputs."""
        values = self._session.run(self._ports.encode(feed))
        results = {layer: values[tensor] for layer, tensor in self._tensors.items()}
        return results, self._ports.decode({name: values[name] for name in self._outputs})


def in_float_shape(result: Array, layer: Layer, shape: tuple[int, ...]) -> Array | None:
    """Without the channels that were added as padding. None if it is not that tensor at all."""
    if not _fits(result.shape, layer, shape):
        return None
    kept = result[:, : shape[1]] if layer.channel_axis == 1 else result.reshape(shape)
    return kept.astype(np.float32, copy=False)


def _fits(found: tuple[int, ...], layer: Layer, wanted: tuple[int, ...]) -> bool:
    if layer.channel_axis != 1:  # a MatMul may have become a Gemm on flattened rows
        return found[-1:] == wanted[-1:] and math.prod(found) == math.prod(wanted)
    return found[:1] + found[2:] == wanted[:1] + wanted[2:] and found[1:2] >= wanted[1:2]


def _chain(
    layer: Layer,
    node: gs.Node,
    wanted: tuple[int, ...],
    seen: Mapping[str, Example],
    constants: Constants,
) -> Iterator[gs.Node]:
    """The layer's node, and those after it that do what the prepared float layer does alone."""
    clamped = False
    while True:
        yield node
        tensor = _output(node)
        following = [reader for reader in readers(tensor) if not op_of(reader).shape_only]
        if tensor.name not in seen or len(following) != 1:
            return
        fits = _fits(seen[tensor.name].shape, layer, wanted)
        previous, node = node, following[0]
        if _kind(node) in _QUANTIZING or op_of(node).copies:
            # A second quantizer straight after the first belongs to the layer that reads it.
            goes_on = not (fits and _kind(previous) == "DequantizeLinear")
        elif op_of(node).kernel is Kernel.CLAMPS:
            goes_on = clamped = _is_clamped(layer) or seen[tensor.name].dtype != np.float32
        elif op_of(node).affine:
            qparams = qparams_of(tensor, constants)  # one that starts at zero does a Relu's work
            clamped |= (
                qparams is not None
                and qparams.zero_point == qparams.spec.lowest
                and _is_clamped(layer)
            )
            applies_scales = previous.op == "Cast" and node.op == "Mul"
            goes_on = applies_scales or (not clamped and _was_folded(node, layer, seen, constants))
        else:
            goes_on = op_of(node).kernel is Kernel.MOVES and not fits
        if not goes_on:
            return


def _is_clamped(layer: Layer) -> bool:
    return all(op_of(node).kernel is Kernel.CLAMPS for node in readers(layer.output))


def _was_folded(
    node: gs.Node, layer: Layer, seen: Mapping[str, Example], constants: Constants
) -> bool:
    """Whether the node works with one constant per channel, as a bias or a BatchNorm does."""
    fixed = [seen[t.name].shape for t in node.inputs if t in constants and t.name in seen]
    per_channel = all(math.prod(shape) in (1, layer.channels) for shape in fixed)
    # The float layer's own follower of this kind would stand in the file as well.
    remains = any(reader.op == node.op != "Add" for reader in readers(layer.output))
    return len(fixed) == len(node.inputs) - 1 and per_channel and not (layer.weight_only or remains)


def _holds_result(
    node: gs.Node, layer: Layer, wanted: tuple[int, ...], seen: Mapping[str, Example]
) -> bool:
    if (example := seen.get(_output(node).name)) is None or example.dtype is None:
        return False
    # A DQ may read its values with another scale, and so do the work of an activation.
    real = example.dtype.kind == "f" and not _follows_quantizer(node)
    return (real or _quantizer_of(node) is not None) and _fits(example.shape, layer, wanted)


def _follows_quantizer(node: gs.Node) -> bool:
    source = node.inputs[0].inputs
    return _kind(node) == "DequantizeLinear" and bool(source and _quantizer_of(source[0]))


def _quantizer_of(node: gs.Node) -> gs.Node | None:
    """The QuantizeLinear whose values the node makes, or clips."""
    while node.op == "Clip" and node.inputs[0].inputs:
        node = node.inputs[0].inputs[0]
    return node if _kind(node) == "QuantizeLinear" else None


def _as_floats(node: gs.Node, builder: Builder) -> str:
    if (quantizer := _quantizer_of(node)) is None:
        return _output(node).name
    qparams = [builder.use(tensor) for tensor in quantizer.inputs[1:]]
    axes = {key: value for key, value in quantizer.attrs.items() if key in ("axis", "block_size")}
    quantized = _output(node).name
    return builder.op("DequantizeLinear", quantized, *qparams, domain=quantizer.domain, **axes)


def _output(node: gs.Node) -> gs.Tensor:
    return next(tensor for tensor in node.outputs if tensor.name)


def _kind(node: gs.Node) -> str:
    """onnxruntime has a Q and a DQ of its own domain."""
    return node.op.rpartition(".")[2]
