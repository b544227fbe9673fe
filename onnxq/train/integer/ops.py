"""The ops that can be trained in integers, each forward and backward, and the walk over a model.

To add an op, write a function that reads its operands from the builder and defines its output,
with what to do with that output's gradient. Then name it in the table at the end.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.autodiff.tensor import Shape, Tensor, concat
from onnxq.graph.edit import (
    clamp_bounds,
    constant,
    operand,
    pads_with_zeros,
    producer,
    upstream,
    value_readers,
    variables,
)
from onnxq.graph.interface import Array
from onnxq.graph.ops import IDLE_FLOOR, Kernel, op_of, ops_where
from onnxq.graph.windows import pad_amounts, slice_positions
from onnxq.prepare.regions import Region, is_scalar_function, tabulate
from onnxq.train.integer.builder import Clamp, StepBuilder, refusal
from onnxq.train.integer.fixed_point import Activation, wide_exponent, widened
from onnxq.train.integer.gradients import Gradient, Move
from onnxq.train.integer.layers import convolution, dense
from onnxq.train.integer.pools import average_pool, max_pool, resize
from onnxq.train.integer.products import first, last

# A function's table has straight pieces of 2^-5 within ±16, and the outer two go on for ever.
_TABLE_END, _PIECE_BITS = 16, 5
_VALUE_BITS, _DERIVATIVE_BITS = 12, 12  # after the point
_STEEPEST = 64
_TOLERANCE = 1e-3
_LARGEST_PRODUCT = 2**39
_MIXES = "it mixes samples"


def write_forward(step: StepBuilder, results: Sequence[gs.Tensor]) -> None:
    layers = {layer.name: (key, layer) for key, layer in step.structure.layers.items()}
    for node in upstream(step.structure.lowered.graph, (t.name for t in results), needs=_data):
        tensors = [*_data(node), *node.outputs]
        if len({step.shapes[t.name][:1] for t in tensors if t.name in step.shapes}) > 1:
            raise refusal(node, "it does not keep the samples on the first axis")
        prepares = all(tensor.name in step.floats for tensor in _data(node))
        if node.name in layers:
            (convolution if node.op == "Conv" else dense)(step, *layers[node.name])
        elif prepares and node.name not in step.placement.reads:
            _prepare_input(step, node)
        elif node.outputs[0].name not in step.shapes:
            raise refusal(node)
        else:
            _OPS.get(node.op, _function)(step, node)


def _data(node: gs.Node) -> list[gs.Variable]:
    """The computed operands, without those that only say where values go."""
    return variables(node.inputs[:1] if op_of(node).kernel is Kernel.MOVES else node.inputs)


def _prepare_input(step: StepBuilder, node: gs.Node) -> None:
    """What comes before the input's quantizer, such as a normalization, stays as it is."""
    made = node.outputs[0]
    if op_of(node).reshapes and made.name in step.shapes:
        step.floats[made.name] = step.floats[node.inputs[0].name].reshape(-1, *step.shape(made))
    elif op_of(node).elementwise or op_of(node).copies or node.op == "Transpose":
        given = (
            step.floats[t.name].name if t.name in step.floats else constant(t) for t in node.inputs
        )
        operands = ("" if value is None else value for value in given)
        step.floats[made.name] = Tensor(step, step.op(node.op, *operands, **node.attrs))
    else:
        raise refusal(node)


def _add(step: StepBuilder, node: gs.Node) -> None:
    terms, made = _operands(step, node)

    def backward(g: Gradient) -> None:
        for term in filter(step.wants, terms):
            step.send(term, g.summed_to(term.shape, made))

    step.define_sum(node.outputs[0], terms, terms, backward)


def _multiply(step: StepBuilder, node: gs.Node) -> None:
    (a, b), made = _operands(step, node)
    product, bound = a.centred() * b.centred(), a.bound * b.bound
    if bound > _LARGEST_PRODUCT:  # two wide values are never both near their bounds
        product, bound = product.clip(-_LARGEST_PRODUCT, _LARGEST_PRODUCT), _LARGEST_PRODUCT
    term = Activation(product, 0, a.scale.times(b.scale), bound, made)

    def backward(g: Gradient) -> None:
        for own, other in ((a, b), (b, a)):
            if step.wants(own):
                gradient = g.times(other.scale, other.centred(), other.bound)
                step.send(own, gradient.summed_to(own.shape, made))

    step.define_sum(node.outputs[0], [term], [a, b], backward)


def _operands(step: StepBuilder, node: gs.Node) -> tuple[list[Activation], Shape]:
    """Both, and the shape that they broadcast to."""
    operands, made = [step.read(node, 0), step.read(node, 1)], step.shape(node.outputs[0])
    if any(len(operand.shape) != len(made) for operand in operands):
        raise refusal(node, _MIXES)
    return operands, made


def _clamp(step: StepBuilder, node: gs.Node) -> None:
    if (bounds := clamp_bounds(node)) is None:
        raise refusal(node, "its bounds are computed")
    x = step.read(node)
    rectified = x.quantized and x.zero_point == bounds[0] == 0  # by its quantizer
    if rectified and bounds[1] == math.inf:
        step.activations[node.outputs[0].name] = x
        return
    low, high = map(x.integer_at, bounds)
    result = replace(x, integers=first(last(x.integers, x.shape).clip(low, high), x.shape))

    def backward(g: Gradient) -> None:
        above = (x.integers > high).to(np.uint8)
        clipped = above if rectified else above + (x.integers <= low)
        step.send(x, step.rounded(g, x.shape).without(clipped))

    source = node.inputs[0]
    quantizer, maker = step.placement.quantized.get(source.name), producer(source)
    if quantizer and maker and maker.op in ("Conv", "Add") and len(value_readers(source)) == 1:
        # Then one mask serves the clamp and the quantizer, and only the result is saved for it.
        step.clamps[x] = Clamp(result, low, high.clip(0, step.qparams(quantizer).top))
        step.define(node.outputs[0], result, [x], partial(step.send, x))
    else:
        step.define(node.outputs[0], result, [x], backward)


def _function(step: StepBuilder, node: gs.Node) -> None:
    """Any function of one value that straightens out on both sides, from a table."""
    operands, made = variables(node.inputs), step.shape(node.outputs[0])
    if len(operands) != 1 or not is_scalar_function(node, len(made) + 1):
        raise refusal(node)
    starts, derivatives = map(step.batch.constant, _pieces(step, node, operands[0]))
    source = step.read(node, node.inputs.index(operands[0]))
    # A quantized input has only 256 values, so the pieces are read once for each of those.
    every = replace(source, integers=step.batch.constant(np.arange(256), np.uint8))
    x = widened([every if source.quantized else source], made, -_VALUE_BITS).centred()
    piece = (x + (_TABLE_END << _VALUE_BITS)) // 2 ** (_VALUE_BITS - _PIECE_BITS)
    piece = piece.clip(0, (2 * _TABLE_END << _PIECE_BITS) - 1)
    derivative = derivatives.take(piece)
    y = (starts.take(piece) + derivative * x) // 2**_DERIVATIVE_BITS
    if source.quantized:
        y, derivative = (table.take(source.integers.to(np.int32)) for table in (y, derivative))

    def backward(g: Gradient) -> None:
        unit, bound = 2.0**-_DERIVATIVE_BITS, _STEEPEST << _DERIVATIVE_BITS
        step.send(source, g.times(unit, derivative, bound))

    term = Activation.wide(y, -_VALUE_BITS, made)
    step.define_sum(node.outputs[0], [term], [source], backward)


def _pieces(step: StepBuilder, node: gs.Node, argument: gs.Tensor) -> tuple[Array, Array]:
    """Each straight piece as its value at 0 and its derivative."""
    knots = np.linspace(-_TABLE_END, _TABLE_END, (2 * _TABLE_END << _PIECE_BITS) + 1)
    points, graph = np.array([*knots, 2 * knots[0], 2 * knots[-1]]), step.structure.lowered.graph
    table = tabulate(graph, Region(argument, (node,)), points).astype(np.float64)
    with np.errstate(invalid="ignore"):
        rises = np.diff(table[:-2]) * 2**_PIECE_BITS
        bend = table[-2:] - (table[[0, -3]] + rises[[0, -1]] * knots[[0, -1]])
    if not (np.abs(rises).max() <= _STEEPEST and np.abs(bend).max() < _TOLERANCE * _TABLE_END):
        raise refusal(node, "no table of straight pieces follows it")
    rises = np.rint(rises * 2**_DERIVATIVE_BITS)
    return np.rint((table[:-3] * 2**_DERIVATIVE_BITS - rises * knots[:-1]) * 2**_VALUE_BITS), rises


def _idle(step: StepBuilder, node: gs.Node) -> None:
    step.activations[node.outputs[0].name] = step.read(node)


def _reshape(step: StepBuilder, node: gs.Node) -> None:
    x, made = step.read(node), step.shape(node.outputs[0])
    forward, back = (lambda v, _: v.reshape(-1, *made)), (lambda g, _: g.reshape(-1, *x.shape))
    _move(step, x, node.outputs[0], forward, back)


def _transpose(step: StepBuilder, node: gs.Node) -> None:
    if (order := node.attrs.get("perm", [1]))[0] != 0:
        raise refusal(node, _MIXES)
    inverse = np.argsort(order).tolist()
    forward, back = (lambda v, _: v.transpose(*order)), (lambda g, _: g.transpose(*inverse))
    _move(step, step.read(node), node.outputs[0], forward, back)


def _pad(step: StepBuilder, node: gs.Node) -> None:
    fixed = node.attrs.get("mode", "constant") == "constant" and not variables(node.inputs[1:])
    if not (fixed and pads_with_zeros(node)):
        raise refusal(node, "it does not add a fixed number of zeros")
    x = step.read(node)
    amounts = pad_amounts(len(x.shape) + 1, node.inputs[1].values, constant(operand(node, 3)))
    _move(step, x, node.outputs[0], _padding(amounts), _padding(-amounts))


def _slice(step: StepBuilder, node: gs.Node) -> None:
    x, (starts, _, axes, by) = step.read(node), (constant(operand(node, i)) for i in range(1, 5))
    if starts is None or variables(node.inputs[1:]) or (by is not None and (by != 1).any()):
        raise refusal(node, "its bounds are computed, or it skips values")
    whole, margins = (1, *x.shape), np.zeros((2, len(x.shape) + 1), np.int64)
    part = (1, *step.shape(node.outputs[0]))
    for axis, kept in slice_positions(whole, part, starts, axes, by).items():
        margins[:, axis] = kept.start, whole[axis] - kept.stop
    _move(step, x, node.outputs[0], _padding(-margins), _padding(margins))


def _split(step: StepBuilder, node: gs.Node) -> None:
    x, shapes = step.read(node), [step.shape(part) for part in node.outputs]
    for part, margins in zip(node.outputs, _margins(node, shapes), strict=True):
        _move(step, x, part, _padding(-margins), _padding(margins))


def _concat(step: StepBuilder, node: gs.Node) -> None:
    if len(variables(node.inputs)) < len(node.inputs):
        raise refusal(node, "it joins a constant")
    sources = [step.read(node, index) for index in range(len(node.inputs))]
    if quantizer := step.placement.quantized.get(node.outputs[0].name):
        reads = step.placement.reads[node.name]
        sources = parts = [
            x if reads[index] is quantizer else step.requantized(x, quantizer)
            for index, x in enumerate(sources)
        ]
    else:
        parts = [widened([x], x.shape, wide_exponent(sources)) for x in sources]
    margins = _margins(node, [part.shape for part in parts])
    joined = concat([part.integers for part in parts], node.attrs["axis"])
    result = replace(parts[0], integers=joined, shape=step.shape(node.outputs[0]))

    def backward(g: Gradient) -> None:
        for x, around in zip(sources, margins, strict=True):
            step.send(x, g.moved(_padding(-around)))

    step.define(node.outputs[0], result, sources, backward)


def _margins(node: gs.Node, parts: list[Shape]) -> list[Array]:
    """For each of the parts that lie side by side, how much of the whole is before and after it."""
    rank = len(parts[0]) + 1
    if (axis := node.attrs.get("axis", 0) % rank) == 0:
        raise refusal(node, _MIXES)
    edges = [0, *accumulate(part[axis - 1] for part in parts)]
    around = (np.array([start, edges[-1] - stop]) for start, stop in pairwise(edges))
    return [pad_amounts(rank, amounts, np.array([axis])) for amounts in around]


def _padding(amounts: Array) -> Move:
    """Pads with the zero point, or with negative amounts cuts."""
    return lambda values, zero_point: values.pad(amounts[0], amounts[1], zero_point)


def _move(step: StepBuilder, x: Activation, made: gs.Tensor, forward: Move, back: Move) -> None:
    result = replace(x, integers=forward(x.integers, x.zero_point), shape=step.shape(made))
    step.define(made, result, [x], lambda g: step.send(x, g.moved(back)))


_OPS: dict[str, Callable[[StepBuilder, gs.Node], None]] = {
    "Add": _add,
    "Mul": _multiply,
    **dict.fromkeys(["Relu", "Clip"], _clamp),
    **dict.fromkeys(["AveragePool", "GlobalAveragePool"], average_pool),
    **dict.fromkeys(["MaxPool", "GlobalMaxPool"], max_pool),
    "Resize": resize,
    **dict.fromkeys(ops_where(lambda op: op.reshapes), _reshape),
    "Transpose": _transpose,
    "Pad": _pad,
    "Slice": _slice,
    "Split": _split,
    "Concat": _concat,
    IDLE_FLOOR: _idle,
}
