"""Folding constant Mul, Add, Sub, Div and BatchNormalization into the layers that read them.

The layer then reads the raw tensor, and that is what gets a grid. So nothing is folded that evens
out very unequal channels, or that brings values from far away to zero.
"""

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import (
    Editor,
    constant,
    operand,
    pads_with_zeros,
    producer,
    rank,
    readers,
    rewrite,
    variables,
)
from onnxq.graph.interface import Array
from onnxq.graph.layers import Layer
from onnxq.graph.ops import Kernel, op_of
from onnxq.prepare.affine import (
    Affine,
    affine_chain,
    affine_layer,
    fits_float32,
    layer_rank,
    update_layer,
    write_affine,
)

_WIDEST_SPREAD = 4  # between the channels' factors: the narrowest channel loses 2 bits at most
_LARGEST_OFFSET = 4  # standard deviations, if the result is normalized


def fold_before_layers(graph: gs.Graph) -> bool:
    return rewrite(graph, _fold)


def _fold(editor: Editor, node: gs.Node) -> bool:
    chain = affine_chain(editor, node)
    if chain is None or editor.escapes(chain.output) or not (layers := _layers_reading(chain)):
        return False
    if not _keeps_channels_even(chain, layers):
        return False
    whole = not chain.shifts or (_is_near_zero(chain) and not any(map(_adds_zeros, layers)))
    # scale × x + shift = scale × (x + shift / scale)
    left = None if whole else chain.shift / chain.scale
    if not whole and not (chain.scales and fits_float32(chain.shift / chain.scale)):
        return False
    changes = [_folded(layer, chain, whole) for layer in layers]
    if not all(change and fits_float32(*change) for change in changes):
        return False
    for layer, change in zip(layers, filter(None, changes), strict=True):
        update_layer(editor, layer, *change)
    write_affine(editor, chain, None, left)
    return True


def _layers_reading(chain: Affine) -> list[Layer]:
    """The readers of the chain's result, if all of them are layers that can take it on."""
    found = [affine_layer(reader) for reader in readers(chain.output)]
    layers = [layer for layer in found if layer and not (layer.shared and chain.scales)]
    return layers if len(layers) == len(found) else []


def _keeps_channels_even(chain: Affine, layers: list[Layer]) -> bool:
    if chain.scale.size == chain.shift.size == 1:
        return True
    # Before a matrix product, these are a table's units or a norm's gain.
    if not chain.has_batch_norm and any(layer.channel_axis != 1 for layer in layers):
        return False
    magnitudes = np.abs(chain.scale)
    return magnitudes.max() <= _WIDEST_SPREAD * magnitudes.min()


def _is_near_zero(chain: Affine) -> bool:
    """Whether the source's range holds zero anyway, as every grid must."""
    maker = producer(chain.source)
    rectified = maker is not None and op_of(maker).kernel in (Kernel.CLAMPS, Kernel.GATES)
    return rectified or np.abs(chain.shift).max() <= _LARGEST_OFFSET


def _adds_zeros(layer: Layer) -> bool:
    """Whether some outputs see zeros in place of inputs, which an offset would not reach."""
    attrs = layer.node.attrs
    same = str(attrs.get("auto_pad")).startswith("SAME") and layer.taps > 1
    return layer.op == "ConvTranspose" or same or bool(np.any(attrs.get("pads", 0)))


def _folded(layer: Layer, chain: Affine, with_shift: bool) -> tuple[Array, Array] | None:
    """The layer's new weight and bias."""
    channels, axes = layer.input_channels, layer_rank(layer)
    if (terms := chain.along(layer.channel_axis, channels, axes)) is None:
        return None
    # The chain must not be what gives the input its shape.
    shape, extent = chain.source.shape or (), np.broadcast(chain.scale, chain.shift)
    if extent.ndim > len(shape) or (extent.size > 1 and shape[layer.channel_axis] != channels):
        return None
    scale, shift = (values.astype(np.float32) for values in terms)
    bias = layer.bias
    if with_shift and chain.shifts:
        bias = bias + layer.rows(layer.scaled(inputs=shift)).sum(axis=2, dtype=np.float64).ravel()
    return layer.scaled(inputs=scale) if chain.scales else layer.weight, bias


def fold_pads(graph: gs.Graph) -> bool:
    return rewrite(graph, _fold_pad)


def _fold_pad(editor: Editor, node: gs.Node) -> bool:
    if node.op != "Conv" or node.attrs.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return False
    pad = producer(node.inputs[0])
    if pad is None or pad.op != "Pad" or (added := _spatial_zeros(pad)) is None:
        return False
    own = node.attrs.get("pads", [0] * len(added))
    if not isinstance(own, list) or len(own) != len(added):
        return False
    node.attrs.pop("auto_pad", None)
    node.attrs["pads"] = [a + b for a, b in zip(own, added, strict=True)]
    node.inputs[0] = pad.inputs[0]
    return True


def _spatial_zeros(pad: gs.Node) -> list[int] | None:
    """The Pad's widths in the form that a Conv takes, if it only adds zeros on spatial axes."""
    if pad.attrs.get("mode", "constant") != "constant" or variables(pad.inputs[1:]):
        return None
    if (widths := pad_widths(pad)) is None or not pads_with_zeros(pad):
        return None
    if widths.shape[1] < 3 or widths[:, :2].any() or widths.min() < 0:
        return None
    return widths[:, 2:].ravel().tolist()


def pad_widths(pad: gs.Node) -> Array | None:
    """A Pad's constant widths as [before or after, axis], if it lists every axis."""
    widths = constant(operand(pad, 1))
    if widths is None or widths.dtype != np.int64 or operand(pad, 3) is not None:
        return None
    axes = rank(pad.inputs[0]) or widths.size // 2
    return widths.reshape(2, axes) if widths.shape == (2 * axes,) else None
