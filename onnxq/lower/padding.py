"""Adding zero channels for the fastest integer kernels, and taking a pool's padding out of it.

onnxruntime's integer kernel also counts what `ceil_mode` adds past the padding, and OpenVINO's
pads with the code 0 where it needs the zero point.
"""

from collections.abc import Set
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import Editor, constant, operand, rewrite, tidy, variables
from onnxq.graph.interface import Shapes
from onnxq.graph.layers import Layer, find_layers
from onnxq.graph.ops import Kernel, op_of
from onnxq.lower.channels import channel_group, editable_layer, may_move_channels
from onnxq.spec.model import Lowered
from onnxq.spec.targets import Target

_DEPTHWISE_MULTIPLE = 16
_INPUT_MULTIPLE = 4


def pad_depthwise(lowered: Lowered, shapes: Shapes) -> bool:
    """Widen each integer depthwise layer, with the layers that make and read its channels."""
    editor, layers = Editor(lowered.graph), find_layers(lowered.graph)
    changed, seen = False, set[str]()
    for name in lowered.input_specs:
        layer = layers[name]
        extra = -layer.channels % _DEPTHWISE_MULTIPLE
        if not layer.depthwise or not 0 < extra <= layer.channels or name in seen:
            continue
        ties = partial(_ties, layers=layers, shapes=shapes, channels=layer.channels)
        group = channel_group(layer.input, ties, editor)
        seen |= group.inner.keys()
        ends = [editable_layer(n, layers) for n in [*group.makers.values(), *group.users.values()]]
        if group.exposed or not all(end and end.op == "Conv" and end.groups == 1 for end in ends):
            continue
        depthwise = [layers[inner] for inner in group.inner if inner in layers]
        for widened in [*depthwise, *(layers[maker] for maker in group.makers)]:
            _pad(widened, 0, extra, lowered, editor)
        for widened in depthwise:
            widened.node.attrs["group"] += extra
        for user in group.users:
            _pad(layers[user], 1, extra, lowered, editor)
        changed = True
    return changed


def pad_inputs(lowered: Lowered, odd_too: bool = False) -> bool:
    """Give an integer Conv that reads three channels, as of an image, a fourth.

    With `odd_too`, every odd count above 1 is made even.
    """
    editor, layers = Editor(lowered.graph), find_layers(lowered.graph)
    changed = False
    for name in lowered.input_specs:
        layer = editable_layer(layers[name].node, layers)
        if (
            layer
            and layer.op == "Conv"
            and layer.groups == 1
            and layer.input_channels > 1
            and -layer.input_channels % (2 if odd_too else _INPUT_MULTIPLE) == 1
        ):
            pads = np.zeros((2, layer.weight.ndim), np.int64)
            pads[1, 1] = 1
            layer.node.inputs[0] = editor.add("Pad", layer.input, pads.reshape(-1))
            _pad(layer, 1, 1, lowered, editor)
            changed = True
    tidy(lowered.graph)
    return changed


def _ties(
    node: gs.Node, layers: dict[str, Layer], shapes: Shapes, channels: int
) -> list[gs.Tensor]:
    """The tensors that an added channel passes between, without touching the others."""
    if node.name in layers:
        layer = editable_layer(node, layers)
        return [layer.input, layer.output] if layer and layer.depthwise else []
    op, tensors = op_of(node), variables([*node.inputs, *node.outputs])
    scalars = all(values.size == 1 for t in node.inputs if (values := constant(t)) is not None)
    alone = op.elementwise or (
        op.homogeneous and node.op != "Resize" and not may_move_channels(node)
    )
    if op.kernel is Kernel.FLOAT or not alone or (op.elementwise and not scalars):
        return []
    ranks = {len(shapes.get(tensor.name, ())) for tensor in tensors}
    alike = len(ranks) == 1 and all(shapes.get(t.name, ())[1:2] == (channels,) for t in tensors)
    return tensors if alike else []


def _pad(layer: Layer, axis: int, extra: int, lowered: Lowered, editor: Editor) -> None:
    widths = [(0, extra * (a == axis)) for a in range(layer.weight.ndim)]
    if axis == 0 and operand(layer.node, 2) is not None:
        editor.set_operand(layer.node, 2, np.pad(layer.bias, (0, extra)))
    editor.set_operand(layer.node, 1, np.pad(layer.weight, widths))
    if (bits := lowered.weight_bits.get(layer.name)) is not None:
        fill = {"constant_values": bits.min()} if axis == 0 else {"mode": "minimum"}
        lowered.weight_bits[layer.name] = np.pad(bits, widths, **fill)


def pad_before_pools(graph: gs.Graph, integer: Set[str], target: Target) -> bool:
    def rule(editor: Editor, node: gs.Node) -> bool:
        if node.op != "AveragePool" or node.name not in integer:
            return False
        miscounted = node.attrs.get("ceil_mode") or not target.pool_padding
        return bool(miscounted and node.attrs.get("count_include_pad")) and _split(editor, node)

    return rewrite(graph, rule)


def _split(editor: Editor, node: gs.Node) -> bool:
    kernel = np.array(node.attrs["kernel_shape"])
    pads = np.reshape(node.attrs.get("pads", [0] * 2 * len(kernel)), (2, -1))
    if node.attrs.get("auto_pad", "").startswith("SAME"):
        return False
    if pads.any():
        widths = np.pad(pads, [(0, 0), (2, 0)]).reshape(-1).astype(np.int64)
        node.inputs[0] = editor.add("Pad", node.inputs[0], widths)
    node.attrs = {k: v for k, v in node.attrs.items() if k not in ("pads", "count_include_pad")}
    # ceil_mode drops a window that starts in the padding, but not one that starts in a Pad. So the
    # pool rounds down, with as much padding of its own as only the other windows can fill.
    reach = np.subtract(node.attrs.get("strides", 1), 1)
    overhang = np.minimum(reach, kernel - 1 - pads[1])
    if pads[1].any() and (overhang < reach).any() and node.attrs.pop("ceil_mode", 0):
        node.attrs["pads"] = [0] * len(kernel) + overhang.tolist()
    return True
