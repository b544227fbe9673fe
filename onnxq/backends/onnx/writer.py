"""The walk that writes a graph's nodes with QuantizeLinear and DequantizeLinear around them."""

import math
from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.backends.onnx.blocks import BlockWriter
from onnxq.backends.onnx.dynamic import DynamicWriter
from onnxq.backends.onnx.recurrent import RecurrentWriter
from onnxq.backends.onnx.weights import WeightWriter
from onnxq.errors import InputError
from onnxq.graph import edit
from onnxq.graph.builder import Builder, Operand
from onnxq.graph.edit import clamp_bounds, constant, operand, producer, value_readers, variables
from onnxq.graph.interface import fixed_sizes
from onnxq.graph.layers import Layer, StoredOperand, all_layers_of, layers_of
from onnxq.graph.ops import IDLE_FLOOR, Kernel, op_of
from onnxq.graph.trained import Grid
from onnxq.numerics.qparams import QParams, QuantSpec
from onnxq.place import keeps_own_layout
from onnxq.spec import WIDE
from onnxq.spec.model import Lowered, Placement, QuantizedModel, Quantizer
from onnxq.spec.targets import Scheme, Target

_DYNAMIC_SPECS = (QuantSpec(dynamic=True), QuantSpec(dynamic=True, granularity="row"))


def emit(model: QuantizedModel, scheme: Scheme) -> Builder:
    """The whole quantized model."""
    _check_writable(model.lowered)
    builder = Builder.beside(model.lowered.graph)
    _write_graph(builder, model, scheme)
    return builder


def _write_graph(builder: Builder, model: QuantizedModel, scheme: Scheme) -> None:
    writer, graph = Writer(builder, model, scheme), model.lowered.graph
    for tensor in graph.inputs:
        writer.floats(tensor)
    writer.write(graph.nodes)
    for tensor in graph.outputs:
        writer.floats(tensor)


def _check_writable(lowered: Lowered) -> None:
    """The one place that refuses what a `QuantSpec` can describe and this backend cannot write."""
    for specs, split in [(lowered.input_specs, ()), (lowered.weight_specs, ("channel", "block"))]:
        for name, spec in specs.items():
            if spec.dynamic:
                fits = specs is lowered.input_specs and spec in _DYNAMIC_SPECS
            else:
                widest = WIDE if specs is lowered.input_specs else 8
                fits = spec.granularity in ("tensor", *split) and spec.storage_bits <= widest
            if not fits:
                raise InputError(f"{name!r} needs {spec}, which onnxq cannot write as ONNX.")


class Writer:
    """A tensor's own name holds its float value: for a quantized tensor, the output of its DQ."""

    def __init__(self, builder: Builder, model: QuantizedModel, scheme: Scheme) -> None:
        self.builder, self.scheme, self.target = builder, scheme, scheme.target
        self._model, self.lowered, self.placement = model, model.lowered, model.placement
        self._qparams, self._layers = model.encodings.activations, model.encodings.layers
        self._weights = WeightWriter(builder, model.lowered, scheme.target)
        self._dynamic = DynamicWriter(builder, self._weights.guard)
        self._recurrent = RecurrentWriter(
            builder, self._weights, self._dynamic, self._layers, scheme.contrib_ops
        )
        self._barriers = _Barriers(builder, model.placement, scheme.target)
        # What has been written for each tensor.
        self._unrounded: dict[str, str] = {}
        self._integers: dict[tuple[str, Quantizer], str] = {}
        self._values: dict[tuple[str, Quantizer], str] = {}
        self._rows: dict[tuple[str, Quantizer], tuple[str, str]] = {}

    def write(self, nodes: Iterable[gs.Node]) -> None:
        for node in nodes:
            if node.name in self.placement.dynamic:
                self._dynamic_layer(layers_of(node)[0])
            elif node.name in self._layers and self._layers[node.name].blocks:
                self._block_layer(layers_of(node)[0])
            elif node.name not in self.placement.reads:
                self._float_node(node)
            elif node.name in self.lowered.input_specs:
                self._integer_layer(layers_of(node)[0])
            elif node.op == IDLE_FLOOR:
                quantizer = self.placement.reads[node.name][0]
                integers = self._quantized(node.inputs[0], quantizer)
                self._integers[node.outputs[0].name, quantizer] = integers
            elif op_of(node).rounds:
                self._trained_quantizer(node)
            elif op_of(node).kernel is Kernel.GATES:
                self._gate(node)
            elif op_of(node).kernel is Kernel.CLAMPS:
                self._clamp(node)
            elif node.op == "Pad" and self.target.integer_ops:
                self._pad(node)
            else:
                self._integer_node(node)

    def resume(self, tensor: gs.Tensor) -> None:
        """Start in mid-graph: the input `stored(tensor)` holds a quantized tensor's integers."""
        if quantizer := self.placement.quantized.get(tensor.name):
            self._integers[tensor.name, quantizer] = self.builder.names.fresh("q")

    def stored(self, tensor: gs.Tensor) -> str:
        """The tensor in its smallest form: its integers if it is quantized, else its value."""
        quantizer = self.placement.quantized.get(tensor.name)
        return self._quantized(tensor, quantizer) if quantizer else tensor.name

    def floats(self, tensor: gs.Tensor) -> str:
        quantizer = self.placement.held(tensor.name)
        return self._dequantized(tensor, quantizer) if quantizer else self.builder.use(tensor)

    def _quantized(self, tensor: gs.Tensor, quantizer: Quantizer) -> str:
        if (key := (tensor.name, quantizer)) not in self._integers:
            if (values := constant(tensor)) is not None:
                made = self.builder.constant(self._qparams[quantizer].quantize(values))
            elif self.placement.held(tensor.name) is quantizer:
                made = self._q(self._unrounded.get(tensor.name, tensor.name), quantizer)
            else:
                made = self._q(self.floats(tensor), quantizer)
            self._integers[key] = made
        return self._integers[key]

    def _dequantized(self, tensor: gs.Tensor, quantizer: Quantizer) -> str:
        if (key := (tensor.name, quantizer)) not in self._values:
            own = self.placement.quantized.get(tensor.name) is quantizer
            integers, out = self._quantized(tensor, quantizer), tensor.name if own else ""
            self._values[key] = self._dq(integers, self._qparams[quantizer], out)
        return self._values[key]

    def _q(self, source: str, quantizer: Quantizer) -> str:
        qparams, spec = self._qparams[quantizer], quantizer.spec
        integers = self.builder.op("QuantizeLinear", source, *_parameters(qparams))
        return self._clip(integers, spec, spec.lowest, spec.highest) if spec.narrow else integers

    def _dq(self, integers: str, qparams: QParams, out: str = "") -> str:
        return self.builder.op("DequantizeLinear", integers, *_parameters(qparams), out=out)

    def _rounded(self, source: str, quantizer: Quantizer) -> str:
        return self._dq(self._q(source, quantizer), self._qparams[quantizer])

    def _clip(self, integers: str, spec: QuantSpec, low: int, high: int) -> str:
        return self.builder.op("Clip", integers, spec.dtype(low), spec.dtype(high))

    def _results(self, node: gs.Node) -> list[str]:
        """Names for the node's outputs. A quantized tensor gets its Q when it is first read."""
        for tensor in node.outputs:
            if tensor.name in self.placement.quantized:
                self._unrounded[tensor.name] = self.builder.names.fresh("u")
        return [self._unrounded.get(tensor.name, tensor.name) for tensor in node.outputs]

    def _integer_node(self, node: gs.Node) -> None:
        quantizers = self.placement.reads[node.name]
        for layer in (layer for layer in all_layers_of(node) if layer.slot in quantizers):
            self.builder.layer_nodes.add(node.name)
            weights, quantizer = self._layers.get(layer.name), quantizers[layer.slot]
            # Otherwise the quantizer's own integers are as small, and are rounded only once.
            smaller = weights and (layer.shared or weights.bits.min() < quantizer.spec.bits)
            if weights and smaller and not self.target.fully_integer:
                integers = self._q(self._weights.floats(layer, weights), quantizer)
                self._integers[layer.weight_tensor.name, quantizer] = integers
        inputs = [
            self._dequantized(tensor, quantizers[i]) if i in quantizers else self.floats(tensor)
            for i, tensor in enumerate(node.inputs)
        ]
        if op_of(node).quantized_gain and (offset := constant(operand(node, 2))) is not None:
            # Like a layer's bias, it is added to the products of the input and the gain.
            scale = np.float32(math.prod(self._qparams[q].scale for q in quantizers.values()))
            sums = np.clip(np.rint(offset / scale), -(2**30), 2**30).astype(np.int32)
            inputs[2] = self.builder.op("DequantizeLinear", sums, scale, np.int32(0))
        self.builder.copy(node, inputs, self._results(node))

    def _dynamic_layer(self, layer: Layer) -> None:
        node, weights = layer.node, self._layers[layer.name]
        self.builder.layer_nodes.add(layer.name)
        if op_of(node).recurrent:
            self._recurrent.write(node, list(map(self.floats, node.inputs)), self._results(node))
            return
        read = self.placement.dynamic[layer.name]
        matrix = self._weights.matrix(layer, weights)
        source, (result,) = self.floats(layer.input), self._results(layer.node)
        self._dynamic.product(layer.name, source, read, matrix, weights, result)

    def _block_layer(self, layer: Layer) -> None:
        """A Q, a Relu or a Clip right after the product would keep it from being fused."""
        builder, weights, (result,) = (
            self.builder,
            self._layers[layer.name],
            self._results(layer.node),
        )
        source = self._barriers.operand(layer.node, layer.input, self.floats(layer.input))
        builder.layer_nodes.add(layer.name)
        blocks = BlockWriter(builder, layer, weights, self.scheme)
        clipped = any(node.op in ("Relu", "Clip") for node in value_readers(layer.output))
        if op_of(layer.node).lookup:
            blocks.look_up(source, result)
        elif clipped or self.placement.reads or self.placement.quantized:
            blocks.product(source, product := builder.names.fresh("u"))
            builder.op("Sum", product, out=result)
        else:
            blocks.product(source, result)

    def _integer_layer(self, layer: Layer) -> None:
        quantizer, weights = self.placement.reads[layer.name][0], self._layers[layer.name]
        operands = self._weights.integer_operands(layer, weights, self._qparams[quantizer].scale)
        results = self._results(layer.node)
        # Where it knows the shapes, onnxruntime would join a MatMul and its Add into a float Gemm.
        # With int8 activations, the Reshape that it adds for that can keep the model from loading.
        as_gemm = self.target.reshape_layers or self.target.fully_integer
        as_gemm |= fixed_sizes(layer.input.shape) is not None
        if layer.op == "MatMul" and weights.bias is not None and as_gemm:
            self._gemm(layer, quantizer, operands, results[0])
        else:
            source = self._dequantized(layer.input, quantizer)
            self.builder.copy(layer.node, [source, *operands], results)

    def _gemm(self, layer: Layer, quantizer: Quantizer, operands: list[str], out: str) -> None:
        """A MatMul as a Gemm: the leading axes of its input become rows, and are then put back."""
        op, enclosed = self.builder.op, self.target.fully_integer  # each op in a DQ and a Q
        if (key := (layer.input.name, quantizer)) not in self._rows:
            source = layer.input
            value = self._dequantized(source, quantizer) if enclosed else self.floats(source)
            rows = self._rounded(op("Reshape", value, np.array([-1, layer.columns])), quantizer)
            whole = op("Shape", self.stored(layer.input))
            self._rows[key] = rows, op("Slice", whole, np.array([0]), np.array([-1]))
        rows, leading = self._rows[key]
        product = op("Gemm", rows, *operands, name=layer.name)
        if enclosed and (written := self.placement.quantized.get(layer.output.name)):
            product = self._rounded(product, written)
        sizes = [n if isinstance(n, int) and n else -1 for n in layer.output.shape or ()]
        if sizes and sizes[:-1].count(-1) <= 1:
            shape = self.builder.constant(np.array([*sizes[:-1], layer.channels]))
        else:
            shape = op("Concat", leading, np.array([layer.channels]), axis=0)
        op("Reshape", product, shape, allowzero=int(self.builder.makes(shape)), out=out)

    def _clamp(self, node: gs.Node) -> None:
        (source, *_), (result,) = node.inputs, node.outputs
        quantizer = self.placement.quantized[result.name]
        low, high = self._qparams[quantizer].quantize(np.array(clamp_bounds(node))).tolist()
        spec, whole = quantizer.spec, self.target.fully_integer
        # The range does the clamp's work, to within half a step of 8 bits.
        idle = max(low - spec.lowest, spec.highest - high) <= spec.highest // 512
        if self.target.integer_ops or (idle and whole):
            integers = self._quantized(source, quantizer)
            integers = integers if idle else self._clip(integers, spec, low, high)
            self._integers[result.name, quantizer] = integers
        elif spec.wide and node.op == "Clip":  # which QNN would leave out
            integers = self._quantized(source, quantizer)
            for op, bound in (("Max", low), ("Min", high)):
                operands = (integers, self.builder.constant(spec.dtype(bound)))
                values = (self._dq(operand, self._qparams[quantizer]) for operand in operands)
                integers = self._q(self.builder.op(op, *values), quantizer)
            self._integers[result.name, quantizer] = integers
        elif not whole and source.name in self._unrounded and len(value_readers(source)) == 1:
            # Compilers fuse a layer, its activation and the Q after them.
            bounds = [self.floats(tensor) for tensor in node.inputs[1:]]
            self.builder.copy(node, [self._unrounded[source.name], *bounds], self._results(node))
        else:
            self._integer_node(node)

    def _trained_quantizer(self, node: gs.Node) -> None:
        (source, *bounds), (result,) = node.inputs, node.outputs
        quantizer, grid = self.placement.quantized[result.name], Grid.of(node)
        qparams, spec = self._qparams[quantizer], quantizer.spec
        holder = self.placement.held(source.name)
        low, high = grid.low + qparams.zero_point, grid.high + qparams.zero_point
        narrower = (low, high) != (spec.lowest, spec.highest)
        if self.target.integer_ops:
            integers = self._quantized(source, quantizer)
            # Without a Clip, onnxruntime would make one pair of two in a row, at a third scale.
            if narrower or (holder not in (None, quantizer) and not spec.narrow):
                integers = self._clip(integers, spec, low, high)
            self._integers[result.name, quantizer] = integers
            return
        value = (holder is quantizer and self._unrounded.get(source.name)) or self.floats(source)
        if narrower and self.target.fully_integer:
            value = self._rounded(value, quantizer)
        if narrower and (low, high) == (qparams.zero_point, spec.highest):
            value = self.builder.op("Relu", value)
        elif narrower:
            value = self.builder.op("Clip", value, *map(self.floats, bounds))
        self._unrounded[result.name] = value

    def _pad(self, node: gs.Node) -> None:
        quantizer = self.placement.reads[node.name][0]
        _, zero = _parameters(self._qparams[quantizer])
        pads, *rest = (self.floats(tensor) for tensor in node.inputs[1:])
        padded = self._integers[node.outputs[0].name, quantizer] = self.builder.names.fresh("q")
        source = self._quantized(node.inputs[0], quantizer)
        self.builder.copy(node, [source, pads, zero, *rest[1:]], [padded])

    def _gate(self, node: gs.Node) -> None:
        (source,), (result,) = node.inputs, node.outputs
        quantizer = self.placement.reads[node.name][0]
        if quantizer.opened or quantizer.gate is None or quantizer.trained:
            self._integer_node(node)
        elif node.op == "HardSigmoid":  # the same integers, read with another scale
            integers = self._quantized(source, quantizer)
            self._integers[result.name, self.placement.quantized[result.name]] = integers
        else:  # with scale 3/k and zero point k, the gate is min(q, 2k) / 2k
            spec, top = quantizer.spec, 2 * self._qparams[quantizer].zero_point
            clipped = self._clip(self._quantized(source, quantizer), spec, 0, top)
            scale = float(self.scheme.scale_form.snap(1 / top, np.rint))
            gate = self._dq(clipped, QParams(scale, 0, spec))
            value = self._dequantized(source, quantizer)
            self.builder.op("Mul", value, gate, out=self._results(node)[0])

    def _float_node(self, node: gs.Node) -> None:
        if op_of(node).shape_only:
            read = self.stored if self.target.integer_ops else self.floats
            self.builder.copy(node, [read(node.inputs[0])], self._results(node))
            return
        for tensor in variables(edit.reads(node)):
            self.floats(tensor)
        values = self._barriers.operands(node, [self.floats(tensor) for tensor in node.inputs])
        inputs: list[Operand] = [*values]
        embeds = op_of(node).lookup and self.target.casts
        for layer in all_layers_of(node):
            self.builder.layer_nodes.add(node.name)
            if weights := self._layers.get(layer.name):
                if embeds and not isinstance(layer, StoredOperand):
                    self._weights.look_up(layer, weights, values[1], *self._results(node))
                    return
                inputs[layer.slot] = self._weights.floats(layer, weights)
                if weights.bias is not None:
                    inputs[2:] = [weights.bias]
        self.builder.copy(node, inputs, self._results(node), self._body)

    def _body(self, body: gs.Graph) -> None:
        """Its weights are unpacked inside it, from constants that all bodies share."""
        _write_graph(self.builder, self._model.within(body), self.scheme)


def _parameters(qparams: QParams) -> tuple[np.float32, np.integer]:
    return np.float32(qparams.scale), qparams.spec.dtype(qparams.zero_point)


class _Barriers:
    """Nodes that change no value, and keep onnxruntime's optimizer from undoing the placement."""

    def __init__(self, builder: Builder, placement: Placement, target: Target) -> None:
        self._builder, self._placement, self._target = builder, placement, target
        self._made = cache(builder.op)

    def operands(self, node: gs.Node, values: Sequence[str]) -> list[str]:
        """What a float node is to read, given the values of its inputs."""
        hidden = [self.operand(node, *pair) for pair in zip(node.inputs, values, strict=True)]
        if keeps_own_layout(node) and self._placement.reads:
            hidden[0] = self._behind_reshape(node.inputs[0], hidden[0])
        return hidden

    def operand(self, node: gs.Node, tensor: gs.Tensor, value: str) -> str:
        hide = self._must_hide_dq(node, tensor) or self._must_hide_gemm(node, tensor)
        if not hide:
            return value
        # A Sum copies the values. A Flatten and a Reshape do not, but they need the sizes.
        sizes = fixed_sizes((tensor.shape or ())[1:])
        by_value = all(op_of(reader).elementwise for reader in value_readers(tensor))
        if by_value and sizes is not None and len(sizes) > 1:
            shape = self._builder.constant(np.pad(sizes, (1, 0)))
            return self._made("Reshape", self._made("Flatten", value), shape)
        return self._made("Sum", value)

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


def _is_misfused(node: gs.Node) -> bool:
    """The integer AveragePool has no `dilations`, and counts what `ceil_mode` adds as padding."""
    miscounts = node.attrs.get("ceil_mode") and node.attrs.get("count_include_pad")
    return node.op == "AveragePool" and bool(miscounts or "dilations" in node.attrs)
