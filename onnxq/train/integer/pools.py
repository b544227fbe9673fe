"""Pools, forward and backward."""

import math
from dataclasses import replace
from functools import reduce

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.gradient.rules.windows import Window, windows_of
from onnxq.graph.interface import Array
from onnxq.train.integer.flows import Flow, Rounded
from onnxq.train.integer.input_gradient import input_gradient
from onnxq.train.integer.layers import window_attributes
from onnxq.train.integer.products import CENTRE, LONGEST_SUM
from onnxq.train.integer.tape import Tape, refusal
from onnxq.train.integer.tensors import Shape, Tensor
from onnxq.train.integer.values import Step, Value, block_point

_SHARE_BITS = 15


def average_pool(tape: Tape, node: gs.Node) -> None:
    source, made = tape.read(node), tape.shape(node.outputs[0])
    windows = _windows(node, source.shape, made)
    if all(w.taps == w.size and w.before == w.after == 0 for w in windows):
        _global_average(tape, node, source)
        return
    channels, kernel = made[0], (made[0], 1, *(w.taps for w in windows))
    if not source.coded or math.prod(kernel[2:]) > LONGEST_SUM:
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
    if not source.coded:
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
