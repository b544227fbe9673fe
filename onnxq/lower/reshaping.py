"""Reshaping layers and pools to suit the integer kernels."""

import math
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import Editor, constants, operand, variables
from onnxq.graph.interface import Array, fixed_sizes
from onnxq.graph.layers import Layer
from onnxq.graph.ops import EXACT, IDLE_FLOOR, Kernel, op_of
from onnxq.graph.program import is_large
from onnxq.graph.trained import note_scales, trained_scales
from onnxq.graph.windows import Window, layer_windows
from onnxq.lower.lowering import Lowering, may_move_channels
from onnxq.prepare.regions import tied_group

_DEPTHWISE_MULTIPLE = 16
_INPUT_MULTIPLE = 4
_TO_THE_END = np.iinfo(np.int64).max


def pad_depthwise(work: Lowering) -> bool:
    """Widen each integer depthwise layer, with the layers that make and read its channels."""
    changed, seen = False, set[str]()
    for layer in work.integer_layers:
        extra = -layer.channels % _DEPTHWISE_MULTIPLE
        if not layer.depthwise or not 0 < extra <= layer.channels or layer.name in seen:
            continue
        group = tied_group(layer.input, partial(_ties, work, layer.channels))
        seen |= group.inner.keys()
        ends = [*group.makers.values(), *group.users.values()]
        if work.is_exposed(group) or not all(_is_dense_conv(work, node) for node in ends):
            continue
        depthwise = [work.layers[name] for name in group.inner if name in work.layers]
        for widened in [*depthwise, *(work.layers[name] for name in group.makers)]:
            _pad(work, widened, 0, extra)
        for tensor in (t for t in group.tensors.values() if t.shape):
            tensor.shape = (tensor.shape[0], depthwise[0].channels, *tensor.shape[2:])
        for node in filter(_serves_a_gate, group.inner.values()):
            values = node.inputs[1].values
            widths = [(0, extra)] + [(0, 0)] * (values.ndim - 1)
            work.set_operand(node, 1, np.pad(values, widths, "edge"))
        for name in group.users:
            _pad(work, work.layers[name], 1, extra)
        changed = True
    return changed


def pad_inputs(work: Lowering) -> bool:
    """Give an integer Conv that reads three channels, as of an image, a fourth.

    For a target whose kernels take channels in pairs, every odd count above 1 is made even.
    """
    multiple = 2 if work.scheme.target.pairs_per_tap else _INPUT_MULTIPLE
    dense = (layer for layer in work.integer_layers if _is_dense_conv(work, layer.node))
    short = [n for n in dense if n.input_channels > 1 and -n.input_channels % multiple == 1]
    for layer in short:
        pads = np.zeros((2, layer.weight.ndim), np.int64)
        pads[1, 1] = 1
        layer.node.inputs[0] = work.add("Pad", layer.input, pads.reshape(-1))
        _pad(work, layer, 1, 1)
    return bool(short)


def _is_dense_conv(work: Lowering, node: gs.Node) -> bool:
    return node.op == "Conv" and (layer := work.editable(node)) is not None and layer.groups == 1


def _ties(work: Lowering, channels: int, node: gs.Node) -> list[gs.Tensor]:
    """The tensors that an added channel passes between, without touching the others."""
    if node.name in work.layers:
        layer = work.editable(node)
        return [layer.input, layer.output] if layer and layer.depthwise else []
    op, tensors = op_of(node), variables([*node.inputs, *node.outputs])
    if _serves_a_gate(node):
        alone = True
    elif op.elementwise or op.rounds:
        alone = all(values.size == 1 for values in constants(node.inputs))
    else:
        alone = op.homogeneous and node.op != "Resize" and not may_move_channels(node)
    shapes = [work.shapes.get(tensor.name, ()) for tensor in tensors]
    alike = all(len(shape) == len(shapes[0]) and shape[1:2] == (channels,) for shape in shapes)
    return tensors if op.kernel is not Kernel.FLOAT and alone and alike else []


def _serves_a_gate(node: gs.Node) -> bool:
    """Whether equalization added it, with a constant for each channel."""
    return node.op == IDLE_FLOOR or EXACT in node.attrs


def _pad(work: Lowering, layer: Layer, axis: int, extra: int) -> None:
    widths = [(0, extra * (a == axis)) for a in range(layer.weight.ndim)]
    if axis == 0 and operand(layer.node, 2) is not None:
        work.set_operand(layer.node, 2, np.pad(layer.bias, (0, extra)))
    scales, groups = trained_scales(layer), layer.groups
    work.set_operand(layer.node, 1, np.pad(layer.weight, widths))
    if groups > 1:  # it is depthwise
        layer.node.attrs["group"] = groups + extra
    if scales is not None:
        note_scales(layer, np.pad(scales, (0, layer.channels - len(scales)), "maximum"))
    if (bits := work.lowered.weight_bits.get(layer.name)) is not None:
        fill = {"constant_values": bits.min()} if axis == 0 else {"mode": "minimum"}
        work.lowered.weight_bits[layer.name] = np.pad(bits, widths, **fill)


def pad_before_pools(work: Lowering) -> bool:
    """Where an integer AveragePool would miscount its padding, a Pad adds the zeros instead.

    onnxruntime's kernel also counts what `ceil_mode` adds past the padding, and OpenVINO's pads
    with the quantized value 0 where it needs the zero point.
    """
    pools = [
        node
        for node in work.graph.nodes
        if node.op == "AveragePool"
        and node.name in work.placement.reads
        and node.attrs.get("count_include_pad")
        and (node.attrs.get("ceil_mode") or not work.scheme.target.pool_padding)
        and not node.attrs.get("auto_pad", "").startswith("SAME")
    ]
    for node in pools:
        _take_padding_out(work, node)
    return bool(pools)


def _take_padding_out(editor: Editor, node: gs.Node) -> None:
    kernel = np.array(node.attrs["kernel_shape"])
    pads = np.reshape(node.attrs.get("pads", [0] * 2 * len(kernel)), (2, -1))
    if pads.any():
        widths = np.pad(pads, [(0, 0), (2, 0)]).reshape(-1).astype(np.int64)
        node.inputs[0] = editor.add("Pad", node.inputs[0], widths)
    node.attrs = {k: v for k, v in node.attrs.items() if k not in ("pads", "count_include_pad")}
    # ceil_mode drops a window that starts in the padding, but not one that starts in a Pad. So the
    # pool rounds down, with as much padding of its own as only the other windows can fill.
    slack = np.subtract(node.attrs.get("strides", 1), 1)
    overhang = np.minimum(slack, kernel - 1 - pads[1])
    if pads[1].any() and (overhang < slack).any() and node.attrs.pop("ceil_mode", 0):
        node.attrs["pads"] = [0] * len(kernel) + overhang.tolist()


def transposed_as_conv(work: Lowering) -> bool:
    """A ConvTranspose, which has no integer kernel, becomes a Conv and a shuffle.

    Output position j × stride + p is Σ x[j − t] · w[t × stride + p] over t. So each phase p is an
    ordinary convolution, and the phases are channels that are then interleaved.
    """
    found = [n for n in work.integer_layers if n.op == "ConvTranspose" and has_fixed_padding(n)]
    for layer in found:
        _as_conv(work, layer)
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


def _as_conv(work: Lowering, layer: Layer) -> None:
    lowered, spatial = work.lowered, work.shapes[layer.input.name][2:]
    windows, node, channels = layer_windows(layer, spatial), layer.node, layer.channels
    strides, taps = np.array([w.stride for w in windows]), _taps(windows)
    phases = int(strides.prod())
    bits, scales = lowered.weight_bits[layer.name], trained_scales(layer)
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
    if scales is not None:
        note_scales(layer, np.repeat(scales, phases))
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
        sizes = editor.add("Slice", editor.add("Shape", phased), [2], [2 + rank])
    apart = editor.add("Concat", [0, channels, *strides], sizes, axis=0)
    order = [0, 1, *(axis for a in range(rank) for axis in (2 + rank + a, 2 + a))]
    moved = editor.add("Transpose", editor.add("Reshape", phased, apart), perm=order)
    grown = editor.add("Mul", sizes, strides)
    return editor.add("Reshape", moved, editor.add("Concat", [0, channels], grown, axis=0))
