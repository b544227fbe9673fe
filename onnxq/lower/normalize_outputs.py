"""Bringing a last layer's channels to one range, and giving them their own again in float.

A Conv's integer kernel writes all channels with one scale and zero point. A small channel beside a
large one would come out as zeros, and one that varies about a large mean as a few values.
"""

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import Editor, nodes_inside, reads, tidy
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, find_layers, layers_of
from onnxq.graph.ops import op_of
from onnxq.lower.channels import editable_layer
from onnxq.spec.model import Lowered
from onnxq.spec.statistics import Channels, Statistics
from onnxq.spec.targets import Scheme

_HARMLESS_NOISE = 5e-4  # 33 dB in the weakest channel
_WORTH_IT = 8.0  # by how many times that noise must fall
_DEVIATIONS = 3.0  # to either side: the room that a channel gets at least
_FEWEST_VALUES = 8


def normalize_outputs(lowered: Lowered, statistics: Statistics, scheme: Scheme) -> bool:
    if scheme.quantize_outputs:  # the caller asked for one scale, so this would only be undone
        return False
    editor, layers, changed = Editor(lowered.graph), find_layers(lowered.graph), False
    for name in _last_layers(lowered.graph):
        layer, seen = editable_layer(layers[name].node, layers), statistics.outputs.get(name)
        if layer is None or seen is None or name not in lowered.input_specs:
            continue
        # A matrix product writes floats, but a target may have one scale for all of its weights.
        shared = layer.channel_axis == 1 or scheme.target.weights.granularity == "tensor"
        if shared and (terms := _centre_and_range(seen)):
            _normalize(layer, *terms, editor)
            changed = True
    tidy(lowered.graph)
    return changed


def _last_layers(graph: gs.Graph) -> list[str]:
    """Those whose results reach no other layer."""
    feeding, last = set[str](), []
    for node in reversed(graph.nodes):
        feeds = any(tensor.name in feeding for tensor in node.outputs)
        if not feeds:
            last += [layer.name for layer in layers_of(node)]
        weighted = any(op_of(n).product or layers_of(n) for n in [node, *nodes_inside(node)])
        if (feeds or weighted) and not op_of(node).shape_only:
            feeding.update(tensor.name for tensor in reads(node))
    return last


def _centre_and_range(seen: Channels) -> tuple[Array, Array] | None:
    """Of each channel, if one scale for all would cost some channel much."""
    if seen.count < _FEWEST_VALUES or not np.isfinite([seen.low, seen.high, seen.variance]).all():
        return None
    half = (seen.high - seen.low) / 2
    varies = half > 1e-6 * seen.absmax + 1e-12
    if not varies.any():
        return None
    # Sums of squares lose a small variance beside a large mean, and the range does not.
    deviation = np.clip(np.sqrt(seen.variance), half / 100, half)
    room = np.maximum(half, _DEVIATIONS * deviation)
    span = seen.high.max(initial=0) - seen.low.min(initial=0)
    before, after = (
        np.max((width / 255 / deviation[varies]) ** 2) / 12 for width in (span, 2 * room[varies])
    )
    if before < max(_HARMLESS_NOISE, _WORTH_IT * after):
        return None
    return (seen.high + seen.low) / 2, np.where(varies, room, room[varies].min())


def _normalize(layer: Layer, centre: Array, room: Array, editor: Editor) -> None:
    centre, room = centre.astype(np.float32), room.astype(np.float32)
    bias, shape = (layer.bias - centre) / room, [-1]
    if layer.channel_axis == 1:
        shape += [1] * (layer.weight.ndim - 2)
    editor.set_operand(layer.node, 1, layer.scaled(outputs=1 / room))
    editor.set_operand(layer.node, 2, bias)
    editor.follow(layer.node, "Add", centre.reshape(shape))
    editor.follow(layer.node, "Mul", room.reshape(shape))
