"""The integer part of a quantized model: from before its first layer to after its last."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.backends.integer.functions import scaled_matmul, scaled_sum, tabulated, thresholded
from onnxq.backends.integer.network import NotInteger, Operation, OutputRange, TracedModel
from onnxq.backends.integer.operations import blends, is_move, moved, rescaled, sum_at
from onnxq.backends.onnx.reader import read_layers
from onnxq.errors import InputError, first_few
from onnxq.graph.edit import all_nodes, clamp_bounds, downstream, producer, readers, reads, upstream
from onnxq.graph.interface import Array
from onnxq.graph.ops import op_of

_LONGEST_CHAIN = 128  # of float nodes between a DQ and a Q
_QDQ = ("QuantizeLinear", "DequantizeLinear")
_MOST_NAMED = 10
_CUT = (
    "Or cut the float model around each such node with onnx.utils.extract_model, "
    "quantize and export each part, and run the node in your own code."
)


class IntegerOutput(NamedTuple):
    """Where the integer part ends. The value is (integer − zero_point) × scale."""

    operation: Operation
    scale: Array  # one, or one per channel
    zero_point: int


@dataclass(frozen=True)
class Network:
    operations: tuple[Operation, ...]  # in the order that they run, with each Input and Constant
    results: Mapping[str, IntegerOutput]  # by the model's float tensor that has the same value
    before: tuple[str, ...]  # the float ops that lead to the inputs, and are left to the caller
    after: tuple[str, ...]  # and those that follow the results


def check_layers(graph: gs.Graph) -> None:
    """Refuse a model that is not in QDQ form, or that has float layers."""
    quantized = {node.op for node in all_nodes(graph) if op_of(node).quantized}
    if others := sorted(quantized - set(_QDQ)):
        raise InputError(
            f"The model has {others[0]} nodes, and export reads only QuantizeLinear and "
            "DequantizeLinear. Quantize the float model with `onnxq quantize --all-integer`."
        )
    if any(node.attrs.get("block_size") for node in all_nodes(graph)):
        raise InputError(
            "The model has block-wise weights, whose layers read floats. Quantize the float model "
            "with `onnxq quantize --all-integer`."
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


def extract(model: TracedModel) -> Network:
    graph = model.graph
    products = [node.outputs[0] for node in graph.nodes if op_of(node).product]
    late = downstream(graph, products)  # the tensors after a layer
    early = {node.name for node in upstream(graph, (t.name for t in products))}  # nodes before one
    floats = _read_integers(model, late, early)
    results, after = _read_results(model, late)
    # A function that feeds both a layer and an output was read above, and the caller repeats it.
    shared = (node for node in after if node.name in early)
    floats += [n for n in shared if not (op_of(n).elementwise or op_of(n).averages or is_move(n))]
    if floats:
        raise InputError(
            f"The model does float arithmetic in or between its layers: {_listed(floats)}. "
            + " ".join([*dict.fromkeys(map(_remedy, floats)), _CUT])
        )
    operations = _in_order(result.operation for result in results.values())
    before = upstream(graph, (o.tensor for o in operations if o.op == "Input"))
    left = (
        tuple(n.op for n in nodes if n.op not in _QDQ and n.outputs[0].name in model.fed)
        for nodes in (before, after)
    )
    return Network(operations, results, *left)


def _read_integers(model: TracedModel, late: set[str], early: set[str]) -> list[gs.Node]:
    """Fill in `model.integers`. Returns the float nodes that lie between layers."""
    floats = []
    for tensor in model.graph.inputs:
        if reader := _first_dequantizer(tensor):
            _take_as_input(model, tensor, reader, tensor.name)
    for node in (n for n in model.graph.nodes if n.outputs[0].name in model.fed):
        made = node.outputs[0]
        between_layers = made.name in late and node.name in early
        try:
            if node.op == "QuantizeLinear":
                _read_quantizer(model, node, between_layers)
            elif node.inputs[0].name in model.integers and made.name not in model.integers:
                _read_on_integers(model, node)
        except NotInteger as failure:
            if between_layers:
                floats.append(failure.args[0] or node)
            if node.op == "QuantizeLinear" and (between_layers or made.name not in late):
                name = "" if producer(node.inputs[0]) else node.inputs[0].name
                _take_as_input(model, made, node, name)
    return floats


def _first_dequantizer(tensor: gs.Tensor) -> gs.Node | None:
    """Among its readers, also through the Clip and the Pad that the writer may put first."""
    found = readers(tensor)
    for node in found:
        found += readers(node.outputs[0]) if node.op in ("Clip", "Pad") else []
    return next((node for node in found if node.op == "DequantizeLinear"), None)


def _take_as_input(model: TracedModel, tensor: gs.Tensor, rounder: gs.Node, name: str) -> None:
    with suppress(NotInteger):
        entry = Operation("Input", (), model.shape(tensor), model.qparams(rounder), node=name)
        _record(model, tensor, entry)


def _read_quantizer(model: TracedModel, node: gs.Node, between_layers: bool) -> None:
    """Record what a Q writes. The Clips that alone follow it become its clamp.

    Functions of sums are read only between layers. Elsewhere they are left to the caller's code.
    """
    wanted, tensor, clamps = OutputRange.all_of(model.qparams(node)), node.outputs[0], []
    returned = {output.name for output in model.graph.outputs}
    while len(found := readers(tensor)) == 1 and tensor.name not in returned:
        if not (bounds := clamp_bounds(found[0])):
            break
        clamps.append(bounds)
        tensor = found[0].outputs[0]
    for bounds in reversed(clamps):
        wanted = wanted.after_clamping(*bounds)
    _record(model, tensor, _rounded(model, node.inputs[0], wanted, between_layers, _LONGEST_CHAIN))


def _read_on_integers(model: TracedModel, node: gs.Node) -> None:
    """Record what a node writes that works on integers, if it is one that can be exported."""
    x = model.integers[node.inputs[0].name]
    assert x.qparams is not None
    if bounds := clamp_bounds(node):
        wanted = OutputRange.all_of(x.qparams).after_clamping(*bounds)
        _record(model, node.outputs[0], _clipped(x, wanted))
    elif node.op == "Identity":
        _record(model, node.outputs[0], x)
    elif is_move(node) and not blends(node):
        for tensor in node.outputs if node.op == "Split" else node.outputs[:1]:
            _record(model, tensor, moved(model, tensor, x))


def _record(model: TracedModel, tensor: gs.Tensor, operation: Operation) -> None:
    known = operation.tensor or operation.op == "Constant"
    model.integers[tensor.name] = operation if known else replace(operation, tensor=tensor.name)


def _rounded(
    model: TracedModel, tensor: gs.Tensor, wanted: OutputRange, between_layers: bool, depth: int
) -> Operation:
    """A float tensor, quantized. Rounding keeps order, so it may go before clamps and moves."""
    if (node := producer(tensor)) is None or not depth:
        raise NotInteger(node)

    def before(given: gs.Tensor, within: OutputRange = wanted) -> Operation:
        if (key := (given.name, within)) not in model.rounded:
            model.rounded[key] = _rounded(model, given, within, between_layers, depth - 1)
        return model.rounded[key]

    if node.op == "DequantizeLinear" and (held := model.dequantized(tensor))[1] == wanted.qparams:
        return _clipped(held[0], wanted)
    if node.op in ("Identity", "Sum") and len(node.inputs) == 1:
        return before(node.inputs[0])
    if bounds := clamp_bounds(node):
        low, high = wanted.qparams.quantize(np.array(bounds))
        return before(node.inputs[0], wanted.after_clamping(low, high))
    if node.op == "Concat":
        shape = model.shape(tensor)
        axis = {"axis": node.attrs["axis"] % len(shape)}
        return Operation("Concat", tuple(map(before, node.inputs)), shape, wanted.qparams, axis)
    try:
        if scaled := scaled_matmul(model, tensor, wanted):
            return scaled
        if found := sum_at(model, tensor):
            return rescaled(found, wanted)
    except NotInteger:
        if not (op_of(node).elementwise or op_of(node).averages):
            raise
    if is_move(node):
        operation = moved(model, tensor, before(node.inputs[0]))
        return _clipped(operation, wanted) if operation.op == "Pad" else operation
    try:
        return tabulated(model, tensor, wanted)
    except NotInteger:
        if not between_layers:
            raise
    return scaled_sum(model, tensor, wanted) or thresholded(model, tensor, wanted)


def _clipped(x: Operation, wanted: OutputRange) -> Operation:
    if wanted != OutputRange.all_of(wanted.qparams):
        return Operation("Clip", (x,), x.shape, wanted.qparams, {}, {"clamp": wanted.clamp})
    # A Pad that follows takes its fill from the qparams, which a DQ may have changed.
    same = x.qparams == wanted.qparams
    return x if same else Operation("Reshape", (x,), x.shape, wanted.qparams)


def _read_results(
    model: TracedModel, late: set[str]
) -> tuple[dict[str, IntegerOutput], list[gs.Node]]:
    """The last integer tensors on the way to each output, and the float nodes after them."""
    results: dict[str, IntegerOutput] = {}

    def is_result(tensor: gs.Tensor) -> bool:
        if tensor.name in late and tensor.name not in results:
            with suppress(NotInteger):
                results[tensor.name] = _result(model, tensor)
        return tensor.name in results or tensor.name not in late

    outputs = [tensor.name for tensor in model.graph.outputs if not is_result(tensor)]
    after = upstream(model.graph, outputs, stops=is_result)
    for tensor in (tensor for node in after for tensor in reads(node)):
        is_result(tensor)
    return results, after


def _result(model: TracedModel, tensor: gs.Tensor) -> IntegerOutput:
    node = tensor.inputs[0]
    if tensor.name in model.integers or node.op == "DequantizeLinear":
        held = model.integers.get(tensor.name)
        held, qparams = (held, held.qparams) if held else model.dequantized(tensor)
        assert qparams is not None
        return IntegerOutput(held, np.array([qparams.scale]), qparams.zero_point)
    found = sum_at(model, tensor) if op_of(node).product or node.op == "Add" else None
    if found is None or found[0].op == "Add":
        raise NotInteger(node)
    return IntegerOutput(*found, 0)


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


def _remedy(node: gs.Node) -> str:
    if node.op in _QDQ or op_of(node).product:
        return "Quantize the float model with `onnxq quantize --all-integer`."
    if node.op in ("Add", "Mul") or op_of(node).averages or is_move(node):
        return (
            "An Add, a Mul, a pool or a move is integer between Conv or Gemm layers "
            "whose activations are Relu or Clip: use those around it."
        )
    return "Build the model from layers, Add, Mul, pools and element-wise functions of one tensor."


def _listed(nodes: list[gs.Node]) -> str:
    names = list(dict.fromkeys(f"{node.name!r} ({node.op})" for node in nodes))
    return first_few(names, _MOST_NAMED)
