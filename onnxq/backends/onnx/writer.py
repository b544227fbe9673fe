"""The walk that writes a graph's nodes with QuantizeLinear and DequantizeLinear around them."""

from collections.abc import Iterable

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.backends.onnx.weights import folded_weight, integer_operands, look_up
from onnxq.backends.onnx.workarounds import Barriers, needs_gemm, write_as_gemm
from onnxq.errors import InputError
from onnxq.graph.builder import Builder, Operand
from onnxq.graph.edit import clamp_bounds, constant, nodes_inside, reads, value_readers, variables
from onnxq.graph.layers import Layer, StoredOperand, all_layers_of, layers_of
from onnxq.graph.ops import Kernel, op_of
from onnxq.numerics.qparams import QParams
from onnxq.spec.model import Lowered, QuantizedModel, QuantizedWeights, Quantizer
from onnxq.spec.targets import Scheme


def emit(model: QuantizedModel, scheme: Scheme) -> Builder:
    """The whole quantized model."""
    lowered = model.lowered
    builder = Builder.beside(lowered.graph)
    writer = Writer(builder, model, scheme)
    for tensor in lowered.graph.inputs:
        writer.floats(tensor)
    writer.write(lowered.graph.nodes)
    for tensor in lowered.graph.outputs:
        writer.floats(tensor)
    return builder


def _check_writable(lowered: Lowered) -> None:
    """Every other quantizer has its layers' spec, or the target's."""
    for specs, known in (
        (lowered.input_specs, {"tensor"}),
        (lowered.weight_specs, {"tensor", "channel"}),
    ):
        for name, spec in specs.items():
            if spec.dynamic or spec.granularity not in known or spec.storage_bits > 8:
                raise InputError(f"{name!r} needs {spec}, which onnxq cannot write as ONNX.")


class Writer:
    """A tensor's own name holds its float value: for a coded tensor, the output of its DQ."""

    def __init__(self, builder: Builder, model: QuantizedModel, scheme: Scheme) -> None:
        _check_writable(model.lowered)
        self.builder, self.scheme = builder, scheme
        self.lowered, self.placement = model.lowered, model.placement
        self.encodings = model.encodings
        self._unrounded: dict[str, str] = {}
        self._codes: dict[tuple[str, Quantizer], str] = {}
        self._values: dict[tuple[str, Quantizer], str] = {}
        self._rows: dict[tuple[str, Quantizer], tuple[str, str]] = {}
        self._weights: dict[str, list[tuple[Layer, QuantizedWeights, str]]] = {}
        self._guards = Barriers(builder, model.placement, scheme.target)

    def write(self, nodes: Iterable[gs.Node]) -> None:
        for node in nodes:
            if node.name not in self.placement.reads:
                self._float_node(node)
            elif node.name in self.lowered.input_specs:
                self._integer_layer(layers_of(node)[0])
            elif op_of(node).kernel is Kernel.GATES:
                self._gate(node)
            elif op_of(node).kernel is Kernel.CLAMPS:
                self._clamp(node)
            elif node.op == "Pad" and self.scheme.target.integer_ops:
                self._pad(node)
            else:
                self._integer_node(node)

    def resume(self, tensor: gs.Tensor) -> None:
        """Start in mid-graph: the input `stored(tensor)` holds a coded tensor's codes."""
        if quantizer := self.placement.quantized.get(tensor.name):
            self._codes[tensor.name, quantizer] = self.builder.names.fresh("q")

    def stored(self, tensor: gs.Tensor) -> str:
        """The tensor in its smallest form: its codes if it has any, else its value."""
        quantizer = self.placement.quantized.get(tensor.name)
        return self.codes(tensor, quantizer) if quantizer else tensor.name

    def floats(self, tensor: gs.Tensor) -> str:
        quantizer = self.placement.held(tensor.name)
        return self._on_grid(tensor, quantizer) if quantizer else self.builder.use(tensor)

    def codes(self, tensor: gs.Tensor, quantizer: Quantizer) -> str:
        if (tensor.name, quantizer) not in self._codes:
            qparams = self.encodings.activations[quantizer]
            if (values := constant(tensor)) is not None:
                codes = self.builder.constant(qparams.quantize(values))
            else:
                if self.placement.held(tensor.name) is quantizer:
                    source = self._unrounded.get(tensor.name, tensor.name)
                else:
                    source = self.floats(tensor)
                codes = self._quantize(source, qparams)
            self._codes[tensor.name, quantizer] = codes
        return self._codes[tensor.name, quantizer]

    def _on_grid(self, tensor: gs.Tensor, quantizer: Quantizer) -> str:
        if (tensor.name, quantizer) not in self._values:
            own = self.placement.quantized.get(tensor.name) is quantizer
            self._values[tensor.name, quantizer] = self.builder.op(
                "DequantizeLinear",
                self.codes(tensor, quantizer),
                *_parameters(self.encodings.activations[quantizer]),
                out=tensor.name if own else "",
            )
        return self._values[tensor.name, quantizer]

    def _results(self, node: gs.Node) -> list[str]:
        """Names for the node's outputs. A coded tensor is quantized when it is first read."""
        for tensor in node.outputs:
            if tensor.name in self.placement.quantized:
                self._unrounded[tensor.name] = self.builder.names.fresh("u")
        return [self._unrounded.get(tensor.name, tensor.name) for tensor in node.outputs]

    def _integer_node(self, node: gs.Node) -> None:
        quantizers = self.placement.reads[node.name]
        for layer in (layer for layer in all_layers_of(node) if layer.slot in quantizers):
            self.builder.layer_nodes.add(node.name)
            encoded, quantizer = self.encodings.layers.get(layer.name), quantizers[layer.slot]
            # Otherwise the grid's own codes are as small, and are rounded only once.
            if encoded and (layer.shared or encoded.bits.min() < quantizer.spec.bits):
                codes = self._quantize(
                    self._folded(layer, encoded), self.encodings.activations[quantizer]
                )
                self._codes[layer.weight_tensor.name, quantizer] = codes
        inputs: list[Operand] = [
            self._on_grid(tensor, quantizers[index]) if index in quantizers else self.floats(tensor)
            for index, tensor in enumerate(node.inputs)
        ]
        self.builder.copy(node, inputs, self._results(node))

    def _integer_layer(self, layer: Layer) -> None:
        quantizer, target = self.placement.reads[layer.name][0], self.scheme.target
        step = self.encodings.activations[quantizer].scale
        encoded = self.encodings.layers[layer.name]
        operands = integer_operands(self.builder, layer, encoded, step, target, self.lowered)
        results = self._results(layer.node)
        if needs_gemm(layer, encoded, target):
            write_as_gemm(
                self.builder, layer, *self._as_rows(layer, quantizer), operands, results[0]
            )
        else:
            self.builder.copy(
                layer.node, [self._on_grid(layer.input, quantizer), *operands], results
            )

    def _as_rows(self, layer: Layer, quantizer: Quantizer) -> tuple[str, str]:
        """The layer's input as a matrix on its grid, and the sizes that became its rows."""
        if (key := (layer.input.name, quantizer)) not in self._rows:
            source, qparams = self.floats(layer.input), self.encodings.activations[quantizer]
            flat = self.builder.op("Reshape", source, np.array([-1, layer.columns]))
            rows = self.builder.op(
                "DequantizeLinear", self._quantize(flat, qparams), *_parameters(qparams)
            )
            sizes = self.builder.op("Shape", self.stored(layer.input))
            self._rows[key] = rows, self.builder.op("Slice", sizes, np.array([0]), np.array([-1]))
        return self._rows[key]

    def _quantize(self, source: str, qparams: QParams) -> str:
        codes = self.builder.op("QuantizeLinear", source, *_parameters(qparams))
        return (
            self._clip(codes, qparams, qparams.spec.lowest, qparams.spec.highest)
            if qparams.spec.narrow
            else codes
        )

    def _clamp(self, node: gs.Node) -> None:
        (source, *_), (result,) = node.inputs, node.outputs
        quantizer = self.placement.quantized[result.name]
        if self.scheme.target.integer_ops:
            qparams = self.encodings.activations[quantizer]
            low, high = qparams.quantize(np.array(clamp_bounds(node))).tolist()
            codes = self.codes(source, quantizer)
            idle = (low, high) == (qparams.spec.lowest, qparams.spec.highest)
            self._codes[result.name, quantizer] = (
                codes if idle else self._clip(codes, qparams, low, high)
            )
        elif source.name in self._unrounded and len(value_readers(source)) == 1:
            # Compilers fuse a layer, its activation and the Q after them.
            bounds = [self.floats(tensor) for tensor in node.inputs[1:]]
            self.builder.copy(node, [self._unrounded[source.name], *bounds], self._results(node))
        else:
            self._integer_node(node)

    def _pad(self, node: gs.Node) -> None:
        quantizer = self.placement.reads[node.name][0]
        _, zero = _parameters(self.encodings.activations[quantizer])
        pads, *rest = (self.floats(tensor) for tensor in node.inputs[1:])
        padded = self._codes[node.outputs[0].name, quantizer] = self.builder.names.fresh("q")
        self.builder.copy(
            node, [self.codes(node.inputs[0], quantizer), pads, zero, *rest[1:]], [padded]
        )

    def _gate(self, node: gs.Node) -> None:
        (source,), (result,) = node.inputs, node.outputs
        quantizer = self.placement.reads[node.name][0]
        if quantizer.opened or quantizer.gate is None:
            self._integer_node(node)
        elif node.op == "HardSigmoid":  # the same codes, read with another step
            self._codes[result.name, self.placement.quantized[result.name]] = self.codes(
                source, quantizer
            )
        else:  # with step 3/k and zero point k, the gate is min(code, 2k) / 2k
            qparams = self.encodings.activations[quantizer]
            clipped = self._clip(self.codes(source, quantizer), qparams, 0, 2 * qparams.zero_point)
            gate_grid = QParams(
                float(self.scheme.scale_form.snap(0.5 / qparams.zero_point, np.rint)),
                0,
                qparams.spec,
            )
            gate = self.builder.op("DequantizeLinear", clipped, *_parameters(gate_grid))
            self.builder.op(
                "Mul", self._on_grid(source, quantizer), gate, out=self._results(node)[0]
            )

    def _clip(self, codes: str, qparams: QParams, low: int, high: int) -> str:
        return self.builder.op("Clip", codes, qparams.spec.dtype(low), qparams.spec.dtype(high))

    def _float_node(self, node: gs.Node) -> None:
        if op_of(node).shape_only:
            read = self.stored if self.scheme.target.integer_ops else self.floats
            self.builder.copy(node, [read(node.inputs[0])], self._results(node))
            return
        for tensor in variables(reads(node)):
            self.floats(tensor)
        values = self._guards.operands(node, [self.floats(tensor) for tensor in node.inputs])
        inputs: list[Operand] = [*values]
        target = self.scheme.target
        for layer in all_layers_of(node):
            self.builder.layer_nodes.add(node.name)
            if encoded := self.encodings.layers.get(layer.name):
                if layer.op == "Gather" and target.casts and not isinstance(layer, StoredOperand):
                    look_up(self.builder, layer, encoded, target, values[1], *self._results(node))
                    return
                inputs[layer.slot] = self._folded(layer, encoded)
                if encoded.bias is not None:
                    inputs[2:] = [encoded.bias]
        self._define_nested_weights(node)
        self.builder.copy(node, inputs, self._results(node))

    def _define_nested_weights(self, node: gs.Node) -> None:
        """A body's weights become floats outside it, once for all that have the same numbers."""
        for layer in (layer for n in nodes_inside(node) for layer in all_layers_of(n, nested=True)):
            self.builder.layer_nodes.add(layer.node.name)
            if encoded := self.encodings.layers.get(layer.name):
                self.builder.substitutes[layer.node.name, layer.slot] = self._folded(layer, encoded)

    def _folded(self, layer: Layer, encoded: QuantizedWeights) -> str:
        made = self._weights.setdefault(layer.weight_tensor.name, [])
        for other, known, name in made:
            if np.array_equal(known.weight(other), encoded.weight(layer)):
                return name
        made.append(
            (layer, encoded, folded_weight(self.builder, layer, encoded, self.scheme.target))
        )
        return made[-1][-1]


def _parameters(qparams: QParams) -> tuple[np.float32, np.integer]:
    return np.float32(qparams.scale), qparams.spec.dtype(qparams.zero_point)
