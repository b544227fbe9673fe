"""Finding the element-wise function of one tensor that gives another."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from onnxq.backends.integer.moves import is_move
from onnxq.backends.integer.network import NotInteger
from onnxq.backends.integer.source import Source
from onnxq.backends.integer.sums import is_average
from onnxq.graph.builder import Builder
from onnxq.graph.edit import producer
from onnxq.graph.ops import op_of

_DEEPEST_FUNCTION = 64  # in nodes


@dataclass(frozen=True)
class Function:
    argument: gs.Tensor
    body: Builder  # the nodes from there to the result, and their constants


def function_at(
    source: Source, result: gs.Tensor, is_argument: Callable[[gs.Tensor], bool]
) -> Function:
    """If there is none, NotInteger names the node that is in the way."""
    body, argument_of = Builder(source.graph.import_domains), dict[str, gs.Tensor]()

    def copy(tensor: gs.Tensor, depth: int) -> None:
        if not tensor.name or tensor.name in argument_of:
            return
        if tensor in source.constants:
            body.constants[tensor.name] = source.constants[tensor]
            return
        if is_argument(tensor):
            argument_of[tensor.name] = tensor
            return
        if (node := producer(tensor)) is None or not depth:
            raise NotInteger(node)
        if node.op == "DequantizeLinear":
            source.dequantized(tensor)  # refuses what is not 8-bit codes
        elif not (op_of(node).elementwise or node.op == "Sum"):
            if is_move(node) or is_average(node):
                copy(node.inputs[0], depth - 1)  # these have integer forms, so look further back
            raise NotInteger(node)
        for given in node.inputs:
            copy(given, depth - 1)
        arguments = [argument_of[t.name] for t in node.inputs if t.name in argument_of]
        if len({argument.name for argument in arguments}) != 1:
            raise NotInteger(node)
        argument_of[tensor.name] = arguments[0]
        body.copy(node)

    copy(result, _DEEPEST_FUNCTION)
    argument = argument_of.get(result.name)
    if argument is None or source.shape(argument) != source.shape(result):
        raise NotInteger(producer(result))
    return Function(argument, body)
