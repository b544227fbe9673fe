"""The embedding table that an input's values index."""

from dataclasses import replace

import onnx

from onnxq.graph.interface import InputSpec
from onnxq.graph.ops import op_named
from onnxq.graph.program import model_graphs, model_nodes, op_name

# By op, the operand of the table that each operand indexes.
_INDEXED = {"Gather": {1: 0}, "com.microsoft.EmbedLayerNormalization": {0: 2, 1: 4, 8: 3}}


def with_table_rows(inputs: list[InputSpec], model: onnx.ModelProto) -> list[InputSpec]:
    """Each input with the rows of the shortest constant table that it indexes as it is."""
    dims = {t.name: list(t.dims) for graph in model_graphs(model) for t in graph.initializer}
    sources = {spec.name: spec.name for spec in inputs if getattr(spec.dtype, "kind", "f") in "iu"}
    rows: dict[str, int] = {}
    for node in model_nodes(model) if sources else ():
        op, attrs = op_named(op_name(node)), {entry.name: entry for entry in node.attribute}
        first = next(iter(node.input), "")
        if node.op_type == "Constant" and "value" in attrs:
            dims[node.output[0]] = list(attrs["value"].t.dims)
        elif first in dims and (op.copies or node.op_type == "DequantizeLinear"):
            dims[node.output[0]] = dims[first]
        elif node.op_type == "Transpose" and len(dims.get(first, ())) == 2:
            dims[node.output[0]] = dims[first][::-1]
        elif first in sources and (op.copies or op.reshapes):
            sources[node.output[0]] = sources[first]
        operands = dict(enumerate(node.input))
        for index, table in _INDEXED.get(op_name(node), {}).items():
            source, shape = sources.get(operands.get(index, "")), dims.get(operands.get(table, ""))
            if source and shape and not ("axis" in attrs and attrs["axis"].i):
                rows[source] = min(shape[0], rows.get(source, shape[0]))
    return [replace(spec, table_rows=rows.get(spec.name, 0)) for spec in inputs]
