"""Channel statistics without data, from what training left in the model. Nothing is run on inputs.

A normalization states the mean and the spread of its result, and those carry through activations,
sums and pools. Of any other tensor, the weights that read it are the only sign.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.calibrate.tuning import TUNING
from onnxq.graph.edit import all_nodes, constants, norm_operands, readers
from onnxq.graph.interface import Array, Shapes
from onnxq.graph.layers import Layer, find_layers, layers_of
from onnxq.graph.ops import op_of
from onnxq.numerics.channels import Channels, Statistics
from onnxq.prepare.regions import elementwise_region, tabulate

_POINTS = np.linspace(-1, 1, 33)[:, None]  # across a channel's range
_COUNT = 2**20  # an estimate has no sampling error, as if from very many values


@dataclass(frozen=True)
class _Estimate:
    """Of each channel along one axis of a tensor."""

    axis: int
    mean: Array
    variance: Array
    low: Array
    high: Array

    @classmethod
    def normal(cls, axis: int, mean: Array, variance: Array, reach: Array | float) -> "_Estimate":
        """Channels that go `reach` standard deviations to either side."""
        half = reach * np.sqrt(variance)
        return cls(axis, mean, variance, mean - half, mean + half)

    @property
    def channels(self) -> Channels:
        absmax = np.maximum(-self.low, self.high)
        return Channels(self.low, self.high, self.variance, _COUNT, absmax)


def estimate_statistics(graph: gs.Graph, shapes: Shapes, unfolded: gs.Graph) -> Statistics:
    """`unfolded` is the same model with its BatchNormalization nodes still in it."""
    layers = [layer for layer in find_layers(graph).values() if layer.weight_only is None]
    known = _stated(graph, shapes, dict(_batch_norms(unfolded)), layers)
    inputs, outputs, means = {}, {}, {}
    for layer in layers:
        rows = layer.rows().reshape(layer.groups, -1, layer.taps, layer.columns // layer.taps)
        energy = np.einsum("gotc,gotc->goc", rows, rows)
        read, rank = known.get(layer.input.name), len(shapes.get(layer.input.name, ()))
        if read and read.axis == layer.channel_axis % rank:
            means[layer.name] = read.mean
        else:
            read = _implied(energy.sum(1).reshape(-1))
        variance = (energy @ read.variance.reshape(layer.groups, -1, 1)).reshape(-1)
        bias = np.zeros(layer.channels) if layer.batched else layer.bias
        inputs[layer.name] = read.channels
        outputs[layer.name] = _Estimate.normal(0, bias, variance, TUNING.usual_reach).channels
    return Statistics(inputs, outputs, _COUNT, means)


def _implied(energy: Array) -> _Estimate:
    """A channel that only small weights read may be large, and matter as much as the others."""
    usual = np.quantile(energy, 0.9) / TUNING.even_weights**2
    variance = np.divide(usual, energy, out=np.ones(len(energy)), where=energy > 0).clip(min=1)
    return _Estimate.normal(0, np.zeros(len(energy)), variance, TUNING.usual_reach)


def _batch_norms(graph: gs.Graph) -> Iterator[tuple[str, _Estimate]]:
    """By the name of the result, which stays when the node is folded into a layer."""
    for node in all_nodes(graph):
        if node.op == "BatchNormalization" and len(stored := constants(node.inputs[1:])) == 4:
            gain, offset, _, variance = (values.astype(np.float64) for values in stored)
            with np.errstate(all="ignore"):
                variance = gain**2 * variance / (variance + node.attrs.get("epsilon", 1e-5))
            if (variance >= 0).all() and np.isfinite([variance, offset]).all():
                estimate = _Estimate.normal(1, offset, variance, TUNING.usual_reach)
                yield node.outputs[0].name, estimate


def _stated(
    graph: gs.Graph, shapes: Shapes, batch_norms: Mapping[str, _Estimate], layers: list[Layer]
) -> dict[str, _Estimate]:
    """The tensors that follow from a normalization with no layer in between."""
    known = dict(_layer_norms(graph, shapes, layers))
    returned = {tensor.name for tensor in graph.outputs}
    for node in all_nodes(graph):
        result = node.outputs[0]
        if (shape := shapes.get(result.name)) is None:
            continue
        if result.name in batch_norms and (layers_of(node) or node.op == "BatchNormalization"):
            found: _Estimate | None = batch_norms[result.name]
        else:
            found = known.get(result.name) or _passed_on(node, known, shapes)
        if found is None or shape[found.axis : found.axis + 1] != found.mean.shape:
            continue
        known[result.name] = found
        if region := elementwise_region(result, returned):
            points = found.mean + _POINTS * (found.high - found.low) / 2
            if np.isfinite(values := tabulate(graph, region, points)).all():
                known[region.output.name] = _of_values(values.astype(np.float64), found.axis)
    return known


def _of_values(values: Array, axis: int) -> _Estimate:
    """From a function's values at `_POINTS`, for a normal input."""
    density = np.exp(-np.square(_POINTS[:, 0] * TUNING.usual_reach) / 2)
    mean = np.average(values, 0, density)
    variance = np.average(np.square(values - mean), 0, density)
    return _Estimate(axis, mean, variance, values.min(0), values.max(0))


def _passed_on(node: gs.Node, known: Mapping[str, _Estimate], shapes: Shapes) -> _Estimate | None:
    """Through a sum of two tensors, a pool, or a reshape that leaves the channels in place."""
    op, after = op_of(node), shapes[node.outputs[0].name]
    if not node.inputs or (first := known.get(node.inputs[0].name)) is None:
        return None
    before = shapes[node.inputs[0].name]
    if node.op == "Add":
        second = known.get(node.inputs[1].name)
        if second and second.axis == first.axis and shapes[node.inputs[1].name] == before:
            mean, variance = first.mean + second.mean, first.variance + second.variance
            return _Estimate.normal(first.axis, mean, variance, TUNING.usual_reach)
    if op.reshapes and first.axis == len(before) - 1 and before[-1:] == after[-1:]:
        return replace(first, axis=len(after) - 1)
    pools = op.homogeneous and not op.elementwise and len(node.inputs) == 1
    in_place = before[: first.axis + 1] == after[: first.axis + 1]
    return first if (pools or op.reshapes) and in_place else None


def _layer_norms(
    graph: gs.Graph, shapes: Shapes, layers: list[Layer]
) -> Iterator[tuple[str, _Estimate]]:
    by_width: dict[int, list[gs.Node]] = {}
    for node in all_nodes(graph):
        shape = shapes.get(node.outputs[0].name, ())
        if shape and op_of(node).norm_axis == -1:
            own = norm_operands(node)
            if [values.shape for values in constants(own)] == [shape[-1:]] * len(own):
                by_width.setdefault(shape[-1], []).append(node)
    for width, nodes in by_width.items():
        stored = [constants(norm_operands(node)) for node in nodes]
        gains = np.array([own[0] for own in stored], np.float64)
        offsets = np.array([sum(own[1:], np.zeros(width)) for own in stored])
        reach = _reach(gains, offsets, [layer for layer in layers if layer.channels == width])
        for node, gain, offset in zip(nodes, gains, offsets, strict=True):
            axis = len(shapes[node.outputs[0].name]) - 1
            yield node.outputs[0].name, _Estimate.normal(axis, offset, gain**2, reach)


def _reach(gains: Array, offsets: Array, layers: list[Layer]) -> Array:
    """How many standard deviations each channel of a transformer's residual stream may go.

    On some tokens, a few channels hold nearly all of the energy. They are the same at every depth,
    and stand out by their gains, their offsets, and the weights that write to them.
    """
    sizes = np.abs(gains) + 1e-30
    typical = np.median(sizes, axis=1, keepdims=True)
    signs = [np.abs(np.log(sizes / typical)).mean(0), np.abs(offsets / typical).mean(0)]
    writers = [n for n in layers if any(node.op == "Add" for node in readers(n.output))]
    if writers:
        signs.append(np.mean([np.abs(layer.rows()).max(-1).ravel() for layer in writers], axis=0))
    ratios = [sign / np.median(sign) for sign in signs if np.median(sign) > 0]
    standing_out = np.prod(ratios, axis=0) ** (TUNING.outlier_trust / max(len(ratios), 1))
    most = math.sqrt(gains.shape[1])  # where one channel has all of the energy
    return np.minimum(TUNING.usual_reach * np.maximum(standing_out, 1), most)
