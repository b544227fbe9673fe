"""The ops that only move values, forward and backward."""

import math
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.autodiff.rules.windows import Window, windows_of
from onnxq.graph.edit import constant, operand, pads_with_zeros, variables
from onnxq.graph.interface import Array
from onnxq.train.integer.gradients import CENTRE, LONGEST_SUM, input_gradient
from onnxq.train.integer.layers import window_attributes
from onnxq.train.integer.tape import Flow, Gradient, Move, Rounded, Tape, refusal
from onnxq.train.integer.tensors import Shape, Tensor
from onnxq.train.integer.values import Step, Value, block_point, wide_unit, widened

_MIXES = "it mixes samples"


def reshape(tape: Tape, node: gs.Node) -> None:
    source, made = tape.read(node), tape.shape(node.outputs[0])
    forward, back = (lambda x, _: x.reshape(-1, *made)), (lambda g, _: g.reshape(-1, *source.shape))
    _move(tape, source, node.outputs[0], forward, back)


def transpose(tape: Tape, node: gs.Node) -> None:
    if (order := node.attrs.get("perm", [1]))[0] != 0:
        raise refusal(node, _MIXES)
    inverse = np.argsort(order).tolist()
    forward, back = (lambda x, _: x.transpose(*order)), (lambda g, _: g.transpose(*inverse))
    _move(tape, tape.read(node), node.outputs[0], forward, back)


def pad(tape: Tape, node: gs.Node) -> None:
    if (
        not pads_with_zeros(node)
        or node.attrs.get("mode", "constant") != "constant"
        or variables(node.inputs[1:])
    ):
        raise refusal(node, "it does not add a fixed number of zeros")
    source, axes = tape.read(node), constant(operand(node, 3))
    amounts = np.zeros((2, len(source.shape) + 1), np.int64)
    amounts[:, slice(None) if axes is None else axes] = node.inputs[1].values.reshape(2, -1)
    _frame(tape, source, node.outputs[0], *amounts.tolist())


def split(tape: Tape, node: gs.Node) -> None:
    source, shapes = tape.read(node), [tape.shape(part) for part in node.outputs]
    for part, margins in zip(node.outputs, _margins(node, shapes), strict=True):
        _frame(tape, source, part, *([-n for n in side] for side in margins))


def slice_(tape: Tape, node: gs.Node) -> None:
    source, steps = tape.read(node), constant(operand(node, 4))
    if variables(node.inputs[1:]) or (steps is not None and (steps != 1).any()):
        raise refusal(node, "its bounds are computed, or it skips values")
    starts, axes = node.inputs[1].values.tolist(), constant(operand(node, 3))
    sizes, before = (1, *source.shape), [0] * (len(source.shape) + 1)
    for axis, start in zip(range(len(starts)) if axes is None else axes, starts, strict=True):
        before[axis] = -slice(start, None).indices(sizes[axis])[0]
    after = np.subtract((1, *tape.shape(node.outputs[0])), sizes) - before
    _frame(tape, source, node.outputs[0], before, after.tolist())


def concat(tape: Tape, node: gs.Node) -> None:
    if len(variables(node.inputs)) < len(node.inputs):
        raise refusal(node, "it joins a constant")
    sources, placement = [tape.read(node, i) for i in range(len(node.inputs))], tape.frame.placement
    if quantizer := placement.quantized.get(node.outputs[0].name):
        reads = placement.reads[node.name]
        sources = parts = [
            s if reads[i] is quantizer else tape.regridded(s, quantizer)
            for i, s in enumerate(sources)
        ]
    else:
        parts = [widened([source], source.shape, wide_unit(sources)) for source in sources]
    margins = _margins(node, [part.shape for part in parts])
    first, *others = (part.integers for part in parts)
    joined = first.op("Concat", *others, axis=node.attrs["axis"])
    result = replace(parts[0], integers=joined, shape=tape.shape(node.outputs[0]))

    def backward(gradient: Gradient) -> None:
        for source, (before, after) in zip(sources, margins, strict=True):
            tape.send(source, gradient.moved(partial(_cut, before=before, after=after)))

    tape.values[node.outputs[0].name] = result
    tape.on_any_gradient(result, sources, backward)


def _margins(node: gs.Node, parts: list[Shape]) -> list[tuple[list[int], list[int]]]:
    """For each of the parts that lie side by side, how much of the whole is before and after it."""
    rank = len(parts[0]) + 1
    if (axis := node.attrs.get("axis", 0) % rank) == 0:
        raise refusal(node, _MIXES)
    sizes, along = [part[axis - 1] for part in parts], np.eye(rank, dtype=np.int64)[axis]
    return [
        ((along * (end - size)).tolist(), (along * (sum(sizes) - end)).tolist())
        for size, end in zip(sizes, accumulate(sizes), strict=True)
    ]


def _frame(tape: Tape, source: Value, made: gs.Tensor, before: list[int], after: list[int]) -> None:
    """Pad, or with negative amounts cut."""
    back = partial(_cut, before=before, after=after)
    _move(tape, source, made, lambda x, zero: x.pad(before, after, zero), back)


def _cut(values: Tensor, zero: int, before: list[int], after: list[int]) -> Tensor:
    return values.pad([-n for n in before], [-n for n in after], zero)


def _move(tape: Tape, source: Value, made: gs.Tensor, forward: Move, back: Move) -> None:
    result = replace(source, integers=forward(source.integers, source.zero), shape=tape.shape(made))
    tape.values[made.name] = result
    tape.on_any_gradient(result, [source], lambda gradient: tape.send(source, gradient.moved(back)))


_SHARE_BITS = 15


def average_pool(tape: Tape, node: gs.Node) -> None:
    source, made = tape.read(node), tape.shape(node.outputs[0])
    windows = _windows(node, source.shape, made)
    if all(w.taps == w.size and w.before == w.after == 0 for w in windows):
        _global_average(tape, node, source)
        return
    channels, kernel = made[0], (made[0], 1, *(w.taps for w in windows))
    if not source.quantized or math.prod(kernel[2:]) > LONGEST_SUM:
        raise refusal(node, "its input has no 8-bit grid, or its window is too large")
    ones, zero = np.ones(kernel, np.uint8), np.uint8(source.zero)
    form = window_attributes(windows) | {"group": channels}
    sums = tape.graph.op("ConvInteger", np.int32, source.integers, ones, zero, **form)
    shares, exponent = block_point(1 / _divisors(node, windows), _SHARE_BITS)
    unit, taps = Step.fixed(tape.graph, 2.0**exponent), math.prod(kernel[2:])

    def backward(gradient: Rounded) -> None:
        shared = gradient.wide().times(unit, tape.graph.constant(shares), 2**_SHARE_BITS)
        codes = tape.rounded(shared, made)
        spread = tape.graph.constant(ones + CENTRE, np.uint8)
        back = input_gradient(codes.codes, spread, windows, kernel, channels)
        tape.send(source, Flow(back.side_by_side(back.sums), codes.exponent, taps * CENTRE))

    step, bound = source.step.times(unit), 255 * taps << _SHARE_BITS
    term = Value(sums.to(np.int64) * shares, 0, step, bound, made)
    tape.put(node.outputs[0], [term], [source], backward)


def _global_average(tape: Tape, node: gs.Node, source: Value) -> None:
    area, made = math.prod(source.shape[1:]), tape.shape(node.outputs[0])
    share = Step.fixed(tape.graph, 1 / area)
    sums = source.integers.sum(range(2, len(made) + 1), source.bound * area) - source.zero * area

    def backward(gradient: Rounded) -> None:
        flow = gradient.wide().times(share)
        tape.send(source, flow.moved(lambda g, _: g.op("Expand", np.array([1, *source.shape]))))

    term = Value(sums, 0, source.step.times(share), source.bound * area, made)
    tape.put(node.outputs[0], [term], [source], backward)


def _divisors(node: gs.Node, windows: list[Window]) -> Array:
    """How many values each window averages. What overhangs the padding never counts."""
    rank, counts = len(windows), []
    ends = node.attrs.get("pads", [0] * 2 * rank)[rank:]
    same = node.attrs.get("auto_pad", "").startswith("SAME")
    for w, end in zip(windows, ends, strict=True):
        before, after = (
            (w.before, w.after if same else end) if node.attrs.get("count_include_pad") else (0, 0)
        )
        read = np.array([w.read_by(tap) for tap in range(w.taps)]) - w.before
        counts.append(np.maximum(((read >= -before) & (read < w.size + max(after, 0))).sum(0), 1))
    return reduce(np.multiply.outer, counts)


def max_pool(tape: Tape, node: gs.Node) -> None:
    source, made = tape.read(node), tape.shape(node.outputs[0])
    if not source.quantized:
        raise refusal(node, "its input has no 8-bit grid")
    windows, builder = _windows(node, source.shape, made), tape.graph.builder
    codes, places = builder.names.fresh("v"), builder.names.fresh("v")
    builder.node("MaxPool", [source.integers.name], [codes, places], **window_attributes(windows))
    result = replace(source, integers=replace(source.integers, name=codes), shape=made)

    def backward(gradient: Rounded) -> None:
        chosen = Tensor(tape.graph, places, np.dtype(np.int64)).reshape(-1)
        size, values = tape.batch * math.prod(source.shape), gradient.wide().values.reshape(-1)
        empty = tape.graph.constant(0, np.int32).op("Expand", size)
        sums = empty.op("ScatterElements", chosen, values, reduction="add")
        bound = CENTRE * math.prod(-(-w.reach // w.stride) for w in windows)
        tape.send(source, Flow(sums.reshape(-1, *source.shape), gradient.exponent, bound))

    tape.values[node.outputs[0].name] = result
    tape.on_gradient(result, [source], backward)


def _windows(node: gs.Node, source: Shape, made: Shape) -> list[Window]:
    kernel = node.attrs.get("kernel_shape", source[1:])
    return windows_of(node.attrs, (1, *source), (1, *made), kernel)
