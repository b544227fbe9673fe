"""Writing new ONNX graphs, node by node."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper

from onnxq.graph.edit import Names, all_tensors, constant
from onnxq.graph.interface import Array
from onnxq.graph.ops import IDLE_FLOOR, NOTE, STEP, op_of
from onnxq.graph.program import Program, initializer, is_large

Operand = str | Array | np.generic  # a tensor's name ("" if omitted), or a constant's values
# An attribute of a loaded node whose op is not standard: each body's inputs and outputs as they
# were. BeamSearch finds them by name and reads sizes from their types, and passes may change both.
INTERFACES = f"{NOTE}interfaces"
_ROUNDER = np.float32(1.5 * 2**23)  # beside it, float32 has only whole numbers


class Builder:
    """Collects nodes and constants in the order that they run."""

    def __init__(self, opsets: Iterable[onnx.OperatorSetIdProto], taken: Iterable[str] = ()):
        self.opsets = list(opsets)
        self.names = Names(taken)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Array] = {}
        # What an operand of a node in a body is written as, by the node's name and the slot.
        self.substitutes: dict[tuple[str, int], str] = {}
        self.layer_nodes: set[str] = set()  # whose names a plan refers to, whatever their op
        self.in_body = False  # whether new nodes go into one
        self._by_content: dict[tuple[str, tuple[int, ...], bytes], str] = {}
        self._computed: set[str] = set()

    @classmethod
    def beside(cls, graph: gs.Graph) -> "Builder":
        """An empty builder whose fresh names do not clash with the graph's."""
        return cls(graph.import_domains, (tensor.name for tensor in all_tensors(graph)))

    @classmethod
    def holding(cls, graph: gs.Graph) -> "Builder":
        """A builder that starts with all of the graph's nodes."""
        builder = cls.beside(graph)
        builder.copy_all(graph)
        return builder

    @property
    def opset(self) -> int:
        return next(entry.version for entry in self.opsets if entry.domain == "")

    def constant(self, values: Array | np.generic) -> str:
        """The name of a constant. Equal constants are stored once."""
        array = np.asarray(values, order="C")
        key = (array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).digest())
        if key not in self._by_content:
            self._by_content[key] = self.names.fresh("k")
            self.constants[self._by_content[key]] = array
        return self._by_content[key]

    def op(self, op_type: str, *inputs: Operand, out: str = "", **attrs: Any) -> str:
        """Add a node with one output, and return that output's name."""
        return self.node(op_type, inputs, [out or self.names.fresh("v")], **attrs).output[0]

    def node(
        self, op_type: str, inputs: Sequence[Operand], outputs: Sequence[str], **attrs: Any
    ) -> onnx.NodeProto:
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        for name in outputs:
            if name in self.constants:  # the nodes so far keep its values, under another name
                self.constants[other := self.names.fresh("k")] = self.constants.pop(name)
                rename(self.nodes, {name: other})
        domain = attrs.get("domain")
        if domain and all(entry.domain != domain for entry in self.opsets):
            self.opsets.append(helper.make_opsetid(domain, 1))
        self.nodes.append(helper.make_node(op_type, names, outputs, **attrs))
        self._computed.update(outputs)
        return self.nodes[-1]

    def makes(self, name: str) -> bool:
        return name in self._computed

    def use(self, tensor: gs.Tensor) -> str:
        """The name of a graph's tensor. A constant is brought along, unless a node now makes it."""
        if (values := constant(tensor)) is not None and tensor.name not in self._computed:
            self.constants[tensor.name] = values
        return tensor.name

    def copy(
        self,
        node: gs.Node,
        inputs: Sequence[Operand] | None = None,
        outputs: Sequence[str] | None = None,
        write_body: Callable[[gs.Graph], None] | None = None,
    ) -> None:
        """Add a graph's node, with other inputs, outputs or bodies if they are given."""
        if inputs is None:
            inputs = [
                self.substitutes.get((node.name, slot)) or self.use(tensor)
                for slot, tensor in enumerate(node.inputs)
            ]
        outputs = [tensor.name for tensor in node.outputs] if outputs is None else outputs
        if node.op == "MatMul" and len(inputs) == 3:
            product = self.op("MatMul", *inputs[:2], name=node.name)
            self.op("Add", product, inputs[2], out=outputs[0])
            return
        if op_of(node).rounds:
            self._fake_quantize(inputs, np.float32(node.attrs[STEP]), outputs[0])
            return
        own = {key: value for key, value in node.attrs.items() if not key.startswith(NOTE)}
        attributes = [self._attribute(key, value, write_body) for key, value in own.items()]
        if INTERFACES in node.attrs:
            inner = [entry.g for entry in attributes if entry.HasField("g")]
            self._keep_to_common_reads(inner)
            for body, ends in zip(inner, node.attrs[INTERFACES].graphs, strict=True):
                present, original = [*body.input, *body.output], [*ends.input, *ends.output]
                pairs = list(zip(present, original, strict=True))
                rename(body.node, {now.name: given.name for now, given in pairs})
                for now, given in pairs:
                    now.CopyFrom(given)
        op_type = "Max" if node.op == IDLE_FLOOR else node.op.removeprefix(f"{node.domain}.")
        written = self.node(op_type, inputs, outputs, name=node.name, domain=node.domain)
        written.attribute.extend(attributes)

    def copy_all(self, graph: gs.Graph) -> None:
        for node in graph.nodes:
            self.copy(node)

    @contextmanager
    def apart(self) -> Iterator[list[onnx.NodeProto]]:
        """The nodes that are added meanwhile go to a list of their own, for a body."""
        outer = self.nodes, self.in_body
        self.nodes, self.in_body = [], True
        try:
            yield self.nodes
        finally:
            self.nodes, self.in_body = outer

    def finish(
        self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto | str]
    ) -> Program:
        """The nodes that lead to `outputs`. The runtime types those that are given by name."""
        results = [onnx.ValueInfoProto(name=o) if isinstance(o, str) else o for o in outputs]
        needed, kept = {result.name for result in results}, []
        given = {value.name for value in inputs}
        for node in reversed(self.nodes):
            if any(name in needed and name not in given for name in node.output if name):
                kept.append(node)
                needed.update(names_read(node))
        used = {n: v for n, v in self.constants.items() if n in needed and n not in given}
        weights = {name: values for name, values in used.items() if is_large(values)}
        initializers = [initializer(name, values, name in weights) for name, values in used.items()]
        graph = helper.make_graph(kept[::-1], "graph", inputs, results, initializers)
        ir_version = helper.find_min_ir_version_for(self.opsets, ignore_unknown=True)
        model = helper.make_model(graph, opset_imports=self.opsets, ir_version=ir_version)
        return Program(model, weights)

    def _fake_quantize(self, clip: Sequence[Operand], scale: np.float32, out: str) -> None:
        """A Round would stop gradients, and between a DQ and a Q onnxruntime quantizes a layer."""
        steps = self.op("Div", self.op("Clip", *clip), scale)
        self.op("Mul", self.op("Sub", self.op("Add", steps, _ROUNDER), _ROUNDER), scale, out=out)

    def _attribute(
        self, key: str, value: Any, write_body: Callable[[gs.Graph], None] | None
    ) -> onnx.AttributeProto:
        if isinstance(value, onnx.AttributeProto):
            return value
        if isinstance(value, gs.Constant):
            value = onnx.numpy_helper.from_array(value.values)
        elif isinstance(value, gs.Graph):
            value = self._body(value, write_body or self.copy_all)
        return helper.make_attribute(key, value)

    def _body(self, body: gs.Graph, write: Callable[[gs.Graph], None]) -> onnx.GraphProto:
        """A body's constants go to the main graph, so that one copy serves every branch."""
        with self.apart() as nodes:
            write(body)
        inputs, outputs = ([value_info(t) for t in side] for side in (body.inputs, body.outputs))
        return helper.make_graph(nodes, body.name, inputs, outputs)

    def _keep_to_common_reads(self, bodies: Sequence[onnx.GraphProto]) -> None:
        """BeamSearch gives each body all that any of them reads from outside, and fails on a spare.

        So only the weights that all of them read stay outside. Small constants may be folded away.
        """
        reads = [{name for node in body.node for name in names_read(node)} for body in bodies]
        small = {name for name, values in self.constants.items() if not is_large(values)}
        common = set.intersection(*reads) - small
        fixed, makers = {"", *self.constants}, []
        for node in self.nodes:
            if node.input and fixed.issuperset(names_read(node)):
                fixed.update(node.output)
                makers.append(node)
        for body, read in zip(bodies, reads, strict=True):
            own, nodes = (read & fixed) - common, list(body.node)
            for node in reversed(makers):
                if own.intersection(node.output):
                    own.update(node.input, node.output)
                    nodes.insert(0, node)
            names = {name: self.names.fresh("b") for name in sorted(own - {""})}
            nodes = copy.deepcopy(nodes)
            rename(nodes, names)
            del body.node[:]
            body.node.extend(nodes)
            body.initializer.extend(
                onnx.numpy_helper.from_array(self.constants[name], local)
                for name, local in names.items()
                if name in self.constants
            )


def names_read(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and those of every node in its bodies."""
    inner = [n for attribute in node.attribute for n in attribute.g.node]
    return [*node.input, *(name for n in inner for name in names_read(n))]


def rename(nodes: Iterable[onnx.NodeProto], names: Mapping[str, str]) -> None:
    """Give tensors new names, in the nodes and in their bodies."""
    for node in nodes:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for attribute in node.attribute:
            rename(attribute.g.node, names)


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    values = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
    return {k: v.decode() if isinstance(v, bytes) else v for k, v in values.items()}


def tensor_info(name: str, dtype: Any, shape: Sequence[Any] | None = None) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, shape)


def value_info(tensor: gs.Tensor) -> onnx.ValueInfoProto:
    if isinstance(tensor.dtype, onnx.TypeProto):
        return helper.make_value_info(tensor.name, tensor.dtype)
    if tensor.dtype is None:
        return onnx.ValueInfoProto(name=tensor.name)
    return tensor_info(tensor.name, tensor.dtype, tensor.shape)


def as_program(graph: gs.Graph, outputs: Sequence[str] | None = None) -> Program:
    """The graph, ready to run. It returns the named tensors, or else its own outputs."""
    names = [tensor.name for tensor in graph.outputs] if outputs is None else outputs
    return Builder.holding(graph).finish([value_info(tensor) for tensor in graph.inputs], names)
