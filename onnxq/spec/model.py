"""A quantized model: its lowered graph, where its quantizers go, and their numbers."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import all_nodes
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, find_layers
from onnxq.graph.ops import op_of
from onnxq.graph.trained import Grid
from onnxq.numerics.block_fit import Basis
from onnxq.numerics.blocks import BlockQParams, block_spec
from onnxq.numerics.qparams import QParams, QuantSpec
from onnxq.spec.plan import DYNAMIC_PER_ROW, Plan, bits_per_weight, widths_used
from onnxq.spec.targets import Target


@dataclass(frozen=True)
class Lowered:
    """A float graph under a plan. Lowering passes edit the graph and these tables together."""

    graph: gs.Graph
    # For each layer whose weights are quantized: their spec, and each weight's own bit width.
    weight_specs: dict[str, QuantSpec] = field(default_factory=dict)
    weight_bits: dict[str, Array] = field(default_factory=dict)
    # For each layer with integer arithmetic.
    input_specs: dict[str, QuantSpec] = field(default_factory=dict)
    # Where one channel of the model became several in a row, how many.
    phases: dict[str, int] = field(default_factory=dict)
    nearest: frozenset[str] = frozenset()  # the layers whose weights are rounded without data
    # Where there is no data: the mean of each input channel, for the layers where it is known.
    input_means: dict[str, Array] = field(default_factory=dict)

    @property
    def blocked(self) -> list[str]:
        """The layers with block-wise weights."""
        return [name for name, spec in self.weight_specs.items() if spec.block_size]

    def sharers(self, layer: Layer) -> list[Layer]:
        """The layers with its weights in this graph, which may be a body, and so this one too."""
        inside = {node.name for node in all_nodes(self.graph)} if layer.shared else ()
        return [n for n in layer.sharers if n.name == layer.name or n.node.name in inside]

    @classmethod
    def of(cls, graph: gs.Graph, plan: Plan, target: Target) -> "Lowered":
        """A copy of the graph that shares its weights, under a plan with every choice made."""
        nearest = frozenset(name for name, entry in plan.items() if entry.rounding)
        lowered = cls(copy_graph(graph), nearest=nearest)
        for name, layer in find_layers(lowered.graph).items():
            weights, inputs = plan[name].weight_bits, plan[name].input_bits
            if (bits := bits_per_weight(layer, weights)) is not None:
                lowered.weight_bits[name] = bits
                widest, size = max(widths_used(weights)), plan[name].block_size
                spec = block_spec(widest, size) if size else target.weights.with_bits(widest)
                lowered.weight_specs[name] = spec
            if isinstance(inputs, int):
                lowered.input_specs[name] = target.activations.with_bits(inputs)
            elif plan[name].dynamic:
                spec = replace(target.activations, dynamic=True)
                by_row = inputs == DYNAMIC_PER_ROW
                lowered.input_specs[name] = replace(spec, granularity="row") if by_row else spec
        return lowered


def copy_graph(graph: gs.Graph) -> gs.Graph:
    """`graph.copy()` gives each body constants of its own, which hides that a weight is shared."""
    copy, first = graph.copy(), dict[str, gs.Constant]()
    for node in all_nodes(copy):
        for slot, tensor in enumerate(node.inputs):
            if isinstance(tensor, gs.Constant):
                node.inputs[slot] = first.setdefault(tensor.name, tensor)
    return copy


@dataclass(frozen=True, eq=False)
class Quantizer:
    """One scale and zero point, which several tensors may share."""

    tensors: tuple[gs.Tensor, ...]  # the values that are read from it, and so decide its range
    spec: QuantSpec
    # The gate, the trained quantizer or the kernel with a fixed output that dictates its qparams.
    gate: gs.Node | None = None
    opened: bool = False  # it is at the output of that gate, not its input

    @property
    def trained(self) -> QParams | None:
        """The qparams that the model came with."""
        if self.gate is None or not op_of(self.gate).rounds:
            return None
        return Grid.of(self.gate).qparams(self.spec)


@dataclass(frozen=True)
class DynamicInput:
    """What a layer reads at a scale that is found on every run. There is nothing to fit."""

    spec: QuantSpec
    lowest: float  # that the activation function before it can give, or else minus infinity


@dataclass(frozen=True)
class Placement:
    """Where the quantizers go."""

    # The nodes that run in integers, by name, with the quantizer of each quantized operand.
    reads: dict[str, dict[int, Quantizer]]
    # The tensors that exist only as integers. Any other is quantized on a branch, for its readers.
    quantized: dict[str, Quantizer]
    # The model's inputs that its caller quantizes, so that every reader sees rounded values.
    entries: dict[str, Quantizer] = field(default_factory=dict)
    # The layers with dynamic scales. They take and give floats, and so are not among `reads`.
    dynamic: dict[str, DynamicInput] = field(default_factory=dict)

    def held(self, tensor: str) -> Quantizer | None:
        """The quantizer that all of a tensor's readers get it from."""
        return self.quantized.get(tensor) or self.entries.get(tensor)

    @property
    def quantizers(self) -> list[Quantizer]:
        read = (quantizer for operands in self.reads.values() for quantizer in operands.values())
        return list(dict.fromkeys([*self.quantized.values(), *read, *self.entries.values()]))


@dataclass(frozen=True)
class QuantizedWeights:
    quantized: Array  # signed, in the weight's shape
    scales: Array  # float32, one per output channel, or as [channels, blocks]
    bits: Array  # each weight's width, in the weight's shape
    # int32 at input scale × weight scale; float32 under float arithmetic; None for none.
    bias: Array | None = None
    strides: Array | None = None  # per channel: the spacing of its narrower weights' values
    short_bias_scale: float | None = None  # the one scale that `bias_bits` rounded biases to
    # Only for trained weights: what is added to store them as uint8, where int8 cannot hold them,
    # and whether they break the pair rule.
    zero_point: int | None = None
    saturates: bool = False
    blocks: BlockQParams | None = None  # for block-wise weights, which count from its zero points
    basis: Basis | None = None  # in which those of a vocabulary may be stored

    @property
    def stored_zero_point(self) -> np.integer:
        given = self.zero_point
        return self.quantized.dtype.type(0) if given is None else np.uint8(given)

    def weight(self, layer: Layer) -> Array:
        """The dequantized weight."""
        if self.blocks:
            rows = layer.rows(self.quantized) * self.row_scales(layer)
            return layer.from_rows(rows @ self.basis.matrix if self.basis else rows)
        return self.quantized.astype(np.float32) * layer.per_weight(self.scales)

    def row_scales(self, layer: Layer) -> Array:
        """The scales, shaped to broadcast against the layer's rows."""
        if self.blocks:
            return self.blocks.spread(self.scales, layer.columns)[None]
        return self.scales.reshape(layer.groups, -1, 1)


@dataclass(frozen=True)
class Encodings:
    """The numbers that the fit, or training, chose."""

    activations: dict[Quantizer, QParams]
    layers: dict[str, QuantizedWeights]

    def input_qparams(self, placement: Placement, layer: str) -> QParams | None:
        """Those of a layer's input. None under float arithmetic."""
        return self.activations[placement.reads[layer][0]] if layer in placement.reads else None


@dataclass(frozen=True)
class QuantizedModel:
    """All that a backend needs to write the model, whether it was fitted or trained."""

    lowered: Lowered
    placement: Placement
    encodings: Encodings

    def within(self, scope: gs.Graph) -> Self:
        """The model of one of its bodies, which takes floats. The two share their encodings."""
        if scope is self.lowered.graph:
            return self
        nodes, whole = list(all_nodes(scope)), self.placement
        names, made = {n.name for n in nodes}, {t.name for n in nodes for t in n.outputs}
        reads = {name: operands for name, operands in whole.reads.items() if name in names}
        quantized = {name: held for name, held in whole.quantized.items() if name in made}
        placement = Placement(reads, quantized, {}, whole.dynamic)
        return replace(self, lowered=replace(self.lowered, graph=scope), placement=placement)
