"""Checking that a protobuf is a well-formed model.

onnx.checker refuses models that onnxruntime runs well, such as those with unsorted nodes or with
outputs of no declared shape. So only its check of single nodes is used.
"""

import contextlib
import copy
import graphlib
from collections import ChainMap, Counter

import onnx
from onnx import version_converter

from onnxq.errors import InputError, brief
from onnxq.graph import limits
from onnxq.graph.interface import fed_inputs, input_specs
from onnxq.graph.program import Body, bodies_of, declared_dtype, model_nodes, roots

# What onnx's C++ code raises on a model that it cannot handle. They share no base class.
ONNX_ERRORS = (
    RuntimeError,
    ValueError,
    IndexError,
    onnx.checker.ValidationError,
    onnx.defs.SchemaError,
    onnx.shape_inference.InferenceError,
    version_converter.ConvertError,
)


def malformed(cause: str) -> InputError:
    return InputError(f"The model is malformed: {cause.rstrip('.')}. Copy or export it again.")


def check_and_sort(model: onnx.ModelProto) -> None:
    """Check the interface, the nodes and the wiring, and put each node after those it reads."""
    if not model.graph.output:
        raise malformed("it has no outputs")
    for spec in input_specs(model):
        limits.check_tensor_size(spec.name, spec.shape or ())
    for value in model.graph.input:
        kind = value.type.WhichOneof("value")
        if not kind or (kind == "tensor_type" and declared_dtype(value.type.tensor_type) is None):
            raise malformed(f"the input {value.name!r} has no type")
    imports = [*(e for f in model.functions for e in f.opset_import), *model.opset_import]
    if not all(0 < entry.version < 2**31 for entry in imports):
        raise malformed("an opset's version is out of range")
    opsets = {entry.domain: entry.version for entry in imports}
    for node in model_nodes(model):
        _check_node(node, opsets)
    for root in roots(model):
        _sort(root, ChainMap())
    with contextlib.suppress(*ONNX_ERRORS):  # whoever needs the types reports those
        limits.check_ranks(model)


def _check_node(node: onnx.NodeProto, opsets: dict[str, int]) -> None:
    label = f"the {node.op_type!r} node {node.name or next(iter(node.output), '')!r}"
    if node.domain not in opsets:
        raise malformed(f"{label} is from the domain {node.domain!r}, which is not imported")
    if not node.op_type or not any(node.output) or any(a.graphs for a in node.attribute):
        raise malformed(f"{label} has no type, no output or a list of bodies")
    if not onnx.defs.has(node.op_type, node.domain):
        if "." in node.op_type:
            raise malformed(f"{label} has a domain in its type")
        return
    version = opsets[node.domain]
    early = not onnx.defs.has(node.op_type, version, node.domain)
    if early or onnx.defs.get_schema(node.op_type, version, node.domain).deprecated:
        # onnxruntime had some ops, such as LayerNormalization, before the standard did. It also
        # runs the first GroupNormalization, which the standard has withdrawn.
        if node.op_type == "MeanVarianceNormalization":  # which had other attributes then
            return
        version = onnx.defs.get_schema(node.op_type, node.domain).since_version
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {node.domain: version}
    bare = copy.deepcopy(node) if bodies_of(node) else node
    for body in bodies_of(bare):  # their nodes are checked in turn
        body.CopyFrom(onnx.GraphProto(name="body"))
    try:
        onnx.checker.check_node(bare, context)
    except ONNX_ERRORS as error:
        raise malformed(f"{label} is wrong: {brief(error, 200)}") from error


def _sort(body: Body, outer: ChainMap[str, int | None]) -> set[str]:
    """Sort the body's nodes. Returns the names that it takes from the scopes around it."""
    if isinstance(body, onnx.FunctionProto):
        given, results = list(body.input), list(body.output)
    else:
        given = [tensor.name for tensor in body.initializer] + [v.name for v in fed_inputs(body)]
        results = [value.name for value in body.output]
    made = [(name, index) for index, node in enumerate(body.node) for name in node.output if name]
    counts = Counter([*given, *(name for name, _ in made)])
    if twice := [name for name, count in counts.items() if count > 1 or not name]:
        raise malformed(f"the tensor {twice[0]!r} is defined twice or has no name")
    makers: dict[str, int | None] = dict.fromkeys(given) | dict(made)
    scope = outer.new_child(makers)
    needs = [
        {*node.input, *(name for inner in bodies_of(node) for name in _sort(inner, scope))} - {""}
        for node in body.node
    ]
    taken = {name for names in (*needs, results) for name in names if name not in makers}
    if missing := sorted(name for name in taken if name not in outer):
        raise malformed(f"nothing makes the tensor {missing[0]!r}")
    before = [sorted(i for n in names if (i := makers.get(n)) is not None) for names in needs]
    if any(earlier and earlier[-1] >= index for index, earlier in enumerate(before)):
        try:
            order = list(graphlib.TopologicalSorter(dict(enumerate(before))).static_order())
        except graphlib.CycleError as error:
            node = body.node[error.args[1][0]]
            raise malformed(f"the tensor {node.output[0]!r} depends on itself") from error
        nodes = [body.node[index] for index in order]
        del body.node[:]
        body.node.extend(nodes)
    return taken
