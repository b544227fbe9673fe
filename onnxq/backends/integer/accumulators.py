"""The float tensors that hold an int32 sum times a step, and that the model does not round."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.backends.integer.moves import moved, only_picks
from onnxq.backends.integer.network import NotInteger, Operation, Sum, Wanted
from onnxq.backends.integer.reference import evaluate
from onnxq.backends.integer.source import Source
from onnxq.backends.integer.sums import averaged, is_average, rescaled, sum_at, sum_of
from onnxq.backends.integer.tables import finely_tabulated
from onnxq.graph.edit import constant, producer
from onnxq.graph.interface import Array
from onnxq.graph.ops import op_of

_MOST_MOVES = 64
# Both keep a sum within an int32.
_SUM_BITS = 30
_ADD_MULTIPLIER = 2**22


def accumulator_at(source: Source, tensor: gs.Tensor, depth: int = _MOST_MOVES) -> Sum | None:
    """None where the tensor holds no sum. The steps broadcast against the tensor."""
    if tensor.name not in source.accumulators:
        node = producer(tensor)
        found = _accumulator(source, node, tensor, depth) if node is not None and depth else None
        source.accumulators[tensor.name] = found
    return source.accumulators[tensor.name]


def scaled_accumulator(source: Source, tensor: gs.Tensor, wanted: Wanted) -> Operation | None:
    """The codes of a sum, perhaps times positive factors, for which multipliers are enough."""
    node, value, factors = tensor.inputs[0], tensor, np.ones(())
    if node.op == "Mul" and (given := constant(node.inputs[1])) is not None:
        value, factors = node.inputs[0], given
    if source.shape(value) != source.shape(tensor) or not np.all(
        (factors > 0) & (factors < np.inf)
    ):
        return None
    if (found := accumulator_at(source, value)) is None:
        return None
    sums, steps = found
    zeros = {"input_zero_points": np.zeros(1, np.int32)}
    operation = Operation("Rescale", (sums,), sums.shape, None, {}, zeros)
    return rescaled((operation, steps * factors), wanted)


def _accumulator(source: Source, node: gs.Node, tensor: gs.Tensor, depth: int) -> Sum | None:
    if only_picks(node):
        given = node.inputs[0]
        found = accumulator_at(source, given, depth - 1) or _function_of_codes(source, given)
        return None if found is None else _moved_sum(source, tensor, *found)
    try:
        found = sum_at(source, tensor)
    except NotInteger:
        if op_of(node).product:
            raise
        with suppress(NotInteger):
            return _sum_of_functions(source, node)
        return None
    if found is None:
        return None
    sums, steps = found
    if sums.op == "Add":
        unit = steps.max(keepdims=True) / _ADD_MULTIPLIER
        multipliers = np.rint(steps / unit).astype(np.int32)
        return replace(sums, arrays={**sums.arrays, "multipliers": multipliers}), unit
    if sums.op.startswith("Conv"):
        steps = steps.reshape(-1, *[1] * (len(sums.shape) - 2))
    return sums, steps


def _function_of_codes(source: Source, tensor: gs.Tensor) -> Sum | None:
    """For a move that lies between a function and more arithmetic, such as equalization's Mul."""
    with suppress(NotInteger):
        table, qparams = finely_tabulated(source, tensor, _SUM_BITS)
        return table, np.array([qparams.scale])
    return None


def _sum_of_functions(source: Source, node: gs.Node) -> Sum | None:
    """An average or a product of unrounded functions of codes, as in a squeeze-excite block."""
    if is_average(node):
        count = math.prod(node.attrs.get("kernel_shape", source.shape(node.inputs[0])[2:]))
        values = finely_tabulated(source, node.inputs[0], _SUM_BITS - count.bit_length())
        return averaged(source, node, values)
    if node.op == "Mul":
        factors = [finely_tabulated(source, given, _SUM_BITS // 2) for given in node.inputs]
        operation, steps = sum_of(source, node, "Mul", factors)
        return operation, steps.prod(keepdims=True)
    return None


def _moved_sum(source: Source, tensor: gs.Tensor, sums: Operation, steps: Array) -> Sum | None:
    """Each step goes where its sum goes."""

    def step_numbers(operation: Operation) -> Array:
        if operation is sums:
            return np.broadcast_to(np.arange(steps.size).reshape(steps.shape), sums.shape)
        return evaluate(operation, [step_numbers(operation.inputs[0])])

    operation = moved(source, tensor, sums)
    if operation.op == "MaxPool" and math.prod(steps.shape[2 - len(sums.shape) :]) > 1:
        return None  # sums of different steps cannot be compared
    numbers = step_numbers(operation)
    for axis in range(numbers.ndim):
        if numbers.size and (numbers == (first := numbers.take([0], axis))).all():
            numbers = first
    return operation, steps.reshape(-1)[numbers]
