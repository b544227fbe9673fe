"""Spelling a node in the one way that the later passes and the runtime's optimizer understand."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from onnxq.graph.edit import Editor, constant, operand, rank, rewrite
from onnxq.graph.interface import Array


def plain_forms(graph: gs.Graph) -> bool:
    rules = {"AveragePool": _plain_pool, "Pad": _plain_pad, "Resize": _plain_resize}
    return rewrite(graph, lambda editor, node: node.op in rules and rules[node.op](editor, node))


def _plain_pool(_: Editor, node: gs.Node) -> bool:
    """Idle attributes go. The integer kernel refuses `dilations`, and mistakes `ceil_mode`."""
    if not np.equal(node.attrs.get("dilations", 1), 1).all():
        return False
    same = node.attrs.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")
    idle = node.attrs.keys() & ({"dilations", "ceil_mode"} if same else {"dilations"})
    node.attrs = {key: value for key, value in node.attrs.items() if key not in idle}
    return bool(idle)


def _plain_pad(editor: Editor, node: gs.Node) -> bool:
    """onnxruntime overlooks `axes` when it changes a layout, so every axis gets its widths."""
    if (picks := _picks(node, constant(operand(node, 3)))) is None:
        return False
    listed = node.inputs.pop(3).values.size
    both = np.concatenate([np.where(picks < 0, -1, picks + start) for start in (0, listed)])
    _spread(editor, node, 1, np.zeros(1, np.int64), both)
    return True


def _plain_resize(editor: Editor, node: gs.Node) -> bool:
    """As for a Pad. An aspect ratio is kept among the listed axes only, so those stay."""
    axes = node.attrs.get("axes")
    if isinstance(axes, onnx.AttributeProto):  # an empty list, which stands for all
        del node.attrs["axes"]
        return True
    stretches = node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if not (isinstance(axes, list) and stretches) or (picks := _picks(node, axes)) is None:
        return False
    if node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        if (roi := operand(node, 1)) is None or roi.dtype is None:
            return False
        both = [np.where(picks < 0, -2, picks), np.where(picks < 0, -1, picks + len(axes))]
        _spread(editor, node, 1, np.array([0, 1], roi.dtype), np.concatenate(both))
    elif len(node.inputs) > 1:
        node.inputs[1] = gs.Variable.empty()
    if (sizes := operand(node, 3)) is not None and 0 not in (sizes.shape or ()):
        own = np.where(picks < 0, np.arange(picks.size) + len(axes), picks)
        _spread(editor, node, 3, editor.add("Shape", node.inputs[0]), own)
    elif operand(node, 2) is not None:
        _spread(editor, node, 2, np.ones(1, np.float32), picks)
    del node.attrs["axes"]
    return True


def _picks(node: gs.Node, axes: Array | list[int] | None) -> Array | None:
    """For each axis of the input, its place among `axes`, or -1."""
    listed, count = np.ravel(() if axes is None else axes), rank(node.inputs[0])
    if not count or listed.dtype.kind != "i" or ((listed < -count) | (listed >= count)).any():
        return None
    picks = np.full(count, -1, np.int64)
    picks[listed] = np.arange(listed.size)
    return picks


def _spread(
    editor: Editor, node: gs.Node, index: int, others: gs.Tensor | Array, picks: Array
) -> None:
    """Replace an operand by picks from it, with `others` appended. Constants fold later."""
    joined = editor.add("Concat", node.inputs[index], others, axis=0)
    node.inputs[index] = editor.add("Gather", joined, picks)
