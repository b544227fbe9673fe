"""A quantized model in an archive: its lowered graph, its placement and its encodings.

A record's field of the type `StoredModel` or `StoredGraph` comes back as it was, name for name.
"""

from collections.abc import Mapping, Set
from dataclasses import fields, is_dataclass, replace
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
from onnxq.graph.program import Program, initializer, is_large, messages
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
    if isinstance(value, gs.Tensor | gs.Node):  # of a graph that is stored beside it
        return value.name
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Set | tuple | list):
        return list(map(plain, sorted(value) if isinstance(value, Set) else value))
    return value.item() if isinstance(value, np.generic) else value


def typed(kind: type[Kind], stored: Any) -> Kind:
    """The way back from `plain`. Raises if `stored` is not of this kind."""
    config = ConfigDict(arbitrary_types_allowed=True, extra="forbid")
    return TypeAdapter(tuple[kind], config=config).validate_python([stored])[0]  # type: ignore[valid-type]


@plain.register(gs.Graph)
def _plain_graph(graph: gs.Graph, left_out: Set[str] = frozenset()) -> Any:
    """The bytes of a ModelProto, and the weights of its placeholders. One left out holds zeros."""
    read = (tensor for node in all_nodes(graph) for tensor in node.inputs)
    constants = {tensor.name: tensor.values for tensor in read if isinstance(tensor, gs.Constant)}
    weights = {n: values for n, values in constants.items() if is_large(values) or n in left_out}
    model = onnx.ModelProto(graph=_graph_proto(graph), opset_import=graph.import_domains)
    model.graph.initializer.extend(initializer(n, v, n in weights) for n, v in constants.items())
    proto = np.frombuffer(model.SerializeToString(deterministic=True), np.uint8)
    return {"proto": proto, "weights": {n: v for n, v in weights.items() if n not in left_out}}


@plain.register(QuantizedModel)
def plain_model(model: QuantizedModel, left_out: Set[str] = frozenset()) -> Any:
    """A quantizer goes by its number. Of the constants in `left_out`, only the shape is kept."""
    lowered, placement, encodings = model.lowered, model.placement, model.encodings
    numbers = {quantizer: number for number, quantizer in enumerate(placement.quantizers)}

    def numbered(quantizers: Mapping[Any, Quantizer]) -> dict[Any, int]:
        return {key: numbers[quantizer] for key, quantizer in quantizers.items()}

    tables = {
        "graph": _plain_graph(lowered.graph, left_out),
        "weight_bits": {name: _collapsed(bits) for name, bits in lowered.weight_bits.items()},
    }
    stored = {
        "lowered": vars(lowered) | tables,
        "quantizers": list(numbers),
        "reads": {name: numbered(operands) for name, operands in placement.reads.items()},
        "quantized": numbered(placement.quantized),
        "entries": numbered(placement.entries),
        "activations": {numbers[key]: qparams for key, qparams in encodings.activations.items()},
        "layers": {n: replace(w, bits=_collapsed(w.bits)) for n, w in encodings.layers.items()},
    }
    return plain(stored)


def load_model(record: Any, encoded: bool = True) -> QuantizedModel:
    """Raises if the parts do not fit together. Unless `encoded`, the model has no encodings."""
    graph = _load_graph(record["lowered"]["graph"])
    lowered, layers = typed(Lowered, record["lowered"] | {"graph": graph}), find_layers(graph)
    for name, bits in lowered.weight_bits.items():
        lowered.weight_bits[name] = np.broadcast_to(bits, layers[name].weight.shape)
    nodes = {node.name: node for node in all_nodes(graph)}
    tensors = {t.name: t for node in nodes.values() for t in [*node.inputs, *node.outputs]}
    tensors |= {tensor.name: tensor for tensor in graph.inputs}

    def quantizer(own: Any) -> Quantizer:
        named, gate = tuple(tensors[n] for n in own["tensors"]), own["gate"] and nodes[own["gate"]]
        return Quantizer(named, typed(QuantSpec, own["spec"]), gate, typed(bool, own["opened"]))

    def placed(numbers: Mapping[Any, int]) -> dict[Any, Quantizer]:
        return {key: quantizers[number] for key, number in numbers.items()}

    quantizers = [quantizer(own) for own in record["quantizers"]]
    slots = typed(dict[str, dict[int, int]], record["reads"])
    reads = {nodes[name].name: placed(operands) for name, operands in slots.items()}
    placement = Placement(reads, placed(record["quantized"]), placed(record["entries"]))
    if placement.quantizers != quantizers or not reads.keys() >= lowered.input_specs.keys():
        raise ValueError("its placement does not fit its graph")
    activations = typed(dict[int, QParams], record["activations"])
    encodings = Encodings({quantizers[number]: own for number, own in activations.items()}, {})
    for name, own in typed(dict[str, QuantizedWeights], record["layers"]).items():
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
    weights = typed(dict[str, Array], record["weights"])
    model = onnx.ModelProto.FromString(record["proto"].tobytes())
    held = [tensor for tensor in model.graph.initializer if is_external(tensor)]
    if len(held) < sum(isinstance(m, onnx.TensorProto) and is_external(m) for m in messages(model)):
        raise ValueError("its graph names another file")
    zeros = {t.name: np.broadcast_to(np.float32(0), tuple(t.dims)) for t in held}
    if any(values.shape != zeros[name].shape for name, values in weights.items()):
        raise ValueError("its weights do not fit its graph")
    return load_graph(Program(model, zeros | weights))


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
