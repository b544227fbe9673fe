"""Raising the opset, with each op's old meaning kept.

onnx's own converter gives Upsample and Resize the wrong coordinates, and gives up on a Softmax of
unknown rank and on ops that it does not know. So the few ops that changed are listed here.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_graphsurgeon as gs
from onnx import helper, version_converter

from onnxq.errors import InputError, brief
from onnxq.graph.edit import (
    Editor,
    Node,
    all_graphs,
    all_nodes,
    constant,
    operand,
    rank,
    rewrite,
    tidy,
    variables,
)
from onnxq.graph.ops import NOTE
from onnxq.graph.program import Program, model_nodes
from onnxq.graph.validate import ONNX_ERRORS, check_and_sort, malformed
from onnxq.prepare.shapes import infer_shapes

_OLDEST = 7  # the changes below start here
_USUAL = 14
_LAYER_NORM = 17  # the first with LayerNormalization, which onnxruntime has in every opset
_NEWEST = 27  # onnxruntime has no QuantizeLinear kernel past this opset
_FLATTENING = ("Softmax", "LogSoftmax", "Hardmax")


def raise_opset(graph: gs.Graph, least: int = 0) -> bool:
    """Bring the graph to an opset that it can be written in, and to the `least` one asked for."""
    has_norm = any(node.op == "LayerNormalization" for node in all_nodes(graph))
    version = max(_LAYER_NORM if has_norm else _USUAL, least)
    if graph.opset >= version:
        return False
    editor, old = Editor(graph), graph.opset
    for node in editor.nodes():
        for since, ops, change in _CHANGES:
            if old < since <= version and node.op in ops and node.inputs:
                change(editor, node)
    _declare(graph, version)
    tidy(graph)
    if old < 13 and any(node.op in _FLATTENING for node in all_nodes(graph)):
        infer_shapes(graph)  # it works out more ranks in the newer opset
        rewrite(graph, _flatten, _FLATTENING)
    return True


def lower_opset(graph: gs.Graph, version: int) -> gs.Node | None:
    """Declare an older opset, or return a node that would not mean the same in it."""
    changed = {op for since, ops, _ in _CHANGES if version < since <= graph.opset for op in ops}
    for node in (n for n in all_nodes(graph) if onnx.defs.has(n.op)):
        if node.op in changed or not onnx.defs.has(node.op, version):
            return node
        known = onnx.defs.get_schema(node.op, version).attributes
        if any(key not in known and not key.startswith(NOTE) for key in node.attrs):
            return node
    _declare(graph, version)
    return None


def _declare(graph: gs.Graph, version: int) -> None:
    others = [entry for entry in graph.import_domains if entry.domain]
    for scope in all_graphs(graph):
        scope.opset, scope.import_domains = version, [helper.make_opsetid("", version), *others]


def _to_inputs(editor: Editor, node: gs.Node, **dtypes: Any) -> None:
    """Attributes that became inputs, in the order of those inputs."""
    for index, (key, dtype) in enumerate(dtypes.items(), start=1):
        # An empty list is still a protobuf, and means the same as no list.
        if not isinstance(value := node.attrs.pop(key, None), onnx.AttributeProto | None):
            editor.set_operand(node, index, np.array(value, dtype or _float_type(node)))


def _float_type(node: gs.Node) -> Any:
    return np.float64 if node.inputs[0].dtype == np.float64 else np.float32


def _respell(editor: Editor, node: gs.Node, op: str = "", **attrs: str) -> None:
    node.op, node.attrs = op or node.op, node.attrs | attrs


def _image_scaler(editor: Editor, node: gs.Node) -> None:
    """This and the next three were experimental ops, which early converters wrote."""
    scale, offset = node.attrs.get("scale", node.attrs.get("alpha", 1)), node.attrs.get("beta", 0)
    if isinstance(bias := node.attrs.get("bias"), list):
        offset = np.reshape(bias, (-1, 1, 1))
    scaled = editor.add("Mul", node.inputs[0], np.array(scale, np.float32))
    editor.add("Add", scaled, np.array(offset, np.float32), out=node.outputs[0])


def _scaled_curve(editor: Editor, node: gs.Node, op: str) -> None:
    """alpha × op(beta × x)."""
    alpha, beta = (np.array(node.attrs.get(key, 1), np.float32) for key in ("alpha", "beta"))
    curve = editor.add(op, editor.add("Mul", node.inputs[0], beta))
    editor.add("Mul", curve, alpha, out=node.outputs[0])


def _crop(editor: Editor, node: gs.Node) -> None:
    """`border` is left, top, right and bottom. `scale` is a height and a width to take instead."""
    border, sizes = node.attrs.get("border"), node.attrs.get("scale")
    if np.shape(border) != (4,) or np.shape(sizes) not in ((), (2,)):
        raise malformed(f"the Crop {node.name!r} needs four borders, and two sizes or none")
    starts, cuts = np.array(border, np.int64).reshape(2, 2)[:, ::-1]
    ends = starts + sizes if np.shape(sizes) else np.where(cuts, -cuts, np.iinfo(np.int64).max)
    editor.add("Slice", node.inputs[0], starts, ends, [2, 3], out=node.outputs[0])


def _mean_variance(editor: Editor, node: gs.Node) -> None:
    source, axes = node.inputs[0], [0, 1, 2, 3] if node.attrs.get("across_channels") else [0, 2, 3]
    if node.attrs.get("normalize_variance", 1):
        node.attrs = {"axes": axes}
    else:
        editor.add("Sub", source, editor.add("ReduceMean", source, axes=axes), out=node.outputs[0])


def _resize(editor: Editor, node: gs.Node) -> None:
    """Nearest rounded up on the axes that shrink, and down on those that grow: one node each."""
    source, scales = node.inputs[0], node.inputs[-1]
    node.attrs.update(coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    values, one = constant(scales), np.ones(1, np.float32)
    if node.op == "Resize" and node.attrs.get("mode", "nearest") == "nearest":
        if values is None or ((values < 1).any() and (values > 1).any()):
            down, scales = editor.add("Min", scales, one), editor.add("Max", scales, one)
            attrs = node.attrs | {"nearest_mode": "ceil"}
            source = editor.add("Resize", source, gs.Variable.empty(), down, **attrs)
        elif (values < 1).any():
            node.attrs["nearest_mode"] = "ceil"
    node.op, node.inputs = "Resize", [source, gs.Variable.empty(), scales]


def _scan(editor: Editor, node: gs.Node) -> None:
    """In opset 8 every input and output had a batch axis. An outer Scan now walks along it."""
    if node.inputs.pop(0).name:
        raise InputError(f"The Scan {node.name!r} has sequence_lens. Export with opset 9 or later.")
    if isinstance(directions := node.attrs.pop("directions", None), list):
        node.attrs["scan_input_directions"] = directions
    inputs, outputs = ([editor.variable() for _ in side] for side in (node.inputs, node.outputs))
    ends = node.attrs["body"].outputs
    states = len(inputs) - node.attrs["num_scan_inputs"]
    for index, (output, end) in enumerate(zip(outputs, ends, strict=False)):
        if end.shape is not None:
            output.dtype, output.shape = end.dtype, (*[None] * (index >= states), *end.shape)
    inner = Node("Scan", editor.names.fresh("Scan"), node.attrs, inputs, outputs)
    body = gs.Graph([inner], inputs, outputs, "batch")
    node.attrs = {"body": body, "num_scan_inputs": len(inputs)}


def _dropout(editor: Editor, node: gs.Node) -> None:
    """Before opset 12 onnxruntime's mask is all zeros, and before 10 it has the input's type."""
    for mask in variables(node.outputs[1:]):
        dtype = bool if editor.root.opset >= 10 else node.inputs[0].dtype or np.float32
        node.outputs.pop()
        zero = gs.Constant("", np.zeros(1, dtype))
        editor.add("ConstantOfShape", editor.add("Shape", node.inputs[0]), out=mask, value=zero)
    _to_inputs(editor, node, ratio=np.float32)


def _drop_empty_operands(editor: Editor, node: gs.Node) -> None:
    for index, tensor in enumerate(node.inputs[1:], start=1):
        if tensor.shape is not None and 0 in tensor.shape:
            node.inputs[index] = gs.Variable.empty()


def _flatten(editor: Editor, node: gs.Node) -> bool:
    """Before opset 13, Softmax worked on all the axes from `axis` on."""
    source, axis = node.inputs[0], node.attrs.get("axis", 1)
    node.attrs["axis"] = -1
    if axis == -1 or axis + 1 == rank(source):
        return False
    node.inputs[0] = editor.add("Flatten", source, axis=axis)
    editor.follow(node, "Reshape", editor.add("Shape", source), allowzero=1)
    return True


def _batch_norm(editor: Editor, node: gs.Node) -> None:
    if any(map(editor.is_used, node.outputs[1:])):
        raise InputError(f"The node {node.name!r} is in training mode. Export for inference.")
    if not node.attrs.pop("spatial", 1):  # one number of each kind per channel and position
        source, gain, bias, mean, variance = node.inputs
        epsilon = np.array(node.attrs.get("epsilon", 1e-5), _float_type(node))
        factor = editor.add("Div", gain, editor.add("Sqrt", editor.add("Add", variance, epsilon)))
        scaled = editor.add("Mul", editor.add("Sub", source, mean), factor)
        editor.add("Add", scaled, bias, out=node.outputs[0])
    elif variables(node.outputs[1:]):  # to name them was to ask for the batch's own statistics
        node.attrs["training_mode"] = 1
        node.outputs = [node.outputs[0], editor.variable(), editor.variable()]
    else:
        node.outputs = node.outputs[:1]


def _count_parts(editor: Editor, node: gs.Node) -> None:
    if operand(node, 1) is None:
        node.inputs, node.attrs["num_outputs"] = node.inputs[:1], len(node.outputs)


def _dft(editor: Editor, node: gs.Node) -> None:
    editor.set_operand(node, 2, np.array(node.attrs.pop("axis", 1), np.int64))


def _grid_sample(editor: Editor, node: gs.Node) -> None:
    node.attrs["mode"] = node.attrs.get("mode", "bilinear").removeprefix("bi")


def _group_norm(editor: Editor, node: gs.Node) -> None:
    """Its gain and offset had a value for each group, and now have one for each channel."""
    channels = editor.add("Shape", node.inputs[0], start=1, end=2)
    members = editor.add("Div", channels, [node.attrs["num_groups"]])
    for slot in (1, 2):
        spread = editor.add("Expand", editor.add("Unsqueeze", node.inputs[slot], [1]), members)
        node.inputs[slot] = editor.add("Reshape", spread, [-1])


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")

# From which opset on, the ops that changed, and how a node of theirs keeps its meaning.
_CHANGES: list[tuple[int, tuple[str, ...], Callable[[Editor, gs.Node], None]]] = [
    (9, ("MeanVarianceNormalization",), _mean_variance),
    (9, ("Scan",), _scan),
    (9, ("Upsample",), partial(_to_inputs, scales=np.float32)),
    (10, ("Slice",), partial(_to_inputs, starts=np.int64, ends=np.int64, axes=np.int64)),
    (10, ("DynamicSlice",), partial(_respell, op="Slice")),
    (10, ("Affine", "ImageScaler", "Scale"), _image_scaler),
    (10, ("ScaledTanh",), partial(_scaled_curve, op="Tanh")),
    (10, ("ParametricSoftplus",), partial(_scaled_curve, op="Softplus")),
    (10, ("Crop",), _crop),
    (10, ("TopK",), lambda editor, node: editor.set_operand(node, 1, [node.attrs.pop("k")])),
    (11, ("Clip",), partial(_to_inputs, min=None, max=None)),
    (11, ("Pad",), partial(_to_inputs, pads=np.int64, value=None)),
    (11, ("Resize", "Upsample"), _resize),
    (11, ("Scatter",), partial(_respell, op="ScatterElements")),
    (12, ("Dropout",), _dropout),
    (13, ("ReduceSum", "Squeeze", "Unsqueeze"), partial(_to_inputs, axes=np.int64)),
    (13, ("Split",), partial(_to_inputs, split=np.int64)),
    (13, ("Resize",), _drop_empty_operands),
    (14, ("BatchNormalization",), _batch_norm),
    (16, ("RoiAlign",), partial(_respell, coordinate_transformation_mode="output_half_pixel")),
    (18, tuple(f"Reduce{kind}" for kind in _REDUCTIONS), partial(_to_inputs, axes=np.int64)),
    (18, ("Split",), _count_parts),
    (20, ("DFT",), _dft),
    (20, ("GridSample",), _grid_sample),
    (21, ("GroupNormalization",), _group_norm),
]


def standardize(program: Program) -> Program:
    """The model with its local functions inlined, at an opset that the passes know."""
    model = program.proto
    opset = next(entry.version for entry in model.opset_import if entry.domain == "")
    try:
        if model.functions:
            check_and_sort(model := _inlined(model))
        if not _OLDEST <= opset <= _NEWEST:
            model = version_converter.convert_version(model, min(max(opset, _OLDEST), _NEWEST))
            check_and_sort(model)
    except ONNX_ERRORS as error:
        raise InputError(
            f"Cannot convert the model, which has opset {opset}: {brief(error)} "
            "Export it again with opset 17 and no local functions."
        ) from error
    return Program(model, program.weights)


def _inlined(original: onnx.ModelProto) -> onnx.ModelProto:
    """onnx's inliner ignores default attributes, and skips a function of another opset."""
    model = copy.deepcopy(original)
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
    for node in model_nodes(model):
        given = {entry.name for entry in node.attribute}
        listed = defaults.get((node.domain, node.op_type, node.overload), ())
        node.attribute.extend(entry for entry in listed if entry.name not in given)
    # The standard demands that a function's ops mean the same in the model's opset.
    versions = {entry.domain: entry.version for entry in model.opset_import}
    for entry in (entry for function in model.functions for entry in function.opset_import):
        if entry.domain not in versions:
            model.opset_import.append(entry)
        entry.version = versions.setdefault(entry.domain, entry.version)
    return onnx.inliner.inline_local_functions(model)
