"""ConvTranspose, which has no integer kernel, as a Conv and a shuffle.

Output position j × stride + p is Σ x[j − t] · w[t × stride + p] over t. So each phase p is an
ordinary convolution, and the phases are channels that are then interleaved.
"""

import math

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import Editor, operand
from onnxq.graph.interface import Array, fixed_sizes
from onnxq.graph.layers import Layer
from onnxq.graph.program import is_large
from onnxq.graph.windows import Window, layer_windows
from onnxq.lower.lowering import Lowering

_TO_THE_END = np.iinfo(np.int64).max


def transposed_as_conv(work: Lowering) -> bool:
    found = [n for n in work.integer_layers if n.op == "ConvTranspose" and has_fixed_padding(n)]
    for layer in found:
        _rewrite(work, layer)
    return bool(found)


def has_fixed_padding(layer: Layer) -> bool:
    """With `output_shape`, the padding follows the input's size."""
    return "output_shape" not in layer.node.attrs or _spatial_sizes(layer.input) is not None


def _spatial_sizes(tensor: gs.Tensor) -> Array | None:
    return fixed_sizes((tensor.shape or ())[2:])


def weight_growth(layer: Layer) -> float:
    """By what factor the rewrite grows the weights: it pads them, and copies shared ones."""
    windows = layer_windows(layer, layer.weight.shape[2:])
    padded = math.prod(_taps(windows) * [w.stride for w in windows]) / layer.taps
    return padded + (layer.shared and is_large(layer.weight))


def _taps(windows: list[Window]) -> Array:
    return np.array([-(-w.extent // w.stride) for w in windows])


def _rewrite(work: Lowering, layer: Layer) -> None:
    lowered, spatial = work.lowered, work.shapes[layer.input.name][2:]
    windows, node, channels = layer_windows(layer, spatial), layer.node, layer.channels
    strides, taps = np.array([w.stride for w in windows]), _taps(windows)
    phases = int(strides.prod())
    bits = lowered.weight_bits[layer.name]
    narrowest = layer.rows(bits).min(-1)
    lowered.weight_bits[layer.name] = _by_phase(layer, bits, windows, narrowest)
    lowered.phases[layer.name] = phases
    weight = _by_phase(layer, layer.weight, windows, np.zeros(narrowest.shape, np.float32))
    if operand(node, 2) is not None:
        work.set_operand(node, 2, np.repeat(layer.bias, phases))
    work.set_operand(node, 1, weight)

    # Whole strides of the cut at each end come off the Conv's padding, and a Slice takes the rest.
    full = (spatial + taps - 1) * strides
    cuts = np.array([[w.before for w in windows], full - [w.before + w.size for w in windows]])
    whole = np.minimum(cuts // strides, taps - 1)
    starts, ends = cuts - whole * strides
    node.op = "Conv"
    node.attrs = {"group": layer.groups, "pads": (taps - 1 - whole).reshape(-1).tolist()}
    output, node.outputs[0] = node.outputs[0], work.variable()
    if (sizes := _spatial_sizes(layer.input)) is not None:
        node.outputs[0].shape = (None, None, *(sizes + taps - 1 - whole.sum(0)).tolist())
    result = node.outputs[0]
    if phases > 1:
        result = _interleave(result, channels, strides.tolist(), work)
    if starts.any() or ends.any():
        stops = np.where(ends > 0, -ends, _TO_THE_END)
        result = work.add("Slice", result, starts, stops, np.arange(2, 2 + len(strides)))
    result.inputs[0].outputs[0] = output


def _by_phase(layer: Layer, values: Array, windows: list[Window], fill: Array) -> Array:
    """A ConvTranspose's weight as that of the Conv: [channels × phases, inputs, *taps]."""
    taps, rank = _taps(windows), len(windows)
    kernel, strides = [w.taps for w in windows], [w.stride for w in windows]
    rows = np.moveaxis(layer.rows(values).reshape(layer.channels, *kernel, -1), -1, 1)
    dense = np.empty((*rows.shape[:2], *(taps * strides)), values.dtype)
    dense[...] = fill.reshape(-1, *[1] * (rank + 1))
    dense[:, :, *(slice(0, w.extent, w.dilation) for w in windows)] = rows
    split = dense.reshape(*rows.shape[:2], *np.ravel([taps, strides], order="F"))
    moved = split.transpose(0, *range(3, 2 + 2 * rank, 2), 1, *range(2, 2 + 2 * rank, 2))
    return np.flip(moved.reshape(-1, rows.shape[1], *taps), tuple(range(2, 2 + rank))).copy()


def _interleave(phased: gs.Tensor, channels: int, strides: list[int], editor: Editor) -> gs.Tensor:
    rank = len(strides)
    if rank == 2 and strides[0] == strides[1]:
        return editor.add("DepthToSpace", phased, blocksize=strides[0], mode="CRD")
    if (sizes := _spatial_sizes(phased)) is None:
        sizes = editor.add("Shape", phased)
        sizes = editor.add("Slice", sizes, [2], [2 + rank])
    apart = editor.add("Concat", [0, channels, *strides], sizes, axis=0)
    order = [0, 1, *(axis for a in range(rank) for axis in (2 + rank + a, 2 + a))]
    moved = editor.add("Transpose", editor.add("Reshape", phased, apart), perm=order)
    grown = editor.add("Mul", sizes, strides)
    return editor.add("Reshape", moved, editor.add("Concat", [0, channels], grown, axis=0))
