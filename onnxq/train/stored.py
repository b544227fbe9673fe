"""A quantized model in an archive: its lowered graph, its placement and its encodings.

A record's field of the type `StoredModel` or `StoredGraph` comes back as it was, name for name.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import singledispatch
from typing import Annotated, Any, TypeVar

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper, numpy_helper
from pydantic import ConfigDict, PlainValidator, TypeAdapter

from onnxq.graph.builder import value_info
from onnxq.graph.edit import all_nodes, variables
from onnxq.graph.interface import Array
from onnxq.graph.layers import find_layers
from onnxq.graph.load import load_graph
from onnxq.graph.program import Program, is_large, messages, placeholder
from onnxq.graph.read import is_external
from onnxq.numerics.qparams import QParams, QuantSpec
from onnxq.spec.model import (
    Encodings,
    Lowered,
    Placement,
    QuantizedModel,
    QuantizedWeights,
    Quantizer,
)

Kind = TypeVar("Kind")


@singledispatch
def plain(value: Any) -> Any:
    """The value as dicts, lists, numbers, text and arrays. A dataclass goes by its field names."""
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, frozenset | tuple | list):
        return list(map(plain, sorted(value) if isinstance(value, frozenset) else value))
    return value.item() if isinstance(value, np.generic) else value


def typed(kind: type[Kind], stored: Any) -> Kind:
    """The way back from `plain`. Raises if `stored` is not of this kind."""
    config = ConfigDict(arbitrary_types_allowed=True, extra="forbid")
    return TypeAdapter(tuple[kind], config=config).validate_python([stored])[0]  # type: ignore[valid-type]


@dataclass(frozen=True)
class _Graph:
    proto: Array  # the bytes of a ModelProto
    weights: dict[str, Array]  # of its placeholders; one that is not listed holds zeros


@dataclass(frozen=True)
class _Quantizer:
    tensors: tuple[str, ...]
    spec: QuantSpec
    gate: str | None
    opened: bool


@dataclass(frozen=True)
class _Model:
    """A quantizer goes by its number."""

    lowered: dict[str, Any]
    quantizers: tuple[_Quantizer, ...]
    reads: dict[str, dict[int, int]]
    quantized: dict[str, int]
    entries: dict[str, int]
    activations: dict[int, QParams]
    layers: dict[str, QuantizedWeights]


@plain.register(gs.Graph)
def _plain_graph(graph: gs.Graph, left_out: Set[str] = frozenset()) -> Any:
    read = (tensor for node in all_nodes(graph) for tensor in node.inputs)
    constants = {tensor.name: tensor.values for tensor in read if isinstance(tensor, gs.Constant)}
    weights = {n: values for n, values in constants.items() if is_large(values) or n in left_out}
    model = onnx.ModelProto(graph=_graph_proto(graph), opset_import=graph.import_domains)
    model.graph.initializer.extend(
        placeholder(name, values) if name in weights else numpy_helper.from_array(values, name)
        for name, values in constants.items()
    )
    proto = np.frombuffer(model.SerializeToString(deterministic=True), np.uint8)
    return plain(_Graph(proto, {n: values for n, values in weights.items() if n not in left_out}))


@plain.register(QuantizedModel)
def plain_model(model: QuantizedModel, left_out: Set[str] = frozenset()) -> Any:
    """`left_out` names the constants of which only the shape is kept."""
    lowered, placement, encodings = model.lowered, model.placement, model.encodings
    numbers = {quantizer: number for number, quantizer in enumerate(placement.quantizers)}

    def numbered(quantizers: Mapping[Any, Quantizer]) -> dict[Any, int]:
        return {key: numbers[quantizer] for key, quantizer in quantizers.items()}

    tables = {
        "graph": _plain_graph(lowered.graph, left_out),
        "weight_bits": {name: _collapsed(bits) for name, bits in lowered.weight_bits.items()},
    }
    quantizers = tuple(
        _Quantizer(tuple(t.name for t in s.tensors), s.spec, s.gate and s.gate.name, s.opened)
        for s in numbers
    )
    stored = _Model(
        vars(lowered) | tables,
        quantizers,
        {name: numbered(operands) for name, operands in placement.reads.items()},
        numbered(placement.quantized),
        numbered(placement.entries),
        {numbers[quantizer]: qparams for quantizer, qparams in encodings.activations.items()},
        {name: replace(own, bits=_collapsed(own.bits)) for name, own in encodings.layers.items()},
    )
    return plain(stored)


def load_model(record: Any, encoded: bool = True) -> QuantizedModel:
    """Raises if the parts do not fit together. Unless `encoded`, the model has no encodings."""
    stored = typed(_Model, record)
    graph = _load_graph(stored.lowered["graph"])
    lowered, layers = typed(Lowered, stored.lowered | {"graph": graph}), find_layers(graph)
    for name, bits in lowered.weight_bits.items():
        lowered.weight_bits[name] = np.broadcast_to(bits, layers[name].weight.shape)
    nodes = {node.name: node for node in all_nodes(graph)}
    tensors = {t.name: t for node in nodes.values() for t in [*node.inputs, *node.outputs]}
    tensors |= {tensor.name: tensor for tensor in graph.inputs}
    quantizers = [
        Quantizer(tuple(tensors[n] for n in s.tensors), s.spec, s.gate and nodes[s.gate], s.opened)
        for s in stored.quantizers
    ]

    def placed(numbers: Mapping[Any, int]) -> dict[Any, Quantizer]:
        return {key: quantizers[number] for key, number in numbers.items()}

    reads = {nodes[name].name: placed(operands) for name, operands in stored.reads.items()}
    placement = Placement(reads, placed(stored.quantized), placed(stored.entries))
    if placement.quantizers != quantizers or not reads.keys() >= lowered.input_specs.keys():
        raise ValueError("its placement does not fit its graph")
    encodings = Encodings(
        {quantizers[number]: qparams for number, qparams in stored.activations.items()}, {}
    )
    for name, own in stored.layers.items():
        layer = layers[name]
        vectors = {v.shape for v in (own.scales, own.bias, own.strides) if v is not None}
        if own.quantized.shape != layer.weight.shape or vectors != {(layer.channels,)}:
            raise ValueError(f"the quantized values of {name!r} do not fit its weights")
        encodings.layers[name] = replace(own, bits=np.broadcast_to(own.bits, own.quantized.shape))
    listed = (set(encodings.activations), set(encodings.layers))
    if encoded and listed != (set(quantizers), set(lowered.weight_bits)):
        raise ValueError("its encodings do not fit its graph")
    return QuantizedModel(lowered, placement, encodings)


def _load_graph(record: Any) -> gs.Graph:
    stored = typed(_Graph, record)
    model = onnx.ModelProto.FromString(stored.proto.tobytes())
    held = [tensor for tensor in model.graph.initializer if is_external(tensor)]
    if len(held) < sum(isinstance(m, onnx.TensorProto) and is_external(m) for m in messages(model)):
        raise ValueError("its graph names another file")
    zeros = {t.name: np.broadcast_to(np.float32(0), tuple(t.dims)) for t in held}
    if any(values.shape != zeros[name].shape for name, values in stored.weights.items()):
        raise ValueError("its weights do not fit its graph")
    return load_graph(Program(model, zeros | stored.weights))


def _graph_proto(graph: gs.Graph) -> onnx.GraphProto:
    """Unlike a Builder's, it keeps every shape, and a MatMul's bias. It is not meant to run."""
    made = variables(tensor for node in graph.nodes for tensor in node.outputs)
    inputs, outputs, inner = ([*map(value_info, s)] for s in (graph.inputs, graph.outputs, made))
    nodes = [_node_proto(node) for node in graph.nodes]
    return helper.make_graph(nodes, graph.name, inputs, outputs, value_info=inner)


def _node_proto(node: gs.Node) -> onnx.NodeProto:
    inputs, outputs = ([tensor.name for tensor in side] for side in (node.inputs, node.outputs))
    op = node.op.removeprefix(f"{node.domain}.")
    proto = helper.make_node(op, inputs, outputs, node.name, domain=node.domain)
    for key, value in node.attrs.items():
        if isinstance(value, gs.Constant):
            value = numpy_helper.from_array(value.values)
        elif isinstance(value, gs.Graph):
            value = _graph_proto(value)
        whole = isinstance(value, onnx.AttributeProto)
        proto.attribute.append(value if whole else helper.make_attribute(key, value))
    return proto


def _collapsed(values: Array) -> Array:
    """Without the repeats along any axis, which broadcasting brings back."""
    for axis in reversed(range(values.ndim)):
        if (values == (first := values.take([0], axis))).all():
            values = first
    return values


StoredGraph = Annotated[gs.Graph, PlainValidator(_load_graph)]
StoredModel = Annotated[QuantizedModel, PlainValidator(lambda record: load_model(record))]
