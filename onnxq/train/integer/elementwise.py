"""Sums, products and activations, forward and backward."""

import math
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import clamp_bounds, variables
from onnxq.graph.interface import Array
from onnxq.prepare.regions import Region, is_scalar_function, tabulate
from onnxq.train.integer.tape import Rounded, Tape, refusal, summed_to
from onnxq.train.integer.tensors import Tensor
from onnxq.train.integer.values import WIDE_BOUND, Step, Value, rescaled, widened

# An activation's table has straight pieces of 2^-5 within ±16, and the outer two go on for ever.
_TABLE_REACH, _PIECE_BITS = 16, 5
_VALUE_BITS, _SLOPE_BITS = 12, 12  # after the point
_STEEPEST = 64
_LARGEST_PRODUCT = 2**39
_TOLERANCE = 1e-3


def add(tape: Tape, node: gs.Node) -> None:
    terms, made = _operands(tape, node), tape.shape(node.outputs[0])

    def backward(gradient: Rounded) -> None:
        for term in filter(tape.wants, terms):
            tape.send(term, summed_to(gradient, term.shape, made))

    tape.put(node.outputs[0], terms, terms, backward)


def multiply(tape: Tape, node: gs.Node) -> None:
    (a, b), made = _operands(tape, node), tape.shape(node.outputs[0])
    product, bound = a.centred() * b.centred(), a.bound * b.bound
    if bound > _LARGEST_PRODUCT:  # two wide values are never both near their bounds
        product, bound = product.clip(-_LARGEST_PRODUCT, _LARGEST_PRODUCT), _LARGEST_PRODUCT
    term = Value(product, 0, a.step.times(b.step), bound, made)

    def backward(gradient: Rounded) -> None:
        for own, other in ((a, b), (b, a)):
            if tape.wants(own):
                flow = gradient.wide().times(other.step, other.centred(), other.bound)
                tape.send(own, summed_to(flow, own.shape, made))

    tape.put(node.outputs[0], [term], [a, b], backward)


def _operands(tape: Tape, node: gs.Node) -> list[Value]:
    operands, rank = [tape.read(node, 0), tape.read(node, 1)], len(tape.shape(node.outputs[0]))
    if any(len(operand.shape) != rank for operand in operands):
        raise refusal(node, "it mixes samples")
    return operands


def clamp(tape: Tape, node: gs.Node) -> None:
    if (bounds := clamp_bounds(node)) is None:
        raise refusal(node, "its bounds are computed")
    source = tape.read(node)
    rectified = source.quantized and source.zero == bounds[0] == 0  # by its grid
    if rectified and bounds[1] == math.inf:
        tape.values[node.outputs[0].name] = source
        return
    low, high = (_integer_at(source, bound) for bound in bounds)
    result = replace(source, integers=source.integers.clip(low, high))

    def backward(gradient: Rounded) -> None:
        outside = source.integers.test("Greater", high)
        if not rectified:
            outside += source.integers.test("LessOrEqual", low)
        tape.send(source, gradient.without(outside))

    tape.values[node.outputs[0].name] = result
    tape.on_gradient(result, [source], backward)


def _integer_at(source: Value, real: float) -> Tensor:
    """The integer that stands for a real number, or the nearest that the source can hold."""
    low, high = (-source.zero, 255 - source.zero) if source.quantized else (-WIDE_BOUND, WIDE_BOUND)
    far = 16 * source.step.typical * source.bound
    near = Value.constant(source.integers.graph, np.clip([real], -far, far), 0)
    return rescaled([near], source.step, low, high).reshape() + (low + source.zero)


def activation(tape: Tape, node: gs.Node) -> None:
    """Any function of one value that straightens out on both sides, from a table."""
    operands, made = variables(node.inputs), tape.shape(node.outputs[0])
    if len(operands) != 1 or not is_scalar_function(node, len(made) + 1):
        raise refusal(node)
    starts, slopes = (tape.graph.constant(table) for table in _lines(tape, node, operands[0]))
    source = tape.read(node, node.inputs.index(operands[0]))
    # For codes, the table is read once for each code, and not for each value.
    every_code = replace(source, integers=tape.graph.constant(np.arange(256), np.uint8))
    x = widened([every_code if source.quantized else source], made, 2.0**-_VALUE_BITS).centred()
    piece = (x + (_TABLE_REACH << _VALUE_BITS)) // 2 ** (_VALUE_BITS - _PIECE_BITS)
    piece = piece.clip(0, (2 * _TABLE_REACH << _PIECE_BITS) - 1)
    slope = slopes.take(piece)
    y = (starts.take(piece) + slope * x) // 2**_SLOPE_BITS
    if source.quantized:
        y, slope = (table.take(source.integers.to(np.int32)) for table in (y, slope))
    step = Step.fixed(tape.graph, 2.0**-_VALUE_BITS)

    def backward(gradient: Rounded) -> None:
        unit = Step.fixed(tape.graph, 2.0**-_SLOPE_BITS)
        tape.send(source, gradient.wide().times(unit, slope, _STEEPEST << _SLOPE_BITS))

    term = Value(y.clip(-WIDE_BOUND, WIDE_BOUND), 0, step, WIDE_BOUND, made)
    tape.put(node.outputs[0], [term], [source], backward)


def _lines(tape: Tape, node: gs.Node, operand: gs.Tensor) -> tuple[Array, Array]:
    """Each piece as a value at 0 and a slope."""
    knots = np.linspace(-_TABLE_REACH, _TABLE_REACH, (2 * _TABLE_REACH << _PIECE_BITS) + 1)
    points = np.array([*knots, 2 * knots[0], 2 * knots[-1]])
    table = tabulate(tape.frame.lowered.graph, Region(operand, (node,)), points).astype(np.float64)
    with np.errstate(invalid="ignore"):
        slopes = np.diff(table[:-2]) * 2**_PIECE_BITS
        bend = table[-2:] - (table[[0, -3]] + slopes[[0, -1]] * knots[[0, -1]])
    if not (np.abs(slopes).max() <= _STEEPEST and np.abs(bend).max() < _TOLERANCE * _TABLE_REACH):
        raise refusal(node, "no table of straight pieces follows it")
    slopes = np.rint(slopes * 2**_SLOPE_BITS)
    starts = np.rint((table[:-3] * 2**_SLOPE_BITS - slopes * knots[:-1]) * 2**_VALUE_BITS)
    return starts, slopes
