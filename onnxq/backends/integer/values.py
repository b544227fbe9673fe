"""Reading the operation behind each tensor of codes, backwards from its QuantizeLinear."""

import math
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.backends.integer.accumulators import scaled_accumulator
from onnxq.backends.integer.moves import is_move, moved
from onnxq.backends.integer.network import NotInteger, Operation, Wanted
from onnxq.backends.integer.source import Source
from onnxq.backends.integer.sums import is_average, rescaled, sum_at
from onnxq.backends.integer.tables import tabulated
from onnxq.backends.integer.thresholds import thresholded
from onnxq.graph.edit import clamp_bounds, constant, producer, readers
from onnxq.graph.ops import op_of

_LONGEST_CHAIN = 128  # of float nodes between a DQ and a Q


def read_quantizer(source: Source, node: gs.Node, between_layers: bool) -> None:
    """Record what a Q writes. The Clips that alone follow it become its clamp.

    Functions of sums are read only between layers. Elsewhere they are left to the caller's code.
    """
    qparams, tensor, clips = source.qparams(node), node.outputs[0], []
    returned = {output.name for output in source.graph.outputs}
    while (
        len(found := readers(tensor)) == 1
        and tensor.name not in returned
        and clamp_bounds(found[0])
    ):
        clips.append(found[0])
        tensor = found[0].outputs[0]
    wanted = Wanted.all_of(qparams)
    for clip in reversed(clips):
        wanted = wanted.after_clamping(*(clamp_bounds(clip) or ()))
    codes = _rounded(source, node.inputs[0], wanted, between_layers, _LONGEST_CHAIN)
    _record(source, tensor, codes)


def read_on_codes(source: Source, node: gs.Node) -> None:
    """Record what a node writes that works on codes, if it is one that can be exported."""
    codes = source.codes[node.inputs[0].name]
    assert codes.qparams is not None
    if bounds := clamp_bounds(node):
        _record(
            source,
            node.outputs[0],
            _clipped(codes, Wanted.all_of(codes.qparams).after_clamping(*bounds)),
        )
    elif node.op == "Identity":
        _record(source, node.outputs[0], codes)
    elif is_move(node) and node.attrs.get("mode") not in ("linear", "cubic"):
        for tensor in node.outputs if node.op == "Split" else node.outputs[:1]:
            _record(source, tensor, moved(source, tensor, codes))


def _record(source: Source, tensor: gs.Tensor, operation: Operation) -> None:
    known = operation.tensor or operation.op == "Constant"
    source.codes[tensor.name] = operation if known else replace(operation, tensor=tensor.name)


def _rounded(
    source: Source, tensor: gs.Tensor, wanted: Wanted, between_layers: bool, depth: int
) -> Operation:
    """The codes of a float tensor. Rounding keeps order, so it may go before clamps and moves."""
    if (node := producer(tensor)) is None or not depth:
        raise NotInteger(node)

    def before(given: gs.Tensor, codes: Wanted = wanted) -> Operation:
        if (given.name, codes) not in source.rounded:
            source.rounded[given.name, codes] = _rounded(
                source, given, codes, between_layers, depth - 1
            )
        return source.rounded[given.name, codes]

    if node.op == "DequantizeLinear" and (held := source.dequantized(tensor))[1] == wanted.qparams:
        return _clipped(held[0], wanted)
    if node.op in ("Identity", "Sum") and len(node.inputs) == 1:
        return before(node.inputs[0])
    if bounds := clamp_bounds(node):
        return before(
            node.inputs[0], wanted.after_clamping(*wanted.qparams.quantize(np.array(bounds)))
        )
    if node.op == "Concat":
        shape = source.shape(tensor)
        axis = {"axis": node.attrs["axis"] % len(shape)}
        return Operation("Concat", tuple(map(before, node.inputs)), shape, wanted.qparams, axis)
    try:
        if node.op == "Mul" and (smoothed := _smoothed_product(source, node, wanted)):
            return smoothed
        if found := sum_at(source, tensor):
            return rescaled(found, wanted)
    except NotInteger:
        if not (op_of(node).elementwise or is_average(node)):
            raise
    if is_move(node):
        operation = moved(source, tensor, before(node.inputs[0]))
        return _clipped(operation, wanted) if operation.op == "Pad" else operation
    try:
        return tabulated(source, tensor, wanted)
    except NotInteger:
        if not between_layers:
            raise
    return scaled_accumulator(source, tensor, wanted) or thresholded(source, tensor, wanted)


def _smoothed_product(source: Source, node: gs.Node, wanted: Wanted) -> Operation | None:
    """A matrix product, perhaps a Relu, and positive factors, which join its multipliers."""
    value, factors = node.inputs[0], constant(node.inputs[1])
    if factors is None or source.shape(value) != source.shape(node.outputs[0]):
        return None
    if math.prod(factors.shape[:-1]) > 1 or not ((factors > 0) & (factors < np.inf)).all():
        return None
    if (maker := producer(value)) is not None and maker.op == "Relu":
        value, wanted = maker.inputs[0], wanted.after_clamping(wanted.qparams.zero_point, np.inf)
    found = sum_at(source, value)
    if found is None or found[0].op not in ("Gemm", "MatMul"):
        return None
    return rescaled((found[0], found[1] * factors.reshape(-1)), wanted)


def _clipped(codes: Operation, wanted: Wanted) -> Operation:
    if wanted != Wanted.all_of(wanted.qparams):
        return Operation(
            "Clip", (codes,), codes.shape, wanted.qparams, {}, {"clamp": wanted.arrays["clamp"]}
        )
    # A Pad that follows takes its fill from the grid, which a DQ may have changed.
    same = codes.qparams == wanted.qparams
    return codes if same else Operation("Reshape", (codes,), codes.shape, wanted.qparams)
