"""Rescaling channels, so that one scale for a whole tensor suits each of them."""

import math
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.calibrate.stream import in_parallel
from onnxq.graph.edit import (
    constant,
    norm_operands,
    operand,
    pads_with_zeros,
    producer,
    readers,
    variables,
)
from onnxq.graph.interface import Array, Shapes
from onnxq.graph.layers import Layer, layers_of
from onnxq.graph.ops import op_of
from onnxq.graph.trained import has_trained_weights
from onnxq.lower.gates import (
    gate_input,
    gate_ties,
    is_worth_passing,
    pass_through,
    with_exact_inverse,
)
from onnxq.lower.lowering import (
    TUNING,
    Lowering,
    deviation_of,
    is_known,
    is_last,
    may_move_channels,
)
from onnxq.numerics.channels import Channels
from onnxq.numerics.equalization import Reader, best_equalization, block_smoothing
from onnxq.numerics.qparams import UINT8
from onnxq.place import size
from onnxq.prepare.regions import TiedGroup, tied_group


def equalize(work: Lowering) -> bool:
    """Scale a tensor's channels to a like range, and its readers' weights by the inverse."""
    # The layers that read a tensor, the nodes that can take its factors, or else a Mul does, and
    # the gates that lie between them.
    places: list[tuple[list[Layer], list[gs.Node], list[gs.Node]]] = []
    foldable, blocked = dict[str, bool](), set(work.lowered.blocked)
    # No float Mul may follow a tensor that exists only quantized, and none gets two.
    closed = {*work.placement.quantized, *work.placement.entries}
    for layer in work.layers.values():
        tensor = layer.input
        if work.editable(layer.node) is None or tensor.name not in work.shapes:
            continue
        if tensor.name not in foldable:
            axis = -1 if layer.op == "MatMul" or layer.name in blocked else 1
            group = tied_group(tensor, partial(_ties, work, axis))
            users = _users(work, group, axis)
            foldable |= dict.fromkeys(group.tensors, users is not None)
            if users is not None:
                gates = [node for node in group.inner.values() if gate_ties(work, node)]
                places.append((users, list(group.makers.values()), gates))
        if not (foldable[tensor.name] or tensor.name in closed or work.scheme.target.fully_integer):
            closed.add(tensor.name)
            found = map(work.editable, readers(tensor))
            alike = [u for u in found if u and u.channel_axis == layer.channel_axis]
            integer = [user for user in alike if user.name in work.lowered.input_specs]
            small = [user for user in alike if user.name in work.lowered.weight_bits]
            places.append((integer or small, [], []))
    # All factors are chosen on the weights that calibration saw.
    each = zip(in_parallel(lambda ends: _factors(work, *ends), places), places, strict=True)
    chosen = [(factors, *ends) for factors, ends in each if factors is not None]
    for factors, users, makers, gates in chosen:
        _apply(work, factors, users, makers)
        for gate in gates:
            pass_through(work, gate, factors)
    return bool(chosen)


def _ties(work: Lowering, axis: int, node: gs.Node) -> list[gs.Tensor]:
    """The tensors that a positive factor per channel passes between, unchanged."""
    if gated := gate_ties(work, node):
        return gated
    inputs, output, shapes = variables(node.inputs), node.outputs[0], work.shapes
    if len(node.outputs) > 1 or not inputs or not {inputs[0].name, output.name} <= shapes.keys():
        return []
    before, after = shapes[inputs[0].name], shapes[output.name]
    whole = [tensor for tensor in inputs if shapes.get(tensor.name) == after]
    if node.op == "Add":
        return [*inputs, output] if len(whole) == 2 else []
    if node.op == "Mul" and len(inputs) == 2 and whole and inputs[0] is not inputs[1]:
        # One side is enough: the one that a layer makes, if there is a choice.
        return [max(whole, key=lambda t: bool(t.inputs and layers_of(t.inputs[0]))), output]
    only_first = inputs[0] is node.inputs[0] and all(t is not inputs[0] for t in inputs[1:])
    if not only_first or min(len(before), len(after)) < 2 or before[axis] != after[axis]:
        return []
    if op_of(node).reshapes and axis == -1:  # sizes that are alike only by chance are dynamic
        return [inputs[0], output] if isinstance((inputs[0].shape or [None])[-1], int) else []
    if op_of(node).reshapes:
        pooled = axis == 1 and len(after) == 2 and math.prod(before[2:]) == 1
        # At another size a Flatten or Squeeze would fail, but a Reshape would mix the channels.
        always = node.op != "Reshape" or set((inputs[0].shape or [0] * 3)[2:]) <= {1}
        return [inputs[0], output] if pooled and always else []
    if may_move_channels(node) or (node.op == "Pad" and not pads_with_zeros(node)):
        return []
    passes = op_of(node).homogeneous and (axis == 1 or op_of(node).elementwise)
    return [inputs[0], output] if passes else []


def _users(work: Lowering, group: TiedGroup, axis: int) -> list[Layer] | None:
    """The layers that read the group, if every node around it can take the factors."""

    def on_axis(tensor: gs.Tensor, own: int) -> bool:
        rank = len(work.shapes[tensor.name])
        return own % rank == axis % rank

    for node in group.makers.values():
        layer = work.editable(node)
        own = layer.channel_axis if layer else _normalized_axis(node, work.shapes)
        others = any(tensor.name in group.tensors for tensor in node.outputs[1:])
        if own is None or others or not on_axis(node.outputs[0], own):
            return None
    users = [work.editable(n) for n in group.users.values() if not op_of(n).shape_only]
    fitting = [user for user in users if user and on_axis(user.input, user.channel_axis)]
    return fitting if len(fitting) == len(users) and not work.is_exposed(group) else None


def _normalized_axis(node: gs.Node, shapes: Shapes) -> int | None:
    """The axis of a normalization's constant gain and offset."""
    axis, own = op_of(node).norm_axis, norm_operands(node)
    if axis is None or variables(own):
        return None
    channels = shapes[node.outputs[0].name][axis]
    return axis if all(t.shape == (channels,) for t in own) else None


def _factors(
    work: Lowering, users: list[Layer], makers: list[gs.Node], gates: list[gs.Node]
) -> Array | None:
    """The best factors, if they are worth applying."""
    if any(map(has_trained_weights, [*users, *(n for node in makers for n in layers_of(node))])):
        return None
    inputs, outputs = work.statistics.inputs, work.statistics.outputs
    seen = [side.get(user.name) for side in (inputs, outputs) for user in users]
    if not users or not all(map(is_known, seen)):
        return None
    if all(work.lowered.weight_specs.get(n.name, UINT8).block_size for n in users):
        return _block_factors(work, users, folds=bool(makers))
    swings = [outputs[node.name].early_absmax for node in makers if node.name in outputs]
    peaks = [inputs[user.name].early_absmax for user in users]
    peaks += [TUNING.dormant_share * swing for swing in swings]
    leeway = work.leeway(min(inputs[user.name].count for user in users))
    own = [_reader(work, user) for user in users]
    largest = own[int(np.argmax([inputs[user.name].count for user in users]))]
    before = [gate_input(work, gate, largest) for gate in gates]
    peaks += [-TUNING.shut_share * reader.low for reader in before]
    best = best_equalization([*own, *before], np.max(peaks, axis=0), leeway)
    reduction = best.noise_reduction
    if gates:
        worth = is_worth_passing(work, gates, best)
    elif makers:
        worth = reduction >= TUNING.worth_folding
    elif users[0].name in work.lowered.input_specs and users[0].input.inputs:
        worth = reduction >= TUNING.worth_a_mul
    else:
        worth = reduction >= TUNING.worth_a_float_mul and best.noise >= TUNING.least_averted_noise
    # Among few values, chance alone makes some channels look narrow.
    if not worth or reduction**2 < leeway:
        return None
    return with_exact_inverse(best.factors) if gates else best.factors


def _block_factors(work: Lowering, users: list[Layer], folds: bool) -> Array | None:
    seen = work.statistics.inputs[users[0].name]
    spread = seen.variance + np.square(seen.absmax / TUNING.block_reach)
    bits = min(work.lowered.weight_specs[user.name].bits for user in users)
    factors, reduction = block_smoothing(spread, [user.rows()[0] for user in users], bits)
    return factors if reduction >= (TUNING.worth_folding if folds else TUNING.worth_a_mul) else None


def _reader(work: Lowering, layer: Layer) -> Reader:
    seen, made = work.statistics.inputs[layer.name], work.statistics.outputs[layer.name]
    weights = layer.rows().reshape(layer.groups, -1, layer.taps, layer.columns // layer.taps)
    weights = np.abs(weights) / deviation_of(made).reshape(layer.groups, -1, 1, 1)
    bits, spec = work.lowered.weight_bits.get(layer.name), work.lowered.input_specs.get(layer.name)
    return Reader(
        peaks=weights.max(2),
        energy=np.einsum("gotc,gotc->gc", weights, weights).reshape(-1),
        taps=layer.taps,
        low=seen.low,
        high=seen.high,
        variance=seen.variance,
        input_levels=2.0**spec.bits if spec else np.inf,
        weight_levels=np.inf if bits is None else 2 ** (float(bits.mean()) - 1),
    )


def _apply(work: Lowering, factors: Array, users: list[Layer], makers: list[gs.Node]) -> None:
    for user in users:
        work.set_operand(user.node, 1, user.scaled(inputs=1 / factors))
        if user.name in (means := work.lowered.input_means):
            means[user.name] = means[user.name] * factors
    if not makers:
        _multiply_input(work, users, users[0].per_channel(factors))
    for node in makers:
        slots = op_of(node).gain_and_offset
        if layer := work.editable(node):
            work.set_operand(node, 1, layer.scaled(outputs=factors))
            slots = (2,)
        for slot in slots:
            if (values := constant(operand(node, slot))) is not None:
                work.set_operand(node, slot, values * factors)


def _multiply_input(work: Lowering, users: list[Layer], factors: Array) -> None:
    """Where the input is itself a product with one value per channel, those take the factors."""
    source, nodes = users[0].input, [user.node for user in users]
    maker = producer(source)
    alone = not work.escapes(source) and all(node in nodes for node in readers(source))
    if alone and maker is not None and maker.op == "Mul":
        each = [
            t for t in variables(maker.inputs) if work.shapes.get(t.name, ())[1:] == factors.shape
        ]
        if each and size(each[0], work.shapes) < size(source, work.shapes):
            source, nodes = each[0], [maker]
    scaled = work.add("Mul", source, factors)
    work.shapes[scaled.name] = work.shapes[source.name]
    for node in nodes:
        node.inputs = [scaled if tensor is source else tensor for tensor in node.inputs]


def normalize_outputs(work: Lowering) -> bool:
    """Bring a last layer's channels to one range, and give them their own again in float.

    A Conv's integer kernel writes all channels with one scale and zero point. A small channel next
    to a large one would come out as zeros, and one that varies about a large mean as a few values.
    """
    if work.scheme.quantize_outputs or work.scheme.target.fully_integer:
        return False  # the one scale of the result would undo this
    changed, levels = False, 2**work.scheme.target.activations.bits - 1
    for layer in work.integer_layers:
        node, seen = layer.node, work.statistics.outputs.get(layer.name)
        last = work.graph is work.root and is_last(node)
        if seen is None or work.editable(node) is None or not last:
            continue
        # A matrix product writes floats, but a target may have one scale for all of its weights.
        shared = layer.channel_axis == 1 or work.scheme.target.weights.granularity == "tensor"
        if shared and (terms := _centre_and_range(seen, levels)):
            centre, room = (values.astype(np.float32) for values in terms)
            work.set_operand(node, 2, (layer.bias - centre) / room)
            work.set_operand(node, 1, layer.scaled(outputs=1 / room))
            work.follow(node, "Add", layer.per_channel(centre))
            work.follow(node, "Mul", layer.per_channel(room))
            changed = True
    return changed


def _centre_and_range(seen: Channels, levels: int) -> tuple[Array, Array] | None:
    """Of each channel, if one scale for all would cost some channel much."""
    finite = np.isfinite([seen.low, seen.high, seen.variance]).all()
    if seen.count < TUNING.fewest_values or not finite:
        return None
    half = (seen.high - seen.low) / 2
    varies = half > 1e-6 * seen.absmax + 1e-12
    if not varies.any():
        return None
    # Sums of squares lose a small variance beside a large mean, and the range does not.
    deviation = np.clip(np.sqrt(seen.variance), half / 100, half)
    room = np.maximum(half, TUNING.output_deviations * deviation)
    span = seen.high.max(initial=0) - seen.low.min(initial=0)
    before, after = (
        np.max((width / levels / deviation[varies]) ** 2) / 12 for width in (span, 2 * room[varies])
    )
    if before < max(TUNING.tolerable_output_noise, TUNING.worth_normalizing * after):
        return None
    return (seen.high + seen.low) / 2, np.where(varies, room, room[varies].min())
