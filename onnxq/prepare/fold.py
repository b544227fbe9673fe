"""Folding BatchNormalization, constant Mul, Add, Sub and Div, and Pad into their neighbours."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import (
    Editor,
    all_nodes,
    constant,
    node_pass,
    operand,
    pad_widths,
    pads_with_zeros,
    permutation,
    producer,
    rank,
    readers,
    tidy,
    variables,
)
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer, layers_of
from onnxq.graph.ops import Kernel, op_of
from onnxq.graph.program import is_large
from onnxq.graph.trained import has_trained_weights
from onnxq.prepare.regions import Affine, affine_chain, affine_of, fits_float32, write_affine


@dataclass(frozen=True)
class PrepareTuning:
    """When a scale and a shift are folded into the layer after them."""

    widest_ratio: float = 4  # between the channels' factors: the narrowest loses 2 bits at most
    largest_offset: float = 4  # in standard deviations, if the result is normalized


TUNING = PrepareTuning()


def _affine_layer(node: gs.Node) -> Layer | None:
    """The node's layer, if its weight and its bias can take on a factor and an offset."""
    found = layers_of(node)
    return found[0] if found and not found[0].weight_only and not found[0].batched else None


def _layer_rank(layer: Layer) -> int | None:
    """The rank of the layer's input and output."""
    return rank(layer.input) if layer.op == "MatMul" else layer.weight.ndim


def _update_layer(editor: Editor, layer: Layer, weight: Array, bias: Array) -> bool:
    """Give the layer a new weight and bias, unless they overflowed. A zero bias is not added."""
    changed = weight is not layer.weight
    if not fits_float32(bias) or (changed and not fits_float32(weight)):
        return False
    if changed:
        editor.set_operand(layer.node, 1, weight)
    if bias.any() or layer.bias.any():
        editor.set_operand(layer.node, 2, bias.astype(np.float32))
    return True


@node_pass()
def fold_after_layers(editor: Editor, node: gs.Node) -> bool:
    """The layer's channels then stay as even as the folded nodes made them."""
    layer = _affine_layer(node)
    if layer is None or (chain := _chain_after(editor, layer)) is None:
        return False
    weight = layer.scaled(outputs=chain.scale.astype(np.float32)) if chain.scales else layer.weight
    if not _update_layer(editor, layer, weight, layer.bias * chain.scale + chain.shift):
        return False
    _absorb(editor, chain)
    return True


def _may_copy(layer: Layer) -> bool:
    """Whether the layer's weight can change. A large shared one is never copied."""
    return not (layer.shared and is_large(layer.weight))


def fold_into_shared_weights(graph: gs.Graph) -> bool:
    """Where every use of a weight is scaled, the weight takes each channel's largest factor.

    What is left of a use's factors follows it: after a convolution, as a depthwise one, which has
    an integer kernel.
    """
    found = (_affine_layer(node) for node in all_nodes(graph))
    shared = {layer.weight_tensor.name: layer for layer in found if layer and not _may_copy(layer)}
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
    uses = (use for use in map(_affine_layer, users) if use and use.layout == layer.layout)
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
    (layer,) = layers_of(node)
    scale, shift = rest.scale.astype(np.float32), rest.shift.astype(np.float32)
    _absorb(editor, rest)
    node.inputs, output = node.inputs[:2], layer.output
    if (scale == 1).all():
        _update_layer(editor, layer, layer.weight, shift)
    elif layer.channel_axis == 1:
        kernel = scale.reshape(-1, *[1] * (layer.weight.ndim - 1))
        editor.follow(node, "Conv", kernel, shift, group=layer.channels)
        output.inputs[0].name = editor.names.claim(f"{node.name}/scale")
    else:
        editor.follow(node, "Add", shift)
        editor.follow(node, "Mul", scale)


def _absorb(editor: Editor, chain: Affine) -> None:
    """Take out the nodes whose work a layer has taken on."""
    for follower in chain.nodes:
        (maker,) = variables(follower.inputs)[0].inputs
        maker.outputs[0] = editor.detach(follower)


def _chain_after(editor: Editor, layer: Layer, any_scale: bool = False) -> Affine | None:
    """The longest run of affine nodes that can be folded, with one scale and shift per channel."""
    axis, axes, tensor = layer.channel_axis, _layer_rank(layer), layer.output
    chain: Affine | None = None
    best = None
    while (reader := editor.sole_reader(tensor)) is not None:
        if axes and (order := _axis_order(reader, axes)) and axis % axes in order:
            axis, axes = order.index(axis % axes), len(order)
        elif (link := affine_of(reader, axes)) and (link := link.along(axis, layer.channels, axes)):
            chain = chain.then(link) if chain else link
            worth_a_copy = "BatchNormalization" in chain.ops and _may_copy(layer)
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


@node_pass()
def fold_through_activations(editor: Editor, node: gs.Node) -> bool:
    """Fold the factors of a BatchNormalization after a Relu or a pool, and leave its signs."""
    if (layer := _affine_layer(node)) is None or not _may_copy(layer):
        return False
    reader = editor.sole_reader(layer.output)
    while reader is not None and op_of(reader).homogeneous:
        # Pad and Resize may also move channels, or fill in a value of their own.
        alone = reader.op not in ("Pad", "Resize") and not variables(reader.inputs[1:])
        # A pool takes its channels on axis 1.
        on_channels = layer.channel_axis == 1 or op_of(reader).elementwise
        if not (alone and on_channels and len(variables(reader.outputs)) == 1):
            return False
        reader = editor.sole_reader(reader.outputs[0])
    axes = _layer_rank(layer)
    if (norm := affine_of(reader, axes)) is None or norm.ops != ["BatchNormalization"]:
        return False
    if (by_channel := norm.along(layer.channel_axis, layer.channels, axes)) is None:
        return False
    factors = np.abs(by_channel.scale).astype(np.float32)
    if not _update_layer(editor, layer, layer.scaled(outputs=factors), layer.bias * factors):
        return False
    signs = np.where(norm.scale < 0, -1.0, 1.0)
    write_affine(editor, norm, signs if signs.min() < 0 else None, norm.shift)
    return True


@node_pass()
def merge_affine_chains(editor: Editor, node: gs.Node) -> bool:
    chain = affine_chain(editor, node)
    if chain is None or any(op_of(reader).discrete for reader in chain.output.outputs):
        return False
    if "BatchNormalization" in chain.ops:
        return len(chain.nodes) > 1 and _as_batch_norm(editor, chain)
    # 6 × (1/6) is 1, whatever float32 made of the sixth.
    if len(chain.nodes) > 1 and np.allclose(chain.scale, 1, rtol=0, atol=5e-7):
        chain = replace(chain, scale=np.ones_like(chain.scale))
    scale = chain.scale if chain.scales or chain.may_grow(chain.scale) else None
    shift = chain.shift if chain.shifts or chain.may_grow(chain.shift) else None
    if (scale is not None) + (shift is not None) >= len(chain.nodes):
        return False
    write_affine(editor, chain, scale, shift)
    return True


def _as_batch_norm(editor: Editor, chain: Affine) -> bool:
    channels = chain.nodes[chain.ops.index("BatchNormalization")].inputs[1].values.size
    if (norm := chain.along(1, channels, rank(chain.input))) is None:
        return False
    operands = np.array([norm.scale, norm.shift, np.zeros(channels), np.ones(channels)], np.float32)
    output = editor.detach(*chain.nodes)
    editor.add("BatchNormalization", chain.input, *operands, out=output, epsilon=0.0)
    return True


@node_pass()
def fold_before_layers(editor: Editor, node: gs.Node) -> bool:
    """The layer then reads the raw tensor, and that is what gets quantized.

    So nothing is folded that evens out very unequal channels, or brings far values to zero.
    """
    if (chain := affine_chain(editor, node)) is None or editor.escapes(chain.output):
        return False
    found = [_affine_layer(reader) for reader in readers(chain.output)]
    layers = [layer for layer in found if layer and not (layer.shared and chain.scales)]
    if not 0 < len(layers) == len(found) or not _keeps_channels_even(chain, layers):
        return False
    if chain.scale.size > 1 and chain.scales and any(map(has_trained_weights, layers)):
        return False  # a row would no longer be multiples of one scale
    # Every quantizer's range holds zero, so the input's should hold it anyway.
    rectified = any(op_of(n).kernel in (Kernel.CLAMPS, Kernel.GATES) for n in chain.input.inputs)
    near_zero = rectified or np.abs(chain.shift).max() <= TUNING.largest_offset
    left = None
    if chain.shifts and (not near_zero or any(map(_adds_zeros, layers))):
        left = chain.shift / chain.scale  # scale × x + shift = scale × (x + shift / scale)
        if not (chain.scales and fits_float32(left)):
            return False
    changes = [_folded(layer, chain, with_shift=left is None) for layer in layers]
    if not all(change and fits_float32(*change) for change in changes):
        return False
    for layer, change in zip(layers, filter(None, changes), strict=True):
        _update_layer(editor, layer, *change)
    write_affine(editor, chain, None, left)
    return True


def _keeps_channels_even(chain: Affine, layers: list[Layer]) -> bool:
    if chain.scale.size == chain.shift.size == 1:
        return True
    # Before a matrix product, these are a table's units or a norm's gain.
    if "BatchNormalization" not in chain.ops and any(layer.channel_axis != 1 for layer in layers):
        return False
    return np.abs(chain.scale).max() <= TUNING.widest_ratio * np.abs(chain.scale).min()


def _adds_zeros(layer: Layer) -> bool:
    """Whether some outputs see zeros in place of inputs, which an offset would not reach."""
    same = str(layer.node.attrs.get("auto_pad")).startswith("SAME") and layer.taps > 1
    return layer.op == "ConvTranspose" or same or bool(np.any(layer.node.attrs.get("pads", 0)))


def _folded(layer: Layer, chain: Affine, with_shift: bool) -> tuple[Array, Array] | None:
    """The layer's new weight and bias."""
    terms = chain.along(layer.channel_axis, layer.input_channels, _layer_rank(layer))
    if terms is None or chain.may_grow(chain.scale) or chain.may_grow(chain.shift):
        return None
    scale, shift = (values.astype(np.float32) for values in (terms.scale, terms.shift))
    bias = layer.bias
    if with_shift and chain.shifts:
        bias = bias + layer.rows(layer.scaled(inputs=shift)).sum(axis=2, dtype=np.float64).ravel()
    return layer.scaled(inputs=scale) if chain.scales else layer.weight, bias


@node_pass("Conv")
def fold_pads(editor: Editor, node: gs.Node) -> bool:
    """A Conv takes on a Pad that only adds zeros, and only on spatial axes."""
    pad = producer(node.inputs[0])
    if pad is None or pad.op != "Pad" or (widths := pad_widths(pad)) is None:
        return False
    zeros = pad.attrs.get("mode", "constant") == "constant" and pads_with_zeros(pad)
    if not zeros or widths.shape[1] < 3 or widths[:, :2].any() or widths.min() < 0:
        return False
    added = widths[:, 2:].ravel()
    own, mode = node.attrs.get("pads", 0 * added), node.attrs.get("auto_pad", "NOTSET")
    if np.shape(own) != added.shape or mode not in ("NOTSET", "VALID"):
        return False
    node.attrs.pop("auto_pad", None)
    node.attrs["pads"] = (own + added).tolist()
    node.inputs[0] = pad.inputs[0]
    return True
