"""The walk that writes a graph's nodes as TFLite operators, between its inputs and outputs.

To add an op, give it a rule in `RULES`. If onnxruntime has no integer kernel for it, also list it
in the target's `integer_kernels`.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.backends.integer.network import NotInteger, TracedModel
from onnxq.backends.tflite import functions, layers, moves
from onnxq.backends.tflite.flatbuffer import Tensor
from onnxq.backends.tflite.source import NoForm, Source
from onnxq.backends.tflite.subgraph import Value, port_order
from onnxq.errors import InputError, first_few
from onnxq.graph.edit import downstream, value_readers, variables
from onnxq.graph.ops import FAKE_QUANTIZE, IDLE_FLOOR, Kernel, op_of, ops_where
from onnxq.numerics.qparams import QParams, QuantSpec
from onnxq.prepare.regions import tied_group

Rule = Callable[[Source, gs.Node], Value | list[Value]]  # a result may be in any shape of its size
Faults = list[tuple[gs.Node, str]]  # nodes, each with a reason or none

RULES: dict[str, Rule] = {
    **dict.fromkeys([*ops_where(lambda op: op.kernel is Kernel.MOVES), "Gather"], moves.move),
    **dict.fromkeys(["AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"], layers.pool),
    **dict.fromkeys(functions.UNARY, functions.unary),
    **dict.fromkeys(functions.BINARY, functions.binary),
    **dict.fromkeys(functions.REDUCTIONS, functions.reduction),
    **dict.fromkeys(["Clip", "Relu", FAKE_QUANTIZE], functions.clamp),
    **dict.fromkeys(["BatchNormalization", "Neg"], functions.affine),
    **dict.fromkeys(["LogSoftmax", "Softmax"], functions.softmax),
    **dict.fromkeys(["Cast", "Identity", IDLE_FLOOR], functions.copy),
    "ArgMax": functions.arg_max,
    "Concat": moves.concat,
    "Conv": layers.convolution,
    "ConvTranspose": layers.transposed_convolution,
    "Gemm": layers.fully_connected,
    "HardSigmoid": functions.hard_sigmoid,
    "MatMul": functions.matrix_product,
    "Resize": moves.resize,
    "SpaceToDepth": moves.space_to_depth,
}
_MOST_NAMED = 8
_IMAGE_CHANNELS = (1, 3)


def valued_nodes(graph: gs.Graph) -> list[gs.Node]:
    """Those that depend on the inputs' values. With fixed shapes, the others give constants."""
    valued = downstream(graph, graph.inputs)
    return [node for node in graph.nodes if any(t.name in valued for t in node.outputs)]


def listed(nodes: Faults) -> str:
    """Each op once for each reason, with the name of its first node."""
    found: dict[tuple[str, str], str] = {}
    for node, reason in nodes:
        found.setdefault((node.op, reason), node.name)
    texts = [f"{op} ({name!r}{why and ': '}{why})" for (op, why), name in found.items()]
    return first_few(texts, _MOST_NAMED)


def refusal(nodes: Faults) -> InputError:
    return InputError(
        f"onnxq has no TFLite form for {listed(nodes)}. Cut the model before such a node with "
        "onnx.utils.extract_model and run the rest in your own code, or choose another target."
    )


def write_graph(source: Source, integer_io: bool) -> tuple[list[Tensor], list[Tensor], list[str]]:
    """The inputs, the outputs, and the names of those whose channels went last."""
    graph, traced = source.traced.graph, source.traced
    turned = [t.name for t in [*graph.inputs, *graph.outputs] if _is_feature_map(traced, t)]
    for tensor in [*graph.inputs, *graph.outputs]:
        source.ports[tensor.name] = port_order(len(traced.shape(tensor)), tensor.name in turned)
    inputs = [_input(source, tensor) for tensor in graph.inputs]
    faults = [(node, why) for node in valued_nodes(graph) if (why := _write_node(source, node))]
    if faults:
        raise refusal(faults)
    outputs: list[Tensor] = []
    for tensor in graph.outputs:
        x = source.value(tensor)
        if quantizer := source.placement.held(tensor.name):
            x = source.converted(x, source.qparams(quantizer))
        made = source.arranged(x, source.ports[tensor.name])
        if traced.seen[tensor.name].real and not integer_io:
            made = source.converted(Value.of(made), None).tensor
        if made.maker is None or made in outputs:  # each has a name of its own
            made = source.reshape(made, made.shape)
        made.name = tensor.name
        outputs.append(made)
    return inputs, outputs, turned


def _input(source: Source, tensor: gs.Tensor) -> Tensor:
    shape, dtype = source.traced.shape(tensor), np.dtype(tensor.dtype)
    order = source.ports[tensor.name]
    qparams = source.qparams(source.placement.entries.get(tensor.name))
    if dtype.itemsize == 1:
        qparams = QParams(1.0, 0, QuantSpec(signed=dtype.kind == "i"))
    stored = np.dtype(qparams.spec.dtype if qparams else dtype).name
    port = Tensor(tuple(shape[axis] for axis in order), stored, qparams, name=tensor.name)
    source.values[tensor.name] = Value.of(port, order)
    return port


def _write_node(source: Source, node: gs.Node) -> str:
    """Returns why it cannot be written, if so. The walk then goes on, to name all such nodes."""
    shapes = [source.traced.shape(tensor) for tensor in variables(node.outputs)]
    earlier, why = len(source.made), ""
    try:
        made = RULES[node.op](source, node)
    except (NoForm, NotInteger) as error:
        why = str(error) if isinstance(error, NoForm) else "its settings depend on the input"
        made = [Value.of(Tensor(shape)) for shape in shapes]
    results = made if isinstance(made, list) else [made]
    for tensor, value, shape in zip(variables(node.outputs), results, shapes, strict=True):
        source.values[tensor.name] = value.reshaped(shape)
        alone = len(value_readers(tensor)) == 1 and tensor.name not in source.ports
        if alone and value.tensor in source.made[earlier:]:
            source.private.add(tensor.name)
    return why


def _is_feature_map(traced: TracedModel, tensor: gs.Tensor) -> bool:
    """Whether an input or an output has the axes of a convolution's, or is an image for an MLP."""
    shape, nodes = traced.shape(tensor), traced.graph.nodes
    if not any(op_of(node).convolves for node in nodes):
        is_input = len(shape) == 4 and not tensor.inputs
        return is_input and shape[1] in _IMAGE_CHANNELS and shape[3] not in _IMAGE_CHANNELS
    group = tied_group(tensor, partial(_ties, traced))
    return any(
        op_of(node).convolves or op_of(node).averages or "kernel_shape" in node.attrs
        for node in group.inner.values()
    )


def _ties(traced: TracedModel, node: gs.Node) -> list[gs.Tensor]:
    """The tensors whose axes mean the same on both sides of the node."""
    op, made = op_of(node), node.outputs[0]
    if op.reshapes or node.op in ("Transpose", "MatMul") or made.name not in traced.fed:
        return []
    tensors = [t for t in variables([*node.inputs, *node.outputs]) if t.name in traced.fed]
    return [t for t in tensors if len(traced.shape(t)) == len(traced.shape(made))]
