"""Removing nodes that do nothing, and spelling others the one way that later passes understand."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper

from onnxq.graph.edit import (
    Editor,
    Values,
    constant,
    node_pass,
    operand,
    permutation,
    producer,
    rank,
    variables,
)
from onnxq.graph.interface import Array
from onnxq.graph.ops import op_of
from onnxq.graph.program import Shape
from onnxq.prepare.layout import keeps_order

_TO_THE_END = 10**9  # the least that exporters write for "up to the end"


def _fixed_target(shape: Shape | None) -> list[int] | None:
    """The shape with -1 for its dynamic size, if that says it all."""
    if shape is None:
        return None
    target = [size if isinstance(size, int) else -1 for size in shape]
    return target if target.count(-1) <= 1 and 0 not in target else None


@node_pass("Reshape")
def simplify_reshapes(editor: Editor, node: gs.Node) -> bool:
    """A computed target becomes a constant if one size at most is dynamic, and a chain one node."""
    target = _fixed_target(node.outputs[0].shape) if constant(node.inputs[1]) is None else None
    if target is not None:
        editor.set_operand(node, 1, np.array(target, np.int64))
    # A 0 in the target copies a size from the input.
    given, earlier = constant(node.inputs[1]), producer(node.inputs[0])
    chained = earlier and op_of(earlier).reshapes and editor.sole_reader(node.inputs[0])
    if earlier is None or not chained or given is None or not given.all():
        return target is not None
    node.inputs[0] = earlier.inputs[0]
    editor.detach(earlier)
    return True


@node_pass("Transpose")
def transposes_as_reshapes(editor: Editor, node: gs.Node) -> bool:
    """A Transpose that moves only axes of size 1 is a Reshape."""
    perm = permutation(node)
    if perm is None or not keeps_order(shape := node.inputs[0].shape, perm):
        return False
    if (target := _fixed_target(tuple(shape[axis] for axis in perm))) is None:
        return False
    editor.add("Reshape", node.inputs[0], np.array(target, np.int64), out=node.outputs[0])
    return True


@node_pass()
def remove_no_ops(editor: Editor, node: gs.Node) -> bool:
    if not _does_nothing(editor, node):
        return False
    source, output = node.inputs[0], node.outputs[0]
    if not editor.is_output(output):
        editor.redirect(editor.detach(node), source)
        return True
    # An output keeps its name, so its source takes that name if it can.
    if (maker := producer(source)) is not None and not editor.escapes(source):
        editor.detach(node)
        maker.outputs = [output if tensor is source else tensor for tensor in maker.outputs]
        editor.redirect(source, output)
        return True
    if node.op == "Identity":
        return False
    editor.add("Identity", source, out=output)
    return True


def _does_nothing(editor: Editor, node: gs.Node) -> bool:
    match node.op:
        case "Identity":
            return True
        case "Dropout":
            training = constant(operand(node, 2))
            masked = any(map(editor.is_used, variables(node.outputs[1:])))
            trains = variables(node.inputs[2:]) or (training is not None and training.any())
            return not (masked or trains)
        case "Cast":
            dtype = node.inputs[0].dtype
            known = isinstance(dtype, np.dtype)
            return known and helper.np_dtype_to_tensor_dtype(dtype) == node.attrs["to"]
        case "Transpose":
            perm = permutation(node)
            return perm is not None and perm == sorted(perm)
        case "Reshape" | "Flatten":
            # The number of values is kept, so one dynamic size is the same on both sides.
            before, after = (_fixed_target(t.shape) for t in (node.inputs[0], node.outputs[0]))
            return before is not None and before == after
        case "Expand":
            maker = producer(node.inputs[0])
            return maker is not None and maker.op == "Reshape" and maker.inputs[1] is node.inputs[1]
        case "Slice":
            return _slices_everything(node)
        case "Resize":
            scales = constant(operand(node, 2))
            crops = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
            return scales is not None and set(scales.flat) == {1} and not crops
        case "Pad":
            pads = constant(operand(node, 1))
            return pads is not None and not pads.any()
        case "Concat" | "Sum" | "Max" | "Min":
            return len(node.inputs) == 1 and bool(node.inputs[0].name)
    return False


def _slices_everything(node: gs.Node) -> bool:
    given = [constant(operand(node, index)) for index in (1, 2, 3, 4)]
    starts, ends, axes, steps = (None if values is None else values.ravel() for values in given)
    shape = node.inputs[0].shape
    if variables(node.inputs[1:]) or starts is None or ends is None or not shape:
        return False
    if starts.any() or (steps is not None and (steps != 1).any()):
        return False
    sizes = np.array([size if isinstance(size, int) else _TO_THE_END for size in shape])
    listed = np.arange(ends.size) if axes is None else axes.astype(np.int64)
    return listed.size == ends.size and bool((ends >= sizes[listed % sizes.size]).all())


@node_pass("AveragePool")
def drop_idle_pool_attributes(_: Editor, node: gs.Node) -> bool:
    """The integer kernel refuses `dilations`, and mistakes `ceil_mode`."""
    if not np.equal(node.attrs.get("dilations", 1), 1).all():
        return False
    same = node.attrs.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")
    idle = node.attrs.keys() & ({"dilations", "ceil_mode"} if same else {"dilations"})
    node.attrs = {key: value for key, value in node.attrs.items() if key not in idle}
    return bool(idle)


@node_pass("Pad")
def list_all_pad_axes(editor: Editor, node: gs.Node) -> bool:
    """onnxruntime overlooks `axes` when it changes a layout, so every axis gets its widths."""
    if (picks := _places(node, constant(operand(node, 3)))) is None:
        return False
    listed = node.inputs.pop(3).values.size
    both = np.concatenate([np.where(picks < 0, -1, picks + start) for start in (0, listed)])
    _rearrange(editor, node, 1, [0], both)
    return True


@node_pass("Resize")
def list_all_resize_axes(editor: Editor, node: gs.Node) -> bool:
    """As for a Pad. An aspect ratio is kept among the listed axes only, so those stay."""
    axes = node.attrs.get("axes")
    if isinstance(axes, onnx.AttributeProto):  # an empty list, which stands for all
        del node.attrs["axes"]
        return True
    stretches = node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if not (isinstance(axes, list) and stretches) or (picks := _places(node, axes)) is None:
        return False
    if node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        if (roi := operand(node, 1)) is None or roi.dtype is None:
            return False
        both = [np.where(picks < 0, -2, picks), np.where(picks < 0, -1, picks + len(axes))]
        _rearrange(editor, node, 1, np.array([0, 1], roi.dtype), np.concatenate(both))
    elif len(node.inputs) > 1:
        node.inputs[1] = gs.Variable.empty()
    if (sizes := operand(node, 3)) is not None and 0 not in (sizes.shape or ()):
        own = np.where(picks < 0, np.arange(picks.size) + len(axes), picks)
        _rearrange(editor, node, 3, editor.add("Shape", node.inputs[0]), own)
    elif operand(node, 2) is not None:
        _rearrange(editor, node, 2, np.ones(1, np.float32), picks)
    del node.attrs["axes"]
    return True


def _places(node: gs.Node, axes: Array | list[int] | None) -> Array | None:
    """For each axis of the input, its place among `axes`, or -1."""
    listed, count = np.ravel(() if axes is None else axes), rank(node.inputs[0])
    if not count or listed.dtype.kind != "i" or ((listed < -count) | (listed >= count)).any():
        return None
    picks = np.full(count, -1, np.int64)
    picks[listed] = np.arange(listed.size)
    return picks


def _rearrange(
    editor: Editor, node: gs.Node, index: int, others: gs.Tensor | Values, picks: Array
) -> None:
    """Replace an operand by picks from it, with `others` appended. Constants fold later."""
    joined = editor.add("Concat", node.inputs[index], others, axis=0)
    node.inputs[index] = editor.add("Gather", joined, picks)
