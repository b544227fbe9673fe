"""Scaling a tensor's channels to a like range, and its readers' weights by the inverse."""

import math
from collections.abc import Set
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import Editor, constant, operand, pads_with_zeros, readers, tidy, variables
from onnxq.graph.interface import Array, Shapes
from onnxq.graph.layers import Layer, find_layers, layers_of
from onnxq.graph.ops import op_of
from onnxq.lower.channels import ChannelGroup, channel_group, editable_layer, may_move_channels
from onnxq.numerics.equalization import Equalization, Reader, best_equalization
from onnxq.spec.model import Lowered
from onnxq.spec.statistics import Statistics

_FEWEST_VALUES = 8  # per channel, for its range to mean anything
# By how many times the noise must fall. A Mul of its own costs time; a folded factor does not.
_WORTH_FOLDING, _WORTH_A_MUL, _WORTH_A_RESCUE = 1.1, 1.5, 4.0
_HARMFUL_NOISE = 1e-3
# A channel that a Relu kept shut may open on other samples, by a share of its swing before it.
_DORMANT_REACH = 0.25


@dataclass(frozen=True)
class _Change:
    factors: Array
    users: list[Layer]
    makers: list[gs.Node] | None  # None where a Mul has to apply the factors


def equalize(
    lowered: Lowered, statistics: Statistics, shapes: dict[str, tuple[int, ...]], closed: Set[str]
) -> bool:
    """`closed` names the tensors after which no float Mul may be put. New ones join `shapes`."""
    editor, layers = Editor(lowered.graph), find_layers(lowered.graph)
    changes: list[_Change | None] = []
    foldable: dict[str, bool] = {}
    given_a_mul: set[str] = set()
    for layer in layers.values():
        tensor = layer.input
        if editable_layer(layer.node, layers) is None or tensor.name not in shapes:
            continue
        if tensor.name not in foldable:
            axis = -1 if layer.op == "MatMul" else 1
            group = channel_group(tensor, partial(_ties, shapes=shapes, axis=axis), editor)
            users = _users(group, layers, shapes, axis)
            foldable |= dict.fromkeys(group.tensors, users is not None)
            if users is not None:
                changes.append(_change(users, list(group.makers.values()), lowered, statistics))
        if (
            not foldable[tensor.name]
            and tensor.name not in closed
            and tensor.name not in given_a_mul
        ):
            given_a_mul.add(tensor.name)
            found = (editable_layer(node, layers) for node in readers(tensor))
            alike = [u for u in found if u and u.channel_axis == layer.channel_axis]
            integer = [user for user in alike if user.name in lowered.input_specs]
            small = [user for user in alike if user.name in lowered.weight_bits]
            changes.append(_change(integer or small, None, lowered, statistics))
    # All factors were chosen on the weights that the survey saw.
    for change in filter(None, changes):
        _apply(change, editor, shapes)
    tidy(lowered.graph)
    return any(changes)


def _ties(node: gs.Node, shapes: Shapes, axis: int) -> list[gs.Tensor]:
    """The tensors that a positive factor per channel passes between, unchanged."""
    inputs, output = variables(node.inputs), node.outputs[0]
    if (
        len(node.outputs) > 1
        or not inputs
        or any(t.name not in shapes for t in (inputs[0], output))
    ):
        return []
    before, after = shapes[inputs[0].name], shapes[output.name]
    whole = [tensor for tensor in inputs if shapes.get(tensor.name) == after]
    if node.op == "Add":
        return [*inputs, output] if len(whole) == 2 else []
    if node.op == "Mul" and len(inputs) == 2 and whole and inputs[0] is not inputs[1]:
        # One side is enough: the one that a layer makes, if there is a choice.
        return [max(whole, key=lambda t: bool(t.inputs and layers_of(t.inputs[0]))), output]
    if (
        inputs[0] is not node.inputs[0]
        or any(tensor is inputs[0] for tensor in inputs[1:])
        or min(len(before), len(after)) < 2
        or before[axis] != after[axis]
    ):
        return []
    if node.op in ("Flatten", "Reshape", "Squeeze"):
        pooled = axis == 1 and len(after) == 2 and math.prod(before[2:]) == 1
        # At another size a Flatten or Squeeze would fail, but a Reshape would mix the channels.
        always = node.op != "Reshape" or set((inputs[0].shape or [0] * 3)[2:]) <= {1}
        return [inputs[0], output] if pooled and always else []
    if may_move_channels(node) or (node.op == "Pad" and not pads_with_zeros(node)):
        return []
    passes = op_of(node).homogeneous and (axis == 1 or op_of(node).elementwise)
    return [inputs[0], output] if passes else []


def _users(
    group: ChannelGroup, layers: dict[str, Layer], shapes: Shapes, axis: int
) -> list[Layer] | None:
    """The layers that read the group, if every node around it can take the factors."""

    def on_axis(tensor: gs.Tensor, own: int) -> bool:
        rank = len(shapes[tensor.name])
        return own % rank == axis % rank

    for node in group.makers.values():
        layer = editable_layer(node, layers)
        own = layer.channel_axis if layer else _normalized_axis(node, shapes)
        if own is None or not on_axis(node.outputs[0], own):
            return None
    users = [editable_layer(n, layers) for n in group.users.values() if not op_of(n).shape_only]
    fitting = [user for user in users if user and on_axis(user.input, user.channel_axis)]
    return fitting if len(fitting) == len(users) and not group.exposed else None


def _normalized_axis(node: gs.Node, shapes: Shapes) -> int | None:
    """The axis of a normalization's constant gain and offset."""
    axis = {"LayerNormalization": -1, "BatchNormalization": 1}.get(node.op)
    if axis is None or len(node.outputs) > 1 or variables(node.inputs[1:3]):
        return None
    channels = shapes[node.outputs[0].name][axis]
    return axis if all(t.shape == (channels,) for t in node.inputs[1:3] if t.name) else None


def _change(
    users: list[Layer], makers: list[gs.Node] | None, lowered: Lowered, statistics: Statistics
) -> _Change | None:
    seen = [statistics.inputs.get(user.name) for user in users] + [
        statistics.outputs.get(u.name) for u in users
    ]
    if not users or not all(
        s and s.count >= _FEWEST_VALUES and np.isfinite(s.variance).all() for s in seen
    ):
        return None
    reaches = [statistics.inputs[user.name].early_absmax for user in users]
    reaches += [
        _DORMANT_REACH * statistics.outputs[n.name].early_absmax
        for n in makers or ()
        if n.name in statistics.outputs
    ]
    described = [_reader(user, lowered, statistics) for user in users]
    # Unseen samples may reach this many times further in a channel than the seen ones did.
    values = min(statistics.inputs[user.name].count for user in users)
    doubt = 1 + 2 / statistics.samples + 20 / math.sqrt(values)
    balance = best_equalization(described, np.max(reaches, axis=0), doubt)
    worth = balance.gain >= _WORTH_FOLDING if makers else _worth_a_mul(balance, users[0], lowered)
    # Among few values, chance alone makes some channels look narrow.
    return _Change(balance.factors, users, makers) if worth and balance.gain**2 >= doubt else None


def _worth_a_mul(balance: Equalization, user: Layer, lowered: Lowered) -> bool:
    """Before a float layer, or on the model's own input, only to avert real damage."""
    if user.name in lowered.input_specs and user.input.inputs:
        return balance.gain >= _WORTH_A_MUL
    return balance.gain >= _WORTH_A_RESCUE and balance.noise >= _HARMFUL_NOISE


def _reader(layer: Layer, lowered: Lowered, statistics: Statistics) -> Reader:
    seen, made = statistics.inputs[layer.name], statistics.outputs[layer.name]
    # An output that hardly varies is mostly its bias, and its noise matters no more for that.
    spread = np.sqrt(made.variance + 0.01 * np.square(made.absmax) + 1e-30).astype(np.float32)
    weights = layer.rows().reshape(layer.groups, -1, layer.taps, layer.columns // layer.taps)
    weights = np.abs(weights) / spread.reshape(layer.groups, -1, 1, 1)
    bits = lowered.weight_bits.get(layer.name)
    return Reader(
        peaks=weights.max(2),
        energy=np.einsum("gotc,gotc->gc", weights, weights).reshape(-1),
        taps=layer.taps,
        low=seen.low,
        high=seen.high,
        variance=seen.variance,
        input_levels=2.0**spec.bits if (spec := lowered.input_specs.get(layer.name)) else np.inf,
        weight_levels=np.inf if bits is None else 2 ** (float(bits.mean()) - 1),
    )


def _apply(change: _Change, editor: Editor, shapes: dict[str, tuple[int, ...]]) -> None:
    for user in change.users:
        editor.set_operand(user.node, 1, user.scaled(inputs=1 / change.factors))
    if change.makers is None:
        first = change.users[0]
        spatial = first.weight.ndim - 2 if first.channel_axis == 1 else 0
        scaled = editor.add("Mul", first.input, change.factors.reshape(-1, *[1] * spatial))
        shapes[scaled.name] = shapes[first.input.name]
        for user in change.users:
            user.node.inputs[0] = scaled
    for node in change.makers or ():
        layers = layers_of(node)
        gain = (
            layers[0].scaled(outputs=change.factors)
            if layers
            else node.inputs[1].values * change.factors
        )
        editor.set_operand(node, 1, gain)
        if (offset := constant(operand(node, 2))) is not None:
            editor.set_operand(node, 2, offset * change.factors)
