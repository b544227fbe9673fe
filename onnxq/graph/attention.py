"""Telling transformers, and among them decoders, from the structure of a prepared graph."""

import onnx_graphsurgeon as gs

from onnxq.graph.edit import all_nodes, nodes_after, value_readers
from onnxq.graph.layers import layers_of
from onnxq.graph.ops import op_of

_NEAR = 4  # nodes, such as a mask or a cast, that may stand between a softmax and its product


def has_attention(graph: gs.Graph) -> bool:
    return any(map(_attends, all_nodes(graph)))


def is_decoder(graph: gs.Graph) -> bool:
    """Whether it takes a cache of keys and values, and so runs on one token at a time."""
    caches = (t for t in graph.inputs if len(t.shape or ()) > 3 and value_readers(t))
    return has_attention(graph) and any(map(_is_extended, caches))


def _attends(node: gs.Node) -> bool:
    if not op_of(node).softmax:
        return node.op.endswith("Attention")
    near = (later for later, _ in zip(nodes_after(node), range(_NEAR), strict=False))
    return any(op_of(later).product and not layers_of(later) for later in near)


def _is_extended(cache: gs.Tensor) -> bool:
    """Whether new keys or values are added to it, and attention reads the result."""
    return any(
        node.op.endswith("Attention") or node.op in ("Concat", "TensorScatter")
        for node in value_readers(cache)
    )
