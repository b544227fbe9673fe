"""Handing the Q after each input, and the DQ before each output, to the model's caller."""

import copy

import onnx

from onnxq.emit.records import IntegerIO, Port
from onnxq.graph.builder import Builder, rename
from onnxq.graph.program import Program


def expose_codes(builder: Builder, original: Program) -> tuple[Program, IntegerIO]:
    """Rewrite an emitted model in place. Returns the original with the new interface.

    Each float input must have one Q, and each computed float output must come from a DQ.
    """
    interface = copy.deepcopy(original.proto)
    inputs, outputs = (
        {v.name for v in side} for side in (interface.graph.input, interface.graph.output)
    )
    entries = {
        n.input[0]: n
        for n in builder.nodes
        if n.op_type == "QuantizeLinear" and n.input[0] in inputs
    }
    exits = {
        n.output[0]: n
        for n in builder.nodes
        if n.op_type == "DequantizeLinear" and n.output[0] in outputs
    }
    ports = {name: _port(builder, node) for name, node in (entries | exits).items()}

    # The codes take each port's name. Its float value gets another, and goes if nothing reads it.
    names = {name: builder.names.fresh("f") for name in ports}
    names |= {node.output[0]: name for name, node in entries.items()}
    twins = {}
    for name, node in exits.items():
        if names.setdefault(node.input[0], name) != name:
            twins[name] = names[node.input[0]]
    rename(builder.nodes, names)
    for node in entries.values():
        node.op_type, node.input[0], node.output[0] = (
            "DequantizeLinear",
            node.output[0],
            node.input[0],
        )
    for name, source in twins.items():
        builder.op("Identity", source, out=name)

    for value in [*interface.graph.input, *interface.graph.output]:
        if value.name in ports:
            kind = ports[value.name].dtype.upper()
            value.type.tensor_type.elem_type = onnx.TensorProto.DataType.Value(kind)
    record = IntegerIO(
        inputs={name: ports[name] for name in entries},
        outputs={v.name: ports[v.name] for v in interface.graph.output if v.name in ports},
    )
    return Program(interface, original.weights), record


def _port(builder: Builder, node: onnx.NodeProto) -> Port:
    scale, zero = (builder.constants[name] for name in node.input[1:])
    signed = zero.dtype.kind == "i"
    return Port(dtype="int8" if signed else "uint8", scale=float(scale), zero_point=int(zero))
