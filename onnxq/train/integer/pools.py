"""Pools and Resize, forward and backward."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import product

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.autodiff.tensor import Tensor
from onnxq.graph.builder import Builder, Operand
from onnxq.graph.edit import constant, operand
from onnxq.graph.interface import Array
from onnxq.graph.windows import Window, pool_divisors, window_attributes, windows_of
from onnxq.runtime.session import Session
from onnxq.train.integer.builder import StepBuilder, refusal
from onnxq.train.integer.fixed_point import TUNING, Activation, block_point
from onnxq.train.integer.gradients import Gradient
from onnxq.train.integer.products import (
    LONGEST_SUM,
    MIDPOINT,
    by_phases,
    first,
    input_gradient,
    last,
    padded,
)

_SHARE_BITS = 15
_BLEND_BITS = 10  # of a Resize's weights
_WIDEST_BLEND = 16  # in inputs: a cubic kernel, and how far coordinate modes move it


def average_pool(step: StepBuilder, node: gs.Node) -> None:
    x, made = step.read(node), step.shape(node.outputs[0])
    windows = windows_of(node.attrs, x.shape[1:], made[1:])
    if all(w.taps == w.size and w.before == w.after == 0 for w in windows):
        _global_average(step, node, x)
        return
    channels, taps = made[0], math.prod(w.taps for w in windows)
    if not x.quantized or taps > LONGEST_SUM:
        raise refusal(node, "its input is not quantized, or its window is too large")
    form, zero = window_attributes(windows), np.uint8(x.zero_point)
    ones = np.ones((channels, 1, *form["kernel_shape"]), np.uint8)
    sums = x.integers.op("ConvInteger", ones, zero, dtype=np.int32, group=channels, **form)
    shares, exponent = block_point(1 / pool_divisors(node.attrs, windows), _SHARE_BITS)

    def backward(g: Gradient) -> None:
        g = step.rounded(g.times(2.0**exponent, shares, 2**_SHARE_BITS), made)
        kernel, shift = g.values.constant(ones, np.int8), _overlap(windows).bit_length() - 1
        scales = np.float32(1), np.float32(2**shift)
        back = input_gradient(last(g.values, made), kernel, scales, windows, ones.shape, channels)
        step.send(x, Gradient(first(back, made), g.exponent + shift))

    scale, bound = x.scale.times(2.0**exponent), 255 * taps << _SHARE_BITS
    term = Activation(sums.to(np.int64) * shares, 0, scale, bound, made)
    step.define_sum(node.outputs[0], [term], [x], backward)


def _overlap(windows: Sequence[Window]) -> int:
    """The most windows that read one input."""
    return math.prod(
        len(range(0, w.taps, w.stride // math.gcd(w.stride, w.dilation))) for w in windows
    )


def _global_average(step: StepBuilder, node: gs.Node, x: Activation) -> None:
    area, made = math.prod(x.shape[1:]), step.shape(node.outputs[0])
    sums = x.integers.sum(range(2, len(made) + 1), x.bound * area) - x.zero_point * area

    def backward(g: Gradient) -> None:
        g = step.rounded(g.times(1 / area), made)
        step.send(x, g.moved(lambda shares, _: shares.expand(1, *x.shape)))

    term = Activation(sums, 0, x.scale.times(1 / area), x.bound * area, made)
    step.define_sum(node.outputs[0], [term], [x], backward)


def max_pool(step: StepBuilder, node: gs.Node) -> None:
    x, made = step.read(node), step.shape(node.outputs[0])
    if not x.quantized:
        raise refusal(node, "its input is not quantized")
    windows = windows_of(node.attrs, x.shape[1:], made[1:])
    form = window_attributes(windows)
    result = replace(x, integers=x.integers.op("MaxPool", **form), shape=made)

    def by_comparing(g: Gradient) -> None:
        """Each tap that holds the maximum takes what the taps before it have left."""
        g, shift = step.rounded(g, made), int(_overlap(windows) > 1)
        source, largest = padded(step.saved(x), windows, 0), step.saved(result)
        left, taken = last(g.values, made) - MIDPOINT, {}
        for tap in np.ndindex(*form["kernel_shape"]):
            spans = {1 + a: w.read_by(t) for a, (w, t) in enumerate(zip(windows, tap, strict=True))}
            taken[tap] = left * source.slice(spans).equals(largest)
            left -= taken[tap]

        def of_phase(taps: Sequence[range], reads: Sequence[Window]) -> Tensor:
            terms = []
            for places in product(*(range(len(own)) for own in taps)):
                tap = tuple(own[at] for own, at in zip(taps, places, strict=True))
                moves = (w.before - at * w.dilation for w, at in zip(reads, places, strict=True))
                single = [replace(w, taps=1, before=b) for w, b in zip(reads, moves, strict=True)]
                terms.append(padded(taken[tap], single, 0))
            if not shift:
                return terms[0] + MIDPOINT
            total = reduce(Tensor.__add__, (term.to(np.int8).to(np.int16) for term in terms))
            return (total.to(np.int32) // 2).clip(-127, 127).to(np.uint8) + MIDPOINT

        back = first(by_phases(of_phase, windows, made[0]), made)
        step.send(x, replace(g, values=back, exponent=g.exponent + shift))

    def by_index(g: Gradient) -> None:
        g, places = step.rounded(g.plain(), made), step.names.fresh("v")
        step.node("MaxPool", [x.integers.name], [step.names.fresh("v"), places], **form)
        chosen = Tensor(step, places, np.int64).reshape(-1)
        zeros = chosen.constant(0, np.int32).op("Expand", step.batch * math.prod(x.shape))
        sums = zeros.op("ScatterElements", chosen, g.centred().reshape(-1), reduction="add")
        step.send(x, Gradient(sums.reshape(-1, *x.shape), g.exponent, MIDPOINT * _overlap(windows)))

    few = math.prod(form["kernel_shape"]) <= TUNING.compared_taps
    step.define(node.outputs[0], result, [x], by_comparing if few else by_index)


def resize(step: StepBuilder, node: gs.Node) -> None:
    """Along each axis in turn, every output is a blend of a few inputs."""
    x, made = step.read(node), step.shape(node.outputs[0])
    blends = _blends(step, node, (1, *x.shape), (1, *made))
    picks = all((weights == 2**_BLEND_BITS).all() for _, _, weights in blends.values())
    picks &= all(len(outputs) == made[axis - 1] for axis, (_, outputs, _) in blends.items())

    def backward(g: Gradient) -> None:
        g = g.plain()
        for axis, (inputs, outputs, weights) in blends.items():
            table = _table(inputs, outputs, weights, x.shape[axis - 1])
            sums, growth = _blended(g.centred(), axis, len(made), *table)
            g = Gradient.of(sums, g.exponent - _BLEND_BITS, g.bound * growth)
        step.send(x, g)

    if picks:
        values = x.integers
        for axis, (inputs, _, _) in blends.items():
            values = values.take(inputs, axis)
        step.define(node.outputs[0], replace(x, integers=values, shape=made), [x], backward)
        return
    term = replace(x, integers=x.centred(), zero_point=0, shape=made)
    for axis, (inputs, outputs, weights) in blends.items():
        table = _table(outputs, inputs, weights, made[axis - 1])
        sums, growth = _blended(term.integers, axis, len(made), *table)
        scale = replace(term.scale, exponent=term.scale.exponent - _BLEND_BITS)
        term = Activation(sums, 0, scale, term.bound * growth, made).within_31_bits()
    step.define_sum(node.outputs[0], [term], [x], backward)


def _blends(
    step: StepBuilder, node: gs.Node, shape: Sequence[int], made: Sequence[int]
) -> dict[int, tuple[Array, Array, Array]]:
    """For each axis that changes: which inputs go into which outputs, and with what weight.

    The runtime resizes combs of ones to find them, so that every mode agrees with it.
    """
    attrs, scales = dict(node.attrs), np.zeros(len(shape), np.float32)
    cropping = attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if cropping or attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise refusal(node, "it crops, or chooses its own sizes")
    axes = attrs.pop("axes", slice(None))
    if (given := constant(operand(node, 2))) is not None and given.size:
        scales += 1
        scales[axes] = given
    found = {}
    for axis, (size, count) in enumerate(zip(shape, made, strict=True)):
        if size == count and scales[axis] in (0, 1):
            continue
        period, builder = min(_WIDEST_BLEND * -(-size // count), size), Builder(step.opsets)
        combs = np.arange(size) % period == np.arange(period)[:, None, None, None]
        factors, sizes = (
            np.array([1, 1, 1, scales[axis]], np.float32),
            np.array([period, 1, 1, count]),
        )
        target: list[Operand] = [factors] if scales[axis] else ["", sizes]
        resized = builder.op("Resize", combs.astype(np.float32), "", *target, **attrs)
        responses = Session(builder.finish([], [resized]), plain=True).run({})[resized]
        weights = np.rint(responses.reshape(period, count).T * 2**_BLEND_BITS).astype(np.int64)
        outputs, teeth = np.nonzero(weights)
        lowest = (outputs * size // count - period // 2).clip(0, size - period)
        found[axis] = lowest + (teeth - lowest) % period, outputs, weights[outputs, teeth]
    return found


def _table(made: Array, read: Array, weights: Array, count: int) -> tuple[Array, Array]:
    """[terms, count]: where each of `count` values is read from, and the weights, filled with 0."""
    order = np.argsort(made, kind="stable")
    terms = np.arange(len(made)) - np.searchsorted(made[order], made[order])
    table = np.zeros((2, terms.max() + 1, count), np.int64)
    table[:, terms, made[order]] = read[order], weights[order]
    return table[0], table[1]


def _blended(
    values: Tensor, axis: int, rank: int, places: Array, weights: Array
) -> tuple[Tensor, int]:
    """The sums in int64, and the most that they can be times the largest value."""
    shaped = weights.reshape(*weights.shape, *(1,) * (rank - axis))
    terms = (values.take(at, axis).to(np.int64) * by for at, by in zip(places, shaped, strict=True))
    return reduce(Tensor.__add__, terms), int(np.abs(weights).sum(0).max())
