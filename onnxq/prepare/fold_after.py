"""Folding BatchNormalization and constant Mul, Add, Sub and Div into the layer before them.

Its channels then stay as even as it made them. Its signs and offsets are left for the next layer.
"""

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import (
    Editor,
    all_nodes,
    constant,
    operand,
    permutation,
    producer,
    readers,
    rewrite,
    tidy,
    variables,
)
from onnxq.graph.layers import Layer, layers_of
from onnxq.graph.ops import op_of
from onnxq.graph.program import is_large
from onnxq.prepare.affine import (
    Affine,
    affine_layer,
    affine_of,
    fits_float32,
    layer_rank,
    update_layer,
    write_affine,
)


def fold_after_layers(graph: gs.Graph) -> bool:
    return rewrite(graph, _fold)


def _fold(editor: Editor, node: gs.Node) -> bool:
    layer = affine_layer(node)
    if layer is None or (chain := _chain_after(editor, layer)) is None:
        return False
    weight = layer.scaled(outputs=chain.scale.astype(np.float32)) if chain.scales else layer.weight
    if not update_layer(editor, layer, weight, layer.bias * chain.scale + chain.shift):
        return False
    _absorb(editor, chain)
    return True


def may_copy(layer: Layer) -> bool:
    """Whether the layer's weight can change. A large shared one is never copied."""
    return not (layer.shared and is_large(layer.weight))


def fold_into_shared_weights(graph: gs.Graph) -> bool:
    """Where every use of a weight is scaled, the weight takes each channel's largest factor.

    What is left of a use's factors follows it: after a convolution, as a depthwise one, which has
    an integer kernel.
    """
    found = (affine_layer(node) for node in all_nodes(graph))
    shared = {layer.weight_tensor.name: layer for layer in found if layer and not may_copy(layer)}
    editor, rests = Editor(graph), dict[gs.Node, Affine]()
    for layer in shared.values():
        rests |= _fold_common_factors(editor, layer)
    for node in editor.nodes():
        if node in rests:
            _apply_after(editor, node, rests[node])
    tidy(graph)
    return bool(rests)


def _fold_common_factors(editor: Editor, layer: Layer) -> dict[gs.Node, Affine]:
    """Returns what each scaled use has yet to do, its bias included."""
    users = readers(layer.weight_tensor)
    uses = (use for use in map(affine_layer, users) if use and use.layout == layer.layout)
    chains = {use: chain for use in uses if (chain := _chain_after(editor, use, any_scale=True))}
    common = np.ones(layer.channels)
    if len(chains) == len(users):
        scales = np.array([chain.scale for chain in chains.values()])
        largest = scales[np.abs(scales).argmax(0), np.arange(layer.channels)]
        common = np.where(largest == 0, 1, largest)
    weight = layer.scaled(outputs=common.astype(np.float32))
    if not (any(chain.scales for chain in chains.values()) and fits_float32(weight)):
        return {}
    editor.redirect(layer.weight_tensor, editor.constant(weight))
    return {
        use.node: replace(c, scale=c.scale / common, shift=use.bias * c.scale + c.shift)
        for use, c in chains.items()
    }


def _apply_after(editor: Editor, node: gs.Node, rest: Affine) -> None:
    (layer,), scale, shift = (
        layers_of(node),
        *(v.astype(np.float32) for v in (rest.scale, rest.shift)),
    )
    _absorb(editor, rest)
    node.inputs, output = node.inputs[:2], layer.output
    if (scale == 1).all():
        update_layer(editor, layer, layer.weight, shift)
    elif layer.channel_axis == 1:
        kernel = scale.reshape(-1, *[1] * (layer.weight.ndim - 1))
        editor.follow(node, "Conv", kernel, shift, group=layer.channels)
        output.inputs[0].name = editor.names.claim(f"{node.name}/scale")
    else:
        editor.follow(node, "Add", shift)
        editor.follow(node, "Mul", scale)


def _absorb(editor: Editor, chain: Affine) -> None:
    for follower in chain.nodes:
        editor.absorb(producer(variables(follower.inputs)[0]), follower)


def _chain_after(editor: Editor, layer: Layer, any_scale: bool = False) -> Affine | None:
    """The longest run of affine nodes that can be folded, with one scale and shift per channel."""
    axis, axes, tensor = layer.channel_axis, layer_rank(layer), layer.output
    chain: Affine | None = None
    best = None
    while (reader := editor.sole_reader(tensor)) is not None:
        if axes and (order := _axis_order(reader, axes)) and axis % axes in order:
            axis, axes = order.index(axis % axes), len(order)
        elif (step := affine_of(reader, axes)) and (
            terms := step.along(axis, layer.channels, axes)
        ):
            step = replace(step, scale=terms[0], shift=terms[1])
            chain = chain.then(step) if chain else step
            worth_a_copy = chain.has_batch_norm and may_copy(layer)
            if any_scale or worth_a_copy or not (layer.shared and chain.scales):
                best = chain
        else:
            break
        tensor = reader.outputs[0]
    return best


def _axis_order(node: gs.Node, axes: int) -> list[int] | None:
    """For a node that only moves axes, where each of its output's axes comes from. -1 is new."""
    if node.op == "Transpose":
        return permutation(node)
    listed = constant(operand(node, 1)) if node.op in ("Squeeze", "Unsqueeze") else None
    if listed is None or listed.dtype != np.int64 or not listed.size:
        return None
    if node.op == "Squeeze":
        return [axis for axis in range(axes) if axis not in listed % axes]
    order = list(range(axes))
    for axis in sorted(listed.ravel() % (axes + listed.size)):
        order.insert(axis, -1)
    return order


def fold_through_activations(graph: gs.Graph) -> bool:
    return rewrite(graph, _fold_through)


def _fold_through(editor: Editor, node: gs.Node) -> bool:
    if (layer := affine_layer(node)) is None or not may_copy(layer):
        return False
    reader = editor.sole_reader(layer.output)
    while reader is not None and _passes_factors(reader):
        # A pool takes its channels on axis 1.
        if layer.channel_axis != 1 and not op_of(reader).elementwise:
            return False
        reader = editor.sole_reader(reader.outputs[0])
    axes = layer_rank(layer)
    if (norm := affine_of(reader, axes)) is None or not norm.has_batch_norm:
        return False
    if (terms := norm.along(layer.channel_axis, layer.channels, axes)) is None:
        return False
    factors = np.abs(terms[0]).astype(np.float32)
    if not update_layer(editor, layer, layer.scaled(outputs=factors), layer.bias * factors):
        return False
    signs = np.where(norm.scale < 0, -1.0, 1.0)
    write_affine(editor, norm, signs if signs.min() < 0 else None, norm.shift)
    return True


def _passes_factors(node: gs.Node) -> bool:
    # Pad and Resize may also move channels, or fill in a value of their own.
    alone = len(variables(node.inputs)) == len(variables(node.outputs)) == 1
    plain = len(node.inputs) == 1 or (node.op == "PRelu" and variables(node.inputs[:1]))
    return op_of(node).homogeneous and alone and bool(plain)
