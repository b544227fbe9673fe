"""Writing a built graph as a compact model file with the original's interface."""

import string
from collections import defaultdict
from collections.abc import Mapping, Set
from itertools import count, product
from pathlib import Path

import onnx
from onnx import helper

from onnxq.graph import limits
from onnxq.graph.builder import Builder
from onnxq.graph.interface import fed_inputs
from onnxq.graph.ops import op_named
from onnxq.graph.paging import release_pages
from onnxq.graph.program import Program, bodies_of, model_graphs, model_nodes, op_name, raw_data

# Large external tensors start on a page, as ONNX advises for mapping. For a decoder's hundreds of
# small ones, that padding would be 1% of the file.
_PAGE, _LARGE, _CACHE_LINE = 4096, 2**22, 64


def save_model(
    builder: Builder,
    original: Program,
    path: Path,
    metadata: Mapping[str, str],
    external: bool = False,
) -> None:
    """Write the builder's nodes. If `external`, or past 2 GB, the weights go to `NAME.data`."""
    source = original.proto.graph
    program = _compact(builder.finish(fed_inputs(source), source.output), builder.layer_nodes)
    _describe(program.proto, original.proto, metadata)
    if not (external and program.weights) and program.nbytes < limits.MAX_PROTO_BYTES:
        model = program.embedded()
    else:
        model = _with_external_data(program, path.with_name(f"{path.name}.data"))
    path.write_bytes(model.SerializeToString(deterministic=True))


def _compact(program: Program, layer_nodes: Set[str]) -> Program:
    """Short tensor names, and node names only where a plan or a report refers to them."""
    model = program.proto
    # An op outside the standard may look its body's inputs and outputs up by name.
    public = [model.graph, *(g for n in model_nodes(model) if n.domain for g in bodies_of(n))]
    kept = {"", *(value.name for graph in public for value in [*graph.input, *graph.output])}
    words = (word for n in count(1) for word in product(string.ascii_letters, repeat=n))
    unused = (name for name in map("".join, words) if name not in kept)
    names = defaultdict(lambda: next(unused), {name: name for name in kept})
    for node in model_nodes(model):
        node.input[:] = [names[name] for name in node.input]
        node.output[:] = [names[name] for name in node.output]
        op = op_named(op_name(node))
        if not (node.name and (op.weights or op.product or node.name in layer_nodes)):
            node.ClearField("name")
        if not node.domain:
            node.ClearField("domain")
    for graph in model_graphs(model):
        for value in [*graph.input, *graph.output]:
            value.name = names[value.name]
        for tensor in graph.initializer:
            tensor.name = names[tensor.name]
    return Program(model, {names[name]: values for name, values in program.weights.items()})


def _describe(
    model: onnx.ModelProto, original: onnx.ModelProto, metadata: Mapping[str, str]
) -> None:
    domains = {"", *(node.domain for node in model_nodes(model))}
    opsets = [entry for entry in model.opset_import if entry.domain in domains]
    del model.opset_import[:]
    model.opset_import.extend(opsets)
    model.ir_version = helper.find_min_ir_version_for(opsets, ignore_unknown=True)
    model.producer_name = "onnxq"
    model.domain, model.model_version = original.domain, original.model_version
    model.doc_string, model.graph.doc_string = original.doc_string, original.graph.doc_string
    model.graph.name = original.graph.name or model.graph.name
    entries = {entry.key: entry.value for entry in original.metadata_props}
    helper.set_model_props(model, entries | dict(metadata))


def _with_external_data(program: Program, file: Path) -> onnx.ModelProto:
    with file.open("wb") as handle:
        for tensor in program.proto.graph.initializer:
            if (values := program.weights.get(tensor.name)) is None:
                continue
            handle.write(
                bytes(-handle.tell() % (_PAGE if values.nbytes >= _LARGE else _CACHE_LINE))
            )
            data = raw_data(values)
            where = {"location": file.name, "offset": handle.tell(), "length": data.nbytes}
            del tensor.external_data[:]
            for key, value in where.items():
                tensor.external_data.add(key=key, value=str(value))
            handle.write(data.data)
            release_pages()
    return program.proto
