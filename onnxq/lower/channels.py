"""Groups of tensors whose channels must change together."""

from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_graphsurgeon as gs

from onnxq.graph.edit import Editor, constant, operand, pad_widths, producer, readers
from onnxq.graph.layers import Layer, layers_of

# The tensors that a node ties together, channel by channel. Empty if it ties none.
Ties = Callable[[gs.Node], list[gs.Tensor]]


@dataclass
class ChannelGroup:
    tensors: dict[str, gs.Tensor] = field(default_factory=dict)
    inner: dict[str, gs.Node] = field(default_factory=dict)  # the nodes that tie them
    makers: dict[str, gs.Node] = field(default_factory=dict)
    users: dict[str, gs.Node] = field(default_factory=dict)
    exposed: bool = False  # the caller feeds or receives one of the tensors


def channel_group(start: gs.Tensor, ties: Ties, editor: Editor) -> ChannelGroup:
    group, waiting = ChannelGroup(), [start]
    while waiting:
        tensor = waiting.pop()
        if tensor.name in group.tensors:
            continue
        group.tensors[tensor.name] = tensor
        maker = producer(tensor)
        group.exposed |= maker is None or editor.is_output(tensor)
        for node in [*([] if maker is None else [maker]), *readers(tensor)]:
            tied = ties(node)
            if any(other is tensor for other in tied):
                group.inner[node.name] = node
                waiting += tied
            else:
                (group.makers if node is maker else group.users)[node.name] = node
    return group


def may_move_channels(node: gs.Node) -> bool:
    """A Pad or a Resize can shift the channels and yet keep their number."""
    if node.op == "Pad":
        return (widths := pad_widths(node)) is None or bool(widths[:, 1:2].any())
    if node.op != "Resize":
        return False
    if node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return True
    if operand(node, 3) is not None:  # sizes, of which each gives its own axis a scale
        return node.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    scales = constant(operand(node, 2))
    return scales is None or "axes" in node.attrs or scales[1:2].tolist() != [1]


def editable_layer(node: gs.Node, layers: dict[str, Layer]) -> Layer | None:
    """The node's layer, if its rows and columns can change without harm to any other."""
    layer = layers.get(node.name) if layers_of(node) else None
    return (
        layer
        if layer and layer.weight_only is None and not layer.batched and not layer.shared
        else None
    )
