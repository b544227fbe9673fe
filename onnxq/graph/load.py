"""Turning a Program into an onnx-graphsurgeon graph that passes can rewrite.

`gs.import_onnx` drops some attributes, mistypes sequences and confuses names that bodies reuse, so
the graph is put together here.
"""

from collections import ChainMap
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import AttributeProto

from onnxq.graph.builder import INTERFACES
from onnxq.graph.edit import Names, Node, all_nodes, tidy
from onnxq.graph.interface import Array, fed_inputs
from onnxq.graph.program import Program, bodies_of, declared_dtype, declared_shape, op_name

Scope = ChainMap[str, gs.Tensor]
_LITERAL_TYPES = {"value_float": np.float32, "value_int": np.int64, "value_string": object}


def load_graph(program: Program) -> gs.Graph:
    """The graph, sorted, with no Constant nodes and a unique name on every tensor and node."""
    graph = _Loader(program).graph(program.proto.graph, ChainMap())
    tidy(graph)
    names = Names()
    for node in sorted(all_nodes(graph), key=lambda node: not node.name):
        node.name = names.claim(node.name) if node.name else names.fresh(f"{node.op}_")
    return graph


class _Loader:
    def __init__(self, program: Program) -> None:
        self.weights = program.weights
        self.opsets = list(program.proto.opset_import)
        self.names = Names()

    def graph(self, proto: onnx.GraphProto, outer: Scope) -> gs.Graph:
        scope = outer.new_child()
        fed = [value.name for value in fed_inputs(proto)]
        types = {v.name: v.type for v in [*proto.value_info, *proto.output, *proto.input]}
        literals = {n.output[0]: values for n in proto.node if (values := _literal(n)) is not None}
        computing = [n for n in proto.node if literals.keys().isdisjoint(n.output)]
        for name in [*fed, *(name for node in computing for name in node.output if name)]:
            scope[name] = _variable(self.names.claim(name), types.get(name))
        for tensor in proto.initializer:
            held = tensor.data_location == onnx.TensorProto.EXTERNAL
            values = self.weights[tensor.name] if held else onnx.numpy_helper.to_array(tensor)
            scope[tensor.name] = gs.Constant(self.names.claim(tensor.name), values)
        for name, values in literals.items():
            scope[name] = gs.Constant(self.names.claim(name), values)
        nodes = [self._node(node, scope) for node in computing]
        outputs = []
        for value in proto.output:
            tensor = scope[value.name]
            # Bodies must make what they return, and passes may replace any constant.
            if isinstance(tensor, gs.Constant) or value.name not in scope.maps[0]:
                if isinstance(tensor, gs.Constant) and not outer:
                    name, tensor.name = tensor.name, self.names.fresh("c")
                else:
                    name = self.names.fresh("t")
                source, tensor = tensor, _variable(name, value.type)
                nodes.append(Node("Identity", inputs=[source], outputs=[tensor]))
            outputs.append(tensor)
        inputs = [scope[name] for name in fed]
        opset = next(entry.version for entry in self.opsets if entry.domain == "")
        return gs.Graph(nodes, inputs, outputs, proto.name or "graph", None, opset, self.opsets)

    def _node(self, proto: onnx.NodeProto, scope: Scope) -> gs.Node:
        inputs, outputs = (
            [scope[name] if name else gs.Variable.empty() for name in side]
            for side in (proto.input, proto.output)
        )
        attrs = {entry.name: self._attribute(entry, scope) for entry in proto.attribute}
        if proto.domain and (inner := bodies_of(proto)):
            ends = [onnx.helper.make_graph([], "", fed_inputs(body), body.output) for body in inner]
            attrs.setdefault(INTERFACES, onnx.helper.make_attribute(INTERFACES, ends))
        return Node(op_name(proto), proto.name, attrs, inputs, outputs, proto.domain or None)

    def _attribute(self, entry: AttributeProto, scope: Scope) -> Any:
        """A Python value where one says it all, else the protobuf itself."""
        match entry.type:
            case AttributeProto.GRAPH:
                return self.graph(entry.g, scope)
            case AttributeProto.TENSOR:
                return gs.Constant("", onnx.numpy_helper.to_array(entry.t))
            case AttributeProto.STRING if entry.s.isascii():
                return entry.s.decode()
            case AttributeProto.INT | AttributeProto.FLOAT:
                return onnx.helper.get_attribute_value(entry)
            case AttributeProto.INTS | AttributeProto.FLOATS if entry.ints or entry.floats:
                return onnx.helper.get_attribute_value(entry)
        return entry


def _literal(node: onnx.NodeProto) -> Array | None:
    """The values of a Constant node."""
    if op_name(node) != "Constant" or len(node.attribute) != 1:
        return None
    value = onnx.helper.get_attribute_value(node.attribute[0])
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    dtype = _LITERAL_TYPES.get(node.attribute[0].name.removesuffix("s"))
    return None if dtype is None else np.array(value, dtype)


def _variable(name: str, kind: onnx.TypeProto | None) -> gs.Variable:
    if kind is None or kind.WhichOneof("value") is None:
        return gs.Variable(name)
    if not kind.HasField("tensor_type"):
        return gs.Variable(name, dtype=kind)  # a sequence, map or optional keeps its whole type
    return gs.Variable(name, declared_dtype(kind.tensor_type), declared_shape(kind.tensor_type))
