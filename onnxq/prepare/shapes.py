"""Filling in each tensor's type and shape, from the model's inputs alone."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from onnxq.errors import InputError, brief
from onnxq.graph.builder import Builder, as_program, tensor_info
from onnxq.graph.edit import all_nodes, bodies, constant, rank, variables
from onnxq.graph.interface import Array
from onnxq.graph.limits import check_tensor_size, inferred
from onnxq.graph.program import Shape, declared_dtype, declared_shape, model_graphs, model_nodes
from onnxq.graph.validate import ONNX_ERRORS
from onnxq.runtime.session import RuntimeFailure, Session

_MOST_CORRECTIONS = 16  # one after the other
_LARGEST_TRIAL = 2**26  # values
_ANY_SIZE = 16


def infer_shapes(graph: gs.Graph) -> None:
    """Shapes that the file declared for computed tensors are dropped, since they may be stale.

    Where ONNX's inference and onnxruntime work a size out differently, onnxruntime's holds.
    """
    nodes = all_nodes(graph)
    doubtful = [n for n in nodes if sizes_are_doubtful(n.op, n.attrs, [*map(constant, n.inputs)])]
    corrected: dict[str, Shape | None] = {}
    _infer(graph, corrected)
    for node in doubtful:
        if (shape := _real_shape(graph, node)) != node.outputs[0].shape:
            if len(corrected) >= _MOST_CORRECTIONS:
                unknown = (n.outputs[0].name for n in doubtful if n.outputs[0].dtype is not None)
                _infer(graph, dict.fromkeys(unknown) | corrected)
                return
            corrected[node.outputs[0].name] = shape
            _infer(graph, corrected)


def sizes_are_doubtful(op: str, attrs: Mapping[str, Any], given: Sequence[Array | None]) -> bool:
    """Whether onnxruntime may give the result other sizes than inference does.

    `given` has the values of the node's inputs, where they are known.
    """
    same = str(attrs.get("auto_pad")).startswith("SAME")
    known = {index: values for index, values in enumerate(given) if values is not None}
    match op:
        case "AveragePool" | "LpPool" | "MaxPool":
            return bool(attrs.get("ceil_mode")) or (same and "dilations" in attrs)
        case "ConvTranspose":
            return "output_shape" in attrs or (same and "output_padding" in attrs)
        case "Resize":  # one multiplies in float32, and the other in float64
            inexact = 2 in known and known[2].dtype.kind == "f" and np.any(known[2] % 2**-6)
            return bool(inexact) or attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch"
        case "Range":
            return 0 in known and known[0].dtype.kind == "f"
        case "Slice":  # going backwards, onnxruntime takes the largest integer for "to the start"
            steps, ends = (known.get(index, np.zeros(0, np.int64)) for index in (4, 2))
            whole = steps.dtype.kind == ends.dtype.kind == "i"
            return whole and bool((steps < 0).any() and (ends >= 2**31 - 1).any())
    return False


def _infer(graph: gs.Graph, shapes: Mapping[str, Shape | None]) -> None:
    """`shapes` overrules inference."""
    computed = {t.name: t for node in all_nodes(graph) for t in node.outputs if t.name}
    # onnxruntime cannot run a Scan unless it knows the rank of all that the body returns.
    scans = (node for node in all_nodes(graph) if node.op == "Scan")
    ranks = {t.name: rank(t) for node in scans for body in bodies(node) for t in body.outputs}
    for name, tensor in computed.items():
        tensor.shape = None if (axes := ranks.get(name)) is None else (None,) * axes
    model = as_program(graph).proto
    for node in model_nodes(model):
        if (name := node.output[0]) in shapes:  # an input of the right shape stands in for it
            model.graph.input.append(tensor_info(f"{name}\0", computed[name].dtype, shapes[name]))
            node.CopyFrom(onnx.helper.make_node("Identity", [f"{name}\0"], [name]))
    try:
        model = inferred(model)
    except ONNX_ERRORS as error:
        raise InputError(f"The model's types do not fit together: {brief(error)}") from error
    for scope in model_graphs(model):
        for value in [*scope.value_info, *scope.output]:
            if value.name in computed:
                _assign(computed[value.name], value.type)


def _assign(tensor: gs.Variable, kind: onnx.TypeProto) -> None:
    if not kind.HasField("tensor_type"):
        if tensor.dtype is None and kind.WhichOneof("value"):
            tensor.dtype = kind
        return
    if (dtype := declared_dtype(kind.tensor_type)) is not None:
        tensor.dtype = dtype
    if (shape := declared_shape(kind.tensor_type)) is not None:
        check_tensor_size(tensor.name, shape)
        # Inference makes up a new name for each size that it cannot work out.
        tensor.shape = tuple(None if str(size).startswith("unk__") else size for size in shape)


def _real_shape(graph: gs.Graph, node: gs.Node) -> Shape | None:
    """The result's shape, with the sizes that inference fixed taken from a run on zeros."""
    sources, output = variables(node.inputs), node.outputs[0]
    if any(t.shape is None or not isinstance(t.dtype, np.dtype) for t in [*sources, output]):
        return output.shape
    trial = {tensor.name: _filled(tensor.shape) for tensor in sources}
    if max(map(math.prod, [*trial.values(), _filled(output.shape)])) > _LARGEST_TRIAL:
        return output.shape
    builder = Builder(graph.import_domains)
    builder.copy(node)
    sizes = builder.op("Shape", output.name)
    program = builder.finish([tensor_info(t.name, t.dtype) for t in sources], [sizes])
    feed = {tensor.name: np.zeros(trial[tensor.name], tensor.dtype) for tensor in sources}
    try:
        real = Session(program, threads=1, plain=True).run(feed)[sizes].tolist()
    except RuntimeFailure:  # it may be in a branch that never runs
        return output.shape
    # Inference leaves off the axes of an `output_shape` that is smaller than the input.
    pairs = zip([*output.shape, *real[len(output.shape) :]], real, strict=False)
    return tuple(size if isinstance(guess, int) else guess for guess, size in pairs)


def _filled(shape: Shape) -> list[int]:
    """No size that inference fixes depends on a dynamic one, so any value will do for those."""
    return [s if isinstance(s, int) else _ANY_SIZE if axis else 1 for axis, s in enumerate(shape)]
