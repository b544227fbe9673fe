"""The integer part of a quantized model: from before its first layer to after its last."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.backends.integer.moves import is_move
from onnxq.backends.integer.network import Network, NotInteger, Operation, Result
from onnxq.backends.integer.source import Source, downstream, upstream
from onnxq.backends.integer.sums import is_average, sum_at
from onnxq.backends.integer.values import read_on_codes, read_quantizer
from onnxq.backends.onnx.reader import read_layers
from onnxq.errors import InputError
from onnxq.graph.edit import all_nodes, producer, readers, reads
from onnxq.graph.ops import op_of

_QDQ = ("QuantizeLinear", "DequantizeLinear")
_MOST_NAMED = 10
_CUT = (
    "Or cut the float model around each such node with onnx.utils.extract_model, "
    "quantize and export each part, and run the node in your own code."
)


def check_layers(graph: gs.Graph) -> None:
    """Refuse a model that is not in QDQ form, or that has float layers."""
    quantized = {node.op for node in all_nodes(graph) if op_of(node).quantized}
    if others := sorted(quantized - set(_QDQ)):
        raise InputError(
            f"The model has {others[0]} nodes, and export reads only QuantizeLinear and "
            "DequantizeLinear. Quantize the float model with `onnxq quantize --all-integer`."
        )
    if floats := [layer.node for layer in read_layers(graph) if not layer.integer]:
        raise InputError(
            f"The model has float layers: {_listed(floats)}. Quantize it with --all-integer. "
            "Embeddings and recurrent layers have no integer form."
        )
    if not any(op_of(node).product for node in graph.nodes):
        raise InputError(
            "The model has no integer layer to export. Give one from `onnxq quantize`."
        )


def extract(source: Source) -> Network:
    graph = source.graph
    products = [node for node in graph.nodes if op_of(node).product]
    late = downstream(graph, (node.outputs[0] for node in products))
    early = {node.name for node in upstream(graph, (node.outputs[0].name for node in products))}
    floats = _read_codes(source, late, early)
    results, after = _read_results(source, late)
    # A function that feeds both a layer and an output was read above, and the caller repeats it.
    floats += [node for node in after if node.name in early and not _has_integer_form(node)]
    if floats:
        raise InputError(
            f"The model does float arithmetic in or between its layers: {_listed(floats)}. "
            + " ".join([*dict.fromkeys(map(_remedy, floats)), _CUT])
        )
    operations = _in_order(result.source for result in results.values())
    before = upstream(graph, (o.tensor for o in operations if o.op == "Input"))
    left = (
        tuple(n.op for n in nodes if n.op not in _QDQ and n.outputs[0].name in source.fed)
        for nodes in (before, after)
    )
    return Network(operations, results, *left)


def _read_codes(source: Source, late: set[str], early: set[str]) -> list[gs.Node]:
    """Fill in `source.codes`. Returns the float nodes that lie between layers."""
    floats = []
    for tensor in source.graph.inputs:
        if reader := next((n for n in _code_readers(tensor) if n.op == "DequantizeLinear"), None):
            with suppress(NotInteger):
                _take_as_input(source, tensor, reader, tensor.name)
    for node in (n for n in source.graph.nodes if n.outputs[0].name in source.fed):
        follows = node.outputs[0].name in late
        try:
            if node.op == "QuantizeLinear":
                read_quantizer(source, node, between_layers=follows and node.name in early)
            elif node.inputs[0].name in source.codes and node.outputs[0].name not in source.codes:
                read_on_codes(source, node)
        except NotInteger as failure:
            if follows and node.name in early:
                floats.append(failure.args[0] or node)
            if node.op == "QuantizeLinear" and (not follows or node.name in early):
                given = node.inputs[0]
                with suppress(NotInteger):
                    _take_as_input(
                        source, node.outputs[0], node, "" if producer(given) else given.name
                    )
    return floats


def _code_readers(tensor: gs.Tensor) -> list[gs.Node]:
    """The tensor's readers, also through the Clip and the Pad that the writer may put first."""
    found = readers(tensor)
    for node in found:
        found += readers(node.outputs[0]) if node.op in ("Clip", "Pad") else []
    return found


def _take_as_input(source: Source, codes: gs.Tensor, rounder: gs.Node, name: str) -> None:
    qparams = source.qparams(rounder)
    source.codes[codes.name] = Operation(
        "Input", (), source.shape(codes), qparams, node=name, tensor=codes.name
    )


def _read_results(source: Source, late: set[str]) -> tuple[dict[str, Result], list[gs.Node]]:
    """The last integer tensors on the way to each output, and the float nodes after them."""
    results: dict[str, Result] = {}

    def is_result(tensor: gs.Tensor) -> bool:
        if tensor.name in late and tensor.name not in results:
            with suppress(NotInteger):
                results[tensor.name] = _result(source, tensor)
        return tensor.name in results or tensor.name not in late

    outputs = [tensor.name for tensor in source.graph.outputs if not is_result(tensor)]
    after = upstream(source.graph, outputs, is_result)
    for tensor in (tensor for node in after for tensor in reads(node)):
        is_result(tensor)
    return results, after


def _result(source: Source, tensor: gs.Tensor) -> Result:
    node = tensor.inputs[0]
    if tensor.name in source.codes or node.op == "DequantizeLinear":
        codes = source.codes.get(tensor.name)
        codes, qparams = (codes, codes.qparams) if codes else source.dequantized(tensor)
        assert qparams is not None
        return Result(tensor.name, codes, np.array([qparams.scale]), qparams.zero_point)
    found = sum_at(source, tensor) if op_of(node).product or node.op == "Add" else None
    if found is None or found[0].op == "Add":
        raise NotInteger(node)
    return Result(tensor.name, *found, 0)


def _in_order(ends: Iterable[Operation]) -> tuple[Operation, ...]:
    """Everything that the ends need, each after its inputs."""
    ordered: dict[Operation, None] = {}
    waiting = list(ends)[::-1]
    while waiting:
        if missing := [given for given in waiting[-1].inputs if given not in ordered]:
            waiting += missing[::-1]
        else:
            ordered[waiting.pop()] = None
    return tuple(ordered)


def _has_integer_form(node: gs.Node) -> bool:
    """Of the nodes that are not layers."""
    return op_of(node).elementwise or is_average(node) or is_move(node)


def _remedy(node: gs.Node) -> str:
    if node.op in _QDQ or op_of(node).product:
        return "Quantize the float model with `onnxq quantize --all-integer`."
    if node.op in ("Add", "Mul") or is_average(node) or is_move(node):
        return (
            "An Add, a Mul, a pool or a move is integer between Conv or Gemm layers "
            "whose activations are Relu or Clip: use those around it."
        )
    return "Build the model from layers, Add, Mul, pools and element-wise functions of one tensor."


def _listed(nodes: list[gs.Node]) -> str:
    names = list(dict.fromkeys(f"{node.name!r} ({node.op})" for node in nodes))
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
