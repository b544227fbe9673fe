"""The walk over a model's nodes, and the table of those that can be trained in integers."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from onnxq.graph.edit import constant, variables
from onnxq.graph.layers import Layer
from onnxq.graph.ops import Kernel, op_of
from onnxq.train.integer import elementwise, movement
from onnxq.train.integer import movement as pools
from onnxq.train.integer.layers import convolution, dense
from onnxq.train.integer.tape import Tape, refusal

_RULES: dict[str, Callable[[Tape, gs.Node], None]] = {
    "Add": elementwise.add,
    "Mul": elementwise.multiply,
    **dict.fromkeys(["Relu", "Clip"], elementwise.clamp),
    **dict.fromkeys(["AveragePool", "GlobalAveragePool"], pools.average_pool),
    **dict.fromkeys(["MaxPool", "GlobalMaxPool"], pools.max_pool),
    **dict.fromkeys(["Flatten", "Reshape", "Squeeze", "Unsqueeze"], movement.reshape),
    "Transpose": movement.transpose,
    "Pad": movement.pad,
    "Slice": movement.slice_,
    "Split": movement.split,
    "Concat": movement.concat,
}


def only_reshapes(node: gs.Node) -> bool:
    return _RULES.get(node.op) is movement.reshape


def run_forward(tape: Tape, results: Sequence[gs.Tensor]) -> None:
    layers = {layer.name: (key, layer) for key, layer in tape.frame.layers.items()}
    for node in _leading_to(tape.frame.lowered.graph, results):
        _check_samples_stay(tape, node)
        prepares = all(tensor.name in tape.floats for tensor in _data(node))
        if node.name in layers:
            _layer(tape, *layers[node.name])
        elif prepares and node.name not in tape.frame.placement.reads:
            _prepare_input(tape, node)
        elif node.outputs[0].name not in tape.shapes:
            raise refusal(node)
        else:
            _RULES.get(node.op, elementwise.activation)(tape, node)


def _layer(tape: Tape, key: str, layer: Layer) -> None:
    if layer.op == "Conv":
        convolution(tape, key, layer)
    elif tape.shape(layer.input):
        dense(tape, key, layer)
    else:
        raise refusal(layer.node, "its input has no axis for the samples")


def _prepare_input(tape: Tape, node: gs.Node) -> None:
    """What comes before the input's grid, such as a normalization, stays as it is."""
    made = node.outputs[0]
    if only_reshapes(node) and made.name in tape.shapes:
        tape.floats[made.name] = tape.floats[node.inputs[0].name].reshape(-1, *tape.shape(made))
    elif op_of(node).elementwise or node.op in ("Cast", "Transpose"):
        given = [tape.floats.get(t.name, constant(t)) for t in node.inputs]
        operands = ["" if value is None else value for value in given]
        tape.floats[made.name] = tape.graph.op(node.op, np.float32, *operands, **node.attrs)
    else:
        raise refusal(node)


def _check_samples_stay(tape: Tape, node: gs.Node) -> None:
    tensors = [*_data(node), *node.outputs]
    if len({tape.shapes[t.name][:1] for t in tensors if t.name in tape.shapes}) > 1:
        raise refusal(node, "it does not keep the samples on the first axis")


def _data(node: gs.Node) -> list[gs.Variable]:
    """The computed operands, without those that only say where values go."""
    return variables(node.inputs[:1] if op_of(node).kernel is Kernel.MOVES else node.inputs)


def _leading_to(graph: gs.Graph, results: Sequence[gs.Tensor]) -> list[gs.Node]:
    needed, nodes = {tensor.name for tensor in results}, []
    for node in reversed(graph.nodes):
        if any(tensor.name in needed for tensor in node.outputs):
            nodes.append(node)
            needed.update(tensor.name for tensor in _data(node))
    return nodes[::-1]
