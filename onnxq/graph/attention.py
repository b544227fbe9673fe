"""Telling a transformer from the structure of a prepared graph."""

from itertools import islice

import onnx_graphsurgeon as gs

from onnxq.graph.edit import all_nodes, nodes_after
from onnxq.graph.layers import layers_of
from onnxq.graph.ops import op_of

_NEAR = 4  # nodes, such as a mask or a cast, that may stand between a softmax and its product


def has_attention(graph: gs.Graph) -> bool:
    return any(map(_attends, all_nodes(graph)))


def _attends(node: gs.Node) -> bool:
    if not op_of(node).softmax:
        return node.op.endswith("Attention")
    return any(op_of(n).product and not layers_of(n) for n in islice(nodes_after(node), _NEAR))
