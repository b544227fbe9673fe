"""What must be settled in the protobuf, before it is loaded as a graph."""

import onnx
import onnx.inliner
from onnx import version_converter

from onnxq.errors import InputError, brief
from onnxq.graph.ops import op_named
from onnxq.graph.program import Program
from onnxq.graph.validate import ONNX_ERRORS, check_and_sort
from onnxq.graph.walk import model_nodes, op_name
from onnxq.passes.opset import OLDEST

NEWEST = 27  # onnxruntime has no QuantizeLinear kernel past this opset


def standardize(program: Program) -> Program:
    """The float model with its local functions inlined, at an opset that the passes know."""
    model = program.proto
    if found := [node for node in model_nodes(model) if op_named(op_name(node)).quantized]:
        raise InputError(
            f"The model is already quantized: it has {found[0].op_type} nodes. "
            "Give the float model that it was made from."
        )
    opset = next(entry.version for entry in model.opset_import if entry.domain == "")
    try:
        if model.functions:
            check_and_sort(model := _inlined(model))
        if not OLDEST <= opset <= NEWEST:
            model = version_converter.convert_version(model, min(max(opset, OLDEST), NEWEST))
            check_and_sort(model)
    except ONNX_ERRORS as error:
        raise InputError(
            f"Cannot convert the model, which has opset {opset}: {brief(error)} "
            "Export it again with opset 17 and no local functions."
        ) from error
    return Program(model, program.weights)


def _inlined(original: onnx.ModelProto) -> onnx.ModelProto:
    """onnx's inliner ignores default attributes, and skips a function of another opset."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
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
