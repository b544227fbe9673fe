"""Integer forms for the element-wise functions that a model works out in float between layers.

A function of a quantized tensor becomes a table. One of an int32 sum that the model does not round
becomes the thresholds at which its quantized result changes.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.backends.integer import operations
from onnxq.backends.integer.network import NotInteger, Operation, OutputRange, Sum, TracedModel
from onnxq.backends.integer.operations import blends, is_move, rescaled, sum_at
from onnxq.backends.integer.reference import evaluate
from onnxq.graph.builder import Builder, tensor_info
from onnxq.graph.edit import constant, producer
from onnxq.graph.interface import Array, Feed
from onnxq.graph.ops import op_named, op_of
from onnxq.numerics.qparams import QParams
from onnxq.runtime.session import Session

_DEEPEST_FUNCTION = _MOST_MOVES = 64  # in nodes
_MOST_ROWS, _MOST_PROBES = 2**14, 2**20
_PROBES_PER_OCTAVE = 32
_FLOAT_NOISE = 2.0**-13  # in units of the scale: a few last bits of a float32 that is worth 256
# Both keep a sum within an int32.
_SUM_BITS = 30
_ADD_MULTIPLIER = 2**22


def _function_at(
    model: TracedModel, result: gs.Tensor, is_argument: Callable[[gs.Tensor], bool]
) -> tuple[gs.Tensor, Builder]:
    """The one tensor that `result` is an element-wise function of, and the nodes between them.

    If there is none, NotInteger names the node that is in the way.
    """
    body, argument_of = Builder(model.graph.import_domains), dict[str, gs.Tensor]()

    def copy(tensor: gs.Tensor, depth: int) -> None:
        if not tensor.name or tensor.name in argument_of:
            return
        if tensor in model.constants:
            body.constants[tensor.name] = model.constants[tensor]
            return
        if is_argument(tensor):
            argument_of[tensor.name] = tensor
            return
        if (node := producer(tensor)) is None or not depth:
            raise NotInteger(node)
        if node.op == "DequantizeLinear":
            model.dequantized(tensor)  # refuses what is not quantized to 8 bits
        elif not op_of(node).elementwise:
            if is_move(node) or op_of(node).averages:
                copy(node.inputs[0], depth - 1)  # these have integer forms, so look further back
            raise NotInteger(node)
        for given in node.inputs:
            copy(given, depth - 1)
        arguments = [argument_of[t.name] for t in node.inputs if t.name in argument_of]
        if len({argument.name for argument in arguments}) != 1:
            raise NotInteger(node)
        argument_of[tensor.name] = arguments[0]
        body.copy(node)

    copy(result, _DEEPEST_FUNCTION)
    argument = argument_of.get(result.name)
    if argument is None or model.shape(argument) != model.shape(result):
        raise NotInteger(producer(result))
    return argument, body


def tabulated(model: TracedModel, tensor: gs.Tensor, wanted: OutputRange) -> Operation:
    """onnxruntime fills the table, so that each entry is the value that the model gives."""
    operation, values = _table(model, tensor)
    with np.errstate(over="ignore"):
        table = np.clip(wanted.qparams.quantize(values), wanted.low, wanted.high)
    return replace(operation, qparams=wanted.qparams, arrays={"table": table})


def _fine_table(model: TracedModel, tensor: gs.Tensor, bits: int) -> tuple[Operation, QParams]:
    """For a function that the model does not round: entries within ±2^bits, and their scale."""
    operation, values = _table(model, tensor)
    if (largest := np.abs(values).max()) == np.finfo(values.dtype).max:  # it was infinite
        raise NotInteger(tensor.inputs[0])
    # A power of two keeps exact the values that the function passes on unchanged.
    scale = 2.0 ** (int(np.frexp(largest)[1]) - bits)
    table = np.rint(values.astype(np.float64) / scale).astype(np.int32)
    return replace(operation, arrays={"table": table}), QParams(scale)


def _table(model: TracedModel, tensor: gs.Tensor) -> tuple[Operation, Array]:
    """A Table without its entries, and the real value of each.

    Where the function's constants differ along one axis, each index there has its own row.
    """
    argument, body = _function_at(model, tensor, lambda given: given.name in model.integers)
    node, name, shape = tensor.inputs[0], argument.name, model.shape(tensor)
    x = model.integers[name]
    spread = np.broadcast_shapes((1,) * len(shape), *(c.shape for c in body.constants.values()))
    axes = [axis for axis, size in enumerate(spread) if size > 1]
    if len(axes) > 1:
        raise NotInteger(node)
    every = (np.arange(256) + np.iinfo(x.dtype).min).astype(x.dtype)
    probe = np.add.outer(every, np.zeros(spread, x.dtype))
    program = body.finish([tensor_info(name, x.dtype)], [tensor.name])
    values = Session(program, threads=1, plain=True).run({name: probe})[tensor.name]
    attributes = {"axis": axes[0]} if axes else {}
    operation = Operation("Table", (x,), shape, None, attributes, node=node.name)
    return operation, np.nan_to_num(values).reshape(256, -1).T.squeeze()


def thresholded(model: TracedModel, tensor: gs.Tensor, wanted: OutputRange) -> Operation:
    """onnxruntime works out the function, so that each piece has the value that the model gives.

    Positions with the same scale and the same constants share a row.
    """
    node = tensor.inputs[0]
    given, body = _function_at(model, tensor, lambda t: _accumulator_at(model, t) is not None)
    found = model.accumulators[given.name]
    assert found is not None
    (sums, scales), argument = found, given.name
    varying = {name: values for name, values in body.constants.items() if values.size > 1}
    settings = np.stack(np.broadcast_arrays(scales, *varying.values()), -1)
    distinct, rows = np.unique(settings.reshape(-1, len(varying) + 1), axis=0, return_inverse=True)
    if len(distinct) > _MOST_ROWS:
        raise NotInteger(node)
    dtype = model.seen[argument].dtype
    inputs = [tensor_info(argument, dtype), *(tensor_info(n, v.dtype) for n, v in varying.items())]
    session = Session(body.finish(inputs, [tensor.name]), threads=1, plain=True)

    def in_output_scale(scale: float, constants: Feed, probes: Array) -> Array:
        with np.errstate(over="ignore"):
            real = (probes.astype(np.float32) * np.float32(scale)).astype(dtype)
            feed = {argument: real.reshape(*[1] * (len(sums.shape) - 1), -1), **constants}
            values = session.run(feed)[tensor.name].reshape(-1) / np.float32(wanted.qparams.scale)
        return np.nan_to_num(values).astype(np.float64)

    pieces = []
    for scale, *row in distinct:
        constants = {n: np.array([v], varying[n].dtype) for n, v in zip(varying, row, strict=True)}
        if (of_row := find_pieces(partial(in_output_scale, scale, constants), wanted)) is None:
            raise NotInteger(node)
        pieces.append(of_row)
    arrays = {"rows": rows.reshape(settings.shape[:-1]).astype(np.int32), **_stacked(pieces)}
    return Operation("Thresholds", (sums,), sums.shape, wanted.qparams, {}, arrays, node.name)


def _stacked(pieces: list[tuple[Array, Array]]) -> dict[str, Array]:
    """Short rows are filled with pieces that repeat their last value. C has no empty arrays."""
    width = max(1, *(len(thresholds) for thresholds, _ in pieces))
    top = np.iinfo(np.int32).max
    thresholds = [np.pad(row, (0, width - len(row)), constant_values=top) for row, _ in pieces]
    values = [np.pad(row, (0, width + 1 - len(row)), "edge") for _, row in pieces]
    return {"thresholds": np.stack(thresholds), "codes": np.stack(values)}


def find_pieces(
    function: Callable[[Array], Array], wanted: OutputRange
) -> tuple[Array, Array] | None:
    """The first argument of each piece but the first, and the quantized value of each piece.

    `function` gives values in units of the scale. An interval is halved while the quantized value
    may change in it: while its three probes, widened by their own spread, reach a rounding
    boundary. That finds the dip at a minimum, and values that flicker with float32's last bit.
    None if it does not end.
    """

    def quantize(values: Array) -> Array:
        return np.clip(np.rint(values) + wanted.qparams.zero_point, wanted.low, wanted.high)

    sizes = np.rint(np.geomspace(1, 2**31, 31 * _PROBES_PER_OCTAVE)).astype(np.int64)
    edges = np.unique([-sizes, sizes - 1])
    probes, values = [edges], [function(edges)]
    # Each interval is a column: its two ends, and the values there.
    ends, at_ends = (np.stack([row[:-1], row[1:]]) for row in (edges, values[0]))
    while (wide := ends[1] - ends[0] > 1).any():
        if sum(map(len, probes)) > _MOST_PROBES:
            return None
        ends, at_ends = ends[:, wide], at_ends[:, wide]
        probes.append(ends.sum(0) // 2)
        values.append(function(probes[-1]))
        three = np.stack([ends[0], probes[-1], ends[1]])
        at_three = np.stack([at_ends[0], values[-1], at_ends[1]])
        least, most = at_three.min(0), at_three.max(0)
        margin = np.where(least < most, most - least + _FLOAT_NOISE, 0)
        unsure = quantize(least - margin) != quantize(most + margin)
        ends, at_ends = (np.hstack([t[:2, unsure], t[1:, unsure]]) for t in (three, at_three))
    arguments = np.concatenate(probes)
    order = np.argsort(arguments)
    found = quantize(np.concatenate(values)[order]).astype(wanted.qparams.spec.dtype)
    changes = np.flatnonzero(np.diff(found)) + 1
    return arguments[order][changes].astype(np.int32), found[[0, *changes]]


def scaled_sum(model: TracedModel, tensor: gs.Tensor, wanted: OutputRange) -> Operation | None:
    """A sum, perhaps times positive factors, for which multipliers are enough."""
    given, factors = _positive_product(model, tensor)
    if (found := _accumulator_at(model, given)) is None:
        return None
    sums, scales = found
    zeros = {"input_zero_points": np.zeros(1, np.int32)}
    operation = Operation("Rescale", (sums,), sums.shape, None, {}, zeros)
    return rescaled((operation, scales * factors), wanted)


def scaled_matmul(model: TracedModel, tensor: gs.Tensor, wanted: OutputRange) -> Operation | None:
    """A matrix product, perhaps a Relu, and positive factors, which join its multipliers."""
    given, factors = _positive_product(model, tensor)
    if given is tensor or math.prod(factors.shape[:-1]) > 1:
        return None
    if (maker := producer(given)) is not None and maker.op == "Relu":
        given, wanted = maker.inputs[0], wanted.after_clamping(wanted.qparams.zero_point, np.inf)
    found = sum_at(model, given)
    if found is None or found[0].op not in ("Gemm", "MatMul"):
        return None
    return rescaled((found[0], found[1] * factors.reshape(-1)), wanted)


def _positive_product(model: TracedModel, tensor: gs.Tensor) -> tuple[gs.Tensor, Array]:
    """The tensor as another of its shape times positive constants, or else as itself times 1."""
    node = tensor.inputs[0]
    if node.op == "Mul" and (factors := constant(node.inputs[1])) is not None:
        given, positive = node.inputs[0], np.all((factors > 0) & (factors < np.inf))
        if positive and model.shape(given) == model.shape(tensor):
            return given, factors
    return tensor, np.ones(())


def _accumulator_at(model: TracedModel, tensor: gs.Tensor, depth: int = _MOST_MOVES) -> Sum | None:
    """The int32 sum that a float tensor holds unrounded, if any. The scales broadcast to it."""
    if tensor.name not in model.accumulators:
        node = producer(tensor)
        found = _accumulator(model, node, tensor, depth) if node is not None and depth else None
        model.accumulators[tensor.name] = found
    return model.accumulators[tensor.name]


def _accumulator(model: TracedModel, node: gs.Node, tensor: gs.Tensor, depth: int) -> Sum | None:
    if is_move(node) and node.op != "Pad" and not blends(node):  # it makes up no values
        return _moved_sum(model, node.inputs[0], tensor, depth)
    try:
        found = sum_at(model, tensor)
    except NotInteger:
        if op_of(node).product:
            raise
        with suppress(NotInteger):
            return _sum_of_functions(model, node)
        return None
    if found is None:
        return None
    sums, scales = found
    if sums.op == "Add":
        unit = scales.max(keepdims=True) / _ADD_MULTIPLIER
        multipliers = np.rint(scales / unit).astype(np.int32)
        return replace(sums, arrays={**sums.arrays, "multipliers": multipliers}), unit
    if op_named(sums.op).convolves:
        scales = scales.reshape(-1, *[1] * (len(sums.shape) - 2))
    return sums, scales


def _sum_of_functions(model: TracedModel, node: gs.Node) -> Sum | None:
    """An average or a product of unrounded functions, as in a squeeze-excite block."""
    if op_of(node).averages:
        count = math.prod(node.attrs.get("kernel_shape", model.shape(node.inputs[0])[2:]))
        values = _fine_table(model, node.inputs[0], _SUM_BITS - count.bit_length())
        return operations.averaged(model, node, values)
    if node.op == "Mul":
        factors = [_fine_table(model, given, _SUM_BITS // 2) for given in node.inputs]
        operation, scales = operations.sum_of(model, node, "Mul", factors)
        return operation, scales.prod(keepdims=True)
    return None


def _moved_sum(model: TracedModel, given: gs.Tensor, made: gs.Tensor, depth: int) -> Sum | None:
    """Each scale goes where its sum goes."""
    if found := _accumulator_at(model, given, depth - 1):
        sums, scales = found
    else:  # the move may lie between a function and more arithmetic, such as equalization's Mul
        try:
            sums, qparams = _fine_table(model, given, _SUM_BITS)
        except NotInteger:
            return None
        scales = np.array([qparams.scale])

    def scale_numbers(operation: Operation) -> Array:
        if operation is sums:
            return np.broadcast_to(np.arange(scales.size).reshape(scales.shape), sums.shape)
        return evaluate(operation, [scale_numbers(operation.inputs[0])])

    operation = operations.moved(model, made, sums)
    if operation.op == "MaxPool" and math.prod(scales.shape[2 - len(sums.shape) :]) > 1:
        return None  # sums of different scales cannot be compared
    numbers = scale_numbers(operation)
    for axis in range(numbers.ndim):
        if numbers.size and (numbers == (first := numbers.take([0], axis))).all():
            numbers = first
    return operation, scales.reshape(-1)[numbers]
