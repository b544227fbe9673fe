"""Removing nodes that do nothing, and giving reshapes constant targets."""

import numpy as np
import onnx_graphsurgeon as gs
from onnx import helper

from onnxq.graph.edit import Editor, constant, operand, permutation, producer, rewrite, variables
from onnxq.graph.interface import Shape
from onnxq.prepare.layout import keeps_order

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def simplify_reshapes(graph: gs.Graph) -> bool:
    """A target that is computed at run time becomes a constant if one size at most is dynamic."""
    return rewrite(graph, _simplify)


def transposes_as_reshapes(graph: gs.Graph) -> bool:
    """A Transpose that moves only axes of size 1 is a Reshape."""
    return rewrite(graph, _replace_transpose)


def fixed_target(shape: Shape | None) -> list[int] | None:
    """The shape with -1 for its dynamic size, if that says it all."""
    if shape is None:
        return None
    target = [size if isinstance(size, int) else -1 for size in shape]
    return target if target.count(-1) <= 1 and 0 not in target else None


def _simplify(editor: Editor, node: gs.Node) -> bool:
    if node.op != "Reshape":
        return False
    target = fixed_target(node.outputs[0].shape) if constant(node.inputs[1]) is None else None
    if target is not None:
        editor.set_operand(node, 1, np.array(target, np.int64))
    # A 0 in the target copies a size from the input.
    given = constant(node.inputs[1])
    earlier = editor.private_maker(node.inputs[0], *RESHAPES)
    if earlier is None or given is None or not given.all():
        return target is not None
    node.inputs[0] = earlier.inputs[0]
    editor.detach(earlier)
    return True


def _replace_transpose(editor: Editor, node: gs.Node) -> bool:
    perm = permutation(node)
    if perm is None or not keeps_order(shape := node.inputs[0].shape, perm):
        return False
    if (target := fixed_target(tuple(shape[axis] for axis in perm))) is None:
        return False
    editor.add("Reshape", node.inputs[0], np.array(target, np.int64), out=node.outputs[0])
    return True


_TO_THE_END = 10**9  # the least that exporters write for "up to the end"


def remove_no_ops(graph: gs.Graph) -> bool:
    return rewrite(graph, _remove)


def _remove(editor: Editor, node: gs.Node) -> bool:
    if not _does_nothing(editor, node):
        return False
    source, output = node.inputs[0], node.outputs[0]
    if not editor.is_output(output):
        editor.detach(node)
        editor.redirect(output, source)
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
            masked = any(t.outputs or editor.is_output(t) for t in variables(node.outputs[1:]))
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
            before, after = (fixed_target(t.shape) for t in (node.inputs[0], node.outputs[0]))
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
